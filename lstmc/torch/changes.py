"""What changes in a module from call to call, such as a counter, without calling for another trace."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import optree
from torch import Tensor

_FEW_LEAVES = 16


@dataclass
class Changes:
    """What has been learnt about a module from its calls, so that fewer of them make a new kind."""

    number_types: tuple[type, ...] = (int, float)  # those that may become run-time values, or variables
    paths: set[tuple[Any, ...]] = field(default_factory=set)  # of the variables
    places_in: dict[optree.PyTreeSpec, frozenset[int]] = field(default_factory=dict)  # the same, by their places
    unread: dict[int, set[str]] = field(default_factory=dict)  # for each module, attributes that calls leave out
    has_identities: bool = False  # whether the code may ask if two tensors are one, as in `query is key`

    def compare(
        self, before: Mapping[Any, Any], after: Mapping[Any, Any], may_read: Callable[[int, str], bool]
    ) -> None:
        """Learn from the snapshots of two calls. An attribute that no code names goes if it has changed or is large."""
        changed = [path for path in after if before and before.get(path) != after[path]]
        sizes = Counter((path[1], path[3]) for path in after if path[0] == 2 == path[2] and path[3] != "training")
        large = {attribute for attribute, size in sizes.items() if size > _FEW_LEAVES}
        for index, name in large | (sizes.keys() & {path[1:4:2] for path in changed if path[0] == 2}):
            if not may_read(index, name):
                self.unread.setdefault(index, set()).add(name)
        known = [path for path in changed if path in before and before[path][0] is after[path][0]]
        self.add_variables(path for path in known if after[path][0] in self.number_types)

    def restore_read(self, may_read: Callable[[int, str], bool]) -> None:
        """Take back the attributes that are named by code which has run since they were left out."""
        self.unread = {i: {name for name in names if not may_read(i, name)} for i, names in self.unread.items()}

    def add_variables(self, paths: Iterable[tuple[Any, ...]]) -> None:
        if new := set(paths) - self.paths:
            self.paths, self.places_in = self.paths | new, {}

    def places(self, structure: optree.PyTreeSpec) -> frozenset[int]:
        if not self.paths:
            return frozenset()
        if (found := self.places_in.get(structure)) is None:
            found = frozenset(place for place, path in enumerate(structure.paths()) if path in self.paths)
            self.places_in = {structure: found} | dict(itertools.islice(self.places_in.items(), 7))
        return found


@dataclass(frozen=True)
class Deleted:
    """What `forward` has assigned to an attribute that it has deleted."""


@dataclass(frozen=True)
class StoredNumber:
    """A number that `forward` has assigned, as a tensor."""

    tensor: Tensor
