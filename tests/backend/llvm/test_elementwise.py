"""Every elementwise op on every type, against the op's own record."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.elementwise import EMITTERS
from lstmc.backend.llvm.targets import resolve_target
from lstmc.errors import IRError
from lstmc.ir.op import Kind, Op
from lstmc.ir.ops import elementwise as ops
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import BFLOAT16, BOOL, DTYPES, FLOAT16, FLOAT32, FLOAT64, NARROW_FLOATS, TensorType, is_float
from tests.backend.llvm.harness import RUNNABLE, compile_maps, define_map

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ELEMENTWISE = [op for op in vars(ops).values() if isinstance(op, Op) and op.kind is Kind.ELEMENTWISE]
APPROXIMATE = {ops.TANH, ops.SIGMOID, ops.SIN, ops.COS, ops.ATAN, ops.ERF}
APPROXIMATE |= {ops.EXP, ops.EXPM1, ops.LOG, ops.LOG1P, ops.POW}
# One unit in the last place for narrow floats, where a result near a tie may round either way.
TOLERANCE = {FLOAT16: 2.0**-10, BFLOAT16: 2.0**-7, FLOAT32: 6e-6, FLOAT64: 1e-15}
HOST_LANES = RUNNABLE["host"].lanes(FLOAT32)


def signatures(dtype):
    """Each `(op, operand types, result type)` that the records allow on a type."""
    found = [(ops.SELECT, [BOOL, dtype, dtype], dtype), *((ops.CAST, [dtype], other) for other in DTYPES)]
    for op in ELEMENTWISE:
        if op not in (ops.SELECT, ops.CAST):
            try:
                found.append((op, [dtype] * op.arity, op.infer(Sizes(), *[TensorType((), dtype)] * op.arity).dtype))
            except IRError:
                continue
    return found


def awkward_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    random = np.random.default_rng(0).integers(0, 256, 24 * dtype.itemsize, dtype=np.uint8).view(dtype)
    if is_float(dtype):
        sizes = [0, 1e-30, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 127.5, 255.9, 65504, 65520, 2.0**23 + 1, 2.0**31, 2.0**32]
        sizes += [2.0**52 + 1, 2.0**63, 2.0**64, 1 + 2.0**-11 + 2.0**-40, np.inf, np.nan]
        chosen = np.array([*sizes, *np.negative(sizes)]).astype(dtype)
        return np.concatenate([chosen, random[~np.isnan(random)]])
    limits = np.iinfo(dtype)
    chosen = [0, 1, 2, 3, 7, -1, -2, -7, limits.bits - 1, limits.bits, limits.min, limits.min + 1, limits.max]
    return np.concatenate([np.array([value for value in chosen if value >= limits.min], dtype), random])


def test_every_elementwise_op_has_an_emitter():
    assert set(ELEMENTWISE) == {*EMITTERS, ops.CAST}, "add the op to EMITTERS in backend/llvm/elementwise.py"


@pytest.mark.parametrize(("target", "lanes"), [("host", HOST_LANES), ("host", 3), ("baseline", 4), ("baseline", 1)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ops_mean_what_their_records_say(dtype, target, lanes):
    cases = signatures(dtype)
    for (op, dtypes, result), native in zip(cases, compile_maps(RUNNABLE[target], cases, lanes), strict=True):
        operands = [grid.ravel() for grid in np.meshgrid(*map(awkward_values, dtypes))]
        exact = op.evaluate(*operands, **({"dtype": result} if op is ops.CAST else {}))
        found, expected = native(*operands), ops.convert(np.asarray(exact), result)
        if is_float(result):
            found, expected = found.astype(FLOAT64), expected.astype(FLOAT64)
        label = f"{op.name} to {result}"
        if op in APPROXIMATE:
            floor = {FLOAT16: 2.0**-24, FLOAT64: 1e-307}.get(dtype, 1e-36)
            np.testing.assert_allclose(found, expected, rtol=TOLERANCE[dtype], atol=floor, err_msg=label)
        else:
            np.testing.assert_array_equal(found, expected, err_msg=label)
        if is_float(result) and op not in (ops.MAXIMUM, ops.MINIMUM):
            zero = expected == 0
            np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(expected[zero]), err_msg=label)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_results_do_not_depend_on_the_lane_count(dtype):
    cases = [case for case in signatures(dtype) if case[0] in APPROXIMATE]
    operands = np.random.default_rng(0).normal(0, 3, (2, 1000)).astype(dtype)
    versions = [compile_maps(RUNNABLE["host"], cases, lanes) for lanes in (1, 7, 8, 2 * HOST_LANES)]
    for (op, *_), first, *others in zip(cases, *versions, strict=True):
        for other in others:
            np.testing.assert_array_equal(other(*operands[: op.arity]), first(*operands[: op.arity]))


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_narrow_conversions_on_every_value_and_around_every_tie(dtype, target, flush):
    casts = [(ops.CAST, [dtype], FLOAT32), (ops.CAST, [FLOAT32], dtype)]
    widen, narrow = compile_maps(RUNNABLE[target], casts, 8, flush)
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    np.testing.assert_array_equal(widen(every), every.astype(FLOAT32))

    ties = (every[:-1].astype(FLOAT64) / 2 + every[1:].astype(FLOAT64) / 2).astype(FLOAT32)
    edges = np.array([0x7F800001, 0x7FFFFFFF, 0x7F7FFFFF], np.uint32).view(FLOAT32)
    bits = np.concatenate([ties, edges, np.float32([65520])]).view(np.uint32)
    wide = np.concatenate([bits - 1, bits, bits + 1, every.astype(FLOAT32).view(np.uint32)]).view(FLOAT32)
    np.testing.assert_array_equal(narrow(wide).astype(FLOAT32), wide.astype(dtype).astype(FLOAT32))
    zeros = np.float32([0.0, -0.0, 1e-45, -1e-45])
    np.testing.assert_array_equal(np.signbit(widen(narrow(zeros))), np.signbit(zeros))


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_a_wide_value_is_rounded_once(dtype, target):
    narrow, from_integers = compile_maps(
        RUNNABLE[target], [(ops.CAST, [x], dtype) for x in (FLOAT64, np.dtype("int32"))], 8
    )
    every = np.arange(0x0400, 0x7BFF, dtype=np.uint16).view(dtype).astype(FLOAT64)
    ties = (every[:-1] + every[1:]) / 2
    wide, expected = (
        np.concatenate([ties * (1 - 2**-40), -ties * (1 + 2**-40)]),
        np.concatenate([every[:-1], -every[1:]]),
    )
    wide, expected = (
        np.append(wide, [1e300, -np.inf, np.nan, 1e-300]),
        np.append(expected, [np.inf, -np.inf, np.nan, 0]),
    )
    for result in (narrow(wide), ops.convert(wide, dtype)):
        np.testing.assert_array_equal(result.astype(FLOAT64), expected)
    just_over_a_tie = np.int32([2**30 + 2**22 + 1])
    for result in (from_integers(just_over_a_tie), ops.convert(just_over_a_tie, dtype)):
        assert float(result[0]) == (2**30 + 2**23 if dtype == BFLOAT16 else np.inf)


@pytest.mark.parametrize("target", RUNNABLE)
def test_denormals_are_flushed_inside_and_not_afterwards(target):
    small, half = np.float32([2e-38]), np.float32([0.25])
    for flush, expected in [(True, 0), (False, 5e-39)]:
        (multiply,) = compile_maps(RUNNABLE[target], [(ops.MUL, [FLOAT32] * 2, FLOAT32)], 4, flush)
        np.testing.assert_allclose(multiply(small, half), expected, rtol=1e-6)
        assert (small * half).view(np.int32) > 0


@pytest.mark.skipif(not shutil.which("nm"), reason="needs nm")
@pytest.mark.parametrize(
    ("architecture", "cpu", "lanes"),
    [("x86_64", "ivybridge", 1), ("x86_64", "avx512", 16), ("x86_64", "avx512", 3), ("aarch64", None, 3)],
)
def test_no_op_calls_a_library_on_other_cpus(architecture, cpu, lanes, tmp_path):
    target = resolve_target(f"{architecture}-linux-gnu", cpu)
    module = machine.new_module(target, "maps")
    for number, signature in enumerate(itertools.chain.from_iterable(map(signatures, DTYPES))):
        define_map(module, target, f"map{number}", *signature, lanes, flush=number == 0)
    (tmp_path / "maps.o").write_bytes(machine.object_code(module, target))
    assert subprocess.check_output(["nm", "-u", tmp_path / "maps.o"], text=True) == ""


def listing(triple, cpu, *signature):
    target = resolve_target(triple, cpu)
    module = machine.new_module(target, "map")
    define_map(module, target, "map", *signature, target.lanes(FLOAT32))
    return machine.assembly(module, target)


@pytest.mark.parametrize("op", [ops.TANH, ops.SIGMOID], ids=lambda op: op.name)
@pytest.mark.parametrize(("cpu", "register"), [("avx2", "ymm"), ("skylake-avx512", "zmm")])
def test_gate_functions_clamp_with_single_instructions_at_full_width(op, cpu, register):
    text = listing("x86_64-linux", cpu, op, [FLOAT32], FLOAT32)
    (division,) = (line for line in text.splitlines() if "vdivps" in line)
    assert register in division
    assert "vminps" in text and "vmaxps" in text and "vcmp" not in text


@pytest.mark.parametrize(
    ("triple", "cpu", "dtype", "instruction"),
    [
        ("x86_64-linux", "avx2", FLOAT16, "vcvtph2ps\t("),
        ("x86_64-linux", "avx2", BFLOAT16, "vpmovzxwd\t("),
        ("aarch64-linux", None, FLOAT16, "fcvtl"),
        ("aarch64-linux", None, BFLOAT16, "shll"),
    ],
)
def test_narrow_floats_are_widened_by_the_hardware(triple, cpu, dtype, instruction):
    assert instruction in listing(triple, cpu, ops.CAST, [dtype], FLOAT32)
