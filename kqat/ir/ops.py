"""The operators that kqat knows: one record for each, which says all that is true of it anywhere.

What only one file format needs to know stands in that back end's own table. The names are
TensorFlow's where it has the operator. They are in saved models, so none may change.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

import tensorflow as tf

from kqat.core.errors import KqatError
from kqat.core.numerics.deviation import inverse_deviation, within_reach
from kqat.core.numerics.grid import clamped
from kqat.core.numerics.recurrence import as_clips, dropout_factors, dropped
from kqat.core.numerics.resizing import resize_for_training
from kqat.core.numerics.xla import with_gradient

MASKED_LOGIT = -1e9
# The factors of a cell's dropout as real values. It lasts only until `simplify`, and has no record.
DROPOUT_MASK = "DropoutMask"


class Placement(Enum):
    """Where the grid of an operator's result comes from."""

    FREE = "free"  # a range of its own
    FIXED = "fixed"  # the integer kernel dictates it
    SHARED = "shared"  # the grid of its operands
    DERIVED = "derived"  # that of the table it looks up
    NONE = "none"  # integers, or a float layer's result


class Data(Enum):
    """Which operands hold real values. The others are parameters, such as axes and sizes."""

    FIRST = range(1)
    FIRST_TWO = range(2)
    FIRST_AND_THIRD = range(0, 3, 2)
    SECOND_AND_THIRD = range(1, 3)
    ALL_BUT_LAST = None

    def among(self, operands: Sequence[Any]) -> range:
        """Their positions."""
        return range(len(operands) - 1) if self.value is None else self.value


@dataclass(frozen=True)
class Op:
    """One operator.

    Evaluation:
        name: As nodes and saved models spell it.
        evaluate: Computes it from its operands and attributes. None for `tf.raw_ops.<name>`.
        in_programs: Whether a saved program may hold it. False if only its own layer can run it.
        in_training: `(evaluate, *operands)`, if training must compute it in another way.
        is_compound: It is a function of one value in many operators, which training fuses.
        bounded: `(result, operand, operand's scale, sets_range, **attrs)`, if its integer form
            cannot give every result.
        draws: In training, `evaluate` gets `draws=True`, and its result is random.
        takes_list: Its first argument is a list of operands.
        several_results: The attribute `output` picks one of them.
        program_attrs: The attributes that hold a program. `evaluate` gets each ready to call.

    What the passes may assume:
        pointwise: Each result depends on one value of each operand. A run of such operators that
            has no integer form becomes a table.
        only_reshapes: It keeps the values and their order.
        reads_shape_only: It ignores its operand's values.
        passes_on: When deployed it is its first operand, and the others serve only training.
        gives_probabilities: Or their logarithms. Losses get those unrounded at a model's end.
        notes_logits: Keras's cross-entropies look for its operand on its result.
        has_poles: It may have no value or no slope where rounding puts its operand.
        inverts_variance: Its operand is positive, and indexes a table of any width.

    Operands:
        data: Those with real values.
        has_computed_parameters: The others may depend on the data, as indices and masks do.

    The integer form:
        placement: Where its result's grid comes from. None if it has no form on real values.
        limits: The range of a fixed grid at 8 bits.
        takes_clamp: Its kernel can apply a ReLU or another clamp.
        rounds: It has a shared grid, but its results fall between the grid's points.
        has_16_bits: Its kernel also takes 16-bit values.
        multiplier: Which of its operands' scales its kernel rescales from: the "first", the
            "greatest" or their "product". That bounds how fine its own grid may be.
        on_integers: It also works on integers or booleans, such as token ids and masks.
        integers_from_reals: Its integer results may come from real values.
        is_threshold: It may compare real values with constants, its second operand.
        objection: From its attributes, why this use of it has no integer form, if so.
    """

    name: str
    evaluate: Callable[..., tf.Tensor] | None = None
    in_programs: bool = True
    in_training: Callable[..., tf.Tensor] | None = None
    is_compound: bool = False
    bounded: Callable[..., tf.Tensor] | None = None
    draws: bool = False
    takes_list: bool = False
    several_results: bool = False
    program_attrs: tuple[str, ...] = ()

    pointwise: bool = False
    only_reshapes: bool = False
    reads_shape_only: bool = False
    passes_on: bool = False
    gives_probabilities: bool = False
    notes_logits: bool = False
    has_poles: bool = False
    inverts_variance: bool = False

    data: Data = Data.FIRST
    has_computed_parameters: bool = False

    placement: Placement | None = None
    limits: tuple[float, float] | None = None
    takes_clamp: bool = False
    rounds: bool = False
    has_16_bits: bool = True
    multiplier: Literal["first", "greatest", "product"] | None = None
    on_integers: bool = False
    integers_from_reals: bool = False
    is_threshold: bool = False
    objection: Callable[[Mapping[str, Any]], str | None] | None = None

    @property
    def is_deployable(self) -> bool:
        """Whether a quantized model may run it on its data. Each back end must then write it."""
        return self.placement is not None or self.on_integers


def op_named(name: str) -> Op:
    """The record of an operator. That of an unknown one says that it can do nothing."""
    return OPS.get(name) or Op(name, in_programs=False)


def _each(names: str, **fields: Any) -> list[Op]:
    return [Op(name, **fields) for name in names.split()]


def _as_float(x: tf.Tensor, **_: bool) -> tf.Tensor:
    return x if x.dtype.is_floating else tf.cast(x, tf.float32)


def _mask(x: tf.Tensor, keep: tf.Tensor) -> tf.Tensor:
    return tf.where(keep, x, max(MASKED_LOGIT, float(x.dtype.min)))


def _custom_gradient(
    *operands: tf.Tensor, backward: Any = None, arguments: int = 0, refusal: str | None = None
) -> tf.Tensor:
    """The first operand, whose gradient goes to the `arguments` operands after it instead.

    The program `backward` computes their gradients from the result's and from the operands.
    """
    result = operands[0]
    # A refusal has no arguments, and a tape skips a step that leads back to nothing.
    sources = operands[1 : 1 + arguments] if refusal is None else [result]

    def gradients(_: object, upstream: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if refusal is not None:
            raise KqatError(refusal)
        found = backward([upstream[0], *operands], [])
        return [tf.cast(g, source.dtype) for g, source in zip(found, sources, strict=True)]

    return with_gradient(lambda: [result], gradients, sources)[0]


def _needs_channels_last(attrs: Mapping[str, Any]) -> str | None:
    return None if attrs["data_format"] == "NHWC" else "uses channels_first"


def _needs_plain_window(attrs: Mapping[str, Any]) -> str | None:
    spans = [size for key in ("ksize", "strides") for size in (attrs[key][0], attrs[key][-1])]
    is_plain = max(spans) == 1 and attrs["padding"] != "EXPLICIT"
    fault = None if is_plain else "pools over channels, or with explicit padding"
    return _needs_channels_last(attrs) or fault


FREE, FIXED, SHARED = Placement.FREE, Placement.FIXED, Placement.SHARED
_UNIT, _SIGNED_UNIT = (0, 255 / 256), (-1, 127 / 128)

# fmt: off
_RECORDS = [
    # With a range of their own
    Op("Linear", in_programs=False, placement=FREE, takes_clamp=True),
    *_each("AddV2 Sub", pointwise=True, data=Data.FIRST_TWO, placement=FREE, takes_clamp=True,
           multiplier="greatest", on_integers=True),
    Op("Mul", pointwise=True, data=Data.FIRST_TWO, placement=FREE, takes_clamp=True,
       multiplier="product", on_integers=True),
    Op("BatchMatMulV2", data=Data.FIRST_TWO, placement=FREE, multiplier="product"),
    Op("Prelu", lambda x, alpha: tf.nn.relu(x) - alpha * tf.nn.relu(-x), data=Data.FIRST_TWO,
       placement=FREE, has_16_bits=False, multiplier="first"),
    Op("Quantize", _as_float, placement=FREE),
    Op("Clamp", lambda x, low, high: clamped(x, (low, high)), pointwise=True, placement=FREE,
       multiplier="first"),
    Op("LeakyRelu", pointwise=True, placement=FREE, multiplier="first"),
    Op("HardSwish", lambda x: x * tf.nn.relu6(x + 3) * (1 / 6), is_compound=True, pointwise=True,
       placement=FREE, multiplier="first"),
    *_each("Mean Sum", placement=FREE, multiplier="first"),
    Op("Elu", pointwise=True, placement=FREE),
    Op("Gelu", lambda x, approximate: tf.nn.gelu(x, approximate), is_compound=True, pointwise=True,
       placement=FREE),
    Op("Rsqrt", pointwise=True, inverts_variance=True, placement=FREE),
    Op("InverseDeviation", inverse_deviation, bounded=within_reach, placement=FREE),
    # Any function of one value. The layer's program computes it, as the second operand.
    Op("Table", lambda x, result: result, has_poles=True, placement=FREE,
       on_integers=True, integers_from_reals=True),

    # With the range that the integer kernel dictates
    Op("Sigmoid", pointwise=True, gives_probabilities=True, notes_logits=True, placement=FIXED,
       limits=_UNIT),
    Op("Softmax", gives_probabilities=True, notes_logits=True, placement=FIXED, limits=_UNIT),
    Op("LogSoftmax", gives_probabilities=True, placement=FIXED, limits=(-255 / 16, 0),
       has_16_bits=False),
    Op("Tanh", pointwise=True, placement=FIXED, limits=_SIGNED_UNIT),
    Op("L2Normalize", lambda x, epsilon: tf.math.l2_normalize(x, -1, epsilon), placement=FIXED,
       limits=_SIGNED_UNIT, has_16_bits=False),

    # On the grid of their operands
    Op("ConcatV2", takes_list=True, data=Data.ALL_BUT_LAST, placement=SHARED, on_integers=True),
    *_each("Maximum Minimum", pointwise=True, data=Data.FIRST_TWO, placement=SHARED,
           on_integers=True),
    Op("PadV2", data=Data.FIRST_AND_THIRD, placement=SHARED),
    Op("SelectV2", pointwise=True, data=Data.SECOND_AND_THIRD, has_computed_parameters=True,
       placement=SHARED, on_integers=True),
    Op("Mask", _mask, has_computed_parameters=True, placement=SHARED, rounds=True),
    Op("GatherV2", has_computed_parameters=True, placement=SHARED, on_integers=True),
    Op("MaxPool", placement=SHARED, objection=_needs_plain_window),
    Op("AvgPool", placement=SHARED, rounds=True, objection=_needs_plain_window),
    Op("ResizeNearestNeighbor", in_training=resize_for_training, placement=SHARED),
    Op("ResizeBilinear", in_training=resize_for_training, placement=SHARED, rounds=True),
    *_each("DepthToSpace SpaceToDepth", placement=SHARED, has_16_bits=False,
           objection=_needs_channels_last),
    *_each("Max Min Pad MirrorPad", placement=SHARED),
    *_each("Transpose Slice StridedSlice Tile BroadcastTo ReverseV2", placement=SHARED,
           on_integers=True),
    *_each("Reshape Squeeze ExpandDims", only_reshapes=True, placement=SHARED, on_integers=True),
    Op("StopGradient", pointwise=True, placement=SHARED),
    Op("CustomGradient", _custom_gradient, program_attrs=("backward",), passes_on=True,
       has_computed_parameters=True, placement=SHARED),
    Op("TrainingOnly", in_programs=False, has_computed_parameters=True, placement=SHARED),
    Op("Passthrough", in_programs=False, passes_on=True, on_integers=True),

    # Those of a recurrent layer, which works on rows: each example's frames in turn
    Op("Previous", in_programs=False),
    *_each("Feedback OnGridOf", evaluate=lambda x, _: x, data=Data.FIRST_TWO, placement=SHARED),
    Op("EveryStep", lambda rows, sizes, *_: as_clips(rows, sizes[1]), has_computed_parameters=True,
       placement=SHARED),
    Op("LastStep", lambda rows, sizes, *_: as_clips(rows, sizes[1])[:, -1],
       has_computed_parameters=True, placement=SHARED),
    Op("DropoutFactors", dropout_factors, draws=True),
    Op("Dropped", dropped, passes_on=True, has_computed_parameters=True, placement=SHARED),

    # With integer or boolean results only
    *_each("ArgMax ArgMin", on_integers=True, integers_from_reals=True),
    Op("TopK", lambda x, k: tf.math.top_k(x, k).indices, on_integers=True,
       integers_from_reals=True),
    *_each("All Any", on_integers=True),
    *_each("Less LessEqual Greater GreaterEqual", pointwise=True, on_integers=True,
           is_threshold=True),
    *_each("Cast Equal NotEqual LogicalAnd LogicalOr LogicalNot", pointwise=True, on_integers=True),

    # Only in tables, and in arithmetic on weights, shapes and losses
    *_each("Abs Acos Acosh Asin Asinh Atan Atan2 Atanh Ceil Cos Cosh DivNoNan Erf Erfc Exp Expm1 "
           "Floor FloorDiv FloorMod IsFinite IsInf IsNan Log Log1p MulNoNan Neg Pow RealDiv "
           "Reciprocal Relu Relu6 Rint Round Select Selu Sign Sin Sinh Softplus Softsign Sqrt "
           "Square SquaredDifference Tan Xdivy Xlogy", pointwise=True),

    # Only in arithmetic on weights, shapes and losses
    *_each("Shape Size Rank ZerosLike OnesLike", reads_shape_only=True),
    *_each("AddN Einsum Pack", takes_list=True),
    *_each("Split SplitV Unpack SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
           several_results=True),
    *_each("BiasAdd Cumsum DiagPart Fill GatherNd Identity L2Loss MatMul MatrixBandPart "
           "MatrixDiagPartV3 MatrixDiagV3 MatrixSetDiagV3 OneHot Prod Range"),

    # What the backward pass of a custom gradient may hold besides
    Op("BroadcastGradientArgs", several_results=True),
    Op("ShapeN", takes_list=True, several_results=True),
    *_each("Conv2D Conv2DBackpropFilter Conv2DBackpropInput EluGrad LeakyReluGrad ReciprocalGrad "
           "Relu6Grad ReluGrad RsqrtGrad SigmoidGrad SoftplusGrad SqrtGrad TanhGrad"),
]
# fmt: on

OPS: dict[str, Op] = {op.name: op for op in _RECORDS}
if len(OPS) != len(_RECORDS):
    raise ImportError("An operator has two records in kqat.ir.ops. Remove one.")
