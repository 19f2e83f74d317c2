"""`Model.export`: an object file or a shared library with its C header, or WebAssembly with its ES module."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from lstmc.backend.library_note import Note, with_checksum
from lstmc.backend.llvm import elf
from lstmc.backend.llvm.export import javascript
from lstmc.backend.llvm.export.cmake import cmake_text, is_generated_cmake
from lstmc.backend.llvm.export.functions import exported_object, fixed_workspace_size, loaded_bytes
from lstmc.backend.llvm.export.header import c_prefix, header_text, is_generated_header
from lstmc.backend.llvm.export.interface import Interface
from lstmc.backend.llvm.host.shortcut import TABLE_VERSION
from lstmc.backend.llvm.targets import PORTABLE, required_cpu, resolve_variants
from lstmc.backend.plan.memory import Weights, most_live_bytes
from lstmc.backend.plan.planner import Plan
from lstmc.backend.target import BYTE_DOT_FEATURES, Target
from lstmc.compiler.export.linker import Linker, library_suffixes
from lstmc.compiler.options import Options
from lstmc.compiler.pipeline import lower, native_modules, plan_for, routine_of
from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.calling.outline import Outline
from lstmc.passes.bounded import bounded
from lstmc.passes.carried import carried_as_inputs
from lstmc.passes.streaming import Block, with_full_blocks
from lstmc.runtime.carry import checked_carry
from lstmc.runtime.executable import Variant
from lstmc.runtime.reports import Export
from lstmc.support.files import PathLike, SideFile, as_path, write_atomically

_OBJECT_SUFFIXES = (".o", ".obj")
_MOST_WASM_PARAMETERS = 1000  # the limit of JavaScript engines


def export(
    source: Module | Block,
    path: PathLike,
    options: Options,
    *,
    name: str | None = None,
    target: str | None = None,
    cpu: str | None = None,
    carry: Mapping[str, str] | None = None,
    pool: bool = False,
    cmake: bool = False,
) -> Export:
    """`source` must be optimised already. A block has its own `carry`."""
    path = as_path(path, "the file to write")
    if name is not None and not (isinstance(name, str) and name):
        raise Error(f"the name must be a prefix for C identifiers, such as 'vad', not {name!r}")
    suffix = path.suffix.lower()
    targets = resolve_variants("wasm32" if target is None and suffix == ".wasm" else target, cpu)
    machine, linked_suffixes = targets[0], library_suffixes(targets[0])
    if suffix not in (*_OBJECT_SUFFIXES, *linked_suffixes):
        kind = "a module" if machine.architecture == "wasm32" else "a shared library"
        raise Error(
            f"cannot tell what to write to '{path}'; for {machine.triple}, end the name with .o for an object file"
            + "".join(f" or with {each} for {kind}" for each in linked_suffixes[:1])
        )
    if cmake and suffix == ".wasm":
        raise Error("a .wasm file has no header for CMake; write an object for wasm32, or leave cmake out")
    module, pacing, whole_strides = source, None, None
    if isinstance(module, Block):
        block = (module.whole_strides or module.map(with_full_blocks)) if pool else module
        module, carry, pacing = block.module, block.carry, block.pacing
        whole_strides = None if suffix == ".wasm" else block.whole_strides
    carry = checked_carry(module, {} if carry is None else carry)
    linker = Linker.find(machine) if suffix in linked_suffixes else None
    is_library = linker is not None and suffix != ".wasm"

    prefix = c_prefix(name or path.stem.removeprefix("lib") or path.stem)
    # Python may call a library with another carry than the one that its C function has.
    asking, questions = carried_as_inputs(module) if is_library and not pool else (module, {})
    lowered = lower(asking, Variant("pooled" if pool else "single", tuple(carry.items())), options, checks_rows=True)
    main, *others = native_modules(lowered)
    variants = _variants(partial(plan_for, main, options), targets)
    finders = [plan_for(finder, options, variants[0].target) for finder in others if is_library]
    plain = []
    if whole_strides:
        single = lower(whole_strides.module, Variant("single", tuple(whole_strides.carry.items())), options)
        plain = [plan_for(single, options, variant.target) for variant in variants]
    weights = Weights.shared([plan.weights for plan in (*reversed(variants), *finders, *plain)])
    variants, finders, plain = ([replace(x, weights=weights) for x in plans] for plans in (variants, finders, plain))
    if pool:
        interface = Interface(variants, prefix, {}, pacing=pacing, updated=list(carry))
    else:
        answers = {name: not set(outputs).isdisjoint(carry.values()) for name, outputs in questions.items()}
        for_run = Interface(plain, prefix, whole_strides.carry) if whole_strides else None
        interface = Interface(variants, prefix, carry, bounded(lowered.module), pacing, (), answers, for_run)

    needs, note = required_cpu(interface.plan.target), None
    if is_library:
        routines = [] if pool else [routine_of(lowered.module, iter([plan, *finders])) for plan in variants]
        along = pacing.along if pacing else None
        note = Note(
            prefix,
            machine.triple,
            needs,
            Outline.of(module),
            carry,
            along,
            pool,
            routines,
            TABLE_VERSION,
            questions,
            pacing,
        )
    code, workspace = exported_object(interface, note, finders), fixed_workspace_size(interface.for_run)
    _check_self_contained(code, machine)
    if linker and not is_library:
        header, files = path.with_suffix(".d.ts"), _web_files(interface, code, path, linker)
    else:
        header = path.with_suffix(".h")
        content = with_checksum(linker.link(code, path.name)) if linker else code
        files = {path: content, header: SideFile(header_text(interface).encode(), is_generated_header)}
        if cmake:
            files[path.with_suffix(".cmake")] = SideFile(os.fsencode(cmake_text(prefix, path.name)), is_generated_cmake)
    write_atomically(files)
    cpu, flash = PORTABLE if len(targets) > 1 else machine.cpu, loaded_bytes(code)
    live = None if workspace is None else _live_bytes(interface.for_run)
    return Export(path, header, prefix, machine.triple, cpu, needs, flash, weights.size, workspace, live)


def _variants(plan: Callable[[Target], Plan], targets: list[Target]) -> list[Plan]:
    """A target that only adds instructions for int8 is left out if the model has no use for them."""
    best = plan(targets[-1])
    if len(targets) == 1:
        return [best]
    if best.target.features & BYTE_DOT_FEATURES:
        return [*map(plan, targets[:-1]), best]
    return [plan(x) for x in targets if not x.features & BYTE_DOT_FEATURES]


def _live_bytes(interface: Interface) -> int:
    states = (interface.inputs[name] for name in interface.carry)
    staged = sum(x.size * x.dtype.itemsize for x in states if isinstance(x.size, int))
    return staged + max(most_live_bytes(plan.steps) for plan in interface.variants)


def _check_self_contained(code: bytes, target: Target) -> None:
    """For what a small Arm core cannot do, LLVM calls the compiler's helpers, and for the rest the C library."""
    if target.pointer_bytes == 4 and code.startswith(elf.MAGIC):
        needed = [x.name for x in elf.Object(code).symbols if x.is_undefined and not x.name.startswith("__aeabi_")]
        if needed:
            raise Error(
                f"code for {target.cpu} would need {', '.join(needed)} from the C library, as that CPU has no "
                "instruction for it; if the model is in float64, compile it with precision='float32'"
            )


def _web_files(interface: Interface, code: bytes, path: Path, linker: Linker) -> dict[Path, bytes | SideFile]:
    module, prefix = interface.plan.module, interface.prefix
    if (count := len(module.symbols) + len(interface.inputs) + len(module.outputs)) >= _MOST_WASM_PARAMETERS:
        raise Error(
            f"the model has {count} inputs, outputs and sizes, but WebAssembly takes under {_MOST_WASM_PARAMETERS}; "
            "make the weights constants"
        )
    # New weights may replace the .wasm file alone, but a new interface may not.
    stamp = f"lstmc_{hashlib.sha256(javascript.module_text(interface, '', '').encode()).hexdigest()[:16]}"
    script, types = (
        SideFile(text.encode(), javascript.is_generated_script)
        for text in (javascript.module_text(interface, path.name, stamp), javascript.types_text(interface))
    )
    functions = ["run", "workspace_size", *["state_size", "reset", "step", "flush"] * interface.streams]
    return {
        path: linker.link_web(code, [f"{prefix}_{function}" for function in functions], stamp),
        path.with_suffix(".mjs"): script,
        path.with_suffix(".d.ts"): types,
        path.with_suffix(".d.mts"): types,  # the only name under which TypeScript finds those of a .mjs file
    }
