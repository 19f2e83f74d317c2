"""`load_library`, portable code, the check of the CPU, and what an export reports."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import lstmc
from lstmc.backend.llvm.targets import host_target
from tests.cases import ROOT, Case
from tests.compiler.export.toolchain import emulated, run
from tests.layers import assert_identical, random_floats, recurrent_layer

SPANS = """<ir_version: 9, opset_import: ["": 18]>
g (float[T] x, int64 n) => (int64[1, K] where, int64[N] counted) <int64 zero = {0}, int64 one = {1}> {
    where = NonZero(x)
    counted = Range(zero, n, one)
}"""


def scaling(factor):
    return lstmc.compile(lstmc.trace(lambda x: {"y": x * factor}, lstmc.TensorType((2,))), backend="interpreter")


def test_a_library_runs_and_streams_as_its_model(tmp_path):
    case = Case("models/dtln_1")
    model, carry = lstmc.compile(case.model, threads=1), case.settings["carry"]
    library = lstmc.load_library(model.export(tmp_path / "dtln.so", carry=carry).path)
    inputs, frames = case.arrays("inputs"), case.arrays("stream_inputs")
    assert isinstance(library, lstmc.Model) and (library.inputs, library.outputs) == (model.inputs, model.outputs)
    assert_identical(library._shortcut(inputs), model.run(inputs))
    assert_identical(pickle.loads(pickle.dumps(library))._executable.run_checked(inputs), model.run(inputs))
    for stream in (library.stream(), library.stream(carry=carry)):
        case.assert_matches(stream.run_many(frames), "stream_expected")
    with pytest.raises(lstmc.Error, match="missing input"):
        library.run({})
    for needs_graph in (lambda: library.module, lambda: library.pool(2), lambda: library.export(tmp_path / "a.o")):
        with pytest.raises(lstmc.Error, match="no graph"):
            needs_graph()

    script = "import sys, lstmc; lstmc.load_library(sys.argv[1]).stream(); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, tmp_path / "dtln.so"], cwd=ROOT, text=True)
    assert not {"llvmlite", "ml_dtypes", "onnx", "lstmc.passes"} & set(imported.split())


def test_a_library_streams_blocks_and_finds_sizes(tmp_path):
    model, x = (
        lstmc.compile(recurrent_layer("GRU", features=3, hidden=5), backend="interpreter"),
        random_floats(7, 2, 3),
    )
    library = lstmc.load_library(model.export(tmp_path / "gru.so", along="T").path)
    name = next(iter(model.outputs))
    for stream in (library.stream(), library.stream(along="T")):
        blocks = [stream.run({"x": block})[name] for block in (x[:3], x[:0], x[3:])]
        np.testing.assert_allclose(np.concatenate(blocks), model.run({"x": x})[name], atol=1e-5)

    model = lstmc.compile(onnx.parser.parse_model(SPANS), backend="interpreter")
    library = lstmc.load_library(model.export(tmp_path / "spans.so", cpu="portable").path)
    for x in ([0, 1, 0, 2], np.array([0, 1, 0, 2], "float32")):
        outputs = library.run({"x": x, "n": np.array(3)})
        assert {name: y.tolist() for name, y in outputs.items()} == {"where": [[1, 3]], "counted": [0, 1, 2]}


def test_a_replaced_library_is_loaded_anew_and_a_bad_one_refused(tmp_path):
    path = tmp_path / "a.so"
    libraries = [lstmc.load_library(scaling(factor).export(path).path) for factor in (2, 3)]
    assert [library.run({"x": [1, 1]})["y"][0] for library in libraries] == [2, 3]
    with pytest.raises(lstmc.Error, match="no longer"):
        pickle.loads(pickle.dumps(libraries[0]))
    (tmp_path / "cut.so").write_bytes(path.read_bytes()[:-100])
    run("llvm-objcopy", "--strip-sections", path, bare := tmp_path / "bare.so")
    assert lstmc.load_library(bare).run({"x": [1, 1]})["y"][0] == 3
    (tmp_path / "bare and cut.so").write_bytes(bare.read_bytes()[:-100])
    scaling(2).export(tmp_path / "pool.so", pool=True)
    for name, message in {
        "cut.so": "truncated",
        "bare and cut.so": "truncated",
        "a.h": "not a shared",
        "none.so": "cannot read",
        "pool.so": "pool",
    }.items():
        with pytest.raises(lstmc.Error, match=message):
            lstmc.load_library(tmp_path / name)


def test_each_library_is_mapped_once_and_outlives_its_file(tmp_path):
    path, other = tmp_path / "a.so", scaling(7).export(tmp_path / "b.so", name="a").path
    first = lstmc.load_library(scaling(5).export(path).path)
    path.write_bytes(other.read_bytes())  # into the same file, as cp writes
    second = lstmc.load_library(path)

    def held():
        return Path("/proc/self/maps").read_text().count("lstmc library"), len(os.listdir("/proc/self/fd"))

    before = held()
    again = [lstmc.load_library(path), lstmc.load_library(other), pickle.loads(pickle.dumps(second))]
    assert held() == before and before[0]
    assert [library.run({"x": [1, 1]})["y"][0] for library in (first, second, *again)] == [5, 7, 7, 7, 7]


def test_damage_to_a_library_is_seen_but_stripping_is_none(tmp_path):
    w = np.full((16, 16), 1.2345, "float32")
    path = lstmc.compile(lstmc.trace(lambda x: x @ w, w), backend="interpreter").export(tmp_path / "a.so").path
    content, expected = path.read_bytes(), lstmc.load_library(path).run({"x": w})
    run("llvm-objcopy", "-O", "binary", "--only-section=.text", path, code := tmp_path / "code")
    for part in (w[0].tobytes(), code.read_bytes(), b'"outline"', b'"checksum"'):
        damaged = bytearray(content)
        damaged[content.index(part) + len(part) // 2] ^= 1
        (tmp_path / "damaged.so").write_bytes(damaged)
        with pytest.raises(lstmc.Error, match="damaged"):
            lstmc.load_library(tmp_path / "damaged.so")
    run("strip", path)
    assert_identical(lstmc.load_library(path).run({"x": w}), expected)


def test_a_library_from_before_checksums_loads(tmp_path):
    content = scaling(11).export(tmp_path / "a.so").path.read_bytes()
    at = content.index(b', "checksum"')
    (tmp_path / "old.so").write_bytes(content[:at] + b" " * 24 + content[at + 24 :])
    assert lstmc.load_library(tmp_path / "old.so").run({"x": [1, 1]})["y"][0] == 11


@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
def test_portable_code_has_every_width_and_the_weights_once(precision, tmp_path):
    source = recurrent_layer("LSTM", features=64, hidden=128)
    model = lstmc.compile(source, precision=precision, shapes={"x": (3, 1, 64)}, backend="interpreter")
    portable, single = (model.export(tmp_path / f"{x}.o", target="x86_64-linux", cpu=x) for x in ("portable", "avx2"))
    assert portable.weight_bytes < 1.1 * single.weight_bytes
    assert single.weight_bytes < single.flash_bytes < single.path.stat().st_size
    assert single.live_bytes <= single.workspace_bytes < 1.2 * single.live_bytes
    assert f"{single.workspace_bytes:,} bytes of workspace" in str(single)
    code = run("x86_64-linux-gnu-objdump", "-d", portable.path)
    assert b"%zmm" in code and b"%ymm" in code and (b"vpdpbusd" in code) == (precision == "int8")


@pytest.mark.parametrize(
    ("architecture", "cpu", "statuses"),
    [
        *[("x86_64", "avx2", {"Nehalem": 6, "Haswell": 0, "Haswell,-xsave": 6, "Haswell,-bmi2": 6})]
        * host_target().is_x86,
        *[("x86_64", "avx512", {"Haswell": 6}), ("x86_64", "portable", {"Opteron_G1": 0})] * host_target().is_x86,
        ("aarch64", "cortex-a76", {"cortex-a53": 6, "cortex-a76": 0}),
    ],
)
def test_the_check_of_the_cpu(architecture, cpu, statuses, tmp_path):
    model = lstmc.compile(recurrent_layer("GRU", features=64, hidden=64), precision="int8", backend="interpreter")
    model.export(tmp_path / "net.o", target=f"{architecture}-linux", cpu=cpu)
    source = '#include <stdio.h>\n#include "net.h"\nint main(void) { printf("%d", net_check_cpu()); return 0; }\n'
    found = {name: int(emulated(architecture, cpu, name).run_c(tmp_path, source, "net.o")) for name in statuses}
    assert found == statuses


@pytest.mark.parametrize("target", ["x86_64-windows-msvc", "aarch64-windows-msvc"])
def test_windows_objects_have_unwind_tables(target, tmp_path):
    content = scaling(2).export(tmp_path / "a.obj", target=target, cpu="portable").path.read_bytes()
    assert b".pdata" in content and b".xdata" in content


def test_cortex_m_code_that_would_need_the_c_library_is_refused(tmp_path):
    model = lstmc.compile(lstmc.trace(lstmc.ops.sqrt, lstmc.TensorType((3,), "float64")), backend="interpreter")
    with pytest.raises(lstmc.Error, match="need sqrt from the C library"):
        model.export(tmp_path / "a.o", target="thumbv7em-none-eabihf")
    assert not list(tmp_path.iterdir())
