"""Nested tuples, lists, dicts and dataclasses, as flat lists of leaves."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import optree

from lstmc.errors import Error
from lstmc.support.arguments import explained

Structure: TypeAlias = optree.PyTreeSpec

_NAMESPACE = "lstmc"

# A function can see the order of a dict, so the order is part of the structure. optree offers this only as a
# context, which is entered here, for our own namespace, and never left.
_keep_dict_order = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_keep_dict_order.__enter__()


# The types met as leaves. A dataclass is made a container when it is first met, so it needs no decorator.
_leaf_types: set[type] = set()


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Return the leaves of a tree, and its structure. None is a leaf like any other."""
    try:
        leaves, structure = optree.tree_flatten(tree, none_is_leaf=True, namespace=_NAMESPACE)
        if _leaf_types.issuperset(map(type, leaves)):
            return leaves, structure
        for kind in set(map(type, leaves)) - _leaf_types:
            _classify(kind)
        return flatten(tree)
    except RecursionError:
        raise Error("a tuple, list, dict or dataclass contains itself, or is nested too deeply") from None


def _classify(kind: type[Any]) -> None:
    """lstmc's own dataclasses, such as a type or a layer, are leaves."""
    if not dataclasses.is_dataclass(kind) or any(base.__module__.startswith("lstmc.") for base in kind.__mro__):
        _leaf_types.add(kind)
        return
    fields = {field.name: bool(field.metadata.get("static")) for field in dataclasses.fields(kind)}
    # A cached value is made again from the fields. As a leaf it would take their gradient, and outlive an update.
    cached = {
        name for name in dir(kind) if isinstance(inspect.getattr_static(kind, name, None), functools.cached_property)
    }

    def taken_apart(instance: Any) -> tuple[list[Any], Any, list[str]]:
        names = [
            name
            for name in {**fields, **getattr(instance, "__dict__", {})}
            if name not in cached and hasattr(instance, name)
        ]
        static = tuple((name, getattr(instance, name)) for name in names if fields.get(name))
        try:
            hash(static)
        except TypeError:
            raise Error(f"the static fields of {kind.__name__} must be hashable; use a tuple for a list") from None
        names = [name for name in names if not fields.get(name)]
        # Types count, as 1, 1.0 and True trace differently.
        kinds = [type(leaf) for _, x in static for leaf in flatten(x)[0]]
        return [getattr(instance, name) for name in names], (tuple(names), static, kinds), names

    def put_together(layout: Any, children: Iterable[Any]) -> Any:
        # `__post_init__` has had its effect already, and must not meet traced values or gradients.
        instance: Any = object.__new__(kind)
        for name, value in (*zip(layout[0], children, strict=True), *layout[1]):
            object.__setattr__(instance, name, value)
        return instance

    with contextlib.suppress(ValueError):  # another thread has just done it
        optree.register_pytree_node(cast(Any, kind), taken_apart, put_together, namespace=_NAMESPACE)


@explained
def tree_map(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """`tree`, with `f(leaf, *others)` for each leaf, where `others` stand at the same place in the `rest`.

    Tuples, lists, dicts and dataclasses nest. A None in `tree` stays None.
    """
    leaves, structure = flatten(tree)
    others = [leaves_like(structure, other, "each further tree, like the first,") for other in rest]
    return structure.unflatten([None if row[0] is None else f(*row) for row in zip(leaves, *others, strict=True)])


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.unflatten(map(function, leaves))


class Template(NamedTuple):
    """A tree with holes at the `places` of some of its leaves."""

    structure: Structure
    leaves: list[Any]  # with None in each hole
    places: list[int]

    def filled(self, items: Iterable[Any]) -> Any:
        leaves = self.leaves.copy()
        for place, item in zip(self.places, items, strict=True):
            leaves[place] = item
        return self.structure.unflatten(leaves)

    def holding_only(self, items: Iterable[Any]) -> Any:
        """As `filled`, but with None for every other leaf."""
        return self._replace(leaves=[None] * len(self.leaves)).filled(items)

    def at_holes(self, leaves: Sequence[Any]) -> list[Any]:
        """Of one item for each leaf, those that stand where the holes are."""
        return [leaves[place] for place in self.places]


def partition(tree: Any, is_chosen: Callable[[Any], bool] = lambda x: x is not None) -> tuple[list[Any], Template]:
    """Take the chosen leaves out of a tree."""
    leaves, structure = flatten(tree)
    chosen = {place: leaf for place, leaf in enumerate(leaves) if is_chosen(leaf)}
    others = [None if place in chosen else leaf for place, leaf in enumerate(leaves)]
    return list(chosen.values()), Template(structure, others, list(chosen))


def leaves_like(structure: Structure, tree: Any, what: str) -> list[Any]:
    """The parts of `tree` that line up with the leaves of `structure`. Dicts are matched by key."""
    try:
        return list(structure.flatten_up_to(tree))
    except ValueError:
        raise Error(f"{what} must have the structure {_sketch(structure)}, not {_sketch(flatten(tree)[1])}") from None


def leaves_or_none(structure: Structure, tree: Any, what: str) -> list[Any]:
    """`leaves_like`, where a None stands for all the leaves of its part."""
    if tree is None:
        return [None] * structure.num_leaves
    if (top := structure.one_level()) is None:
        return [tree]
    pairs = zip(structure.children(), leaves_like(top, tree, what), strict=True)
    return [leaf for part, subtree in pairs for leaf in leaves_or_none(part, subtree, what)]


def dotted(path: Sequence[object]) -> str:
    return ".".join(map(str, path))


def _sketch(structure: Structure) -> str:
    return repr(structure.unflatten([...] * structure.num_leaves)).replace("Ellipsis", "*")
