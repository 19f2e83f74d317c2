"""A JSON object from a model file. Each value is checked as it is read, and one that is never read is refused."""

from __future__ import annotations

import contextlib
import json
import reprlib
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from lstmc.errors import Error
from lstmc.ir.types import FLOAT32, Array
from lstmc.support.limits import MAX_JSON_BYTES, MAX_SIZE

T = TypeVar("T")

_REQUIRED: Any = object()
_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}
_DEEPEST = 100  # of JSON's brackets, so that no walk over them can exhaust the stack


class Settings:
    """A JSON object whose values are checked as they are read. A setting that is null counts as absent."""

    def __init__(self, content: object, what: str = "an entry") -> None:
        if not isinstance(content, dict):
            raise Error(f"{what} must be a JSON object, but is {shown(content)}")
        self.content: dict[str, Any] = content
        self._unread = dict.fromkeys(key for key, value in content.items() if value is not None)

    def __contains__(self, key: str) -> bool:
        return self.content.get(key) is not None

    def any(self, key: str, default: Any = _REQUIRED) -> Any:
        self.skip(key)
        if key not in self and default is _REQUIRED:
            raise Error(f"{key!r} is missing; save the model again")
        return self.content[key] if key in self else default

    def get(self, key: str, kind: type[T], default: Any = _REQUIRED) -> T:
        value = self.any(key, default)
        if kind is bool and value in (0, 1):
            value = bool(value)
        if type(value) is not kind:
            raise _wrong(key, value, _KINDS[kind])
        return value

    def section(self, key: str) -> Settings:
        return Settings(self.any(key), repr(key))

    def count(self, key: str, default: Any = _REQUIRED, *, least: int = 1) -> int:
        return integer(self.any(key, default), key, least)

    def integers(self, key: str, default: Any = _REQUIRED, *, least: int = 1, length: int | None = None) -> list[int]:
        """One integer stands for a list of them."""
        value = self.any(key, default)
        values = value if isinstance(value, list) else [value] * (length or 1)
        if length not in (None, len(values)):
            raise _wrong(key, value, f"{length} integers")
        return [integer(item, key, least) for item in values]

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        if type(value := self.any(key, default)) not in (int, float):
            raise _wrong(key, value, "one number")
        return float(numbers(value, repr(key), np.float64))

    def choice(self, key: str, options: Collection[T], default: Any = _REQUIRED) -> T:
        value = self.any(key, default)
        for option in options:
            if option == value:
                return option
        raise Error(f"{key}={shown(value)} is not supported; lstmc takes {', '.join(map(repr, options))}")

    def only(self, **supported: object) -> None:
        """Settings that must have these values, if they are present."""
        for key, value in supported.items():
            self.choice(key, [value], value)

    def skip(self, *keys: str) -> None:
        """Settings that have no bearing on the results."""
        for key in keys:
            self._unread.pop(key, None)

    def finish(self) -> None:
        for key in self._unread:
            raise Error(f"the setting {key}={shown(self.content[key])} is not supported; save the model without it")


def parse_json(text: bytes | str, what: str) -> Settings:
    if len(text) > MAX_JSON_BYTES:
        raise Error(f"{what} is over the limit of {MAX_JSON_BYTES >> 20} MiB of JSON")
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise Error(f"{what} is truncated or is not JSON ({error}); copy or save it again") from None
    level = [content]
    for _ in range(_DEEPEST):
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise Error(f"{what} nests deeper than the limit of {_DEEPEST} brackets")
    return Settings(content, what)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise Error(f"the key {key!r} appears twice in one object; remove one")
        content[key] = value
    return content


def integer(value: object, key: str, least: int) -> int:
    """JSON has one kind of number, so some writers spell 8 as 8.0."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= MAX_SIZE or value % 1:
        raise _wrong(key, value, f"an integer from {least} to {MAX_SIZE}")
    return int(value)


def numbers(value: object, what: str, dtype: Any = FLOAT32) -> Array:
    """Nested lists as an array. NumPy alone would take "1" and true for numbers."""
    with contextlib.suppress(ValueError, OverflowError, RuntimeError), np.errstate(over="ignore"):
        items = np.array(value, object)
        if set(map(type, items.flat)) <= {int, float} and np.isfinite(array := items.astype(dtype)).all():
            return array
    raise Error(f"{what} must hold finite numbers, in rows of equal length, but is {shown(value)}")


def shown(value: object) -> str:
    return reprlib.repr(value)


def _wrong(key: str, value: object, wanted: str) -> Error:
    return Error(f"{key!r} must be {wanted}, but is {shown(value)}")
