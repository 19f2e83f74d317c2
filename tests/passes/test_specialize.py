import numpy as np
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.passes.specialize import specialize
from tests.passes.loop_helpers import build, random_inputs
from tests.passes.text_helpers import parse


def program(b, xs, h):
    def step(b, state, x):
        return [b.add(b.mul(state[0], b.cast(b.dim(xs.shape[0]), h.dtype)), x[0])], state

    return b.scan(step, [h], [b.slice(xs, 0, 2, xs.shape[0] - 2)])[1]


MODULE = build(program, xs=("T", "B", 3), h=("B", 3))


def test_text_in_text_out():
    before = """
    func @main(%x: float32[T, N], %bias: float32[N]) {
      %y = add %x, %bias : float32[T, N]
      return y = %y
    }"""
    after = """
    func @main(%x: float32[steps, 2]) {
      %bias = constant {value=[1.0, 2.0]} : float32[2]
      %y = add %x, %bias : float32[steps, 2]
      return y = %y
    }"""
    assert specialize(parse(before), constants={"bias": [1, 2]}, shapes={"x": ("steps", 2)}) == parse(after)


@pytest.mark.parametrize("shape", [(5, 2, 3), ("B", "T", 3), ("N", 2, 3)])
def test_sizes_change_inside_bodies_too(shape):
    after, inputs = specialize(MODULE, shapes={"xs": shape}), random_inputs(MODULE, T=5, B=2)
    assert (after.inputs["xs"].shape, after.inputs["h"].shape) == (shape, shape[1:])
    assert [str(fact) for fact in after.constraints] == ([] if shape[0] == 5 else [f"{shape[0]} >= 2"])
    np.testing.assert_array_equal(interpret(after, inputs)["y0"], interpret(MODULE, inputs)["y0"])


def test_a_constant_is_copied_and_keeps_its_name():
    h = np.ones((2, 3))
    after = specialize(MODULE, constants={"h": h})
    h[:] = 7
    assert after.main.nodes[0].result.name == "h" and (after.main.nodes[0].result.constant == 1).all()
    assert {name: tensor.shape for name, tensor in after.inputs.items()} == {"xs": ("T", 2, 3)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"XS": (4, 2, 3)}}, "did you mean 'xs'"),
        ({"shapes": {"xs": (4, 2)}}, r"shape \[4, 2\], but the model takes \[T, B, 3\]"),
        ({"shapes": {"xs": (4, 2, "N")}}, "cannot change"),
        ({"shapes": {"xs": (1, 2, 3)}}, "needs T >= 2, but is given T = 1"),
        ({"shapes": {"xs": (4, 2, 3)}, "constants": {"h": np.ones((5, 3))}}, "with B = 2"),
        ({"shapes": {"xs": 4}}, "a shape is a sequence"),
        ({"constants": {"h": np.ones((2, 3), complex)}}, "complex"),
        ({"constants": ["h"]}, "a dict by input name"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(lstmc.Error, match=message):
        specialize(MODULE, **options)
