"""The advice in the error for a layer that has no integer form.

The usual remedy is to keep the layer in float. Before the error says so, the conversion is run
again with that rule and given a trial export, so that the advice never fails.
"""

import glob
import warnings
from collections.abc import Callable, Sequence

from kqat.annotate import Rule
from kqat.convert.conversion import Conversion
from kqat.core import KqatError, NoIntegerForm
from kqat.core.targets import Target
from kqat.formats.trial_export import tflite_obstacle

_Convert = Callable[[Sequence[Rule]], Conversion]


def convert_with_advice(convert: _Convert, target: Target | None) -> Conversion:
    """Convert a model. If a layer has no integer form, raise an error with tested advice.

    Args:
        convert: Converts the model, with the given rules placed before the user's.
        target: The target that the user named, if any.

    Raises:
        KqatError: If a layer has no integer form.
    """
    try:
        return convert(())
    except NoIntegerForm as error:
        with warnings.catch_warnings(action="ignore"):
            advice = _advice(convert, error.layers, target)
        raise KqatError(f"{error.cause}{error.remedy} {advice}") from error.__cause__


def _advice(convert: _Convert, layers: Sequence[str], target: Target | None) -> str:
    """Say whether skipping these layers, and any others that then fail, gives a file."""
    patterns = list(map(glob.escape, layers))
    try:
        skipped = convert([Rule(pattern, skip=True) for pattern in patterns])
        fault = tflite_obstacle(skipped.q, skipped.original.sample, target, tests_all=True)
    except NoIntegerForm as error:
        if more := [name for name in error.layers if name not in layers]:
            return _advice(convert, [*layers, *more], target)
        return "Keeping that in float would not help."
    except KqatError as error:
        return f"Keeping that in float would not help.\n{error}"
    if fault is not None:
        return f"A Rule could keep that in float, but only for a .pb file: {fault.reason}."
    rules = ", ".join(f'kqat.Rule("{pattern}", skip=True)' for pattern in patterns)
    return f"Or keep that in float with rules=[{rules}]."
