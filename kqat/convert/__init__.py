"""From a float model to a quantized one: capture, simplify, fuse, place grids, rebuild."""
