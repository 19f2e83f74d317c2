"""The names that a function's parameters give to the leaves of its arguments, and the options that use them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lstmc.errors import Error, suggestion
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.trees import Structure
from lstmc.ir import TensorType
from lstmc.ir.calling.signature import name_list, to_numpy
from lstmc.ir.shapes import dims
from lstmc.support.arguments import check_call, function_name, require_functions, signature_of
from lstmc.support.names import distinct


class Parameters:
    """A function's parameters, of which those in `static` stay in Python."""

    def __init__(self, function: Callable[..., Any], static: str | Iterable[str] = ()) -> None:
        require_functions(f=function)
        self._function, self._signature = function, signature_of(function)
        listed = self._signature.parameters.values()
        self._positional = [p.name for p in listed if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._rest = next((p.name for p in listed if p.kind is p.VAR_POSITIONAL), "args")
        self._takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in listed)
        self.static = list(static) if isinstance(static, Iterable) and not isinstance(static, str) else [static]
        for name in self.static:
            self.check_known(name, "static_argnames")

    def marked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.mapped(lambda name, x: Static(name, x) if name in self.static else x, args, kwargs)

    def check_known(self, name: object, option: str) -> None:
        known = list(self._signature.parameters)
        if not isinstance(name, str) or not (name in known or self._takes_any_keyword):
            raise Error(
                f"{option} names {name!r}, which is not a parameter of {function_name(self._function)}"
                f"{suggestion(name, known)}; it takes {name_list(known)}"
            )

    def leaf_names(self, structure: Structure) -> list[str]:
        """A name such as `params.weight` for each leaf of `(args, kwargs)`."""
        call: Any = structure.unflatten([None] * structure.num_leaves)
        args, kwargs = call
        check_call(self._function, args, kwargs)
        positional = [*self._positional, *(f"{self._rest}.{index}" for index in range(len(args)))]
        paths = ((key if is_keyword else positional[key], *inner) for is_keyword, key, *inner in structure.paths())
        return distinct(list(map(trees.dotted, paths)))

    def mapped(
        self, change: Callable[[str, Any], Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call with `change(name, argument)` in the place of each argument that has a name."""
        return (
            (*map(change, self._positional, args), *args[len(self._positional) :]),
            {name: change(name, argument) for name, argument in kwargs.items()},
        )


class DynamicAxes:
    """`jit`'s `dynamic` option. A name covers all the arrays under it, and a longer name overrides a shorter."""

    def __init__(self, axes: Mapping[str, Mapping[int, str]] | None, parameters: Parameters) -> None:
        axes = {} if axes is None else axes
        if not isinstance(axes, Mapping) or not all(map(_is_axis_table, axes.values())):
            raise Error(f"dynamic must look like {{'x': {{0: 'T', 1: 'B'}}}}, but is {axes!r}")
        for name in axes:
            parameters.check_known(name.partition(".")[0] if isinstance(name, str) else name, "dynamic")
        self._axes = {
            name: {axis: dims.as_dim(size) for axis, size in axes[name].items()} for name in sorted(axes, key=len)
        }

    def check_used(self, leaves: Sequence[str]) -> None:
        """An argument may be left out or be None, but a path into one that is there must lead somewhere."""
        for name in self._axes:
            siblings = [leaf for leaf in leaves if _covers(name.partition(".")[0], leaf)]
            if siblings and not any(_covers(name, leaf) or _covers(leaf, name) for leaf in siblings):
                raise Error(f"dynamic names {name!r}{suggestion(name, siblings)}, but there are {name_list(siblings)}")

    def packed(self, name: str, argument: Any) -> Any:
        """A list of numbers is a nesting of scalars, unless it is said to have axes: then it is an array."""
        is_list = isinstance(argument, list | tuple) and bool(self._axes.get(name))
        if is_list and all(isinstance(leaf, int | float | np.generic) for leaf in trees.flatten(argument)[0]):
            return to_numpy(argument, f"the argument {name!r}")
        return argument

    def applied(self, leaf: str, tensor: TensorType) -> TensorType:
        shape = list(tensor.shape)
        for axis, size in (pair for name, axes in self._axes.items() if _covers(name, leaf) for pair in axes.items()):
            if not -tensor.rank <= axis < tensor.rank:
                hint = "; a list is a nesting of scalars, so pass an array" if tensor.rank == 0 else ""
                raise Error(f"dynamic names axis {axis} of {leaf!r}, which has {tensor.rank} axes{hint}")
            shape[axis] = size
        return tensor.with_shape(shape)


def _is_axis_table(table: object) -> bool:
    return isinstance(table, Mapping) and all(type(axis) is int and isinstance(s, str) for axis, s in table.items())


def _covers(name: str, leaf: str) -> bool:
    return leaf == name or leaf.startswith(f"{name}.")


class Static:
    """A whole argument as one leaf that stays in Python. Types count, as 1, 1.0 and True trace differently."""

    def __init__(self, name: str, value: Any) -> None:
        self.value = value
        self.key = (value, *map(type, trees.flatten(value)[0]))
        try:
            hash(self.key)
        except TypeError:
            raise Error(
                f"the static argument {name!r} must be hashable, but it is a {type(value).__name__}; "
                "use a tuple in place of a list, and leave arrays out of static_argnames"
            ) from None
