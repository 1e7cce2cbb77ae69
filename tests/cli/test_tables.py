"""CSV files: each way of saving a table gives its numbers, or an error that names the cause."""

import keras
import numpy as np
import pytest
from support import forks_workers, noise, quick, refused, variation_kept
from training.launch import as_json, refusal

import kqat
from kqat.cli.tables import Table
from kqat.core.data.feeding import Port

PORTS = [Port("größe", (None, 1), "float32"), Port("unit_price", (None, 1), "float32")]
VALUES = [[1.5, -2.25, 0.125], [1200.5, np.nan, 3.0]]
CLEAN = "größe,unit_price,label\n1.5,1200.5,0\n-2.25,,1\n0.125,3,1\n"
SAVED = {
    "clean": CLEAN.encode(),
    "marked": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "declared": f"sep=|\n{CLEAN.replace(',', '|')}".encode(),
    "title": f"Prices,,\n,,\n{CLEAN},,\n\n".encode(),
    "typed": 'Label, Unit price, Größe\n0, "1,200.5", 1.5\n1, NA, -2.25\n1, 3, 1.25E-1'.encode(),
    "indexed": ",größe,unit_price,note\n0,1.5,1200.5,a\n1,-2.25,,b\n2,0.125,3,c".encode(),
    "no header": b"1.5,1200.5\n-2.25,\n0.125,3\n",
}


def read(content, folder):
    (folder / "x.csv").write_bytes(content)
    return np.squeeze(Table(folder / "x.csv").inputs_for(PORTS, None))


@quick
@pytest.mark.parametrize("form", SAVED)
def test_each_form_gives_the_same_numbers(form, tmp_path):
    np.testing.assert_array_equal(read(SAVED[form], tmp_path), VALUES)


@quick
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("größe;unit_price\n1.200;3\n2.500;4", "Line 2 .*'1.200'.*could be a decimal"),
        ("größe,unit_price\n1,2\n3,many", "Line 3 .*'many' in column 'unit_price'"),
        ("größe,unit_price\n1,2\n3,4,5\n6,7", "Line 3 .* has 3 cells"),
        ("größe,cost\n1,2", "no column for the input 'unit_price'"),
        ("größe,größe,unit_price\n1,2,3", "2 columns 'größe'"),
        ("a,b,c\n1,2,3", "3 columns .* takes 2 values"),
        ("größe,unit_price\n", "no rows"),
    ],
)
def test_what_is_unclear_is_refused(text, message, tmp_path):
    with refused(message):
        read(text.encode(), tmp_path)


@forks_workers
def test_the_commands_read_a_table(tmp_path, path):
    inputs = {name: keras.Input((1,), name=name) for name in ("width", "depth")}
    model = keras.Model(inputs, keras.layers.Dense(3)(keras.layers.concatenate([*inputs.values()])))
    model.save(source := tmp_path / "m.keras")
    x = dict(zip(inputs, noise(2, 100, 1), strict=True))
    kinds = model.predict(x).argmax(1)
    kinds[:20] = (kinds[:20] + 1) % 3
    rows, saved = tmp_path / "x.csv", tmp_path / "q.keras"
    columns = np.c_[x["depth"], kinds, x["width"]]
    np.savetxt(rows, columns, "%.7g", ",", header="depth,kind,width", comments="")

    assert as_json("quantize", source, rows, "--out", path, "--save", saved)["ok"]
    assert variation_kept(model(x), kqat.TFLiteModel(path).predict(x)) > 25
    assert as_json("verify", saved, path, "--inputs", rows)["ok"]
    assert as_json("evaluate", source, "--dataset", rows, "--label", "kind")["top1"] == 0.8
    found = as_json("evaluate", path, "--dataset", rows, "--label", "kind")
    assert found["top1"] == np.mean(kqat.TFLiteModel(path).predict(x).argmax(1) == kinds)
    assert "--label" in refusal("evaluate", path, "--dataset", rows)
