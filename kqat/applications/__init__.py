"""Float image classifiers that return logits, built with `tf.keras`.

They are ordinary Keras models, ready for `kqat.quantize_model`. `kqat train --model NAME` builds
them too.

- `lenet.py`, `mobilenet.py`, `resnet.py`: one family of networks each.
- `arguments.py`: the checks of their arguments, and the loading of Keras weights files.
- `timm_weights.py`: downloads and reads the PyTorch weights of ResNet50.
"""

from kqat.applications.lenet import LeNet5
from kqat.applications.mobilenet import MobileNetV2
from kqat.applications.resnet import ResNet50

__all__ = ["LeNet5", "MobileNetV2", "ResNet50"]
