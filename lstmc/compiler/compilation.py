"""`lstmc.compile`, and the boundary of start-up: a model that is in the disk cache imports nothing that compiles."""

from __future__ import annotations

import os
import pickle
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from lstmc.compiler.onnx_source import OnnxSource
from lstmc.compiler.options import Options
from lstmc.compiler.specializing import Settings, Specializer
from lstmc.errors import Error, NotStatic
from lstmc.ir.calling.signature import to_numpy
from lstmc.pickles import restore
from lstmc.runtime import cache
from lstmc.runtime.executable import Executable, Variant
from lstmc.runtime.executor import within_memory
from lstmc.runtime.model import Model
from lstmc.runtime.native import thread_count
from lstmc.runtime.program import CompilerInterface, Program
from lstmc.support import disk_cache
from lstmc.support.arguments import explained
from lstmc.support.concurrency import compiling
from lstmc.support.files import file_digest
from lstmc.support.lazy import imported
from lstmc.support.limits import checked_steps

if TYPE_CHECKING:
    from lstmc.compiler.driver import Compiler
    from lstmc.ir import Module

T = TypeVar("T")


@explained
def compile(
    source: Any,
    *,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    accumulate: str | None = None,
    threads: int | None = None,
    backend: str = "llvm",
    max_steps: int | None = None,
    keep_denormals: bool = False,
    passes: Any = None,
    skip: Any = None,
    pipeline: Any = None,
    signature: str | None = None,
) -> Model:
    """Compile a Module, a path or an `onnx.ModelProto`.

    constants, shapes, max_steps, signature: as for `lstmc.load`. Where an ONNX model needs one, each call supplies it.
    precision: "float16", "bfloat16", "float32", "float64", or "int16" or "int8" for the matrix products alone.
        None keeps the model's own.
    accumulate: with a narrow precision, that same type, to make the results of products narrow too.
    threads: at most this many. None means the usable cores, where they pay.
    backend: "interpreter" applies the options above and optimises nothing.
    keep_denormals: flush no denormal number to zero, even where that is harmless. It can be slow.
    passes: as for `lstmc.passes.run`. They run first, or from a place in the list, such as "before=fuse".
    skip: passes to leave out of the pipeline, such as "fuse,reroll".
    pipeline: passes to run in place of the compiler's own. It adds only those that native code cannot do without.

    Native code is kept in a disk cache, whose folder LSTMC_CACHE names. It may also be "off".
    """
    options = Options.checked(
        precision=precision,
        accumulate=accumulate,
        threads=threads,
        backend=backend,
        keep_denormals=keep_denormals,
        skip=skip,
        pipeline=pipeline,
    )
    settings: dict[str, Any] = {
        "constants": constants,
        "shapes": shapes,
        "max_steps": max_steps,
        "signature": signature,
    }
    if passes is not None:
        # No key can stand for a pass's code. So those that come first always run, and their result is the source.
        compiler = _compiler_class().loaded(source, options, passes, **settings)
        source, options, settings = compiler.module, compiler.options, {}
    is_path = isinstance(source, str | os.PathLike)
    is_onnx = type(source).__name__ == "ModelProto" or (is_path and Path(source).suffix.lower() == ".onnx")
    if is_onnx and signature is None:  # with one, loading says what is wrong
        return Model(OnnxProgram(OnnxSource.of(source), Settings(constants, shapes, checked_steps(max_steps)), options))
    key = _key(source, settings, options)
    return Model(Compilation(lambda: _compiler_class().loaded(source, options, **settings), options, *key))


def compile_module(module: Module, options: Options) -> Model:
    """Compiles a module with options that are checked already, and without the disk cache."""
    return Model(Compilation(lambda: _compiler_class()(module, options), options))


def compile_cached(module: Module, options: Options) -> Model:
    """Compiles a module with options that are checked already, unless the disk cache has its code."""
    return Model(Compilation(lambda: _compiler_class()(module, options), options, *_key(module, {}, options)))


def _compiler_class() -> type[Compiler]:
    """The one import of all that compiles."""
    return cast("type[Compiler]", imported("lstmc.compiler.driver").Compiler)


def _key(source: Any, settings: Mapping[str, Any], options: Options) -> tuple[str | None, Path, dict[Path, str]]:
    """A source's key in the disk cache, if it can have one, with its folder and the digest of its file."""
    folder, files = Path(), dict[Path, str]()
    if options.backend != "llvm" or options.passes or disk_cache.folder() is None:
        return None, folder, files
    if options.pipeline and not _compiler_class().has_key(options):
        return None, folder, files
    if isinstance(source, OnnxSource):
        if source.digest is None:
            return None, folder, files
        folder, source = source.path.parent if source.path else folder, source.description
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        folder, files = path.parent, {path: file_digest(path)}
        # The files that a link's model names may lie beside its target.
        source = path.name, files[path], os.path.islink(path) and os.path.realpath(path)
    elif type(source).__name__ != "Module":
        return None, folder, files
    if (constants := settings.get("constants")) is not None:
        try:
            # An array that is read on demand may pickle as no more than its file's name.
            constants = [(name, type(x), to_numpy(x, name)) for name, x in constants.items()]
        except (Error, AttributeError):
            return None, folder, files  # loading says what is wrong
    description = source, constants, *map(settings.get, ("shapes", "max_steps", "signature")), options
    return cache.key_of(description, options.threads), folder, files


class Compilation:
    """The `Program` of a compiled model. Each of its executables comes from the disk cache, or else from its compiler.

    `read` loads the source. If it `can_reread` the same one later, the cache need not keep the module's weights.
    If it is also `frugal`, which suits a model that is only called, neither does this process.
    `key`, `folder` and `files` are as for `cache.cached`.
    """

    def __init__(
        self,
        read: Callable[[], Compiler],
        options: Options,
        key: str | None = None,
        folder: Path = Path(),
        files: Mapping[Path, str] = {},
        can_reread: bool = False,
        frugal: bool = False,
    ) -> None:
        def make() -> cache.Entry:
            if frugal and can_reread and options.backend == "llvm":
                return _compiler_class().frugal_entry(read, options)
            entry = self._once("compiler", read).entry()
            return entry._replace(module=None) if can_reread else entry

        self._made: dict[Hashable, Any] = {}
        self._reread = read if can_reread else None
        self.options, self.identity = options, os.urandom(16)
        self._entry = self._once(None, lambda: cache.cached(key, options.threads, make, folder, files))
        self.carry, self.pacing = self._entry.carry, self._entry.pacing

    @property
    def compiler(self) -> Compiler:
        return self._once("compiler", self._reread or self._unpickled)

    def _unpickled(self) -> Compiler:
        module = pickle.loads(cast(bytes, self._entry.module))
        return _compiler_class()(module, self.options, self.carry, self.pacing)

    def executable(self, variant: Variant) -> Executable:
        if variant.calls == "single" and self._entry.watched.isdisjoint(output for _, output in variant.carry):
            return self._entry.executable

        def make() -> cache.Entry:
            return cache.Entry(self.compiler.executable(variant))

        return self._once(
            variant, lambda: cache.cached(self._key(variant), self.options.threads, make, Path(), {})
        ).executable

    def for_blocks(self, along: str, carry: Mapping[str, str]) -> Compilation:
        return self._derived(("blocks", along, *carry.items()), lambda: self.compiler.for_blocks(along, carry))

    def stateful(self) -> Compilation | None:
        return self._derived("stateful", lambda: self.compiler.stateful()) if self._entry.has_variables else None

    def _derived(self, name: Hashable, read: Callable[[], Compiler]) -> Compilation:
        return self._once(name, lambda: Compilation(read, self.options, self._key(name)))

    def _once(self, name: Hashable, make: Callable[[], T]) -> T:
        """All compiling happens here, under the lock."""
        if name not in self._made:
            with compiling(), within_memory("compiling holds several copies of the weights"):
                if name not in self._made:
                    self._made[name] = make()
        return cast(T, self._made[name])

    def _key(self, name: Hashable) -> str | None:
        return self._entry.key and cache.key_of((self._entry.key, repr(name)), self.options.threads)

    def pickled(self, model: Model) -> tuple[Any, ...]:
        return _pickled(model, self.identity, (self.compiler.module, self.options, self.carry, self.pacing))

    def __str__(self) -> str:
        return f"on {self.options.backend}"


class OnnxProgram:
    """The `Program` of an ONNX model. Single calls go to a `Specializer`, and all else to its general program."""

    carry = pacing = None

    def __init__(self, source: OnnxSource, settings: Settings, options: Options) -> None:
        self.options, self.identity = options, os.urandom(16)
        self.specializer = Specializer(source, settings, partial(_compiled, options), thread_count(options.threads))

    @property
    def compiler(self) -> CompilerInterface:
        return self.specializer.general.compiler

    def executable(self, variant: Variant) -> Executable:
        return self.specializer if variant == Variant() else self.specializer.general.executable(variant)

    def for_blocks(self, along: str, carry: Mapping[str, str]) -> Program:
        return self.specializer.general.for_blocks(along, carry)

    def stateful(self) -> None:
        """An ONNX model has no variables."""

    def pickled(self, model: Model) -> tuple[Any, ...]:
        """The ONNX model travels, so that the copy can specialise too, unless it needs files that would stay behind."""
        if self.specializer.declaration.external_files:
            return self.specializer.general.pickled(model)
        content = self.specializer.source.serialized()
        return _pickled(model, self.identity, (content, self.options, *self.specializer.settings))

    def __str__(self) -> str:
        return f"on {self.options.backend}"


def _compiled(options: Options, source: OnnxSource, settings: Settings, only_called: bool) -> Compilation:
    """The disk cache also keeps what the reader asked for, so that a later process finds its way without it."""
    key, folder, _ = _key(source, settings._asdict(), options)
    refusal_key = key and disk_cache.key_of("refusal", key)
    if parts := disk_cache.read(refusal_key):
        raise pickle.loads(parts[0])

    def read() -> Compiler:
        try:
            return _compiler_class().loaded(source.load(**settings._asdict()), options)
        except NotStatic as refusal:
            disk_cache.write(refusal_key, [pickle.dumps(refusal)])
            raise

    # External data may change, so the cache keeps the module of such a model, unless a session alone can ask for it.
    can_reread = not source.data_digests or source.follows_runtime
    return Compilation(read, options, key, folder, can_reread=can_reread, frugal=only_called)


# A worker is sent the same model with every task, and drops it in between. Holding the latest few lets it
# compile each once without keeping every model that it has ever seen.
_by_identity: weakref.WeakValueDictionary[bytes, Model] = weakref.WeakValueDictionary()
_keep = lru_cache(maxsize=16)(lambda model: None)
_unpickled: weakref.WeakSet[Model] = weakref.WeakSet()


def _pickled(model: Model, identity: bytes, source: tuple[Any, ...]) -> tuple[Any, ...]:
    # Native code suits one CPU, so only the source travels. It is nested so that a hit need not read it.
    _by_identity[identity] = model
    try:
        return restore, ("model", identity, pickle.dumps(source))
    except (pickle.PicklingError, AttributeError) as error:
        raise Error(f"a placed pass must be a name, or a function at the top of a module: {error}") from None


def _program(source: Module | bytes, options: Options, *rest: Any) -> Compilation | OnnxProgram:
    if isinstance(source, bytes):
        return OnnxProgram(OnnxSource.of(source), Settings(*rest), options)
    return Compilation(lambda: _compiler_class()(source, options, *rest), options)


@compiling()
def unpickle(identity: bytes, source: bytes) -> Model:
    if (model := _by_identity.get(identity)) is None:
        program = _program(*pickle.loads(source))
        program.identity = identity
        _unpickled.add(model := _by_identity.setdefault(identity, Model(program)))
    if model in _unpickled:  # one that was compiled here lives only as long as its owner keeps it
        _keep(model)
    return model
