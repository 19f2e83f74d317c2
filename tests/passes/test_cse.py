import numpy as np

from tests.passes.loop_helpers import build, outline
from tests.passes.text_helpers import assert_becomes, assert_untouched, checked


def test_chains_merge_and_so_do_swapped_operands():
    before = """
    func @main(%x: float32[B], %y: float32[B]) {
      %a = add %x, %y : float32[B]
      %b = add %y, %x : float32[B]
      %c = tanh %a : float32[B]
      %d = tanh %b : float32[B]
      return c = %c, d = %d
    }"""
    after = """
    func @main(%x: float32[B], %y: float32[B]) {
      %a = add %x, %y : float32[B]
      %c = tanh %a : float32[B]
      return c = %c, d = %c
    }"""
    assert_becomes("cse", before, after)


def test_order_attributes_types_and_the_sign_of_zero_tell_nodes_apart():
    text = """
    func @main(%x: float32[2], %y: float32[2]) {
      %a = sub %x, %y : float32[2]
      %b = sub %y, %x : float32[2]
      %c = slice %x {axis=0, start=0, size=1, step=1} : float32[1]
      %d = slice %x {axis=0, start=1, size=1, step=1} : float32[1]
      %e = constant {value=0.0} : float32[]
      %f = constant {value=-0.0} : float32[]
      %g = constant {value=0} : int32[]
      return a = %a, b = %b, c = %c, d = %d, e = %e, f = %f, g = %g
    }"""
    assert_untouched("cse", text)


def test_large_constants_merge_only_if_every_element_agrees():
    weights = np.arange(5000.0)
    other = np.where(weights == 1234, 0, weights)
    after = checked("cse", build(lambda b: [b.constant(weights), b.constant(other), b.constant(weights)]))
    assert len(after.main.nodes) == 2


def test_scans_merge_once_their_bodies_have():
    def program(b, xs):
        def loop(square, reverse=False):
            return b.scan(lambda b, _, x: ([], [square(b, x[0])]), [], [xs], reverse=reverse)[1][0]

        def once(b, x):
            return b.mul(*[b.exp(x)] * 2)

        return loop(once), loop(lambda b, x: b.mul(b.exp(x), b.exp(x))), loop(once, reverse=True)

    assert outline(checked("cse", build(program, xs=("T", 2)))) == "scan[exp mul] scan[exp mul]"
