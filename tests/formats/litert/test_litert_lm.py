"""LiteRT-LM, the runtime that apps use for language models, generates what kqat's own loop does."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from language_models import WORDS, decoder, texts

import kqat

MANUAL = Path(__file__).parents[3] / "docs/language-models.md"
pytestmark = pytest.mark.skipif(not find_spec("litert_lm"), reason="needs the extra `runtimes`")


def words(ids):
    return "".join(chr(0x4E00 + index) for index in ids)


def test_the_manual_s_program_generates_the_file_s_own_tokens(tmp_path):
    model = decoder()
    kqat.export(kqat.quantize_model(model, target="cpu"), tmp_path / "model.tflite", context=96)
    vocabulary = {words([index]): index for index in range(WORDS)}
    tokenizer = {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
    tokenizer["decoder"] = {"type": "Fuse"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    prompt = texts(model, 1, 50)[0]
    expected = kqat.TFLiteModel(tmp_path / "model.tflite").generate(prompt, 80, [0])[len(prompt) :]
    assert len(set(expected)) > 2

    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    (program,) = (block for block in blocks if "litert_lm" in block)
    program = program.replace("The capital of France is", words(prompt))
    command = [sys.executable, "-X", "utf8", "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == words(index for index in expected if index)
