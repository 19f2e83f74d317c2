import pytest

import lstmc
from lstmc.backend.llvm import machine
from lstmc.backend.llvm.targets import ARCHITECTURES, host_target, required_cpu, resolve_target
from lstmc.ir.ops import elementwise as ops
from lstmc.ir.types import FLOAT32
from tests.backend.llvm.harness import define_map


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_llvm_knows_every_cpu_in_the_table(architecture, capfd):
    known = ARCHITECTURES[architecture]
    for cpu in known.cpus:
        target = resolve_target(f"{architecture}-{next(iter(known.systems))}", cpu)
        module = machine.new_module(target, "add")
        define_map(module, target, "add", ops.ADD, [FLOAT32] * 2, FLOAT32, target.lanes(FLOAT32))
        assert machine.object_code(module, target).startswith((b"\x7fELF", b"\0asm"))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("spelling", "triple"),
    [
        ("x86_64-pc-linux-gnu", "x86_64-unknown-linux-gnu"),
        ("x86-64-linux", "x86_64-unknown-linux-gnu"),
        ("aarch64-linux-android21", "aarch64-unknown-linux-android"),
        ("arm64-apple-darwin23.1.0", "aarch64-apple-macosx11.0.0"),
        ("arm64-apple-ios17.0", "aarch64-apple-ios13.0.0"),
        ("aarch64-apple-ios-sim", "aarch64-apple-ios14.0.0-simulator"),
        ("armv7a-linux-androideabi21", "armv7-unknown-linux-androideabi"),
        ("arm-linux-gnueabihf", "armv7-unknown-linux-gnueabihf"),
        ("wasm32", "wasm32-unknown-unknown"),
        ("AMD64-Windows", "x86_64-pc-windows-msvc"),
        ("x86_64-w64-mingw32", "x86_64-pc-windows-gnu"),
    ],
)
def test_a_triple_alone_means_its_baseline(spelling, triple):
    target = resolve_target(spelling, None)
    assert (target.triple, target.vector_bytes) == (triple, 16)
    assert required_cpu(target).startswith("any ")
    assert resolve_target(triple, None) == target


@pytest.mark.parametrize(
    ("cpu", "shape"),
    [
        ("nehalem", (16, 16, False)),
        ("sandybridge", (32, 16, False)),
        ("AVX2", (32, 16, True)),
        ("znver4", (64, 32, True)),
    ],
)
def test_the_cpu_sets_the_vectors(cpu, shape):
    target = resolve_target("x86_64-linux", cpu)
    assert (target.vector_bytes, target.vector_registers, target.has_fma) == shape


def test_the_default_is_this_machine():
    assert resolve_target(None, None) == resolve_target(None, "native") == host_target()
    assert 8 * 1024 <= host_target().l1_bytes <= host_target().l2_bytes


@pytest.mark.parametrize(
    ("triple", "cpu", "message"),
    [
        ("riscv64-linux-gnu", None, "target 'riscv64-linux-gnu' is not supported"),
        ("x86_64-linux-gnux32", None, "not supported"),
        ("x86_64", None, "and a system"),
        ("", None, "not supported"),
        ("x86_64-linux", "haswel", "did you mean 'haswell'"),
        ("x86_64-linux", "", "not known"),
        ("aarch64-linux", "avx2", "not known for aarch64"),
        ("aarch64-linux" if host_target().is_x86 else "x86_64-linux", "native", "this machine's"),
    ],
)
def test_unknown_names_are_refused(triple, cpu, message):
    with pytest.raises(lstmc.Error, match=message):
        resolve_target(triple, cpu)
