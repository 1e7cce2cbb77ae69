"""Making a quantized model more accurate, without changing its structure or its bit widths.

Each technique is a public call, and the search in `kqat.search` uses the first three as well.

- `calibration.py`: sets the activation ranges from data.
- `rounding.py`: optimizes the rounding, a layer at a time. `refitting.py` chooses one layer's codes
  by GPTQ, and corrects its bias. `moments.py` gathers the statistics that it needs, `chunked.py`
  runs the model on a few examples at a time, and `threads.py` shares out the cores meanwhile.
- `distillation.py`: the distiller, which trains a model toward a float teacher. `fine_tuning.py`
  drives it for `auto_quantize(steps=)`, with the optimizer in `scaled_adam.py`.
  `checkpoints.py` saves its state.
- `reestimation.py`: refreshes batch normalization's statistics after training.

They share `kernel_edits.py`, which changes a layer's stored weights, and `progress.py`.
"""
