"""Programs: short lists of TensorFlow operators, kept as data.

A layer's program computes its operands, such as a tied kernel's transpose, the shape for a reshape,
or a loss. `inlining.py` compiles programs from the graph. They are saved with the model, so they
may name only the pure operators of `ops.py`. Loading a model therefore runs no code from the file.
"""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from kqat.core import KqatError
from kqat.ir.ops import op_named


@functools.cache
def parameter_names(op: str) -> tuple[str, ...]:
    """The names of the operands and attributes of `tf.raw_ops.<op>`, in order."""
    return tuple(p for p in inspect.signature(getattr(tf.raw_ops, op)).parameters if p != "name")


def apply(name: str, operands: Sequence[tf.Tensor], attrs: dict[str, Any]) -> tf.Tensor:
    """Run one operator in TensorFlow.

    Args:
        name: The operator's name in `ops.py`.
        operands: Its operands, as one flat list.
        attrs: Its attributes. If it has several results, the attribute `output` picks one.

    Raises:
        KqatError: If a program may not hold this operator.
    """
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
    """One step of a program.

    Attributes:
        op: An operator's name, or one of the leaves "Input", "Weight" and "Const".
        operands: The positions of the earlier instructions whose values it reads.
        attrs: The operator's attributes. "Input" and "Weight" have an `index`, and "Const" has the
            arguments of `tf.constant`.
    """

    op: str
    operands: Sequence[int] = ()
    attrs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    """A straight-line computation on a layer's inputs and weights.

    Attributes:
        instructions: The steps, in the order in which they run.
        results: The positions of the instructions whose values it returns.
    """

    instructions: Sequence[Instruction]
    results: Sequence[int]

    def __call__(self, inputs: Sequence[tf.Tensor], weights: Sequence[Any]) -> list[tf.Tensor]:
        """Compute the results. Operators run in float32, whatever the precision of the inputs."""
        values: list[tf.Tensor] = []
        for instruction in self.instructions:
            if instruction.op == "Input":
                values.append(inputs[instruction.attrs["index"]])
            elif instruction.op == "Weight":
                values.append(tf.convert_to_tensor(weights[instruction.attrs["index"]]))
            elif instruction.op == "Const":
                values.append(tf.constant(**instruction.attrs))
            else:
                operands = [_as_float32(values[i]) for i in instruction.operands]
                values.append(apply(instruction.op, operands, instruction.attrs))
        return [values[i] for i in self.results]

    def source(self, result: int, leaf: str = "Input") -> int | None:
        """Find the input or the weight that a result passes on unchanged.

        Args:
            result: An index into `results`.
            leaf: What to look for: "Input" or "Weight".

        Returns:
            The index of that input or weight, or None if the result is anything else.
        """
        instruction = self.instructions[self.results[result]]
        return instruction.attrs["index"] if instruction.op == leaf else None

    def reshaped_weight(self, result: int) -> int | None:
        """The index of the weight that result number `result` is, up to reshapes and broadcasts.

        It is None if the result is anything else.
        """
        instruction = self.instructions[self.results[result]]
        while op_named(instruction.op).only_reshapes or instruction.op == "BroadcastTo":
            instruction = self.instructions[instruction.operands[0]]
        return instruction.attrs["index"] if instruction.op == "Weight" else None

    def only(self, result: int) -> "Program":
        """Make a program that returns only result number `result`, with no needless step."""
        needed = sorted(self._needed([self.results[result]]))
        moved = {old: new for new, old in enumerate(needed)}
        steps = (self.instructions[position] for position in needed)
        instructions = [replace(s, operands=[moved[i] for i in s.operands]) for s in steps]
        return Program(instructions, [len(needed) - 1])

    def _needed(self, results: Sequence[int]) -> set[int]:
        """The positions of these instructions, and of all that they depend on."""
        needed = set(results)
        for position in reversed(range(len(self.instructions))):
            if position in needed:
                needed.update(self.instructions[position].operands)
        return needed

    def inputs_of(self, results: Sequence[int]) -> list[int]:
        """List the indices of the inputs that some instructions depend on.

        Args:
            results: Positions in `instructions`, such as the entries of `self.results`.
        """
        steps = (self.instructions[position] for position in sorted(self._needed(results)))
        return [step.attrs["index"] for step in steps if step.op == "Input"]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Program":
        """Read a program from the dict that `dataclasses.asdict` made of it."""
        instructions = [Instruction(**fields) for fields in config["instructions"]]
        return cls(instructions, config["results"])


def _as_float32(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32) if x.dtype.is_floating else x
