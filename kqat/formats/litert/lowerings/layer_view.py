"""The argument of every lowering: one call of a quantized layer, with LiteRT's builder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.core.numerics.grid import NO_CLAMP, Clamp
from kqat.formats.deployed import layer_view
from kqat.formats.deployed.content import Tensor
from kqat.formats.litert.lowerings.builder import Builder

# The clamps that an operator can apply itself, as its fused activation.
_FUSED = {
    NO_CLAMP: schema.ActivationFunctionType.NONE,
    (0, None): schema.ActivationFunctionType.RELU,
    (0, 6): schema.ActivationFunctionType.RELU6,
    (-1, 1): schema.ActivationFunctionType.RELU_N1_TO_1,
}


@dataclass
class LayerView(layer_view.LayerView):
    """One call of a layer. The base class gives its operands, weights and output tensor.

    Attributes:
        builder: Adds to the file.
        kind: The builtin operator whose row in `operators.py` lowers the call.
    """

    builder: Builder
    kind: str = ""

    def clamped(
        self, emit: Callable[[Tensor, int], Any], clamp: Clamp = NO_CLAMP, can_fuse: bool = True
    ) -> Tensor:
        """Write an operator, and clamp its result to the layer's limits and to its grid.

        What a fused activation cannot do takes a MAXIMUM or a MINIMUM after the operator.

        Args:
            emit: Adds the operator, given the tensor for its result and its fused activation.
            clamp: The least and the greatest real value. None stands for no limit.
            can_fuse: Whether the operator applies the fused activation that it is given.

        Returns:
            The call's output tensor.
        """
        output, codes = self.output, self.call.site.format
        fused = _FUSED.get(clamp) if can_fuse else None
        low, high = NO_CLAMP if fused is not None else clamp
        limits = []
        if output.is_float:
            limits = [x for x in (("MAXIMUM", low), ("MINIMUM", high)) if x[1] is not None]
        elif codes is not None:
            stored = np.iinfo(output.dtype)
            ends = output.codes(np.array([low or 0, high or 0])).tolist()
            lowest = codes.lowest if low is None else max(ends[0], codes.lowest)
            highest = codes.highest if high is None else min(ends[1], codes.highest)
            if lowest > stored.min:
                limits.append(("MAXIMUM", lowest))
            if highest < stored.max:
                limits.append(("MINIMUM", highest))
        stages = [*(self.builder.like(output, "unclamped") for _ in limits), output]
        emit(stages[0], fused or schema.ActivationFunctionType.NONE)
        for (kind, limit), x, y in zip(limits, stages, stages[1:], strict=False):
            self.builder.add(kind, [x, self.builder.codes_like(output, "limit", [limit])], y)
        return output
