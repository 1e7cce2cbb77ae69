"""`auto_quantize`: the choices of an expert, made by measurement."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from kqat.analysis.untrained import SHALLOW, untrained_depth
from kqat.annotate import Rule
from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.core.targets import LITERT
from kqat.layers.replay import Replay
from kqat.search.candidates import Search, check_kept, warn_of_floats
from kqat.search.converter import Converter
from kqat.search.examples import Examples
from kqat.search.export_checks import check_exportable
from kqat.search.size_limit import Limits
from kqat.tuning.progress import Stages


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
    **scheme: Any,
) -> compat.Model:
    """Quantize a trained model so that it keeps its answers. It needs no labels.

    It evens out channels wherever that leaves the function unchanged, gives 16 bits to the few
    tensors that need them, chooses each range by its effect on the outputs, and optimizes the
    rounding of the weights. Only if no integer form keeps the answers does it leave layers in
    float, at best those at the model's inputs or outputs, and then it warns.

    Args:
        model: A Keras 3 or `tf_keras` model of any kind. It is not changed.
        data: Whatever `model.predict` takes. The model runs once on all of it, to find the rare
            extremes. The search measures on those and on a random sample of at most 512 examples.
        target: As for `export`. Only forms that run there are chosen, and `export` defaults to it.
        max_bytes: The most that the target's file may take. Each layer's weights then get the
            width and the granularity that keep most of the answers within it.
        steps: How many training steps to take toward `model`, at a batch of 32 unless the data
            comes in batches. The result is never worse on held-out examples than it was before.
        rules: As for `quantize_model`. A rule's widths, range or quantizers are kept.
        verbose: Show progress. By default, only on a terminal.
        streaming: Whether `target` and `max_bytes` are for the file of `export(streaming=True)`.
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
    if max_bytes is not None or streaming:
        target = target or LITERT  # so that a C file holds the same bytes
    converter = Converter(model, data, None, rules, target, scheme)
    conversion, stages = converter.convert(), Stages(model, verbose)
    if target is None:  # with a target, the search writes each model's file
        check_exportable(conversion, None)
    replay = Replay(conversion.q)
    examples = Examples.read(replay, converter.original.data, steps, stages)
    limits = Limits(target, max_bytes, next(examples.sample.batches(2)), streaming)
    best = Search(converter, examples, limits, stages, rounds=True, steps=steps).best(conversion)
    check_kept(best, converter.has_chosen_bits or untrained_depth(replay) >= SHALLOW)
    warn_of_floats(best.conversion.q.name, best.floats)
    return converter.finished(best.conversion)


def _whole_number(name: str, value: Any, least: int) -> int:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and float(value).is_integer() and int(value) >= least):
        raise KqatError(f"{name}={value!r} is not valid. Give a whole number of {least} or more.")
    return int(value)
