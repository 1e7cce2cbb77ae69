"""`auto_quantize`: post-training quantization whose choices are made by measurement.

It checks the arguments, reads the data once, and runs the search that `kqat.search` describes.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from kqat.analysis.untrained import SHALLOW, untrained_depth
from kqat.annotate import Rule
from kqat.core import KqatError, PathLike, compat
from kqat.core.targets import CPU, LITERT
from kqat.formats.deployed.detection import is_detector
from kqat.formats.litert.detection import decoding_bytes
from kqat.formats.trial_export import check_exportable
from kqat.layers import Replay
from kqat.search.candidates import Search, check_answers_kept
from kqat.search.converter import Converter
from kqat.search.examples import Examples
from kqat.search.limits import Limits
from kqat.tuning.checkpoints import checked_folder
from kqat.tuning.progress import Progress


def auto_quantize(
    model: compat.Model,
    data: Any,
    *,
    target: str | None = None,
    max_bytes: int | None = None,
    steps: int = 0,
    rules: Sequence[Rule] = (),
    verbose: bool | None = None,
    streaming: bool = False,
    context: int | None = None,
    checkpoints: PathLike | None = None,
    **scheme: Any,
) -> compat.Model:
    """Quantize a trained model so that it keeps its answers. It needs no labels.

    It equalizes channels wherever that leaves the function unchanged, and gives 16 bits to the few
    tensors that need them. It chooses each range by its effect on the outputs, and optimizes the
    rounding of the weights.

    If no integer form keeps the answers, it leaves layers in float and warns. It prefers those at
    the model's inputs or outputs.

    Args:
        model: A Keras 3 or `tf_keras` model of any kind. It is not changed.
        data: Whatever `model.predict` takes. The model runs once on all of it, to find the rare
            extremes. The search measures on those and on a random sample of at most 512 examples.
        target: As for `export`. Only forms that run there are chosen, and `export` defaults to it.
        max_bytes: The most that the target's file may take. Each layer's weights then get the
            width and the granularity that keep most of the answers within it.
        steps: How many training steps to take toward `model`, at a batch of 32 unless the data
            comes in batches. A large model takes smaller ones. The result is never worse on
            held-out examples than it was before.
        rules: As for `quantize_model`. A rule's widths, range or quantizers are kept.
        verbose: Show progress. By default, only on a terminal.
        streaming: Whether `target` and `max_bytes` are for the file of `export(streaming=True)`.
        context: For a causal language model, the `context` of the file that `max_bytes` is for. The
            default is the length of the data's texts.
        checkpoints: A folder in which training saves its state, every ten minutes and when it ends
            or is interrupted. The same call then resumes from there.
        **scheme: The options of `kqat.scheme.Scheme`. With `bits`, no tensor gets another width.

    Returns:
        A calibrated model, as `quantize_model` gives, to train, save or export. `summary` shows
        what was chosen.

    Raises:
        KqatError: If no file fits in `max_bytes`: the message gives the smallest that does. Also
            if no file keeps the answers, unless `max_bytes`, `bits` or a rule is the cause.

    Warns:
        AccuracyWarning: If one of those loses the answers.
    """
    steps = _whole_number("steps", steps, 0)
    max_bytes = None if max_bytes is None else _whole_number("max_bytes", max_bytes, 1)
    if not isinstance(streaming, bool):
        raise KqatError(f"streaming={streaming!r} is not valid. Give True or False.")
    folder = checked_folder(checkpoints, steps)
    if context is not None and streaming:
        raise KqatError("A file has either a context or streaming=True. Leave out one of them.")
    if context is not None:
        target = target or CPU
    if max_bytes is not None or streaming:
        target = target or LITERT  # so that a C file holds the same bytes
    converter = Converter(model, data, None, rules, target, scheme)
    conversion, progress = converter.convert(), Progress(model, verbose)
    if target is None:  # with a target, the search writes each model's file
        check_exportable(conversion.q, converter.original.sample, None)
    replay = Replay(conversion.q)
    examples = Examples.read(replay, converter.original.data, steps, progress, folder)
    batch = next(examples.sample.batches(2))
    counts_decoding = max_bytes is not None and target in (LITERT, CPU) and is_detector(model)
    added = decoding_bytes(model, batch[0].shape[1:]) if counts_decoding else 0
    limits = Limits(converter.target, max_bytes, batch, streaming, context, added)
    best = Search(converter, examples, limits, progress, optimizes_rounding=True).best(conversion)
    check_answers_kept(best, converter.has_chosen_bits or untrained_depth(replay) >= SHALLOW)
    return converter.final_model(best.conversion, best.floats)


def _whole_number(name: str, value: Any, least: int) -> int:
    """Check that the argument `name` is a whole number of at least `least`, such as 3 or 5e4."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and float(value).is_integer() and int(value) >= least):
        raise KqatError(f"{name}={value!r} is not valid. Give a whole number of {least} or more.")
    return int(value)
