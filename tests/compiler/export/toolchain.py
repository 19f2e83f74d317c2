"""Builds and runs programs around exported models: in C, natively or under QEMU, and in JavaScript."""

import json
import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from lstmc.backend.llvm.export.javascript import _array_class
from lstmc.ir.calling.signature import Signature, shape_at
from tests.hosts import runnable_targets

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


def run(*command, **options):
    """The standard output of a tool that must succeed. Without the tool, the test is skipped."""
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    result = subprocess.run(command, capture_output=True, timeout=300, **options)
    assert result.returncode == 0, (result.returncode, result.stderr.decode())
    return result.stdout


@dataclass(frozen=True)
class Machine:
    triple: str | None = None
    cpu: str | None = None
    compiler: str = "gcc"
    emulator: tuple[str, ...] = ()

    def run_c(self, folder, source, *objects, stdin=b""):
        (folder / "main.c").write_text(source)
        run(self.compiler, "-std=c99", *STRICT, "main.c", *objects, "-lm", "-o", "main", cwd=folder)
        return run(*self.emulator, str(folder / "main"), input=stdin, cwd=folder)


@dataclass(frozen=True)
class Board:
    """A Cortex-M with no system. Only the compiler's own helpers are linked in."""

    cpu: str
    board: str
    triple: str = "thumbv7em-none-eabihf"

    def run_c(self, folder, source, *objects, stdin=b""):
        for name in ("stdio.h", "stdlib.h", "string.h"):
            (folder / name).write_text("")
        (folder / "main.c").write_text(source)
        (folder / "input").write_bytes(stdin)
        run(
            *("arm-none-eabi-gcc", f"-mcpu={self.cpu}", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"),
            *("-ffreestanding", "-nostdlib", "-I.", "-include", Path(__file__).with_name("board.h")),
            *("-Wl,--section-start=.vectors=0,-Ttext=0x400,-e,reset", "main.c", *objects, "-lgcc", "-o", "main"),
            cwd=folder,
        )
        options = ("-display", "none", "-nic", "none", "-monitor", "none", "-serial", "none", "-semihosting")
        run("qemu-system-arm", "-M", self.board, *options, "-kernel", "main", cwd=folder)
        return (folder / "output").read_bytes()


def armv7(cpu):
    emulator = ("qemu-arm", "-cpu", cpu, "-L", "/usr/arm-linux-gnueabihf")
    return Machine("armv7-linux-gnueabihf", cpu, "arm-linux-gnueabihf-gcc", emulator)


def emulated(architecture, cpu, qemu_cpu):
    triple = f"{architecture}-linux-gnu"
    libraries = () if platform.machine() == architecture else ("-L", f"/usr/{triple}")
    return Machine(triple, cpu, f"{triple}-gcc", (f"qemu-{architecture}", "-cpu", qemu_cpu, *libraries))


HOST = Machine()
# The baseline runs under QEMU instead, where any later instruction would show.
NAMED = {cpu: Machine(cpu=cpu) for cpu in runnable_targets() if cpu != "baseline"}
EMULATED = {"aarch64": emulated("aarch64", None, "cortex-a53")}
if platform.machine() == "x86_64":
    EMULATED["x86-64"] = emulated("x86_64", "baseline", "Opteron_G1")  # SSE2 and nothing later

WEB = "wasm32"
SHIPPED = {
    "portable": Machine(cpu="portable"),
    "cortex-a8": armv7("cortex-a8"),
    "cortex-a7": armv7("cortex-a7"),
    "cortex-m4": Board("cortex-m4", "mps2-an386"),
    "cortex-m7": Board("cortex-m7", "mps2-an500"),
    "wasm32": WEB,
}
if platform.machine() == "x86_64":
    SHIPPED |= {f"portable-{cpu}": emulated("x86_64", "portable", cpu) for cpu in ("Nehalem", "Haswell")}

_SCRIPT = """
import { readFileSync, writeFileSync } from "node:fs";
import { load } from "./model.mjs";

const { calls, fed, kept, sizes, streams } = JSON.parse(readFileSync("call.json"));
const model = await load();
const [runner, input, written] = [streams ? model.stream() : model, new Uint8Array(readFileSync("input")), []];
for (let call = 0, at = 0; call < calls; call++) {
  const arrays = fed.map(([name, type, size]) => [name, new globalThis[type](input.buffer.slice(at, (at += size)))]);
  const outputs = runner.run(Object.fromEntries(arrays), sizes);
  written.push(...kept.map((name) => Buffer.from(outputs[name].buffer)));
}
writeFileSync("output", Buffer.concat(written));
"""

# Every buffer starts as NaN, and is no more aligned than its type asks. The workspace ends at a fence.
_DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"

static char *buffer(size_t size, size_t skew) {{ return (char *)memset(malloc(size + skew), 255, size + skew) + skew; }}
#define READ(data, size) if (fread(data, 1, size, stdin) != size) return 100;

int main(void) {{
    size_t size = model_workspace_size({dimensions});
    char *workspace = buffer(size + 64, 1);
    {before}
    for (int call = 0; call < {calls}; call++) {{
        {reads}
        int status = model_run({arguments});
        if (status != model_OK) return status;
        {writes}
    }}
    for (size_t i = size; i < size + 64; i++) if (workspace[i] != (char)255) return 101;
    return 0;
}}
"""


def run_javascript(folder, script):
    (folder / "main.mjs").write_text(script)
    return run("node", "main.mjs", cwd=folder)


def call_from_c(model, folder, inputs, *, machine=HOST, carry=None):
    """Like `Model.run`. With `carry`, like `Stream.run_many`, and each state is one buffer updated in place.

    For `WEB`, the calls go through the ES module instead.
    """
    if carry is None:
        outputs = call_from_c(model, folder, {name: x[None] for name, x in inputs.items()}, machine=machine, carry={})
        return {name: array[0] for name, array in outputs.items()}
    (calls,) = {len(array) for array in inputs.values()}
    sizes = Signature.of(model.module).sizes_given_by({name: array.shape[1:] for name, array in inputs.items()})

    before, reads, writes, variables, layout = [], [], [], {}, []
    for role, tensors in (("in", model.inputs), ("out", model.outputs)):
        for name, tensor in tensors.items():
            variable = variables[role, name] = f"{role}{len(variables)}"
            size = int(np.prod(shape_at(tensor, sizes))) * tensor.dtype.itemsize
            before.append(f"void *{variable} = buffer({size}, {tensor.dtype.itemsize});")
            if role == "in" and name in carry:
                before.append(f"memset({variable}, 0, {size});")
            elif role == "in":
                reads.append(f"READ({variable}, {size})")
            elif fed := [state for state, source in carry.items() if source == name]:
                before.append(f"{variable} = {variables['in', fed[0]]};")
            else:
                writes.append(f"fwrite({variable}, 1, {size}, stdout);")
                layout.append((name, tensor, size))
    dimensions = [str(sizes[symbol]) for symbol in model.module.symbols]
    source = _DRIVER.format(
        dimensions=", ".join(dimensions),
        before="\n".join(before),
        calls=calls,
        reads="\n".join(reads),
        arguments=", ".join([*dimensions, *variables.values(), "workspace"]),
        writes="\n".join(writes),
    )
    fed = [inputs[name].astype(tensor.dtype) for name, tensor in model.inputs.items() if name not in carry]
    stdin = b"".join(array[call].tobytes() for call in range(calls) for array in fed)
    if machine is WEB:
        model.export(folder / "model.wasm", carry=carry)
        names = [name for name in model.inputs if name not in carry]
        arrays = [[name, _array_class(x.dtype), x[0].nbytes] for name, x in zip(names, fed, strict=True)]
        kept = [name for name, *_ in layout]
        call = {"calls": calls, "fed": arrays, "kept": kept, "sizes": sizes, "streams": bool(carry)}
        (folder / "call.json").write_text(json.dumps(call))
        (folder / "input").write_bytes(stdin)
        run_javascript(folder, _SCRIPT)
        stdout = (folder / "output").read_bytes()
    else:
        model.export(folder / "model.o", target=machine.triple, cpu=machine.cpu, carry=carry)
        stdout = machine.run_c(folder, source, "model.o", stdin=stdin)
    written = np.frombuffer(stdout, np.uint8).reshape(calls, -1)
    parts = np.split(written, np.cumsum([size for *_, size in layout]), axis=1)
    return {
        name: np.frombuffer(part.tobytes(), tensor.dtype).reshape(calls, *shape_at(tensor, sizes))
        for (name, tensor, _), part in zip(layout, parts, strict=False)
    }
