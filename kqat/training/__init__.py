"""What `kqat train` is made of: data, settings, recipes, schedules, checkpoints, distribution."""

from typing import Any

__all__ = ["fit"]


def __getattr__(name: str) -> Any:
    # `kqat --help` imports the settings from this package, and must not wait for TensorFlow.
    if name == "fit":
        from kqat.training.loop import fit

        return fit
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
