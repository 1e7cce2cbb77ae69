"""`Converter`: a float model and the user's options, to convert as often as a search needs.

`quantize_model` and `auto_quantize` each start by making one. The search asks it for a new
conversion whenever it keeps further layers in float.
"""

import copy
import glob
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kqat.annotate import Rule
from kqat.convert import tasks
from kqat.convert.conversion import Conversion, convert
from kqat.convert.original import Original, check_is_float_model
from kqat.convert.own_steps.model import carry_over
from kqat.convert.own_steps.overrides import OwnSteps
from kqat.convert.passes.choices import Annotator
from kqat.convert.passes.overrides import Override
from kqat.core import KqatError, compat
from kqat.core.targets import find_target
from kqat.scheme import Scheme
from kqat.search.float_advice import convert_with_advice


class Converter:
    """Checks the arguments of `quantize_model` and `auto_quantize`, and makes their conversions.

    Args:
        model: The float model.
        data: The calibration data, or None.
        input_shape: The shape of one example, for a model that states none. It may be None.
        rules: The user's rules.
        target: The target's name, or None.
        scheme: The options of `Scheme` that the user gave, by name.

    Attributes:
        original: The float model, with its symbolic inputs and a sample batch.
        target: The target that the user named, or None.
        has_chosen_bits: Whether the user gave `bits` for the whole model.
        made_dynamic: For each call of `with_dynamic` that led to this converter, its layers.

    Raises:
        KqatError: If an argument is not valid, or the model does not run.
    """

    def __init__(
        self,
        model: compat.Model,
        data: Any,
        input_shape: Any,
        rules: Sequence[Rule],
        target: str | None,
        scheme: Mapping[str, Any],
    ) -> None:
        self._options = Scheme().updated(scheme)
        if not isinstance(rules, (list, tuple)) or not all(isinstance(r, Rule) for r in rules):
            raise KqatError(f"rules={rules!r} is not valid. Give a list of kqat.Rule.")
        self.target, self.has_chosen_bits = find_target(target), "bits" in scheme
        check_is_float_model(model)
        self._rules, self._given = rules, scheme
        self.made_dynamic: tuple[frozenset[str], ...] = ()
        self._own_steps = OwnSteps(model)
        if data is None and input_shape is None and tasks.has_numeric_preprocessor(model):
            input_shape = tasks.usual_shape(model)
        with compat.PROCESS_LOCK, compat.tfmot_wrappers_bypassed(model):
            network, data = tasks.as_predicted(model), tasks.tokenized(model, data)
            self.original = Original(network, data, input_shape)

    def with_dynamic(self, names: Iterable[str]) -> "Converter":
        """Copy the converter, to make these layers dynamic on a CPU besides any earlier ones."""
        changed = copy.copy(self)
        changed.made_dynamic = (*self.made_dynamic, frozenset(names))
        return changed

    def convert(self, floats: Sequence[str] = (), has_parts: bool = True) -> Conversion:
        """Convert the model. The result has no activation ranges yet.

        Args:
            floats: The names of the layers that the search keeps in float. If there are any, the
                conversion gets overrides that ask for float ports. Like all overrides, those take
                effect in the models that `apply_plan` builds from it.
            has_parts: Whether the layers that the model's own `train_step` or the like calls are
                quantized on their own, as parts.

        Raises:
            KqatError: If a layer has no integer form, or a rule cannot take effect.
        """
        skips = [Rule(glob.escape(name), skip=True) for name in floats]
        target_name = self.target.name if self.target else None

        def convert_with(first: Sequence[Rule]) -> Conversion:
            rules = [*first, *self._rules, *skips]
            annotator = Annotator(self._options, rules, self._given, target_name)
            annotator.made_dynamic = frozenset().union(*self.made_dynamic)
            # A layer that the model's own steps call is quantized apart, to round in full there.
            apart = self._own_steps.called_layers(self.original.inputs) if has_parts else ()
            return convert(self.original, apart, annotator)

        with compat.PROCESS_LOCK, compat.tfmot_wrappers_bypassed(self.original.model):
            conversion = convert_with_advice(convert_with, self.target)
        overrides = conversion.annotator.overrides
        for node in conversion.graph.nodes() if floats else ():
            if node.op in ("Input", "Item"):
                overrides[node] = Override(needs_floats=True)
            if node.op == "FloatLayer" and node.payload.name in floats:
                overrides[node] = Override(notes=("kept in float",))
        for node in conversion.graph.nodes():
            if node.op == "Linear" and conversion.annotator.made_dynamic & set(node.origins):
                overrides[node] = Override(notes=("dynamic",))
        return conversion

    def final_model(self, conversion: Conversion, floats: Sequence[str]) -> compat.Model:
        """Return the conversion's model, after giving it the float model's own training steps.

        It warns if there are `floats`, the names of the layers that kqat chose to keep in float.
        """
        if floats:
            warnings.warn(
                f"No integer form keeps the answers of model '{conversion.q.name}', so these "
                f"layers stay in float: {', '.join(floats)}. Its file takes and gives floats. For "
                "a target without them, move those layers' work out of the model.",
                stacklevel=3,
            )
        if self._own_steps.names or tasks.preprocessor_of(self._own_steps.model):
            carry_over(self._own_steps, conversion)
        return conversion.q
