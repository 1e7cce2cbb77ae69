"""Temporarily changing how the user's layers run, and restoring them afterwards.

Tracing and measuring put hooks on single layers with `patch_attributes`. The same means lets kqat
see through tfmot's pruning and clustering wrappers.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from kqat.core.compat.kerases import Layer, Model, TfmotClustering, TfmotPruning, Variable
from kqat.core.compat.reading import layer_tree
from kqat.core.compat.tracing import PROCESS_LOCK


@contextmanager
def patch_attributes(hooks: Iterable[tuple[Layer, str, Callable]]) -> Iterator[None]:
    """Override attributes of single objects for a `with` block. Their classes are not touched.

    The process-wide lock is held meanwhile, so that two threads do not undo each other's hooks.

    Args:
        hooks: Triples of (object, attribute name, replacement). A replacement for a method is set
            on the instance, so it receives no `self`.
    """
    with PROCESS_LOCK, ExitStack() as undo:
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
    """Temporarily run the model as it would run after `strip_pruning` and `strip_clustering`.

    Those two functions of tfmot's cannot be used here. They take the wrapped layers apart for good,
    and cannot enter a subclassed model.
    """
    wrappers = [x for x in layer_tree(model) if isinstance(x, (TfmotPruning, TfmotClustering))]
    with PROCESS_LOCK, ExitStack() as undo:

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
        with patch_attributes((x, "call", _inner_call(x.layer)) for x in wrappers):
            yield


def _inner_call(layer: Layer) -> Callable[..., Any]:
    """Make a `call` for a wrapper that only runs the wrapped layer."""
    takes_training = "training" in inspect.signature(layer.call).parameters

    def call(inputs: Any, training: Any = None, **kwargs: Any) -> Any:
        return layer.call(inputs, **kwargs, **({"training": training} if takes_training else {}))

    return call
