import itertools

import numpy as np
import pytest

import lstmc
from lstmc import TensorType, ops
from lstmc.backend.interpreter import interpret
from lstmc.errors import CheckError
from lstmc.passes.loops.counting import count_loops
from tests.passes.loop_helpers import applied, build, random_inputs


def summing(test, first=lambda b, t: b.dim(0), stride=1, dtype="int64", **options):
    """A `while` of at most 20 steps that adds up x[i], for as long as `test(b, i, T, sum)`."""

    def program(b, x):
        t, zero = b.cast(b.dim(x.shape[0]), dtype), b.constant(0, x.dtype)

        def step(b, carries, _):
            _, i, total = carries
            total, i = b.add(total, b.gather(x, b.checked_indices(i, x.shape[0], "outside"))), b.add(i, stride)
            return [test(b, i, t, total), i, total], [total]

        start = b.cast(first(b, t), dtype)
        finals, ys = b.scan(step, [test(b, start, t, zero), start, zero], length=20, stops=True, **options)
        return [*finals, *ys]

    return build(program, x=("T",))


def loops(module):
    return [(node.op.name, str(node.attrs["length"])) for node in module.walk() if node.body]


def test_a_loop_that_only_counts_becomes_a_scan_over_what_it_gathers():
    after = applied(count_loops, summing(lambda b, i, t, _: b.lt(i, t)))
    assert loops(after) == [("scan", "min(T, 20)")]
    assert [node.op.name for loop in after.walk() if loop.body for node in loop.body.nodes] == ["add"]


def test_a_loop_that_data_may_stop_is_shortened_and_still_stops():
    after = applied(count_loops, summing(lambda b, i, t, total: b.and_(b.lt(i, t), b.lt(total, 0.2))))
    assert loops(after) == [("while", "min(T, 20)")]
    assert not after.main.can_fail


@pytest.mark.parametrize(
    "test",
    [
        lambda b, i, t, total: b.or_(b.lt(i, t), b.lt(total, -9)),
        lambda b, i, t, total: b.le(i, b.cast(total, "int64")),
        lambda b, i, t, total: b.lt(b.cast(i, "int8"), 3),
        lambda b, i, t, total: b.lt(b.cast(i, "float32"), b.cast(t, "float32")),
        lambda b, i, t, total: b.le(t, i),
    ],
    ids=["either", "a moving limit", "a cast that wraps", "a cast that rounds", "moving away"],
)
def test_a_condition_that_sets_no_limit_is_left_alone(test):
    module = summing(test)
    assert count_loops(module) == module


def test_a_reverse_loop_is_left_alone():
    module = summing(lambda b, i, t, _: b.lt(i, t), reverse=True)
    assert count_loops(module) == module


@pytest.mark.parametrize(("compare", "stride"), list(itertools.product(["lt", "le", "gt", "ge"], [1, 3, -1, -2])))
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_every_limit_gives_the_same_results_and_failures(compare, stride, dtype):
    def outcome(module, inputs):
        try:
            return [y.tolist() for y in interpret(module, inputs).values()]
        except CheckError:
            return None

    firsts = [lambda b, t: b.dim(0), lambda b, t: b.sub(t, 1)]
    ends = [lambda b, t: t, lambda b, t: b.sub(t, 2), lambda b, t: 0, lambda b, t: 4]
    for first, end, offset in itertools.product(firsts, ends, [0, 1]):

        def test(b, i, t, _, end=end, offset=offset):
            return getattr(b, compare)(b.add(i, offset), end(b, t))

        before = summing(test, first, stride, dtype)
        after = count_loops(before)
        assert after.constraints == before.constraints
        for inputs in (random_inputs(before, T=steps) for steps in (0, 1, 7) if after is not before):
            assert outcome(after, inputs) == outcome(before, inputs)


def test_a_traced_while_loop_over_a_sequence_is_a_scan_and_streams():
    def smoothed(x):
        def step(state):
            i, length, h = state
            return i + 1, length, ops.tanh(h + x[i])

        return ops.while_loop(lambda state: state[0] < state[1], step, (0, x.shape[0], ops.zeros(2, "float32")))[2]

    module, x = lstmc.trace(smoothed, TensorType(("T", 2))), np.linspace(-1, 1, 10, dtype="float32").reshape(5, 2)
    model = lstmc.compile(module)
    assert [node.op.name for node in model.optimized.walk() if node.op in ("scan", "while")] == ["scan"]
    stream = model.stream(along="T")
    for start, end in (0, 2), (2, 2), (2, 5):
        np.testing.assert_allclose(stream.run({"x": x[start:end]})["output"], smoothed(x[:end]), atol=1e-6)


def filling(first, stride, *, reads=False, add=False):
    """A `while` of three steps, each of which writes a row of a buffer."""

    def program(b, buffer, x):
        def step(b, carries, _):
            _, n, i, rows, h = carries
            h = b.add(b.tanh(h), b.gather(rows, b.dim(1))) if reads else b.tanh(h)
            n = b.add(n, 1)
            return [b.lt(n, 3), n, b.add(i, stride), b.scatter(rows, i, h, add=add), h], []

        return b.scan(step, [b.constant(True), b.dim(0), b.dim(first), buffer, x], length=9, stops=True)[0][3:]

    return build(program, buffer=(5, 2), x=(2,))


@pytest.mark.parametrize(("first", "stride"), [(0, 1), (1, 1), (2, 1), (4, -1), (3, -1)])
def test_a_buffer_that_a_counter_fills_becomes_a_stacked_output(first, stride):
    assert not any(node.op == "scatter" for node in applied(count_loops, filling(first, stride)).walk())


@pytest.mark.parametrize("module", [filling(0, 2), filling(3, 1), filling(0, 1, reads=True), filling(0, 1, add=True)])
def test_a_buffer_that_is_read_or_written_unevenly_stays_a_carry(module):
    assert any(node.op == "scatter" for node in applied(count_loops, module).walk())
