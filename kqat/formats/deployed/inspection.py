"""The findings of `inspect`."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kqat.core.tables import table
from kqat.formats.deployed.content import Tensor

_TIMING_SECONDS = 0.5


@dataclass(frozen=True, repr=False)
class Inspection:
    """What a file holds.

    Attributes:
        bytes: The file's size.
        operators: How many there are of each kind.
        types: How many tensors there are of each type. ONNX's floats between a DequantizeLinear and
            a QuantizeLinear do not count.
        inputs: For each, its `name`, `dtype`, `shape`, `scale` and `zero_point`.
        outputs: Likewise.
        latency_ms: The median of a run on one thread of XNNPACK or ONNX Runtime. None if that
            cannot run it.
        macs: The multiply-accumulates of a run, in convolutions and matrix products.
        arena_bytes: The memory that TFLite Micro's reference kernels need. None if it lacks one of
            the operators, or a loop has sizes that change.
        layers: For each, its `name`, `operators`, the type of its `weights`, the `bytes` of its
            constants and their scales, and its `macs`.
        target: The one that kqat wrote it for, if it says.
        min_runtime_version: The oldest TensorFlow, from 2.14 on, whose interpreter runs it right.
        runs_on: The same in words, with what in the file needs that release.
        kernels: For an ONNX file, the operators that ONNX Runtime makes of it here.
    """

    bytes: int
    operators: dict[str, int]
    types: dict[str, int]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    latency_ms: float | None
    macs: int = 0
    arena_bytes: int | None = None
    layers: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    target: str | None = None
    min_runtime_version: str = ""
    runs_on: str = ""
    kernels: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def integer_only(self) -> bool:
        """Whether no tensor is a float."""
        return not any("float" in dtype for dtype in self.types)

    @property
    def headline(self) -> str:
        """Its size, its work and its memory, in one line."""
        kind = "integer only" if self.integer_only else "holds floats"
        arena = (
            f", an arena of {self.arena_bytes / 1000:,.1f} kB on TFLite Micro"
            if self.arena_bytes
            else ""
        )
        return f"{self.bytes / 1000:,.1f} kB, {kind}, {self.macs:,} multiply-accumulates{arena}"

    def to_dict(self) -> dict[str, Any]:
        """All of it, as data that JSON can hold."""
        return {**dataclasses.asdict(self), "integer_only": self.integer_only}

    def __repr__(self) -> str:
        ends = [
            [
                role,
                e["name"],
                e["dtype"],
                str(e["shape"]),
                *(f"{e[k]:.6g}" if e["scale"] else "" for k in ("scale", "zero_point")),
            ]
            for role, group in (("input", self.inputs), ("output", self.outputs))
            for e in group
        ]
        speed = (
            "The runtime cannot run it here"
            if self.latency_ms is None
            else f"{self.latency_ms:.3g} ms a run on one thread"
        )
        layers = [
            [
                x["name"],
                " ".join(dict.fromkeys(x["operators"])),
                x["weights"] or "",
                f"{x['bytes']:,}",
                f"{x['macs']:,}",
            ]
            for x in self.layers
        ]
        kernels = [[kind, str(count)] for kind, count in self.kernels.items()]
        rest = self.bytes - sum(x["bytes"] for x in self.layers)
        layers.append(["(the graph and its names)", "", "", f"{rest:,}", ""])
        return "\n\n".join(
            [
                f"{self.headline}\n{speed}\nNeeds {self.runs_on}",
                table(["", "Name", "Type", "Shape", "Scale", "Zero point"], ends),
                table(["Layer", "Operators", "Weights", "Bytes", "MACs"], layers),
                table(["Operator", "Count"], [[k, str(n)] for k, n in self.operators.items()]),
                table(["Tensor type", "Count"], [[k, str(n)] for k, n in self.types.items()]),
                *[table(["Runs as", "Count"], kernels)] * bool(kernels),
            ]
        )


def described(name: str, tensor: Tensor) -> dict[str, Any]:
    has_grid = tensor.scale is not None and tensor.zero_point is not None
    return {
        "name": name,
        "dtype": tensor.dtype,
        "shape": list(tensor.open_shape),
        "scale": np.ravel(tensor.scale)[0].item() if has_grid else None,
        "zero_point": np.ravel(tensor.zero_point)[0].item() if has_grid else None,
    }


def median_milliseconds(run: Callable[[], Any]) -> float:
    """Of the runs that fit in half a second."""
    times: list[float] = []
    while len(times) < 3 or (sum(times) < _TIMING_SECONDS and len(times) < 1000):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
