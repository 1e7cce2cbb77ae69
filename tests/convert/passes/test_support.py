"""What has no integer form is reported all at once."""

import pytest
import tensorflow as tf
from support import chain, mark_kerases, quick

import kqat


@mark_kerases(keras=quick)
def test_one_error_lists_every_layer_without_an_int8_form(K):
    L = K.layers
    sums = L.Lambda(lambda x: tf.cumsum(x, 1), name="sums")
    layers = [L.Conv3DTranspose(2, 1, name="volume"), L.Reshape((8, 2)), sums]
    with pytest.raises(kqat.KqatError) as error:
        kqat.quantize_model(chain(K, *layers, shape=(2, 2, 2, 1)))
    for part in (
        "'sums' (Lambda) uses the operator Cumsum",
        "'volume' (Conv3DT",
        'Rule("volume", skip=True)',
    ):
        assert part in str(error.value)
