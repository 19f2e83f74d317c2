"""A compiled model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from lstmc.errors import Error, NotStatic
from lstmc.ir.calling.pacing import Pacing
from lstmc.ir.types import Array, TensorType
from lstmc.pickles import restore
from lstmc.runtime.carry import checked_carry
from lstmc.runtime.executable import Variant
from lstmc.runtime.pool import Pool
from lstmc.runtime.program import Program
from lstmc.runtime.stream import Stream
from lstmc.support.arguments import explained
from lstmc.support.files import PathLike
from lstmc.support.lazy import imported

if TYPE_CHECKING:
    from lstmc.ir import Module
    from lstmc.runtime.mapping import Mapper
    from lstmc.runtime.reports import Export, KernelTime

_restore = partial(restore, "model")  # the name in pickles of release 0.1


class Model:
    """Made by `lstmc.compile` and `lstmc.load_library`. Any number of threads may call one model at once."""

    def __init__(self, program: Program) -> None:
        self._program, self._executable = program, program.executable(Variant())
        self._shortcut = self._executable.shortcut

    @property
    def module(self) -> Module:
        """The source, with `constants` and `shapes` applied."""
        return self._program.compiler.module

    @property
    def optimized(self) -> Module:
        """The module after the default pipeline. It has lost any `stop_gradient`, so differentiate `module`."""
        return self._program.compiler.optimized

    @property
    def inputs(self) -> dict[str, TensorType]:
        return dict(self._executable.outline.inputs)

    @property
    def outputs(self) -> dict[str, TensorType]:
        return dict(self._executable.outline.outputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """New arrays, by name, in the model's order of outputs."""
        outputs = self._shortcut(inputs)  # `@explained` would be a good part of the time of a short call
        return self._executable.run_checked(inputs) if outputs is None else outputs

    @explained
    def map(self, feeds: Iterable[Mapping[str, Any]]) -> list[dict[str, Array]]:
        """What `run` gives for each of `feeds`, in order. They may have any sizes, and are read a few at a time."""
        mapper: type[Mapper] = imported("lstmc.runtime.mapping").Mapper  # its thread pool is slow to import
        return mapper(self._executable, partial(self._program.executable, Variant("pooled"))).map(feeds)

    @explained
    def stream(
        self,
        *,
        carry: Mapping[str, str] | None = None,
        initial: Mapping[str, Any] | None = None,
        along: str | None = None,
    ) -> Stream:
        """Successive calls that keep state. `carry` maps each state input to the output that feeds it.

        With `along`, the calls take blocks of that named size, and whatever other state that needs is derived.
        A TFLite model's variables are always carried.
        """
        model, carry = self._with_state("stream", carry, along)
        executable, pairs = model._program.executable, tuple(sorted(carry.items()))
        repeated = partial(executable, Variant("repeated", pairs))
        return Stream(
            executable(Variant("single", pairs)), repeated, carry, initial, model.stream, model._pacing(carry)
        )

    @explained
    def pool(
        self,
        size: int,
        *,
        carry: Mapping[str, str] | None = None,
        initial: Mapping[str, Any] | None = None,
        along: str | None = None,
    ) -> Pool:
        """`size` independent streams, any of which one call can step. The other arguments are as for `stream`."""
        model, carry = self._with_state("pool", carry, along)
        executable = model._program.executable(Variant("pooled", tuple(sorted(carry.items()))))
        return Pool(executable, carry, size, initial, model.pool, model._pacing(carry))

    def _pacing(self, carry: Mapping[str, str]) -> Pacing | None:
        """A block's module that does not carry all its derived state is an ordinary one."""
        return self._program.pacing if carry.keys() >= (self._program.carry or {}).keys() else None

    def _with_state(
        self, user: str, carry: Mapping[str, str] | None, along: str | None
    ) -> tuple[Model, dict[str, str]]:
        """The model that a stream or a pool calls, and all that it carries."""
        given = self._checked(carry, along)
        if along is not None:
            block = self._program.for_blocks(along, given)
            return Model(block), {**(block.carry or {}), **given}
        if stateful := self._program.stateful():
            return Model(stateful), {**(stateful.carry or {}), **given}
        if carry is not None:
            return self, given
        if self._program.carry is None:
            raise Error(f"a {user} needs carry={{'state': 'new_state'}}, or along='T' to derive its state, or both")
        return self, dict(self._program.carry)

    def _checked(self, carry: Mapping[str, str] | None, along: str | None) -> dict[str, str]:
        if along is not None and not isinstance(along, str):
            raise Error(f"along must be the name of a size, such as 'T', not {along!r}")
        return checked_carry(self._executable.outline, {} if carry is None else carry)

    @explained
    def dump(self, stage: str = "graph") -> str:
        """The program as text at one stage: graph, optimized, costs, plan, llvm or asm."""
        return self._program.compiler.dump(stage)

    @explained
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
        cmake: bool = False,
        stateful: bool | None = None,
    ) -> Export:
        """Write an object file or a shared library with its C header, or a .wasm file with its ES module.

        `carry` and `along` are as for `stream`. `cpu` may be "portable", for code that suits itself to the CPU.
        With `pool`, one call steps any number of streams, whose states are rows of the caller's tables.
        With `cmake`, a CMake file beside the header defines the target `lstmc::NAME`.
        A TFLite model's variables are carried too. With `stateful=False`, each call starts them afresh.
        """
        compiler, carry = self._program.compiler, self._checked(carry, along)
        return compiler.export(
            path, carry, along, name=name, target=target, cpu=cpu, pool=pool, cmake=cmake, stateful=stateful
        )

    @explained
    def profile(self, inputs: Mapping[str, Any], *, seconds: float = 0.5) -> list[KernelTime]:
        """Where the native code spends its time on these inputs, measured for about `seconds`."""
        return self._program.compiler.profile(inputs, seconds)

    @explained
    def workspace_bytes(self, inputs: Mapping[str, Any]) -> int:
        """The memory that the native code needs for these inputs, beside them, the outputs and the weights."""
        return self._program.compiler.workspace_bytes(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._program.pickled(self)

    def __repr__(self) -> str:
        try:
            return f"<Model of {len(self.inputs)} inputs and {len(self.outputs)} outputs, {self._program}>"
        except NotStatic:
            return f"<Model whose types wait for a call, {self._program}>"
