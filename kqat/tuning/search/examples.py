"""`auto_quantize`'s data: a sample to choose by, examples to check on, and batches to train on."""

from collections.abc import Iterator, Sequence
from typing import Any

from kqat.errors import KqatError
from kqat.model import feeding
from kqat.model.sampling import Batch, Sample
from kqat.model.sensitivity import Probe
from kqat.tuning.recipe.lessons import lessons
from kqat.tuning.rounding import held_batch

_SAMPLE_SIZE = 512
_MOST_ROUNDED_ON = 2048  # with the data for training at hand
_ONE_HELD_OUT_IN, _FEWEST_HELD_OUT = 5, 4
_MOST_HELD_OUT, _MOST_HELD_OUT_OF_TRAINING = 64, 512


class Examples:
    """One pass over the data, in bounded memory.

    Attributes:
        sample: What the search measures on. It starts with the examples that check the rounding.
        checks: How many those are. 0 if there are too few examples to spare any.
        held_out: Those, and with enough data more, which training never sees.
    """

    def __init__(self, data: Any, ports: Sequence[feeding.Port], steps: int) -> None:
        most = _MOST_HELD_OUT_OF_TRAINING if steps else _MOST_HELD_OUT
        size = max(_SAMPLE_SIZE, most * _ONE_HELD_OUT_IN)
        # A generator cannot be read again, so training has only what is kept of it now.
        is_read_once = feeding.is_read_once(data)
        kept = Sample(max(size, steps * feeding.BATCH_SIZE) if is_read_once else size)
        batches = max(feeding.MOST_BATCHES, steps if is_read_once else 0)
        for batch in feeding.batches(data, ports, "The data", most=batches):
            kept.add(batch)
        count = min(max(len(kept) // _ONE_HELD_OUT_IN, _FEWEST_HELD_OUT), most)
        count = count if len(kept) >= 2 * count else 0
        if steps and not count:
            raise KqatError(
                f"The data has {len(kept)} examples, and training needs {2 * _FEWEST_HELD_OUT} to "
                "check itself on some. Give hundreds, or leave out steps."
            )
        self.checks = min(count, _MOST_HELD_OUT)
        self.sample = kept.part(count - self.checks, count - self.checks + _SAMPLE_SIZE)
        self.held_out = kept.part(0, count)
        self._for_rounding = kept.part(count, count + _MOST_ROUNDED_ON if steps else _SAMPLE_SIZE)
        self._data, self._ports = kept if is_read_once and steps else data, ports

    def for_rounding(self, probe: Probe) -> Batch:
        return held_batch(self._for_rounding, probe)

    def for_training(self) -> Iterator[Batch]:
        return lessons(self._data, self._ports, self.held_out)
