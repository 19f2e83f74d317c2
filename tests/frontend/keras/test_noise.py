"""Dropout and noise that a model calls with `training=True` draw as Keras does, from the input `seed`."""

import numpy as np
import pytest

import lstmc
from tests.frontend.keras.support import L, keras, predicted, results

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def loaded(model, folder):
    model.save(folder / "m.keras")
    return lstmc.load(folder / "m.keras")


def test_the_draws_have_the_moments_of_keras_and_follow_the_seed(tmp_path):
    keras.utils.set_random_seed(0)
    x, layers = keras.Input((2, 2)), [L.Dropout(0.3), L.Dropout(0.3), L.Dropout(0.3, (None, 2, 1))]
    layers += [L.SpatialDropout1D(0.3), L.AlphaDropout(0.3), L.GaussianDropout(0.3), L.GaussianNoise(0.5)]
    layers += [keras.Sequential([keras.Input((2, 2)), L.Dropout(0.3)])]
    model = keras.Model(x, [layer(x, training=True) for layer in layers])
    module, ones = loaded(model, tmp_path), np.ones((20_000, 2, 2), "float32")
    assert str(module.inputs["seed"]) == "int64[]"
    first, again, other = (results(module, [ones, np.int64(seed)]) for seed in (5, 5, 6))
    # The covariance shows which elements share a draw, within a layer and between layers.
    ours, theirs = (np.reshape(np.stack(ys, 1), (len(ones), -1)) for ys in (first, predicted(model, [ones])))
    np.testing.assert_allclose(ours.mean(0), theirs.mean(0), atol=0.05)
    np.testing.assert_allclose(np.cov(ours.T), np.cov(theirs.T), atol=0.05)
    assert all(map(np.array_equal, first, again)) and not any(map(np.array_equal, first, other))


@pytest.mark.parametrize(
    ("layer", "words"),
    [(lambda: L.LSTM(2, recurrent_dropout=0.5), "its own dropout"), (L.BatchNormalization, "each batch's statistics")],
)
def test_what_else_training_changes_is_refused(layer, words, tmp_path):
    x = keras.Input((2, 2))
    with pytest.raises(lstmc.Error, match=words):
        loaded(keras.Model(x, layer()(x, training=True)), tmp_path)
