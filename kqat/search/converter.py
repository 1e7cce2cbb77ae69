"""A float model together with what the user asked for it, to convert as often as a search needs."""

import copy
import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from kqat.annotate import Rule
from kqat.convert.conversion import Conversion, convert
from kqat.convert.original import Original, check_is_float_model
from kqat.convert.own_steps.model import carry_over
from kqat.convert.own_steps.reading import OwnSteps
from kqat.convert.passes.choices import Annotator, check_rules
from kqat.core import compat
from kqat.core.targets import check_target_name
from kqat.scheme import Scheme
from kqat.search.export_checks import converted


class Converter:
    """Checks the arguments of `quantize_model` and `auto_quantize`, and makes their conversions.

    Attributes:
        original: The float model.
        target: The device, if the user named one.
        has_chosen_bits: Whether the user gave `bits` for the whole model.
        has_parts: Whether the layers that the model's own steps call are quantized apart.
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
        check_rules(rules)
        check_target_name(target)
        check_is_float_model(model)
        self._model, self._rules, self._given = model, rules, scheme
        self.target, self.has_chosen_bits = target, "bits" in scheme
        self._own_steps, self.has_parts = OwnSteps(model), True
        with self._tracing():
            self.original = Original(model, data, input_shape)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        with compat.EXCLUSIVE, compat.tfmot_wrappers_bypassed(self._model):
            yield

    def convert(self, floats: Sequence[str] = ()) -> Conversion:
        """A model with no ranges yet. `floats` are the layers that kqat itself keeps in float."""
        skips = [Rule(glob.escape(name), skip=True) for name in floats]

        def convert_with(first: Sequence[Rule]) -> Conversion:
            rules = [*first, *self._rules, *skips]
            annotator = Annotator(self._options, rules, self._given, self.target)
            # A layer that the model's own steps call is quantized apart, to round in full there.
            apart = self._own_steps.called_layers(self.original.inputs) if self.has_parts else ()
            return convert(self.original, apart, annotator)

        with self._tracing():
            conversion = converted(convert_with, self.target)
        for node in conversion.graph.nodes() if floats else ():
            if node.op in ("Input", "Item"):
                node.attrs = {**node.attrs, "needs_floats": True}
            if node.op == "FloatLayer" and node.payload.name in floats:
                node.notes += ("kept in float",)
        return conversion

    def in_one_piece(self) -> "Converter":
        """A converter that quantizes no layer apart for the model's own steps."""
        whole = copy.copy(self)
        whole.has_parts = False
        return whole

    def finished(self, conversion: Conversion) -> compat.Model:
        """The conversion's model, with the float model's own training steps if it has any."""
        if self._own_steps.names:
            carry_over(self._own_steps, conversion)
        return conversion.q
