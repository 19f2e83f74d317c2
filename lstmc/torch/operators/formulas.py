"""What Python has computed from symbolic numbers. PyTorch keeps it as SymPy's expressions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from lstmc import ops
from lstmc.errors import Error
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.torch.operators.table import cast

# By the names of the expressions' classes. Each is folded over the operands.
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": ops.maximum,
    "Min": ops.minimum,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
}


def evaluated(formula: Any, values: Mapping[Any, Any]) -> Any:
    """A number, a size, or a traced value that acts as a Python number does. `values` has those of the symbols."""
    if not formula.free_symbols:
        return bool(formula) if formula.is_Boolean else int(formula) if formula.is_Integer else float(formula)
    if formula in values:
        return values[formula]
    name, operands = type(formula).__name__, [evaluated(x, values) for x in formula.args]
    if name == "Pow" and formula.is_integer and isinstance(operands[1], int):  # a product of sizes is a size
        return functools.reduce(operator.mul, operands[:1] * operands[1])
    if name in _BINARY:
        return functools.reduce(_BINARY[name], operands)
    if name == "ToFloat":
        return _weak(cast(operands[0], "float64"))
    if name.startswith("OpaqueUnaryFn_"):
        return _weak(getattr(ops, name.removeprefix("OpaqueUnaryFn_"))(cast(operands[0], "float64")))
    raise Error(f"a number is computed from a changing one by {name}, which is not supported")


def _weak(x: Tracer) -> Tracer:
    return Tracer(x.value, weak=True)
