"""Building a Keras model of quantized layers from the rewritten graph."""
