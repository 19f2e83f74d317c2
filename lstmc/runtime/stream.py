"""Successive calls to a model, with state kept between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.ir.calling.pacing import Pacing
from lstmc.ir.calling.signature import shape_at
from lstmc.ir.types import Array, shape_text
from lstmc.runtime.executable import Executable
from lstmc.runtime.executor import within_memory
from lstmc.runtime.states import StateKeeper
from lstmc.support.arguments import explained
from lstmc.support.names import calls_symbol


class Stream(StateKeeper):
    """Made by `Model.stream`. Streams share their model's code and weights; each belongs to one thread at a time.

    State arrays are replaced after a call succeeds and never written to, so a failure leaves them alone.
    """

    def __init__(
        self,
        executable: Executable,
        repeated: Callable[[], Executable],
        carry: Mapping[str, str],
        initial: Mapping[str, Any] | None,
        remake: Callable[..., Stream],
        pacing: Pacing | None,
    ) -> None:
        """`repeated` gives the executable of `run_many`."""
        super().__init__(executable.signature, carry, remake, pacing)
        self._executable, self._repeated, self._outputs = executable, repeated, executable.outline.outputs
        self._going_on = {self._end: np.array(False)} if self._end else {}
        self._shortcut, self._fed_names = executable.executor.shortcut(), frozenset(self._fed.inputs)
        inputs = self._signature.inputs
        self._keeps_shape = all(inputs[name] == self._outputs[source] for name, source in carry.items())
        self._latest_sizes: tuple[object, dict[str, int]] = None, {}  # the shapes of a call, and what they gave
        self._initial = self._checked_state({} if initial is None else initial)
        self.reset()

    @property
    def state(self) -> dict[str, Array]:
        """A copy, by input name. A state of unknown size is absent until the first call gives it one."""
        return {name: self._state[name].copy() for name in self._carry if name in self._state}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        self._state = self._checked_state(state)

    def reset(self) -> None:
        """Go back to the initial state."""
        self._state, self._latest = self._initial, {}

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """One call. It takes the inputs, and gives the outputs, that are not carried.

        With `along`, it takes a block of any length, and gives as much of each output as is ready.
        """
        if self._keeps_shape and type(inputs) is dict and inputs.keys() == self._fed_names:
            arrays = inputs | self._state
            outputs = self._shortcut(arrays | self._going_on if self._end else arrays)
            if outputs is not None:
                self._latest = arrays
                return self._advance(outputs)
        return self._run_checked(inputs, self._going_on)

    @explained
    def flush(self, inputs: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """Ends the sequence, gives the rest of each output, and resets the stream.

        Inputs with no time axis are those of the last call, unless `inputs` gives them.
        """
        outputs = {}
        if self._pacing:
            last = self._last_block(self._pacing, inputs or {})
            outputs = self._run_checked(last, dict.fromkeys(self._going_on, np.array(True)))
        self.reset()
        return outputs

    @within_memory()
    def _run_checked(self, inputs: Mapping[str, Any], end: dict[str, Array]) -> dict[str, Array]:
        arrays = self._fed_arrays(inputs)
        state, sizes = self._state_and_sizes({name: array.shape for name, array in arrays.items()})
        if (outputs := self._shortcut(every := arrays | state | end)) is None:
            outputs = self._executable.executor.execute(every, sizes)
        self._latest = arrays
        return self._advance(outputs)

    def _last_block(self, pacing: Pacing, given: Mapping[str, Any]) -> dict[str, Any]:
        timeless = {name: x for name, x in self._latest.items() if name in self._fed.inputs.keys() - pacing.inputs}
        sizes = self._sizes_of({**self._latest, **self._state})
        return pacing.last_block(self._fed.inputs, sizes, {**timeless, **given})

    @explained
    @within_memory()
    def run_many(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """As many calls as the leading axis of every input counts. If one fails, none has any effect.

        Where the calls give different lengths of an output, it is a list with an array for each call.
        """
        arrays = self._fed_arrays(inputs)
        if not arrays:
            raise Error("every input is carried, so nothing counts the calls for run_many; use run")
        for name, array in arrays.items():
            if array.ndim != (tensor := self._fed.inputs[name]).rank + 1:
                raise Error(
                    f"input {name!r} has shape {shape_text(array.shape)}, but run_many takes "
                    f"{shape_text(('calls', *tensor.shape))}"
                )
        counts = {name: len(array) for name, array in arrays.items()}
        if len(set(counts.values())) > 1:
            raise Error(f"the leading axes count the calls and must agree, but they are {counts}")
        state, sizes = self._state_and_sizes({name: array.shape[1:] for name, array in arrays.items()})
        repeated = self._repeated()
        if (calls := max(counts.values())) == 0:
            hidden = {*self._carry.values(), *(self._pacing.counts.values() if self._pacing else ())}
            kept = {name: tensor for name, tensor in self._outputs.items() if name not in hidden}
            return {name: np.empty((0, *shape_at(t, sizes)), t.dtype) for name, t in kept.items()}
        going_on = dict.fromkeys(self._going_on, np.zeros(calls, bool))
        counted = sizes | {calls_symbol(self._executable.outline.symbols): calls}
        outputs = repeated.shortcut(every := arrays | state | going_on) or repeated.executor.execute(every, counted)
        self._latest = {name: array[-1, ...] for name, array in arrays.items()}
        return self._advance(outputs, Pacing.keep_ready_in_each)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, here or in another process, goes on from the same state independently."""
        latest = self._last_block(self._pacing, {}) if self._pacing and self._latest else {}
        return partial(self._remake, carry=self._carry, initial=self._initial), (), (self._state, latest)

    def __setstate__(self, saved: Mapping[str, Any] | tuple[Mapping[str, Any], dict[str, Array]]) -> None:
        """The pickles of earlier releases hold only the state."""
        state, self._latest = saved if isinstance(saved, tuple) else (saved, {})
        self._state = self._checked_state(state)

    def _state_and_sizes(self, shapes: dict[str, tuple[int, ...]]) -> tuple[dict[str, Array], dict[str, int]]:
        """For a call on inputs of these shapes."""
        if len(state := self._state) < len(self._carry):
            self._require_all(state := self._with_zeros(state, self._sizes_of(state, shapes)))
        shapes |= {name: array.shape for name, array in state.items()}
        if shapes != self._latest_sizes[0]:
            self._latest_sizes = shapes, self._checked_sizes(shapes)
        return state, self._latest_sizes[1]

    def _checked_sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        sizes = self._signature.bind_shapes({**shapes, **dict.fromkeys(self._going_on, ())})
        for name, source in self._carry.items():
            if (result := shape_at(self._outputs[source], sizes)) != shapes[name]:
                raise Error(
                    f"the output {source!r} would have shape {shape_text(result)}, but it feeds {name!r}, "
                    f"which has {shape_text(shapes[name])}; a stream's state must keep its shape"
                )
        return sizes

    def _advance(
        self, outputs: dict[str, Array], cut: Callable[..., dict[str, Array]] = Pacing.keep_ready
    ) -> dict[str, Array]:
        state = {}
        for name, source in self._carry.items():  # a comprehension would add a call to each block of a few samples
            state[name] = outputs.pop(source)
        self._state = state
        return cut(self._pacing, outputs) if self._end else outputs

    @within_memory("use a smaller state")
    def _checked_state(self, state: Mapping[str, Any]) -> dict[str, Array]:
        arrays = {name: array.copy() for name, array in self._state_arrays(state).items()}
        return self._with_zeros(arrays, self._sizes_of(arrays))
