"""The result of `kqat.inspect`, and the helpers with which each back end fills it in."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from kqat.core.tables import printable, table
from kqat.formats.deployed.content import Tensor

_TIMING_SECONDS = 0.5


@dataclass(frozen=True, repr=False)
class Inspection:
    """What a file holds. It prints as tables.

    Attributes:
        bytes: The file's size.
        operators: The number of operators of each kind.
        types: The number of tensors of each type. In ONNX, the floats between a DequantizeLinear
            and a QuantizeLinear do not count.
        inputs: For each input, its `name`, `dtype`, `shape`, `scale` and `zero_point`.
        outputs: For each output, the same keys as for an input.
        latency_ms: The median time of a run on one thread of XNNPACK or ONNX Runtime. None if the
            runtime cannot run the file.
        macs: The multiply-accumulates of a run, in convolutions and matrix products.
        arena_bytes: The working memory that TFLite Micro's reference kernels need. None for ONNX,
            if TFLite Micro lacks one of the operators, or if a loop has sizes that change.
        layers: For each layer, its `name`, its `operators`, the form of its `weights`, the `bytes`
            of its constants and their scales, and its `macs`.
        target: The target that kqat wrote the file for. None if the file does not say.
        min_runtime_version: The oldest TensorFlow, from 2.14 on, whose interpreter runs the file
            correctly. Empty for ONNX.
        runs_on: The runtime that the file needs, in words, with the reason for that release.
        kernels: For an ONNX file, the number of operators of each kind after ONNX Runtime has fused
            them on this machine.
        usage: Sentences on what the file takes and gives, beyond their shapes and types.
    """

    bytes: int
    operators: dict[str, int]
    types: dict[str, int]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    latency_ms: float | None
    macs: int = 0
    arena_bytes: int | None = None
    layers: list[dict[str, Any]] = field(default_factory=list)
    target: str | None = None
    min_runtime_version: str = ""
    runs_on: str = ""
    kernels: dict[str, int] = field(default_factory=dict)
    usage: list[str] = field(default_factory=list)

    @property
    def integer_only(self) -> bool:
        """Whether no tensor is a float."""
        return not any("float" in dtype for dtype in self.types)

    @property
    def headline(self) -> str:
        """The file's size, multiply-accumulates and working memory, in one line."""
        kind = "integer only" if self.integer_only else "holds floats"
        text = f"{self.bytes / 1000:,.1f} kB, {kind}, {self.macs:,} multiply-accumulates"
        if self.arena_bytes:
            text += f", an arena of {self.arena_bytes / 1000:,.1f} kB on TFLite Micro"
        return text

    def to_dict(self) -> dict[str, Any]:
        """Return every attribute, as data that JSON can hold."""
        return {**asdict(self), "integer_only": self.integer_only}

    def __repr__(self) -> str:
        speed = "The runtime cannot run it here"
        if self.latency_ms is not None:
            speed = f"{self.latency_ms:.3g} ms a run on one thread"
        ports = [_port_row("input", x) for x in self.inputs]
        ports += [_port_row("output", y) for y in self.outputs]
        rest = self.bytes - sum(x["bytes"] for x in self.layers)
        layers = list(map(_layer_row, self.layers))
        layers.append(["(the graph and its names)", "", "", f"{rest:,}", ""])
        parts = [
            "\n".join([self.headline, speed, f"Needs {self.runs_on}", *map(printable, self.usage)]),
            table(["", "Name", "Type", "Shape", "Scale", "Zero point"], ports),
            table(["Layer", "Operators", "Weights", "Bytes", "MACs"], layers),
            _count_table("Operator", self.operators),
            _count_table("Tensor type", self.types),
        ]
        if self.kernels:
            parts.append(_count_table("Runs as", self.kernels))
        return "\n\n".join(parts)


def _port_row(role: str, port: dict[str, Any]) -> list[str]:
    grid = [f"{port[key]:.6g}" if port["scale"] else "" for key in ("scale", "zero_point")]
    return [role, port["name"], port["dtype"], str(port["shape"]), *grid]


def _layer_row(layer: dict[str, Any]) -> list[str]:
    kinds, weights = " ".join(dict.fromkeys(layer["operators"])), layer["weights"] or ""
    return [layer["name"], kinds, weights, f"{layer['bytes']:,}", f"{layer['macs']:,}"]


def _count_table(title: str, counts: dict[str, int]) -> str:
    return table([title, "Count"], [[kind, str(count)] for kind, count in counts.items()])


def describe_port(name: str, tensor: Tensor) -> dict[str, Any]:
    """Make the entry of `Inspection.inputs` or `Inspection.outputs` for a tensor with this name.

    A size that depends on the batch is -1. The scale and the zero point are None if there is no
    grid.
    """
    has_grid = tensor.scale is not None and tensor.zero_point is not None
    return {
        "name": name,
        "dtype": tensor.dtype,
        "shape": list(tensor.open_shape),
        "scale": np.ravel(tensor.scale)[0].item() if has_grid else None,
        "zero_point": np.ravel(tensor.zero_point)[0].item() if has_grid else None,
    }


def weight_form(dtype: str, block_size: int | None, is_dynamic: bool) -> str:
    """Describe how a file holds a layer's weights, as in "int4 in blocks of 32, dynamic"."""
    return dtype + (f" in blocks of {block_size}" if block_size else "") + ", dynamic" * is_dynamic


def median_milliseconds(run: Callable[[], Any]) -> float:
    """Time a function: call it for half a second, from 3 to 1,000 times, and return the median."""
    times: list[float] = []
    while len(times) < 3 or (sum(times) < _TIMING_SECONDS and len(times) < 1000):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
