"""Train a small RetinaNet to find blood cells, and draw the boxes that its int8 file gives.

python examples/detector.py BCCD

BCCD is the folder of that name in https://github.com/Shenggan/BCCD_Dataset (MIT licence), or any
other in the layout of Pascal VOC. It needs the extra `hub`.
"""

import argparse
from pathlib import Path
from xml.etree import ElementTree

import keras
import keras_hub
import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw

import kqat

HEIGHT, WIDTH, MOST_BOXES, BATCH = 192, 256, 32, 4
COLOURS = {"RBC": "firebrick", "WBC": "blue", "Platelets": "green"}
ENCODER = "hf://timm/resnet18.a1_in1k"


def read(folder, split):
    """Images in 0..255, and their boxes as top, left, bottom and right, filled up with -1."""
    names = (folder / f"ImageSets/Main/{split}.txt").read_text().split()
    images = np.zeros((len(names), HEIGHT, WIDTH, 3), "float32")
    boxes = np.full((len(names), MOST_BOXES, 4), -1, "float32")
    labels = np.full((len(names), MOST_BOXES), -1, "float32")
    for i, name in enumerate(names):
        with Image.open(folder / f"JPEGImages/{name}.jpg") as photo:
            images[i], scale = photo.resize((WIDTH, HEIGHT)), WIDTH / photo.width
        for j, cell in enumerate(
            ElementTree.parse(folder / f"Annotations/{name}.xml").iter("object")
        ):
            box = [float(cell.findtext(f"bndbox/{x}")) for x in ("ymin", "xmin", "ymax", "xmax")]
            if box[0] < box[2] and box[1] < box[3]:  # two of BCCD's are mere points
                boxes[i, j] = scale * np.array(box)
                labels[i, j] = list(COLOURS).index(cell.findtext("name"))
    return images, {"boxes": boxes, "labels": labels}


def retinanet(encoder=ENCODER):
    """A detector on a pretrained classifier, with square anchors of the cells' sizes."""
    models, layers = keras_hub.models, keras_hub.layers
    backbone = models.RetinaNetBackbone(models.Backbone.from_preset(encoder), 3, 5, use_p5=True)
    scaling = layers.RetinaNetImageConverter((HEIGHT, WIDTH), scale=1 / 58, offset=-2.0)
    model = models.RetinaNetObjectDetector(
        backbone,
        len(COLOURS),
        anchor_generator=layers.AnchorGenerator("yxyx", 3, 5, 3, [1.0], anchor_size=2),
        pre_logits_num_conv_layers=1,
        preprocessor=models.RetinaNetObjectDetectorPreprocessor(scaling),
        prediction_decoder=layers.NonMaxSuppression("yxyx", True, confidence_threshold=0.2),
    )
    # Start from the anchors as they are, and from a chance of 1% that each holds a cell.
    for head, start in ((model.box_head, 0.0), (model.classification_head, -4.6)):
        kernel, bias = head.prediction_layer.get_weights()
        head.prediction_layer.set_weights([0 * kernel, np.full_like(bias, start)])
    return model


def flipped(image, cells):
    """Turn an image and its boxes over at random, along each axis."""
    boxes = cells["boxes"]
    for axis, size in enumerate((HEIGHT, WIDTH)):
        if tf.random.uniform(()) < 0.5:
            image, is_moved = tf.reverse(image, [axis]), np.arange(4) % 2 == axis
            boxes = tf.where(is_moved & (boxes >= 0), size - tf.roll(boxes, 2, -1), boxes)
    return image, {**cells, "boxes": boxes}


def train(model, images, cells, epochs, rate):
    """Train the float model or the quantized one: the code is the same."""
    data = tf.data.Dataset.from_tensor_slices((images, cells)).shuffle(len(images)).map(flipped)
    data = data.batch(BATCH, drop_remainder=True)
    schedule = keras.optimizers.schedules.CosineDecay(rate, epochs * len(data))
    model.compile(keras.optimizers.Adam(schedule))
    model.fit(data, epochs=epochs, shuffle=False, verbose=2)


def draw(image, found, zoom=2):
    """An image with the likelier of its boxes. `found` has the file's outputs for that image."""
    picture = Image.fromarray(np.uint8(image)).resize((zoom * WIDTH, zoom * HEIGHT))
    pen = ImageDraw.Draw(picture)
    for box, label, score in zip(found["boxes"], found["labels"], found["confidence"], strict=True):
        if score > 0.45:
            (name, colour), (top, left, bottom, right) = list(COLOURS.items())[label], zoom * box
            pen.rectangle((left, top, right, bottom), outline=colour, width=2)
            pen.text((left + 4, top + 2), f"{name} {score:.2f}", colour)
    return picture


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--encoder", default=ENCODER, help="a preset of keras-hub's")
    parser.add_argument("--epochs", type=int, default=5, help="of training in float")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    (x, y), (x_test, _) = read(args.folder, "train"), read(args.folder, "test")
    model = retinanet(args.encoder)
    train(model, x, y, args.epochs, rate=4e-4)

    q = kqat.quantize_model(model, calibration_data=x[:64])
    kqat.export(q, "model.tflite")
    print(kqat.verify(q, "model.tflite", x_test[:4]).verdict)

    found = kqat.TFLiteModel("model.tflite").predict(x_test[:1])
    print("Cells in the first test image:", found["num_detections"][0])
    draw(x_test[0], {name: values[0] for name, values in found.items()}).save("boxes.jpg")
