"""What microcontrollers and accelerators run, as their vendors document it and as runs show.

`lowering.py` takes each target's workarounds from here. `writing.py` then refuses a file that still
has an operator which the target will not run. What must be known of a target before there is a
file, such as its widths, is in `kqat/core/targets.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.core import KqatError
from kqat.core.targets import CPU, LITERT, MICRO, MICRO_COMPRESSED, Target
from kqat.formats.deployed.content import File, Operator
from kqat.formats.litert.lowerings import workarounds
from kqat.formats.litert.lowerings.ranks import FEW_AXES_KINDS, MOST_AXES, with_few_axes
from kqat.formats.litert.operators import BUILTINS

_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
_ETHOS_U_LONGEST_AXIS = 2**16
_ON_THE_CPU = "Change them, or use target='litert' and let the device's CPU run them."
_WITH_KERNEL = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_CAST_TYPES = ("int8", "int16", "int32", "float32")
_ONLY_8_BITS_ON_MICRO = ("REDUCE_MAX", "REDUCE_MIN", "RESIZE_BILINEAR", "MIRROR_PAD")


def _axes(op: Operator) -> set[int]:
    """The axes that a reduction's second operand names, counted from the first."""
    return {int(axis) % len(op.tensors[0].shape) for axis in op.tensors[1].array().ravel()}


def _micro_faults(op: Operator) -> Iterator[str]:
    """Why TFLite Micro will not run an operator that it has. Each reason follows a layer's name."""
    x, y = op.tensors[0], op.outputs[0]
    if op.kind in _WITH_KERNEL and op.tensors[1].dtype == "int4":
        if y.dtype == "int16":
            yield "has 4-bit weights beside 16-bit activations"
        if op.kind == "FULLY_CONNECTED" and np.size(op.tensors[1].scale) > 1:
            yield "is a Dense with 4-bit weights and a scale for each channel"
    is_gathered_type = x.dtype in ("int8", "float32")
    if op.kind == "GATHER" and not (is_gathered_type and op.tensors[1].dtype == "int32"):
        yield f"looks up {x.dtype} values by {op.tensors[1].dtype} indices"
    if op.kind == "CAST" and (x.dtype not in (*_CAST_TYPES, "bool") or y.dtype not in _CAST_TYPES):
        yield f"casts {x.dtype} to {y.dtype}"
    if op.kind in ("ARG_MAX", "ARG_MIN") and (y.dtype != "int32" or x.dtype == "int32"):
        yield f"needs {op.kind} from {x.dtype} to {y.dtype}"
    if x.dtype == "int16" and op.kind in _ONLY_8_BITS_ON_MICRO:
        yield f"needs {op.kind} at 16 bits"
    is_deep = max(len(x.shape), len(y.shape)) > MOST_AXES
    if is_deep and op.kind in FEW_AXES_KINDS and op.kind not in _REDUCTIONS:
        yield f"needs {op.kind} on more than four axes"


def _ethos_u_faults(op: Operator) -> Iterator[str]:
    """Why Arm's compiler Vela will not place an operator on an Ethos-U55 or U65."""
    options, x, y = op.options, op.tensors[0], op.outputs[0]
    stride = max(getattr(options, "strideH", 1), getattr(options, "strideW", 1))
    is_padded = getattr(options, "padding", None) == schema.Padding.SAME
    dilation = max(getattr(options, "dilationHFactor", 1), getattr(options, "dilationWFactor", 1))
    if (op.tensors[2] if op.kind == "TRANSPOSE_CONV" else x).scale is None:
        yield "works on values without a grid"
    if op.kind == "TRANSPOSE_CONV":
        strides, height = (options.strideH, options.strideW), op.tensors[2].shape[1]
        if strides not in ((1, 1), (2, 2)) and (strides, height) != ((1, 2), 1):
            yield "has strides other than 1 or 2"
    elif stride > 3 and (is_padded or dilation > 1 or op.kind == "DEPTHWISE_CONV_2D"):
        yield "has a stride above 3"
    window = max(getattr(options, "filterHeight", 1), getattr(options, "filterWidth", 1))
    if op.kind == "AVERAGE_POOL_2D" and is_padded and window > 8:
        yield "pads a window larger than 8"
    is_one_image_only = op.kind in ("MEAN", "ARG_MAX") or op.kind.startswith("RESIZE")
    if is_one_image_only and len(x.shape) == 4 and x.shape[0] != 1:
        yield f"needs {op.kind} with a batch above 1"
    if op.kind == "FULLY_CONNECTED" and op.tensors[1].shape[1] > _ETHOS_U_LONGEST_AXIS:
        yield f"adds up more than {_ETHOS_U_LONGEST_AXIS:,} values"
    is_image = len(x.shape) == 4 and 1 not in x.shape[1:]
    if op.kind == "MEAN" and len(x.shape) - 1 in _axes(op) and is_image:
        yield "takes a mean over an image's channels"
    if op.kind == "BATCH_MATMUL" and x.dtype != "int8":
        yield "multiplies two 16-bit tensors"
    if op.kind == "ARG_MAX" and (x.shape[-1] > 127 or _axes(op) != {len(x.shape) - 1}):
        yield "looks for a maximum on an inner axis, or among more than 127 values"
    steps = op.tensors[3].array() if op.kind == "STRIDED_SLICE" else [1]
    if min(steps) < 0 or steps[-1] != 1:
        yield "slices backwards, or with a step over channels"
    if op.kind.startswith("RESIZE") and x.shape[1:3] != (1, 1):
        is_centred = op.kind == "RESIZE_BILINEAR" and options.halfPixelCenters
        sizes = zip(x.shape[1:3], y.shape[1:3], strict=True)
        factors = {new / old for old, new in sizes if new > 1}
        if len(factors) > 1 or not factors <= ({1, 2} if is_centred else {1, 2, 4, 8}):
            yield "resizes by a factor other than " + ("2" if is_centred else "2, 4 or 8")


def _edge_tpu_faults(op: Operator) -> Iterator[str]:
    """Why the Edge TPU's compiler will not map an operator that it has."""
    options, x, y = op.options, op.tensors[0], op.outputs[0]
    if any(np.prod(t.shape[:-3]) > 1 for t in op.tensors if t.data is None):
        yield "has a batch above 1, or more than three other axes"
    if op.kind == "FULLY_CONNECTED" and np.size(op.tensors[1].scale) > 1:
        yield "is a per-channel Dense: give it a Rule with per_channel=(False, False)"
    if op.kind in ("FULLY_CONNECTED", "SOFTMAX") and np.prod(y.shape[:-1]) > 1:
        yield "works on more than one vector"
    if getattr(options, "dilationHFactor", 1) != getattr(options, "dilationWFactor", 1):
        yield "dilates its two axes differently"
    if op.kind == "PRELU" and np.prod(op.tensors[1].shape[:-1]) > 1:
        yield "has slopes that vary over space: use shared_axes=[1, 2]"
    if op.kind in _REDUCTIONS and 0 in _axes(op):
        yield "reduces the batch axis"
    if op.kind == "MEAN" and len(x.shape) - 1 in _axes(op) and x.shape[-1] % 4:
        yield "takes a mean over channels that are no multiple of 4"
    if op.kind == "STRIDED_SLICE" and np.any(op.tensors[3].array() != 1):
        yield "slices with a step"
    if op.kind == "CONCATENATION" and any(t.data and t.real(t.array()).any() for t in op.tensors):
        yield "joins a constant other than zeros"


@dataclass(frozen=True)
class RuntimeRules:
    """A runtime's limits and workarounds. The rows in `operators.py` say which operators it has.

    Attributes:
        runtime: Its name in those rows. None for LiteRT, which has all the operators.
        rewrites: The workarounds that avoid its limits and bugs, in the order in which they apply.
        refused_types: The types that no tensor may have.
        faults: Gives the reasons why it will not run an operator that it has.
    """

    runtime: str | None
    rewrites: tuple[workarounds.Workaround, ...]
    refused_types: tuple[str, ...] = ()
    faults: Callable[[Operator], Iterator[str]] = lambda _: iter(())

    def has(self, kind: str) -> bool:
        """Whether the runtime has a kernel for this kind of builtin operator."""
        return self.runtime is None or (kind in BUILTINS and self.runtime in BUILTINS[kind].targets)


_EVERYWHERE = (with_few_axes, workarounds.short_concatenations)
# A file for LiteRT also avoids the faults of older releases, and those of CMSIS-NN in int8.
_FOR_LITERT = (
    workarounds.transposed_then_cropped,
    workarounds.wide_dense_on_a_matrix,
    workarounds.wide_tile_as_concatenations,
)
_FOR_MICRO = (
    workarounds.transposed_then_cropped,
    workarounds.dense_as_convolution,
    workarounds.lone_depthwise_as_convolution,
    workarounds.groups_apart_unless_int8,
    workarounds.tile_as_concatenations,
    workarounds.any_as_not_all,
    workarounds.frame_as_slice,
)
_MICRO = RuntimeRules("micro", (*_FOR_MICRO, *_EVERYWHERE), ("int2",), _micro_faults)
_FOR_EDGE_TPU = (workarounds.groups_apart, workarounds.tile_as_concatenations, *_EVERYWHERE)

RUNTIME_RULES = {
    LITERT: RuntimeRules(None, (*_FOR_LITERT, *_EVERYWHERE)),
    CPU: RuntimeRules(None, (*_FOR_LITERT, with_few_axes)),
    MICRO: _MICRO,
    MICRO_COMPRESSED: _MICRO,
    "ethos-u": RuntimeRules("ethos-u", _EVERYWHERE, ("float32",), _ethos_u_faults),
    "edgetpu": RuntimeRules("edgetpu", _FOR_EDGE_TPU, ("int16", "float32"), _edge_tpu_faults),
}


def _is_dynamic(op: Operator) -> bool:
    """Whether the operator computes floats from a kernel or a table of integers."""
    has_weights = op.kind in (*_WITH_KERNEL, "EMBEDDING_LOOKUP")
    return has_weights and op.outputs[0].is_float and not op.tensors[1].is_float


def faults_on(file: File, name: str) -> dict[str, str]:
    """For each layer that will not run on the target `name`, the reason. Empty if all will."""
    target, faults = RUNTIME_RULES[name], {}
    if target.runtime is None:
        return {}
    # A free batch is taken at its stated size, but no other size can follow the data.
    has_free_batch = any(x.signature for x in file.main.inputs)
    may_be_open = set(file.main.operators if has_free_batch else ())
    for op in file.operators():
        foreign = sorted({tensor.dtype for tensor in op.tensors}.intersection(target.refused_types))
        if not target.has(op.kind):
            faults[op.layer] = f"needs the operator {op.custom or op.kind}"
        elif foreign:
            faults[op.layer] = f"holds {foreign[0]} values"
        elif _is_dynamic(op):
            faults[op.layer] = "is dynamic"
        elif op not in may_be_open and any(x.signature for x in op.tensors):
            faults[op.layer] = "has sizes that change as it runs, as in a float recurrent layer"
        elif reason := next(target.faults(op), None):
            faults[op.layer] = reason
    return faults


def check_target(file: File, target: Target, remedy: str = _ON_THE_CPU) -> None:
    """Check that a target runs a file.

    Args:
        file: The file's content.
        target: A target that reads TFLite.
        remedy: The last sentences of the error.

    Raises:
        KqatError: If the target needs static shapes and the file has a free batch, or if some
            layers will not run. One error names all those layers.
    """
    if RUNTIME_RULES[target.name].runtime and any(tensor.signature for tensor in file.main.inputs):
        raise KqatError(
            f"target='{target.name}' needs static shapes. Export with batch_size=1, and with every "
            "size in input_shape."
        )
    if faults := faults_on(file, target.name):
        lines = "".join(f"\n  '{layer}' {reason}" for layer, reason in faults.items())
        raise KqatError(f"These layers will not run on {target.title}:{lines}\n{remedy}")
