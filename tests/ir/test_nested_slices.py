"""The sizes of slices of slices of a symbolic axis."""

import random

import numpy as np
import pytest

import lstmc
from lstmc.ir import Builder, TensorType, sizes
from lstmc.ir.shapes import bounds, dims
from lstmc.passes.pipeline import optimize
from tests.work import calls_made


def sliced(cuts):
    b = Builder()
    x = b.input("x", TensorType(("T",), "int32"))
    for cut in cuts:
        x = b.slice_range(x, 0, *cut)
    return b.module({"y": x})


def random_cut(choose):
    low, high = choose([None, 0, 1, 2, 3, 3, -90000]), choose([None, None, -1, -2, 80000, 2**62])
    step = choose([1, 2, 2, 3, -1, -2])
    return (low, high, step) if step > 0 else (high, low, step)


@pytest.mark.parametrize("seed", range(8))
def test_ten_slices_agree_with_numpy_at_every_length_and_restrict_none(seed):
    choose = random.Random(seed).choice
    cuts = [random_cut(choose) for _ in range(10)]
    model = lstmc.compile(sliced(cuts))
    assert model.optimized.constraints == ()
    for length in [*range(40), 777, 5000, 80001, 90001, 200000]:
        x = expected = np.arange(length, dtype="int32")
        for cut in cuts:
            expected = expected[slice(*cut)]
        np.testing.assert_array_equal(model.run({"x": x})["y"], expected)


@pytest.mark.parametrize(
    "cut",
    [lambda _: (1, None, 2), lambda _: (1, -1, 2), lambda _: (-2, 1, -2), lambda n: (2, 4 ** (15 - n), 2)],
    ids=["from the second", "inner", "backwards", "ever shorter"],
)
def test_a_size_names_the_one_before_it_once(cut):
    (size,) = sliced(map(cut, range(12))).outputs["y"].shape
    assert str(size).count("T") <= 2


def test_ever_shorter_tails_keep_a_short_size():
    (size,) = sliced((start, None, 1) for start in range(-900, -100, 50)).outputs["y"].shape
    assert str(size).count("T") <= 2 and [dims.evaluate(size, {"T": n}) for n in (7, 999)] == [7, 150]


def test_work_follows_the_number_of_slices():
    def work(count):
        for remembering in (bounds._proof, dims._sum, dims._product, dims._canonical):
            remembering.cache_clear()
        sizes._initial_versions.clear()
        return calls_made(lambda: optimize(sliced([(1, -1, 2)] * count)))

    assert work(24) < 3 * work(12)
