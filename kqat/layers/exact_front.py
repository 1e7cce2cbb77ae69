"""The layer for the first steps of a model, where those must see its inputs unrounded."""

from dataclasses import asdict
from typing import Any

import tensorflow as tf

from kqat.ir.program import Program
from kqat.layers.versioned import Untracked, VersionedLayer


class ExactFront(VersionedLayer):
    """Runs a program in float. A `FloatLayer` holds it, as it would a layer of the user's.

    `convert/passes/front.py` says what goes into it.

    Args:
        program: Computes its results from its inputs, or is the configuration of one that does.
        results: The shape and the type of each result.
    """

    def __init__(self, program: Any, results: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        parsed = Program.from_config(program) if isinstance(program, dict) else program
        self._held = Untracked((parsed, results))

    def arguments(self) -> dict[str, Any]:
        program, results = self._held.value
        return {"program": asdict(program), "results": results}

    def output_specs(self, inputs: list[Any], site: int) -> list[tf.TensorSpec]:
        return [tf.TensorSpec(*result) for result in self._held.value[1]]

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: list[tf.Tensor], training: Any = None) -> list[tf.Tensor]:
        return self._held.value[0](tf.nest.flatten(inputs), [])
