"""Named reference runs. Each lists the settings in which it differs from the defaults."""

from typing import Any

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

RECIPES: dict[str, dict[str, Any]] = {
    "resnet50-cifar10": {
        "model": "resnet50",
        "dataset": "cifar10",
        "image_size": (224,),
        "mean": IMAGENET_MEAN,
        "std": IMAGENET_STD,
        "batch_size": 128,
        "seed": 1,
        "float_epochs": 0,
        "epochs": 1,
        "optimizer": "sgd",
        "learning_rate": 0.005,
        "schedule": "cosine",
        "weight_decay": 1e-4,
        "label_smoothing": 0.1,
        "keep_checkpoints": 50,
        "log_interval": 0.0,
    },
    "lenet-mixed": {
        "model": "lenet-prelu",
        "dataset": "mnist",
        "image_size": (28,),
        "precision": "mixed_float16",
        "loss_scale": 500.0,
        "batch_size": 32,
        "float_epochs": 1,
        "float_learning_rate": 1e-3,
        "steps": 30,
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "schedule": "constant",
        "eval_examples": 3200,
        "free_batch": True,
    },
    "resnet50-parallel": {
        "model": "resnet50",
        "dataset": "cifar10",
        "image_size": (224,),
        "mean": (0.4465, 0.4822, 0.4914),
        "std": (0.2010, 0.1994, 0.2023),
        "crop_padding": 4,
        "flip": True,
        "batch_size": 4,
        "seed": 1,
        "float_epochs": 0,
        "epochs": 1,
        "optimizer": "sgd",
        "learning_rate": 0.01,
        "schedule": "constant",
        "checkpoint_every": 5.0,
        "keep_checkpoints": 10,
        "log_interval": 0.0,
    },
}
