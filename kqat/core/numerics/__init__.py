"""Pure TensorFlow functions for grids, rounding and folding. Nothing here imports Keras."""
