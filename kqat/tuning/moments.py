"""The statistics of a kernel's inputs by which its rounding is optimized, in bounded memory."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tensorflow as tf

from kqat.core.numerics.convolution import convolve_fixed
from kqat.core.numerics.gptq import Factors, damp, factorize
from kqat.layers.linear import QuantizedLinear
from kqat.tuning.kernel_edits import can_shift
from kqat.tuning.threads import worker_count

# A Gram matrix of this many inputs takes 85 MB. More are split into parts, whose weights make up
# only for the errors within that part.
MOST_INPUTS = 4608
_VALUES_AT_ONCE = 2**24  # of patches, or of the input if that has more
_GRAM_VALUES_AT_ONCE = 2**27  # over all threads, each of which sums a matrix of its own
_VALUES_FOR_CENTRE = 2**18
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
        first = self._patches(self._x[:1])
        self.groups, self._positions_each, size = first.shape
        self.positions = self._positions_each * (stands_for or len(x))
        self._values = max(first.size, x.shape[1:].num_elements())  # for each example
        edges = np.linspace(0, size, -(-size // MOST_INPUTS) + 1).astype(int).tolist()
        self._parts = list(itertools.starmap(slice, itertools.pairwise(edges)))
        self._whole = self._measure(self._parts[0]) if len(self._parts) == 1 else None

    def __iter__(self) -> Iterator[Moments]:
        return iter([self._whole]) if self._whole else map(self._measure, self._parts)

    def _patches(self, x: np.ndarray) -> np.ndarray:
        return self._layer.linear.patches(x, self._layer.kernel_shape)

    def _errors(self, rows: slice, before_kernel: bool) -> Callable[[slice], np.ndarray]:
        """Each chunk's, as [groups, positions, outputs], or with the kernel's rows for outputs."""
        assert self._exact is not None
        (exact, matrix), linear = self._exact, self._layer.linear
        part = np.zeros_like(matrix)
        part[rows] = matrix[rows]
        kernel = linear.as_kernel(tf.constant(part), self._layer.kernel_shape)
        exact = np.asarray(exact)

        def of_chunk(chunk: slice) -> np.ndarray:
            error = exact[chunk] - self._x[chunk]
            if before_kernel:
                return self._patches(error)[..., rows]
            miss = np.asarray(convolve_fixed(linear, tf.convert_to_tensor(error), kernel))
            return miss.reshape(-1, self.groups, miss.shape[-1] // self.groups).swapaxes(0, 1)

        return of_chunk

    def _shares(self, rows: slice) -> list[list[slice]]:
        """For each thread, its chunks of the examples."""
        examples, gram = len(self._x), self.groups * (rows.stop - rows.start) ** 2
        threads = max(min(worker_count(), examples, _GRAM_VALUES_AT_ONCE // gram), 1)
        step = max(min(_VALUES_AT_ONCE // self._values, examples + threads - 1) // threads, 1)
        chunks = [slice(start, start + step) for start in range(0, examples, step)]
        return [chunks[thread::threads] for thread in range(min(threads, len(chunks)))]

    def _narrow_kernel(self, rows: slice) -> np.ndarray | None:
        """These rows by group, if they are so few that it is quicker to apply them to the sums."""
        if self._exact is None:
            return None
        kernel = grouped(self._exact[1][rows], self.groups)
        return kernel if kernel.shape[1] < 2 * kernel.shape[2] else None

    def _measure(self, rows: slice) -> Moments:
        kernel = self._narrow_kernel(rows)
        errors = self._errors(rows, kernel is not None) if self._exact else None
        # The sums are in float32. About zero, a small variance is lost in its squared mean.
        stride = max(len(self._x) * self._values // _VALUES_FOR_CENTRE, 1)
        centre = self._patches(self._x[::stride])[..., rows].mean(1, np.float64, keepdims=True)
        centre = centre.astype(np.float32)

        def sums(chunk: slice) -> list[np.ndarray]:
            found = self._patches(self._x[chunk])[..., rows] - centre
            ones = np.ones((1, found.shape[1]), np.float32)
            error = errors(chunk) if errors else found[..., :0]
            return [ones @ found, found.mT @ found, ones @ error, found.mT @ error]

        shares, count = self._shares(rows), self._positions_each * len(self._x)
        with ThreadPoolExecutor(len(shares)) as pool:
            totals = _added(pool.map(lambda chunks: _added(map(sums, chunks)), shares))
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


def _added(terms: Iterator[list[np.ndarray]]) -> list[np.ndarray]:
    """The sums of several lists of arrays, in the memory of the first."""
    totals = next(terms)
    for arrays in terms:
        for total, array in zip(totals, arrays, strict=True):
            total += array
    return totals


def grouped(matrix: np.ndarray, groups: int) -> np.ndarray:
    """A kernel's matrix as [groups, rows, outputs]."""
    return np.stack(np.split(matrix, groups, -1))
