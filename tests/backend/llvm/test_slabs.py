"""Products whose K is so long that they are added up in slabs."""

import numpy as np
import pytest

import lstmc
from lstmc.backend.llvm.host.jit import native_code
from lstmc.backend.plan import products
from lstmc.passes.pipeline import optimize
from lstmc.runtime import native
from tests.layers import assert_identical, random_floats
from tests.plans import host_plan
from tests.random_graphs import random_graph
from tests.rounding import Expected


def gradient_like(depth, dtype="float32", ending=lambda b, product: product):
    b = lstmc.ir.Builder()
    x, g = (b.input(name, lstmc.TensorType((depth, width), dtype)) for name, width in (("x", 13), ("g", 70)))
    return b.module({"y": ending(b, b.matmul(b.transpose(x), g))})


def operands(depth, dtype="float32"):
    return {"x": random_floats(depth, 13).astype(dtype), "g": random_floats(depth, 70, seed=1).astype(dtype)}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("ending", [lambda b, y: y, lambda b, y: b.mul(b.add(y, 1), 0.5)], ids=["stored", "changed"])
def test_any_depth(dtype, ending):
    module = gradient_like("K", dtype, ending)
    model = lstmc.compile(module)
    for depth in (0, 1, 255, 256, 257, 512, 2500):
        Expected(module, inputs := operands(depth, dtype)).check(model.run(inputs))


@pytest.mark.parametrize(("depth", "has_slabs"), [(2048, False), (2049, True), (2560, True)])
def test_fixed_depths(depth, has_slabs):
    module, inputs = gradient_like(depth), operands(depth)
    model = lstmc.compile(module)
    assert ("for $" in model.dump("plan")) == has_slabs
    Expected(module, inputs).check(model.run(inputs))


def test_the_workspace_does_not_grow_with_the_depth():
    code = native_code(host_plan(optimize(gradient_like("K")), 1))
    assert code.workspace_size([1000]) == code.workspace_size([10**6]) < 200_000


def test_a_million_terms_keep_their_digits():
    b = lstmc.ir.Builder()
    x = b.input("x", lstmc.TensorType(("K", 8)))
    model = lstmc.compile(b.module({"y": b.matmul(b.transpose(x), x)}))
    np.testing.assert_allclose(model.run({"x": np.full((10**6, 8), 0.1, "float32")})["y"], 10**4, rtol=1e-4)


def test_the_bits_are_the_same_at_any_thread_count(monkeypatch):
    monkeypatch.setattr(native, "usable_cores", lambda: 8)
    module, inputs = gradient_like("K"), operands(9000)
    assert_identical(*(lstmc.compile(module, threads=threads).run(inputs) for threads in (3, 1)))


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_in_tiny_slabs(monkeypatch, seed):
    monkeypatch.setattr(products, "_SLAB_DEPTH", 2)
    monkeypatch.setattr(products, "_DEEPEST_WHOLE", 2)
    graph = random_graph(seed, moves=14)
    model = lstmc.compile(graph.module)
    for inputs in graph.calls:
        Expected(graph.module, inputs).check(model.run(inputs))


@pytest.mark.parametrize(("rows", "declared"), [(1, 10**6), (1, "K"), (16, "K")])
@pytest.mark.parametrize("weights", ["input", "ones"])
def test_a_long_sum_is_as_accurate_as_a_blocked_one(rows, declared, weights):
    def product(x, w):
        return x @ (w if weights == "input" else lstmc.ops.ones_like(w))

    model = lstmc.compile(lstmc.trace(product, lstmc.TensorType((rows, declared)), lstmc.TensorType((declared, 2))))
    for depth in (0, 5, 2048, 2049, 10**6) if declared == "K" else (declared,):
        inputs = {"x": np.full((rows, depth), 0.1, "float32"), "w": np.ones((depth, 2), "float32")}
        np.testing.assert_allclose(model.run(inputs)["output"], depth / 10, rtol=5e-5)
