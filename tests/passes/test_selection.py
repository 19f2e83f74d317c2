"""`skip` and `pipeline`."""

import pickle
import random

import numpy as np
import pytest

import lstmc
from benchmarks.layers import Layer
from lstmc.compiler.options import Options
from lstmc.compiler.selection import REQUIRED, exact_steps, selected_steps
from lstmc.passes.pipeline import default_pipeline
from lstmc.passes.remarks import listening
from lstmc.workbench.fuzz.sampling import samples
from tests.random_graphs import random_calls

LAYER = Layer(steps=4, batch=2, input_size=3, hidden=5)


@pytest.fixture
def workload():
    module, params = lstmc.workloads.unrolled_lstm()
    return lstmc.load(module, constants=params)


def op_names(model):
    return {node.op.name for node in model.optimized.walk()}


def negated(module):
    return lstmc.ir.rewrite(module, lambda b, node, xs: b.neg(b.sigmoid(*xs)) if node.op == "sigmoid" else None)


def test_the_steps_are_those_asked_for_and_those_that_lowering_needs():
    assert selected_steps(Options()) == default_pipeline()
    assert selected_steps(Options(pipeline=("inline", "fuse"))) == ["inline", "release-stops", "dce", "fuse"]
    assert selected_steps(Options(pipeline=())) == ["inline", "release-stops", "dce"]
    assert selected_steps(Options("float16", pipeline=("fold",)))[:2] == ["mixed-precision=float16", "fold"]
    chosen = Options(skip=("simplify", "fuse"))
    assert not {"simplify", "fuse"} & {*selected_steps(chosen), *exact_steps(chosen)}


def test_the_cache_and_pickles_keep_the_choice(workload, tmp_path, monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", str(tmp_path))
    assert {"scan", "fused"} <= op_names(lstmc.compile(workload))
    for choice in ({"skip": "fuse, reroll"}, {"pipeline": ["inline", "fold"]}):
        model = lstmc.compile(workload, **choice)
        assert not {"scan", "fused", "call"} & op_names(model)
        assert pickle.loads(pickle.dumps(model._program.options)) == model._program.options
        with listening() as remarks:
            lstmc.compile(workload, **choice)
        assert not remarks


def test_a_users_pass_in_a_pipeline_is_never_taken_from_the_cache(workload, tmp_path, monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", str(tmp_path))
    monkeypatch.setattr(lstmc.passes.registry, "PASSES", dict(lstmc.passes.registry.PASSES))
    inputs = {name: np.ones((1, 3), "float32") for name in workload.inputs}
    for own in (lambda module: module, negated):
        lstmc.passes.register("mine")(own)
        found = lstmc.compile(workload, pipeline="inline,mine").run(inputs)["output"]
        np.testing.assert_allclose(found, own(workload)(**inputs), atol=1e-6)


def test_a_pass_keeps_its_place_beside_one_that_is_skipped(workload):
    assert "neg" in op_names(lstmc.compile(workload, skip="fuse", passes=["before=fuse", negated]))
    assert lstmc.verify(workload, pipeline=["inline", negated]).stage == "negated"


def test_jit_and_verify_take_them(workload):
    x = np.linspace(-1, 1, 5, dtype="float32")
    plain = lstmc.jit(skip="fuse")(lambda x: lstmc.ops.tanh(x) + 1)
    np.testing.assert_allclose(plain(x), np.tanh(x) + 1, atol=1e-6)
    assert "fused" not in op_names(plain.inspect(x).model)
    report = lstmc.verify(workload, pipeline="inline,fuse")
    assert report.ok
    assert [name for name, _ in report.stages] == ["inline", "release-stops", "dce", "fuse", "native"]


@pytest.mark.parametrize("choice", [{"skip": "fuse,fission"}, {"pipeline": ""}])
def test_streams_give_the_same_bits_by_any_kind_of_call(choice):
    model = lstmc.compile(LAYER.onnx(symbolic=True), **choice)
    inputs, carry = LAYER.inputs(), {"h": "Y_h", "c": "Y_c"}
    frames, single = inputs["X"][:, None], model.stream(carry=carry)
    expected = np.stack([single.run({"X": frame})["Y"] for frame in frames])
    with listening() as remarks:
        found = model.stream(carry=carry).run_many({"X": frames})["Y"]
    np.testing.assert_array_equal(found, expected)
    assert not {"fuse", "fission:exact=true"} & {x.author for x in remarks}


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"skip": "fues"}, "did you mean 'fuse'"),
        ({"skip": "inline"}, "cannot be made without"),
        ({"skip": "cse"}, "no pass 'cse' to skip"),
        ({"skip": "fuse", "pipeline": "fold"}, "no pass 'fuse' to skip"),
        ({"skip": [negated]}, "names of passes"),
        ({"skip": "quantize", "precision": "int8"}, "part of precision='int8'"),
        ({"pipeline": "fuse,fold"}, "put it last"),
        ({"pipeline": "inline,nothing"}, "no pass 'nothing'"),
        ({"pipeline": "after=fold,cse"}, "no use for the place"),
        ({"pipeline": "gradient"}, "must keep the inputs"),
        ({"pipeline": 3}, "a name or a function"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(workload, choice, message):
    with pytest.raises(lstmc.Error, match=message):
        lstmc.compile(workload, **choice)


@pytest.mark.parametrize("seed", range(8))
def test_any_passes_in_any_order_give_right_results(seed):
    rng, (module,) = random.Random(seed), samples(1, seed)
    names = [name for name in default_pipeline()[:-1] if name not in REQUIRED]
    pipeline = [*rng.sample(names, rng.randint(0, 8)), *["fuse"] * (seed % 2)]
    assert lstmc.verify(module, random_calls(module, seed)[0], pipeline=pipeline).stage in (None, "source")
