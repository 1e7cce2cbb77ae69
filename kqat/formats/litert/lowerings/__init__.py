"""The functions that write kqat's operators as LiteRT's. `../lowering.py` calls them.

A lowering takes a `LayerView` of one call of a layer. It adds operators to the file, and returns
the tensor of the result. The table in `../operators.py` says which lowering serves which operator.

- `builder.py` and `layer_view.py` are what each lowering works with.
- `general.py` has the lowerings that take one or two operators.
- `kernels.py`, `embeddings.py`, `activations.py`, `reductions.py`, `normalization.py` and
  `conversions.py` have the longer ones.
- `floats.py` and `dynamic.py` have those of dynamic layers: their operators, and their weights.
- `float_layers.py` has TensorFlow's converter write the layers that are kept in float.
- `open_sizes.py` has the builder of a file with open sizes.

These then rewrite the whole file, in this order:

- `time_rules.py` tells the streaming pass how each operator treats the time axis.
- `loops.py` and `fused_lstm.py` write the recurrent layers.
- `shortcuts.py` saves work in a file for a CPU. `places.py` follows an axis through the graph for
  it.
- `workarounds.py` and `ranks.py` replace operators that a runtime refuses or gets wrong.
"""
