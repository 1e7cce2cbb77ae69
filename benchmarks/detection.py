"""The detector of `examples/detector.py` on BCCD: mean average precision at an overlap of 0.5.

    python benchmarks/detection.py BCCD --cache DIR [--split val] [--only PATTERN ...]

It needs the extra `hub`, and `pycocotools`. The float weights and the files are kept in DIR.
"""

import argparse
import contextlib
import fnmatch
import functools
import io
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import kqat
from kqat.core.tables import table

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import detector

FLOAT_EPOCHS, FLOAT_RATE, EPOCHS, RATE, CALIBRATED = 5, 4e-4, 3, 5e-5, 64


def as_coco(cells):
    """List the boxes of all images as COCO's annotations."""
    scores = cells.get("confidence", np.ones_like(cells["labels"]))
    listed = []
    for image, row in np.argwhere(cells["labels"] >= 0).tolist():
        top, left, bottom, right = cells["boxes"][image, row].tolist()
        box, label = [left, top, right - left, bottom - top], int(cells["labels"][image, row])
        entry = {"id": len(listed) + 1, "image_id": image, "category_id": label, "iscrowd": 0}
        listed.append(entry | {"bbox": box, "area": box[2] * box[3], "score": scores[image, row]})
    return listed


def mean_average_precision(cells, found):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}, "annotations": as_coco(cells)}
        for kind, count in (
            ("images", len(cells["labels"])),
            ("categories", len(detector.COLOURS)),
        ):
            truth.dataset[kind] = [{"id": index} for index in range(count)]
        truth.createIndex()
        judge = COCOeval(truth, truth.loadRes(as_coco(found)), "bbox")
        judge.evaluate(), judge.accumulate(), judge.summarize()
    return judge.stats[1]


def converted(model, x, path):
    """Write the converter's full-integer file of the preprocessor and the network."""
    images = keras.Input(x.shape[1:], batch_size=1)
    scaling = keras.layers.Rescaling(model.preprocessor.image_converter.scale)(images)
    heads = model(scaling + model.preprocessor.image_converter.offset)
    network = keras.Model(images, tf.nest.flatten(heads))
    converter = tf.lite.TFLiteConverter.from_keras_model(network)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in x[:CALIBRATED])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    with contextlib.redirect_stdout(io.StringIO()):
        path.write_bytes(converter.convert())


def predictions(model, path, x):
    """A file's boxes. The float model decodes those of a file that ends before that."""
    found = kqat.TFLiteModel(path).predict(x)
    if isinstance(found, dict):
        return found
    scores, offsets = sorted(found, key=lambda head: head.shape[-1])
    found = model.decode_predictions({"bbox_regression": offsets, "cls_logits": scores}, x)
    return tf.nest.map_structure(np.asarray, found)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--only", nargs="+", default=["*"], help="the files to compare")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)
    (x, y), (x_test, y_test) = (detector.read(args.folder, s) for s in ("train", args.split))
    model, weights = detector.retinanet(), args.cache / "float.npz"
    if not weights.exists():
        detector.train(model, x, y, FLOAT_EPOCHS, FLOAT_RATE)
        np.savez(weights, *model.get_weights())
    model.set_weights(list(np.load(weights).values()))

    @functools.cache
    def quantized(**options):
        return kqat.quantize_model(model, calibration_data=x[:CALIBRATED], **options)

    def ours(path, trains=False, **options):
        if trains:
            detector.train(quantized(**options), x, y, EPOCHS, RATE)
        kqat.export(quantized(**options), path)

    writers = {
        "the converter, int8": functools.partial(converted, model, x),
        "kqat, default": ours,
        "kqat, 4-bit weights": functools.partial(ours, bits=(4, 8)),
        "kqat, 4-bit weights, after fit": functools.partial(ours, trains=True, bits=(4, 8)),
    }
    # keras-hub's suppression fails on a last batch of another size.
    precision = mean_average_precision(y_test, model.predict(x_test, batch_size=1, verbose=0))
    rows = [["float", f"{4 * model.count_params() / 1e6:.1f}", f"{precision:.3f}"]]
    for name, write in writers.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in args.only):
            if not (path := args.cache / f"{name}.tflite").exists():
                write(path)
            precision = mean_average_precision(y_test, predictions(model, path, x_test))
            rows.append([name, f"{path.stat().st_size / 1e6:.1f}", f"{precision:.3f}"])
    print(table([f"BCCD, {args.split}", "MB", "mAP"], rows))


if __name__ == "__main__":
    main()
