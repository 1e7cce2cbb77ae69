"""`TensorFormat`: the one record of how a tensor is held as integers.

A quantizer states its format, and each layer hands that on. Training, the search, the file formats
and `verify` all read it from there. It describes the storage only: the scales themselves are a
`Grid`. This module imports no TensorFlow.

A format becomes scales in two places: `numerics.weights.weight_grid` for a kernel, and
`quantizers.ActivationQuantizer.grid` for an activation.
"""

from dataclasses import dataclass, replace
from enum import Enum


class Granularity(Enum):
    """Which values of a tensor share a scale."""

    TENSOR = "tensor"
    CHANNEL = "channel"  # an output channel of a kernel, or a row of an embedding table

    @classmethod
    def of(cls, per_channel: bool) -> "Granularity":
        """The granularity that the scheme's option `per_channel` stands for."""
        return cls.CHANNEL if per_channel else cls.TENSOR


@dataclass(frozen=True)
class TensorFormat:
    """The signed integer codes that a tensor may take, and which of its values share a scale.

    Attributes:
        bits: The width of a code.
        symmetric: Whether the range is centred on zero, so that the zero point is 0.
        narrow: Whether the lowest code is left out, so that int8 runs from -127 to 127.
        granularity: Which values share a scale. An activation always has one for the tensor.
        is_table: Whether a kernel's channels are also the rows of an embedding table. They then
            take only the scales that a table can hold.
    """

    bits: int = 8
    symmetric: bool = False
    narrow: bool = False
    granularity: Granularity = Granularity.TENSOR
    is_table: bool = False

    @property
    def lowest(self) -> int:
        """The least code."""
        return -self.highest if self.narrow else -self.highest - 1

    @property
    def highest(self) -> int:
        """The greatest code."""
        return 2 ** (self.bits - 1) - 1

    @property
    def per_channel(self) -> bool:
        """Whether each channel has a scale of its own."""
        return self.granularity is Granularity.CHANNEL

    @property
    def ignores_gain(self) -> bool:
        """Whether Q(k W) / k = Q(W) for every channel's factor k, negative ones included."""
        return self.per_channel and self.symmetric and self.narrow

    def resized(self, bits: int, granularity: Granularity) -> "TensorFormat":
        """This format with another width and granularity, the two that the search chooses."""
        return replace(self, bits=bits, granularity=granularity)
