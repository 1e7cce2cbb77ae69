"""The widths and granularities that each kernel may have, and the best choice within a size limit.

Choosing one format for each layer, with the least noise in a given number of bytes, is a knapsack
problem. An integer program solves it, on the noise that `weight_noise.py` predicts.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

from kqat.convert.passes.choices import Choice, can_have_blocks
from kqat.convert.passes.embeddings import is_embedding, with_tied_tables
from kqat.core.cost_model import dynamic_product_time
from kqat.core.numerics.grid import NARROW
from kqat.core.numerics.integer_program import IntegerProgram
from kqat.core.targets import KernelDescription
from kqat.core.tensor_format import Granularity, TensorFormat
from kqat.ir import Node
from kqat.layers import LayerCall, QuantizedLinear
from kqat.search.dataflow import Dataflow

_SCALE_BYTES = 8  # of each channel: its kernel's scale and its bias's
_ZERO_POINT_BYTES = 8  # all the kernels with as many channels share one list of these
_FINEST_FIRST = (Granularity.CHANNEL, Granularity.TENSOR)
_UNPACKING_BYTES = 1500  # the operators and constants that a narrow table needs
_SCALES_TENSOR_BYTES = 250  # the entries of the constant that holds the scales of blocks
_BLOCK_SIZES = (32, 64, 128)
NARROW_TABLE_BITS = 4  # the one width below 8 that an embedding table can have

WeightFormats = dict[Any, TensorFormat]  # a format for each layer with weights


class FormatOptions:
    """The formats that the user and the target leave open to each kernel and embedding table.

    Args:
        flow: The model.
        widened: The calls that will have 16-bit activations, besides those that have them now. That
            matters because some targets store a kernel differently then.
    """

    def __init__(self, flow: Dataflow, widened: Collection[LayerCall] = ()) -> None:
        self._target = flow.target
        tied = with_tied_tables(flow.choices, list(filter(is_embedding, flow.nodes.values())))
        by_layer: dict[Any, list[LayerCall]] = defaultdict(list)
        for call, node in flow.nodes.items():
            is_kernel = isinstance(call.layer, QuantizedLinear) and not call.layer.custom
            is_tied = is_embedding(node) and tied[node].kernel_quantizer.is_table
            if is_kernel or (is_embedding(node) and not (call.site.table_bits or is_tied)):
                by_layer[call.layer].append(call)
        self._calls = by_layer
        # By layer, the bytes of each of its formats, the finest first.
        self._bytes: dict[Any, dict[TensorFormat, int]] = {}
        for layer, calls in by_layer.items():
            node = flow.nodes[calls[0]]
            is_wide = any(call in widened or flow.is_wide(call) for call in calls)
            if calls[0].site.is_float:
                self._bytes[layer] = self._when_dynamic(layer, node, flow.choices[node])
            elif isinstance(layer, QuantizedLinear):
                self._bytes[layer] = self._for_kernel(layer, node, flow.choices[node], is_wide)
            else:
                self._bytes[layer] = self._for_table(node, flow.choices[node])
        self._channels = {
            layer: _channels(layer, flow.nodes[x[0]]) for layer, x in by_layer.items()
        }

    def _for_kernel(
        self, layer: QuantizedLinear, node: Node, choice: Choice, is_wide: bool
    ) -> dict[TensorFormat, int]:
        """The bytes of each format that the target runs, if it saves any over a wider one."""
        own, is_open = layer.kernel_format, not choice.has_dictated_kernel_quantizer
        is_open &= layer.linear.kind != "scale"
        channels = layer.sites[0].shape[-1] or 1
        widths = self._target.widths if is_open and not choice.has_chosen_bits else (own.bits,)
        is_free = is_open and not choice.has_chosen_granularity and channels > 1
        if own.is_table:  # it stays in a form that its embedding has too
            is_free, widths = False, tuple(x for x in widths if x in (own.bits, NARROW_TABLE_BITS))
        found: dict[TensorFormat, int] = {}
        granularities = _FINEST_FIRST if is_free else (own.granularity,)
        for form in (own.resized(bits, x) for bits in widths for x in granularities):
            kernel = layer.describe_kernel(node.inputs[0].shape[-1], form, is_wide)
            size = self._target.storage(kernel).bytes_for(kernel.size)
            size += _SCALE_BYTES * channels if kernel.format.per_channel else 0
            saves = all(size < n for x, n in found.items() if x.per_channel == form.per_channel)
            if self._target.runs(kernel) and saves:
                found[form] = size
        # If the target runs none, the file's check says why.
        return found or {own: layer.kernel_shape.num_elements()}

    def _for_table(self, node: Node, choice: Choice) -> dict[TensorFormat, int]:
        """The bytes of an embedding table as it is, and at 4 bits if allowed and smaller."""
        own, (rows, width) = choice.kernel_quantizer.format, node.inputs[0].shape
        assert rows and width
        found = {own: rows * width}
        narrow = rows * (width // 2 + 1) + _UNPACKING_BYTES
        is_open = own.per_channel and not choice.has_chosen_bits and width % 2 == 0
        if is_open and narrow < rows * width:
            found[own.resized(NARROW_TABLE_BITS, own.granularity)] = narrow
        return found

    def _when_dynamic(self, layer: Any, node: Node, choice: Choice) -> dict[TensorFormat, int]:
        """The bytes of each format that a dynamic kernel or table may have."""
        is_kernel = isinstance(layer, QuantizedLinear)
        own = layer.kernel_format if is_kernel else layer.sites[0].table_format
        if own is None or (is_kernel and layer.linear.kind != "dense"):
            return {own or choice.kernel_quantizer.format: 0}
        inputs, channels = layer.kernel_shape if is_kernel else node.inputs[0].shape[::-1]
        assert inputs and channels
        is_open = not choice.has_dictated_kernel_quantizer and own.per_channel
        widths = self._target.widths if is_open and not choice.has_chosen_bits else (own.bits,)
        sizes: list[int | None] = [own.block_size]
        if is_open and not choice.has_chosen_granularity:
            sizes = [*(size for size in _BLOCK_SIZES if can_have_blocks(node, size)), None]
        whole = Granularity.ROW if own.is_table else Granularity.CHANNEL
        found: dict[TensorFormat, int] = {}
        for bits, size in itertools.product(widths, sizes):
            if size and bits != NARROW_TABLE_BITS and size != own.block_size:
                continue  # XNNPACK has blocks only at 4 bits
            if own.is_table and bits < NARROW_TABLE_BITS:
                continue
            form = own.resized(bits, Granularity.BLOCK if size else whole, size) if is_open else own
            if bits < own.bits:  # with so few codes, the lowest is worth having
                form = replace(form, narrow=False)
            kernel = KernelDescription("dense", inputs * channels, form, False, inputs)
            scale_bytes = 2 * inputs // size if size else 4  # of each channel
            found[form] = (
                self._target.storage(kernel).bytes_for(kernel.size)
                + scale_bytes * channels
                + _SCALES_TENSOR_BYTES * bool(size)
            )
        finest = next(iter(found))
        return {
            form: size for form, size in found.items() if form is finest or size < found[finest]
        }

    def formats(self, layer: Any) -> set[TensorFormat]:
        """The formats that a layer's weights may have, at either width of its activations."""
        own = next(iter(self._bytes[layer]))
        if layer.sites[0].is_float:
            return set(self._bytes[layer])
        open_to_any = (own.resized(bits, x) for bits in self._target.widths for x in _FINEST_FIRST)
        return {*self._bytes[layer], *open_to_any}

    def times(self, rows: Callable[[LayerCall], float]) -> dict[tuple[Any, TensorFormat], float]:
        """Estimate the time of each dynamic Dense in each format. `rows` counts a call's rows."""
        found = {}
        for layer, calls in self._calls.items():
            for form in self._bytes[layer] if calls[0].site.row_axes == 1 else ():
                kernel = layer.describe_kernel(None, form, False)
                bits = self._target.storage(kernel).bits
                each = sum(dynamic_product_time(bits, form.block_size, rows(x)) for x in calls)
                found[layer, form] = each * kernel.size
        return found

    @property
    def undecided(self) -> set[Any]:
        """The layers that have more than one format to choose from."""
        return {layer for layer, sizes in self._bytes.items() if len(sizes) > 1}

    @property
    def finest(self) -> WeightFormats:
        """The most accurate format of each layer."""
        return {layer: next(iter(sizes)) for layer, sizes in self._bytes.items()}

    @property
    def narrow(self) -> WeightFormats:
        """The most accurate format below 8 bits, of each kernel that has one and is no table."""
        pairs = [(layer, form) for layer, sizes in self._bytes.items() for form in sizes]
        return {x: form for x, form in reversed(pairs) if form.bits < NARROW and not form.is_table}

    @property
    def smallest(self) -> WeightFormats:
        """The format of each layer that takes the fewest bytes."""
        return {layer: min(sizes, key=sizes.__getitem__) for layer, sizes in self._bytes.items()}

    def bytes_of(self, formats: WeightFormats) -> int:
        """The part of the file's size that depends on the formats."""
        lists = {self._zero_points(*pair) for pair in formats.items()}
        sizes = (self._bytes[layer][form] for layer, form in formats.items())
        return sum(sizes) + _ZERO_POINT_BYTES * sum(lists)

    def _zero_points(self, layer: Any, form: TensorFormat) -> int:
        """The length of the weights' list of zero points, or 0 if they have no list."""
        return self._channels[layer] if form.per_channel and not form.block_size else 0

    def best_within(
        self, room: float, noise: Mapping[tuple[Any, TensorFormat], float]
    ) -> WeightFormats:
        """The least noisy formats whose `bytes_of` is at most `room`, or else the smallest ones.

        `noise` is by layer and format. A pair that it lacks counts as 0.
        """
        if self.bytes_of(self.finest) <= room:
            return self.finest
        if self.bytes_of(self.smallest) >= room:
            return self.smallest
        program = IntegerProgram()
        sizes: dict[Hashable, float] = {}
        for layer, options in self._bytes.items():
            for form, size in options.items():
                channels = self._zero_points(layer, form)
                sizes |= {(layer, form): size, channels: _ZERO_POINT_BYTES * channels}
                program.add((layer, form))
                program.add(channels)
                program.at_most({(layer, form): 1, channels: -1}, 0)
            program.exactly_one([(layer, form) for form in options])
        program.at_most(sizes, math.floor(room))
        # The solver's tolerances are absolute, so the least possible total is brought to 1,000.
        least = sum(noise.get(pair, 0.0) for pair in self.finest.items())
        unit = max(least, 1e-9 * sum(noise.values()), 1e-30) / 1e3
        ones = program.solve({pair: value / unit for pair, value in noise.items()}, presolve=False)
        pairs = ((layer, form) for layer, forms in self._bytes.items() for form in forms)
        return dict(pair for pair in pairs if pair in ones)


def _channels(layer: Any, node: Node) -> int:
    """How many scales a kernel or a dynamic table has, if it has one for each channel or row."""
    if isinstance(layer, QuantizedLinear):
        return layer.sites[0].shape[-1] or 0
    return (node.inputs[0].shape[0] or 0) if layer.sites[0].is_float else 0
