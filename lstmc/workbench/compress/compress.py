"""`lstmc.compress`: the quickest model that stays within an error budget on the user's own data."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from lstmc.compiler.compilation import compile_cached
from lstmc.compiler.loading import load
from lstmc.compiler.options import Options
from lstmc.errors import CheckError, Error
from lstmc.ir import Module
from lstmc.ir.types import FLOAT64, Array, shape_text
from lstmc.runtime.carry import checked_carry
from lstmc.runtime.model import Model
from lstmc.support.arguments import explained
from lstmc.workbench.bench.work import weights
from lstmc.workbench.compress.formats import Formats
from lstmc.workbench.compress.search import Search, Types
from lstmc.workbench.recordings import play
from lstmc.workbench.verify.comparison import absolute_errors

Sample: TypeAlias = Mapping[str, Any]
_Outputs: TypeAlias = list[dict[str, Array]]

# Other data of the same kind gives errors up to about twice those on the samples, which get only this share of `atol`.
_MARGIN = 0.5

# The shares of that which the search may use. The later ones are for when the finished model, which rounds differently
# from the one that is searched, turns out to miss it.
_SHARES = (1, 0.85, 0.7, 0.5, 0.25)

_SHUFFLES, _REORDERED_MARGIN = 4, 0.7

# int16 in the place of float16 adds only its scales.
_MOST_GROWTH = 1.1

_DEFAULT_OPTIONS = Options()


@dataclass(frozen=True)
class Choice:
    """`error` is the model's when only these weights change."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    bytes_before: int
    bytes: int
    error: float


@dataclass(frozen=True)
class Compression:
    """`unchanged` is the reason why `module` is the original, or empty."""

    module: Module
    choices: list[Choice]
    bytes_before: int
    bytes: int
    error: float
    atol: float
    unchanged: str = ""

    def __str__(self) -> str:
        if self.unchanged:
            return f"The model is unchanged: {self.unchanged}."
        rows = [("Weights", "Shape", "Type", "Bytes before", "Bytes", "Error alone")] + [
            (x.name, shape_text(x.shape), x.dtype, f"{x.bytes_before:,}", f"{x.bytes:,}", f"{x.error:.2g}")
            for x in self.choices
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map("{:{}{}}".format, row, "<<<>>>", widths)) for row in rows]
        return "\n".join(lines) + (
            f"\n\nAll weights: {self.bytes:,} bytes, {self.bytes / self.bytes_before:.0%} of {self.bytes_before:,}"
            f"\nLargest error: {self.error:.3g}, within {self.atol:g}"
        )


@explained
def compress(
    module: Any, samples: Sample | Sequence[Sample], *, atol: float, carry: Mapping[str, str] | None = None
) -> Module:
    """Run each product in int8, int16, float16 or float32: the quickest that `atol` allows. It prints its choices.

    module: a Module, or anything else that `lstmc.load` reads.
    samples: the inputs of one call by name, or a list of those. Use real data, as nothing else is measured.
    atol: bounds the largest absolute error of any output that is not carried, against the original model.
        On the samples the error stays within half of it, which leaves a margin for other data.
    carry: as for `Model.stream`. Each sample is then a stream's frames, as `run_many` takes them.

    If nothing meets the budget, it says so and returns the module unchanged.
    """
    found = compression(load(module), samples, atol=atol, carry=carry)
    print(found)
    return found.module


def compression(
    module: Module,
    samples: Sample | Sequence[Sample],
    *,
    atol: float,
    carry: Mapping[str, str] | None,
    options: Options = _DEFAULT_OPTIONS,
) -> Compression:
    if isinstance(atol, bool) or not isinstance(atol, Real) or not 0 <= float(atol) < math.inf:
        raise Error(f"atol must be a finite number of at least 0, such as 0.01, not {atol!r}")
    atol, before = float(atol), _weight_bytes(module)
    data = _Data(_listed(samples), {} if carry is None else checked_carry(module, carry))
    compiled = functools.partial(compile_cached, options=options)
    expected, reordered = data.reference(compiled(module)), data.reordered()
    formats = Formats(module)

    def unchanged(reason: str) -> Compression:
        return Compression(module, [], before, before, 0.0, atol, reason)

    if all(len(matrix.sizes) == 1 for matrix in formats.matrices):
        return unchanged("no product has constant weights that a quicker type suits; bind any that are inputs")
    switchable = compiled(formats.switchable)
    own = {formats.switch: formats.setting([x.own_type for x in formats.matrices])}
    baseline, reordered_baseline = data.outputs(switchable, own), reordered.outputs(switchable, own)

    @functools.cache
    def estimate(types: Types) -> float:
        return data.error(switchable, baseline, {formats.switch: formats.setting(types)})

    @functools.cache
    def cautious_estimate(types: Types) -> float:
        """The reordered samples stand for other data, and so may use more of `atol`."""
        other = reordered.error(switchable, reordered_baseline, {formats.switch: formats.setting(types)})
        return max(estimate(types), other * _MARGIN / _REORDERED_MARGIN)

    search, alone = Search(formats.matrices, cautious_estimate), Search(formats.matrices, estimate).error_alone
    for share in _SHARES:
        if (types := search.quickest(share * _MARGIN * atol)) == search.unchanged:
            break
        smaller = formats.module(types)
        if (after := _weight_bytes(smaller)) > _MOST_GROWTH * before:
            return unchanged("the weights that could be smaller are also used outside products, and would be doubled")
        if (error := data.error(compiled(smaller), expected)) <= _MARGIN * atol:
            choices = [
                Choice(x.name, x.shape, str(dtype), x.sizes[x.own_type], x.sizes[dtype], alone((n, dtype)))
                for n, (x, dtype) in enumerate(zip(formats.matrices, types, strict=True))
            ]
            return Compression(smaller, choices, before, after, error, atol)
    return unchanged(f"no quicker one stays within half of atol {atol:g} on these samples; allow a larger error")


@dataclass(frozen=True)
class _Data:
    samples: Sequence[Sample]
    carry: Mapping[str, str]

    def reference(self, model: Model) -> _Outputs:
        """The original's outputs. Its run also checks the samples."""
        if not model.outputs.keys() - self.carry.values():
            raise Error("every output is carried, so atol bounds nothing; carry only the state")
        found = []
        for number, sample in enumerate(self.samples):
            which = f"sample {number}" if len(self.samples) > 1 else "the sample"
            try:
                found.append(outputs := self._run(model, sample, {}))
            except Error as error:
                raise Error(f"the model cannot run on {which}: {error}") from None
            for name, array in outputs.items():
                if np.isnan(array.astype(FLOAT64)).any():
                    raise Error(
                        f"on {which} the original model's output {name!r} holds NaN, from which no error can be "
                        "measured; use samples on which it gives numbers"
                    )
        if not any(np.isfinite(array.astype(FLOAT64)).any() for outputs in found for array in outputs.values()):
            raise Error(
                "the outputs on these samples are empty or infinite, so no error can be measured; use real data"
            )
        return found

    def reordered(self) -> _Data:
        """Each stream's frames in other orders, which lead it through states that the samples do not."""
        if not self.carry:
            return _Data([], {})

        def shuffled(sample: Sample, seed: int) -> Sample:
            frames = {name: np.asarray(x) for name, x in sample.items() if name not in self.carry}
            order = np.random.default_rng(seed).permutation(len(next(iter(frames.values()))))
            return {**sample, **{name: x[order] for name, x in frames.items()}}

        return _Data([shuffled(sample, seed) for sample in self.samples for seed in range(_SHUFFLES)], self.carry)

    def outputs(self, model: Model, extra: Mapping[str, Array]) -> _Outputs:
        return [self._run(model, sample, extra) for sample in self.samples]

    def error(self, model: Model, expected: _Outputs, extra: Mapping[str, Array] | None = None) -> float:
        try:
            found = self.outputs(model, extra or {})
        except CheckError:  # as when a loop no longer stops in time
            return math.inf
        pairs = ((x[name], y[name]) for x, y in zip(found, expected, strict=True) for name in y)
        errors = (float(absolute_errors(x, y).max(initial=0)) if x.shape == y.shape else math.inf for x, y in pairs)
        return max(errors, default=0)

    def _run(self, model: Model, sample: Sample, extra: Mapping[str, Array]) -> dict[str, Array]:
        if not self.carry:
            return model.run({**sample, **extra})
        fed = (array for name, array in sample.items() if name not in self.carry)
        calls = len(next(fed)) if extra else 0
        repeated = {name: np.tile(array, (calls, 1)) for name, array in extra.items()}
        return play(model, {**sample, **repeated}, self.carry)[0]


def _listed(samples: Sample | Sequence[Sample]) -> list[Sample]:
    listed: list[Any] = list(samples) if isinstance(samples, list | tuple) else [samples]
    if not listed:
        raise Error("samples is empty; the error is measured on them, so pass at least one")
    if others := [sample for sample in listed if not isinstance(sample, Mapping)]:
        raise Error(f"a sample is a dict from input names to arrays, not {type(others[0]).__name__}")
    return [dict(sample) for sample in listed]  # an open .npz file would be read again in every trial


def _weight_bytes(module: Module) -> int:
    return sum(array.nbytes for _, array in weights(module))
