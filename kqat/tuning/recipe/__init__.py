"""How `auto_quantize` trains a model toward its float original."""
