"""A `.tflite` file as `verify` needs it."""

import functools
from collections import defaultdict
from collections.abc import Sequence

from kqat.core.files import PathLike
from kqat.formats.deployed.content import Operator
from kqat.formats.deployed.lowering import Form
from kqat.formats.deployed.verification import Expected, Subject
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.differences import compare
from kqat.formats.litert.kernel_sets import chosen_kernels, runs_on
from kqat.formats.litert.lowering import lower, target_of
from kqat.formats.litert.lowerings.fused_lstm import FUSED_LSTM
from kqat.formats.litert.operators import layer_tolerance
from kqat.formats.litert.probing import LiteProbes
from kqat.layers.replay import Replay


def subject(path: PathLike, kernels: Sequence[str] | None) -> Subject:
    file, content = flatbuffer.read(path)
    names = chosen_kernels(kernels, file)

    def expected(replay: Replay, form: Form) -> Expected:
        lowered, _ = lower(replay, form, target_of(file))
        by_layer: dict[str, list[Operator]] = defaultdict(list)
        for operator in lowered.file.operators():
            by_layer[operator.layer].append(operator)
        return Expected(
            lowered,
            {name: LiteProbes(file, lowered, name, path) for name in names},
            {layer: [op.kind for op in operators] for layer, operators in by_layer.items()},
            *compare(lowered.file, file),
            tolerances={x.name: layer_tolerance(x.site.op, by_layer[x.name]) for x in replay.calls},
            fused={op.layer for op in lowered.file.main.operators if op.kind == FUSED_LSTM},
        )

    # It is opened on first use, so that a file from another model is refused as that.
    opened = functools.cache(lambda: runs_on(names[0], path, file, content))
    return Subject(path, file, lambda runs: opened()(runs), expected)
