"""Hiding a layer's methods for a while, and with that, tfmot's pruning and clustering wrappers."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from kqat.core.compat.kerases import Layer, Model, TfmotClustering, TfmotPruning, Variable
from kqat.core.compat.reading import parts
from kqat.core.compat.tracing import EXCLUSIVE


@contextmanager
def shadowed(hooks: Iterable[tuple[Layer, str, Callable]]) -> Iterator[None]:
    """Hide methods of single layers behind hooks, for a while. Their classes are not touched."""
    with EXCLUSIVE, ExitStack() as undo:
        for layer, name, hook in hooks:
            attributes: Any = vars(layer)
            if name in attributes:
                undo.callback(attributes.update, {name: attributes[name]})
            else:
                undo.callback(attributes.pop, name)
            attributes[name] = hook
        yield


@contextmanager
def tfmot_wrappers_bypassed(model: Model) -> Iterator[None]:
    """For a while, the model runs as it would after `strip_pruning` and `strip_clustering`.

    Those two take the wrapped layers apart for good, and cannot enter a subclassed model.
    """
    wrappers = [x for x in parts(model) if isinstance(x, (TfmotPruning, TfmotClustering))]
    with EXCLUSIVE, ExitStack() as undo:

        def assign(variable: Variable, value: Any) -> None:
            undo.callback(variable.assign, variable.numpy())
            variable.assign(value)

        for wrapper in (wrapper for wrapper in wrappers if wrapper.built):
            if isinstance(wrapper, TfmotPruning):
                for kernel, mask, _ in wrapper.pruning_vars:
                    assign(kernel, kernel * mask)
                continue
            wrapper.update_clustered_weights_associations()
            undo.callback(wrapper.update_clustered_weights_associations)
            for name, kernel in wrapper.original_clusterable_weights.items():
                assign(kernel, wrapper.get_weight_from_layer(name))
                wrapper.set_weight_to_layer(name, kernel)
        with shadowed((wrapper, "call", _inner_call(wrapper.layer)) for wrapper in wrappers):
            yield


def _inner_call(layer: Layer) -> Callable[..., Any]:
    takes_training = "training" in inspect.signature(layer.call).parameters

    def call(inputs: Any, training: Any = None, **kwargs: Any) -> Any:
        return layer.call(inputs, **kwargs, **({"training": training} if takes_training else {}))

    return call
