"""What changes in a module from call to call, such as a counter, without calling for another trace."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import optree
from torch import Tensor

_FEW_LEAVES = 16


@dataclass
class Changes:
    """What has been learnt about a module from its calls, so that fewer of them make a new kind."""

    number_types: tuple[type, ...] = (int, float)  # those that may become run-time values, or variables
    paths: frozenset[tuple[Any, ...]] = frozenset()  # of the variables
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
        self.paths |= {path for path in known if after[path][0] in self.number_types}

    def restore_read(self, may_read: Callable[[int, str], bool]) -> None:
        """Take back the attributes that are named by code which has run since they were left out."""
        self.unread = {i: {name for name in names if not may_read(i, name)} for i, names in self.unread.items()}

    def places(self, structure: optree.PyTreeSpec) -> list[int]:
        """Those of the variables, among the leaves of a call."""
        return _places(structure, self.paths) if self.paths else []


@functools.lru_cache(maxsize=1024)
def _places(structure: optree.PyTreeSpec, paths: frozenset[tuple[Any, ...]]) -> list[int]:
    return [place for place, path in enumerate(structure.paths()) if path in paths]


@dataclass(frozen=True)
class Deleted:
    """What `forward` has assigned to an attribute that it has deleted."""


@dataclass(frozen=True)
class StoredNumber:
    """A number that `forward` has assigned, as a tensor."""

    tensor: Tensor
