"""Compares a file's operators and constants with those of a fresh export, for `kqat.verify`.

This finds a changed weight, scale or option exactly, even where no test input would show it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from kqat.formats.deployed.content import SCALE_TOLERANCE, File, Operator, Subgraph, Tensor


def compare(expected: File, actual: File) -> tuple[dict[str, list[str]], list[str]]:
    """List how a file differs from a fresh export of the model. Tensors pair up by name.

    A file that names no target is from an early kqat, which lowered some layers to other operators.
    Such layers are skipped here, as are the float layers. Only their results can be compared.

    Args:
        expected: The fresh export.
        actual: The file that is being verified.

    Returns:
        The differences of each layer as phrases, and those of the whole file as sentences.
    """
    is_older = actual.target is None
    counts = Counter(op.layer for op in expected.operators())
    # Where two subgraphs have a tensor of one name, the earlier subgraph wins.
    operators = (op for graph in reversed(actual.subgraphs) for op in graph.operators)
    by_output = {op.outputs[0].name: op for op in operators}
    found: dict[str, list[str]] = defaultdict(list)
    for op in expected.operators():
        twin = by_output.get(op.outputs[0].name)
        if op.in_float_layer:
            continue  # the converter's names are its own, so only the results are compared
        if is_older and (counts[op.layer] > 1 or (twin and _form(twin) != _form(op))):
            continue
        if twin is None or (twin.kind, len(twin.tensors)) != (op.kind, len(op.tensors)):
            found[op.layer].append(f"the file lacks its {op.kind}")
        else:
            found[op.layer] += _operator_differences(op, twin)
    whole = [
        f"Input '{ours.name}': {difference}."
        for ours, theirs in zip(expected.main.inputs, actual.main.inputs, strict=False)
        for difference in _tensor_differences("its", ours, theirs)
    ]
    if [y.name for y in expected.main.outputs] != [y.name for y in actual.main.outputs]:
        whole.append("Its outputs have other names or another order than those of this model.")
    pairs = zip(expected.subgraphs[1:], actual.subgraphs[1:], strict=False)
    if any(_port_names(ours) != _port_names(theirs) for ours, theirs in pairs if _is_own(ours)):
        whole.append("One of its loops passes other values from step to step.")
    count, expected_count = len(actual.main.operators), len(expected.main.operators)
    if count != expected_count and not is_older:
        whole.append(f"It has {count} operators, not {expected_count}.")
    return found, whole


def _is_own(graph: Subgraph) -> bool:
    """Whether kqat wrote a subgraph, and not the converter."""
    return not any(operator.in_float_layer for operator in graph.operators)


def _port_names(graph: Subgraph) -> list[str]:
    return [tensor.name for tensor in (*graph.inputs, *graph.outputs)]


def _form(operator: Operator) -> list[str]:
    return [operator.kind, *(tensor.dtype for tensor in operator.tensors)]


def _operator_differences(ours: Operator, theirs: Operator) -> Iterator[str]:
    """How the file's operator differs in its options, constants, results or wiring."""
    if _options(ours) != _options(theirs):
        yield f"{ours.kind} has other options"
    for a, b in zip(ours.tensors, theirs.tensors, strict=True):
        if a.data is not None:
            yield from _tensor_differences(a.name.rsplit("/", 1)[-1], a, b)
        elif a in ours.outputs:
            yield from _tensor_differences("output", a, b)
        elif a.name != b.name and not a.is_float:
            yield f"reads '{b.name}', not '{a.name}'"


def _options(operator: Operator) -> dict[str, np.float32]:
    fields = vars(operator.options) if operator.options is not None else {}
    return {name: np.float32(value) for name, value in fields.items() if value is not None}


def _tensor_differences(role: str, ours: Tensor, theirs: Tensor) -> Iterator[str]:
    """How the file's tensor differs in its type, shape, grid or data. `role` begins each phrase."""

    def form(tensor: Tensor) -> tuple[object, ...]:
        return tensor.dtype, tensor.shape, np.shape(tensor.scale), len(tensor.data or b"")

    if form(ours) != form(theirs):
        yield f"{role} type or shape differs"
        return
    if ours.scale is not None and theirs.scale is not None:
        is_close = np.allclose(ours.scale, theirs.scale, SCALE_TOLERANCE, 0)
        if not is_close or ours.axis != theirs.axis:
            yield f"{role} scale differs"
        if np.any(ours.zero_point != theirs.zero_point):
            yield f"{role} zero point differs"
    if ours.data != theirs.data:
        count = np.count_nonzero(ours.array() != theirs.array())
        yield f"{role} differs in {count:,} of {ours.array().size:,} values"
