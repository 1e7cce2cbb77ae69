"""A quantized model's variables have the paths of the float model's, and no two have the same."""

import keras
import numpy as np
import tf_keras
from support import chain, graph, images, state

import kqat
from kqat.core import compat

X = images(16, (6,))


def paths(variables):
    return [compat.path_of(variable) for variable in variables]


def with_every_kind_of_layer(K):
    L = K.layers
    shared = L.Dense(6, name="shared")
    towers = [graph(K, L.Dense(6, name="twin"), (6,)) for _ in range(2)]

    def body(x):
        x = L.BatchNormalization(name="bn")(shared(shared(x)))
        x = L.Reshape((2, 6))(L.Concatenate()([tower(x) for tower in towers]))
        x = L.MultiHeadAttention(1, 4, name="attention")(x, x)
        return L.Dense(3, "softmax", name="head")(L.Dense(4, name="kept")(L.GRU(4)(x)))

    return graph(K, body, (6,))


def test_paths_are_the_float_model_s_and_unique_also_after_reloading(K, tmp_path):
    model = with_every_kind_of_layer(K)
    q = kqat.quantize_model(model, bits=(4, 4), rules=[kqat.Rule("kept", skip=True)])
    assert len(set(paths(q.variables))) == len(q.variables)
    assert set(paths(model.weights)) <= set(paths(q.weights))
    ours = dict(zip(paths(q.weights), state(q), strict=True))
    np.testing.assert_array_equal(ours["shared/kernel"], model.get_layer("shared").kernel)
    q.save(tmp_path / "q.keras")
    assert paths(K.models.load_model(tmp_path / "q.keras").weights) == paths(q.weights)


def test_a_state_tree_restores_another_quantized_model():
    model = chain(keras, keras.layers.Dense(4), keras.layers.Dropout(0.1), shape=(6,))
    q, blank = kqat.quantize_model(model, calibration_data=X), kqat.quantize_model(model)
    q.compile("sgd")
    tree = q.get_state_tree()
    assert model.get_layer(index=0).name in str(tree["trainable_variables"])
    blank.set_state_tree({key: tree[key] for key in tree if "trainable" in key})
    np.testing.assert_array_equal(blank(X), q(X))


def test_weight_decay_leaves_out_a_layer_by_its_name():
    L = tf_keras.layers
    model = chain(tf_keras, L.Dense(4, name="body"), L.Dense(2, name="head"), shape=(6,))
    q, optimizer = kqat.quantize_model(model), tf_keras.optimizers.SGD(0.5, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_names=["head"])
    q.compile(optimizer, lambda y, p: 0 * p)
    q.train_on_batch(X, X[:, :2])
    for name, factor in (("body", 0.5), ("head", 1.0)):
        np.testing.assert_array_equal(
            q.get_layer(name).kernel, factor * model.get_layer(name).kernel
        )
