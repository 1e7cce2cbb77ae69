"""LiteRT's builtin operators: a row for each, with its lowering, version, tolerance and targets."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from kqat.backends.litert import normalization
from kqat.backends.litert import spellings as spell
from kqat.backends.litert.content import Operator
from kqat.backends.litert.kernel_spellings import lower_linear
from kqat.backends.litert.spellings import Lowering

# The targets that have a kernel.
ALL = ("micro", "ethos-u", "edgetpu")
ARM = ("micro", "ethos-u")
MICRO = ("micro",)
NO_TARGET = ()

_ROOT_TOLERANCE = 64  # 8 for each of at most 8 windows, as the int16 kernel interpolates
_COORDINATE_FRACTIONS = 1024  # the integer resize holds its scale factors in ten binary places


@dataclass(frozen=True)
class Versions:
    """The version that an operator must state, so that a runtime too old for it says so.

    The rules are those of `op_version.cc` in LiteRT's source.

    Attributes:
        int8: On int8 data.
        int16: On int16 data.
        int4: With 4-bit weights, if it can have them.
        int2: Likewise with 2 bits.
        other: On any other type.
        options: From the operator, the least version that its options or shapes need.
    """

    int8: int
    int16: int
    int4: int | None = None
    int2: int | None = None
    other: int = 1
    options: Callable[[Operator], int] | None = None

    def of(self, operator: Operator) -> int:
        types = {tensor.dtype for tensor in operator.tensors}
        by_type = {"int2": self.int2, "int4": self.int4, "int16": self.int16, "int8": self.int8}
        version = next((by_type[dtype] for dtype in by_type if dtype in types), self.other)
        assert version is not None, f"The row of {operator.kind} has no version for such weights."
        return max(version, self.options(operator)) if self.options else version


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


def _with_groups(operator: Operator) -> int:
    x, kernel = operator.tensors[:2]
    return 6 if x.shape[-1] != kernel.shape[-1] else 1


def _with_kept_axes(operator: Operator) -> int:
    return 5 if operator.options.keepNumDims else 1


def _with_activation(operator: Operator) -> int:
    return 4 if operator.options.fusedActivationFunction else 1


def _softmax_tolerance(operator: Operator) -> int:
    # The int16 table of exponentials ends at exp(-10), which every class then adds to the sum.
    y = operator.outputs[0]
    return 2 * y.shape[-1] + 16 if y.dtype == "int16" else 1


def _tanh_tolerance(operator: Operator) -> int:
    return 4 if operator.outputs[0].dtype == "int16" else 1


def _bilinear_tolerance(operator: Operator) -> int:
    x, y = operator.tensors[0], operator.outputs[0]
    sizes = zip(x.shape[1:3], y.shape[1:3], strict=True)
    drifting = sum(new for old, new in sizes if old * _COORDINATE_FRACTIONS % (2 * new))
    return 1 + math.ceil(np.iinfo(y.dtype).max * drifting / _COORDINATE_FRACTIONS)


def _only_in_float(kinds: str, targets: tuple[str, ...]) -> list[Builtin]:
    return [Builtin(kind, targets, None) for kind in kinds.split()]


_FIRST = Versions(1, 1)

# fmt: off
_ROWS = [
    # With a kernel. "Linear" becomes whichever of the four fits.
    Builtin("CONV_2D", ALL, Versions(3, 4, int4=7, options=_with_groups), {"Linear": lower_linear}),
    Builtin("DEPTHWISE_CONV_2D", ALL, Versions(3, 5, int4=7)),
    Builtin("TRANSPOSE_CONV", ALL, Versions(3, 3, options=_with_activation)),
    Builtin("FULLY_CONNECTED", ALL, Versions(4, 7, int4=10, int2=14, options=_with_kept_axes)),

    # Arithmetic
    Builtin("ADD", ALL, Versions(2, 3), {"AddV2": spell.arithmetic("Add", potScaleInt16=False)}),
    Builtin("SUB", ALL, Versions(2, 5), {"Sub": spell.arithmetic("Sub", potScaleInt16=False)}),
    Builtin("MUL", ALL, Versions(2, 4), {"Mul": spell.arithmetic("Mul")}),
    Builtin("MAXIMUM", ALL, Versions(2, 4), {"Maximum": spell.on_all}),
    Builtin("MINIMUM", ALL, Versions(2, 4), {"Minimum": spell.on_all}),
    Builtin("BATCH_MATMUL", ARM, Versions(2, 3), {"BatchMatMulV2": spell.matmul}),

    # Activations
    Builtin("RELU", ALL, Versions(2, 3), {"Clamp": spell.clamp}),
    Builtin("RELU6", ALL, Versions(2, 3)),
    Builtin("PRELU", ALL, _FIRST, {"Prelu": spell.on_all}),
    Builtin("LEAKY_RELU", ARM, Versions(1, 2),
            {"LeakyRelu": spell.direct("LeakyRelu", alpha="alpha")}),
    Builtin("HARD_SWISH", ARM, _FIRST, {"HardSwish": spell.table_at_16_bits(spell.direct())}),
    Builtin("ELU", ARM, _FIRST, {"Elu": spell.table_at_16_bits(spell.direct())}),
    Builtin("GELU", ("ethos-u",), Versions(2, 2),
            {"Gelu": spell.table_at_16_bits(spell.direct("Gelu", approximate="approximate"))}),
    Builtin("LOGISTIC", ALL, Versions(2, 3), {"Sigmoid": spell.direct()}),
    Builtin("TANH", ALL, Versions(2, 3), {"Tanh": spell.direct()}, _tanh_tolerance),
    Builtin("SOFTMAX", ALL, Versions(2, 3), {"Softmax": spell.softmax}, _softmax_tolerance),
    Builtin("LOG_SOFTMAX", MICRO, Versions(2, 2), {"LogSoftmax": spell.direct()}),
    Builtin("L2_NORMALIZATION", ("micro", "edgetpu"), Versions(2, 2),
            {"L2Normalize": spell.direct("L2Norm")}),

    # Reductions and pools
    Builtin("MEAN", ALL, Versions(2, 3), {"Mean": normalization.mean}),
    Builtin("SUM", ALL, Versions(2, 2), {"Sum": spell.reduction}),
    Builtin("RSQRT", ALL, Versions(2, 3), {"InverseDeviation": normalization.inverse_deviation},
            lambda _: _ROOT_TOLERANCE),
    Builtin("REDUCE_MAX", ALL, Versions(2, 3), {"Max": spell.reduction}),
    Builtin("REDUCE_MIN", ALL, Versions(2, 3), {"Min": spell.reduction}),
    Builtin("REDUCE_ALL", MICRO, _FIRST, {"All": spell.reduction}),
    Builtin("REDUCE_ANY", NO_TARGET, _FIRST, {"Any": spell.reduction}),
    Builtin("ARG_MAX", ARM, Versions(2, 3), {"ArgMax": spell.position("ArgMax")}),
    Builtin("ARG_MIN", MICRO, Versions(2, 3), {"ArgMin": spell.position("ArgMin")}),
    Builtin("MAX_POOL_2D", ALL, Versions(2, 3), {"MaxPool": spell.pool}),
    Builtin("AVERAGE_POOL_2D", ALL, Versions(2, 3), {"AvgPool": spell.pool}),

    # Moving values about
    Builtin("RESHAPE", ALL, _FIRST,
            dict.fromkeys(("Reshape", "Squeeze", "ExpandDims"), spell.reshape)),
    Builtin("TRANSPOSE", ALL, Versions(2, 5), {"Transpose": spell.direct(roles=("order",))}),
    Builtin("CONCATENATION", ALL, Versions(2, 3), {"ConcatV2": spell.concatenation}),
    Builtin("PAD", ALL, Versions(2, 3), {"Pad": spell.direct(roles=("paddings",))}),
    Builtin("PADV2", ARM, Versions(2, 3), {"PadV2": spell.pad_with_value}),
    Builtin("MIRROR_PAD", ARM, Versions(2, 3), {"MirrorPad": spell.mirror_pad}),
    Builtin("SLICE", ALL, Versions(2, 4), {"Slice": spell.direct(roles=("begin", "size"))}),
    Builtin("STRIDED_SLICE", ALL, Versions(2, 5), {"StridedSlice": spell.strided_slice}),
    Builtin("GATHER", MICRO, Versions(2, 4),
            {"GatherV2": spell.gather, "Table": spell.table, "Rsqrt": spell.table}),
    Builtin("SELECT_V2", MICRO, _FIRST, {"SelectV2": spell.select, "Mask": spell.mask}),
    Builtin("TILE", ("ethos-u",), Versions(3, 3), {"Tile": spell.direct(roles=("repeats",))}),
    Builtin("BROADCAST_TO", MICRO, Versions(3, 3, other=2),
            {"BroadcastTo": spell.direct(roles=("shape",))}),
    Builtin("REVERSE_V2", ARM, Versions(3, 3), {"ReverseV2": spell.reverse}),
    Builtin("RESIZE_BILINEAR", ALL, Versions(3, 4),
            {"ResizeBilinear": spell.resize("ResizeBilinear")}, _bilinear_tolerance),
    Builtin("RESIZE_NEAREST_NEIGHBOR", ALL, Versions(3, 4),
            {"ResizeNearestNeighbor": spell.resize("ResizeNearestNeighbor")}),
    Builtin("DEPTH_TO_SPACE", MICRO, Versions(2, 2),
            {"DepthToSpace": spell.direct("DepthToSpace", blockSize="block_size")}),
    Builtin("SPACE_TO_DEPTH", ("micro", "edgetpu"), Versions(2, 2),
            {"SpaceToDepth": spell.direct("SpaceToDepth", blockSize="block_size")}),

    # Conversions
    Builtin("QUANTIZE", ALL, Versions(1, 2), {"Quantize": spell.quantize}),
    Builtin("DEQUANTIZE", MICRO, Versions(2, 2)),
    Builtin("CAST", MICRO, _FIRST, {"Cast": spell.cast}),
    Builtin("SHAPE", MICRO, _FIRST),

    # On integers and booleans
    Builtin("EQUAL", MICRO, _FIRST, {"Equal": spell.on_all}),
    Builtin("NOT_EQUAL", MICRO, _FIRST, {"NotEqual": spell.on_all}),
    Builtin("LESS", MICRO, _FIRST, {"Less": spell.comparison}),
    Builtin("LESS_EQUAL", MICRO, _FIRST, {"LessEqual": spell.comparison}),
    Builtin("GREATER", MICRO, _FIRST, {"Greater": spell.comparison}),
    Builtin("GREATER_EQUAL", MICRO, _FIRST, {"GreaterEqual": spell.comparison}),
    Builtin("LOGICAL_AND", MICRO, _FIRST, {"LogicalAnd": spell.on_all}),
    Builtin("LOGICAL_OR", MICRO, _FIRST, {"LogicalOr": spell.on_all}),
    Builtin("LOGICAL_NOT", MICRO, _FIRST, {"LogicalNot": spell.on_all}),

    *_only_in_float("EXPAND_DIMS PACK SPLIT SQUARED_DIFFERENCE SQUEEZE "
                    "UNIDIRECTIONAL_SEQUENCE_LSTM", ALL),
    *_only_in_float("ABS EXP LOG NEG SPLIT_V UNPACK", ARM),
    *_only_in_float("ADD_N BATCH_TO_SPACE_ND BROADCAST_ARGS CEIL COS CUMSUM DIV "
                    "DYNAMIC_UPDATE_SLICE FILL FLOOR FLOOR_DIV FLOOR_MOD GATHER_ND IF ROUND SIN "
                    "SPACE_TO_BATCH_ND SQRT SQUARE WHILE ZEROS_LIKE", MICRO),
]
# fmt: on

BUILTINS: dict[str, Builtin] = {row.kind: row for row in _ROWS}
if len(BUILTINS) != len(_ROWS):
    raise ImportError(f"An operator has two rows in {__name__}. Remove one.")

# These leave nothing in the file: their result is their first operand.
UNWRITTEN = ("StopGradient", "CustomGradient", "TrainingOnly", "Passthrough")


def row_for(op: str) -> Builtin:
    """The row that lowers one of kqat's operators."""
    for row in BUILTINS.values():
        if op in row.lowers:
            return row
    raise NotImplementedError(f"The operator {op} needs a row in {__name__}.")
