"""The exception that kqat raises for anything that its user can put right."""


class KqatError(ValueError):
    """Bad input or an unsupported request. The message gives the cause and the remedy."""


class AccuracyWarning(UserWarning):
    """A quantized model has lost the float model's answers. `kqat.compare` gives the details."""
