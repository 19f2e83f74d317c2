"""Native code against guard pages: one byte read or written beyond any buffer ends the process."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest

import lstmc
from lstmc import ops
from lstmc.backend.llvm.host.jit import native_code
from lstmc.backend.llvm.targets import host_target, resolve_target
from lstmc.backend.plan.planner import make_plan
from lstmc.backend.plan.printer import print_plan
from lstmc.backend.target import ALIGNMENT
from lstmc.ir.calling.signature import Signature, shape_at
from lstmc.ir.types import BFLOAT16
from lstmc.passes.pipeline import optimize
from lstmc.workbench.fuzz.graphs import DECODING
from tests.cases import Case, case_names
from tests.hosts import runnable_targets
from tests.layers import assert_close, assert_identical, onnx_runtime, random_floats, recurrent_layer
from tests.random_graphs import random_graph, random_loops
from tests.rounding import Expected

# LLVM splits vectors that are too wide for the host, so any plan can run here. A small L1 cuts loops into chunks.
TARGETS = [
    host_target(),
    replace(resolve_target(host_target().triple, "baseline"), l1_bytes=64),
    replace(host_target(), cpu="x86-64", vector_bytes=64, vector_registers=32, l1_bytes=1024),
    replace(runnable_targets().get("avx2", host_target()), vector_bytes=32, vector_registers=16, l1_bytes=4096),
]


def guarded(content, at_end):
    """A copy that touches an inaccessible page with its last byte, or with its first."""
    page = mmap.PAGESIZE
    room = -(-content.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for guard in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), ctypes.c_size_t(page), 0) == 0
    start = page + (room - content.nbytes) * at_end
    copy = memory[start : start + content.nbytes].view(content.dtype).reshape(content.shape)
    copy[...] = content
    return copy


def filled(shape, dtype, byte):
    return np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize, byte, np.uint8).view(dtype).reshape(shape)


def run_guarded(module, calls, target=None, precision=None):
    """Outputs and workspace start as NaN (all bits set) and then as zero, so stale content would show."""
    plan = make_plan(optimize(module, precision), target or host_target())
    code, results = native_code(plan), []
    for inputs in calls:
        arrays, sizes = Signature.of(module).bind(inputs)
        parameters = [sizes[name] for name in plan.module.symbols]
        runs = []
        for at_end, byte in ((True, 0xFF), (False, 0)):
            code.weights = guarded(code.weights, at_end)
            code.weights_address = code.weights.ctypes.data
            arguments = [guarded(array, at_end) for array in arrays.values()]
            outputs = {
                name: guarded(filled(shape_at(tensor, sizes), tensor.dtype, byte), at_end)
                for name, tensor in module.outputs.items()
            }
            workspace = guarded(filled((code.workspace_size(parameters),), np.uint8, byte), at_end)
            assert workspace.ctypes.data % ALIGNMENT == 0
            status = code.run([*arguments, *outputs.values()], parameters, workspace, None)
            assert [a.tobytes() for a in arguments] == [a.tobytes() for a in arrays.values()]
            runs.append((status, [array.tobytes() for array in outputs.values() if status == 0]))
        assert runs[0] == runs[1]
        results.append(outputs)
    return results


@pytest.mark.parametrize("precision", [None, "float16", "float64"])
@pytest.mark.parametrize(("op", "hidden"), [("LSTM", 1), ("LSTM", 33), ("GRU", 7)])
def test_layers_of_odd_sizes(op, hidden, precision):
    module = lstmc.load(recurrent_layer(op, features=3, hidden=hidden, direction="bidirectional"))
    calls = [{"x": random_floats(steps, batch, 3)} for steps, batch in [(0, 2), (2, 0), (1, 1), (3, 5), (70, 7)]]
    model = lstmc.compile(module, precision=precision)
    for inputs, outputs in zip(calls, run_guarded(module, calls, precision=precision), strict=True):
        assert_identical(outputs, model.run(inputs))


@pytest.mark.parametrize("name", case_names("exports", "models", "quantised"))
def test_real_models(name):
    case = Case(name)
    (outputs,) = run_guarded(lstmc.load(case.model, **case.options), [case.arrays("inputs")])
    case.assert_matches(outputs)


@pytest.mark.parametrize(
    ("generate", "seed"), [*((random_graph, seed) for seed in range(60)), *((random_loops, seed) for seed in range(8))]
)
def test_random_graphs(generate, seed):
    graph, target = generate(seed), TARGETS[seed % len(TARGETS)]
    for inputs, outputs in zip(graph.calls, run_guarded(graph.module, graph.calls, target), strict=True):
        Expected(graph.module, inputs).check(outputs)


@pytest.mark.parametrize("seed", range(25))
def test_loops_that_stop_and_sizes_from_data(seed):
    graph = random_graph(seed, extra=DECODING)
    for inputs, outputs in zip(graph.calls, run_guarded(graph.module, graph.calls), strict=True):
        Expected(graph.module, inputs).check(outputs)


@pytest.mark.parametrize("target", TARGETS[1:], ids=lambda target: f"{target.vector_bytes} bytes")
def test_a_layer_in_short_chunks_at_other_vector_widths(target):
    layer = recurrent_layer(hidden=21, direction="bidirectional", lengths=True)
    inputs = {"x": random_floats(11, 7, 5), "lengths": np.array([11, 1, 4, 9, 11, 2, 7], "int32")}
    assert_close(run_guarded(lstmc.load(layer), [inputs], target)[0], onnx_runtime(layer, inputs))


def test_a_right_operand_whose_columns_are_whole_vectors_but_not_whole_panels():
    b = lstmc.ir.Builder()
    left, right = b.input("a", lstmc.TensorType((2, 3))), b.input("b", lstmc.TensorType((3, "N", 8)))
    module = b.module({"y": b.matmul(left, b.reshape(right, (3, right.shape[1] * 8)))})
    inputs = {"a": random_floats(2, 3), "b": random_floats(3, 5, 8)}
    (outputs,) = run_guarded(module, [inputs])
    assert_close(outputs, {"y": inputs["a"] @ inputs["b"].reshape(3, 40)})


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{target.cpu}-{target.vector_bytes}")
@pytest.mark.parametrize(("rows", "columns"), [("M", 100), ("M", 333), (1, 200), (9, 120)])
def test_interleaved_bfloat16_weights(target, rows, columns):
    weights = random_floats(7, columns).astype(BFLOAT16)
    weights[2, 3], weights[4, 20] = np.inf, np.nan  # neither may reach the column that shares its word
    b = lstmc.ir.Builder()
    x = b.input("x", lstmc.TensorType((rows, 7), "bfloat16"))
    module = b.module({"y": b.matmul(x, b.constant(weights), "float32")})
    assert rows != "M" or "interleaved" in print_plan(make_plan(optimize(module), target))
    calls = [
        {"x": random_floats(count, 7).astype(BFLOAT16)} for count in ([*range(1, 8), 20] if rows == "M" else [rows])
    ]
    for inputs, outputs in zip(calls, run_guarded(module, calls, target), strict=True):
        np.testing.assert_allclose(outputs["y"], inputs["x"].astype("float64") @ weights.astype("float64"), atol=1e-5)


SIGNAL_LAYERS = {
    "fft": ((2, "T", 120), lambda x: ops.fft.irfft(ops.fft.rfft(x))),
    "winograd": ((1, 17, "T", 13), lambda x: ops.conv2d(x, random_floats(33, 17, 3, 3) / 9, padding=1)),
    "depthwise": ((1, 5, "T", 21), lambda x: ops.conv2d(x, random_floats(5, 1, 1, 3), stride=(1, 2), groups=5)),
    "grouped": ((1, 6, "T", 11), lambda x: ops.conv2d(x, random_floats(10, 3, 3, 2), padding=1, groups=2)),
    "transposed": ((1, 6, "T", 9), lambda x: ops.conv_transpose2d(x, random_floats(6, 3, 2, 5), stride=(1, 2))),
    "pooling": ((1, 3, "T", 19), lambda x: ops.max_pool2d(x, 3, 2, 1) + ops.avg_pool2d(x, 3, 2, 1)),
    "rows": (("T", 37), lambda x: ops.log_softmax(ops.layer_norm(x, 37)) + ops.sort(x)),
}


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[2]], ids=["host", "64 bytes"])
@pytest.mark.parametrize("name", SIGNAL_LAYERS)
def test_transforms_convolutions_and_pools(name, target):
    shape, layer = SIGNAL_LAYERS[name]
    module = lstmc.trace(layer, lstmc.TensorType(shape))
    calls = [{"x": random_floats(*(steps if size == "T" else size for size in shape))} for steps in (1, 7)]
    for inputs, outputs in zip(calls, run_guarded(module, calls, target), strict=True):
        np.testing.assert_allclose(outputs["output"], module(inputs["x"]), atol=1e-4)


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "int64"])
@pytest.mark.parametrize("shape", [(3, 5, 19, 2), (1, "M", "N", 2)])
def test_a_transpose_of_pairs(shape, dtype):
    module = lstmc.trace(lambda x: x.swapaxes(1, 2), lstmc.TensorType(shape, dtype))
    assert "transpose" in print_plan(make_plan(optimize(module), host_target()))
    x = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 999, (shape[0], 5, 19, 2)).astype(dtype)
    assert np.array_equal(run_guarded(module, [{"x": x}])[0]["output"], x.swapaxes(1, 2))
