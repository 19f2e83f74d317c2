"""The nodes of one ONNX graph, and the sizes, types and checks that they share.

Runtimes implement few operators for narrow types. So between nodes every integer is held as int64, a uint64 by its
bits, and a narrow float as float32. A result is rounded or wrapped to its own type and then widened again.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper

from lstmc.errors import Error
from lstmc.ir.graph import Graph
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Atom, Dim
from lstmc.ir.types import BFLOAT16, BOOL, INT64, Array, DType, TensorType, computation_dtype, is_float
from lstmc.support.limits import MAX_NODES

_MOST_BYTES = 2**31 - 2**26  # protobuf holds 2 GiB, nodes included


def held(dtype: DType) -> DType:
    return computation_dtype(dtype) if is_float(dtype) else BOOL if dtype == BOOL else INT64


def element_code(dtype: Any) -> int:
    """Before version 1.19, onnx has a bfloat16 of its own, and does not know that of ml_dtypes."""
    return int(onnx.TensorProto.BFLOAT16 if dtype == BFLOAT16 else helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def type_proto(tensor: TensorType) -> onnx.TypeProto:
    """A symbolic size is named by its text."""
    shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    return helper.make_tensor_type_proto(element_code(tensor.dtype), shape)


class Tables:
    """What all the graphs of a model share: one set of names, and the constants."""

    def __init__(self, module: Graph) -> None:
        taken = {*module.inputs, *module.output_names}
        self.module = module
        self.names = (name for count in range(4 * MAX_NODES) if (name := f"_{count}") not in taken)
        self.initializers: dict[object, onnx.TensorProto] = {}
        self.bytes = 0


class Writer:
    def __init__(self, tables: Tables, outer: Writer | None = None) -> None:
        self.tables = tables
        self.nodes: list[onnx.NodeProto] = []
        self.sizes: ChainMap[object, str] = outer.sizes.new_child() if outer else ChainMap()
        self.guards: list[str] = []  # zeros that exist only if a check has passed

    def name(self) -> str:
        name = next(self.tables.names, None)
        if name is None:
            raise Error(f"with its calls written out, the module is past the limit of {4 * MAX_NODES:,} ONNX values")
        return name

    def several(self, count: int, op: str, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.several(1, op, *inputs, **attributes)[0]

    def constant(self, value: Any, dtype: Any = INT64) -> str:
        array: Array = np.asarray(value, dtype)
        tables, key = self.tables, (array.dtype, array.shape, content := array.tobytes())
        if key not in tables.initializers:
            tables.bytes += array.nbytes
            if tables.bytes > _MOST_BYTES:
                raise Error("the weights are past the 2 GiB that an ONNX file holds; save a .lir file")
            tables.initializers[key] = onnx.TensorProto(
                name=self.name(), data_type=element_code(array.dtype), dims=array.shape, raw_data=content
            )
        return str(tables.initializers[key].name)

    def cast(self, x: str, dtype: Any) -> str:
        return self("Cast", x, to=element_code(dtype))

    def widened(self, x: str, dtype: DType) -> str:
        return x if dtype == held(dtype) else self.cast(x, held(dtype))

    def narrowed(self, x: str, dtype: DType) -> str:
        return x if dtype == held(dtype) else self.cast(x, dtype)

    def rounded(self, x: str, dtype: DType) -> str:
        return self.widened(self.narrowed(x, dtype), dtype)

    def size(self, dim: Dim) -> str:
        """An int64 scalar."""
        if isinstance(dim, int):
            return self.constant(dim)
        if dim not in self.sizes:
            factors = ([*map(self._atom, atoms), *[self.constant(n)] * (n != 1 or not atoms)] for atoms, n in dim.terms)
            self.sizes[dim] = self.folded("Add", (self.folded("Mul", term) for term in factors))
        return self.sizes[dim]

    def folded(self, op: str, operands: Iterable[str]) -> str:
        return reduce(lambda left, right: self(op, left, right), operands)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, str):
            return self.sizes[dims.symbol(atom)]
        left, right = self.size(atom.left), self.size(atom.right)
        if atom.function != "//":
            return self(atom.function.title(), left, right)
        if not isinstance(atom.right, int):
            right = self("Where", self("Equal", right, self.constant(0)), self.constant(1), right)
        # Div rounds toward zero, but Mod has the sign of the divisor.
        return self("Div", self("Sub", left, self("Mod", left, right)), right)

    def shape(self, shape: Iterable[Dim]) -> str:
        parts: list[str] = []
        for fixed, group in itertools.groupby(shape, lambda dim: isinstance(dim, int)):
            run = list(group)
            parts += [self.constant(run)] if fixed else [self.vector(self.size(dim)) for dim in run]
        return self("Concat", *parts, axis=0) if len(parts) > 1 else parts[0] if parts else self.constant([])

    def vector(self, scalar: str) -> str:
        return self("Unsqueeze", scalar, self.constant([0]))

    def reshape(self, x: str, shape: Iterable[Dim]) -> str:
        return self("Reshape", x, self.shape(shape), allowzero=1)

    def full(self, shape: Iterable[Dim], value: float, dtype: DType) -> str:
        return self("Expand", self.constant(value, held(dtype)), self.shape(shape))

    def iota(self, length: Dim) -> str:
        return self("Range", self.constant(0), self.size(length), self.constant(1))

    def slice(self, x: str, axis: int, start: Dim, stop: Dim, step: int = 1) -> str:
        return self("Slice", x, *(self.shape([size]) for size in (start, stop, axis, step)))

    def flip(self, x: str, axis: int, size: Dim) -> str:
        """Older versions of onnx infer that an empty axis, reversed, has one element."""
        return x if size == 0 else self.slice(x, axis, -1, -(2**62), -1)

    def require(self, condition: str, message: str) -> str:
        """A zero, or a failure. ONNX has no assertion, but a Gather out of range is an error that shows its name."""
        failures = self("ReduceSum", self.cast(self("Not", condition), INT64), keepdims=0)
        guard = self("Gather", self.constant([0]), failures)
        self.nodes[-1].name = f"{message} ({guard})"
        self.guards.append(guard)
        return guard

    def body(
        self, inputs: Sequence[str], given: Sequence[TensorType], outputs: Sequence[str], made: Sequence[TensorType]
    ) -> onnx.GraphProto:
        """Return these nodes as the body of an ONNX Loop."""

        def declared(name: str, tensor: TensorType) -> onnx.ValueInfoProto:
            shape = [size if isinstance(size, int) else None for size in tensor.shape]
            return helper.make_tensor_value_info(name, element_code(held(tensor.dtype)), shape)

        return helper.make_graph(
            self.nodes, self.name(), [*map(declared, inputs, given)], [*map(declared, outputs, made)]
        )

    def guard(self) -> str:
        """A zero that needs every check so far."""
        return self.folded("Add", [self.constant(0), *self.guards])
