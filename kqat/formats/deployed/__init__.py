"""The deployed model in terms that no file format owns, and the code that all formats share.

To write a file:

- `content.py` has the records: tensors, operators, subgraphs and the file.
- `lowering.py` walks the quantized model, and hands each layer call to a back end.
- `layer_view.py` is what the back end sees of that call.
- `checks.py` refuses a call that no format could compute correctly.
- `builder.py` adds tensors and operators to the file. Each back end has a subclass.
- `loop_lowering.py` turns a recurrent layer into the LOOP operator of `loops.py`.
- `streaming/` rewrites the result to take a frame at each call.
- `decoding.py` checks that a model can get a cache of keys and values.
- `open_sizes.py` finds what follows the sizes that a file leaves open.
- `detection.py` states how a detector's outputs become boxes.

To use a file:

- `running.py` runs it on real values, as a Keras model would.
- `inspection.py` has the result of `kqat.inspect`.
"""
