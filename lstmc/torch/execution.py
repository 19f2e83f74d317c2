"""Running a translation on a call's tensors, and checking it against PyTorch's own run."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lstmc.errors import Error
from lstmc.ir import Builder, Module, Value
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.shapes import dims
from lstmc.ir.types import BFLOAT16, INT16
from lstmc.passes.pipeline import conversion
from lstmc.passes.runner import run
from lstmc.passes.subgraphs import copy_nodes, needed_nodes
from lstmc.torch.aliasing import Sharing, refuse_shared_containers, refuse_shared_writes
from lstmc.torch.autograd import Operation, Sources, refuse_hooks_between
from lstmc.torch.calls import Call
from lstmc.torch.reference import EagerOutcome, EagerReference, copies, recorded_run, undisturbed
from lstmc.torch.sizes import Trace
from lstmc.torch.translation import as_pairs

MOST_SHAPES = 4096
_STILL_SEED = -(2**62)

_operations: weakref.WeakValueDictionary[Any, Operation] = weakref.WeakValueDictionary()


class TraceMismatch(Error):
    """A trace does not do what PyTorch does."""


class GuardFailure(Exception):
    """Python would have read other values from the tensors than the trace assumes."""


@dataclass(frozen=True)
class Checked:
    """An executable that has agreed with PyTorch at some sizes, and what PyTorch's results read and shared there."""

    executable: CompiledTrace
    sources: Sources
    sharing: Sharing
    chained: Sequence[tuple[int, int]]  # pairs of outputs, of which the second is computed from the first

    def __call__(self, call: Call) -> Any:
        translation = self.executable.translation
        if translation.written:
            refuse_shared_writes(call, translation.written, self.executable.places)
        if reused := translation.layout.reused:
            refuse_shared_containers(call, reused)
        results = self.executable.outputs(call.tensors, self.sources, is_guarded=True)
        if reads := translation.backward_reads:
            reads.refuse_later_changes(results)
        for earlier, later in self.chained:
            refuse_hooks_between(results[earlier], results[later])
        return call.finish(self.sharing.restored(results, call.tensors), translation.layout)


class CompiledTrace:
    def __init__(self, trace: Trace, precision: str | None, threads: int) -> None:
        self.translation, self.pattern = translation, _ = trace
        # Like PyTorch, it gives no gradient to a tensor that it does not read.
        module, self.places = _without_unread_inputs(translation.module)
        self._exact = self._operation = _operation(module, threads=threads)
        if precision == str(INT16):  # integers have no gradient, so each direction is quantised by itself
            self._operation = _operation(module, threads=threads, precision=precision)
        elif precision:
            # Only code that is compiled for bfloat16 may use its instruction. Gradients would underflow float16.
            named = precision if precision == str(BFLOAT16) else None
            self._operation = _operation(run(module, conversion(precision, None)), threads=threads, precision=named)
        self._guard = translation.layout.guard_place
        self._probes: list[tuple[Operation, list[int]]] = []  # each with the places of its inputs
        if self._guard is not None:
            read = module.main.results[self._guard : len(translation.layout.differentiable)]
            guard, *probes = (_slice(module, result) for result in read)
            # Trying paths until one holds would skew the draw.
            places = dict(zip(module.inputs, self.places, strict=True))
            if translation.is_random and len(translation.module.inputs) - 1 in map(places.get, guard.inputs):
                raise Error("Python reads a value that depends on a random draw; use torch.where or a mask")
            self._probes = [(_operation(x, threads=1), [places[name] for name in x.inputs]) for x in probes]

    def read_size(self, slot: int, tensors: Sequence[Tensor]) -> int:
        """One of the sizes that Python would read. The tensors end with those that it has read before."""
        probe, places = self._probes[slot]
        if places and places[-1] >= len(tensors):
            raise GuardFailure
        with torch.no_grad():
            return int(probe(*[as_pairs(tensors[place]) for place in places])[0])

    def outputs(self, tensors: Sequence[Tensor], sources: Sources, *, is_guarded: bool = False) -> Sequence[Tensor]:
        seed = [torch.randint(2**62, ())] if self.translation.is_random else []
        return self._run(self._operation, [*tensors, *seed], sources, self._guard if is_guarded else None)

    def fits(self, call: Call) -> bool:
        """Whether the tensors that it reads have its shapes. One that `forward` only stores may have any."""
        sizes: dict[Any, int] = {}
        params, shapes = self.translation.module.main.params, [as_pairs(x).shape for x in call.tensors]
        if any(x.rank != len(shape) for x, shape in zip(params, shapes, strict=False)):
            return False
        axes = (axis for i in self.places if i < len(shapes) for axis in zip(params[i].shape, shapes[i], strict=True))
        return all(size == (dim if isinstance(dim, int) else sizes.setdefault(dim, size)) for dim, size in axes)

    def check_course(self, call: Call, tensors: Sequence[Tensor]) -> bool:
        """Raise `TraceMismatch` unless PyTorch runs the operators on these tensors that the trace stands for.

        The run is led along the trace's path. The result tells whether the tensors' values would have taken it too.
        """
        (outputs, layout), own = recorded_run(call, tensors), self.translation.layout
        line = self.pattern.departure(layout.course, call.shapes_of(tensors))
        if line or layout != (own if torch.is_grad_enabled() else replace(own, differentiable=layout.differentiable)):
            raise TraceMismatch(
                f"{line or 'forward'}: {type(call.module).__name__} runs other operators in PyTorch than it did in its "
                "trace; it must not test for tracing, or depend on a state outside its modules that it changes itself"
            )
        return self._guard is None or bool(outputs[self._guard])

    def checked(self, call: Call, tensors: Sequence[Tensor]) -> Checked:
        """Raise `TraceMismatch` unless the course, the results and, under autograd, the gradients are PyTorch's."""
        self.check_course(call, tensors)
        return self.compared(call, tensors)

    def compared(self, call: Call, tensors: Sequence[Tensor]) -> Checked:
        """The same check, but of the results and the gradients alone."""
        with undisturbed():
            reference = EagerReference(call, tensors, is_random=self.translation.is_random)
            count = len(reference.seeded)
            own = [*reference.sources[:count], *(reference.sources[count + i] for i in self.translation.written)]
            sources = [frozenset(i for i, place in enumerate(self.places) if place in x) for x in own]
            leaves, given = copies(reference.tensors)
            results = self._run(self._exact, [*given, torch.tensor(_STILL_SEED)], sources)
            if not reference.admits(EagerOutcome.of([*results, *given], leaves, reference.seeded)):
                raise TraceMismatch(
                    f"the results or gradients of the compiled {type(call.module).__name__} differ from PyTorch's by "
                    "more than rounding; compile its submodules, to find the one that differs"
                )
        return Checked(self, sources, reference.sharing, reference.chained)

    def _run(
        self, operation: Operation, tensors: Sequence[Tensor], sources: Sources, guard: int | None = None
    ) -> Sequence[Tensor]:
        written = self.translation.written
        # The backward pass may read what is about to be overwritten.
        inputs = [tensors[i].clone() if i in written else tensors[i] for i in self.places]
        # Autograd would go on into the history of a tensor that gives only its shape, which may have been freed.
        reached = frozenset().union(*sources)
        inputs = [x.detach() if x.requires_grad and i not in reached else x for i, x in enumerate(inputs)]
        results = list(operation(*map(as_pairs, inputs), sources=sources))
        for place in self.translation.complex_outputs:
            results[place] = torch.view_as_complex(results[place])
        if guard is not None and not results[guard]:
            raise GuardFailure
        count = len(results) - len(written)
        for index, place in enumerate(written, count):
            has_history = tensors[place].requires_grad or sources[index]
            tensors[place].copy_(results[index] if has_history else results[index].detach())
        return results[:count]


def _operation(module: Module, **options: Any) -> Operation:
    """Layers that are built alike, such as an actor's and a critic's, share their code."""
    key = hashlib.sha256(str(module).encode()).digest(), *options.items()
    return _operations.setdefault(key, Operation(module, **options))


def _slice(module: Module, result: Value) -> Module:
    """What computes one result, from the inputs that it needs for their values or for their sizes."""
    nodes, b = needed_nodes(module.main, [result]), Builder()
    read, symbols = {result, *(x for node in nodes for x in node.operands)}, {x for node in nodes for x in node.symbols}
    for x in sorted(module.main.params, key=lambda x: x not in read):
        if x in read or not symbols.isdisjoint(map(dims.symbol_name, x.shape)):
            read.add(x)
            symbols.difference_update(map(dims.symbol_name, x.shape))
    inputs = {x: b.input(x.name, x.type) for x in module.main.params if x in read}
    copy_nodes(b, nodes, inputs)
    return b.module({"output": inputs[result]})


def _without_unread_inputs(module: Module) -> tuple[Module, list[int]]:
    """Also gives the places of the inputs that are left. One that has a symbolic size stays."""
    main, b = module.main, builder_for(module)
    kept = {
        place: x for place, x in enumerate(main.params) if main.users[x] or x in main.results or not x.type.is_static
    }
    values = {x: b.input(f"input{index}", x.type) for index, x in enumerate(kept.values())}
    copy_nodes(b, main.nodes, values)
    return b.module({name: values[x] for name, x in zip(module.output_names, main.results, strict=True)}), list(kept)
