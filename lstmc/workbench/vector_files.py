"""Binary test vectors: one step of the unrolled workload, for checking hardware and other implementations.

A file holds two little-endian uint32, the input size and the hidden size, and then the arrays of `layout`
as little-endian float32, without padding.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lstmc.backend.interpreter import interpret
from lstmc.errors import Error
from lstmc.frontend.library.cells import CellWeights, lstm_cell
from lstmc.ir import Builder, TensorType
from lstmc.ir.types import FLOAT32, Array
from lstmc.support.files import read_bytes, write_atomically
from lstmc.support.limits import MAX_TENSOR_BYTES
from lstmc.workbench.verify.comparison import Difference, Tolerance, compare

_HEADER = struct.Struct("<II")
_ELEMENT = np.dtype("<f4")


def layout(input_size: int, hidden: int) -> dict[str, tuple[int, ...]]:
    return {
        "input": (input_size,),
        "cell": (hidden,),
        "hidden": (hidden,),
        "i2h_weight": (4 * hidden, input_size),
        "h2h_weight": (4 * hidden, hidden),
        "i2h_bias": (4 * hidden,),
        "h2h_bias": (4 * hidden,),
        "output": (hidden,),
    }


def file_size(input_size: int, hidden: int) -> int:
    return _HEADER.size + _ELEMENT.itemsize * sum(map(math.prod, layout(input_size, hidden).values()))


def write_vector(path: Path, hidden: int, *, random_state: bool = False, seed: int = 0) -> int:
    """Returns the size of the file. A zero state exercises neither h2h_weight nor the forget gate."""
    if file_size(hidden, hidden) > MAX_TENSOR_BYTES:
        raise Error(f"a test vector of hidden size {hidden} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB")
    rng, xavier = np.random.default_rng(seed), math.sqrt(6 / (5 * hidden))
    arrays = {}
    for name, shape in list(layout(hidden, hidden).items())[:-1]:
        bound = xavier if name.endswith("_weight") else 1
        arrays[name] = rng.uniform(-bound, bound, shape).astype(FLOAT32)
        if name in ("cell", "hidden") and not random_state:
            arrays[name].fill(0)
    parts = (array.astype(_ELEMENT).tobytes() for array in (*arrays.values(), _step(arrays)))
    content = b"".join([_HEADER.pack(hidden, hidden), *parts])
    write_atomically({path: content})
    return len(content)


def read_vector(path: Path) -> dict[str, Array]:
    content = read_bytes(path, "a test vector")
    if len(content) < _HEADER.size:
        raise Error(f"'{path}' is truncated: it has {len(content)} bytes, and a test vector's header alone has 8")
    input_size, hidden = _HEADER.unpack_from(content)
    if len(content) != file_size(input_size, hidden) or not input_size or not hidden:
        raise Error(f"'{path}' is not a valid test vector: {_mismatch(content)}")
    arrays, offset = {}, _HEADER.size
    for name, shape in layout(input_size, hidden).items():
        arrays[name] = np.frombuffer(content, _ELEMENT, math.prod(shape), offset).astype(FLOAT32).reshape(shape)
        offset += arrays[name].nbytes
    return arrays


def check_vector(arrays: Mapping[str, Array], rtol: float | None = None, atol: float | None = None) -> Difference:
    """How far the stored output is from the interpreter's."""
    expected = _step({name: array for name, array in arrays.items() if name != "output"})
    if np.isnan(expected).all():
        raise Error("the test vector's inputs and weights give only NaN, so it checks nothing; write finite numbers")
    return compare({"output": arrays["output"]}, {"output": expected}, Tolerance.of([FLOAT32], rtol, atol))["output"]


def _step(arrays: Mapping[str, Array]) -> Array:
    b = Builder()
    x, c, h, *weights = (b.input(name, TensorType.of(array)) for name, array in arrays.items())
    next_h, _ = lstm_cell(b, CellWeights(*weights))(b, x, [h, c])
    return interpret(b.module({"output": next_h}), arrays)["output"]


def _mismatch(content: bytes) -> str:
    input_size, hidden = _HEADER.unpack_from(content)
    needed = file_size(input_size, hidden)
    if not input_size or not hidden:
        return f"its header gives the sizes {input_size} and {hidden}, but both must be at least 1"
    if len(content) == file_size(*struct.unpack_from(">II", content)):
        return "it is big-endian, and the format is little-endian"
    if len(content) - _HEADER.size == 2 * (needed - _HEADER.size):
        return "it is as long as float64 values would make it, and the format holds float32"
    cause = "truncated" if len(content) < needed else "too long"
    return (
        f"its header gives input size {input_size:,} and hidden size {hidden:,}, which need {needed:,} bytes, "
        f"but it has {len(content):,}; it is {cause}, or another kind of file"
    )
