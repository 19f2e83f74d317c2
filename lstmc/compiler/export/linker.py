"""Makes a shared library or a .wasm file of an object. llvmlite has no linker, so this takes the system's."""

from __future__ import annotations

import errno
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lstmc.backend.llvm.targets import is_bare_metal
from lstmc.backend.target import Target
from lstmc.errors import Error

_USUAL_COMPILERS = ("cc", "gcc", "clang")
_LINES_SHOWN = 5
_WASM_STACK_BYTES = 1 << 18


def library_suffixes(target: Target) -> tuple[str, ...]:
    if is_bare_metal(target):
        return ()
    if target.architecture == "wasm32":
        return (".wasm",)
    return (".dll",) if "windows" in target.triple else (".dylib", ".so") if "apple" in target.triple else (".so",)


@dataclass(frozen=True)
class Linker:
    command: tuple[str, ...]
    target: Target

    @classmethod
    def find(cls, target: Target) -> Linker:
        if target.architecture == "wasm32":
            if found := shutil.which("wasm-ld"):
                return cls((os.path.abspath(found),), target)
            if importlib.util.find_spec("ziglang"):
                return cls((sys.executable, "-m", "ziglang", "wasm-ld"), target)
            raise Error(f"a .wasm file needs wasm-ld to link it, but none was found; {_remedy(target)}")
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
            # 32-bit Arm code calls the compiler's helpers, and Android's pages may be of 16 KiB.
            flags = ["-shared", *["-nostdlib"] * (self.target.pointer_bytes == 8), "-Wl,-z,defs"]
            flags += ["-Wl,-z,max-page-size=16384"] * ("android" in self.target.triple)
        return self._run(code, file_name, flags)

    def link_web(self, code: bytes, functions: list[str], stamp: str) -> bytes:
        """It ends with an empty custom section named `stamp`, which has under 127 bytes."""
        flags = ["--no-entry", "--strip-all", "--stack-first", "-z", f"stack-size={_WASM_STACK_BYTES}"]
        flags += [f"--export={name}" for name in (*functions, "__heap_base")]
        return self._run(code, "model.wasm", flags) + bytes([0, len(stamp) + 1, len(stamp)]) + stamp.encode()

    def _run(self, code: bytes, file_name: str, flags: list[str]) -> bytes:
        try:
            # Names are relative, so that the folder's own name cannot get into the library.
            with tempfile.TemporaryDirectory(prefix="lstmc-") as folder:
                Path(folder, "model.o").write_bytes(code)
                command = [*self.command, *flags, "-o", f"./{file_name}", "model.o"]
                result = subprocess.run(
                    command, cwd=folder, env=os.environ | {"LC_ALL": "C"}, stdin=subprocess.DEVNULL, capture_output=True
                )
                if result.returncode == 0 and Path(folder, file_name).exists():
                    return Path(folder, file_name).read_bytes()
            report = result.stderr.decode(errors="replace")
        except (OSError, ValueError) as error:
            report = str(error)
        if os.strerror(errno.ENOSPC) in report or os.strerror(errno.EDQUOT) in report:
            folder = tempfile.gettempdir()
            raise Error(f"no space is left to link {file_name} in {folder}; free some, or set TMPDIR to another folder")
        lines = "".join(f"\n  {line}" for line in report.splitlines()[:_LINES_SHOWN])
        raise Error(f"{shlex.join(self.command)} could not link {file_name}; {_remedy(self.target)}{lines}")


def _remedy(target: Target) -> str:
    if target.architecture == "wasm32":
        return "install LLVM's lld, which has it, or run `pip install ziglang`"
    return f"set CC to a C compiler for {target.triple}, or write an object file (.o), which needs none"
