"""What a function's bytecode reads from outside it, as access paths such as `config.sizes["hidden"]`."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType
from typing import Any, Literal, TypeAlias

Step: TypeAlias = tuple[Literal["attribute", "item"], Any]

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


@dataclass(frozen=True)
class Path:
    """A variable, and the attributes and constant subscripts that follow it. Anything may be done with the result."""

    scope: Literal["global", "local", "import"]
    name: str
    steps: tuple[Step, ...] = ()


@dataclass(frozen=True)
class CodeReads:
    paths: frozenset[Path]
    names: frozenset[str]  # the attributes that it loads from any object, and its strings, which `getattr` may take


@functools.lru_cache(maxsize=4096)
def reads(code: CodeType) -> CodeReads:
    """The reads of `code` and of the functions that are defined in it."""
    listed = [x for x in dis.get_instructions(code) if x.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    paths = {path for place in range(len(listed)) for path in _paths_at(listed, place)}
    names = {x.argval for before, x in pairwise(listed) if x.opname in _ATTRIBUTES and before.opname != "COPY"}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            paths |= reads(constant).paths
            names |= reads(constant).names
        names |= {x for x in (constant if isinstance(constant, tuple) else [constant]) if isinstance(x, str)}
    return CodeReads(frozenset(paths), frozenset(names))


def _paths_at(listed: Sequence[dis.Instruction], place: int) -> Iterator[Path]:
    opname, name = listed[place].opname, listed[place].argval
    if opname == "IMPORT_NAME":
        yield Path("import", "." * listed[place - 2].argval + name)
    elif opname in ("LOAD_GLOBAL", "LOAD_NAME"):
        if (steps := _steps(listed, place)) is not None:
            yield Path("global", name, steps)
    elif "LOAD_FAST" in opname or (opname.endswith("DEREF") and opname.startswith("LOAD")):
        # Since Python 3.13, one instruction may name two variables.
        *earlier, last = name if isinstance(name, tuple) else [name]
        yield from (Path("local", other) for other in earlier)
        if (steps := _steps(listed, place)) is not None:
            yield Path("local", last, steps)


def _steps(listed: Sequence[dis.Instruction], start: int) -> tuple[Step, ...] | None:
    """The steps after the variable that is loaded at `start`, or None if they only lead to a write."""
    steps: list[Step] = []
    place = start + 1
    while True:
        first = listed[place]
        if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(("attribute", first.argval))
            place += 1
        elif first.opname in _CONSTANTS and _is_subscript(listed[place + 1], first.argval):
            steps.append(("item", first.argval))
            place += 2
        elif first.opname == "STORE_ATTR" or _is_updated(listed, start, place):
            return None
        elif first.opname in ("PRECALL", "CALL") and first.arg == 1 and _is_len(listed[start - 1]):
            return (*steps, ("attribute", "__len__"))
        else:
            return tuple(steps)


def _is_subscript(instruction: dis.Instruction, key: object) -> bool:
    return isinstance(key, str | int) and (instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]")


def _is_updated(listed: Sequence[dis.Instruction], start: int, place: int) -> bool:
    """Whether the value is only the target of a statement such as `n += 1`, `self.n += 1` or `counts[key] += 1`."""
    match [x.opname for x in listed[place : place + 5]]:
        case [constant, "BINARY_OP", store, *_] if constant in _CONSTANTS and store.startswith("STORE"):
            return place == start + 1 and listed[place + 2].argval == listed[start].argval
        case ["COPY", "LOAD_ATTR", constant, "BINARY_OP", "SWAP"] | [_, "COPY", "COPY", _, constant]:
            return constant in _CONSTANTS
        case [constant, "STORE_SUBSCR", *_]:
            return constant in _CONSTANTS
    return False


def _is_len(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_GLOBAL" and instruction.argval == "len"
