import numpy as np
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.passes.loops.unroll import unroll


def running_sum(length, reverse="false"):
    return lstmc.parse(f"""
        func @main(%w: float32[3], %h: float32[3], %x: float32[{length}, 3]) {{
          %last, %all = scan %w, %h, %x {{consts=1, carries=1, reverse={reverse}}} body(
              %w: float32[3], %h: float32[3], %x: float32[3]) {{
            %scaled = mul %h, %w
            %next = add %scaled, %x
            return %next, %scaled
          }}
          return %last, %all
        }}""")


def test_a_reverse_scan_becomes_its_steps_from_last_to_first():
    assert unroll(running_sum(2, "true")) == lstmc.parse("""
        func @main(%w: float32[3], %h: float32[3], %x: float32[2, 3]) {
          %row1 = slice %x {axis=0, start=1, size=1}
          %x1 = reshape %row1 {shape=[3]}
          %y1 = mul %h, %w
          %h1 = add %y1, %x1
          %row0 = slice %x {axis=0, start=0, size=1}
          %x0 = reshape %row0 {shape=[3]}
          %y0 = mul %h1, %w
          %last = add %y0, %x0
          %first = reshape %y0 {shape=[1, 3]}
          %second = reshape %y1 {shape=[1, 3]}
          %all = concat %first, %second {axis=0}
          return %last, %all
        }""")


@pytest.mark.parametrize("reverse", ["false", "true"])
@pytest.mark.parametrize("length", [0, 1, 5])
def test_it_agrees_with_the_scan(length, reverse):
    module = running_sum(length, reverse)
    unrolled = unroll(module)
    assert not any(node.op == "scan" for node in unrolled.walk())
    inputs = {name: np.random.default_rng(0).normal(size=tensor.shape) for name, tensor in module.inputs.items()}
    np.testing.assert_equal(interpret(unrolled, inputs), interpret(module, inputs))


def test_a_symbolic_length_stays():
    assert unroll(running_sum("T")) == running_sum("T")


def nested_loops(outer, inner):
    return lstmc.parse(f"""
        func @main(%h: float32[], %x: float32[T]) {{
          %a = scan %h {{carries=1, length={outer}}} body(%h: float32[]) {{
            %b = scan %h {{carries=1, length={inner}}} body(%h: float32[]) {{
              %c = sin %h
              return %c
            }}
            return %b
          }}
          return %a
        }}""")


def test_inner_scans_are_unrolled_too():
    assert [node.op for node in unroll(nested_loops(2, 3)).walk()] == ["sin"] * 6
    assert [node.op for node in unroll(nested_loops("T", 3)).walk()] == ["scan", "sin", "sin", "sin"]


@pytest.mark.parametrize("module", [running_sum(10**8), nested_loops(90_000, 90_000)])
def test_too_many_steps_are_refused_before_any_is_built(module):
    with pytest.raises(lstmc.Error, match="limit"):
        unroll(module)
