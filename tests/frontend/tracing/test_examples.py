import runpy

import numpy as np
import pytest

import lstmc
from tests.cases import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_the_forecaster_clearly_beats_the_naive_forecast():
    trained, naive = example("forecaster")["main"]()
    assert trained < naive / 10


def test_the_layer_norm_cell_compiles_to_its_eager_result(capsys):
    cell = example("layer_norm_cell")
    cell["main"]()
    assert "96 steps" in capsys.readouterr().out
    # The cell amplifies rounding errors some hundredfold over 96 steps, so the long run is compared in float64.
    params, x = cell["init"](16, 64), np.random.default_rng(1).normal(size=(96, 1, 16))
    fast = lstmc.jit(lambda x: cell["layer_norm_lstm"](params, x))
    for given, atol in ((x, 1e-10), (x[:10].astype("float32"), 1e-5)):
        np.testing.assert_allclose(fast(given), cell["layer_norm_lstm"](params, given), rtol=0, atol=atol, strict=True)


def test_the_layer_norm_cell_and_its_gradient_agree_with_pytorch():
    torch = pytest.importorskip("torch")
    cell = example("layer_norm_cell")
    params, x = cell["init"](3, 5), np.random.default_rng(0).normal(size=(6, 2, 3)).astype("float32")
    loss = lstmc.value_and_grad(lambda params, x: (cell["layer_norm_lstm"](params, x) ** 2).sum())
    value, grads = lstmc.jit(loss, dynamic={"x": {0: "T", 1: "B"}})(params, x)

    def norm(x):
        return torch.nn.functional.layer_norm(x, x.shape[-1:])

    weights = {
        name: torch.tensor(params[name], dtype=torch.float64, requires_grad=True) for name in ("input", "hidden")
    }
    h = c = torch.zeros(2, 5, dtype=torch.float64)
    total = 0
    for row in torch.tensor(x, dtype=torch.float64):
        i, f, g, o = (norm(row @ weights["input"]) + norm(h @ weights["hidden"])).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * norm(c).tanh()
        total = total + (h**2).sum()
    total.backward()
    np.testing.assert_allclose(value, total.item(), rtol=1e-5)
    for name, weight in weights.items():
        np.testing.assert_allclose(grads[name], weight.grad, rtol=1e-3, atol=1e-4)
