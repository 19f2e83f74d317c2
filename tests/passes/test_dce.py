import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.passes import run
from tests.passes.loop_helpers import build, outline, scans
from tests.passes.text_helpers import assert_becomes, checked


def test_a_scan_loses_what_only_dead_values_need():
    before = """
    func @main(%w: float32[2], %h: float32[2], %xs: float32[T, 2]) {
      %zs = exp %xs : float32[T, 2]
      %a, %b, %ys = scan %w, %h, %h, %zs, %xs {consts=1, carries=2, length=T, reverse=true}
          : float32[2], float32[2], float32[T, 2]
          body(%w: float32[2], %a: float32[2], %b: float32[2], %z: float32[2], %x: float32[2]) {
        %a1 = mul %a, %w : float32[2]
        %b1 = add %b, %x : float32[2]
        %y = add %a1, %z : float32[2]
        return %a1, %b1, %y
      }
      return b = %b
    }"""
    after = """
    func @main(%w: float32[2], %h: float32[2], %xs: float32[T, 2]) {
      %b = scan %h, %xs {consts=0, carries=1, length=T, reverse=true} : float32[2]
          body(%b: float32[2], %x: float32[2]) {
        %b1 = add %b, %x : float32[2]
        return %b1
      }
      return b = %b
    }"""
    assert_becomes("dce", before, after)


def test_a_carry_that_reaches_an_output_only_through_other_carries_stays():
    def program(b, h, xs):
        return b.scan(lambda b, c, x: ([c[1], c[2], x[0], b.neg(c[3])], []), [h, h, h, h], [xs])[0][0]

    (scan,) = scans(checked("dce", build(program, h=(2,), xs=("T", 2))))
    assert scan.attrs["carries"] == 3 and not scan.body.nodes


def test_a_carry_that_the_body_ignores_keeps_its_initial_value_for_zero_steps():
    module = build(lambda b, h, xs: b.scan(lambda b, c, x: (x, []), [b.exp(h)], [xs])[0], h=(2,), xs=("T", 2))
    assert checked("dce", module) is module


def test_callers_that_want_the_same_results_still_share_a_function():
    def program(b, x):
        inner = b.detached()
        p, q = inner.input("p", x.type), inner.input("q", x.type)
        f = inner.function([inner.tanh(p), inner.exp(q)], "f")
        return b.call(f, [b.call(f, [x, b.neg(x)])[0], x])[0]

    after = checked("dce", build(program, x=(2,)))
    assert outline(after) == "call[tanh] call[tanh]" and len(after.functions) == 2


def test_an_unused_check_stays_even_inside_an_unused_scan():
    def program(b, xs):
        b.scan(lambda b, _, x: ([], [b.exp(b.check(b.lt(x[0], 5), x[0], message="too large"))]), [], [xs])
        return xs

    after = run(build(program, xs=("T",)), "dce")
    assert outline(after) == "scan[lt check]"
    with pytest.raises(lstmc.Error, match="too large"):
        interpret(after, {"xs": [1.0, 6.0]})
