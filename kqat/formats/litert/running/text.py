"""Running a language model's file as an app does: a prompt at once, and then a token at a time.

`TFLiteModel` generates and predicts with `TextRunner`. To the rest of kqat, `as_whole_model` makes
the file look like one that takes a whole text.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from scipy.special import softmax

from kqat.core import KqatError
from kqat.formats.deployed.content import FREE, Decoding, File, Subgraph, Tensor
from kqat.formats.litert.decoding.signatures import DECODE, INPUT_POS, LOGITS, TOKENS

Values = dict[str, np.ndarray]  # a call's inputs or outputs, by name


def as_whole_model(file: File) -> File:
    """Describe a language model's file by its model's own inputs and output, with no operators."""
    assert file.decoding is not None
    decoding, vocabulary = file.decoding, file.decoding.language.vocabulary
    inputs = [Tensor(name, (1, 1), dtype, (1, FREE)) for name, dtype in decoding.inputs]
    output = Tensor(decoding.output, (1, 1, vocabulary), "float32", (1, FREE, vocabulary))
    names = [x.name for x in inputs]
    whole = [Subgraph(inputs, [output])]
    return replace(file, subgraphs=whole, input_names=names, output_names=[output.name])


class TextRunner:
    """Calls the signatures of a language model's `file`, which `interpreter` has loaded."""

    def __init__(self, file: File, interpreter: Any) -> None:
        assert file.decoding is not None
        self._decoding: Decoding = file.decoding
        self._caches = dict(zip(file.input_names[2:], file.main.inputs[2:], strict=True))
        ((index, prefill),) = file.further_signatures.items()
        self.prefill_name = prefill.name
        self._counts = {DECODE: 1, prefill.name: file.subgraphs[index].inputs[1].shape[0]}
        self._calls = {name: interpreter.get_signature_runner(name) for name in self._counts}

    def empty_caches(self) -> Values:
        return {name: np.zeros(x.shape, x.dtype) for name, x in self._caches.items()}

    def feed(
        self, signature: str, ids: Sequence[int], caches: Values, first: int = 0
    ) -> Iterator[tuple[int, Values]]:
        """Pass the tokens `ids[first:]` through a signature, and update `caches` in place.

        A short last run is filled up, and one that would overrun the caches starts earlier. What
        the filling leaves in the caches is overwritten before any token attends to it.

        Yields:
            The position of each call's first token, and that call's outputs.
        """
        count = self._counts[signature]
        for start in range(first, len(ids), count):
            start = min(start, self._decoding.length - count)
            positions = np.arange(start, start + count, dtype=np.int32)
            tokens = np.take(np.asarray(ids, np.int32), positions, mode="clip")[None]
            results = self._calls[signature](**{TOKENS: tokens, INPUT_POS: positions}, **caches)
            caches.update({name: results[name] for name in caches})
            yield start, results

    def generate(self, token_ids: Any, max_length: int, stop: Collection[int]) -> np.ndarray:
        """Decode greedily. See `TFLiteModel.generate`."""
        ids = self._checked(token_ids, "The prompt", self._decoding.context).tolist()
        if not isinstance(max_length, Integral) or max_length < 1:
            raise KqatError(f"max_length={max_length!r} is not valid. Give 1 or more tokens.")
        caches = self.empty_caches()
        for _ in self.feed(self.prefill_name, ids[:-1], caches) if caches else ():
            pass
        while len(ids) < min(max_length, self._decoding.context):
            ((_, results),) = self.feed(DECODE, ids, caches, len(ids) - 1)
            ids.append(int(results[LOGITS].argmax()))
            if ids[-1] in stop:
                break
        return np.array(ids, np.int32)

    def runs(self, runs: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
        """Give the model's own output for each run's inputs, which hold one text each."""
        return [[self._scores(inputs)[None]] for inputs in runs]

    def _scores(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Score the next token at each position of one text. Padding gets logits of 0."""
        language = self._decoding.language
        is_text = language.is_text(inputs)[0]
        if np.any(is_text[1:] > is_text[:-1]):
            raise KqatError(
                "A text has padding before a token. This file takes it only at the end."
            )
        logits = np.zeros((len(is_text), language.vocabulary), np.float32)
        ids = inputs[language.tokens][0][is_text].astype(np.int32)
        ids = self._checked(ids, "A text", self._decoding.length) if is_text.any() else ids
        for position, results in self.feed(DECODE, ids.tolist(), self.empty_caches()):
            logits[position] = results[LOGITS].ravel()
        return softmax(logits, -1) if language.gives_probabilities else logits

    def _checked(self, token_ids: Any, what: str, most: int) -> np.ndarray:
        ids, vocabulary = np.asarray(token_ids), self._decoding.language.vocabulary
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
            raise KqatError(
                f"{what} has the shape {ids.shape} and the type {ids.dtype}. Give one list of "
                "token ids, with at least one."
            )
        if ids.min() < 0 or ids.max() >= vocabulary:
            raise KqatError(
                f"{what} has ids outside the model's 0 to {vocabulary - 1}. Use its own tokenizer."
            )
        if len(ids) > most:
            raise KqatError(
                f"{what} has {len(ids)} tokens, and the file's context is {most}. Shorten it, or "
                "export with a larger context."
            )
        return ids
