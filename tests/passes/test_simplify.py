"""Each row is a program, and the ops that are left of it. Every row is also compared in the interpreter."""

import numpy as np
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.ir import TensorType
from lstmc.ir.shapes import dims
from lstmc.passes import run
from tests.passes.loop_helpers import build, outline, scans
from tests.passes.text_helpers import assert_becomes, checked

T, B = dims.symbol("T"), dims.symbol("B")
RNG = np.random.default_rng(0)


def simplified(program, dtype="float64", passes="simplify", **shapes):
    after = checked(passes, build(program, dtype, **shapes), tolerance=1e-12 if dtype == "float64" else 0)
    assert run(after, passes) == after
    return after


def weights(b, *shape):
    return b.constant(RNG.uniform(-1, 1, shape))


def test_text_in_text_out():
    before = """
    func @main(%x: float32[T, 4], %bias: float32[4]) {
      %t = transpose %x {perm=[1, 0]} : float32[4, T]
      %column = reshape %bias {shape=[4, 1]} : float32[4, 1]
      %wide = broadcast %column {shape=[4, T]} : float32[4, T]
      %sum = add %t, %wide : float32[4, T]
      %one = constant {value=1.0} : float32[]
      %same = mul %sum, %one : float32[4, T]
      %y = transpose %same {perm=[1, 0]} : float32[T, 4]
      return y = %y
    }"""
    after = """
    func @main(%x: float32[T, 4], %bias: float32[4]) {
      %y = add %x, %bias : float32[T, 4]
      return y = %y
    }"""
    assert_becomes("simplify", before, after)


def flags(b, x):
    return b.lt(x, 0)


@pytest.mark.parametrize(
    ("program", "left"),
    [
        (lambda b, x: b.div(b.mul(1, b.sub(b.add(-0.0, x), 0)), 1), ""),
        (lambda b, x: b.add(x, b.constant(-np.zeros((3, 1, 4)))), "broadcast"),
        (lambda b, x: b.neg(b.neg(b.minimum(b.maximum(x, -np.inf), np.inf))), ""),
        (lambda b, x: b.add(b.neg(x), b.sub(x, b.neg(x))), "add sub"),
        (lambda b, x: [b.mul(x, 0), b.sub(x, x), b.div(x, x), b.eq(x, x), b.sub(0, x)], "mul sub div eq sub"),
        (lambda b, x: [b.maximum(x, np.inf), b.div(1, x), b.pow(1, x)], "maximum div pow"),
        (lambda b, x: b.mul(b.cast(x, "int32"), 0), "broadcast"),
        (lambda b, x: b.sub(b.add(x, 2.0**52), 2.0**52), "add sub"),
        (lambda b, x: [b.div(x, 4), b.div(x, 3), b.div(x, 2.0**1023), b.div(x, 0)], "mul div div div"),
        (lambda b, x: [b.pow(x, 0), b.pow(x, 1), b.pow(x, -1), b.pow(x, 3)], "broadcast div mul mul"),
        (lambda b, x: [b.pow(x, 2), b.pow(x, 2.5)], "mul pow"),
        (lambda b, x: b.exp(b.add(b.broadcast(x, (3, T, 4)), b.full((3, T, 4), 2, x.dtype))), "add exp broadcast"),
        (lambda b, x: b.select(b.constant(False), b.exp(x), x), ""),
        (lambda b, x: b.select(flags(b, x), x, x), ""),
        (lambda b, x: b.select(b.not_(flags(b, x)), b.select(flags(b, x), b.exp(x), x), 1), "lt select"),
        (lambda b, x: b.select(flags(b, x), b.constant(True), b.constant(False)), "lt"),
        (lambda b, x: b.or_(b.and_(flags(b, x), b.constant(True)), b.constant(False)), "lt"),
        (
            lambda b, x: [b.and_(flags(b, x), b.constant(False)), b.or_(flags(b, x), b.constant(True))],
            "broadcast broadcast",
        ),
        (lambda b, x: [b.and_(b.cast(x, "int8"), 1), b.or_(b.cast(x, "int8"), 1)], "cast and or"),
        (lambda b, x: b.cast(b.cast(b.cast(x, "float16"), "float32"), "float16"), "cast"),
        (lambda b, x: b.cast(b.cast(x, "float32"), "float64"), "cast cast"),
        (lambda b, x: b.cast(b.cast(b.cast(x, "int64"), "float32"), "int64"), "cast cast cast"),
    ],
)
def test_arithmetic(program, left):
    assert outline(simplified(program, x=("T", 4))) == left


def test_a_square_root_keeps_the_special_values_of_pow():
    after = run(build(lambda b, x: b.pow(x, 0.5), x=(5,)), "simplify")
    roots = interpret(after, {"x": [-np.inf, -0.0, 4.0, np.inf, -1.0]})["y0"]
    np.testing.assert_array_equal(roots, [np.inf, 0, 2, np.inf, np.nan])
    assert "pow" not in outline(after) and not np.signbit(roots[1])


@pytest.mark.parametrize(
    ("program", "left"),
    [
        (lambda b, x: b.select(b.gt(b.dim(T), 1), x, 0), ""),
        (lambda b, x: b.select(b.eq(b.dim(T), 0), x, 0), "broadcast"),
        (lambda b, x: b.select(b.gt(b.dim(T), 2), x, 0), "dim lt select"),
        (lambda b, x: b.gather(x, b.checked_indices(b.iota(T), T, "out of range")), "iota gather"),
        (lambda b, x: b.gather(x, b.checked_indices(b.dim(T - 1), T, "out of range")), "dim gather"),
    ],
)
def test_comparisons_of_sizes(program, left):
    def at_least_two_steps(b, x):
        b.sizes.assume_at_least(T, 2)
        return program(b, x)

    assert outline(simplified(at_least_two_steps, x=("T", 4))) == left


def test_a_check_that_may_fail_stays_though_its_value_is_empty_or_unused():
    def program(b, x):
        b.check(b.lt(x, 5), b.slice(x, 0, 0, 0), message="too large")
        return x

    with pytest.raises(lstmc.Error, match="too large"):
        interpret(run(build(program, x=(2,)), "simplify"), {"x": [1.0, 6.0]})


def pad(b, x, before, after):
    return b.pad(x, 1, before, after)


@pytest.mark.parametrize(
    ("program", "left"),
    [
        (lambda b, x: b.reshape(b.reshape(x, (6 * T,)), (T, 2, 3)), "reshape"),
        (lambda b, x: b.transpose(b.expand_dims(b.transpose(x), 1)), "reshape"),
        (lambda b, x: b.transpose(b.expand_dims(x, 0), (1, 0, 2)), "reshape"),
        (lambda b, x: b.transpose(b.reshape(x, (6, T))), "reshape transpose"),
        (lambda b, x: b.flip(b.flip(x, 0), 0), ""),
        (lambda b, x: b.slice(b.flip(b.slice(x, 1, 1, 5), 1), 1, 0, 3, 2), "slice"),
        (lambda b, x: b.slice(b.concat([b.exp(x), x, b.exp(x)], 1), 1, 7, 3), "slice"),
        (lambda b, x: b.slice(b.concat([b.exp(x), x]), 0, T, T), ""),
        (lambda b, x: b.slice(b.concat([b.exp(x), x, x], 1), 1, 7, 8), "slice slice concat"),
        (lambda b, x: b.slice(b.concat([x, x]), 0, 0, T + T // 2), "concat slice"),
        (lambda b, x: b.concat(b.split(x, 1, 3), 1), ""),
        (lambda b, x: b.concat(b.split(x, 1, 2)[::-1], 1), "slice slice concat"),
        (lambda b, x: b.concat([b.slice(b.exp(x), 1, 0, 0), x], 1), ""),
        (lambda b, x: pad(b, pad(b, x, 1, 0), 2, 0), "broadcast concat"),
        (lambda b, x: b.index(b.broadcast(x, (3, T, 6)), 0, 2), ""),
        (lambda b, x: b.transpose(b.broadcast(b.expand_dims(x, 1), (T, 2, 6)), (1, 0, 2)), "reshape broadcast"),
        (lambda b, x: b.window(x, 1, 3, 4, 2), "slice reshape"),
        (lambda b, x: b.slice(b.window(x, 1, 2), 1, 1, 2, 2), "slice window"),
        (lambda b, x: b.gather(x, b.constant([[5, 3]]), 1), "slice reshape"),
        (
            lambda b, x: [b.gather(x, b.constant(i), 1) for i in ([0, 1, 3], [2, 2], [5, 6], -1)],
            "gather " * 3 + "gather",
        ),
        (lambda b, x: b.gather(x, b.constant(1), 0), "gather"),
        (lambda b, x: b.reduce_max(b.expand_dims(x, 1), 1), ""),
    ],
)
def test_views(program, left):
    assert outline(simplified(program, x=("T", 6))) == left


def test_slices_that_would_narrow_the_inputs_are_not_merged():
    after = simplified(lambda b, x: b.slice_range(b.flip(x, 0), 0, None, None, 3), x=("T",))
    assert after.constraints == ()


@pytest.mark.parametrize(
    ("program", "left"),
    [
        (lambda b, x, y: b.transpose(b.add(b.transpose(x), b.transpose(y))), "add"),
        (lambda b, x, y: b.transpose(b.mul(b.transpose(x), weights(b, 4, 3))), "mul"),
        (lambda b, x, y: b.add(b.transpose(x), b.reshape(y, (4, 3))), "transpose reshape add"),
        (lambda b, x, y: b.transpose(b.pad(b.transpose(x), 0, 1, 0)), "broadcast concat"),
        (lambda b, x, y: b.transpose(b.slice(b.transpose(x), 0, 1, 2)), "slice"),
        (lambda b, x, y: b.pad(b.transpose(b.exp(x)), 0, 1, 0), "exp transpose broadcast concat"),
        (lambda b, x, y: b.transpose(b.abs(b.concat([b.transpose(b.exp(z)) for z in (x, y)]))), "exp exp concat abs"),
        (lambda b, x, y: b.reduce_sum(b.transpose(x), 0), "reduce_sum"),
        (lambda b, x, y: b.transpose(b.stack([x, y]), (1, 0, 2)), "reshape reshape concat"),
        (lambda b, x, y: b.transpose(b.concat([x, y])), "concat transpose"),
        (lambda b, x, y: b.exp(b.expand_dims(b.add(x, y), 1)), "add exp reshape"),
        (lambda b, x, y: b.exp(b.expand_dims(x, 1)), "reshape exp"),
        (lambda b, x, y: b.add(b.expand_dims(b.exp(x), 1), y), "exp reshape add"),
    ],
)
def test_transposes_and_axes_of_size_one(program, left):
    assert outline(simplified(program, x=(3, 4), y=(3, 4))) == left


def test_the_transposes_between_channels_first_convolutions_cancel():
    def program(b, x):
        for _ in range(2):
            windows = b.window(b.pad(b.transpose(x, (0, 2, 1)), 1, 1, 1), 1, 3)
            product = b.matmul(b.reshape(windows, (B, 5, 12)), weights(b, 12, 4))
            x = b.relu(b.add(b.transpose(product, (0, 2, 1)), weights(b, 4, 1)))
        return x

    layer = "concat window reshape matmul add le select"
    assert outline(simplified(program, x=("B", 4, 5))) == f"transpose broadcast {layer} {layer} transpose"


def linear(b, x, columns=6):
    return b.add(b.matmul(x, weights(b, x.shape[-1], columns)), weights(b, columns))


def with_result(b, value, more):
    return value, more(value)


@pytest.mark.parametrize(
    ("program", "left"),
    [
        (lambda b, x: b.add(weights(b, 1, 6), linear(b, x)), "matmul add"),
        (lambda b, x: b.add(linear(b, x), linear(b, x)), "matmul matmul add add"),
        (lambda b, x: with_result(b, linear(b, x), lambda y: b.add(y, 1)), "matmul add add"),
        (lambda b, x: b.add(b.add(b.matmul(x, weights(b, 4, 6)), 1.7e308), 1.7e308), "matmul add add"),
        (lambda b, x: b.reshape(b.matmul(b.reshape(x, (3 * B, 4)), weights(b, 4, 6)), (3, B, 6)), "matmul"),
        (lambda b, x: b.matmul(b.pad(x, 2, 2, 1), weights(b, 7, 6)), "matmul"),
        (
            lambda b, x: b.matmul(b.pad(x, 2, 2, 0), b.constant(np.diag([np.inf, 1, 1, 1, 1, 1]))),
            "broadcast concat matmul",
        ),
        (lambda b, x: b.matmul(b.zeros(x.type), weights(b, 4, 6)), "broadcast"),
        (lambda b, x: b.matmul(b.full((3, 2, B), 0, x.dtype), x), "broadcast matmul"),
        (lambda b, x: b.index(b.tanh(linear(b, x)), 0, -1), "slice matmul add tanh reshape"),
        (lambda b, x: b.slice(linear(b, x), 2, 1, 2), "matmul add"),
        (lambda b, x: with_result(b, linear(b, x), lambda y: b.slice(y, 0, 0, 1)), "matmul add slice"),
        (lambda b, x: b.split(b.tanh(linear(b, x)), 2, 2), "matmul add slice tanh slice tanh"),
        (lambda b, x: [b.slice(b.tanh(x), 2, start, 3) for start in (0, 1)], "tanh slice slice"),
        (lambda b, x: b.slice(b.matmul(x, b.swap_axes(x, 1, 2)), 0, 1, 2), "slice transpose matmul"),
    ],
)
def test_products_and_pieces(program, left):
    assert outline(simplified(program, x=(3, "B", 4))) == left


@pytest.mark.parametrize(("columns", "left"), [(16, "transpose matmul"), (2, "transpose matmul transpose")])
def test_the_transpose_of_a_weights_gradient(columns, left):
    after = simplified(lambda b, a, g: b.transpose(b.matmul(b.transpose(a), g)), a=("T", columns), g=("T", 5))
    assert outline(after) == left


def test_a_product_reads_narrow_operands_itself():
    after = simplified(lambda b, x: b.matmul(*[b.cast(x, "float32")] * 2), "float16", x=(3, 3))
    assert outline(after) == "matmul"


def cell(b, state, x):
    h = b.tanh(b.add(state[0], x[0]))
    return [h], [h]


@pytest.mark.parametrize("reverse", [False, True])
class TestScans:
    @pytest.mark.parametrize(
        ("steps", "left"), [(0, "broadcast"), (1, "reshape add tanh reshape"), (2, "scan[add tanh]")]
    )
    def test_short_loops(self, reverse, steps, left):
        def program(b, h, xs):
            (final,), (ys,) = b.scan(cell, [h], [xs], reverse=reverse)
            return final, ys

        assert outline(simplified(program, h=(3,), xs=(steps, 3))) == left

    def test_only_what_is_distinct_and_varies_stays_in_the_loop(self, reverse):
        def program(b, h, xs):
            def step(b, state, x):
                new = b.add(b.mul(b.add(state[0], state[1]), state[2]), b.mul(b.add(x[0], x[1]), x[2]))
                return [new, new, state[2]], [new, new, x[0], state[2]]

            finals, ys = b.scan(step, [h, h, h], [xs, xs, b.broadcast(b.exp(h), xs.shape)], reverse=reverse)
            return [*finals, *ys]

        (scan,) = scans(simplified(program, h=(3,), xs=("T", 3)))
        assert (scan.attrs["consts"], scan.attrs["carries"], len(scan.operands), len(scan.results)) == (2, 1, 4, 2)

    def test_carries_that_start_apart_or_trade_places_stay(self, reverse):
        def program(b, h, xs):
            def step(b, state, x):
                return [x[0], x[0], state[3], state[2]], []

            return b.scan(step, [h, b.exp(h), h, b.exp(h)], [xs], reverse=reverse)[0]

        (scan,) = scans(simplified(program, h=(3,), xs=("T", 3)))
        assert scan.attrs["carries"] == 4

    def test_flips_around_a_loop_turn_it(self, reverse):
        def program(b, h, xs):
            return b.flip(b.scan(cell, [h], [b.flip(xs, 0)], reverse=reverse)[1][0], 0)

        after = simplified(program, h=(3,), xs=("T", 3))
        assert outline(after) == "scan[add tanh]" and scans(after)[0].attrs["reverse"] != reverse

    @pytest.mark.parametrize("position", [0, -1])
    def test_the_row_of_the_last_step_is_the_carry(self, reverse, position):
        def program(b, h, xs):
            ys = b.scan(cell, [h], [xs], reverse=reverse)[1][0]
            return b.index(b.transpose(b.check(b.le(b.constant(2), b.dim(T + 2)), ys)), 1, position)

        is_last = (position == 0) == reverse
        assert outline(simplified(program, h=(3,), xs=("T", 3))) == "scan[add tanh]" + " slice reshape" * (not is_last)


def test_long_chains_need_no_deep_recursion():
    def program(b, x):
        total = x
        for step in range(1100):
            total = b.transpose(b.tanh(b.transpose(b.concat([total, b.mul(x, step + 2)]))))
        return b.slice(total, 0, 0, 2), b.reduce_sum(total)

    after = run(build(program, x=TensorType((2, 2))), "simplify")
    assert "transpose" not in outline(after)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("program", "additions"),
    [
        (lambda b, x: b.div(1, b.add(x, 0.0)), 1),
        (lambda b, x: b.add(0.0, x), 1),
        (lambda b, x: b.sub(x, -0.0), 1),
        (lambda b, x: b.tanh(b.add(b.mul(x, 2), 0.0)), 1),
        (lambda b, x: b.add(b.concat([x, b.zeros(x.type)]), b.concat([b.zeros(x.type), x])), 1),
        (lambda b, x: b.div(1, b.add(x, -0.0)), 0),
        (lambda b, x: b.div(1, b.sub(x, 0.0)), 0),
        (lambda b, x: b.div(1, b.add(b.abs(x), 0.0)), 0),
        (lambda b, x: b.add(b.transpose(b.matmul(x, b.transpose(x))), 0.0), 0),
        (lambda b, x: b.exp(b.mul(b.add(x, 0.0), 2)), 0),
    ],
)
def test_adding_zero_is_dropped_only_where_no_sign_changes(program, additions, dtype):
    b, x = lstmc.ir.Builder(), np.array([[-0.0], [0.0], [-1.0]], dtype)
    module = b.module({"y": program(b, b.input("x", TensorType.of(x)))})
    assert sum(node.op in ("add", "sub") for node in run(module, "simplify").walk()) == additions
    found, expected = lstmc.compile(module).run({"x": x})["y"], module(x)
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))
