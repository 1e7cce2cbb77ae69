"""Finding everything in a graph that has no integer form, to report it all at once.

The check runs on the fused graph, after every pass that could have rewritten an operator.
"""

from kqat.convert.splitting import how_to_split, text_layers
from kqat.core import KqatError, NoIntegerForm, compat
from kqat.ir import DROPOUT_MASK, Graph, Node

# These need no integer kernel of their own.
_ALWAYS_FINE = ("Input", "FloatLayer", "Item", "TrainingOnly", "Previous", "DropoutFactors")
# What may read a float input that carries ids: the cast, and the tests that make a padding mask.
_READS_IDS = ("Cast", "Equal", "NotEqual", "Greater", "Shape")


def holds_ids(node: Node, readers: list[Node | None]) -> bool:
    """Whether a float input only carries integer ids, and so must get no grid.

    Keras's inputs are float by default, even those of an Embedding.

    Args:
        node: Any node. Only an input can qualify.
        readers: The nodes that read it, as `Graph.readers` lists them.
    """
    kinds = ["Cast" if _looks_up(reader) else reader and reader.op for reader in readers]
    if any(reader and reader.reads_unrounded and reader.op != "Cast" for reader in readers):
        return False
    return node.op == "Input" and "Cast" in kinds and all(kind in _READS_IDS for kind in kinds)


def _looks_up(reader: Node | None) -> bool:
    """Whether the reader is an Embedding layer that is kept in float."""
    if reader is None or reader.op != "FloatLayer":
        return False
    return isinstance(reader.payload, compat.keras_of(reader.payload).layers.Embedding)


def check_supported(graph: Graph, model: compat.Model) -> None:
    """Raise one error that names every layer of `model` without an integer form.

    Raises:
        NoIntegerForm: If rules could keep all of those layers in float.
        KqatError: If the model's own `call` is at fault, or an output ignores the inputs' values.
    """
    readers = graph.readers()
    problems: dict[str, str] = {}  # the first reason for each layer
    names = []  # of the layers that a rule could keep in float
    for node in graph.nodes():
        layer = node.owner.layer if node.owner else model
        title = f"'{layer.name}' ({type(layer).__name__})"
        if title not in problems and (reason := _objection(node, readers)):
            problems[title] = reason
            names += [] if layer is model else [layer.name]
    if any(node.inline for node in graph.outputs):
        raise KqatError(
            f"An output of model '{model.name}' does not depend on the values of its inputs. "
            "Leave that output out of the model to quantize."
        )
    if not problems:
        return
    lines = [f"  {layer} {reason}" for layer, reason in problems.items()]
    cause = "\n".join(["These layers have no int8 form in kqat:", *lines, ""])
    if len(names) < len(problems):
        raise KqatError(
            f"{cause}Replace those operators. A Rule can keep a layer in float, but not what the "
            "model's own call() does: move that into a layer."
        )
    remedy = "Replace them, or move them out of the model."
    if hashing := [x.name for x in text_layers(model) if x.name in names]:
        remedy = f"No file can hold strings or hashes, as in '{hashing[0]}'. {how_to_split(model)}"
    raise NoIntegerForm(cause, names, remedy)


def _objection(node: Node, readers: dict[Node, list[Node | None]]) -> str | None:
    """Say why a node has no integer form, in words that follow its layer's name. Else None."""
    if node.op == "Refused":
        return node.attrs["reason"]
    if node.loop is not None and node.payload is not None:
        return (
            "is inside a recurrent cell, which can hold no BN, no skipped layer, and no random "
            "layer but a plain Dropout"
        )
    if node.op == DROPOUT_MASK:
        return "does more with a cell's dropout mask than multiply by it"
    if node.inline or node.op in _ALWAYS_FINE:
        return None
    if node.op.endswith("While") or node.op.startswith("TensorList"):
        return "has a loop of its own. One in a cell of keras.layers.RNN would do"
    op, unsupported = node.record, f"uses the operator {node.op}"
    if not node.is_float:
        if not op.on_integers:
            return unsupported
        reads_reals = any(x.is_float and not holds_ids(x, readers[x]) for x in node.layer_inputs)
        is_threshold = op.is_threshold and node.inputs[1].inline
        may_read_reals = op.integers_from_reals or is_threshold or node.reads_unrounded
        return f"{unsupported} on real values" if reads_reals and not may_read_reals else None
    if op.placement is None:
        return unsupported
    if op.objection and (reason := op.objection(node.attrs)):
        return reason
    data = [node.inputs[position] for position in node.data_positions]
    if not op.has_computed_parameters and not all(x.inline or x in data for x in node.inputs):
        return f"{unsupported} with sizes that depend on the data"
    return None
