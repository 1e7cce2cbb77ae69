"""Letting Keras open kqat's saved models after a plain `import kqat`.

Keras finds a saved class by its name in a registry. `import kqat` must stay quick for `kqat
--help`, so it cannot load TensorFlow to register the real classes. It registers a stand-in for each
instead, whenever a Keras is imported. The stand-in imports the real class on first use.

A new class that can appear in a saved model needs an entry in `SAVED_CLASSES`.
"""

from importlib import import_module
from typing import Any

import wrapt

# By the module that registers them, the classes that a saved model may name.
SAVED_CLASSES = {
    "kqat.annotate": ("Annotated", "QuantizeConfig"),
    "kqat.core.quantizers": ("ActivationQuantizer", "WeightQuantizer"),
    "kqat.convert.own_steps.model": ("ModelWithOwnSteps",),
    "kqat.layers.quantized_model": ("Functional",),
    "kqat.layers": (
        *("ConvBnAct", "DenseBnAct", "ActivationGrid", "Weights", "QuantizedLinear"),
        *("QuantizedOperator", "QuantizedPart", "FloatLayer", "FloatOperator", "Passthrough"),
        *("TrainingOnly", "Recurrence", "FloatRecurrence", "DecidedInput", "ExactFront"),
    ),
}


def register_stand_ins() -> None:
    """Register the stand-ins with each Keras: now if it is loaded, and otherwise once it is."""
    for package in ("keras", "tf_keras"):
        wrapt.register_post_import_hook(_register_with, package)


def _register_with(keras: Any) -> None:
    # This may run in the middle of one of kqat's own imports, so it must not import anything.
    registry = keras.saving.get_custom_objects()
    for module, names in SAVED_CLASSES.items():
        for name in names:
            registry.setdefault(f"kqat>{name}", _stand_in(keras, module, name))


def _stand_in(keras: Any, module: str, name: str) -> type:
    class StandIn:
        """Imports the real class, which replaces it in the registry, and forwards to that."""

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            import_module(module)
            real = keras.saving.get_custom_objects()[f"kqat>{name}"]
            if real is cls:
                raise TypeError(
                    f"kqat's {name} belongs to tf.keras, which is not {keras.__name__} here. Set "
                    "TF_USE_LEGACY_KERAS as it was when the model was saved."
                )
            return real.from_config(config)

    return StandIn
