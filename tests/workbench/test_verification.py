import runpy

import numpy as np
import pytest

import lstmc
from benchmarks.layers import Layer
from lstmc.backend.interpreter import interpret
from lstmc.testing import assert_equivalent
from lstmc.workbench.verify.comparison import Tolerance, compare
from lstmc.workbench.verify.random_inputs import random_inputs
from tests.cases import ROOT

WORKLOAD, _ = lstmc.workloads.unrolled_lstm(4, 3)


def layer(steps=6):
    return lstmc.load(Layer(steps, 2, 4, 5).onnx())


def tanh_as_sigmoid(module):
    return lstmc.ir.rewrite(module, lambda b, node, operands: b.sigmoid(*operands) if node.op == "tanh" else None)


def sigmoid_through_tanh(module):
    def rule(b, node, operands):
        return b.add(b.mul(b.tanh(b.mul(operands[0], 0.5)), 0.5), 0.5) if node.op == "sigmoid" else None

    return lstmc.ir.rewrite(module, rule)


def test_the_default_pipeline_and_the_native_code_agree():
    report = lstmc.verify(WORKLOAD)
    assert report.ok and report and report.stage is None
    assert [name for name, _ in report.stages][-2:] == ["fuse", "native"]
    assert report.errors["output"].mean <= report.errors["output"].max < 1e-5


def test_a_wrong_pass_is_named_with_the_value_that_it_spoils():
    report = lstmc.verify(WORKLOAD, passes=["cse", sigmoid_through_tanh, tanh_as_sigmoid, "dce"])
    assert not report.ok and not report
    assert report.stage == "tanh_as_sigmoid"
    assert " = sigmoid " in report.value and "in @cell" in report.value
    assert report.errors["output"].max > 1e-3
    assert "the pass 'tanh_as_sigmoid' diverges: output 'output' differs" in str(report)


def test_the_value_is_named_as_it_prints_and_sound_rewrites_are_not_blamed():
    def half_wrong(module):
        return sigmoid_through_tanh(tanh_as_exp(module))

    def tanh_as_exp(module):
        return lstmc.ir.rewrite(module, lambda b, node, xs: b.exp(*xs) if node.op == "tanh" else None)

    module = layer()
    report = lstmc.verify(module, passes=[half_wrong])
    line, *details = report.value.split(", from ")
    assert " = exp " in line and line in str(half_wrong(module))
    assert details == ["LSTM node 'layer', on run 1 of 6"]


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (lambda module: 1 / 0, "ZeroDivisionError"),
        (lambda module: None, "must return a Module"),
        (lambda m: lstmc.ir.rewrite(m, lambda b, n, xs: b.cast(xs[0], "int32") if n.op == "tanh" else None), "types"),
        (lambda module: layer(), "refuses inputs"),
    ],
)
def test_a_pass_that_breaks_is_named(broken, words):
    report = lstmc.verify(WORKLOAD, passes=[broken])
    assert report.stage == "<lambda>"
    assert words in report.problem


def test_wrong_native_code_is_named(monkeypatch):
    run = lstmc.Model.run
    monkeypatch.setattr(lstmc.Model, "run", lambda *args: {name: x + 1 for name, x in run(*args).items()})
    report = lstmc.verify(WORKLOAD)
    assert report.stage == "native"
    assert report.errors["output"].max == pytest.approx(1, abs=1e-5)


def test_a_precision_reports_the_error_of_each_output_and_each_step():
    module = layer(steps=9)
    inputs = random_inputs(module)
    report = lstmc.verify(module, inputs, precision="bfloat16")
    errors = np.abs(lstmc.compile(module, precision="bfloat16").run(inputs)["Y"] - interpret(module, inputs)["Y"])
    assert report.ok
    assert (report.errors["Y"].max, report.errors["Y"].mean) == pytest.approx((errors.max(), errors.mean()))
    (by_step,) = report.drift.values()
    assert len(by_step) == 9
    assert np.all(np.array(by_step) >= 0.9 * errors.max(axis=(1, 2, 3)))
    assert lstmc.verify(module, inputs, precision="bfloat16", rtol=0, atol=1e-6).stage == "mixed-precision=bfloat16"


@pytest.mark.parametrize("flat", [False, True])
def test_unrolled_steps_drift_too(flat):
    module = lstmc.workloads.unrolled_lstm(12)[0]
    (by_step,) = lstmc.verify(lstmc.passes.run(module, "inline" * flat), precision="float16").drift.values()
    assert 10 <= len(by_step) <= 12 and 0 < max(by_step) < 0.01


def test_a_recording_drifts_by_call():
    report = lstmc.verify(layer(1), precision="float16", carry={"h": "Y_h", "c": "Y_c"})
    assert report.ok and set(report.errors) == {"Y", "Y_h", "Y_c"}
    assert list(report.drift) == ["Y"] and max(report.drift["Y"]) == report.errors["Y"].max


@pytest.mark.parametrize(
    "options", [{"passes": "nope"}, {"precision": "int4"}, {"rtol": -1}, {"atol": np.nan}, {"inputs": {"x": 1}}]
)
def test_bad_arguments_are_errors_and_not_findings(options):
    with pytest.raises(lstmc.Error):
        lstmc.verify(WORKLOAD, **options)


def test_assert_equivalent():
    assert_equivalent(WORKLOAD, sigmoid_through_tanh(WORKLOAD))
    assert_equivalent(WORKLOAD, lstmc.passes.mixed_precision(WORKLOAD, keep_io_types=False))
    assert_equivalent(WORKLOAD, tanh_as_sigmoid(WORKLOAD), atol=10)
    with pytest.raises(AssertionError, match=r"(?s)output 'output' differs.*first divergent value: %\S+ = sigmoid"):
        assert_equivalent(WORKLOAD, tanh_as_sigmoid(WORKLOAD))
    with pytest.raises(AssertionError, match="the outputs were"):
        assert_equivalent(WORKLOAD, layer())


@pytest.mark.parametrize(
    ("found", "expected", "agree"),
    [
        ([np.nan, np.inf, -np.inf], [np.nan, np.inf, -np.inf], True),
        ([np.nan], [0.0], False),
        ([0.0], [np.nan], False),
        ([1e300], [np.inf], False),
        ([-np.inf], [np.inf], False),
        ([1000.9], [1000.0], True),
        ([2**62 + 1], [2**62], False),
        ([1], [1.0], False),
        ([[1.0]], [1.0], False),
        (1.0, 2.0, False),
        ([], [], True),
    ],
)
def test_what_counts_as_agreement(found, expected, agree):
    (difference,) = compare({"y": np.array(found)}, {"y": np.array(expected)}, Tolerance(1e-3, 1e-3)).values()
    assert (not difference.problem) == agree


def test_the_drift_is_measured_in_a_module_with_dead_loops_and_results():
    b = lstmc.ir.Builder()
    x, w = b.input("x", lstmc.TensorType((5, 3))), b.input("w", lstmc.TensorType((3, 3)))

    def step(b, carries, rows):
        h = b.tanh(b.add(b.matmul(carries[1], w), *rows))
        return [b.reduce_sum(h), h], [b.mul(h, 100), h]

    _, (_, (_, y)) = (b.scan(step, [b.full((), 0, "float32"), b.index(x, 0, 0)], [x]) for _ in range(2))
    report = lstmc.verify(b.module({"y": y}), precision="float16")
    (errors,) = report.drift.values()
    assert report.ok and len(errors) == 5 and max(errors) == pytest.approx(report.errors["y"].max, rel=0.1)


PLANTED = runpy.run_path(ROOT / "tools" / "planted_bugs.py")
BEYOND_THE_DRAWS = ("product with zero dropped", "identity clipped to 10,000", "sum of the first 1,024")


@pytest.mark.parametrize("name", [name for name in PLANTED["BUGS"] if not name.startswith(BEYOND_THE_DRAWS)])
@pytest.mark.filterwarnings("ignore")
def test_a_planted_bug_is_caught(name):
    by_verify, by_assertion = PLANTED["catches"](PLANTED["BUGS"][name])
    on_zero_biases = name == "bias adds deleted" or name.startswith("biases")
    assert by_verify and (by_assertion or on_zero_biases)


def test_what_went_unchecked_is_said():
    module = lstmc.trace(lambda x: {"y": x + 1, "never": x * np.nan}, np.ones(3))
    notes = lstmc.verify(module, passes="cse").notes
    assert "'cse' changed nothing" in notes[0] and "nothing finite was compared in 'never'" in notes[1]
    with pytest.warns(UserWarning) as caught:
        lstmc.testing.assert_equivalent(module, module)
    assert "nothing finite" in str(caught[0].message) and "changed nothing" in str(caught[1].message)
