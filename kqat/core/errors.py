"""The exception that kqat raises for anything that its user can put right."""

from collections.abc import Sequence


class KqatError(ValueError):
    """Bad input or an unsupported request. The message gives the cause and the remedy."""


class AccuracyWarning(UserWarning):
    """A quantized model has lost the float model's answers. `kqat.compare` gives the details."""


class NoIntegerForm(KqatError):
    """Layers that keeping in float might save. Only a trial can tell whether to advise that.

    Attributes:
        cause: What is wrong with them.
        layers: Their names.
        remedy: What would help in any case.
    """

    def __init__(self, cause: str, layers: Sequence[str], remedy: str) -> None:
        super().__init__(cause + remedy)
        self.cause, self.layers, self.remedy = cause, layers, remedy
