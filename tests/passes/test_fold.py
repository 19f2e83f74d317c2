import tracemalloc

import numpy as np
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.ir.shapes import dims
from lstmc.passes import run
from tests.passes.loop_helpers import build, outline, scans
from tests.passes.text_helpers import assert_becomes, assert_untouched, checked

WEIGHTS = np.random.default_rng(0).uniform(-1, 1, (6, 3))


def folded(program, dtype="float64", **shapes):
    return checked("fold", build(program, dtype, **shapes), tolerance=1e-14)


def constants(function):
    return [node.result for node in getattr(function, "main", function).nodes if node.op == "constant"]


def test_weights_leave_a_loop_and_scalars_enter_it():
    before = """
    func @main(%xs: float32[T, 2]) {
      %w = constant {value=[[1.0, 2.0], [3.0, 4.0]]} : float32[2, 2]
      %k = constant {value=3.0} : float32[]
      %ys = scan %w, %k, %xs {consts=2, carries=0, length=T, reverse=false} : float32[T, 2]
          body(%w: float32[2, 2], %k: float32[], %x: float32[2]) {
        %t = transpose %w {perm=[1, 0]} : float32[2, 2]
        %p = matmul %x, %t {dtype=float32} : float32[2]
        %n = neg %k : float32[]
        %y = mul %p, %n : float32[2]
        return %y
      }
      return y = %ys
    }"""
    after = """
    func @main(%xs: float32[T, 2]) {
      %t = constant {value=[[1.0, 3.0], [2.0, 4.0]]} : float32[2, 2]
      %ys = scan %t, %xs {consts=1, carries=0, length=T, reverse=false} : float32[T, 2]
          body(%t: float32[2, 2], %x: float32[2]) {
        %p = matmul %x, %t {dtype=float32} : float32[2]
        %n = constant {value=-3.0} : float32[]
        %y = mul %p, %n : float32[2]
        return %y
      }
      return y = %ys
    }"""
    assert_becomes("fold", before, after)
    assert_untouched("fold", after)


def test_reordered_weights_become_one_constant_with_their_name():
    def program(b, x):
        first, second, third = b.split(b.constant(WEIGHTS, name="W"), 0, 3)
        return b.matmul(x, b.transpose(b.concat([third, b.flip(first, 0), second])))

    after = folded(program, x=("B", 3))
    assert outline(after) == "matmul" and [value.name for value in constants(after)] == ["W"]


def test_a_large_transpose_is_copied_right():
    weights = np.arange(301 * 517.0).reshape(301, 517)
    (constant,) = constants(folded(lambda b: b.transpose(b.constant(weights))))
    np.testing.assert_array_equal(constant.constant, weights.T)


def test_a_repeated_expression_is_one_constant():
    def program(b, x):
        w = b.constant(WEIGHTS)
        return [b.matmul(x, b.transpose(w)) for _ in range(3)]

    assert len(constants(folded(program, x=("B", 3)))) == 1


def test_equal_elements_become_a_scalar_except_in_a_matrix():
    def program(b, x):
        ones = b.constant(np.ones((3, 3)))
        return b.matmul(x, ones), ones, b.add(x, b.constant(np.full(3, 2.0))), b.constant([0.0, -0.0])

    after = folded(program, x=("B", 3))
    assert sorted(value.shape for value in constants(after)) == [(), (), (2,), (3, 3)]
    assert outline(after) == "matmul add broadcast"


def test_a_widened_matrix_stays_narrow_only_for_products():
    def program(b, x):
        wide = b.transpose(b.cast(b.constant(WEIGHTS, "float16"), "float32"))
        return b.matmul(x, wide), b.mul(b.slice(wide, 0, 0, 1), b.slice(x, 1, 0, 1)), b.matmul(x, b.mul(wide, 0.3))

    after = folded(program, "float32", x=("B", 3))
    assert outline(after) == "cast matmul slice mul matmul"
    assert [str(value.type) for value in constants(after)] == ["float16[3, 6]", "float32[1, 6]", "float32[3, 6]"]


def test_each_step_rounds_to_its_type():
    (constant,) = constants(folded(lambda b: b.sub(b.add(b.constant(2048, "float16"), 1), 2048)))
    assert constant.constant == 0


def test_a_short_loop_over_constants_is_run():
    after = folded(
        lambda b: b.scan(lambda b, c, x: ([b.add(*c, *x)], c), [b.constant(0)], [b.iota(5)], reverse=True)[1]
    )
    assert not scans(after) and constants(after)[0].constant.tolist() == [10, 9, 7, 4, 0]


def test_what_depends_on_a_size_or_on_the_caller_stays():
    def program(b, x):
        length = dims.symbol("T")

        def step(b, state, _):
            return [b.add(state[0], b.dim(length))], []

        table = b.slice(b.constant(np.arange(9)), 0, length, 1)
        return table, b.apply("carried", outputs=["y0"]), *b.scan(step, [b.constant(0)], length=3)[0]

    assert outline(folded(program, x=("T",))) == "slice carried scan[dim add]"


def test_a_check_that_fails_is_left_for_run_time():
    def program(holds):
        return lambda b: b.neg(b.check(b.constant([True, holds]), b.constant(1.0), message="it failed"))

    assert outline(folded(program(True))) == ""
    after = run(build(program(False)), "fold")
    with pytest.raises(lstmc.Error, match="it failed"):
        interpret(after, {})


def doubling(b):
    x = b.constant([1.0, 2.0])
    for _ in range(29):
        x = b.concat([x, x])
    return x


def many_copies(b):
    x = b.cast(b.iota(60_000), "float64")
    return [b.add(x, index) for index in range(1, 400)]


def counting(b):
    return b.scan(lambda b, c, _: ([b.add(c[0], 1)], []), [b.constant(0)], length=2**30)[0]


@pytest.mark.parametrize(
    "program",
    [
        lambda b: b.exp(b.full((2**15, 2**15), 1, "float32")),
        lambda b: b.reduce_sum(b.full((2**15, 2**15), 1, "float32")),
        lambda b: b.reshape(b.broadcast(b.constant([1.0, 2.0]), (2**28, 2)), (2**29,)),
        lambda b: b.iota(2**30),
        lambda b: b.add(b.reshape(b.iota(2**15), (2**15, 1)), b.iota(2**15)),
        lambda b: b.matmul(*[b.full((2**13, 2**13), 1, "float32")] * 2),
        lambda b: b.window(b.iota(2**15), 0, 2**14),
        doubling,
        many_copies,
        counting,
    ],
)
def test_a_small_module_stays_small(program):
    module = build(program)
    tracemalloc.start()
    try:
        after = run(module, "fold,simplify,fold,fold")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert after.outputs == module.outputs and outline(after) and peak < 2**27
