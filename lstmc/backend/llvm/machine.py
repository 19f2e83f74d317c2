"""LLVM IR to object code, and object code to memory that can be run."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from llvmlite import binding, ir
from llvmlite.binding.newpassmanagers import NewPassManager

from lstmc.backend.llvm.targets import ARCHITECTURES, is_bare_metal
from lstmc.backend.target import Target
from lstmc.support.concurrency import COMPILER_LOCK

_HAS_JIT_LINK = sys.platform != "win32"
_DEFINITION = re.compile(r"^define .*\)", re.MULTILINE)
_STORE_OF_THREE_BYTES = re.compile(r"\n *store(?= <3 x i8>)")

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


def object_code(module: ir.Module | str, target: Target, code_model: str = "small") -> bytes:
    """A position-independent object file in the target's format."""
    with _optimized(module, target, code_model) as (parsed, machine):
        return bytes(machine.emit_object(parsed))


class Library:
    """A module as code in this process. Its addresses are valid for as long as it is referenced.

    Code of the small model reaches its constants by 32-bit offsets, so the two must be close. JITLink maps them as
    one block. RuntimeDyld maps them apart, and aborts if a large array lies in between. llvmlite offers only that
    on Windows, so x86-64 code there has the large model, whose addresses are whole.
    """

    def __init__(
        self, module: ir.Module | str | bytes, target: Target, imports: Mapping[str, int] | None = None
    ) -> None:
        """Bytes are the `code` of an earlier library."""
        code_model = "large" if target.is_x86 and not _HAS_JIT_LINK else "small"
        self.code = code = module if isinstance(module, bytes) else object_code(module, target, code_model)
        self._resources = ExitStack()
        # At exit a daemon thread may still be running the code, so it is left in place.
        weakref.finalize(self, _discard, self._resources).atexit = False
        with _using_llvm():
            jit = binding.create_lljit_compiler(use_jit_link=_HAS_JIT_LINK, suppress_errors=True)
            self._jit = self._resources.enter_context(jit)
            linker = binding.JITLibraryBuilder().add_object_img(code)
            for name, address in (imports or {}).items():
                linker.import_symbol(name, address)
            if "windows" in target.triple:
                linker.import_symbol("_fltused", 1)  # a marker that COFF objects name and never read
                if sys.platform == "win32":
                    linker.import_symbol(
                        "__chkstk", ctypes.cast(ctypes.WinDLL("ntdll")["__chkstk"], ctypes.c_void_p).value
                    )
            self._resources.enter_context(linker.link(self._jit, "code"))

    def address(self, symbol: str) -> int:
        with _using_llvm():
            return int(self._resources.enter_context(self._jit.lookup("code", symbol))[symbol])


_discarded: list[ExitStack] = []
_in_use = False


def _discard(resources: ExitStack) -> None:
    """The collector calls this from any thread at any point, so it neither waits for LLVM nor re-enters it."""
    _discarded.append(resources)
    if COMPILER_LOCK.acquire(blocking=False):
        try:
            with _using_llvm():
                pass
        finally:
            COMPILER_LOCK.release()


@contextmanager
def _using_llvm() -> Iterator[None]:
    """The outermost use also frees the libraries that were dropped in the meantime."""
    global _in_use
    with COMPILER_LOCK:
        nested = _in_use
        try:
            _in_use = True
            _initialize()
            yield
            while _discarded and not nested:
                _discarded.pop().close()
        finally:
            _in_use = nested


@functools.cache
def _initialize(*, all_targets: bool = False) -> None:
    """Loading stored code needs only this machine's."""
    (binding.initialize_all_targets if all_targets else binding.initialize_native_target)()
    (binding.initialize_all_asmprinters if all_targets else binding.initialize_native_asmprinter)()


def _target_machine(target: Target, code_model: str = "small") -> binding.TargetMachine:
    _initialize(all_targets=True)
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=ARCHITECTURES[target.architecture].llvm_cpu,
        features=_features(target),
        opt=2,
        reloc="static" if is_bare_metal(target) or target.architecture == "wasm32" else "pic",
        codemodel=code_model,
    )


@functools.cache
def _data_layout(target: Target) -> str:
    with _using_llvm(), _target_machine(target) as machine, machine.target_data as layout:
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
def _optimized(
    module: ir.Module | str, target: Target, code_model: str = "small"
) -> Iterator[tuple[binding.ModuleRef, binding.TargetMachine]]:
    """A context keeps every constant that it has seen, so each compilation has its own."""
    text = _with_attributes(str(module), target)
    if target.architecture == "aarch64":
        # LLVM 22 aborts in a special case for storing three truncated bytes, which it skips for volatile stores.
        text = _STORE_OF_THREE_BYTES.sub(r"\g<0> volatile", text)
    with (
        _using_llvm(),
        binding.create_context() as context,
        _target_machine(target, code_model) as machine,
        binding.parse_assembly(text, context) as parsed,
    ):
        parsed.verify()
        _run_passes(parsed, machine)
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
