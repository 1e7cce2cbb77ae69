"""`quantize_model`: the five stages, in order."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kqat import compat
from kqat.annotate import Annotator, Rule
from kqat.calibration import calibrate
from kqat.graph.capture import capture
from kqat.graph.fuse import fuse
from kqat.graph.grids import place_grids
from kqat.graph.rebuild import rebuild
from kqat.graph.simplify import simplify
from kqat.graph.support import check_supported
from kqat.original import Original
from kqat.scheme import Scheme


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
        model: A Keras 3 or `tf_keras` model of any kind. It is not changed.
        calibration_data: Inputs from which to set the activation ranges, as for `model.predict`.
            Without it, the first training batch sets them.
        input_shape: For a model that does not state its inputs: their shape, without the batch
            axis. Give a list or a dict of shapes for several inputs.
        rules: Choices for single layers. The first `Rule` that matches a layer decides.
        **scheme: The options of `kqat.scheme.Scheme`, such as `bits=(4, 8)` or `freeze_bn=0`.
    """
    annotator = Annotator(Scheme().updated(scheme), rules)
    original = Original(model, calibration_data, input_shape)

    graph, results = capture(model, original.inputs, annotator)
    annotator.check_rules_matched(graph, model)
    graph = fuse(simplify(graph), annotator.may_fold)
    check_supported(graph, model)
    placed = place_grids(graph, annotator.choices(graph))
    outputs = rebuild(
        placed, model, tf.nest.flatten(original.inputs), original.output_names(results)
    )

    q = compat.functional_like(model, original.inputs, tf.nest.pack_sequence_as(results, outputs))
    original.check_and_prepare(q, annotator.appended)
    if calibration_data is not None:
        calibrate(q, original.data)
    return q
