"""Pretrained ResNet50 from 100 images without labels, for `accuracy.py`.

DATA holds one 224x224 image for each ImageNet class, in a folder a class. Every tenth calibrates,
and the other 900 test.
"""

import json

import numpy as np
from converter import converted
from PIL import Image

import kqat
from kqat.core.tables import table

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CONTENDERS = ["float", "post-training", "kqat", "kqat 4-bit", "kqat mixed"]


def read_images(files):
    pixels = np.float32([Image.open(file).convert("RGB") for file in files])
    return (pixels / 255 - MEAN) / DEVIATION


def all_images(folder):
    return read_images(sorted(folder.glob("*/*.jpg")))


def load_images(folder):
    """Calibration images, test images and test labels."""
    images = all_images(folder)
    is_test = np.arange(len(images)) % 10 > 0
    return images[~is_test], images[is_test], np.flatnonzero(is_test)


def write_file(contender, examples, path):
    model = kqat.applications.ResNet50(weights="imagenet")
    if contender in ("float", "post-training"):
        is_int8 = contender != "float"
        path.write_bytes(converted(model, is_int8, examples if is_int8 else None))
        return
    # The first stage has 1% of the weights, and `verify` shows it making most of the noise.
    in_8_bits = ["conv1", "fc", *["layer1_*"] * (contender == "kqat mixed")]
    rules = [kqat.Rule(name, bits=(8, 8)) for name in in_8_bits]
    q = kqat.quantize_model(model, bits=(8 if contender == "kqat" else 4, 8), rules=rules)
    kqat.calibrate(q, examples)
    kqat.optimize_rounding(q, examples)
    q.save(path.with_suffix(".keras"))
    kqat.export(q, path)


def measure(folder, cache, contenders):
    examples, x, y = load_images(folder)
    choices, rows = {}, []
    for contender in dict.fromkeys(["float", *(contenders or CONTENDERS)]):
        path = cache / f"resnet50 {contender}.tflite"
        if not path.exists():
            write_file(contender, examples, path)
        if not path.with_suffix(".npy").exists():
            np.save(path.with_suffix(".npy"), kqat.TFLiteModel(path, threads=2).predict(x))
        choices[contender] = np.load(path.with_suffix(".npy")).argmax(-1)
        top1, agreement = (100 * np.mean(choices[contender] == to) for to in (y, choices["float"]))
        result = {"task": "resnet50", "contender": contender, "bytes": path.stat().st_size}
        path.with_suffix(".test.json").write_text(json.dumps({**result, "top1": top1}))
        rows.append([contender, f"{top1:.1f}", f"{agreement:.1f}", f"{result['bytes']:,}"])
    print(table(["resnet50", "Top-1, %", "Agrees with float, %", "Bytes"], rows))
