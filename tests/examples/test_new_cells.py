import numpy as np
import pytest

import lstmc
from benchmarks import cells
from examples import new_cells

CASES = [(name, way, cell) for name, ways in cells.SPELLINGS.items() for way, cell in ways.items()]
CASES += [(name, "", new_cells.CELLS[name]) for name in ("slstm", "min_gru")]


@pytest.mark.parametrize(("name", "way", "cell"), CASES, ids=[f"{name} {way}" for name, way, _ in CASES])
def test_values_and_gradients_are_pytorchs(name, way, cell):
    torch = pytest.importorskip("torch")
    params, x = cells.arguments(name, (7, 3, 24))
    expected = cells.in_torch(name, lstmc.tree_map(torch.from_numpy, params), torch.from_numpy(x))
    np.testing.assert_allclose(cell(params, x), expected, rtol=1e-4, atol=1e-5)
    for found, wanted in zip(
        cells.gradients(cell)(params, x), cells.torch_gradients(name, params, x, "float64"), strict=True
    ):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def test_adam_trains_a_cell():
    losses = new_cells.train()
    assert losses[-1] < losses[0] / 3


def test_mambas_inputs_are_never_stored():
    params, x = cells.arguments("mamba", (512, 2, 64))
    call = lstmc.jit(cells.mamba_as_its_reference).inspect(params, x)
    assert call.workspace_bytes < x.nbytes * new_cells.STATES / 2
    assert list(call.module.inputs) == list(call.inputs)
    assert "scan" in call.dump("optimized")
    assert any(kernel.origin.startswith("cells.py:") for kernel in call.profile(seconds=0))


def test_a_loops_copies_are_profiled_with_its_line():
    call = cells.gradients(new_cells.slstm).inspect(*cells.arguments("slstm", (5, 2, 8)))
    assert all(".py:" in kernel.origin for kernel in call.profile(seconds=0) if kernel.calls > 1)
