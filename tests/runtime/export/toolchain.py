"""Builds and runs C programs around exported models, natively or under QEMU."""

import platform
import shutil
import subprocess
from dataclasses import dataclass

import numpy as np
import pytest

from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.calling.signature import Signature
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


def call_from_c(model, folder, inputs, *, machine=HOST, carry=None):
    """Like `Model.run`. With `carry`, like `Stream.run_many`, and each state is one buffer updated in place."""
    if carry is None:
        outputs = call_from_c(model, folder, {name: x[None] for name, x in inputs.items()}, machine=machine, carry={})
        return {name: array[0] for name, array in outputs.items()}
    model.export(folder / "model.o", target=machine.triple, cpu=machine.cpu, carry=carry)
    (calls,) = {len(array) for array in inputs.values()}
    sizes = Signature.of(model.module).sizes_given_by({name: array.shape[1:] for name, array in inputs.items()})
    shape = Evaluator(sizes).shape

    before, reads, writes, variables, layout = [], [], [], {}, []
    for role, tensors in (("in", model.inputs), ("out", model.outputs)):
        for name, tensor in tensors.items():
            variable = variables[role, name] = f"{role}{len(variables)}"
            size = int(np.prod(shape(tensor))) * tensor.dtype.itemsize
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
    written = np.frombuffer(machine.run_c(folder, source, "model.o", stdin=stdin), np.uint8).reshape(calls, -1)
    parts = np.split(written, np.cumsum([size for *_, size in layout]), axis=1)
    return {
        name: np.frombuffer(part.tobytes(), tensor.dtype).reshape(calls, *shape(tensor))
        for (name, tensor, _), part in zip(layout, parts, strict=False)
    }
