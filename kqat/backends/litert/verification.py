"""A `.tflite` file as `verify` needs it."""

import functools
from collections import defaultdict
from collections.abc import Sequence

from kqat.backends.litert import flatbuffer
from kqat.backends.litert.differences import compare
from kqat.backends.litert.fused_lstm import FUSED_LSTM
from kqat.backends.litert.kernel_sets import chosen_kernels, runs_on
from kqat.backends.litert.lowering import lower, target_of
from kqat.backends.litert.operators import layer_tolerance
from kqat.backends.litert.probing import LiteProbes
from kqat.deployed.content import Operator
from kqat.deployed.lowering import Form
from kqat.deployed.verification import Expected, Subject
from kqat.files import PathLike
from kqat.model.replay import Replay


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
