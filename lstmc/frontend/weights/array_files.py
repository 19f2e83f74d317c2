"""Inputs and outputs as NumPy files. Pickled content is refused, so a data file never runs code."""

from __future__ import annotations

import io
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from lstmc.errors import Error
from lstmc.ir.types import BFLOAT16, FLOAT32, Array
from lstmc.support.files import read_bytes, write_atomically
from lstmc.support.limits import MAX_TENSOR_BYTES

_ZIP_MAGIC = b"PK"
_SAVED_BFLOAT16 = np.dtype("V2")


def read_arrays(path: Path, *, keeps_errors: bool = False) -> Array | dict[str, Any]:
    """The one array of a .npy file, or the named arrays of a .npz file. The content decides which it is.

    With `keeps_errors`, a named array that cannot be read is the error that says why.
    """
    content = read_bytes(path, "NumPy arrays")
    if not content.startswith((npy.MAGIC_PREFIX, _ZIP_MAGIC)):
        raise Error(f"'{path}' is not a .npy or .npz file; write one with numpy.save or numpy.savez")
    try:
        if not content.startswith(_ZIP_MAGIC):
            return _read_array(io.BytesIO(content), len(content), f"'{path}'")
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            arrays: dict[str, Array | Error] = {}
            for member in archive.infolist():
                if not member.filename.endswith(".npy"):
                    raise Error(
                        f"'{path}' holds {member.filename!r}, so it is not a .npz file; write it with numpy.savez"
                    )
                name = member.filename.removesuffix(".npy")
                with archive.open(member) as file:
                    try:
                        arrays[name] = _read_array(file, member.file_size, f"{name!r} in '{path}'")
                    except Error as error:
                        if not keeps_errors:
                            raise
                        arrays[name] = error
            return arrays
    except Error:
        raise
    except Exception as error:  # zipfile, its decompressors and NumPy's header parser each have their own kinds
        raise Error(f"'{path}' is damaged or truncated ({error}); copy or write it again") from None


def _read_array(file: IO[bytes], size: int, what: str) -> Array:
    """The header is checked first, because NumPy allocates whatever it claims."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise Error(f"{what} holds pickled Python objects, which lstmc never loads; save plain arrays of numbers")
    if dtype == _SAVED_BFLOAT16:
        raise Error(f"{what} holds untyped pairs of bytes, as numpy.save makes of bfloat16; save it as float32")
    needed = math.prod(shape) * dtype.itemsize
    if needed > size - file.tell():
        raise Error(f"{what} is truncated: its header describes {needed:,} bytes of data; copy or write it again")
    if needed > MAX_TENSOR_BYTES:
        raise Error(f"{what} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB; pass it in smaller pieces")
    file.seek(0)
    return np.asarray(npy.read_array(file, allow_pickle=False))


def storable(array: Array) -> Array:
    """NumPy's files cannot hold bfloat16, so it becomes float32, which loses nothing."""
    return array.astype(FLOAT32) if array.dtype == BFLOAT16 else array


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """A .npz file; or a .npy file, if `path` asks for one."""
    if path.suffix.lower() != ".npy":
        write_atomically({path: npz_content(arrays)})
        return
    if len(arrays) != 1:
        raise Error(f"a .npy file holds one array, but there are {len(arrays)} outputs; name a .npz file")
    npy.write_array(content := io.BytesIO(), storable(*arrays.values()), allow_pickle=False)
    write_atomically({path: content.getvalue()})


def npz_content(arrays: Mapping[str, Array], comment: bytes = b"") -> bytes:
    """The bytes of a .npz file, which end with `comment`."""
    # numpy.savez takes the names as keywords, so it cannot write an output that is called "file".
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.comment = comment
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                npy.write_array(file, storable(array), allow_pickle=False)
    return content.getvalue()
