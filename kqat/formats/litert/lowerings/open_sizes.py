"""The builder of a file with open sizes. TensorFlow's converter writes the arithmetic on those."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from kqat.core.targets import Target
from kqat.formats.deployed.content import Tensor
from kqat.formats.deployed.open_sizes import REMEDY, SizeProgram, new_axes, slice_flags
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.lowerings.builder import Builder
from kqat.formats.litert.lowerings.float_layers import Unconvertible, converted_function, splice
from kqat.ir import Instruction, Program


class OpenBuilder(Builder):
    """Adds the operators that only open sizes need. The base class documents the methods."""

    def __init__(self, device: Target) -> None:
        super().__init__(device)
        self._converted: dict[Any, bytes] = {}  # as a model's blocks have the same arithmetic

    def from_shape(self, x: Tensor, picks: Any, slope: Any, offset: Any) -> Tensor:
        sizes = self._shape(x)
        for kind, operand in (("GATHER", picks), ("MUL", slope), ("ADD", offset)):
            result = Tensor(self.name("sizes"), (len(picks),), "int32")
            sizes = self.add(kind, [sizes, self.constant("constant", operand)], result)
        return sizes

    def from_sizes(self, sizes: SizeProgram, output: Tensor) -> Tensor:
        shapes = list(map(self._shape, sizes.tensors))
        constants = tuple((x.shape, x.dtype.name, x.tobytes()) for x in sizes.constants)
        key = (repr(sizes.program), constants, output.dtype, *(x.shape for x in shapes))

        def compute(*vectors: tf.Tensor) -> list[tf.Tensor]:
            return [tf.cast(_with_plain_slices(sizes)(vectors, sizes.constants)[0], output.dtype)]

        if key not in self._converted:
            specs = [tf.TensorSpec(shape.shape, tf.int32) for shape in shapes]
            try:
                converted = converted_function(compute, specs, self.layer)
            except Unconvertible as fault:
                raise self.refusal(
                    f"it follows an open size, and {fault.reason}. {REMEDY}."
                ) from fault
            self._converted[key] = flatbuffer.encode(converted)
        (result,) = splice(self, flatbuffer.decode(self._converted[key]), shapes)
        result.shape, result.signature = output.shape, output.signature
        return result

    def strided_slice(
        self, x: Tensor, limits: Sequence[Tensor], masks: Any, output: Tensor
    ) -> Tensor:
        names = {name: name[0] + name.title()[1:].replace("_", "") for name in masks}
        options = {names[name]: mask for name, mask in masks.items()}
        return self.add("STRIDED_SLICE" if masks else "SLICE", [x, *limits], output, **options)

    def _shape(self, x: Tensor) -> Tensor:
        shape = Tensor(self.name("shape"), (len(x.shape),), "int32")
        return self.add("SHAPE", [x], shape, outType=schema.TensorType.INT32)


def _with_plain_slices(sizes: SizeProgram) -> Program:
    """Take the new axes out of each slice, as the converter has no such slice of open sizes."""
    steps: list[Instruction] = []
    places: list[int] = []  # in `steps`, of each instruction of the given program

    def add(op: str, operands: Sequence[int] = (), **attrs: Any) -> int:
        steps.append(Instruction(op, operands, attrs))
        return len(steps) - 1

    for step in sizes.program.instructions:
        operands, values = [places[i] for i in step.operands], sizes.samples[0]
        if not step.attrs.get("new_axis_mask"):
            places.append(add(step.op, operands, **step.attrs))
            continue
        sliced, begin = (values[i] for i in step.operands[:2])
        flags = slice_flags(step.attrs, len(begin))
        kept = np.flatnonzero(~flags["new_axis_mask"])
        masks = {name: int(x[kept] @ 2 ** np.arange(len(kept))) for name, x in flags.items()}
        picks, axis = (add("Const", value=x, dtype="int32") for x in (kept.tolist(), 0))
        limits = [add("GatherV2", [limit, picks, axis]) for limit in operands[1:]]
        result = add("StridedSlice", [operands[0], *limits], **masks) if len(kept) else operands[0]
        for position in new_axes(flags, sliced.ndim).tolist():
            result = add("ExpandDims", [result, add("Const", value=position, dtype="int32")])
        places.append(result)
    return Program(steps, [places[i] for i in sizes.program.results])
