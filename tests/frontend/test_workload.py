import numpy as np
import pytest

import lstmc
from lstmc.workloads import unrolled_lstm


def reference(values, steps, weights_of):
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    h = c = np.zeros(values["data"].shape)
    for step in range(steps):
        i2h, h2h = (f"{side}_{weights_of(step)}" for side in ("i2h", "h2h"))
        gates = values[f"data{step or ''}"] @ values[f"{i2h}_weight"].T + values[f"{i2h}_bias"]
        i, f, g, o = np.split(gates + h @ values[f"{h2h}_weight"].T + values[f"{h2h}_bias"], 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
    return h


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("as_constants", [False, True])
@pytest.mark.parametrize(("steps", "hidden", "batch"), [(1, 1, 1), (5, 3, 1), (9, 33, 2)])
def test_it_computes_an_lstm(backend, shared, as_constants, steps, hidden, batch):
    module, params = unrolled_lstm(steps, hidden, batch=batch, shared_weights=shared)
    rng = np.random.default_rng(0)
    values = {name: rng.uniform(-0.5, 0.5, tensor.shape) for name, tensor in module.inputs.items()}
    constants = {name: values[name] for name in params if as_constants}
    model = lstmc.compile(module, constants=constants, backend=backend)
    found = model.run({name: values[name] for name in model.inputs})["output"]
    np.testing.assert_allclose(found, reference(values, steps, lambda step: 0 if shared else step), atol=2e-6)


def test_names_and_structure():
    module, params = unrolled_lstm(2, 3, batch="B", dtype="float64")
    weights = [f"{side}_{step}_{part}" for step in "01" for side in ("i2h", "h2h") for part in ("weight", "bias")]
    assert list(params) == weights
    assert list(module.inputs) == ["data", *weights[:4], "data1", *weights[4:]]
    assert module.outputs == {"output": lstmc.TensorType(("B", 3), "float64")}
    assert all(lstmc.TensorType.of(params[name]) == module.inputs[name] for name in weights)
    assert [node.body.name for node in module.main.nodes if node.op == "call"] == ["cell", "cell"]
    assert list(unrolled_lstm(4, shared_weights=True)[1]) == weights[:4]


def test_weights_are_seeded_xavier_and_biases_zero():
    params = unrolled_lstm(1, 40, seed=3)[1]
    assert np.abs(params["i2h_0_weight"]).max() == pytest.approx(np.sqrt(6 / 200), rel=1e-2)
    assert not params["i2h_0_bias"].any()
    assert np.array_equal(params["h2h_0_weight"], unrolled_lstm(1, 40, seed=3)[1]["h2h_0_weight"])
    assert not np.array_equal(params["h2h_0_weight"], unrolled_lstm(1, 40, seed=4)[1]["h2h_0_weight"])


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        ({"iterations": 0}, "iterations"),
        ({"iterations": 2.5}, "iterations"),
        ({"iterations": 10**9}, "limit"),
        ({"hidden": -1}, "hidden"),
        ({"hidden": 10**7}, "limit"),
        ({"hidden": 4096, "iterations": 1000}, "limit"),
        ({"batch": None}, "batch"),
        ({"seed": -1}, "seed"),
        ({"dtype": "int32"}, "float32"),
    ],
)
def test_bad_options_are_refused(options, mention):
    with pytest.raises(lstmc.Error, match=mention):
        unrolled_lstm(**options)
