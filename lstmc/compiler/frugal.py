"""Compiles a model that is only ever called, in as little memory as the stages allow.

A `Compiler` keeps its source and its optimised module for later variants, and each has a copy of the weights. Here
each stage lets go of the one before, so no more than two copies exist at once, and the first call finds only one.
"""

from __future__ import annotations

from collections.abc import Callable

from lstmc.backend.llvm.host.jit import jit_module
from lstmc.backend.llvm.host.linker import link
from lstmc.backend.llvm.host.loading import NativeCode, weights_memory
from lstmc.backend.llvm.machine import release_llvm
from lstmc.compiler import pipeline
from lstmc.compiler.driver import Compiler
from lstmc.compiler.options import Options
from lstmc.ir.calling.outline import Outline
from lstmc.passes.carried import watched_outputs
from lstmc.runtime.cache import Entry
from lstmc.runtime.executable import NativeExecutable, Variant
from lstmc.support.memory import collecting_only_new_objects, release_garbage, release_heap


@collecting_only_new_objects()
def frugal_entry(read: Callable[[], Compiler], options: Options) -> Entry:
    """The entry that `Compiler.entry` gives for native code, without the module."""
    release_llvm()
    module = read().module
    watched = watched_outputs(module)
    release_garbage()
    module = pipeline.optimize(module, options)
    release_garbage()

    lowered = pipeline.lower(module, Variant(), options)
    plans = [pipeline.plan_for(each, options) for each in pipeline.native_modules(lowered)]
    outline, routine = Outline.of(lowered.module), pipeline.routine_of(lowered.module, iter(plans))
    texts, weights = [(str(jit_module(plan)), plan.target) for plan in plans], [plan.weights for plan in plans]
    del module, lowered, plans
    release_garbage()
    release_llvm()

    images = [link(*each) for each in texts]
    del texts
    release_heap()
    # A block of weights takes no memory until it is filled, and making the executable may need LLVM once more.
    codes = [
        NativeCode(image, weights_memory(packed.size), len(each.derived_sizes))
        for image, packed, each in zip(images, weights, routine.walk(), strict=True)
    ]
    executable = NativeExecutable(outline, routine, codes, options.threads)
    release_llvm()
    for code in codes:
        weights.pop(0).fill(code.weights)
    release_heap()
    return Entry(executable, watched=watched)
