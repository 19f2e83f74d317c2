"""What is written for each target, and what is refused."""

import os
import re
import sys

import pytest

import lstmc
from tests.compiler.export.toolchain import run
from tests.layers import recurrent_layer


@pytest.fixture(scope="module")
def model():
    layer = lstmc.nn.LSTM(7, 33)
    params = layer.init(seed=0)
    inputs = lstmc.TensorType(("T", "B", 7)), lstmc.TensorType(("B",), "int64")
    module = lstmc.trace(lambda x, lengths: layer(params, x, lengths=lengths)[0], *inputs)
    return lstmc.compile(module, precision="float16", backend="interpreter")


@pytest.mark.parametrize(
    ("target", "cpu", "needs"),
    [
        ("x86_64-linux-gnu", None, "any x86-64 CPU"),
        ("x86_64-linux-gnu", "avx2", "AVX2"),
        ("x86_64-linux-musl", "avx512", "AVX-512"),
        ("aarch64-linux-gnu", "cortex-a72", "NEON"),
    ],
)
def test_elf_objects_need_nothing_and_have_no_writable_data(model, target, cpu, needs, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    export = model.export(tmp_path / "net.o", target=target, cpu=cpu)
    assert needs in str(export) and needs in export.header.read_text()
    assert run("nm", "-u", export.path) == b""
    symbols = set(run("nm", "-g", "--format=just-symbols", export.path).split())
    assert symbols - {b"net_check_cpu", b"net_addresses"} == {b"net_run", b"net_workspace_size"}
    sections = run("readelf", "--section-details", export.path).decode()
    assert "ALLOC, EXEC" in sections and "WRITE" not in sections
    assert ".note.GNU-stack" in sections


@pytest.mark.parametrize(
    ("target", "cpu", "magic", "symbol"),
    [
        ("x86_64-apple-darwin", "haswell", b"\xcf\xfa\xed\xfe\x07\0\0\1", b"_net_run"),
        ("arm64-apple-darwin", "apple-m1", b"\xcf\xfa\xed\xfe\x0c\0\0\1", b"_net_run"),
        ("x86_64-windows-msvc", "avx512", b"\x64\x86", b"net_run"),
        ("x86_64-w64-mingw32", None, b"\x64\x86", b"net_run"),
        ("aarch64-windows-msvc", None, b"\x64\xaa", b"net_run"),
    ],
)
def test_objects_for_other_systems(model, target, cpu, magic, symbol, tmp_path):
    content = model.export(tmp_path / "net.o", target=target, cpu=cpu).path.read_bytes()
    assert content.startswith(magic) and symbol in content
    assert not re.search(b"chkstk|memcpy|memset|bzero|hfsf|sfhf", content)
    if "darwin" not in target:
        assert content[4:8] == bytes(4), "a time stamp"


@pytest.mark.parametrize(
    ("target", "facts"),
    [
        ("arm64-apple-ios", ["Mach-O arm64", "Platform: ios\n"]),
        ("arm64-apple-ios-simulator", ["Mach-O arm64", "Platform: iossimulator"]),
        ("x86_64-apple-ios", ["Mach-O 64-bit x86-64", "Platform: iossimulator"]),
        ("aarch64-linux-android21", ["elf64-littleaarch64"]),
        ("x86_64-linux-android", ["elf64-x86-64"]),
        ("armv7a-linux-androideabi21", ["elf32-littlearm"]),
    ],
)
def test_objects_for_phones_need_nothing_else(target, facts, tmp_path):
    model = lstmc.compile(recurrent_layer("RNN", batch=1, hidden=4), backend="interpreter")
    path = model.export(tmp_path / "net.o", target=target).path
    about = run("llvm-readobj", "--macho-version-min", path).decode()
    assert all(fact in about for fact in facts), about
    assert b"net_run" in run("llvm-nm", "--defined-only", "--extern-only", path)
    assert all(name.startswith(b"__aeabi_") for name in run("llvm-nm", "-uj", path).split())
    if "android" in target:
        run("ld.lld", "-shared", "-z", "text", "--fatal-warnings", path, "-o", tmp_path / "net.so")


def test_another_process_writes_the_same_bytes(model, tmp_path):
    run("gcc", "--version")
    model.module.save(tmp_path / "net.lir")
    script = "import lstmc\nmodel = lstmc.compile('../net.lir', precision='float16', backend='interpreter')\n"
    script += "model.export('net.o')\nmodel.export('net.so')"
    written = []
    for seed in "12":
        (tmp_path / seed).mkdir()
        run(sys.executable, "-c", script, cwd=tmp_path / seed, env=os.environ | {"PYTHONHASHSEED": seed})
        written.append({path.name: path.read_bytes() for path in (tmp_path / seed).iterdir()})
    assert written[0].keys() == {"net.o", "net.so", "net.h"}
    assert written[0] == written[1]


def test_cc_can_be_a_cross_compiler_with_flags(model, tmp_path, monkeypatch):
    run("aarch64-linux-gnu-gcc", "--version")
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc -s")
    export = model.export(tmp_path / "-a b,é.SO", target="aarch64-linux-gnu")
    description = run("readelf", "--file-header", "--dynamic", export.path)
    assert b"AArch64" in description and b"NEEDED" not in description


@pytest.mark.parametrize(
    ("file_name", "options", "compiler", "message"),
    [
        ("net.so", {}, "no-such-compiler", "needs a C compiler.*'no-such-compiler'.*object file"),
        ("net.so", {}, "'gcc", "not a command"),
        ("net.so", {}, "false", "could not link net.so"),
        ("net.so", {}, "true", "could not link net.so"),
        ("net.so", {"target": "x86_64-windows"}, "", "with .dll for a shared library"),
        ("net.h", {}, "", "end the name with .o"),
        ("net", {}, "", "end the name with .o"),
        ("absent/net.o", {}, "", "no such file or directory"),
        ("net.so", {}, "sh -c 'cat model.o > /dev/full'", "no space is left to link net.so"),
        ("net.o", {"target": "mips-linux"}, "", "target 'mips-linux'"),
        ("net.o", {"cpu": "pentium"}, "", "CPU 'pentium'"),
        ("net.o", {"name": ""}, "", "prefix for C identifiers"),
        ("net.o", {"carry": {"state": "output"}}, "", "carry names the input 'state'"),
    ],
)
def test_a_refusal_leaves_earlier_files_alone(model, file_name, options, compiler, message, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    (tmp_path / "net.h").write_text("earlier")
    with pytest.raises(lstmc.Error, match=message):
        model.export(tmp_path / file_name, **options)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"net.h": "earlier"}


def test_the_code_is_not_written_without_its_header(model, tmp_path):
    (tmp_path / "net.h").mkdir()
    with pytest.raises(lstmc.Error, match="it is a folder"):
        model.export(tmp_path / "net.o")
    assert [path.name for path in tmp_path.iterdir()] == ["net.h"]


def test_a_machine_without_a_compiler(model, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(lstmc.Error, match="needs a C compiler to link it, but none was found"):
        model.export(tmp_path / "net.so")
