"""Keras's callbacks and kqat's work on a quantized model."""

import numpy as np
import pytest
from support import (
    classifier,
    compiled,
    images,
    labels,
    mark_kerases,
    quick,
    same,
    slow_on_tf_keras,
    state,
)

import kqat


@mark_kerases(keras=quick)
def test_the_standard_callbacks(K, tmp_path):
    C, x, y = K.callbacks, images(), labels()
    q = compiled(kqat.quantize_model(classifier(K)), "adam", metrics=["accuracy"])
    callbacks = [
        kqat.callbacks.TFLiteMetrics((x, y)),
        C.ModelCheckpoint(str(tmp_path / "{epoch}.keras")),
        C.EarlyStopping("tflite_loss", mode="max", patience=2, restore_best_weights=True),
        C.ReduceLROnPlateau("loss", mode="max", patience=1),
        C.BackupAndRestore(str(tmp_path / "backup")),
        C.CSVLogger(str(tmp_path / "log.csv")),
        C.TensorBoard(str(tmp_path / "board"), histogram_freq=1),
    ]
    logs = q.fit(x, y, validation_data=(x, y), epochs=9, callbacks=callbacks, verbose=0).history
    assert len(logs["loss"]) == 3 and logs["loss"][-1] < logs["loss"][0]
    np.testing.assert_allclose(logs["tflite_loss"], logs["val_loss"], atol=2e-3)
    assert "tflite_accuracy" in (tmp_path / "log.csv").read_text()
    assert same(state(q), state(K.models.load_model(tmp_path / "1.keras")))


@slow_on_tf_keras
def test_an_interrupted_fit_resumes_with_its_step_counters(K, tmp_path):
    class Interrupt(K.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                raise KeyboardInterrupt

    def fit(*callbacks):
        q = compiled(kqat.quantize_model(model, freeze_bn=3, quant_delay=(1, 3)))
        q.fit(images(), labels(), epochs=4, shuffle=False, callbacks=list(callbacks), verbose=0)
        return state(q)

    model, folder = classifier(K), str(tmp_path / "backup")
    with pytest.raises(KeyboardInterrupt):
        fit(K.callbacks.BackupAndRestore(folder), Interrupt())
    assert same(fit(K.callbacks.BackupAndRestore(folder)), fit())
