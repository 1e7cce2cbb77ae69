"""Each pass of the conversion, on small graphs that are written out by hand."""

import dataclasses

import keras
import numpy as np
import pytest

from kqat import KqatError
from kqat.convert.passes.choices import Annotator
from kqat.convert.passes.fuse import fuse
from kqat.convert.passes.heads import unround_heads
from kqat.convert.passes.placement import place_grids
from kqat.convert.passes.simplify import simplify
from kqat.convert.passes.support import check_supported
from kqat.core.numerics.linear import Linear
from kqat.ir.inlining import compile_program
from kqat.ir.node import Graph, Node, computed, constant, post_order
from kqat.ir.ops import Placement
from kqat.scheme import Scheme

pytestmark = pytest.mark.quick

SHAPE = (None, 6, 6, 4)


def op(name, *operands, shape=SHAPE, dtype="float32", **attrs):
    inputs = [x if isinstance(x, Node) else constant(x) for x in operands]
    return Node(name, inputs, shape, dtype, attrs)


@pytest.fixture
def x():
    return Node("Input", [], SHAPE)


def conv(x, size=1, shape=SHAPE):
    linear = dataclasses.asdict(Linear("conv", (1, 1), (1, 1)))
    return op("Linear", x, np.ones((size, size, 4, 4)), shape=shape, **linear)


def norm(x, layer=None):
    return op("BatchNorm", x).but(payload=layer or object())


def graph_of(*outputs, losses=()):
    nodes = post_order(outputs, lambda node: node.inputs)
    return Graph([node for node in nodes if node.op == "Input"], list(outputs), list(losses))


def layers(graph):
    """The operators that would become layers."""
    return [node.op for node in graph.nodes() if not node.inline and node.op != "Input"]


def value_of(node):
    program, sources = compile_program([node], lambda _: None)
    assert not sources
    return program([], [])[0].numpy()


def fused(graph):
    return fuse(simplify(graph), lambda *_: True)


def placed(graph, **scheme):
    graph = fused(graph)
    return place_grids(graph, Annotator(Scheme(**scheme), []).choices(graph))


# The graph itself


def test_order_has_operands_first_and_no_limit_on_depth(x):
    y = x
    for _ in range(5000):
        y = op("Tanh", y)
    nodes = graph_of(y).nodes()
    assert nodes[0] is x and nodes[-1] is y and len(nodes) == 5001


def test_a_node_that_replaces_its_reader_gains_that_one_s_readers(x):
    inner = op("Tanh", x)
    idle = op("Identity", inner)
    was_alone = []

    def rule(node, alone):
        if node.op == "Sigmoid":
            was_alone.append(alone(node.inputs[0]))
        return node.inputs[0] if node.op == "Identity" else None

    graph_of(op("Sigmoid", idle), op("Elu", idle)).rewrite(rule)
    assert was_alone == [False]


# Simplify


def test_what_does_nothing_is_dropped(x):
    swap = np.int32([0, 2, 1, 3])
    y = op("Transpose", op("Transpose", op("AddV2", op("Mul", x, 1.0), 0.0), swap), swap)
    assert simplify(graph_of(y)).outputs == [x]


def test_a_neutral_constant_that_broadcasts_stays():
    scalar = Node("Input", [], ())
    assert layers(simplify(graph_of(op("Mul", scalar, [1.0], shape=(1,))))) == ["Mul"]


def test_clamps_merge_unless_the_inner_one_has_another_reader(x):
    (merged,) = simplify(graph_of(op("Minimum", op("Relu", x), 2.5))).outputs
    assert (merged.op, merged.inputs, merged.attrs) == ("Clamp", [x], {"low": 0, "high": 2.5})
    inner = op("Relu", x)
    assert layers(simplify(graph_of(op("Minimum", inner, 2.5), inner))) == ["Clamp", "Clamp"]


def test_division_and_subtraction_of_constants_become_product_and_sum(x):
    (total,) = simplify(graph_of(op("Sub", op("RealDiv", x, 4.0), 3.0))).outputs
    product = total.inputs[0]
    assert (total.op, value_of(total.inputs[1])) == ("AddV2", -3)
    assert (product.op, value_of(product.inputs[1])) == ("Mul", 0.25)


@pytest.mark.parametrize(("divisor", "expected"), [(6.0, ["HardSwish"]), (5.9, None)])
def test_an_activation_is_recognized_by_its_values(x, divisor, expected):
    y = op("RealDiv", op("Mul", x, op("Relu6", op("AddV2", x, 3.0))), divisor)
    assert layers(simplify(graph_of(y))) == (expected or ["AddV2", "Clamp", "Mul", "Mul"])


def test_a_run_without_an_integer_form_is_one_table_as_far_as_nothing_else_reads_it(x):
    assert layers(simplify(graph_of(op("Mul", x, op("Tanh", op("Softplus", x)))))) == ["Table"]
    middle = op("Softplus", x)
    assert layers(simplify(graph_of(op("Tanh", middle), middle))) == ["Table", "Tanh"]


def test_a_very_negative_filler_is_a_mask(x):
    keep = np.tri(6, 4, dtype=bool)
    assert layers(simplify(graph_of(op("SelectV2", keep, x, -1e9)))) == ["Mask"]
    assert layers(simplify(graph_of(op("SelectV2", keep, x, -5.0)))) == ["SelectV2"]


def test_a_normalization_s_factor_is_one_wide_operator(x):
    narrow = (None, 6, 6, 1)
    square = op("Square", x)
    mean = op("Mean", square, np.int32([3]), shape=narrow, keep_dims=True)
    y = op("Mul", x, op("Rsqrt", op("AddV2", mean, 1e-3, shape=narrow), shape=narrow))
    widths = [(n.op, n.bits) for n in simplify(graph_of(y)).nodes() if not n.inline]
    assert widths[1:] == [("InverseDeviation", 16), ("Mul", 16)]


# Fuse


def test_kernel_biases_norm_and_clamp_become_one_node(x):
    layer = object()
    biased = op("AddV2", op("AddV2", conv(x), [1.0, 2, 3, 4]), 10.0)
    graph = fused(graph_of(op("Relu6", norm(biased, layer))))
    (node,) = graph.outputs
    assert layers(graph) == ["Linear"] and node.payload is layer and node.clamp == (0, 6)
    np.testing.assert_array_equal(value_of(node.inputs[2]), [11, 12, 13, 14])


def kinds(graph):
    return [node.attrs["kind"] for node in graph.nodes() if node.op == "Linear"]


def test_a_norm_stays_apart_where_folding_would_change_the_model(x):
    y = conv(x)
    assert kinds(fused(graph_of(norm(y), y))) == ["conv", "scale"]
    shared = object()
    both = graph_of(norm(conv(x), shared), norm(conv(x), shared))
    assert sorted(kinds(fused(both))) == ["conv", "conv", "scale", "scale"]
    assert kinds(fuse(graph_of(norm(conv(x))), lambda *_: False)) == ["conv", "scale"]


def test_an_addend_that_varies_over_space_is_no_bias(x):
    y = op("AddV2", conv(x), np.ones((6, 1, 4)))
    assert layers(fused(graph_of(y))) == ["Linear", "AddV2"]


@pytest.mark.parametrize(("amounts", "is_same"), [([1, 1], True), ([2, 0], False)])
def test_padding_goes_into_a_convolution_only_if_it_is_what_same_adds(x, amounts, is_same):
    pad = op("Pad", x, np.int32([[0, 0], amounts, amounts, [0, 0]]), shape=(None, 8, 8, 4))
    graph = fused(graph_of(conv(pad, 3)))
    assert layers(graph) == (["Linear"] if is_same else ["Pad", "Linear"])
    assert graph.outputs[0].attrs["padding"] == ("SAME" if is_same else "VALID")


# Support


def test_each_kind_of_objection(x):
    window = {"ksize": [1, 1, 1, 2], "strides": [1] * 4, "padding": "VALID", "data_format": "NHWC"}
    sizes = Node("Input", [], (4,), "int32")
    for node, reason in [
        (op("Cumsum", x), "uses the operator Cumsum"),
        (op("Equal", x, 0.5, dtype="bool"), "Equal on real values"),
        (op("MaxPool", x, **window), "pools over channels"),
        (op("DepthToSpace", x, data_format="NCHW"), "channels_first"),
        (op("Tile", x, sizes), "sizes that depend on the data"),
    ]:
        with pytest.raises(KqatError, match=reason):
            check_supported(graph_of(node), keras.Sequential(name="net"))


# Grids


def test_a_concatenation_shares_one_grid_and_converts_a_fixed_one(x):
    y = op("ConcatV2", conv(x), conv(x), op("Tanh", x), np.int32(1))
    result = placed(graph_of(y))
    (joined,) = result.graph.outputs
    members = joined.inputs[:3]
    assert [node.op for node in members] == ["Linear", "Linear", "Quantize"]
    assert result.groups[joined].producers == members
    assert result.placements[members[2].inputs[0]] is Placement.FIXED


def test_an_operator_without_a_16_bit_kernel_runs_in_8(x):
    result = placed(graph_of(op("LogSoftmax", x)), bits=(8, 16))
    widths = [(n.op, result.groups[n].format.bits) for n in result.graph.nodes()[1:]]
    assert widths == [("Quantize", 16), ("Quantize", 8), ("LogSoftmax", 8), ("Quantize", 16)]


def test_floats_that_only_carry_ids_get_no_grid(x):
    result = placed(graph_of(op("Cast", x, dtype="int32")))
    assert layers(result.graph) == ["Cast"] and not result.groups


# Heads


def test_a_head_reaches_through_moves_but_not_through_a_kernel(x):
    p = op("Softmax", x)
    moved = op("ReverseV2", p, np.int32([1]))
    loss = computed("Log", [p], SHAPE)
    graph = unround_heads(placed(graph_of(moved, conv(p), losses=[loss]))).graph
    head, hidden = graph.outputs
    twin = head.unrounded
    assert hidden.unrounded is None and (twin.op, twin.inline) == ("ReverseV2", True)
    assert twin.inputs[0] is graph.losses[0].inputs[0]
    assert (twin.inputs[0].op, twin.inputs[0].inputs[0].op) == ("Softmax", "Quantize")
