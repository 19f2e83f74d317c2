"""How many wrong passes `lstmc.verify` and `assert_equivalent` catch, and whether they accept right ones.

    python tools/planted_bugs.py            # the planted bugs
    python tools/planted_bugs.py --right N  # the built-in passes, on the workload, the cases and N random graphs

The bugs use only the public interface, so another version of lstmc on PYTHONPATH can be measured too. Those in
`quantize` are left out where it has no such pass.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import lstmc
from lstmc import ops
from lstmc.ir import Module, TensorType
from lstmc.testing import assert_equivalent

Pass = Callable[[Module], Module]


class Bug(NamedTuple):
    module: Callable[[], Module]
    wrong_pass: Pass


def workload(hidden: int = 3) -> Module:
    """As the command line has it: the weights are constants, and the biases zero."""
    module, params = lstmc.workloads.unrolled_lstm(hidden=hidden)
    return lstmc.load(module, constants=params)


def layer(width: int = 6) -> Module:
    lstm = lstmc.nn.LSTM(width, width)
    params = lstm.init(seed=0)
    return lstmc.trace(lambda x: lstm(params, x), TensorType(("T", "B", width)))


def in_rule(op: str, replacement: Callable[..., Any], module: Callable[[], Module] = workload) -> Bug:
    """`replacement(builder, *operands)` takes the place of each `op`."""

    def rule(b: Any, node: Any, operands: Any) -> Any:
        return replacement(b, *operands) if node.op == op else None

    return Bug(module, lambda before: lstmc.ir.rewrite(before, rule))


def in_function(right: Callable[..., Any], wrong: Callable[..., Any], dtype: str = "float32") -> Bug:
    """Both are functions of `x` and `y`, of shape `[T, B]`."""

    def traced(function: Callable[..., Any]) -> Module:
        tensor = TensorType(("T", "B"), dtype)
        return lstmc.trace(lambda x, y: function(x, y), tensor, tensor)

    return Bug(lambda: traced(right), lambda _: traced(wrong))


def without_bias_adds(module: Module) -> Module:
    def rule(b: Any, node: Any, operands: Any) -> Any:
        return operands[0] if node.op == "add" and operands[1].rank == 1 else None

    return lstmc.passes.run(lstmc.ir.rewrite(module, rule), "dce")


def with_scans_reversed(module: Module) -> Module:
    def rule(b: Any, node: Any, operands: Any) -> Any:
        return b.emit("scan", operands, {**node.attrs, "reverse": True}) if node.op == "scan" else None

    return lstmc.ir.rewrite(module, rule)


def on_bias(change: Callable[[Any, Any], Any]) -> Bug:
    return in_rule("add", lambda b, x, y: b.add(x, change(b, y)) if y.rank == 1 else None)


def normalized(x: Any, epsilon: float) -> Any:
    return x / ops.sqrt(ops.sum(x * x, 1, keepdims=True) + epsilon)


def running_sum(x: Any, limit: float = np.inf) -> Any:
    return ops.scan(lambda total, row: (ops.minimum(total + ops.abs(row), limit), None), x.sum(0) * 0, x)[0]


BUGS = {
    # Biases that are zero in the module at hand
    "bias adds deleted": Bug(workload, without_bias_adds),
    "biases subtracted": on_bias(lambda b, bias: b.neg(bias)),
    "biases doubled": on_bias(lambda b, bias: b.mul(bias, 2)),
    "biases reversed": on_bias(lambda b, bias: b.flip(bias, 0)),
    # Plain mistakes
    "bias adds deleted in a layer": Bug(layer, without_bias_adds),
    "scan reversed": Bug(layer, with_scans_reversed),
    "tanh as sigmoid": in_rule("tanh", lambda b, x: b.sigmoid(x)),
    "tanh 1% too large": in_rule("tanh", lambda b, x: b.mul(b.tanh(x), 1.01)),
    "tanh 0.05% too large": in_rule("tanh", lambda b, x: b.mul(b.tanh(x), 1.0005)),
    "hard sigmoid": in_rule("sigmoid", lambda b, x: b.clip(b.add(b.mul(x, 0.2), 0.5), 0, 1)),
    "operands swapped": in_function(lambda x, y: x - y, lambda x, y: y - x),
    "max as min": in_function(lambda x, y: x.max(0), lambda x, y: x.min(0)),
    "first row for last": in_function(lambda x, y: x[-1], lambda x, y: x[0]),
    "variance with one degree fewer": in_function(lambda x, y: x.var(0), lambda x, y: x.var(0, ddof=1)),
    # Right only for small values
    "sigmoid clipped to 2": in_rule("sigmoid", lambda b, x: b.sigmoid(b.clip(x, -2, 2))),
    "sigmoid clipped to 6": in_rule("sigmoid", lambda b, x: b.sigmoid(b.clip(x, -6, 6))),
    "tanh clipped to 3": in_rule("tanh", lambda b, x: b.tanh(b.clip(x, -3, 3)), layer),
    "sigmoid that overflows": in_rule("sigmoid", lambda b, x: b.div(b.exp(x), b.add(b.exp(x), 1))),
    "tanh that overflows": in_rule("tanh", lambda b, x: b.div(t := b.expm1(b.mul(x, 2)), b.add(t, 2)), layer),
    "identity clipped to 1": in_function(lambda x, y: x, lambda x, y: ops.clip(x, -1, 1)),
    "relu as relu6": in_function(lambda x, y: ops.relu(x), lambda x, y: ops.clip(x, 0, 6)),
    "softmax that overflows": in_function(
        lambda x, y: ops.softmax(x, 1), lambda x, y: ops.exp(x) / ops.exp(x).sum(1, keepdims=True)
    ),
    "softplus that overflows": in_function(lambda x, y: ops.softplus(x), lambda x, y: ops.log1p(ops.exp(x))),
    "sine as a short series": in_function(
        lambda x, y: ops.sin(x), lambda x, y: x - x**3 / 6 + x**5 / 120 - x**7 / 5040
    ),
    "mask of -100": in_function(
        lambda x, y: ops.maximum(x, ops.where(y > 0, y, -np.inf)),
        lambda x, y: ops.maximum(x, ops.where(y > 0, y, -100)),
    ),
    "integers through int8": in_function(
        lambda x, y: x * y, lambda x, y: (x * y).astype("int8").astype("int64"), "int64"
    ),
    # Right only for large values
    "epsilon of 1e-6 for 1e-5": in_function(lambda x, y: normalized(x, 1e-5), lambda x, y: normalized(x, 1e-6)),
    "tiny values flushed": in_function(lambda x, y: x, lambda x, y: ops.where(ops.abs(x) < 1e-3, 0, x)),
    # Right only for some signs, or without ties
    "max that starts from zero": in_function(lambda x, y: x.max(), lambda x, y: ops.maximum(x.max(), 0)),
    "min that starts from zero": in_function(lambda x, y: x.min(), lambda x, y: ops.minimum(x.min(), 0)),
    "less as less or equal": in_function(lambda x, y: x < y, lambda x, y: x <= y),
    "sign of zero is one": in_function(lambda x, y: ops.sign(x), lambda x, y: ops.where(x < 0, x * 0 - 1, 1)),
    "halves rounded up": in_function(lambda x, y: ops.round(x), lambda x, y: ops.floor(x + 0.5)),
    "argmax takes the last": in_function(
        lambda x, y: x.argmax(0), lambda x, y: x.shape[0] - 1 - ops.flip(x, 0).argmax(0)
    ),
    "absolute value of integers dropped": in_function(lambda x, y: ops.abs(x), lambda x, y: x, "int64"),
    "integer division towards zero": in_function(
        lambda x, y: x // 2, lambda x, y: ops.sign(x) * (ops.abs(x) // 2), "int64"
    ),
    # Right only for some sizes
    "sum of the first 8 steps": in_function(lambda x, y: x.sum(0), lambda x, y: x[:8].sum(0)),
    "sum of the first 128 steps": in_function(lambda x, y: x.sum(0), lambda x, y: x[:128].sum(0)),
    "sum of the first 16 columns": in_function(lambda x, y: x.sum(1), lambda x, y: x[:, :16].sum(1)),
    "mean over a fixed 7": in_function(lambda x, y: x.mean(0), lambda x, y: x.sum(0) / 7),
    "first step peeled": in_function(lambda x, y: x.sum(0), lambda x, y: x[0] + x[1:].sum(0)),
    "two steps peeled": in_function(lambda x, y: x[0] + x.sum(0), lambda x, y: 2 * x[0] + x[1] + x[2:].sum(0)),
    "state clipped to 50": in_function(lambda x, y: running_sum(x), lambda x, y: running_sum(x, 50)),
    # Hidden by NaN
    "NaN on the usual inputs": in_function(lambda x, y: ops.log(x - 2), lambda x, y: ops.sqrt(x - 2)),
    "NaN on all inputs": in_function(lambda x, y: ops.log(-1 - x * x), lambda x, y: ops.sqrt(-1 - y * y)),
    # Right except at rare points
    "product with zero dropped, so NaN is lost": in_function(lambda x, y: x + y * 0, lambda x, y: x),
    "identity clipped to 10,000": in_function(lambda x, y: x, lambda x, y: ops.clip(x, -1e4, 1e4)),
    "sum of the first 1,024 steps": in_function(lambda x, y: x.sum(0), lambda x, y: x[:1024].sum(0)),
}


def in_quantize(module: Callable[[], Module], name: str, replacement: Callable[..., Any]) -> Bug:
    """`replacement(original, *arguments)` takes the place of a function of the pass."""

    def wrong_pass(before: Module) -> Module:
        quantize = sys.modules["lstmc.passes.precision.quantize"]
        original = getattr(quantize, name)
        with mock.patch.object(quantize, name, lambda *arguments: replacement(original, *arguments)):
            return lstmc.passes.run(before, "quantize")

    return Bug(module, wrong_pass)


def _column_scales(change: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda original, weights, _: (original(weights)[0], change(original(weights)[1]))


def _weights_rounded_by(rounding: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda original, weights, _: (rounding(weights / (scales := original(weights)[1])).astype("int8"), scales)


def _rows_truncated(original: Callable[..., Any], b: Any, x: Any, _: Any) -> Any:
    scales = original(b, x)[1]
    return b.cast(b.div(x, scales), "int8"), scales


def _rows_unscaled(original: Callable[..., Any], b: Any, x: Any, _: Any) -> Any:
    return b.cast(b.round(b.mul(x, 127)), "int8"), b.constant(1 / 127, x.dtype)


def int8_bugs() -> Iterator[tuple[str, Bug]]:
    for where, module in {"the workload": lambda: workload(64), "a layer": lambda: layer(64)}.items():
        bugs = {
            "bias dropped": Bug(module, lambda before: lstmc.passes.run(without_bias_adds(before), "quantize")),
            "scale of 128 for 127": in_quantize(module, "quantize_columns", _column_scales(lambda t: t * 127 / 128)),
            "scale 5% too large": in_quantize(module, "quantize_columns", _column_scales(lambda t: t * 1.05)),
            "scales reversed": in_quantize(module, "quantize_columns", _column_scales(lambda t: t[..., ::-1])),
            "weights truncated": in_quantize(module, "quantize_columns", _weights_rounded_by(np.trunc)),
            "weights rounded down": in_quantize(module, "quantize_columns", _weights_rounded_by(np.floor)),
            "rows truncated": in_quantize(module, "quantize_rows", _rows_truncated),
            "rows with a fixed scale": in_quantize(module, "quantize_rows", _rows_unscaled),
        }
        yield from ((f"int8 in {where}: {name}", bug) for name, bug in bugs.items())


PRECISIONS = {
    "float16": "mixed-precision=float16",
    "float16 throughout": "mixed-precision=float16:accumulate=float16",
    "bfloat16": "mixed-precision=bfloat16",
    "bfloat16 throughout": "mixed-precision=bfloat16:accumulate=bfloat16",
    "int8": "quantize",
}


def bugs_after_a_conversion(width: int = 64) -> Iterator[tuple[str, Bug]]:
    """Errors of about a percent, which is no more than the conversion before them loses."""
    for precision, conversion in PRECISIONS.items():

        def module(conversion: str = conversion) -> Module:
            return lstmc.passes.run(layer(width), conversion)

        bugs = {
            "sigmoid 1% too large": in_rule("sigmoid", lambda b, x: b.mul(b.sigmoid(x), 1.01), module),
            "tanh 0.005 too small": in_rule("tanh", lambda b, x: b.sub(b.tanh(x), 0.005), module),
            "sigmoid clipped to 5": in_rule("sigmoid", lambda b, x: b.sigmoid(b.clip(x, -5, 5)), module),
        }
        yield from ((f"after {precision}: {name}", bug) for name, bug in bugs.items())


def catches(bug: Bug) -> tuple[bool, bool]:
    """Whether `verify` does, and whether `assert_equivalent` does."""
    module = bug.module()
    after, is_caught = bug.wrong_pass(module), True
    assert after != module
    with contextlib.suppress(AssertionError):
        assert_equivalent(module, after)
        is_caught = False
    return not lstmc.verify(module, passes=[bug.wrong_pass]), is_caught


def report(title: str, bugs: dict[str, Bug]) -> None:
    results = {name: catches(bug) for name, bug in bugs.items()}
    for column, check in enumerate(("verify", "assert_equivalent")):
        missed = [name for name, caught in results.items() if not caught[column]]
        print(f"{title}: {check} catches {len(bugs) - len(missed)} of {len(bugs)}")
        print(*(f"    missed: {name}\n" for name in missed), sep="", end="")


def right_modules(graphs: int) -> Iterator[tuple[str, Module]]:
    sys.path.append(str(Path(__file__).resolve().parent.parent))
    from lstmc.workbench.fuzz.graphs import random_module
    from tests.cases import CASES, Case

    yield from ((f"workload({hidden})", workload(hidden)) for hidden in (3, 33, 64))
    yield from ((f"random_module({seed})", random_module(seed)) for seed in range(graphs))
    for path in sorted(CASES.glob("*/*/model.onnx")):
        with contextlib.suppress(lstmc.Error):
            case = Case(str(path.parent.relative_to(CASES)))
            yield path.parent.name, lstmc.load(case.model, **case.options)


def report_false_alarms(graphs: int) -> None:
    alarms = count = 0
    for (name, module), precision in itertools.product(right_modules(graphs), (None, "float16", "bfloat16", "int8")):
        if not (found := lstmc.verify(module, passes="cse,dce", precision=precision)):
            alarms += 1
            print(f"{name}, precision {precision}: {found}")
        count += 1
    print(f"{alarms} false alarms in {count} checks")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--right", type=int, metavar="N")
    warnings.simplefilter("ignore")
    if (graphs := parser.parse_args().right) is not None:
        report_false_alarms(graphs)
    else:
        report("float", BUGS)
        report("after a conversion", dict(bugs_after_a_conversion()))
        if hasattr(lstmc.passes, "quantize"):
            report("int8", dict(int8_bugs()))
