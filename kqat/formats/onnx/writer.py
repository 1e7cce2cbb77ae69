"""Writing ONNX nodes, in the second stage of an export.

Each operator reads dequantized values, and its result is quantized and dequantized again. `Writer`
adds that rounding and the constants, so that an operator's own function writes only its arithmetic.

ONNX's convolutions have the channels first. So a tensor is stored with its axes in whatever order
its producer found cheapest, and is transposed only for a reader that needs another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kqat.core import KqatError
from kqat.core.numerics.grid import NO_CLAMP
from kqat.core.targets import Target
from kqat.formats.deployed.content import FREE, Operator, Tensor
from kqat.ir import Names

Order = tuple[int, ...]  # a layout: for each axis as it is stored, which of the model's axes it is
FIRST_OPSET = 13  # the first with a scale for each channel
WIDE_OPSET = 21  # the first with codes of 4 and of 16 bits
_UNSIGNED_OFFSET = 128  # from an int8 code to the uint8 code of the same value
_SAFE_CODE = 64  # two products of this and 255 still add up within 16 bits
_FOLDED_SIZE = 2**14  # the most values of a constant that the runtime is left to fold into floats
_NARROW_INTEGERS = ("bool", "int8", "uint8", "int16", "uint16")  # which few of its kernels take


def as_in_model(rank: int) -> Order:
    """Return the layout that leaves the axes as the Keras model has them."""
    return tuple(range(rank))


def channels_first(rank: int) -> Order:
    """Return the layout that moves the model's last axis to follow the batch axis."""
    return (0, rank - 1, *range(1, rank - 1))


def type_code(dtype: str) -> int:
    """Return ONNX's number for a type, from NumPy's name or "int4"."""
    if dtype == "int4":
        return onnx.TensorProto.INT4
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def held_as(x: Tensor) -> str:
    """Return the type of the value that `Writer.read` gives for a tensor."""
    return "float32" if x.scale is not None else x.dtype


def working_type(x: Tensor) -> str:
    """Return the type in which to compute on a tensor."""
    return "int32" if held_as(x) in _NARROW_INTEGERS else held_as(x)


@dataclass(frozen=True)
class Stored:
    """Where a tensor's values are in the file.

    Attributes:
        name: The ONNX value that holds them, as real numbers or as integers with no grid.
        order: The layout of that value.
        padding: Zeros that the reader still has to add, of shape [rank, 2] in the stored layout. A
            convolution can do that for free. None if there are none.
    """

    name: str
    order: Order
    padding: Any = None

    def restore(self, values: np.ndarray) -> np.ndarray:
        """Pad and transpose the runtime's array for this value, to the model's form of it."""
        values = values if self.padding is None else np.pad(values, self.padding)
        return values.transpose(np.argsort(self.order))


@dataclass
class Writer:
    """Collects the nodes of a graph, or of a loop's body.

    ONNX refers to values by name, so most methods take names and return the name of their result. A
    `role` is the last part of a new name, as in "conv/bias".

    Attributes:
        opset: The version of ONNX's operators.
        device: The target.
        names: The names that are taken.
        initializers: The constants of the whole file.
        stored: Where each tensor is.
        kinds: For each layer, the kinds of its nodes.
        known_shapes: By name, the tensor for each value whose type and shape ONNX cannot infer.
        outer: For a loop's body, the writer of the graph around it.
        layer: The name of the layer being written.
        nodes: The nodes so far.
    """

    opset: int
    device: Target
    names: Names
    initializers: list[onnx.TensorProto] = field(default_factory=list)
    stored: dict[Tensor, Stored] = field(default_factory=dict)
    kinds: dict[str, list[str]] = field(default_factory=dict)
    known_shapes: dict[str, Tensor] = field(default_factory=dict)
    outer: "Writer | None" = None
    layer: str = ""
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    # The grids and the other layouts of tensors that this graph has made already.
    _cache: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    # The initializers that several layers can share, by their content.
    _shared: dict[tuple[Any, ...], str] = field(default_factory=dict)

    def for_body(self) -> "Writer":
        """Make the writer of a loop's body, which shares all but its nodes with this one."""
        return replace(self, outer=self, nodes=[], known_shapes={}, _cache={})

    @property
    def _has_only_floats(self) -> bool:
        """Whether this is a loop's body on a target that has no integer codes there."""
        return self.outer is not None and self.device.has_float_loops

    def name(self, role: str) -> str:
        return self.names.claim(f"{self.layer}/{role}")

    def node(self, kind: str, inputs: list[str], outputs: Sequence[str] = (), **attrs: Any) -> str:
        """Add a node, and return the name of its first result, which is new by default."""
        outputs = outputs or [self.name(kind)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, outputs[0], **attrs))
        self.kinds.setdefault(self.layer, []).append(kind)
        return outputs[0]

    def cast(self, name: str, dtype: str, wanted: str) -> str:
        """Convert a value of `dtype` to the `wanted` type, with no node if they are the same."""
        if dtype == "uint8" and wanted not in (dtype, "float32") and self.device.is_symmetric:
            name = self.cast(name, dtype, "float32")  # TensorRT casts uint8 only to floats
        return name if dtype == wanted else self.node("Cast", [name], to=type_code(wanted))

    def array(self, role: str, values: Any, dtype: str = "float32") -> str:
        """Add an initializer with these values."""
        array = np.asarray(values).astype(helper.tensor_dtype_to_np_dtype(type_code(dtype)))
        self.initializers.append(numpy_helper.from_array(array, self.name(role)))
        return self.initializers[-1].name

    def integers(self, role: str, values: Any) -> str:
        """Add an int64 initializer, as ONNX wants for shapes and axes."""
        return self.array(role, values, "int64")

    def code_type(self, x: Tensor) -> tuple[str, int]:
        """Return the type in which the file holds the codes of `x`, and what that adds to each.

        ONNX Runtime's x86 kernels need unsigned activations. Without VNNI, they add pairs of uint8
        x int8 products in 16 bits, which saturates. With unsigned weights they are exact, but
        slower. So weights stay signed if their codes or the target cannot saturate.
        """
        stays = x.dtype != "int8" or self.device.is_symmetric
        if not stays and x.data is not None:
            stays = self.device.has_exact_sums or np.abs(np.int16(x.array())).max() <= _SAFE_CODE
        return (x.dtype, 0) if stays else ("uint8", _UNSIGNED_OFFSET)

    def grid(self, x: Tensor, is_port: bool = False, role: str = "") -> list[str]:
        """Return the names of a tensor's scale and zero point.

        An input or output of the file (`is_port`) keeps its own type, and is not made unsigned.
        `role` is a prefix for the new names.
        """
        dtype, offset = (x.dtype, 0) if is_port else self.code_type(x)
        zero, shape = x.zero_point + offset, () if len(x.scale) == 1 else (-1,)
        key = ("grid", dtype, x.scale.tobytes(), zero.tobytes())
        if key not in self._cache or x.data is not None:
            scale = self.scales(f"{role}scale", x)
            self._cache[key] = [scale, self.array(f"{role}zero_point", zero.reshape(shape), dtype)]
        return self._cache[key]

    def scales(self, role: str, x: Tensor) -> str:
        """Add the initializer of a tensor's scales. A table shares them with a tied kernel."""
        if len(x.scale) == 1:
            return self.array(role, x.scale[0])
        return self.shared(role, np.asarray(x.scale, np.float32))

    def shared(self, role: str, values: np.ndarray) -> str:
        """Add an initializer in the type of `values`, unless an equal one has been added so."""
        key = ("shared", values.dtype.name, values.shape, values.tobytes())
        if key not in self._shared:
            self._shared[key] = self.array(role, values, values.dtype.name)
        return self._shared[key]

    def codes(self, role: str, x: Tensor, values: np.ndarray) -> str:
        """Add the initializer of the codes of `x`, laid out as `values`. Equal ones are shared."""
        dtype, offset = self.code_type(x)
        key = (dtype, values.shape, values.tobytes())
        # Asked for precise sums, ONNX Runtime fails on signed codes that two nodes read.
        if key not in self._shared or self.device.is_symmetric:
            self._shared[key] = self.array(role, values.astype(np.int32) + offset, dtype)
        return self._shared[key]

    def rounded(self, name: str, x: Tensor) -> str:
        """Round a value to the grid of `x`, if that has one. The result is a float again."""
        if x.scale is None:
            return name
        if self._has_only_floats:
            scale, stored = self.array("scale", x.scale[0]), np.iinfo(x.dtype)
            ends = [self.array("limit", end) for end in (stored.min, stored.max)]
            codes = self.node("Round", [self.node("Div", [name, scale])])
            return self.node("Mul", [self.node("Clip", [codes, *ends]), scale])
        grid = self.grid(x)
        return self.node("DequantizeLinear", [self.node("QuantizeLinear", [name, *grid]), *grid])

    def fenced(self, name: str) -> str:
        """Pass a value through a node that ONNX Runtime neither removes nor fuses across."""
        return self.node("Sum", [name])

    def put(self, y: Tensor, name: str, order: Order | None = None) -> None:
        """Round the value `name` to the grid of `y`, and record it as `y`, in this layout."""
        self.stored[y] = Stored(self.rounded(name, y), order or as_in_model(len(y.shape)))

    def finish(self, op: Operator, name: str, order: Order | None = None) -> None:
        """Clamp the value `name` to the operator's limits, and `put` it as its result."""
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

    def order_of(self, *tensors: Tensor) -> Order:
        """Choose a layout for an operator on these tensors, so that few values are transposed.

        That is the layout of the largest computed tensor of the highest rank. Channels first wins a
        tie.
        """
        rank = max(len(x.shape) for x in tensors)
        candidates = [x for x in tensors if x.data is None and len(x.shape) == rank]

        def preference(x: Tensor) -> tuple[Any, bool]:
            return np.prod(x.shape), self.stored[x].order == channels_first(rank)

        largest = max(candidates, key=preference, default=None)
        return self.stored[largest].order if largest else as_in_model(rank)

    def read(self, x: Tensor, order: Order | None = None) -> str:
        """Return the name of a tensor's real values, or of its integers if it has no grid.

        Args:
            x: A constant, or a tensor that has been stored.
            order: The wanted layout. None is the model's. If it has more axes than `x`, leading
                axes of size 1 are added first, as in broadcasting.
        """
        order = as_in_model(len(x.shape)) if order is None else order
        added = len(order) - len(x.shape)
        if order == as_in_model(len(order)):
            order, added = as_in_model(len(x.shape)), 0
        if x.data is not None:
            values, axis = x.array(), 0
            if x.shape:
                values = values.reshape((1,) * added + x.shape).transpose(order)
                axis = order.index(x.axis + added)
            may_fuse = x.dtype == "int8" and np.size(x.scale) == 1
            return self.constant(x, values, axis, may_fuse)
        if (x, order) not in self._cache:
            self._cache[x, order] = self._rearranged(x, order, added)
        return self._cache[x, order]

    def read_as(self, x: Tensor, dtype: str, order: Order | None = None) -> str:
        """Return the name of a tensor's values, as `read` does, converted to `dtype`."""
        return self.cast(self.read(x, order), held_as(x), dtype)

    def constant(
        self, x: Tensor, values: np.ndarray, axis: int, may_fuse: bool, is_kernel: bool = False
    ) -> str:
        """Write a constant, and return the name of its real values.

        Args:
            x: The constant.
            values: Its codes, in the layout that the reader needs.
            axis: The axis of `values` that has a scale for each channel, if any does.
            may_fuse: Whether the runtime could fuse it into an integer kernel. It then needs a
                DequantizeLinear in the same graph as its reader.
            is_kernel: Whether it is a layer's kernel or bias, which keeps its DequantizeLinear.
        """
        if self.outer is not None and (self._has_only_floats or not may_fuse):
            self.outer.layer = self.layer  # so that it is computed once, and not at each step
            return self.outer.constant(x, values, axis, may_fuse=False, is_kernel=is_kernel)
        role = x.name.rpartition("/")[2]
        if x.scale is None:
            return self.array(role, values, x.dtype)
        if self.device.is_symmetric and len(x.scale) == 1 and x.zero_point[0]:
            return self.array(role, x.real(values))
        is_foldable = x.dtype != "int4" and values.size <= _FOLDED_SIZE and not x.zero_point.any()
        if is_foldable and not (may_fuse or is_kernel or self.device.is_symmetric):
            # Runtimes fold a Cast and a Mul once, but would run a DequantizeLinear each time.
            sizes = [-1 if other == axis else 1 for other in range(values.ndim)]
            reals = self.signed_floats(self.codes(role, x, values), x)
            return self.node("Mul", [reals, self.array(f"{role}_scale", x.scale.reshape(sizes))])
        options: dict[str, Any] = {"axis": axis} if len(x.scale) > 1 else {}
        operands = [self.codes(role, x, values), *self.grid(x, role=f"{role}_")]
        return self.node("DequantizeLinear", operands, **options)

    def signed_floats(self, codes: str, x: Tensor) -> str:
        """Convert stored codes of the constant `x`, whose zero point is 0, to signed floats."""
        name, offset = self.node("Cast", [codes], to=type_code("float32")), self.code_type(x)[1]
        return self.node("Sub", [name, self.array("offset", offset)]) if offset else name

    def reshaped(self, name: str, shape: Sequence[int]) -> str:
        if list(shape).count(FREE) > 1:
            raise KqatError(
                f"Layer '{self.layer}' cannot be written to an .onnx file with two open sizes. "
                "Give one of them in batch_size or input_shape."
            )
        return self.node("Reshape", [name, self.integers("shape", shape)])

    def unsqueezed(self, name: str, axes: Sequence[int]) -> str:
        return self.node("Unsqueeze", [name, self.integers("axes", axes)])

    def _rearranged(self, x: Tensor, order: Order, added: int) -> str:
        """Apply a stored tensor's pending padding, add `added` leading axes, and transpose it.

        Each result is rounded again, which changes no value. It lets the runtime move codes and not
        floats.
        """
        name, found = self.stored[x].name, self.stored[x].order
        if (padding := self.stored[x].padding) is not None:
            pads = self.integers("pads", padding.T.ravel())
            name = self.rounded(self.node("Pad", [name, pads]), x)
        sizes = (1,) * added + x.open_shape
        found = (*range(added), *(axis + added for axis in found))
        if found == order and not added:
            return name
        # If only axes of size 1 move, the values stay in place, and a Reshape is enough.
        is_same = [a for a in found if sizes[a] != 1] == [a for a in order if sizes[a] != 1]
        if is_same and sizes.count(FREE) < 2:
            return self.rounded(self.reshaped(name, [sizes[axis] for axis in order]), x)
        if added:
            name = self.rounded(self.unsqueezed(name, range(added)), x)
        return self.rounded(self.node("Transpose", [name], perm=[found.index(a) for a in order]), x)
