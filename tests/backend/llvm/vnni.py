"""Stand-ins for vpdpbusd, which neither QEMU nor every test machine runs.

Intel's manual: each 32-bit lane gains four products of an unsigned byte of the first source and a signed byte of
the second, without saturation.
"""

import ctypes
import re

from llvmlite import ir

from lstmc.backend.llvm import machine
from lstmc.ir.types import INT32
from tests.compiler.export.toolchain import run


def in_portable_ir(sums, factors, weights):
    """For any vector width."""
    products = (factors.astype(INT32) * weights.astype(INT32)).value
    for first in range(4):
        mask = ir.VectorType(ir.IntType(32), sums.lanes)(list(range(first, 4 * sums.lanes, 4)))
        sums += sums.wrap(sums.builder.shuffle_vector(products, products, mask))
    return sums


def _in_avx2(match):
    signed, unsigned, sums = match.groups()
    a, b, total = [name for name in (f"%ymm{n}" for n in range(6)) if name not in match.groups()][:3]
    lines = [f"vmovdqu {name}, saved+{32 * n}(%rip)" for n, name in enumerate((a, b, total))]
    lines += [f"vmovdqa {sums}, {total}"]
    for shift in (0, 8):  # the odd bytes, then the even ones
        lines += [f"vpsllw ${shift}, {unsigned}, {a}", f"vpsrlw $8, {a}, {a}", f"vmovdqu {signed}, {b}"]
        lines += [f"vpsllw ${shift}, {b}, {b}", f"vpsraw $8, {b}, {b}", f"vpmaddwd {a}, {b}, {a}"]
        lines += [f"vpaddd {a}, {total}, {total}"]
    lines += [f"vmovdqa {total}, {sums}"]
    return "\n".join(lines + [f"vmovdqu saved+{32 * n}(%rip), {name}" for n, name in enumerate((a, b, total))])


def load_in_avx2(monkeypatch, folder):
    """Makes the JIT run LLVM's own code for AVX-VNNI, with only that one instruction replaced."""

    def link(module, target):
        pattern = r"\{vex\}\s+vpdpbusd\s+(.*), (%ymm\d+), (%ymm\d+)"
        text, count = re.subn(pattern, _in_avx2, machine.assembly(module, target))
        assert count
        path = folder / f"{len(list(folder.iterdir()))}.so"
        source = f"{text}\n.lcomm saved, 96\n".encode()
        run("gcc", "-shared", "-Wl,-Bsymbolic", "-x", "assembler", "-", "-o", path, input=source)
        return path

    class SharedLibrary:
        def __init__(self, path, values):
            self._library = ctypes.CDLL(path)
            for name, value in values.items():
                ctypes.c_uint64.in_dll(self._library, name).value = value

        def address(self, symbol):
            return ctypes.cast(self._library[symbol], ctypes.c_void_p).value

    monkeypatch.setattr("lstmc.backend.llvm.host.jit.link", link)
    monkeypatch.setattr("lstmc.backend.llvm.host.loading.MappedImage", SharedLibrary)
