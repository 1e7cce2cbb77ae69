"""The operators that kqat knows, with one `Op` record for each.

The passes, the layers and the file formats all read these records. What only one file format needs
to know is in that format's own table. An operator has TensorFlow's name if TensorFlow has the
operator. The names are in saved models, so none may change.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

import tensorflow as tf

from kqat.core import KqatError
from kqat.core.numerics.buckets import bucketize
from kqat.core.numerics.deviation import bound_factors, inverse_deviation
from kqat.core.numerics.grid import clamped
from kqat.core.numerics.recurrence import as_clips, dropout_factors, dropped
from kqat.core.numerics.resizing import resize_for_training
from kqat.core.numerics.xla import with_gradient

MASKED_LOGIT = -1e9  # what a masked score is in float, as in Keras's Softmax layer
# The dropout factors of a recurrent cell. `simplify` removes this operator, so it has no record.
DROPOUT_MASK = "DropoutMask"


class Placement(Enum):
    """Where the grid of an operator's result comes from."""

    FREE = "free"  # it has a range of its own, from the data
    FIXED = "fixed"  # the integer kernel dictates it
    SHARED = "shared"  # it is the grid of the operands
    DERIVED = "derived"  # it follows from the embedding table that is looked up
    FLOAT = "float"  # there is none: the result is real values, in a dynamic layer
    NONE = "none"  # there is none: the result is integers, or a float layer's


class Data(Enum):
    """Which operands hold real values. The others are parameters, such as axes and sizes."""

    FIRST = range(1)
    FIRST_TWO = range(2)
    FIRST_AND_THIRD = range(0, 3, 2)
    SECOND_AND_THIRD = range(1, 3)
    ALL_BUT_LAST = None

    def among(self, operands: Sequence[Any]) -> range:
        """The positions of the real-valued operands, in this list of operands."""
        return range(len(operands) - 1) if self.value is None else self.value


@dataclass(frozen=True)
class Op:
    """All that kqat knows of one operator, whatever the file format.

    How it is computed:
        name: The name that nodes and saved models use.
        evaluate: Computes it, as `evaluate(*operands, **attrs)`. None means `tf.raw_ops.<name>`.
        in_programs: Whether a saved program may hold it. False if only its own layer can run it.
        in_training: Computes it in training, as `in_training(evaluate, *operands)`. None if
            training simply uses `evaluate`.
        is_compound: Whether it is a function of one value that takes TensorFlow many operators.
            Training then fuses them into one kernel.
        bounded: Limits the float result to what the integer form can give, as `bounded(result,
            operand, operand_scale, sets_range, **attrs)`. None if the integer form has no such
            limit.
        draws: Whether its result is random in training. `evaluate` then gets `draws=True`.
        takes_list: Whether TensorFlow's operator takes a list of operands as its first argument.
        several_results: Whether it has several results. The attribute `output` picks one.
        program_attrs: The attributes that hold a saved program. `evaluate` gets each as a callable
            `Program`.

    What the passes may assume:
        pointwise: Whether it is elementwise. A run of such operators on one tensor becomes a lookup
            table if it has no other integer form.
        only_reshapes: Whether it keeps the values and their order, and changes only the shape.
        reads_shape_only: Whether it ignores its operand's values.
        only_trains: Whether the deployed operator just returns its first operand. The
            other operands serve only training.
        gives_probabilities: Whether it gives probabilities or their logarithms. At a model's
            output, losses get those before rounding.
        exposes_logits: Whether its result must carry its operand, as the logits that Keras's
            cross-entropies look for.
        has_poles: Whether it may have no finite value or slope at a point where rounding puts its
            operand, as a logarithm at 0.
        inverts_variance: Whether its operand is a variance. That is positive, and indexes a lookup
            table, so it may have any width.

    Its operands:
        data: Which operands hold real values. The others are parameters, such as axes and sizes.
        has_computed_parameters: Whether those parameters may depend on the data, as indices and
            masks do.

    Its integer form:
        placement: Whether its result's grid is free, fixed or shared. None if it has no integer
            form for real-valued results.
        limits: The range of a fixed grid at 8 bits, as (least, greatest).
        fuses_clamp: Whether its kernel can apply a ReLU or another clamp to the result.
        rounds: Whether results on a shared grid fall between the grid's points, as an average does,
            and so must be rounded.
        has_16_bits: Whether its kernel also takes 16-bit values.
        multiplier: Which of the operands' scales its kernel rescales from: the "first", the
            "greatest" or their "product". That bounds how fine the result's grid may be. None if
            there is no such bound.
        on_integers: Whether it can also give integers or booleans, such as token ids and masks.
        integers_from_reals: Whether those integers may come from real values, as an argmax's do.
        is_threshold: Whether it may compare real values with constants, its second operand.
        objection: Takes the attributes of one use of the operator, and says why that use has no
            integer form. It gives None if there is one.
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
    only_trains: bool = False
    gives_probabilities: bool = False
    exposes_logits: bool = False
    has_poles: bool = False
    inverts_variance: bool = False

    data: Data = Data.FIRST
    has_computed_parameters: bool = False

    placement: Placement | None = None
    limits: tuple[float, float] | None = None
    fuses_clamp: bool = False
    rounds: bool = False
    has_16_bits: bool = True
    multiplier: Literal["first", "greatest", "product"] | None = None
    on_integers: bool = False
    integers_from_reals: bool = False
    is_threshold: bool = False
    objection: Callable[[Mapping[str, Any]], str | None] | None = None

    @property
    def is_deployable(self) -> bool:
        """Whether a quantized model may run it on its data. Each file format must then write it."""
        return self.placement is not None or self.on_integers


def op_named(name: str) -> Op:
    """Look up an operator's record. An unknown operator gets one that allows nothing."""
    return OPS.get(name) or Op(name, in_programs=False)


def _each(names: str, **fields: Any) -> list[Op]:
    """Make like records for the operators in a space-separated list."""
    return [Op(name, **fields) for name in names.split()]


def _as_float(x: tf.Tensor, **_: bool) -> tf.Tensor:
    return x if x.dtype.is_floating else tf.cast(x, tf.float32)


def _mask(x: tf.Tensor, keep: tf.Tensor) -> tf.Tensor:
    """Replace the scores that are not kept by a very low value that their type can hold."""
    return tf.where(keep, x, max(MASKED_LOGIT, float(x.dtype.min)))


def _custom_gradient(
    *operands: tf.Tensor, backward: Any = None, arguments: int = 0, refusal: str | None = None
) -> tf.Tensor:
    """Return the first operand, and send its gradient to the `arguments` operands after it.

    The program `backward` computes their gradients from the result's gradient and the operands. If
    `refusal` is given instead, a backward pass raises it as an error.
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
# The ranges of int8 grids with the scales 1/256 and 1/128, which TFLite's kernels require.
_UNIT, _SIGNED_UNIT = (0, 255 / 256), (-1, 127 / 128)

# fmt: off
_RECORDS = [
    # Free grid: the result has a range of its own
    Op("Linear", in_programs=False, placement=FREE, fuses_clamp=True),
    *_each("AddV2 Sub", pointwise=True, data=Data.FIRST_TWO, placement=FREE, fuses_clamp=True,
           multiplier="greatest", on_integers=True),
    Op("Mul", pointwise=True, data=Data.FIRST_TWO, placement=FREE, fuses_clamp=True,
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
    Op("InverseDeviation", inverse_deviation, bounded=bound_factors, placement=FREE),
    # Any function of one value. The layer's program computes it, as the second operand.
    Op("Table", lambda x, result: result, has_poles=True, placement=FREE,
       on_integers=True, integers_from_reals=True),

    # Fixed grid: the integer kernel dictates the range
    Op("Sigmoid", pointwise=True, gives_probabilities=True, exposes_logits=True, placement=FIXED,
       limits=_UNIT),
    Op("Softmax", gives_probabilities=True, exposes_logits=True, placement=FIXED, limits=_UNIT),
    Op("LogSoftmax", gives_probabilities=True, placement=FIXED, limits=(-255 / 16, 0),
       has_16_bits=False),
    Op("Tanh", pointwise=True, placement=FIXED, limits=_SIGNED_UNIT),
    Op("L2Normalize", lambda x, epsilon: tf.math.l2_normalize(x, -1, epsilon), placement=FIXED,
       limits=_SIGNED_UNIT, has_16_bits=False),

    # Shared grid: the result is on the grid of the operands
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
    Op("CustomGradient", _custom_gradient, program_attrs=("backward",), only_trains=True,
       has_computed_parameters=True, placement=SHARED),
    Op("TrainingOnly", in_programs=False, has_computed_parameters=True, placement=SHARED),
    Op("Passthrough", in_programs=False, only_trains=True, on_integers=True),

    # For recurrent layers. These work on rows, which hold each example's frames in turn.
    Op("Previous", in_programs=False),
    *_each("Feedback OnGridOf", evaluate=lambda x, _: x, data=Data.FIRST_TWO, placement=SHARED),
    Op("EveryStep", lambda rows, sizes, *_: as_clips(rows, sizes[1]), has_computed_parameters=True,
       placement=SHARED),
    Op("LastStep", lambda rows, sizes, *_: as_clips(rows, sizes[1])[:, -1],
       has_computed_parameters=True, placement=SHARED),
    Op("DropoutFactors", dropout_factors, draws=True),
    Op("Dropped", dropped, only_trains=True, has_computed_parameters=True, placement=SHARED),

    # With integer or boolean results only
    *_each("ArgMax ArgMin", on_integers=True, integers_from_reals=True),
    Op("TopK", lambda x, k: tf.math.top_k(x, k).indices, on_integers=True,
       integers_from_reals=True),
    *_each("All Any", on_integers=True),
    *_each("FloorDiv FloorMod", pointwise=True, data=Data.FIRST_TWO, on_integers=True),
    *_each("Less LessEqual Greater GreaterEqual", pointwise=True, on_integers=True,
           is_threshold=True),
    *_each("Cast Equal NotEqual LogicalAnd LogicalOr LogicalNot", pointwise=True, on_integers=True),

    # Only in tables, and in arithmetic on weights, shapes and losses
    *_each("Abs Acos Acosh Asin Asinh Atan Atan2 Atanh Ceil Cos Cosh DivNoNan Erf Erfc Exp Expm1 "
           "Floor IsFinite IsInf IsNan Log Log1p MulNoNan Neg Pow RealDiv "
           "Reciprocal Relu Relu6 Rint Round Select Selu Sign Sin Sinh Softplus Softsign Sqrt "
           "Square SquaredDifference Tan Xdivy Xlogy", pointwise=True),
    Op("Bucketize", bucketize),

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
