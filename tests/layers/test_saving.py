"""A saved model reloads whole, also from each released format."""

import importlib
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from model_table import MODELS
from support import (
    calibrated,
    classifier,
    compiled,
    data_for,
    disturbed,
    flat,
    images,
    labels,
    mark_kerases,
    quick,
    same,
    slow,
    state,
)

import kqat
from kqat.core import compat
from kqat.core.registration import SAVED_CLASSES
from kqat.layers.versioned import FORMAT_VERSION

SAVED = Path(__file__).parents[1] / "saved"


@pytest.mark.parametrize(
    "name", ["split_and_join", "shared_tower", "tied_autoencoder", "dictionaries", "preprocessing"]
)
@mark_kerases(keras=quick)
def test_every_structure_reloads(K, name, tmp_path):
    q = calibrated(disturbed(MODELS[name][0](K)))
    q.save(tmp_path / "q.keras")
    loaded, x = K.models.load_model(tmp_path / "q.keras"), data_for(q)
    np.testing.assert_array_equal(flat(loaded(x, training=False)), flat(q(x, training=False)))
    assert kqat.summary(loaded) == kqat.summary(q)


def test_training_resumes_where_it_was(K, tmp_path):
    scheme = {"freeze_bn": 2, "freeze_ranges": 3, "quant_delay": (2, 2)}
    q = compiled(kqat.quantize_model(classifier(K), **scheme), "adam")
    q.train_on_batch(images(), labels())
    q.save(tmp_path / "q.keras")
    q.save_weights(tmp_path / "q.weights.h5")
    loaded, blank = (
        K.models.load_model(tmp_path / "q.keras"),
        kqat.quantize_model(classifier(K), **scheme),
    )
    blank.load_weights(tmp_path / "q.weights.h5")
    assert same(state(blank), state(q))
    for model in (q, loaded):
        for seed in range(3):
            model.train_on_batch(images(seed=seed), labels())
    assert same(state(loaded), state(q))


IN_A_NEW_PROCESS = """
import os, sys, numpy as np
paths = sys.argv[2:]
if sys.argv[1] == "after":
    import tensorflow
sys.argv = ["kqat"]  # whatever the program is called
import kqat
import tensorflow as tf, keras, tf_keras
before = dict(os.environ)
for path in paths:
    q = (tf_keras if path.endswith("tf_keras.keras") else keras).models.load_model(path)
    known = np.load(path.replace(".keras", ".npz"))
    inputs, step = [known["pixels"], known["tokens"]], known["step"]
    np.testing.assert_allclose(q(inputs, training=False), known["outputs"], atol=1.01 * step)
    for name, weights in kqat.integer_weights(q).items():
        np.testing.assert_array_equal(weights.kernel, known[name])
    assert np.isfinite(q(inputs, training=True)).all()
assert "TF_USE_LEGACY_KERAS" not in os.environ and dict(os.environ) == before
assert tf.keras.layers.Layer.__module__.startswith("keras.")
import kqat.annotate, kqat.callbacks, kqat.layers, kqat.scheme, kqat.training
assert kqat.annotate.Rule is kqat.Rule and callable(kqat.training.fit)
"""


@pytest.mark.parametrize(
    "order", ["before", pytest.param("after", marks=slow)], ids="{} TensorFlow".format
)
def test_released_formats_open_after_a_plain_import(order):
    """The files come from `saved/make.py`. They are never rewritten."""
    files = sorted(SAVED.glob("*.keras"))
    assert len(files) == FORMAT_VERSION * len(compat.KERASES)
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, order, *files], check=True)


def test_every_class_that_a_file_may_name_has_a_stand_in(K):
    for module in SAVED_CLASSES:
        importlib.import_module(module)
    registered = {name for name in K.saving.get_custom_objects() if name.startswith("kqat>")}
    bases = {"LoopLayer", "DeclaredLayer", "VersionedLayer", "QuantizedLayer", "KeptLayer"}
    listed = {name for names in SAVED_CLASSES.values() for name in names}
    assert registered == {f"kqat>{name}" for name in listed | bases}
    unloaded = [n for n in listed if K.saving.get_custom_objects()[f"kqat>{n}"].__name__ != n]
    assert sorted(unloaded) == ([] if K is keras else ["ConvBnAct", "DenseBnAct"])


def test_a_newer_format_is_refused(tmp_path):
    calibrated(classifier(keras)).save(tmp_path / "q.keras")
    with (
        zipfile.ZipFile(tmp_path / "q.keras") as old,
        zipfile.ZipFile(tmp_path / "new.keras", "w") as new,
    ):
        for name in old.namelist():
            content = old.read(name)
            if name == "config.json":
                content = json.dumps(json.loads(content)).replace(
                    f'"format": {FORMAT_VERSION}', '"format": 99'
                )
            new.writestr(name, content)
    with pytest.raises(Exception, match=r"format 99.*Upgrade kqat"):
        keras.models.load_model(tmp_path / "new.keras")
