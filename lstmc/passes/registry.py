"""Passes by name, and the text that selects them: `dce`, or `mixed-precision=float16:accumulate=float16`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from lstmc.errors import Error, suggestion
from lstmc.ir.module import Module
from lstmc.support.arguments import check_tolerances, comma_separated, explained

Pass: TypeAlias = Callable[[Module], Module]
PassList: TypeAlias = str | Pass | Iterable[str | Pass]

_F = TypeVar("_F", bound=Callable[..., Module])
_NAME = re.compile(r"[A-Za-z][\w.-]*")
_PLACES = ("before", "after")
_FLAGS = {"true": True, "false": False}

PASSES: dict[str, Callable[..., Module]] = {}
BUILT_IN: set[str] = set()  # `lstmc.passes` fills it, once it has imported them all
_TOLERANCES: dict[str, tuple[float | None, float | None]] = {}


@dataclass(frozen=True)
class NamedPass:
    name: str
    function: Pass
    rtol: float | None = None
    atol: float | None = None

    def __call__(self, module: Module) -> Module:
        return self.function(module)


@explained
def register(name: str, *, rtol: float | None = None, atol: float | None = None) -> Callable[[_F], _F]:
    """Decorate a function from module to module, so that pass lists can name it.

    In a list, `name=a:key=b` calls it as `function(module, "a", key="b")`; `true` and `false` become
    bools. Registering a name again replaces the earlier pass, unless that one is built in.
    A pass that approximates gives `rtol` and `atol`, which `verify` then allows it, and it alone.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Error(f'{name!r} cannot name a pass; write @register("my-pass"), with letters, digits and dashes')
    check_tolerances(rtol, atol)

    def decorate(function: _F) -> _F:
        if not callable(function):
            raise Error(f"the pass {name!r} must be a function from module to module, not {type(function).__name__}")
        if name in BUILT_IN:
            raise Error(f"{name!r} is a built-in pass; choose another name")
        PASSES[name], _TOLERANCES[name] = function, (rtol, atol)
        return function

    return decorate


def is_place(item: object) -> bool:
    """Whether it is no pass, but says where in the compiler's pipeline those after it go."""
    return isinstance(item, str) and (name := item.partition("=")[0].strip()) in _PLACES and name not in PASSES


def resolve(passes: PassList) -> list[NamedPass]:
    """Look up a whole list first, so that a mistake in it is found before any pass runs."""
    resolved: list[NamedPass] = []
    for item in comma_separated(passes):
        if is_place(item):
            raise Error(f"{item!r} is a place in the compiler's pipeline, which does not run here; leave it out")
        if isinstance(item, str):
            resolved.append(_from_text(item))
        elif isinstance(item, NamedPass):
            resolved.append(item)
        elif callable(item):
            name = next((name for name, function in PASSES.items() if function is item), "")
            resolved.append(NamedPass(name or getattr(item, "__name__", repr(item)), item, *_TOLERANCES.get(name, ())))
        else:
            raise Error(f"a pass is a name or a function from module to module, not {item!r}")
    return resolved


def _from_text(text: str) -> NamedPass:
    head, *options = text.split(":")
    name, has_argument, argument = (part.strip() for part in head.partition("="))
    if name not in PASSES:
        raise Error(f"there is no pass {name!r}{suggestion(name, PASSES)}; the passes are {', '.join(sorted(PASSES))}")
    function, arguments = PASSES[name], [argument] if has_argument else []
    settings = (map(str.strip, option.partition("=")) for option in options)
    keywords = {key: _FLAGS.get(value.lower(), value) for key, _, value in settings}
    try:
        inspect.signature(function).bind(None, *arguments, **keywords)
    except TypeError as error:
        raise Error(f"the pass {name!r} cannot be run as {text!r}: {error}") from None
    return NamedPass(text, lambda module: function(module, *arguments, **keywords), *_TOLERANCES.get(name, ()))
