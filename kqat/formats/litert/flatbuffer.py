"""Converts between a `File` and the bytes of the TFLite format.

It uses the classes that LiteRT generates from its schema. `encode` is the last stage of an export.
`read` opens any `.tflite` file for `inspect`, `verify` and `TFLiteModel`.
"""

import copy
import dataclasses
import json
import re
import struct
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from kqat.analysis.language import Language
from kqat.core import KqatError, PathLike, expanded
from kqat.formats.deployed.content import (
    Decoding,
    File,
    Operator,
    Signature,
    Stream,
    Subgraph,
    Tensor,
    Usage,
)
from kqat.formats.litert.compression import without_decoders

# The options by which an operator such as WHILE or IF names a subgraph.
SUBGRAPH_FIELDS = [f"{role}SubgraphIndex" for role in ("cond", "body", "then", "else", "init")]
_IDENTIFIER = b"TFL3"
_ALIGNMENT = 16
# For some fields of a `File`, their names in the metadata. TensorFlow's converter writes the first
# too, and pads it to 16 bytes.
_METADATA = {"least_release": "min_runtime_version", "target": "kqat_target"}
_METADATA_BYTES = 16
_STREAM, _DECODING = "kqat_stream", "kqat_decoding"  # a `Stream` and a `Decoding`, as JSON
_USAGE = "kqat_usage"
# The schema's older field for an operator's code has one byte. Greater codes put this value there.
_CODE_OVERFLOW = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES


def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if isinstance(value, int)}


_OPERATORS, _TYPES = _names(schema.BuiltinOperator), _names(schema.TensorType)


def type_code(dtype: str) -> int:
    """The schema's number for a type that has NumPy's name, or is "int4" or "int2"."""
    return getattr(schema.TensorType, dtype.upper())


class _AlignedBuffer(schema.BufferT):
    """A buffer that is aligned to 16 bytes, as microcontrollers read weights in place.

    The schema's generated writer does not align its buffers.
    """

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.data is not None:
            builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


class _SharingBuilder(flatbuffers.Builder):
    """A builder that writes equal shapes, and equal lists of scales or zero points, only once.

    The format lets several tables point to one vector.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._written: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        # A lone scale or zero point is not shared, so that the file's size does not depend on the
        # ranges.
        if x.dtype != np.int32 and not (x.dtype in (np.int64, np.float32) and x.size > 1):
            return super().CreateNumpyVector(x)
        key = (x.dtype.name, x.tobytes())
        if key not in self._written:
            self._written[key] = super().CreateNumpyVector(x)
        return self._written[key]


def encode(file: File) -> bytes:
    """Serialize a file in the TFLite format.

    Args:
        file: The content. Each operator must have its version. Kernels are stored as they are, so
            pass the result of `with_decoders` to pack those that have `decoded_bits`.

    Returns:
        The bytes of a `.tflite` file.
    """
    buffers: dict[tuple[bytes, bytes], int] = {(b"", b""): 0}
    codes: dict[tuple[str, int, Any], int] = {}
    model = schema.ModelT(version=3, description=_description(file))
    places = {x: buffers.setdefault(key, len(buffers)) for x, key in buffer_keys(file).items()}
    model.subgraphs = [_encode_subgraph(subgraph, places, codes) for subgraph in file.subgraphs]
    model.subgraphs[0].name = "main"
    model.metadata = []
    texts = {name: getattr(file, field) for field, name in _METADATA.items()}
    for name, record in ((_STREAM, file.stream), (_DECODING, file.decoding)):
        texts[name] = record and json.dumps(dataclasses.asdict(record))
    for name, text in (texts | {_USAGE: file.usage.json}).items():
        if text:
            key = (text.encode().ljust(_METADATA_BYTES, b"\0"), b"")
            model.metadata.append(schema.MetadataT(name, buffers.setdefault(key, len(buffers))))
    model.buffers = [
        _AlignedBuffer(np.frombuffer(data, np.uint8) if data else None) for data, _ in buffers
    ]
    model.operatorCodes = [_operator_code(*key) for key in codes]
    signatures = {0: Signature(file.signature, file.input_names, file.output_names)}
    signatures |= file.further_signatures
    model.signatureDefs = [_encode_signature(x, index, model) for index, x in signatures.items()]
    builder = _SharingBuilder(sum(len(data) for data, _ in buffers) + 2**16)
    builder.Finish(model.Pack(builder), file_identifier=_IDENTIFIER)
    return bytes(builder.Output())


def _encode_signature(signature: Signature, index: int, model: Any) -> Any:
    graph = model.subgraphs[index]
    inputs, outputs = (
        [schema.TensorMapT(name, place) for name, place in zip(names, places, strict=False)]
        for names, places in zip(signature[1:], (graph.inputs, graph.outputs), strict=True)
    )
    return schema.SignatureDefT(inputs, outputs, signature.name, index)


def _operator_code(kind: str, version: int, custom: str | None) -> Any:
    code = getattr(schema.BuiltinOperator, kind)
    return schema.OperatorCodeT(min(code, _CODE_OVERFLOW), custom, version, code)


def _description(file: File) -> str:
    """Name the file's producer and the version of its lowering, as in "kqat 1".

    Strings are padded to four bytes, so a version of up to two digits adds nothing to the file.
    An entry of its own in the metadata table would count against a size budget.
    """
    has_version = file.producer == "kqat" and file.lowering_version is not None
    return f"kqat {file.lowering_version}" if has_version else file.producer


def buffer_keys(file: File) -> dict[Tensor, tuple[bytes, bytes]]:
    """For each tensor, the bytes of its data and scales. Tensors with equal keys share a buffer.

    XNNPACK's cache knows a kernel by its buffer, so kernels with other scales may not share one. A
    table that GATHER reads never enters that cache, so it takes the key of any kernel with the same
    data. Tied embeddings are thus stored once.
    """

    def key(x: Tensor) -> tuple[bytes, bytes]:
        if x.block_scales:
            return x.data or b"", x.block_scales.data or b""
        has_scales = x.data and x.scale is not None
        return x.data or b"", np.float32(x.scale).tobytes() if has_scales else b""

    tables = {op.inputs[0] for op in file.operators() if op.kind == "GATHER"}
    others = {x.data: key(x) for x in file.tensors() if x.data and x not in tables}
    return {x: others.get(x.data or b"", key(x)) if x in tables else key(x) for x in file.tensors()}


def _encode_subgraph(subgraph: Subgraph, buffers: dict[Tensor, int], codes: dict) -> Any:
    """Make the schema's subgraph. `codes` numbers the operator codes, and gains any new ones."""
    positions: dict[Tensor | None, int] = {t: i for i, t in enumerate(subgraph.tensors())}
    tensors = [_encode_tensor(x, buffers[x], positions) for x in subgraph.tensors()]
    positions[None] = -1  # an optional operand that is left out
    operators = []
    for operator in subgraph.operators:
        encoded = copy.copy(operator.source) or schema.OperatorT()
        key = (operator.kind, operator.version, operator.custom)
        encoded.opcodeIndex = codes.setdefault(key, len(codes))
        encoded.inputs = [positions[tensor] for tensor in operator.inputs]
        encoded.outputs = [positions[tensor] for tensor in operator.outputs]
        encoded.intermediates = [positions[tensor] for tensor in operator.intermediates] or None
        encoded.debugMetadataIndex = -1
        if operator.options is not None:
            encoded.builtinOptions = operator.options
            table = type(operator.options).__name__.removesuffix("T")
            encoded.builtinOptionsType = getattr(schema.BuiltinOptions, table)
        operators.append(encoded)
    ends = ([positions[tensor] for tensor in end] for end in (subgraph.inputs, subgraph.outputs))
    return schema.SubGraphT(tensors, *ends, operators)


def _encode_tensor(tensor: Tensor, buffer: int, positions: dict[Tensor | None, int]) -> Any:
    encoded = schema.TensorT(
        shape=np.array(tensor.shape, np.int32),
        type=type_code(tensor.dtype),
        buffer=buffer,
        name=tensor.name,
        isVariable=tensor.is_variable,
        shapeSignature=tensor.signature and list(tensor.signature),
        hasRank=True,
    )
    if tensor.scale is not None:
        encoded.quantization = schema.QuantizationParametersT(
            scale=np.asarray(tensor.scale, np.float32),
            zeroPoint=np.asarray(tensor.zero_point, np.int64),
            quantizedDimension=tensor.axis,
        )
    if tensor.block_scales:
        no_zero_points = -1
        scales = positions[tensor.block_scales]
        encoded.quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            details=schema.BlockwiseQuantizationT(scales, no_zero_points, tensor.block_size),
        )
    return encoded


def read(path: PathLike) -> tuple[File, bytes]:
    """Read and check a `.tflite` file.

    Args:
        path: The file. It may begin with "~".

    Returns:
        The file's content, and bytes that LiteRT can run. In both, any kernels that were packed for
        TFLite Micro are unpacked.

    Raises:
        KqatError: If the file cannot be read, or is not a whole `.tflite` file.
    """
    try:
        content = expanded(path).read_bytes()
    except OSError as error:
        raise KqatError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error
    try:
        if content[4:8] != _IDENTIFIER:
            raise ValueError("no identifier")
        # The interpreter's verifier bounds every offset and length before Python follows them.
        Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        stored = decode(content)
        file = without_decoders(stored)
        return file, content if file is stored else encode(file)
    except (ValueError, RuntimeError, IndexError, TypeError, KeyError, struct.error) as error:
        raise KqatError(
            f"'{path}' is not a whole .tflite file. Write one with kqat.export(q, 'NAME.tflite')."
        ) from error


def decode(content: bytes) -> File:
    """Parse the bytes of a `.tflite` file as they are stored. `read` also checks them."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    file = File([_decode_subgraph(subgraph, model, content) for subgraph in model.subgraphs])
    file.producer, file.lowering_version = (model.description or b"").decode(errors="replace"), None
    if match := re.fullmatch(r"kqat ([0-9]+)", file.producer):
        file.producer, file.lowering_version = "kqat", int(match[1])
    stored = {entry.name: model.buffers[entry.buffer].data for entry in model.metadata or ()}
    for field, name in _METADATA.items():
        if (data := stored.get(name.encode())) is not None:
            setattr(file, field, data.tobytes().rstrip(b"\0").decode(errors="replace"))
    if (data := stored.get(_STREAM.encode())) is not None:
        file.stream = Stream(**json.loads(data.tobytes()))
    if (data := stored.get(_USAGE.encode())) is not None:
        file.usage = Usage(**json.loads(data.tobytes()))
    if (data := stored.get(_DECODING.encode())) is not None:
        fields = json.loads(data.tobytes())
        file.decoding = Decoding(**fields | {"language": Language(**fields["language"])})

    def named(stored: Any) -> Signature:
        source, graph = model.subgraphs[stored.subgraphIndex], file.subgraphs[stored.subgraphIndex]
        inputs = _port_names(stored.inputs, source.inputs, graph.inputs)
        outputs = _port_names(stored.outputs, source.outputs, graph.outputs)
        return Signature((stored.signatureKey or b"").decode(errors="replace"), inputs, outputs)

    signatures = {x.subgraphIndex: named(x) for x in model.signatureDefs or ()}
    first = signatures.pop(0, None) or named(
        schema.SignatureDefT(signatureKey=file.signature.encode())
    )
    file.signature, file.input_names, file.output_names = first
    file.further_signatures = signatures
    return file


def _port_names(entries: Any, indices: Any, tensors: list[Tensor]) -> list[str]:
    """The name of each input or output in the signature's entries, or else its tensor's name."""
    names = {entry.tensorIndex: entry.name.decode() for entry in entries or ()}
    return [names.get(index, x.name) for index, x in zip(indices, tensors, strict=True)]


def output_positions(content: bytes) -> dict[str, int]:
    """Map each output's name in the signature to its position. Two names may share one output."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    outputs = list(model.subgraphs[0].outputs)
    named = model.signatureDefs[0].outputs if model.signatureDefs else ()
    return {entry.name.decode(): outputs.index(entry.tensorIndex) for entry in named}


def _decode_subgraph(subgraph: Any, model: Any, content: bytes) -> Subgraph:
    tensors = [_decode_tensor(t, model.buffers[t.buffer], content) for t in subgraph.tensors]
    for tensor, stored in zip(tensors, subgraph.tensors, strict=True):
        details = stored.quantization and stored.quantization.details
        if isinstance(details, schema.BlockwiseQuantizationT):
            tensor.block_scales = tensors[details.scales]

    def picked(indices: Any) -> list[Any]:
        return [None if index < 0 else tensors[index] for index in _ints(indices)]

    operators = []
    for source in subgraph.operators or ():
        code = model.operatorCodes[source.opcodeIndex]
        kind = _OPERATORS[max(code.builtinCode, code.deprecatedBuiltinCode)]
        custom = code.customCode and code.customCode.decode(errors="replace")
        ends = picked(source.inputs), picked(source.outputs)
        options, version = source.builtinOptions, code.version
        operators.append(Operator(kind, *ends, options, version, custom=custom, source=source))
        if any(tensor.scale is not None for tensor in picked(source.intermediates)):
            operators[-1].intermediates = picked(source.intermediates)
    return Subgraph(picked(subgraph.inputs), picked(subgraph.outputs), operators)


def _decode_tensor(source: Any, buffer: Any, content: bytes) -> Tensor:
    signature = _ints(source.shapeSignature)
    tensor = Tensor(
        (source.name or b"").decode(errors="replace"),
        _ints(source.shape),
        _TYPES[source.type].lower(),
        signature if -1 in signature else None,
        is_variable=source.isVariable,
    )
    if buffer.data is not None and len(buffer.data):
        tensor.data = buffer.data.tobytes()
    elif buffer.offset > 1:  # the data lies after the flatbuffer
        tensor.data = content[buffer.offset : buffer.offset + buffer.size]
    grid = source.quantization
    if grid is not None and grid.scale is not None and len(grid.scale):
        tensor.scale, tensor.zero_point = grid.scale, grid.zeroPoint
        tensor.axis = grid.quantizedDimension
    return tensor


def _ints(values: Any) -> tuple[int, ...]:
    return () if values is None else tuple(map(int, values))


def called_subgraphs(operator: Operator) -> list[int]:
    """The indices of the subgraphs that an operator runs, such as a WHILE's condition and body."""
    fields = (field for field in SUBGRAPH_FIELDS if hasattr(operator.options, field))
    return [getattr(operator.options, field) for field in fields]
