"""Finding a NaN with verify."""

import inspect

import numpy as np

import lstmc
from lstmc import ops


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_not_finite.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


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


def test_an_infinite_input_does_not_hide_a_nan():
    def f(x, mask):
        return ops.sqrt(ops.softmax(x + mask) - 0.1)

    call = lstmc.jit(f).inspect(np.float32([1, 1, 2]), np.float32([-np.inf, 0, 0]))
    (note,) = lstmc.verify(call.module, call.inputs).notes
    assert "= sqrt" in note
