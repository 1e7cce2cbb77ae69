"""What a `.tflite` file holds, and how fast it runs here."""

from collections import Counter

import numpy as np

from kqat.core.files import PathLike, expanded
from kqat.core.targets import MICRO
from kqat.formats.deployed.content import File
from kqat.formats.deployed.inspection import Inspection, described, median_milliseconds
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.arena import arena_bytes
from kqat.formats.litert.compression import with_decoders
from kqat.formats.litert.footprint import layer_footprints
from kqat.formats.litert.interpreter import Runner
from kqat.formats.litert.releases import least_release
from kqat.formats.litert.targets import faults_on


def inspection(path: PathLike) -> Inspection:
    file, content = flatbuffer.read(path)
    tensors = [tensor for subgraph in file.subgraphs for tensor in subgraph.tensors()]
    stored, layers = with_decoders(file), layer_footprints(file)
    release, is_compressed = least_release(file), any(x.decoded_bits for x in tensors)
    return Inspection(
        expanded(path).stat().st_size,
        dict(Counter(op.custom or op.kind for op in stored.operators()).most_common()),
        dict(Counter(tensor.dtype for tensor in tensors).most_common()),
        list(map(described, file.input_names, file.main.inputs)),
        list(map(described, file.output_names, file.main.outputs)),
        _latency(file, content),
        sum(layer["macs"] for layer in layers),
        None if faults_on(file, MICRO) else arena_bytes(stored),
        layers,
        file.target,
        release.version,
        "TFLite Micro with TFLM_DECODE" if is_compressed else str(release),
    )


def _latency(file: File, content: bytes) -> float | None:
    try:
        runner = Runner(content, "xnnpack", threads=1)
        runner([np.zeros(tensor.shape, tensor.dtype) for tensor in file.main.inputs])
    except (RuntimeError, ValueError, TypeError):
        return None
    return median_milliseconds(runner.interpreter.invoke)
