"""The table of LiteRT's builtin operators, with one row for each.

A row says which targets run the operator, which version it must state, which of kqat's operators it
implements, and how exact its kernel is. `lowering.py`, `targets.py` and `verification.py` all read
it. To add an operator, see "Adding an operator" in `docs/architecture.md`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kqat.core.numerics.recurrence import GATE_SCALE
from kqat.formats.deployed.content import Operator
from kqat.formats.deployed.layer_view import lower_last_step, lower_reshape
from kqat.formats.litert import versions
from kqat.formats.litert.lowerings import activations, conversions, general, normalization
from kqat.formats.litert.lowerings.kernels import lower_linear
from kqat.formats.litert.lowerings.reductions import mean_or_sum
from kqat.formats.litert.versions import Versions

# Sets of targets that have a kernel for an operator. LiteRT itself has all the kernels.
ALL = ("micro", "ethos-u", "edgetpu")
ARM = ("micro", "ethos-u")
MICRO = ("micro",)
NO_TARGET = ()

_ROOT_TOLERANCE = 64  # a normalization's inverse root is made of straight pieces
# On an LSTM's gates, LiteRT's fast int16 kernels compute in fixed point, and not by a table.
_LSTM_GATE_ERROR = 2.0**-10
_COORDINATE_FRACTIONS = 1024  # the integer resize holds its scale factors in ten binary places


@dataclass(frozen=True)
class Builtin:
    """One of LiteRT's builtin operators.

    Attributes:
        kind: Its name in the schema.
        targets: The targets that run it. `targets.py` has their limits on its options.
        versions: The version that it must state. None if kqat never writes it, though the converter
            may for a layer that is kept in float.
        lowers: The lowering of each of kqat's operators that mainly becomes this one.
        tolerance: Gives how many quantization steps its kernel may be from exact arithmetic. None
            stands for the one step of the last rounding. `benchmarks/kernel_error.py` measures it.
    """

    kind: str
    targets: tuple[str, ...]
    versions: Versions | None
    lowers: Mapping[str, general.Lowering] = field(default_factory=dict)
    tolerance: Callable[[Operator], int] | None = None


def version_of(operator: Operator) -> int:
    """The version that an operator must state, if kqat and not the converter wrote it."""
    row = BUILTINS.get(operator.kind)
    if row is None or row.versions is None:
        raise NotImplementedError(f"{operator.kind} needs a row with versions in {__name__}.")
    return row.versions.of(operator)


def _tolerance_of(operator: Operator) -> int:
    row = None if operator.in_float_layer else BUILTINS[operator.kind]
    return row.tolerance(operator) if row and row.tolerance else 1


def layer_tolerance(op: str, operators: Sequence[Operator]) -> int:
    """How many quantization steps a layer's result in the file may be from the model's.

    Args:
        op: The name of the kqat operator that the layer computes.
        operators: LiteRT's operators that the layer was lowered to.
    """
    if op == "InverseDeviation":
        return _ROOT_TOLERANCE
    return max(map(_tolerance_of, operators), default=1)


def _softmax_tolerance(operator: Operator) -> int:
    # The int16 table of exponentials ends at exp(-10), which every class then adds to the sum.
    y = operator.outputs[0]
    return 2 * y.shape[-1] + 16 if y.dtype == "int16" else 1


def _tanh_tolerance(operator: Operator) -> int:
    x = operator.tensors[0]
    if x.dtype != "int16":
        return 1
    return 16 if x.scale[0] in (GATE_SCALE, 2 * GATE_SCALE) else 4


def _sigmoid_tolerance(operator: Operator) -> int:
    x = operator.tensors[0]
    return 8 if x.dtype == "int16" and x.scale[0] == GATE_SCALE else 1


def _lstm_tolerance(operator: Operator) -> int:
    # Its cell state is out of sight, and gathers a rounding error at each step.
    cell, y = operator.tensors[-2], operator.outputs[0]
    drift = _LSTM_GATE_ERROR + math.sqrt(y.shape[1]) * cell.scale[0]
    return 1 + round(drift / y.scale[0])


def _bilinear_tolerance(operator: Operator) -> int:
    x, y = operator.tensors[0], operator.outputs[0]
    if y.is_float:
        return 1
    # The error of a scale factor that ten binary places do not hold grows along the axis.
    sizes = zip(x.shape[1:3], y.shape[1:3], strict=True)
    drifting = sum(new for old, new in sizes if old * _COORDINATE_FRACTIONS % (2 * new))
    return 1 + math.ceil(np.iinfo(y.dtype).max * drifting / _COORDINATE_FRACTIONS)


def _only_in_float(kinds: str, targets: tuple[str, ...]) -> list[Builtin]:
    """Rows for operators that only the converter writes, to say which targets run them."""
    return [Builtin(kind, targets, None) for kind in kinds.split()]


_FIRST = Versions(1, 1)
_EXTREME = Versions(2, 4, special=versions.of_broadcast)
_PADDING = Versions(2, 3, special=versions.beyond_rank(4, 4))
_RESIZE = Versions(2, 4, special=versions.of_resize)

# fmt: off
_ROWS = [
    # With a kernel. "Linear" becomes whichever of the four fits.
    Builtin("CONV_2D", ALL, Versions(3, 1, special=versions.of_convolution),
            {"Linear": lower_linear}),
    Builtin("DEPTHWISE_CONV_2D", ALL, Versions(3, 1, special=versions.of_depthwise)),
    Builtin("TRANSPOSE_CONV", ALL, Versions(3, 3, other=3)),
    Builtin("FULLY_CONNECTED", ALL, Versions(4, 1, special=versions.of_dense)),

    # Arithmetic
    Builtin("ADD", ALL, Versions(2, 3, special=versions.of_addition),
            {"AddV2": general.arithmetic(potScaleInt16=False)}),
    Builtin("SUB", ALL, Versions(2, 5, special=versions.of_subtraction),
            {"Sub": general.arithmetic(potScaleInt16=False)}),
    Builtin("MUL", ALL, Versions(2, 4, special=versions.of_product), {"Mul": general.arithmetic()}),
    Builtin("MAXIMUM", ALL, _EXTREME, {"Maximum": general.on_all}),
    Builtin("MINIMUM", ALL, _EXTREME, {"Minimum": general.on_all}),
    Builtin("BATCH_MATMUL", ARM, Versions(2, 3),
            {"BatchMatMulV2": general.matmul, "InverseDeviation": normalization.inverse_deviation}),

    # Activations
    Builtin("RELU", ALL, Versions(2, 3), {"Clamp": activations.clamp}),
    Builtin("PRELU", ALL, _FIRST, {"Prelu": general.on_all}),
    Builtin("LEAKY_RELU", ARM, Versions(1, 2), {"LeakyRelu": general.direct(alpha="alpha")}),
    Builtin("HARD_SWISH", ARM, _FIRST,
            {"HardSwish": activations.kernel_or_table(general.direct())}),
    Builtin("ELU", ARM, _FIRST, {"Elu": activations.kernel_or_table(general.direct())}),
    Builtin("GELU", ("ethos-u",), Versions(2, 2),
            {"Gelu": activations.kernel_or_table(general.direct(approximate="approximate"))}),
    Builtin("LOGISTIC", ALL, Versions(2, 3),
            {"Sigmoid": activations.saturating}, _sigmoid_tolerance),
    Builtin("TANH", ALL, Versions(2, 3), {"Tanh": activations.saturating}, _tanh_tolerance),
    Builtin("SOFTMAX", ALL, Versions(2, 3), {"Softmax": activations.softmax}, _softmax_tolerance),
    Builtin("LOG_SOFTMAX", MICRO, Versions(2, 2), {"LogSoftmax": activations.softmax}),
    Builtin("L2_NORMALIZATION", ("micro", "edgetpu"), Versions(2, 2),
            {"L2Normalize": general.direct()}),

    # Reductions and pools
    Builtin("MEAN", ALL, Versions(2, 3), {"Mean": mean_or_sum}),
    Builtin("SUM", ALL, Versions(2, 1), {"Sum": mean_or_sum}),
    Builtin("REDUCE_MAX", ALL, Versions(2, 3), {"Max": general.reduction}),
    Builtin("REDUCE_MIN", ALL, Versions(2, 3), {"Min": general.reduction}),
    Builtin("REDUCE_ALL", MICRO, _FIRST, {"All": general.reduction}),
    Builtin("REDUCE_ANY", NO_TARGET, _FIRST, {"Any": general.reduction}),
    Builtin("ARG_MAX", ARM, Versions(2, 3), {"ArgMax": general.position}),
    Builtin("ARG_MIN", MICRO, Versions(2, 3), {"ArgMin": general.position}),
    Builtin("TOPK_V2", NO_TARGET, Versions(2, 3), {"TopK": general.top_k}),
    Builtin("MAX_POOL_2D", ALL, Versions(2, 3), {"MaxPool": general.pool}),
    Builtin("AVERAGE_POOL_2D", ALL, Versions(2, 3), {"AvgPool": general.pool}),

    # Moving values about
    Builtin("RESHAPE", ALL, _FIRST,
            dict.fromkeys(("Reshape", "Squeeze", "ExpandDims", "EveryStep"), lower_reshape)),
    Builtin("TRANSPOSE", ALL, Versions(2, 5, boolean=3, special=versions.of_transpose),
            {"Transpose": general.direct("order")}),
    Builtin("CONCATENATION", ALL, Versions(2, 3), {"ConcatV2": general.concatenation}),
    Builtin("PAD", ALL, _PADDING, {"Pad": general.direct("paddings")}),
    Builtin("PADV2", ARM, _PADDING, {"PadV2": general.pad_with_value}),
    Builtin("MIRROR_PAD", ARM, Versions(2, 3), {"MirrorPad": general.mirror_pad}),
    Builtin("SLICE", ALL, Versions(2, 4, special=versions.beyond_rank(4, 5)),
            {"Slice": general.direct("begin", "size"), "LastStep": lower_last_step}),
    Builtin("STRIDED_SLICE", ALL, Versions(2, 1, boolean=3, special=versions.beyond_rank(4, 4)),
            {"StridedSlice": general.strided_slice}),
    Builtin("GATHER", MICRO, Versions(2, 4, boolean=3, special=versions.of_gather),
            {"GatherV2": general.gather, "Table": activations.table, "Rsqrt": activations.table}),
    Builtin("SELECT_V2", MICRO, _FIRST, {"SelectV2": general.select, "Mask": general.mask}),
    Builtin("TILE", ("ethos-u",), Versions(3, 1), {"Tile": general.direct("repeats")}),
    Builtin("BROADCAST_TO", MICRO, Versions(3, 3, other=2),
            {"BroadcastTo": general.direct("shape")}),
    Builtin("REVERSE_V2", MICRO, Versions(3, 1, boolean=2), {"ReverseV2": general.reverse}),
    Builtin("RESIZE_BILINEAR", ALL, _RESIZE,
            {"ResizeBilinear": general.resize}, _bilinear_tolerance),
    Builtin("RESIZE_NEAREST_NEIGHBOR", ALL, _RESIZE, {"ResizeNearestNeighbor": general.resize}),
    Builtin("DEPTH_TO_SPACE", MICRO, Versions(2, 2),
            {"DepthToSpace": general.direct(blockSize="block_size")}),
    Builtin("SPACE_TO_DEPTH", ("micro", "edgetpu"), Versions(2, 2),
            {"SpaceToDepth": general.direct(blockSize="block_size")}),

    # Loops. `lowerings/loops.py` writes them.
    Builtin("WHILE", MICRO, _FIRST),
    Builtin("UNIDIRECTIONAL_SEQUENCE_LSTM", ALL, _FIRST, tolerance=_lstm_tolerance),

    # Conversions
    Builtin("QUANTIZE", ALL, Versions(1, 1, special=versions.of_quantize),
            {"Quantize": conversions.quantize}),
    Builtin("DEQUANTIZE", MICRO, Versions(2, 3, special=versions.of_dequantize)),
    Builtin("CAST", MICRO, Versions(1, 1, special=versions.of_cast), {"Cast": conversions.cast}),
    Builtin("SHAPE", MICRO, _FIRST),

    # On integers and booleans
    Builtin("EQUAL", MICRO, _FIRST, {"Equal": general.integer_comparison}),
    Builtin("NOT_EQUAL", MICRO, _FIRST, {"NotEqual": general.integer_comparison}),
    Builtin("LESS", MICRO, _FIRST, {"Less": general.comparison}),
    Builtin("LESS_EQUAL", MICRO, _FIRST, {"LessEqual": general.comparison}),
    Builtin("GREATER", MICRO, _FIRST, {"Greater": general.comparison}),
    Builtin("GREATER_EQUAL", MICRO, _FIRST, {"GreaterEqual": general.comparison}),
    Builtin("FLOOR_DIV", MICRO, _FIRST, {"FloorDiv": general.division}),
    Builtin("FLOOR_MOD", MICRO, _FIRST, {"FloorMod": general.division}),
    Builtin("LOGICAL_AND", MICRO, _FIRST, {"LogicalAnd": general.on_all}),
    Builtin("LOGICAL_OR", MICRO, _FIRST, {"LogicalOr": general.on_all}),
    Builtin("LOGICAL_NOT", MICRO, _FIRST, {"LogicalNot": general.on_all}),

    # In dynamic layers. `lowerings/floats.py` writes them.
    Builtin("EMBEDDING_LOOKUP", MICRO, Versions(4, 4, other=4)),
    Builtin("RSQRT", ALL, _FIRST),
    Builtin("DYNAMIC_UPDATE_SLICE", MICRO, _FIRST),  # `decoding/` writes it
    Builtin("SQUARE", MICRO, _FIRST),

    *_only_in_float("EXPAND_DIMS PACK RELU6 SPLIT SQUARED_DIFFERENCE SQUEEZE", ALL),
    *_only_in_float("ABS EXP LOG NEG SPLIT_V UNPACK", ARM),
    *_only_in_float("ADD_N BATCH_TO_SPACE_ND BROADCAST_ARGS CEIL COS CUMSUM DIV "
                    "FILL FLOOR GATHER_ND IF ROUND SIN "
                    "SPACE_TO_BATCH_ND SQRT ZEROS_LIKE", MICRO),
]
# fmt: on

BUILTINS: dict[str, Builtin] = {row.kind: row for row in _ROWS}
if len(BUILTINS) != len(_ROWS):
    raise ImportError(f"An operator has two rows in {__name__}. Remove one.")


def row_for(op: str) -> Builtin:
    """The row whose `lowers` has the kqat operator of this name."""
    for row in BUILTINS.values():
        if op in row.lowers:
            return row
    raise NotImplementedError(f"The operator {op} needs a row in {__name__}.")
