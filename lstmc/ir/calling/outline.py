"""What a caller needs to know of a module, without its nodes. It can be stored as JSON beside native code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Application, Atom, Dim
from lstmc.ir.sizes import Constraint
from lstmc.ir.types import TensorType

if TYPE_CHECKING:
    from lstmc.ir.graph import Graph


class Outline(NamedTuple):
    """The interface of a module without its nodes. Each field is the `Graph`'s of the same name."""

    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    symbols: tuple[str, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    found: tuple[str, ...] = ()

    @classmethod
    def of(cls, module: Graph) -> Outline:
        return cls(module.inputs, module.outputs, module.symbols, module.constraints, tuple(module.found))

    @property
    def entry_constraints(self) -> list[Constraint]:
        return [fact for fact in self.constraints if set(self.found).isdisjoint(fact.symbols)]

    def to_json(self) -> dict[str, Any]:
        def listed(tensors: dict[str, TensorType]) -> list[Any]:
            return [[name, str(x.dtype), list(map(dim_to_json, x.shape))] for name, x in tensors.items()]

        return {
            "inputs": listed(self.inputs),
            "outputs": listed(self.outputs),
            "symbols": self.symbols,
            "constraints": [
                [dim_to_json(x.left), x.relation, dim_to_json(x.right), x.origin] for x in self.constraints
            ],
            "found": self.found,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Outline:
        inputs, outputs = (
            {name: TensorType(tuple(map(dim_from_json, shape)), dtype) for name, dtype, shape in data[role]}
            for role in ("inputs", "outputs")
        )
        facts = (Constraint(dim_from_json(a), sign, dim_from_json(b), why) for a, sign, b, why in data["constraints"])
        return cls(inputs, outputs, tuple(data["symbols"]), tuple(facts), tuple(data["found"]))


def dim_to_json(dim: Dim) -> Any:
    """An integer, or a list of terms `[factor, *atoms]`. An atom is a name, or `[function, left, right]`."""

    def plain(atom: Atom) -> Any:
        return atom if isinstance(atom, str) else [atom.function, dim_to_json(atom.left), dim_to_json(atom.right)]

    return dim if isinstance(dim, int) else [[factor, *map(plain, atoms)] for atoms, factor in dim.terms]


def dim_from_json(data: Any) -> Dim:
    def atom(item: Any) -> Atom:
        return item if isinstance(item, str) else Application(item[0], dim_from_json(item[1]), dim_from_json(item[2]))

    return data if isinstance(data, int) else dims.from_terms((tuple(map(atom, atoms)), n) for n, *atoms in data)
