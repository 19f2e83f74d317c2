"""Files of named weights: safetensors, .npz, and PyTorch's, which is read without running any code in it."""

from __future__ import annotations

import io
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.staging import numeric_array
from lstmc.frontend.weights.array_files import read_arrays, write_arrays
from lstmc.ir.types import BFLOAT16, Array
from lstmc.support.arguments import explained
from lstmc.support.concurrency import compiling
from lstmc.support.files import TORCH_SUFFIXES, WEIGHTS_SUFFIXES, PathLike, as_path, read_bytes, write_atomically
from lstmc.support.limits import MAX_NESTING

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # starts a file from before PyTorch used zip


class _Dropped:
    """Stands in for what rebuilds a NumPy scalar. Like a Python number, such a figure is no weight."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


_NUMPY_SCALARS = [
    (_Dropped, f"numpy.{name}") for name in ("dtype", "core.multiarray.scalar", "_core.multiarray.scalar")
]


@compiling()
def read_tensors(path: PathLike) -> dict[str, Any]:
    """Every array or tensor in the file, by its dotted path. One that cannot be read is the error that says why."""
    path = _weights_path(path)
    if path.suffix.lower() == ".safetensors":
        from lstmc.ir.text.storage import read_safetensors

        # The library gives them in a new order each time, which would show in messages.
        return dict(sorted(read_safetensors(path, keeps_errors=True).items()))
    arrays = _read_torch(path) if path.suffix.lower() in TORCH_SUFFIXES else read_arrays(path, keeps_errors=True)
    if not isinstance(arrays, dict):
        raise Error(f"'{path}' holds one unnamed array, not a state dict; write it with numpy.savez")
    return arrays


@explained
@compiling()
def save(path: PathLike, params: Mapping[str, Any]) -> None:
    """Write parameters as `.safetensors`, `.npz` or `.pt`. The keys of nested dicts are joined by dots."""
    path = _weights_path(path)
    if not isinstance(params, Mapping):
        raise Error(f"params must be a dict from names to arrays, not {type(params).__name__}")
    leaves, structure = trees.flatten(dict(params))
    names = [trees.dotted(keys) for keys in structure.paths()]
    if len(set(names)) < len(names):
        raise Error(f"two parameters would both be saved as {max(names, key=names.count)!r}; rename one")
    arrays = {
        name: np.array(numeric_array(leaf, f"the parameter {name!r}"), order="C")
        for name, leaf in zip(names, leaves, strict=True)
    }
    if path.suffix.lower() == ".npz":
        write_arrays(path, arrays)
    elif path.suffix.lower() in TORCH_SUFFIXES:
        write_atomically({path: _torch_content(path, arrays)})
    else:
        import safetensors.numpy

        write_atomically({path: safetensors.numpy.save(arrays)})


def _weights_path(path: PathLike) -> Path:
    if as_path(path, "a weights file").suffix.lower() not in WEIGHTS_SUFFIXES:
        raise Error(
            f"cannot tell the format of '{path}'; the name of a weights file ends in {', '.join(WEIGHTS_SUFFIXES)}"
        )
    return Path(path)


def _torch(path: Path) -> Any:
    try:
        import torch
    except ImportError:
        raise Error(f"'{path}' needs PyTorch; install lstmc[torch], or use a .safetensors file") from None
    return torch


def _torch_content(path: Path, arrays: Mapping[str, Array]) -> bytes:
    torch, content = _torch(path), io.BytesIO()

    def tensor(array: Array) -> Any:
        is_bfloat16 = array.dtype == BFLOAT16
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)

    torch.save({name: tensor(array) for name, array in arrays.items()}, content)
    return content.getvalue()


def _read_torch(path: Path) -> dict[str, Any]:
    content, torch = read_bytes(path, "a PyTorch state dict"), _torch(path)
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_NUMPY_SCALARS):
            loaded = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # 149 is the opcode that starts a frame.
        if re.search(r"Unsupported operand 149\b", str(error)) and (
            content.startswith(b"PK") or _LEGACY_MAGIC in content[:32]
        ):
            raise Error(
                f"'{path}' was saved with a pickle protocol of 4 or more, which PyTorch cannot read safely; "
                "save it again with torch.save, leaving out pickle_protocol"
            ) from None
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise Error(
                f"'{path}' holds pickled objects, such as {found[1]}, which could run code and are never loaded; "
                "save model.state_dict(), with nothing but tensors and Python numbers beside it"
            ) from None
        raise Error(
            f"'{path}' is not a PyTorch file of plain weights: it is of another kind, or holds pickled objects, "
            "which could run code and are never loaded; save model.state_dict() in place of the model"
        ) from None
    except Exception as error:  # PyTorch's readers raise many kinds
        if "TorchScript" in str(error):
            raise Error(
                f"'{path}' is a TorchScript archive, which holds code and is never loaded; "
                "if you trust it, save its weights with torch.save(torch.jit.load(path).state_dict(), 'weights.pt')"
            ) from None
        reason = str(error).partition(". ")[0] or type(error).__name__
        raise Error(f"'{path}' is truncated or is not a PyTorch state dict ({reason}); copy or save it again") from None
    tensors, seen = {}, set()
    pending: list[tuple[tuple[object, ...], Any]] = [((), loaded)]
    while pending:
        keys, item = pending.pop()
        if isinstance(item, torch.Tensor):
            if (name := trees.dotted(keys)) in tensors:
                raise Error(f"'{path}' holds two tensors named {name!r}; save the state dict alone")
            tensors[name] = item
        elif isinstance(item, Mapping | list | tuple) and id(item) not in seen:
            if len(keys) > MAX_NESTING:
                raise Error(f"'{path}' nests deeper than the limit of {MAX_NESTING}; save the state dict alone")
            seen.add(id(item))
            entries = item.items() if isinstance(item, Mapping) else enumerate(item)
            pending += reversed([((*keys, key), inner) for key, inner in entries])
    return tensors
