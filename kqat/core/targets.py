"""The targets: the runtimes and accelerators that a file can be meant for, with a record for each.

Conversion reads a record to choose forms that run there. The search reads which widths save bytes
and what they cost in time, and the exporters read how a kernel is stored. The limits on single
TFLite operators are in `kqat.formats.litert`. This module imports no TensorFlow.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from kqat.core.cost_model import FLOAT_FALLBACK_COSTS, INTEGER_COSTS, LITERT_COSTS, CostModel
from kqat.core.errors import KqatError
from kqat.core.tensor_format import TensorFormat

LITERT, MICRO, MICRO_COMPRESSED = "litert", "micro", "micro-compressed"
ONNX_RUNTIME, TENSORRT = "onnxruntime", "tensorrt"
CPU = "cpu"
ONNX_SUFFIX = ".onnx"
DECODER_BYTES = 280  # what a decoding operator adds to a file, besides its table


class KernelDescription(NamedTuple):
    """What decides how a kernel is stored.

    Attributes:
        kind: "pointwise" is a convolution that is just a Dense at each position.
        size: How many weights it has.
        format: How it is held. A kernel with one channel counts as per-tensor.
        is_wide: Whether its activations have 16 bits.
        dynamic_inputs: How many inputs each output channel has, if the layer is dynamic. Else None.
    """

    kind: Literal["dense", "pointwise", "conv", "depthwise", "transposed"]
    size: int
    format: TensorFormat
    is_wide: bool
    dynamic_inputs: int | None = None


class Storage(NamedTuple):
    """How a file holds a kernel's weights.

    Attributes:
        bits: The bits that one weight takes, which may be more than its codes need.
        is_decoded: Whether an operator must unpack the weights at run time, by a lookup table.
    """

    bits: int
    is_decoded: bool = False

    def bytes_for(self, size: int) -> int:
        """The bytes that `size` weights take, with their decoder if they need one."""
        return -(-size * self.bits // 8) + (DECODER_BYTES + 2**self.bits if self.is_decoded else 0)


def _as_int4_or_int8(kernel: KernelDescription) -> Storage:
    # LiteRT's 16-bit depthwise kernel takes an int4 tensor, and reads it as if it were int8.
    is_read = kernel.kind != "transposed" and not (kernel.kind == "depthwise" and kernel.is_wide)
    return Storage(4 if kernel.format.bits <= 4 and is_read else 8)


def _with_int2(kernel: KernelDescription) -> Storage:
    if kernel.dynamic_inputs is not None:
        return _when_dynamic(kernel, kernel.dynamic_inputs)
    # Of LiteRT's integer kernels, only FULLY_CONNECTED reads two bits.
    is_int2 = kernel.format.bits == 2 and kernel.kind in ("dense", "pointwise")
    return Storage(2) if is_int2 else _as_int4_or_int8(kernel)


def _when_dynamic(kernel: KernelDescription, inputs: int) -> Storage:
    # XNNPACK packs only a dynamic Dense, with whole bytes in each channel, and no 2-bit blocks.
    fits = [bits for bits in (2, 4) if kernel.format.bits <= bits and inputs * bits % 8 == 0]
    fits = [bits for bits in fits if bits == 4 or not kernel.format.block_size]
    return Storage(fits[0] if fits and kernel.kind == "dense" else 8)


def _for_micro(kernel: KernelDescription) -> Storage:
    return Storage(8) if kernel.is_wide else _as_int4_or_int8(kernel)


def _with_decoders(kernel: KernelDescription) -> Storage:
    """The smaller of TFLite Micro's own form and one that is packed at the codes' exact width."""
    forms = [_for_micro(kernel)]
    forms += [Storage(kernel.format.bits, is_decoded=True)] if kernel.format.bits < 8 else []
    return min(forms, key=lambda form: form.bytes_for(kernel.size))


def _with_int4(kernel: KernelDescription) -> Storage:
    return Storage(4 if kernel.format.bits <= 4 else 8)


def _as_int8(_: KernelDescription) -> Storage:
    return Storage(8)


@dataclass(frozen=True)
class Target:
    """What kqat must know of a target before there is a file.

    Attributes:
        name: What the user passes as `target=`.
        title: Its name in a message.
        costs: How long its operators take. Only LiteRT's are measured: see `cost_model.py`.
        storage: How a file for it holds a kernel.
        widths: The kernel widths to choose from, the widest first. Each can save bytes.
        has_floats: Whether it runs layers that are kept in float.
        has_dynamic: Whether it runs dynamic layers. It then reads both formats, with float ports.
        has_16_bits: Whether it has 16-bit activations at all.
        has_int64: Whether it has int64. If not, its files hold ids and indices as int32.
        has_per_channel_dense: Whether a Dense may have a scale for each channel.
        has_many_runtimes: Whether its files also go to older releases and other runtimes.
        only_8_bits: kqat's operators that it runs at 8 bits, but not at 16.
        looked_up: The activations that it has no kernel for, and which become tables.
        reads_onnx: Whether its files are ONNX, and not TFLite.
        has_exact_sums: Whether its processor adds uint8 x int8 products in 32 bits, never in 16.
        is_symmetric: Whether all its zero points are 0, with floats at a file's inputs and outputs.
        has_float_biases: Whether it takes no biases as integers.
        has_float_loops: Whether a loop's body must round in floats, with no integer codes.
        keeps_16_bits_in_float: Whether a tensor of 16 bits is a float there, clamped to its range.
    """

    name: str
    title: str
    costs: CostModel
    storage: Callable[[KernelDescription], Storage] = _as_int8
    widths: tuple[int, ...] = (8,)
    has_floats: bool = True
    has_dynamic: bool = False
    has_16_bits: bool = True
    has_int64: bool = True
    has_per_channel_dense: bool = True
    has_many_runtimes: bool = False
    only_8_bits: tuple[str, ...] = ()
    looked_up: tuple[str, ...] = ()
    reads_onnx: bool = False
    has_exact_sums: bool = False
    is_symmetric: bool = False
    has_float_biases: bool = False
    has_float_loops: bool = False
    keeps_16_bits_in_float: bool = False

    def reads(self, suffix: str) -> bool:
        """Whether it reads the format of this suffix. Any but ".onnx" counts as TFLite."""
        return self.has_dynamic or self.reads_onnx == (suffix == ONNX_SUFFIX)

    def runs(self, kernel: KernelDescription) -> bool:
        """Whether the target runs a kernel with this granularity."""
        return self.has_per_channel_dense or not (
            kernel.kind == "dense" and kernel.format.per_channel
        )


_LOOKED_UP = ("Table", "Rsqrt", "Gelu", "Elu", "HardSwish")  # at 16 bits, each is an int16 GATHER
_MICRO = Target(
    MICRO,
    "TFLite Micro",
    INTEGER_COSTS,
    _for_micro,
    widths=(8, 4),
    has_int64=False,
    only_8_bits=(
        *_LOOKED_UP,
        *("GatherV2", "Max", "Min", "ResizeBilinear", "MirrorPad", "ArgMax", "ArgMin"),
    ),
    looked_up=("Gelu",),
)
_ONNX_RUNTIME = Target(
    ONNX_RUNTIME, "ONNX Runtime", FLOAT_FALLBACK_COSTS, _with_int4, widths=(8, 4), reads_onnx=True
)
_ALL = (
    Target(LITERT, "LiteRT", LITERT_COSTS, _with_int2, widths=(8, 4, 2), has_many_runtimes=True),
    # XNNPACK has no 16-bit kernels, so the search makes a layer dynamic instead of widening it.
    Target(CPU, "a CPU", LITERT_COSTS, _with_int2, (8, 4, 2), has_dynamic=True, has_16_bits=False),
    _MICRO,
    replace(_MICRO, name=MICRO_COMPRESSED, storage=_with_decoders, widths=(8, 7, 6, 5, 4, 3, 2)),
    Target(
        "ethos-u",
        "Ethos-U55 and U65",
        INTEGER_COSTS,
        has_floats=False,
        only_8_bits=(*_LOOKED_UP, "BatchMatMulV2", "ArgMax"),
    ),
    Target(
        "edgetpu",
        "the Edge TPU",
        INTEGER_COSTS,
        has_floats=False,
        has_16_bits=False,
        has_per_channel_dense=False,
    ),
    _ONNX_RUNTIME,
    replace(_ONNX_RUNTIME, name="onnxruntime-vnni", has_exact_sums=True),
    Target(
        TENSORRT,
        "TensorRT",
        FLOAT_FALLBACK_COSTS,
        reads_onnx=True,
        is_symmetric=True,
        has_float_biases=True,
        has_float_loops=True,
        keeps_16_bits_in_float=True,
    ),
)
TARGETS = {target.name: target for target in _ALL}


def find_target(target: Any) -> Target | None:
    """Look up the user's `target=` argument.

    Returns:
        The target's record, or None if `target` is None.

    Raises:
        KqatError: If it is neither None nor the name of a target.
    """
    if target is None:
        return None
    if not (isinstance(target, str) and target in TARGETS):
        names = ", ".join(sorted(TARGETS, key=lambda name: name == LITERT))
        raise KqatError(f"target={target!r} is not valid. Choose from {names}.")
    return TARGETS[target]
