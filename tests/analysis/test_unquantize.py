"""`to_float` gives a quantized model's weights back in a float model."""

import numpy as np
from support import calibrated, classifier, compiled, decibels, images, labels, slow_on_tf_keras

import kqat


@slow_on_tf_keras
def test_to_float_gives_the_trained_weights_in_stock_layers(K):
    q = compiled(calibrated(classifier(K)))
    q.fit(images(), labels(), verbose=0)
    model = kqat.to_float(q)
    assert all(map(kqat.core.compat.is_stock, model.layers))
    np.testing.assert_array_equal(
        model.get_layer("conv").kernel.numpy(), q.get_layer("conv").kernel.numpy()
    )
    assert decibels(model(images()), q(images())) > 30
