"""Pretrained ResNet50 through `auto_quantize`, from 100 images without labels.

    python benchmarks/budget_resnet50.py DATA --cache DIR [--splits 0 3 7] [--max-bytes N]

DATA holds one 224x224 image for each ImageNet class, in a folder a class. Split K takes every tenth
image from the Kth, and tests on the other 900.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from pretrained_resnet import all_images

import kqat
from kqat.core.tables import table


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--splits", type=int, nargs="+", default=[0, 3, 7])
    parser.add_argument("--max-bytes", type=int)
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    images, model = all_images(args.data), kqat.applications.ResNet50(weights="imagenet")
    labels, rows = np.arange(len(images)), []
    if not (saved := args.cache / "resnet50 logits.npy").exists():
        np.save(saved, model.predict(images, 10, verbose=0))
    exact = np.load(saved)
    for split in args.splits:
        is_test = labels % 10 != split
        path = args.cache / f"resnet50 split {split} in {args.max_bytes}.tflite"
        if not path.exists():
            start = time.perf_counter()
            q = kqat.auto_quantize(model, images[~is_test], max_bytes=args.max_bytes)
            print(f"auto_quantize took {time.perf_counter() - start:.0f} s", flush=True)
            kqat.export(q, path)
            path.with_suffix(".txt").write_text(kqat.summary(q))
            np.save(path.with_suffix(".npy"), kqat.TFLiteModel(path).predict(images[is_test]))
        ours, theirs = np.load(path.with_suffix(".npy")), exact[is_test]
        pairs = [(theirs, labels[is_test]), (ours, labels[is_test]), (ours, theirs.argmax(1))]
        shares = [f"{100 * np.mean(y.argmax(1) == to):.2f}" for y, to in pairs]
        signal = 10 * np.log10(theirs.var(0).mean() / np.mean((ours - theirs) ** 2))
        rows.append([str(split), *shares, f"{signal:.1f}", f"{path.stat().st_size:,}"])
    print(table(["Split", "Float's top-1", "Top-1", "Agreement", "dB", "Bytes"], rows))


if __name__ == "__main__":
    main()
