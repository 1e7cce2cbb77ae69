"""Optimized rounding: choosing each weight's code by its effect on the layer's output.

The layers are visited in order, each on the inputs that the already rounded layers give it.
`refitting.py` does the work on one layer. Users call `optimize_rounding`, and the search calls
`round_kernels`.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kqat.analysis.language import data_inputs, find_language
from kqat.analysis.sensitivity import Probe
from kqat.convert.tasks import tokenized
from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Batch, Sample
from kqat.core.numerics.grid import NO_CLAMP
from kqat.layers import Key, LayerCall, Mode, Replay, Signal
from kqat.tuning.chunked import ChunkedWalk
from kqat.tuning.kernel_edits import can_shift
from kqat.tuning.moments import Exact
from kqat.tuning.progress import Progress
from kqat.tuning.refitting import FEWEST_EXAMPLES, can_refit, is_on_tokens, refit
from kqat.tuning.threads import serial_blas

_MOST_EXAMPLES = 2**14
_HELD_VALUES = 2**26  # of the largest tensor, for all the examples that are held at once
_CHUNK_VALUES = 2**22  # and for those that go through an operator at once
_MOST_TOKENS = 2**14  # each is an example for a Dense on a sequence
_GREATEST_ROOM = 8  # the factor on those limits before training, which takes more memory anyway


def optimize_rounding(q: compat.Model, data: Any, *, verbose: bool | None = None) -> None:
    """Move the kernels and biases of `q` to the codes that best keep its unrounded outputs.

    It goes through the layers once, and needs neither labels nor gradients. Call it after
    calibration and before any training. It matters most below 8 bits. Layers that are frozen,
    transposed, called twice, tied or rounded by a custom quantizer stay as they are. A pruned
    kernel keeps its zeros, and of a clustered layer only the bias moves.

    Args:
        q: A calibrated model, which is changed in place. An error or an interrupt undoes that.
        data: Whatever `model.predict` takes: a few hundred examples. Of more than fit in memory
            together (0.25 GB for the model's largest tensor), a random sample is used.
        verbose: Show a progress bar. By default, only on a terminal.

    Raises:
        KqatError: If `q` is not calibrated, or has NaN or infinite weights.
    """
    replay = Replay(q)
    replay.check_deployable()
    sample = Sample(_MOST_EXAMPLES)
    for batch in feeding.batches(tokenized(q, data), replay.input_ports, "The data"):
        sample.add(batch)
    if len(sample) < FEWEST_EXAMPLES:
        warnings.warn(
            f"The data has {len(sample)} example(s), too few to improve the rounding of a Dense "
            "layer on vectors, so those stay as they are. Give a few hundred.",
            stacklevel=2,
        )
    chunks = rounding_chunks(sample, Probe(replay, sample))
    progress, undo = Progress(q, verbose), compat.keep_weights(q)
    try:
        round_kernels(replay, chunks, lambda calls: progress.bar(calls, len(calls), "layer"))
    except BaseException:
        undo()
        raise


def rounding_chunks(sample: Sample, probe: Probe, trained_on: int = 0) -> list[Batch]:
    """As many of the sample's examples as rounding can hold in memory, in batches of one size.

    `probe` gives the sizes of the model's tensors. Only the most common shape is taken.
    `trained_on` is how many examples training will then read. A language model gets as many, within
    wider limits, as the fit of its kernels needs far more tokens than GPTQ does.
    """
    replay = probe.replay
    kernels = [call for call in replay.calls if call.site.op == "Linear"]
    before_last = replay.calls[: replay.calls.index(kernels[-1]) if kernels else 0]
    largest = max(
        probe.sizes[key] for key in (*replay.inputs, *(x.outputs[0] for x in before_last))
    )
    count = int(_HELD_VALUES // largest)
    for call in (x for x in kernels if is_on_tokens(x.layer)):
        tokens = probe.sizes[call.outputs[0]] / call.layer.kernel_shape[-1]
        count = min(count, max(int(_MOST_TOKENS // max(tokens, 1)), FEWEST_EXAMPLES))
    if probe.layouts[0].language:
        count = min(max(count, trained_on), _GREATEST_ROOM * count)
    batch = next(sample.batches(max(count, 1)))
    count = len(batch[0])
    size = max(count // math.ceil(count * largest / _CHUNK_VALUES), 1)
    return [[x[end - size : end] for x in batch] for end in range(size, count + 1, size)]


def count_examples(chunks: Sequence[Batch]) -> int:
    """How many examples there are in all the batches."""
    return sum(len(chunk[0]) for chunk in chunks)


@serial_blas()
def round_kernels(
    replay: Replay,
    chunks: Sequence[Batch],
    progress: Callable[[list[LayerCall]], Iterable[LayerCall]],
    frozen_too: bool = False,
) -> None:
    """Optimize a model's rounding in place.

    Args:
        replay: A calibrated model.
        chunks: The examples to fit to, from `rounding_chunks`.
        progress: Wraps the list of the calls to round, to show a bar.
        frozen_too: Also change the layers that are not trainable.
    """
    calls = Counter(call.layer for call in replay.calls)
    due = [x for x in replay.calls if calls[x.layer] == 1 and can_refit(x.layer, frozen_too)]
    rounded = ChunkedWalk(replay, chunks, Mode.DEPLOYED, due)
    fits_tokens = _has_many_tokens(replay, chunks)
    # Only a fit to the unrounded outputs and the correction of a bias need a second, exact walk.
    is_exact = fits_tokens or any(can_shift(x.layer) or not is_on_tokens(x.layer) for x in due)
    exact = ChunkedWalk(replay, chunks, Mode.FLOAT, due) if is_exact else None

    def advance_exact(walk: ChunkedWalk, call: LayerCall, signals: list[Signal]) -> Exact:
        is_fitted = fits_tokens and is_on_tokens(call.layer)
        x, key = walk.advance()[1], _skip_connection(replay, call) if is_fitted else None
        skipped = None if key is None else (walk.values_of(key), rounded.values_of(key))
        return Exact(x, call.layer.folded_matrix(signals)[0], is_fitted, skipped)

    undo = redo = lambda: None
    for call in progress(due):
        signals, x = rounded.advance()
        undo()  # the exact walk has yet to run the layer that was rounded last
        unrounded = advance_exact(exact, call, signals) if exact else None
        redo()
        undo = compat.keep_weights(call.layer)
        refit(call.layer, signals, x, unrounded)
        redo = compat.keep_weights(call.layer)
        del signals, x, unrounded  # or the walks could not release them


def _has_many_tokens(replay: Replay, chunks: Sequence[Batch]) -> bool:
    """Whether a language model has the tokens for which a fit of its kernels repays its time."""
    language = find_language(replay)
    return bool(language and sum(x[language.tokens].size for x in chunks) > _MOST_TOKENS)


def _skip_connection(replay: Replay, call: LayerCall) -> Key | None:
    """The earlier tensor to which a call's result is added, if that is its only use."""
    reader = _only_reader(replay, call)
    if reader is None or reader.site.op != "AddV2" or call.site.clamp != NO_CLAMP:
        return None
    earlier = replay.calls[: replay.calls.index(call)]
    alike = {x.outputs[0] for x in earlier if x.site.shape == call.site.shape}
    return next(iter(alike.intersection(data_inputs(reader))), None)


def _only_reader(replay: Replay, call: LayerCall) -> LayerCall | None:
    """The one call that reads a call's result, beyond any dropout. None if there are several."""
    readers = [x for x in replay.calls if call.outputs[0] in x.reads]
    if len(readers) != 1:
        return None
    (reader,) = readers
    passes_on = reader.op.only_trains or reader.site.op == "TrainingOnly"
    return _only_reader(replay, reader) if passes_on else reader
