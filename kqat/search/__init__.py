"""The search: choosing bit widths, equalization and float layers, by what each gains and costs.

`auto_quantize` always searches. `quantize_model` does so only if `int8_check.py` finds that plain
int8 loses the float model's answers. The float model is captured once, by `converter.py`, and each
candidate is built from a changed copy of its graph. The stages, in order:

1. `examples.py` keeps a random sample of the data, and its rare examples.
2. `dataflow.py` finds each tensor's producer and readers, and what may be changed.
3. `measuring.py` measures each channel's values, and how much noise there harms the outputs.
4. Under a size limit, `weight_noise.py` predicts the harm of each format of each kernel, and
   `weight_formats.py` chooses the formats that fit.
5. `planning.py` chooses which tensors get 16 bits and which are equalized. It weighs noise against
   the time and bytes from `costs.py`. The factors come from `equalization.py`. For dynamic
   layers, `smoothing.py` chooses them.
6. `applying.py` builds the model that a plan describes.
7. `post_training.py` calibrates that model, optimizes its rounding, and may train it.

`limits.py` runs stages 4 to 7, and holds each model's real file to the target and the size limit.
`candidates.py` is the outer loop: it takes the first model that keeps the answers, and falls back
to dynamic or float layers if none does. With no data, `io_columns.py` makes the one plan that the
weights call for. `float_advice.py` checks that skipping a layer would work before an error advises
it.
"""
