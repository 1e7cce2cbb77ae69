"""Writing a language model's graph again, for one token and for a run of tokens.

Each operator keeps its weights, and gets shorter tensors. A constant that varies with the position
is read at `input_pos`. The right operand of each product of an attention is written into a cache,
which the product then reads whole. `positions.py` says which those are.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kqat.core import KqatError
from kqat.formats.deployed.content import Decoding, Operator, Signature, Subgraph, Tensor
from kqat.formats.deployed.decoding import float_layers_hint
from kqat.formats.litert.decoding.positions import (
    Keys,
    Positions,
    PositionTracker,
    Uncacheable,
    along_positions,
)
from kqat.formats.litert.lowerings.builder import Builder, Producers
from kqat.formats.litert.lowerings.places import Place, squeezed_constant
from kqat.formats.litert.lowerings.time_rules import ELEMENTWISE
from kqat.layers import Replay

# These names are those of LiteRT's own tools for language models.
DECODE, PREFILL = "decode", "prefill_{}"
TOKENS, INPUT_POS, CACHE, LOGITS = "tokens", "input_pos", "kv_cache_{}_{}", "logits"
PREFILL_TOKENS = 64


class Part(NamedTuple):
    """The `tensor` that holds one call's share of a whole text's tensor, with its `positions`."""

    tensor: Tensor
    positions: Positions


def add_signatures(b: Builder, replay: Replay, decoding: Decoding) -> dict[str, dict[Tensor, Part]]:
    """Replace a file's graph for a whole text by its two signatures.

    Args:
        b: Holds the file.
        replay: The model, to name its layers in an error.
        decoding: How the file is to take a text.

    Returns:
        For each signature, the part of each of the whole text's tensors that a call computes.

    Raises:
        KqatError: If a layer cannot run a token at a time.
    """
    file, whole = b.file, b.file.main
    b.rewrite(_put_queries_first)
    b.rewrite(_keep_channels_last)
    whole.prune()
    tokens, (logits,) = whole.inputs[decoding.language.tokens], whole.outputs
    try:
        tracker = PositionTracker(whole, tokens)
    except Uncacheable as fault:
        name = next((x.origin for x in replay.calls if x.name == fault.layer), fault.layer)
        raise KqatError(
            f"Layer '{name}' cannot run one token at a time: it {fault}.{float_layers_hint(replay)}"
        ) from None
    if decoding.language.gives_probabilities:
        logits = next(op for op in reversed(whole.operators) if op.kind == "SOFTMAX").tensors[0]

    count = min(PREFILL_TOKENS, decoding.length)
    decode, prefill = (_Call(b, tracker, whole, tokens, n) for n in (1, count))
    decode.add_logits(logits)
    file.subgraphs, file.decoding = [decode.graph, prefill.graph], decoding
    file.signature, file.input_names, file.output_names = decode.signature(DECODE)
    file.further_signatures = {1: prefill.signature(PREFILL.format(count))}
    return {DECODE: decode.parts, PREFILL.format(count): prefill.parts}


def _put_queries_first(b: Builder, op: Operator, producers: Producers) -> bool:
    """Turn a product that is transposed afterwards into the product of the swapped operands."""
    product, rank = producers.get(op.tensors[0]), len(op.outputs[0].shape)
    swap = [*range(rank - 2), rank - 1, rank - 2]
    is_swap = op.kind == "TRANSPOSE" and op.tensors[1].array().tolist() == swap
    if not (is_swap and product and product.kind == "BATCH_MATMUL") or product.options.adjX:
        return False
    right, left = product.tensors[:2]
    left = left if product.options.adjY else b.transposed(left, swap)
    b.add_like(product, [left, right], op.outputs[0], adjY=True)
    return True


def _keep_channels_last(b: Builder, op: Operator, producers: Producers) -> bool:
    """Let a product transpose its own right operand, if that would lose its last axis otherwise.

    A cache is then [..., positions, channels], from which LiteRT-LM reads the context.
    """
    moving = producers.get(op.tensors[1]) if op.kind == "BATCH_MATMUL" else None
    if moving is None or moving.kind != "TRANSPOSE":
        return False
    *leading, rows, columns = moving.tensors[1].array().tolist()
    if rows != len(leading) + 1:
        return False
    right = b.transposed(moving.tensors[0], [*leading, columns, rows])
    b.add_like(op, [op.tensors[0], right], op.outputs[0], adjY=not op.options.adjY)
    return True


class _Call:
    """The graph of one signature, which takes `count` consecutive tokens.

    Attributes:
        graph: Its inputs are the tokens, their positions and the caches. So far its outputs are
            the caches.
        parts: The part of each of the whole text's tensors that it computes.
    """

    def __init__(
        self, b: Builder, tracker: PositionTracker, whole: Subgraph, tokens: Tensor, count: int
    ) -> None:
        self._b, self._count, self._length = b, count, tokens.shape[1]
        self._suffix = f"@{count}" if count > 1 else ""
        self.parts = {x: Part(self._shortened(x, at), at) for x, at in tracker.found.items()}
        ids = Tensor(TOKENS + self._suffix, (1, count), "int32")
        self._input_pos = Tensor(INPUT_POS + self._suffix, (count,), "int32")
        self.graph = Subgraph([ids, self._input_pos])
        self._caches = Counter[str]()
        self._made: dict[tuple[object, ...], Tensor] = {}  # what all the layers share
        with b.inside(self.graph):
            b.layer = TOKENS
            own = self.parts[tokens].tensor
            ids = ids if own.dtype == ids.dtype else b.add("CAST", [ids], own)
            self.parts[tokens] = self.parts[tokens]._replace(tensor=ids)
            for op in whole.operators:
                b.layer = op.layer
                self._add(op, tracker.caches.get(op))

    def add_logits(self, logits: Tensor) -> None:
        part = self.parts[logits].tensor
        with self._b.inside(self.graph):
            self._b.layer = LOGITS
            output = replace(part, name=LOGITS, shape=(1, 1, part.shape[-1]))
            self.graph.outputs.append(self._b.reshape(part, output))

    def signature(self, name: str) -> Signature:
        """Name the ports. A cache has one name as an input and as an output."""
        inputs = [x.name.removesuffix(self._suffix) for x in self.graph.inputs]
        return Signature(name, inputs, [*inputs[2:], LOGITS][: len(self.graph.outputs)])

    def _shortened(self, x: Tensor, at: Positions) -> Tensor:
        shape = list(x.shape)
        shape[at.place.axis] = shape[at.place.axis] // self._length * self._count
        return replace(x, name=x.name + self._suffix, shape=tuple(shape))

    def _add(self, op: Operator, cache: str | None) -> None:
        if op.outputs[0] not in self.parts:
            self.graph.operators.append(replace(op))
            return
        y, at = self.parts[op.outputs[0]]
        inputs = [self.parts[x].tensor if x in self.parts else x for x in op.inputs]
        if cache is not None:
            inputs[1] = self._cached(op.tensors[1], cache)
        elif (broadcasts := op.kind in ELEMENTWISE.split()) or op.kind == "CONCATENATION":
            for index, x in enumerate(op.tensors[:-1]):
                if x not in self.parts:
                    inputs[index] = self._at_positions(x, at, len(y.shape), broadcasts)
        elif op.kind in ("RESHAPE", "BROADCAST_TO"):
            inputs[1] = op.tensors[1].with_values(np.array(y.shape))
        elif op.kind in ("SLICE", "STRIDED_SLICE"):
            ends = op.tensors[2].array().copy()
            ends[at.place.axis] = y.shape[at.place.axis]
            inputs[2] = op.tensors[2].with_values(ends)
        self.graph.operators.append(replace(op, inputs=inputs, outputs=[y]))

    def _cached(self, x: Tensor, kind: str) -> Tensor:
        """Write this call's part of `x` into a new cache, and return the cache with it."""
        b, (new, at) = self._b, self.parts[x]
        name = CACHE.format(kind, self._caches[kind]) + self._suffix
        self._caches[kind] += 1
        if (key := ("start", len(x.shape), at.place.axis)) not in self._made:
            first = b.slice(self._input_pos, [0], Tensor(b.name("first"), (1,), "int32"))
            axis = b.constant("axis", np.arange(len(x.shape)) == at.place.axis)
            self._made[key] = b.add("MUL", [first, axis], b.like(axis, "start"))
        self.graph.inputs.append(before := replace(x, name=name))
        after = b.add("DYNAMIC_UPDATE_SLICE", [before, new, self._made[key]], b.like(x, "cache"))
        self.graph.outputs.append(after)
        return after

    def _at_positions(self, x: Tensor, at: Positions, rank: int, broadcasts: bool) -> Tensor:
        """Read an operand that is the same for every text at this call's positions.

        `at` has the positions of the operator's result, which has `rank` axes.
        """
        place = at.place._replace(axis=at.place.axis - rank + len(x.shape))
        if place.axis < 0 or x.shape[place.axis] == 1:
            return x
        key = (x.data or x, x.dtype, x.shape, place, at.keys is Keys.NONE, broadcasts)
        if key not in self._made:
            self._made[key] = self._read(x, place, at.keys is not Keys.NONE, broadcasts)
        return self._made[key]

    def _read(self, x: Tensor, place: Place, has_keys: bool, broadcasts: bool) -> Tensor:
        b, axis = self._b, place.axis
        if x.data is not None and broadcasts:
            x = x.with_values(squeezed_constant(x.array()))
            if x.shape[axis] == 1:
                return x
        result = b.resized(x, "at_positions", {axis: x.shape[axis] // self._length * self._count})
        is_square = has_keys and x.shape[axis:] == (self._length, self._length)
        if x.data and is_square and (by_distance := _by_distance(x.array())) is not None:
            table = x.with_values(by_distance)
            return b.add("GATHER", [table, self._distances()], result, axis=axis)
        shape = along_positions(np.broadcast_to(0, x.shape), place, self._length).shape
        merged = (*shape[: axis + 2], int(np.prod(shape[axis + 2 :])))
        table = b.reshaped(x, (int(np.prod(merged[:-2])), *merged[-2:]))
        rows = b.resized(table, "rows", {1: self._count})
        return b.reshape(b.add("GATHER", [table, self._input_pos], rows, axis=1), result)

    def _distances(self) -> Tensor:
        """Index a table of `_by_distance`, for each of this call's tokens and each key."""
        b = self._b
        if (key := ("distances",)) not in self._made:
            column = b.reshaped(self._input_pos, (self._count, 1))
            offsets = b.constant("offsets", np.arange(self._length)[::-1])
            result = b.resized(column, "distances", {1: self._length})
            self._made[key] = b.add("ADD", [column, offsets], result)
        return self._made[key]


def _by_distance(values: np.ndarray) -> np.ndarray | None:
    """Shorten a table [..., tokens, keys] whose entries depend only on how far apart those are.

    Causal masks and sliding windows do. So their size follows the context, and not its square.

    Returns:
        The entry for each distance, from the farthest later key to the farthest earlier one. None
        if the table is not of that kind.
    """
    if not np.array_equal(values[..., 1:, 1:], values[..., :-1, :-1]):
        return None
    return np.concatenate([values[..., 0, :0:-1], values[..., :, 0]], -1)
