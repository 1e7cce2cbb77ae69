"""A `.tflite` file holds the trained numbers, at each width and for degenerate weights."""

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from model_table import MODELS
from support import (
    accepts_loss,
    assert_verified,
    calibrated,
    classifier,
    decibels,
    disturbed,
    forks_workers,
    images,
    operators,
    output_grid,
)

import kqat

pytestmark = forks_workers


def test_the_interpreter_reads_the_trained_numbers(path):
    q = calibrated(classifier(keras))
    kqat.export(q, path)
    interpreter, trained = Interpreter(str(path)), kqat.integer_weights(q)["conv"]
    tensors = {detail["name"]: detail for detail in interpreter.get_tensor_details()}
    kernel, bias = (
        interpreter.get_tensor(tensors[f"conv/{n}"]["index"]) for n in ("kernel", "bias")
    )
    np.testing.assert_array_equal(kernel, trained.kernel.transpose(3, 0, 1, 2))
    np.testing.assert_array_equal(bias, trained.bias)
    scales = tensors["conv/kernel"]["quantization_parameters"]["scales"]
    np.testing.assert_array_equal(scales, trained.scale)
    assert tensors["conv"]["quantization"] == (output_grid(q, "conv")[0], -128)


@pytest.mark.parametrize("name", ["one_dimension", "attention", "separable_and_transposed"])
@pytest.mark.parametrize("options", [{"bits": (4, 8)}, {"bits": (8, 16)}], ids=str)
@accepts_loss
def test_other_widths_with_a_free_batch(name, options, path):
    model = disturbed(MODELS[name][0](keras))
    assert_verified(calibrated(model, **options), path, batch_size=None)


@pytest.mark.parametrize(("bits", "dtype"), [(2, "int2"), (4, "int4"), (6, "int8")])
@accepts_loss
def test_narrow_weights_keep_their_grid(path, bits, dtype):
    q = calibrated(classifier(keras), rules=[kqat.Rule("head", bits=(bits, 8))])
    kernels = {t.name: t for t in assert_verified(q, path).tensors() if "kernel" in t.name}
    assert (kernels["conv/kernel"].dtype, kernels["head/kernel"].dtype) == ("int8", dtype)
    assert np.abs(kernels["head/kernel"].array()).max() == 2 ** (bits - 1) - 1
    assert len(kernels["head/kernel"].data) == 144 * 5 * int(dtype[3:]) // 8


def test_16_bit_activations(path):
    model = disturbed(MODELS["convolutions"][0](keras))
    main = assert_verified(calibrated(model, bits=(8, 16)), path)
    assert {tensor.dtype for tensor in main.tensors()} == {"int8", "int16", "int64"}
    assert decibels(model(images()), kqat.TFLiteModel(path).predict(images())) > 40


def test_per_tensor_weights_and_unfolded_bn(path):
    q = calibrated(classifier(keras), per_channel=[False, False], bn_fold=False)
    main = assert_verified(q, path)
    assert operators(path) == ["CONV_2D", "DEPTHWISE_CONV_2D", "RESHAPE", "FULLY_CONNECTED"]
    assert len(main.operators[0].inputs[1].scale) == 1


@pytest.mark.parametrize(
    "damage",
    [
        {0: 0.0},  # an all-zero kernel
        {0: 0.0, 1: 0.0, 3: -1.0, 4: 0.0},  # all-zero activations
        {2: 0.0, 3: 1.0},  # constant activations
        {2: 1e-9},  # a dead gamma
        {5: 0.0},  # zero variance
        {1: 1e7, 7: 1e9},  # huge biases
    ],
    ids=str,
)
def test_degenerate_weights_give_a_valid_file(damage, path):
    model = classifier(keras)
    weights = model.get_weights()
    model.set_weights(
        [np.full_like(w, damage[i]) if i in damage else w for i, w in enumerate(weights)]
    )
    assert_verified(calibrated(model), path)
    assert decibels(model(images()), kqat.TFLiteModel(path).predict(images())) > 28
