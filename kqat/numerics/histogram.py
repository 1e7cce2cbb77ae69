"""A summary of any number of values in fixed memory, and the ranges that can be chosen from it."""

import numpy as np

from kqat.numerics.grid import Codes

# A float32's upper half names a bin less than 1% wide, whatever the data's magnitude.
_BINS = 2**16
_CENTRES = ((np.arange(_BINS, dtype=np.uint32) << 16) | 0x8000).view(np.float32)
_SHARES = np.geomspace(1.0, 0.02, 120)


class Histogram:
    """Exact zeros are counted apart, as every grid holds them. `keep_counts=False` is faster."""

    def __init__(self, keep_counts: bool = True) -> None:
        self.limits = np.zeros(2)
        self._counts = np.zeros(_BINS, np.int64) if keep_counts else None

    def add(self, values: np.ndarray) -> np.ndarray:
        """Count the values, and return their least and greatest."""
        extremes = np.array([values.min(initial=0), values.max(initial=0)], np.float64)
        self.limits = widest(self.limits, extremes)
        if self._counts is not None:
            bits = np.ascontiguousarray(values, np.float32).ravel().view(np.uint32)
            self._counts += np.bincount(bits >> 16, minlength=_BINS)
        return extremes

    def bins(self) -> tuple[np.ndarray, np.ndarray]:
        """The centres and counts of the bins in use, in rising order, without the zeros."""
        assert self._counts is not None
        used = np.setdiff1d(np.flatnonzero(self._counts), [0, _BINS // 2])
        used = used[np.argsort(_CENTRES[used])]
        return np.clip(_CENTRES[used].astype(np.float64), *self.limits), self._counts[used]

    def percentile_range(self, percentile: float) -> np.ndarray:
        centres, counts = self.bins()
        spared = counts.sum() * (1 - percentile / 100)
        if spared < 1:
            return self.limits
        low = centres[np.searchsorted(np.cumsum(counts), spared, "right")]
        high = centres[::-1][np.searchsorted(np.cumsum(counts[::-1]), spared, "right")]
        return widest(np.zeros(2), np.array([low, high]))

    def least_error_range(self, codes: Codes) -> np.ndarray:
        """The range whose squared error, from clipping and from rounding, is least."""
        centres, counts = self.bins()
        intervals = codes.highest - codes.lowest

        def errors(low: np.ndarray, high: np.ndarray) -> np.ndarray:
            low, high = low[:, None], high[:, None]
            if codes.symmetric:
                high = np.maximum(-low, high)
                low = -high
            clipped = (centres - np.clip(centres, low, high)) ** 2
            # A value that rounds to zero errs by no more than itself.
            rounded = np.minimum(((high - low) / intervals) ** 2 / 12, centres**2)
            return (clipped + rounded) @ counts

        lows, highs = self.limits[:, None] * _SHARES
        low = high = int(np.argmin(errors(lows, highs)))
        if not codes.symmetric:
            low = int(np.argmin(errors(lows, np.full_like(highs, highs[high]))))
            high = int(np.argmin(errors(np.full_like(lows, lows[low]), highs)))
        return np.array([lows[low], highs[high]])


def widest(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.array([np.minimum(a[0], b[0]), np.maximum(a[1], b[1])])
