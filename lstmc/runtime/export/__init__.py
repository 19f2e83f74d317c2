"""`Model.export`: an object file or a shared library, with its C header."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lstmc.backend.llvm.export.functions import exported_object, fixed_workspace_size
from lstmc.backend.llvm.export.header import c_prefix, header_text
from lstmc.backend.llvm.export.interface import Interface
from lstmc.backend.llvm.targets import required_cpu, resolve_target
from lstmc.backend.plan.planner import make_plan
from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.passes import run
from lstmc.passes.batching.pooling import Pooling
from lstmc.passes.bounded import bounded
from lstmc.passes.pipeline import EXACT_PIPELINE
from lstmc.runtime.carry import checked_carry
from lstmc.runtime.export.linker import Linker, library_suffixes
from lstmc.support.files import PathLike, write_atomically

_OBJECT_SUFFIXES = (".o", ".obj")


@dataclass(frozen=True)
class Export:
    """What `Model.export` wrote."""

    path: Path
    header: Path
    name: str  # the prefix of the C names
    target: str
    cpu: str
    needs: str  # in words, what a CPU must have to run the code

    def __str__(self) -> str:
        return (
            f"Wrote {self.path} and {self.header}, with {self.name}_workspace_size and {self.name}_run.\n"
            f"The code is for {self.target}, and needs {self.needs}."
        )


def export(
    module: Module,
    path: PathLike,
    *,
    name: str | None = None,
    target: str | None = None,
    cpu: str | None = None,
    carry: Mapping[str, str] | None = None,
    pool: bool = False,
) -> Export:
    """`module` must come from the default pipeline."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"the path to write must be a string or a Path, not {type(path).__name__}")
    if name is not None and not (isinstance(name, str) and name):
        raise Error(f"the name must be a prefix for C identifiers, such as 'vad', not {name!r}")
    path, machine = Path(path), resolve_target(target, cpu)
    shared = path.suffix.lower() in library_suffixes(machine)
    if not shared and path.suffix.lower() not in _OBJECT_SUFFIXES:
        raise Error(
            f"cannot tell what to write to '{path}'; for {machine.triple}, end the name with .o for an object file "
            f"or with {library_suffixes(machine)[0]} for a shared library"
        )
    carry = checked_carry(module, {} if carry is None else carry)
    linker = Linker.find(machine) if shared else None

    prefix = c_prefix(name or path.stem.removeprefix("lib") or path.stem)
    sized = bounded(module)
    if pool and (sized.entry_sizes or sized.shapes):
        raise Error("the data decides this model's sizes, so its calls cannot be stacked; export it without pool")
    if pool:
        pooling = Pooling.of(module, carry, checks_rows=True)
        plan = make_plan(run(pooling(module), EXACT_PIPELINE), machine, pooling=pooling)
        interface = Interface(plan, prefix, {}, pooling)
    else:
        interface = Interface(make_plan(sized.module, machine), prefix, carry, bounded=sized)
    code = exported_object(interface, shared=shared)
    header, declarations = path.with_suffix(".h"), header_text(interface, fixed_workspace_size(interface))
    write_atomically({path: linker.link(code, path.name) if linker else code, header: declarations.encode()})
    return Export(path, header, prefix, machine.triple, machine.cpu, required_cpu(interface.plan.target))
