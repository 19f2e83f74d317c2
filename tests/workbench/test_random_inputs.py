import numpy as np
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.ir import Builder, TensorType
from lstmc.workbench.verify.random_inputs import random_inputs, stress_distributions
from tests.cases import Case, case_names


def constrained(*constraints):
    lines = "".join(f"require {constraint}\n" for constraint in constraints)
    return lstmc.parse(f"lir 1\n{lines}func @main(%x: float32[T, B]) {{\n return y = %x\n}}")


@pytest.mark.parametrize(
    "constraints",
    [["T >= 5000"], ["T >= 513", "T <= 640"], ["B >= T+3"], ["T*B <= 4"], ["T == 16*(T//16)", "T >= 20"]],
)
def test_sizes_meet_the_constraints(constraints):
    module = constrained(*constraints)
    assert interpret(module, random_inputs(module))["y"].size > 0


def test_sizes_that_cannot_be_found_are_an_error():
    with pytest.raises(lstmc.Error, match="pass inputs"):
        random_inputs(constrained("T*T == 2*B*B+3"))


def test_the_seed_decides_the_values():
    first, again, other = (random_inputs(constrained(), seed)["x"] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize("rows", [1, 2, 4, 100])
def test_indices_are_in_range(rows):
    b = Builder()
    indices = b.checked_indices(b.input("tokens", TensorType((50,), "int64")), rows, "bad token")
    module = b.module({"y": b.gather(b.constant(np.arange(rows)), indices)})
    inputs = random_inputs(module)
    np.testing.assert_array_equal(interpret(module, inputs)["y"], inputs["tokens"])


def test_weights_shrink_with_the_length_of_their_sums():
    inputs = random_inputs(lstmc.workloads.unrolled_lstm(2, 100)[0])
    assert np.abs(inputs["h2h_1_weight"]).max() <= 0.1 < 0.9 < np.abs(inputs["data"]).max()


@pytest.mark.parametrize("name", case_names("exports", "models"))
def test_real_models_take_them(name):
    case = Case(name)
    module = lstmc.load(case.model, **case.options)
    assert all(np.isfinite(array).all() for array in interpret(module, random_inputs(module)).values())


@pytest.mark.parametrize(
    ("state", "inner_length", "expected"), [([2], 2, 131), ([2], "T", 67), (["T"], 2, 67), (["T", "T"], 2, 23)]
)
def test_the_long_draw_is_shorter_where_work_grows_faster(state, inner_length, expected):
    b = Builder()
    x, start = b.input("x", TensorType(["T"])), b.input("start", TensorType(state))
    length = x.shape[0] if inner_length == "T" else inner_length

    def outer(b, states, _):
        return b.scan(lambda b, ys, _: ([b.tanh(*ys)], []), states, [], length=length)

    module = b.module({"y": b.scan(outer, [start], [x])[0][0]})
    assert max(len(random_inputs(module, distribution=x)["x"]) for x in stress_distributions(module)) == expected


def test_a_large_upper_bound_is_not_taken_to_meet_a_lower_one():
    case = Case("exports/keras_masking")
    module = lstmc.load(case.model, **case.options)
    assert max(max(random_inputs(module, distribution=x)["x"].shape) for x in stress_distributions(module)) == 131
