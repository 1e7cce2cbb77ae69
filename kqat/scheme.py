"""The options of quantization, checked once."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from kqat.errors import KqatError


@dataclass(frozen=True)
class Scheme:
    """How to quantize. Each pair is (weights, activations)."""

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

    def __post_init__(self) -> None:
        self._pair("bits", _is_width, "whole numbers from 2 to 16", int)
        self._pair("quant_delay", _is_step, "step counts of 0 or more", int)
        for name in ("per_channel", "symmetric", "narrow_range"):
            self._pair(name, _is_flag, "True or False", bool)
        for name in ("bn_fold", "learned_ranges", "keep_structure"):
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

    def _pair(self, name: str, is_valid: Callable[[Any], bool], kind: str, cast: type) -> None:
        value = getattr(self, name)
        if not (isinstance(value, (tuple, list)) and len(value) == 2 and all(map(is_valid, value))):
            raise KqatError(
                f"{name}={value!r} is not valid. Give a pair (weights, activations) of {kind}, "
                f"such as {name}={getattr(Scheme, name)}."
            )
        object.__setattr__(self, name, tuple(map(cast, value)))

    def updated(self, options: Mapping[str, Any]) -> "Scheme":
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
