"""Exported code gives the expected values, for this machine, for each named CPU that it can run, and under QEMU."""

import wave

import numpy as np
import pytest

import lstmc
from lstmc.ir.building.builder import Builder
from lstmc.ir.ops import elementwise as ops
from tests.cases import ROOT, Case, case_names
from tests.compiler.export.toolchain import EMULATED, HOST, NAMED, STRICT, call_from_c, run

OTHERS = NAMED | EMULATED
MACHINES = {"host": HOST, **OTHERS}
SPREAD = [
    "recurrent/all_attributes_01",
    "recurrent/act_softplus",
    "recurrent/empty_T0",
    "recurrent/f16_lstm",
    "recurrent/f64_lstm",
    "recurrent/lens_nan_padding",
    "recurrent/size_gru_h17_n1",
    "recurrent/size_lstm_h33_n5",
    "exports/torch_legacy_tagger",
]
ONE_FRAME = {"input": (1, 576), "state": (2, 1, 128)}
everywhere = pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)


def source_of(case, **options):
    return lstmc.compile(case.model, backend="interpreter", **case.options | options)


@everywhere
@pytest.mark.parametrize("name", SPREAD)
def test_cases(name, machine, tmp_path):
    case = Case(name)
    case.assert_matches(call_from_c(source_of(case), tmp_path, case.arrays("inputs"), machine=machine))


@pytest.mark.parametrize(
    ("name", "machine"),
    [
        *((name, "host") for name in case_names("models", having="stream_inputs.npz") if isinstance(name, str)),
        *(("models/dtln_1", machine) for machine in OTHERS),
    ],
)
def test_streams_with_the_state_in_place(name, machine, tmp_path):
    case = Case(name)
    inputs, carry = case.arrays("stream_inputs"), case.settings["carry"]
    outputs = call_from_c(source_of(case), tmp_path, inputs, machine=MACHINES[machine], carry=carry)
    case.assert_matches(outputs, "stream_expected")


@everywhere
@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 1e-3), ("bfloat16", 8e-3)])
@pytest.mark.parametrize("narrow_results", [False, True])
def test_narrow_precisions(precision, tolerance, narrow_results, machine, tmp_path):
    module, params = lstmc.workloads.unrolled_lstm(3, 19, batch=2, shared_weights=True)
    accumulate = precision if narrow_results else None
    model = lstmc.compile(module, constants=params, precision=precision, accumulate=accumulate, backend="interpreter")
    random = np.random.default_rng(0)
    inputs = {name: random.normal(size=tensor.shape).astype("float32") for name, tensor in model.inputs.items()}
    found = call_from_c(model, tmp_path, inputs, machine=machine)["output"]
    np.testing.assert_allclose(found, model.run(inputs)["output"], rtol=0, atol=tolerance)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("machine", OTHERS.values(), ids=OTHERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 6e-6), ("float64", 1e-15)])
def test_math_and_conversions(dtype, tolerance, machine, tmp_path):
    b = Builder()
    x = b.input("x", lstmc.TensorType((1003,), dtype))
    functions = [ops.TANH, ops.SIGMOID, ops.EXP, ops.EXPM1, ops.LOG, ops.LOG1P, ops.ERF, ops.SIN, ops.COS]
    results = {op.name: b.apply(op, x) for op in (*functions, ops.ATAN, ops.FLOOR, ops.ROUND)}
    results |= {"pow": b.pow(x, b.round(x)), "maximum": b.maximum(x, 0), "minimum": b.minimum(b.neg(x), x)}
    results |= {other: b.cast(x, other) for other in ("float16", "int8", "uint64", "bool")}
    results["bfloat16"] = b.cast(x, lstmc.ir.types.BFLOAT16)
    model = lstmc.compile(b.module(results), backend="interpreter")
    special = [0, 0.5, -2.5, 1e-6, 65520, 1e30, -1e30, np.inf, -np.inf, np.nan]
    inputs = {"x": np.append(np.random.default_rng(0).normal(0, 5, 1003 - len(special)), special).astype(dtype)}
    found = call_from_c(model, tmp_path, inputs, machine=machine)
    for name, expected in model.run(inputs).items():
        np.testing.assert_allclose(found[name].astype(float), expected.astype(float), rtol=tolerance, err_msg=name)


def speech_by_onnx_runtime(case):
    """The example's rule, applied to another implementation's probabilities."""
    session = pytest.importorskip("onnxruntime").InferenceSession(case.model)
    with wave.open(str(case.folder / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype("float32") / 32768
    padded, state = np.pad(samples, (64, 512)), np.zeros((2, 1, 128), "float32")
    spans, start, pause = [], None, None
    for now in range(0, len(samples), 512):
        feed = {"input": padded[None, now : now + 576], "state": state, "sr": np.array(16000)}
        probability, state = session.run(None, feed)
        if probability >= 0.5:
            start, pause = now if start is None else start, None
        elif start is not None and probability < 0.35:
            pause = now if pause is None else pause
            if now - pause >= 1600:
                spans.append((start, pause))
                start = None
    spans += [] if start is None else [(start, len(samples))]
    return [(start / 16000, end / 16000) for start, end in spans if end - start > 4000]


def test_the_speech_example(tmp_path):
    case = Case("models/silero")
    model = source_of(case, shapes=ONE_FRAME)
    # valgrind does not know AVX-512.
    cpu = "avx2" if "AVX-512" in model.export(tmp_path / "vad.o").needs else None
    model.export(tmp_path / "vad.o", cpu=cpu, carry=case.settings["carry"])
    example = ROOT / "examples" / "speech_timestamps.c"
    run("gcc", "-std=c99", *STRICT, "-g", "-I.", example, "vad.o", "-o", "speech", cwd=tmp_path)

    recording = case.folder / "speech.wav"
    lines = run(str(tmp_path / "speech"), recording).splitlines()
    assert len(lines) > 10
    np.testing.assert_allclose(np.loadtxt(lines), speech_by_onnx_runtime(case), rtol=0, atol=1e-3)

    # Cut short in the middle of a frame, and of the first stretch of speech.
    (tmp_path / "short.wav").write_bytes(recording.read_bytes()[:40_001])
    valgrind = ["valgrind", "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=all"]
    assert run(*valgrind, "./speech", "short.wav", cwd=tmp_path).split() == [lines[0].split()[0], b"1.249"]


@pytest.mark.parametrize("shapes", [None, ONE_FRAME], ids=["symbolic", "static"])
def test_silero_is_little_more_than_its_weights(shapes, tmp_path):
    model = source_of(Case("models/silero"), shapes=shapes)
    weights = sum(node.attrs["value"].nbytes for node in model.optimized.walk() if node.op == "constant")
    assert 1_000_000 < weights < 1_300_000
    assert model.export(tmp_path / "libvad.so").path.stat().st_size <= weights + 200_000
    assert run("nm", "-u", model.export(tmp_path / "vad.o").path) == b""
