"""Inputs that are read once are neither packed nor stacked, and any number of them takes the quick path."""

import numpy as np
import pytest

import lstmc
from lstmc import ops
from lstmc.ir.calling.signature import Signature
from lstmc.ir.types import BFLOAT16
from tests.backend.llvm.test_bounds import TARGETS, run_guarded
from tests.layers import assert_close, random_floats


def workload(iterations, hidden, **options):
    module, params = lstmc.workloads.unrolled_lstm(iterations, hidden, **options)
    data = {name: random_floats(*x.shape, seed=n) for n, (name, x) in enumerate(module.inputs.items())}
    return module, data | params


@pytest.mark.parametrize(("iterations", "batch"), [(3, 1), (12, 1), (12, 3)])
def test_the_workload_reads_its_weights_where_they_lie(iterations, batch):
    module, inputs = workload(iterations, 37, batch=batch)
    assert lstmc.compile(module).workspace_bytes(inputs) < inputs["i2h_0_weight"].nbytes / 2
    for target in TARGETS[:2]:
        assert_close(run_guarded(module, [inputs], target)[0], {"output": module(**inputs)})


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", BFLOAT16])
def test_a_transposed_matrix_is_packed_only_for_many_rows(dtype):
    w, bias = random_floats(21, 83).astype(dtype), random_floats(21).astype(dtype)
    for shape, is_packed in (((83,), False), ((2, 3, 83), False), ((7, 83), True)):
        x = random_floats(*shape, seed=1).astype(dtype)
        module = lstmc.trace(lambda x, w, bias: ops.matmul(x, w.T) + bias, x, w, bias)
        model = lstmc.compile(module)
        assert ("product" in model.dump("plan")) == is_packed
        assert_close(model.run({"x": x, "w": w, "bias": bias}), {"output": module(x, w, bias)}, rtol=1e-2, atol=1e-4)


def test_a_zero_state_does_not_pack_the_matrix_that_it_meets():
    module, inputs = workload(2, 512)
    model = lstmc.compile(module)
    assert model.workspace_bytes(inputs) < inputs["h2h_0_weight"].nbytes / 2
    assert_close(model.run(inputs), {"output": module(**inputs)})


def test_a_stack_that_is_read_across_its_layers_is_still_made():
    arrays = [random_floats(5, seed=n) for n in range(9)]

    def f(arrays, index):
        stack = ops.stack(arrays)
        return ops.scan(lambda h, x: (ops.tanh(h + x), None), stack[index], stack)[0], stack[:, 1]

    np.testing.assert_allclose(np.concatenate(lstmc.jit(f)(arrays, 4)), np.concatenate(f(arrays, 4)), atol=1e-6)


def test_a_thousand_inputs_take_the_quick_path(monkeypatch):
    module, inputs = workload(200, 2)
    model, expected = lstmc.compile(module), {"output": module(**inputs)}
    monkeypatch.delattr(Signature, "bind")
    assert_close(model.run(inputs), expected)
