"""What `Model.export` and `Model.profile` return."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Export:
    """What `Model.export` wrote."""

    path: Path
    header: Path  # for a .wasm file, its TypeScript types
    name: str  # the prefix of the C names
    target: str
    cpu: str
    needs: str  # in words, what a CPU must have to run the code
    flash_bytes: int = 0  # code, constants and weights
    weight_bytes: int = 0
    workspace_bytes: int | None = None  # None where it depends on symbolic sizes
    live_bytes: int | None = None  # the most that temporaries and new states hold at once

    def __str__(self) -> str:
        wrote = f"{self.header}, with {self.name}_workspace_size and {self.name}_run"
        if self.path.suffix.lower() == ".wasm":
            wrote = f"{self.path.with_suffix('.mjs')}, with types in {self.header}"
        ram = "a workspace that depends on the sizes; fix them with --shape to see it"
        if self.workspace_bytes is not None:
            ram = f"{self.workspace_bytes:,} bytes of workspace, where live values need {self.live_bytes:,}"
        return (
            f"Wrote {self.path} and {wrote}.\n"
            f"The code is for {self.target}, and needs {self.needs}.\n"
            f"Flash: {self.flash_bytes:,} bytes, of which {self.weight_bytes:,} are weights. RAM: {ram}."
        )


@dataclass(frozen=True)
class KernelTime:
    """One kernel's totals for one call of the model.

    `weight_bytes` counts each reading of a right operand, and neither it nor `flops` counts zeros that are skipped.
    `terms_per_lane` is how many multiply-adds one instruction does in each lane: more than 1 for narrow types.
    `moved_bytes` counts all that it reads and writes. `instructions_per_flop` is a rough figure for the mix of ops in
    a map or a reduction, where a tanh counts as one operation. `name` is the kernel's in the plan and in the assembly.
    `threads` is how many may have shared its work. If it `skips_rows` that are masked, the counts still include them.
    """

    origin: str
    description: str
    calls: int
    seconds: float
    flops: int
    weight_bytes: int
    terms_per_lane: int = 1
    moved_bytes: int = 0
    instructions_per_flop: float = 0
    name: str = ""
    threads: int = 1
    skips_rows: bool = False
