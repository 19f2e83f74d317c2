"""One call of a PyTorch module, as a pure function from tensors to tensors.

All that the module holds is an input: parameters, buffers and plain attributes. What `forward` assigns is an output.
"""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lstmc.errors import Error
from lstmc.frontend.tracing import trees

# What every module has, and the lists that the recurrent layers derive from their parameters.
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"} | {
    "_flat_weights",
    "_flat_weight_refs",
    "_flat_weights_names",
    "_all_weights",
}
_PLAIN = (bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class Layout:
    """How a list of tensors becomes the result of `forward` and the attributes that it assigned."""

    structure: optree.PyTreeSpec
    template: tuple[Any, ...]  # the leaves, with None in the place of each tensor
    differentiable: tuple[bool, ...]  # for each tensor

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
        self.module, self._modules = module, list(module.modules())
        tree: Any = (tuple(args), kwargs, self._state())
        self._leaves, self._structure = optree.tree_flatten(tree)
        self.tensors: list[Tensor] = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self.argument_count = sum(isinstance(leaf, Tensor) for leaf in optree.tree_leaves(tree[:2]))

    @property
    def kind(self) -> Hashable:
        """All that may change the trace, except sizes."""
        hooks = [(*module._forward_pre_hooks, *module._forward_hooks, type(module)) for module in self._modules]
        return self._structure, *map(_kind, self._leaves), *hooks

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
            path for path, leaf in zip(self._structure.paths(), self._leaves, strict=True) if isinstance(leaf, Tensor)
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

        pairs = zip(self._structure.paths(), self._leaves, strict=True)
        return trees.distinct(name(*path) for path, leaf in pairs if isinstance(leaf, Tensor))

    def run(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Layout]:
        """Run PyTorch's own code with these tensors in the places of the call's. The module stays as it was."""
        given = iter(tensors)
        tree: Any = self._structure.unflatten(next(given) if isinstance(x, Tensor) else x for x in self._leaves)
        args, kwargs, state = tree
        before = {place: optree.tree_flatten(value) for place, value in _entries(state)}
        saved = [dict(vars(module)) for module in self._modules]
        try:
            for module, (parameters, buffers, attributes) in zip(self._modules, state, strict=True):
                vars(module).update(attributes, _parameters=parameters, _buffers=buffers)
            for module in self._modules:
                if isinstance(module, torch.nn.RNNBase):
                    module._init_flat_weights()
            result = self.module(*args, **kwargs)
            assigned = {place: x for place, x in _entries(self._state()) if not _is_same(x, before.get(place))}
        finally:
            for module, attributes in zip(self._modules, saved, strict=True):
                vars(module).clear()
                vars(module).update(attributes)
        tree = result, assigned
        leaves, structure = optree.tree_flatten(tree)
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        template = tuple(None if isinstance(leaf, Tensor) else _plain(leaf) for leaf in leaves)
        return outputs, Layout(structure, template, tuple(output.requires_grad for output in outputs))

    def finish(self, outputs: Sequence[Tensor], layout: Layout) -> Any:
        """Assign what `forward` would have, and give what it would have returned."""
        result, assigned = layout.filled(outputs)
        for (index, table, name), value in assigned.items():
            module = self._modules[index]
            tables: Any = (module._parameters, module._buffers, vars(module))
            tables[table][name] = value
        return result

    def _state(self) -> list[Any]:
        return [
            (module._parameters, module._buffers, {k: x for k, x in vars(module).items() if k not in _BOOKKEEPING})
            for module in self._modules
        ]


def example_call(module: torch.nn.Module, inputs: Any) -> Call:
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise Error(f"expected a torch.nn.Module written in Python, not {type(module).__name__}")
    if not isinstance(inputs, Tensor | tuple | list | dict):
        raise Error(f"example_inputs is a tensor, a tuple of arguments or a dict of them, not {type(inputs).__name__}")
    if isinstance(inputs, dict):
        return Call(module, (), inputs)
    return Call(module, [inputs] if isinstance(inputs, Tensor | PackedSequence) else inputs, {})


def _entries(state: Sequence[Any]) -> Iterator[tuple[tuple[int, int, str], Any]]:
    for index, tables in enumerate(state):
        for number, table in enumerate(tables):
            yield from (((index, number, name), value) for name, value in table.items())


def _is_same(value: Any, before: tuple[list[Any], optree.PyTreeSpec] | None) -> bool:
    leaves, structure = optree.tree_flatten(value)
    return before is not None and structure == before[1] and all(x is y for x, y in zip(leaves, before[0], strict=True))


def _kind(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.dim(), leaf.requires_grad, leaf.is_cpu
    return type(leaf), leaf if isinstance(leaf, Hashable) else id(leaf)


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, torch.SymInt):
        return int(leaf)
    if not isinstance(leaf, _PLAIN):
        raise Error(
            f"forward returns or stores a {type(leaf).__name__}, which cannot be compiled; "
            "use tensors, numbers and strings, in tuples, lists and dicts"
        )
    return leaf
