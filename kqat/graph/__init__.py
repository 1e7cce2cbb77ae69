"""The stages between a float model and a quantized one, each from a `Graph` to a `Graph`."""
