"""Models that Keras saves give what Keras computes."""

import io

import h5py
import numpy as np
import pytest

import lstmc
from tests.cases import Case, case_names
from tests.frontend.keras import models
from tests.frontend.keras.support import L, assert_close, keras, predicted, randomised, results, rewrite, sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.mark.parametrize("name", case_names("files", "keras_versions", "keras_layers"))
def test_case(name):
    case = Case(name)
    try:
        module = lstmc.load(case.folder / case.settings["file"])
    except lstmc.Error:
        if case.settings.get("may_refuse"):
            return
        raise
    inputs, draws = case.arrays("inputs"), case.settings.get("mean_of", 1)
    # Each row of a batch has draws of its own.
    arrays = [np.concatenate([inputs[key]] * draws) for key in sorted(inputs)] + [np.int64(1)] * (draws > 1)
    for backend in ("llvm", "interpreter") if name.startswith("keras_") else ("llvm",):
        found = [np.mean(np.split(y, draws), 0) if draws > 1 else y for y in results(module, arrays, backend)]
        case.assert_matches({f"y{index}": y for index, y in enumerate(found)})


@pytest.mark.parametrize("build", models.MODELS)
def test_both_formats_match_keras(build, tmp_path):
    model = randomised(build())
    for layer in model.layers:
        if isinstance(layer, L.Normalization):
            layer.finalize_state()
    arrays = sample(model)
    expected = predicted(model, arrays)
    for name in ("model.keras", "model.h5"):
        model.save(tmp_path / name)
        assert_close(results(lstmc.load(tmp_path / name), arrays), expected)


def saved(folder, *layers, name="model.keras"):
    model = randomised(keras.Sequential(layers))
    model.save(folder / name)
    return model, folder / name


def test_names_order_and_symbols(tmp_path):
    source, target = keras.Input((None, 2), name="source"), keras.Input((None,), dtype="int32", name="answer")
    _, *state = L.LSTM(3, return_state=True)(source)
    outputs = L.LSTM(3, return_state=True, name="decoder")(L.Embedding(9, 2)(target), initial_state=state)
    keras.Model([source, target], outputs).save(tmp_path / "model.keras")
    module = lstmc.load(tmp_path / "model.keras")
    assert [f"{n} {t}" for n, t in module.inputs.items()] == ["source float32[B, T, 2]", "answer int32[B, T2]"]
    assert list(module.output_names) == ["decoder", "decoder_1", "decoder_2"]
    with pytest.raises(lstmc.Error, match="outside its 9 rows"):
        results(module, [np.ones((1, 2, 2)), np.array([[9]])])


def test_a_model_of_fixed_length_streams_once_its_length_is_a_symbol(tmp_path):
    layers = L.Masking(), L.GRU(4, return_sequences=True), L.Conv1D(3, 3, padding="causal")
    model, path = saved(tmp_path, keras.Input((9, 2), name="x"), *layers, L.TimeDistributed(L.Dense(1), name="y"))
    (x,) = sample(model, batch=2)
    x[0, 3:5] = 0
    stream = lstmc.compile(path, shapes={"x": (2, "T", 2)}).stream(along="T")
    blocks = [stream.run({"x": block})["y"] for block in np.split(x, [1, 4], 1)]
    assert_close([np.concatenate(blocks, 1)], predicted(model, [x]))


def test_a_stateful_layer_has_its_state_as_inputs_and_outputs(tmp_path):
    model, path = saved(tmp_path, keras.Input((3, 2), 2, name="x"), L.LSTM(4, stateful=True, name="rnn"))
    stream = lstmc.compile(path).stream(carry={f"rnn_state{i}": f"rnn_state{i}_next" for i in range(2)})
    (x,) = sample(model, batch=2)
    for _ in range(3):
        assert_close([stream.run({"x": x})["rnn"]], predicted(model, [x]))


@keras.saving.register_keras_serializable()
def steeper(x):
    return keras.ops.clip(0.2 * x + 0.5, 0, 1)


def test_keras_2_has_a_steeper_hard_sigmoid_and_passes_masks_through_wrappers(tmp_path):
    def layers(gate):
        return L.Bidirectional(L.LSTM(3, recurrent_activation=gate, return_sequences=True)), L.GRU(2)

    _, path = saved(tmp_path, keras.Input((None, 2)), L.Masking(), *layers("hard_sigmoid"), name="model.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["keras_version"] = np.bytes_("2.2.4-tf")
    x = keras.Input((None, 2))
    pair, last = layers(steeper)
    older = randomised(keras.Model(x, last(pair(L.Masking()(x)), mask=keras.ops.any(keras.ops.not_equal(x, 0), -1))))
    arrays = sample(older)
    assert_close(results(lstmc.load(path), arrays), predicted(older, arrays))


def test_the_wiring_of_keras_2(tmp_path):
    x, h = keras.Input((None, 2), name="x"), keras.Input((3,), name="h")
    model = randomised(keras.Model([x, h], L.GRU(3, name="rnn")(x, initial_state=h)))
    model.save(path := tmp_path / "model.keras")
    nodes = [[["x", 0, 0, {}], ["h", 0, 0, {}]]]
    rewrite(path, "config.json", lambda saved: saved["config"]["layers"][2].update(inbound_nodes=nodes))
    rewrite(path, "metadata.json", lambda saved: saved.update(keras_version="2.15.0"))
    arrays = sample(model)
    assert_close(results(lstmc.load(path), arrays), predicted(model, arrays))


@pytest.mark.parametrize("separator", ["/", "\\"], ids=["posix", "windows"])
def test_keras_2_13_counts_a_layer_with_weights_twice(separator, tmp_path):
    inner = keras.Sequential([L.Dense(2), L.Dense(2)])
    wrappers = L.TimeDistributed(L.Activation("tanh")), L.TimeDistributed(L.Dense(2))
    model, path = saved(tmp_path, keras.Input((3, 2)), L.Dense(2), L.Dense(2), inner, *wrappers, L.Dense(2))

    def as_then(content):
        def move(name, item):
            if isinstance(item, h5py.Dataset):
                owner, _, index = name.replace("dense_2", "dense_4").replace("dense_1", "dense_2").partition("/vars/")
                owner = owner.replace("layers", "_layer_checkpoint_dependencies").replace("/", separator)
                older[f"{owner}/vars/{index}"] = item[()]

        with h5py.File(io.BytesIO(content)) as newer, h5py.File(written := io.BytesIO(), "w") as older:
            newer.visititems(move)
        return written.getvalue()

    rewrite(path, "model.weights.h5", as_then)
    rewrite(path, "metadata.json", lambda saved: saved.update(keras_version="2.13.1"))
    arrays = sample(model)
    assert_close(results(lstmc.load(path), arrays), predicted(model, arrays))
