"""`quantize_model`: from a float model to one that rounds."""

from collections.abc import Sequence
from typing import Any

from kqat import compat
from kqat.annotate import Rule
from kqat.comparing import SAMPLE_SIZE, warn_if_lost
from kqat.convert.choices import Annotator, check_rules
from kqat.convert.conversion import Conversion, convert
from kqat.convert.original import Original, check_is_float_model
from kqat.convert.own_steps.model import carry_over
from kqat.convert.own_steps.reading import OwnSteps
from kqat.devices import check_target_name
from kqat.model.replay import Replay
from kqat.model.sampling import Sample
from kqat.model.sensitivity import Probe
from kqat.scheme import Scheme
from kqat.trials import check_exportable, converted
from kqat.tuning.calibration import set_ranges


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

    Returns:
        A functional model of the same Keras, with its own copy of the weights. It is not compiled.
        If `model` has its own `train_step` or the like, it is also of `model`'s class.

    Raises:
        KqatError: If a layer has no integer form, will not run on the target, or is skipped but
            fits in no file. The message names each, with the remedy.

    Warns:
        AccuracyWarning: If rounding loses the model's answers on a sample of `calibration_data`.
    """
    options = Scheme().updated(scheme)
    check_rules(rules)
    check_target_name(target)
    check_is_float_model(model)
    steps = OwnSteps(model)
    with compat.EXCLUSIVE, compat.tfmot_wrappers_bypassed(model):
        original = Original(model, calibration_data, input_shape)

        def convert_with(first: Sequence[Rule]) -> Conversion:
            annotator = Annotator(options, [*first, *rules], scheme, target)
            # A layer that the model's own steps call must stay callable, so it is quantized apart.
            return convert(original, steps.called_layers(), annotator)

        conversion = converted(convert_with, target)
    check_exportable(conversion, target)
    q = conversion.q
    if calibration_data is not None:
        probe = Probe(Replay(q), Sample(SAMPLE_SIZE))
        set_ranges(probe.replay, original.data, only_unseen=True, probe=probe)
        warn_if_lost(probe)
    if steps.names:
        carry_over(model, q, conversion.variables)
    return q
