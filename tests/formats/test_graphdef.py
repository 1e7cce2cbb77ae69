"""A frozen graph computes what its model does, under any scheme and without kqat."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import calibrated, classifier, images

import kqat

RUN_GRAPH = """
import sys, numpy as np, tensorflow.compat.v1 as tf
tf.disable_eager_execution()
tf.import_graph_def(tf.GraphDef.FromString(open(sys.argv[1], "rb").read()), name="")
np.save(sys.argv[3], tf.Session().run("head:0", {"image:0": np.load(sys.argv[2])}))
assert "kqat" not in sys.modules
"""


def test_a_frozen_graph_runs_without_kqat(tmp_path):
    q, files = calibrated(classifier(tf.keras)), [tmp_path / n for n in ("q.pb", "x.npy", "y.npy")]
    kqat.export(q, files[0], batch_size=None)
    np.save(files[1], images())
    subprocess.run([sys.executable, "-c", RUN_GRAPH, *files], check=True)
    np.testing.assert_allclose(np.load(files[2]), q(images()), atol=1e-5)


@pytest.mark.parametrize(
    ("K", "scheme"),
    [
        (keras, {"freeze_bn": 3}),
        (tf_keras, {"freeze_bn": 3}),
        (keras, {"symmetric": (False, False)}),
        (keras, {"narrow_range": (False, True)}),
        (keras, {"bits": (8, 6)}),
    ],
    indirect=["K"],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_frozen_graph_holds_any_scheme(K, scheme, tmp_path, path):
    q = calibrated(classifier(K), **scheme)
    q(images(), training=True)
    kqat.export(q, tmp_path / "q.pb", batch_size=16)
    definition = tf.compat.v1.GraphDef.FromString((tmp_path / "q.pb").read_bytes())
    kinds = {node.op for node in definition.node if not node.op.startswith("FakeQuant")}
    assert kinds <= {
        "Placeholder",
        "Const",
        "Identity",
        "Conv2D",
        "BiasAdd",
        "Relu",
        "Reshape",
        "MatMul",
    }
    assert sum(node.op.startswith("FakeQuant") for node in definition.node) >= 4
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(definition, name="")
        outputs = session.run("head:0", {"image:0": images()})
    np.testing.assert_allclose(outputs, q(images()), atol=1e-5)
    if "freeze_bn" not in scheme:
        with pytest.raises(kqat.KqatError, match=r"Export to \.pb"):
            kqat.export(q, path)
