"""A `.tflite` file as source for firmware: its bytes, its grids, its operators, and a self-test."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kqat.core.targets import MICRO
from kqat.formats.deployed.content import File, Tensor
from kqat.formats.deployed.streams import first_states, model_ends
from kqat.formats.litert.arena import arena_bytes
from kqat.formats.litert.compression import DECODER, with_decoders
from kqat.formats.litert.self_test import expected_outputs
from kqat.formats.litert.targets import faults_on

_PER_LINE = 16
_LITERALS = [f"0x{byte:02x}," for byte in range(256)]
_C_TYPES = {"float32": "float", "bool": "uint8_t"}
# The resolver's methods are the operators' names in camel case, but for these.
_ADDERS = {
    DECODER: "Decode",
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}
_MICRO_HEADERS = [
    f"tensorflow/lite/micro/micro_{x}.h" for x in ("interpreter", "mutable_op_resolver")
]


def c_source(file: File, content: bytes, path: Path, example: Sequence[np.ndarray]) -> bytes:
    """A header stands alone. A source file defines symbols that others declare `extern`.

    `example` has the self-test's codes for each input.
    """
    source = _Source(
        "g_" + re.sub(r"\W", "_", path.stem, flags=re.ASCII), path.suffix.lower() == ".h"
    )
    rows = (content[start : start + _PER_LINE] for start in range(0, len(content), _PER_LINE))
    literals = [" ".join(_LITERALS[byte] for byte in row) for row in rows]
    source.array("unsigned char", "", literals, aligned=True)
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
    """The file's lines, and the declarations that other files need for them."""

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

    def array(self, kind: str, name: str, rows: Sequence[str], aligned: bool = False) -> None:
        self._define(f"{kind} {self.symbol}{name}[]", "{", "alignas(16) " if aligned else "")
        self.lines += [*(f"  {row}" for row in rows), "};"]

    def function(self, signature: str, body: Sequence[str]) -> None:
        self._declarations.append(f"{signature};")
        linkage = "static inline " if self.is_header else ""
        self.lines += [f"{linkage}{signature} {{", *(f"  {line}" for line in body), "}"]

    def _state_size(self) -> str:
        return f"enum {{ {self.symbol}_state_size = {self.state_bytes} }};"

    def preamble(self) -> Iterator[str]:
        arena = [f"enum {{ {self.symbol}_arena_size = {self.arena} }};"] if self.arena else []
        yield "// A TFLite model, written by kqat."
        if self.is_header:
            yield from ["#pragma once", "#ifndef __cplusplus", "#include <stdalign.h>", "#endif"]
        else:
            yield "// To use it from another file, declare there what you need of these:"
            sizes = [*arena, self._state_size()] if self.state_bytes else arena
            yield from (f"//   {line}" for line in [*sizes, *self._declarations])
        yield from ["#include <stdint.h>", *["#include <string.h>"] * bool(self.state_bytes), ""]
        if self.state_bytes:
            yield from [self._state_size(), ""]
        if arena:
            yield "// Enough for TFLite Micro's reference kernels. Others, such as CMSIS-NN's, can"
            yield "// need more: raise it until AllocateTensors() succeeds. Do not lower it to"
            yield "// arena_used_bytes(), which leaves out what that call borrows while it plans."
            yield from [*arena, ""]


def _add_ports(source: _Source, file: File, example: Sequence[np.ndarray]) -> None:
    expected, tolerances = expected_outputs(file, example)
    for role, names, tensors, arrays in (
        ("input", file.input_names, file.main.inputs, example),
        ("output", file.output_names, file.main.outputs, expected),
    ):
        for index, (name, tensor, array) in enumerate(zip(names, tensors, arrays, strict=True)):
            # As JSON, a name can neither end the comment nor join the next line to it.
            title = (
                f"{role.title()} {index}, {json.dumps(name)}: {tensor.dtype} {list(tensor.shape)}"
            )
            source.lines += ["", f"// {title}"]
            if tensor.scale is not None:
                source.lines.append("// A real value is (code - zero_point) * scale.")
                source.scalar("float", f"_{role}_{index}_scale", _literal(tensor.scale[0]))
                source.scalar("int32_t", f"_{role}_{index}_zero_point", str(tensor.zero_point[0]))
            values = [f"{_literal(value)}," for value in array.ravel()]
            rows = [" ".join(values[i : i + _PER_LINE]) for i in range(0, len(values), _PER_LINE)]
            source.array(_c_type(tensor), f"_test_{role}_{index}", rows)
            if role == "output":
                source.scalar(
                    "float", f"_test_tolerance_{index}", _literal(np.float32(tolerances[index]))
                )


def _c_type(tensor: Tensor) -> str:
    return _C_TYPES.get(tensor.dtype, f"{tensor.dtype}_t")


def _literal(value: np.generic) -> str:
    return f"{float(np.nan_to_num(value)):.9e}f" if value.dtype.kind == "f" else str(int(value))


def _adder(kind: str) -> str:
    return "Add" + _ADDERS.get(kind, kind.title().replace("_", ""))


def _add_micro_functions(source: _Source, file: File) -> None:
    symbol = source.symbol
    kinds = sorted({operator.custom or operator.kind for operator in file.operators()})
    source.lines += [
        "",
        "#if defined(__cplusplus) && defined(__has_include)",
        f'#if __has_include("{_MICRO_HEADERS[0]}")',
        *(f'#include "{header}"' for header in _MICRO_HEADERS),
        "",
        "// The operators of this model, and no others.",
    ]
    source.function(
        f"const tflite::MicroOpResolver& {symbol}_resolver()",
        [
            f"static tflite::MicroMutableOpResolver<{len(kinds)}> resolver;",
            "if (resolver.GetRegistrationLength() == 0) {",
            *(f"  resolver.{_adder(kind)}();" for kind in kinds),
            "}",
            "return resolver;",
        ],
    )
    source.lines += [
        "",
        "// Runs the test input, and checks the outputs. Call AllocateTensors() first.",
    ]
    source.function(
        f"bool {symbol}_self_test(tflite::MicroInterpreter& interpreter)",
        list(_self_test(symbol, file)),
    )
    if file.stream is not None:
        _add_stream_functions(source, file)
    source.lines += ["#endif", "#endif"]


def _add_stream_functions(source: _Source, file: File) -> None:
    """The states live outside the arena, in which an input's memory is used again during a call."""
    first_input, first_output = map(len, model_ends(file))
    resets, loads, stores, offset = [], [], [], 0
    for index, codes in enumerate(first_states(file)):
        place, size = f"state + {offset}", codes.nbytes
        # A state of more than a byte has the zero point 0.
        resets.append(f"memset({place}, {int(codes.flat[0])}, {size});")
        loads.append(
            f"memcpy(interpreter.input({first_input + index})->data.data, {place}, {size});"
        )
        stores.append(
            f"memcpy({place}, interpreter.output({first_output + index})->data.data, {size});"
        )
        offset += size
    source.state_bytes, symbol = max(offset, 1), source.symbol
    source.lines += ["", f"// Begins a stream. `state` has {symbol}_state_size bytes."]
    source.function(f"void {symbol}_reset(unsigned char* state)", resets or ["(void)state;"])
    source.lines += ["", "// Runs the frame that is in the first inputs, and moves `state` on."]
    invoke = "if (interpreter.Invoke() != kTfLiteOk) return false;"
    source.function(
        f"bool {symbol}_step(tflite::MicroInterpreter& interpreter, unsigned char* state)",
        [*(loads or ["(void)state;"]), invoke, *stores, "return true;"],
    )


def _self_test(symbol: str, file: File) -> Iterator[str]:
    def each(role: str, index: int, tensor: Tensor) -> tuple[str, str]:
        data = f"static_cast<{_c_type(tensor)}*>(interpreter.{role}({index})->data.data)[i]"
        return f"for (int i = 0; i < {int(np.prod(tensor.shape))}; ++i) {{", data

    for index, tensor in enumerate(file.main.inputs):
        loop, data = each("input", index, tensor)
        yield from [loop, f"  {data} = {symbol}_test_input_{index}[i];", "}"]
    yield "if (interpreter.Invoke() != kTfLiteOk) return false;"
    for index, tensor in enumerate(file.main.outputs):
        loop, data = each("output", index, tensor)
        tolerance = f"{symbol}_test_tolerance_{index}"
        yield loop
        yield f"  const float error = static_cast<float>({data} - {symbol}_test_output_{index}[i]);"
        yield f"  if (!(-{tolerance} <= error && error <= {tolerance})) return false;"
        yield "}"
    yield "return true;"
