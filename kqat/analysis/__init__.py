"""Reading a quantized model: what it is made of, and what its rounding does to the outputs.

Nothing here changes a model. Most of it runs one through `layers/replay.py`, a call at a time.

Whether the model keeps the float model's answers, for `kqat.compare`, `verify` and the search:

- `judging/` turns two models' outputs into figures and a verdict.
- `reference.py` runs the user's float model. `untrained.py` tells if that has answers to keep.
- `language.py` recognizes a language model, whose answers are distributions over tokens.
- `rare_examples.py` finds the examples that a random sample would miss.
- `sensitivity.py` measures how an error at each tensor changes the outputs, from the gradients
  of `backpropagation.py`.
- `error_attribution.py` ranks the layers by that measure, and suggests rules.
- `comparison.py` puts the findings into the report that the user sees.

Other views of the model:

- `introspection.py` has `kqat.summary` and `kqat.integer_weights`.
- `unquantize.py` has `kqat.to_float`, with the stock layers of `keras_equivalents.py`.
- `freezing.py` gives the deployed model as one function, for `.pb` export.
- `scoring.py` computes Keras's losses and metrics for a file's predictions.
"""
