"""Decodes a `.tflite` file into plain records. All that reads its bytes is here, so damage shows before any use."""

from __future__ import annotations

import functools
import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
import tflite as schema

from lstmc.errors import Error
from lstmc.ir.types import Array, DType, as_dtype, is_integer
from lstmc.support.limits import FREE_EXPANSION_BYTES, MAX_RANK, MAX_TFLITE_EXPANSION

_VERSION = 3
_ELEMENT_TYPES = r"U?INT(8|16|32|64)|FLOAT(16|32|64)|BFLOAT16|BOOL"
_LEAST_TABLE_BYTES = 8  # its own offset, and that of its list of fields
_TOO_NEW = "is newer than the schema that lstmc reads; convert the model with TensorFlow 2.18 or 2.19"


class Quantisation(NamedTuple):
    """A tensor stands for `(steps - zero) * scale`. Both are scalars, or vectors shaped to broadcast along one axis."""

    scale: Array
    zero: Array


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` has -1 for a size that may change. A resource variable's handle and a tensor list have no `dtype`."""

    name: str
    dtype: DType | None
    shape: tuple[int, ...]
    data: Array | None = None
    quantisation: Quantisation | None = None
    is_variable: bool = False
    is_list: bool = False
    obstacle: str = ""  # why it cannot be used, which is no fault until it is


@dataclass(frozen=True, eq=False)
class Operator:
    """`options` has those that differ from the schema's defaults. An input that is left out is None."""

    kind: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    intermediates: Sequence[Tensor]
    options: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: Sequence[Tensor]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    operators: Sequence[Operator]


class EntryPoint(NamedTuple):
    """A subgraph with names for its inputs and outputs, as a signature gives them."""

    subgraph: Subgraph
    inputs: Sequence[tuple[str, Tensor]]
    outputs: Sequence[tuple[str, Tensor]]


class TfliteFile(NamedTuple):
    subgraphs: Sequence[Subgraph]
    signatures: Mapping[str, EntryPoint]


class Damaged(Error):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the file is damaged, as {cause}; copy or convert it again")


def decode(content: bytes) -> TfliteFile:
    if content[4:8] != b"TFL3":
        raise Error("it is not a TFLite model, as it lacks the mark TFL3; write one with TensorFlow's converter")
    try:
        return _Decoder(content).file()
    except (struct.error, TypeError, ValueError):  # as FlatBuffers and NumPy report an offset beyond either end
        raise Damaged("it is cut short, or a part of it lies outside it") from None


@functools.cache
def enum_names(enum: type) -> dict[int, str]:
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


class _Decoder:
    """Offsets let a small file name one part many times, so it counts what it reads."""

    def __init__(self, content: bytes) -> None:
        self._content, self._model = content, schema.Model.GetRootAs(content)
        self._tables_left = len(content) // _LEAST_TABLE_BYTES
        self._bytes_left = FREE_EXPANSION_BYTES + MAX_TFLITE_EXPANSION * len(content)
        if (version := self._model.Version()) != _VERSION:
            raise Error(f"its schema has version {version}, but lstmc reads version {_VERSION}; convert it again")
        self._buffers = list(map(self._buffer, self._tables(self._model, "Buffers")))
        self._kinds = list(map(self._kind, self._tables(self._model, "OperatorCodes")))

    def file(self) -> TfliteFile:
        subgraphs = list(map(self._subgraph, self._tables(self._model, "Subgraphs")))
        if not subgraphs:
            raise Damaged("it has no graph")
        signatures = {}
        for table in self._tables(self._model, "SignatureDefs"):
            subgraph = item(subgraphs, table.SubgraphIndex(), "subgraph")
            ends = (self._named_tensors(table, field, subgraph.tensors) for field in ("Inputs", "Outputs"))
            signatures[self._text(table.SignatureKey())] = EntryPoint(subgraph, *ends)
        return TfliteFile(subgraphs, signatures)

    def _named_tensors(self, table: Any, field: str, tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
        return [(self._text(x.Name()), item(tensors, x.TensorIndex(), "tensor")) for x in self._tables(table, field)]

    def _count(self, tables: int = 0, size: int = 0) -> None:
        self._tables_left, self._bytes_left = self._tables_left - tables, self._bytes_left - size
        if min(self._tables_left, self._bytes_left) < 0:
            raise Damaged(f"it lists far more than its {len(self._content):,} bytes can hold")

    def _tables(self, table: Any, field: str) -> Iterator[Any]:
        self._count(tables=(count := getattr(table, f"{field}Length")()))
        return map(getattr(table, field), range(count))

    def _numbers(self, table: Any, field: str) -> list[Any]:
        if not (count := getattr(table, f"{field}Length")()):
            return []
        self._count(size=32 * count)  # as Python's objects
        return list(getattr(table, f"{field}AsNumpy")().tolist())

    def _text(self, text: bytes | None) -> str:
        self._count(size=len(text or b""))
        return (text or b"").decode(errors="replace")

    def _buffer(self, table: Any) -> Array:
        if table.Offset() > 1:  # the weights of a large model follow its FlatBuffer
            if table.Offset() + table.Size() > len(self._content):
                raise Damaged("it is cut short")
            return np.frombuffer(self._content, np.uint8, table.Size(), table.Offset())
        return np.asarray(table.DataAsNumpy() if table.DataLength() else [], np.uint8)

    def _kind(self, table: Any) -> str:
        # The accessor for the new field gives the old one for codes below 127, but some writers fill only the new.
        code = max(table.DeprecatedBuiltinCode(), table._tab.GetSlot(10, 0, flatbuffers.number_types.Int32Flags))
        if code != schema.BuiltinOperator.CUSTOM:
            return enum_names(schema.BuiltinOperator).get(code, f"number {code}")
        name = self._text(table.CustomCode())
        return f"{name!r} ({'Flex' if name.startswith('Flex') else 'custom'})"

    def _subgraph(self, table: Any) -> Subgraph:
        tensors = list(map(self._tensor, self._tables(table, "Tensors")))

        def listed(table: Any, field: str) -> list[Tensor]:
            return [item(tensors, index, "tensor") for index in self._numbers(table, field)]

        operators = [
            Operator(
                item(self._kinds, x.OpcodeIndex(), "operator code"),
                [None if index == -1 else item(tensors, index, "tensor") for index in self._numbers(x, "Inputs")],
                listed(x, "Outputs"),
                listed(x, "Intermediates"),
                self._options(schema.BuiltinOptions, x.BuiltinOptionsType(), x.BuiltinOptions())
                | self._options(schema.BuiltinOptions2, x.BuiltinOptions2Type(), x.BuiltinOptions2()),
            )
            for x in self._tables(table, "Operators")
        ]
        return Subgraph(tensors, listed(table, "Inputs"), listed(table, "Outputs"), operators)

    def _options(self, union: type, tag: int, table: Any) -> dict[str, Any]:
        if not tag or table is None:
            return {}
        if not hasattr(schema, kind := enum_names(union).get(tag, "?")):
            return {f"table {tag}": "of a newer schema"}
        options = getattr(schema, kind)()
        options.Init(table.Bytes, table.Pos)
        found = {}
        for field, default in _defaults(kind).items():
            value = self._numbers(options, field) if isinstance(default, list) else getattr(options, field)()
            if value != default:
                name = re.sub("(?<=.)(?=[A-Z])", "_", field).lower()
                found[name] = self._text(value) if isinstance(value, bytes) else value
        return found | {f"field {slot}": "of a newer schema" for slot in self._newer_fields(options)}

    def _newer_fields(self, table: Any) -> list[int]:
        """Return the numbers of the fields that a table has beyond those of the schema."""
        raw, short = table._tab, flatbuffers.number_types.VOffsetTFlags
        fields = raw.Get(short, raw.Pos - raw.Get(flatbuffers.number_types.SOffsetTFlags, raw.Pos)) // 2 - 2
        slots = range(len(_started(type(table).__name__).current_vtable), fields)
        self._count(size=256 * len(slots))
        return [slot for slot in slots if raw.Offset(4 + 2 * slot)]

    def _tensor(self, table: Any) -> Tensor:
        name, shape, sizes = self._text(table.Name()), *(self._numbers(table, x) for x in ("Shape", "ShapeSignature"))
        if len(shape) > MAX_RANK or min(shape, default=0) < 0 or (sizes and len(sizes) != len(shape)):
            raise Damaged(f"the tensor {name!r} has an impossible shape, or more than {MAX_RANK} axes")
        kind, steps = enum_names(schema.TensorType).get(table.Type(), f"number {table.Type()}"), table.Quantization()
        is_opaque = kind in ("RESOURCE", "VARIANT")
        obstacles = {
            f"has the type {kind}, which is not supported": not re.fullmatch(_ELEMENT_TYPES, kind) and not is_opaque,
            "is stored sparsely; convert the model without EXPERIMENTAL_SPARSITY": table.Sparsity(),
            "is quantised in blocks or in a custom way; quantise it by channel": steps and steps.DetailsType(),
            _TOO_NEW: self._newer_fields(table),
        }
        if (obstacle := next((text for text, found in obstacles.items() if found), "")) or is_opaque:
            return Tensor(name, None, (), is_list=kind == "VARIANT", obstacle=obstacle)
        dtype, data = as_dtype(kind.lower()), None
        if table.Buffer() and (stored := item(self._buffers, table.Buffer(), "buffer")).size:
            if stored.size < (size := math.prod(shape) * dtype.itemsize):
                raise Damaged(f"the tensor {name!r} needs {size:,} bytes, but has {stored.size:,}")
            self._count(size=size)
            data = (stored[:size] != 0 if kind == "BOOL" else stored[:size].view(dtype)).reshape(shape)
        elif 0 in shape and -1 not in sizes:
            data = np.empty(shape, dtype)
        quantisation = self._quantisation(steps, name, dtype, shape) if steps and is_integer(dtype) else None
        declared = tuple(-1 if wanted == -1 else size for size, wanted in zip(shape, sizes or shape, strict=True))
        return Tensor(name, dtype, declared, data, quantisation, table.IsVariable())

    def _quantisation(self, table: Any, name: str, dtype: DType, shape: list[int]) -> Quantisation | None:
        scale, zero = np.array(self._numbers(table, "Scale"), np.float32), self._numbers(table, "ZeroPoint") or [0]
        if not scale.any():
            return None
        # The vector of a depthwise convolution's bias may name the axis of its weights.
        axis, limits = table.QuantizedDimension() if len(shape) > 1 else 0, np.iinfo(dtype)
        fits = scale.size == 1 or (0 <= axis < len(shape) and scale.size == shape[axis])
        is_valid = np.isfinite(scale).all() and scale.min() >= 0 and limits.min <= min(zero) <= max(zero) <= limits.max
        if not (fits and is_valid and len(zero) in (1, scale.size)):
            raise Damaged(f"the scales or zero points of the tensor {name!r} do not fit it")
        along = () if scale.size == 1 else (-1, *[1] * (len(shape) - 1 - axis))
        zeros = np.array(zero, dtype).reshape(along) if len(set(zero)) > 1 else np.array(zero[0], dtype)
        return Quantisation(scale.reshape(along), zeros)


def item(items: Sequence[Any], index: int, what: str) -> Any:
    if not 0 <= index < len(items):
        raise Damaged(f"it names {what} {index}, but has {len(items)}")
    return items[index]


def _started(kind: str) -> Any:
    """Return a FlatBuffers builder that has begun a table of this kind, and so knows the number of its fields."""
    getattr(schema, f"{kind}Start")(builder := flatbuffers.Builder(0))
    return builder


@functools.cache
def _defaults(kind: str) -> dict[str, Any]:
    """Read each field of an empty table, by the name of its accessor."""
    builder, accessors = _started(kind), vars(getattr(schema, kind))
    builder.Finish(builder.EndObject())
    empty = getattr(schema, kind).GetRootAs(builder.Output())
    fields = (x for x in accessors if not re.search("^(_|Init$|GetRootAs)|(Identifier|AsNumpy|Length|IsNone)$", x))
    return {field: [] if f"{field}Length" in accessors else getattr(empty, field)() for field in fields}
