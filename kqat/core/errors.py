"""The exceptions and the warning that kqat gives its users.

A message names the layer or file, the cause and the remedy.
"""

from collections.abc import Sequence


class KqatError(ValueError):
    """Bad input or an unsupported request. The message gives the cause and the remedy."""


class AccuracyWarning(UserWarning):
    """A quantized model has lost the float model's answers. `kqat.compare` gives the details."""


class NoIntegerForm(KqatError):
    """Some layers cannot be quantized, and keeping them in float might help.

    `search/float_advice.py` catches this, and advises a skip only after it has tried one.

    Attributes:
        cause: What is wrong with the layers.
        layers: Their names.
        remedy: Advice that holds whether or not a skip works.
    """

    def __init__(self, cause: str, layers: Sequence[str], remedy: str) -> None:
        super().__init__(cause + remedy)
        self.cause, self.layers, self.remedy = cause, layers, remedy
