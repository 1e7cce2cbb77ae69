"""Writes a `.tflite` file as C source for firmware. `kqat.export` does so for `.h` and `.cc`.

The source holds the file's bytes, the scales and zero points of its inputs and outputs, and the
data of a self-test. If TFLite Micro can run the file, it also gets the arena's size and some C++
functions: an operator resolver, the self-test, and for a streaming file `reset` and `step`.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from kqat.core.targets import MICRO
from kqat.formats.deployed.content import File, Tensor
from kqat.formats.deployed.streaming.clips import initial_states, io_tensors
from kqat.formats.litert.arena import arena_bytes
from kqat.formats.litert.compression import DECODER, with_decoders
from kqat.formats.litert.firmware.self_test import expected_outputs
from kqat.formats.litert.targets import faults_on

_PER_LINE = 16
_LITERALS = [f"0x{byte:02x}" for byte in range(256)]
_C_TYPES = {"float32": "float", "bool": "uint8_t"}
# The resolver's methods are the operators' names in camel case, but for these.
_ADDERS = {
    DECODER: "Decode",
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}
_INTERPRETER_HEADER = "tensorflow/lite/micro/micro_interpreter.h"
_RESOLVER_HEADER = "tensorflow/lite/micro/micro_mutable_op_resolver.h"
_NO_STATE = "(void)state;"  # avoids the compiler's warning about an unused parameter
_INVOKE = "if (interpreter.Invoke() != kTfLiteOk) return false;"


def c_source(file: File, content: bytes, path: Path, example: Sequence[np.ndarray]) -> bytes:
    """Make the C source for a `.tflite` file.

    Args:
        file: The file's content.
        content: Its bytes.
        path: Where the source will go. Its stem names the symbols. A `.h` file stands alone, and
            any other defines symbols that other files declare `extern`.
        example: The self-test's codes, with an array for each of the file's inputs.

    Returns:
        The source, in ASCII.
    """
    symbol = "g_" + re.sub(r"\W", "_", path.stem, flags=re.ASCII)
    source = _Source(symbol, is_header=path.suffix.lower() == ".h")
    source.array("unsigned char", "", [_LITERALS[byte] for byte in content], "alignas(16) ")
    source.scalar("unsigned int", "_len", str(len(content)))
    _add_ports(source, file, example)
    stored = with_decoders(file)
    if faults_on(file, MICRO):
        source.lines += ["", "// This model is for LiteRT. TFLite Micro cannot run it."]
    else:
        source.arena = arena_bytes(stored)
        _add_micro_functions(source, stored)
    return "\n".join([*source.preamble(), *source.lines, ""]).encode("ascii")


class _Source:
    """The lines of the source so far, and the declarations that other files need for them.

    The `name` of a scalar or an array is a suffix for the model's symbol.
    """

    def __init__(self, symbol: str, is_header: bool) -> None:
        self.symbol, self.is_header = symbol, is_header
        self.arena: int | None = None
        self.state_bytes: int | None = None
        self.lines: list[str] = []
        self._declarations: list[str] = []

    def _define(self, declarator: str, rest: str, prefix: str = "") -> None:
        self._declarations.append(f"extern const {declarator};")
        linkage = "static" if self.is_header else "extern"
        self.lines.append(f"{prefix}{linkage} const {declarator} = {rest}")

    def scalar(self, kind: str, name: str, literal: str) -> None:
        self._define(f"{kind} {self.symbol}{name}", f"{literal};")

    def array(self, kind: str, name: str, literals: Sequence[str], prefix: str = "") -> None:
        self._define(f"{kind} {self.symbol}{name}[]", "{", prefix)
        rows = (literals[start : start + _PER_LINE] for start in range(0, len(literals), _PER_LINE))
        self.lines += [*(f"  {', '.join(row)}," for row in rows), "};"]

    def function(self, comment: str, signature: str, body: Iterable[str]) -> None:
        self._declarations.append(f"{signature};")
        linkage = "static inline " if self.is_header else ""
        self.lines += ["", f"// {comment}", f"{linkage}{signature} {{"]
        self.lines += [*(f"  {line}" for line in body), "}"]

    def preamble(self) -> Iterator[str]:
        """The lines that go before `lines`. Call it once all of those are there."""
        arena = [f"enum {{ {self.symbol}_arena_size = {self.arena} }};"] if self.arena else []
        state_size = f"enum {{ {self.symbol}_state_size = {self.state_bytes} }};"
        state = [state_size] if self.state_bytes else []
        yield "// A TFLite model, written by kqat."
        if self.is_header:
            yield from ["#pragma once", "#ifndef __cplusplus", "#include <stdalign.h>", "#endif"]
        else:
            yield "// To use it from another file, declare there what you need of these:"
            yield from (f"//   {line}" for line in [*arena, *state, *self._declarations])
        yield "#include <stdint.h>"
        yield from ["#include <string.h>", "", state_size, ""] if state else [""]
        if arena:
            yield "// Enough for TFLite Micro's reference kernels. Others, such as CMSIS-NN's, can"
            yield "// need more: raise it until AllocateTensors() succeeds. Do not lower it to"
            yield "// arena_used_bytes(), which leaves out what that call borrows while it plans."
            yield from [*arena, ""]


def _add_ports(source: _Source, file: File, example: Sequence[np.ndarray]) -> None:
    """Define the grid and the self-test's data for each input and output."""
    expected, tolerances = expected_outputs(file, example)
    for role, names, tensors, arrays in (
        ("input", file.input_names, file.main.inputs, example),
        ("output", file.output_names, file.main.outputs, expected),
    ):
        for index, (name, tensor, array) in enumerate(zip(names, tensors, arrays, strict=True)):
            # As JSON, a name can neither end the comment nor join the next line to it.
            title = f"{role.title()} {index}, {json.dumps(name)}"
            source.lines += ["", f"// {title}: {tensor.dtype} {list(tensor.shape)}"]
            if tensor.scale is not None:
                source.lines.append("// A real value is (code - zero_point) * scale.")
                source.scalar("float", f"_{role}_{index}_scale", _literal(tensor.scale[0]))
                source.scalar("int32_t", f"_{role}_{index}_zero_point", str(tensor.zero_point[0]))
            source.array(_c_type(tensor), f"_test_{role}_{index}", list(map(_literal, array.flat)))
            if role == "output":
                tolerance = _literal(np.float32(tolerances[index]))
                source.scalar("float", f"_test_tolerance_{index}", tolerance)


def _c_type(tensor: Tensor) -> str:
    return _C_TYPES.get(tensor.dtype, f"{tensor.dtype}_t")


def _literal(value: np.generic) -> str:
    return f"{float(np.nan_to_num(value)):.9e}f" if value.dtype.kind == "f" else str(int(value))


def _adder(kind: str) -> str:
    """The method of `MicroMutableOpResolver` that registers this kind of operator."""
    return "Add" + _ADDERS.get(kind, kind.title().replace("_", ""))


def _add_micro_functions(source: _Source, file: File) -> None:
    """Define the C++ functions, which are compiled only where TFLite Micro's headers are found."""
    source.lines += ["", "#if defined(__cplusplus) && defined(__has_include)"]
    source.lines += [f'#if __has_include("{_INTERPRETER_HEADER}")']
    source.lines += [f'#include "{_INTERPRETER_HEADER}"', f'#include "{_RESOLVER_HEADER}"']
    source.function(
        "The operators of this model, and no others.",
        f"const tflite::MicroOpResolver& {source.symbol}_resolver()",
        _resolver_body(file),
    )
    source.function(
        "Runs the test input, and checks the outputs. Call AllocateTensors() first.",
        f"bool {source.symbol}_self_test(tflite::MicroInterpreter& interpreter)",
        _self_test_body(source.symbol, file),
    )
    if file.stream is not None:
        _add_stream_functions(source, file)
    source.lines += ["#endif", "#endif"]


def _resolver_body(file: File) -> Iterator[str]:
    kinds = sorted({operator.custom or operator.kind for operator in file.operators()})
    yield f"static tflite::MicroMutableOpResolver<{len(kinds)}> resolver;"
    yield "if (resolver.GetRegistrationLength() == 0) {"
    yield from (f"  resolver.{_adder(kind)}();" for kind in kinds)
    yield from ["}", "return resolver;"]


def _add_stream_functions(source: _Source, file: File) -> None:
    """Define `reset` and `step`, which keep a streaming file's states in the caller's memory.

    The states cannot stay in the arena, as that reuses an input's memory during a call.
    """
    first_input, first_output = map(len, io_tensors(file))
    resets, loads, stores, offset = [], [], [], 0
    for index, codes in enumerate(initial_states(file)):
        place, size = f"state + {offset}", codes.nbytes
        # A state of more than a byte has the zero point 0.
        resets.append(f"memset({place}, {int(codes.flat[0])}, {size});")
        before, after = f"input({first_input + index})", f"output({first_output + index})"
        loads.append(f"memcpy(interpreter.{before}->data.data, {place}, {size});")
        stores.append(f"memcpy({place}, interpreter.{after}->data.data, {size});")
        offset += size
    source.state_bytes, symbol = max(offset, 1), source.symbol
    comment = f"Begins a stream. `state` has {symbol}_state_size bytes."
    source.function(comment, f"void {symbol}_reset(unsigned char* state)", resets or [_NO_STATE])
    source.function(
        "Runs the frame that is in the first inputs, and moves `state` on.",
        f"bool {symbol}_step(tflite::MicroInterpreter& interpreter, unsigned char* state)",
        [*(loads or [_NO_STATE]), _INVOKE, *stores, "return true;"],
    )


def _self_test_body(symbol: str, file: File) -> Iterator[str]:
    def each(role: str, index: int, tensor: Tensor) -> tuple[str, str]:
        data = f"static_cast<{_c_type(tensor)}*>(interpreter.{role}({index})->data.data)[i]"
        return f"for (int i = 0; i < {math.prod(tensor.shape)}; ++i) {{", data

    for index, tensor in enumerate(file.main.inputs):
        loop, data = each("input", index, tensor)
        yield from [loop, f"  {data} = {symbol}_test_input_{index}[i];", "}"]
    yield _INVOKE
    for index, tensor in enumerate(file.main.outputs):
        loop, data = each("output", index, tensor)
        tolerance = f"{symbol}_test_tolerance_{index}"
        yield loop
        yield f"  const float error = static_cast<float>({data} - {symbol}_test_output_{index}[i]);"
        yield f"  if (!(-{tolerance} <= error && error <= {tolerance})) return false;"
        yield "}"
    yield "return true;"
