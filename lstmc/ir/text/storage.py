"""Saves `.lir` files: the text form, with the large constants in a safetensors file beside it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from lstmc.errors import Error
from lstmc.ir.graph import Graph
from lstmc.ir.text.printer import Printer, weights_key
from lstmc.ir.types import BFLOAT16, BOOL, NUMBERS
from lstmc.support.files import PathLike, SideFile, as_path, read_bytes, write_atomically

WEIGHTS_SUFFIX = ".safetensors"

_STORED_DTYPES = {
    "BOOL": BOOL,
    **{"BF16" if dtype == BFLOAT16 else f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype for dtype in NUMBERS},
}


def save(module: Graph, path: PathLike) -> None:
    """Write `model.lir` and, if the module has large constants, `model.lir.safetensors`."""
    path = as_path(path, "a .lir file")
    if path.suffix.lower() != ".lir":
        raise Error(f"cannot save a module as '{path}'; give a file name that ends in .lir or .onnx")
    text, beside = serialized(module, path)
    write_atomically({**beside, path: text})


def serialized(module: Graph, path: Path) -> tuple[bytes, dict[Path, SideFile]]:
    """The text to write at `path`, and the weights file that goes beside it, if one does."""
    printer = Printer(module)
    lines = list(printer.lines())
    beside = {}
    if printer.weights:
        weights_path = path.with_name(path.name + WEIGHTS_SUFFIX)
        beside[weights_path] = SideFile(safetensors.numpy.save(printer.weights), _is_saved_weights)
        lines.insert(1, f"weights {json.dumps(weights_path.name)}")
    return "".join(f"{line}\n" for line in lines).encode(), beside


def _is_saved_weights(path: Path) -> bool:
    arrays = read_safetensors(path)
    return bool(arrays) and all(key == weights_key(array) for key, array in arrays.items())


def read_safetensors(path: Path, *, keeps_errors: bool = False) -> dict[str, Any]:
    """The arrays by name. With `keeps_errors`, one of an unknown type is the error that says so."""
    content = read_bytes(path, "weights in the safetensors format")
    try:
        arrays = {
            key: np.frombuffer(entry["data"], _STORED_DTYPES[entry["dtype"]]).reshape(entry["shape"])
            if entry["dtype"] in _STORED_DTYPES
            else Error(f"'{path}' holds weights of type {entry['dtype']!r}, which lstmc does not support")
            for key, entry in safetensors.deserialize(content)  # type: ignore[no-untyped-call]
        }
    except (safetensors.SafetensorError, ValueError) as error:
        raise Error(f"'{path}' is truncated or is not a safetensors file ({error}); copy it again") from None
    if not keeps_errors and (errors := [x for x in arrays.values() if isinstance(x, Error)]):
        raise errors[0]
    return arrays
