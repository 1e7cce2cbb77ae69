"""`verify` tells a file of another release from a bad one."""

import keras
import onnx
import pytest
from support import calibrated, classifier, images

import kqat
from kqat.formats.deployed.content import LOWERING_VERSION
from kqat.formats.litert import flatbuffer

OTHER_RELEASE = "Another release of kqat wrote it"


def edit_onnx(path, version, renames, producer="kqat"):
    model = onnx.load(path)
    entries = {entry.key: entry.value for entry in model.metadata_props}
    assert entries.pop("kqat.lowering") == str(LOWERING_VERSION)
    onnx.helper.set_model_props(
        model, entries | ({"kqat.lowering": str(version)} if version else {})
    )
    model.producer_name = producer
    if renames:
        (bias,) = (x for x in model.graph.initializer if x.name == "conv/bias")
        (reader,) = (node for node in model.graph.node if bias.name in node.input)
        bias.name = reader.input[0] = "conv/offsets"
    onnx.save(model, path)


def edit_tflite(path, version, renames, producer="kqat"):
    file, _ = flatbuffer.read(path)
    assert file.lowering_version == LOWERING_VERSION
    file.lowering_version, file.producer = version, producer
    if renames:
        file.main.operators[0].outputs[0].name = "conv/result"
    path.write_bytes(flatbuffer.encode(file))


@pytest.mark.parametrize(("name", "edit"), [("q.onnx", edit_onnx), ("q.tflite", edit_tflite)])
def test_only_a_differing_file_of_another_release_is_excused(name, edit, tmp_path):
    q, path = calibrated(classifier(keras)), tmp_path / name
    kqat.export(q, path)
    original = path.read_bytes()

    def report_on(version, **changes):
        path.write_bytes(original)
        edit(path, version, **changes)
        return kqat.verify(q, path, images())

    for version in (None, LOWERING_VERSION + 1):
        same = report_on(version, renames=False)
        assert same.ok and OTHER_RELEASE not in str(same)
        assert any(layer.steps for layer in same.layers)

        other = report_on(version, renames=True)
        assert not other.ok and other.has_other_lowering
        for words in (OTHER_RELEASE, "no proof of a bad file", "Export it again", "kqat.compare"):
            assert words in other.verdict
        assert "is not the model" not in str(other)

    current = report_on(LOWERING_VERSION, renames=True)
    foreign = report_on(None, renames=True, producer="another tool")
    for report in (current, foreign):
        assert "is not the model" in report.verdict and OTHER_RELEASE not in str(report)
