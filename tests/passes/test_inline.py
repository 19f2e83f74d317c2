import pytest

import lstmc
from lstmc.ir import Builder, TensorType
from lstmc.passes import run
from tests.passes.text_helpers import assert_becomes, assert_untouched

LOOP = """
func @main(%xs: float32[T, 2]) {
  %ys = scan %xs {consts=0, carries=0, length=T, reverse=true} : float32[T, 2] body(%x: float32[2]) {
    %a = tanh %x : float32[2]
    %b = neg %a : float32[2]
    return %b
  }
  return y = %ys
}"""


def test_calls_and_groups_dissolve_at_any_depth():
    before = """
    func @f(%x: float32[2]) {
      %b = fused %x : float32[2] body(%x: float32[2]) {
        %a = tanh %x : float32[2]
        %b = neg %a : float32[2]
        return %b
      }
      return %b
    }
    func @main(%xs: float32[T, 2]) {
      %ys = scan %xs {consts=0, carries=0, length=T, reverse=true} : float32[T, 2] body(%x: float32[2]) {
        %y = call @f %x : float32[2]
        return %y
      }
      return y = %ys
    }"""
    assert_becomes("inline", before, LOOP)


def test_a_scan_stays():
    assert_untouched("inline", LOOP)


def test_calls_that_multiply_past_the_limit_are_refused_before_any_is_opened():
    def doubled(callee):
        b = Builder()
        x = b.input("x", TensorType((2,)))
        return b, b.call(callee, b.call(callee, [x]))[0] if callee else b.tanh(x)

    b, y = doubled(None)
    for _ in range(30):
        b, y = doubled(b.function([y], "twice"))
    with pytest.raises(lstmc.Error, match="1,073,741,824 nodes"):
        run(b.module({"y": y}), "inline")
