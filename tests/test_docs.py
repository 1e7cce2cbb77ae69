"""The manual says what the code does."""

import inspect
import operator
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from support import (
    accepts_loss,
    calibrated,
    chain,
    classifier,
    data_for,
    decibels,
    forks_workers,
    images,
    labels,
    quick,
    same,
    slow,
    state,
)

import kqat
from kqat.ir.ops import OPS

pytestmark = forks_workers

ROOT = Path(__file__).parent.parent


def text(page):
    return (ROOT / page).read_text("utf-8")


def rows(section):
    """By its first cell, the names in the second cell of each row of a table in `layers.md`."""
    table = text("docs/layers.md").split(f"## {section}")[1].split("\n## ")[0]
    cells = re.findall(r"^\| ([^|]+) \| (`[^|]+)", table, re.MULTILINE)
    return {kind: re.findall(r"`(\w+)`", names) for kind, names in cells}


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guide.md",
        "docs/your-model.md",
        "docs/answers.md",
        "docs/devices.md",
        "docs/targets.md",
        "docs/sequences.md",
        "docs/onnx.md",
        "docs/pruning.md",
        "docs/transformers.md",
        "docs/tables.md",
    ],
)
@accepts_loss
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = chain(keras, classifier(keras), keras.layers.Softmax())
    names = {"model": model, "x": images(), "y": labels()} if page == "README.md" else {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text(page), re.DOTALL)), names)
    assert kqat.inspect(max(Path().glob("model.[to]*"))).macs


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", text(page.parent / target), re.MULTILINE)
                assert anchor in [title.lower().replace(" ", "-") for title in titles], page


def test_the_table_of_operators_is_the_code_s():
    listed = {name: grid for grid, names in rows("Operators").items() for name in names}
    assert listed == {name: op.placement.value for name, op in OPS.items() if op.placement}


ARGUMENTS = {
    r"Depthwise.*|RepeatVector": (2,),
    r".*Conv.*": (4, 2),
    r"Dense|LSTM|GRU|SimpleRNN|GroupNormalization": (3,),
    r"EinsumDense": ("abc,cd->abd", (None, 4)),
    r"Bidirectional": (keras.layers.SimpleRNN(3),),
    r"RNN": (keras.layers.GRUCell(3),),
    r"TimeDistributed": (keras.layers.Conv1D(4, 2),),
    r"Rescaling|.*Dropout.*|GaussianNoise|Random(Rotation|Zoom|Contrast)": (0.2,),
    r"RandomTranslation": (0.1, 0.1),
    r"Activation": ("mish",),
    r"Dot|AveragePooling.D": (2,),
    r"Reshape": ((-1, 3),),
    r"Permute": ((2, 1, 3),),
    r"Cropping2D": (1,),
    r"CenterCrop|RandomCrop|Resizing|MultiHeadAttention": (4, 4),
    r"Embedding": (11, 4),
}
SHAPES = {
    r".*1D|.*Attention|Conv1DTranspose|EinsumDense|Dot|LSTM|GRU|.*RNN|Bi.*": (6, 4),
    r".*3D.*|ConvLSTM2D": (4, 4, 4, 2),
    r"RepeatVector|Embedding": (4,),
}


def model_of(name):
    def look_up(table, default):
        return next((v for pattern, v in table.items() if re.fullmatch(pattern, name)), default)

    options = {"mean": 0.1, "variance": 2.0} if name == "Normalization" else {}
    options = {"vocabulary": [3, 7, 1]} if name == "IntegerLookup" else options
    layer = getattr(keras.layers, name)(*look_up(ARGUMENTS, ()), **options)
    dtype = "int32" if name in ("Embedding", "IntegerLookup") else None
    a, b = (keras.Input(look_up(SHAPES, (8, 8, 3)), dtype=dtype) for _ in range(2))
    if name in rows("Keras's layers")["Merges"] or name == "Attention":
        return keras.Model([a, b], layer([a, b]))
    return keras.Model(a, layer(a, a) if name == "MultiHeadAttention" else layer(a))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, marks=slow if kind == "Recurrent" else ())
        for kind, names in rows("Keras's layers").items()
        for name in names
    ],
)
def test_the_table_of_layers_is_true(kind, name, tmp_path):
    model = model_of(name)
    if kind == "Refused":
        with pytest.raises(kqat.KqatError, match=r"skip=True|only for a \.pb"):
            kqat.quantize_model(model)
        return
    x = data_for(model)
    kqat.export(calibrated(model), tmp_path / "q.tflite")
    predictions = kqat.TFLiteModel(tmp_path / "q.tflite").predict(x)
    assert decibels(model(x, training=False), predictions) > 25


USUAL_UNDER_XLA = [
    *("Conv2D", "Dense", "Embedding", "MultiHeadAttention"),
    *("BatchNormalization", "LayerNormalization", "UpSampling2D", "Dropout"),
]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in USUAL_UNDER_XLA else slow)
        for kind, names in rows("Keras's layers").items()
        # The recurrent layers share one loop, which is slow to compile.
        for name in {"Refused": [], "Lookups": [], "Recurrent": ["GRU"]}.get(kind, names)
    ],
)
def test_every_supported_layer_trains_and_evaluates_under_xla(name):
    # The layer stands between kernels, so that a gradient passes through it.
    inner = model_of(name)
    inputs = [keras.Input(x.shape[1:], dtype=x.dtype) for x in inner.inputs]
    hidden = [keras.layers.Dense(x.shape[-1])(x) if "float" in x.dtype else x for x in inputs]
    model = keras.Model(inputs, inner(hidden if len(hidden) > 1 else hidden[0]))
    q, x = calibrated(model), data_for(model)
    y = np.zeros(16, "float32")
    for network in (model, q):
        network.compile(keras.optimizers.SGD(0.01), mean_square, jit_compile=True)
    assert q.jit_compile == model.jit_compile  # Keras turns it off for a few random layers
    expected = float(mean_square(y, model(x, training=False)))
    assert q.test_on_batch(x, y) == pytest.approx(expected, rel=0.05)
    before = state(q)
    assert np.isfinite(q.train_on_batch(x, y)) and not same(before, state(q))


def mean_square(_, outputs):
    return keras.ops.mean(outputs**2)


def signature(name):
    found = inspect.signature(operator.attrgetter(name)(kqat))
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


MODULES = {"applications", "callbacks", "ir", "layers", "scheme", "training"}
CALLS = sorted(set(kqat.__all__) - MODULES - {"KqatError", "AccuracyWarning"})


def test_the_reference_has_every_signature():
    names = [*CALLS, *(f"callbacks.{n}" for n in kqat.callbacks.__all__)]
    assert [s for s in map(signature, names) if f"`{s}`" not in text("docs/api.md")] == []


PUBLIC = [
    *CALLS,
    *(f"callbacks.{name}" for name in kqat.callbacks.__all__),
    *(f"applications.{name}" for name in kqat.applications.__all__),
    *("layers.ConvBnAct", "layers.DenseBnAct", "scheme.Scheme", "training.fit"),
    *("TFLiteModel.predict", "TFLiteModel.evaluate", "TFLiteModel.generate"),
]


@pytest.mark.parametrize("name", PUBLIC)
@quick
def test_help_explains_every_argument_and_the_result(name):
    call = operator.attrgetter(name)(kqat)
    documented = re.findall(r"^    \**(\w+): \S", inspect.getdoc(call), re.MULTILINE)
    found = inspect.signature(call)
    assert set(found.parameters) - {"self"} <= set(documented)
    if inspect.isfunction(call) and found.return_annotation is not None:
        assert "\nReturns:\n" in inspect.getdoc(call)


def test_the_reference_lists_every_option_of_the_scheme():
    listed = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", text("docs/api.md"), re.MULTILINE)
    assert listed == [(name, repr(value)) for name, value in vars(kqat.scheme.Scheme()).items()]


@quick
def test_released_signatures_stay():
    """Programs depend on each line of the file. Lines may be added, or gain optional arguments."""
    released = text("tests/saved/signatures.txt").splitlines()
    assert [signature(line.split("(")[0]) for line in released] == released
