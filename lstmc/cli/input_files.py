"""What the `-i` options hold."""

import os
from collections.abc import Sequence
from pathlib import Path

from lstmc.errors import Error
from lstmc.frontend.weights.array_files import read_arrays
from lstmc.ir.types import Array
from lstmc.workbench.source import Source
from lstmc.workbench.verify.random_inputs import random_inputs


def read_inputs(source: Source, texts: Sequence[str], *, recording: bool = True) -> dict[str, Array]:
    """Without any, random inputs. With a carry, those are a recording if one is wanted."""
    if not texts:
        return random_inputs(source.loaded, source.seed, source.carry if recording else None)
    arrays: dict[str, Array] = {}
    for text in texts:
        read = _read(text, source.fed)
        if repeated := sorted(read.keys() & arrays.keys()):
            raise Error(f"the input {repeated[0]!r} is given twice; the second time by -i {text}")
        arrays |= read
    return arrays


def read_samples(source: Source, texts: Sequence[str]) -> list[dict[str, Array]]:
    """An input that is given again starts another sample."""
    samples: list[dict[str, Array]] = [{}]
    for read in (_read(text, source.fed) for text in texts):
        if read.keys() & samples[-1].keys():
            samples.append({})
        samples[-1] |= read
    return samples


def _read(text: str, fed: Sequence[str]) -> dict[str, Array]:
    """`fed` lists the inputs that an array without a name may be."""
    name, given = text.split("=", 1) if "=" in text and not os.path.exists(text) else ("", text)
    if not given:
        raise Error(f"-i {text!r} names no file; write -i FILE.npz or -i NAME=FILE.npy")
    content = read_arrays(file := Path(os.path.expanduser(given)))
    if isinstance(content, dict):
        if name and name not in content:
            raise Error(f"'{file}' has no array named {name!r}; to use all of its arrays, write -i {file}")
        return {name: content[name]} if name else content
    if not name and len(fed) != 1:
        raise Error(f"'{file}' holds one array with no name; say which input it is, as in -i NAME={file}")
    return {name or fed[0]: content}
