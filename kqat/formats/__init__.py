"""The file formats that a quantized model is written to."""
