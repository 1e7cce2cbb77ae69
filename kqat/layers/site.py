"""x"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from kqat.core import compat
from kqat.core.numerics.grid import NO_CLAMP, Clamp
from kqat.core.tensor_format import TensorFormat
from kqat.ir.ops import Op, Placement, op_named
from kqat.ir.program import Program

_SAVED_FORMAT_FIELDS = ("bits", "symmetric", "narrow")  # an activation has no others


@dataclass(frozen=True)
class Site:
    """One call of a layer. A layer that the model uses twice has two, each with its own grid."""

    op: str
    program: Program
    shape: compat.Shape
    dtype: str = "float32"
    attrs: dict[str, Any] = field(default_factory=dict)
    clamp: Clamp = NO_CLAMP
    placement: Placement = Placement.NONE
    format: TensorFormat | None = None
    constants: Sequence[int] = ()
    delay: int = 0
    follows_training: bool = True
    origins: Sequence[str] = ()
    notes: Sequence[str] = ()
    target: str | None = None
    table_bits: int | None = None
    unrounded: Program | None = None

    @property
    def record(self) -> Op:
        """What is known of its operator."""
        return op_named(self.op)

    @property
    def only_observes(self) -> bool:
        """Whether it leaves a float layer's values whole, and keeps a range for integer ports."""
        return self.op == "Quantize" and "only_observes" in self.attrs

    def attrs_for(self, training: bool) -> dict[str, Any]:
        draws = self.record.draws and training and self.follows_training
        return {**self.attrs, "draws": True} if draws else self.attrs

    def get_config(self) -> dict[str, Any]:
        config = {**asdict(self), "placement": self.placement.value}
        held = config.pop("format")
        return {**config, "codes": held and {key: held[key] for key in _SAVED_FORMAT_FIELDS}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Site":
        parsed: dict[str, Any] = {
            "program": Program.from_config(config["program"]),
            "shape": tuple(config["shape"]),
            "clamp": tuple(config["clamp"]),
            "placement": Placement(config["placement"]),
            "format": config["codes"] and TensorFormat(**config["codes"]),
            "unrounded": config.get("unrounded") and Program.from_config(config["unrounded"]),
        }
        return cls(**{key: value for key, value in (config | parsed).items() if key != "codes"})
