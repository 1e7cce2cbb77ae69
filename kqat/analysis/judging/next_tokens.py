"""Judging a language model by its distributions over the next token.

Most of a vocabulary's logits are far too low to matter, so their squared error says little. The
error here is the Kullback-Leibler (KL) divergence from the float model. The signal is what the text
tells about the next token: the divergence of each distribution from the mean of them all. For small
logits, both reduce to the variances by which other outputs are judged.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.special import entr

from kqat.analysis.judging.figures import Figures, Perplexities, in_decibels
from kqat.analysis.language import Language

_LEAST_PROBABILITY = 1e-30


def log_probabilities(scores: Any, language: Language) -> tf.Tensor:
    """Turn a model's output into the logarithms of its probabilities, along the last axis."""
    scores = tf.cast(scores, tf.float32)
    if language.gives_probabilities:
        scores = tf.math.log(tf.maximum(scores, _LEAST_PROBABILITY))
    return tf.nn.log_softmax(scores)


class NextTokens:
    """The running totals for a causal language model's output, whose name is `output`."""

    def __init__(self, output: str, language: Language) -> None:
        self._output, self._language = output, language
        self._total = np.zeros(language.vocabulary)  # of the float model's probabilities
        self._entropy = self._divergence = 0.0
        self._positions = self._agreed = self._predictions = 0
        self._losses = np.zeros(2)  # of the other model, and of the float one

    def add(self, expected: np.ndarray, actual: np.ndarray, inputs: Sequence[Any]) -> None:
        """Take in both models' scores [examples, positions, vocabulary] for a batch of `inputs`."""
        language = self._language
        ids = np.asarray(inputs[language.tokens]).astype(int) % language.vocabulary
        for row, is_text in enumerate(language.is_text(list(map(np.asarray, inputs)))):
            ours, theirs = (
                log_probabilities(x[row][is_text], language) for x in (actual, expected)
            )
            shares = tf.exp(theirs)
            self._total += tf.reduce_sum(shares, 0).numpy()
            self._entropy -= float(tf.reduce_sum(shares * theirs))
            self._divergence += float(tf.reduce_sum(shares * (theirs - ours)))
            ours, theirs = ours.numpy(), theirs.numpy()
            self._positions += len(ours)
            self._agreed += int(np.sum(ours.argmax(1) == theirs.argmax(1)))
            following = ids[row][is_text][1:]
            self._predictions += len(following)
            self._losses -= [x[np.arange(len(following)), following].sum() for x in (ours, theirs)]

    @property
    def _signal(self) -> float:
        """The mean divergence of a position's distribution from the mean distribution, in nats."""
        count = max(self._positions, 1)
        return max(float(entr(self._total / count).sum()) - self._entropy / count, 1e-9)

    @property
    def figures(self) -> Figures:
        """The output's figure, with the divergence and both perplexities."""
        count = max(self._positions, 1)
        divergence = max(self._divergence, 0.0) / count
        perplexities = np.exp(self._losses / max(self._predictions, 1)).tolist()
        decibels, agreement = in_decibels(self._signal, divergence), self._agreed / count
        text = Perplexities(divergence, *perplexities)
        return Figures(self._output, None, decibels, agreement, text=text)

    def signs(self, scores: tf.Tensor, inputs: Sequence[Any], random: Any) -> np.ndarray:
        """Draw a vector g at the output, for which (g . e)^2 is on average what an error e costs.

        That cost is the share of an example's signal. The covariance of g is the Fisher
        information, which gives the divergence to second order.
        """
        roots = tf.exp(log_probabilities(scores, self._language) / 2).numpy()
        flips = 2 * random.integers(0, 2, roots.shape, np.int8) - 1
        if self._language.gives_probabilities:
            drawn = flips / np.maximum(roots, 1e-6)
        else:
            drawn = flips * roots
            drawn -= np.square(roots) * drawn.sum(-1, keepdims=True)
        is_text = self._language.is_text(inputs)
        factor = math.sqrt(len(is_text) / (2 * self._signal * max(is_text.sum(), 1)))
        return drawn * (is_text * factor).astype(np.float32)[..., None]
