"""`Site`: the description of one place where a quantized model calls a layer.

Conversion writes a site from each node of its graph. The layer saves it in its configuration, and
training, analysis and export read from it what the layer computes.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from kqat.core import compat
from kqat.core.numerics.grid import NO_CLAMP, Clamp
from kqat.core.tensor_format import Granularity, TensorFormat
from kqat.ir import Op, Placement, Program, op_named

_SAVED_FORMAT_FIELDS = ("bits", "symmetric", "narrow")  # an activation has no others


@dataclass(frozen=True)
class Site:
    """One call of a layer. A layer that the model uses twice has two, each with its own grid.

    Attributes:
        op: The operator's name in `ir.ops`.
        program: Computes the operands from the call's inputs and the layer's weights.
        shape: The result's shape.
        dtype: The result's type.
        attrs: The operator's attributes.
        clamp: The limits of the activation function that is fused into it.
        placement: Where the result's grid comes from.
        format: How the result is held, or None if it has no grid.
        constants: The positions of the operands that do not depend on the data.
        delay: How many training steps pass before those constants are rounded. For a dynamic
            product, before its input is.
        follows_training: False if the model always calls the layer with `training=False`.
        origins: The names of the float model's layers that it stands for.
        notes: What `auto_quantize` chose for it, in words.
        target: The device that the model was quantized for, if one was named.
        table_bits: For an embedding with a scale for each row, the width of its codes.
            `operator.constant_format` gives the whole format.
        table_format: For an embedding that is read in float, how its table is held.
        row_axes: For a dynamic product, how many of its input's last axes make up one row, which
            is rounded as `DYNAMIC_ROWS` says. It is 0 for any other call.
        unrounded: For a final softmax or sigmoid, computes the exact values that a loss needs.
        sample_shapes: In one call of a model with open sizes, the shapes of inputs that it takes.
    """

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
    table_format: TensorFormat | None = None
    row_axes: int = 0
    unrounded: Program | None = None
    sample_shapes: Sequence[Sequence[int]] = ()

    @property
    def record(self) -> Op:
        """The operator's entry in `ir.ops`."""
        return op_named(self.op)

    @property
    def is_float(self) -> bool:
        """Whether it belongs to a dynamic layer, and so leaves its real result unrounded."""
        return self.placement is Placement.FLOAT

    @property
    def rounds_constants(self) -> bool:
        """Whether it rounds an operand other than a kernel, such as an embedding table."""
        return bool(self.constants or self.table_format)

    @property
    def only_observes(self) -> bool:
        """Whether it leaves a float layer's values whole, and keeps a range for integer ports."""
        return self.op == "Quantize" and "only_observes" in self.attrs

    def attrs_for(self, training: bool) -> dict[str, Any]:
        """The attributes to run the operator with. A random one draws only in training."""
        draws = self.record.draws and training and self.follows_training
        return {**self.attrs, "draws": True} if draws else self.attrs

    def get_config(self) -> dict[str, Any]:
        """Describe the site in plain types. Saved files know `format` by the key "codes"."""
        config = {**asdict(self), "placement": self.placement.value}
        if table := config["table_format"]:
            table["granularity"] = table["granularity"].value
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
        if table := config.get("table_format"):
            granularity = Granularity(table["granularity"])
            parsed["table_format"] = TensorFormat(**{**table, "granularity": granularity})
        return cls(**{key: value for key, value in (config | parsed).items() if key != "codes"})
