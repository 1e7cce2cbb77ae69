"""`TensorFormat`: the one record of how a tensor is held as integers.

A quantizer states its format, and each layer hands that on. Training, the search, the file formats
and `verify` all read it from there. It describes the storage only: the scales themselves are a
`Grid`. This module imports no TensorFlow.

A format becomes scales in two places: `numerics.weights.weight_grid` for a kernel, and
`quantizers.ActivationQuantizer.grid` for an activation.
"""

from dataclasses import dataclass, replace
from enum import Enum

# A file holds a wider blockwise code as 16 * high + low, of two int4 codes.
_HIGHEST_IN_BLOCKS = 16 * 7 + 7


class Granularity(Enum):
    """Which values of a tensor share a scale."""

    TENSOR = "tensor"
    CHANNEL = "channel"  # an output channel of a kernel, or a row of an embedding table
    BLOCK = "block"  # a run of `block_size` inputs, within one channel or one row of a table
    ROW = "row"  # one vector of a product's input, or a row of a table that is read in float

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
        granularity: Which values share a scale.
        is_table: Whether a kernel's channels are also the rows of an embedding table. They then
            take only the scales that a table can hold.
        block_size: How many weights a block has. None unless the granularity is BLOCK.
        is_dynamic: Whether the runtime finds the range anew for each input. Otherwise it is
            static, and stored in the file.
    """

    bits: int = 8
    symmetric: bool = False
    narrow: bool = False
    granularity: Granularity = Granularity.TENSOR
    is_table: bool = False
    block_size: int | None = None
    is_dynamic: bool = False

    @property
    def lowest(self) -> int:
        """The least code."""
        return -self.highest if self.narrow else -self.highest - 1

    @property
    def highest(self) -> int:
        """The greatest code."""
        highest = 2 ** (self.bits - 1) - 1
        return min(highest, _HIGHEST_IN_BLOCKS) if self.block_size else highest

    @property
    def per_channel(self) -> bool:
        """Whether each channel has a scale of its own, or several."""
        return self.granularity is not Granularity.TENSOR

    @property
    def ignores_gain(self) -> bool:
        """Whether Q(k W) / k = Q(W) for every channel's factor k, negative ones included."""
        return self.per_channel and self.symmetric and self.narrow and not self.block_size

    def resized(
        self, bits: int, granularity: Granularity, block_size: int | None = None
    ) -> "TensorFormat":
        """This format with another width and granularity, which are what the search chooses."""
        return replace(self, bits=bits, granularity=granularity, block_size=block_size)

    @property
    def scale_unit(self) -> str:
        """What has a scale of its own, in words, such as "channel" or "block of 32"."""
        return f"block of {self.block_size}" if self.block_size else self.granularity.value


DYNAMIC_ROWS = TensorFormat(8, granularity=Granularity.ROW, is_dynamic=True)
"""The input of a dynamic product."""
