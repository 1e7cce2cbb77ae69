"""Judging whether one model's outputs keep the answers of another's.

The measure is a signal-to-noise ratio in decibels. The signal is what varies between examples in
the float model's output, and the noise is the difference between the models. An "energy" in these
modules is a sum of squares.

- `answers.py` has `Answers`, which gathers batches of outputs and gives the figures.
- `figures.py` has the record of one figure, and the marks that pass.
- `output_parts.py` splits a concatenated output into its parts, and tells which are probabilities.
- `columns.py` keeps the sums for each column, and picks the columns to judge apart.
- `class_scores.py` says what counts as signal for a classifier.
- `next_tokens.py` judges a language model by its divergence.
"""
