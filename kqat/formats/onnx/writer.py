"""Writing ONNX nodes: each operator reads dequantized values, and its result is quantized.

ONNX's convolutions have the channels first. So a tensor is stored with its axes in whatever order
its maker found cheapest, and is transposed only for a reader that needs another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kqat.core.numerics.grid import NO_CLAMP
from kqat.core.targets import Device
from kqat.formats.deployed.content import FREE, Operator, Tensor
from kqat.ir.names import Names

Order = tuple[int, ...]  # for each axis as it is stored, which of the model's it is
_UNSIGNED_OFFSET = 128
_SAFE_CODE = 64  # two products of this and 255 still add up within 16 bits
FIRST_OPSET = 13  # the first with a scale for each channel
_FOLDED_SIZE = 2**14
WIDE_OPSET = 21  # the first with 4 and 16 bits


def as_in_model(rank: int) -> Order:
    return tuple(range(rank))


def channels_first(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1))


def type_code(dtype: str) -> int:
    return (
        onnx.TensorProto.INT4
        if dtype == "int4"
        else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    )


@dataclass(frozen=True)
class Stored:
    """Where a tensor's values are in the file.

    Attributes:
        name: Of the value that holds them as reals, or as plain integers.
        order: That of its axes.
        padding: Zeros around each of its axes, which are left to the reader.
    """

    name: str
    order: Order
    padding: Any = None

    def restored(self, values: np.ndarray) -> np.ndarray:
        """That value as the model has the tensor."""
        values = values if self.padding is None else np.pad(values, self.padding)
        return values.transpose(np.argsort(self.order))


@dataclass
class Writer:
    """The nodes of a graph, or of a loop's body.

    Attributes:
        opset: The version of ONNX's operators.
        device: The target.
        names: Those that are taken.
        initializers: The whole file's.
        stored: Where each tensor is.
        kinds: By layer, those of its nodes.
        outer: For a loop's body, the graph around it.
        layer: The one being written.
    """

    opset: int
    device: Device
    names: Names
    initializers: list[onnx.TensorProto] = field(default_factory=list)
    stored: dict[Tensor, Stored] = field(default_factory=dict)
    kinds: dict[str, list[str]] = field(default_factory=dict)
    outer: "Writer | None" = None
    layer: str = ""
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    _forms: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    _shared: dict[tuple[Any, ...], str] = field(default_factory=dict)

    def inner(self) -> "Writer":
        return replace(self, outer=self, nodes=[], _forms={})

    @property
    def _has_only_floats(self) -> bool:
        """Whether this is a loop's body on a target that has no integer codes there."""
        return self.outer is not None and self.device.has_float_loops

    def name(self, role: str) -> str:
        return self.names.claim(f"{self.layer}/{role}")

    def node(self, kind: str, inputs: Sequence[str], output: str = "", **attrs: Any) -> str:
        """Add a node with one result, and return that's name."""
        return self.several(kind, inputs, [output or self.name(kind)], **attrs)[0]

    def several(
        self, kind: str, inputs: Sequence[str], outputs: list[str], **attrs: Any
    ) -> list[str]:
        self.nodes.append(helper.make_node(kind, inputs, outputs, outputs[0], **attrs))
        self.kinds.setdefault(self.layer, []).append(kind)
        return outputs

    def array(self, role: str, values: Any, dtype: str = "float32") -> str:
        """Add an initializer."""
        array = np.asarray(values).astype(helper.tensor_dtype_to_np_dtype(type_code(dtype)))
        self.initializers.append(numpy_helper.from_array(array, self.name(role)))
        return self.initializers[-1].name

    def integers(self, role: str, values: Any) -> str:
        return self.array(role, values, "int64")

    def held(self, x: Tensor) -> tuple[str, int]:
        """The type in which the file holds the codes of `x`, and what that adds to each of them.

        ONNX Runtime's x86 kernels need unsigned activations. Without VNNI, they add pairs of
        uint8 x int8 products in 16 bits, which saturates. With an unsigned kernel they are exact,
        but slower, so a kernel stays signed if its codes or its target cannot saturate.
        """
        if x.dtype != "int8" or self.device.is_symmetric:
            return x.dtype, 0
        if x.data is not None and (
            self.device.has_exact_sums or np.abs(np.int16(x.array())).max() <= _SAFE_CODE
        ):
            return x.dtype, 0
        return "uint8", _UNSIGNED_OFFSET

    def grid(self, x: Tensor, is_port: bool = False, role: str = "") -> list[str]:
        """The scale and the zero point of a tensor. A port has them in its own type."""
        dtype, offset = (x.dtype, 0) if is_port else self.held(x)
        zero, shape = x.zero_point + offset, () if len(x.scale) == 1 else (-1,)
        key = ("grid", dtype, x.scale.tobytes(), zero.tobytes())
        if key not in self._forms or x.data is not None:
            scale = self.scales(f"{role}scale", x)
            self._forms[key] = [scale, self.array(f"{role}zero_point", zero.reshape(shape), dtype)]
        return self._forms[key]

    def scales(self, role: str, x: Tensor) -> str:
        """The initializer of a tensor's scales. A table shares its rows' with a tied kernel."""
        if len(x.scale) == 1:
            return self.array(role, x.scale[0])
        key = ("scales", x.scale.tobytes())
        if key not in self._shared:
            self._shared[key] = self.array(role, x.scale)
        return self._shared[key]

    def codes(self, role: str, x: Tensor, values: np.ndarray) -> str:
        """The initializer of a constant's codes. Layers with the same ones share it."""
        dtype, offset = self.held(x)
        key = (dtype, values.shape, values.tobytes())
        # Asked for precise sums, ONNX Runtime fails on signed codes that two nodes read.
        if key not in self._shared or self.device.is_symmetric:
            self._shared[key] = self.array(role, values.astype(np.int32) + offset, dtype)
        return self._shared[key]

    def rounded(self, name: str, x: Tensor) -> str:
        """Values on the grid of `x`, if it has one."""
        if x.scale is None:
            return name
        if self._has_only_floats:
            scale, stored = self.array("scale", x.scale[0]), np.iinfo(x.dtype)
            ends = [self.array("limit", end) for end in (stored.min, stored.max)]
            codes = self.node(
                "Clip", [self.node("Round", [self.node("Div", [name, scale])]), *ends]
            )
            return self.node("Mul", [codes, scale])
        grid = self.grid(x)
        return self.node("DequantizeLinear", [self.node("QuantizeLinear", [name, *grid]), *grid])

    def fenced(self, name: str) -> str:
        """The same values, behind a node that ONNX Runtime neither removes nor fuses across."""
        return self.node("Sum", [name])

    def put(self, y: Tensor, name: str, order: Order | None = None) -> None:
        """Round an operator's result, and note where it is."""
        self.stored[y] = Stored(self.rounded(name, y), order or as_in_model(len(y.shape)))

    def finish(self, op: Operator, name: str, order: Order | None = None) -> None:
        """The same, within the operator's limits."""
        (low, high), y = op.options.get("limits", NO_CLAMP), op.outputs[0]
        if (low, high) != NO_CLAMP and op.kind == "Linear" and y.dtype == "int8":
            # ONNX Runtime fuses only what is rounded at once, and TensorRT wants the ReLU first.
            name = name if self.device.is_symmetric else self.rounded(name, y)
        if (low, high) == (0, None):
            name = self.node("Relu", [name])
        elif (low, high) != NO_CLAMP:
            limits = ["" if x is None else self.array("limit", x) for x in (low, high)]
            name = self.node("Clip", [name, *limits[: 1 if high is None else 2]])
        self.put(y, name, order)

    def order_of(self, *tensors: Tensor | None, rank: int | None = None) -> Order:
        """That in which most of the values of these tensors are stored, of those with this rank."""
        computed = [x for x in tensors if x is not None and x.data is None]
        rank = max(len(x.shape) for x in tensors if x is not None) if rank is None else rank
        whole = [x for x in computed if len(x.shape) == rank]
        if not whole:
            return as_in_model(rank)
        largest = max(
            whole, key=lambda x: (np.prod(x.shape), self.stored[x].order == channels_first(rank))
        )
        return self.stored[largest].order

    def read(self, x: Tensor | None, order: Order | None = None) -> str:
        """A tensor's values with their axes in this order. A longer one adds axes, to broadcast."""
        assert x is not None
        order = as_in_model(len(x.shape)) if order is None else order
        added = len(order) - len(x.shape)
        if order == as_in_model(len(order)):
            order, added = as_in_model(len(x.shape)), 0
        if x.data is not None:
            values = (
                x.array()
                if not x.shape
                else x.array().reshape((1,) * added + x.shape).transpose(order)
            )
            axis = order.index(x.axis + added) if x.shape else 0
            return self.constant(
                x, values, axis, may_fuse=x.dtype == "int8" and np.size(x.scale) == 1
            )
        if (x, order) not in self._forms:
            self._forms[x, order] = self._rearranged(x, order, added)
        return self._forms[x, order]

    def constant(
        self,
        x: Tensor,
        values: np.ndarray,
        axis: int = 0,
        may_fuse: bool = False,
        is_kernel: bool = False,
    ) -> str:
        """The real values of a constant with these codes. A bias counts as a kernel."""
        if self.outer is not None and (self._has_only_floats or not may_fuse):
            self.outer.layer = self.layer  # once, and not at each step
            return self.outer.constant(x, values, axis, is_kernel=is_kernel)
        role = x.name.rpartition("/")[2]
        if x.scale is None:
            return self.array(role, values, x.dtype)
        if self.device.is_symmetric and len(x.scale) == 1 and x.zero_point[0]:
            return self.array(role, x.real(values))
        if (
            not (may_fuse or is_kernel)
            and not x.zero_point.any()
            and x.dtype != "int4"
            and values.size <= _FOLDED_SIZE
            and not self.device.is_symmetric
        ):
            # Runtimes work this out once, but would run a DequantizeLinear each time.
            sizes = [-1 if other == axis else 1 for other in range(values.ndim)]
            reals = self.steps(self.codes(role, x, values), x)
            return self.node("Mul", [reals, self.array(f"{role}_scale", x.scale.reshape(sizes))])
        options: dict[str, Any] = {"axis": axis} if len(x.scale) > 1 else {}
        operands = [self.codes(role, x, values), *self.grid(x, role=f"{role}_")]
        return self.node("DequantizeLinear", operands, **options)

    def steps(self, codes: str, x: Tensor) -> str:
        """Codes of the constant `x`, which has no zero point, as signed floats."""
        name, offset = self.node("Cast", [codes], to=type_code("float32")), self.held(x)[1]
        return self.node("Sub", [name, self.array("offset", offset)]) if offset else name

    def reshaped(self, name: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", [name, self.integers("shape", shape)])

    def _rearranged(self, x: Tensor, order: Order, added: int) -> str:
        name, found = self.stored[x].name, self.stored[x].order
        if (padding := self.stored[x].padding) is not None:
            name = self.rounded(
                self.node("Pad", [name, self.integers("pads", padding.T.ravel())]), x
            )
        sizes = (1,) * added + x.open_shape
        found = (*range(added), *(axis + added for axis in found))
        if found == order and not added:
            return name
        is_same = [a for a in found if sizes[a] != 1] == [a for a in order if sizes[a] != 1]
        if is_same and sizes.count(FREE) < 2:
            return self.rounded(self.reshaped(name, [sizes[axis] for axis in order]), x)
        if added:
            name = self.rounded(
                self.node("Unsqueeze", [name, self.integers("axes", range(added))]), x
            )
        return self.rounded(self.node("Transpose", [name], perm=[found.index(a) for a in order]), x)
