"""Pretrained transformers: kqat's integer-only file beside the converter's two kinds.

    python benchmarks/transformers_int8.py NAME DATA --cache DIR

For minilm and distilbert, DATA holds SST-2's train.tsv and dev.tsv, with a sentence and a label a
line. For vit, it holds one 224x224 image for each ImageNet class, in a folder a class. Files and
predictions are kept in DIR, so a second run only times them. It needs `tokenizers<1`.
"""

import argparse
import statistics
import time
from pathlib import Path

import encoders
import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import BertWordPieceTokenizer

import kqat
from kqat.core.compat import frozen_function
from kqat.core.tables import table

CONTENDERS = ["float", "converter, dynamic range", "converter, int8", "kqat.auto_quantize"]
TURNS = 15


def sentences(folder):
    """Calibration inputs, test inputs and test labels."""
    tokenizer = BertWordPieceTokenizer(hf_hub_download(encoders.MINILM, "vocab.txt"))
    tokenizer.enable_truncation(encoders.LENGTH)
    tokenizer.enable_padding(length=encoders.LENGTH)

    def read(name):
        texts, labels = zip(
            *(x.split("\t") for x in (folder / name).read_text("utf-8").splitlines()), strict=True
        )
        return np.int32([x.ids for x in tokenizer.encode_batch(list(texts))]), np.int32(labels)

    return read("train.tsv")[0][-256:], *read("dev.tsv")


def pictures(folder):
    files = sorted(folder.glob("*/*.jpg"))

    def read(classes):
        return np.float32([Image.open(files[i]).convert("RGB") for i in classes]) / 127.5 - 1

    labels = np.arange(7, 1000, 10)
    return read(range(2, 1000, 30)), read(labels), labels


def write(contender, model, examples, path):
    if contender.startswith("kqat"):
        start = time.perf_counter()
        kqat.export(kqat.auto_quantize(model, examples), path)
        print(f"auto_quantize and export took {time.perf_counter() - start:.0f} s")
        return
    spec = tf.TensorSpec([1, *examples.shape[1:]], examples.dtype)
    function = frozen_function(lambda x: model(x, training=False), [spec])
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    if contender != "float":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if contender.endswith("int8"):
        converter.representative_dataset = lambda: ([x[None]] for x in examples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    path.write_bytes(converter.convert())


def quality(outputs, exact, x, labels):
    if outputs.ndim == 3:  # a sentence's embedding is the mean over its tokens
        a, b = (np.einsum("btc,bt->bc", y, np.float32(x > 0)) for y in (outputs, exact))
        cosines = np.sum(a * b, 1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        return f"cosine {cosines.mean():.4f}"
    top1, same = (100 * np.mean(outputs.argmax(1) == y) for y in (labels, exact.argmax(1)))
    return f"top-1 {top1:.1f}, agreement {same:.1f}"


def milliseconds(paths, example):
    """The median time of each file on one thread. They take turns."""
    files = [kqat.TFLiteModel(path, threads=1) for path in paths]
    times = [[] for _ in files]
    for _ in range(TURNS):
        for file, found in zip(files, times, strict=True):
            start = time.perf_counter()
            file.predict(example)
            found.append(1000 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=["minilm", "distilbert", "vit"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    examples, x, labels = (pictures if args.name == "vit" else sentences)(args.data)
    paths = [
        args.cache / f"{args.name} {contender.replace('.', ' ')}.tflite" for contender in CONTENDERS
    ]
    model = None if all(path.exists() for path in paths) else getattr(encoders, args.name)()
    for contender, path in zip(CONTENDERS, paths, strict=True):
        if not path.exists():
            write(contender, model, examples, path)
        if not path.with_suffix(".npy").exists():
            np.save(path.with_suffix(".npy"), kqat.TFLiteModel(path, threads=1).predict(x))
    outputs = [np.load(path.with_suffix(".npy")) for path in paths]
    rows = [
        [name, quality(y, outputs[0], x, labels), f"{path.stat().st_size / 1e6:.1f}", f"{ms:.1f}"]
        for name, path, y, ms in zip(
            CONTENDERS, paths, outputs, milliseconds(paths, x[:1]), strict=True
        )
    ]
    print(table([args.name, "Answers", "MB", "ms"], rows))


if __name__ == "__main__":
    main()
