"""A module saved as ONNX passes the checker, and ONNX Runtime gives the interpreter's results."""

import contextlib
import ctypes
import os
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.errors import IRError
from lstmc.frontend.onnx.reading import ELEMENT_TYPES
from lstmc.ir import Builder, TensorType, ops
from lstmc.ir.onnx.arithmetic import ARITHMETIC
from lstmc.ir.onnx.model import RULES
from lstmc.ir.onnx.writer import element_code
from lstmc.workbench.fuzz.graphs import DECODING
from tests.cases import Case, case_names
from tests.frontend.onnx.support import model_of, normal
from tests.random_graphs import random_graph, random_loops
from tests.rounding import Expected


def run(session, inputs):
    """ONNX Runtime takes and gives bfloat16 only as raw memory."""
    arrays = {name: np.array(x, order="C") for name, x in inputs.items()}
    codes = {name: element_code(x.dtype) for name, x in arrays.items()}
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    values = session.run_with_ort_values(None, {name: wrap(x, codes[name]) for name, x in arrays.items()})

    def array(value):
        y = np.zeros(value.shape(), ELEMENT_TYPES[value.element_type()])
        if y.size:
            ctypes.memmove(y.ctypes.data, value.data_ptr(), y.nbytes)
        return y

    return {output.name: array(value) for output, value in zip(session.get_outputs(), values, strict=True)}


@pytest.fixture
def session(tmp_path):
    def opened(module):
        module.save(path := tmp_path / "m.onnx")
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        return onnxruntime.InferenceSession(path, options)

    return opened


def graph_alone(path):
    """What other runtimes see of a saved file."""
    model = onnx.load(path)
    del model.metadata_props[:]
    return lstmc.load(model)


def test_every_op_has_a_rule():
    known = {name for name, op in ops.OPS.items() if op.infer.__module__.startswith("lstmc.")}
    known -= {"call", "fused", "scan", "while", "checkpoint", "custom_vjp"}
    assert known == RULES.keys(), "give the op a rule in ir/onnx; the elementwise ones are in arithmetic.py"


@pytest.mark.parametrize("seed", range(0, 60 * int(os.environ.get("LSTMC_TEST_EFFORT", "1")), 10))
def test_random_graphs(seed, session, tmp_path):
    graphs = [random_graph(seed + index, extra=DECODING * (index % 2)) for index in range(10)]
    for graph in [*graphs, random_loops(seed)]:
        opened = session(graph.module)
        assert lstmc.load(tmp_path / "m.onnx") == graph.module
        for inputs in graph.calls:
            Expected(graph.module, inputs).check(run(opened, inputs))


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "float" in dtype:
        return np.array([0, 1e-9, -1e-3, 0.4, 0.5, -1, 2.5, 5.5, 300, -1e10, 1e19, np.inf, -np.inf, np.nan]).astype(
            dtype
        )
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array(
        [n for n in (0, 1, -1, 2, -3, 7, 33, 64, 2**31, 2**32 - 1, low, high - 1, high) if low <= n <= high], dtype
    )


TYPES = ["bool", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float32", "float64"]


@pytest.mark.parametrize("dtype", TYPES)
def test_each_op_at_the_edges_of_each_type(dtype, session):
    b, values = Builder(), edges(dtype)
    x = b.input("x", TensorType((len(values),), dtype))
    column, outputs = b.expand_dims(x, 1), {f"to {name}": b.cast(x, name) for name in TYPES}
    pairs = b.stack([b.broadcast(v, (len(values),) * 2) for v in (x, column)], 2)
    attempts = {name: partial(b.apply, name, *[x, column][: ops.lookup(name).arity]) for name in ARITHMETIC}
    for name in ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min"):
        attempts[name] = partial(b.reduce, name, pairs, 2)
        attempts[f"empty {name}"] = partial(b.reduce, name, b.slice(pairs, 2, 0, 0), 2)
        attempts[f"long {name}"] = partial(
            b.reduce, name, b.concat([b.broadcast(column, (len(values), 32)), b.full(column.shape, 1, dtype)], 1), 1
        )
    for largest in (False, True):
        attempts[f"rank {largest}"] = partial(b.apply, "rank", b.concat([x, x]), count=2 * len(values), largest=largest)
    for name, attempt in attempts.items():
        with contextlib.suppress(IRError):  # the op does not take this type
            outputs[name] = attempt()
    module = b.module(outputs)
    found, wrong = run(session(module), {"x": values}), []
    for name, wanted in interpret(module, {"x": values}).items():
        tolerance = 64 * np.finfo(wanted.dtype).eps if wanted.dtype.kind == "f" else None
        close = partial(np.allclose, rtol=tolerance, atol=tolerance if name == "sigmoid" else 0, equal_nan=True)
        wrong += [name] * (not (close if tolerance else np.array_equal)(found[name], wanted))
    assert not wrong
    assert len(outputs) > len(TYPES) + 4


def test_a_broadcast_to_nothing(session):
    module = lstmc.parse("func @main(%x: float32[2, 1]) {\n%0 = broadcast %x {shape=[2, 0]}\n%y = neg %0\nreturn %y\n}")
    assert run(session(module), {"x": np.ones((2, 1), "float32")})["y"].shape == (2, 0)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_integer_products_are_exact(dtype, session):
    b, ends = Builder(), np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    x = b.input("x", TensorType(("B", 300), dtype))
    module = b.module({"y": b.matmul(x, b.constant(np.tile(ends, (300, 1))))})
    inputs = {"x": np.repeat(ends[:, None], 300, 1)}
    Expected(module, inputs).check(run(session(module), inputs))


@pytest.mark.parametrize("precision", ["quantize", "quantize=int16", "mixed-precision=float16"])
def test_a_compressed_layer_runs_there_and_loads_here(precision, session, tmp_path):
    layer = lstmc.nn.LSTM(64, 64, bidirectional=True)
    params = layer.init()
    module = lstmc.passes.run(lstmc.trace(lambda x: layer(params, x)[0], TensorType(("T", "B", 64))), precision)
    inputs = {"x": np.random.default_rng(0).normal(size=(5, 2, 64)).astype("float32")}
    wanted = interpret(module, inputs)["output"]
    np.testing.assert_allclose(run(session(module), inputs)["output"], wanted, atol=1e-3)
    np.testing.assert_allclose(interpret(graph_alone(tmp_path / "m.onnx"), inputs)["output"], wanted, atol=1e-3)


@pytest.mark.parametrize("name", case_names("decoders"))
def test_sizes_from_data_run_there_and_load_here(name, session, tmp_path):
    case = Case(name)
    inputs = case.arrays("inputs")
    case.assert_matches(run(session(lstmc.load(case.model)), inputs))
    case.assert_matches(interpret(graph_alone(tmp_path / "m.onnx"), inputs))


def test_ops_that_only_a_gradient_sees(session):
    square = lstmc.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (3 * g * x,))
    function, inputs = lstmc.checkpoint(lambda x: lstmc.ops.tanh(square(x))), {"x": np.float32([0.5, -1])}
    for each in (lambda x: function(x), lambda x: lstmc.grad(lambda x: function(x).sum())(x)):
        module = lstmc.trace(each, TensorType((2,)))
        Expected(module, inputs).check(run(session(module), inputs))


def test_checks_and_constraints_fail_there_too(session):
    opened = session(
        lstmc.parse("""
        require T >= 2
        func @main(%x: bool[T], %z: float32[T]) {
          scan %x {carries=0} body(%x: bool[]) {
            %unused = check %x, %x {message="a flag is false"}
            return
          }
          return y = %z
        }""")
    )
    assert run(opened, {"x": np.ones(2, bool), "z": np.ones(2, "float32")})["y"].tolist() == [1, 1]
    for flags, length, message in [([1, 0], 2, "a flag is false"), ([1], 1, "T >= 2"), ([1, 1], 3, "must be T")]:
        with pytest.raises(Exception, match=message):
            run(opened, {"x": np.array(flags, bool), "z": np.ones(length, "float32")})


def loops_in(path):
    return [node.op_type for node in onnx.load(path).graph.node if node.op_type in ("Loop", "LSTM", "GRU", "RNN")]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("kind", "gates", "extra"), [("LSTM", 4, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset=1"), ("RNN", 1, "")]
)
def test_a_layer_is_saved_as_its_own_operator(kind, gates, extra, masked, session, tmp_path):
    text = f"""(float[T, B, 3] x, int32[B] n, float[2, B, 4] h) => (y, last) {{
        y, last = {kind}<hidden_size=4, direction="bidirectional"{extra}>(x, w, r, b, {"n" * masked}, h)
    }}"""
    rows = 4 * gates
    module = lstmc.load(model_of(text, w=normal(2, rows, 3), r=normal(2, rows, 4), b=normal(2, 2 * rows)))
    opened = session(module)
    assert loops_in(tmp_path / "m.onnx") == [kind] * 2
    for steps, lengths in [(5, [5, 0, 2]), (2, [0]), (0, [0, 0]), (3, []), (0, [])]:
        inputs = {"x": normal(steps, len(lengths), 3), "n": np.int32(lengths), "h": normal(2, len(lengths), 4)}
        found = run(opened, inputs)
        for name, wanted in interpret(module, inputs).items():
            np.testing.assert_allclose(found[name], wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize("change", [None, "output", "forget", "peephole", "bias by row", "mask"])
def test_a_cell_written_by_hand_is_an_lstm_only_if_it_is_exactly_one(change, session, tmp_path):
    o, weight, bias = lstmc.ops, normal(16, 7), normal(2, 16) if change == "bias by row" else normal(16)

    def layer(x, h, c, keep, w):
        def step(state, inputs):
            c, h = state
            total = bias + o.concatenate([h, inputs[0]], 1) @ w.T
            g, out, i, f = (total[:, start : start + 4] for start in range(0, 16, 4))
            f = f + c if change == "peephole" else f
            new_c = o.tanh(g) * o.sigmoid(i) + c * (o.tanh(f) if change == "forget" else o.sigmoid(f))
            new_h = o.tanh(new_c) * o.sigmoid(out)
            if change == "mask":
                return (o.where(inputs[1], new_c, c), o.where(inputs[1], new_h, h)), o.where(inputs[1], new_h, 0)
            return (new_c, new_h), new_c if change == "output" else new_h

        return o.scan(step, (c, h), (x, keep))

    state = TensorType((2, 4))
    module = lstmc.trace(
        layer, TensorType(("T", 2, 3)), state, state, TensorType(("T", 2, 1), "bool"), TensorType((16, 7))
    )
    opened = session(module)
    assert loops_in(tmp_path / "m.onnx") == ["Loop" if change else "LSTM"]
    for steps in (0, 6):
        inputs = {
            "x": normal(steps, 2, 3),
            "h": normal(2, 4),
            "c": -normal(2, 4),
            "keep": normal(steps, 2, 1) > 0,
            "w": weight,
        }
        found = run(opened, inputs)
        for name, wanted in interpret(module, inputs).items():
            np.testing.assert_allclose(found[name], wanted, atol=1e-5, strict=True)


def test_a_name_for_two_values_is_refused(tmp_path):
    with pytest.raises(lstmc.Error, match="'x' names both"):
        lstmc.parse("func @main(%x: float32[]) {\n%y = neg %x\nreturn x = %y\n}").save(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_saved_layer_keeps_its_carried_state_on_an_empty_block(tmp_path):
    text = "(float[T, 1, 3] x, float[1, 1, 2] h) => (next) { y, next = GRU<hidden_size=2>(x, w, r, , , h) }"
    lstmc.load(model_of(text, w=normal(1, 6, 3), r=normal(1, 6, 2))).save(tmp_path / "m.onnx")
    model = lstmc.compile(tmp_path / "m.onnx", backend="interpreter")
    stream, empty = model.stream(carry={"h": "next"}), normal(0, 1, 3)
    stream.run({"x": normal(4, 1, 3)})
    before = np.array(stream.state["h"])
    stream.run({"x": empty})
    assert before.all() and np.array_equal(stream.state["h"], before)
    assert not model.run({"x": empty, "h": before})["next"].any()


def causal(x):
    past = lstmc.ops.pad(x, ((0, 0), (0, 0), (4, 0)))
    return lstmc.ops.conv1d(past, normal(8, 8, 3), stride=2, dilation=2)


@pytest.mark.parametrize("repacked", [False, True])
def test_a_saved_convolution_still_streams(repacked, tmp_path):
    lstmc.trace(causal, TensorType((1, 8, "T"))).save(path := tmp_path / "m.onnx")
    if repacked:
        onnx.save(
            onnx.shape_inference.infer_shapes(onnx.load(path)), path, save_as_external_data=True, size_threshold=0
        )
    stream, x = lstmc.compile(path, backend="interpreter").stream(along="T"), normal(1, 8, 12)
    blocks = [stream.run({"x": block})["output"] for block in np.split(x, [2, 2, 8], 2)]
    np.testing.assert_allclose(np.concatenate(blocks, 2), causal(x), atol=1e-5)


@pytest.mark.parametrize("edit", ["node", "weight", "text"])
def test_a_file_that_was_edited_is_read_from_its_graph(edit, tmp_path):
    x = normal(70)
    lstmc.trace(lambda x: x + np.arange(70, dtype="float32"), TensorType((70,))).save(tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    if edit == "node":
        next(node for node in model.graph.node if node.op_type == "Add").op_type = "Sub"
    elif edit == "weight":
        model.graph.initializer[0].raw_data = (-np.arange(70, dtype="float32")).tobytes()
    else:
        model.metadata_props[0].value = model.metadata_props[0].value.replace("add", "mul")
    np.testing.assert_allclose(lstmc.load(model)(x), x + np.arange(70) * (1 if edit == "text" else -1), rtol=1e-6)


def test_a_saved_module_keeps_its_own_gradient_rule(tmp_path):
    doubled = lstmc.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (g * np.arange(70, dtype="float32"),))
    lstmc.trace(lambda x: doubled(x).sum(), TensorType((70,))).save(tmp_path / "m.onnx")
    module = lstmc.load(tmp_path / "m.onnx")
    assert lstmc.grad(lambda x: module(x))(normal(70)).tolist() == list(range(70))
