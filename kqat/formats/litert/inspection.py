"""The part of `kqat.inspect` that reads a `.tflite` file: what it holds, and how fast it runs."""

from collections import Counter

import numpy as np

from kqat.core import PathLike, expanded
from kqat.core.targets import MICRO
from kqat.formats.deployed.content import File
from kqat.formats.deployed.inspection import Inspection, describe_port, median_milliseconds
from kqat.formats.litert import arena, compression, flatbuffer, footprint, releases, targets
from kqat.formats.litert.running.interpreter import Runner


def inspection(path: PathLike) -> Inspection:
    """Read a `.tflite` file, time it on this machine, and return what was found.

    Raises:
        KqatError: If `path` cannot be read, or is not a whole `.tflite` file.
    """
    file, content = flatbuffer.read(path)
    tensors = list(file.tensors())
    stored, layers = compression.with_decoders(file), footprint.layer_footprints(file)
    release, is_compressed = releases.least_release(file), any(x.decoded_bits for x in tensors)
    return Inspection(
        expanded(path).stat().st_size,
        dict(Counter(op.custom or op.kind for op in stored.operators()).most_common()),
        dict(Counter(tensor.dtype for tensor in tensors).most_common()),
        list(map(describe_port, file.input_names, file.main.inputs)),
        list(map(describe_port, file.output_names, file.main.outputs)),
        _latency(file, content),
        sum(layer["macs"] for layer in layers),
        None if targets.faults_on(file, MICRO) else arena.arena_bytes(stored),
        layers,
        file.target,
        release.version,
        "TFLite Micro with TFLM_DECODE" if is_compressed else str(release),
        usage=file.usage.sentences,
    )


def _latency(file: File, content: bytes) -> float | None:
    """The median milliseconds of a run on one thread of XNNPACK. None if LiteRT refuses it."""
    try:
        runner = Runner(content, "xnnpack", threads=1)
        runner([np.zeros(tensor.shape, tensor.dtype) for tensor in file.main.inputs])
    except (RuntimeError, ValueError, TypeError):
        return None
    return median_milliseconds(runner.interpreter.invoke)
