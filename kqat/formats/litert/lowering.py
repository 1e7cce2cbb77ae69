"""A quantized model as the content of a `.tflite` file, with the trained numbers as they are."""

from collections.abc import Sequence

from kqat.core.targets import DEVICES, LITERT, MICRO_COMPRESSED
from kqat.formats.deployed import layer_view
from kqat.formats.deployed.content import File, Tensor
from kqat.formats.deployed.lowering import UNWRITTEN, Form, Lowered, lower_model
from kqat.formats.litert.builder import Builder, Trial
from kqat.formats.litert.islands import lower_island
from kqat.formats.litert.layer_view import LayerView
from kqat.formats.litert.lowerings.codes import requantized
from kqat.formats.litert.lowerings.kernels import PB_ONLY
from kqat.formats.litert.lowerings.loops import spell_loops
from kqat.formats.litert.operators import row_for, version_of
from kqat.formats.litert.releases import least_release
from kqat.formats.litert.targets import TARGETS
from kqat.formats.litert.time_rules import TIME_RULES
from kqat.formats.litert.workarounds import respell
from kqat.layers.replay import LayerCall, Replay


class _Builder(Builder):
    def requantized(self, x: Tensor, output: Tensor) -> Tensor:
        return requantized(self, x, output)


def lower(replay: Replay, form: Form, target: str) -> tuple[Lowered, list[Trial]]:
    """The file, and a trial for each of its float layers.

    `target` decides how kernels are stored and operators spelled. Nothing is refused for it.
    """
    builder = _Builder(DEVICES[target])

    def lower_call(seen: layer_view.LayerView) -> Sequence[Tensor]:
        view = LayerView(builder, seen.call, seen.inputs, seen.signals, seen.results)
        op = view.call.site.op
        if op == "FloatLayer":
            return lower_island(view)
        if op in UNWRITTEN:
            return [view.tensor(0)]
        row = row_for(op)
        view.kind = row.kind
        return [row.lowers[op](view)]

    _check_activations(replay.deployed_calls(), builder)
    lowered, file = lower_model(replay, form, builder, lower_call, TIME_RULES), builder.file
    if lowered.loops:
        lowered.tidy()
        spell_loops(builder, TARGETS[target].has("WHILE"))
    respell(builder, TARGETS[target].respellings)
    lowered.tidy()
    for operator in file.operators():
        if operator.version is None:
            operator.version = version_of(operator)
    file.target, file.least_release = target, least_release(file).version
    return lowered, builder.trials


def _check_activations(calls: Sequence[LayerCall], builder: Builder) -> None:
    # A table's index may have any width.
    indices = {call.inputs[0] for call in calls if call.op.inverts_variance}
    for call in calls:
        codes, builder.layer = call.site.format, call.name
        if codes is None or call.outputs[0] in indices:
            continue
        if codes.bits not in (8, 16) or codes.narrow:
            raise builder.refusal(
                "TFLite's activations have 8 or 16 bits, with the full range. Quantize with such "
                f"a scheme. {PB_ONLY}"
            )


def target_of(file: File) -> str:
    """The target that a file names, or else one whose files store their kernels as it does."""
    if file.target in TARGETS:
        return file.target
    return MICRO_COMPRESSED if any(x.decoded_bits for x in file.tensors()) else LITERT
