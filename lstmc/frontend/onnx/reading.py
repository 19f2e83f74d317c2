"""Reading a model file and its tensors. Every stated size is checked before anything is allocated for it."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from lstmc.errors import Error
from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.registry import OLDEST_OPSET
from lstmc.ir.onnx.writer import element_code
from lstmc.ir.types import BOOL, DTYPES, Array, DType, TensorType
from lstmc.support.concurrency import cached_property
from lstmc.support.files import PathLike, note_reading, read_bytes

Source: TypeAlias = PathLike | onnx.ModelProto

ELEMENT_TYPES = {element_code(dtype): dtype for dtype in DTYPES}

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint, a Keras model or a .npz file",
    b"\x89HDF": "an HDF5 file, such as a Keras model",
    b"\x1f\x8b": "a gzip archive",
    b"\x93NUMPY": "a NumPy array",
    b"<": "a web page",
}


def element_type_name(code: int) -> str:
    known = code in onnx.TensorProto.DataType.values()
    return str(onnx.TensorProto.DataType.Name(code)).lower() if known else f"number {code}"  # type: ignore[arg-type, unused-ignore]


def element_type(code: int, what: str) -> DType:
    if code not in ELEMENT_TYPES:
        raise Error(
            f"{what} has the element type {element_type_name(code)}, which is not supported; "
            f"use one of {', '.join(map(str, DTYPES))}"
        )
    return ELEMENT_TYPES[code]


@dataclass(frozen=True)
class ModelFile:
    """A parsed model. `path` is None for one that came from memory.

    With `follows_runtime`, its operators mean what ONNX Runtime computes, where ONNX defines something else.
    `wrong_guesses` holds the messages of the checks that a call has failed; see `WRONG_GUESS`.
    """

    proto: onnx.ModelProto
    path: Path | None
    follows_runtime: bool = False
    wrong_guesses: tuple[str, ...] = ()

    @cached_property
    def opset(self) -> int:
        """A model of other domains' operators alone need not name an opset. Before IR version 3 none did."""
        return protos.default_opset(imports := self.proto.opset_import, OLDEST_OPSET if imports else 1)

    @cached_property
    def functions(self) -> dict[protos.FunctionKey, onnx.FunctionProto]:
        return {(protos.domain(f.domain), f.name, f.overload): f for f in self.proto.functions}

    @classmethod
    def read(cls, source: Source) -> ModelFile:
        if isinstance(source, onnx.ModelProto):
            if not source.HasField("graph"):
                raise Error("the ONNX model has no graph")
            return cls(source, None)
        return cls.parse(read_bytes(source, "an ONNX model"), Path(source))

    @classmethod
    def parse(cls, content: bytes, path: Path | None) -> ModelFile:
        source = f"'{path}'" if path else "the content"
        try:
            proto = onnx.ModelProto.FromString(content)
        except DecodeError:
            proto = onnx.ModelProto()
        if proto.HasField("graph") and (proto.opset_import or proto.ir_version < 3):
            return cls(proto, path)
        if content[4:8] == b"ORTM":
            raise Error(f"{source} is in ONNX Runtime's own format, not ONNX; use the model that it was made from")
        for start, kind in _OTHER_FORMATS.items():
            if content.startswith(start):
                raise Error(f"{source} is not an ONNX model: it looks like {kind}; export the model to ONNX")
        raise Error(f"{source} is not an ONNX model, or is truncated or damaged; export or download it again")

    def array(self, tensor: onnx.TensorProto) -> Array:
        what = f"the tensor {tensor.name!r}" if tensor.name else "a tensor"
        dtype, shape = element_type(tensor.data_type, what), tuple(tensor.dims)
        try:
            expected = TensorType(shape, dtype)
        except Error as error:
            raise Error(f"{what} cannot be read: {error}") from None
        size = math.prod(shape) * dtype.itemsize
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                content = self._external_bytes(tensor, size, what)
            elif tensor.HasField("raw_data"):
                content = tensor.raw_data
            else:
                return onnx.numpy_helper.to_array(tensor).view(dtype)
            if dtype == BOOL:
                # Native code relies on a bool's byte being 0 or 1.
                return np.frombuffer(content, np.uint8).astype(BOOL).reshape(shape)
            return np.frombuffer(content, dtype).reshape(shape)
        except (ValueError, OverflowError):
            raise Error(f"{what} does not hold the data of a {expected}; the model is damaged") from None

    def _external_bytes(self, tensor: onnx.TensorProto, size: int, what: str) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = str(entries.get("location", "")), int(entries.get("offset") or 0)
        if self.path is None:
            raise Error(
                f"{what} is stored in the external data file {location!r}, but the model has no folder; "
                "pass the model's path, or load it with onnx.load, which reads the data"
            )
        path = self.path.parent / location
        real = Path(os.path.realpath(path))
        # Download caches link both the model and its data into one other folder, which is then its own too.
        folders = self.path.parent.resolve(), self.path.resolve().parent
        if os.path.isabs(location) or ".." in Path(location).parts or not any(map(real.is_relative_to, folders)):
            raise Error(
                f"{what} names the external data file {location!r}, which is outside the model's folder; "
                "keep the data beside the model, under a relative name"
            )
        if offset < 0 or int(entries.get("length") or size) != size:
            raise ValueError
        try:
            if not real.is_file():
                raise Error(f"the external data file '{path}', which holds {what}, is missing; put it beside the model")
            note_reading(path)
            with real.open("rb") as file:
                found = os.fstat(file.fileno()).st_size
                if found < 1024:
                    read_bytes(path, "a model's external data")  # names an empty file or a Git LFS pointer
                if found < offset + size:
                    raise Error(
                        f"the external data file '{path}' is truncated: it has {found:,} bytes, but {what} "
                        f"ends at byte {offset + size:,}; copy or download it again"
                    )
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise Error(f"cannot read the external data file '{path}': {error.strerror}") from None
