import pytest

import lstmc
from lstmc.passes.pipeline import optimize
from lstmc.workbench.bench.work import count_work
from tests.layers import random_floats


@pytest.mark.parametrize("prepare", [lambda module: module, optimize], ids=["as built", "fused"])
@pytest.mark.parametrize("layers", [2, 3], ids=["too few to reroll", "rerolled"])
def test_the_weights_of_successive_products_share_a_cache(prepare, layers):
    b = lstmc.ir.Builder()
    x = b.input("x", lstmc.TensorType((1, 8)))
    for seed in range(layers):
        x = b.add(b.matmul(x, b.constant(random_floats(8, 8, seed=seed))), 1)
    work = count_work(prepare(b.module({"y": x})), {"x": random_floats(1, 8)})
    assert (work.product_flops, work.reads) == (layers * 2 * 64, [(layers * 256, layers * 256)])
