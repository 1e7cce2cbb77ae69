"""`quantize_model`: the stages of a conversion, in order."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kqat import compat
from kqat.annotate import Rule
from kqat.convert.capture import capture
from kqat.convert.choices import Annotator
from kqat.convert.fuse import fuse
from kqat.convert.heads import unround_heads
from kqat.convert.original import Original, check_is_float_model
from kqat.convert.own_steps.model import carry_over
from kqat.convert.own_steps.reading import OwnSteps
from kqat.convert.placement import place_grids
from kqat.convert.rebuild import rebuild
from kqat.convert.simplify import simplify
from kqat.convert.support import check_supported
from kqat.model.replay import Replay
from kqat.scheme import Scheme
from kqat.tuning.calibration import set_ranges

Variables = dict[int, compat.Variable]  # by the id of a float variable, its copy


def quantize_model(
    model: compat.Model,
    *,
    calibration_data: Any = None,
    input_shape: Any = None,
    rules: Sequence[Rule] = (),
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
        **scheme: The options of `kqat.scheme.Scheme`, such as `bits=(4, 8)` or `freeze_bn=0`.

    Returns:
        A functional model of the same Keras, with its own copy of the weights. It is not compiled.
        If `model` has its own `train_step` or the like, it is also of `model`'s class.

    Raises:
        KqatError: If a layer has no integer form. The message names each, with the remedy.
    """
    annotator = Annotator(Scheme().updated(scheme), rules)
    check_is_float_model(model)
    steps = OwnSteps(model)
    with compat.EXCLUSIVE, compat.tfmot_wrappers_bypassed(model):
        original = Original(model, calibration_data, input_shape)
        # A layer that the model's own steps call must stay callable, so it is quantized apart.
        q, variables = _convert_with_parts(original, steps.called_layers(), annotator)
    if calibration_data is not None:
        set_ranges(Replay(q), original.data, only_unseen=True)
    if steps.names:
        carry_over(model, q, variables)
    return q


def _convert_with_parts(
    original: Original, layers: Sequence[compat.Layer], annotator: Annotator
) -> tuple[compat.Model, Variables]:
    """Convert each of `layers` on its own, and then the model around them."""
    annotator.parts = {}
    converted = {layer: _convert(part, annotator) for layer, part in original.parts(layers).items()}
    annotator.parts = {layer: part for layer, (part, _) in converted.items()}
    q, variables = _convert(original, annotator, is_whole=True)

    uses = Counter([*variables, *(key for _, inner in converted.values() for key in inner)])
    untied = [
        layer for layer, (_, inner) in converted.items() if all(uses[key] == 1 for key in inner)
    ]
    if len(untied) < len(converted):  # apart, a tied weight would become two
        return _convert_with_parts(original, untied, annotator)
    for _, inner in converted.values():
        # The whole model copied each part's variables once more.
        variables |= {key: variables[id(x)] for key, x in inner.items() if id(x) in variables}
    return q, variables


def _convert(
    original: Original, annotator: Annotator, is_whole: bool = False
) -> tuple[compat.Model, Variables]:
    model = original.model
    graph, results = capture(model, original.inputs, annotator)
    if is_whole:
        annotator.check_rules_matched(graph, model)
    graph = fuse(simplify(graph), annotator.may_fold)
    check_supported(graph, model)
    placed = unround_heads(place_grids(graph, annotator.choices(graph)))
    outputs, variables = rebuild(
        placed, model, tf.nest.flatten(original.inputs), original.output_names(results)
    )
    q = compat.functional_like(model, original.inputs, tf.nest.pack_sequence_as(results, outputs))
    original.check_and_prepare(q, annotator.appended)
    return q, variables
