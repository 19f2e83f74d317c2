"""Many independent streams on one model, any of which one call can step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from lstmc.errors import Error
from lstmc.ir.calling.pacing import Pacing
from lstmc.ir.calling.signature import to_numpy
from lstmc.ir.types import INT64, Array, is_integer, shape_text
from lstmc.runtime.executable import Executable
from lstmc.runtime.executor import within_memory
from lstmc.runtime.states import StateKeeper
from lstmc.support.arguments import explained
from lstmc.support.concurrency import cached_property
from lstmc.support.limits import MAX_SIZE

Rows: TypeAlias = Sequence[int] | Array | int | None


class Pool(StateKeeper):
    """Made by `Model.pool`. Pools share their model's code and weights; each belongs to one thread at a time.

    Where a method takes `rows`, that lists distinct rows in any order. None means all, and one integer that row.
    """

    def __init__(
        self,
        executable: Executable,
        carry: Mapping[str, str],
        size: int,
        initial: Mapping[str, Any] | None,
        remake: Callable[..., Pool],
        pacing: Pacing | None,
    ) -> None:
        """`executable` comes from `passes.batching.pooling`."""
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or not 0 <= size <= MAX_SIZE:
            raise Error(f"a pool's size is its number of streams, from 0 to {MAX_SIZE}, not {size!r}")
        self._executable, self._size, self._rows = executable, int(size), next(iter(executable.outline.inputs))
        super().__init__(executable.signature, carry, remake, pacing, self._rows)
        given = self._state_arrays({} if initial is None else initial)
        self._initial = {name: array.copy() for name, array in given.items()}
        self._tables: dict[str, Array] = {}  # the states, which calls change in place
        self.reset()

    @property
    def size(self) -> int:
        return self._size

    @property
    def state(self) -> dict[str, Array]:
        """A copy, by input name, with a leading axis of `size`. One of unknown size is absent until a call gives it."""
        return self.get_state()

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        self.set_state(state)

    @explained
    def run(self, inputs: Mapping[str, Any], rows: Rows = None) -> dict[str, Array]:
        """One call for each of `rows`. Each input and output has a leading axis with an entry for each, in order.

        Where the rows give different lengths of an output, it is a list with an array for each.
        """
        return self._step(inputs, self._checked_rows(rows), has_ended=False)

    @explained
    def flush(self, rows: Rows = None, inputs: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """Ends the sequences of `rows`, gives the rest of each output as `run` does, and resets those rows.

        `inputs` has any that have no time axis.
        """
        chosen, outputs = self._checked_rows(rows), {}
        if self._pacing:
            sizes = self._sizes_of({**self._latest, **self._tables}) | self._sizes_of({self._rows: chosen})
            last = self._pacing.last_block(self._fed.inputs, sizes, inputs or {})
            outputs = self._step(last, chosen, has_ended=True)
        self.reset(rows)
        return outputs

    def _step(self, inputs: Mapping[str, Any], chosen: Array, has_ended: bool) -> dict[str, Array]:
        tables = self._tables
        if type(inputs) is not dict or inputs.keys() != self._fed.inputs.keys() or len(tables) < len(self._carry):
            inputs, tables = self._prepared(inputs)
        arrays = {self._rows: chosen, **inputs, **tables}
        if self._end:
            arrays[self._end] = np.full(len(chosen), has_ended)
        outputs = self._executable.run(arrays)
        if len(chosen):
            self._tables, self._latest = tables, arrays
        return self._pacing.keep_ready_in_each(outputs) if self._pacing and self._end else outputs

    @explained
    @within_memory("use a smaller pool")
    def reset(self, rows: Rows = None) -> None:
        """Put `rows` back in the initial state."""
        chosen = self._checked_rows(rows)
        initial = {}
        for name, array in self._initial.items():
            is_shared = array.ndim < self._signature.inputs[name].rank
            if not is_shared:
                self._check_count(name, array, self._size)
            initial[name] = np.broadcast_to(array, (len(chosen), *array.shape)) if is_shared else array[chosen]
        self.set_state(initial, rows if rows is None else chosen)

    @explained
    @within_memory("read fewer rows")
    def get_state(self, rows: Rows = None) -> dict[str, Array]:
        """As `state`, with one entry for each of `rows`."""
        chosen = self._checked_rows(rows)
        return {name: self._tables[name][chosen] for name in self._carry if name in self._tables}

    @explained
    @within_memory("use a smaller pool")
    def set_state(self, state: Mapping[str, Any], rows: Rows = None) -> None:
        """Restore what `get_state` gave, here or in another pool. A part that is left out becomes zero."""
        chosen, arrays = self._checked_rows(rows), self._state_arrays(state)
        for name, array in arrays.items():
            self._check_count(name, array, len(chosen))
        kept = {} if rows is None else self._tables
        for name in arrays.keys() & kept.keys():
            if arrays[name].shape[1:] != kept[name].shape[1:]:
                raise Error(
                    f"a row of state {name!r} has shape {shape_text(arrays[name].shape[1:])}, but the pool's rows have "
                    f"{shape_text(kept[name].shape[1:])}; only a state for the whole pool can change that"
                )
        self._latest = {} if rows is None else self._latest
        if len(kept) < len(self._carry):
            self._tables = self._completed(kept, {name: (self._size, *x.shape[1:]) for name, x in arrays.items()})
        for name, table in self._tables.items():
            if name in arrays or name in kept:
                table[chosen] = arrays.get(name, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, here or in another process, goes on from the same states independently."""
        latest = {name: x for name, x in self._latest.items() if name in self._fed.inputs and self._pacing}
        return partial(self._remake, self._size, carry=self._carry, initial=self._initial), (), (self._tables, latest)

    def __setstate__(self, saved: Mapping[str, Any] | tuple[Mapping[str, Any], Mapping[str, Any]]) -> None:
        """The pickles of earlier releases hold only the states."""
        state, latest = saved if isinstance(saved, tuple) else (saved, {})
        self.set_state(state)
        self._latest = latest

    def __repr__(self) -> str:
        return f"<Pool of {self._size} streams>"

    @cached_property
    def _all_rows(self) -> Array:
        return np.arange(self._size, dtype=INT64)

    def _checked_rows(self, rows: Rows) -> Array:
        if rows is None:
            return self._all_rows
        array = np.atleast_1d(rows if type(rows) is np.ndarray else to_numpy(rows, "rows"))
        if array.ndim != 1 or (array.size and not is_integer(array.dtype)):
            found = "a mask; pass np.flatnonzero(mask)" if array.dtype == bool else f"{rows!r:.80}"
            raise Error(f"rows must be a list of row numbers, not {found}")
        listed = array.tolist()
        for extreme in (min(listed), max(listed)) if listed else ():
            if not 0 <= extreme < self._size:
                raise Error(f"there is no row {extreme} in a pool of {self._size}; rows count from 0")
        if len(set(listed)) < len(listed):
            raise Error(f"row {np.bincount(listed).argmax()} is listed more than once; use another call for it")
        return array.astype(INT64)

    @within_memory("use a smaller pool")
    def _prepared(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, Array]]:
        """The inputs as arrays, and the states with zeros for those to which the inputs first give a size."""
        arrays = self._fed_arrays(inputs)
        tables = self._completed(self._tables, {name: array.shape for name, array in arrays.items()})
        self._require_all(tables, first_axis=1)
        return arrays, tables

    def _check_count(self, name: str, array: Array, count: int) -> None:
        wanted = (count, *self._signature.inputs[name].shape[1:])
        if array.ndim != len(wanted) or len(array) != count:
            raise Error(
                f"state {name!r} has shape {shape_text(array.shape)}, but needs one entry for each row: "
                f"{shape_text(wanted)}"
            )

    def _completed(self, tables: dict[str, Array], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
        """`tables`, with zeros for each absent one whose size follows from theirs and from `shapes`."""
        rows = {str(self._signature.inputs[name].shape[0]): self._size for name in self._carry}
        completed = self._with_zeros(tables, self._sizes_of(tables, shapes) | rows)
        for name in (self._carry.keys() & shapes.keys()) - completed.keys():
            completed[name] = np.zeros(shapes[name], self._signature.inputs[name].dtype)
        return completed
