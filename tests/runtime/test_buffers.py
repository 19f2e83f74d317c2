"""A loop that reads and fills buffers by index takes work in proportion to its steps, however it is transformed."""

import numpy as np
import pytest

import lstmc
from lstmc import ops
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.plan.kernels import LoopStep
from lstmc.backend.plan.planner import make_plan
from lstmc.ir.shapes import dims
from lstmc.passes.pipeline import optimize

H = 4


def new(x, out, i):
    return ops.tanh(x[i] + out[i - 1])


def twice(x, out, i):
    out = out.at[i].set(new(x, out, i))
    return out.at[i - 2].add(ops.sin(out[i]) * x[i // 2])


def inner_loop(x, out, i):
    def step(out, j):
        return out.at[i, j].set(ops.tanh(x[i, j] + out[i - 1, j - 1])), None

    return ops.scan(step, out, ops.arange(H))[0]


def nested_branches(x, out, i):
    def taken(out):
        return ops.cond(x[i, 1] > 0, lambda out: twice(x, out, i), lambda out: out.at[i].add(x[i]), out)

    return ops.cond(x[i, 0] > 0, taken, lambda out: out, out)


STEPS = {
    "set": lambda x, out, i: out.at[i].set(new(x, out, i)),
    "add": lambda x, out, i: out.at[i].add(new(x, out, i)),
    "slices": lambda x, out, i: out.at[i, :2].set(ops.tanh(x[i, 2:] + out[i - 1, 1:3])),
    "column": lambda x, out, i: out.at[i, 1].set(ops.tanh(x[i, 0] * out[i - 1, 1] + 1)),
    "repeats": lambda x, out, i: out.at[ops.stack([i, i - 1, i])].set(ops.stack([x[i], new(x, out, i), x[i - 1]])),
    "window": lambda x, out, i: out.at[i].set(x[i] + ops.dynamic_slice(out, [i // 2, 0], [2, H]).mean(0)),
    "axes apart": lambda x, out, i: out.at[i, :2].set(ops.tanh(x[i, 2:] + out.reshape(-1, 2, 2)[i - 1, :, i % 2])),
    "fixed row": lambda x, out, i: out.at[i].set(ops.tanh(x[i] + out[0])),
    "copied row": lambda x, out, i: out.at[i].add(out[0]).at[i, 0].set(x[i, 1]),
    "twice": twice,
    "inner loop": inner_loop,
    "cond": lambda x, out, i: ops.cond(x[i, 0] > 0, lambda: out.at[i].set(new(x, out, i)), lambda: out),
    "nested conds": nested_branches,
    "cond reads": lambda x, out, i: out.at[i].set(ops.cond(x[i, 0] > 0, lambda: new(x, out, i), lambda: x[i - 1])),
    "where": lambda x, out, i: ops.where(x[i, 0] > 0, out.at[i].set(new(x, out, i)), out.at[i - 1].add(x[i])),
    "where by column": lambda x, out, i: ops.where(x[i] > 0, out.at[i].set(new(x, out, i)), out),
}


def scanned(step):
    def f(x):
        return ops.scan(lambda out, i: (step(x, out, i), None), x / 2, ops.arange(x.shape[0]))[0]

    return f


def stopping(step):
    def f(x):
        steps = x.shape[0] - (x[0, 0] > 0) * 3
        return ops.while_loop(lambda s: s[1] < steps, lambda s: (step(x, *s), s[1] + 1), (x / 2, 0))[0]

    return f


def several_buffers(x):
    def step(state, i):
        rows, columns, h = state
        h = ops.tanh(h + x[i] + rows[i - 1] * columns[:, i - 1])
        return (rows.at[i].set(h), columns.at[:, i].add(h * x[i // 2]), h), None

    rows, columns, h = ops.scan(step, (x * 0, x.T * 1, x[0]), ops.arange(x.shape[0]))[0]
    return rows + columns.T + h


def along_columns(x):
    def body(state):
        out, i = state
        return out.at[:, i].set(ops.tanh(x[i] + out[:, i - 1])), i + 1

    return ops.while_loop(lambda s: s[1] < x.shape[0] - (x[0, 0] > 0), body, (x.T * 1, 0))[0].T


def gradient(f):
    return lstmc.grad(lambda x: ops.sin(f(x)).sum())


def work(step, length, sizes):
    """A `while` counts as `length` passes, and each pass of a loop as its first."""
    if not isinstance(step, LoopStep):
        return dims.evaluate(step.work, sizes)
    count = min(dims.evaluate(step.count, sizes), length) if step.stops else dims.evaluate(step.count, sizes)
    sizes = sizes | {str(step.index): 0}
    for name, size in step.lets:
        sizes[str(name)] = dims.evaluate(size, sizes)
    return count * sum(work(inner, length, sizes) for inner in step.body)


def check(f, *rows):
    """`f` takes `[*rows, T, H]`. Gives an input and its compiled result."""

    def cost(length):
        module = optimize(lstmc.trace(f, lstmc.TensorType((*rows, length, H), "float64")))
        return sum(work(step, length, {}) for step in make_plan(module, host_target()).steps)

    assert cost(200_000) < 110 * cost(2_000)
    x = np.random.default_rng(0).normal(size=(*rows, 72, H))
    return x, lstmc.jit(f)(x)


def assert_is_gradient(found, f, x):
    direction = np.random.default_rng(1).normal(size=x.shape) * 1e-7
    fast = lstmc.jit(f)
    slope = (np.sin(fast(x + direction)) - np.sin(fast(x - direction))).sum() / 2
    np.testing.assert_allclose((found * direction).sum(), slope, rtol=1e-5)


@pytest.mark.parametrize("f", [*map(scanned, STEPS.values()), several_buffers], ids=[*STEPS, "several"])
def test_the_gradient_of_a_scan(f):
    x, found = check(gradient(f))
    assert_is_gradient(found, f, x)


MAPPED = ["set", "slices", "twice", "inner loop", "cond", "where by column"]


@pytest.mark.parametrize("f", [*(stopping(STEPS[x]) for x in MAPPED), along_columns], ids=[*MAPPED, "columns"])
def test_vmap_of_a_while_loop(f):
    x, found = check(lstmc.vmap(f), 3)
    np.testing.assert_allclose(found, [f(ops.asarray(row)) for row in x], atol=1e-12)


@pytest.mark.parametrize("name", ["copied row", "inner loop", "nested conds", "where"])
def test_the_loop_itself(name):
    x, found = check(f := scanned(STEPS[name]))
    np.testing.assert_allclose(found, f(ops.asarray(x)), atol=1e-12)


@pytest.mark.parametrize("name", ["slices", "cond"])
@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
def test_gradients_of_many_rows(name, order):
    f = scanned(STEPS[name])
    x, found = check(lstmc.vmap(gradient(f)) if order == "vmap of grad" else gradient(lstmc.vmap(f)), 2)
    assert_is_gradient(found, lstmc.vmap(f), x)


def test_a_second_derivative():
    x, found = check(gradient(first := gradient(scanned(STEPS["set"]))))
    assert_is_gradient(found, first, x)


def test_a_dynamic_length_keeps_no_copies_of_the_buffer():
    fast = lstmc.jit(gradient(scanned(twice)), dynamic={"x": {0: "T"}})
    short, long = (fast.inspect(np.zeros((length, 512), "float32")).workspace_bytes for length in (1_000, 10_000))
    assert long < 11 * short


@pytest.mark.parametrize("indices", [[], [70], [70, 3, 70, -30, 3]])
def test_of_repeated_indices_the_last_gets_the_gradient(indices):
    found = lstmc.jit(lstmc.grad(lambda v: ops.zeros(100).at[indices].set(v).sum()))(np.ones(len(indices)))
    assert found.tolist() == [i % 100 not in np.remainder(indices[n + 1 :], 100) for n, i in enumerate(indices)]


def test_a_branch_that_is_not_taken_puts_no_nan_into_a_buffers_gradient():
    def step(x, out, i):
        return ops.cond(x[i, 0] > 0, lambda: out.at[i].set(ops.sqrt(x[i, 0]) * ops.tanh(out[i - 1])), lambda: out)

    x, found = check(gradient(f := scanned(step)))
    assert_is_gradient(found, f, x)
