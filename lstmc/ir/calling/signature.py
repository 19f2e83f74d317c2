"""Checks what a caller passes against what a module takes, and converts it where nothing is lost."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lstmc.errors import Error, suggestion
from lstmc.ir.calling.outline import Outline
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Constraint
from lstmc.ir.types import BOOL, Array, DType, TensorType, as_dtype, is_float, is_integer, shape_text
from lstmc.support.limits import MAX_SIZE, MAX_TENSOR_BYTES

if TYPE_CHECKING:
    from lstmc.ir.graph import Graph

_NAMES_SHOWN = 8


class Signature(NamedTuple):
    inputs: Mapping[str, TensorType]
    constraints: Sequence[Constraint] = ()

    @classmethod
    def of(cls, module: Graph | Outline) -> Signature:
        return cls(module.inputs, module.entry_constraints)

    def bind(self, given: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, int]]:
        """Clean arrays in the module's order, and the value of each symbol."""
        arrays = self.arrays(given)
        return arrays, self.bind_shapes({name: array.shape for name, array in arrays.items()})

    def arrays(self, given: Mapping[str, Any]) -> dict[str, Array]:
        if type(given) is not dict or given.keys() != self.inputs.keys():
            self.check_names(given)
        return {name: as_array(given[name], t.dtype, f"input {name!r}") for name, t in self.inputs.items()}

    def check_names(self, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise Error(
                f"inputs are passed as a dict from names to arrays, not as {type(given).__name__}; "
                f"the model takes {name_list(list(self.inputs))}"
            )
        missing = [name for name in self.inputs if name not in given]
        unknown = [name for name in given if name not in self.inputs]
        problems = [
            f"there is no input {name!r}{suggestion(name, missing or self.inputs)}" for name in unknown[:_NAMES_SHOWN]
        ]
        if missing:
            problems.append(f"missing input{'s' * (len(missing) > 1)} {name_list(missing)}")
        if problems:
            raise Error(f"{'; '.join(problems)}; the model takes {name_list(list(self.inputs))}")

    def bind_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        """The value of each symbol, if these shapes of all the inputs suit the module."""
        sizes = self.sizes_given_by(shapes)
        for constraint in self.constraints:
            if not constraint.holds(sizes):
                needed_by = f" (for {constraint.origin})" if constraint.origin else ""
                found = self._explain(shapes, constraint.left, constraint.right)
                raise Error(f"the model needs {constraint}{needed_by}, but {found}")
        return sizes

    def sizes_given_by(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        """The symbols that the shapes of some inputs determine, if those shapes agree with each other."""
        sizes = {symbol: size for symbol, (size, _) in self._sources(shapes).items()}
        # A wrong rank leaves symbols unbound, so it is the cause to report first.
        for name in sorted(shapes, key=lambda name: self.inputs[name].rank == len(shapes[name])):
            tensor, shape = self.inputs[name], shapes[name]
            pairs = zip(tensor.shape, shape, strict=False) if tensor.shape != shape else ()
            wrong = [dim for dim, n in pairs if isinstance(known := dims.substitute(dim, sizes), int) and known != n]
            if wrong or tensor.rank != len(shape):
                cause = self._explain(shapes, *wrong) if tensor.rank == len(shape) else ""
                raise Error(
                    f"input {name!r} has shape {shape_text(shape)}, but the model takes "
                    f"{shape_text(tensor.shape)}{f', with {cause}' if cause else ''}"
                )
        for symbol, size in sizes.items():
            if size > MAX_SIZE:
                found = self._explain(shapes, dims.symbol(symbol))
                raise Error(f"{found} is over the limit of {MAX_SIZE}; pass it in smaller pieces")
        return sizes

    def _sources(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, str]]:
        """For each symbol, its value and the first input that gives it."""
        sources: dict[str, tuple[int, str]] = {}
        for name, shape in shapes.items():
            if not (tensor := self.inputs[name]).is_static and tensor.rank == len(shape):
                for dim, size in zip(tensor.shape, shape, strict=True):
                    if symbol := dims.symbol_name(dim):
                        sources.setdefault(symbol, (size, name))
        return sources

    def _explain(self, shapes: Mapping[str, tuple[int, ...]], *used: dims.Dim) -> str:
        sources = self._sources(shapes)
        symbols = dict.fromkeys(symbol for dim in used for symbol in dims.symbols(dim))
        return ", ".join(f"{symbol} = {sources[symbol][0]} from input {sources[symbol][1]!r}" for symbol in symbols)


def shape_at(tensor: TensorType, sizes: Mapping[str, int]) -> tuple[int, ...]:
    shape = tuple(dims.evaluate(dim, sizes) for dim in tensor.shape)
    if math.prod(filter(None, shape)) * tensor.dtype.itemsize > MAX_TENSOR_BYTES:
        raise Error(
            f"these inputs need a tensor of shape {shape_text(shape)}, which is over the limit of "
            f"{MAX_TENSOR_BYTES >> 30} GiB; pass them in smaller pieces"
        )
    return shape


def name_list(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more if names else "no inputs"


def as_array(value: Any, dtype: DType, what: str) -> Array:
    """`value` as an aligned, C-ordered array of `dtype`. It is copied only if it is not one already."""
    array = value if type(value) is np.ndarray else to_numpy(value, what)
    if array.size * dtype.itemsize > MAX_TENSOR_BYTES:
        raise Error(
            f"{what} has shape {shape_text(array.shape)}, which is over the limit of {MAX_TENSOR_BYTES >> 30} GiB; "
            "pass it in smaller pieces"
        )
    if array.dtype != dtype:
        if value is None:
            raise Error(f"{what} is None; pass real numbers, as only optional ONNX inputs can be bound to None")
        # Python's integers carry no type, so [1, 2] is as good a float input as [1.0, 2.0].
        array = _converted(array, dtype, what, untyped=isinstance(value, list | tuple | int))
    return array if array.flags.c_contiguous and array.flags.aligned else np.array(array, order="C")


def to_numpy(value: Any, what: str) -> Array:
    """An array, a nested list or a CPU tensor as a plain NumPy array."""
    # NumPy would import it on first use, and a fork during an import can hang the child.
    ma = sys.modules.get("numpy.ma")
    if hasattr(ma, "is_masked") and ma and isinstance(value, ma.MaskedArray) and ma.is_masked(value):
        raise Error(f"{what} has masked elements; choose their values with .filled(...)")
    try:
        if hasattr(value, "detach"):
            value = value.detach()
            if str(value.dtype).endswith("bfloat16"):
                return np.asarray(value.float()).astype(as_dtype("bfloat16"))
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise Error(f"{what} is not an array of numbers on the CPU: {error}") from None


def _converted(array: Array, dtype: DType, what: str, *, untyped: bool) -> Array:
    found_float = array.dtype.kind == "f" or is_float(array.dtype)
    if is_float(dtype) and (found_float or (untyped and is_integer(array.dtype))):
        with np.errstate(all="ignore"):
            converted = array.astype(dtype, order="C")
            infinite = np.isinf(converted)
            if np.count_nonzero(infinite) and (overflowed := infinite & np.isfinite(array)).any():
                raise Error(f"{what} holds {array[overflowed][0]}, which is too large for the model's {dtype}")
        return converted
    if is_integer(dtype) and is_integer(array.dtype):
        limits = np.iinfo(dtype)
        for extreme in (int(array.min()), int(array.max())) if array.size else ():
            if not limits.min <= extreme <= limits.max:
                raise Error(f"{what} holds {extreme}, which does not fit the model's {dtype}")
        return array.astype(dtype, order="C")
    if untyped and (array.size == 0 or (dtype == BOOL and np.isin(array, (0, 1)).all())):
        return array.astype(dtype)
    is_number = found_float or array.dtype.kind in "iub"
    remedy = f"convert it with .astype({str(dtype)!r}) if that is what you mean" if is_number else ""
    raise Error(f"{what} has dtype {array.dtype}, but the model takes {dtype}; {remedy or 'pass real numbers'}")
