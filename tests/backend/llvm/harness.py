"""Runs single elementwise ops natively, with no planner in between."""

import ctypes

import numpy as np
from llvmlite import ir

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.elementwise import emit_elementwise
from lstmc.backend.llvm.float_mode import restoring_float_mode, set_float_mode
from lstmc.backend.llvm.host.images import MappedImage
from lstmc.backend.llvm.host.linker import link
from lstmc.backend.llvm.narrow import from_storage, to_storage
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.llvm.vector import Vector, storage_dtype, storage_type
from tests.hosts import runnable_targets

I64 = ir.IntType(64)

# What this machine can run: itself, the baseline of its architecture, and any level between them.
RUNNABLE = {"host": host_target()} | {
    name: target
    for name, target in runnable_targets().items()
    if name == "baseline" or target.features != host_target().features
}


def define_map(module, target, name, op, dtypes, result_dtype, lanes, flush=False):
    """`void name(count, result, *operands)`, over a positive count of whole vectors."""
    vectors = [ir.VectorType(storage_type(dtype), lanes) for dtype in (result_dtype, *dtypes)]
    signature = ir.FunctionType(ir.VoidType(), [I64, *(vector.element.as_pointer() for vector in vectors)])
    function = ir.Function(module, signature, name)
    entry, loop, done = (function.append_basic_block() for _ in range(3))
    count, *pointers = function.args
    b = ir.IRBuilder(entry)
    with restoring_float_mode(b, target):
        set_float_mode(b, target, flushes=flush)
        b.branch(loop)
        b.position_at_end(loop)
        index = b.phi(I64)
        result, *sources = (
            b.bitcast(b.gep(pointer, [index]), vector.as_pointer())
            for pointer, vector in zip(pointers, vectors, strict=True)
        )
        operands = [
            from_storage(Vector(b, target, b.load(source, align=1), storage_dtype(dtype)), dtype)
            for source, dtype in zip(sources, dtypes, strict=True)
        ]
        value = emit_elementwise(op, operands, result_dtype)
        b.store(to_storage(value, result_dtype).value, result, align=1)
        following = b.add(index, I64(lanes))
        index.add_incoming(I64(0), entry)
        index.add_incoming(following, b.block)
        b.cbranch(b.icmp_signed("<", following, count), loop, done)
        b.position_at_end(done)
    b.ret_void()


def mapped(module, target):
    return MappedImage(link(module, target))


def compile_maps(target, signatures, lanes, flush=False):
    """One function on flat arrays for each `(op, operand dtypes, result dtype)`."""
    module = machine.new_module(target, "maps")
    for number, signature in enumerate(signatures):
        define_map(module, target, f"map{number}", *signature, lanes, flush)
    library = mapped(module, target)

    def wrap(number, result_dtype):
        def run(*operands):
            size = operands[0].size
            padded = [np.concatenate([operand, np.zeros(-size % lanes, operand.dtype)]) for operand in operands]
            arrays = [np.empty(padded[0].size, result_dtype), *padded]
            prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(arrays))
            prototype(library.address(f"map{number}"))(size, *(array.ctypes.data for array in arrays))
            return arrays[0][:size]

        return run

    return [wrap(number, signature[2]) for number, signature in enumerate(signatures)]
