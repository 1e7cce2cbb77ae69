"""Float image classifiers that return logits, built with `tf.keras`."""

from kqat.applications.lenet import LeNet5
from kqat.applications.mobilenet import MobileNetV2
from kqat.applications.resnet import ResNet50

__all__ = ["LeNet5", "MobileNetV2", "ResNet50"]
