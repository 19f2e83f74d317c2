"""Comparing outputs with the interpreter's, as closely as the graph's conditioning allows.

No one tolerance suits random graphs. So the interpreter runs again with an error of a few units in the last place
added to every rounded result, and the spread of its outputs sets the tolerance.
"""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from lstmc.backend.interpreter import interpret
from lstmc.ir import Kind, ops
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.calling.signature import Signature
from lstmc.ir.types import is_float

_EXACT_OPS = {"select", "maximum", "minimum", "neg", "abs", "floor", "round", "gather", "reduce_max", "reduce_min"}
_ROUNDING_KINDS = (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CONTRACTION, Kind.INDEXING)
_TRIALS = 3
_MARGIN = 8


@dataclass(frozen=True)
class _NoisyEvaluator(Evaluator):
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def node(self, node, operands):
        results = super().node(node, operands)
        if node.op.kind not in _ROUNDING_KINDS or node.op.name in _EXACT_OPS or not is_float(node.result.dtype):
            return results
        exact = results[0].astype(np.float64)
        # A sum that cancels keeps the error of its terms.
        is_sum = node.op in (ops.MATMUL, ops.REDUCE_SUM)
        terms = super().node(node, [np.abs(x) for x in operands])[0].astype(np.float64) if is_sum else np.abs(exact)
        units = self.rng.choice([-1, 1], exact.shape) * self.rng.uniform(1, 2, exact.shape)
        with np.errstate(all="ignore"):
            return [np.asarray(exact + units * _epsilon(node.result.dtype) * (terms + 0.25)).astype(node.result.dtype)]


@dataclass(frozen=True)
class _OverflowWatcher(Evaluator):
    overflowed: list = field(default_factory=list)

    def node(self, node, operands):
        results = super().node(node, operands)
        if node.op.kind in _ROUNDING_KINDS and node.op.name not in _EXACT_OPS and is_float(node.result.dtype):
            is_new = not any(np.isinf(x).any() for x in operands if is_float(x.dtype))
            self.overflowed.append(is_new and np.isinf(results[0]).any())
        return results


def overflows(module, inputs):
    """Whether arithmetic on finite values gives an infinity anywhere in the call."""
    arrays, sizes = Signature.of(module).bind(inputs)
    watcher = _OverflowWatcher(sizes)
    watcher.function(module.main, list(arrays.values()))
    return any(watcher.overflowed)


class Expected:
    """What a module gives for some inputs."""

    def __init__(self, module, inputs):
        self.module, self.inputs = module, inputs
        self.outputs = interpret(module, inputs)
        self._tolerances = None

    def check(self, outputs):
        assert list(outputs) == list(self.outputs)
        for name, wanted in self.outputs.items():
            found = outputs[name]
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), name
            if not is_float(wanted.dtype):
                np.testing.assert_array_equal(found, wanted, err_msg=name)
            elif found.tobytes() != wanted.tobytes() and np.isfinite(atol := self._tolerance(name)):
                np.testing.assert_allclose(found.astype(float), wanted.astype(float), 0, atol, err_msg=name)

    def _tolerance(self, name):
        """Infinite where the noise alone changes which elements are finite."""
        if self._tolerances is None:
            arrays, sizes = Signature.of(self.module).bind(self.inputs)
            noisy = _NoisyEvaluator(sizes)
            trials = [noisy.function(self.module.main, list(arrays.values())) for _ in range(_TRIALS)]
            self._tolerances = {
                output: _MARGIN * max(_distance(trial[index], exact) for trial in trials)
                for index, (output, exact) in enumerate(self.outputs.items())
            }
        return self._tolerances[name]


def _distance(a, b):
    a, b = a.astype(float), b.astype(float)
    finite = np.isfinite(b)
    return np.abs(a[finite] - b[finite]).max(initial=0) if (np.isfinite(a) == finite).all() else np.inf


def _epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)
