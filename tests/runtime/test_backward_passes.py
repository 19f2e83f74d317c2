"""checkpoint, custom_vjp, and the gradients of long loops in chunks."""

from functools import partial, reduce

import numpy as np
import pytest

import lstmc
from lstmc import ops
from lstmc.passes.autodiff import chunking

RNG = np.random.default_rng(0)
W, XS = RNG.normal(0, 0.5, (4, 4)), RNG.normal(size=(21, 3, 4))


def assert_close(found, expected):
    lstmc.tree_map(partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-12), found, expected)


@partial(lstmc.custom_vjp, nondiff_argnums=(1,))
def clipped(x, limit):
    return x


clipped.defvjp(lambda x, limit: (clipped(x, limit), None), lambda limit, _, g: (ops.clip(g, -limit, limit),))


@lstmc.custom_vjp
def spike(x, threshold=0.0):
    return (x > threshold).astype(x.dtype)


spike.defvjp(lambda x, t: (spike(x, t), x - t), lambda gap, g: (g / (1 + gap * gap), None))


def spelt_out(x):
    return ops.stop_gradient((x > 0) - ops.arctan(x)) + ops.arctan(x)


def network(fire, wrap, w, xs, reverse=False):
    def step(h, x):
        h = ops.tanh(h @ w + x)
        h = ops.cond(x.sum() > 0, wrap(lambda h: h - 0.5 * fire(h)), ops.sin, h)
        return h, h * x

    h, ys = ops.scan(wrap(step), ops.zeros(xs.shape[1:]), xs, reverse=reverse)
    return (h * h).sum() + ops.sin(ys).sum()


TRANSFORMS = {
    "compiled": lambda f: lstmc.jit(lstmc.value_and_grad(f, (0, 1))),
    "twice": lambda f: lstmc.grad(lambda w, xs: (lstmc.grad(f)(w, xs) ** 2).sum()),
    "grad of vmap": lambda f: lstmc.grad(lambda w, xs: lstmc.vmap(f, (None, 1))(w, xs).sum()),
    "vmap of grad": lambda f: lstmc.vmap(lstmc.grad(f), (None, 1)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_both_compose_with_loops_and_branches(name):
    found = TRANSFORMS[name](lstmc.checkpoint(partial(network, spike, lstmc.checkpoint)))(W, XS[:5])
    assert_close(found, TRANSFORMS[name](partial(network, spelt_out, lambda f: f))(W, XS[:5]))


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_rule_outlives_a_file_and_the_passes(tmp_path, precision):
    def f(xs):
        return ops.scan(lambda h, x: (3 * clipped(h + x, 2.0), None), ops.zeros((), "float32"), xs)[0]

    lstmc.trace(f, lstmc.TensorType(("T",))).save(tmp_path / "f.lir")
    module = lstmc.passes.run(lstmc.load(tmp_path / "f.lir"), ["inline", "simplify", "fold", "dce", "fission"])
    module = lstmc.passes.mixed_precision(module, precision) if precision else module
    found = lstmc.compile(lstmc.passes.gradient(module)).run({"xs": np.ones(3, "float32"), "seed_output": 0.25})
    assert (found["output"], found["grad_xs"].tolist()) == (39, [2, 2, 0.75])


def test_a_model_with_both_can_be_streamed():
    def f(xs):
        return ops.cumsum(lstmc.checkpoint(spike)(xs), 0)

    stream = lstmc.compile(lstmc.trace(f, lstmc.TensorType(("T", 3, 4), "float64"))).stream(along="T")
    assert_close(np.concatenate([stream.run({"xs": part})["output"] for part in (XS[:4], XS[4:])]), f(XS))


def test_each_row_has_its_own_cotangent():
    def f(x):
        return lstmc.vmap(lambda scale: scale * clipped(x, abs(scale) / 2))(np.float64([1, 5, -4, 4])).sum()

    assert lstmc.grad(f)(np.float64(1)) == 3


def test_a_rule_gives_a_while_loop_a_gradient():
    root = lstmc.custom_vjp(lambda a: ops.while_loop(lambda x: abs(x * x - a) > 1e-12, lambda x: (x + a / x) / 2, a))
    root.defvjp(lambda a: ((x := root(a)), x), lambda x, g: (g / (2 * x),))
    assert lstmc.jit(lstmc.grad(root))(np.float64(4)) == pytest.approx(0.25)
    assert lstmc.grad(lstmc.grad(root))(np.float64(4)) == pytest.approx(-1 / 32)


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [
        (None, "defvjp"),
        ((lambda x: x, lambda r, g: (g,)), "pair"),
        ((lambda x: (x, None), lambda r, g: g), "tuple of 1"),
        ((lambda x: (x, None), lambda r, g: (g[0],)), r"bwd returns float64\[4\]"),
        ((lambda x: (x, None), lambda g: (g,)), "argument"),
    ],
)
def test_bad_rules(rules, complaint):
    f = lstmc.custom_vjp(lambda x: x)
    if rules:
        f.defvjp(*rules)
    with pytest.raises(lstmc.Error, match=complaint):
        lstmc.grad(lambda x: f(x).sum())(W)


def test_a_gradient_is_not_lost_in_a_closure():
    def f(x, scale):
        scaled = lstmc.custom_vjp(lambda x: x * scale)
        scaled.defvjp(lambda x: (x * scale, None), lambda _, g: (2 * g * scale,))
        return scaled(x)

    assert lstmc.jit(lstmc.grad(f))(1.0, 3.0) == 6
    with pytest.raises(lstmc.Error, match="closes over"):
        lstmc.grad(f, 1)(1.0, 3.0)


def test_a_closure_is_told_from_an_argument_of_the_same_value():
    def f(x):
        scaled = lstmc.custom_vjp(lambda y: y * x)
        scaled.defvjp(lambda y: (y * x, None), lambda _, g: (g * x,))
        return scaled(x)

    with pytest.raises(lstmc.Error, match="closes over"):
        lstmc.grad(f)(3.0)


def test_a_rule_does_not_see_how_its_argument_was_made():
    log = lstmc.custom_vjp(lambda p: ops.log(p))
    log.defvjp(lambda p: (log(p), p), lambda p, g: (g / (p + 0.5),))
    assert lstmc.grad(lambda x: log(ops.sigmoid(x)))(np.float64(0)) == 0.25


def test_a_method_can_have_a_rule():
    class Reversal:
        @partial(lstmc.custom_vjp, nondiff_argnums=(0,))
        def apply(self, x):
            return x

        apply.defvjp(lambda self, x: (x, None), lambda self, _, g: (-g,))

    assert lstmc.value_and_grad(Reversal().apply)(2.0) == (2, -1)


def test_a_dynamic_size_stays_a_size():
    total = lstmc.custom_vjp(lambda x: x.sum())
    total.defvjp(lambda x: (x.sum(), x.shape), lambda shape, g: (ops.broadcast_to(g, shape) / shape[0],))
    with_shape = lstmc.checkpoint(lambda x: (total(x), x.shape))

    def f(x):
        gradient, shape = lstmc.grad(with_shape, has_aux=True)(x)
        return gradient + ops.ones(shape)

    assert lstmc.jit(f, dynamic={"x": {0: "T"}})(np.zeros(4)).tolist() == [1.25] * 4


def decaying(rates, xs, reverse=False):
    def step(h, x):
        h = ops.tanh(h * rates + x[:, None])
        return h, h.sum(1)

    h, ys = ops.scan(step, ops.zeros_like(rates), xs, reverse=reverse)
    return (h * h).sum() + (ys * xs).sum()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [[36], [37], [0, 5, 64, 150]])
def test_chunks_give_the_gradient_of_the_whole(monkeypatch, reverse, lengths):
    both = lstmc.value_and_grad(partial(decaying, reverse=reverse), (0, 1))
    calls = [(W, RNG.normal(size=(length, 4))) for length in lengths]
    expected = [both(*call) for call in calls]
    monkeypatch.setattr(chunking, "_CHEAP_STEP_BYTES", 0)
    assert "checkpoint" in str(lstmc.trace(both, *calls[-1]))
    fast = lstmc.jit(both, dynamic={"xs": {0: "T"}} if len(lengths) > 1 else None)
    assert_close([fast(*call) for call in calls], expected)


@pytest.mark.parametrize("name", list(TRANSFORMS)[1:])
def test_chunks_compose(monkeypatch, name):
    f = partial(network, spike, lambda f: f)
    expected = TRANSFORMS[name](f)(W, XS[:17])
    monkeypatch.setattr(chunking, "_COSTLY_STEP_BYTES", 0)
    assert "checkpoint" in str(lstmc.trace(TRANSFORMS[name](f), W, XS[:17]))
    assert_close(TRANSFORMS[name](f)(W, XS[:17]), expected)


@pytest.mark.parametrize("dynamic", [None, {"xs": {0: "T"}}])
def test_a_long_loop_takes_little_memory(dynamic):
    rates, xs = np.zeros((64, 256), "float32"), np.zeros((10_000, 64), "float32")
    assert (
        lstmc.jit(lstmc.grad(decaying), dynamic=dynamic).inspect(rates, xs).workspace_bytes
        < len(xs) * rates.nbytes / 10
    )


def test_checkpoints_take_less_memory():
    def deep(wrap, x):
        for _ in range(4):
            x = wrap(lambda x: reduce(lambda x, _: ops.tanh(x.T @ x), range(4), x))(x)
        return (x * x).sum()

    x = np.zeros((256, 256), "float32")
    plain, less = (lstmc.jit(lstmc.grad(partial(deep, wrap))).inspect(x) for wrap in (lambda f: f, lstmc.checkpoint))
    assert less.workspace_bytes < 0.7 * plain.workspace_bytes


def test_a_derivative_beyond_those_that_a_module_has_rules_for_is_refused():
    @lstmc.custom_vjp
    def rounded(x):
        return ops.round(x)

    rounded.defvjp(lambda x: (y := rounded(x), y), lambda y, g: (g * y,))
    module, x = lstmc.trace(rounded, np.float64(0)), np.float64(2.2)
    assert lstmc.grad(module)(x) == lstmc.grad(lstmc.grad(rounded))(x) == 2
    with pytest.raises(lstmc.Error, match="no rule for this derivative"):
        lstmc.grad(lstmc.grad(module))(x)
