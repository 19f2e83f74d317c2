"""Explaining a call that failed because of its arguments.

Nothing is checked until a call has failed, so a good call pays next to nothing. The arguments are then compared with
the function's signature and annotations, by typeguard. If they fit, the fault is lstmc's or a callback's, and it goes
on unchanged.
"""

from __future__ import annotations

import functools
import inspect
import re
import typing
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any, TypeVar

from lstmc.errors import ArgumentError, Error, suggestion

F = TypeVar("F", bound=Callable[..., Any])

# What Python raises on meeting an object of the wrong type.
SYMPTOMS = (TypeError, AttributeError, ValueError, LookupError)

# lstmc takes more than these names say, such as a NumPy integer for an `int`, and any scalar for a flag.
_LOOSER_MEANINGS = {"int": Integral, "float": Real, "bool": Hashable, "Iterable": Collection}


def explained(function: F) -> F:
    """Make `function` raise `ArgumentError` where it fails on arguments that its signature rules out.

    On a dataclass, whose constructor is generated, it stands for that constructor.
    """
    if isinstance(function, type):
        function.__init__ = explained(function.__init__)  # type: ignore[misc]
        return function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except SYMPTOMS:
            check_arguments(function, args, kwargs)
            raise

    return typing.cast(F, call)


def check_arguments(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise if the call does not bind, or if an argument of one of lstmc's own functions has the wrong type."""
    bound = check_call(function, args, kwargs)
    source = inspect.unwrap(function)
    if not (inspect.isfunction(source) and source.__module__.startswith("lstmc.")):
        return  # a user's annotations describe arrays, and the function is given traced values
    for name, given in bound.arguments.items():
        parameter = bound.signature.parameters[name]
        listed = given.values() if parameter.kind is parameter.VAR_KEYWORD else given
        for value in listed if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) else [given]:
            if cause := _mismatch(value, parameter.annotation, source.__globals__):
                raise ArgumentError(
                    f"the argument {name!r} of {function_name(function)} has the wrong type: {cause}"
                ) from None


def _mismatch(value: Any, annotation: Any, namespace: dict[str, Any]) -> str:
    """Say why `value` does not fit. The answer is empty if it fits, or if the annotation cannot be evaluated."""
    import typeguard  # slow to import, and needed only after a failure

    if not isinstance(annotation, str):
        return ""
    meanings = _LOOSER_MEANINGS | {"Dim": namespace.get("Dim", int) | Integral | str}
    try:
        wanted = typing.get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), namespace, meanings)["it"]
    except (NameError, TypeError):
        return ""
    causes = []
    for form in (value, value.tolist()) if hasattr(type(value), "tolist") else (value,):
        try:
            typeguard.check_type(form, wanted, collection_check_strategy=typeguard.CollectionCheckStrategy.ALL_ITEMS)
        except typeguard.TypeCheckError as error:
            causes.append(str(error))
        else:
            return ""
    # After its first line, typeguard's message has one for each member of a union.
    cause, members = causes[0].partition(":\n")[0], re.findall(r"(?m)^  (\S.*?): ", causes[0])
    cause = cause.replace("did not match any element in the union", f"is none of {', '.join(members)}")
    return re.sub(r"\b(lstmc|numbers|collections)(\.[a-z_]+)*\.", "", cause)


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


def checked_integer(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise Error(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def check_tolerances(rtol: object, atol: object) -> None:
    for name, given in (("rtol", rtol), ("atol", atol)):
        if given is not None and not (isinstance(given, Real) and float(given) >= 0):
            raise Error(f"{name} must be a number of at least 0, not {given!r}")


def require_functions(**given: object) -> None:
    """For functions that are called only later, or never, so that a wrong one would fail far from its cause."""
    for name, function in given.items():
        if not callable(function):
            raise Error(f"the argument {name!r} must be a function, not {type(function).__name__}")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def function_name(function: Any) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    return function.__qualname__.split(".")[-2] if name in ("__init__", "__call__") else name


def comma_separated(given: Any) -> list[Any]:
    """Returns one item for each of `"a,b"`, of `["a,b", c]`, or of a lone object."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    parts = (map(str.strip, item.split(",")) if isinstance(item, str) else [item] for item in items)
    return [part for group in parts for part in group if not isinstance(part, str) or part]
