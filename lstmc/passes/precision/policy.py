"""Which float type each op should compute in. `mixed_precision` is the mechanism that carries it out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from lstmc.errors import Error
from lstmc.ir import Kind, Node, Op, ops
from lstmc.ir.ops import Precision
from lstmc.ir.types import (
    FLOAT32,
    FLOAT64,
    NARROW_FLOATS,
    DType,
    chosen_float,
    computation_dtype,
    is_float,
)
from lstmc.passes.precision.scaling import FORMATS

# Classes by op name, or a function that gives a node's class, or None for its usual one.
Overrides: TypeAlias = Mapping[str, Precision | str] | Callable[[Node], Precision | str | None]

_MOVES_DATA = (Kind.VIEW, Kind.CONCATENATION, Kind.CHECK)


class Format(NamedTuple):
    """A value's element type. A `flexible` value comes from inputs and constants alone, and adapts to its partner."""

    dtype: DType
    flexible: bool = False


class NodeFormats(NamedTuple):
    operands: DType | None  # what its float operands are converted to, if they are
    results: list[Format]


def join(formats: Iterable[Format]) -> Format:
    """The type in which values can meet without any of the inflexible ones losing precision."""
    listed = list(formats)
    firm = {each.dtype for each in listed if not each.flexible}
    dtypes = firm or {each.dtype for each in listed}
    dtype = next(iter(dtypes)) if len(dtypes) == 1 else FLOAT64 if FLOAT64 in dtypes else FLOAT32
    return Format(dtype, flexible=not firm)


class Policy:
    def __init__(self, target: object, accumulate: object = None, overrides: Overrides | None = None) -> None:
        if (name := str(getattr(target, "__name__", target))) in FORMATS:
            raise Error(f"{name} is no float type; run the pass quantize={name}, or pass precision='{name}'")
        self.target = chosen_float("precision", target)
        self.is_narrow = self.target in NARROW_FLOATS
        wide = computation_dtype(self.target)
        self.accumulate = wide if accumulate is None else chosen_float("accumulate", accumulate)
        if self.accumulate not in (self.target, wide):
            choices = " or ".join(dict.fromkeys(map(str, (wide, self.target))))
            raise Error(f"products in {self.target} cannot accumulate in {self.accumulate}; use {choices}")
        self._override = _as_function(overrides)

    def formats(self, node: Node, operands: Sequence[Format]) -> NodeFormats:
        """For a node without a body, given the formats of its operands."""
        if node.op is ops.CAST:
            return NodeFormats(None, [self._cast_format(operands[0], node.result.dtype)])
        if not (floats := [operand for operand in operands if is_float(operand.dtype)]):
            return NodeFormats(None, [Format(x.dtype, flexible=node.op is ops.CONSTANT) for x in node.results])
        common = self._operand_format(node, floats)
        if node.op is ops.MATMUL:
            product = self.accumulate if common.dtype == self.target else computation_dtype(common.dtype)
            return NodeFormats(common.dtype, [Format(product)])
        results = [common if is_float(x.dtype) else Format(x.dtype, common.flexible) for x in node.results]
        return NodeFormats(common.dtype, results)

    def _cast_format(self, source: Format, dtype: DType) -> Format:
        if is_float(dtype) and not self.is_narrow:
            # The model's own casts between floats belong to the precision that is being replaced, so they go.
            if is_float(source.dtype) and dtype != self.target:
                return source
            dtype = self.target
        return source if dtype == source.dtype else Format(dtype, source.flexible and source.dtype in NARROW_FLOATS)

    def _operand_format(self, node: Node, floats: Iterable[Format]) -> Format:
        """What the float operands of `node` are converted to, given what they are."""
        match self._class_of(node):
            case Precision.ALWAYS:
                return Format(self.target)
            case Precision.NEVER:
                return Format(computation_dtype(join(floats).dtype))
        return join(floats)

    def _class_of(self, node: Node) -> Precision:
        if (chosen := self._override(node)) is not None:
            return _as_class(chosen, node.op.name)
        if self.is_narrow:
            return node.op.precision
        return Precision.FOLLOW if node.op.kind in _MOVES_DATA else Precision.ALWAYS


def _as_function(overrides: Overrides | None) -> Callable[[Node], Precision | str | None]:
    if callable(overrides):
        return overrides
    if overrides is not None and not isinstance(overrides, Mapping):
        raise Error(f'a policy is a dict such as {{"tanh": "never"}}, or a function of a node, not {overrides!r}')
    classes: dict[Op, Precision] = {}
    for name, chosen in (overrides or {}).items():
        op = ops.lookup(name)
        if op is ops.CAST or op.kind in (Kind.SOURCE, Kind.STRUCTURE):
            raise Error(f"the policy names {op}, which has no precision class; name the ops that compute")
        classes[op] = _as_class(chosen, op.name)
    return lambda node: classes.get(node.op)


def _as_class(value: object, op: str) -> Precision:
    try:
        return Precision(value.lower() if isinstance(value, str) else value)
    except ValueError:
        raise Error(
            f"the policy gives {op} the class {value!r}, but the classes are always, follow and never"
        ) from None
