"""Pretrained transformers: kqat's files beside those of three other tools, in one run.

    python benchmarks/transformer_files.py NAME DATA --cache DIR [--only PATTERN ...]

For minilm and distilbert, DATA holds SST-2's train.tsv and dev.tsv, with a sentence and a label a
line. For vit, it holds one 224x224 image for each ImageNet class, in a folder a class. Files and
predictions are kept in DIR, so a second run only times them. It needs `tokenizers<1`,
`ai-edge-quantizer` and `tf2onnx`.
"""

import argparse
import fnmatch
import functools
import statistics
import time
from pathlib import Path

import encoders
import keras
import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import BertWordPieceTokenizer

import kqat
from kqat.core.compat import frozen_function
from kqat.core.tables import table
from kqat.formats.backends import open_file

TURNS = 15
SMALL = 13_500_000  # bytes, for MiniLM


def tokenized(path):
    """The token ids and the labels of one of SST-2's files."""
    tokenizer = BertWordPieceTokenizer(hf_hub_download(encoders.MINILM, "vocab.txt"))
    tokenizer.enable_truncation(encoders.LENGTH)
    tokenizer.enable_padding(length=encoders.LENGTH)
    texts, labels = zip(*(x.split("\t") for x in path.read_text("utf-8").splitlines()), strict=True)
    return np.int32([x.ids for x in tokenizer.encode_batch(list(texts))]), np.int32(labels)


def sentences(folder):
    """Calibration inputs, test inputs and test labels."""
    return tokenized(folder / "train.tsv")[0][-256:], *tokenized(folder / "dev.tsv")


def pictures(folder):
    files = sorted(folder.glob("*/*.jpg"))

    def read(classes):
        return np.float32([Image.open(files[i]).convert("RGB") for i in classes]) / 127.5 - 1

    labels = np.arange(7, 1000, 10)
    return read(range(2, 1000, 30)), read(labels), labels


class Writers:
    """Each method writes one contender's file, to the path that it is given."""

    def __init__(self, name, folder, examples):
        self.name, self.folder, self.examples = name, folder, examples
        self.spec = tf.TensorSpec([1, *examples.shape[1:]], examples.dtype)

    @functools.cached_property
    def model(self):
        return getattr(encoders, self.name)()

    @functools.cached_property
    def for_cpu(self):
        return kqat.auto_quantize(self.model, self.examples, target="cpu")

    def contenders(self):
        found = {
            "float.tflite": functools.partial(self.converter, optimizes=False),
            "the converter, dynamic range.tflite": self.converter,
            "the converter, int8.tflite": functools.partial(self.converter, int8=True),
            "ai-edge-quantizer, int8.tflite": functools.partial(self.edge, "dynamic_wi8_afp32"),
            "ai-edge-quantizer, int4.tflite": functools.partial(self.edge, "dynamic_wi4_afp32"),
            "ai-edge-quantizer, blocks.tflite": functools.partial(
                self.edge, "dynamic_wi4b32_afp32"
            ),
            "kqat, integer-only.tflite": functools.partial(self.auto, self.examples),
            "kqat, cpu.tflite": lambda path: kqat.export(self.for_cpu, path),
            "float.onnx": self.float_onnx,
            "ONNX Runtime, dynamic.onnx": self.dynamic_onnx,
            "kqat, cpu.onnx": lambda path: kqat.export(self.for_cpu, path),
        }
        if self.name == "minilm":
            small = functools.partial(self.auto, target="cpu", max_bytes=SMALL)
            training = tokenized(self.folder / "train.tsv")[0]
            found["kqat, cpu, max_bytes.tflite"] = functools.partial(small, self.examples)
            found["kqat, cpu, max_bytes, steps.tflite"] = functools.partial(
                small, training, steps=200
            )
        if self.name == "distilbert":
            found["kqat, blocks.tflite"] = functools.partial(self.fitted, steps=0)
            found["kqat, blocks, fit.tflite"] = functools.partial(self.fitted, steps=100)
        return found

    def converter(self, path, optimizes=True, int8=False):
        model = self.model  # which would get no weights if it were built during the trace
        function = frozen_function(lambda x: model(x, training=False), [self.spec])
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
        converter.optimizations = [tf.lite.Optimize.DEFAULT] * optimizes
        if int8:
            converter.representative_dataset = lambda: ([x[None]] for x in self.examples)
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        path.write_bytes(converter.convert())

    def edge(self, recipe_name, path):
        from ai_edge_quantizer import quantizer, recipe

        tool = quantizer.Quantizer(str(path.with_name("float.tflite")))
        tool.load_quantization_recipe(getattr(recipe, recipe_name)())
        path.write_bytes(tool.quantize().quantized_model)

    def float_onnx(self, path):
        import onnx
        import tf2onnx

        def as_gelu(_, node, *__):
            node.type, node.domain = "Gelu", "com.microsoft"
            node.attr.clear()

        tf2onnx.convert.from_tflite(
            str(path.with_name("float.tflite")),
            opset=17,
            custom_op_handlers={"TFL_GELU": (as_gelu, [])},  # which it lacks
            extra_opset=[onnx.helper.make_opsetid("com.microsoft", 1)],
            output_path=str(path),
        )

    def dynamic_onnx(self, path):
        from onnxruntime import quantization

        quantization.quant_pre_process(path.with_name("float.onnx"), path, skip_symbolic_shape=True)
        quantization.quantize_dynamic(path, path, per_channel=True)

    def auto(self, data, path, **options):
        kqat.export(kqat.auto_quantize(self.model, data, **options), path)

    def fitted(self, path, steps):
        q = kqat.quantize_model(self.model, target="cpu", bits=(4, 8), block_size=32)
        if steps:
            x, labels = tokenized(self.folder / "train.tsv")
            rate = keras.optimizers.schedules.CosineDecay(1e-5, steps)
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            q.compile(keras.optimizers.Adam(rate), loss)
            q.fit(x[: 32 * steps], labels[: 32 * steps], batch_size=32, verbose=0)
        kqat.export(q, path)


def quality(outputs, exact, x, labels):
    if outputs.ndim == 3:  # a sentence's embedding is the mean over its tokens
        a, b = (np.einsum("btc,bt->bc", y, np.float32(x > 0)) for y in (outputs, exact))
        cosines = np.sum(a * b, 1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        return f"cosine {cosines.mean():.4f}"
    top1, same = (100 * np.mean(outputs.argmax(1) == y) for y in (labels, exact.argmax(1)))
    return f"top-1 {top1:.1f}, agreement {same:.1f}"


def milliseconds(paths, example):
    """The median time of each file on one thread. They take turns."""
    runtimes = {".tflite": kqat.TFLiteModel, ".onnx": kqat.ONNXModel}
    files = [runtimes[path.suffix](path, threads=1) for path in paths]
    times = [[] for _ in files]
    for _ in range(TURNS):
        for file, found in zip(files, times, strict=True):
            file.predict(example)  # which brings its weights back into the caches
            start = time.perf_counter()
            file.predict(example)
            found.append(1000 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=["minilm", "distilbert", "vit"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["*"], help="the contenders besides float")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    (folder := args.cache / args.name).mkdir(parents=True, exist_ok=True)
    examples, x, labels = (pictures if args.name == "vit" else sentences)(args.data)
    paths = []
    for name, write in Writers(args.name, args.data, examples).contenders().items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in ["float.tflite", *args.only]):
            continue
        paths.append(path := folder / name)
        if not path.exists():
            start = time.perf_counter()
            write(path)
            print(f"{name} took {time.perf_counter() - start:.0f} s", flush=True)
        if not (saved := Path(f"{path}.npy")).exists():
            np.save(saved, open_file(path).predict(x))
    outputs = [np.load(f"{path}.npy") for path in paths]
    rows = [
        [
            path.name,
            quality(y, outputs[0], x, labels),
            f"{path.stat().st_size / 1e6:.1f}",
            f"{ms:.3g}",
        ]
        for path, y, ms in zip(paths, outputs, milliseconds(paths, x[:1]), strict=True)
    ]
    print(table([args.name, "Answers", "MB", "ms"], rows))


if __name__ == "__main__":
    main()
