"""The version that saved a file decides its meaning, and nesting or freezing does not change it.

A file of an older version is made by relabelling one. `.ci/keras` checks the same rules with real releases.
"""

import h5py
import numpy as np
import pytest

import lstmc
from tests.frontend.keras.support import L, assert_close, keras, predicted, randomised, results, rewrite, sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def sequence(name=None):
    return keras.Input((None, 3), name=name)


def loaded(model, path, version=None):
    model.save(path)
    if version and path.suffix == ".keras":
        rewrite(path, "metadata.json", lambda saved: saved.update(keras_version=version))
    elif version:
        with h5py.File(path, "r+") as file:
            file.attrs["keras_version"] = version
    return lstmc.load(path)


def assert_matches_keras(model, path):
    arrays = sample(randomised(model))
    assert_close(results(loaded(model, path), arrays), predicted(model, arrays))


def named_mask(x):
    return L.GRU(3, return_sequences=True)(x, mask=keras.ops.not_equal(x[..., 0], 0))


@pytest.mark.parametrize(
    ("step", "keeping", "dropping"),
    [
        (lambda x: L.LSTM(3, return_sequences=True)(L.Masking()(x)), "3.15.1", "3.16.0"),
        (lambda x: L.Concatenate()([L.Masking()(x), L.Masking()(x)]), "3.4.0", "3.3.3"),
        (lambda x: L.Dense(3, dtype="mixed_float16")(L.Masking()(x)), "3.14.0", "3.13.2"),
        (lambda x: keras.Sequential([sequence(), L.Dense(3, dtype="float64")])(L.Masking()(x)), "3.4.1", "3.5.0"),
        (named_mask, "3.11.0", "3.10.0"),
    ],
)
def test_whether_a_mask_is_passed_on(step, keeping, dropping, tmp_path):
    y = step(x := sequence())
    model = randomised(keras.Model(x, [y, L.GlobalAveragePooling1D(dtype=y.dtype)(y)]))
    (array,) = sample(model)
    for version, counted in ((keeping, array.any(-1, keepdims=True)), (dropping, True)):
        steps, pooled = results(loaded(model, tmp_path / "m.keras", version), [array])
        assert_close([pooled], [steps.mean(1, where=counted)])


@pytest.mark.parametrize("version", ["3.0.5", "3.5.0"])
def test_a_cast_that_changes_nothing_keeps_the_mask_of_a_nested_input(version, tmp_path):
    inner = keras.Model(x := sequence(), L.Dense(3)(keras.ops.cast(x, "float32")))
    y = inner(L.Masking()(x := sequence()))
    model = randomised(keras.Model(x, [y, L.GlobalAveragePooling1D()(y)]))
    (array,) = sample(model)
    steps, pooled = results(loaded(model, tmp_path / "m.keras", version), [array])
    assert_close([pooled], [steps.mean(1, where=array.any(-1, keepdims=True))])


@pytest.mark.parametrize(("version", "keeps"), [("2.2.4", True), ("2.4.0", False), ("2.5.0", True)])
def test_the_mask_at_an_early_relu(version, keeps, tmp_path):
    model = keras.Sequential([sequence(), L.Masking(), L.ReLU(), L.GlobalAveragePooling1D()])
    (x,) = sample(model)
    expected = np.maximum(x, 0).mean(1, where=x.any(-1, keepdims=True) | (not keeps))
    assert_close(results(loaded(model, tmp_path / "m.h5", version), [x]), [expected])


@pytest.mark.parametrize(
    ("layer", "version", "words"),
    [
        (lambda: L.Dense(2, "gelu"), "2.2.4-tf", "'gelu' is a custom function"),
        (lambda: L.RNN([L.GRUCell(2), L.LSTMCell(2)]), "2.2.4", "early versions of Keras disagree"),
    ],
)
def test_old_forms_that_are_refused(layer, version, words, tmp_path):
    with pytest.raises(lstmc.Error, match=words):
        loaded(keras.Sequential([sequence(), L.Masking(), layer()]), tmp_path / "m.h5", version)


def difference():
    """A model whose inputs are not in the order of their names."""
    z, a = sequence("z"), sequence("a")
    return keras.Model([z, a], L.GRU(2)(z) - L.GRU(2)(a), name="inner")


def test_a_dict_with_masks(tmp_path):
    x, y = sequence(), sequence()
    z, a = L.Masking()(x), L.Masking()(y)
    assert_matches_keras(keras.Model([x, y], difference()({"z": z, "a": a})), tmp_path / "m.keras")
    with pytest.raises(lstmc.Error, match="gives its input another mask"):
        loaded(keras.Model([x, y], [difference()({"z": z, "a": a}), L.GRU(2)(z)]), tmp_path / "m.keras")


def test_a_nested_model_that_is_given_a_mask(tmp_path):
    x = sequence()
    y = keras.Sequential([L.GRU(2)])(L.Dropout(0.5)(x), mask=keras.ops.not_equal(x[..., 0], 0))
    assert_matches_keras(keras.Model(x, y), tmp_path / "m.keras")


def test_a_recorded_mask_is_told_from_another(tmp_path):
    def model(source):
        masked, ops = L.Masking()(x), keras.ops
        y = keras.Sequential([L.GRU(2)])(masked, mask=ops.any(ops.not_equal(source, 0), -1))
        return keras.Model(x, [y, L.GRU(2)(masked)])

    x = sequence()
    loaded(model(x), tmp_path / "m.keras", "3.12.0")
    with pytest.raises(lstmc.Error, match="gives its input another mask"):
        loaded(model(x[..., :1]), tmp_path / "m.keras", "3.12.0")


def test_a_dict_in_other_versions(tmp_path):
    x, y, z, a = map(sequence, "xyza")
    inner = keras.Model([z, a], L.Subtract(name="minus")([z, a]), name="inner")
    model, path = keras.Model([x, y], inner({"z": x, "a": y})), tmp_path / "m.keras"
    first, second = sample(model)
    assert_close(results(loaded(model, path, "3.5.0"), [first, second]), [second - first])

    def as_keras_2(saved):
        entry = saved["config"]["layers"][-1]
        entry["inbound_nodes"] = [{"z": ["x", 0, 0, {}], "a": ["y", 0, 0, {}]}]
        entry["config"]["layers"][-1]["inbound_nodes"] = [[["z", 0, 0, {}], ["a", 0, 0, {}]]]

    rewrite(path, "config.json", as_keras_2)
    rewrite(path, "metadata.json", lambda saved: saved.update(keras_version="2.15.0"))
    assert_close(results(lstmc.load(path), [first, second]), [first - second])


def test_a_nested_model_converts_its_input(tmp_path):
    counts = keras.Input((None, 1), dtype="int32")
    x = sequence()
    assert_matches_keras(keras.Model(x, keras.Model(counts, counts * 0.5)(x[..., 0] * 3)), tmp_path / "m.keras")


def test_freezing_that_the_description_does_not_record(tmp_path):
    layers = [L.GRU(3, return_sequences=True), L.GRU(3, return_sequences=True), L.Dense(3), L.Dense(3)]
    model = keras.Sequential([sequence(), keras.Sequential(layers)])
    layers[0].cell.trainable = layers[2].kernel.trainable = False
    assert_matches_keras(model, tmp_path / "m.h5")


def test_frozen_halves_of_one_name(tmp_path):
    pairs = [L.Bidirectional(L.GRU(3, return_sequences=True, name="half"), "sum") for _ in range(2)]
    model = keras.Sequential([sequence(), keras.Sequential(pairs)])
    pairs[0].backward_layer.cell.trainable = False
    assert_matches_keras(model, tmp_path / "m.h5")


def test_a_frozen_layer_that_was_renamed(tmp_path):
    layers = [L.Dense(3, trainable=False), L.BatchNormalization(), L.Dense(3)]
    model = keras.Sequential([sequence(), keras.Sequential(layers)])
    layers[0].name = "renamed"
    assert_matches_keras(model, tmp_path / "m.h5")


def test_the_types_of_operations(tmp_path):
    x, ops = keras.Input((None,), 4, dtype="int32"), keras.ops
    flags = ops.not_equal(x, 0)
    outputs = [flags * 3, ops.sum(flags, axis=1), ops.logical_and(x, x - 1), x * np.float32([0.5]), x / 2]
    outputs.append(ops.broadcast_to(x[:, 0, None], (4, 2)))
    assert_matches_keras(keras.Model(x, outputs), tmp_path / "m.keras")


def test_a_cast_to_a_narrow_float_is_computed_in_float32(tmp_path):
    model = keras.Model(x := sequence(), keras.ops.cast(x, "float16"))
    assert_close(results(loaded(model, tmp_path / "m.keras"), arrays := sample(model)), arrays)


def test_the_long_check_runs(tmp_path):
    from tests.frontend.keras import graphs, oracle  # only once Keras's backend is chosen

    graphs.write(1, folder := tmp_path / "model")
    verdicts = [oracle.verdict(folder / name, folder / "expected.npz", "interpreter") for name in graphs.FORMATS]
    assert verdicts == ["right", "right"]


def test_attention_ignores_a_named_query_mask(tmp_path):
    x = sequence()
    model = keras.Model(x, L.MultiHeadAttention(1, 2)(x, x, query_mask=keras.ops.greater(x[..., 0], 0)))
    assert_matches_keras(model, tmp_path / "m.keras")
    older, current = (results(loaded(model, tmp_path / "m.keras", v), sample(model)) for v in ("3.7.0", "3.8.0"))
    assert not np.allclose(older[0], current[0], atol=1e-3)


def test_a_query_with_no_valid_key_takes_the_mean_however_large_its_scores(tmp_path):
    x = sequence()
    model = randomised(keras.Model(x, L.MultiHeadAttention(1, 2)(x, x, attention_mask=L.Dot(2)([x, x]) > 1e9)))
    (y,) = results(loaded(model, tmp_path / "m.keras", "3.7.0"), [100 * array for array in sample(model)])
    np.testing.assert_allclose(y, np.broadcast_to(y[:, :1], y.shape), atol=1e-4)


def test_attention_that_takes_the_mask_from_a_layer_beside_it(tmp_path):
    masked = L.Masking()(x := sequence())
    model = keras.Model(x, [L.MultiHeadAttention(1, 2)(masked, masked), L.GRU(2)(masked)])
    loaded(model, tmp_path / "m.keras", "3.7.0")
    with pytest.raises(lstmc.Error, match="removes the mask from its input"):
        loaded(model, tmp_path / "m.keras", "3.8.0")


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_layers_that_nested_models_share(name, tmp_path):
    cell, dense = L.RNN(L.LSTMCell(3), return_sequences=True), L.Dense(3)
    inner = keras.Model(x := sequence(), L.RNN(L.LSTMCell(3), return_sequences=True)(dense(cell(x))))
    middle = keras.Model(x := sequence(), L.Dense(3)(dense(inner(cell(x)))))
    assert_matches_keras(keras.Model(x := sequence(), L.Dense(3)(middle(dense(x)))), tmp_path / name)


def test_a_shared_layer_is_not_taken_for_another_of_its_name(tmp_path):
    shared = L.Dense(3, name="dense")
    parts = [keras.Sequential([sequence(), layer]) for layer in (L.Dense(3, name="dense"), shared, shared)]
    with pytest.raises(lstmc.Error, match="a name of its own for each layer"):
        loaded(keras.Sequential([sequence(), *parts]), tmp_path / "m.keras")


def test_a_layer_that_a_sequential_model_lists_twice(tmp_path):
    """Keras describes it once. Only a later layer of its class, by its number among the weights, shows the repeat."""
    twice = L.Dense(3)
    with pytest.raises(lstmc.Error, match="lists one layer twice"):
        loaded(keras.Sequential([sequence(), twice, twice, L.Dense(3)]), tmp_path / "m.keras")
    module = loaded(model := keras.Sequential([sequence(), twice, twice]), tmp_path / "m.keras")
    arrays = sample(model)
    assert_close(results(module, arrays), predicted(keras.models.load_model(tmp_path / "m.keras"), arrays))


def test_calls_that_early_keras_3_numbers_across_models(tmp_path):
    """Keras 3.0.5 writes these numbers if another model has called the layer before. It reads them wrongly itself."""
    shared, x = L.Dense(3), sequence()
    model = keras.Model(x, [L.Dense(3, name="head")(shared(x)), shared(x * 2)])
    loaded(model, path := tmp_path / "m.keras", "3.0.5")

    def renumber(saved):
        (head,) = (layer for layer in saved["config"]["layers"] if layer["name"] == "head")
        head["inbound_nodes"][0]["args"][0]["config"]["keras_history"][1] += 1

    rewrite(path, "config.json", renumber)
    with pytest.raises(lstmc.Error, match=r"calls are confused.*Keras 3\.2 or later"):
        lstmc.load(path)
