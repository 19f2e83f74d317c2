"""The code of the function that `shortcut` describes.

It finds all that it needs of Python and NumPy in its table, so it can be cached, and be part of an exported library.
"""

from __future__ import annotations

from llvmlite import ir

from lstmc.backend.llvm.code import I1, I8, NULL, POINTER, VOID, Code, Int, Number
from lstmc.backend.llvm.host.shortcut import (
    AXES,
    DATA,
    DESCRIPTOR,
    DTYPE,
    FLAGS,
    IMPORTS,
    ITEMS,
    NAME,
    NDIM,
    RANK,
    RECORD,
    REFERENCES,
    SHAPE,
    TYPE,
    Word,
)
from lstmc.backend.llvm.vector import I32, I64
from lstmc.backend.target import ALIGNMENT
from lstmc.support.limits import MAX_RANK

# A workspace is kept for the next call, since fresh pages cost about as much as the work on them. One of over this
# many bytes is given back by the first call that needs less than a quarter of it.
_ALWAYS_KEPT = 16 << 20
_MOST_SPARE = 4

# The pointers and sizes of a call live on the stack if they fit in this many words.
_STACK_WORDS = 768

_CONTIGUOUS_AND_ALIGNED = 0x101


class _PythonCode(Code):
    """A function whose first argument is the state, through which it reaches the C interfaces of Python and NumPy."""

    def __init__(self, module: ir.Module, name: str, result: ir.Type, params: int) -> None:
        super().__init__(module, name, result, [POINTER] * params)
        self.table = self.load_pointer(self.load_pointer(self.load_pointer(self.args[0], ITEMS)), DATA)
        self._imports = self.load_pointer(self.table, Word.IMPORTS)

    def imported(self, name: str) -> ir.Value:
        return self.load_pointer(self._imports, IMPORTS.index(name))

    def api(self, name: str, result: ir.Type, *args: Number | ir.Value) -> ir.Value:
        return self.call_pointer(self.imported(name), result, args)

    def has_type(self, thing: ir.Value, name: str) -> ir.Value:
        return self.b.icmp_unsigned("==", self.load_pointer(thing, TYPE), self.imported(name))

    def is_null(self, pointer: ir.Value) -> ir.Value:
        return self.b.icmp_unsigned("==", pointer, NULL)

    def low_half(self, pointer: ir.Value, word: int) -> Int:
        return self.integer(self.b.load(self.element(pointer, word, I64), typ=I32))

    def new_array(self, dtype: ir.Value, rank: Int, shape: ir.Value) -> ir.Value:
        self.api("Py_IncRef", VOID, dtype)  # NumPy takes this reference over
        args = [self.imported("ndarray"), dtype, self.b.trunc(rank.value, I32), shape, NULL, NULL, I32(0), NULL]
        return self.api("PyArray_NewFromDescr", POINTER, *args)


def emit_shortcut(module: ir.Module, name: str) -> ir.Function:
    attempt = _Attempt(module, f"{name}.attempt").emit()
    code = _PythonCode(module, name, POINTER, 2)
    (state, given), b = code.args, code.b
    with b.if_then(code.has_type(given, "dict")):
        # The copy keeps the arrays alive, whatever other threads do to the caller's dict meanwhile.
        inputs, outputs = code.api("PyDict_Copy", POINTER, given), code.api("PyDict_New", POINTER)
        have_both = b.not_(b.or_(code.is_null(inputs), code.is_null(outputs)))
        with b.if_then(have_both), b.if_then(b.call(attempt, [state, inputs, outputs])):
            code.api("Py_DecRef", VOID, inputs)
            b.ret(outputs)
        code.api("PyErr_Clear", VOID)
        code.api("Py_DecRef", VOID, inputs)
        code.api("Py_DecRef", VOID, outputs)
    code.api("Py_IncRef", VOID, code.imported("None"))
    b.ret(code.imported("None"))
    return code.function


class _Attempt(_PythonCode):
    """`i1 (state, inputs, outputs)`: fills the dict of outputs, or gives false."""

    def __init__(self, module: ir.Module, name: str) -> None:
        super().__init__(module, name, I1, 3)
        self.state, self.inputs, self.outputs = self.args
        self._give_up_if(self.integer(self.api("PyDict_Size", I64, self.inputs)).differs(self._word(Word.INPUTS)))
        each = self._word(Word.INPUTS) + self._word(Word.OUTPUTS) + self._word(Word.VALUES) + MAX_RANK
        scratch = self._scratch(3 * each)
        self.pointers, self.shapes, self.values = (self.element(scratch, part * each, I64) for part in range(3))

    def _scratch(self, words: Int) -> ir.Value:
        """Too many for the stack go in an array, which the private dict of inputs keeps until the call ends."""
        self.store(place := self.local(), 0, self.local(I64, _STACK_WORDS))
        with self.b.if_then(words > _STACK_WORDS, likely=False):
            self.store(place, 0, words * 8)
            array = self.new_array(self.imported("uint8"), self.integer(1), place)
            self._give_up_if(self.is_null(array))
            self.store(place, 0, self.load_pointer(array, DATA))
            failed = self.api("PyDict_SetItem", I32, self.inputs, self.imported("None"), array)
            self.api("Py_DecRef", VOID, array)
            self._give_up_if(self.integer(failed).differs(0))
        return self.load_pointer(place)

    def emit(self) -> ir.Function:
        with self.loop(self._word(Word.VALUES)) as index:
            self.store(self.values, index, self.load_int(self.table, len(Word) + index))
        self._take_inputs()
        derived = self.element(self.values, self._word(Word.PARAMETERS), I64)
        size = self.call_pointer(self.load_pointer(self.table, Word.MEASURE), I64, [self.values, derived])
        self._give_up_if(self.integer(size) < 0)
        self._check_shapes()
        self._make_outputs()

        workspace = self._take_workspace(self.integer(size) + ALIGNMENT)
        aligned = self.address((self.load_int(workspace, DATA) + ALIGNMENT - 1) & -ALIGNMENT)
        entry, weights, team = (self.load_pointer(self.table, w) for w in (Word.ENTRY, Word.WEIGHTS, Word.TEAM))
        thread = self.api("PyEval_SaveThread", POINTER)
        status = self.call_pointer(entry, I32, [self.pointers, self.values, weights, aligned, team])
        self.api("PyEval_RestoreThread", VOID, thread)
        self.api("Py_DecRef", VOID, workspace)
        self.b.ret(self.integer(status).equals(0))
        return self.function

    def _word(self, word: Word) -> Int:
        return self.load_int(self.table, int(word))

    def _record(self, slot: Int) -> ir.Value:
        return self.element(self.table, len(Word) + self._word(Word.VALUES) + slot * RECORD, I64)

    def _give_up_if(self, condition: ir.Value) -> None:
        self.return_if(condition, I1(False))

    def _take_inputs(self) -> None:
        with self.loop(self._word(Word.INPUTS)) as slot:
            record = self._record(slot)
            array = self.api("PyDict_GetItemWithError", POINTER, self.inputs, self.load_pointer(record, NAME))
            self._give_up_if(self.is_null(array))
            self._give_up_if(self.b.not_(self.has_type(array, "ndarray")))
            self._check_dtype(self.load_pointer(array, DESCRIPTOR), self.load_pointer(record, DTYPE))
            self._give_up_if(self.low_half(array, NDIM).differs(self.load_int(record, RANK)))
            self._give_up_if((self.low_half(array, FLAGS) & _CONTIGUOUS_AND_ALIGNED).differs(_CONTIGUOUS_AND_ALIGNED))
            shape = self.load_pointer(array, SHAPE)
            self.store(self.pointers, slot, self.load_pointer(array, DATA))
            self.store(self.shapes, slot, shape)
            with self.loop(self.load_int(record, RANK)) as axis:
                index = self.load_int(record, AXES + axis)
                with self.b.if_then(index < self._word(Word.SYMBOLS)):
                    self.store(self.values, index, self.load_int(shape, axis))

    def _check_dtype(self, found: ir.Value, wanted: ir.Value) -> None:
        """An unpickled array has a dtype object of its own, and int64 goes by two of C's names."""
        with self.b.if_then(self.b.icmp_unsigned("!=", found, wanted), likely=False):
            self._give_up_if(self.integer(self.api("PyArray_EquivTypes", I8, found, wanted)).equals(0))

    def _size(self, record: ir.Value, axis: Int) -> Int:
        return self.load_int(self.values, self.load_int(record, AXES + axis))

    def _check_shapes(self) -> None:
        with self.loop(self._word(Word.INPUTS)) as slot:
            record, shape = self._record(slot), self.load_pointer(self.shapes, slot)
            with self.loop(self.load_int(record, RANK)) as axis:
                self._give_up_if(self.load_int(shape, axis).differs(self._size(record, axis)))

    def _make_outputs(self) -> None:
        first = self._word(Word.INPUTS)
        with self.loop(first + self._word(Word.OUTPUTS), first) as slot:
            record = self._record(slot)
            with self.loop(rank := self.load_int(record, RANK)) as axis:
                self.store(self.shapes, axis, self._size(record, axis))
            array = self.new_array(self.load_pointer(record, DTYPE), rank, self.shapes)
            self._give_up_if(self.is_null(array))
            self.store(self.pointers, slot, self.load_pointer(array, DATA))
            failed = self.api("PyDict_SetItem", I32, self.outputs, self.load_pointer(record, NAME), array)
            self.api("Py_DecRef", VOID, array)
            self._give_up_if(self.integer(failed).differs(0))

    def _take_workspace(self, size: Int) -> ir.Value:
        """A new reference. The kept workspace is free when the state holds the only other one."""
        kept = self.api("PyList_GetItem", POINTER, self.state, 1)
        kept_size = self.load_int(self.load_pointer(kept, SHAPE))
        is_busy, is_small = self.low_half(kept, REFERENCES) > 1, kept_size < size
        is_vast = kept_size > (size * _MOST_SPARE).at_least(self.integer(_ALWAYS_KEPT))
        with self.b.if_then(self.b.or_(self.b.or_(is_busy, is_small), is_vast), likely=False):
            self.store(self.shapes, 0, size)
            fresh = self.new_array(self.imported("uint8"), self.integer(1), self.shapes)
            self._give_up_if(self.is_null(fresh))
            self.api("PyList_SetItem", I32, self.state, 1, fresh)
        workspace = self.api("PyList_GetItem", POINTER, self.state, 1)
        self.api("Py_IncRef", VOID, workspace)
        return workspace
