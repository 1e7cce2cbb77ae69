"""`quantize_model`: from a float model to one that rounds as its integer file will.

It converts the model, tries an export, calibrates, and checks the result. Only a model that plain
int8 fails goes on to the search in `kqat.search`.
"""

from collections.abc import Sequence
from typing import Any

from kqat.analysis.untrained import SHALLOW, untrained_depth
from kqat.annotate import Rule
from kqat.core import compat
from kqat.formats.trial_export import check_exportable
from kqat.layers import Replay
from kqat.search import int8_check
from kqat.search.candidates import Search, check_answers_kept
from kqat.search.converter import Converter
from kqat.search.limits import Limits
from kqat.tuning.progress import Progress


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

    The result is plain int8 if that keeps the model's answers on `calibration_data`. Otherwise kqat
    equalizes channels, and gives 16 bits to as few tensors as will do. As a last resort it keeps a
    layer in float. It prints a line that says what it changed.

    With no data, or for an untrained network, kqat changes only the inputs and outputs whose
    columns differ too much in size to share 8 bits.

    Args:
        model: A Keras 3 or `tf_keras` model of any kind. It is not changed. Models inside it that
            are quantized already are copied as they are.
        calibration_data: Inputs from which to set the activation ranges, as for `model.predict`.
            Without it, the first training batch sets them.
        input_shape: For a model that does not state its inputs: their shape, without the batch
            axis. Give a list or a dict of shapes for several inputs.
        rules: Choices for single layers. The first `Rule` that matches a layer decides.
        target: The device, as for `export`, which then defaults to it. The model gets the forms
            that run there, and what has none is refused now. With "cpu", each layer gets the
            fastest form that keeps the answers: static int8, dynamic or float.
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
    plain, batch = converter.convert(), converter.original.sample
    limits = Limits(converter.target, None, batch)
    check_exportable(plain.q, batch, converter.target)
    depth = untrained_depth(Replay(plain.q))
    result, finding = plain, ""  # `finding` says what plain int8 would lose
    floats: Sequence[str] = ()
    if (calibration_data is None or depth >= SHALLOW) and not converter.has_chosen_bits:
        result, floats = int8_check.protect_io_columns(converter, plain, limits)
        if result is not plain:
            finding = "some columns of an input or an output would be lost beside larger ones"
    has_data = calibration_data is not None
    if has_data and (lost := int8_check.calibrate_and_check(result, limits, depth)):
        if converter.has_chosen_bits or lost.has_asked_for_loss:
            int8_check.warn_of_loss(lost)
        else:
            progress = Progress(model, None)
            search = Search(converter, lost.examples, limits, progress, optimizes_rounding=False)
            best = search.best(plain)
            check_answers_kept(best, is_allowed=depth >= SHALLOW)
            result, floats, finding = best.conversion, best.floats, str(lost.answers.worst)
    if finding:
        print(int8_check.describe_changes(result.q, finding), flush=True)
    return converter.final_model(result, floats)
