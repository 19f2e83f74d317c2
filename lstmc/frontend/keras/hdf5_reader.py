"""A program that turns an HDF5 file on standard input into a line of JSON and a run of .npy arrays.

The HDF5 library can crash or loop for ever on a damaged file, so it gets a process of its own. That imports nothing
of lstmc. Its arguments are the most bytes and the most entries to read. A failure's last line gives its cause.
"""

from __future__ import annotations

import io
import json
import sys
from typing import Any

import h5py
import numpy as np

_TRAINING_STATE = ("optimizer", "optimizer_weights")
_ELSEWHERE = "which lstmc never follows; save the model again with Keras"


def _plain(attribute: Any) -> Any:
    """Strings, and lists of them. Keras keeps nothing else in an attribute."""
    if isinstance(attribute, np.ndarray):
        return [_plain(item) for item in attribute.flat if isinstance(item, str | bytes)]
    if isinstance(attribute, bytes):
        return attribute.decode()
    return attribute if isinstance(attribute, str) else None


def _array(name: str, dataset: Any, room: int) -> Any:
    if dataset.is_virtual or dataset.external:
        sys.exit(f"the data of {name!r} is a link to another file, {_ELSEWHERE}")
    if dataset.shape is None or dataset.dtype.kind not in "fiub":
        return None
    if dataset.nbytes + np.prod(dataset.chunks or 0, dtype=float) * dataset.dtype.itemsize > room:
        sys.exit(f"{name!r} would take the weights over the limit for a file of this size; save it uncompressed")
    return np.asarray(dataset[()], dataset.dtype.str)


def _read(file: Any, room: int, entries: int) -> tuple[dict[str, Any], dict[str, Any]]:
    attributes, arrays, pending = {}, {}, [("", file)]
    while pending:
        path, group = pending.pop()
        attributes[path] = {key: _plain(value) for key, value in group.attrs.items()}
        for key in group:
            name, entries = f"{path}/{key}".lstrip("/"), entries - 1
            if entries < 0 or name.count("/") > 256:
                sys.exit("it has more entries, or deeper groups, than the limit")
            if not isinstance(group.get(key, getlink=True), h5py.HardLink):
                sys.exit(f"{name!r} is a link, {_ELSEWHERE}")
            if name in _TRAINING_STATE:
                continue
            if isinstance(item := group[key], h5py.Group):
                pending.append((name, item))
            elif (array := _array(name, item, room)) is not None:
                arrays[name], room = array, room - array.nbytes
    return attributes, arrays


def main() -> None:
    try:
        with h5py.File(io.BytesIO(sys.stdin.buffer.read()), "r") as file:
            attributes, arrays = _read(file, *map(int, sys.argv[1:]))
    except Exception as error:  # h5py maps the library's errors to many kinds
        sys.exit(f"it is truncated or is not HDF5 ({' '.join(str(error).split())}); copy or save it again")
    sys.stdout.buffer.write(json.dumps([attributes, list(arrays)]).encode() + b"\n")
    for array in arrays.values():
        np.save(content := io.BytesIO(), array, allow_pickle=False)
        sys.stdout.buffer.write(content.getbuffer())


if __name__ == "__main__":
    main()
