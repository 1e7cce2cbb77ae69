"""TensorFlow's own converter, which writes the files that kqat's are compared with."""

import tensorflow as tf

from kqat.core.compat import frozen_function


def converted(model, int8, examples=None):
    """With a batch of 1. `examples` ask for post-training quantization."""
    spec = tf.TensorSpec([1, *model.input_shape[1:]])
    function = frozen_function(lambda x: model(x, training=False), [spec])
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    if int8:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    if examples is not None:
        converter.representative_dataset = lambda: ([x[None]] for x in examples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    return converter.convert()
