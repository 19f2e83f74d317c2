"""One call of a PyTorch module, as a pure function from tensors to tensors.

All that the module holds is an input: parameters, buffers and plain attributes. What `forward` assigns is an output,
and so is an argument whose entries it replaces. An integer that may change is the length of an empty tensor, so it is
symbolic in a trace as any size is. A float that may change is a tensor with no axes, and counts as its size.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from types import MethodType
from typing import Any, NamedTuple, Self

import optree
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstmc.errors import Error
from lstmc.frontend.tracing import trees
from lstmc.support.limits import MAX_SIZE
from lstmc.support.names import distinct
from lstmc.torch.assumptions import Answers, Assumer
from lstmc.torch.autograd import in_pytorch
from lstmc.torch.changes import Changes, Deleted, StoredNumber
from lstmc.torch.courses import Axis, Course, Recorder, number_in
from lstmc.torch.origins import RECORDING
from lstmc.torch.packed import packed_results, padded_arguments, run_packed
from lstmc.torch.stand_ins import class_attribute, scratch_attributes
from lstmc.torch.trees import RECORDS, flattened, nodes_of, origins, refilled
from lstmc.torch.watching import plain, watched

# What every module has, and the lists that the recurrent layers derive from their parameters.
BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"} | {
    "_flat_weights",
    "_flat_weight_refs",
    "_flat_weights_names",
    "_all_weights",
    "__reduce_ex__",
    "_compiled_call_impl",
}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
OWN_HOOKS = operator.attrgetter(*_HOOKS)
_PLAIN = frozenset((bool, int, float, str, torch.dtype, torch.device))
_TENSORS = Tensor, torch.nn.Parameter
_CONTAINERS = "use tensors, numbers and strings, in tuples, lists, dicts and dataclasses"
_NUMBERS = {int: torch.int64, torch.SymInt: torch.int64, float: torch.float64, torch.SymFloat: torch.float64}


class Replacement:
    """What stands in a module's attributes in the place of one of its methods. It is no part of the module's state."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.module, self.name, self.previous = module, name, vars(module).get(name)

    @property
    def original(self) -> Any:
        return class_attribute(self.module, self.name) if self.previous is None else self.previous

    __wrapped__ = original  # for `inspect.signature`

    def remove(self) -> None:
        del vars(self.module)[self.name]
        if self.previous is not None:
            vars(self.module)[self.name] = self.previous


class Fold(NamedTuple):
    """The first axis of these tensors holds steps times rows, and `rows` is another axis of that many."""

    places: tuple[int, ...]
    rows: Axis

    def ties(self) -> list[tuple[Axis, ...]]:
        """The axes that are equally long once the tensors are unfolded."""
        return [tuple((place, 0) for place in self.places), (*((place, 1) for place in self.places), self.rows)]


@dataclass(frozen=True)
class Layout:
    """How a list of tensors becomes the result of `forward`, the attributes that it assigned, and its guard."""

    structure: optree.PyTreeSpec
    template: tuple[Any, ...]  # the leaves, with None in the place of each tensor
    differentiable: tuple[bool, ...]  # for each tensor
    course: Course = field(compare=False)  # empty, unless the run was recorded
    detached: tuple[int, ...] = field(compare=False)  # the places of the call's tensors that were detached in place
    reused: Mapping[Any, Mapping[int, int]] = field(compare=False)  # the origins of the containers that were assigned

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        given = iter([x if keeps else x.detach() for x, keeps in zip(tensors, self.differentiable, strict=True)])
        return self.structure.unflatten([next(given) if leaf is None else leaf for leaf in self.template])

    @cached_property
    def guard_place(self) -> int | None:
        """Among the tensors. The true values of the sizes that Python has read follow it."""
        count = self.structure.child(2).num_leaves
        return len(self.differentiable) - count if count else None

    def result_names(self) -> list[str]:
        """For the tensors that `forward` returns, which come first."""
        paths = [path for path, leaf in zip(self.structure.paths(), self.template, strict=True) if leaf is None]
        prefix = () if issubclass(self.structure.child(0).type or object, dict) else ("output",)
        return distinct([trees.dotted((*prefix, *path[1:])) for path in paths if path[0] == 0])


class Call:
    """Its tensors are those of the arguments, those of the modules, its variables, and the sizes that Python reads."""

    def __init__(
        self,
        module: torch.nn.Module,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        function: Callable[..., Any] | None = None,
        changes: Changes | None = None,
    ) -> None:
        self.function, self.changes = module if function is None else function, changes or Changes()
        self._members = _members(module)  # a compiled one among them has hooks of its own
        self.module, self.modules = module, list(map(_original, self._members))
        self.arguments: Any = tuple(args), kwargs
        padded, self._packed = padded_arguments(self.arguments)
        self.leaves, self._structure = flattened((*padded, self._state()))
        self.tensors: list[Tensor] = [x for x in self.leaves if type(x) not in _PLAIN and isinstance(x, Tensor)]
        self.argument_leaves = self.leaves[: self._structure.num_leaves - self._structure.child(2).num_leaves]
        self.argument_count = sum(map(_is_tensor_argument, self.argument_leaves))
        self.held_count = len(self.tensors)
        self._variables = [i for i in self.changes.places(self._structure) if _may_vary(self.leaves[i])]
        self.tensors += [_holding(self.leaves[place]) for place in self._variables]
        self.variable_places = range(self.held_count, len(self.tensors))
        self._repeats = _repeats(self.tensors) if self.changes.has_identities else ()
        self.answers: Answers = ()
        self.fold: Fold | None = None

    def renewed(self) -> Call:
        """The same call, with what has since been learnt about changes."""
        return Call(self.module, self.arguments[0], self.arguments[1], self.function, self.changes)

    def assuming(self, answers: Answers, sizes: Sequence[int] = (), fold: Fold | None = None) -> Self:
        """The call along one path. Tensors whose first axis is folded get two axes, if it divides."""
        if not answers and not fold:
            return self
        call = copy.copy(self)
        call.answers, call.tensors = answers, [*self.tensors, *map(_holding, sizes)]
        rows = self.tensors[fold.rows[0]].shape[fold.rows[1]] if fold else 0
        lengths = {len(self.tensors[place]) for place in fold.places} if fold else set()
        if fold and rows and len(lengths) == 1 and min(lengths) and not min(lengths) % rows:
            call.fold = fold
            for place in fold.places:
                call.tensors[place] = self.tensors[place].unflatten(0, (len(self.tensors[place]) // rows, rows))  # type: ignore[no-untyped-call]
        return call

    def axes(self) -> dict[Axis, Any]:
        """Those that another call of this kind may have at other lengths."""
        arguments = enumerate(self.tensors[: self.argument_count])
        own = {(place, axis): size for place, x in arguments for axis, size in enumerate(x.shape) if size}
        return own | {(place, 0): number_in(self.tensors[place]) for place in range(self.held_count, len(self.tensors))}

    def snapshot(self) -> dict[Any, Any]:
        return dict(zip(self._structure.paths(), map(_kind, self.leaves), strict=True))

    def has_scripts(self) -> bool:
        return any(isinstance(module, torch.jit.ScriptModule) for module in self.modules)

    @property
    def kind(self) -> Hashable:
        """All in the call and its modules that may change the trace, except sizes. `Reads` has what is outside."""
        wiring = [(type(m), *m._modules.items()) for m in self.modules]
        hooks = list(map(tuple, filter(None, self._hook_tables())))
        with optree.dict_insertion_ordered(True, namespace=RECORDS):  # `forward` may loop over a dict
            arguments = optree.tree_structure(self.arguments, namespace=RECORDS)
        leaves = [(type(x), x or str(x)) if type(x) in _PLAIN else _kind(x) for x in self.leaves]  # -0.0 == 0.0
        for place in self._variables:
            leaves[place] = (type(self.leaves[place]),)
        return self._structure, arguments, torch.get_default_dtype(), self._repeats, *leaves, *wiring, *hooks

    def hooks(self) -> list[Callable[..., Any]]:
        return [hook for table in self._hook_tables() for hook in table.values()]

    def _hook_tables(self) -> Iterator[dict[int, Any]]:
        return itertools.chain(GLOBAL_HOOKS, *map(OWN_HOOKS, dict.fromkeys(self._members + self.modules)))

    @property
    def shapes(self) -> tuple[Any, ...]:
        return self.shapes_of(self.tensors)

    def shapes_of(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """Where a tensor stands for a number, that is its only size."""
        return *[x.shape for x in tensors[: self.held_count]], *[(number_in(x),) for x in tensors[self.held_count :]]

    def require_cpu(self) -> None:
        for name, x in zip(self.names(), self.tensors, strict=False):
            if torch.nn.parameter.is_lazy(x):
                raise Error(f"{name!r} has no size yet; call the module once before compiling it")
            if not x.is_cpu or x.is_nested or x.layout is not torch.strided:
                found = "nested" if x.is_nested else f"{x.layout} on {x.device}"
                raise Error(f"lstmc.torch takes dense tensors on the CPU, but {name!r} is {found}")
            if x.dtype is torch.bfloat16:
                raise Error(f"{name!r} is bfloat16; keep the module in float32, and pass precision='bfloat16'")

    def successors(self, layout: Layout) -> dict[int, int | None]:
        """For each tensor that `forward` replaces by assignment, the output that takes its place, if one does."""
        assigned = layout.structure.child(1).entries()
        paths = [path for path, leaf in zip(layout.structure.paths(), layout.template, strict=True) if leaf is None]
        outputs = {(2, *path[1], *path[2:]): place for place, path in enumerate(paths) if path[0] == 1}
        paths = [path for path, x in zip(self._structure.paths(), self.leaves, strict=True) if isinstance(x, Tensor)]
        return {i: outputs.get(path) for i, path in enumerate(paths) if path[0] == 2 and path[1:4] in assigned}

    def following(self, outputs: Sequence[Tensor], layout: Layout) -> Call:
        """The same call again, after a run that gave these outputs. The modules stay as they are."""
        with scratch_attributes(self.modules):
            for module in self.modules:
                vars(module).update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
            self._assign({place: x for place, x in layout.filled(outputs)[1].items() if place[0] >= 0}, {})
            return self.renewed()

    def names(self) -> list[str]:
        """For the tensors: the names of `forward`'s arguments, and then those of the state dict."""
        function = self.module.forward if self.function is self.module else self.function
        parameters = inspect.signature(function).parameters.values()
        positional = dict(enumerate(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD))
        owners = [name for name, _ in self.module.named_modules()]

        def name(group: int, first: Any, *rest: Any) -> str:
            if group == 2:
                return trees.dotted((owners[first], *rest[1:]) if first else rest[1:])
            return trees.dotted((first if group else positional.get(first, f"input{first}"), *rest))

        pairs = zip(self._structure.paths(), self.leaves, strict=True)
        return distinct([name(*path) for path, leaf in pairs if isinstance(leaf, Tensor)])

    def run(self, tensors: Sequence[Tensor], *, is_recorded: bool = False) -> tuple[list[Tensor], Layout]:
        """Run PyTorch's own code with these tensors in the places of the call's. The module stays as it was."""
        recorder = Recorder(tensors, self.shapes_of(tensors))
        recording = recorder if is_recorded else contextlib.nullcontext()
        with recording:
            given = self._flat(tensors)
        numbers = dict(zip(self._variables, map(number_in, tensors[self.held_count :]), strict=False))
        assumer, needed = self._assumer(tensors), [x.requires_grad for x in given]
        result, assigned, state, reused = self._run(given, numbers, [recording, *filter(None, [assumer])])
        detached = tuple(place for place, x in enumerate(given) if needed[place] and not x.requires_grad)
        with recording:
            # Whether an equal number was assigned cannot be told, so a variable always counts as assigned.
            for path in [path[1:] for path in self._variable_paths() if path[0] == 2 and len(path) == 4]:
                if dtype := _NUMBERS.get(type(value := state[path[0]][path[1]].get(path[2]))):
                    assigned[path] = StoredNumber(torch.scalar_tensor(value, dtype=dtype))
            leaves, structure = flattened((result, assigned, assumer.outcome() if assumer else []))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        template = tuple(None if isinstance(leaf, Tensor) else _plain(leaf) for leaf in leaves)
        differentiable = tuple(output.requires_grad for output in outputs)
        course = recorder.course(outputs if is_recorded else [])
        return outputs, Layout(structure, template, differentiable, course, detached, reused)

    def assigned_numbers(self, tensors: Sequence[Tensor], mode: Any) -> set[tuple[Any, ...]]:
        """Run within `mode`. Gives the paths of the numbers in attributes that were set to a size or another value."""
        paths, sizes = self._structure.paths(), self.axes().values()
        own = {
            i: watched(x)
            for i, x in enumerate(self.leaves)
            if type(x) in self.changes.number_types and _may_vary(x) and paths[i][0] == 2 and not paths[i][4:]
        }
        assigned = self.run_within(tensors, mode, RECORDING.active(), numbers=own)
        found = [(paths[place], self.leaves[place], plain(assigned.get(paths[place][1:]))) for place in own]
        return {path for path, old, new in found if type(new) is type(old) and (new != old or new in sizes)}

    def comparisons(self, tensors: Sequence[Tensor]) -> set[Hashable]:
        """Those that a run on these tensors makes with the call's variables, or with numbers computed from them."""
        found: dict[Hashable, Any] = {}
        numbers = {place: watched(self.leaves[place], found) for place in self._variables}
        self.run_within(tensors, numbers=numbers)
        return set(found)

    def run_within(self, tensors: Sequence[Tensor], *modes: Any, numbers: Mapping[int, Any] = {}) -> Any:
        """Run within these contexts, with other `numbers` at some places among the leaves. Gives what was assigned."""
        return self._run(self._flat(tensors), numbers, [*modes, *filter(None, [self._assumer(tensors)])])[1]

    def _assumer(self, tensors: Sequence[Tensor]) -> Assumer | None:
        sizes = list(map(number_in, tensors[self.variable_places.stop :]))
        return Assumer(self.answers, sizes) if self.answers else None

    def _flat(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [x.flatten(0, 1) if self.fold and i in self.fold.places else x for i, x in enumerate(tensors)]

    def _variable_paths(self) -> list[tuple[Any, ...]]:
        paths = self._structure.paths() if self._variables else []
        return [paths[place] for place in self._variables]

    def _run(self, tensors: Sequence[Tensor], numbers: Mapping[int, Any], modes: Sequence[Any]) -> Any:
        """The result, what was assigned, the modules' tables as the run left them, and the containers reused."""
        repeats = dict(self._repeats)
        given = (tensors[repeats.get(place, place)] for place in range(len(tensors)))
        leaves = [next(given) if isinstance(x, Tensor) else numbers.get(i, x) for i, x in enumerate(self.leaves)]
        tree: Any = self._structure.unflatten(leaves)
        args, kwargs, state = tree
        before = {place: flattened(value) for place, value in _entries(state, args, kwargs)}
        nodes = {place: nodes_of(x) for place, x in _entries(state, args, kwargs) if not before[place][1].is_leaf()}
        with scratch_attributes(self.modules):
            for module, (parameters, buffers, attributes) in zip(self.modules, state, strict=True):
                vars(module).update(attributes, _parameters=parameters, _buffers=buffers)
            for module in self.modules:
                if isinstance(module, torch.nn.RNNBase):
                    module._init_flat_weights()
            with in_pytorch(), contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                result = run_packed(self.function, args, kwargs) if self._packed else self.function(*args, **kwargs)
            after = dict.fromkeys(before, Deleted()) | dict(_entries(state := self._state(), args, kwargs))
            assigned = {place: x for place, x in after.items() if not _is_same(x, before.get(place))}
            reused = {place: found for place, x in assigned.items() if (found := origins(x, nodes.get(place, ())))}
            return result, assigned, state, reused

    def finish(self, outputs: Sequence[Tensor], layout: Layout) -> Any:
        """Assign what `forward` would have, and give what it would have returned."""
        result, assigned, _ = layout.filled(outputs)
        for place in layout.detached:
            self.tensors[place].detach_()
        self._assign(assigned, layout.reused)
        return packed_results(result, self._packed) if self._packed else result

    def _assign(self, assigned: Mapping[Any, Any], reused: Mapping[Any, Any]) -> None:
        for (index, table, name), value in assigned.items():
            tables = self.tables(index)
            if found := reused.get((index, table, name)):  # the caller may hold these containers too
                value = refilled(tables[table][name], value, found)
            if isinstance(value, Deleted):
                del tables[table][name]
            elif isinstance(value, StoredNumber):
                self._store(index, table, name, value.tensor.item())
            elif index >= 0:
                tables[table][name] = value

    def _store(self, index: int, table: int, name: str, number: float) -> None:
        """A number that the call left as it was is not stored, as another thread may have changed it meanwhile."""
        own, before = self.tables(index)[table], [self.leaves[place] for place in self._variables]
        is_stale = own.get(name) != number and number in before
        if not is_stale or ((2, index, table, name), number) not in zip(self._variable_paths(), before, strict=True):
            own[name] = number

    def tables(self, index: int) -> Any:
        """Those of one of the modules, or for -1 the arguments."""
        module = self.modules[index]
        return self.arguments if index < 0 else (module._parameters, module._buffers, vars(module))

    def contents(self) -> Any:
        return self.arguments, self._state()

    def _state(self) -> list[Any]:
        unread = self.changes.unread
        return [(m._parameters, m._buffers, _attributes(m, unread.get(i))) for i, m in enumerate(self.modules)]


def _attributes(module: torch.nn.Module, unread: set[str] | None) -> dict[str, Any]:
    skipped = BOOKKEEPING | unread if unread else BOOKKEEPING
    own = vars(module)
    return {name: own[name] for name in own.keys() - skipped if Replacement not in type(own[name]).__mro__}


def _members(module: torch.nn.Module) -> list[torch.nn.Module]:
    """As `module.modules()` gives them, which takes several times as long."""
    found: dict[Any, None] = {}
    pending: list[Any] = [module]
    while pending:
        if (member := pending.pop()) is not None and member not in found:
            found[member] = None
            pending += reversed(member._modules.values())
    return list(found)


def _repeats(tensors: Sequence[Tensor]) -> tuple[tuple[int, int], ...]:
    """The places of the tensors that have come before, each with its first."""
    firsts: dict[int, int] = {}
    return tuple(
        [(place, first) for place, x in enumerate(tensors) if (first := firsts.setdefault(id(x), place)) < place]
    )


def _may_vary(x: Any) -> bool:
    return 0 <= x <= MAX_SIZE if type(x) is int else type(x) is float and math.isfinite(x)


def _holding(number: Any) -> Tensor:
    if type(number) is int:
        return torch.empty(number, 0, dtype=torch.bool)
    return torch.scalar_tensor(number, dtype=torch.float64)


def example_call(module: torch.nn.Module, inputs: Any) -> Call:
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise Error(f"expected a torch.nn.Module written in Python, not {type(module).__name__}")
    if not isinstance(inputs, Tensor | tuple | list | dict):
        raise Error(f"example_inputs is a tensor, a tuple of arguments or a dict of them, not {type(inputs).__name__}")
    if isinstance(inputs, dict):
        return Call(_original(module), (), inputs)
    return Call(_original(module), [inputs] if isinstance(inputs, Tensor | PackedSequence) else inputs, {})


def _original(module: torch.nn.Module) -> torch.nn.Module:
    """The one that a compiled module stands for."""
    original: torch.nn.Module = vars(module).get("_original", module)
    return original


def _is_tensor_argument(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return True
    if not isinstance(leaf, Hashable) or (hasattr(leaf, "__dict__") and not (callable(leaf) or isinstance(leaf, Enum))):
        raise Error(f"forward is given a {type(leaf).__name__}, whose contents would be frozen; {_CONTAINERS}")
    return False


def _entries(state: Sequence[Any], args: Sequence[Any], kwargs: Any) -> Iterator[tuple[tuple[int, int, Any], Any]]:
    """By module, table and name. The arguments count as the tables of module -1."""
    for index, tables in enumerate([(dict(enumerate(args)), kwargs), *state], -1):
        for number, table in enumerate(tables):
            yield from (((index, number, name), value) for name, value in table.items())


def _is_same(value: Any, before: tuple[list[Any], optree.PyTreeSpec] | None) -> bool:
    leaves, structure = flattened(value)
    return before is not None and structure == before[1] and all(x is y for x, y in zip(leaves, before[0], strict=True))


def _kind(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        subclass = None if type(leaf) in _TENSORS else type(leaf)
        return leaf.dtype, leaf.dim(), leaf.requires_grad, leaf.is_cpu, subclass, *leaf.__dict__
    # A bound method compares its object by identity and keeps it alive, so that no other takes its address.
    return type(leaf), leaf if isinstance(leaf, Hashable) else MethodType(id, leaf)


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, torch.SymInt | torch.SymFloat):
        return leaf.node.pytype(leaf)
    if not isinstance(leaf, tuple(_PLAIN)):
        raise Error(f"forward returns or stores a {type(leaf).__name__}, which cannot be compiled; {_CONTAINERS}")
    return leaf
