"""Short lists of TensorFlow operators, kept as data.

A layer's program computes its operands: a tied kernel's transpose, the shape for a reshape, a
loss. It is saved with the model, so it may name only the pure operators of `ops.py`.
"""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from kqat.core.errors import KqatError
from kqat.ir.ops import op_named


@functools.cache
def parameter_names(op: str) -> tuple[str, ...]:
    """The operands and attributes of one of TensorFlow's operators, in order."""
    return tuple(p for p in inspect.signature(getattr(tf.raw_ops, op)).parameters if p != "name")


def apply(name: str, operands: Sequence[tf.Tensor], attrs: dict[str, Any]) -> tf.Tensor:
    """Run one operator. The attribute `output` picks among several results."""
    op = op_named(name)
    if not op.in_programs:
        raise KqatError(
            f"The model holds the operator '{name}', which this kqat does not run. "
            "If a newer kqat saved it, upgrade."
        )
    if op.evaluate is not None:
        programs = {
            key: Program.from_config(attrs[key]) for key in op.program_attrs if key in attrs
        }
        return op.evaluate(*operands, **{**attrs, **programs})
    options = {key: value for key, value in attrs.items() if key != "output"}
    parameters = [key for key in parameter_names(name) if key not in options]
    arguments: list[Any] = list(operands)
    if op.takes_list:
        listed = len(operands) - (len(parameters) - 1)
        arguments = [arguments[:listed], *arguments[listed:]]
    result = getattr(tf.raw_ops, name)(**dict(zip(parameters, arguments, strict=False)), **options)
    return result[attrs["output"]] if "output" in attrs else result


@dataclass(frozen=True)
class Instruction:
    """An operator on earlier results, or a leaf: "Input", "Weight" or "Const"."""

    op: str
    operands: Sequence[int] = ()
    attrs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    """Instructions in the order in which they run, and the positions of those that it returns."""

    instructions: Sequence[Instruction]
    results: Sequence[int]

    def __call__(self, inputs: Sequence[tf.Tensor], weights: Sequence[Any]) -> list[tf.Tensor]:
        values: list[tf.Tensor] = []
        for instruction in self.instructions:
            if instruction.op == "Input":
                values.append(inputs[instruction.attrs["index"]])
            elif instruction.op == "Weight":
                values.append(tf.convert_to_tensor(weights[instruction.attrs["index"]]))
            elif instruction.op == "Const":
                values.append(tf.constant(**instruction.attrs))
            else:
                values.append(
                    apply(
                        instruction.op,
                        [_widened(values[i]) for i in instruction.operands],
                        instruction.attrs,
                    )
                )
        return [values[i] for i in self.results]

    def source(self, result: int, leaf: str = "Input") -> int | None:
        """The index of the input or weight that a result is, if it is one unchanged."""
        instruction = self.instructions[self.results[result]]
        return instruction.attrs["index"] if instruction.op == leaf else None

    def reshaped_weight(self, result: int) -> int | None:
        """The index of the weight that a result is, in another shape or broadcast, if it is one."""
        instruction = self.instructions[self.results[result]]
        while op_named(instruction.op).only_reshapes or instruction.op == "BroadcastTo":
            instruction = self.instructions[instruction.operands[0]]
        return instruction.attrs["index"] if instruction.op == "Weight" else None

    def only(self, result: int) -> "Program":
        """The program of one result, without the instructions that it does not need."""
        needed = sorted(self._needed([self.results[result]]))
        moved = {old: new for new, old in enumerate(needed)}
        steps = (self.instructions[position] for position in needed)
        instructions = [replace(s, operands=[moved[i] for i in s.operands]) for s in steps]
        return Program(instructions, [len(needed) - 1])

    def _needed(self, results: Sequence[int]) -> set[int]:
        needed = set(results)
        for position in reversed(range(len(self.instructions))):
            if position in needed:
                needed.update(self.instructions[position].operands)
        return needed

    def inputs_of(self, results: Sequence[int]) -> list[int]:
        """The inputs that these instructions' values are computed from."""
        instructions = (self.instructions[position] for position in sorted(self._needed(results)))
        return [
            instruction.attrs["index"] for instruction in instructions if instruction.op == "Input"
        ]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Program":
        return cls(
            [Instruction(**instruction) for instruction in config["instructions"]],
            config["results"],
        )


def _widened(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32) if x.dtype.is_floating else x
