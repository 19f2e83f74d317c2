"""One call of a PyTorch module, as a pure function from tensors to tensors.

All that the module holds is an input: parameters, buffers and plain attributes. What `forward` assigns is an output,
and so is an argument whose entries it replaces.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import operator
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from functools import lru_cache, partial
from types import MethodType, SimpleNamespace
from typing import Any

import optree
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstmc.errors import Error
from lstmc.frontend.tracing import trees
from lstmc.torch.autograd import in_pytorch
from lstmc.torch.courses import Course, Recorder

# What every module has, and the lists that the recurrent layers derive from their parameters.
BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"} | {
    "_flat_weights",
    "_flat_weight_refs",
    "_flat_weights_names",
    "_all_weights",
}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
OWN_HOOKS = operator.attrgetter(*_HOOKS)
_PLAIN = (bool, int, float, str, torch.dtype, torch.device)
_CONTAINERS = "use tensors, numbers and strings, in tuples, lists, dicts and dataclasses"
_RECORDS = "lstmc.torch"  # optree's namespace for the types that are taken apart here


@dataclass(frozen=True)
class Layout:
    """How a list of tensors becomes the result of `forward` and the attributes that it assigned."""

    structure: optree.PyTreeSpec
    template: tuple[Any, ...]  # the leaves, with None in the place of each tensor
    differentiable: tuple[bool, ...]  # for each tensor
    course: Course = field(compare=False)  # empty, unless the run was recorded

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        given = iter([x if keeps else x.detach() for x, keeps in zip(tensors, self.differentiable, strict=True)])
        return self.structure.unflatten([next(given) if leaf is None else leaf for leaf in self.template])

    def result_names(self) -> list[str]:
        """For the tensors that `forward` returns, which come first."""
        paths = [path for path, leaf in zip(self.structure.paths(), self.template, strict=True) if leaf is None]
        prefix = () if issubclass(self.structure.child(0).type or object, dict) else ("output",)
        return trees.distinct(trees.dotted((*prefix, *path[1:])) for path in paths if path[0] == 0)


class Call:
    def __init__(self, module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._members = list(module.modules())  # a compiled one among them has hooks of its own
        self.module, self.modules = module, list(map(_original, self._members))
        self._arguments: Any = tuple(args), kwargs
        self.leaves, self._structure = _flattened((*self._arguments, self._state()))
        self.tensors: list[Tensor] = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.argument_leaves = self.leaves[: self._structure.num_leaves - self._structure.child(2).num_leaves]
        self.argument_count = sum(map(_is_tensor_argument, self.argument_leaves))

    @property
    def kind(self) -> Hashable:
        """All in the call and its modules that may change the trace, except sizes. `Reads` has what is outside."""
        wiring = [(type(m), *m._modules.items()) for m in self.modules]
        hooks = [tuple(table) for table in self._hook_tables() if table]
        with optree.dict_insertion_ordered(True, namespace=_RECORDS):  # `forward` may loop over a dict
            arguments = optree.tree_structure(self._arguments, namespace=_RECORDS)
        return self._structure, arguments, torch.get_default_dtype(), *map(_kind, self.leaves), *wiring, *hooks

    def hooks(self) -> list[Callable[..., Any]]:
        return [hook for table in self._hook_tables() for hook in table.values()]

    def _hook_tables(self) -> Iterator[dict[int, Any]]:
        return itertools.chain(GLOBAL_HOOKS, *map(OWN_HOOKS, dict.fromkeys(self._members + self.modules)))

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple([x.shape for x in self.tensors])

    def require_cpu(self) -> None:
        for name, x in zip(self.names(), self.tensors, strict=True):
            if torch.nn.parameter.is_lazy(x):
                raise Error(f"{name!r} has no size yet; call the module once before compiling it")
            if not x.is_cpu or x.is_nested or x.layout is not torch.strided:
                found = "nested" if x.is_nested else f"{x.layout} on {x.device}"
                raise Error(f"lstmc.torch takes dense tensors on the CPU, but {name!r} is {found}")
            if x.dtype is torch.bfloat16:
                raise Error(f"{name!r} is bfloat16; keep the module in float32, and pass precision='bfloat16'")

    def places_of(self, layout: Layout) -> list[int]:
        """Those of the tensors that are replaced by what `forward` assigns."""
        assigned = layout.structure.child(1).entries()
        paths = [
            path for path, leaf in zip(self._structure.paths(), self.leaves, strict=True) if isinstance(leaf, Tensor)
        ]
        return [place for place, path in enumerate(paths) if path[0] == 2 and path[1:4] in assigned]

    def names(self) -> list[str]:
        """For the tensors: the names of `forward`'s arguments, and then those of the state dict."""
        parameters = inspect.signature(self.module.forward).parameters.values()
        positional = dict(enumerate(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD))
        owners = [name for name, _ in self.module.named_modules()]

        def name(group: int, first: Any, *rest: Any) -> str:
            if group == 2:
                return trees.dotted((owners[first], *rest[1:]) if first else rest[1:])
            return trees.dotted((first if group else positional.get(first, f"input{first}"), *rest))

        pairs = zip(self._structure.paths(), self.leaves, strict=True)
        return trees.distinct(name(*path) for path, leaf in pairs if isinstance(leaf, Tensor))

    def run(self, tensors: Sequence[Tensor], *, is_recorded: bool = False) -> tuple[list[Tensor], Layout]:
        """Run PyTorch's own code with these tensors in the places of the call's. The module stays as it was."""
        given = iter(tensors)
        tree: Any = self._structure.unflatten(next(given) if isinstance(x, Tensor) else x for x in self.leaves)
        args, kwargs, state = tree
        before = {place: _flattened(value) for place, value in _entries(state, args, kwargs)}
        saved = [dict(vars(module)) for module in self.modules]
        recorder = Recorder(tensors)
        try:
            for module, (parameters, buffers, attributes) in zip(self.modules, state, strict=True):
                vars(module).update(attributes, _parameters=parameters, _buffers=buffers)
            for module in self.modules:
                if isinstance(module, torch.nn.RNNBase):
                    module._init_flat_weights()
            with in_pytorch(), recorder if is_recorded else contextlib.nullcontext():
                result = self.module(*args, **kwargs)
            after = _entries(self._state(), args, kwargs)
            assigned = {place: x for place, x in after if not _is_same(x, before.get(place))}
        finally:
            for module, attributes in zip(self.modules, saved, strict=True):
                vars(module).clear()
                vars(module).update(attributes)
        tree = result, assigned
        leaves, structure = _flattened(tree)
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        template = tuple(None if isinstance(leaf, Tensor) else _plain(leaf) for leaf in leaves)
        differentiable = tuple(output.requires_grad for output in outputs)
        return outputs, Layout(structure, template, differentiable, recorder.course(outputs if is_recorded else []))

    def finish(self, outputs: Sequence[Tensor], layout: Layout) -> Any:
        """Assign what `forward` would have, and give what it would have returned."""
        result, assigned = layout.filled(outputs)
        for (index, table, name), value in assigned.items():
            if index < 0:
                _refill(self._arguments[table][name], value)
            else:
                module = self.modules[index]
                tables: Any = (module._parameters, module._buffers, vars(module))
                tables[table][name] = value
        return result

    def _state(self) -> list[Any]:
        return [
            (module._parameters, module._buffers, {k: x for k, x in vars(module).items() if k not in BOOKKEEPING})
            for module in self.modules
        ]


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


def _flattened(tree: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    """Dataclasses and namespaces are containers too, so a tensor or a setting in one is not frozen into the trace."""
    leaves, structure = optree.tree_flatten(tree, namespace=_RECORDS)
    records = list(filter(_is_record, set(map(type, leaves))))
    for record in records:
        optree.register_pytree_node(record, _fields, partial(_with_fields, record), namespace=_RECORDS)
    return _flattened(tree) if records else (leaves, structure)


@lru_cache(maxsize=1024)
def _is_record(kind: type) -> bool:
    return (is_dataclass(kind) or issubclass(kind, SimpleNamespace | Namespace)) and not issubclass(kind, dict)


def _fields(record: Any) -> tuple[list[Any], tuple[str, ...], tuple[str, ...]]:
    names = tuple(vars(record) if hasattr(record, "__dict__") else (x.name for x in fields(record)))
    return [getattr(record, name) for name in names], names, names


def _with_fields(kind: Any, names: Any, values: Iterable[Any], record: Any = None) -> Any:
    record = kind.__new__(kind) if record is None else record
    for name, value in zip(names, values, strict=True):
        object.__setattr__(record, name, value)
    return record


def _refill(argument: Any, new: Any) -> None:
    """The caller's own container gets the entries that `forward` left in its copy."""
    if isinstance(argument, tuple):
        for pair in zip(argument, new, strict=True):
            _refill(*pair)
    elif isinstance(argument, MutableSequence | dict):
        argument.clear()
        argument.update(new) if isinstance(argument, dict) else argument.extend(new)
    elif _is_record(argument.__class__):
        values, names, _ = _fields(new)
        _with_fields(type(argument), names, values, argument)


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
    leaves, structure = _flattened(value)
    return before is not None and structure == before[1] and all(x is y for x, y in zip(leaves, before[0], strict=True))


def _kind(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.dim(), leaf.requires_grad, leaf.is_cpu
    # A bound method compares its object by identity and keeps it alive, so that no other takes its address.
    return type(leaf), leaf if isinstance(leaf, Hashable) else MethodType(id, leaf)


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, torch.SymInt):
        return int(leaf)
    if not isinstance(leaf, _PLAIN):
        raise Error(f"forward returns or stores a {type(leaf).__name__}, which cannot be compiled; {_CONTAINERS}")
    return leaf
