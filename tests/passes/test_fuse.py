import random

import pytest

import lstmc
from lstmc.ir import Kind
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.fusion.fuse import fuse
from lstmc.passes.fusion.groups import MAX_OPS, MAX_PORTS
from tests.passes.loop_helpers import applied, build, outline


def fused(program, **shapes):
    module = applied(fuse, dce(build(program, **shapes)), tolerance=0)
    for node in module.walk():
        if node.op == "fused":
            assert_is_one_kernel(node.body)
    return module


def assert_is_one_kernel(body):
    working = [node for node in body.nodes if not (node.op == "constant" and node.result.rank == 0)]
    anchors = [node for node in working if node.op.kind is not Kind.ELEMENTWISE]
    assert 1 < len(working) <= MAX_OPS and len(body.params) + len(body.results) <= MAX_PORTS
    assert len({result.shape for result in body.results}) == 1
    if anchors:
        (anchor,), (result,) = anchors, body.results
        if anchor.op == "matmul":
            assert set(anchor.operands) <= set(body.params)
            assert {node.result.shape for node in working} == {result.shape}
        else:
            assert anchor.op.kind is Kind.REDUCTION and result is anchor.result


def test_text_in_text_out():
    before = """lir 1
    func @main(%x: float32[B, 4], %y: float32[4]) {
      %two = constant {value=2.0} : float32[]
      %a = mul %x, %two : float32[B, 4]
      %b = add %a, %y : float32[B, 4]
      return out = %b
    }"""
    after = """lir 1
    func @main(%x: float32[B, 4], %y: float32[4]) {
      %b = fused %x, %y : float32[B, 4] body(%x: float32[B, 4], %y: float32[4]) {
        %two = constant {value=2.0} : float32[]
        %a = mul %x, %two : float32[B, 4]
        %b = add %a, %y : float32[B, 4]
        return %b
      }
      return out = %b
    }"""
    assert fuse(lstmc.parse(before)) == lstmc.parse(after) == fuse(lstmc.parse(after))


def test_a_gated_cell_is_one_product_and_one_map():
    def program(b, xw, r, h, c):
        def step(b, state, x):
            i, f, g, o = b.split(b.add(b.matmul(state[0], r), x[0]), 1, 4)
            c = b.add(b.mul(b.sigmoid(f), state[1]), b.mul(b.sigmoid(i), b.tanh(g)))
            h = b.mul(b.sigmoid(o), b.tanh(c))
            return [h, c], [h]

        return b.scan(step, [h, c], [xw])[1]

    assert outline(fused(program, xw=("T", "B", 12), r=(3, 12), h=("B", 3), c=("B", 3))) == (
        "scan[fused[matmul add] slice slice slice slice fused[sigmoid mul sigmoid tanh mul add sigmoid tanh mul]]"
    )


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda b, p, v: b.relu(b.add(p, v)), "fused[matmul add le select]"),
        (lambda b, p, v: b.mul(b.tanh(b.add(p, v)), 2), "fused[matmul add] fused[tanh mul]"),
        (lambda b, p, v: [b.add(p, v), p], "matmul add"),
        (lambda b, p, v: b.mul(b.add(p, v), b.sigmoid(p)), "matmul fused[add sigmoid mul]"),
        (lambda b, p, v: b.add(p, b.broadcast(v, (5, 2, 4))), "matmul broadcast add"),
    ],
)
def test_epilogues(after, expected):
    assert outline(fused(lambda b, x, w, v: after(b, b.matmul(x, w), v), x=(2, 3), w=(3, 4), v=(4,))) == expected


def test_the_later_of_two_products_takes_their_sum():
    module = fused(lambda b, x, w, r: b.add(b.matmul(x, w), b.matmul(x, r)), x=(2, 3), w=(3, 4), r=(3, 4))
    assert outline(module) == "matmul fused[matmul add]"


def test_a_deviation_is_recomputed_and_not_stored():
    def program(b, x, mean):
        deviation = b.sub(x, mean)
        return b.div(deviation, b.sqrt(b.add(b.reduce_sum(b.mul(deviation, deviation), 1, keepdims=True), 1)))

    expected = "fused[sub mul reduce_sum] reshape fused[add sqrt] fused[sub div]"
    assert outline(fused(program, x=("B", 5), mean=("B", 1))) == expected


@pytest.mark.parametrize(("small", "expected"), [("neg", "fused[neg mul]"), ("exp", "exp mul")])
def test_only_cheap_work_is_repeated_for_each_element(small, expected):
    assert outline(fused(lambda b, x, v: b.mul(x, b.apply(small, v)), x=(6, 4), v=(4,))) == expected


def test_no_group_surrounds_a_node_outside_it():
    def program(b, x):
        first = b.tanh(b.neg(x))
        return b.exp(b.add(first, b.transpose(first)))

    assert outline(fused(program, x=(3, 3))) == "fused[neg tanh] transpose fused[add exp]"


def test_a_late_consumer_joins_its_producer():
    def program(b, x, w):
        h = b.tanh(x)
        return b.matmul(h, w), b.neg(h)

    assert outline(fused(program, x=(2, 3), w=(3, 3))) == "fused[tanh neg] matmul"


def test_maps_that_read_one_value_join():
    assert outline(fused(lambda b, x, y: [b.tanh(x), b.exp(x), b.neg(y)], x=(3,), y=(3,))) == "fused[tanh exp] neg"


def test_readers_of_a_carry_run_before_its_next_value():
    def program(b, h, w):
        return b.scan(lambda b, c, _: ([b.tanh(c[0])], [b.matmul(b.transpose(c[0]), w)]), [h], length=3)[1]

    assert outline(fused(program, h=(3, 2), w=(3, 3))) == "scan[transpose matmul tanh]"


def test_groups_are_bounded():
    def program(b, *xs):
        total = xs[0]
        for index in range(300):
            total = b.add(total, xs[index % len(xs) if index < 100 else 0])
        return total

    assert len(fused(program, **{f"x{i}": (2,) for i in range(50)}).main.nodes) <= 8


def test_a_group_has_the_origin_of_its_product():
    def program(b, x, w):
        with b.at("dense"):
            product = b.matmul(x, w)
        return b.neg(product)

    assert [node.origin for node in fused(program, x=(2, 3), w=(3, 3)).main.nodes] == ["dense"]


@pytest.mark.parametrize("seed", range(80))
def test_random_graphs(seed):
    rng = random.Random(seed)

    def program(b, *inputs):
        values = list(inputs)
        for _ in range(rng.randrange(5, 60)):
            x, y = rng.choice(values[-5:]), rng.choice(values)
            square = b.broadcast(x, (3, 3))
            makers = [
                *[lambda x, y, _: b.apply(rng.choice(["add", "sub", "maximum"]), x, y)] * 4,
                lambda x, y, _: b.apply(rng.choice(["tanh", "neg"]), x),
                lambda x, y, _: b.mul(b.relu(x), 0.5),
                lambda x, y, square: b.matmul(square, inputs[0]),
                lambda x, y, square: b.reduce_sum(square, 0),
                lambda x, y, square: b.transpose(square),
            ]
            values.append(rng.choice(makers)(x, y, square))
        return [values[-1], *rng.sample(values, 3)]

    fused(program, x=(3, 3), v=(3,), u=(3, 1), s=())
