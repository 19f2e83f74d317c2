"""ops.random, the running totals, and nestings of parameters."""

import dataclasses
import functools

import numpy as np
import pytest

import lstmc
from lstmc import ops
from lstmc.ops import random


@pytest.mark.parametrize(
    ("seed", "counter", "words"),
    [
        (0, 0, [0x6B200159, 0x99BA4EFE]),
        (-1, -1, [0x1CB996FC, 0xBB002BE7]),
        (0x13198A2E03707344, 0x243F6A8885A308D3, [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_the_known_answers_of_threefry(seed, counter, words):
    assert random.fold_in(random.key(seed), counter).tolist() == words


LOGITS = np.float32([0, 1, -np.inf, 2])


def draws(seed, like):
    a, b, c, d, e = random.split(random.key(seed), 5)
    shape = like.shape
    return (
        random.uniform(a, shape, minval=-1, maxval=2.3),
        random.uniform(e, shape, "float64"),
        random.normal(b, shape),
        random.bernoulli(c, 0.3, shape),
        random.categorical(d, LOGITS, shape=shape),
    )


def test_compiled_draws_are_the_eager_ones_and_have_their_distributions():
    like = np.zeros((301, 333), "float32")
    fast, expected = lstmc.jit(draws, dynamic={"like": {0: "N"}}, threads=2), draws(7, like)
    for found, wanted, other in zip(fast(7, like), expected, fast(8, like), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
        assert abs(np.corrcoef(found.ravel(), other.ravel())[0, 1]) < 0.02
    scaled, unit, normal, coins, classes = expected
    quantiles = [0, 0.1, 0.5, 0.9, 1]
    np.testing.assert_allclose(np.quantile(unit, quantiles), quantiles, atol=0.01)
    np.testing.assert_allclose(np.quantile((scaled + 1) / 3.3, quantiles), quantiles, atol=0.01)
    np.testing.assert_allclose(np.quantile(normal, [0.0228, 0.1587, 0.5, 0.9772]), [-2, -1, 0, 2], atol=0.03)
    assert coins.mean() == pytest.approx(0.3, abs=0.01)
    np.testing.assert_allclose(np.bincount(classes.ravel()) / like.size, ops.softmax(LOGITS), atol=0.01)


def test_zoneout_in_a_loop_under_vmap_and_grad():
    def total(x, seed):
        def step(state, x_t):
            key, own = random.split(state[0])
            kept = random.bernoulli(own, 0.5, x_t.shape)
            return (key, ops.where(kept, state[1], x_t)), kept

        (_, h), masks = ops.scan(step, (random.key(seed), ops.zeros_like(x[0])), x)
        return h.sum(), masks

    x = np.ones((3, 40), "float32")
    gradients, masks = lstmc.jit(lstmc.vmap(lstmc.grad(total, has_aux=True), (None, 0)))(x, np.arange(2))
    for seed in range(2):
        np.testing.assert_array_equal(masks[seed], total(x, seed)[1])
    np.testing.assert_array_equal(gradients[:, 1], ~masks[:, 1] & masks[:, 2])


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: random.key(0.5), "one integer"),
        (lambda: random.uniform(3, (2,)), r"ops.random.key\(seed\)"),
        (lambda: random.normal(random.key(0), (2,), "int32"), "float dtype"),
        (lambda: random.normal(random.key(0), (-2,)), "negative"),
        (lambda: random.split(random.key(0), -1), "negative"),
        (lambda: random.bernoulli(random.key(0), np.ones(3), (2,)), "broadcast"),
        (lambda: random.categorical(random.key(0), 1.0), "out of range"),
        (lambda: lstmc.jit(lambda rng: rng.normal())(np.random.default_rng()), "repeat those numbers.*ops.random"),
        (lambda: lstmc.jit(lambda layer: 0)(Dense(np.ones(1), ops.tanh)), "layer.bias.*'static': True"),
        (lambda: lstmc.tree_map(max, {"a": 1}, {"b": 1}), "structure"),
    ],
)
def test_refusals(call, complaint):
    with pytest.raises(lstmc.Error, match=complaint):
        call()


@pytest.mark.parametrize("name", ["cumprod", "cummax", "logcumsumexp"])
def test_running_totals_against_pytorch(name):
    torch = pytest.importorskip("torch")
    x = np.float32([[1, 0, 2, 2, -3], [500, -2, 0.5, 3, 501]])
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    expected = getattr(torch, name)(leaf, 1)
    expected = expected[0] if name == "cummax" else expected
    expected.sum().backward()
    both = lstmc.value_and_grad(lambda x: ((y := getattr(ops, name)(x, 1)).sum(), y), has_aux=True)
    (_, y), gradient = lstmc.jit(both)(x)
    np.testing.assert_allclose(y, expected.detach(), rtol=1e-6)
    np.testing.assert_allclose(gradient, leaf.grad, rtol=1e-5, atol=1e-6)


@dataclasses.dataclass(frozen=True, slots=True)
class Dense:
    weight: np.ndarray
    bias: np.ndarray | None = None
    repeats: int = dataclasses.field(default=1, metadata={"static": True})

    def __post_init__(self):
        assert isinstance(self.weight, np.ndarray)


def test_dataclasses_as_parameters():
    def loss(layers, x):
        for layer in layers:
            for _ in range(layer.repeats):
                x = x * layer.weight
        return x.sum()

    step = lstmc.jit(lambda layers, x: lstmc.tree_map(lambda w, g: w - g, layers, lstmc.grad(loss)(layers, x)))
    for repeats, expected in [(1, 2), (2, -3)]:
        (found,) = step([Dense(np.float32([3]), repeats=repeats)], np.float32([1]))
        assert (type(found), found.weight.tolist(), found.bias, found.repeats) == (Dense, [expected], None, repeats)
    with pytest.raises(lstmc.Error, match="hashable"):
        step([Dense(np.ones(1), repeats=[1])], np.ones(1))
    assert list(lstmc.trace(loss, [Dense(np.ones(1))], np.ones(1)).inputs) == ["layers.0.weight", "x"]


def test_a_cached_property_follows_its_fields():
    @dataclasses.dataclass
    class Decay:
        root: np.ndarray

        @functools.cached_property
        def rate(self):
            return self.root**2

    decay = Decay(np.float64(3))
    assert decay.rate == 9
    assert lstmc.grad(lambda decay: decay.rate)(decay).root == 6
    assert lstmc.tree_map(lambda w: w - 1, decay).rate == 4


def test_types_count_within_a_static_field():
    scaled = lstmc.jit(lambda layer: layer.weight * layer.repeats[0])
    assert [scaled(Dense(np.int32([1]), repeats=(n,))).dtype for n in (1, 1.0)] == ["int32", "float64"]


@pytest.mark.parametrize("top", [1e8, -1e9, np.inf])
def test_large_logits_that_tie_are_equally_likely(top):
    classes = random.categorical(random.key(0), np.float32([top, -np.inf, top, top]), shape=6000)
    np.testing.assert_allclose(np.bincount(classes) / 6000, [1 / 3, 0, 1 / 3, 1 / 3], atol=0.02)
