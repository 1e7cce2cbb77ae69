"""What a model's own steps are, and which of its attributes they use."""

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, MethodType
from typing import Any

from kqat import compat

STEPS = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")
# The quantized graph stands for these.
_REPLACED = ("__init__", "call", "build", "get_config", "from_config")


class OwnSteps:
    """The methods of a model that are not Keras's, as read from their bytecode.

    Attributes:
        members: By name, what its class defines, and the methods that were bound to it later.
        names: Those of `STEPS` that it has. With none, it trains as any model does.
    """

    def __init__(self, model: compat.Model) -> None:
        self._model = model
        bound = {
            name: method.__func__
            for name, method in vars(model).items()
            if name in STEPS and isinstance(method, MethodType)
        }
        self.members = {**compat.own_members(type(model)), **bound}
        self.names = [name for name in STEPS if name in self.members]

    def attributes(self) -> dict[str, Any]:
        """The model's attributes that any of its own methods may use."""
        used = self._mentioned(self.members) - compat.framework_attributes(self._keras)
        return {
            name: value
            for name, value in vars(self._model).items()
            if name in used and not isinstance(value, self._keras.optimizers.Optimizer)
        }

    def needed_to_train(self) -> set[str]:
        """The names that compiling and stepping may use."""
        return self._mentioned([*self.names, "compile", "metrics"])

    def called_layers(self) -> list[compat.Layer]:
        """The layers with weights that a step calls for itself, as in `self.encoder(x)`."""
        names = {
            instruction.argval
            for code in self._reached(self.names)
            for instruction in dis.get_instructions(code)
            if _loads_method(instruction)
        }
        found = (getattr(self._model, name, None) for name in sorted(names))
        layers = (x for x in found if isinstance(x, self._keras.layers.Layer) and x.weights)
        return list({id(layer): layer for layer in layers}.values())

    @property
    def _keras(self) -> compat.Keras:
        return compat.keras_of(self._model)

    def _mentioned(self, methods: Iterable[str]) -> set[str]:
        codes = list(self._reached(methods))
        texts = {text for code in codes for text in code.co_consts if isinstance(text, str)}
        return texts.union(*(code.co_names for code in codes))  # a text may go to getattr

    def _reached(self, methods: Iterable[str]) -> Iterator[CodeType]:
        """The code of these methods, and of all the model's own that they name."""
        pending, seen = list(methods), set(_REPLACED)
        while pending:
            name = pending.pop()
            if name not in seen and name in self.members:
                seen.add(name)
                # A method may call the one that it overrides.
                versions = [vars(base).get(name) for base in type(self._model).__mro__]
                own = [self.members[name], *(v for v in versions if not _is_stock_function(v))]
                for code in (code for member in own for code in _codes(member)):
                    pending += code.co_names
                    yield code


def _function_of(member: Any) -> Any:
    member = member.fget if isinstance(member, property) else member
    return inspect.unwrap(member) if callable(member) else None


def _is_stock_function(member: Any) -> bool:
    return compat.is_stock_class(_function_of(member))


def _codes(member: Any) -> Iterator[CodeType]:
    """A method's code, and that of the functions and comprehensions inside it."""
    code = (
        member if isinstance(member, CodeType) else getattr(_function_of(member), "__code__", None)
    )
    if code is not None:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _codes(constant)


def _loads_method(instruction: dis.Instruction) -> bool:
    """Whether the instruction fetches `name` for a call `something.name(...)`."""
    if sys.version_info < (3, 12):
        return instruction.opname == "LOAD_METHOD"
    return instruction.opname == "LOAD_ATTR" and bool((instruction.arg or 0) & 1)
