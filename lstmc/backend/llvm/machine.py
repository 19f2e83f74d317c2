"""LLVM IR to object code."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import binding, ir
from llvmlite.binding.newpassmanagers import NewPassManager

from lstmc.backend.llvm.targets import ARCHITECTURES, is_bare_metal
from lstmc.backend.target import Target
from lstmc.support.concurrency import COMPILER_LOCK
from lstmc.support.memory import release_library

_DEFINITION = re.compile(r"^define .*\)", re.MULTILINE)
_STORE_OF_THREE_BYTES = re.compile(r"\n *store(?= <3 x i8>)")

_LARGE_TEXT = 1 << 20  # characters that take so long to compile that mapping LLVM's pages again adds nothing

# The emitters have already vectorised, unrolled and tiled, and the code generator hoists and combines by itself.
# Code from these passes runs as fast as that from the O2 pipeline, and compiles in half the time.
_PASSES = (
    "always_inliner",
    "global_dead_code_eliminate",
    "sroa",
    "sccp",
    "simplify_cfg",
    "aggressive_dce",
    "strip_dead_prototype",
)


def new_module(target: Target, name: str) -> ir.Module:
    module = ir.Module(name, context=ir.Context())
    module.triple = target.triple
    module.data_layout = _data_layout(target)
    return module


def set_target(function: ir.Function, target: Target) -> None:
    """Compile one function for another CPU than its module's."""
    # llvmlite's own `add` takes only the attributes that it knows.
    set.add(function.attributes, f'"target-features"="{_features(target)}"{_tuning(target)}')


def set_machine_code(function: ir.Function, content: bytes) -> None:
    """Make `content`, which must return, the whole of a function."""
    text = "".join(f"\\{byte:02x}" for byte in content)
    set.add(function.attributes, f'naked noinline prologue [{len(content)} x i8] c"{text}"')


def optimized_text(module: ir.Module | str, target: Target) -> str:
    with _optimized(module, target) as (parsed, _):
        return str(parsed)


def assembly(module: ir.Module | str, target: Target) -> str:
    with _optimized(module, target) as (parsed, machine):
        return str(machine.emit_assembly(parsed))


def object_code(module: ir.Module | str, target: Target) -> bytes:
    """A position-independent object file in the target's format."""
    with _optimized(module, target) as (parsed, machine):
        return bytes(machine.emit_object(parsed))


def release_llvm() -> None:
    """Takes LLVM's own code, which is larger than most models, out of memory until it is next needed."""
    release_library(binding.ffi.lib._handle)


@functools.cache
def _initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


def _target_machine(target: Target) -> binding.TargetMachine:
    _initialize()
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=ARCHITECTURES[target.architecture].llvm_cpu,
        features=_features(target),
        opt=2,
        reloc="static" if is_bare_metal(target) or target.architecture == "wasm32" else "pic",
        codemodel="small",
    )


@functools.cache
def _data_layout(target: Target) -> str:
    with COMPILER_LOCK, _target_machine(target) as machine, machine.target_data as layout:
        return str(layout)


def _with_attributes(text: str, target: Target) -> str:
    """Give every function the attributes that llvmlite has no way to spell.

    They forbid calls to memcpy and memset. Windows alone needs stack probes, for a frame of over a page.
    """
    probes = "" if "windows" in target.triple else ' "no-stack-arg-probe"'
    return _DEFINITION.sub(rf'\g<0> nounwind "no-builtins"{probes}{_tuning(target)}', text)


def _features(target: Target) -> str:
    return ",".join(f"+{feature}" for feature in sorted(target.features))


def _tuning(target: Target) -> str:
    """It keeps LLVM from splitting 512-bit vectors. Elsewhere LLVM aborts on gaps in its models of some cores."""
    bits = 8 * target.vector_bytes
    tuning = f' "tune-cpu"="{target.cpu}" "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    return tuning if target.is_x86 else ""


@contextmanager
def _optimized(module: ir.Module | str, target: Target) -> Iterator[tuple[binding.ModuleRef, binding.TargetMachine]]:
    """A context keeps every constant that it has seen, so each compilation has its own."""
    text = _with_attributes(str(module), target)
    if target.architecture == "aarch64":
        # LLVM 22 aborts in a special case for storing three truncated bytes, which it skips for volatile stores.
        text = _STORE_OF_THREE_BYTES.sub(r"\g<0> volatile", text)
    with (
        COMPILER_LOCK,
        binding.create_context() as context,
        _target_machine(target) as machine,
        binding.parse_assembly(text, context) as parsed,
    ):
        is_large = len(text) > _LARGE_TEXT
        del text
        # The target may name another object format than the module does, which changes how symbols are spelled.
        parsed.triple, parsed.data_layout = target.triple, _data_layout(target)
        parsed.verify()
        _run_passes(parsed, machine)
        if is_large:
            release_llvm()  # the code generator, which takes the most memory, needs little of what has run so far
        yield parsed, machine


def _run_passes(parsed: binding.ModuleRef, machine: binding.TargetMachine) -> None:
    with (
        binding.create_pipeline_tuning_options() as options,
        binding.create_pass_builder(machine, options) as builder,
    ):
        manager = binding.create_new_module_pass_manager()
        try:
            for name in _PASSES:
                getattr(manager, f"add_{name}_pass")()
            manager.run(parsed, builder)
        finally:
            # The manager's own `close` resolves to a base class that frees nothing.
            NewPassManager._dispose(manager)
            manager.detach()
