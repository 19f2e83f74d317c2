"""The quick path from Python into a model: a built-in function, generated once for the process.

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
from llvmlite import ir

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.code import I1, I8, NULL, POINTER, VOID, Code, Int, Number
from lstmc.backend.llvm.host.jit import NativeCode, keep_for_ever
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.llvm.vector import I32, I64
from lstmc.backend.plan.memory import ALIGNMENT
from lstmc.ir import Builder, Module, TensorType
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import Array, as_dtype
from lstmc.support.limits import MAX_RANK

# The pointers and sizes of a call live on the stack, so a model with more than this takes the general path.
_CAPACITY = 256

# A workspace is kept for the next call, since fresh pages cost about as much as the work on them. One of over this
# many bytes is given back by the first call that needs less than a quarter of it.
_ALWAYS_KEPT = 16 << 20
_MOST_SPARE = 4


class _Word(enum.IntEnum):
    """The head of the table. The initial `values` follow it, and then a record for each input and output."""

    ENTRY = 0
    MEASURE = 1
    WEIGHTS = 2
    TEAM = 3
    INPUTS = 4
    OUTPUTS = 5
    SYMBOLS = 6
    PARAMETERS = 7
    VALUES = 8


# A record: the name, the dtype, the rank, and for each axis the index of its size among the values.
_NAME, _DTYPE, _RANK, _AXES, _RECORD = 0, 1, 2, 3, 3 + MAX_RANK

# Words of an ndarray object. NumPy's ABI fixes them, and `_has_expected_layout` makes sure.
_REFERENCES, _TYPE, _DATA, _NDIM, _SHAPE, _DESCRIPTOR, _FLAGS = 0, 1, 2, 3, 4, 7, 8
_CONTIGUOUS_AND_ALIGNED = 0x101
_ABI_VERSION, _NEW_FROM_DESCR, _EQUIV_TYPES = 0, 94, 182  # in NumPy's table of C functions
_KNOWN_ABI = 0x2000000
_METH_O = 8
_BYTE = np.dtype(np.uint8)


def make_shortcut(
    module: Module, code: NativeCode, flags: Sequence[int], team: Array | None
) -> Callable[[Any], dict[str, Array] | None]:
    addresses = [code.entry, code.measure, code.weights.ctypes.data, 0 if team is None else team.ctypes.data]
    shortcut = _passes_self_test() and _bound(module, code.derived_sizes, flags, addresses, (code, team))
    return shortcut or (lambda inputs: None)


def _bound(
    module: Module, derived_sizes: Sequence[Dim], flags: Sequence[int], addresses: Sequence[int], owners: object
) -> Callable[[Any], Any] | None:
    """The function with its table, which starts with `addresses`. Those are valid while `owners` lives."""
    tensors = [*module.inputs.items(), *module.outputs.items()]
    sizes = [*module.symbols, *[None] * len(flags), *derived_sizes]
    fixed = list(dict.fromkeys(dim for _, tensor in tensors for dim in tensor.shape if isinstance(dim, int)))
    values = [0] * len(module.symbols) + [*flags] + [0] * len(derived_sizes) + fixed
    if max(len(tensors), len(values)) > _CAPACITY:
        return None

    words = [*addresses, len(module.inputs), len(module.outputs), len(module.symbols), len(module.symbols) + len(flags)]
    words += [len(values), *values]
    for name, tensor in tensors:
        # An unpickled module holds copies of NumPy's own dtype objects, which are the ones that arrays point to.
        record = [id(name), id(as_dtype(tensor.dtype)), tensor.rank, *map([*sizes, *fixed].index, tensor.shape)]
        words += record + [0] * (_RECORD - len(record))
    # The function's `self`: the table, a workspace to reuse, and all that the table points to.
    state = [np.array(words, np.uint64), np.empty(0, _BYTE), (owners, tensors)]
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    shortcut: Callable[[Any], Any] = new_function(("PyCFunction_NewEx", ctypes.pythonapi))(_method(), state, None)
    return shortcut


@functools.cache
def _passes_self_test() -> bool:
    """Whether it works in this Python and this NumPy, tried on a stand-in entry that records what it is given."""
    if not _has_expected_layout():
        return False
    given: list[tuple[int, ...]] = []

    def record(pointers: Any, sizes: Any, weights: int, workspace: int, team: int) -> int:
        given.append((pointers[0], pointers[1], sizes[0], workspace))
        return 0

    entry = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.POINTER(ctypes.c_int64)] * 2, *[ctypes.c_void_p] * 3)(record)
    measure = ctypes.CFUNCTYPE(ctypes.c_int64)(lambda: 100)
    b = Builder()
    module = b.module({"y": b.transpose(b.input("x", TensorType(("T", 3), "int64")))})
    call = _bound(module, [], [], [_address(entry), _address(measure), 0, 0], None)
    assert call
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
    found = words[_TYPE], words[_DATA], words[_NDIM] % 2**32, words[_DESCRIPTOR], words[_FLAGS] % 2**32
    if found != (id(np.ndarray), probe.ctypes.data, 2, id(probe.dtype), probe.flags.num):
        return False
    references, holder = words[_REFERENCES] % 2**32, [probe]
    return (
        words[_REFERENCES] % 2**32 == references + len(holder)
        and tuple((ctypes.c_int64 * 2).from_address(words[_SHAPE])) == probe.shape
        and ctypes.CFUNCTYPE(ctypes.c_uint)(_numpy_function(_ABI_VERSION))() == _KNOWN_ABI
    )


def _numpy_function(index: int) -> int:
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    get_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    return int(get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[index])


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _method() -> int:
    """The address of the function's PyMethodDef."""
    module = machine.new_module(host_target(), "shortcut")
    _emit_call(module)
    library = machine.Library(module, host_target())
    name = ctypes.create_string_buffer(b"run")
    definition = (ctypes.c_uint64 * 4)(ctypes.addressof(name), library.address("call"), _METH_O, 0)
    keep_for_ever(library, name, definition)
    return ctypes.addressof(definition)


class _PythonCode(Code):
    """Code that calls the C interfaces of Python and NumPy, at the addresses that they have in this process."""

    def api(self, name: str, result: ir.Type, *args: Number | ir.Value) -> ir.Value:
        return self.call_pointer(self.address(_address(getattr(ctypes.pythonapi, name))), result, args)

    def is_null(self, pointer: ir.Value) -> ir.Value:
        return self.b.icmp_unsigned("==", pointer, NULL)

    def low_half(self, pointer: ir.Value, word: int) -> Int:
        return self.integer(self.b.load(self.element(pointer, word, I64), typ=I32))

    def numpy_api(self, index: int, result: ir.Type, *args: Number | ir.Value) -> ir.Value:
        return self.call_pointer(self.address(_numpy_function(index)), result, args)

    def new_array(self, dtype: ir.Value, rank: Int, shape: ir.Value) -> ir.Value:
        self.api("Py_IncRef", VOID, dtype)  # NumPy takes this reference over
        args = [self.address(id(np.ndarray)), dtype, self.b.trunc(rank.value, I32), shape, NULL, NULL, I32(0), NULL]
        return self.numpy_api(_NEW_FROM_DESCR, POINTER, *args)


def _emit_call(module: ir.Module) -> None:
    attempt = _Attempt(module).emit()
    code = _PythonCode(module, "call", POINTER, [POINTER, POINTER], exported=True)
    (state, given), b = code.args, code.b
    with b.if_then(code.load_int(given, _TYPE).equals(id(dict))):
        # The copy keeps the arrays alive, whatever other threads do to the caller's dict meanwhile.
        inputs, outputs = code.api("PyDict_Copy", POINTER, given), code.api("PyDict_New", POINTER)
        have_both = b.not_(b.or_(code.is_null(inputs), code.is_null(outputs)))
        with b.if_then(have_both), b.if_then(b.call(attempt, [state, inputs, outputs])):
            code.api("Py_DecRef", VOID, inputs)
            b.ret(outputs)
        code.api("PyErr_Clear", VOID)
        code.api("Py_DecRef", VOID, inputs)
        code.api("Py_DecRef", VOID, outputs)
    code.api("Py_IncRef", VOID, code.address(id(None)))
    b.ret(code.address(id(None)))


class _Attempt(_PythonCode):
    """`i1 (state, inputs, outputs)`: fills the dict of outputs, or gives false."""

    def __init__(self, module: ir.Module) -> None:
        super().__init__(module, "attempt", I1, [POINTER] * 3)
        self.state, self.inputs, self.outputs = self.args
        self.pointers, self.shapes, self.values = (self.local(I64, _CAPACITY) for _ in range(3))
        self.table = self.load_pointer(self.api("PyList_GetItem", POINTER, self.state, 0), _DATA)

    def emit(self) -> ir.Function:
        with self.loop(self._word(_Word.VALUES)) as index:
            self.store(self.values, index, self.load_int(self.table, len(_Word) + index))
        self._take_inputs()
        derived = self.element(self.values, self._word(_Word.PARAMETERS), I64)
        size = self.call_pointer(self.load_pointer(self.table, _Word.MEASURE), I64, [self.values, derived])
        self._give_up_if(self.integer(size) < 0)
        self._check_shapes()
        self._make_outputs()

        workspace = self._take_workspace(self.integer(size) + ALIGNMENT)
        aligned = self.address((self.load_int(workspace, _DATA) + ALIGNMENT - 1) & -ALIGNMENT)
        entry, weights, team = (self.load_pointer(self.table, w) for w in (_Word.ENTRY, _Word.WEIGHTS, _Word.TEAM))
        thread = self.api("PyEval_SaveThread", POINTER)
        status = self.call_pointer(entry, I32, [self.pointers, self.values, weights, aligned, team])
        self.api("PyEval_RestoreThread", VOID, thread)
        self.api("Py_DecRef", VOID, workspace)
        self.b.ret(self.integer(status).equals(0))
        return self.function

    def _word(self, word: _Word) -> Int:
        return self.load_int(self.table, int(word))

    def _record(self, slot: Int) -> ir.Value:
        return self.element(self.table, len(_Word) + self._word(_Word.VALUES) + slot * _RECORD, I64)

    def _give_up_if(self, condition: ir.Value) -> None:
        self.return_if(condition, I1(False))

    def _take_inputs(self) -> None:
        self._give_up_if(self.integer(self.api("PyDict_Size", I64, self.inputs)).differs(self._word(_Word.INPUTS)))
        with self.loop(self._word(_Word.INPUTS)) as slot:
            record = self._record(slot)
            array = self.api("PyDict_GetItemWithError", POINTER, self.inputs, self.load_pointer(record, _NAME))
            self._give_up_if(self.is_null(array))
            self._give_up_if(self.load_int(array, _TYPE).differs(id(np.ndarray)))
            self._check_dtype(self.load_pointer(array, _DESCRIPTOR), self.load_pointer(record, _DTYPE))
            self._give_up_if(self.low_half(array, _NDIM).differs(self.load_int(record, _RANK)))
            self._give_up_if((self.low_half(array, _FLAGS) & _CONTIGUOUS_AND_ALIGNED).differs(_CONTIGUOUS_AND_ALIGNED))
            shape = self.load_pointer(array, _SHAPE)
            self.store(self.pointers, slot, self.load_pointer(array, _DATA))
            self.store(self.shapes, slot, shape)
            with self.loop(self.load_int(record, _RANK)) as axis:
                index = self.load_int(record, _AXES + axis)
                with self.b.if_then(index < self._word(_Word.SYMBOLS)):
                    self.store(self.values, index, self.load_int(shape, axis))

    def _check_dtype(self, found: ir.Value, wanted: ir.Value) -> None:
        """An unpickled array has a dtype object of its own, and int64 goes by two of C's names."""
        with self.b.if_then(self.b.icmp_unsigned("!=", found, wanted), likely=False):
            self._give_up_if(self.integer(self.numpy_api(_EQUIV_TYPES, I8, found, wanted)).equals(0))

    def _size(self, record: ir.Value, axis: Int) -> Int:
        return self.load_int(self.values, self.load_int(record, _AXES + axis))

    def _check_shapes(self) -> None:
        with self.loop(self._word(_Word.INPUTS)) as slot:
            record, shape = self._record(slot), self.load_pointer(self.shapes, slot)
            with self.loop(self.load_int(record, _RANK)) as axis:
                self._give_up_if(self.load_int(shape, axis).differs(self._size(record, axis)))

    def _make_outputs(self) -> None:
        first = self._word(_Word.INPUTS)
        with self.loop(first + self._word(_Word.OUTPUTS), first) as slot:
            record = self._record(slot)
            with self.loop(rank := self.load_int(record, _RANK)) as axis:
                self.store(self.shapes, axis, self._size(record, axis))
            array = self.new_array(self.load_pointer(record, _DTYPE), rank, self.shapes)
            self._give_up_if(self.is_null(array))
            self.store(self.pointers, slot, self.load_pointer(array, _DATA))
            failed = self.api("PyDict_SetItem", I32, self.outputs, self.load_pointer(record, _NAME), array)
            self.api("Py_DecRef", VOID, array)
            self._give_up_if(self.integer(failed).differs(0))

    def _take_workspace(self, size: Int) -> ir.Value:
        """A new reference. The kept workspace is free when the state holds the only other one."""
        kept = self.api("PyList_GetItem", POINTER, self.state, 1)
        kept_size = self.load_int(self.load_pointer(kept, _SHAPE))
        is_busy, is_small = self.low_half(kept, _REFERENCES) > 1, kept_size < size
        is_vast = kept_size > (size * _MOST_SPARE).at_least(self.integer(_ALWAYS_KEPT))
        with self.b.if_then(self.b.or_(self.b.or_(is_busy, is_small), is_vast), likely=False):
            self.store(self.shapes, 0, size)
            fresh = self.new_array(self.address(id(_BYTE)), self.integer(1), self.shapes)
            self._give_up_if(self.is_null(fresh))
            self.api("PyList_SetItem", I32, self.state, 1, fresh)
        workspace = self.api("PyList_GetItem", POINTER, self.state, 1)
        self.api("Py_IncRef", VOID, workspace)
        return workspace
