"""kqat's uses of private names: all in `compat`, and each still where it is expected."""

import ast
import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf
import tf_keras
from support import chain

import kqat
from kqat.core.compat import tracing

pytestmark = pytest.mark.quick

PACKAGE = Path(kqat.__file__).parent
PRIVATE = re.compile(r"_[a-z]\w*|__internal__")
PRIVATE_MODULE = re.compile(r"(tensorflow\w*\.python|(tf_)?keras\.src)\b")
OF_NAMED_TUPLES = {"_replace", "_fields", "_asdict"}


def private_names(path):
    """Those that a file uses on objects other than its own."""
    tree = ast.parse(path.read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and PRIVATE.fullmatch(node.attr):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            if not is_own and node.attr not in OF_NAMED_TUPLES:
                yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            if PRIVATE.fullmatch(str(getattr(node.args[1], "value", ""))):
                yield node.args[1].value
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            modules = [getattr(node, "module", None) or alias.name for alias in node.names]
            yield from filter(PRIVATE_MODULE.match, modules)


def compiled(K):
    model = chain(K, K.layers.Dense(2, kernel_regularizer="l2"), shape=(3,))
    model.compile("sgd", "mse", metrics=["mae"])
    return model


def functional(K):
    x = K.Input((3,))
    return K.Model(x, K.layers.Dense(2)(x))


def mixed_kernel():
    return chain(tf_keras, tf_keras.layers.Dense(2, dtype="mixed_float16"), shape=(3,)).weights[0]


def mirrored_variable():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        return tf.Variable(0.0)


def both(make):
    return lambda: [make(keras), make(tf_keras)]


# For each private attribute, objects that must have it.
HOLDERS = {
    "__internal__": lambda: [tf],
    "_autocast": lambda: [keras.Variable(0.0)],
    "_callable_losses": lambda: [tf_keras.layers.Dense(1)],
    "_common_name": lambda: [mirrored_variable()],
    "_compile_metrics": lambda: [compiled(keras)],
    "_compute_loss_has_training_arg": lambda: [functional(keras)],
    "_constraint": lambda: [tf.Variable(0.0, constraint=tf.abs)],
    "_eager_losses": lambda: [tf_keras.layers.Dense(1)],
    "_flatten_layers": both(functional),
    "_functional": lambda: [compiled(keras), keras.Sequential()],
    "_get_function": lambda: [tf.Graph()],
    "_get_own_losses": lambda: [keras.layers.Dense(1)],
    "_handle_data": lambda: [tf.Variable(0.0).handle],
    "_handle_name": lambda: [tf.Variable(0.0)],
    "_inbound_nodes": both(lambda K: K.layers.Dense(1)),
    "_inputs_struct": lambda: [functional(keras)],
    "_is_graph_network": lambda: [functional(tf_keras)],
    "_keras_history": both(lambda K: K.Input((1,))),
    "_keras_logits": both(lambda K: K.activations.softmax(tf.ones((1, 2)))),
    "_keras_mask": both(lambda K: K.layers.Masking()(tf.ones((1, 2, 2)))),
    "_learning_rate": lambda: [tf_keras.optimizers.SGD()],
    "_loss_scale": lambda: [tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.SGD())],
    "_metric_obj": lambda: [tf_keras.metrics.Mean()(1.0)],
    "_metrics": both(lambda K: K.layers.Dense(1)),
    "_nested_inputs": lambda: [functional(tf_keras)],
    "_nested_outputs": lambda: [functional(tf_keras)],
    "_nodes_by_depth": both(functional),
    "_non_trainable_variables": lambda: [keras.layers.Dense(1)],
    "_non_trainable_weights": lambda: [tf_keras.layers.Dense(1)],
    "_outbound_nodes": both(lambda K: K.layers.Dense(1)),
    "_outputs_struct": lambda: [functional(keras)],
    "_path": lambda: [keras.Variable(0.0)],
    "_set_dtype_policy": lambda: [tf_keras.layers.Dense(1)],
    "_symbolic_build": lambda: [compiled(keras)],
    "_trainable_variables": lambda: [keras.layers.Dense(1)],
    "_trainable_weights": lambda: [tf_keras.layers.Dense(1)],
    "_update_input": lambda: [tf.Operation],
    "_user_metrics": lambda: [
        compiled(keras)._compile_metrics,
        compiled(tf_keras).compiled_metrics,
    ],
    "_value": lambda: [keras.Variable(0.0)],
    "_variable": lambda: [mixed_kernel()],
}


def test_none_is_used_outside_compat():
    files = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "compat"]
    assert len(files) > 100
    assert [(path.name, name) for path in files for name in private_names(path)] == []


def test_each_one_in_compat_is_checked_here():
    """A private module needs no entry: importing kqat fails if it moves."""
    used = {name for path in (PACKAGE / "core/compat").glob("*.py") for name in private_names(path)}
    assert {name for name in used if not PRIVATE_MODULE.match(name)} == set(HOLDERS)


@pytest.mark.parametrize("name", HOLDERS)
def test_it_has_not_moved(name):
    assert all(hasattr(holder, name) for holder in HOLDERS[name]())


def test_tf_keras_still_asks_a_layer_for_its_outputs_by_this_name():
    assert hasattr(tf_keras.layers.Layer, "_infer_output_signature")
    assert hasattr(tf_keras.layers.Layer, "_expects_mask_arg")


def test_tf_keras_still_keeps_regularizers_where_kqat_finds_them():
    kernel, bias = kqat.core.compat.describe_weights(compiled(tf_keras))
    assert isinstance(kernel.regularizer, tf_keras.regularizers.L2) and bias.regularizer is None


def test_tensorflow_still_marks_a_custom_gradient_as_kqat_expects():
    function = tf.function(tf.custom_gradient(lambda x: ((x * 2, x), lambda a, b: a - b)))
    graph = function.get_concrete_function(tf.TensorSpec([1])).graph
    (op,) = filter(tracing.has_custom_gradient, graph.get_operations())
    assert tracing.custom_result_count(op) == 2
