"""kqat's ONNX file beside that of ONNX Runtime's static quantizer, and in OpenVINO.

    python benchmarks/onnx_runtime.py NAME DATA --cache DIR [--openvino]

DATA holds SST-2's .tsv files for MiniLM, ImageNet images of 224x224 in a folder a class for
ResNet50, and else MNIST's idx files to train on.
The float file comes from tf2onnx, or for MiniLM from Hugging Face. That needs `tokenizers<1`.
"""

import argparse
import gzip
import shutil
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx
from contenders import keras
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from pretrained_resnet import read_images

import kqat
from kqat.core.tables import table

CONTENDERS = ["float", "static quantizer", "kqat", "kqat for VNNI", "kqat at 7 bits"]
TURNS = 30


def trained(name, folder):
    """The model, examples to calibrate on, and others to test on."""
    if name == "MiniLM":
        import encoders
        from transformer_files import sentences

        examples, tested, _ = sentences(folder)
        return encoders.minilm(), examples, tested[:64]
    if name == "ResNet50":
        files = sorted(folder.glob("*/*.jpg"))
        model = kqat.applications.ResNet50(weights="imagenet")
        return model, read_images(files[::32]), read_images(files[5::16])
    size = 32 if name == "LeNet5" else 96
    images, labels = (
        read_idx(next(folder.glob(f"train-{x}*")))[:9000] for x in ("images", "labels")
    )
    x = tf.image.resize(images[..., None], [size, size]).numpy() / 255
    x = x if name == "LeNet5" else np.repeat(x, 3, -1)
    model = getattr(kqat.applications, name)(x.shape[1:], 10)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x[:-500], labels[:-500], verbose=0)
    return model, x[:256], x[-500:]


def read_idx(path):
    content = (gzip.open if path.suffix == ".gz" else open)(path, "rb").read()
    shape = np.frombuffer(content, ">i4", content[3], 4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def inputs_for(session, example):
    """The published MiniLM takes a mask and segments beside its tokens."""
    x, names = example[None], [port.name for port in session.get_inputs()]
    if len(names) == 1:
        return {names[0]: x}
    return {
        "input_ids": np.int64(x),
        "attention_mask": np.int64(x > 0),
        "token_type_ids": np.int64(0 * x),
    }


def predict(path, x):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, inputs_for(session, example))[0] for example in x])


class Examples(quantization.CalibrationDataReader):
    def __init__(self, path, x):
        session = onnxruntime.InferenceSession(path)
        self.rest = iter([inputs_for(session, example) for example in x])

    def get_next(self):
        return next(self.rest, None)


def write_others(name, model, examples, float_path, static_path):
    if name == "MiniLM":  # tf2onnx lacks an operator of Keras's GELU
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), float_path)
    else:
        spec = [tf.TensorSpec([1, *examples.shape[1:]], examples.dtype, "x")]
        function = tf.function(lambda x: model(x, training=False))
        tf2onnx.convert.from_function(function, spec, opset=17, output_path=float_path)
    quantization.quant_pre_process(float_path, float_path, skip_symbolic_shape=True)
    # Per-channel scales need opset 13.
    onnx.save(onnx.version_converter.convert_version(onnx.load(float_path), 17), float_path)
    # Unsigned activations, with which it is fastest on x86.
    unsigned = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(
        float_path, static_path, Examples(float_path, examples), **unsigned
    )


def write_and_check(contender, model, examples, tested, path):
    saved = path.with_name(f"{path.stem.removesuffix(' for VNNI')}.keras")
    bits = (7 if contender.endswith("7 bits") else 8, 8)
    if not saved.exists() and contender == "auto_quantize":
        kqat.auto_quantize(model, examples, target="onnxruntime").save(saved)
    elif not saved.exists():
        kqat.quantize_model(model, calibration_data=examples, bits=bits).save(saved)
    q = keras.models.load_model(saved)
    kqat.export(
        q, path, io_dtype="float32", target="onnxruntime-vnni" if "VNNI" in contender else None
    )
    onnx.checker.check_model(path, full_check=True)
    report = kqat.verify(q, path, tested)
    farthest = max(steps for layer in report.layers for steps in layer.steps.values())
    print(report.verdict, f"The farthest operator is {farthest} steps off.")
    print("It runs as", kqat.inspect(path).kernels)


def milliseconds(paths, example):
    """The quartiles of each file's time on one thread, with the runtime's default settings."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    times = [[] for _ in paths]
    for _ in range(TURNS):
        for session, found in zip(sessions, times, strict=True):
            inputs = inputs_for(session, example)
            for _ in range(4):
                start = time.perf_counter()
                session.run(None, inputs)
                found.append(1000 * (time.perf_counter() - start))
    return [np.percentile(found, [25, 50, 75]) for found in times]


def signal_kept(exact, other):
    return 10 * np.log10(exact.var(0).mean() / np.mean((exact - other) ** 2))


def in_openvino(path, x):
    import openvino

    run = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return np.concatenate([run(example[None])[0] for example in x])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=["LeNet5", "MobileNetV2", "ResNet50", "MiniLM"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--openvino", action="store_true", help="also run kqat's file there")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)
    model, examples, tested = trained(args.name, args.data)
    # Plain calibration loses MiniLM's answers, with either tool.
    names = [*CONTENDERS, *["auto_quantize", "auto_quantize for VNNI"] * (args.name == "MiniLM")]
    paths = [args.cache / f"{args.name} {contender}.onnx" for contender in names]
    if not paths[1].exists():
        write_others(args.name, model, examples, *map(str, paths[:2]))
    for name, path in zip(names[2:], paths[2:], strict=True):
        write_and_check(name, model, examples, tested[:4], path)
    outputs = [predict(path, tested) for path in paths]
    times = milliseconds(paths, tested[0])
    rows = [
        [
            name,
            f"{path.stat().st_size / 1e6:.3g}",
            "" if y is outputs[0] else f"{signal_kept(outputs[0], y):.1f}",
            "{1:.3g} ({0:.3g}-{2:.3g})".format(*ms),
            f"{ms[1] / times[1][1]:.2f}",
        ]
        for name, path, y, ms in zip(names, paths, outputs, times, strict=True)
    ]
    print(table([args.name, "MB", "dB", "ms (quartiles)", "/ static"], rows))
    if args.openvino:
        y = in_openvino(paths[2], tested)
        same = np.mean(y.argmax(-1) == outputs[2].argmax(-1))
        print(
            f"OpenVINO: {signal_kept(outputs[0], y):.1f} dB, and ONNX Runtime's class on {same:.1%}"
        )


if __name__ == "__main__":
    main()
