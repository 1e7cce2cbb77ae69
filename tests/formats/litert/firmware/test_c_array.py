"""A C array holds the bytes of the `.tflite` file."""

import subprocess

import pytest
import tensorflow as tf
from support import calibrated, classifier

import kqat


@pytest.mark.parametrize("suffix", [".h", ".cc"])
def test_a_c_array_compiles_to_the_same_bytes(suffix, path, tmp_path):
    q = calibrated(classifier(tf.keras))
    kqat.export(q, path, target="micro")
    kqat.export(q, tmp_path / f"my-model{suffix}")
    (tmp_path / "main.cc").write_text(
        f'#include "my-model{suffix}"\n#include <cstdio>\n'
        "int main() { fwrite(g_my_model, 1, g_my_model_len, stdout);"
        "return size_t(g_my_model) % 16; }"
    )
    subprocess.run(["g++", "-Wall", "-Werror", "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "main") == path.read_bytes()
