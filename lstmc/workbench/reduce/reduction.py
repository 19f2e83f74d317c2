"""Makes an example of a fault as small as it can be, by trying edits until none is left that keeps the fault."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable

from lstmc.errors import Error
from lstmc.ir.structure import attrs_key
from lstmc.workbench.reduce import cutting, shrinking
from lstmc.workbench.reduce.example import Example

# The strategies that gain most for each try come first. A phase runs only when the earlier ones make no progress.
_PHASES = (
    (
        shrinking.shrink_symbols,
        shrinking.fix_symbols,
        cutting.keep_a_chunk,
        cutting.extract_bodies,
        cutting.drop_outputs,
    ),
    (cutting.drop_a_chunk, shrinking.shrink_sizes),
    (cutting.bypass_values,),
    (shrinking.simplify_numbers,),
)


def reduced(example: Example, fails: Callable[[Example], object]) -> Example:
    """Every example that `fails` sees is well typed, and runs in the interpreter."""
    tried: set[Hashable] = set()

    def improved(edit: cutting.Edit) -> Example | None:
        with contextlib.suppress(Error):
            candidate = edit()
            key = candidate.module, attrs_key(candidate.inputs)
            if key not in tried:
                tried.add(key)
                if candidate.cost < example.cost and fails(candidate):
                    return candidate
        return None

    phase = 0
    while phase < len(_PHASES):
        start = example
        for strategy in _PHASES[phase]:
            edits, position = list(strategy(example)), 0
            while position < len(edits):
                if smaller := improved(edits[position]):
                    # Those before this one have just failed. They get their next chance in the next round.
                    example, count, edits = smaller, len(edits), list(strategy(smaller))
                    position = position if 3 * len(edits) > 2 * count else 0
                else:
                    position += 1
        phase = phase + 1 if example is start else 0
    return example
