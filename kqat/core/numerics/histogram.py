"""A summary of any number of values in fixed memory, and the ranges that can be chosen from it.

Calibration fills one `Histogram` for each activation, and then asks it for a range. A range is an
array of its lower and its upper limit, and always holds zero.
"""

import functools
import itertools
import math

import numpy as np

from kqat.core.tensor_format import TensorFormat

# A float32's upper half names a bin less than 1% wide, whatever the data's magnitude.
_BINS = 2**16
_CENTRES = ((np.arange(_BINS, dtype=np.uint32) << 16) | 0x8000).view(np.float32)
_COARSER = 5  # slopes are noisy, so their bins are 2^5 times as wide
# Clipping errs to one side, so its errors add up where those of rounding cancel.
_ONE_SIDED = 4.0
_VALUES_AT_ONCE = 2**17  # so few that they stay in the cache
_SAMPLED_FROM, _LEAST_STRIDE = 2**21, 11  # of so many values, at most one in 11 is counted
_SHARES = np.geomspace(1.0, 0.02, 120)  # the candidate limits, as shares of the extremes


class Histogram:
    """Counts of values, in bins whose width is proportional to their distance from zero.

    Exact zeros play no part in the choice of a range, as every grid holds them.

    Args:
        keep_counts: Whether to count the values. Without, it is faster, and knows only `limits`.

    Attributes:
        limits: The least and the greatest value so far, widened to hold zero.
    """

    def __init__(self, keep_counts: bool = True) -> None:
        self.limits = np.zeros(2)
        self._counts = np.zeros(_BINS, np.int64) if keep_counts else None

    def add(self, values: np.ndarray) -> np.ndarray:
        """Count an array of any shape, and return its own extremes, widened to hold zero."""
        extremes = np.array([values.min(initial=0), values.max(initial=0)], np.float64)
        self.limits = widest(self.limits, extremes)
        if self._counts is not None:
            self._counts += _counts(values)
        return extremes

    def bins(self) -> tuple[np.ndarray, np.ndarray]:
        """List the centres and counts of the bins in use, in rising order, without the zeros."""
        assert self._counts is not None
        used = np.setdiff1d(np.flatnonzero(self._counts), [0, _BINS // 2])
        used = used[np.argsort(_CENTRES[used])]
        return np.clip(_CENTRES[used].astype(np.float64), *self.limits), self._counts[used]

    def percentile_range(self, percentile: float) -> np.ndarray:
        """Find the range that clips `100 - percentile` percent of nonzero values at each end."""
        centres, counts = self.bins()
        spared = counts.sum() * (1 - percentile / 100)
        if spared < 1:
            return self.limits
        low = centres[np.searchsorted(np.cumsum(counts), spared, "right")]
        high = centres[::-1][np.searchsorted(np.cumsum(counts[::-1]), spared, "right")]
        return widest(np.zeros(2), np.array([low, high]))

    def bounded_percentile_range(self, percentile: float, form: TensorFormat) -> np.ndarray:
        """Find the percentile's range, but clip no more than lowers the squared error in `form`."""
        limits = self.percentile_range(percentile)
        if np.array_equal(limits, self.limits):
            return limits
        return widest(limits, self.least_error_range(form))

    def least_error_range(self, form: TensorFormat) -> np.ndarray:
        """Find the range with the least squared error from clipping and rounding to `form`."""
        return self._best_range(form, np.ones_like(self.bins()[0]), 1.0)

    def least_effect_range(self, form: TensorFormat, steepness: "GradientProfile") -> np.ndarray:
        """Find the range whose error changes the model's outputs least.

        Args:
            form: The codes that the grid will have.
            steepness: How strongly the outputs react to a change, at each value of this tensor.
        """
        slopes = steepness.at(self.bins()[0])
        return self._best_range(form, slopes, _ONE_SIDED) if slopes.any() else self.limits

    def _best_range(
        self, form: TensorFormat, slopes: np.ndarray, clipping_weight: float
    ) -> np.ndarray:
        """Search for the range with the least weighted squared error.

        Args:
            form: The codes that the grid will have.
            slopes: For each bin in use, how much a change of its values matters.
            clipping_weight: How much more an error from clipping counts than one from rounding.
        """
        centres, counts = self.bins()
        if not centres.size:
            return self.limits
        intervals = form.highest - form.lowest
        # Clipping moves a value all the way to the limit, over every slope in between.
        heights = np.cumsum([0, *(np.diff(centres) * (slopes[1:] + slopes[:-1]) / 2)])

        # Running sums give each range's error without a pass over the bins.
        moments = counts * heights ** np.arange(3)[:, None]
        below, above = _running_sums(moments), _running_sums(moments[:, ::-1])[:, ::-1]
        by_size = np.argsort(np.abs(centres))
        squares, weights = centres[by_size] ** 2, (counts * slopes**2)[by_size]
        small, large = _running_sums(weights * squares), _running_sums(weights[::-1])[::-1]

        def clipping(sums: np.ndarray, limit: np.ndarray) -> np.ndarray:
            count, first, second = sums[:, np.searchsorted(centres, limit)]
            height = np.interp(limit, centres, heights)
            return second - 2 * height * first + height**2 * count

        def errors(low: np.ndarray, high: np.ndarray) -> np.ndarray:
            if form.symmetric:
                high = np.maximum(-low, high)
                low = -high
            # A value that rounds to zero errs by no more than itself.
            noise = ((high - low) / intervals) ** 2 / 12
            place = np.searchsorted(squares, noise)
            clipped = clipping(below, low) + clipping(above, high)
            return clipping_weight * clipped + small[place] + noise * large[place]

        lows, highs = self.limits[:, None] * _SHARES
        low = high = int(np.argmin(errors(lows, highs)))
        if not form.symmetric:
            low = int(np.argmin(errors(lows, np.full_like(highs, highs[high]))))
            high = int(np.argmin(errors(np.full_like(lows, lows[low]), highs)))
        return np.array([lows[low], highs[high]])


class GradientProfile:
    """The typical size of the outputs' gradient, as a function of one activation's value.

    A saturating function such as tanh makes the outputs flat at large values, so clipping those is
    cheap. Elsewhere, a small measured gradient at rare values may be chance.

    Args:
        may_be_flat_below: Whether to believe gradients below the average at negative values.
        may_be_flat_above: Whether to believe them at positive values.
    """

    def __init__(self, may_be_flat_below: bool, may_be_flat_above: bool) -> None:
        self._may_be_flat = may_be_flat_below, may_be_flat_above
        self._counts, self._squares = np.zeros((2, _BINS >> _COARSER))

    def add(self, values: np.ndarray, gradients: np.ndarray) -> None:
        """Take in a batch of an activation's values, and their gradients in the same shape."""
        size = len(self._counts)
        for part, slopes in zip(_chunks(values), _chunks(gradients), strict=True):
            bins = _bins_of(part, size)
            self._counts += np.bincount(bins, minlength=size)
            self._squares += np.bincount(bins, np.square(slopes, dtype=float), size)

    def at(self, values: np.ndarray) -> np.ndarray:
        """Estimate the root mean square gradient at each of these values."""
        used = np.setdiff1d(np.flatnonzero(self._counts), [0, len(self._counts) // 2])
        if not used.size:
            return np.zeros_like(values)
        centres = _CENTRES[(used << _COARSER) + 2 ** (_COARSER - 1)]
        order = np.argsort(centres)
        mean_squares = self._squares[used] / self._counts[used]
        squares = np.interp(values, centres[order], mean_squares[order])
        average = self._squares[used].sum() / self._counts[used].sum()
        is_believed = np.where(values < 0, *self._may_be_flat)
        return np.sqrt(np.where(is_believed, squares, np.maximum(squares, average)))


def _chunks(values: np.ndarray) -> list[np.ndarray]:
    flat = np.asarray(values, np.float32).ravel()
    return np.split(flat, range(_VALUES_AT_ONCE, flat.size, _VALUES_AT_ONCE))


def _bins_of(values: np.ndarray, bins: int) -> np.ndarray:
    """Find each float32 value's bin, from its leading bits. `bins` is a power of two."""
    return np.right_shift(values.view(np.uint32), 33 - bins.bit_length(), dtype=np.intp)


def _totals(values: np.ndarray) -> np.ndarray:
    """Count how many of the values each bin holds."""
    found = (np.bincount(_bins_of(part, _BINS), minlength=_BINS) for part in _chunks(values))
    return functools.reduce(np.add, found)


def _counts(values: np.ndarray) -> np.ndarray:
    """Count the values by bin, and save time on a large array by sampling.

    The hundredth with the greatest magnitudes decides a range, so that is still counted exactly.
    """
    if values.size < _SAMPLED_FROM:
        return _totals(values)
    # A stride that shared a factor with an axis would meet only some of its channels or rows.
    stride = next(n for n in itertools.count(_LEAST_STRIDE) if math.gcd(n, values.size) == 1)
    sampled = _totals(values.ravel()[::stride]) * stride
    by_size = sampled[: _BINS // 2] + sampled[_BINS // 2 :]
    first = int(np.searchsorted(np.cumsum(by_size), 0.99 * by_size.sum())) + 1
    edge = np.uint32(min(first, _BINS // 2 - 1) << 16).view(np.float32)
    rare = np.concatenate([part[np.abs(part) >= edge] for part in _chunks(values)])
    return np.where(np.arange(_BINS) % (_BINS // 2) >= first, _totals(rare), sampled)


def _running_sums(x: np.ndarray) -> np.ndarray:
    """Sum the first none, one, two and so on of the values along the last axis."""
    return np.cumsum(np.insert(x, 0, 0, -1), -1)


def widest(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Find the narrowest range that holds both of two ranges."""
    return np.array([np.minimum(a[0], b[0]), np.maximum(a[1], b[1])])
