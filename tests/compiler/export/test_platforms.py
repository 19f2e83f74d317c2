"""Silero wherever it can be shipped, and the ES module's own behaviour. `.ci/platforms` runs many more models."""

import json
import sys

import numpy as np
import onnx
import pytest

import lstmc
from tests.cases import Case
from tests.compiler.export.toolchain import SHIPPED, call_from_c, run_javascript
from tests.layers import random_floats, recurrent_layer

PICK = """<ir_version: 9, opset_import: ["": 18]>
g (float[T] x, int64[1] at, float[1] sum) => (int64[1, K] where, float[1] next) {
    where = NonZero(x)
    picked = Gather(x, at)
    next = Add(sum, picked)
}"""


def check_silero(machine, precision, folder, frames=None):
    case = Case("models/silero")
    shapes, carry = {"input": (1, 576), "state": (2, 1, 128)}, case.settings["carry"]
    model = lstmc.compile(case.model, **case.options, shapes=shapes, precision=precision, backend="interpreter")
    inputs = {"input": case.arrays("stream_inputs")["input"][:frames]}
    found = call_from_c(model, folder, inputs, machine=SHIPPED[machine], carry=carry)["output"]
    expected = case.arrays("stream_expected")["output"][:frames]
    # Quantising the weights moves a probability by up to 0.03 on every CPU.
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.04 if precision else case.settings["atol"])


@pytest.mark.parametrize(
    ("machine", "precision"),
    [(x, None) for x in ("cortex-a8", "cortex-m7", "wasm32")]
    + [(x, "int8") for x in ("cortex-m4", "portable-Nehalem") if x in SHIPPED],
)
def test_silero(machine, precision, tmp_path):
    check_silero(machine, precision, tmp_path, frames=40)


def test_the_module_checks_its_arguments_and_keeps_state(tmp_path):
    model = lstmc.compile(onnx.parser.parse_model(PICK), backend="interpreter")
    export = model.export(tmp_path / "a #1.wasm", carry={"sum": "next"})
    assert '"where": BigInt64Array;' in export.header.read_text()
    other = lstmc.compile(recurrent_layer("GRU", features=3, hidden=2), backend="interpreter")
    other.export(tmp_path / "gru.wasm", along="T")
    x = random_floats(5, 1, 3)
    script = """
        import assert from "node:assert/strict";
        import { readFileSync } from "node:fs";
        import { load } from "./a%20%231.mjs";
        import { load as loadGru } from "./gru.mjs";

        const [model, x, at] = [await load(), Float32Array.of(0, 5, 7), BigInt64Array.of(1n)];
        const sum = Float32Array.of(1);
        const first = model.run({ x, at, sum });
        assert.equal(model.run({ x: new Float32Array(1e6).fill(1), at, sum }).where.length, 1e6);
        const pair = BigInt64Array.of(1n, 2n);
        assert.deepEqual(first, { where: pair, next: Float32Array.of(6), where_shape: pair });
        assert.throws(() => model.run({ x, at }), /missing input "sum"/);
        assert.throws(() => model.run({ x, at, sum, y: x }), /no input "y"/);
        assert.throws(() => model.run({ x: [1], at, sum }), /must be a Float32Array/);
        assert.throws(() => model.run({ x, at, sum: x }), /has 3 elements, but needs 1/);
        assert.throws(() => model.run({ x, at, sum }, { T: 2 }), /has 3 elements, but needs 2/);
        assert.throws(() => model.run({ x, at, sum }, { T: 2 ** 30 }), RangeError);
        assert.throws(() => model.run({ x, at, sum }, { U: 2 }), /no size "U"/);

        const [one, two] = [model.stream(), (await load(readFileSync("a #1.wasm"))).stream()];
        assert.deepEqual(Object.keys(one.run({ x, at })), ["where", "where_shape"]);
        assert.throws(() => two.run({ x, at: BigInt64Array.of(3n) }), { status: 3 });
        await assert.rejects(load("gru.wasm"), /not exported with this module/);

        const [stream, frames] = [(await loadGru()).stream(), Float32Array.from(FRAMES)];
        assert.throws(() => stream.run({ x: frames }), /do not give "T", "B"/);
        stream.run({ x: frames }, { B: 1 });
        stream.reset();
        const head = stream.run({ x: frames.subarray(0, 6) }, { B: 1 }).y;
        assert.throws(() => stream.run({ x: frames.subarray(1) }), RangeError);
        console.log(JSON.stringify([...head, ...stream.run({ x: frames.subarray(6) }).y]));
    """
    found = json.loads(run_javascript(tmp_path, script.replace("FRAMES", str(x.ravel().tolist()))))
    np.testing.assert_allclose(found, other.run({"x": x})["y"].ravel(), atol=1e-6)


def test_without_a_linker_it_says_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    model = lstmc.compile(onnx.parser.parse_model(PICK), backend="interpreter")
    with pytest.raises(lstmc.Error, match="pip install ziglang"):
        model.export(tmp_path / "a.wasm")


@pytest.mark.parametrize(
    "machine", [x for x in ("wasm32", "portable-Nehalem", "cortex-a7", "cortex-m4") if x in SHIPPED]
)
def test_int16_layers(machine, tmp_path):
    layer, x = lstmc.nn.GRU(64, 64), {"x": np.random.default_rng(0).standard_normal((5, 2, 64), "float32")}
    weights = layer.init(0)
    model = lstmc.compile(lstmc.trace(lambda x: layer(weights, x)[0], x["x"]), precision="int16", backend="interpreter")
    found = call_from_c(model, tmp_path, x, machine=SHIPPED[machine])["output"]
    assert 1e-6 < np.abs(found - layer(weights, x["x"])[0]).max() < 5e-4
