"""keras-hub's tasks: models that run a preprocessor in `fit` and `predict`, but not in `call`.

kqat takes `predict` as the reference. So preprocessing on numbers, such as resizing and scaling,
goes into the graph. No file can hold a tokenizer. That stays with the quantized model, and each
public call passes its text through it.

A task is known by its `preprocess_samples`, so nothing here imports keras-hub.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.core.data import feeding


def preprocessor_of(model: Any) -> compat.Layer | None:
    """The preprocessor of a task, or of the quantized model of one. None for any other model."""
    return getattr(model, "preprocessor", None) if hasattr(model, "preprocess_samples") else None


def tokenizer_of(model: Any) -> compat.Layer | None:
    """The layer of a task's preprocessor that reads text, if it has one."""
    preprocessor = preprocessor_of(model)  # no `:=` here, as AutoGraph warns of it in `fit`
    if preprocessor is None:
        return None
    vectorizer = compat.keras_of(model).layers.TextVectorization
    layers = compat.layer_tree(preprocessor)
    return next((x for x in layers if hasattr(x, "tokenize") or isinstance(x, vectorizer)), None)


def has_numeric_preprocessor(model: Any) -> bool:
    return preprocessor_of(model) is not None and tokenizer_of(model) is None


def network_inputs(task: compat.Model, x: Any) -> Any:
    """Give what a task's own preprocessor makes of the inputs `x`, with no labels."""
    own = getattr(task, "preprocess_as_task", task.preprocess_samples)
    return compat.keras_of(task).utils.unpack_x_y_sample_weight(own(x))[0]


def as_predicted(model: compat.Model) -> compat.Model:
    """Make a model whose `call` includes a task's numeric preprocessing. Any other is returned.

    It states no inputs, so its sizes come from the data.
    """
    if not has_numeric_preprocessor(model):
        return model
    base: Any = compat.keras_of(model).Model

    class WithPreprocessor(base):
        def __init__(self) -> None:
            super().__init__(name=model.name, dtype="float32")
            self.task, self.built = model, True

        def call(self, inputs: Any, training: Any = None) -> Any:
            reals = tf.nest.map_structure(lambda x: tf.cast(x, tf.float32), inputs)
            return self.task(network_inputs(self.task, reals), training=training)

    return WithPreprocessor()


def usual_shape(task: compat.Model) -> compat.Shape:
    """The shape of a task's input, without the batch axis, for which nothing needs resizing."""
    *sizes, channels = task.inputs[0].shape[1:]
    return (*(getattr(task.preprocessor, "image_size", None) or sizes), channels)


def token_shapes(model: compat.Model) -> Any:
    """The `input_shape` of the tokens that a model's tokenizer gives. None if it has none."""
    if tokenizer_of(model) is None:
        return None
    return tf.nest.map_structure(lambda x: tuple(x.shape[1:]), network_inputs(model, ["a"]))


def is_text(value: Any) -> bool:
    """Whether nested data holds strings."""

    def holds_strings(x: Any) -> bool:
        dtype = getattr(x, "dtype", None)
        if isinstance(dtype, np.dtype):
            return dtype.kind in "OSU"
        return isinstance(x, str | bytes) or dtype == tf.string

    return any(map(holds_strings, tf.nest.flatten(value)))


def tokenized(model: Any, data: Any) -> Any:
    """Turn text into the tokens that a model's graph takes, if the model has a tokenizer.

    `data` is whatever `model.predict` takes. Tokens stay as they are, and so do a batch's labels.
    """
    if data is None or tokenizer_of(model) is None:
        return data

    def tokens(x: Any) -> Any:
        return network_inputs(model, x) if is_text(x) else x

    def of_batch(*batch: Any) -> Any:
        return (tokens(batch[0]), *batch[1:])

    if isinstance(data, tf.data.Dataset):
        return data.map(of_batch)
    if feeding.is_read_once(data):
        return (of_batch(*(x if isinstance(x, tuple) else (x,))) for x in data)
    return data if feeding.is_stream(data) else tokens(data)


def methods_for(task_class: type) -> dict[str, Callable[..., Any]]:
    """Make the methods by which the quantized model of a task differs from that class.

    Its graph does any numeric preprocessing itself. Labels still need it, as boxes are resized with
    their images, and so do the methods that read the images' size.
    """
    own: Any = task_class

    def preprocess_samples(q: Any, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
        utils = compat.keras_of(q).utils
        if tokenizer_of(q) is not None and not is_text(x):
            return utils.pack_x_y_sample_weight(x, y, sample_weight)
        prepared = own.preprocess_samples(q, x, y, sample_weight)
        if not has_numeric_preprocessor(q):
            return prepared
        return utils.pack_x_y_sample_weight(x, *utils.unpack_x_y_sample_weight(prepared)[1:])

    def resized(q: Any, x: Any) -> Any:
        return network_inputs(q, x) if has_numeric_preprocessor(q) else x

    def compute_loss(q: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any, **more: Any) -> Any:
        return own.compute_loss(q, resized(q, x), y, y_pred, sample_weight, **more)

    def decode_predictions(q: Any, predictions: Any, data: Any) -> Any:
        images = data[0] if isinstance(data, list | tuple) else data
        return own.decode_predictions(q, predictions, resized(q, images))

    def generate(q: Any, *_: Any, **__: Any) -> Any:
        raise KqatError(
            f"The quantized model '{q.name}' has no cache. Export it with context=N, and call "
            "kqat.TFLiteModel(path).generate."
        )

    methods = {
        "preprocess_as_task": own.preprocess_samples,
        "preprocess_samples": preprocess_samples,
    }
    if hasattr(own, "decode_predictions"):
        methods |= {"decode_predictions": decode_predictions, "compute_loss": compute_loss}
    return methods | ({"generate": generate} if hasattr(own, "generate") else {})
