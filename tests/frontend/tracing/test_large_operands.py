"""Operations that take another route when their operands are large."""

import numpy as np
import pytest

import lstmc
from lstmc import ops
from lstmc.frontend.library import reductions
from lstmc.ir import Builder, TensorType
from lstmc.workbench.bench.work import product_flops

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype("float32")


@pytest.mark.parametrize("position", [0, 63, 64, 130, 199])
def test_a_bad_index_is_found_in_any_lane(position):
    take, indices = lstmc.jit(lambda x, i: x[i]), np.zeros(200, "int64")
    assert take(normal(3), indices).shape == (200,)
    indices[position] = 3
    with pytest.raises(lstmc.Error, match="out of range"):
        take(normal(3), indices)


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_one_long_running_sum_takes_few_steps(exclusive, reverse):
    x, b = rng.integers(-9, 9, (1, 10_007)).astype("float32"), Builder()
    y = reductions.cumulative(
        b, Builder.add, 0, b.input("x", TensorType.of(x)), 1, exclusive=exclusive, reverse=reverse
    )
    module, order = b.module({"y": y}), slice(None, None, -1 if reverse else 1)
    expected = x[:, order].cumsum(1)[:, order] - x * exclusive
    np.testing.assert_array_equal(lstmc.compile(module).run({"x": x})["y"], expected)
    assert sum(node.attrs["length"] for node in module.walk() if node.op == "scan") < 300


@pytest.mark.parametrize("shapes", [[(50, 70), (70,)], [(70,), (70, 100)], [(3, 70), (70, 133)], [(50_000,)] * 2])
def test_a_product_with_a_vector_packs_next_to_nothing(shapes):
    left, right = (normal(*shape) for shape in shapes)
    product = lstmc.jit(lambda left, right: ops.relu(left @ right + 1))
    np.testing.assert_allclose(product(left, right), np.maximum(left.astype(float) @ right + 1, 0), 1e-4, 1e-4)
    assert product.inspect(left, right).workspace_bytes < max(left.nbytes, right.nbytes) / 4


def test_einsum_contracts_the_cheapest_pair_first():
    operands = normal(40, 40), normal(40, 40), normal(40)
    assert product_flops(lstmc.trace(lambda *x: ops.einsum("ij,jk,k->i", *x), *operands)) <= 4 * 40**2
    np.testing.assert_allclose(ops.einsum("ij,jk,k->i", *operands), operands[0] @ operands[1] @ operands[2], 1e-3)


@pytest.mark.parametrize("equation", ["ii->i", "iji->ij", "jii->ij", "iii", "ijij->ji"])
def test_diagonals(equation):
    x = normal(*[4] * len(equation.partition("-")[0]))
    np.testing.assert_allclose(lstmc.jit(lambda x: ops.einsum(equation, x))(x), np.einsum(equation, x), 1e-5)


def test_a_sine_does_not_depend_on_whether_its_neighbours_are_huge():
    x, sine = rng.uniform(-1e6, 1e6, 512), lstmc.jit(ops.sin)
    mixed = np.where(np.arange(512) % 2, x, 1e300)
    np.testing.assert_array_equal(sine(mixed)[1::2], sine(x)[1::2])
    near_roots = np.pi * rng.integers(1, 300_000, 512) + 2.0 ** rng.integers(-45, -10, 512)
    np.testing.assert_allclose(sine(near_roots), np.sin(near_roots), 6e-16)


@pytest.mark.parametrize("points", [1009, 1022, 1125, 5001])
def test_a_transform_of_an_awkward_length(points):
    def both_ways(x):
        return (spectrum := ops.fft.rfft(x)), ops.fft.irfft(spectrum + 1, points)

    x = normal(2, points)
    (spectrum, signal), expected = both_ways(x), np.fft.rfft(x.astype(float))
    np.testing.assert_allclose(spectrum @ [1, 1j], expected, atol=1e-6 * points**0.5 * 4)
    np.testing.assert_allclose(signal, np.fft.irfft(expected + 1 + 1j, points), atol=1e-5)
    assert product_flops(lstmc.trace(both_ways, x)) == 0


def test_runs_of_indices_among_others_and_at_the_ends_of_the_table():
    b, x = Builder(), normal(2, 50)
    indices = np.concatenate([np.arange(-16, 48), np.arange(34, 50), np.arange(35, 51), [3] * 16, np.arange(5)])
    table, places = b.input("x", TensorType.of(x)), b.input("i", TensorType.of(indices))
    picked = b.gather(table, places, 1)
    changed = {str(add): b.scatter(table, places, b.add(picked, 1), 1, add=add) for add in (False, True)}
    module, inputs = b.module({"picked": picked} | changed), {"x": x, "i": indices}
    np.testing.assert_equal(lstmc.compile(module).run(inputs), module(inputs))


def test_a_cell_written_with_columns_has_the_products_of_one_written_with_rows():
    w, u, x = normal(64, 48) / 8, normal(64, 64) / 8, normal(9, 48)

    def products(step):
        def cell(x):
            return ops.scan(lambda h, x: (h := ops.tanh(step(h, x)), h), np.zeros(64, "float32"), x)[1]

        native = lstmc.jit(cell)
        np.testing.assert_allclose(native(x), cell(x), atol=1e-5)
        return [node.result.shape for node in native.inspect(x).model.optimized.walk() if node.op == "matmul"]

    assert products(lambda h, x: w @ x + u @ h) == products(lambda h, x: x @ w.T + h @ u.T) == [(9, 64), (64,)]


@pytest.mark.parametrize("shape", [(40, 21), (3, 40, 21)])
def test_columns_of_a_transposed_table_move_as_rows(shape):
    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    take = lstmc.jit(lambda x, i: ops.take(ops.swapaxes(x, -1, -2), i, -1), dynamic={"i": {0: "N"}})
    for indices in (np.arange(70) * 7 % 40, np.array([39]), np.arange(0)):
        np.testing.assert_array_equal(take(x, indices), np.take(x.swapaxes(-1, -2), indices, -1), strict=True)
    assert "16 lanes" in next(line for line in take.inspect(x, indices).dump("plan").splitlines() if "gather" in line)


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("rows", [0, 512])
def test_any_and_all(axis, rows):
    x = np.zeros((rows, 300), bool)
    x[:, 7] = x[-1:, -1] = True
    found = lstmc.jit(lambda x: (ops.any(x, axis), ops.all(~x, axis)))(x)
    np.testing.assert_array_equal(found, (x.any(axis), (~x).all(axis)), strict=True)
