"""The version that each operator must state, so that a runtime too old for it says so."""

from kqat.litert.graph import Operator

# For int8 and for int16 data. Every other operator and type has version 1.
_BY_TYPE = {
    **dict.fromkeys(("ADD", "AVERAGE_POOL_2D", "MAX_POOL_2D", "CONCATENATION", "MEAN"), (2, 3)),
    **dict.fromkeys(("PAD", "PADV2", "SOFTMAX", "LOGISTIC", "TANH", "RELU", "RELU6"), (2, 3)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "MIRROR_PAD", "ARG_MAX", "ARG_MIN"), (2, 3)),
    **dict.fromkeys(("MUL", "MAXIMUM", "MINIMUM", "GATHER", "SLICE"), (2, 4)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (3, 4)),
    **dict.fromkeys(("SUB", "STRIDED_SLICE", "TRANSPOSE"), (2, 5)),
    **dict.fromkeys(("SUM", "GELU", "LOG_SOFTMAX", "L2_NORMALIZATION", "DEQUANTIZE"), (2, 2)),
    **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), (2, 2)),
    **dict.fromkeys(("BROADCAST_TO", "REVERSE_V2", "TILE", "TRANSPOSE_CONV"), (3, 3)),
    "BATCH_MATMUL": (2, 3),
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "FULLY_CONNECTED": (4, 7),
    "LEAKY_RELU": (1, 2),
    "QUANTIZE": (1, 2),
}
_WITH_INT4 = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "FULLY_CONNECTED": 10}


def version_of(operator: Operator) -> int:
    kind, tensors = operator.kind, operator.tensors
    types = {tensor.dtype for tensor in tensors}
    if "int4" in types:
        return _WITH_INT4[kind]
    version = 2 if kind == "BROADCAST_TO" else 1
    if kind in _BY_TYPE and types & {"int8", "int16"}:
        version = _BY_TYPE[kind]["int16" in types]
    if kind == "CONV_2D" and tensors[0].shape[-1] != tensors[1].shape[-1]:
        return 6  # grouped
    if kind == "FULLY_CONNECTED" and operator.options.keepNumDims:
        return max(version, 5)
    if kind == "TRANSPOSE_CONV" and operator.options.fusedActivationFunction:
        return 4
    return version
