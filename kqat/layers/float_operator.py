"""An operator of a model from `to_float` that no Keras layer computes."""

import tensorflow as tf

from kqat.core.numerics.linear import Linear
from kqat.ir.program import apply
from kqat.layers.base import QuantizedLayer, Signal
from kqat.layers.reports import report


class FloatOperator(QuantizedLayer):
    """It takes and returns plain tensors, and rounds nothing."""

    def output_specs(self, inputs: list[tf.Tensor], site: int) -> list[tf.TensorSpec]:
        return super().output_specs(inputs, site)[:1]

    def call(
        self, inputs: list[tf.Tensor], training: object = None, site: int = 0
    ) -> list[tf.Tensor]:
        spec = self.sites[site]
        operands = self.operands([Signal(x, None) for x in tf.nest.flatten(inputs)], site)
        operands = [tf.cast(x, tf.float32) if x.dtype.is_floating else x for x in operands]
        if spec.op == "Linear":
            result = sum(operands[2:], Linear(**spec.attrs)(*operands[:2]))
        elif spec.op == "Passthrough":
            result = tf.ensure_shape(operands[0], spec.shape)
            report(self, spec.attrs, result, operands, bool(training))
            return [result]
        else:
            draws = spec.record.draws and training and spec.follows_training
            result = apply(
                spec.op, operands, {**spec.attrs, "draws": True} if draws else spec.attrs
            )
        return [tf.ensure_shape(result, spec.shape)]
