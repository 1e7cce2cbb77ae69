"""Checking a model against NVIDIA's documented rules for explicit quantization in TensorRT.

`graphs.py` calls this between the two stages of an export. It covers only the rules that a model
can break, since the writer follows the others.
"""

from collections.abc import Iterator, Sequence

from kqat.core import KqatError
from kqat.formats.deployed.content import Operator

_MOST_TOP_VALUES = 3839  # TensorRT limits the k of a TopK
_SHOWN = 5  # the most layers that an error lists


def check_for_tensorrt(operators: Sequence[Operator]) -> None:
    """Raise a `KqatError` that names the layers whose operators TensorRT will not run."""
    faults = {op.layer: fault for op in operators for fault in _faults(op)}
    if faults:
        lines = "".join(f"\n  '{layer}' {fault}" for layer, fault in list(faults.items())[:_SHOWN])
        more = f"\n  and {len(faults) - _SHOWN} more" if len(faults) > _SHOWN else ""
        raise KqatError(
            f"These layers will not run on TensorRT:{lines}{more}\nQuantize with "
            "target='tensorrt' and kqat's own quantizers, with symmetric weights of up to 8 bits."
        )


def _faults(op: Operator) -> Iterator[str]:
    """Yield each rule that an operator breaks, as a phrase that follows its layer's name."""
    # Other constants are written as floats where they have a zero point.
    kernels = op.tensors[1:2] if op.kind == "Linear" else []
    if any(x.scale is not None and x.zero_point.any() for x in (*op.outputs, *kernels)):
        yield "has a zero point other than 0"
    if any(x.dtype == "int16" for x in kernels):
        yield "has weights of more than 8 bits"
    if any(y.dtype == "uint8" for y in op.outputs):
        yield "makes uint8 values, which no layer there can pass on: give it int32 or floats"
    if op.kind == "TopK" and op.options["k"] > _MOST_TOP_VALUES:
        yield f"picks more than {_MOST_TOP_VALUES} values"
