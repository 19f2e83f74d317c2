import ctypes
import gc
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lstmc
from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host.jit import jit_module
from lstmc.backend.llvm.host.linker import link
from lstmc.backend.llvm.targets import host_target, resolve_target
from lstmc.compiler.driver import Compiler
from lstmc.compiler.options import Options
from tests.backend.llvm.harness import mapped
from tests.compiler.export.toolchain import emulated, run

FILL = """
define void @fill(ptr %out, i64 %count) {
entry:
  %frame = alloca [100000 x i8]
  store volatile i8 0, ptr %frame
  store volatile ptr %frame, ptr %out
  br label %loop
loop:
  %index = phi i64 [0, %entry], [%next, %loop]
  %address = getelementptr i32, ptr %out, i64 %index
  store i32 0, ptr %address
  %next = add i64 %index, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %loop, label %done
done:
  ret void
}
"""


def library_returning(number):
    return mapped(f"define i64 @number() {{ ret i64 {number} }}", host_target())


def number_in(library):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("number"))()


def test_libraries_are_independent():
    first, second = library_returning(1), library_returning(2)
    assert (number_in(first), number_in(second)) == (1, 2)
    del first
    assert number_in(second) == 2


@pytest.mark.parametrize("triple", ["x86_64-linux", "x86_64-windows", "aarch64-windows", "aarch64-macos"])
def test_llvm_adds_no_calls(triple):
    text = machine.assembly(FILL, resolve_target(triple, None))
    assert not any(name in text for name in ("memset", "bzero"))
    assert ("chkstk" in text) == ("windows" in triple)  # where a frame of over a page must be probed


def test_a_missing_symbol_is_an_exception():
    text = "declare i64 @absent()\ndefine i64 @number() {\n%n = call i64 @absent()\nret i64 %n\n}"
    with pytest.raises(AttributeError, match="absent"):
        number_in(mapped(text, host_target()))


def test_threads_compile_while_the_collector_frees_libraries():
    def compile_and_drop(number):
        cycle = [library_returning(number)]
        cycle.append(cycle)
        gc.collect(0)
        return number_in(cycle[0])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(compile_and_drop, range(60))) == list(range(60))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dropping_a_library_unmaps_its_code():
    def executable(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, permissions, *_ = line.split()
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address < end:
                assert not {"w", "x"} <= set(permissions)
                return "x" in permissions
        return False

    library = library_returning(1)
    address = library.address("number")
    assert executable(address)
    del library
    assert not executable(address)


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_fork_and_exit_during_another_threads_compilation():
    script = """
        import os, threading
        from tests.backend.llvm.test_machine import library_returning, number_in

        def churn():
            while True:
                number_in(library_returning(1))

        kept = library_returning(5)
        threading.Thread(target=churn, daemon=True).start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                os._exit(number_in(kept) + number_in(library_returning(2)))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    """
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=root, check=True, timeout=120)


# It maps the image at standard input, and points each import at a function that does nothing, as `__chkstk` may.
LOADER = """
#define _DEFAULT_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
__asm__("nothing: ret");
extern char nothing[];
int main(void) {
    static _Alignas(64) char weights[WEIGHTS + 1], workspace[1 << 20];
    static float x[COUNT], y[COUNT];
    char *image = mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *address = nothing;
    void *arrays[] = {x, y};
    int64_t sizes[] = {COUNT / 8};
    if (!fread(image, SIZE, 1, stdin) || !fread(x, sizeof x, 1, stdin) || !fread(weights, WEIGHTS, 1, stdin)) return 1;
    for (int *at = (int[]){IMPORTS 0}; *at; at++) memcpy(image + *at, &address, 8);
    mprotect(image, SIZE, PROT_READ | PROT_EXEC);
    __builtin___clear_cache(image, image + SIZE);
    ((void (CONVENTION *)(void *, int64_t))(image + FILL))(workspace, 2);
    int status = ((int (CONVENTION *)(void *, void *, void *, void *, void *))(image + ENTRY))(
        arrays, sizes, weights, workspace, 0);
    fwrite(y, sizeof y, 1, stdout);
    return status;
}
"""


@pytest.mark.parametrize("system", ["linux", "macos", "windows"])
@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_the_image_for_each_system_runs_wherever_it_is_mapped(architecture, system, tmp_path):
    x, w = np.linspace(-9, 9, 24, dtype="float32").reshape(3, 8), np.eye(8, k=1, dtype="float32") + 0.25
    module = lstmc.trace(lambda x: lstmc.ops.sin(x @ w), lstmc.TensorType(("T", 8), "float32"))
    plan = Compiler(module, Options()).plan(resolve_target(f"{architecture}-{system}", None))
    image = link(f"{jit_module(plan)}\n{FILL}", plan.target)
    assert list(image.imports) == ["__chkstk"] * (system == "windows")

    weights = plan.weights.fill(np.zeros(plan.weights.size, np.uint8)).tobytes()
    macros = {"SIZE": len(image.content), "WEIGHTS": len(weights), "COUNT": x.size}
    macros |= {"ENTRY": image.exports["model.entry"], "FILL": image.exports["fill"]}
    macros["IMPORTS"] = "".join(f"{offset}," for offset in image.imports.values())
    macros["CONVENTION"] = "__attribute__((ms_abi))" * ((architecture, system) == ("x86_64", "windows"))
    other = emulated(architecture, None, "max")
    options = [f"-D{name}={value}" for name, value in macros.items()]
    run(other.compiler, *options, "-x", "c", "-", "-o", tmp_path / "main", input=LOADER.encode())
    y = run(*other.emulator, tmp_path / "main", input=image.content + x.tobytes() + weights)
    np.testing.assert_allclose(np.frombuffer(y, "float32").reshape(3, 8), np.sin(x @ w), atol=1e-5)
