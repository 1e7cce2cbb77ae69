"""The layer for an operator that no Keras layer computes, in a model from `to_float`."""

from typing import Any

import tensorflow as tf

from kqat.core.numerics.linear import Linear
from kqat.ir import apply
from kqat.layers.base import QuantizedLayer
from kqat.layers.passthrough import report_to_keras


class FloatOperator(QuantizedLayer):
    """Runs a site's operator in float. It takes and returns plain tensors, with no grids."""

    def output_specs(self, inputs: list[tf.Tensor], site: int) -> list[tf.TensorSpec]:
        return self.result_specs(site)

    def call(self, inputs: list[tf.Tensor], training: Any = None, site: int = 0) -> list[tf.Tensor]:
        spec = self.sites[site]
        operands = self.run_program(tf.nest.flatten(inputs), site)
        operands = [tf.cast(x, tf.float32) if x.dtype.is_floating else x for x in operands]
        if spec.op == "Linear":
            result = sum(operands[2:], Linear(**spec.attrs)(*operands[:2]))
        elif spec.op == "Passthrough":
            result = tf.ensure_shape(operands[0], spec.shape)
            report_to_keras(self, site, result, operands, bool(training))
            return [result]
        else:
            result = apply(spec.op, operands, spec.attrs_for(bool(training)))
        return [tf.ensure_shape(result, spec.shape)]
