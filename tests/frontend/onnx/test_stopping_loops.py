"""Generated loops that may stop early, against ONNX Runtime. Each is right, or refused for the one reason allowed."""

import itertools

import numpy as np
import pytest

import lstmc
from tests.frontend.onnx.support import model_of, runtime_outputs

# Each gives `row`, and some read past the end of x in a step that is never reached.
READS = {
    "by_iteration": "row = Gather(x, i)",
    "ahead": "row = Gather(x, after)",
    "in_a_branch": """inside = Less(after, t)
        row = If(inside) <then_branch = a () => (p) { p = Gather(x, after) },
            else_branch = b () => (q) { q = Neg(sum) }>""",
    "in_a_loop_that_stops": """row = Loop(three, yes, start) <body = inner (int64 j, bool on, float[2] old)
        => (bool more, float[2] new) {
            at = Add(i, j) part = Gather(x, at) new = Add(old, part) peak = ReduceMax<keepdims=0>(new)
            more = Less(peak, half)
        }>""",
}
# The trip count, and how `go` follows from `small`.
STOPS = {
    "for": ("t", "go = Identity(small)"),
    "while": ("forever", "bound = Constant<value_int=5>() within = Less(after, bound) go = And(within, small)"),
    "break": (
        "t",
        "go = If(small) <then_branch = c () => (r) { r = Identity(yes) }, else_branch = d () => (s) { s = Not(yes) }>",
    ),
}
# How `longer` follows from the carried list, and what the model makes of the loop's `list` and `rows`.
RESULTS = {
    "nothing": ("longer = SequenceInsert(items, next)", "y = Identity(total)"),
    "scan_output": ("longer = Identity(items)", "y = Identity(rows)"),
    "its_shape": ("longer = Identity(items)", "y = Size(rows)"),
    "appended": ("longer = SequenceInsert(items, next)", "y = ConcatFromSequence<axis=0, new_axis=1>(list)"),
    "its_length": ("longer = SequenceInsert(items, next)", "y = SequenceLength(list)"),
    "both_ends": (
        "a1 = SequenceInsert(items, next, zero) a2 = SequenceInsert(a1, row, zero) longer = SequenceInsert(a2, sum)",
        "y = ConcatFromSequence<axis=0>(list)",
    ),
    "by_an_inner_loop": (
        """longer = Loop(three, yes, items) <body = fill (int64 n, bool c0, seq(float[2]) before)
            => (bool c0, seq(float[2]) behind) {
                f = Cast<to=1>(n) v = Add(next, f) ahead = SequenceInsert(before, v, zero)
                behind = SequenceInsert(ahead, v)
            }>""",
        "y = ConcatFromSequence<axis=0>(list)",
    ),
}
CALLS = [
    {"x": np.full((steps, 2), size, np.float32) + np.float32(0.01) * np.arange(steps, dtype="f")[:, None], "flag": flag}
    for steps, size, flag in [(6, 0.1, True), (4, 0.6, True), (4, 0.6, False), (2, 0.6, True), (1, 2, True)]
]


def generated(read, stop, result):
    (trips, go), (grow, use) = STOPS[stop], RESULTS[result]
    return model_of(f"""(float[T, 2] x, bool flag) => (total, count, y)
        <bool yes = {{1}}, int64 zero = {{0}}, int64 one = {{1}}, int64 three = {{3}}, float[2] start = {{0, 0}},
         float limit = {{1}}, float half = {{0.15}}, int64 forever = {{9223372036854775807}}> {{
        shape = Shape(x) t = Gather(shape, zero) first = SequenceConstruct(start)
        total, count, list, rows = Loop({trips}, flag, start, zero, first) <body = step
            (int64 i, bool going, float[2] sum, int64 k, seq(float[2]) items)
            => (bool go, float[2] next, int64 after, seq(float[2]) longer, float[2] copy) {{
            after = Add(k, one) {READS[read]}
            next = Add(sum, row) copy = Neg(next) top = ReduceMax<keepdims=0>(next) small = Less(top, limit)
            {go} {grow}
        }}>
        {use}
    }}""")


@pytest.mark.parametrize(("read", "stop"), list(itertools.product(READS, STOPS)))
def test_a_loop_gives_what_onnx_runtime_gives(read, stop, backend):
    # Native code takes longer to make, so it gets the plain result and one other, in turn.
    turn = list(itertools.product(READS, STOPS)).index((read, stop))
    results = RESULTS if backend == "interpreter" else ["nothing", list(RESULTS)[1 + turn % (len(RESULTS) - 1)]]
    for result in results:
        proto = generated(read, stop, result)
        model = lstmc.compile(proto, backend=backend, threads=1)
        for call in CALLS:
            inputs = {name: np.asarray(x) for name, x in call.items()}
            try:
                expected = runtime_outputs(proto, inputs)
            except Exception as error:
                assert "out of data bounds" in str(error)
                with pytest.raises(lstmc.Error, match="index is out of range"):
                    model.run(inputs)
                continue
            for found, right in zip(model.run(inputs).values(), expected, strict=True):
                np.testing.assert_allclose(found, right, rtol=1e-5, strict=True, err_msg=f"{result} {call}")
