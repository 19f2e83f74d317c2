import dataclasses
import pickle

import numpy as np
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.ir import Builder, TensorType, rewrite
from lstmc.ir.building.verifier import verify_module
from lstmc.ir.sizes import Sizes
from lstmc.support.limits import MAX_NESTING


def chain(length, op="tanh"):
    b = Builder()
    x = b.input("x", TensorType(("T",)))
    for _ in range(length):
        x = b.apply(op, x)
    return b.module({"y": x})


@pytest.mark.parametrize(
    ("build", "mention"),
    [
        (lambda b, x: b.add(x, b.transpose(x)), "do not broadcast"),
        (lambda b, x: b.add(x, b.cast(x, "float16")), "element types differ"),
        (lambda b, x: b.tanh(b.cast(x, "int32")), "it takes float16"),
        (lambda b, x: b.mul(b.cast(x, "int32"), 0.5), "fraction"),
        (lambda b, x: b.add(b.cast(x, "uint8"), 300), "300"),
        (lambda b, x: b.select(x, x, x), "bool"),
        (lambda b, x: b.matmul(x, x), "inner sizes 3 and 2"),
        (lambda b, x: b.reshape(x, (5,)), "number of elements"),
        (lambda b, x: b.transpose(x, (0, 0)), "permutation"),
        (lambda b, x: b.broadcast(x, (4, 3)), "stretch"),
        (lambda b, x: b.slice(x, 1, 2, 2), "elements 2 to 3"),
        (lambda b, x: b.slice(x, 2, 0, 1), "axis 2 is out of range"),
        (lambda b, x: b.split(x, 1, 2), "does not split"),
        (lambda b, x: b.window(x, 0, 3), "shorter"),
        (lambda b, x: b.concat([x, b.transpose(x)]), "shapes differ"),
        (lambda b, x: b.concat([]), "nothing to join"),
        (lambda b, x: b.gather(x, x), "int64"),
        (lambda b, x: b.apply("tanh", x, axis=0), "no attributes"),
        (lambda b, x: b.apply("tanhh", x), "did you mean 'tanh'"),
        (lambda b, x: b.apply("neg", np.ones(3)), "builder.constant"),
        (lambda b, x: b.apply("dim", size=2**70), "fit an int64"),
        (lambda b, x: b.constant(["a"]), "not supported"),
        (lambda b, x: Builder().neg(x), "another function"),
        (lambda b, x: b.input("x", x.type), "two inputs are named 'x'"),
        (lambda b, x: b.iota(lstmc.ir.shapes.dims.symbol("N")), "no input has an axis of size N"),
        (lambda b, x: b.scan(lambda b, h, _: (h, []), [x]), "needs a length"),
        (lambda b, x: b.scan(lambda b, h, row: (row, []), [x], [x]), "carry 0 starts as"),
        (lambda b, x: b.scan(lambda b, h, _: ([], []), [], [x, b.transpose(x)]), "leading axis of 2"),
        (lambda b, x: b.broadcast(x, (2**40, 2, 3)), "limit of 16 GiB"),
        (lambda b, x: b.expand_dims(x, *range(15)), "limit is 16"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(build, mention):
    b = Builder()
    x = b.input("x", TensorType((2, 3)))
    with pytest.raises(lstmc.Error, match=mention):
        b.module({"y": build(b, x)})


def test_an_error_gives_the_origin_the_op_and_the_operands():
    b = Builder()
    x = b.input("x", TensorType((2, 3)))
    with pytest.raises(lstmc.Error, match=r"^layer 1: matmul\(float32\[2, 3\], float32\[2, 3\]\): "), b.at("layer 1"):
        b.matmul(x, x)


def test_use_unifies_sizes_in_nodes_that_were_built_before():
    b = Builder()
    x, y = b.input("x", TensorType(("A",))), b.input("y", TensorType(("B",)))
    module = b.module({"early": b.tanh(y), "sum": b.add(x, y)})
    assert {*module.inputs.values(), *module.outputs.values()} == {TensorType(("A",))}


def test_the_builder_of_a_pass_does_not_unify():
    b = Builder(Sizes())
    with pytest.raises(lstmc.Error, match="do not broadcast"):
        b.add(b.input("x", TensorType(("A",))), b.input("y", TensorType(("B",))))


def test_a_body_captures_tensors_and_copies_scalars():
    b = Builder()
    x, w, two = b.input("x", TensorType(("T", 2))), b.input("w", TensorType((2,))), b.constant(2, "float32")
    _, (y,) = b.scan(lambda b, _, row: ([], [b.mul(b.add(*row, w), two)]), [], [x])
    assert y.producer.operands == (w, x)
    assert interpret(b.module({"y": y}), {"x": [[1, 2]], "w": [10, 20]})["y"].tolist() == [[22, 44]]


def test_a_constant_cannot_change_later():
    array = np.ones(3)
    constant = Builder().constant(array).constant
    array[0] = 5
    assert constant.tolist() == [1, 1, 1]
    assert not constant.flags.writeable


def test_the_nesting_limit():
    b = Builder()
    function = b.detached().function([])
    with pytest.raises(lstmc.Error, match=f"limit of {MAX_NESTING}"):
        for _ in range(MAX_NESTING + 1):
            caller = b.detached()
            function = caller.function(caller.call(function, []))


def test_the_node_limit(monkeypatch):
    monkeypatch.setattr("lstmc.ir.emitting.scope.MAX_NODES", 10)
    assert len(chain(10).main.nodes) == 10
    with pytest.raises(lstmc.Error, match="limit of 10"):
        chain(11)


def test_equality_is_by_structure_and_by_bits():
    def constant(value):
        b = Builder()
        return b.module({"y": b.constant(value)})

    assert len({chain(2), chain(2), chain(3), chain(2, "neg")}) == 3
    assert constant(np.nan) == constant(np.nan)
    assert constant(0.0) != constant(-0.0)
    assert constant(0.0) != constant(0)


def test_nothing_recurses_along_a_long_chain():
    module = chain(5001, "neg")
    verify_module(module)
    assert pickle.loads(pickle.dumps(module)) == rewrite(module, lambda *_: None) == lstmc.parse(str(module))
    assert interpret(module, {"x": [1]})["y"] == -1


@pytest.mark.parametrize(
    ("damage", "mention"),
    [
        (lambda main: {"nodes": main.nodes[::-1]}, "not defined before it"),
        (lambda main: {"nodes": main.nodes * 2}, "belongs to another node"),
        (lambda main: {"nodes": main.nodes[:1]}, "does not define"),
        (lambda main: {"results": main.results * 2}, "distinct name"),
    ],
)
def test_the_verifier_finds_a_graph_that_was_made_around_the_builder(damage, mention):
    module = chain(2)
    with pytest.raises(lstmc.Error, match=mention):
        verify_module(dataclasses.replace(module, main=dataclasses.replace(module.main, **damage(module.main))))


def test_the_verifier_finds_a_wrong_type():
    module = chain(1)
    object.__setattr__(module.main.results[0], "type", TensorType((3,)))
    with pytest.raises(lstmc.Error, match="claims to give"):
        verify_module(module)


@pytest.mark.parametrize(
    ("rule", "mention"),
    [
        (lambda b, node, operands: b.cast(*operands, "float16"), "types must stay the same"),
        (lambda b, node, operands: b.neg(*node.operands), "operands that the rule is given"),
        (lambda b, node, operands: 3, "must return values or None"),
    ],
)
def test_a_faulty_rewrite_rule_is_explained(rule, mention):
    with pytest.raises(lstmc.Error, match=mention):
        rewrite(chain(1), rule)


@pytest.mark.parametrize(
    ("misuse", "mention"),
    [
        (lambda b, x: b.reshape(x, 8), "a shape is a sequence"),
        (lambda b, x: b.transpose(x, "ab"), "an axis is an integer"),
        (lambda b, x: b.window(x, 1, 2, 0), "stride must be at least 1"),
        (lambda b, x: b.scan(lambda b, carries, rows: (*carries, *rows), [x], [x]), "returns two lists"),
        (lambda b, x: rewrite(b.module({"y": x}), "tanh"), "a rule is a function"),
    ],
)
def test_misuse_is_explained(misuse, mention):
    b = Builder()
    with pytest.raises(lstmc.Error, match=mention):
        misuse(b, b.input("x", TensorType(("T", 4))))


def test_sizes_may_be_text_and_axes_numpy_integers():
    b = Builder()
    x = b.input("x", TensorType(("T", 4)))
    _, rest = b.split(x, 0, [1, "T-1"])
    module = b.module({"n": b.dim("T+1"), "y": b.reduce_sum(b.slice_range(rest, 0, None, "T-2"), np.int64(0))})
    outputs = interpret(module, {"x": np.ones((5, 4))})
    assert outputs["n"] == 6 and outputs["y"].tolist() == [3] * 4


def test_the_size_of_a_slice_of_a_slice_stays_short():
    b = Builder()
    x = b.input("x", TensorType(("T",)))
    for _ in range(12):
        x = b.slice_range(x, 0, 1, -1)
    assert x.shape == ("max(T-24, 0)",) and not b.sizes.constraints
    for step in (2, 1, 1, 3, 1, 2):
        x = b.slice_range(x, 0, 1, -1, step)
    module = b.module({"y": x})
    for length in (0, 25, 33, 200):
        expected = np.arange(length)[12:-12][1:-1:2][2:-2][1:-1:3][1:-1][1:-1:2]
        assert interpret(module, {"x": np.arange(float(length))})["y"].tolist() == expected.tolist()


def test_a_size_that_a_node_fixes_leaves_its_own_attributes():
    b = Builder()
    x, _ = b.input("x", TensorType((2, 2))), b.input("like", TensorType(("N",)))
    module = b.module({"y": b.reshape(x, ("N",))})
    assert module.inputs["like"].shape == module.main.nodes[0].attrs["shape"] == (4,)
