"""The differences between two printed modules.

The printer numbers values, so one new node would change every later line. Lines are therefore paired with those numbers
left out, and the second text takes the names of the first.
"""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

_STRING = r'"(?:[^"\\]|\\.)*"'
_NAME_OR_STRING = re.compile(rf"(%(?:[\w.]+|{_STRING}))(:?)|{_STRING}")

# Beyond this, the commonest lines are not used as anchors, which keeps the matching from being quadratic.
_MOST_LINES_MATCHED_IN_FULL = 2000
_CONTEXT = 2  # lines on each side of a change


def differences(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """The hunks of a unified diff. `new` should come from `renamed_like`."""
    return list(difflib.unified_diff(old, new, n=_CONTEXT, lineterm=""))[2:]


def hunks(old: Sequence[str], new: Sequence[str]) -> Iterable[Sequence[tuple[str, int, int, int, int]]]:
    """The same hunks as positions, in the form of difflib's opcodes."""
    return difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT)


def renamed_like(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """The lines of `new`, in which each value that `old` has too is named as it is there."""
    functions = {lines[0].partition("(")[0]: lines for lines in _functions(old)}
    return [x for lines in _functions(new) for x in _renamed(functions.get(lines[0].partition("(")[0], []), lines)]


def _functions(lines: Sequence[str]) -> Iterator[Sequence[str]]:
    """Each has names of its own. The header comes first."""
    starts = [index for index, line in enumerate(lines) if not index or line.startswith("func ")]
    return (lines[start:stop] for start, stop in itertools.pairwise([*starts, len(lines)]))


def _renamed(old: Sequence[str], new: Sequence[str]) -> list[str]:
    is_long = len(new) > _MOST_LINES_MATCHED_IN_FULL
    matcher = difflib.SequenceMatcher(None, _nameless(old), _nameless(new), autojunk=is_long)
    names: dict[str, str] = {}
    for first, second, length in matcher.get_matching_blocks():
        for before, after in zip(old[first : first + length], new[second : second + length], strict=True):
            names.update(zip(_defined(after), _defined(before), strict=True))
    if "func @main(" in new[0]:  # the names of inputs are part of the interface
        header = new[: 1 + next(index for index, line in enumerate(new) if line.endswith("{"))]
        inputs = {name for line in header for name in _defined(line)}
        names = {name: other for name, other in names.items() if other not in inputs} | {x: x for x in inputs}
    kept = set(names.values())
    taken = {name for line in (*old, *new) for name in _defined(line)}
    numbers = (f"%{number}" for number in itertools.count() if f"%{number}" not in taken)
    for name in (name for line in new for name in _defined(line) if name not in names):
        names[name] = next(numbers) if name in kept else name
    return [_NAME_OR_STRING.sub(lambda x: names[x[1]] + x[2] if x[1] else x[0], line) for line in new]


def _nameless(lines: Sequence[str]) -> list[str]:
    """Without the numbers that the printer gives. A hint stays, so that no value takes the name of another."""
    return [_NAME_OR_STRING.sub(lambda x: x[1].rstrip("0123456789.") + x[2] if x[1] else x[0], line) for line in lines]


def _defined(line: str) -> list[str]:
    """A node's results, which come before its equals sign, and parameters, which have a colon."""
    is_node = line.lstrip().startswith("%")
    equals = _NAME_OR_STRING.sub(lambda x: "_" * len(x[0]), line).find(" = ") if is_node else -1
    return [x[1] for x in _NAME_OR_STRING.finditer(line) if x[1] and (x[2] or x.start() < equals)]
