import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file

from kqat.applications import LeNet5, MobileNetV2, ResNet50
from kqat.applications.timm_weights import load_timm_weights
from kqat.core.errors import KqatError


def trained_parameters(model):
    return sum(int(np.prod(weight.shape)) for weight in model.trainable_weights)


def test_resnet50_is_version_1_5():
    model = ResNet50()
    assert trained_parameters(model) == 25_557_032  # as torchvision's and timm's
    strides = [model.get_layer(f"layer2_0_conv{n}").strides for n in (1, 2, 3)]
    assert strides == [(1, 1), (2, 2), (1, 1)]
    assert model.get_layer("layer2_0_conv2_pad").padding == ((1, 1), (1, 1))
    assert not model.get_layer("layer4_2_bn3").gamma.numpy().any()
    assert model.get_layer("fc").kernel.numpy().std() == pytest.approx(0.01, rel=0.01)


def test_mobilenet_returns_logits():
    model = MobileNetV2((32, 32, 3))
    assert trained_parameters(model) == 3_504_872
    model.layers[-1].bias.assign(np.full(1000, -3, np.float32))
    assert (model(np.zeros((1, 32, 32, 3), np.float32)).numpy() == -3).all()


def test_lenet_loads_its_own_weights_only(tmp_path):
    model, path = LeNet5(), tmp_path / "lenet.weights.h5"
    model.save_weights(path)
    images = np.random.default_rng(0).random((2, 32, 32, 1), np.float32)
    np.testing.assert_array_equal(LeNet5(weights=path)(images), model(images))
    with pytest.raises(KqatError, match="same input shape and classes"):
        LeNet5(classes=3, weights=path)


@pytest.mark.parametrize(
    ("network", "arguments", "message"),
    [
        (LeNet5, {"input_shape": (28, 28)}, r"input_shape=\(height, width, channels\)"),
        (LeNet5, {"input_shape": (8, 8, 1)}, "at least 16x16"),
        (LeNet5, {"input_shape": (None, None, 1)}, "fixed size"),
        (LeNet5, {"weights": "imagenet"}, "no ImageNet weights"),
        (ResNet50, {"classes": 0}, "positive whole number of classes"),
        (ResNet50, {"weights": "imagnet"}, "no weights file 'imagnet'"),
        (MobileNetV2, {"input_shape": (96, 96, 1), "weights": "imagenet"}, "for 3 channels"),
    ],
)
def test_bad_arguments(network, arguments, message):
    with pytest.raises(KqatError, match=message):
        network(**arguments)


def test_a_failed_download_gives_the_way_around_it(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(KqatError, match="give that path as the weights"):
        ResNet50(weights="imagenet")


class TestTimmWeights:
    @pytest.fixture
    def stored(self, tmp_path):
        random = np.random.default_rng(0)
        shapes = {"layer1.0.conv1.weight": (4, 3, 2, 2), "fc.weight": (5, 4), "fc.bias": (5,)}
        shapes |= {
            f"bn1.{part}": (4,) for part in ("weight", "bias", "running_mean", "running_var")
        }
        tensors = {name: random.random(shape, np.float32) for name, shape in shapes.items()}
        save_file(tensors, tmp_path / "model.safetensors")
        return str(tmp_path / "model.safetensors"), tensors

    def network(self, classes, channels=3):
        layers = tf.keras.layers
        return tf.keras.Sequential(
            [
                tf.keras.Input((2, 2, channels)),
                layers.Conv2D(4, 2, use_bias=False, name="layer1_0_conv1"),
                layers.BatchNormalization(epsilon=1e-5, name="bn1"),
                layers.Flatten(),
                layers.Dense(classes, name="fc"),
            ]
        )

    def test_they_compute_what_pytorch_would(self, stored):
        path, t = stored
        load_timm_weights(model := self.network(5), path)
        images = np.random.default_rng(1).random((3, 2, 2, 3), np.float32)
        x = np.einsum("nhwc,ochw->no", images, t["layer1.0.conv1.weight"]) - t["bn1.running_mean"]
        x = x / np.sqrt(t["bn1.running_var"] + 1e-5) * t["bn1.weight"] + t["bn1.bias"]
        np.testing.assert_allclose(model(images), x @ t["fc.weight"].T + t["fc.bias"], rtol=1e-5)

    def test_only_the_head_may_differ(self, stored):
        path, tensors = stored
        load_timm_weights(model := self.network(2), path)
        np.testing.assert_array_equal(model.get_layer("bn1").beta, tensors["bn1.bias"])
        assert not model.get_layer("fc").bias.numpy().any()
        with pytest.raises(KqatError, match="for layer 'layer1_0_conv1'"):
            load_timm_weights(self.network(5, channels=1), path)

    def test_a_truncated_file_is_named(self, stored):
        with open(stored[0], "r+b") as file:
            file.truncate(100)
        with pytest.raises(KqatError, match=r"model\.safetensors' is not a whole"):
            load_timm_weights(self.network(5), stored[0])
