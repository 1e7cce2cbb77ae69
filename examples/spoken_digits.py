"""Recognize spoken digits one frame at a time, in integers.

    python examples/spoken_digits.py RECORDINGS [--model gru|lstm|causal] [--out digits.tflite]

RECORDINGS is a folder of the Free Spoken Digit Dataset (Jackson and others, CC BY-SA 4.0): 8 kHz
files named DIGIT_SPEAKER_INDEX.wav, of which the indices 0 to 4 are the test set.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import kqat

RATE, WINDOW, HOP, BANDS = 8000, 256, 160, 32
TEST_INDICES = range(5)


def features(path: Path) -> np.ndarray:
    """One second as 49 frames of log-mel energies. A shorter recording starts with silence."""
    samples = tf.audio.decode_wav(path.read_bytes()).audio.numpy()[:RATE, 0]
    power = np.abs(tf.signal.stft(np.pad(samples, (RATE - len(samples), 0)), WINDOW, HOP)) ** 2
    bands = tf.signal.linear_to_mel_weight_matrix(BANDS, WINDOW // 2 + 1, RATE, 60, 3800)
    return np.log(power @ bands.numpy() + 1e-5) / 4 + 1.5


def read(folder: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """The clips and the digits of the training set, shuffled, and those of the test set."""
    files = np.random.default_rng(0).permutation(sorted(folder.rglob("*.wav")))
    clips = np.float32([features(file) for file in files])
    digits = np.array([int(file.stem.split("_")[0]) for file in files])
    is_test = np.array([int(file.stem.split("_")[-1]) in TEST_INDICES for file in files])
    return [(clips[picked], digits[picked]) for picked in (~is_test, is_test)]


def build(name: str, frames: int = 49) -> keras.Model:
    body = []
    if name == "causal":
        for dilation in (1, 2, 4, 8):
            convolution = layers.Conv1D(48, 3, padding="causal", dilation_rate=dilation)
            body += [convolution, layers.BatchNormalization(momentum=0.9), layers.ReLU()]
        body.append(layers.GlobalAveragePooling1D())
    else:
        body.append({"gru": layers.GRU, "lstm": layers.LSTM}[name](64, name=name))
    return keras.Sequential([keras.Input((frames, BANDS)), *body, layers.Dense(10)])


def train(model: keras.Model, data: tuple, epochs: int, rate: float) -> keras.Model:
    """The same call serves the float model and the quantized one."""
    schedule = keras.optimizers.schedules.CosineDecay(rate, epochs * -(-len(data[0]) // 32))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(schedule, global_clipnorm=1.0), loss, metrics=["accuracy"])
    model.fit(*data, epochs=epochs, verbose=0)
    return model


def listen(path: Path, clip: np.ndarray) -> int:
    """What firmware does: feed a frame, and copy each state's bytes back."""
    lite = Interpreter(str(path))
    lite.allocate_tensors()
    (source, *states), (scores, *next_states) = lite.get_input_details(), lite.get_output_details()
    for state in states:
        zero_point = state["quantization"][1]
        lite.set_tensor(state["index"], np.full(state["shape"], zero_point, state["dtype"]))
    scale, zero_point = source["quantization"]
    for frame in np.int8(np.clip(np.round(clip / scale) + zero_point, -128, 127)):
        lite.set_tensor(source["index"], frame[None, None])
        lite.invoke()
        digit = int(lite.get_tensor(scores["index"]).argmax())
        following = [lite.get_tensor(state["index"]) for state in next_states]
        for state, codes in zip(states, following, strict=True):
            lite.set_tensor(state["index"], codes)
    return digit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--model", choices=["gru", "lstm", "causal"], default="gru")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("digits.tflite"))
    args = parser.parse_args()
    training, (clips, digits) = read(args.recordings)

    keras.utils.set_random_seed(0)
    model = train(build(args.model), training, args.epochs, 5e-3)
    q = kqat.quantize_model(model, calibration_data=training[0][:256], target="micro")
    train(q, training, 1, 1e-4)
    kqat.export(q, args.out, streaming=True)

    print(kqat.inspect(args.out).headline)
    print(kqat.verify(q, args.out, clips[:8]).verdict)
    expected = model.predict(clips, verbose=0).argmax(1)
    heard = np.array([listen(args.out, clip) for clip in clips])
    print(f"Float model: {np.mean(expected == digits):.1%} right")
    print(f"Streamed file: {np.mean(heard == digits):.1%} right")


if __name__ == "__main__":
    main()
