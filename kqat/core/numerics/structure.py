"""The zeros of a pruned kernel and the shared values of a clustered one.

Conversion looks for them in the float model's kernels with `find_structure`. The quantized layer
then projects its kernel and its gradient onto the `Structure`, so that training keeps it.
"""

import base64
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

# Training leaves no weight at exactly zero, so a few percent of zeros were put there.
_LEAST_SPARSITY = 0.05
_LEAST_ZEROS = 4
_MOST_CLUSTERS = 256  # in a whole kernel: as many as one byte can index
_LEAST_CHANNELS = 4  # from this many, equal counts of values in all channels are no accident
_MOST_CLUSTERS_A_CHANNEL = 32


@dataclass(frozen=True, eq=False)
class Structure:
    """Which weights of a kernel are held at zero, and which share one value.

    Attributes:
        groups: For each weight, 0 if it is held at zero. Otherwise the number of its cluster, or 1
            if the kernel is not clustered.
        is_clustered: Whether the weights of a group share their value.
    """

    groups: np.ndarray
    is_clustered: bool

    def __call__(self, weights: Any) -> tf.Tensor:
        """Project a kernel, or its gradient, onto the nearest tensor that has this structure."""
        weights, groups = tf.convert_to_tensor(weights), self._groups_tensor
        if not self.is_clustered:
            return tf.where(groups, weights, tf.zeros_like(weights))
        shares = self._shares
        # In float64, so that the mean of equal values is that very value.
        sums = tf.math.unsorted_segment_sum(tf.cast(weights, tf.float64), groups, len(shares))
        return tf.gather(tf.cast(sums * shares, weights.dtype), groups)

    @cached_property
    def _groups_tensor(self) -> tf.Tensor:
        with tf.init_scope():  # one copy, which every traced step captures
            return tf.constant(self.groups.astype(np.int32 if self.is_clustered else bool))

    @cached_property
    def _shares(self) -> np.ndarray:
        """Each member's share in its group's value."""
        shares = 1 / np.maximum(np.bincount(self.groups.ravel()), 1)
        shares[0] = 0
        return shares

    @property
    def has_zero_rows(self) -> bool:
        """Whether all the weights of some input channel are held at zero."""
        by_input = np.moveaxis(self.groups, -2, 0).reshape(self.groups.shape[-2], -1)
        return not by_input.any(1).all()

    def __str__(self) -> str:
        zeros = np.mean(self.groups == 0)
        pruned = [f"{zeros:.0%} pruned"] if zeros else []
        clustered = [f"{self.groups.max()} clusters"] if self.is_clustered else []
        return ", ".join(pruned + clustered)

    def get_config(self) -> dict[str, Any]:
        """Describe the structure in JSON's types, with the groups compressed."""
        text = base64.b64encode(zlib.compress(self.groups.astype("<u4").tobytes(), 1)).decode()
        return {"groups": text, "shape": list(self.groups.shape), "is_clustered": self.is_clustered}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Structure":
        groups = np.frombuffer(zlib.decompress(base64.b64decode(config["groups"])), "<u4")
        return cls(_compact(groups.reshape(config["shape"])), config["is_clustered"])


def find_structure(kernel: np.ndarray, is_table: bool = False) -> Structure | None:
    """Detect from its values whether a kernel was pruned or clustered.

    Args:
        kernel: The values, in Keras's layout.
        is_table: Whether it is an embedding table. Its rows of zeros then count as entries that
            have yet to be learned, and not as pruned.

    Returns:
        The structure, or None if there is none or an initializer explains it.
    """
    if kernel.ndim < 2 or not kernel.size:
        return None
    # A depthwise kernel's last axis is its multiplier.
    channels = kernel.shape[-2] if kernel.ndim > 2 and kernel.shape[-1] == 1 else kernel.shape[-1]
    matrix = kernel.reshape(-1, channels)
    zeros = matrix == 0
    if is_table:
        zeros &= ~zeros.all(1, keepdims=True)
    is_pruned = zeros.sum() >= max(_LEAST_ZEROS, _LEAST_SPARSITY * zeros.size)
    clusters = _clusters(matrix)
    if (not is_pruned and clusters is None) or _is_from_initializer(matrix):
        return None
    groups = ~zeros if clusters is None else clusters
    return Structure(_compact(groups.reshape(kernel.shape)), clusters is not None)


def _is_from_initializer(matrix: np.ndarray) -> bool:
    """Whether the matrix looks like zeros, a constant, an identity or a bilinear filter.

    Such initializers give each channel the same values, or none at all.
    """
    columns = np.sort(matrix[:, matrix.any(0)], 0)
    if columns.shape[1] < 2:
        return len(np.unique(columns[columns != 0])) < 2
    return bool(np.all(columns == columns[:, :1]))


def _clusters(matrix: np.ndarray) -> np.ndarray | None:
    """Number each weight's cluster, if the whole kernel or else each channel has few values."""
    # The first column is a cheap way to turn most kernels down.
    if len(np.unique(matrix[:, 0])) > _MOST_CLUSTERS + 1:
        return None
    whole = _number_values(matrix, _MOST_CLUSTERS)
    if whole is not None:
        return whole
    first, most = matrix[:, 0], _MOST_CLUSTERS_A_CHANNEL
    if first.any() and _number_values(first, most, needs_only_a_pair=True) is None:
        return None
    # A small kernel may have nearly as many clusters as weights. Chance gives no channel a pair.
    counts = {len(np.unique(column[column != 0])) for column in matrix.T}
    is_regular = len(counts) == 1 and matrix.shape[1] >= _LEAST_CHANNELS
    groups, taken = np.zeros(matrix.shape, np.int64), 0
    for channel, column in enumerate(matrix.T):
        numbers = _number_values(column, most, needs_only_a_pair=is_regular)
        if numbers is None:
            return None
        groups[:, channel] = np.where(numbers > 0, numbers + taken, 0)
        taken += numbers.max()
    return groups


def _number_values(
    weights: np.ndarray, most: int, needs_only_a_pair: bool = False
) -> np.ndarray | None:
    """Number each weight's value from 1, with 0 for zero. Returns None unless values repeat.

    There may be `most` different values. They must be at most half as many as the nonzero weights,
    or with `needs_only_a_pair` just one fewer.
    """
    values = np.unique(weights[weights != 0])
    count = np.count_nonzero(weights)
    limit = min(most, count - 1 if needs_only_a_pair else count / 2)
    if len(values) > limit or _is_fine_grid(values):
        return None
    return np.where(weights == 0, 0, np.searchsorted(values, weights) + 1)


def _is_fine_grid(values: np.ndarray) -> bool:
    """Whether there are many evenly spaced values, as after an earlier quantization."""
    if len(values) <= 2 * _MOST_CLUSTERS_A_CHANNEL:
        return False
    units = values / np.diff(values).min()
    return bool(np.abs(units - np.round(units)).max() < 0.05)


def _compact(groups: np.ndarray) -> np.ndarray:
    """Store the groups' numbers in the smallest integer type that holds them."""
    return groups.astype(np.min_scalar_type(int(groups.max())))
