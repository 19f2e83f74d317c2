import numpy as np
import pytest

import lstmc
from lstmc import TensorType, ops
from lstmc.backend.interpreter import interpret

SHAPES = {"u": ("B", "T", 64), "v": ("B", "T", 4), "a": (64, 4), "h": ("B", 64, 4)}


def selective(u, v, a, h, reverse=False, read=lambda h, v: h @ v[..., None]):
    def step(h, rows):
        h = rows[0] * h + rows[1]
        return h, read(h, rows[2])

    parts = ops.exp(-abs(u[..., None] * a)), ops.einsum("btd,btn->btdn", u, v), v
    return ops.scan(step, h, [part.swapaxes(0, 1) for part in parts], reverse=reverse)


def streamlined(**options):
    module = lstmc.trace(
        lambda **x: selective(**x, **options), **{k: TensorType(v, "float64") for k, v in SHAPES.items()}
    )
    after = lstmc.passes.run(module, "streamline,dce", verify=True)
    for steps in (0, 1, 5):
        rng, sizes = np.random.default_rng(steps), {"B": 2, "T": steps}
        inputs = {name: rng.normal(size=[sizes.get(n, n) for n in shape]) for name, shape in SHAPES.items()}
        for name, expected in interpret(module, inputs).items():
            np.testing.assert_allclose(interpret(after, inputs)[name], expected, rtol=1e-10, atol=1e-12, strict=True)
    (scan,) = (node for node in after.walk() if node.op == "scan")
    return after, scan


@pytest.mark.parametrize("reverse", [False, True])
def test_nothing_large_is_stored_and_the_state_has_long_rows(reverse):
    module, scan = streamlined(reverse=reverse)
    assert not [node for node in module.main.nodes if node.op in ("exp", "mul")]
    assert not [node for node in module.walk() if node.op == "matmul"]
    assert scan.results[0].shape[1:] == (4, 64)


def test_a_state_that_a_step_returns_or_slices_keeps_its_layout():
    for read in (lambda h, v: h, lambda h, v: h[..., :2], lambda h, v: h.sum(0)):
        assert streamlined(read=read)[1].results[0].shape[1:] == (64, 4)


def test_work_that_expands_nothing_stays_outside():
    module = lstmc.trace(lambda x: ops.cumsum(ops.exp(x), 0), TensorType(("T", 512)))
    assert lstmc.passes.run(module, "streamline") == module
