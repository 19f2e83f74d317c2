import random

import numpy as np
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.ir import TensorType
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.loops.batch import batch
from lstmc.passes.loops.hoist import hoist
from lstmc.passes.loops.merge_products import merge_products
from lstmc.passes.loops.sink import sink
from tests.passes.loop_helpers import applied, build, outline, random_inputs, scans


@pytest.fixture(params=[False, True], ids=["forward", "reverse"])
def loop(request):
    """Makes the module that scans `step(b, x, h, w, r, v) -> (h, *ys)`. With `total`, the first y is summed."""

    def make(step, total=None, dtype="float64"):
        def program(b, xs, h, w, r, v, *start):
            def body(b, carries, x):
                h, *ys = step(b, x[0], carries[0], w, r, v)
                return ([h, b.add(carries[1], ys[0])], ys[1:]) if start else ([h], ys)

            carries, ys = b.scan(body, [h, *start], [xs], reverse=request.param)
            return [*carries, *ys]

        start = {} if total is None else {"start": total}
        return build(program, dtype, xs=("T", "B", 2), h=("B", 3), w=(2, 3), r=(3, 3), v=(3,), **start)

    return make


class TestHoist:
    def test_text_in_text_out(self):
        before = """lir 1
        func @main(%v: float32[3], %h: float32[3]) {
          %last = scan %v, %h {consts=1, carries=1, length=5, reverse=false} : float32[3]
          body(%v: float32[3], %h: float32[3]) {
            %e = exp %v : float32[3]
            %next = mul %h, %e : float32[3]
            return %next
          }
          return y = %last
        }"""
        after = """lir 1
        func @main(%v: float32[3], %h: float32[3]) {
          %e = exp %v : float32[3]
          %last = scan %e, %h {consts=1, carries=1, length=5, reverse=false} : float32[3]
          body(%e: float32[3], %h: float32[3]) {
            %next = mul %h, %e : float32[3]
            return %next
          }
          return y = %last
        }"""
        before, after = (lstmc.parse(text.replace("\n          body", " body")) for text in (before, after))
        assert hoist(before) == after

    def test_chains_move_and_broadcasts_stay(self, loop):
        def step(b, x, h, w, r, v):
            return [b.add(b.matmul(h, b.transpose(b.exp(r))), b.broadcast(b.neg(v), h.shape))]

        assert outline(applied(hoist, loop(step))) == "exp transpose neg scan[matmul broadcast add]"

    def test_out_of_two_loops(self, loop):
        def step(b, x, h, w, r, v):
            return b.scan(lambda b, c, _: ([b.mul(c[0], b.exp(v))], []), [h], length=2)[0]

        assert outline(applied(hoist, loop(step))) == "exp scan[scan[mul]]"

    def test_a_check_stays_because_there_may_be_no_steps(self, loop):
        module = hoist(loop(lambda b, x, h, w, r, v: [b.add(h, b.exp(b.check(b.gt(v, 9), v)))]))
        assert outline(dce(module)) == "lt scan[check exp add]"
        interpret(module, random_inputs(module, T=0))
        with pytest.raises(lstmc.Error):
            interpret(module, random_inputs(module, T=1))


class TestBatch:
    @pytest.mark.parametrize(
        "total",
        [
            lambda b, xw, hr, v: b.add(b.add(xw, hr), v),
            lambda b, xw, hr, v: b.add(b.add(hr, v), xw),
            lambda b, xw, hr, v: b.add(b.add(xw, v), hr),
        ],
    )
    def test_the_bias_goes_with_the_product(self, loop, total):
        module = loop(lambda b, x, h, w, r, v: [b.tanh(total(b, b.matmul(x, w), b.matmul(h, r), v))] * 2)
        assert outline(applied(batch, module)) == "matmul add scan[matmul add tanh]"

    def test_two_biases_are_added_once(self, loop):
        module = loop(lambda b, x, h, w, r, v: [b.add(b.add(b.matmul(x, w), v), b.add(b.matmul(h, r), v))])
        assert outline(applied(batch, module)) == "add matmul add scan[matmul add]"

    def test_a_sum_with_another_reader_is_kept(self, loop):
        def step(b, x, h, w, r, v):
            partial = b.add(b.matmul(x, w), b.matmul(h, r))
            return b.add(partial, v), partial

        assert outline(applied(batch, loop(step))) == "matmul scan[matmul add add]"

    def test_narrow_sums_keep_their_order(self, loop):
        module = loop(lambda b, x, h, w, r, v: [b.add(b.add(b.matmul(x, w), h), v)], dtype="float16")
        assert outline(applied(batch, module, tolerance=0)) == "matmul scan[add add]"

    def test_work_that_feeds_a_product_moves_and_other_work_stays(self, loop):
        module = loop(lambda b, x, h, w, r, v: [b.mul(h, b.tanh(b.matmul(b.exp(x), w))), b.neg(x)])
        assert outline(applied(batch, module)) == "exp matmul scan[tanh mul neg]"

    def test_a_product_of_joined_operands_is_split(self, loop):
        module = loop(lambda b, x, h, w, r, v: [b.add(b.matmul(b.concat([x, h], 1), b.concat([w, r])), v)])
        assert outline(applied(batch, module)) == "concat slice slice matmul add scan[matmul add]"

    def test_an_invariant_part_of_an_operand_is_not_stacked(self, loop):
        def step(b, x, h, w, r, v):
            return [b.add(h, b.matmul(b.concat([x, b.broadcast(v, h.shape)], 1), b.concat([w, r])))]

        module = applied(batch, loop(step))
        assert outline(module).endswith("matmul matmul add scan[add]")
        assert all(node.result.rank < 3 for node in module.walk() if node.op == "broadcast")

    def test_a_checked_lookup_moves_and_still_fails(self):
        def program(b, tokens, table, w, h):
            def step(b, c, x):
                return [b.add(c[0], b.matmul(b.gather(table, b.checked_indices(x[0], 3, "bad token")), w))], []

            return b.scan(step, [h], [tokens])[0]

        module = applied(
            batch, build(program, tokens=TensorType(("T", "B"), "int64"), table=(3, 2), w=(2, 3), h=("B", 3))
        )
        assert outline(module).endswith("check gather matmul scan[add]")
        with pytest.raises(lstmc.Error, match="bad token"):
            interpret(module, random_inputs(module) | {"tokens": np.full((4, 2), 3)})

    def test_products_without_a_shared_matrix_stay(self, loop):
        module = loop(lambda b, x, h, w, r, v: [b.matmul(h, r), b.matmul(b.transpose(x), x)])
        assert applied(batch, module) == dce(module)

    def test_a_product_too_large_to_stack_stays(self):
        def program(b, xs, w, h):
            return b.scan(lambda b, c, x: ([b.mul(c[0], b.matmul(x[0], w))], []), [h], [xs])[0]

        module = build(program, xs=(2**20, 1), w=(1, 2**20), h=(2**20,))
        assert batch(module) == module


class TestSink:
    def test_an_output_projection_runs_after_the_loop(self, loop):
        def step(b, x, h, w, r, v):
            h = b.tanh(b.matmul(h, r))
            return h, b.sigmoid(b.add(b.matmul(h, r), v)), h

        module = applied(sink, loop(step))
        assert outline(module) == "scan[matmul tanh] matmul add sigmoid"
        assert len(scans(module)[0].results) == 2

    def test_a_product_that_a_carry_needs_stays(self, loop):
        module = loop(lambda b, x, h, w, r, v: [b.matmul(h, r)] * 2)
        assert applied(sink, module) == dce(module)

    def test_a_product_that_feeds_a_node_without_a_stacked_form_stays(self, loop):
        module = loop(lambda b, x, h, w, r, v: [b.tanh(h), b.matmul(b.transpose(x), b.matmul(h, r))])
        assert applied(sink, module) == dce(module)

    def test_a_sum_of_products_is_one_product(self, loop):
        def step(b, x, h, w, r, v):
            h = b.tanh(h)
            return h, b.matmul(b.transpose(b.mul(x, 2)), h), h

        module = applied(sink, loop(step, total=(2, 3)))
        assert outline(module) == "scan[tanh] mul reshape reshape transpose matmul add"
        assert [str(result.type) for result in scans(module)[0].results] == ["float64[B, 3]", "float64[T, B, 3]"]

    @pytest.mark.parametrize(
        ("term", "total"),
        [
            (lambda b, x, h: b.transpose(b.matmul(b.transpose(h), x)), (2, 3)),
            (lambda b, x, h: b.matmul(b.tanh(b.transpose(x)), h), (2, 3)),
            (lambda b, x, h: b.sub(b.matmul(b.transpose(x), h), b.reduce_sum(b.exp(h), 0)), (2, 3)),
            (lambda b, x, h: b.reduce_sum(h, 0), (3,)),
            (lambda b, x, h: h, ("B", 3)),
            (
                lambda b, x, h: b.scatter(b.full((4, 3), 0, h.dtype), b.cast(b.index(x, 1, 0), "int64"), h, add=True),
                (4, 3),
            ),
        ],
    )
    def test_sums_leave_the_carry(self, loop, term, total):
        module = applied(sink, loop(lambda b, x, h, w, r, v: (b.tanh(h), term(b, x, h), h), total=total))
        assert scans(module)[0].attrs["carries"] == 1

    def test_a_total_may_be_reshaped_on_its_way(self):
        def program(b, xs, start):
            return b.scan(lambda b, c, x: ([b.reshape(b.add(b.reshape(c[0], (2, 3)), x[0]), (6,))], []), [start], [xs])[
                0
            ]

        assert outline(applied(sink, build(program, xs=("T", 3), start=(6,)))) == "reduce_sum broadcast reshape add"

    @pytest.mark.parametrize(
        ("given", "total", "term", "expected"),
        [
            ("float16", "float32", lambda b, x: x, 300_100),
            ("float16", "float32", lambda b, x: b.neg(b.reduce_sum(x, 0)), -300_100),
            ("float16", "float32", lambda b, x: b.matmul(b.transpose(x), x), 30_010_000),
            ("float16", "float64", lambda b, x: b.cast(b.matmul(b.transpose(x), x), "float32"), 30_010_000),
            ("float32", "float64", lambda b, x: b.mul(x, 2**14 + 1 / 4), 3001 * 1_638_425),
            ("float32", "float32", lambda b, x: b.cast(b.add(x, 0.2), "bfloat16"), 300_100),
            ("bfloat16", "bfloat16", lambda b, x: x, 32_768),
        ],
    )
    def test_a_sum_keeps_the_precision_of_its_carry(self, given, total, term, expected):
        def program(b, xs):
            def step(b, carries, x):
                return [b.add(*carries, b.cast(term(b, *x), total))], []

            return b.scan(step, [b.full((1, 1), 0, total)], [xs])[0]

        module = sink(build(program, given, xs=("T", 1, 1)))
        assert interpret(module, {"xs": np.full((3001, 1, 1), 100.0)})["y0"].item() == expected

    def test_a_y_made_from_xs_alone_leaves(self, loop):
        module = loop(lambda b, x, h, w, r, v: [b.tanh(h), b.neg(b.exp(x)), b.mul(h, b.reduce_max(x))])
        assert outline(applied(sink, module)) == "scan[tanh reduce_max mul] exp neg"

    def test_a_plain_sum_is_not_worth_a_stack(self, loop):
        module = loop(lambda b, x, h, w, r, v: (b.tanh(h), b.reduce_sum(h, 0)), total=(3,))
        assert applied(sink, module) == dce(module)

    @pytest.mark.parametrize("leak", ["old", "new"])
    def test_a_running_total_that_is_read_stays(self, leak):
        def program(b, xs, start):
            def step(b, c, x):
                new = b.add(c[0], b.matmul(b.transpose(x[0]), x[0]))
                return [new], [new if leak == "new" else c[0]]

            carries, ys = b.scan(step, [start], [xs])
            return [*carries, *ys]

        module = build(program, xs=("T", "B", 2), start=(2, 2))
        assert applied(sink, module) == module


class TestMergeProducts:
    def test_one_matrix_for_each_gate(self, loop):
        module = loop(lambda b, x, h, w, r, v: [b.mul(b.matmul(h, r), b.tanh(b.matmul(h, b.exp(r))))])
        assert outline(applied(merge_products, module)) == "exp concat scan[matmul slice slice tanh mul]"

    def test_constant_matrices_are_joined_once(self):
        def program(b, x, y):
            first, second = b.constant(np.arange(6.0).reshape(3, 2)), b.constant(np.ones((3, 4)))
            return [b.matmul(left, right) for left in (x, y) for right in (first, second)]

        module = applied(merge_products, build(program, x=("B", 3), y=(3,)))
        assert outline(module) == "matmul slice slice matmul slice slice"
        assert [node.result.shape for node in module.walk() if node.op == "constant"] == [(3, 6)]

    def test_matrices_that_change_stay_apart(self, loop):
        module = build(lambda b, x, p, q: [b.matmul(x, p), b.matmul(x, q)], x=(2, 3), p=(3, 3), q=(3, 3))
        assert merge_products(module) == module
        module = loop(lambda b, x, h, w, r, v: [b.matmul(h, r), b.matmul(h, b.transpose(h))])
        assert applied(merge_products, module) == dce(module)


@pytest.mark.parametrize("seed", range(60))
def test_random_loops(seed):
    rng = random.Random(seed)

    def program(b, xs, h, total, w, r):
        def step(b, carries, x):
            values = [x[0], carries[0], w]

            def pick():
                return rng.choice(values[-3:] if rng.random() < 0.6 else values)

            makers = [
                lambda: b.add(b.add(pick(), pick()), pick()),
                lambda: b.mul(pick(), pick()),
                lambda: b.tanh(pick()),
                lambda: b.transpose(pick()),
                lambda: b.matmul(pick(), rng.choice([w, r])),
                lambda: b.matmul(b.transpose(pick()), pick()),
                lambda: b.matmul(b.concat([pick(), pick()], 1), b.concat([w, r])),
                lambda: b.broadcast(b.reduce_sum(pick(), 0), (3, 3)),
                lambda: b.flip(pick(), 0),
            ]
            for _ in range(rng.randrange(3, 14)):
                values.append(rng.choice(makers)())
            term = rng.choice(makers)()
            return [b.tanh(pick()), b.add(carries[1], term)], [pick() for _ in range(rng.randrange(3))]

        carries, ys = b.scan(step, [h, total], [xs], reverse=seed % 2 == 1)
        return [*carries, *ys]

    module = dce(build(program, xs=("T", 3, 3), h=(3, 3), total=(3, 3), w=(3, 3), r=(3, 3)))
    for a_pass in (sink, batch, merge_products):
        applied(a_pass, module, tolerance=1e-9)
    applied(lambda module: sink(batch(merge_products(hoist(module)))), module, tolerance=1e-9)
