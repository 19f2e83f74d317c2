"""Loops that stop and sizes that the data decides, against ONNX Runtime, through every surface."""

import ctypes
import json
import pickle
import re

import numpy as np
import onnx
import pytest

import lstmc
from lstmc.cli import main
from tests.cases import Case, case_names
from tests.frontend.onnx.support import model_of, runtime_outputs

NUMBERS = "<int64 one = {1}, int64 nine = {9}, bool yes = {1}, float zero = {0}, int64[1] o = {0}, int64[1] m = {-1}>"
STEP = "step (int64 i, bool go, float[] old) => (bool on, float[] new)"
LIST_STEP = "step (int64 i, bool go, seq(float[]) old) => (bool on, seq(float[]) new)"
ROW = "at = Unsqueeze(i, o) row = Gather(x, at) first = Gather(row, o) top = ReduceMax<keepdims=0>(row)"
COUNT = "shape = Shape(x) T = Gather(shape, o) none = Slice(x, o, o)"
BODIES = {
    "NonZero": "up = Greater(x, zero) y = NonZero(up)",
    "Compress": "top = ReduceMax<keepdims=0>(x, m) up = Greater(top, zero) kept = Compress<axis=0>(x, up)"
    " y = Tanh(kept)",
    "a mask, then a product and a mean": """top = ReduceMax<keepdims=0>(x, m) up = Greater(top, zero)
        kept = Compress<axis=0>(x, up) t = Transpose(kept) g = MatMul(kept, t) y = ReduceSum(g, m)""",
    "Slice to": "end = Unsqueeze(n, o) e = Exp(x) y = Slice(e, o, end)",
    "Slice backward": "from = Unsqueeze(n, o) to = Neg(from) y = Slice(x, from, to, o, m)",
    "Range": "r = Range(one, n, one) f = Cast<to=1>(r) c = Unsqueeze(f, m) s = ReduceSum(x, o) y = Mul(c, s)",
    "two ranges": "r = Range(one, n, one) s = ReduceSum<keepdims=0>(r) y = Range(n, s, one)",
    "TopK": f"{COUNT} k = Min(T, n) c = Max(k, o) y, places = TopK<axis=0>(x, c)",
    "If": """up = Greater(n, one) y = If(up) <then_branch = a () => (p) { p = Concat<axis=0>(x, x) },
        else_branch = b () => (q) { z = Greater(x, zero) w = NonZero(z) t = Transpose(w) q = Cast<to=1>(t) }>""",
    "a carry that is read as it grows": f"""{COUNT} y = Loop(T, yes, x) <body = {STEP} {{ {ROW}
        last = Gather(old, m) mean = ReduceMean(old, o) sum = Add(last, mean) more = Add(sum, row)
        new = Concat<axis=0>(old, more) on = Less(i, n) }}>""",
    "a carry that grows in a branch": f"""{COUNT} y = Loop(T, yes, none) <body = {STEP} {{ {ROW} up = Greater(top, zero)
        new = If(up) <then_branch = a () => (p) {{ p = Concat<axis=0>(row, old) }},
            else_branch = b () => (q) {{ q = Identity(old) }}> on = Identity(go) }}>""",
    "a prefix in each step": f"""{COUNT} start = ReduceSum(none, o) y = Loop(T, yes, start) <body = {STEP} {{
        at = Unsqueeze(i, o) seen = Slice(x, o, at) sum = ReduceSum(seen, o) new = Add(old, sum) on = Less(i, n) }}>""",
    "a window that is short at first": f"""{COUNT} start = ReduceSum(none, o) y = Loop(T, yes, start) <body = {STEP} {{
        at = Unsqueeze(i, o) before = Sub(at, one) from = Max(before, o) to = Add(at, one) seen = Slice(x, from, to)
        sum = ReduceSum(seen, o) new = Add(old, sum) on = Less(i, n) }}>""",
    "nested loops that append": f"""{COUNT} y = Loop(T, yes, none) <body = {STEP} {{ {ROW}
        rows = Loop(nine, yes) <body = inner (int64 j, bool g) => (bool more, float[] out) {{
            out = Squeeze(row, o) both = Add(i, j) more = Less(both, n) }}>
        new = Concat<axis=0>(old, rows) on = Identity(go) }}>""",
    "a carry that a mask thins": f"""y = Loop(n, yes, x) <body = {STEP} {{ mean = ReduceMean<keepdims=0>(x)
        top = ReduceMax<keepdims=0>(old, m) up = Greater(top, mean) kept = Compress<axis=0>(old, up)
        new = Sin(kept) on = Identity(go) }}>""",
    "a carry that loses a row": f"""y = Loop(n, yes, x) <body = {STEP} {{
        new = Slice(old, o, m) on = Identity(go) }}>""",
    "beams that are reordered, then lengthened": f"""{COUNT} start = ReduceSum(x, o) y = Loop(T, yes, start)
        <body = {STEP} {{ {ROW} order = Constant<value_ints=[1, 0]>() swapped = Gather<axis=1>(old, order)
        new = Concat<axis=0>(swapped, row) on = Less(i, n) }}>""",
    "a cache of the last three": f"""{COUNT} start = ReduceSum(x, o) y = Loop(T, yes, start) <body = {STEP} {{ {ROW}
        all = Concat<axis=0>(old, row) from = Constant<value_ints=[-3]>() to = Constant<value_ints=[99]>()
        new = Slice(all, from, to) on = Less(i, n) }}>""",
    "a carry that an inner loop lengthens": f"""{COUNT} y = Loop(T, yes, x) <body = {STEP} {{ {ROW}
        new = Loop(nine, yes, old) <body = inner (int64 j, bool g, float[] short) => (bool more, float[] long) {{
            long = Concat<axis=0>(short, row) both = Add(i, j) more = Less(both, n) }}> on = Identity(go) }}>""",
    "a trip count from an outer counter": f"""{COUNT} y = Loop(T, yes, x) <body = {STEP} {{ {ROW}
        new = Loop(i, yes, old) <body = inner (int64 j, bool g, float[] a) => (bool g, float[] b) {{
            earlier = Gather(x, j) b = Add(a, earlier) }}> on = Less(i, n) }}>""",
    "a mask within a Scan": """start = ReduceSum<keepdims=0>(x) last, y = Scan(start, x) <num_scan_inputs = 1,
        scan_input_directions = [1], body = step (float old, float[2] row) => (float new, float out) {
        up = Greater(row, zero) kept = Compress(row, up) sum = ReduceSum<keepdims=0>(kept) new = Add(old, sum)
        out = Identity(new) }>""",
    "room for a horizon": """count = Abs(n) rows = Unsqueeze(count, o) width = Shape<start=1>(x)
        size = Concat<axis=0>(rows, width) room = ConstantOfShape(size) sum = ReduceSum(x, o) y = Add(room, sum)""",
    "a state expanded to a horizon": """count = Abs(n) rows = Unsqueeze(count, o) size = Concat<axis=0>(rows, rows)
        sum = ReduceSum(x) y = Expand(sum, size)""",
    "a last row expanded to a horizon": """count = Abs(n) rows = Unsqueeze(count, o) once = Neg(m)
        size = Concat<axis=0>(rows, once) row = Slice(x, o, once) y = Expand(row, size)""",
    "an Expand that data leaves as it is": """zeros = Sub(n, n) ones = Add(zeros, one) size = Unsqueeze(ones, o)
        y = Expand(x, size)""",
    "repeats, then padding": """count = Abs(n) rows = Unsqueeze(count, o) once = Neg(m)
        times = Concat<axis=0>(rows, once) tiled = Tile(x, times) pads = Concat<axis=0>(o, rows, once, o)
        y = Pad(tiled, pads)""",
    "a Reshape to a horizon": """count = Abs(n) first = Sub(one, one) r = Range(first, count, one) once = Neg(m)
        rows = Unsqueeze(count, o) size = Concat<axis=0>(once, rows) y = Reshape<allowzero=1>(r, size)""",
    "a history whose last row is read": f"""y = Loop(n, yes, x) <body = {STEP} {{
        far = Constant<value_ints=[{2**62}]>() last = Slice(old, m, far) next = Sin(last)
        new = Concat<axis=0>(old, next) on = Identity(go) }}>""",
    "a list whose last is read": f"""start = SequenceConstruct(x) all = Loop(n, yes, start) <body = {LIST_STEP} {{
        back = Neg(one) last = SequenceAt(old, back) next = Sin(last) new = SequenceInsert(old, next)
        on = Less(i, nine) }}> y = ConcatFromSequence<axis=0, new_axis=1>(all)""",
    "a list of states": f"""e = Exp(x) start = SequenceConstruct(x, e) all = Loop(n, yes, start) <body = {LIST_STEP} {{
        top = SequenceAt(old, one) rest = SequenceErase(old, one) first = Sub(one, one) next = Sin(top)
        new = SequenceInsert(rest, next, first) on = Identity(go) }}> y = ConcatFromSequence<axis=1>(all)""",
    "an empty list whose length is read": f"""start = SequenceEmpty() all = Loop(nine, yes, start)
        <body = {LIST_STEP} {{ count = SequenceLength(old) f = Cast<to=1>(count) next = Mul(x, f)
        new = SequenceInsert(old, next) on = Less(count, n) }}> y = ConcatFromSequence<axis=0>(all)""",
    "a list that a branch empties and an inner loop reads": f"""start = SequenceConstruct(x)
        all = Loop(nine, yes, start) <body = {LIST_STEP} {{ again = Equal(i, n) on = Identity(go) kept = If(again) <
            then_branch = a () => (p) {{ p = SequenceEmpty() }}, else_branch = b () => (q) {{ q = Identity(old) }}>
        new = Loop(one, yes, kept) <body = inner (int64 j, bool g, seq(float[]) s) => (bool g, seq(float[]) t) {{
            count = SequenceLength(s) f = Cast<to=1>(count) next = Add(x, f) t = SequenceInsert(s, next) }}> }}>
        y = ConcatFromSequence<axis=0>(all)""",
    "a list of prefixes": f"""t = Transpose(x) start = SequenceConstruct(t) all = Loop(nine, yes, start)
        <body = {LIST_STEP} {{ at = Unsqueeze(i, o) seen = Slice(t, o, at, m) first = Sub(one, one)
        early = SequenceInsert(old, t, first) new = SequenceInsert(early, seen) on = Less(i, n) }}>
        more = SequenceInsert(all, t) y = ConcatFromSequence<axis=-1>(more)""",
    "a list that later steps read": f"""start = SequenceEmpty() all = Loop(nine, yes, start) <body = {LIST_STEP} {{
        first = Less(i, one) next = If(first) <then_branch = a () => (p) {{ p = Identity(x) }},
            else_branch = b () => (q) {{ back = Neg(one) last = SequenceAt(old, back) q = Sin(last) }}>
        new = SequenceInsert(old, next) on = Less(i, n) }}> y = ConcatFromSequence<axis=0>(all)""",
    "a prefix appended in a branch": f"""start = SequenceConstruct(x) all = Loop(nine, yes, start) <body = {LIST_STEP}
        {{ on = Identity(go) up = Less(i, n) new = If(up) <else_branch = b () => (q) {{ q = Identity(old) }},
        then_branch = a () => (p) {{ at = Unsqueeze(i, o) seen = Slice(x, o, at) p = SequenceInsert(old, seen) }}> }}>
        y = ConcatFromSequence<axis=0>(all)""",
    "the last of a prefix, if it has one": """end = Unsqueeze(n, o) kept = Slice(x, o, end) count = Size(kept)
        some = Greater(count, one) y = If(some) <then_branch = a () => (p) { p = Gather(kept, m) },
            else_branch = b () => (q) { q = Gather(x, o) }>""",
    "padded or cut": "rows = Unsqueeze(n, o) pads = Concat<axis=0>(o, o, rows, o) y = Pad(x, pads)",
    "a Reshape to a horizon and the rest": """far = Abs(n) count = Add(far, one) rows = Unsqueeze(count, o)
        once = Neg(m) times = Concat<axis=0>(rows, once) tiled = Tile(x, times) size = Concat<axis=0>(rows, m)
        y = Reshape(tiled, size)""",
    "the placeholders of a scripted break": f"""y = Loop(nine, yes, x) <body = {STEP} {{ stop = Equal(i, n)
        left, through = If(stop) <then_branch = a () => (p, q) {{ p = Neg(old) q = Identity(zero) }},
            else_branch = b () => (r, s) {{ r = Identity(zero) s = Sin(old) }}>
        new = If(stop) <then_branch = c () => (t) {{ t = Identity(left) }},
            else_branch = d () => (u) {{ u = Cos(through) }}> on = Not(stop) }}>""",
}
# Loops with no trip count, whose conditions show a bound. `k` counts 0, 2, 4 and `after` is `k` plus 2.
SIZE = "shape = Shape(x) first = Sub(one, one) T = Gather(shape, first)"
CONDITIONS = {
    "the iteration": "on = Less(i, nine)",
    "the next iteration": "j = Add(i, one) on = LessOrEqual(j, nine)",
    "a counter before its step": "on = Greater(nine, k)",
    "a size that the body reads": f"{SIZE} last = Sub(T, one) on = Less(after, last)",
    "an input": "on = LessOrEqual(after, n)",
    "the second half of a scripted and": f"""square = Mul(i, i) small = Less(square, n) on = If(small) <
        then_branch = a () => (p) {{ {SIZE} p = Less(after, T) }}, else_branch = b () => (q) {{ q = Identity(no) }}>""",
}
BODIES |= {
    f"a bound from {name}": f"""no = Constant<value = bool {{0}}>() two = Add(one, one) start = Sub(one, one)
        end, y = Loop("", yes, start) <body = step (int64 i, bool go, int64 k) => (bool on, int64 after, int64 out) {{
        after = Add(k, two) out = Mul(k, n) {test} }}>"""
    for name, test in CONDITIONS.items()
}
CALLS = [
    {"x": np.random.default_rng(steps).standard_normal((steps, 2)).astype("float32") - 0.4, "n": np.array(n)}
    for steps, n in [(6, 3), (1, 0), (9, 20), (4, -2), (5, 4)]
]


def proto_of(nodes):
    return model_of(f"(float[T, 2] x, int64 n) => (y) {NUMBERS} {{ {nodes} }}")


@pytest.mark.parametrize("name", BODIES)
def test_results_have_their_true_size(name, backend):
    module = lstmc.load(proto := proto_of(BODIES[name]))
    assert lstmc.parse(str(module)) == module == pickle.loads(pickle.dumps(module))
    model = lstmc.compile(module, backend=backend)
    for inputs in CALLS:
        (right,) = runtime_outputs(proto, inputs)
        for given in (inputs, inputs | {"n": inputs["n"].item()}):  # by the shortcut, and by the general path
            np.testing.assert_allclose(model.run(given)["y"], right, rtol=1e-5, atol=1e-6, strict=True)


UNBOUNDED = """y = Loop(, yes) <body = step (int64 i, bool go) => (bool on, int64 out) {
    out = Mul(i, i) on = Less(out, n) }>""".replace("Loop(,", 'Loop("",')


def test_a_loop_with_no_bound_needs_max_steps_and_may_not_pass_it(backend):
    with pytest.raises(lstmc.Error, match=r"no bound.*max_steps=N, or --max-steps N"):
        lstmc.load(proto_of(UNBOUNDED))
    model = lstmc.compile(proto_of(UNBOUNDED), max_steps=4, backend=backend)
    assert model.run(CALLS[0] | {"n": 9})["y"].tolist() == [0, 1, 4, 9]
    with pytest.raises(lstmc.Error, match="not stopped after max_steps=4"):
        model.run(CALLS[0] | {"n": 10})


def test_a_size_that_the_rest_of_the_model_cannot_take_fails_the_call(backend):
    model = lstmc.compile(proto_of(BODIES["Slice to"].replace("y =", "y = Gather(s, m) s =")), backend=backend)
    assert model.run(CALLS[0])["y"].shape == (1, 2)
    with pytest.raises(lstmc.Error, match=r"Slice node 's'.*cannot take"):
        model.run(CALLS[1])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("size = Unsqueeze(n, o) y = Expand(x, size)", "does not fit its input"),
        ("rows = Unsqueeze(n, o) size = Concat<axis=0>(rows, o) y = Reshape(x, size)", "does not fit its input"),
        (
            """up = Less(n, one) y = If(up) <then_branch = a () => (p) { p = Identity(x) },
                else_branch = b () => (q) { q = Identity(zero) }>""",
            "different ranks",
        ),
    ],
)
def test_data_that_breaks_what_was_assumed_fails_the_call(nodes, message, backend):
    with pytest.raises(lstmc.Error, match=message):
        lstmc.compile(proto_of(nodes), backend=backend).run(CALLS[0])


def test_a_step_may_not_give_a_result_whose_size_it_finds():
    nodes = """y = Scan(x) <num_scan_inputs = 1, body = step (float[2] row) => (float[] kept) {
        up = Greater(row, zero) kept = Compress(row, up) }>"""
    with pytest.raises(lstmc.Error, match="cannot be stacked; pad them"):
        lstmc.load(proto_of(nodes))
    for other in ("axis=0", "axis=1, new_axis=1"):
        with pytest.raises(lstmc.Error, match="can only be concatenated along that axis"):
            lstmc.load(proto_of(BODIES["a list of prefixes"].replace("axis=-1", other)))


def test_such_a_module_can_be_called_twice_in_a_trace_and_differentiated():
    module, x = lstmc.load(proto_of(BODIES["Slice to"])), CALLS[0]["x"]
    slope = lstmc.jit(lstmc.grad(lambda x, n: module(x, n).sum() + module(2 * x, n + 1).sum()))(x, 2)
    np.testing.assert_allclose(slope[2:], [2 * np.exp(2 * x[2]), *[[0, 0]] * 3], rtol=1e-5)
    with pytest.raises(lstmc.Error, match="row to row"):
        lstmc.vmap(module)(x[None], np.array([1]))


def test_calls_stack_only_if_their_results_have_one_size():
    case = Case("decoders/trim_to_longest_lstm")
    model, ids = lstmc.compile(case.model), case.arrays("inputs")["ids"]
    frames = np.stack([ids, ids * (np.arange(ids.shape[1]) < 2)])
    found = model.stream(carry={}).run_many({"ids": frames})["h"]
    np.testing.assert_array_equal(found, [model.run({"ids": x})["h"] for x in frames])
    with pytest.raises(lstmc.Error, match="cannot be stacked"):
        lstmc.compile(proto_of(BODIES["NonZero"]), backend="interpreter").pool(2, carry={})


def test_a_pool_steps_rows_whose_inner_sizes_differ(backend):
    proto = model_of(f"""(float[T, 2] x, float[1] h) => (y, next) {NUMBERS} {{ flat = Reshape(x, m)
        up = Greater(flat, h) kept = Compress(flat, up) y = ReduceSum(kept) next = Sin(y) }}""")
    pool, state = lstmc.compile(proto, backend=backend).pool(3, carry={"h": "next"}), np.zeros((3, 1), "float32")
    for rows in ([2, 0], [], [0, 1, 2]):
        x = np.random.default_rng(len(rows)).standard_normal((len(rows), 4, 2)).astype("float32")
        for row, given, y in zip(rows, x, pool.run({"x": x}, rows)["y"], strict=True):
            right, state[row] = runtime_outputs(proto, {"x": given, "h": state[row]})
            np.testing.assert_allclose(y, right, atol=1e-5)
    np.testing.assert_allclose(pool.state["h"], state, atol=1e-5)


@pytest.mark.parametrize("name", case_names("decoders"))
def test_a_decoder_in_c(name, tmp_path):
    case = Case(name)
    model = lstmc.compile(case.model, backend="interpreter")
    header = model.export(tmp_path / "net.so").header.read_text()
    library, parameters = ctypes.CDLL(str(tmp_path / "net.so")), re.search(r"int net_run\(([^)]*)", header)[1]
    for suffix in ("", "_alt"):
        inputs = case.arrays("inputs" + suffix)
        sizes = {
            str(size): n for key, x in inputs.items() for size, n in zip(model.inputs[key].shape, x.shape, strict=True)
        }
        sizes["size0"] = int(inputs.get("steps", inputs.get("lens", np.array(0))).max())
        dimensions = [ctypes.c_int64(sizes[size]) for size in re.findall(r"dim_(\w+)", parameters)]
        outputs = {
            key: np.zeros(4096, model.outputs.get(key, lstmc.TensorType((), "int64")).dtype)
            for key in re.findall(r"out_(\w+)", parameters)
        }
        arrays = [*inputs.values(), *outputs.values(), np.empty(library.net_workspace_size(*dimensions), "uint8")]
        assert library.net_run(*dimensions, *(ctypes.c_void_p(x.ctypes.data) for x in arrays)) == 0
        expected = case.arrays("expected" + suffix)
        for key, right in expected.items():
            assert tuple(outputs.get(f"{key}_shape", right.shape)[: right.ndim]) == right.shape
        case.assert_matches(
            {key: outputs[key][: x.size].reshape(x.shape) for key, x in expected.items()}, "expected" + suffix
        )


@pytest.mark.parametrize("command", ["run", "verify", "info", "bench --seconds 0.01 --profile", "dump --stage plan"])
@pytest.mark.parametrize("name", ["horizon_input_lstm", "transducer_greedy_if"])
def test_the_commands_take_a_decoder(command, name):
    assert main([*command.split(), str(Case(f"decoders/{name}").model)]) == 0


def test_info_lists_every_obstacle_and_advises_binding_only_a_setting(tmp_path, capsys):
    nodes = f"""{UNBOUNDED.replace("y =", "a =", 1)} axis = Unsqueeze(n, o) b = ReduceSum(x, axis) c = Det(x)
        top = ArgMax(x) flat = Reshape(top, m) d = Reshape(x, flat) after = Relu(b) y = Sum(a, after, c, d)"""
    onnx.save(proto_of(nodes), tmp_path / "model.onnx")
    assert main(["info", str(tmp_path / "model.onnx"), "--json"]) == 0
    lines = json.loads(capsys.readouterr().out)["unsupported"]
    assert [re.findall("node '(.)'", line)[0] for line in lines] == ["c", "a", "b", "d"], lines
    assert ["--constant" in line for line in lines] == [False, False, True, False]
