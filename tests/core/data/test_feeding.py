"""Data that never ends by itself is read for one epoch."""

import tf_keras
from support import classifier, images, labels, same, state

import kqat


def test_an_image_generator_is_read_for_one_epoch():
    x, model = images(64), classifier(tf_keras)
    flow = tf_keras.preprocessing.image.ImageDataGenerator().flow(x, labels(64), shuffle=False)
    expected = kqat.quantize_model(model, calibration_data=x)
    assert same(state(kqat.quantize_model(model, calibration_data=flow)), state(expected))
    assert kqat.compare(model, expected, flow).examples == 64
