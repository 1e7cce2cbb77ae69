"""Copying the float model's variables and metrics into the quantized model.

The two models share no variable, so training one leaves the other as it was. A copy keeps its
original's value, path, regularizer and constraint, and whether it is frozen.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from kqat.core import compat
from kqat.core.numerics.structure import Structure
from kqat.ir import Names, Node
from kqat.layers.versioned import Weights, WeightSpec, name_variables


class OwnWeights(dict[Node, int]):
    """The weights that one layer will own, each with its index. It fills as programs compile."""

    def __init__(self, tied: Collection[Node]) -> None:
        self._tied = tied

    def index(self, node: Node) -> int | None:
        """Number a weight, for `compile_program`. A tied one is an input, and gets None."""
        return None if node in self._tied else self.setdefault(node, len(self))


class WeightCopier:
    """Makes the copies, and remembers which stands for which.

    Attributes:
        keras: The float model's Keras package.
        structures: By the id of a float variable, the pruning or clustering pattern that it keeps.
        facts: By the id of a float variable, its name, owner and training options.
        copies: By the id of a float variable or metric, its copy.
    """

    def __init__(self, model: compat.Model, structures: dict[int, Structure]) -> None:
        self.keras, self.structures = compat.keras_of(model), structures
        self.facts = {id(facts.variable): facts for facts in compat.describe_weights(model)}
        self.copies: dict[int, compat.Variable] = {}
        self._copier = compat.Copier(model)

    def copy_weights(self, nodes: Collection[Node]) -> Any:
        """Make the `Weights` sublayer that holds these variables and constants. None for none."""
        if not nodes:
            return None
        known = [self.facts[id(n.payload)] if n.op == "Variable" else None for n in nodes]
        # A layer that is frozen as a whole can be thawed again. A single weight of one cannot.
        is_frozen = _are_frozen([facts for facts in known if facts])
        names, specs = Names(), []
        for node, facts in zip(nodes, known, strict=True):
            name = names.claim(facts.name if facts else "constant")
            spec = WeightSpec(name, node.shape, node.dtype)
            if facts:
                spec = replace(
                    spec,
                    trainable=facts.learnable and (is_frozen or not facts.frozen),
                    regularizer=facts.regularizer,
                    constraint=facts.constraint,
                    structure=self.structures.get(id(facts.variable)),
                )
            specs.append(spec)
        values = [n.payload if n.op == "Const" else compat.snapshot(n.payload) for n in nodes]
        layer = Weights.of(self.keras)(specs, values, name="weights", dtype="float32")
        layer.trainable = not is_frozen
        for node, (_, variable) in zip(nodes, layer.entries, strict=True):
            if node.op == "Variable":
                self.copies[id(node.payload)] = variable
        return layer

    def copy_metric(self, metric: Any) -> Any:
        """Make a metric like the given one, in its initial state."""
        copy = self.copies[id(metric)] = self._copier(metric)
        copy.reset_state()
        return copy

    def copy_state(self, source: compat.Layer, copy: compat.Layer) -> None:
        """Give `copy` the state of the like layer `source`, and pair their weights and metrics."""
        compat.copy_state(source, copy)
        pairs = zip(compat.describe_weights(source), compat.describe_weights(copy), strict=True)
        self.copies.update({id(old.variable): new.variable for old, new in pairs})
        for ours, theirs in zip(compat.layer_tree(source), compat.layer_tree(copy), strict=False):
            metrics = zip(compat.held_metrics(ours), compat.held_metrics(theirs), strict=False)
            self.copies.update({id(old): new for old, new in metrics if old.name == new.name})

    def copy_paths(self, q: compat.Model) -> None:
        """Give each copy in `q` its original's path, so that an optimizer's rules still find it."""
        originals = {key: facts.variable for key, facts in self.facts.items() if key in self.copies}
        paths = {id(self.copies[key]): compat.path_of(x) for key, x in originals.items()}
        name_variables(q.layers, paths)


def freeze_if_weights_are(layer: Any) -> Any:
    """Freeze a new layer whose weights were all frozen, and return it.

    Its `trainable` flag then says so, and the user can change that flag.
    """
    holders = [layer.own, getattr(layer, "norm", None), getattr(layer, "layer", None)]
    if _are_frozen([facts for holder in holders for facts in compat.describe_weights(holder)]):
        layer.trainable = False
    return layer


def _are_frozen(weights: Sequence[Any]) -> bool:
    """Whether some of these weights could be trained, and the user has frozen all of those."""
    learnable = [facts for facts in weights if facts.learnable]
    return bool(learnable) and all(facts.frozen for facts in learnable)
