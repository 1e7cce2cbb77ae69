"""Following the positions of a text through a language model's graph.

Most operators treat each position on its own. Attention mixes them, in two products. The first
gives scores with a further axis, of the *keys*. The second sums the values along that axis. The
right operand of each is what a cache must keep. In between, a mask has to hide the later keys.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kqat.formats.deployed.content import Operator, Subgraph, Tensor, for_kinds
from kqat.formats.litert.lowerings.places import Place, moved
from kqat.formats.litert.lowerings.time_rules import ELEMENTWISE, REDUCTIONS
from kqat.ir import MASKED_LOGIT


class Keys(Enum):
    """What a tensor's last axis has to do with the keys of an attention."""

    NONE = auto()
    SCORES = auto()  # it has one for each key. A cache does not know those of later tokens yet.
    MASKED = auto()  # likewise, with the later ones hidden
    WEIGHTS = auto()  # the softmax of such scores, which is 0 for the later keys


class Positions(NamedTuple):
    """Where a tensor has the positions of the text, and whether it has an axis of keys too."""

    place: Place
    keys: Keys = Keys.NONE


class Uncacheable(Exception):
    """A `layer` cannot run a token at a time. The message continues from "it"."""

    def __init__(self, layer: str, reason: str) -> None:
        super().__init__(reason)
        self.layer = layer


_LOOKS_AHEAD = (
    "looks at later tokens, or hides a token from itself. Give its attention a causal mask"
)


def _mixes(op: Operator) -> Uncacheable:
    return Uncacheable(
        op.layer,
        "mixes tokens otherwise than by causal attention. For causal convolutions and recurrent "
        "layers, export with streaming=True in place of context",
    )


def along_positions(values: np.ndarray, place: Place, length: int) -> np.ndarray:
    """Split the axis at `place` into three, of which the second has the `length` positions."""
    before, after = values.shape[: place.axis], values.shape[place.axis + 1 :]
    return values.reshape(*before, -1, length, place.inner, *after)


class PositionTracker:
    """Finds the positions in each tensor of a graph for a whole text.

    Args:
        graph: The graph.
        tokens: Its input of token ids, of shape [1, length].

    Attributes:
        found: The positions of each tensor that has them.
        caches: For each product of an attention, "k" or "v": what its right operand is.

    Raises:
        Uncacheable: If an operator needs later tokens, or earlier ones that no cache holds.
    """

    def __init__(self, graph: Subgraph, tokens: Tensor) -> None:
        self._length = tokens.shape[1]
        self.found = {tokens: Positions(Place(1))}
        self.caches: dict[Operator, str] = {}
        rules: dict[str, Callable[[Operator], Positions | None]] = {
            **for_kinds(f"{ELEMENTWISE} CONCATENATION", self._elementwise),
            **for_kinds("RESHAPE TRANSPOSE", self._rearranged),
            **for_kinds("SLICE STRIDED_SLICE TILE BROADCAST_TO PAD", self._on_other_axes),
            **for_kinds("FULLY_CONNECTED LOG_SOFTMAX L2_NORMALIZATION", self._on_last_axis),
            **for_kinds(REDUCTIONS, self._reduction),
            **for_kinds("GATHER EMBEDDING_LOOKUP", self._lookup),
            "SOFTMAX": self._softmax,
            "BATCH_MATMUL": self._product,
        }
        for op in graph.operators:
            if any(x in self.found for x in op.inputs):
                if op.kind not in rules or (result := rules[op.kind](op)) is None:
                    raise _mixes(op)
                self.found[op.outputs[0]] = result

    def _first(self, op: Operator) -> Positions | None:
        """The positions of the first operand, if no other has any."""
        has_others = any(x in self.found for x in op.inputs[1:])
        return None if has_others else self.found[op.tensors[0]]

    def _elementwise(self, op: Operator) -> Positions | None:
        rank, read = len(op.outputs[0].shape), [x for x in op.tensors[:-1] if x in self.found]
        places = {
            (place := self.found[x].place)._replace(axis=place.axis + rank - len(x.shape))
            for x in read
        }
        place, states = places.pop(), {self.found[x].keys for x in read}
        joins = op.kind == "CONCATENATION" and op.options.axis % rank == place.axis
        if places or joins or (op.kind == "CONCATENATION" and states != {Keys.NONE}):
            return None
        if states == {Keys.NONE}:
            return Positions(place)
        if op.kind == "MINIMUM" and op.tensors[1].data and self._hides_later_keys(op, place):
            return Positions(place, Keys.MASKED)
        stays_zero = op.kind == "MUL" and states <= {Keys.WEIGHTS, Keys.NONE}
        return Positions(place, Keys.WEIGHTS if stays_zero else Keys.SCORES)

    def _hides_later_keys(self, op: Operator, place: Place) -> bool:
        """Whether the limits of a mask hide the later keys from each token, and not its own."""
        y, limits = op.outputs[0], op.tensors[1].array()
        limits = limits.reshape((1,) * (len(y.shape) - limits.ndim) + limits.shape)
        if any(limits.shape[axis] != y.shape[axis] for axis in (place.axis, -1)):
            return False
        is_hidden = along_positions(limits <= MASKED_LOGIT, place, self._length)
        is_hidden = np.moveaxis(is_hidden, place.axis + 1, -2)
        hides_itself = np.diagonal(is_hidden, 0, -2, -1).any()
        return not hides_itself and bool(np.all(is_hidden | np.tri(self._length, dtype=bool)))

    def _rearranged(self, op: Operator) -> Positions | None:
        x, y, own = op.tensors[0], op.outputs[0], self._first(op)
        if own is None or (place := moved(op, own.place, self._length)) is None:
            return None
        keys = moved(op, Place(len(x.shape) - 1), x.shape[-1])
        keeps_keys = keys == Place(len(y.shape) - 1) and y.shape[-1] == x.shape[-1]
        return own._replace(place=place) if own.keys is Keys.NONE or keeps_keys else None

    def _on_other_axes(self, op: Operator) -> Positions | None:
        x, y, own = op.tensors[0], op.outputs[0], self._first(op)
        if own is None or own.keys is not Keys.NONE or len(x.shape) != len(y.shape):
            return None
        is_forward = op.kind != "STRIDED_SLICE" or op.tensors[3].array()[own.place.axis] > 0
        return own if is_forward and x.shape[own.place.axis] == y.shape[own.place.axis] else None

    def _on_last_axis(self, op: Operator) -> Positions | None:
        x, y, own = op.tensors[0], op.outputs[0], self._first(op)
        is_apart = own and own.keys is Keys.NONE and own.place.axis < len(x.shape) - 1
        return own if is_apart and x.shape[:-1] == y.shape[:-1] else None

    def _softmax(self, op: Operator) -> Positions | None:
        own = self.found[op.tensors[0]]
        if own.keys is Keys.NONE:
            return self._on_last_axis(op)
        if own.keys is not Keys.MASKED:
            raise Uncacheable(op.layer, _LOOKS_AHEAD)
        return own._replace(keys=Keys.WEIGHTS)

    def _reduction(self, op: Operator) -> Positions | None:
        x, y, own = op.tensors[0], op.outputs[0], self._first(op)
        axes = op.tensors[1].array().ravel() % len(x.shape)
        if own is None or own.keys is not Keys.NONE or own.place.axis in axes:
            return None
        gone = 0 if len(y.shape) == len(x.shape) else int(np.sum(axes < own.place.axis))
        return Positions(own.place._replace(axis=own.place.axis - gone))

    def _lookup(self, op: Operator) -> Positions | None:
        if op.kind == "EMBEDDING_LOOKUP":
            return self._first(op)
        (table, ids), axis = op.tensors[:2], op.options.axis
        if op.options.batchDims or (table in self.found and ids in self.found):
            return None
        own = self.found.get(ids) or self.found[table]
        if ids in self.found:
            return Positions(own.place._replace(axis=own.place.axis + axis))
        if own.keys is not Keys.NONE or own.place.axis == axis:
            return None
        added = (len(ids.shape) - 1) * (own.place.axis > axis)
        return Positions(own.place._replace(axis=own.place.axis + added))

    def _product(self, op: Operator) -> Positions | None:
        (a, b), rank = op.tensors[:2], len(op.outputs[0].shape)
        left, right = self.found.get(a), self.found.get(b)
        rows = len(a.shape) - (1 if op.options.adjX else 2)
        if left is None or len(a.shape) != rank or left.place.axis > rank - 2:
            return None
        if right is None:
            is_apart = left.keys is Keys.NONE and b.shape[:-2] in ((), (1,) * (rank - 2))
            return left if is_apart and not op.options.adjX else None
        columns = len(b.shape) - (2 if op.options.adjY else 1)
        is_whole = (
            right == Positions(Place(right.place.axis)) and right.place.axis >= len(b.shape) - 2
        )
        if not is_whole or b.shape[right.place.axis] != self._length or op.options.adjX:
            return None
        if right.place.axis == columns and left.keys is Keys.NONE and left.place.axis == rows:
            self.caches[op] = "k"
            return Positions(left.place, Keys.SCORES)
        if right.place.axis != columns and left.keys is Keys.WEIGHTS:
            self.caches[op] = "v"
            return Positions(left.place)
        return None
