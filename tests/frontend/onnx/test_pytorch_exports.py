"""Models from each of PyTorch's exporters, against PyTorch's own results."""

import numpy as np
import pytest

import lstmc

torch = pytest.importorskip("torch")
networks = pytest.importorskip("tests.frontend.onnx.networks")

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_matches_pytorch(source, network):
    models = [lstmc.compile(source, backend=backend, threads=1) for backend in ("interpreter", "llvm")]
    for shape in (3, 10, 8), (2, 17, 8), (1, 6, 8):
        x = torch.randn(shape)
        for model in models:
            (y,) = model.run({"x": x}).values()
            np.testing.assert_allclose(y, network(x).detach().numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", networks.TRACED)
def test_the_default_exporter(kind):
    assert_matches_pytorch(networks.STORED / f"{kind.__name__}.onnx", networks.seeded(kind))


@pytest.mark.parametrize("kind", networks.TRACED)
def test_the_torchscript_exporter(kind):
    network = networks.seeded(kind)
    assert_matches_pytorch(networks.torchscript_export(network), network)


def test_scripted_loops():
    network = networks.seeded(networks.ScriptedLoops)
    assert_matches_pytorch(networks.torchscript_export(torch.jit.script(network)), network)
