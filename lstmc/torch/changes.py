"""What changes in a module from call to call, such as a counter, without calling for another trace."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import optree
from torch import Tensor

from lstmc.torch.origins import current_line

_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "and", "or", "pow")
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "bool", "truediv", "rtruediv", "hash", "float")


@dataclass
class Changes:
    """What has been seen to change from call to call, and need not make a new kind of call."""

    paths: set[tuple[Any, ...]] = field(default_factory=set)  # of the integers that are run-time values, or variables
    places_in: dict[optree.PyTreeSpec, frozenset[int]] = field(default_factory=dict)  # the same, by their places
    unread: dict[int, set[str]] = field(default_factory=dict)  # for each module, attributes that no code names

    def compare(
        self, before: Mapping[Any, Any] | None, after: Mapping[Any, Any], reader: Callable[[], Callable[..., bool]]
    ) -> None:
        """Learn from the snapshots of two calls. `reader()` tells which attributes of which modules may be read."""
        changed = [path for path in after if before is not None and before.get(path) != after[path]]
        attributes = {(path[1], path[3]) for path in changed if path[0] == 2 == path[2] and path[3] != "training"}
        may_read = reader() if attributes else None
        for index, name in attributes:
            if may_read and not may_read(index, name):
                self.unread.setdefault(index, set()).add(name)
        known = [path for path in changed if before and path in before and before[path][0] is after[path][0]]
        self.add_variables(path for path in known if after[path][0] is int)

    def add_variables(self, paths: Iterable[tuple[Any, ...]]) -> bool:
        """Whether any of them is new."""
        if new := set(paths) - self.paths:
            self.paths, self.places_in = self.paths | new, {}
        return bool(new)

    def places(self, structure: optree.PyTreeSpec) -> frozenset[int]:
        if not self.paths:
            return frozenset()
        if (found := self.places_in.get(structure)) is None:
            found = frozenset(place for place, path in enumerate(structure.paths()) if path in self.paths)
            self.places_in = {structure: found} | dict(itertools.islice(self.places_in.items(), 7))
        return found


@dataclass(frozen=True)
class StoredNumber:
    """A number that `forward` has assigned, as a tensor."""

    tensor: Tensor


class WatchedInt(int):
    """An integer that is told from an equal one, so an assignment shows, and that notes what is asked about it."""

    log: set[Hashable]

    def __new__(cls, value: int, log: set[Hashable]) -> Self:
        watched = super().__new__(cls, value)
        watched.log = log
        return watched

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _watching(name: str) -> Callable[..., Any]:
    def method(self: WatchedInt, *others: Any) -> Any:
        result = getattr(int, f"__{name}__")(self, *others)
        if name not in _TESTS and type(result) is int:
            return WatchedInt(result, self.log)
        self.log.add((current_line(), name, *(int(x) for x in (self, *others) if isinstance(x, int))))
        return result

    return method


for _name in (*_TESTS, *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(WatchedInt, f"__{_name}__", _watching(_name))
