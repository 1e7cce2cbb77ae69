"""Counts what each layer of a `.tflite` file costs, in bytes and multiply-accumulates (MACs).

`kqat.inspect` reports these figures. The time limit of a run in a child process follows the MACs.
"""

import math
from collections import defaultdict
from typing import Any

from kqat.formats.deployed.content import File, Operator, Tensor
from kqat.formats.deployed.inspection import weight_form
from kqat.formats.litert.flatbuffer import buffer_keys


def layer_footprints(file: File) -> list[dict[str, Any]]:
    """Group a file's operators by layer, and count each layer's cost.

    Returns:
        For each layer a dict with its `name`, the kinds of its `operators`, the type of its
        `weights` or None, the `bytes` of its constants and their scales, and its `macs` in one run.
        A constant that several layers share counts for the first.
    """
    layers: dict[str, list[Operator]] = defaultdict(list)
    runs = runs_of(file)
    for operator in (x for x in runs if x.outputs):
        layers[_layer_of(operator, file.producer == "kqat")].append(operator)
    keys, counted = buffer_keys(file), set()

    def stored_bytes(tensor: Tensor) -> int:
        if tensor.data is None:
            return 0
        scales = b"" if tensor.scale is None else tensor.scale.tobytes()
        if keys[tensor] in counted:  # the file holds a shared kernel once
            return len(scales)
        scales += (tensor.block_scales and tensor.block_scales.data) or b""
        counted.add(keys[tensor])
        packed = -(-len(tensor.data) * (tensor.decoded_bits or 8) // 8)
        return packed + len(scales)

    return [
        {
            "name": name,
            "operators": [operator.kind for operator in operators],
            "weights": _weight_type(operators),
            "bytes": sum(stored_bytes(x) for operator in operators for x in operator.tensors),
            "macs": sum(runs[op] * multiply_accumulates(op) for op in operators),
        }
        for name, operators in layers.items()
    ]


def steps_of(file: File, loop: Operator) -> int:
    """How often a WHILE operator runs its body. 1 if its condition is not a count of steps."""
    tests = file.subgraphs[loop.options.condSubgraphIndex].operators
    is_counted = len(tests) == 1 and tests[0].kind == "LESS" and tests[0].tensors[1].data
    return int(tests[0].tensors[1].array().ravel()[0]) if is_counted else 1


def runs_of(file: File) -> dict[Operator, int]:
    """How often one run executes each operator of the main graph and of its loops' bodies."""
    runs = {}
    for operator in file.main.operators:
        if operator.kind == "WHILE":
            body = file.subgraphs[operator.options.bodySubgraphIndex]
            runs.update(dict.fromkeys(body.operators, steps_of(file, operator)))
        runs[operator] = 1
    return runs


def _layer_of(operator: Operator, is_from_kqat: bool) -> str:
    """Tell an operator's layer from its tensors' names, as a file does not store layers.

    kqat names a layer's constants and inner tensors "layer/role". TensorFlow's converter joins the
    names of fused operators with ";".
    """
    names = [x.name for x in operator.tensors if x.data is not None] + [operator.outputs[0].name]
    return names[0].rsplit("/", 1)[0] if is_from_kqat else names[-1].partition(";")[0]


def _weight_type(operators: list[Operator]) -> str | None:
    """The type of a layer's first kernel, or else of its largest constant with real values."""
    constants = [x for op in operators for x in op.tensors if x.data]
    weights = [x for x in constants if x.is_float or x.scale is not None or x.block_scales]
    kernels = [op.tensors[1] for op in operators if multiply_accumulates(op) and op.tensors[1].data]
    found = kernels[0] if kernels else max(weights, key=lambda x: x.size_in_bytes, default=None)
    if found is None:
        return None
    is_dynamic = not found.is_float and any(
        multiply_accumulates(op) and op.tensors[0].is_float and found in op.inputs
        for op in operators
    )
    dtype = f"int{found.decoded_bits}" if found.decoded_bits else found.dtype
    return weight_form(dtype, found.block_size, is_dynamic)


def multiply_accumulates(operator: Operator) -> int:
    """The MACs of one run of a convolution, matrix product or fused LSTM. 0 for other operators."""
    kind, made = operator.kind, math.prod(operator.outputs[0].shape)
    if kind in ("CONV_2D", "FULLY_CONNECTED"):
        return made * math.prod(operator.tensors[1].shape[1:])
    if kind == "DEPTHWISE_CONV_2D":
        return made * math.prod(operator.tensors[1].shape[1:3])
    if kind == "TRANSPOSE_CONV":
        _, kernel, x = operator.tensors[:3]
        return math.prod(x.shape) * math.prod(kernel.shape[:3])
    if kind == "CONV_3D":
        return made * math.prod(operator.tensors[1].shape[:4])
    if kind == "BATCH_MATMUL":
        return made * operator.tensors[0].shape[-2 if operator.options.adjX else -1]
    if kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        matrices = (x for x in operator.tensors[1:] if x.data and len(x.shape) == 2)
        return math.prod(operator.tensors[0].shape[:-1]) * sum(math.prod(x.shape) for x in matrices)
    return 0
