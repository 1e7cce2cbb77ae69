"""Small versions of the reference runs, on the bundled sample."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import slow
from training.datasets import cifar_bytes
from training.launch import as_json, command, sample, train

import kqat
from kqat.layers import ConvBnAct, DenseBnAct
from kqat.training.evaluation import accuracy, keras_predictor
from kqat.training.model_files import load_model
from kqat.training.record import read_record


@pytest.fixture
def short_resnet(monkeypatch):
    """ResNet50 with its stem and one narrow block of two stages."""
    monkeypatch.setattr("kqat.applications.resnet._STAGES", ((8, 1), (16, 1)))


@slow
def test_resnet_from_scratch(tmp_path, short_resnet):
    flags = ("--dataset", "sample", "--image-size", 32, "--max-steps", 20, "--eval-examples", 32)
    status, printed, _ = command(
        "train", "--recipe", "resnet50-cifar10", "--out", tmp_path, *flags, "--traceback"
    )
    assert status == 0
    steps = [line.split() for line in printed.splitlines() if "  step " in line]
    losses, rates = ([float(words[index]) for words in steps] for index in (5, -1))
    np.testing.assert_allclose(rates, 0.0025 * (1 + np.cos(np.arange(20) / 46 * np.pi)), rtol=5e-3)
    mean_loss = read_record(tmp_path / "run.json").results["training"]["qat"]["mean_loss"]
    assert mean_loss == pytest.approx(np.mean(losses), abs=1e-4)
    assert mean_loss < 2.60
    assert max(losses[-5:]) < min(losses[:5])


@slow
def test_resnet_on_binary_batches_then_evaluated_from_its_checkpoint(tmp_path, short_resnet):
    images, labels = sample(30)
    images = np.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)]).repeat(3, axis=-1)
    for name in ("cifar-10-batches-bin/data_batch_1.bin", "cifar-10-verify-bin/test_batch.bin"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(cifar_bytes(images, labels))
    flags = ("--dataset", tmp_path, "--image-size", 32, "--epochs", 6, "--formats", "pb")
    results = train(tmp_path / "run", "--recipe", "resnet50-parallel", *flags)
    checkpoints = sorted((tmp_path / "run/checkpoints").iterdir())
    assert [int(path.stem[4:]) for path in checkpoints] == [0, 5 * 7, 6 * 7]
    assert as_json("evaluate", checkpoints[-1]).items() >= results["accuracy"]["qat"].items()


@slow
def test_lenet_under_float16_through_fit_and_by_hand(tmp_path):
    results = train(tmp_path, "--recipe", "lenet-mixed", "--dataset", "sample")
    least = results["accuracy"]["float"]["top1"] - 0.01
    assert results["accuracy"]["tflite"]["top1"] > least > 0.6
    assert kqat.TFLiteModel(tmp_path / "model.tflite").input_shapes[0][0] is None

    images, labels = sample(6000)
    data = tf.data.Dataset.from_tensor_slices((images / np.float32(255), labels)).batch(32)
    model = load_model(tmp_path / "float.keras")
    assert model.get_layer("conv1").compute_dtype == "float16"
    q = kqat.quantize_model(model)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(1e-3), 500.0)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(y, q(x, training=True))
            loss = optimizer.scale_loss(tf.reduce_mean(tf.cast(losses, tf.float32)))
        optimizer.apply(tape.gradient(loss, q.trainable_weights), q.trainable_weights)

    for batch in data.take(30):
        step(*batch)
    assert optimizer.inner_optimizer.iterations.numpy() == 30

    fitted = kqat.quantize_model(model)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(1e-3), 500.0)
    fitted.compile(optimizer, "sparse_categorical_crossentropy")
    fitted.fit(data.take(30), shuffle=False, verbose=0)

    test = data.skip(80).take(100)
    least = accuracy(keras_predictor(model), test)["top1"] - 0.01
    for trained in (q, fitted):
        kqat.export(trained, tmp_path / "own.tflite", batch_size=None)
        file = kqat.TFLiteModel(tmp_path / "own.tflite")
        assert accuracy(file.predict, test)["top1"] > least


class SubclassedLeNet5(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.conv1 = ConvBnAct(6, 5, padding="valid", activation="relu")
        self.conv2 = ConvBnAct(16, 5, padding="valid", batch_norm=False, activation="relu")
        self.pool = tf.keras.layers.MaxPooling2D(2)
        self.flatten = tf.keras.layers.Flatten()
        self.dense1 = DenseBnAct(120, batch_norm=False, activation="relu")
        self.dense2 = DenseBnAct(84, batch_norm=False, activation="relu")
        self.dense3 = DenseBnAct(10, batch_norm=False)

    def call(self, x):
        x = self.pool(self.conv2(self.pool(self.conv1(x))))
        return self.dense3(self.dense2(self.dense1(self.flatten(x))))


def short_mobilenet():
    """MobileNetV2 up to its first residual sum, and its head's kinds of layer."""
    whole = kqat.applications.MobileNetV2()
    features = tf.keras.layers.GlobalAveragePooling2D()(whole.get_layer("block_2_add").output)
    return tf.keras.Model(whole.input, tf.keras.layers.Dense(1000)(features))


@pytest.mark.parametrize(
    ("network", "shape", "per_channel", "kernels"),
    [
        (SubclassedLeNet5, (32, 32, 1), True, 5),
        (kqat.applications.LeNet5, (32, 32, 1), True, 5),
        (short_mobilenet, (224, 224, 3), True, 10),
        pytest.param(short_mobilenet, (224, 224, 3), False, 10, marks=slow),
    ],
)
def test_frozen_graph_without_training(tmp_path, network, shape, per_channel, kernels):
    tf.keras.utils.set_random_seed(0)
    model, ones = network(), np.ones((1, *shape), np.float32)
    model(ones)
    q = kqat.quantize_model(
        model,
        calibration_data=ones,
        bn_fold=True,
        per_channel=[per_channel, False],
        symmetric=[True, False],
    )
    kqat.export(q, tmp_path / "quant.pb")

    graph = tf.compat.v1.GraphDef.FromString((tmp_path / "quant.pb").read_bytes())
    operators = [node.op for node in graph.node]
    assert sum(map(operators.count, ("Conv2D", "DepthwiseConv2dNative", "MatMul"))) == kernels
    assert ("FakeQuantWithMinMaxVarsPerChannel" in operators) == per_channel
    assert not [op for op in operators if "BatchNorm" in op or "Variable" in op or op == "Rsqrt"]
    (source,) = (f"{node.name}:0" for node in graph.node if node.op == "Placeholder")
    frozen = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph, name=""), [])
    outputs = frozen.prune(source, f"{q.output_names[0]}:0")(tf.constant(ones))
    np.testing.assert_array_equal(outputs, q(ones))
