"""Makes a shared library of an object file. llvmlite has no linker, so this takes the system's C compiler."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lstmc.backend.target import Target
from lstmc.errors import Error

_USUAL_COMPILERS = ("cc", "gcc", "clang")
_LINES_SHOWN = 5


def library_suffixes(target: Target) -> tuple[str, ...]:
    return (".dll",) if "windows" in target.triple else (".dylib", ".so") if "apple" in target.triple else (".so",)


@dataclass(frozen=True)
class Linker:
    command: tuple[str, ...]
    target: Target

    @classmethod
    def find(cls, target: Target) -> Linker:
        setting = os.environ.get("CC", "")
        try:
            words = shlex.split(setting, posix=os.name == "posix")
        except ValueError as error:
            raise Error(f"CC is {setting!r}, which is not a command: {str(error).lower()}") from None
        for program in words[:1] or _USUAL_COMPILERS:
            if found := shutil.which(program):
                return cls((os.path.abspath(found), *words[1:]), target)
        cause = f"CC is {setting!r}, which was not found" if words else "none was found"
        raise Error(f"a shared library needs a C compiler to link it, but {cause}; {_remedy(target)}")

    def link(self, code: bytes, file_name: str) -> bytes:
        if "windows" in self.target.triple:
            flags = ["-shared"]
        elif "apple" in self.target.triple:
            flags = ["-dynamiclib", "-install_name", f"@rpath/{file_name}"]
        else:
            flags = ["-shared", "-nostdlib", "-Wl,-z,defs"]
        try:
            # Names are relative, so that the folder's own name cannot get into the library.
            with tempfile.TemporaryDirectory(prefix="lstmc-") as folder:
                Path(folder, "model.o").write_bytes(code)
                command = [*self.command, *flags, "-o", f"./{file_name}", "model.o"]
                result = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
                if result.returncode == 0 and Path(folder, file_name).exists():
                    return Path(folder, file_name).read_bytes()
            report = result.stderr.decode(errors="replace")
        except (OSError, ValueError) as error:
            report = str(error)
        lines = "".join(f"\n  {line}" for line in report.splitlines()[:_LINES_SHOWN])
        raise Error(f"{shlex.join(self.command)} could not link {file_name}; {_remedy(self.target)}{lines}")


def _remedy(target: Target) -> str:
    return f"set CC to a C compiler for {target.triple}, or write an object file (.o), which needs none"
