"""Telling the user where to split a model whose first layers work on strings or hashes.

No file can hold those layers. The advice is code that makes a model of them, and one of the rest.
"""

import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.ir import post_order

_LAYERS = ("StringLookup", "TextVectorization", "Hashing", "HashedCrossing")


def text_layers(model: compat.Model) -> list[compat.Layer]:
    """List the model's own layers that work on strings or hashes, or that hold any that do."""
    kinds = tuple(getattr(compat.keras_of(model).layers, name) for name in _LAYERS)
    return [x for x in model.layers if any(isinstance(y, kinds) for y in compat.layer_tree(x))]


def how_to_split(model: compat.Model) -> str:
    """Give the sentences and the code that split a model after its `text_layers`."""
    advice = "Run that part in your app, and quantize the rest on what it gives"
    if compat.graph_io(model) is None:
        return f"{advice}."
    ends = text_layers(model)

    def sources(layer: compat.Layer) -> list[compat.Layer]:
        is_first = layer in ends or isinstance(layer, compat.keras_of(model).layers.InputLayer)
        return [] if is_first else list(map(compat.producer, tf.nest.flatten(layer.input)))

    needed = post_order(map(compat.producer, model.outputs), sources)
    inputs = [compat.producer(x) for x in model.inputs]
    cut = [f"model.inputs[{index}]" for index, layer in enumerate(inputs) if layer in needed]
    cut += [f"model.get_layer({layer.name!r}).output" for layer in ends if layer in needed]
    name = compat.keras_of(model).__name__
    return (
        f"{advice}:\n    cut = [{', '.join(cut)}]\n"
        f"    front, rest = {name}.Model(model.inputs, cut), {name}.Model(cut, model.outputs)\n"
        "    q = kqat.quantize_model(rest, calibration_data=front.predict(data))\n"
    )


def check_takes_numbers(model: compat.Model) -> None:
    """Raise a `KqatError` if one of the model's inputs is a string."""
    ends = compat.graph_io(model)
    strings = [x for x in tf.nest.flatten(ends.inputs if ends else ()) if x.dtype == "string"]
    if strings:
        layers = text_layers(model) or [compat.producer(strings[0])]
        names = ", ".join(f"'{layer.name}' ({type(layer).__name__})" for layer in layers)
        remedy = how_to_split(model) if text_layers(model) else "Give the model numbers instead."
        raise KqatError(f"No file can hold strings or their hashes, as in {names}. {remedy}")
