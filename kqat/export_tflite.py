"""The bytes of a `.tflite` file, checked before anyone receives them."""

import re
from collections.abc import Sequence

import numpy as np

from kqat.backends.litert import flatbuffer
from kqat.backends.litert.compression import with_decoders
from kqat.backends.litert.content import File
from kqat.backends.litert.interpreter import KERNELS, Runner
from kqat.backends.litert.lowering import lower
from kqat.backends.litert.targets import check_target
from kqat.devices import LITERT
from kqat.errors import KqatError
from kqat.model.replay import Replay

_LARGEST_FILE = 2**31 - 2**20


def written(
    replay: Replay,
    shapes: Sequence[Sequence[int]],
    batch_size: int | None,
    io_dtype: str,
    target: str,
    checks_target: bool = True,
) -> tuple[File, bytes]:
    """The file's content and its bytes. `shapes` are the inputs', without the batch axis."""
    file = lower(replay, shapes, batch_size, io_dtype, target).file
    check_integer_only(file)
    if checks_target and target != LITERT:
        check_target(file, target)
    if sum(len(tensor.data or b"") for tensor in file.main.tensors()) > _LARGEST_FILE:
        raise KqatError(
            "The weights exceed the 2 GiB of a .tflite file. Use fewer bits or weights."
        )
    return file, flatbuffer.encode(with_decoders(file))


def check_integer_only(file: File) -> None:
    """Floats may appear only in skipped layers, in conversions, and where only a shape is read."""
    for operator in file.main.operators:
        is_expected = operator.in_island or operator.kind in ("QUANTIZE", "DEQUANTIZE", "SHAPE")
        if not is_expected and any(tensor.is_float for tensor in operator.tensors):
            raise KqatError(
                f"Layer '{operator.layer}' would leave the float operator {operator.kind} in the "
                f'file. To accept that, quantize with kqat.Rule("{operator.layer}", skip=True).'
            )


def check_runs(file: File, content: bytes) -> None:
    """Refuse a file that LiteRT cannot load and run, once any packed kernels are unpacked."""
    if any(tensor.decoded_bits for tensor in file.main.tensors()):
        content = flatbuffer.encode(file)
    zeros = [tensor.codes(np.zeros(tensor.shape, np.float32)) for tensor in file.main.inputs]
    for kernels in KERNELS:
        try:
            runner = Runner(content, kernels)
            if kernels == "xnnpack":  # the reference kernels would take seconds
                runner(zeros)
        except (RuntimeError, ValueError) as error:
            node = re.search(r"Node number (\d+)", str(error))
            operators = file.main.operators[int(node[1]) :][:1] if node else []
            where = f"layer '{operators[0].layer}'" if operators else "the file"
            raise KqatError(
                f"LiteRT's {kernels} kernels refuse {where}: {' '.join(str(error).split())} Keep "
                "that layer in float with kqat.Rule(name, skip=True), or export to .pb."
            ) from error
