"""Every setting of a training run, declared once with its default, its help and its check.

`kqat.cli.arguments` makes a flag of each field, and `run.json` stores each by name. This module
imports no TensorFlow, so that `kqat --help` is quick.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kqat.core import KqatError
from kqat.scheme import Scheme

SAMPLE = "sample"  # the name of the bundled data set
NETWORKS = ("lenet5", "resnet50", "mobilenetv2", "lenet-prelu")
_SCHEME = Scheme()

# A test of one value, and the words for the values that pass it.
Check = tuple[Callable[[Any], bool], str]
_POSITIVE: Check = (lambda value: 0 < value < math.inf, "above 0")
_NOT_NEGATIVE: Check = (lambda value: 0 <= value < math.inf, "0 or more")
_FRACTION: Check = (lambda value: 0 <= value < 1, "from 0 up to, but not including, 1")
_FINITE: Check = (math.isfinite, "finite")
_SEED: Check = (lambda value: 0 <= value < 2**31, "from 0 to 2147483647")


def _setting(
    default: Any,
    help: str,
    check: Check | None = None,
    may_change: bool = False,
    section: str | None = None,
    **argparse_options: Any,
) -> Any:
    """Declare a field of `Settings`.

    Args:
        default: The value if no flag gives one.
        help: The flag's help text.
        check: The test that each of its values must pass, if any.
        may_change: Whether a resumed run may give it another value.
        section: A heading of `--help`, for this flag and those after it, up to the next heading.
        **argparse_options: For `add_argument`, such as `choices`. The field's annotation gives the
            type and the number of values.
    """
    metadata = {"help": help, "check": check, "may_change": may_change, "section": section}
    return dataclasses.field(default=default, metadata={**metadata, "argparse": argparse_options})


# fmt: off
@dataclass(frozen=True)
class Settings:
    """The settings of a run. Each field's help text says what it means.

    None means that the data or the model decides. Building a Settings checks every value and their
    combination, and raises a KqatError that names the flag.
    """

    dataset: str = _setting(
        SAMPLE, "'sample', a name of tensorflow-datasets, or the path of IDX files, "
        "CIFAR-10 batches, an .npz file or class folders", may_change=True, metavar="NAME|PATH",
        section="data")
    data_dir: str | None = _setting(
        None, "where tensorflow-datasets keeps its data", may_change=True, metavar="DIR")
    split: str | None = _setting(
        None, "what to evaluate on (val, else test, else a held-out tenth)",
        choices=("val", "test", "train", "holdout"))
    classes: int | None = _setting(None, "number of classes (as in the data)", _POSITIVE)
    image_size: tuple[int, ...] | None = _setting(
        None, "side, or height and width, to resize to", _POSITIVE, metavar="PIXELS")
    white: float | None = _setting(
        None, "scale pixels to 0..WHITE, such as 1 or 255, before mean and deviation", _POSITIVE,
        metavar="WHITE")
    mean: tuple[float, ...] | None = _setting(
        None, "mean to subtract: one, or one a channel", _FINITE)
    std: tuple[float, ...] | None = _setting(None, "deviation to divide by", _POSITIVE)
    crop_padding: int = _setting(
        0, "augment: pad by this many pixels, then crop at random", _NOT_NEGATIVE)
    flip: bool = _setting(False, "augment: flip left to right at random")

    model: str = _setting(
        "lenet5", f"{', '.join(NETWORKS)}, or a .keras file such as a checkpoint",
        metavar="NAME|FILE", section="model")
    weights: str | None = _setting(
        None, "'imagenet' or a weights file, for a named network", metavar="NAME|FILE")
    precision: str | None = _setting(
        None, "dtype policy (the model's own)",
        choices=("float32", "mixed_float16", "mixed_bfloat16"))
    loss_scale: float = _setting(2.0**15, "first loss scale under mixed_float16", _POSITIVE)

    float_epochs: int | None = _setting(
        None, "epochs in float before quantizing (5 from scratch, else 0)", _NOT_NEGATIVE,
        section="training")
    float_learning_rate: float = _setting(
        3e-3, "peak rate of those epochs", _POSITIVE, metavar="RATE")
    epochs: int = _setting(3, "epochs with quantization", _NOT_NEGATIVE, may_change=True)
    steps: int | None = _setting(
        None, "steps with quantization, in place of --epochs", _NOT_NEGATIVE, may_change=True)
    learning_rate: float = _setting(1e-4, "peak rate with quantization", _POSITIVE, metavar="RATE")
    float_only: bool = _setting(False, "do not quantize: train --epochs in float too")
    max_steps: int | None = _setting(
        None, "stop each phase at this step, without shortening its schedule", _POSITIVE,
        may_change=True)
    batch_size: int = _setting(32, "examples a step, over all devices", _POSITIVE)
    accumulate: int = _setting(
        1, "work through a batch in this many parts, to save memory", _POSITIVE)
    optimizer: str = _setting("adam", "optimizer", choices=("adam", "sgd"))
    momentum: float = _setting(0.9, "momentum of sgd", _FRACTION)
    schedule: str = _setting(
        "cosine", "decay of the rate over each phase",
        choices=("constant", "cosine", "polynomial", "linear", "steps"))
    warmup_steps: int = _setting(0, "steps of linear warm-up", _NOT_NEGATIVE)
    weight_decay: float = _setting(0.0, "L2 decay of kernels, added to the gradient", _NOT_NEGATIVE)
    label_smoothing: float = _setting(0.0, "probability taken from the true class", _FRACTION)
    seed: int = _setting(0, "seed of weights, order and augmentation", _SEED)

    bits: tuple[int, int] = _setting(_SCHEME.bits, "bit widths", section="quantization")
    per_channel: tuple[bool, bool] = _setting(_SCHEME.per_channel, "a scale for each channel")
    symmetric: tuple[bool, bool] = _setting(_SCHEME.symmetric, "zero point of 0")
    narrow_range: tuple[bool, bool] = _setting(_SCHEME.narrow_range, "leave out the lowest code")
    bn_fold: bool = _setting(_SCHEME.bn_fold, "quantize the BN-folded kernel")
    quant_delay: tuple[int, int] = _setting(_SCHEME.quant_delay, "steps before rounding starts")
    freeze_bn: int | None = _setting(
        None, "step from which BN statistics stand still", metavar="STEP")
    freeze_ranges: int | None = _setting(None, "step from which ranges stand still", metavar="STEP")
    learned_ranges: bool = _setting(False, "train the step sizes by gradient")
    keep_structure: bool = _setting(
        _SCHEME.keep_structure, "keep pruned zeros and clustered values")
    skip: tuple[str, ...] = _setting((), "keep these layers in float", metavar="PATTERN")

    distribute: str = _setting(
        "off", "several devices here, or the workers of TF_CONFIG", may_change=True,
        choices=("off", "mirrored", "multi-worker"), section="distribution")
    devices: int | None = _setting(
        None, "devices to mirror over (every GPU, else one CPU)", _POSITIVE, may_change=True)
    sync_bn: bool = _setting(False, "take BN statistics over all devices")

    checkpoint_every: float = _setting(
        1.0, "epochs between checkpoints; may be a fraction", _POSITIVE, may_change=True,
        metavar="EPOCHS", section="output")
    keep_checkpoints: int = _setting(3, "checkpoints to keep", _POSITIVE, may_change=True)
    log_interval: float = _setting(
        5.0, "seconds between step lines; 0 prints every step", _NOT_NEGATIVE, may_change=True,
        metavar="SECONDS")
    evaluate: bool = _setting(True, "measure accuracy", may_change=True)
    eval_examples: int | None = _setting(None, "evaluate on this many examples (all)", _POSITIVE)
    formats: tuple[str, ...] = _setting(
        ("pb", "tflite"), "files to export", may_change=True, choices=("pb", "tflite", "onnx"))
    free_batch: bool = _setting(False, "export with a free batch axis", may_change=True)
    # fmt: on

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, list):  # from JSON or argparse
                object.__setattr__(self, field.name, value := tuple(value))
            values = value if isinstance(value, tuple) else [value]
            if value is not None and field.metadata["check"]:
                passes, words = field.metadata["check"]
                if not all(map(passes, values)):
                    raise KqatError(f"{flag(field.name)} must be {words}, not {value}.")
            if isinstance(field.default, bool) and not isinstance(value, bool):
                raise KqatError(f"{flag(field.name)} must be true or false, not {value!r}.")
            choices = field.metadata["argparse"].get("choices")
            if value is not None and choices and not set(values) <= set(choices):
                raise KqatError(f"{flag(field.name)} takes {', '.join(choices)}, not {value}.")
        if (self.scheme() != _SCHEME or self.skip) and self.float_only:
            raise KqatError("--float-only quantizes nothing. Leave out it or the scheme's options.")
        if self.image_size and len(self.image_size) > 2:
            raise KqatError("--image-size takes one side, or a height and a width.")
        if self.weights and self.model.lower() not in NETWORKS:
            raise KqatError(f"'{self.model}' brings its own weights. Leave out --weights.")
        if self.devices and self.distribute != "mirrored":
            raise KqatError("--devices needs --distribute mirrored.")
        if self.accumulate > 1 and self.distribute != "off":
            raise KqatError("--accumulate works on one device. Leave out it or --distribute.")

    def scheme(self) -> Scheme:
        """The quantization options, as `kqat.quantize_model` takes them."""
        given = Scheme(**{name: x for name, x in vars(self).items() if name in vars(_SCHEME)})
        # A scheme counts forward passes, and an accumulated step has several.
        parts = self.accumulate
        return dataclasses.replace(
            given,
            quant_delay=(given.quant_delay[0] * parts, given.quant_delay[1] * parts),
            freeze_bn=given.freeze_bn and given.freeze_bn * parts,
            freeze_ranges=given.freeze_ranges and given.freeze_ranges * parts,
        )

    @property
    def scales_pixels(self) -> bool:
        """Whether any of `--white`, `--mean` and `--std` was given."""
        return (self.white, self.mean, self.std) != (None, None, None)

    def updated(self, changes: Mapping[str, Any]) -> "Settings":
        """A copy with `changes`, which maps field names to values.

        A new `epochs` clears the old `steps`, and a new `distribute` clears the old `devices`.
        """
        if "epochs" in changes and changes.get("steps") is not None:
            raise KqatError("--epochs and --steps both give the length of the run. Give one.")
        outdated = {"epochs": "steps", "distribute": "devices"}
        cleared: dict[str, Any] = {old: None for new, old in outdated.items() if new in changes}
        return dataclasses.replace(self, **{**cleared, **changes})

    def resumed_with(self, changes: Mapping[str, Any]) -> "Settings":
        """A copy with `changes`. Raises a KqatError for a change that a resumed run may not make.
        """
        resumed = self.updated(changes)
        for field in dataclasses.fields(self):
            before, after = getattr(self, field.name), getattr(resumed, field.name)
            if before != after and not field.metadata["may_change"]:
                raise KqatError(
                    f"--resume cannot change {flag(field.name)} from {before} to {after}. To go on "
                    "with other settings, give a checkpoint as --model, and a new --out."
                )
        return resumed


def flag(name: str) -> str:
    """The flag of a setting: "--batch-size" for "batch_size"."""
    return "--" + name.replace("_", "-")
