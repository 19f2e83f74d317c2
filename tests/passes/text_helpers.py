"""IR-in, IR-out assertions, each of which also compares the two modules in the interpreter."""

import re

import numpy as np

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.passes import run
from tests.passes.loop_helpers import random_inputs

SPECIAL_VALUES = (np.nan, np.inf, -np.inf, 0.0, -0.0)


def parse(text):
    """A node's types and its body may start on lines of their own."""
    return lstmc.parse("lir 1\n" + re.sub(r"\n *(?=: |body\()", " ", text))


def checked(passes, module, tolerance=0.0):
    """The passes' output, which agrees with its input at several sizes, and on NaN and infinities."""
    after = run(module, passes, verify=True)
    assert (after.inputs, after.outputs, after.constraints) == (module.inputs, module.outputs, module.constraints)
    sizes = [{"T": steps, "B": rows} for steps, rows in ((0, 2), (1, 1), (2, 0), (7, 3))]
    allowed = [each for each in sizes if all(constraint.holds(each) for constraint in module.constraints)]
    special = {name: _with_special_values(x) for name, x in random_inputs(module, **allowed[-1]).items()}
    for inputs in [*(random_inputs(module, **each) for each in allowed), special]:
        found = interpret(after, inputs)
        for name, expected in interpret(module, inputs).items():
            np.testing.assert_allclose(found[name].astype(float), expected.astype(float), tolerance, tolerance)
    return after


def assert_becomes(passes, before, after):
    found = checked(passes, parse(before))
    assert found == parse(after), f"the passes gave:\n{found}"


def assert_untouched(passes, text):
    assert_becomes(passes, text, text)


def _with_special_values(array):
    if array.dtype.kind not in "iub":
        array.flat[: 2 * len(SPECIAL_VALUES) : 2] = SPECIAL_VALUES
    return array
