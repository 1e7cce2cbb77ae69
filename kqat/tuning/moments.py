"""The statistics of a kernel's inputs by which its rounding is optimized, in bounded memory."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tensorflow as tf

from kqat.layers.linear import QuantizedLinear
from kqat.numerics.convolution import convolve_fixed
from kqat.numerics.gptq import Factors, damp, factorize
from kqat.tuning.kernel_edits import can_shift

# A Gram matrix of this many inputs takes 85 MB. More are split into parts, whose weights make up
# only for the errors within that part.
MOST_INPUTS = 4608
_VALUES_AT_ONCE = 2**24  # of patches, or of the input if that has more
# An input that varies by less than this share of its energy cannot be trusted with a correction.
_ROUND_OFF = 1e-5


@dataclass(frozen=True)
class Moments:
    """Of some rows of a kernel's matrix. Each array has a leading axis of groups.

    The products are taken about the means, if the layer has a bias to take those up.

    Attributes:
        rows: Which rows.
        mean: That of their inputs.
        gram: The mean products of those inputs, damped.
        miss: The mean error of the output, which earlier layers' errors in those inputs cause.
        cross: The mean products of the inputs with that error.
    """

    rows: slice
    mean: np.ndarray
    gram: np.ndarray
    miss: np.ndarray
    cross: np.ndarray

    @cached_property
    def factors(self) -> Factors:
        return factorize(self.gram)


class Inputs:
    """What a layer reads. It gives the `Moments` of each part of the kernel in turn.

    Args:
        layer: One with a convolution or a Dense.
        x: Its input.
        exact: Its input with nothing rounded, and the matrix that reads that. None if it is `x`.
        stands_for: How many examples the damping is to suit, if `x` is only a sample of them.

    Attributes:
        groups: How many groups the kernel has.
        positions: At how many places it is applied.
    """

    def __init__(
        self,
        layer: QuantizedLinear,
        x: tf.Tensor,
        exact: tuple[tf.Tensor, np.ndarray] | None = None,
        stands_for: int | None = None,
    ) -> None:
        self._layer, self._x, self._exact = layer, np.asarray(x), exact
        self.groups, each, size = self._patches(self._x[:1]).shape
        self.positions = each * (stands_for or len(x))
        values = max(self.groups * each * size, x.shape[1:].num_elements())
        self._step = max(_VALUES_AT_ONCE // values, 1)
        edges = np.linspace(0, size, -(-size // MOST_INPUTS) + 1).astype(int).tolist()
        self._parts = list(itertools.starmap(slice, itertools.pairwise(edges)))
        self._whole = self._measure(self._parts[0]) if len(self._parts) == 1 else None

    def __iter__(self) -> Iterator[Moments]:
        return iter([self._whole]) if self._whole else map(self._measure, self._parts)

    def _patches(self, x: np.ndarray) -> np.ndarray:
        return self._layer.linear.patches(x, self._layer.kernel_shape)

    def _errors(self, rows: slice, before_kernel: bool) -> Iterator[np.ndarray]:
        """Each chunk's, as [groups, positions, outputs], or with the kernel's rows for outputs."""
        assert self._exact is not None
        (exact, matrix), linear = self._exact, self._layer.linear
        part = np.zeros_like(matrix)
        part[rows] = matrix[rows]
        kernel = linear.as_kernel(tf.constant(part), self._layer.kernel_shape)
        for chunk in self._chunks():
            error = np.asarray(exact)[chunk] - self._x[chunk]
            if before_kernel:
                yield self._patches(error)[..., rows]
            else:
                miss = np.asarray(convolve_fixed(linear, tf.convert_to_tensor(error), kernel))
                yield miss.reshape(-1, self.groups, miss.shape[-1] // self.groups).swapaxes(0, 1)

    def _chunks(self) -> list[slice]:
        return [slice(start, start + self._step) for start in range(0, len(self._x), self._step)]

    def _narrow_kernel(self, rows: slice) -> np.ndarray | None:
        """These rows by group, if they are so few that it is quicker to apply them to the sums."""
        if self._exact is None:
            return None
        kernel = grouped(self._exact[1][rows], self.groups)
        return kernel if kernel.shape[1] < 2 * kernel.shape[2] else None

    def _measure(self, rows: slice) -> Moments:
        kernel = self._narrow_kernel(rows)
        errors = self._errors(rows, kernel is not None) if self._exact else None
        count, centre, totals = 0, None, list[np.ndarray]()
        for chunk in self._chunks():
            found = self._patches(self._x[chunk])[..., rows]
            ones = np.ones((1, found.shape[1]), np.float32)
            # The sums are in float32. About zero, a small variance is lost in its squared mean.
            centre = ones @ found / found.shape[1] if centre is None else centre
            found = found - centre
            error = next(errors) if errors else found[..., :0]
            terms = [ones @ found, found.mT @ found, ones @ error, found.mT @ error]
            for total, term in zip(totals, terms, strict=False):
                total += term
            count, totals = count + found.shape[1], totals or terms
        offset, gram, miss, cross = (np.divide(total, count, out=total) for total in totals)
        if kernel is not None:
            miss, cross = miss @ kernel, cross @ kernel
        mean = offset + centre
        gram -= offset.mT * offset
        cross -= offset.mT * miss
        diagonal = np.einsum("gii->gi", gram)
        diagonal += _ROUND_OFF * (np.abs(diagonal) + mean[:, 0] ** 2)
        if not can_shift(self._layer):
            gram += mean.mT * mean
            cross += mean.mT * miss
        damp(gram, self.positions)
        return Moments(rows, mean, gram, miss, cross)


def grouped(matrix: np.ndarray, groups: int) -> np.ndarray:
    """A kernel's matrix as [groups, rows, outputs]."""
    return np.stack(np.split(matrix, groups, -1))
