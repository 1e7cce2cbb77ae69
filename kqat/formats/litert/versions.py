"""The version that each operator states in a file, so that a runtime too old for it says so.

The rows in `operators.py` use these records. Most versions follow from the first operand's type.
Each function `of_*` here handles the special cases of one operator, and gives None for the others.
The rules are those of `op_version.cc` in LiteRT's source, for the types that kqat writes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kqat.formats.deployed.content import Operator

Special = Callable[[Operator], int | None]


@dataclass(frozen=True)
class Versions:
    """The versions of one kind of operator.

    Attributes:
        int8: The version if its first operand is int8.
        int16: The version if that operand is int16.
        boolean: The version if that operand is boolean. None if `other` applies.
        other: The version for any other type.
        special: Gives the version where the options or the other tensors decide, and else None.
    """

    int8: int
    int16: int
    boolean: int | None = None
    other: int = 1
    special: Special = lambda _: None

    def of(self, operator: Operator) -> int:
        """The version that this operator must state."""
        by_type = {"int8": self.int8, "int16": self.int16, "bool": self.boolean}
        return self.special(operator) or by_type.get(operator.tensors[0].dtype) or self.other


def _types(operator: Operator) -> tuple[str, str]:
    return operator.tensors[0].dtype, operator.tensors[1].dtype


def of_depthwise(operator: Operator) -> int | None:
    if _types(operator) == ("int8", "int4"):
        return 7
    is_dilated = max(operator.options.dilationHFactor, operator.options.dilationWFactor) > 1
    return 2 if is_dilated and _types(operator)[0] != "int8" else None


def of_convolution(operator: Operator) -> int | None:
    x, kernel = operator.tensors[:2]
    if x.shape[-1] != kernel.shape[-1]:  # it has groups
        return 6
    if x.is_float and not kernel.is_float:
        return 5
    return 7 if _types(operator) == ("int8", "int4") else None


def of_dense(operator: Operator) -> int | None:
    types = _types(operator)
    if types[1] == "int2":
        return 14
    if types == ("int16", "int4"):
        return 13
    if types[0] == "float32":
        return 12
    if operator.options.keepNumDims:
        return 5
    return 10 if types[1] == "int4" else None


def of_product(operator: Operator) -> int | None:
    x, other, y = operator.tensors
    if x.scale is None:
        return {"int16": 7, "uint32": 7, "int64": 5}.get(x.dtype)
    return 3 if x.dtype == "int8" and x.scale[0] * other.scale[0] / y.scale[0] >= 1 else None


def of_addition(operator: Operator) -> int | None:
    x = operator.tensors[0]
    return {"int16": 5, "int64": 4}.get(x.dtype) if x.scale is None else None


def of_subtraction(operator: Operator) -> int | None:
    return 4 if operator.tensors[0].dtype == "int64" else of_broadcast(operator)


def of_broadcast(operator: Operator) -> int | None:
    x, other, y = operator.tensors
    return 3 if x.dtype != "int16" and x.shape != other.shape and len(y.shape) > 4 else None


def of_transpose(operator: Operator) -> int | None:
    x = operator.tensors[0]
    return {5: 5 if x.dtype == "int16" else 4, 6: 6}.get(len(x.shape), beyond_rank(6, 8)(operator))


def beyond_rank(rank: int, version: int) -> Special:
    """The rule that gives `version` if the first operand has more than `rank` axes."""
    return lambda operator: version if len(operator.tensors[0].shape) > rank else None


def of_gather(operator: Operator) -> int | None:
    if operator.tensors[1].dtype == "int16":
        return 6
    return 5 if operator.options.batchDims else None


def of_resize(operator: Operator) -> int | None:
    options = operator.options
    is_aligned = operator.kind == "RESIZE_NEAREST_NEIGHBOR" and options.alignCorners
    return 3 if _types(operator)[0] == "int8" and (options.halfPixelCenters or is_aligned) else None


def of_quantize(operator: Operator) -> int | None:
    return 2 if operator.outputs[0].dtype == "int16" else None


def of_dequantize(operator: Operator) -> int | None:
    return 5 if operator.tensors[0].scale.size > 1 else None


def of_cast(operator: Operator) -> int | None:
    by_type = {"float64": 5, "float16": 5, "uint16": 4, "int8": 3, "uint32": 2}
    return max(by_type.get(dtype, 1) for dtype in _types(operator))
