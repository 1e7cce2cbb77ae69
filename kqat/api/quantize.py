"""`quantize_model`: from a float model to one that rounds."""

from collections.abc import Sequence
from typing import Any

from kqat.analysis.untrained import SHALLOW, untrained_depth
from kqat.annotate import Rule
from kqat.core import compat
from kqat.layers.replay import Replay
from kqat.search.candidates import Search, check_kept, warn_of_floats
from kqat.search.converter import Converter
from kqat.search.default_check import Mended, calibrated_loss, warn_of_loss, with_kept_ports
from kqat.search.export_checks import check_exportable
from kqat.search.size_limit import Limits
from kqat.tuning.progress import Stages


def quantize_model(
    model: compat.Model,
    *,
    calibration_data: Any = None,
    input_shape: Any = None,
    rules: Sequence[Rule] = (),
    target: str | None = None,
    **scheme: Any,
) -> compat.Model:
    """A new model that computes what `model` does, with integer rounding in the loop.

    It is plain int8 if that keeps the answers on `calibration_data`. Otherwise kqat evens out
    channels and gives 16 bits to as few tensors as will do, or at last keeps a layer in float, and
    prints a line that says so. With no data, or for an untrained network, it does that only for
    the inputs and outputs whose columns are too unlike for 8 bits.

    Args:
        model: A Keras 3 or `tf_keras` model of any kind. It is not changed. Models inside it that
            are quantized already are copied as they are.
        calibration_data: Inputs from which to set the activation ranges, as for `model.predict`.
            Without it, the first training batch sets them.
        input_shape: For a model that does not state its inputs: their shape, without the batch
            axis. Give a list or a dict of shapes for several inputs.
        rules: Choices for single layers. The first `Rule` that matches a layer decides.
        target: The device, as for `export`, which then defaults to it. The model gets the forms
            that run there, and what has none is refused now.
        **scheme: The options of `kqat.scheme.Scheme`, such as `bits=(4, 8)` or `freeze_bn=0`.
            With `bits`, even `(8, 8)`, the model gets just those widths and is not changed further.

    Returns:
        A functional model of the same Keras, with its own copy of the weights. It is not compiled.
        If `model` has its own `train_step` or the like, it is also of `model`'s class.

    Raises:
        KqatError: If a layer has no integer form, will not run on the target, or is skipped but
            fits in no file. Also if no file keeps the answers. The message names the layer, with
            the remedy.

    Warns:
        AccuracyWarning: If the answers are lost by what `bits` or a rule asks for.
    """
    converter = Converter(model, calibration_data, input_shape, rules, target, scheme)
    plain = converter.convert()
    check_exportable(plain, target)
    limits = Limits(target, None, converter.original.sample)
    depth, result = untrained_depth(Replay(plain.q)), Mended(plain)
    if (calibration_data is None or depth >= SHALLOW) and not converter.has_chosen_bits:
        result = with_kept_ports(converter, plain, limits)
    lost = None if calibration_data is None else calibrated_loss(result.conversion, limits, depth)
    if lost is not None and (converter.has_chosen_bits or lost.has_asked_for_loss):
        warn_of_loss(lost)
    elif lost is not None:
        search = Search(converter, lost.examples, limits, Stages(model, None), rounds=False)
        best = search.best(plain)
        check_kept(best, is_allowed=depth >= SHALLOW)
        result = Mended(best.conversion, best.floats, str(lost.answers.worst))
    if result.finding:
        print(result, flush=True)
        warn_of_floats(result.conversion.q.name, result.floats)
    return converter.finished(result.conversion)
