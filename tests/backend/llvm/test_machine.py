import ctypes
import gc
import struct
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.targets import host_target, resolve_target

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
    return machine.Library(f"define i64 @number() {{ ret i64 {number} }}", host_target())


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
    with pytest.raises(RuntimeError):
        number_in(machine.Library(text, host_target()))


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


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")
@pytest.mark.parametrize("has_jit_link", [True, False] if host_target().is_x86 else [True])
def test_compiling_beside_an_array_of_over_2_gib(has_jit_link):
    """The only free page above the array is one of the two that code and constants need."""
    script = f"""
        import mmap
        import numpy as np
        import lstmc
        from lstmc.backend.llvm import machine

        machine._HAS_JIT_LINK = {has_jit_link}
        x = np.linspace(-2, 2, 64, dtype="float32")
        module = lstmc.trace(lstmc.ops.tanh, x)
        warm = lstmc.compile(module)

        def page():
            return np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)

        first, array, pages = page(), np.zeros(3 << 30, np.uint8), [page()]
        while pages[-1].ctypes.data > array.ctypes.data:
            pages.append(page())
        del first
        (y,) = lstmc.compile(module).run(dict.fromkeys(module.inputs, x)).values()
        np.testing.assert_allclose(y, np.tanh(x), atol=1e-6)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=Path(__file__).parents[3], check=True)


def test_windows_code_of_the_large_model_needs_no_section_to_be_near_another():
    text = "define float @f(float %x) {\n%a = alloca [99 x i8]\nstore volatile i8 0, ptr %a\n"
    text += "%y = fadd float %x, 1.5\nret float %y\n}"

    def relocation_types(code_model):
        code = machine.object_code(text, resolve_target("x86_64-windows", None), code_model)
        sections = [struct.unpack_from("<24xI4xH", code, 20 + 40 * n) for n in range(code[2])]
        return {struct.unpack_from("<8xH", code, start + 10 * n)[0] for start, count in sections for n in range(count)}

    addr64, rel32 = 1, 4  # IMAGE_REL_AMD64_*, in Microsoft's PE format specification
    assert (relocation_types("small"), relocation_types("large")) == ({rel32}, {addr64})
