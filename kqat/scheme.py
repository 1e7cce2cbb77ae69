"""The options of quantization: widths, granularity, symmetry, and when things freeze.

The public calls take these as keywords, and `Scheme` checks them in one place. `annotate.py` turns
a scheme into quantizers. This module loads no TensorFlow, so the command can use it to check its
flags.
"""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from kqat.core import KqatError

_LEAST_BLOCK = 32  # XNNPACK takes only multiples of this


@dataclass(frozen=True)
class Scheme:
    """How to quantize. `quantize_model`, `Rule` and `QuantizeConfig` take these as keywords.

    Each pair is (weights, activations).

    Args:
        bits: The widths, from 2 to 16. A `.tflite` file holds weights of up to 8 bits, and
            activations of 8 or 16.
        per_channel: Whether each output channel has a scale of its own. It keeps much more
            accuracy. Integer kernels allow it for weights only.
        symmetric: Whether the range is centred on zero, so that the zero point is 0. A `.tflite`
            file needs symmetric weights. 16-bit activations are always symmetric.
        narrow_range: Whether to leave out the lowest code, so that int8 runs from -127 to 127. A
            `.tflite` file needs that for weights, and the full range for activations.
        bn_fold: Whether to fold batch normalization (BN) into the kernel before it, and round the
            result. With False, BN is an integer operator of its own.
        quant_delay: How many training steps pass before rounding starts. Ranges learn meanwhile,
            and inference always rounds.
        freeze_bn: The training step from which BN uses its moving statistics, and they stand
            still. 0 is from the start, and None is never.
        freeze_ranges: The training step from which activation ranges stand still. 0 needs
            calibration, and None is never.
        learned_ranges: Whether ranges are trained by gradient, as in learned step size
            quantization, and do not follow the data.
        keep_structure: Whether a pruned kernel keeps its zeros, and a clustered one its shared
            values, through training and `optimize_rounding`.
        dynamic: Whether a layer's products round each row of their input to 8 bits as they run,
            and leave their results in float. That needs no calibration. It is for a CPU, and
            `target="cpu"` chooses it for each layer unless you do.
        block_size: Gives a Dense kernel or an embedding table a scale for each block of this many
            inputs, which must be a multiple of 32. Such a layer is dynamic. One whose inputs are
            not a multiple of the size, or that has under 4 units, keeps a scale for each channel.
    """

    bits: tuple[int, int] = (8, 8)
    per_channel: tuple[bool, bool] = (True, False)
    symmetric: tuple[bool, bool] = (True, False)
    narrow_range: tuple[bool, bool] = (True, False)
    bn_fold: bool = True
    quant_delay: tuple[int, int] = (0, 0)
    freeze_bn: int | None = None
    freeze_ranges: int | None = None
    learned_ranges: bool = False
    keep_structure: bool = True
    dynamic: bool = False
    block_size: int | None = None

    def __post_init__(self) -> None:
        self._pair("bits", _is_width, "whole numbers from 2 to 16", int)
        self._pair("quant_delay", _is_step, "step counts of 0 or more", int)
        for name in ("per_channel", "symmetric", "narrow_range"):
            self._pair(name, _is_flag, "True or False", bool)
        for name in ("bn_fold", "learned_ranges", "keep_structure", "dynamic"):
            if not _is_flag(getattr(self, name)):
                raise KqatError(f"{name}={getattr(self, name)!r} is not valid. Give True or False.")
        for name in ("freeze_bn", "freeze_ranges"):
            step = getattr(self, name)
            if step is not None and not _is_step(step):
                raise KqatError(
                    f"{name}={step!r} is not valid. Give the training step from which to freeze "
                    "(0 is from the start), or None."
                )
            object.__setattr__(self, name, step if step is None else int(step))
        if self.per_channel[1]:
            raise KqatError(
                "per_channel asks for per-channel activations, which integer kernels cannot "
                "compute. Use per_channel=(True, False) or (False, False)."
            )
        if self.learned_ranges and self.freeze_ranges is not None:
            raise KqatError(
                "learned_ranges=True trains the ranges, and freeze_ranges holds them still. "
                "Give only one of the two."
            )
        self._check_dynamic()

    def _check_dynamic(self) -> None:
        if (size := self.block_size) is not None:
            if not (_is_step(size) and size and size % _LEAST_BLOCK == 0):
                raise KqatError(
                    f"block_size={size!r} is not valid. Give {_LEAST_BLOCK} or a multiple, or None."
                )
            object.__setattr__(self, "block_size", int(size))
            if not (self.per_channel[0] and self.symmetric[0] and self.bits[0] <= 8):
                raise KqatError(
                    "block_size needs symmetric, per-channel weights of at most 8 bits. Leave out "
                    "block_size, or the option that says otherwise."
                )
        if (self.dynamic or self.block_size) and not self.has_plain_activations:
            raise KqatError(
                "A dynamic layer rounds its input to 8 bits, with a zero point and the full range. "
                "Leave the activations' bits, symmetric and narrow_range at their defaults, or "
                "give dynamic=False with no block_size."
            )

    @property
    def has_plain_activations(self) -> bool:
        """Whether activations are asymmetric int8 with the full range, as dynamic ones are."""
        return self.bits[1] == 8 and not self.symmetric[1] and not self.narrow_range[1]

    def _pair(self, name: str, is_valid: Callable[[Any], bool], kind: str, cast: type) -> None:
        """Check a (weights, activations) option, and store it as a tuple of plain Python values."""
        value = getattr(self, name)
        if not (isinstance(value, (tuple, list)) and len(value) == 2 and all(map(is_valid, value))):
            raise KqatError(
                f"{name}={value!r} is not valid. Give a pair (weights, activations) of {kind}, "
                f"such as {name}={getattr(Scheme, name)}."
            )
        object.__setattr__(self, name, tuple(map(cast, value)))

    def updated(self, options: Mapping[str, Any]) -> "Scheme":
        """Return a copy in which `options`, given by field name, replace this scheme's values.

        Raises:
            KqatError: If an option is unknown, its value is not valid, or two options conflict.
        """
        names = [field.name for field in dataclasses.fields(self)]
        for name in options:
            if name not in names:
                close = difflib.get_close_matches(name, names, n=1)
                hint = f"Did you mean '{close[0]}'? " if close else ""
                raise KqatError(f"Unknown option '{name}'. {hint}Options: {', '.join(names)}.")
        return dataclasses.replace(self, **options)


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def _is_step(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_width(value: Any) -> bool:
    return _is_step(value) and 2 <= value <= 16
