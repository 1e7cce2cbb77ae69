"""What `kqat.verify` needs for an `.onnx` file.

This module compares the file's nodes and constants with those of a fresh export, and reads inner
values out of ONNX Runtime. `kqat.formats.verification` does the rest.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from kqat.core import KqatError, PathLike
from kqat.core.targets import ONNX_RUNTIME, TARGETS
from kqat.formats.deployed.content import SCALE_TOLERANCE, File
from kqat.formats.deployed.lowering import ExportSpec
from kqat.formats.onnx.graphs import Export, build_model
from kqat.formats.onnx.reading import graphs_in, load, read_interface
from kqat.formats.onnx.runtime import KERNELS, open_session
from kqat.formats.verification.probing import Probes, Ticks
from kqat.formats.verification.verifier import FileUnderTest, FreshExport
from kqat.layers import Replay

# The nodes around every operator, which the report leaves out of a layer's list.
_AROUND = ("QuantizeLinear", "DequantizeLinear", "Identity")


def prepare_onnx(path: PathLike, kernels: Sequence[str] | None) -> FileUnderTest:
    """Read an `.onnx` file for verification.

    Args:
        path: The file.
        kernels: Which of "onnxruntime" and "reference" to run it on. None means both.

    Raises:
        KqatError: If `kernels` is not valid, or the file cannot be read.
    """
    names = [kernels] if isinstance(kernels, str) else list(KERNELS if kernels is None else kernels)
    if not names or not set(names) <= set(KERNELS):
        raise KqatError(
            f"kernels={kernels!r} is not valid for an ONNX file. Choose from {', '.join(KERNELS)}."
        )
    model = load(path)
    file = read_interface(model)
    target = TARGETS[file.target if file.target in TARGETS else ONNX_RUNTIME]

    def expected(replay: Replay, form: ExportSpec) -> FreshExport:
        fresh = build_model(replay, form, target)
        kinds = fresh.writer.kinds.items()
        return FreshExport(
            fresh.lowered,
            {name: _Probes(path, model, file, fresh, name) for name in names},
            {layer: [x for x in found if x not in _AROUND] or found[:1] for layer, found in kinds},
            *_differences(fresh.model, model),
            has_other_rounding=True,
        )

    return FileUnderTest(path, file, lambda: open_session(path, model, names[0]), expected)


class _Probes(Probes):
    """Executes a copy of the model whose outputs include each layer's result.

    These probes are dequantized values, so the runtime fuses the nodes as it does without them.
    """

    def __init__(
        self, path: PathLike, model: onnx.ModelProto, file: File, fresh: Export, kernels: str
    ) -> None:
        super().__init__(file, fresh.lowered)
        stored = fresh.writer.stored
        self._stored = {x: stored[x] for x in self._computed if x in stored}
        wanted, probed = {found.name for found in self._stored.values()}, onnx.ModelProto()
        probed.CopyFrom(model)
        # By output: the value that it shows, and whether it does so for each step of a loop.
        self._shown = {x.name: (x.name, False) for x in model.graph.input if x.name in wanted}
        for node in probed.graph.node:
            self._shown |= {name: (name, False) for name in node.output if name in wanted}
            if node.op_type == "Scan":
                self._shown |= _expose_steps(node, wanted)
        del probed.graph.output[:]
        probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._shown)
        probed.graph.output.extend(model.graph.output)
        self._session = functools.cache(lambda: open_session(path, probed, kernels))

    def _ticks(self, codes: Sequence[np.ndarray]) -> list[Ticks]:
        return [self._codes_in(calls) for calls in self._calls(self._session(), codes)]

    def _codes_in(self, calls: Sequence[Sequence[np.ndarray]]) -> Ticks:
        """Turn the probes of one batch's calls into codes, in the model's layout."""
        values: Ticks = defaultdict(list)
        for call in calls:
            outputs = call[len(self._file.main.inputs) :]
            for (name, by_step), value in zip(self._shown.values(), outputs, strict=False):
                values[name] += list(value) if by_step else [value]
        return {
            x.name: [x.codes(stored.restore(value)) for value in values[stored.name]]
            for x, stored in self._stored.items()
            if stored.name in values
        }


def _expose_steps(scan: onnx.NodeProto, wanted: set[str]) -> dict[str, tuple[str, bool]]:
    """Make the wanted values of a Scan's body further results of it, with a row for each step.

    Returns:
        The entries of `_Probes._shown` for the new results.
    """
    attributes, shown = {a.name: a for a in scan.attribute}, {}
    body = attributes["body"].g
    for name in [*(x.name for x in body.input), *(y for node in body.node for y in node.output)]:
        if name in wanted:
            body.node.append(onnx.helper.make_node("Identity", [name], [f"{name}:step"]))
            body.output.add(name=f"{name}:step")
            attributes["scan_output_axes"].ints.append(0)
            scan.output.append(f"{name}:steps")
            shown[scan.output[-1]] = name, True
    return shown


def _differences(
    expected: onnx.ModelProto, actual: onnx.ModelProto
) -> tuple[dict[str, list[str]], list[str]]:
    """Compare a file with a fresh export. Nodes and initializers pair up by name.

    Returns:
        The differences of each layer, and those of the file as a whole.
    """
    found: dict[str, list[str]] = defaultdict(list)
    ours, theirs = _nodes_by_name(expected), _nodes_by_name(actual)
    for name, node in ours.items():
        twin, layer = theirs.get(name), name.rpartition("/")[0] or name
        if twin is None or twin.op_type != node.op_type:
            found[layer].append(f"the file lacks its {node.op_type}")
        elif twin.input != node.input:
            found[layer].append(f"its {node.op_type} reads other tensors")
        elif _options(twin) != _options(node):
            found[layer].append(f"its {node.op_type} has other options")
    constants = {x.name: x for x in actual.graph.initializer}
    for x in expected.graph.initializer:
        layer, _, role = x.name.rpartition("/")
        found[layer] += _constant_differences(role.replace("_", " "), x, constants.get(x.name))
    whole = [] if len(ours) == len(theirs) else [f"It has {len(theirs)} nodes, not {len(ours)}."]
    for side in ("input", "output"):
        if getattr(expected.graph, side) != getattr(actual.graph, side):
            whole.append(f"Its {side}s have other names, types or another order than this model's.")
    return found, whole


def _nodes_by_name(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    return {node.output[0]: node for graph in graphs_in(model.graph) for node in graph.node}


def _options(node: onnx.NodeProto) -> list:
    """List a node's attributes. Of a loop's body only the ports count, as its nodes pair up too."""
    return [(a.g.input, a.g.output) if a.HasField("g") else a for a in node.attribute]


def _constant_differences(
    role: str, ours: onnx.TensorProto, theirs: onnx.TensorProto | None
) -> Iterator[str]:
    """Yield a phrase if the file's initializer differs. Floats may differ in the last place."""
    if theirs is None or (ours.data_type, ours.dims) != (theirs.data_type, theirs.dims):
        yield f"{role} type or shape differs"
    elif ours.raw_data != theirs.raw_data:
        a, b = (np.float64(numpy_helper.to_array(x)) for x in (ours, theirs))
        tolerance = SCALE_TOLERANCE if ours.data_type == onnx.TensorProto.FLOAT else 0
        if count := np.count_nonzero(~np.isclose(a, b, tolerance, 0)):
            yield f"{role} differs in {count:,} of {np.size(a):,} values"
