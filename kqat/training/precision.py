"""Reading and changing a model's Keras dtype policy, for `kqat train --precision`."""

from typing import Any

import kqat
from kqat.core import compat
from kqat.core.errors import KqatError


def policies_of(model: Any) -> set[str]:
    """The names of the dtype policies, such as "mixed_float16", of the layers with weights."""
    layers = (layer for layer in compat.layer_tree(model) if getattr(layer, "weights", None))
    return {layer.dtype_policy.name for layer in layers if not compat.is_model(layer)}


def with_precision(model: Any, policy: str | None) -> Any:
    """The model under a dtype policy: a copy with the same weights, unless it has that policy.

    A `policy` of None leaves the model as it is. Quantized and subclassed models cannot be rebuilt
    under another policy, and raise a KqatError.
    """
    if policy is None or policies_of(model) - {"float32"} == {policy} - {"float32"}:
        return model
    if kqat.is_quantized(model) or compat.graph_io(model) is None:
        raise KqatError(
            f"--precision cannot change a quantized or subclassed model to {policy}. Leave it out, "
            "or build the float model under that policy."
        )
    keras = compat.keras_of(model)

    def clone(layer: Any) -> Any:
        if compat.is_model(layer) and compat.graph_io(layer):
            return keras.models.clone_model(layer, clone_function=clone)
        config = layer.get_config()
        # A softmax in 16 bits rounds small probabilities to zero, and the loss to infinity.
        if isinstance(layer, keras.layers.Layer) and not isinstance(layer, keras.layers.Softmax):
            config["dtype"] = policy
        return type(layer).from_config(config)

    copy = clone(model)
    copy.set_weights(model.get_weights())
    return copy
