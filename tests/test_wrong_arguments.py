"""Each public function, with each argument in turn replaced by objects of the wrong kind."""

import contextlib
import inspect
import pickle
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import onnx
import pytest
from typing_extensions import TypeAliasType

import lstmc
from lstmc import onnx_backend, ops
from lstmc.ir import Builder, TensorType, Value
from lstmc.support.arguments import explained

X = np.ones((2, 2), "float32")
WRONG = [None, object(), "text", b"b", 1.5, True, [object()], [[1], 2], {1: 2}, {"x": object()}, np.ones(3), {1}, 1j]
# These reach a callback as they are, or in the case of the last, are hints that ONNX lets a backend ignore.
LEAVES = ("operands", "tree", "rest", "outputs_info")


def attempts(function, good):
    """Calls by parameter name. The good one comes first, to show that the others fail for one reason only."""
    parameters = inspect.signature(function).parameters

    def call(arguments):
        by_position = [name for name, p in parameters.items() if p.kind < p.KEYWORD_ONLY and name in arguments]
        if not any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in parameters.values()):
            by_position = []
        result = function(
            *map(arguments.get, by_position), **{k: x for k, x in arguments.items() if k not in by_position}
        )
        with result if isinstance(result, contextlib.ContextDecorator) else contextlib.nullcontext():
            return result

    results = [call(good)]
    for name in (name for name, p in parameters.items() if p.kind is not p.VAR_KEYWORD):
        for wrong in WRONG:
            try:
                results.append(call(good | {name: wrong}))
            except lstmc.Error:
                pass
            except Exception as error:
                pytest.fail(f"{name}={wrong!r} raised {error!r}")
            else:
                # The other values are right for some parameters. A bare object is right only as a flag or as a leaf.
                takes_anything = parameters[name].annotation.startswith("bool") or name in LEAVES
                assert type(wrong) is not object or takes_anything, f"{name} accepts a bare object"
    return results


def required(function, by_name, otherwise):
    parameters = inspect.signature(function).parameters.values()
    return {
        p.name: by_name.get(p.name, otherwise) for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD
    }


@pytest.mark.parametrize("name", [name for name in dir(Builder) if name[0] != "_" and callable(getattr(Builder, name))])
def test_the_builder(name):
    b = Builder()
    integral = name in ("and_", "or_", "xor", "not_", "rem", "shift_left", "shift_right")
    x = b.input("x", TensorType((2, 2), "int32" if integral else "float32"))
    b.input("sizes", TensorType(("text", "x")))  # as sizes, these two are not wrong
    inner = b.detached()
    body = inner.function([inner.neg(inner.input("x", x.type))])
    by_name = {
        **dict.fromkeys(("axis", "first", "source", "start", "position", "before", "axes"), 0),
        **dict.fromkeys(("second", "destination", "size", "stop", "length", "after", "low", "high"), 1),
        **dict.fromkeys(("origin", "message", "name"), "text"),
        **dict.fromkeys(("operands", "results", "parts", "init"), (x,)),
        "shape": (2, 2),
        "dtype": "float64",
        "type": x.type,
        "outputs": {"y": x},
        "op": "neg",
        "function": body,
        "condition": b.lt(x, 0),
        "indices": b.iota(2),
        "node": body.nodes[0],
        "step": lambda b, c, x: (c, x),
    }
    special = {
        "apply": {"operands": x},
        "constant": {"value": 1},
        "full": {"value": 1},
        "reduce": {"op": "reduce_sum"},
        "scan": {"xs": [x]},
        "scan_like": {"loop": b.scan(lambda b, c, x: (c, x), [x], [x])[0][0].producer, "xs": [x]},
        "size_from": {"count": b.reduce_sum(b.iota(2))},
        "split": {"parts": 2},
        "squeeze": {"x": b.expand_dims(x, 0)},
    }
    results = attempts(getattr(b, name), required(getattr(b, name), by_name, x) | special.get(name, {}))
    # What was let through must not fail later, in another place.
    for result in results:
        if isinstance(result, lstmc.ir.Function):
            b.call(result, [x] * len(result.params))
    if name != "input":
        module = b.module({str(index): y for index, y in enumerate([x, *results]) if isinstance(y, Value)})
        assert lstmc.parse(str(module)) == module


@pytest.mark.parametrize("name", sorted({*ops.__all__, *ops.fft.__all__} - {"fft", "random"}))
def test_the_ops(name):
    by_name = {
        **dict.fromkeys(("axis", "axis1", "source", "start", "fill_value"), 0),
        **dict.fromkeys(("axis2", "destination", "stop", "N", "pad_width", "repeats", "shift", "reps"), 1),
        "shape": (2, 2),
        "dtype": "float32",
        "subscripts": "ij",
        "indices": np.zeros((2, 2), int),
        "indices_or_sections": 2,
        "arrays": [X, X],
        "tup": [X, X],
        "step": lambda carry, x: (carry, x),
    }
    by_name |= {"k": 1, "starts": (0, 0), "sizes": (1, 1), "predicate": True, "cond": lambda x: False}
    by_name |= dict.fromkeys(("if_true", "if_false", "body"), lambda *operands: operands)
    by_name |= dict.fromkeys(("kernel_size", "normalized_shape", "num_classes"), 2)
    by_name |= {"input": np.ones((2, 4)), "n_fft": 4} if name == "stft" else {}
    by_name |= {"input": np.ones((3, 4, 2)), "n_fft": 4} if name == "istft" else {}
    if name.endswith(("1d", "2d")):
        by_name |= dict.fromkeys(("input", "weight"), np.ones((2,) * (2 + int(name[-2])), "float32"))
    function = getattr(ops.fft if name in ops.fft.__all__ else ops, name)
    integral = "bitwise" in name or "shift" in name or name == "invert"
    good = required(function, by_name, X.astype("int8") if integral else X) | ({"xs": X} if name == "scan" else {})
    attempts(function, good)
    with pytest.raises(lstmc.Error, match="keyword argument 'bogus'"):
        function(bogus=1)


@pytest.mark.parametrize("name", ops.random.__all__)
def test_the_random_ops(name):
    function = getattr(ops.random, name)
    attempts(function, required(function, {"key": ops.random.key(0), "seed": 1, "data": 1}, X))


def other_calls():
    module, inputs, layer = lstmc.trace(lambda x: x * 2, X), {"x": X}, lstmc.nn.RNN(2, 2, 2, dropout=0.5)
    model, params = lstmc.compile(module, backend="interpreter"), layer.init()
    lstmc.nn.save("w.npz", params)
    node = onnx.helper.make_node("Tanh", ["x"], ["y"])
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, X.shape) for name in "xy")
    proto = onnx.helper.make_model(onnx.helper.make_graph([node], "graph", [x], [y]))
    return {
        "Builder": (Builder, {}),
        "TensorType.of": (TensorType.of, {"array": X}),
        "compile": (lstmc.compile, {"source": module, "backend": "interpreter"}),
        "load": (lstmc.load, {"source": module}),
        "parse": (lstmc.parse, {"text": str(module)}),
        "verify": (lstmc.verify, {"module": module, "passes": "dce"}),
        "jit": (lstmc.jit, {"f": ops.sum}),
        "checkpoint": (lstmc.checkpoint, {"f": ops.sum}),
        "custom_vjp": (lstmc.custom_vjp, {"f": ops.sum}),
        "tree_map": (lstmc.tree_map, {"f": lambda *leaves: leaves, "tree": [X]}),
        "grad": (lstmc.grad, {"f": ops.sum}),
        "rewrite": (lstmc.ir.rewrite, {"module": module, "rule": lambda b, node, operands: None}),
        "gradient": (lstmc.passes.gradient, {"module": module}),
        "mixed_precision": (lstmc.passes.mixed_precision, {"module": module}),
        "passes.run": (lstmc.passes.run, {"module": module, "passes": "dce"}),
        "register": (lstmc.passes.register, {"name": "mine"}),
        "assert_equivalent": (lstmc.testing.assert_equivalent, {"before": module, "after": module}),
        "unrolled_lstm": (lstmc.workloads.unrolled_lstm, {"iterations": 1}),
        "Module.save": (module.save, {"path": "model.lir"}),
        "Model.dump": (model.dump, {}),
        "Model.stream": (model.stream, {"carry": {}}),
        "Model.pool": (model.pool, {"size": 2, "carry": {}}),
        "Pool.run": ((pool := model.pool(1, carry={})).run, {"inputs": {"x": X[None]}}),
        "Pool.reset": (pool.reset, {}),
        "Pool.get_state": (pool.get_state, {}),
        "Pool.set_state": (pool.set_state, {"state": {}}),
        "Stream.run_many": (model.stream(carry={}).run_many, {"inputs": {"x": X[None]}}),
        "Model.profile": (model.profile, {"inputs": inputs, "seconds": 0}),
        **{kind: (getattr(lstmc.nn, kind), {"input_size": 2, "hidden_size": 2}) for kind in ("LSTM", "GRU", "RNN")},
        "init": (layer.init, {}),
        "layer": (layer, {"params": params, "x": X, "training": True, "seed": 0}),
        "export_weights": (layer.export_weights, {"params": params}),
        "import_weights": (layer.import_weights, {"w": layer.export_weights(params)}),
        "nn.save": (lstmc.nn.save, {"path": "other.npz", "params": params}),
        "nn.load": (lstmc.nn.load, {"path": "w.npz", "nonlinearity": "tanh"}),
        "run_node": (onnx_backend.run_node, {"node": node, "inputs": [X], "backend": "interpreter"}),
        "prepare": (onnx_backend.prepare, {"model": proto, "backend": "interpreter"}),
    }


def test_the_other_public_functions(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    calls = other_calls()
    for function, good in calls.values():
        attempts(function, good)
        with pytest.raises(lstmc.Error, match="bogus"):
            function(**good, bogus=1)
    for name, option in [("prepare", "constants"), ("prepare", "shapes"), ("run_node", "opset_version")]:
        function, good = calls[name]
        with pytest.raises(lstmc.Error, match=option):
            function(**good, **{option: 1.5})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, x: b.transpose(X.tolist()), "'x' of transpose has the wrong type: list is not .* Value"),
        (lambda b, x: b.stack([x, 1]), "'parts' of stack .*: item 1 of list is not an instance of Value"),
        (lambda b, x: b.add(x), "add cannot be called .* missing a required argument: 'y'"),
        (lambda b, x: b.scan(lambda c, x: 0, [x], length=1), "'step' of scan .* expected 3 but 2 argument"),
        (lambda b, x: ops.scan(lambda x: x, 0, X), "'step' of scan .* expected 2 but 1 argument"),
        (lambda b, x: lstmc.nn.LSTM(2, 2, layers=2), r"LSTM cannot .* 'layers' \(did you mean 'num_layers'\?\)"),
        (lambda b, x: lstmc.passes.mixed_precision(b.module({"y": b.neg(x)}), policy=lambda: 0), "'policy' of mixed"),
        (lambda b, x: lstmc.nn.GRU(2), "GRU cannot .* missing a required argument: 'hidden_size'"),
    ],
)
def test_the_message_gives_the_cause_and_is_still_a_type_error(call, message):
    b = Builder()
    with pytest.raises(lstmc.Error, match=message) as caught:
        call(b, b.input("x", TensorType((2, 2))))
    assert isinstance(caught.value, TypeError)


def test_a_fault_that_is_not_in_the_arguments_is_left_alone(monkeypatch):
    def faulty(*_: int):
        raise TypeError("a fault")

    b = Builder()
    x = b.input("x", TensorType(("T", 2)))
    monkeypatch.setattr(Builder, "_infer", faulty)
    for call in (
        lambda: b.scan(faulty, [x], length="T", reverse=0),
        lambda: b.slice(x, np.int64(0), "T-1", 1),
        lambda: b.mul(x, np.float32(2)),
        lambda: b.reshape(x, np.array([1, 2])),
        lambda: lstmc.grad(faulty)(X),
        lambda: explained(faulty)("a user's annotations are not enforced"),
    ):
        with pytest.raises(TypeError, match=r"^a fault$"):
            call()


def test_a_type_alias_is_checked_as_what_it_stands_for(monkeypatch):
    item = TypeVar("item")
    items = TypeAliasType("Items", Sequence[item] | None, type_params=(item,))
    monkeypatch.setattr(lstmc.ir.types, "Array", TypeAliasType("Either", items[int] | np.ndarray))
    with pytest.raises(lstmc.Error, match=r"list is none of .*ndarray"):
        TensorType.of(["text"])


def test_what_the_facades_publish_pickles_as_itself():
    for facade in (lstmc, lstmc.ir, lstmc.nn, lstmc.passes, lstmc.workloads):
        for thing in filter(callable, (getattr(facade, name) for name in facade.__all__)):
            assert pickle.loads(pickle.dumps(thing)) is thing
