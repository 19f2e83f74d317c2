"""Nested tuples, lists and dicts, as flat lists of leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import optree

from lstmc.errors import Error
from lstmc.support.names import unused

Structure: TypeAlias = optree.PyTreeSpec

_NAMESPACE = "lstmc"

# A function can see the order of a dict, so the order is part of the structure. optree offers this only as a
# context, which is entered here, for our own namespace, and never left.
_keep_dict_order = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_keep_dict_order.__enter__()


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """None is a leaf like any other."""
    try:
        return optree.tree_flatten(tree, none_is_leaf=True, namespace=_NAMESPACE)
    except RecursionError:
        raise Error("a tuple, list or dict contains itself, or is nested too deeply") from None


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.unflatten(map(function, leaves))


def leaves_like(structure: Structure, tree: Any, what: str) -> list[Any]:
    """The parts of `tree` that line up with the leaves of `structure`. Dicts are matched by key."""
    try:
        return list(structure.flatten_up_to(tree))
    except ValueError:
        raise Error(f"{what} must have the structure {_sketch(structure)}, not {_sketch(flatten(tree)[1])}") from None


def dotted(path: Sequence[object]) -> str:
    return ".".join(map(str, path))


def distinct(names: Iterable[str]) -> list[str]:
    """`names`, with underscores added to repeats: the paths ("a.b",) and ("a", "b") are spelt alike."""
    taken: dict[str, None] = {}
    for name in names:
        taken[unused(name, taken)] = None
    return list(taken)


def _sketch(structure: Structure) -> str:
    return repr(structure.unflatten([...] * structure.num_leaves)).replace("Ellipsis", "*")
