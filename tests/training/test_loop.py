"""`kqat.training.fit`, and the monitor in that and in Keras's own `fit`."""

import numpy as np
import pytest
import tensorflow as tf

from kqat.callbacks import Monitor
from kqat.core.errors import KqatError
from kqat.training import fit

TARGETS = np.float32([[1], [2], [3], [4]])
BATCHES = tf.data.Dataset.from_tensor_slices((np.ones_like(TARGETS), TARGETS)).batch(1)


def one_weight(keras):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    rate = keras.optimizers.schedules.PolynomialDecay(0.08, 8, 0.0)
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def losses_by_hand(steps):
    weight, losses = 0.0, []
    for step in range(steps):
        error = weight - TARGETS[step % 4, 0]
        losses.append(error**2)
        weight -= 0.08 * (1 - step / 8) * 2 * error
    return losses


@pytest.mark.parametrize("own_loop", [False, True], ids=["model.fit", "kqat.training.fit"])
def test_the_monitor_has_each_steps_own_loss(K, own_loop, capsys):
    model, monitor = one_weight(K), Monitor(stop_at=6)
    if own_loop:
        history = fit(model, BATCHES.repeat(), steps_per_epoch=4, epochs=3, callbacks=[monitor])
    else:
        history = model.fit(BATCHES, epochs=3, callbacks=[monitor], verbose=0)
    expected = losses_by_hand(6)
    np.testing.assert_allclose(monitor.losses, expected, rtol=1e-4)
    means = [np.mean(expected[:4]), np.mean(expected[4:])]
    np.testing.assert_allclose(history.history["loss"], means, rtol=1e-5)
    *_, last_step, last_epoch = capsys.readouterr().out.splitlines()
    assert last_step.startswith(f"epoch 2/3  step 2/4  loss {expected[5]:.4f}  mean {means[1]:.4f}")
    assert last_step.endswith("ms  rate 0.03")
    assert last_epoch.endswith(f"ms/step  mean loss {means[1]:.4f}")


def test_fit_explains_what_it_needs(K):
    model = one_weight(K)
    with pytest.raises(KqatError, match=r"Add \.repeat\(\)"):
        fit(model, BATCHES, steps_per_epoch=5)
    with pytest.raises(KqatError, match=r"takes a tf\.data\.Dataset"):
        fit(model, TARGETS, steps_per_epoch=1)
    with pytest.raises(KqatError, match="not compiled"):
        fit(K.Sequential(model.layers), BATCHES, steps_per_epoch=1)
