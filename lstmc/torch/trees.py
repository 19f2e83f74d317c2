"""Tensors nested in containers: the arguments and the state of a module, and the arguments of an operator."""

from __future__ import annotations

import itertools
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, MutableSequence, Sequence
from dataclasses import fields, is_dataclass
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import optree
from torch import Tensor

RECORDS = "lstmc.torch"  # optree's namespace for the types that are taken apart here


def flattened(tree: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    """Dataclasses and namespaces are containers too, so a tensor or a setting in one is not frozen into the trace."""
    leaves, structure = optree.tree_flatten(tree, namespace=RECORDS)
    records = list(filter(_is_record, set(map(type, leaves))))
    for record in records:
        optree.register_pytree_node(record, _fields, partial(_with_fields, record), namespace=RECORDS)
    return flattened(tree) if records else (leaves, structure)


def nodes_of(tree: Any) -> list[Any]:
    """Its containers and its leaves."""
    nodes: list[Any] = []
    optree.tree_leaves(tree, is_leaf=lambda x: bool(nodes.append(x)), namespace=RECORDS)  # type: ignore[func-returns-value]
    return nodes


def is_mutable_container(x: Any) -> bool:
    return isinstance(x, MutableSequence | dict) or _is_record(x.__class__)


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


def origins(new: Any, nodes: Sequence[Any]) -> dict[int, int]:
    """For the mutable containers of a tree that are among these nodes, their places in `nodes_of(new)` and there."""
    places = {id(x): place for place, x in enumerate(nodes) if is_mutable_container(x)}
    return {place: places[id(x)] for place, x in enumerate(nodes_of(new)) if id(x) in places} if places else {}


def refilled(old: Any, new: Any, origins: Mapping[int, int]) -> Any:
    """The new tree, built from those of the caller's own containers whose copies `forward` has changed or kept."""
    nodes, places = nodes_of(old), itertools.count()

    def rebuilt(node: Any) -> Any:
        place = next(places)
        children, structure = optree.tree_flatten(node, is_leaf=lambda x: x is not node, namespace=RECORDS)
        filled = node if structure.is_leaf() else structure.unflatten(list(map(rebuilt, children)))
        return _refill(nodes[origins[place]], filled) if place in origins else filled

    return rebuilt(new)


def _refill(container: Any, new: Any) -> Any:
    if isinstance(container, MutableSequence | dict):
        container.clear()
        container.update(new) if isinstance(container, dict) else container.extend(new)
        return container
    values, names, _ = _fields(new)
    return _with_fields(type(container), names, values, container)


def mapped(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """An operator's arguments or results, with each tensor changed."""
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, dict):
        return {name: mapped(change, x) for name, x in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)([mapped(change, x) for x in tree])
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(found.append, tree)
    return found
