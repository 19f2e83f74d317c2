"""What a model needs from a backend, and the interpreter in that role."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import ContextDecorator
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from lstmc.errors import Error
from lstmc.ir.types import Array

if TYPE_CHECKING:
    from lstmc.ir import Module
    from lstmc.passes.batching.pooling import Pooling

Shortcut = Callable[[Any], dict[str, Array] | None]


class within_memory(ContextDecorator):  # a generator would cost each call a microsecond more
    def __init__(self, remedy: str = "pass the inputs in smaller pieces") -> None:
        self._remedy = remedy

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, MemoryError):
            raise Error(f"there is not enough memory{f' ({error})' if str(error) else ''}; {self._remedy}") from None


class Executor(Protocol):
    def execute(
        self, inputs: Mapping[str, Array], sizes: Mapping[str, int], carried: Collection[str] = ()
    ) -> dict[str, Array]:
        """One call on checked inputs. `carried` names the outputs that a stream will feed back."""

    def shortcut(self, carried: Collection[str] = ()) -> Shortcut:
        """A quick way to make one call. It gives None, having changed nothing, if anything is amiss."""


class InterpretingExecutor:
    def __init__(self, module: Module, pooling: Pooling | None = None) -> None:
        from lstmc.ir.calling.evaluate import Evaluator

        self._module, self._pooling, self._evaluator = module, pooling, Evaluator
        types = (result.type for node in module.walk() for result in node.results)
        symbolic = dict.fromkeys(tensor for tensor in types if not tensor.is_static)
        self._symbolic_types = [x for x in symbolic if module.found.keys().isdisjoint(x.symbols)]

    def execute(
        self, inputs: Mapping[str, Array], sizes: Mapping[str, int], carried: Collection[str] = ()
    ) -> dict[str, Array]:
        module, evaluator = self._module, self._evaluator(sizes, carried, constraints=self._module.constraints)
        for tensor in self._symbolic_types:
            evaluator.shape(tensor)  # refuses a size over the limit before anything is allocated
        results = evaluator.function(module.main, [inputs[name] for name in module.inputs])
        outputs = {name: np.array(x, order="C") for name, x in zip(module.output_names, results, strict=True)}
        if self._pooling:
            for name, source in self._pooling.carry.items():
                inputs[name][inputs[self._pooling.rows]] = outputs.pop(source)
        return outputs

    def shortcut(self, carried: Collection[str] = ()) -> Shortcut:
        return lambda inputs: None
