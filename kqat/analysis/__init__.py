"""Reading a quantized model: running it a layer at a time, and what it is made of."""
