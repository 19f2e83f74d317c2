"""Binding a module's inputs to constants, and its symbolic sizes to numbers or to other names."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any

from lstmc.errors import Error, IRError, suggestion
from lstmc.ir import Builder, Module, TensorType
from lstmc.ir.building.inlining import inline_resized, resized
from lstmc.ir.calling.signature import as_array, name_list
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import shape_text


def specialize(
    module: Module,
    *,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Iterable[Dim | str]] | None = None,
) -> Module:
    """The module with the `constants` as inputs no longer, and with the inputs in `shapes` narrowed to them.

    A size that is already a number cannot become a symbol. It changes no rounding, and folds nothing.
    """
    inputs = module.inputs
    constants, shapes = by_input("constants", constants, inputs), by_input("shapes", shapes, inputs)
    if not constants and not shapes:
        return module
    arrays = {name: as_array(x, inputs[name].dtype, f"the constant {name!r}") for name, x in constants.items()}
    given = [(name, TensorType(shape).shape) for name, shape in shapes.items()]
    given += [(name, array.shape) for name, array in arrays.items() if array.shape != inputs[name].shape]
    bindings, sizes = _bind_sizes(module, given)

    b = Builder(sizes)
    arguments = [
        b.constant(arrays[name], name=name) if name in arrays else b.input(name, resized(tensor, bindings))
        for name, tensor in inputs.items()
    ]
    main = module.main
    results = inline_resized(b, main, arguments, bindings, {}) if bindings else b.inline(main, arguments)
    return b.module(module.named(results))


def by_input(option: str, given: Any, inputs: Collection[str], optional: Container[str] = ()) -> Mapping[str, Any]:
    """Check an option that is a dict by input name. It may also name the `optional` inputs, which no error lists."""
    if not isinstance(given, Mapping | None):
        raise Error(f"{option} must be a dict by input name, not {type(given).__name__}")
    for name in given or ():
        if name not in inputs and name not in optional:
            raise Error(
                f"{option} names {name!r}, which is not an input{suggestion(name, inputs)}; "
                f"the model takes {name_list(list(inputs))}"
            )
    return given or {}


def _bind_sizes(module: Module, given: Sequence[tuple[str, Shape]]) -> tuple[dict[str, Dim], Sizes]:
    """What each of the module's symbols becomes, and the constraints between the symbols that are left."""
    inputs, sizes = module.inputs, Sizes(unify=True)
    bindings: dict[str, Dim] = {}

    def mismatch(name: str, shape: Shape, cause: str = "") -> Error:
        taken = shape_text(inputs[name].shape)
        return Error(f"input {name!r} is given the shape {shape_text(shape)}, but the model takes {taken}{cause}")

    for name, shape in given:
        if len(shape) != inputs[name].rank:
            raise mismatch(name, shape)
        for old, new in zip(inputs[name].shape, shape, strict=True):
            for symbol in dims.symbols(new):
                sizes.declare(symbol)
            if isinstance(old, int) and old != new:
                raise mismatch(name, shape, "; a size that the model fixes cannot change")
            if bound := dims.symbol_name(old):
                bindings.setdefault(bound, new)

    def where(*used: Dim) -> str:
        names = dict.fromkeys(name for dim in used for name in dims.symbols(dim) if name in bindings)
        return ", ".join(f"{name} = {bindings[name]}" for name in names)

    for symbol in module.symbols:
        sizes.declare(symbol)
    for name, shape in given:
        for old, new in zip(inputs[name].shape, shape, strict=True):
            if not sizes.match(dims.substitute(old, bindings), new):
                raise mismatch(name, shape, f", with {where(old)}")
    for fact in module.constraints:
        if not sizes.assume(fact.substituted(bindings)):
            needed_by = f" (for {fact.origin})" if fact.origin else ""
            raise IRError(f"the model needs {fact}{needed_by}, but is given {where(fact.left, fact.right)}")
    return bindings, sizes
