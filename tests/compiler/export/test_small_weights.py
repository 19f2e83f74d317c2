"""Exported code keeps int8 and pruned weights small, and gives what the JIT gives."""

import numpy as np
import pytest

import lstmc
from lstmc import ops
from tests.compiler.export.toolchain import EMULATED, HOST, call_from_c, emulated
from tests.layers import random_floats

MACHINES = {"host": HOST, **EMULATED, "dotprod": emulated("aarch64", "cortex-a76", "cortex-a76")}
DENSE = random_floats(512, 512, seed=1) / 23
PRUNED = DENSE * np.kron(np.random.default_rng(0).random((128, 32)) < 0.1, np.ones((4, 16), "float32"))
INPUTS = {"x": random_floats(3, 5, 512)}


def saved(function, folder, passes=()):
    lstmc.passes.run(lstmc.trace(function, lstmc.TensorType(("T", "B", 512))), passes).save(folder / "model.lir")
    return folder / "model.lir"


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_a_saved_model_gives_the_same_in_c(machine, tmp_path):
    def network(x):
        return {"last": ops.scan(lambda h, row: (ops.maximum(h @ PRUNED, row), None), x[0], x)[0], "all": x @ DENSE}

    model = lstmc.compile(saved(network, tmp_path, "quantize"))
    assert model.dump("plan").count("int8 product") == 2
    found = call_from_c(model, tmp_path, INPUTS, machine=machine)
    for name, expected in model.run(INPUTS).items():
        np.testing.assert_array_equal(found[name], expected)


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_pruned_floats_in_c(machine, tmp_path):
    model = lstmc.compile(saved(lambda x: x @ PRUNED, tmp_path), backend="interpreter")
    found = call_from_c(model, tmp_path, INPUTS, machine=machine)["output"]
    np.testing.assert_allclose(found, INPUTS["x"] @ PRUNED, atol=1e-5)
    assert (tmp_path / "model.o").stat().st_size < 0.25 * DENSE.nbytes


@pytest.mark.parametrize(("weights", "share"), [(DENSE, 0.29), (PRUNED, 0.09)], ids=["dense", "pruned"])
def test_an_int8_library_is_small(weights, share, tmp_path):
    model = lstmc.compile(saved(lambda x: x @ weights, tmp_path), precision="int8", backend="interpreter")
    assert model.export(tmp_path / "libmodel.so").path.stat().st_size < share * DENSE.nbytes
