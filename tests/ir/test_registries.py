"""Nothing that a user constructs or registers takes the place of a built-in op or pass."""

import dataclasses
import functools

import numpy as np
import pytest

import lstmc
from lstmc.ir import Op, ops
from lstmc.passes.cleanup.dce import dce


def test_an_op_cannot_take_a_built_in_name():
    tanh = ops.TANH
    with pytest.raises(lstmc.Error, match="'tanh' is a built-in op"):
        Op("tanh", tanh.kind, 1, tanh.infer, np.sin)
    with pytest.raises(lstmc.Error, match="'tanh' is a built-in op"):
        dataclasses.replace(tanh, evaluate=np.sin)
    assert ops.lookup("tanh") is tanh


def test_two_ops_of_one_name_are_not_taken_for_each_other(monkeypatch):
    monkeypatch.setitem(ops.OPS, "mine", None)
    b = lstmc.ir.Builder()
    x = b.input("x", lstmc.TensorType(()))
    sine, cosine = (b.emit(dataclasses.replace(ops.TANH, name="mine", evaluate=f), [x])[0] for f in (np.sin, np.cos))
    module = lstmc.passes.run(b.module({"y": b.sub(cosine, sine)}), "cse")
    assert lstmc.compile(module, backend="interpreter").run({"x": np.float32(0)})["y"] == 1


def test_an_attribute_called_value_does_not_make_a_constant(monkeypatch):
    monkeypatch.setitem(ops.OPS, "shift", None)
    shift = Op(
        "shift", ops.Kind.ELEMENTWISE, 1, lambda sizes, x, value: x, lambda x, value: x + value, {"value": np.float32}
    )
    b = lstmc.ir.Builder()
    x = b.input("x", lstmc.TensorType(()))
    module = lstmc.passes.run(b.module({"y": b.mul(b.apply(shift, x, value=1), x)}), "simplify")
    assert module(np.float32(3)) == 12


@pytest.mark.parametrize("function", [lstmc.passes.mixed_precision, functools.wraps(dce)(lambda module: module)])
def test_a_pass_cannot_take_a_built_in_name_by_looking_built_in(function):
    with pytest.raises(lstmc.Error, match="'dce' is a built-in pass"):
        lstmc.passes.register("dce")(function)
