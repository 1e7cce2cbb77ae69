"""Short lists of TensorFlow operators, kept as data.

A layer's program computes its operands: a tied kernel's transpose, the shape for a reshape, a
loss. It is saved with the model, so it may name only the pure operators listed here.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from kqat.errors import KqatError
from kqat.numerics.fusion import with_gradient
from kqat.numerics.grid import clamped

POINTWISE = frozenset(
    """Abs Acos Acosh AddV2 Asin Asinh Atan Atan2 Atanh Cast Ceil Clamp Cos Cosh DivNoNan Elu Equal
    Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Gelu Greater GreaterEqual HardSwish IsFinite IsInf
    IsNan LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul
    MulNoNan Neg NotEqual Pow RealDiv Reciprocal Relu Relu6 Rint Round Rsqrt Select SelectV2 Selu
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference StopGradient Sub Tan Tanh
    Xdivy Xlogy""".split()  # noqa: SIM905
)
_STRUCTURAL = frozenset(
    """AddN All Any ArgMax ArgMin AvgPool BatchMatMulV2 BiasAdd BroadcastTo ConcatV2 Cumsum
    DepthToSpace DiagPart Einsum ExpandDims Fill GatherNd GatherV2 Identity L2Loss LogSoftmax MatMul
    MatrixBandPart MatrixDiagPartV3 MatrixDiagV3 MatrixSetDiagV3 Max MaxPool Mean Min MirrorPad
    OneHot OnesLike Pack Pad PadV2 Prod Range Rank Reshape ResizeBilinear ResizeNearestNeighbor
    ReverseV2 Shape Size Slice Softmax SoftmaxCrossEntropyWithLogits SpaceToDepth
    SparseSoftmaxCrossEntropyWithLogits Split SplitV Squeeze StridedSlice Sum Tile Transpose Unpack
    ZerosLike""".split()  # noqa: SIM905
)
# What the backward pass of a custom gradient may hold besides.
_OF_GRADIENTS = frozenset(
    """BroadcastGradientArgs Conv2D Conv2DBackpropFilter Conv2DBackpropInput EluGrad LeakyReluGrad
    ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad ShapeN SigmoidGrad SoftplusGrad SqrtGrad
    TanhGrad""".split()  # noqa: SIM905
)
PROBABILITIES = ("Softmax", "Sigmoid", "LogSoftmax")
_TAKES_A_LIST = ("AddN", "ConcatV2", "Einsum", "Pack", "ShapeN")
MASKED_LOGIT = -1e9

_COMPOSITES: dict[str, Callable[..., tf.Tensor]] = {
    "Clamp": lambda x, low, high: clamped(x, (low, high)),
    "CustomGradient": lambda *operands, **attrs: _with_custom_gradient(*operands, **attrs),
    "Gelu": lambda x, approximate: tf.nn.gelu(x, approximate),
    "HardSwish": lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),
    "L2Normalize": lambda x, epsilon: tf.math.l2_normalize(x, -1, epsilon),
    "Mask": lambda x, keep: tf.where(keep, x, max(MASKED_LOGIT, float(x.dtype.min))),
    "Prelu": lambda x, alpha: tf.nn.relu(x) - alpha * tf.nn.relu(-x),
    "Quantize": lambda x: x if x.dtype.is_floating else tf.cast(x, tf.float32),
}


def is_known(op: str) -> bool:
    return op in POINTWISE or op in _STRUCTURAL or op in _OF_GRADIENTS or op in _COMPOSITES


@functools.cache
def parameter_names(op: str) -> tuple[str, ...]:
    return tuple(p for p in inspect.signature(getattr(tf.raw_ops, op)).parameters if p != "name")


def apply(op: str, operands: Sequence[tf.Tensor], attrs: dict[str, Any]) -> tf.Tensor:
    """Run one operator. The attribute `output` picks among several results."""
    if not is_known(op):
        raise KqatError(
            f"The model holds the operator '{op}', which this kqat does not run. "
            "If a newer kqat saved it, upgrade."
        )
    if op in _COMPOSITES:
        return _COMPOSITES[op](*operands, **attrs)
    options = {name: value for name, value in attrs.items() if name != "output"}
    names = [name for name in parameter_names(op) if name not in options]
    grouped: list[Any] = list(operands)
    if op in _TAKES_A_LIST:
        count = len(operands) - len(names) + 1
        grouped = [grouped[:count], *grouped[count:]]
    result = getattr(tf.raw_ops, op)(**dict(zip(names, grouped, strict=False)), **options)
    return result[attrs["output"]] if "output" in attrs else result


@dataclass(frozen=True)
class Instruction:
    """An operator on earlier results, or a leaf: "Input", "Weight" or "Const"."""

    op: str
    operands: Sequence[int] = ()
    attrs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    instructions: Sequence[Instruction]
    results: Sequence[int]

    def __call__(self, inputs: Sequence[tf.Tensor], weights: Sequence[Any]) -> list[tf.Tensor]:
        values: list[tf.Tensor] = []
        for step in self.instructions:
            if step.op == "Input":
                values.append(inputs[step.attrs["index"]])
            elif step.op == "Weight":
                values.append(tf.convert_to_tensor(weights[step.attrs["index"]]))
            elif step.op == "Const":
                values.append(tf.constant(**step.attrs))
            else:
                values.append(
                    apply(step.op, [_widened(values[i]) for i in step.operands], step.attrs)
                )
        return [values[i] for i in self.results]

    def source(self, result: int, leaf: str = "Input") -> int | None:
        """The index of the input or weight that a result is, if it is one unchanged."""
        step = self.instructions[self.results[result]]
        return step.attrs["index"] if step.op == leaf else None

    def inputs_of(self, results: Sequence[int]) -> list[int]:
        """The inputs that these instructions' values are computed from."""
        needed = set(results)
        for position in reversed(range(len(self.instructions))):
            if position in needed:
                needed.update(self.instructions[position].operands)
        steps = (self.instructions[position] for position in sorted(needed))
        return [step.attrs["index"] for step in steps if step.op == "Input"]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Program":
        return cls([Instruction(**step) for step in config["instructions"]], config["results"])


def _widened(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32) if x.dtype.is_floating else x


def _with_custom_gradient(
    *operands: tf.Tensor, backward: Any = None, arguments: int = 0, refusal: str | None = None
) -> tf.Tensor:
    """The first operand, whose gradient goes to the `arguments` operands after it instead.

    The program `backward` computes their gradients from the result's and from the operands.
    """
    result, sources = operands[0], operands[1 : 1 + arguments]

    def gradients(_: object, upstream: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if refusal is not None:
            raise KqatError(refusal)
        found = Program.from_config(backward)([upstream[0], *operands], [])
        return [tf.cast(g, source.dtype) for g, source in zip(found, sources, strict=True)]

    return with_gradient(lambda: [result], gradients, sources)[0]
