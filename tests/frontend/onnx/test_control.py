import numpy as np
import pytest

import lstmc
from tests.frontend.onnx.support import assert_matches_runtime, model_of, normal

LENGTHS = [{"T": length} for length in (1, 2, 7)]


def loop(body, *, outputs="total, count", trips="t", condition="yes", scanned=""):
    """A Loop over x whose body gives `go` and `next`. Its carries are a sum, a counter `k` and an unchanged x."""
    return model_of(f"""(float[T, 3] x, bool flag) => ({outputs})
        <bool yes = {{1}}, int64 one = {{1}}, int64 zero = {{0}}, float[3] start = {{0, 0, 0}}, float limit = {{1}},
         int64[1] first = {{0}}, int64 forever = {{9223372036854775807}}> {{
        shape = Shape(x)
        t = Gather(shape, zero)
        total, count, same{scanned and ", rows"} = Loop({trips}, {condition}, start, zero, x) <body = step
            (int64 i, bool going, float[3] sum, int64 k, float[T, 3] data)
            => (bool go, float[3] next, int64 after, float[T, 3] kept{scanned and ", float[3] copy"}) {{
            after = Add(k, one)
            kept = Identity(data)
            {body}
            {scanned and f"copy = Identity({scanned})"}
        }}>
    }}""")


SUM = "row = Gather(data, k) next = Add(sum, row)"
WHILE_SMALL = f"{SUM} top = ReduceMax<keepdims=0>(next) go = Less(top, limit)"


def body_ops(model):
    (scan,) = (node for node in lstmc.load(model).walk() if node.op == "scan")
    return [node.op.name for node in scan.body.nodes]


@pytest.mark.parametrize(
    "condition",
    ["go = Identity(going)", "go = Less(after, t)", "a = Cast<to=1>(after) b = Cast<to=1>(t) go = Less(a, b)"],
)
def test_a_loop_that_provably_runs_to_its_end_scans_its_input(condition, backend):
    model = loop(f"{SUM} {condition}", outputs="total, count, rows", scanned="next")
    assert_matches_runtime(model, backend, *LENGTHS)
    assert body_ops(model) == ["add"]
    assert not lstmc.load(model).main.can_fail


def test_a_loop_of_no_steps_gives_its_initial_values(backend):
    model = lstmc.compile(
        loop(f"{SUM} go = Less(after, t)", outputs="total, count, rows", scanned="row"), backend=backend
    )
    outputs = model.run({"x": normal(0, 3), "flag": True})
    assert (outputs["total"].tolist(), outputs["count"], outputs["rows"].shape) == ([0, 0, 0], 0, (0, 3))


def test_a_condition_that_fails_one_step_early_is_honoured(backend):
    model = loop(f"{SUM} ahead = Add(after, one) go = Less(ahead, t)")
    assert_matches_runtime(model, backend, *LENGTHS)


def test_a_loop_stops_when_its_data_says_so(backend):
    steps = [{"T": 6, "x": np.full((6, 3), size), "flag": flag} for size in (0.1, 0.4, 2) for flag in (True, False)]
    assert_matches_runtime(loop(WHILE_SMALL, condition="flag"), backend, *steps)


@pytest.mark.parametrize(
    "row",
    [
        "row = Gather(x, after)",
        """row = Loop(one, yes, start) <body = inner (int64 j, bool on, float[3] old) => (bool on, float[3] new) {
            new = Gather(x, after)
        }>""",
    ],
    ids=["directly", "in_a_nested_loop"],
)
def test_the_steps_after_a_loop_stops_fail_no_check(row, backend):
    model = loop(WHILE_SMALL.replace("row = Gather(data, k)", row))
    compiled = assert_matches_runtime(model, backend, {"x": np.full((3, 3), 0.6), "T": 3})
    with pytest.raises(lstmc.Error, match="index is out of range"):
        compiled.run({"x": np.zeros((3, 3)), "flag": True})


def test_a_scan_output_that_nothing_reads_lets_the_loop_stop():
    assert_matches_runtime(loop(WHILE_SMALL, scanned="row"), "interpreter", {"x": np.ones((4, 3)), "T": 4})


@pytest.mark.parametrize("trips", ['""', "forever", "three"])
@pytest.mark.parametrize(
    ("first", "change", "test"),
    [
        ("zero", "Add(k, one)", "Less({}, t)"),
        ("one", "Add(three, k)", "GreaterOrEqual(t, {})"),
        ("t", "Sub(k, three)", "Greater({}, zero)"),
        ("t", "Sub(k, one)", "LessOrEqual(three, {})"),
    ],
)
def test_a_limit_on_a_counter_gives_the_number_of_steps(trips, first, change, test):
    text = f"""(float[T] x) => (last, seen)
        <int64 zero = {{0}}, int64 one = {{1}}, int64 three = {{3}}, int64 forever = {{9223372036854775807}}> {{
        t = Size(x)
        start = {test.format(first)}
        last, seen = Loop({trips}, start, {first}) <body = step (int64 i, bool on, int64 k)
            => (bool go, int64 after, int64 copy) {{ after = {change} go = {test.format("after")} copy = Neg(k) }}>
    }}"""
    assert_matches_runtime(model_of(text), "interpreter", *({"T": length} for length in range(8)))


def test_a_while_loop_runs_once_past_its_limit_if_it_is_told_to_start():
    model = loop(f"{SUM} ahead = Less(after, zero) go = And(ahead, going)", trips="forever")
    assert_matches_runtime(model, "interpreter", *LENGTHS)


def appending(also=""):
    return model_of(f"""(float[T, 2, 3] x, float[2, 3] h) => (stacked, joined, last) <int64 end = {{-1}}> {{
        rows = SplitToSequence<keepdims=0>(x)
        t = SequenceLength(rows)
        start = SequenceConstruct(h)
        yes = Equal(end, end)
        all = Loop(t, yes, start) <body = step (int64 i, bool go, seq(float[]) before)
            => (bool go, seq(float[]) after) {{
            row = SequenceAt({also or "rows"}, i)
            bent = Tanh(row)
            between = SequenceInsert(before, row)
            after = SequenceInsert(between, bent)
        }}>
        more = SequenceInsert(all, h)
        stacked = ConcatFromSequence<axis=-1, new_axis=1>(more)
        joined = ConcatFromSequence<axis=1>(all)
        last = SequenceAt(all, end)
    }}""")


def test_a_sequence_that_a_loop_appends_to_is_a_scan_output(backend):
    assert_matches_runtime(appending(), backend, {"T": 0}, *LENGTHS)
    assert "gather" not in body_ops(appending())


def test_a_loop_may_read_the_sequence_that_it_appends_to(backend):
    assert_matches_runtime(appending("before"), backend, *LENGTHS)


@pytest.mark.parametrize("rows", ["3", "B"])
def test_a_carry_may_grow_by_a_fixed_amount(rows):
    text = f"""(float[{rows}] x) => (y) <int64 two = {{2}}> {{
        y = Loop(two, , x) <body = step (int64 i, bool go, float[] old) => (bool go, float[] new) {{
            new = Concat<axis=0>(old, x)
        }}>
    }}"""
    np.testing.assert_array_equal(lstmc.load(model_of(text))(np.float32([1, 2, 3])), [1, 2, 3] * 3)
    negated = lstmc.load(model_of(text.replace("new = Concat", "new = Neg(joined) joined = Concat")))
    np.testing.assert_array_equal(negated(np.float32([1, 2, 3])), [1, 2, 3, 1, 2, 3, -1, -2, -3])
    with pytest.raises(lstmc.Error, match="'old' grows faster as it gets longer"):
        lstmc.load(model_of(text.replace("(old, x)", "(old, old)")))


def test_stopping_early_fails_the_run_where_it_has_no_one_meaning(backend):
    model = assert_matches_runtime(loop(WHILE_SMALL, condition='""'), backend, {"x": np.full((3, 3), 0.4)})
    with pytest.raises(lstmc.Error, match="no initial condition"):
        model.run({"x": np.full((4, 3), 0.4), "flag": True})


@pytest.mark.parametrize(
    "row",
    [
        "j = Sub(t, after) row = Gather(x, j)",
        "a = Unsqueeze(i, first) b = Unsqueeze(after, first) s = Slice(x, a, b, first) row = Squeeze(s, first)",
    ],
)
def test_other_ways_to_index_by_the_counter(row, backend):
    model = loop(f"{row} next = Add(sum, row) go = Identity(going)", outputs="rows", scanned="next")
    assert_matches_runtime(model, backend, *LENGTHS)


def test_a_gather_that_runs_backward_is_a_scanned_input():
    assert body_ops(loop("j = Sub(t, after) row = Gather(x, j) next = Add(sum, row) go = Identity(going)")) == ["add"]


def test_a_gather_past_the_end_is_not_turned_into_a_scanned_input(backend):
    model = lstmc.compile(loop("row = Gather(x, after) next = Add(sum, row) go = Identity(going)"), backend=backend)
    with pytest.raises(lstmc.Error, match="index is out of range"):
        model.run({"x": normal(4, 3), "flag": True})


@pytest.mark.parametrize("trips", ['""', "forever"])
def test_a_loop_needs_a_bound(trips):
    with pytest.raises(lstmc.Error, match="no bound on its trip count"):
        lstmc.load(loop(WHILE_SMALL, trips=trips))


@pytest.mark.parametrize(("inputs", "outputs"), [("0, 0", 1), ("1, 1", 0), ("1, 1", 1), ("0, 1", 0)])
def test_scan_axes_and_directions(inputs, outputs, backend):
    text = f"""(float[3] s, float[3, T] x, float[T, 3] z) => (float[3] last, float[3, T] y) {{
        last, y = Scan(s, x, z) <num_scan_inputs=2, scan_input_axes=[1, 0], scan_input_directions=[{inputs}],
            scan_output_axes=[1], scan_output_directions=[{outputs}],
            body = step (float[3] h, float[3] a, float[3] b) => (float[3] next, float[3] out) {{
                m = Mul(h, a) next = Add(m, b) out = Tanh(next)
            }}>
    }}"""
    assert_matches_runtime(model_of(text), backend, *LENGTHS)


def branching(otherwise):
    return model_of(f"""(float[3] x, int64[3] i) => (y) <float zero = {{0}}> {{
        total = ReduceSum<keepdims=0>(x)
        positive = Greater(total, zero)
        y = If(positive) <then_branch = a () => (p) {{ p = Tanh(x) }}, else_branch = b () => (q) {{ q = {otherwise} }}>
    }}""")


def test_a_condition_on_data_selects_between_harmless_branches(backend):
    assert_matches_runtime(branching("Neg(x)"), backend, {"x": [1, 2, 3]}, {"x": [1, 2, -4]})


def test_only_the_branch_that_is_taken_can_fail(backend):
    model = assert_matches_runtime(branching("Gather(x, i)"), backend, {"x": [1, 2, 3], "i": [0, 1, 3]})
    with pytest.raises(lstmc.Error, match="index is out of range"):
        model.run({"x": [1, 2, -4], "i": [0, 1, 3]})


def test_branches_that_differ_in_rank_are_refused_without_advice_to_bind_the_data():
    with pytest.raises(lstmc.Error, match=r"If node 'y': its branches give .* must agree in type and rank"):
        lstmc.load(branching("Flatten(x)"))


def test_a_counter_and_a_condition_keep_the_axis_that_they_are_declared_with(backend):
    text = """(float[T, 3] x) => (counts, flags, rows, slices) <bool[1] yes = {1}, int64[1] one = {1}> {
        t = Shape<end=1>(x)
        counts, flags, rows, slices = Loop(t, yes) <body = step (int64[1] i, bool[1] go)
            => (bool[1] on, int64[1] count, bool[1] flag, float[1, 3] row, float[1, 3] slice) {
            on = Identity(go) count = Identity(i) flag = Identity(go) row = Gather(x, i)
            end = Add(i, one) slice = Slice(x, i, end)
        }>
    }"""
    assert_matches_runtime(model_of(text), backend, *LENGTHS)


@pytest.mark.parametrize("rows", ["T", "2"])
@pytest.mark.parametrize(("split", "keepdims"), [(1, 0), (1, 1), ([1, 1], 0)])
def test_a_split_into_ones_drops_the_axis_as_unbind_does(rows, split, keepdims):
    text = f"""(float[3, {rows}] x) => (y) {{
        parts = SplitToSequence<axis=1, keepdims={keepdims}>(x, split)
        y = ConcatFromSequence<axis=0, new_axis=1>(parts)
    }}"""
    assert_matches_runtime(model_of(text, split=split), "interpreter", {"T": 2})


def test_a_list_that_a_loop_built_takes_more_at_its_front():
    text = """(float[T, 2] x, float[2] h) => (y) <int64 zero = {0}> {
        rows = SplitToSequence<keepdims=0>(x)
        more = SequenceInsert(rows, h, zero)
        y = ConcatFromSequence<axis=0>(more)
    }"""
    assert_matches_runtime(model_of(text), "interpreter", *LENGTHS)


def test_a_loop_may_swap_sequences_but_not_insert_within_one_that_grows():
    text = """(float[2] x) => (y) <int64 two = {2}, int64 three = {3}> {
        e = Exp(x)
        first = SequenceConstruct(x, e)
        second = SequenceConstruct(e, x)
        p, q = Loop(three, , first, second) <body = step (int64 i, bool go, seq(float[]) a, seq(float[]) b)
            => (bool go, seq(float[]) c, seq(float[]) d) { c = Identity(b) d = Identity(a) }>
        y = ConcatFromSequence<axis=0>(p)
    }"""
    x = np.float32([1, 2])
    np.testing.assert_allclose(lstmc.load(model_of(text))(x), [*np.exp(x), *x], rtol=1e-6)
    with pytest.raises(lstmc.Error, match="the length of the sequence must be known"):
        lstmc.load(model_of(text.replace("Identity(b)", "SequenceInsert(a, x, two)")))


OPTIONAL = """(float[B] x, optional(float[B]) h) => (y) {
    given = OptionalHasElement(h)
    y = If(given) <then_branch = a () => (p) { e = OptionalGetElement(h) p = Add(x, e) },
                   else_branch = b () => (q) { q = Neg(x) }>
}"""


def test_an_optional_input_is_present_unless_it_is_bound_to_none(backend):
    model, x = model_of(OPTIONAL), normal(3)
    assert_matches_runtime(model, backend, {"B": 3})
    without = lstmc.compile(model, backend=backend, constants={"h": None})
    assert np.array_equal(without.run({"x": x})["y"], -x)
    prepared = lstmc.onnx_backend.prepare(model, backend=backend)
    assert [prepared.run([x, h])["y"].tolist() for h in (x, None)] == [(x + x).tolist(), (-x).tolist()]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = OptionalGetElement(h)", "has no element"),
        ("y = Neg(h)", "optional with no element"),
        ("y = Identity(h)", "output 'y' is an empty optional"),
        (
            "y = Loop(n, , h) <body = s (int64 i, bool go, a) => (bool go, b) { b = Optional(n) }>",
            "starts as an empty optional",
        ),
    ],
)
def test_an_empty_optional_is_no_tensor(nodes, message):
    with pytest.raises(lstmc.Error, match=message):
        lstmc.load(model_of(f"(optional(float[2]) h) => (y) {{ {nodes} }}", n=2), constants={"h": None})


def test_a_loop_whose_only_bound_compares_floats_is_a_scan_that_streams():
    model = model_of("""(float[T, 3] x) => (y) <int32 zero = {0}, int32 one = {1}, float[3] start = {0, 0, 0}> {
        shape = Shape(x) narrow = Cast<to=6>(shape) t = Gather(narrow, zero)
        from = Cast<to=1>(zero) to = Cast<to=1>(t) begin = Less(from, to)
        count, last, limit, y = Loop("", begin, zero, start, t) <body = step
            (int64 i, bool going, int32 k, float[3] h, int32 n)
            => (bool go, int32 after, float[3] next, int32 n, float[3] out) {
            after = Add(k, one) row = Gather(x, k) sum = Add(h, row) next = Tanh(sum) out = Identity(next)
            a = Cast<to=1>(after) b = Cast<to=1>(n) go = Less(a, b)
        }>
    }""")
    compiled, x = assert_matches_runtime(model, "interpreter", *LENGTHS), normal(7, 3)
    assert body_ops(model) == ["add", "tanh"]
    stream = compiled.stream(along="T")
    blocks = [stream.run({"x": block})["y"] for block in np.split(x, [2, 2, 3])]
    np.testing.assert_allclose(np.concatenate(blocks), compiled.run({"x": x})["y"], rtol=1e-6)


def sliding(advance):
    return model_of(f"""(float[T] x) => (y) <int64[1] first = {{0}}, int64[1] two = {{2}}, int64 three = {{3}},
        float zero = {{0}}, bool yes = {{1}}> {{
        end, y = Loop(three, yes, first) <body = step (int64 i, bool go, int64[1] at)
            => (bool on, int64[1] next, float[1] total) {{
            on = Identity(go) stop = Add(at, two) part = Slice(x, at, stop) total = ReduceSum(part) {advance}
        }}>
    }}""")


def test_a_slice_that_follows_a_counter_has_a_fixed_size_and_must_fit(backend):
    model = sliding("next = Add(at, two)")
    compiled = assert_matches_runtime(model, backend, {"T": 6}, {"T": 9})
    assert not lstmc.load(model).found
    with pytest.raises(lstmc.Error, match="must stay within its axis"):
        compiled.run({"x": normal(5)})


def test_a_slice_at_a_position_that_does_not_count_is_clamped():
    model = sliding("up = Greater(total, zero) next = Where(up, stop, at)")
    assert_matches_runtime(model, "interpreter", {"x": [1, 2, 3]}, {"x": [1, -2, 3]})


def test_a_tensor_that_is_only_concatenated_to_is_a_scan_output(backend):
    model = model_of("""(float[T, 2] x, float[2, 1] start) => (y) <int64[1] axis = {1}, int64 zero = {0}> {
        shape = Shape(x) t = Gather(shape, zero)
        y = Loop(t, , start) <body = step (int64 i, bool go, float[2, N] old) => (bool go, float[2, M] new) {
            row = Gather(x, i) column = Unsqueeze(row, axis) front = Neg(column)
            new = Concat<axis=1>(front, old, column)
        }>
    }""")
    assert_matches_runtime(model, backend, *LENGTHS)
    assert not lstmc.load(model).found
