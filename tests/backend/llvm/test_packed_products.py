"""Integer, bfloat16 and pruned products on every instruction path, against NumPy. Integer sums are exact."""

import re
from dataclasses import replace

import numpy as np
import pytest

import lstmc
from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host import loading
from lstmc.backend.llvm.host.jit import jit_module
from lstmc.backend.llvm.kernels.dots import DOTS
from lstmc.backend.llvm.targets import host_target, resolve_target
from lstmc.backend.plan import dots, products
from lstmc.backend.plan.kernels import Product, kernels_in
from lstmc.backend.plan.planner import make_plan
from lstmc.compiler.options import Options
from lstmc.compiler.pipeline import Lowered, plan_for
from lstmc.ir import Builder, TensorType
from lstmc.ir.types import BFLOAT16
from lstmc.passes.pipeline import optimize
from tests.backend.llvm import vnni
from tests.backend.llvm.test_bounds import run_guarded
from tests.compiler.export.toolchain import EMULATED, call_from_c, emulated
from tests.hosts import runnable_targets
from tests.layers import assert_identical, random_floats

WIDE = replace(host_target(), cpu="x86-64" if host_target().is_x86 else "generic", vector_bytes=64, vector_registers=32)


def random_bytes(*shape, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape).astype("int8")


def pruned(matrix, width, depth, kept, seed=0):
    rows, columns = matrix.shape
    blocks = np.random.default_rng(seed).random((-(-rows // depth), -(-columns // width))) < kept
    return matrix * blocks.repeat(depth, 0).repeat(width, 1)[:rows, :columns]


def extreme_bytes(depth, columns):
    """Columns of the lowest value, of the highest, and of both in turn: what saturates a 16-bit sum."""
    matrix = random_bytes(depth, columns)
    matrix[:, 0], matrix[:, -1], matrix[:, columns // 2] = -128, 127, np.resize([-128, 127], depth)
    return matrix


def one_product(weights, rows="M"):
    b = Builder()
    x = b.input("x", TensorType((rows, len(weights)), weights.dtype))
    return b.module({"y": b.matmul(x, b.constant(weights), "int32" if weights.dtype == "int8" else "float32")})


def kernel_of(module, target=None):
    (kernel,) = (
        k for k in kernels_in(make_plan(optimize(module), target or host_target()).steps) if type(k) is Product
    )
    return kernel


def words(array):
    """Over the whole range of int16, so that sums wrap."""
    return array.astype("int16") * 256 + (array != 0)


def many_products(rows):
    """One module, so that each path compiles once; its inputs; and the exact sums."""
    b, inputs, outputs, expected = Builder(), {}, {}, {}

    def operand(array, shape):
        inputs[name := f"x{len(inputs)}"] = array
        return b.input(name, TensorType(shape, array.dtype))

    def add(count, weights, *, is_constant=True, is_transposed=False, lies_across=False):
        left = extreme_bytes(weights.shape[-2], rows if count == "M" else count).T
        left = words(left) if weights.dtype == "int16" else left
        left = np.broadcast_to(left, (*weights.shape[:-2], *left.shape))
        shape = (*left.shape[:-2], count, left.shape[-1])
        x = b.transpose(operand(left.T, shape[::-1])) if is_transposed else operand(left, shape)
        right = b.constant(weights) if is_constant else operand(weights, weights.shape)
        right = b.transpose(operand(weights.T.copy(), weights.T.shape)) if lies_across else right
        outputs[name := f"y{len(outputs)}"] = b.matmul(x, right, "int32")
        expected[name] = left.astype("int32") @ weights.astype("int32")

    for count, depth, columns in [(1, 257, 131), (1, 3, 5), (2, 4, 1), (3, 6, 17), (13, 33, 40), ("M", 67, 19)]:
        add(count, extreme_bytes(depth, columns))
    add(5, extreme_bytes(9, 20), is_transposed=True)
    add(2, random_bytes(3, 10, 21))
    add(7, extreme_bytes(35, 23), is_constant=False)
    add(7, extreme_bytes(2100, 9), is_constant=False)  # in slabs
    with_an_empty_panel = pruned(extreme_bytes(63, 300), 8, 4, 0.15)
    with_an_empty_panel[:, :128] = 0
    add("M", with_an_empty_panel)
    add(1, pruned(extreme_bytes(101, 250), 16, 1, 0.04))
    for count, depth, columns in [(1, 131, 70), (3, 1, 5), ("M", 34, 19)]:
        add(count, words(extreme_bytes(depth, columns)))
    add(7, words(extreme_bytes(34, 83)), is_constant=False)
    add(7, words(extreme_bytes(34, 83)), lies_across=True)
    add(7, words(extreme_bytes(35, 23)), is_constant=False)
    add(2, words(pruned(extreme_bytes(101, 250), 16, 2, 0.04)))
    return b.module(outputs), inputs, expected


def check_guarded(target):
    calls = [many_products(rows) for rows in (1, 2, 3, 4, 5, 11)]
    module = calls[0][0]
    kernels = [k for k in kernels_in(make_plan(optimize(module), target).steps) if type(k) is Product]
    assert sum(kernel.blocks is not None for kernel in kernels) == 3
    for (*_, expected), outputs in zip(calls, run_guarded(module, [call[1] for call in calls], target), strict=True):
        assert_identical(outputs, expected)


def test_the_interpreter_gives_the_exact_sums():
    module, inputs, expected = many_products(3)
    assert_identical(lstmc.compile(module, backend="interpreter").run(inputs), expected)


TARGETS = {"host": host_target(), "wide": WIDE} | {
    name: target for name, target in runnable_targets().items() if target.features != host_target().features
}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_exact_sums(target):
    check_guarded(target)


def test_exact_sums_in_the_layout_and_tiles_of_avx512_vnni(monkeypatch):
    monkeypatch.setitem(DOTS, dots.VNNI, vnni.in_portable_ir)
    monkeypatch.setitem(DOTS, dots.WORD_VNNI, DOTS[dots.WORD_PAIRS])
    with_vnni = replace(WIDE, features=WIDE.features | {"avx512vnni"})
    monkeypatch.setattr(products, "fastest_dot", lambda _, *operand: dots.fastest_dot(with_vnni, *operand))
    check_guarded(WIDE)


@pytest.mark.skipif("avx2" not in runnable_targets(), reason="needs AVX2")
def test_exact_sums_in_the_machine_code_for_avx_vnni(monkeypatch, tmp_path):
    loading.process_function("shortcut")  # which is made once for the process, and has no such instruction
    monkeypatch.setitem(DOTS, dots.WORD_VNNI, DOTS[dots.WORD_PAIRS])
    vnni.load_in_avx2(monkeypatch, tmp_path)
    check_guarded(resolve_target(None, "alderlake"))


MACHINES = EMULATED | {"sdot": emulated("aarch64", "cortex-a76", "cortex-a76")}


@pytest.mark.parametrize("emulator", MACHINES.values(), ids=MACHINES)
def test_exact_sums_in_exported_code_under_emulation(emulator, tmp_path):
    module, inputs, expected = many_products(9)
    model = lstmc.compile(module, backend="interpreter")
    assert_identical(call_from_c(model, tmp_path, inputs, machine=emulator), expected)


@pytest.mark.parametrize(
    ("triple", "cpu", "instruction", "needs"),
    [
        ("x86_64-linux", "baseline", r"\tpmaddwd", "any x86-64"),
        ("x86_64-linux", "avx2", r"vpmaddwd.*ymm", "AVX2"),
        ("x86_64-linux", "avx512", r"vpmaddwd.*zmm", "x86-64-v4 CPU ("),
        ("x86_64-linux", "alderlake", r"\{vex\}\s+vpdpbusd.*ymm", "AVX-VNNI"),
        ("x86_64-linux", "cascadelake", r"vpdpbusd.*zmm", "AVX-512 VNNI"),
        ("aarch64-linux", "baseline", r"smull", "any aarch64"),
        ("aarch64-linux", "neoverse-n1", r"sdot", "FEAT_DotProd"),
    ],
)
def test_each_cpu_gets_its_instruction_and_the_header_says_so(triple, cpu, instruction, needs, tmp_path):
    model = lstmc.compile(one_product(random_bytes(64, 64), 4), backend="interpreter")
    plan = make_plan(model.optimized, resolve_target(triple, cpu))
    text = machine.assembly(jit_module(plan), plan.target)
    assert re.search(instruction, text)
    assert "pmaddubsw" not in text
    assert 64 * 64 <= plan.weights.size < 1.3 * 64 * 64
    assert needs in model.export(tmp_path / "model.o", target=triple, cpu=cpu).needs


def test_a_float_model_does_not_ask_for_the_integer_instructions(tmp_path):
    model = lstmc.compile(one_product(random_floats(8, 8), 1), backend="interpreter")
    assert "VNNI" not in model.export(tmp_path / "model.o", target="x86_64-linux", cpu="znver4").needs


def test_the_longest_exact_sum_and_the_first_that_wraps(backend):
    for depth, total in [(2**17 - 1, 2**31 - 2**14), (2**17, -(2**31))]:
        lowest = np.full((depth, 2), -128, "int8")
        lowest[0, 1] = 0
        found = lstmc.compile(one_product(lowest, 1), backend=backend).run({"x": lowest[:, :1].T})["y"]
        assert found.tolist() == [[total, (depth - 1) * 2**14]]


@pytest.mark.parametrize("target", [host_target(), WIDE], ids=["host", "wide"])
@pytest.mark.parametrize(
    ("dtype", "width", "depth", "kept"),
    [("float32", 16, 1, 0.1), ("float32", 8, 4, 0.15), ("float16", 32, 2, 0.2), ("bfloat16", 16, 1, 0.1)],
)
def test_skipping_zeros_changes_no_bit(dtype, width, depth, kept, target, monkeypatch):
    module = one_product(pruned(random_floats(203, 250), width, depth, kept).astype(dtype))
    kernel = kernel_of(module, target)
    assert kernel.blocks.kept < 2 * kept
    assert kernel.weight_bytes < 2.3 * kept * 203 * 250 * np.dtype(dtype).itemsize
    calls = [{"x": random_floats(rows, 203).astype(dtype)} for rows in (0, 1, 2, 3, 4, 5, 6, 29)]
    skipping = run_guarded(module, calls, target)
    monkeypatch.setattr(products, "find_pruning", lambda *_: None)
    for found, dense in zip(skipping, run_guarded(module, calls, target), strict=True):
        assert_identical(found, dense)


@pytest.mark.parametrize(("width", "depth", "kept"), [(16, 1, 0.1), (8, 4, 0.2)])
def test_the_blocks_found_are_those_that_were_pruned(width, depth, kept):
    weights = pruned(random_floats(384, 1152), width, depth, kept)
    for cpu in ("avx2", "avx512"):
        blocks = kernel_of(one_product(weights, 1), resolve_target("x86_64-linux", cpu)).blocks
        assert (blocks.width, blocks.depth) == (width, depth)
    assert (
        f"in {width}x{depth} blocks" in lstmc.compile(one_product(weights, 1)).dump("plan")
        or host_target().vector_bytes < 32
    )


@pytest.mark.parametrize(("width", "depth", "kept"), [(1, 1, 0.2), (1, 16, 0.3), (16, 1, 0.7)])
def test_zeros_that_it_would_not_pay_to_skip_stay(width, depth, kept):
    assert kernel_of(one_product(pruned(random_floats(256, 256), width, depth, kept))).blocks is None


def test_nan_among_pruned_weights_is_kept():
    weights = pruned(random_floats(128, 200), 16, 1, 0.1)
    weights[3] = 0
    weights[3, 40] = np.nan
    y = lstmc.compile(one_product(weights)).run({"x": random_floats(1, 128)})["y"]
    assert np.flatnonzero(np.isnan(y)).tolist() == [40]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("rows", [1, 64])
def test_threads_share_a_pruned_product(dtype, rows, monkeypatch):
    monkeypatch.setattr("lstmc.runtime.native.usable_cores", lambda: 2)
    weights, x = pruned(random_bytes(1500, 4100 if rows == 1 else 300), 16, 4, 0.25), random_bytes(rows, 1500) // 8
    model = lstmc.compile(one_product(weights.astype(dtype), rows), threads=2)
    assert "threads share" in model.dump("plan")
    np.testing.assert_array_equal(model.run({"x": x.astype(dtype)})["y"], x.astype("float64") @ weights)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("rows", "depth", "block"), [(1, 128, (16, 1)), (7, 128, (8, 4)), (3, 131, (16, 4))])
def test_a_nan_or_an_infinity_meets_pruned_zeros_as_it_meets_any(rows, depth, block, value):
    weights = pruned(random_floats(depth, 200), *block, 0.1)
    weights[-1] = 1
    model = lstmc.compile(one_product(weights, rows))
    assert "pruned" in model.dump("plan")
    for place in (0, 77, depth - 2, depth - 1):
        x = random_floats(rows, depth)
        x[rows // 2, place] = value
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(model.run({"x": x})["y"], (x[..., None] * weights).sum(1), atol=1e-4)


@pytest.mark.parametrize("instruction", ["the host's", "fma"])
def test_bfloat16_in_pairs(instruction, monkeypatch):
    """Small whole numbers, so that every order of adding gives the same sums."""
    if instruction == "fma":
        monkeypatch.setattr(products, "fastest_dot", lambda target, dtype, _: dots.plain_dot(target, dtype))
    b = Builder()
    arrays = {"x": random_bytes(9, 128), "w": random_bytes(128, 83, seed=1), "across": random_bytes(37, 128, seed=2)}
    inputs = {name: array.astype(BFLOAT16) for name, array in arrays.items()}
    x, w, across = (b.input(name, TensorType(array.shape, BFLOAT16)) for name, array in inputs.items())
    matrices = {"dense": arrays["w"], "pruned": pruned(random_bytes(128, 200), 16, 2, 0.05)}
    rights = {name: b.constant(matrix.astype(BFLOAT16)) for name, matrix in matrices.items()}
    rights |= {"input": w, "transposed": b.transpose(across)}
    matrices |= {"input": arrays["w"], "transposed": arrays["across"].T}
    (found,) = run_guarded(b.module({name: b.matmul(x, right, "float32") for name, right in rights.items()}), [inputs])
    assert_identical(found, {name: arrays["x"] @ matrix.astype("float32") for name, matrix in matrices.items()})


def test_a_bfloat16_product_keeps_denormals_unless_that_precision_is_named():
    x, w = np.full((8, 64), 1e-20, BFLOAT16), np.full((64, 40), 1e-20, BFLOAT16)
    np.testing.assert_allclose(lstmc.jit(lambda x: x @ w)(x), 64e-40, rtol=0.02)
    lowered, target = Lowered(optimize(one_product(w))), resolve_target("x86_64-linux", "znver4")
    for precision in (None, "bfloat16"):
        plan = plan_for(lowered, Options(precision=precision), target)
        assert ("avx512bf16" in plan.target.features) == bool(precision)


def test_vdpbf16ps_is_used_unless_denormals_matter():
    module = optimize(one_product(random_floats(64, 40).astype(BFLOAT16)))
    target = resolve_target("x86_64-linux", "znver4")
    for keep in (False, True):
        plan = make_plan(module, target, keep_denormals=keep)
        assert ("vdpbf16ps" in machine.assembly(jit_module(plan), plan.target)) != keep
        assert ("avx512bf16" in plan.target.features) != keep
