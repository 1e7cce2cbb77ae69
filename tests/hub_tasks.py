"""Tiny random tasks of keras-hub's, each with its preprocessor, and raw inputs for them."""

import numpy as np
import pytest
from support import disturbed

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "sea", "sky", "is", "no"]
SIZE, SCALING = (32, 32), {"scale": [0.017, 0.018, 0.019], "offset": [-2.1, -2.0, -1.8]}


def hub():
    return pytest.importorskip("keras_hub", exc_type=ImportError)


def photos(count=16, height=40, width=48, seed=0):
    """Smooth images in 0..255, each of its own colour."""
    random = np.random.default_rng(seed)
    coarse = random.uniform(0, 150, (count, height // 8, width // 8, 3))
    return np.float32(coarse.repeat(8, 1).repeat(8, 2) + random.uniform(0, 105, (count, 1, 1, 3)))


def sentences(count=32):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS[5:], random.integers(2, 9))) for _ in range(count)]


def encoder():
    """Its levels are P2 and P3."""
    return hub().models.ResNetBackbone([64], [3], [64, 8], [1, 1], [1, 2], "basic_block")


def image_classifier(**resizing):
    models, converter = hub().models, hub().layers.ResNetImageConverter(SIZE, **SCALING, **resizing)
    preprocessor = models.ResNetImageClassifierPreprocessor(converter)
    return disturbed(models.ResNetImageClassifier(encoder(), 5, preprocessor))


def segmenter():
    models, converter = hub().models, hub().layers.DeepLabV3ImageConverter(SIZE, **SCALING)
    backbone = models.DeepLabV3Backbone(encoder(), "P3", 2, [2], "P2", projection_filters=8)
    preprocessor = models.DeepLabV3ImageSegmenterPreprocessor(converter, resize_output_mask=True)
    return disturbed(models.DeepLabV3ImageSegmenter(backbone, 3, preprocessor=preprocessor))


def detector(box_format="yxyx"):
    models, layers = hub().models, hub().layers
    converter = layers.RetinaNetImageConverter(SIZE, **SCALING, bounding_box_format=box_format)
    model = models.RetinaNetObjectDetector(
        models.RetinaNetBackbone(encoder(), 2, 3, use_p5=True),
        2,
        box_format,
        layers.AnchorGenerator(box_format, 2, 3, 1, [0.5, 1.0], anchor_size=3),
        pre_logits_num_conv_layers=0,
        preprocessor=models.RetinaNetObjectDetectorPreprocessor(converter),
        prediction_decoder=layers.NonMaxSuppression(box_format, True, 0.3, 0.5, 20),
    )
    random = np.random.default_rng(0)
    for head, spread in ((model.classification_head, 0.1), (model.box_head, 0.01)):
        head.set_weights([random.normal(0, spread, w.shape) for w in head.get_weights()])
    return model


def text_classifier():
    models = hub().models
    preprocessor = models.BertTextClassifierPreprocessor(models.BertTokenizer(WORDS), 10)
    backbone = models.BertBackbone(len(WORDS), 1, 2, 16, 32, 0.0, max_sequence_length=10)
    model = models.BertTextClassifier(backbone, 2, preprocessor, dropout=0.0)
    # At their first sizes, the text would hardly matter.
    model.set_weights([12 * w if w.ndim > 1 else w for w in model.get_weights()])
    return model
