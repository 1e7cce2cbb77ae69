"""The blocks of a linear layer, batch normalization and an activation."""

import numpy as np
import pytest
import tensorflow as tf

from kqat.core.errors import KqatError
from kqat.layers import ConvBnAct, DenseBnAct

X = np.random.default_rng(0).normal(0, 4, (16, 5, 5, 2)).astype(np.float32)


def test_a_block_is_linear_then_normalized_then_activated():
    block = DenseBnAct(3, activation="relu6")
    block.build(X.shape)
    block.bn.gamma.assign([5.0, 1.0, -1.0])
    z = X @ block.linear.kernel.numpy()
    z = (z - z.mean((0, 1, 2))) / np.sqrt(z.var((0, 1, 2)) + 1e-5) * [5, 1, -1]
    assert z.max() > 6
    np.testing.assert_allclose(block(X, training=True), z.clip(0, 6), atol=1e-5)


@pytest.mark.parametrize("batch_norm", [True, False])
def test_there_is_a_bias_only_without_normalization(batch_norm):
    assert ConvBnAct(4, 3, batch_norm=batch_norm).linear.use_bias is not batch_norm


def test_blocks_save_and_load(tmp_path):
    model = tf.keras.Sequential(
        [
            tf.keras.Input(X.shape[1:]),
            ConvBnAct(
                4, 3, 2, "valid", kernel_regularizer="l2", activation=tf.keras.layers.PReLU()
            ),
            DenseBnAct(3, batch_norm=False, activation="tanh"),
        ]
    )
    model.set_weights([weight + 0.1 for weight in model.get_weights()])
    model.save(tmp_path / "model.keras")
    loaded = tf.keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(X), model(X))
    assert float(loaded.losses[0]) == float(model.losses[0]) > 0


def test_an_unknown_activation():
    with pytest.raises(KqatError, match="Unknown activation 'rleu'"):
        ConvBnAct(4, 3, activation="rleu")
