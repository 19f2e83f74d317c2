"""Conveniences for text that people edit."""

import numpy as np
import pytest

import lstmc
from lstmc.ir.text.printer import print_with_weights


def parsed(dtype, line):
    return lstmc.parse(f"func @main(%x: {dtype}[2], %c: bool[2]) {{\n  %y = {line}\n  return %y\n}}")


@pytest.mark.parametrize(
    ("dtype", "line", "expected"),
    [
        ("float32", "mul %x, 0.5", [0.5, 2]),
        ("float16", "sub 1, %x", [0, -3]),
        ("float64", "add %x, -1e-1 : float64[2]", [0.9, 3.9]),
        ("bfloat16", "maximum %x, -inf", [1, 4]),
        ("int8", "shift_left %x, 2", [4, 16]),
        ("float16", "select %c, %x, .25", [1, 0.25]),
        ("float32", "select false, 7, %x", [1, 4]),
        ("float32", "gather %x, 1 {axis=0}", 4),
        ("float32", "scatter %x, 0, 9 {axis=0}", [9, 4]),
        ("float32", "broadcast 1.5 {shape=[2]}", [1.5, 1.5]),
    ],
)
def test_a_number_is_an_operand_of_the_type_beside_it(dtype, line, expected):
    module = parsed(dtype, line)
    y = module(np.array([1, 4], dtype), np.array([True, False]))
    assert (y.dtype, y.tolist()) == (dtype, expected)
    assert lstmc.parse(str(module)) == module


@pytest.mark.parametrize(
    ("dtype", "number", "message"),
    [("int32", "0.5", "expected an integer"), ("int8", "300", "out of range"), ("float32", "1x", "expected a number")],
)
def test_a_number_that_does_not_fit_is_pointed_at(dtype, number, message):
    with pytest.raises(lstmc.Error, match=f"<text>:2:16: .*{message}"):
        parsed(dtype, f"mul %x, {number}")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_a_text_can_hold_its_weights(dtype, tmp_path):
    b = lstmc.ir.Builder()
    module = b.module({"y": b.constant(np.arange(90).reshape(9, 10).T.astype(dtype))})
    path, text = tmp_path / "m.lir", print_with_weights(module)
    path.write_text(text)
    assert lstmc.load(path) == module
    for damaged in (text[:-9], text[:-10], text.replace(f'" {dtype}[10, 9]', f'" {dtype}[T]')):
        with pytest.raises(lstmc.Error, match="dump the module again"):
            lstmc.parse(damaged)
