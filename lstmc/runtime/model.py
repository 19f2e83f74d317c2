"""A compiled module."""

from __future__ import annotations

import math
import pickle
import uuid
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar, cast

from lstmc.errors import Error, suggestion
from lstmc.ir import Module, TensorType
from lstmc.ir.calling.signature import Signature
from lstmc.ir.types import Array
from lstmc.passes import run
from lstmc.passes.batching.pooling import Pooling
from lstmc.passes.batching.repeat import repeated
from lstmc.passes.bounded import bounded
from lstmc.passes.pipeline import EXACT_PIPELINE, conversion, optimize
from lstmc.passes.registry import Pass
from lstmc.runtime.carry import checked_carry
from lstmc.runtime.executor import Executor, InterpretingExecutor, within_memory
from lstmc.runtime.found_sizes import with_entry_sizes, with_found_sizes
from lstmc.runtime.options import Options
from lstmc.runtime.stream import Stream
from lstmc.support.arguments import explained_methods
from lstmc.support.concurrency import COMPILER_LOCK, cached_property
from lstmc.support.files import PathLike

if TYPE_CHECKING:
    from lstmc.runtime.export import Export
    from lstmc.runtime.measuring.profiling import KernelTime
    from lstmc.runtime.pool import Pool

STAGES = ("graph", "optimized", "plan", "llvm", "asm")
_COMPILING = "compiling holds several copies of the weights"
_T = TypeVar("_T")


@explained_methods(but=("__init__", "run"))  # a wrapper would be a good part of the time of a short `run`
class Model:
    """Made by `lstmc.compile`. Any number of threads may call one model at once."""

    _pooling: Pooling | None = None

    def __init__(self, module: Module, options: Options) -> None:
        self._module, self._options = module, options
        self._identity, self._is_restored = uuid.uuid4(), False
        self._signature = Signature.of(module)
        self._latest_sizes: tuple[object, dict[str, int]] = None, {}  # the shapes of a call, and what they gave
        self._variants: dict[object, Any] = {}
        with COMPILER_LOCK, within_memory(_COMPILING):
            self._executor = self._make_executor()
            self._shortcut = self._executor.shortcut()

    def _make_executor(self) -> Executor:
        if self._options.backend == "interpreter":
            return InterpretingExecutor(self._executed(), self._pooling)
        from lstmc.runtime.native import NativeExecutor, host_plan

        threads = self._options.threads
        return with_found_sizes(
            self._executed(), lambda x: NativeExecutor(host_plan(x, threads, self._pooling), threads)
        )

    def _executed(self) -> Module:
        options = self._options
        if options.backend == "interpreter":
            return run(self._module, conversion(options.precision, options.accumulate))
        return self.optimized

    def _variant(self, make: Callable[[], _T], *key: Hashable) -> _T:
        """What streams and pools need besides the model is compiled when first needed, and then shared among them."""
        if key not in self._variants:
            with COMPILER_LOCK, within_memory(_COMPILING):
                self._variants[key] = self._variants.get(key) or make()
        return cast(_T, self._variants[key])

    def _repeating(self, carry: Mapping[str, str]) -> Executor:
        return self._variant(lambda: ManyCalls(self, partial(repeated, carry=carry)), *sorted(carry.items()))._executor

    def _for_blocks(self, along: str, carry: Mapping[str, str] | None) -> tuple[Model, dict[str, str]]:
        """The model of one block, and all that it carries."""
        from lstmc.passes.streaming import derive_stream

        if not isinstance(along, str):
            raise Error(f"along must be the name of a size, such as 'T', not {along!r}")
        given = checked_carry(self._module, {} if carry is None else carry)

        def make() -> tuple[Model, dict[str, str]]:
            module, carry = derive_stream(self._module, along, given)
            return Model(module, self._options), carry

        return self._variant(make, "along", along, *given.items())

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
        return self, checked_carry(self._module, carry)

    def dump(self, stage: str = "graph") -> str:
        """The program as text at one stage: graph, optimized, plan, llvm or asm."""
        if stage not in STAGES:
            raise Error(f"there is no stage {stage!r}{suggestion(stage, STAGES)}; use one of {', '.join(STAGES)}")
        if stage in ("graph", "optimized"):
            return str(self._module if stage == "graph" else self.optimized)
        from lstmc.runtime.native import listing

        return listing(bounded(self.optimized).module, self._options.threads, stage)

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
        """Write an object file or a shared library, and its C header. `carry` and `along` are as for `stream`.

        With `pool`, one call steps any number of streams, whose states are rows of the caller's tables.
        """
        from lstmc.runtime.export import export

        model, carry = (self, carry) if along is None else self._for_blocks(along, carry)
        return export(model.optimized, path, name=name, target=target, cpu=cpu, carry=carry, pool=pool)

    @within_memory()
    def profile(self, inputs: Mapping[str, Any], *, seconds: float = 0.5) -> list[KernelTime]:
        """Where the native code spends its time on these inputs, measured for about `seconds`."""
        from lstmc.runtime.measuring.profiling import profile

        if not isinstance(seconds, Real) or not math.isfinite(seconds):
            raise Error(f"seconds must be a finite number, not {seconds!r}")
        interface, (arrays, sizes) = bounded(self.optimized), self._signature.bind(inputs)
        found = {entry.name: int(entry.finder(arrays)) for entry in interface.entry_sizes}
        call = with_entry_sizes(interface, found, arrays, sizes)
        return profile(interface.module, self._options.threads, *call, seconds)

    def __reduce__(self) -> tuple[Any, ...]:
        # Native code suits one CPU, so only the source travels. It is nested so that a hit need not read it.
        _by_identity[self._identity] = self
        return _restore, (self._identity, pickle.dumps((self._module, self._options)))

    def __repr__(self) -> str:
        return f"<Model of {len(self.inputs)} inputs and {len(self.outputs)} outputs, on {self._options.backend}>"


class ManyCalls(Model):
    """A model's calls, many at a time. `mapping` gets the module that the model runs, so each call gives its bits."""

    def __init__(self, model: Model, mapping: Pass) -> None:
        if (interface := bounded(model.module)).entry_sizes or interface.shapes:
            raise Error("the data decides this model's sizes, so its calls cannot be stacked; make each with `run`")
        self._pooling, module = mapping if isinstance(mapping, Pooling) else None, mapping(model._executed())
        super().__init__(run(module, EXACT_PIPELINE) if model._options.backend == "llvm" else module, model._options)

    def _executed(self) -> Module:
        return self._module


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
