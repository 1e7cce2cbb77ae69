"""Recognizing a causal language model by what it computes.

Such a model takes token ids, perhaps with a padding mask, and gives for each position the scores of
the next token. Its answers are distributions, which `judging/next_tokens.py` judges. A file for it
can take a token at a time, with a cache of keys and values.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core.data import feeding
from kqat.core.data.sampling import Batch
from kqat.layers import Key, LayerCall, Mode, Replay, Signal

PADDING_ID = 0  # what Keras's `mask_zero` takes for padding
_TRIED_LENGTH = 4
_SCORES_AT_ONCE = 2**24
_FOUND: weakref.WeakKeyDictionary[Any, "Language | None"] = weakref.WeakKeyDictionary()  # by model


@dataclass(frozen=True)
class Language:
    """How a model of tokens takes its text and gives its scores.

    A file's metadata holds this record, so its field names cannot change.

    Attributes:
        vocabulary: How many tokens it knows.
        tokens: The position of the token ids among its inputs.
        mask: The position of the input that is 1 for a token and 0 for padding, or None.
        hides_zeros: Whether it takes the id 0 for padding.
        gives_probabilities: Whether it ends in a softmax. Otherwise it gives logits.
        is_causal: Whether each position's scores ignore the later tokens.
    """

    vocabulary: int
    tokens: int = 0
    mask: int | None = None
    hides_zeros: bool = False
    gives_probabilities: bool = False
    is_causal: bool = True

    def is_text(self, inputs: Sequence[Any]) -> Any:
        """Mark the tokens of a batch that are not padding, in the shape [examples, positions].

        `inputs` are arrays or tensors, and the result is of the same kind.
        """
        ids = inputs[self.tokens]
        is_text = ids != PADDING_ID if self.hides_zeros else ids == ids
        if self.mask is None:
            return is_text
        mask = inputs[self.mask]
        return is_text & (mask if mask.dtype == bool else mask != 0)

    def inputs_for(self, ids: np.ndarray, ports: Sequence[feeding.Port]) -> list[np.ndarray]:
        """Make the model's inputs for token ids of shape [examples, positions], with no padding."""
        arrays = (ids if i == self.tokens else np.ones_like(ids) for i in range(len(ports)))
        return [x.astype(port.dtype) for x, port in zip(arrays, ports, strict=True)]

    def in_small_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Split batches so that the scores of each fit in memory."""
        for batch in batches:
            size = max(_SCORES_AT_ONCE // (batch[0].shape[1] * self.vocabulary), 1)
            for start in range(0, len(batch[0]), size):
                yield [array[start : start + size] for array in batch]

    def any_text(self, length: int) -> np.ndarray:
        """Make one example of token ids that has no padding."""
        return 1 + np.arange(length)[None] % (self.vocabulary - 1)


def find_language(replay: Replay) -> Language | None:
    """Describe a model that scores its own vocabulary at each position. None for any other."""
    if replay.model not in _FOUND:
        _FOUND[replay.model] = _describe(replay)
    return _FOUND[replay.model]


def causal_language(replay: Replay) -> Language | None:
    """Give the result of `find_language` if the model does not look ahead, and else None."""
    language = find_language(replay)
    return language if language and language.is_causal else None


def _describe(replay: Replay) -> Language | None:
    inputs, outputs = feeding.model_ports(replay.model)
    shapes, ranks = {x.shape for x in inputs}, [len(x.shape) for x in (inputs[0], *outputs)]
    if len(inputs) > 2 or len(shapes) > 1 or ranks != [2, 3]:
        return None
    lookups, zero_tests, masks = _uses_of_inputs(replay)
    if len(lookups) != 1:
        return None
    ((tokens, lookup),) = lookups.items()
    mask = 1 - tokens if len(inputs) > 1 else None
    if mask is not None and mask not in masks:
        return None

    # Two texts that differ only in their last token show whether the model looks ahead.
    examples, length = inputs[0].shape
    batch = [np.ones((examples or 2, length or _TRIED_LENGTH), x.dtype) for x in inputs]
    batch[tokens][:, ::2] = 2
    batch[tokens][-1, -1] = 3 - batch[tokens][-1, -1]
    rows = []

    def note_rows(call: LayerCall, signals: list[Signal]) -> None:
        if call is lookup:
            rows.append(len(call.layer.operands(signals, call.site_index)[0]))

    try:
        (scores,) = replay.run(batch, Mode.FLOAT, note_rows)
    except tf.errors.InvalidArgumentError:  # it needs a longer text, or has too few tokens
        return None
    if scores.shape != (*batch[0].shape, rows[0]):
        return None
    changes = np.abs(scores[0] - scores[-1]).max(-1)
    is_causal = bool(changes[:-1].max(initial=0) < 1e-3 * changes[-1])
    last = replay.producers[replay.outputs[0]]
    while last.op.only_trains or last.site.op == "Quantize":
        last = replay.producers[last.reads[0]]
    if last.site.op == "Sigmoid":
        return None
    return Language(
        rows[0], tokens, mask, tokens in zero_tests, last.site.op == "Softmax", is_causal
    )


def _uses_of_inputs(replay: Replay) -> tuple[dict[int, LayerCall], set[int], set[int]]:
    """Follow the inputs through the calls that work on integers and flags.

    Returns:
        By an input's position, a call that looks up its ids in a table. Then the positions of the
        inputs that are tested for padding, and of those that mask attention.
    """
    origins = {key: {index} for index, key in enumerate(replay.inputs)}
    lookups, zero_tests, masks = dict[int, LayerCall](), set[int](), set[int]()
    for call in replay.deployed_calls():
        sources = set[int]().union(*(origins.get(key, ()) for key in data_inputs(call)))
        site, is_real = call.site, call.site.dtype == "float32"
        if (
            site.op == "GatherV2"
            and is_real
            and (site.rounds_constants or site.program.source(0) is None)
        ):
            lookups |= dict.fromkeys(sources, call)
        elif site.op == "Mask":
            masks |= sources
        elif not is_real or site.op == "Quantize":
            zero_tests |= sources if tests_for_padding(call) else set()
            origins[call.outputs[0]] = sources
    return lookups, zero_tests, masks


def data_inputs(call: LayerCall) -> list[Key]:
    """List the tensors that a call takes as operands, and not only to read their shapes."""
    program = call.site.program
    sources = map(program.source, range(len(program.results)))
    return [call.inputs[source] for source in sources if source is not None]


def tests_for_padding(call: LayerCall) -> bool:
    """Whether a call on token ids tells `PADDING_ID` from all others."""
    site, program = call.site, call.site.program
    if site.op in ("Equal", "NotEqual"):
        other = program.instructions[program.results[1]]
        return other.op == "Const" and np.all(np.equal(other.attrs["value"], PADDING_ID)).item()
    return site.op == "Cast" and site.dtype == "bool"
