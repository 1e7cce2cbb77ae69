"""An `.onnx` file as `verify` needs it."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from kqat.core.errors import KqatError
from kqat.core.files import PathLike
from kqat.core.targets import DEVICES, ONNX_RUNTIME
from kqat.formats.deployed.content import SCALE_TOLERANCE, File
from kqat.formats.deployed.lowering import Form
from kqat.formats.deployed.probing import Probes, Ticks
from kqat.formats.deployed.verification import Expected, Subject
from kqat.formats.onnx.graphs import Written, written
from kqat.formats.onnx.reading import ends_of, graphs_in, load
from kqat.formats.onnx.runtime import KERNELS, runs_of, session_for
from kqat.layers.replay import Replay

_AROUND = ("QuantizeLinear", "DequantizeLinear", "Identity")


def subject(path: PathLike, kernels: Sequence[str] | None) -> Subject:
    names = [kernels] if isinstance(kernels, str) else list(KERNELS if kernels is None else kernels)
    if not names or not set(names) <= set(KERNELS):
        raise KqatError(
            f"kernels={kernels!r} is not valid for an ONNX file. Choose from {', '.join(KERNELS)}."
        )
    model = load(path)
    file = ends_of(model)

    def expected(replay: Replay, form: Form) -> Expected:
        fresh = written(replay, form, file.target if file.target in DEVICES else ONNX_RUNTIME)
        kinds = fresh.writer.kinds.items()
        return Expected(
            fresh.lowered,
            {name: _Probes(path, model, file, fresh, name) for name in names},
            {layer: [x for x in found if x not in _AROUND] or found[:1] for layer, found in kinds},
            *_differences(fresh.model, model),
        )

    opened = functools.cache(lambda: runs_of(session_for(path, model, names[0])))
    return Subject(path, file, lambda runs: opened()(runs), expected)


class _Probes(Probes):
    """The probes are dequantized values, so the runtime fuses the nodes as it does without them."""

    def __init__(
        self, path: PathLike, model: onnx.ModelProto, file: File, fresh: Written, kernels: str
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
                self._shown |= _opened(node, wanted)
        del probed.graph.output[:]
        probed.graph.output.extend(
            [*(onnx.ValueInfoProto(name=x) for x in self._shown), *model.graph.output]
        )
        self._session = functools.cache(lambda: runs_of(session_for(path, probed, kernels)))

    def _ticks(self, codes: Sequence[np.ndarray]) -> list[Ticks]:
        batches = []
        for calls in self._calls(self._session(), codes):
            values: Ticks = defaultdict(list)
            for call in calls:
                for (name, by_step), value in zip(
                    self._shown.values(), call[len(self._file.main.inputs) :], strict=False
                ):
                    values[name] += list(value) if by_step else [value]
            batches.append(
                {
                    x.name: [x.codes(stored.restored(value)) for value in values[stored.name]]
                    for x, stored in self._stored.items()
                    if stored.name in values
                }
            )
        return batches


def _opened(scan: onnx.NodeProto, wanted: set[str]) -> dict[str, tuple[str, bool]]:
    """Make the wanted values of a loop's body further results of it."""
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
    """By layer, and of the file as a whole. Nodes and initializers pair up by name."""
    found: dict[str, list[str]] = defaultdict(list)
    ours, theirs = (
        {node.output[0]: node for graph in graphs_in(x.graph) for node in graph.node}
        for x in (expected, actual)
    )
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
    for ends in ("input", "output"):
        if getattr(expected.graph, ends) != getattr(actual.graph, ends):
            whole.append(f"Its {ends}s have other names, types or another order than this model's.")
    return found, whole


def _options(node: onnx.NodeProto) -> list:
    return [(a.g.input, a.g.output) if a.HasField("g") else a for a in node.attribute]


def _constant_differences(
    role: str, ours: onnx.TensorProto, theirs: onnx.TensorProto | None
) -> Iterator[str]:
    if theirs is None or (ours.data_type, ours.dims) != (theirs.data_type, theirs.dims):
        yield f"{role} type or shape differs"
    elif ours.raw_data != theirs.raw_data:
        a, b = (np.float64(numpy_helper.to_array(x)) for x in (ours, theirs))
        tolerance = SCALE_TOLERANCE if ours.data_type == onnx.TensorProto.FLOAT else 0
        if count := np.count_nonzero(~np.isclose(a, b, tolerance, 0)):
            yield f"{role} differs in {count:,} of {np.size(a):,} values"
