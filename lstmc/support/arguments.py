"""Explaining a call that failed because of its arguments.

Nothing is checked until a call has failed, so a good call pays next to nothing. The arguments are then compared with
the function's signature and annotations. If they fit, the fault is lstmc's or a callback's, and it goes on unchanged.

Only the public facades ask for this: `publish` for their functions, and `explained_methods` for their classes.
"""

from __future__ import annotations

import functools
import inspect
import os
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

from lstmc.errors import ArgumentError, suggestion

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)

# What Python raises on meeting an object of the wrong type.
SYMPTOMS = (TypeError, AttributeError, ValueError, LookupError)

_WORDS = {
    "bool": "True or False",
    "int": "an integer",
    "float": "a number",
    "str": "a string",
    "NoneType": "None",
    "ndarray": "a NumPy array",
    "PathLike": "a path",
    "SymbolicDim": "a named size",
    "Op": "an op",
    "Value": "a Value, such as builder.input and builder.constant give",
    "Function": "a Function, such as builder.function gives",
    "Module": "a Module, such as lstmc.load gives",
}


def explained(function: F) -> F:
    """Make `function` raise `ArgumentError` where it fails on arguments that its signature rules out."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except SYMPTOMS:
            check_arguments(function, args, kwargs)
            raise

    return typing.cast(F, call)


def published(thing: Any, facade: str) -> Any:
    """What the module `facade` shows in place of a function. Code inside lstmc goes on calling the bare one."""
    if not inspect.isfunction(thing):
        return thing
    wrapper = explained(thing)
    wrapper.__module__ = facade  # where pickle looks for it
    return wrapper


def publish(facade: dict[str, Any]) -> None:
    """Explain the functions in a facade's `__all__`. It passes its `globals()`."""
    facade.update({name: published(facade[name], facade["__name__"]) for name in facade["__all__"]})


def explained_methods(*, but: Collection[str] = ()) -> Callable[[C], C]:
    """Apply `explained` to a class's constructor and public methods, in place, so that it stays the same class."""

    def decorate(cls: C) -> C:
        bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("lstmc.")]
        for name, member in {name: member for base in bases for name, member in vars(base).items()}.items():
            if name not in but and (name == "__init__" or not name.startswith("_")):
                if isinstance(member, classmethod | staticmethod):
                    setattr(cls, name, type(member)(explained(member.__func__)))
                elif inspect.isfunction(member):
                    member.__name__ = name  # one that a factory made has none of its own
                    setattr(cls, name, explained(member))
        return cls

    return decorate


def check_arguments(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise if the call does not bind, or if an argument of one of lstmc's own functions has the wrong type."""
    bound = check_call(function, args, kwargs)
    source = inspect.unwrap(function)
    if not (inspect.isfunction(source) and source.__module__.startswith("lstmc.")):
        return  # a user's annotations describe arrays, and the function is given traced values
    for name, given in bound.arguments.items():
        parameter = bound.signature.parameters[name]
        wanted = _resolved(parameter.annotation, source.__globals__)
        listed = given.values() if parameter.kind is parameter.VAR_KEYWORD else given
        for value in listed if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) else [given]:
            if found := _misfit(value, wanted):
                raise ArgumentError(
                    f"the argument {name!r} of {function_name(function)} must be {_described(wanted)}, not {found}"
                ) from None


def check_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    signature = signature_of(function)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        names, cause = [name for name in signature.parameters if name not in ("self", "cls")], str(error)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        if not takes_any and (unknown := [name for name in kwargs if name not in names]):
            cause = f"got an unexpected keyword argument {unknown[0]!r}{suggestion(unknown[0], names)}"
        raise ArgumentError(
            f"{function_name(function)} cannot be called with these arguments: {cause}; "
            f"it takes {', '.join(map(repr, names)) or 'none'}"
        ) from None


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def function_name(function: Any) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    return function.__qualname__.split(".")[-2] if name in ("__init__", "__call__") else name


def _resolved(annotation: Any, namespace: dict[str, Any]) -> Any:
    if not isinstance(annotation, str):
        return Any
    try:
        return typing.get_type_hints(types.SimpleNamespace(__annotations__={"it": annotation}), namespace)["it"]
    except (NameError, TypeError):  # it names what only the type checker sees
        return Any


def _choices(wanted: Any) -> tuple[Any, ...]:
    """The members of a union, with each alias made by a `type` statement replaced by what it stands for."""
    origin, parts = typing.get_origin(wanted) or wanted, typing.get_args(wanted)
    if type(origin).__name__ == "TypeAliasType":  # Python 3.11 has only the one in typing_extensions
        meaning, given = origin.__value__, dict(zip(origin.__type_params__, parts, strict=False))
        if isinstance(meaning, TypeVar):
            return _choices(given.get(meaning, Any))
        free = getattr(meaning, "__parameters__", ()) if given else ()
        return _choices(meaning[tuple(given.get(variable, Any) for variable in free)] if free else meaning)
    if origin in (typing.Union, types.UnionType):
        return tuple(choice for part in parts for choice in _choices(part))
    return (wanted,)


def _misfit(value: Any, wanted: Any) -> str:
    """What `value` is, if it cannot serve as `wanted`. In doubt it can, so that a real fault is not hidden."""
    found = [_misfit_of_one(value, choice) for choice in _choices(wanted)]
    return max(found, key=len) if all(found) else ""


def _misfit_of_one(value: Any, wanted: Any) -> str:
    kind, parts = typing.get_origin(wanted) or wanted, typing.get_args(wanted)
    if kind is Any or not isinstance(kind, type):
        return ""
    name = "None" if value is None else type(value).__name__
    if not _is_a(value, kind):
        return name
    if parts and isinstance(parts[0], list):  # the parameters of a callable
        try:
            signature_of(value).bind(*parts[0])
        except TypeError:
            return f"one that takes {signature_of(value)}"
    elif kind in (Sequence, Iterable) and hasattr(value, "ndim") and parts:
        return name if len(value) and _misfit(value[0], parts[0]) else ""
    elif kind in (Mapping, Sequence, Iterable) and parts and isinstance(value, list | tuple | set | dict):
        items = [(item, parts[0]) for item in value]
        items += [(item, parts[1]) for item in value.values()] if isinstance(value, dict) and kind is Mapping else []
        return next((f"a {name} that holds {found}" for pair in items if (found := _misfit(*pair))), "")
    return ""


def _is_a(value: Any, kind: type) -> bool:
    if kind is bool:
        return getattr(value, "size", 1) == 1  # anything but an array has a truth value
    if kind.__name__ == "SymbolicDim":
        return isinstance(value, kind | str)
    if kind in (Sequence, Iterable):
        return isinstance(value, kind) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) != 0
    if getattr(kind, "_is_protocol", False) and kind is not os.PathLike:
        return True
    return isinstance(value, Integral if kind is int else Real if kind is float else kind)


def _described(wanted: Any) -> str:
    return " or ".join(_described_one(choice) for choice in _choices(wanted) if choice is not types.EllipsisType)


def _described_one(wanted: Any) -> str:
    kind, parts = typing.get_origin(wanted) or wanted, typing.get_args(wanted)
    if kind is Callable:
        return "a function" + (f" of {len(parts[0])} arguments" if parts and isinstance(parts[0], list) else "")
    if kind is Mapping:
        return f"a dict in which each key is {_described(parts[0])}" + (
            "" if parts[1] is Any else f" and each value {_described(parts[1])}"
        )
    if kind in (Sequence, Iterable):
        return "a list" if parts[0] is Any else f"a list in which each item is {_described(parts[0])}"
    return _WORDS.get(kind.__name__, f"a {kind.__name__}")
