"""while_loop, cond, sorting, slices and updates by run-time indices: eagerly, compiled, mapped and differentiated."""

import numpy as np
import pytest

import lstmc
from lstmc import TensorType, ops
from lstmc.frontend.tracing import trees

rng = np.random.default_rng(0)
X = rng.standard_normal((4, 5, 6)).astype("float32")
W = (rng.standard_normal((6, 6)) / 3).astype("float32")


def assert_same(found, expected):
    for ours, right in zip(trees.flatten(found)[0], trees.flatten(expected)[0], strict=True):
        np.testing.assert_allclose(ours, right, rtol=1e-5, atol=1e-6)
        assert np.shape(ours) == np.shape(right)


def assert_every_way(f, oracle, *stacks):
    """Each argument is a stack of examples."""
    examples, compiled = list(zip(*stacks, strict=True)), lstmc.jit(f)
    expected = [oracle(*example) for example in examples]
    for example, right in zip(examples, expected, strict=True):
        assert_same(f(*example), right)
        assert_same(compiled(*example), right)
    stacked = [np.stack(leaves) for leaves in zip(*(trees.flatten(x)[0] for x in expected), strict=True)]
    assert_same(lstmc.vmap(f)(*stacks), stacked)
    assert_same(lstmc.jit(lstmc.vmap(f))(*stacks), stacked)


def collatz(n, max_steps=None):
    def step(state):
        n, count = state
        return ops.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, n), count + 1

    return ops.while_loop(lambda state: state[0] != 1, step, (n, 0), max_steps=max_steps)[1]


def test_each_row_stops_at_its_own_step():
    assert_every_way(collatz, {1: 0, 2: 1, 6: 8, 27: 111}.get, np.array([1, 2, 6, 27]))


@pytest.mark.parametrize("run", [lambda f: f, lstmc.jit, lambda f: lambda n: lstmc.vmap(f)(np.array([1, n]))[1]])
def test_the_limit_may_be_met_but_not_passed(run):
    assert run(lambda n: collatz(n, 8))(np.int64(6)) == 8
    assert run(lambda n: collatz(n, 0))(np.int64(1)) == 0
    with pytest.raises(lstmc.Error, match="not stopped after max_steps=7"):
        run(lambda n: collatz(n, 7))(np.int64(6))


def test_nested_loops_and_an_index_that_only_a_step_not_reached_would_overrun():
    def f(x, limit):
        def outer(state):
            i, h = state
            h = ops.while_loop(lambda h: ops.abs(h).max() > 0.5, lambda h: h / 2, ops.tanh(h @ W) + ops.take(x, i, 0))
            return i + 1, h

        return ops.while_loop(lambda state: state[0] < limit, outer, (0, x[0] * 0))[1]

    def oracle(x, limit):
        h = x[0] * 0
        for row in x[:limit]:
            h = np.tanh(h @ W) + row
            while np.abs(h).max() > 0.5:
                h = h / 2
        return h

    assert_every_way(f, oracle, X, np.array([0, 5, 1, 3]))
    with pytest.raises(lstmc.Error, match="out of range"):
        lstmc.jit(f)(X[0], 6)


def guarded(x, i):
    return ops.cond(i < 5, lambda x: ops.sqrt(x[i] ** 2 + (4 - i).astype("float32")), lambda x: 2 * x[0], x)


def test_a_while_loop_that_no_gradient_enters_needs_none():
    def scaled(x):
        return x * ops.while_loop(lambda s: s < 3, lambda s: s * 2, ops.stop_gradient(x))

    assert lstmc.grad(scaled)(np.float32(1.25)) == 5


def test_the_branch_not_taken_neither_fails_nor_spoils_a_gradient():
    def slope(x, i):
        found = np.zeros_like(x)
        found[i * (i < 5)] = x[i] / np.sqrt(x[i] ** 2 + 4 - i) if i < 5 else 2
        return found

    picks = np.array([0, 9, 3, 5])
    assert_every_way(guarded, lambda x, i: np.sqrt(x[i] ** 2 + 4 - i) if i < 5 else 2 * x[0], X, picks)
    expected = list(map(slope, X, picks))
    assert_same(lstmc.jit(lstmc.vmap(lstmc.grad(lambda x, i: guarded(x, i).sum())))(X, picks), [np.stack(expected)])
    assert_same(lstmc.grad(lambda x: lstmc.vmap(guarded)(x, picks).sum())(X), [np.stack(expected)])


def test_a_branch_does_its_work_only_when_it_is_taken():
    model = lstmc.compile(lstmc.trace(lambda x, p: ops.cond(p > 0, lambda: ops.tanh(x @ W), lambda: x), X, 1.0))
    calls = [[x.calls for x in model.profile({"x": X, "p": p}, seconds=0) if x.flops > 500] for p in (1.0, -1.0)]
    assert calls[0] and not calls[1]


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: ops.cond(x > 0, lambda: x, lambda: x), "single value"),
        (lambda x: ops.cond(x[0] > 0, lambda: x, lambda: x[:2]), "same shape and dtype"),
        (lambda x: ops.cond(x[0] > 0, lambda: (x, x), lambda: x), "second branch"),
        (lambda x: ops.while_loop(lambda h: h > 0, lambda h: h, x), "single value"),
        (lambda x: ops.while_loop(lambda h: h[0] > 0, lambda h: h[1:], x), "starts as"),
        (lambda x: ops.while_loop(lambda h: h[0] > 0, lambda h: h, x, max_steps=-1), "max_steps must"),
        (lstmc.grad(lambda x: ops.while_loop(lambda h: h[0] > 9, ops.sin, x, max_steps=3).sum()), "use ops.scan"),
        (lambda x: ops.top_k(x, 7), "cannot take 7"),
        (lambda x: ops.dynamic_slice(x, [ops.argmax(x) + 5], [2]), "out of range"),
        (lambda x: ops.dynamic_slice(x, [0, 0], [2]), "each of the 1 axes"),
        (lambda x: x.at[ops.argmax(x) + 6].set(0), "out of range"),
        (lambda x: x.astype("int32").at[0].set(0.5), "floats cannot be stored"),
    ],
)
def test_misuse_is_refused(f, message):
    with pytest.raises(lstmc.Error, match=message):
        lstmc.jit(f)(X[0, 0])


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8", "uint32", "bool"])
def test_sorting_is_stable_and_puts_nan_highest(dtype):
    x = rng.integers(0, 9, (3, 4, 37)).astype(dtype)
    if x.dtype.kind == "f":
        x[:, :, [3, 20]], x[0, :, 5:8] = np.nan, [np.inf, -np.inf, -0.0]

    def f(x):
        return ops.sort(x, 0), ops.argsort(x), *(ops.top_k(x, k)[1] for k in (0, 1, 2, 11, 37)), ops.top_k(x, 3)[0]

    def oracle(x):
        best = np.argsort(-np.nan_to_num(x.astype(float), nan=99, posinf=50), kind="stable")
        top = np.take_along_axis(x, best[:, :3], 1)
        return np.sort(x, 0), np.argsort(x, kind="stable"), *(best[:, :k] for k in (0, 1, 2, 11, 37)), top

    assert_every_way(f, oracle, x)


def test_sorting_an_axis_of_any_length():
    compiled = lstmc.jit(ops.sort, dynamic={"a": {0: "T"}})
    for length in (0, 1, 2, 3, 1000):
        np.testing.assert_array_equal(compiled(x := rng.standard_normal(length)), np.sort(x))


def test_a_slice_from_a_run_time_start():
    assert_every_way(
        lambda x, i: ops.dynamic_slice(x, (i, 1), (2, 3)), lambda x, i: x[i:][:2, 1:4], X, np.array([0, 3, -2, 1])
    )


@pytest.mark.parametrize(
    "key", ["i", "-1", ":, i", "i, i", "..., i", "[0, 2, 0]", "[1, 1], i", "1:3", "i, ::2", "None, i", "MASK", "..."]
)
def test_updates_are_numpys(key):
    def index(i):
        return eval(f"np.index_exp[{key}]", {"np": np, "i": i, "MASK": X[0] > 0})

    def oracle(x, i):
        replaced, added = x.copy(), x.copy()
        replaced[index(i)] = 7
        np.add.at(added, index(i), x[0, 0])
        return replaced, added, x

    def f(x, i):
        x = ops.asarray(x)
        return x.at[index(i)].set(7), x.at[index(i)].add(x[0, 0]), x

    assert_every_way(f, oracle, X, np.array([0, 4, -1, 2]))


def test_a_loop_updates_its_buffer_in_place():
    def fill(buffer, n):
        def step(state):
            i, buffer = state
            return i + 1, buffer.at[i].set(W[0]).at[i, 0].add(buffer[i - 1, 0] * 0 + 1)

        return ops.while_loop(lambda state: state[0] < n, step, (0, buffer))[1]

    model, inputs = lstmc.compile(lstmc.trace(fill, TensorType((5000, 6)), 0)), {"buffer": np.zeros((5000, 6)), "n": 9}
    assert_same(model.run(inputs)["output"], fill(inputs["buffer"].astype("float32"), 9))
    assert [x.calls for x in model.profile(inputs, seconds=0) if "30000" in x.description] == [1, 1]
