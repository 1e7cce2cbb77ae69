"""The statistics of a kernel's inputs that optimized rounding needs, gathered in bounded memory.

GPTQ weighs a kernel's rounding errors by the Gram matrix of its inputs, which is the Hessian of the
layer's squared error. A convolution's inputs are its patches. `refitting.py` uses these statistics
to choose codes, and the search uses them to predict what a bit width will cost.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core.numerics.convolution import convolve_fixed
from kqat.core.numerics.gptq import Factors, damp, factorize, solve
from kqat.layers import QuantizedLinear
from kqat.tuning.chunked import ChunkedArray
from kqat.tuning.kernel_edits import can_shift
from kqat.tuning.threads import WORKERS, side_by_side

# A Gram matrix of this many inputs takes 85 MB. More are split into parts, whose weights make up
# only for the errors within that part.
MOST_INPUTS = 4608
_VALUES_AT_ONCE = 2**24  # of patches, or of the input if that has more
_GRAM_VALUES_AT_ONCE = 2**27  # over all threads, each of which sums a matrix of its own
_VALUES_FOR_CENTRE = 2**18  # enough for a rough mean, about which the products are summed
# An input that varies by less than this share of its energy cannot be trusted with a correction.
_ROUND_OFF = 1e-5
# In medians. A few tokens, such as a text's first, have errors so large that they would rule a fit.
_GREATEST_TOKEN_ERROR = 3.0

Examples = np.ndarray | ChunkedArray


class Exact(NamedTuple):
    """What shows the errors that earlier layers cause in a layer's output.

    Attributes:
        x: The layer's input with nothing rounded.
        matrix: The folded matrix that reads it, of shape [rows, output channels].
        fits_tokens: Whether a Dense on tokens is to be fitted to those errors.
        skipped: A tensor that is added to such a Dense's output, exact and then rounded. Its errors
            count too. None if there is none.
    """

    x: Examples
    matrix: np.ndarray
    fits_tokens: bool = False
    skipped: tuple[Examples, Examples] | None = None


@dataclass(frozen=True)
class Moments:
    """The statistics of the inputs to some rows of a kernel's matrix.

    The products are taken about the means if the layer has a bias to absorb those, else about 0.
    The last three arrays describe the error that earlier layers' rounding causes in this layer's
    output. They are empty if no exact input was given.

    Attributes:
        rows: Which rows of the matrix.
        mean: The mean of each input, of shape [groups, 1, rows].
        gram: The mean products of the inputs, damped, of shape [groups, rows, rows].
        mean_error: The mean of that error, of shape [groups, 1, outputs].
        cross: The mean products of the inputs with that error, of shape [groups, rows, outputs].
        chance: Half the difference in `cross` between two halves of the examples. It is None unless
            a Dense on tokens is fitted.
    """

    rows: slice
    mean: np.ndarray
    gram: np.ndarray
    mean_error: np.ndarray
    cross: np.ndarray
    chance: np.ndarray | None = None

    @cached_property
    def factors(self) -> Factors:
        """The factorization of `gram`, for GPTQ and for least squares."""
        return factorize(self.gram)

    def correction(self) -> np.ndarray:
        """The change in these rows that best makes up for the error, by least squares.

        Attention makes the errors of one sequence's tokens alike, so a fit may only learn the
        examples. It is shrunk by the share of its gain that `chance` would give as well.
        """
        change = solve(self.factors, self.cross)
        if self.chance is None:
            return change
        by_chance = np.vdot(self.chance, solve(self.factors, self.chance))
        gain = np.vdot(self.cross, change)
        return change * (1 - by_chance / gain if gain > by_chance else 0)


class KernelInputs:
    """What a layer's kernel reads. Iterating gives the `Moments` of each part of its rows in turn.

    Args:
        layer: A layer with a convolution or a Dense.
        x: A batch of its input, as the quantized model gives it.
        exact: None if earlier layers' errors are of no interest.
        stands_for: How many examples the damping is to suit, if `x` is only a sample of them.

    Attributes:
        groups: How many groups the kernel has. A depthwise one has a group for each input channel.
        positions: At how many places the kernel is applied, over all the examples.
    """

    def __init__(
        self,
        layer: QuantizedLinear,
        x: Examples,
        exact: Exact | None = None,
        stands_for: int | None = None,
    ) -> None:
        self._layer, self._x, self._exact = layer, x, exact
        first = self._patches(self._x[:1])
        self.groups, self._positions_each, size = first.shape
        self.positions = self._positions_each * (stands_for or len(x))
        self._values = max(first.size, x[:1].size)  # for each example
        edges = np.linspace(0, size, -(-size // MOST_INPUTS) + 1).astype(int).tolist()
        self._parts = list(itertools.starmap(slice, itertools.pairwise(edges)))
        # A single part is kept. Several would take too much memory, and are measured on demand.
        self._whole = self._measure(self._parts[0]) if len(self._parts) == 1 else None

    def __iter__(self) -> Iterator[Moments]:
        return iter([self._whole]) if self._whole else map(self._measure, self._parts)

    def _patches(self, x: np.ndarray) -> np.ndarray:
        return self._layer.linear.patches(x, self._layer.kernel_shape)

    def _errors(self, rows: slice, before_kernel: bool) -> Callable[[slice], np.ndarray]:
        """A function from a chunk of the examples to the errors that earlier layers cause in it.

        Those have the shape [groups, positions, outputs], or [groups, positions, rows] if they are
        taken `before_kernel`.
        """
        assert self._exact is not None
        (exact, matrix, _, skipped), linear = self._exact, self._layer.linear
        part = np.zeros_like(matrix)
        part[rows] = matrix[rows]
        kernel = linear.as_kernel(tf.constant(part), self._layer.kernel_shape)

        def of_chunk(chunk: slice) -> np.ndarray:
            error = exact[chunk] - self._x[chunk]
            if before_kernel:
                return self._patches(error)[..., rows]
            after = np.asarray(convolve_fixed(linear, tf.convert_to_tensor(error), kernel))
            if skipped and not rows.start:  # only one part of the rows may make up for it
                after = after + (skipped[0][chunk] - skipped[1][chunk])
            return after.reshape(-1, self.groups, after.shape[-1] // self.groups).swapaxes(0, 1)

        return of_chunk

    def _chunks_by_thread(self, rows: slice) -> list[list[slice]]:
        """Split the examples into chunks that fit in memory, and deal those out to the threads."""
        examples, gram = len(self._x), self.groups * (rows.stop - rows.start) ** 2
        threads = max(min(WORKERS.get(), examples, _GRAM_VALUES_AT_ONCE // gram), 1)
        step = max(min(_VALUES_AT_ONCE // self._values, examples + threads - 1) // threads, 1)
        chunks = [slice(start, start + step) for start in range(0, examples, step)]
        return [chunks[thread::threads] for thread in range(min(threads, len(chunks)))]

    def _kernel_if_small(self, rows: slice) -> np.ndarray | None:
        """The exact kernel's `rows`, by group, if it is quicker to apply them after summing."""
        if self._exact is None or self._exact.skipped:
            return None
        kernel = split_groups(self._exact.matrix[rows], self.groups)
        return kernel if kernel.shape[1] < 2 * kernel.shape[2] else None

    def _measure(self, rows: slice) -> Moments:
        kernel = self._kernel_if_small(rows)
        errors = self._errors(rows, kernel is not None) if self._exact else None
        # The sums are in float32. About zero, a small variance is lost in its squared mean.
        stride = max(len(self._x) * self._values // _VALUES_FOR_CENTRE, 1)
        centre = self._patches(self._x[::stride])[..., rows].mean(1, np.float64, keepdims=True)
        centre = centre.astype(np.float32)

        fits_tokens = bool(self._exact and self._exact.fits_tokens)

        def sums(chunk: slice) -> list[np.ndarray]:
            found = self._patches(self._x[chunk])[..., rows] - centre
            ones = np.ones((1, found.shape[1]), np.float32)
            error = errors(chunk) if errors else found[..., :0]
            if not fits_tokens:
                return [ones @ found, found.mT @ found, ones @ error, found.mT @ error]
            error, middle = _without_outliers(error), found.shape[1] // 2
            first, second = (found[:, x].mT @ error[:, x] for x in np.s_[:middle, middle:])
            return [ones @ found, found.mT @ found, ones @ error, first + second, first - second]

        work, count = self._chunks_by_thread(rows), self._positions_each * len(self._x)
        totals = _sum_in_place(side_by_side(lambda chunks: _sum_in_place(map(sums, chunks)), work))
        offset, gram, *of_errors = (np.divide(x, count, out=x) for x in totals)
        mean_error, cross, *chance = (x if kernel is None else x @ kernel for x in of_errors)
        mean = offset + centre
        gram -= offset.mT * offset
        cross -= offset.mT * mean_error
        diagonal = np.einsum("gii->gi", gram)
        diagonal += _ROUND_OFF * (np.abs(diagonal) + mean[:, 0] ** 2)
        if not can_shift(self._layer):
            gram += mean.mT * mean
            cross += mean.mT * mean_error
        damp(gram, self.positions, self._layer.sites[0].is_float)
        return Moments(rows, mean, gram, mean_error, cross, *chance)


def _without_outliers(errors: np.ndarray) -> np.ndarray:
    """Scale down the positions' errors, of shape [groups, positions, size], that are unusual."""
    sizes = np.linalg.norm(errors, axis=-1, keepdims=True)
    most = _GREATEST_TOKEN_ERROR * np.median(sizes)
    return errors * np.divide(most, sizes, out=np.ones_like(sizes), where=sizes > most)


def _sum_in_place(terms: Iterator[list[np.ndarray]]) -> list[np.ndarray]:
    """Add up several lists of arrays, entry by entry, in the memory of the first list."""
    totals = next(terms)
    for arrays in terms:
        for total, array in zip(totals, arrays, strict=True):
            total += array
    return totals


def split_groups(matrix: np.ndarray, groups: int) -> np.ndarray:
    """Reshape a kernel's matrix from [rows, groups * outputs] to [groups, rows, outputs]."""
    return np.stack(np.split(matrix, groups, -1))
