"""A compiled module."""

from __future__ import annotations

import math
import os
import pickle
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from lstmc.errors import Error, suggestion
from lstmc.ir.calling.outline import Outline
from lstmc.ir.calling.signature import Signature
from lstmc.ir.types import Array, TensorType
from lstmc.runtime.carry import checked_carry
from lstmc.runtime.executor import Executor, InterpretingExecutor, within_memory
from lstmc.runtime.found_sizes import with_entry_sizes
from lstmc.runtime.native import native_executor
from lstmc.runtime.options import Options
from lstmc.runtime.stream import Stream
from lstmc.support.arguments import explained_methods
from lstmc.support.concurrency import COMPILER_LOCK, cached_property
from lstmc.support.files import PathLike, file_digest, files_read
from lstmc.support.names import calls_symbol

if TYPE_CHECKING:
    from lstmc.compiler.export import Export
    from lstmc.compiler.profiling import KernelTime
    from lstmc.ir import Module
    from lstmc.passes.batching.pooling import Pooling
    from lstmc.passes.registry import Pass
    from lstmc.runtime.hosted import Hosted
    from lstmc.runtime.pool import Pool

STAGES = ("graph", "optimized", "costs", "plan", "llvm", "asm")
_COMPILING = "compiling holds several copies of the weights"

# `(inputs with a leading axis and states, the sizes of one call, the number of calls)` to outputs of the same kinds.
ManyCallsRunner = Callable[[dict[str, Array], dict[str, int], int], dict[str, Array]]


@explained_methods(but=("__init__", "run"))  # a wrapper would be a good part of the time of a short `run`
class Model:
    """Made by `lstmc.compile`. Any number of threads may call one model at once."""

    # Methods import the passes and LLVM as they need them, so that a model that is compiled already starts quickly.
    # They hold the lock to do so, or a child that is forked meanwhile would wait for the import for ever.

    _pooling: Pooling | None = None
    _carry: Mapping[str, str] = {}  # of the model of one block: all that its stream carries
    _key: str | None = None  # in the disk cache
    _hosted: Hosted
    _pickled_module: bytes

    def __init__(self, module: Module, options: Options) -> None:
        self.__dict__["_module"], self._options = module, options
        with COMPILER_LOCK, within_memory(_COMPILING):
            self._start(Outline.of(module), self._make_executor())

    def _start(self, outline: Outline, executor: Executor) -> None:
        self._outline, self._signature = outline, Signature.of(outline)
        self._executor, self._shortcut = executor, executor.shortcut()
        self._identity, self._is_restored = os.urandom(16), False
        self._latest_sizes: tuple[object, dict[str, int]] = None, {}  # the shapes of a call, and what they gave
        self._variants: dict[object, Model] = {}

    def _make_executor(self) -> Executor:
        if self._options.backend == "interpreter":
            return InterpretingExecutor(self._executed(), self._pooling)
        from lstmc.runtime.hosted import Hosted

        self._hosted = Hosted.compiled(self._executed(), self._options, self._pooling)
        return native_executor(self._hosted.routine, self._hosted.codes, self._options.threads)

    @staticmethod
    def _cached(
        key: str | None, options: Options, make: Callable[[], Model], folder: Path, known: Mapping[Path, str]
    ) -> Model:
        """From the disk cache, or made and put there. `key` covers the digests in `known`, of files in `folder`."""
        if key is None or not all(known.values()):
            return make()
        with COMPILER_LOCK, within_memory(_COMPILING):
            from lstmc.runtime import caching

            if entry := caching.fetch(key, folder):
                model = Model.__new__(Model)
                model._options, model._key, model._carry = options, entry.key, entry.carry
                model._pickled_module = entry.pickled_module
                model._start(entry.outline, native_executor(entry.hosted.routine, entry.hosted.codes, options.threads))
                return model
            with files_read() as files:
                model = make()
            files.update(known)
            # A file that changed while it was compiled may have been read in either state.
            if all(path.is_relative_to(folder) and file_digest(path) == digest for path, digest in files.items()):
                others = {str(path.relative_to(folder)): digest for path, digest in files.items() if path not in known}
                model._key = caching.store(key, model._module, model._carry, model._hosted, others)
            return model

    @cached_property
    def _module(self) -> Module:
        """Of a model from the cache, which needs it only to compile something more."""
        with COMPILER_LOCK:
            from lstmc.ir import Module

            return cast(Module, pickle.loads(self._pickled_module))

    def _executed(self) -> Module:
        from lstmc.passes import pipeline, run

        options = self._options
        if options.backend == "interpreter":
            return run(self._module, pipeline.conversion(options.precision, options.accumulate))
        return self.optimized

    def _variant(self, make: Callable[[], Model], *key: Hashable) -> Model:
        """What streams and pools need besides the model is compiled when first needed, and then shared among them."""
        if key not in self._variants:
            with COMPILER_LOCK, within_memory(_COMPILING):
                if key not in self._variants:
                    from lstmc.runtime.caching import model_key

                    stored = self._key and model_key((self._key, repr(key)), self._options)
                    self._variants[key] = self._cached(stored, self._options, make, Path(), {})
        return self._variants[key]

    def _repeating(self, carry: Mapping[str, str]) -> ManyCallsRunner:
        def make() -> Model:
            from lstmc.passes.batching.repeat import repeated

            return ManyCalls(self, partial(repeated, carry=carry))

        symbol, carried = calls_symbol(self._outline.symbols), frozenset(carry.values())
        executor = self._variant(make, *sorted(carry.items()))._executor
        return lambda arrays, sizes, calls: executor.execute(arrays, sizes | {symbol: calls}, carried)

    def _for_blocks(self, along: str, carry: Mapping[str, str] | None) -> tuple[Model, dict[str, str]]:
        """The model of one block, and all that it carries."""
        if not isinstance(along, str):
            raise Error(f"along must be the name of a size, such as 'T', not {along!r}")
        given = checked_carry(self._outline, {} if carry is None else carry)

        def make() -> Model:
            from lstmc.passes.streaming import derive_stream

            module, carry = derive_stream(self._module, along, given)
            model = Model(module, self._options)
            model._carry = carry
            return model

        model = self._variant(make, "along", along, *given.items())
        return model, dict(model._carry)

    @property
    def module(self) -> Module:
        """The source, with `constants` and `shapes` applied."""
        return self._module

    @cached_property
    def optimized(self) -> Module:
        """The module after the default pipeline. It has lost any `stop_gradient`, so differentiate `module`."""
        with COMPILER_LOCK:
            from lstmc.passes.pipeline import optimize

            return optimize(self._module, self._options.precision, self._options.accumulate, self._options.passes)

    @property
    def inputs(self) -> dict[str, TensorType]:
        return dict(self._outline.inputs)

    @property
    def outputs(self) -> dict[str, TensorType]:
        return dict(self._outline.outputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """New arrays, by name, in the model's order of outputs."""
        outputs = self._shortcut(inputs)
        return self._run_checked(inputs) if outputs is None else outputs

    @within_memory()
    def _run_checked(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        arrays, (shapes, sizes) = self._signature.arrays(inputs), self._latest_sizes
        if shapes != (shapes := {name: array.shape for name, array in arrays.items()}):
            self._latest_sizes = shapes, (sizes := self._signature.bind_shapes(shapes))
        return self._executor.execute(arrays, sizes)

    def stream(
        self,
        *,
        carry: Mapping[str, str] | None = None,
        initial: Mapping[str, Any] | None = None,
        along: str | None = None,
    ) -> Stream:
        """Successive calls that keep state. `carry` maps each state input to the output that feeds it.

        With `along`, the calls take blocks of that named size, and whatever other state that needs is derived.
        """
        model, carry = self._with_state("stream", carry, along)
        return Stream(model, model._executor, carry, initial)

    def pool(
        self,
        size: int,
        *,
        carry: Mapping[str, str] | None = None,
        initial: Mapping[str, Any] | None = None,
        along: str | None = None,
    ) -> Pool:
        """`size` independent streams, any of which one call can step. The other arguments are as for `stream`."""
        with COMPILER_LOCK:
            from lstmc.passes.batching.pooling import Pooling
            from lstmc.runtime.pool import Pool

        model, carry = self._with_state("pool", carry, along)
        pooling = Pooling.of(model.module, carry)
        code = model._variant(lambda: ManyCalls(model, pooling), "pool", *sorted(carry.items()))
        return Pool(model, code, pooling, size, initial)

    def _with_state(
        self, user: str, carry: Mapping[str, str] | None, along: str | None
    ) -> tuple[Model, dict[str, str]]:
        if along is not None:
            return self._for_blocks(along, carry)
        if carry is None:
            raise Error(f"a {user} needs carry={{'state': 'new_state'}}, or along='T' to derive its state, or both")
        return self, checked_carry(self._outline, carry)

    def dump(self, stage: str = "graph") -> str:
        """The program as text at one stage: graph, optimized, plan, llvm or asm."""
        if stage not in STAGES:
            raise Error(f"there is no stage {stage!r}{suggestion(stage, STAGES)}; use one of {', '.join(STAGES)}")
        if stage in ("graph", "optimized"):
            return str(self._module if stage == "graph" else self.optimized)
        with COMPILER_LOCK:
            from lstmc.passes.bounded import bounded
            from lstmc.runtime.hosted import listing

            return listing(bounded(self.optimized).module, self._options, stage)

    def export(
        self,
        path: PathLike,
        *,
        name: str | None = None,
        target: str | None = None,
        cpu: str | None = None,
        carry: Mapping[str, str] | None = None,
        along: str | None = None,
        pool: bool = False,
    ) -> Export:
        """Write an object file or a shared library with its C header, or a .wasm file with its ES module.

        `carry` and `along` are as for `stream`. `cpu` may be "portable", for code that suits itself to the CPU.
        With `pool`, one call steps any number of streams, whose states are rows of the caller's tables.
        """
        with COMPILER_LOCK:
            from lstmc.compiler.export import export

        model, carry = (self, carry) if along is None else self._for_blocks(along, carry)
        return export(
            model.optimized,
            path,
            name=name,
            target=target,
            cpu=cpu,
            carry=carry,
            along=along,
            pool=pool,
            keep_denormals=self._options.keep_denormals,
        )

    @within_memory()
    def profile(self, inputs: Mapping[str, Any], *, seconds: float = 0.5) -> list[KernelTime]:
        """Where the native code spends its time on these inputs, measured for about `seconds`."""
        with COMPILER_LOCK:
            from lstmc.compiler.profiling import profile

        if not isinstance(seconds, Real) or not math.isfinite(seconds):
            raise Error(f"seconds must be a finite number, not {seconds!r}")
        module, arrays, sizes = self._native_call(inputs)
        return profile(module, self._options, arrays, sizes, seconds)

    def workspace_bytes(self, inputs: Mapping[str, Any]) -> int:
        """The memory that the native code needs for these inputs, beside them, the outputs and the weights."""
        with COMPILER_LOCK:
            from lstmc.runtime.hosted import workspace_bytes

            module, _, sizes = self._native_call(inputs)
            return workspace_bytes(module, self._options, sizes)

    def _native_call(self, inputs: Mapping[str, Any]) -> tuple[Module, Mapping[str, Array], Mapping[str, int]]:
        with COMPILER_LOCK:
            from lstmc.passes.bounded import bounded

        interface, (arrays, sizes) = bounded(self.optimized), self._signature.bind(inputs)
        found = {entry.name: (int(entry.finder(arrays)), entry.message) for entry in interface.entry_sizes}
        return interface.module, *with_entry_sizes(interface.module.entry_constraints, found, arrays, sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        # Native code suits one CPU, so only the source travels. It is nested so that a hit need not read it.
        _by_identity[self._identity] = self
        try:
            return _restore, (self._identity, pickle.dumps((self._module, self._options)))
        except (pickle.PicklingError, AttributeError) as error:
            raise Error(f"a placed pass must be a name, or a function at the top of a module: {error}") from None

    def __repr__(self) -> str:
        return f"<Model of {len(self.inputs)} inputs and {len(self.outputs)} outputs, on {self._options.backend}>"


class ManyCalls(Model):
    """A model's calls, many at a time. `mapping` gets the module that the model runs, so each call gives its bits."""

    def __init__(self, model: Model, mapping: Pass) -> None:
        from lstmc.passes import run
        from lstmc.passes.batching.pooling import Pooling
        from lstmc.passes.bounded import bounded
        from lstmc.passes.pipeline import EXACT_PIPELINE

        if (interface := bounded(model.module)).entry_sizes or interface.shapes:
            raise Error("the data decides this model's sizes, so its calls cannot be stacked; make each with `run`")
        self._pooling, module = mapping if isinstance(mapping, Pooling) else None, mapping(model._executed())
        super().__init__(run(module, EXACT_PIPELINE) if model._options.backend == "llvm" else module, model._options)

    def _executed(self) -> Module:
        return self._module


# A worker is sent the same model with every task, and drops it in between. Holding the latest few lets it
# compile each once without keeping every model that it has ever seen.
_by_identity: weakref.WeakValueDictionary[bytes, Model] = weakref.WeakValueDictionary()
_MODELS_KEPT = 16
_latest_restored: dict[bytes, Model] = {}  # the least recently used comes first


def _restore(identity: bytes, source: bytes) -> Model:
    with COMPILER_LOCK:
        model = _by_identity.get(identity)
        if model is None:
            model = _by_identity[identity] = Model(*pickle.loads(source))
            model._identity, model._is_restored = identity, True
        if model._is_restored:  # one that was compiled here lives only as long as its owner keeps it
            _latest_restored.pop(identity, None)
            _latest_restored[identity] = model
            if len(_latest_restored) > _MODELS_KEPT:
                del _latest_restored[next(iter(_latest_restored))]
    return model
