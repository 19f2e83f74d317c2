"""A compiled module."""

from __future__ import annotations

import math
import pickle
import uuid
import weakref
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from lstmc.errors import Error, suggestion
from lstmc.ir import Module, TensorType
from lstmc.ir.calling.signature import Signature
from lstmc.ir.types import Array
from lstmc.passes import run
from lstmc.passes.loops.repeat import repeated
from lstmc.passes.pipeline import EXACT_PIPELINE, conversion, optimize
from lstmc.runtime.executor import Executor, InterpretingExecutor, within_memory
from lstmc.runtime.options import Options
from lstmc.runtime.stream import Stream
from lstmc.support.arguments import explained_methods
from lstmc.support.concurrency import COMPILER_LOCK, cached_property
from lstmc.support.files import PathLike

if TYPE_CHECKING:
    from lstmc.runtime.export import Export
    from lstmc.runtime.measuring.profiling import KernelTime

STAGES = ("graph", "optimized", "plan", "llvm", "asm")


@explained_methods(but=("__init__", "run"))  # a wrapper would be a good part of the time of a short `run`
class Model:
    """Made by `lstmc.compile`. Any number of threads may call one model at once."""

    def __init__(self, module: Module, options: Options) -> None:
        self._module, self._options = module, options
        self._identity, self._is_restored = uuid.uuid4(), False
        self._signature = Signature.of(module)
        self._latest_sizes: tuple[object, dict[str, int]] = None, {}  # the shapes of a call, and what they gave
        self._repeaters: dict[frozenset[tuple[str, str]], Executor] = {}
        with COMPILER_LOCK:
            self._executor = self._make_executor()
            self._shortcut = self._executor.shortcut()

    def _make_executor(self, carry: Mapping[str, str] | None = None) -> Executor:
        """With `carry`, it runs any number of successive calls."""
        options = self._options
        with COMPILER_LOCK, within_memory("compiling holds several copies of the weights"):
            if options.backend == "interpreter":
                module = run(self._module, conversion(options.precision, options.accumulate))
                return InterpretingExecutor(module if carry is None else repeated(module, carry))
            from lstmc.runtime.native import NativeExecutor, host_plan

            module = self.optimized if carry is None else run(repeated(self.optimized, carry), EXACT_PIPELINE)
            return NativeExecutor(host_plan(module, options.threads), options.threads)

    def _repeating(self, carry: Mapping[str, str]) -> Executor:
        """For `Stream.run_many`. It is compiled when first needed, and then serves every stream with this carry."""
        if (key := frozenset(carry.items())) not in self._repeaters:
            with COMPILER_LOCK:
                self._repeaters[key] = self._repeaters.get(key) or self._make_executor(carry)
        return self._repeaters[key]

    @property
    def module(self) -> Module:
        """The source, with `constants` and `shapes` applied."""
        return self._module

    @cached_property
    def optimized(self) -> Module:
        """The module after the default pipeline. It has lost any `stop_gradient`, so differentiate `module`."""
        return optimize(self._module, self._options.precision, self._options.accumulate)

    @property
    def inputs(self) -> dict[str, TensorType]:
        return self._module.inputs

    @property
    def outputs(self) -> dict[str, TensorType]:
        return self._module.outputs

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

    def stream(self, *, carry: Mapping[str, str], initial: Mapping[str, Any] | None = None) -> Stream:
        """Successive calls that keep state. `carry` maps each state input to the output that feeds it."""
        return Stream(self, self._executor, carry, initial)

    def dump(self, stage: str = "graph") -> str:
        """The program as text at one stage: graph, optimized, plan, llvm or asm."""
        if stage not in STAGES:
            raise Error(f"there is no stage {stage!r}{suggestion(stage, STAGES)}; use one of {', '.join(STAGES)}")
        if stage in ("graph", "optimized"):
            return str(self._module if stage == "graph" else self.optimized)
        from lstmc.runtime.native import listing

        return listing(self.optimized, self._options.threads, stage)

    def export(
        self,
        path: PathLike,
        *,
        name: str | None = None,
        target: str | None = None,
        cpu: str | None = None,
        carry: Mapping[str, str] | None = None,
    ) -> Export:
        """Write an object file or a shared library, and its C header."""
        from lstmc.runtime.export import export

        return export(self.optimized, path, name=name, target=target, cpu=cpu, carry=carry)

    @within_memory()
    def profile(self, inputs: Mapping[str, Any], *, seconds: float = 0.5) -> list[KernelTime]:
        """Where the native code spends its time on these inputs, measured for about `seconds`."""
        from lstmc.runtime.measuring.profiling import profile

        if not isinstance(seconds, Real) or not math.isfinite(seconds):
            raise Error(f"seconds must be a finite number, not {seconds!r}")
        return profile(self.optimized, self._options.threads, *self._signature.bind(inputs), seconds)

    def __reduce__(self) -> tuple[Any, ...]:
        # Native code suits one CPU, so only the source travels. It is nested so that a hit need not read it.
        _by_identity[self._identity] = self
        return _restore, (self._identity, pickle.dumps((self._module, self._options)))

    def __repr__(self) -> str:
        return f"<Model of {len(self.inputs)} inputs and {len(self.outputs)} outputs, on {self._options.backend}>"


# A worker is sent the same model with every task, and drops it in between. Holding the latest few lets it
# compile each once without keeping every model that it has ever seen.
_by_identity: weakref.WeakValueDictionary[uuid.UUID, Model] = weakref.WeakValueDictionary()
_MODELS_KEPT = 16
_latest_restored: dict[uuid.UUID, Model] = {}  # the least recently used comes first


def _restore(identity: uuid.UUID, source: bytes) -> Model:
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
