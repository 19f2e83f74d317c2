"""Finding a NaN with verify, and keeping denormals."""

import inspect

import numpy as np
import pytest

import lstmc
from lstmc import ops

GATES = np.full((3, 4), -90, "float32")


def normalised(gates):
    def step(n, gate):
        n = 0.5 * n + ops.exp(gate)
        return n, ops.exp(gate) / n

    return ops.scan(step, ops.zeros_like(gates[0]), gates)[1]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_not_finite.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


def test_verify_blames_flushing_and_names_the_line():
    call = lstmc.jit(normalised).inspect(GATES)
    report = lstmc.verify(call.module, call.inputs)
    assert report.stage == "native"
    assert "flushes denormals" in report.problem
    assert all(part in report.value for part in ("= div", line_of(normalised, "/ n"), "run 1 of 3"))
    assert lstmc.verify(call.module, call.inputs, keep_denormals=True)


def test_verify_passes_over_an_infinity_that_does_no_harm():
    def f(x):
        weights = ops.softmax(ops.where(x > 0, x, -np.inf))
        return ops.sqrt(weights - 0.1)

    x = np.float32([-1, 1, 2])
    (note,) = lstmc.verify(lstmc.trace(f, x), {"x": x}).notes
    assert "= sqrt" in note
    assert line_of(f, "sqrt") in note
    void = lstmc.verify(lstmc.trace(lambda x: ops.log(-ops.exp(x)), x), {"x": x})
    assert void.stage == "source"
    assert "= log" in str(void)


@pytest.mark.parametrize("threads", [1, 2])
def test_denormals_are_kept_on_every_thread_and_only_when_asked(threads):
    x = np.full((1024, 1024), -90, "float32")
    for _ in range(3):
        np.testing.assert_allclose(lstmc.jit(ops.exp, threads=threads, keep_denormals=True)(x), np.exp(x), rtol=1e-4)
        assert not lstmc.jit(ops.exp, threads=threads)(x).any()


def test_an_exported_library_keeps_them(tmp_path):
    lstmc.compile(lstmc.trace(normalised, GATES), keep_denormals=True).export(tmp_path / "kept.so")
    found = lstmc.load_library(tmp_path / "kept.so").run({"gates": GATES})["output"]
    np.testing.assert_allclose(found, normalised(GATES), rtol=1e-4)


def test_an_infinite_input_does_not_hide_a_nan():
    def f(x, mask):
        return ops.sqrt(ops.softmax(x + mask) - 0.1)

    call = lstmc.jit(f).inspect(np.float32([1, 1, 2]), np.float32([-np.inf, 0, 0]))
    (note,) = lstmc.verify(call.module, call.inputs).notes
    assert "= sqrt" in note


@pytest.mark.parametrize(("dtype", "least"), [("float32", -92), ("float64", -715)])
def test_a_sigmoid_keeps_its_denormals(dtype, least):
    def min_lstm_gate(x):
        return ops.sigmoid(x) / (ops.sigmoid(x) + ops.sigmoid(x + 1))

    x = np.linspace(least, 5, 50, dtype=dtype)
    found = lstmc.jit(ops.sigmoid, keep_denormals=True)(x)
    np.testing.assert_allclose(found, np.exp(-np.logaddexp(0, -np.float64(x))), rtol=2e-5)
    assert "flushes denormals" in lstmc.verify(lstmc.trace(min_lstm_gate, x), {"x": x}).problem
