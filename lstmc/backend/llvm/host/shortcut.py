"""The quick path from Python into a model: a built-in function, which `shortcut_code` generates.

It checks the inputs, allocates the outputs and runs the entry with the GIL released, guided by a table that
describes the model. It takes only a dict of clean arrays. For anything else, a failed check included, it
returns None, and the caller takes the general path, which converts inputs and explains errors.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lstmc.backend.llvm.host.calling import LoadedCode, keep_for_ever
from lstmc.backend.routine import Routine
from lstmc.ir.calling.outline import Outline
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import Array, TensorType, as_dtype
from lstmc.support.limits import MAX_RANK

# Exported libraries hold a copy of the function, which is used only if this is what it was. Raise it with any change
# to the table.
TABLE_VERSION = 2

# What the function needs of its process, in the order of their addresses in `Word.IMPORTS`.
_PYTHON_FUNCTIONS = (
    *("Py_IncRef", "Py_DecRef", "PyErr_Clear", "PyEval_SaveThread", "PyEval_RestoreThread", "PyList_GetItem"),
    *("PyList_SetItem", "PyDict_Copy", "PyDict_New", "PyDict_Size", "PyDict_GetItemWithError", "PyDict_SetItem"),
)
_OBJECTS = {"None": None, "dict": dict, "ndarray": np.ndarray, "uint8": np.dtype(np.uint8)}
IMPORTS = (*_PYTHON_FUNCTIONS, *_OBJECTS, "PyArray_NewFromDescr", "PyArray_EquivTypes")


class Word(enum.IntEnum):
    """The head of the table. The initial `values` follow it, and then a record for each input and output."""

    ENTRY = 0
    MEASURE = 1
    WEIGHTS = 2
    TEAM = 3
    IMPORTS = 4
    INPUTS = 5
    OUTPUTS = 6
    SYMBOLS = 7
    PARAMETERS = 8
    VALUES = 9


# A record: the name, the dtype, the rank, and for each axis the index of its size among the values.
NAME, DTYPE, RANK, AXES, RECORD = 0, 1, 2, 3, 3 + MAX_RANK

# Words of an ndarray object. NumPy's ABI fixes them, and `_has_expected_layout` makes sure.
REFERENCES, TYPE, DATA, NDIM, SHAPE, DESCRIPTOR, FLAGS = 0, 1, 2, 3, 4, 7, 8
ITEMS = 3  # of a list object
_ABI_VERSION, _NEW_FROM_DESCR, _EQUIV_TYPES = 0, 94, 182  # in NumPy's table of C functions
_KNOWN_ABI = 0x2000000
_METH_O = 8
_NEW_FUNCTION = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


def make_shortcut(routine: Routine, code: LoadedCode, team: Array | None) -> Callable[[Any], dict[str, Array] | None]:
    if not code.shortcut or not _passes_self_test(code.shortcut):
        return lambda inputs: None
    addresses = [code.entry, code.measure, code.weights_address, 0 if team is None else team.ctypes.data]
    return _bound(code.shortcut, routine.outline, routine.derived_sizes, code.flags, addresses, (code, team))


def _bound(
    function: int,
    module: Outline,
    derived_sizes: Sequence[Dim],
    flags: Sequence[int],
    addresses: Sequence[int],
    owners: object,
) -> Callable[[Any], Any]:
    """The function with its table, which starts with `addresses`. Those are valid while `owners` lives."""
    tensors = [*module.inputs.items(), *module.outputs.items()]
    sizes = [*module.symbols, *[None] * len(flags), *derived_sizes]
    fixed = list(dict.fromkeys(dim for _, tensor in tensors for dim in tensor.shape if isinstance(dim, int)))
    values = [0] * len(module.symbols) + [*flags] + [0] * len(derived_sizes) + fixed
    places = {size: place for place, size in enumerate([*sizes, *fixed])}

    words = [*addresses, _imports(), len(module.inputs), len(module.outputs), len(module.symbols)]
    words += [len(module.symbols) + len(flags), len(values), *values]
    for name, tensor in tensors:
        # An unpickled module holds copies of NumPy's own dtype objects, which are the ones that arrays point to.
        record = [id(name), id(as_dtype(tensor.dtype)), tensor.rank, *map(places.__getitem__, tensor.shape)]
        words += record + [0] * (RECORD - len(record))
    # The function's `self`: the table, a workspace to reuse, and all that the table points to.
    state = [np.array(words, np.uint64), np.empty(0, np.uint8), (owners, tensors)]
    new_function = _NEW_FUNCTION(("PyCFunction_NewEx", ctypes.pythonapi))
    shortcut: Callable[[Any], Any] = new_function(_method(function), state, None)
    return shortcut


@functools.cache
def _passes_self_test(function: int) -> bool:
    """Whether it works in this Python and this NumPy, tried on a stand-in entry that records what it is given."""
    if not _has_expected_layout():
        return False
    given: list[tuple[int, ...]] = []

    def record(pointers: Any, sizes: Any, weights: int, workspace: int, team: int) -> int:
        given.append((pointers[0], pointers[1], sizes[0], workspace))
        return 0

    entry = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.POINTER(ctypes.c_int64)] * 2, *[ctypes.c_void_p] * 3)(record)
    measure = ctypes.CFUNCTYPE(ctypes.c_int64)(lambda: 100)
    outline = Outline({"x": TensorType(("T", 3), "int64")}, {"y": TensorType((3, "T"), "int64")}, ("T",))
    call = _bound(function, outline, [], [], [_address(entry), _address(measure), 0, 0], None)
    x = np.empty((2, 3), "q")  # int64 under another of C's names
    references = sys.getrefcount(x)
    results = [call({"x": each}) for each in (x, x, x.astype("float64"), x[::-1], x.reshape(3, 2), x[0], None)]
    if [result is None for result in results] != [False] * 2 + [True] * 5 or sys.getrefcount(x) != references:
        return False
    outputs, workspace = [result["y"] for result in results[:2]], given[0][-1]
    are_right = all(y.shape == (3, 2) and y.dtype == x.dtype and y.flags.c_contiguous for y in outputs)
    return are_right and given == [(x.ctypes.data, y.ctypes.data, 2, workspace) for y in outputs]


def _has_expected_layout() -> bool:
    """What must hold before it is safe even to try: each word that is read, and the version of NumPy's table."""
    if sys.implementation.name != "cpython" or object.__basicsize__ != 16 or sys.byteorder != "little":
        return False
    probe = np.empty((2, 3), np.float32)
    words = (ctypes.c_uint64 * 9).from_address(id(probe))
    found = words[TYPE], words[DATA], words[NDIM] % 2**32, words[DESCRIPTOR], words[FLAGS] % 2**32
    if found != (id(np.ndarray), probe.ctypes.data, 2, id(probe.dtype), probe.flags.num):
        return False
    references, holder = words[REFERENCES] % 2**32, [probe]
    return (
        words[REFERENCES] % 2**32 == references + len(holder)
        and (ctypes.c_uint64 * 4).from_address(id(holder))[ITEMS - 1] == len(holder)
        and (ctypes.POINTER(ctypes.c_uint64) * 4).from_address(id(holder))[ITEMS][0] == id(probe)
        and tuple((ctypes.c_int64 * 2).from_address(words[SHAPE])) == probe.shape
        and ctypes.CFUNCTYPE(ctypes.c_uint)(_numpy_function(_ABI_VERSION))() == _KNOWN_ABI
    )


def _numpy_function(index: int) -> int:
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    get_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    return int(get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[index])


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _imports() -> int:
    addresses = [_address(getattr(ctypes.pythonapi, name)) for name in _PYTHON_FUNCTIONS]
    addresses += [*map(id, _OBJECTS.values()), _numpy_function(_NEW_FROM_DESCR), _numpy_function(_EQUIV_TYPES)]
    keep_for_ever(table := (ctypes.c_uint64 * len(IMPORTS))(*addresses))
    return ctypes.addressof(table)


@functools.cache
def _method(function: int) -> int:
    """The address of a PyMethodDef."""
    name = ctypes.create_string_buffer(b"run")
    definition = (ctypes.c_uint64 * 4)(ctypes.addressof(name), function, _METH_O, 0)
    keep_for_ever(name, definition)
    return ctypes.addressof(definition)
