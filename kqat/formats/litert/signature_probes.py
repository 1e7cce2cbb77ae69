"""Getting the inner values of a language model's file, for `kqat.verify`.

One signature runs over a whole text, and its calls' parts are joined into the model's own tensors.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kqat.formats.deployed.content import File, Signature, Tensor
from kqat.formats.deployed.lowering import Lowered
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.decoding.positions import Keys, along_positions
from kqat.formats.litert.decoding.signatures import Part
from kqat.formats.litert.running.interpreter import Runner
from kqat.formats.litert.running.text import TextRunner
from kqat.formats.verification.probing import Seen


class SignatureProbes:
    """Runs a copy of a file in which one signature also gives the model's tensors.

    Args:
        file: The file under test.
        lowered: A fresh export of the model, whose tensors pair up with the file's by name.
        signature: The signature's name.
        kernels: The set of kernels to run it on.
    """

    def __init__(self, file: File, lowered: Lowered, signature: str, kernels: str) -> None:
        self._file, self._signature, self._kernels = file, signature, kernels
        named = {0: Signature(file.signature, file.input_names, file.output_names)}
        named |= file.further_signatures
        index = next(index for index, each in named.items() if each.name == signature)
        graph, parts = file.subgraphs[index], lowered.decoded[signature]
        computed = {(y.name, y.shape): y for op in graph.operators for y in op.outputs}
        self._parts: dict[Tensor, Part] = {}
        for x in set(lowered.tensors.values()).intersection(parts):
            own = computed.get((parts[x].tensor.name, parts[x].tensor.shape))
            # Until they are masked, the scores of later keys are those of an empty cache.
            if own is not None and parts[x].positions.keys is not Keys.SCORES:
                self._parts[x] = parts[x]._replace(tensor=own)
        probes = [part.tensor for part in self._parts.values()]
        names = [*named[index].output_names, *(x.name for x in probes)]
        named[index] = named[index]._replace(output_names=names)
        subgraphs = list(file.subgraphs)
        subgraphs[index] = replace(graph, outputs=[*graph.outputs, *probes])
        self._probed = replace(file, subgraphs=subgraphs, further_signatures=named)
        self._probed.output_names = named.pop(0).output_names

    def __call__(self, codes: Sequence[np.ndarray]) -> Seen:
        """Run the file on `codes`, an array for each of the model's inputs, with no padding."""
        assert self._file.decoding is not None
        interpreter = Runner(flatbuffer.encode(self._probed), self._kernels).interpreter
        runner, length = TextRunner(self._probed, interpreter), self._file.decoding.length
        seen: Seen = {x.name: [] for x in self._parts}
        for ids in codes[self._file.decoding.language.tokens]:
            wholes = {x: np.zeros(x.shape, x.dtype) for x in self._parts}
            for start, results in runner.feed(self._signature, ids.tolist(), runner.empty_caches()):
                for x, (part, (place, _)) in self._parts.items():
                    count = part.shape[place.axis] * length // x.shape[place.axis]
                    at = (*[slice(None)] * (place.axis + 1), slice(start, start + count))
                    values = along_positions(results[part.name], place, count)
                    along_positions(wholes[x], place, length)[at] = values
            for x, whole in wholes.items():
                seen[x.name].append(_first_tokens(whole, self._parts[x], length, len(ids)))
        return seen


def _first_tokens(whole: np.ndarray, part: Part, length: int, count: int) -> np.ndarray:
    """Cut a tensor for `length` tokens down to that for the first `count`."""
    (place, keys), shape = part.positions, list(whole.shape)
    shape[place.axis] = -1
    kept = along_positions(whole, place, length).take(range(count), place.axis + 1).reshape(shape)
    return kept if keys is Keys.NONE else kept[..., :count]
