"""LiteRT's builtin operators: a row for each, with its lowering, version, tolerance and targets."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kqat.core.numerics.recurrence import GATE_SCALE
from kqat.formats.deployed.content import Operator
from kqat.formats.litert import versions
from kqat.formats.litert.lowerings import activations as act
from kqat.formats.litert.lowerings import conversions as convert
from kqat.formats.litert.lowerings import general as spell
from kqat.formats.litert.lowerings import normalization
from kqat.formats.litert.lowerings.general import Lowering
from kqat.formats.litert.lowerings.kernels import lower_linear
from kqat.formats.litert.lowerings.reductions import mean_or_sum
from kqat.formats.litert.versions import Versions

# The targets that have a kernel.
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
    """One of LiteRT's operators.

    Attributes:
        kind: Its name in the schema.
        targets: Those that run it. `targets.py` has their limits on its options.
        versions: None if kqat never writes it. The converter may, for a layer kept in float.
        lowers: For each of kqat's operators that mainly becomes this one, how to write it.
        tolerance: How many quantization steps its kernel may be from exact arithmetic, if that is
            more than the one of the last rounding. `benchmarks/kernel_error.py` measures it.
    """

    kind: str
    targets: tuple[str, ...]
    versions: Versions | None
    lowers: Mapping[str, Lowering] = field(default_factory=dict)
    tolerance: Callable[[Operator], int] | None = None


def version_of(operator: Operator) -> int:
    """The version of an operator that kqat wrote."""
    row = BUILTINS.get(operator.kind)
    if row is None or row.versions is None:
        raise NotImplementedError(f"{operator.kind} needs a row with versions in {__name__}.")
    return row.versions.of(operator)


def tolerance_of(operator: Operator) -> int:
    """How many quantization steps the operator's result may be off."""
    row = None if operator.in_island else BUILTINS[operator.kind]
    return row.tolerance(operator) if row and row.tolerance else 1


def layer_tolerance(op: str, operators: Sequence[Operator]) -> int:
    """The same for a whole layer, which computes kqat's operator `op` with these."""
    return (
        _ROOT_TOLERANCE
        if op == "InverseDeviation"
        else max(map(tolerance_of, operators), default=1)
    )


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
    sizes = zip(x.shape[1:3], y.shape[1:3], strict=True)
    drifting = sum(new for old, new in sizes if old * _COORDINATE_FRACTIONS % (2 * new))
    return 1 + math.ceil(np.iinfo(y.dtype).max * drifting / _COORDINATE_FRACTIONS)


def _only_in_float(kinds: str, targets: tuple[str, ...]) -> list[Builtin]:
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
            {"AddV2": spell.arithmetic("Add", potScaleInt16=False)}),
    Builtin("SUB", ALL, Versions(2, 5, special=versions.of_subtraction),
            {"Sub": spell.arithmetic("Sub", potScaleInt16=False)}),
    Builtin("MUL", ALL, Versions(2, 4, special=versions.of_product),
            {"Mul": spell.arithmetic("Mul")}),
    Builtin("MAXIMUM", ALL, _EXTREME, {"Maximum": spell.on_all}),
    Builtin("MINIMUM", ALL, _EXTREME, {"Minimum": spell.on_all}),
    Builtin("BATCH_MATMUL", ARM, Versions(2, 3),
            {"BatchMatMulV2": spell.matmul, "InverseDeviation": normalization.inverse_deviation}),

    # Activations
    Builtin("RELU", ALL, Versions(2, 3), {"Clamp": act.clamp}),
    Builtin("PRELU", ALL, _FIRST, {"Prelu": spell.on_all}),
    Builtin("LEAKY_RELU", ARM, Versions(1, 2),
            {"LeakyRelu": spell.direct("LeakyRelu", alpha="alpha")}),
    Builtin("HARD_SWISH", ARM, _FIRST, {"HardSwish": act.kernel_or_table(spell.direct())}),
    Builtin("ELU", ARM, _FIRST, {"Elu": act.kernel_or_table(spell.direct())}),
    Builtin("GELU", ("ethos-u",), Versions(2, 2),
            {"Gelu": act.kernel_or_table(spell.direct("Gelu", approximate="approximate"))}),
    Builtin("LOGISTIC", ALL, Versions(2, 3), {"Sigmoid": act.saturating}, _sigmoid_tolerance),
    Builtin("TANH", ALL, Versions(2, 3), {"Tanh": act.saturating}, _tanh_tolerance),
    Builtin("SOFTMAX", ALL, Versions(2, 3), {"Softmax": act.softmax}, _softmax_tolerance),
    Builtin("LOG_SOFTMAX", MICRO, Versions(2, 2), {"LogSoftmax": act.softmax}),
    Builtin("L2_NORMALIZATION", ("micro", "edgetpu"), Versions(2, 2),
            {"L2Normalize": spell.direct("L2Norm")}),

    # Reductions and pools
    Builtin("MEAN", ALL, Versions(2, 3), {"Mean": mean_or_sum}),
    Builtin("SUM", ALL, Versions(2, 1), {"Sum": mean_or_sum}),
    Builtin("REDUCE_MAX", ALL, Versions(2, 3), {"Max": spell.reduction}),
    Builtin("REDUCE_MIN", ALL, Versions(2, 3), {"Min": spell.reduction}),
    Builtin("REDUCE_ALL", MICRO, _FIRST, {"All": spell.reduction}),
    Builtin("REDUCE_ANY", NO_TARGET, _FIRST, {"Any": spell.reduction}),
    Builtin("ARG_MAX", ARM, Versions(2, 3), {"ArgMax": spell.position("ArgMax")}),
    Builtin("ARG_MIN", MICRO, Versions(2, 3), {"ArgMin": spell.position("ArgMin")}),
    Builtin("TOPK_V2", NO_TARGET, Versions(2, 3), {"TopK": spell.top_k}),
    Builtin("MAX_POOL_2D", ALL, Versions(2, 3), {"MaxPool": spell.pool}),
    Builtin("AVERAGE_POOL_2D", ALL, Versions(2, 3), {"AvgPool": spell.pool}),

    # Moving values about
    Builtin("RESHAPE", ALL, _FIRST,
            dict.fromkeys(("Reshape", "Squeeze", "ExpandDims", "EveryStep"), spell.reshape)),
    Builtin("TRANSPOSE", ALL, Versions(2, 5, boolean=3, special=versions.of_transpose),
            {"Transpose": spell.direct(roles=("order",))}),
    Builtin("CONCATENATION", ALL, Versions(2, 3), {"ConcatV2": spell.concatenation}),
    Builtin("PAD", ALL, _PADDING, {"Pad": spell.direct(roles=("paddings",))}),
    Builtin("PADV2", ARM, _PADDING, {"PadV2": spell.pad_with_value}),
    Builtin("MIRROR_PAD", ARM, Versions(2, 3), {"MirrorPad": spell.mirror_pad}),
    Builtin("SLICE", ALL, Versions(2, 4, special=versions.beyond_rank(4, 5)),
            {"Slice": spell.direct(roles=("begin", "size")), "LastStep": spell.last_step}),
    Builtin("STRIDED_SLICE", ALL, Versions(2, 1, boolean=3, special=versions.beyond_rank(4, 4)),
            {"StridedSlice": spell.strided_slice}),
    Builtin("GATHER", MICRO, Versions(2, 4, boolean=3, special=versions.of_gather),
            {"GatherV2": spell.gather, "Table": act.table, "Rsqrt": act.table}),
    Builtin("SELECT_V2", MICRO, _FIRST, {"SelectV2": spell.select, "Mask": spell.mask}),
    Builtin("TILE", ("ethos-u",), Versions(3, 1), {"Tile": spell.direct(roles=("repeats",))}),
    Builtin("BROADCAST_TO", MICRO, Versions(3, 3, other=2),
            {"BroadcastTo": spell.direct(roles=("shape",))}),
    Builtin("REVERSE_V2", MICRO, Versions(3, 1, boolean=2), {"ReverseV2": spell.reverse}),
    Builtin("RESIZE_BILINEAR", ALL, _RESIZE,
            {"ResizeBilinear": spell.resize("ResizeBilinear")}, _bilinear_tolerance),
    Builtin("RESIZE_NEAREST_NEIGHBOR", ALL, _RESIZE,
            {"ResizeNearestNeighbor": spell.resize("ResizeNearestNeighbor")}),
    Builtin("DEPTH_TO_SPACE", MICRO, Versions(2, 2),
            {"DepthToSpace": spell.direct("DepthToSpace", blockSize="block_size")}),
    Builtin("SPACE_TO_DEPTH", ("micro", "edgetpu"), Versions(2, 2),
            {"SpaceToDepth": spell.direct("SpaceToDepth", blockSize="block_size")}),

    # Loops. `loop_spellings.py` writes them.
    Builtin("WHILE", MICRO, _FIRST),
    Builtin("UNIDIRECTIONAL_SEQUENCE_LSTM", ALL, _FIRST, tolerance=_lstm_tolerance),

    # Conversions
    Builtin("QUANTIZE", ALL, Versions(1, 1, special=versions.of_quantize),
            {"Quantize": convert.quantize}),
    Builtin("DEQUANTIZE", MICRO, Versions(2, 3)),
    Builtin("CAST", MICRO, Versions(1, 1, special=versions.of_cast), {"Cast": convert.cast}),
    Builtin("SHAPE", MICRO, _FIRST),

    # On integers and booleans
    Builtin("EQUAL", MICRO, _FIRST, {"Equal": spell.integer_comparison}),
    Builtin("NOT_EQUAL", MICRO, _FIRST, {"NotEqual": spell.integer_comparison}),
    Builtin("LESS", MICRO, _FIRST, {"Less": spell.comparison}),
    Builtin("LESS_EQUAL", MICRO, _FIRST, {"LessEqual": spell.comparison}),
    Builtin("GREATER", MICRO, _FIRST, {"Greater": spell.comparison}),
    Builtin("GREATER_EQUAL", MICRO, _FIRST, {"GreaterEqual": spell.comparison}),
    Builtin("LOGICAL_AND", MICRO, _FIRST, {"LogicalAnd": spell.on_all}),
    Builtin("LOGICAL_OR", MICRO, _FIRST, {"LogicalOr": spell.on_all}),
    Builtin("LOGICAL_NOT", MICRO, _FIRST, {"LogicalNot": spell.on_all}),

    *_only_in_float("EXPAND_DIMS PACK RELU6 RSQRT SPLIT SQUARED_DIFFERENCE SQUEEZE", ALL),
    *_only_in_float("ABS EXP LOG NEG SPLIT_V UNPACK", ARM),
    *_only_in_float("ADD_N BATCH_TO_SPACE_ND BROADCAST_ARGS CEIL COS CUMSUM DIV "
                    "DYNAMIC_UPDATE_SLICE FILL FLOOR FLOOR_DIV FLOOR_MOD GATHER_ND IF ROUND SIN "
                    "SPACE_TO_BATCH_ND SQRT SQUARE ZEROS_LIKE", MICRO),
]
# fmt: on

BUILTINS: dict[str, Builtin] = {row.kind: row for row in _ROWS}
if len(BUILTINS) != len(_ROWS):
    raise ImportError(f"An operator has two rows in {__name__}. Remove one.")


def row_for(op: str) -> Builtin:
    """The row that lowers one of kqat's operators."""
    for row in BUILTINS.values():
        if op in row.lowers:
            return row
    raise NotImplementedError(f"The operator {op} needs a row in {__name__}.")
