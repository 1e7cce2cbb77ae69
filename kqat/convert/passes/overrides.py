"""`Override`: the record by which the search changes how a node is quantized.

The search passes its overrides to `Conversion.rebuild`. Each then becomes part of its node's
`Choice`, where the later stages read it. The graph itself holds none of the search's decisions.
"""

from dataclasses import dataclass

from kqat.core.tensor_format import TensorFormat
from kqat.ir import Node


@dataclass
class Override:
    """What the search has decided for one node. The defaults change nothing.

    Attributes:
        kernel_format: The width and granularity of its weights, in place of the scheme's.
        result_format: The format of its result, where the scheme would give that 8 bits.
        is_wide_output: Whether the file gives out this output of the model in 16 bits.
        needs_floats: For an input or a float layer's result, whether the file's port for it must be
            float. It applies only if no integer layer reads the tensor.
        role: What its layer's name ends in, if the search added or replaced the node.
        notes: The decisions in words, which `kqat.summary` shows.
    """

    kernel_format: TensorFormat | None = None
    result_format: TensorFormat | None = None
    is_wide_output: bool = False
    needs_floats: bool = False
    role: str = ""
    notes: tuple[str, ...] = ()


Overrides = dict[Node, Override]
