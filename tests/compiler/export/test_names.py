"""Whatever a model calls its arrays, sizes and checks stays text in every file that is written."""

import json
import re

import numpy as np
import pytest

import lstmc
from lstmc.ir import Builder, TensorType
from tests.compiler.export.toolchain import STRICT, run, run_javascript

NAMES = ['a"b', "a'b", "`${0}`", "*/ oops /*", "// x", "a\nb", "a\rb", "a\u2028b", "\udc80", "nul\0", "</script>"]
NAMES += ["__proto__", "constructor", "then", "0", "class", "int", "??/", "x\\", "y" * 90 + "*\\ /", "store <3 x i8>"]
NAMES += ["OK", "ERROR_SIZE"]
SIZES = ("__proto__", "function")


def awkward():
    """Each output is its input plus its place in the list."""
    b = Builder()
    inputs = [b.input(name, TensorType(SIZES)) for name in NAMES]
    outputs = [b.check(b.ge(x, 0), b.add(x, n), message=NAMES[n]) for n, x in enumerate(inputs)]
    return b.module(dict(zip(NAMES, outputs, strict=True)))


@pytest.fixture(scope="module")
def model():
    return lstmc.compile(awkward(), backend="interpreter")


@pytest.mark.parametrize("prefix", ["m", "in", "out"])
def test_in_c(model, prefix, tmp_path):
    assert model.export(tmp_path / "m.o", name=prefix).header.read_bytes().isascii()
    (tmp_path / "main.c").write_text('#include "m.h"\n')
    for compiler, standard in [("gcc", "c99"), ("g++", "c++11")]:
        run(compiler, f"-std={standard}", *STRICT, "-fsyntax-only", "main.c", cwd=tmp_path)


def test_in_a_library_and_in_the_cache(model, tmp_path, monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", str(tmp_path))
    library = lstmc.load_library(model.export(tmp_path / "m.so").path)
    for each in (library, *(lstmc.compile(model.module) for _ in range(2))):
        outputs = each.run(dict.fromkeys(NAMES, np.ones((1, 1), "float32")))
        assert {name: y.item() for name, y in outputs.items()} == {name: n for n, name in enumerate(NAMES, 1)}
    assert "_module" not in vars(each), "the last was a hit"


@pytest.mark.parametrize(
    ("target", "compiler"),
    [("aarch64-linux-gnu", "aarch64-linux-gnu-gcc"), ("armv7-linux-gnueabihf", "arm-linux-gnueabihf-gcc")],
)
def test_in_a_library_for_another_machine(model, target, compiler, tmp_path, monkeypatch):
    run(compiler, "--version")
    monkeypatch.setenv("CC", compiler)
    path = model.export(tmp_path / "m.so", target=target).path
    assert all(json.dumps(name).encode() in path.read_bytes() for name in NAMES)
    if target.startswith("armv7"):
        with pytest.raises(lstmc.Error, match="which is for armv7"):
            lstmc.load_library(path)


def test_in_javascript_and_its_types(model, tmp_path):
    types = model.export(tmp_path / "m.wasm").header.read_bytes().decode("ascii")
    fields = re.findall(r'^  (".*")\??: (?:Float32Array|number);$', types, re.MULTILINE)
    assert list(map(json.loads, fields)) == [*NAMES, *NAMES, *SIZES]
    script = f"""
        import assert from "node:assert/strict";
        import {{ load }} from "./m.mjs";

        const [model, names, sizes] = [await load(), {json.dumps(NAMES)}, {{ ["__proto__"]: 1 }}];
        const filled = (value) => Object.fromEntries(names.map((name, n) => [name, Float32Array.of(value(n))]));
        assert.deepEqual(model.run(filled(() => 1), sizes), filled((n) => n + 1));
        assert.throws(() => model.run(filled(() => -1), sizes), (error) => error.message.includes(names[2]));
        for (const name of ["__proto__", "constructor"]) {{
            const inputs = filled(() => 1);
            delete inputs[name];
            assert.throws(() => model.run(inputs, sizes), /missing input/);
        }}
        console.log("done");
    """
    assert run_javascript(tmp_path, script) == b"done\n"
