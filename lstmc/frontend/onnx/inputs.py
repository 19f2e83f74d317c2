"""A model's inputs, as its file declares them and as the caller narrows them.

Only these declared shapes are trusted. Exporters leave an example's sizes in those of outputs and intermediates.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from lstmc.errors import Error, NotStatic, suggestion
from lstmc.frontend.onnx import protos
from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.items import Absent, Item
from lstmc.frontend.onnx.reading import ModelFile, element_type
from lstmc.ir.calling.signature import as_array, name_list
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.types import TensorType, shape_text
from lstmc.passes.specialize import by_input


def bind_inputs(
    b: OnnxBuilder,
    file: ModelFile,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Iterable[Dim | str]] | None = None,
    trainable: Iterable[str] = (),
) -> dict[str, Item]:
    """A parameter or a constant for each input, and a parameter for each trainable initializer.

    An input that has an initializer is that constant, unless `constants` gives it another value. An optional input
    is a parameter, unless `constants` gives it None.
    """
    graph = file.proto.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    declared = {value.name: protos.tensor_type(value.type) or value.type.tensor_type for value in graph.input}
    if len(declared) < len(graph.input) or not all(name and isinstance(name, str) for name in declared):
        raise Error("the model's inputs do not each have a name of their own; it is not valid ONNX")
    free = [name for name in declared if name not in weights]
    constants, shapes = by_input("constants", constants, free, declared), by_input("shapes", shapes, free)
    absent = [x.name for x in graph.input if x.type.HasField("optional_type") and constants.get(x.name, ...) is None]
    constants, free = {k: x for k, x in constants.items() if k not in absent}, [x for x in free if x not in absent]
    shapes = {name: shape for name, shape in shapes.items() if name not in absent}
    dtypes = {name: element_type(declared[name].elem_type, f"the input {name!r}") for name in (*free, *constants)}
    arrays = {name: as_array(x, dtypes[name], f"the constant {name!r}") for name, x in constants.items()}
    own = {name: protos.declared_shape(declared[name]) for name in dtypes}
    for name, array in arrays.items():
        if array.size == 1 and (shape := own[name]) is not None and set(shape) <= {1}:
            arrays[name] = array.reshape([1] * len(shape))
    given = [(name, TensorType(shape).shape) for name, shape in shapes.items()]
    given += [(name, array.shape) for name, array in arrays.items()]
    found = _input_shapes(b, own, given)

    values: dict[str, Item] = dict.fromkeys(absent, Absent())
    values |= {name: b.constant(array, name=name) for name, array in arrays.items()}
    values |= {name: b.input(name, TensorType(found[name], dtypes[name])) for name in free if name not in arrays}
    for name in dict.fromkeys(_initializers(trainable, weights)):
        if name in values:
            raise Error(f"{name!r} cannot be both trainable and a constant")
        dtype = element_type(weights[name].data_type, f"the initializer {name!r}")
        values[name] = b.input(name, TensorType(weights[name].dims, dtype))
    return values


def _initializers(names: Iterable[str], weights: Collection[str]) -> Iterator[str]:
    for name in names:
        if not isinstance(name, str) or name not in weights:
            known = [protos.text(weight) for weight in weights]
            raise Error(
                f"trainable names {name!r}, which is not an initializer{suggestion(name, known)}; "
                f"the model has {name_list(known) if known else 'none'}"
            )
        yield name


def _input_shapes(
    b: OnnxBuilder, declared: Mapping[str, protos.Sizes | None], given: list[tuple[str, Shape]]
) -> dict[str, Shape]:
    """The caller's symbols are declared first, so that they outlive the file's names for the same sizes."""
    chosen = list(dict.fromkeys(name for _, shape in given for size in shape for name in dims.symbols(size)))
    for symbol in chosen:
        b.sizes.declare(symbol)
    own = {size for shape in declared.values() for size in shape or () if isinstance(size, str)}
    taken, renamed = {*chosen, *own}, dict[str, Dim]()

    def fresh(hint: str, *, anonymous: bool) -> Dim:
        stem = re.sub(r"[^A-Za-z0-9_]+", "_", hint).strip("_")[:60]
        name = stem = stem if dims.is_symbol_name(stem) else f"n_{stem}"
        if name in taken:
            name = next(unused for n in range(len(taken), 2 * len(taken) + 1) if (unused := f"{stem}_{n}") not in taken)
        taken.add(name)
        b.sizes.declare(name, anonymous=anonymous)
        return dims.symbol(name)

    def size_of(size: int | str | None, hint: str) -> Dim:
        if not isinstance(size, str):
            return fresh(hint, anonymous=True) if size is None else size
        if dims.is_symbol_name(size):
            b.sizes.declare(size)
            return dims.symbol(size)
        if size not in renamed:
            renamed[size] = fresh(size, anonymous=False)
        return renamed[size]

    shapes = {
        name: tuple(size_of(size, f"{name}_{axis}") for axis, size in enumerate(sizes))
        for name, sizes in declared.items()
        if sizes is not None
    }
    for name, shape in given:
        old = shapes.setdefault(name, shape)
        now = tuple(map(b.sizes.simplify, old))
        frees = any(isinstance(x, int) and not isinstance(y, int) for x, y in zip(old, shape, strict=False))
        if frees or not b.sizes.match_shapes(old, shape):
            raise Error(
                f"input {name!r} is given the shape {shape_text(shape)}, but the model takes {shape_text(now)}"
                + ("; a size that the model fixes cannot change" if len(old) == len(shape) else "")
            )
    if shapeless := [name for name in declared if name not in shapes]:
        raise NotStatic(
            f"the model declares no shape for the input {name_list(shapeless)}; give one with --shape, as in "
            f"--shape {shapeless[0]}=T,B,16, or with the option `shapes`",
            shapes=dict.fromkeys(shapeless, ()),
        )
    return shapes
