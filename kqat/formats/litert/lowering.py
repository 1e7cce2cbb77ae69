"""Lowers a quantized model to the content of a `.tflite` file, with its trained numbers unchanged.

`writing.py` checks and serializes the result, and `verification.py` compares it with an existing
file. The walk over the model is common to all formats, and is in `formats/deployed/`. This module
gives that walk LiteRT's lowerings. It then writes the loops, applies the target's workarounds, and
gives each operator its version.
"""

from collections.abc import Sequence

from kqat.core.targets import Target
from kqat.formats.deployed import layer_view
from kqat.formats.deployed.content import Tensor
from kqat.formats.deployed.lowering import PASS_THROUGH_OPS, ExportSpec, Lowered, lower_model
from kqat.formats.litert.decoding.signatures import add_signatures
from kqat.formats.litert.detection import add_decoding
from kqat.formats.litert.lowerings import floats, kernels, loops, shortcuts, time_rules, workarounds
from kqat.formats.litert.lowerings.builder import Builder, FloatLayerTest
from kqat.formats.litert.lowerings.float_layers import lower_float_layer
from kqat.formats.litert.lowerings.layer_view import LayerView
from kqat.formats.litert.lowerings.open_sizes import OpenBuilder
from kqat.formats.litert.operators import row_for, version_of
from kqat.formats.litert.releases import least_release
from kqat.formats.litert.targets import RUNTIME_RULES
from kqat.layers import LayerCall, Replay


def lower(replay: Replay, form: ExportSpec, target: Target) -> tuple[Lowered, list[FloatLayerTest]]:
    """Lower a quantized model to LiteRT's operators.

    Args:
        replay: The model, whose ranges have seen data.
        form: The shapes, batch size and type of the file's inputs, and whether it streams.
        target: Decides how kernels are stored and which workarounds apply. Whether the target
            runs the result is for `check_target` to say.

    Returns:
        The file's content with its map to the model's tensors, and a test for each float layer.

    Raises:
        KqatError: If a layer or the scheme has no form in a `.tflite` file.
    """
    builder = OpenBuilder(target) if form.has_open_sizes else Builder(target)
    rules = RUNTIME_RULES[target.name]

    def lower_call(seen: layer_view.LayerView) -> Sequence[Tensor]:
        view = LayerView(builder, seen.call, seen.inputs, seen.signals, seen.results)
        op = view.call.site.op
        if op == "FloatLayer":
            return lower_float_layer(view)
        if op in PASS_THROUGH_OPS:
            return [view.tensor(0)]
        row = row_for(op)
        view.kind = row.kind
        if view.call.site.is_float:
            return [floats.LOWERINGS.get(op, row.lowers[op])(floats.with_float_inputs(view))]
        if op == "Table" and view.tensor(0).is_float:  # one whose results are integers
            return [floats.function(view)]
        return [row.lowers[op](view)]

    _check_activations(replay.deployed_calls(), builder)
    lowered = lower_model(replay, form, builder, lower_call, time_rules.TIME_RULES)
    if lowered.loops and not form.decoding:
        lowered.tidy()
        loops.lower_loops(builder, rules.has("WHILE"))
    if target.has_dynamic and not (form.streaming or form.has_open_sizes):
        shortcuts.share_results(builder.file.main)
        builder.rewrite(shortcuts.share_grouped_heads)
        lowered.kept_rows = shortcuts.compute_only_read_rows(builder)
    if form.decoding:
        lowered.tidy()
        lowered.decoded = add_signatures(builder, replay, form.decoding)
    if form.decodes_boxes:
        add_decoding(builder, replay.model)
    # They are for old releases and small devices, and need to know the sizes.
    workarounds.apply_workarounds(builder, () if form.has_open_sizes else rules.rewrites)
    lowered.tidy()
    file = lowered.file
    for operator in file.operators():
        if operator.version is None:
            operator.version = version_of(operator)
    file.target, file.least_release = target.name, least_release(file).version
    return lowered, builder.float_tests


def _check_activations(calls: Sequence[LayerCall], builder: Builder) -> None:
    """Refuse an activation that does not use the whole range of int8 or int16."""
    # A table's index may have any width.
    indices = {call.inputs[0] for call in calls if call.op.inverts_variance}
    for call in calls:
        codes, builder.layer = call.site.format, call.name
        if codes is None or call.outputs[0] in indices:
            continue
        if codes.bits not in (8, 16) or codes.narrow:
            raise builder.refusal(
                "TFLite's activations have 8 or 16 bits, with the full range. Quantize with such "
                f"a scheme. {kernels.PB_ONLY}"
            )
