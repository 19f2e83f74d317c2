"""`Model.map`. Its thresholds are set so that each test takes a known route, whatever the machine's speed."""

import io
import itertools
import sys

import numpy as np
import pytest

import lstmc
from lstmc.runtime import mapping
from tests.frontend.onnx.support import model_of, normal

LSTM = model_of(
    "(float[T, 1, 4] x) => (y, top) { y, h = LSTM<hidden_size=8>(x, w, r)  top = ReduceSum<keepdims=0>(y) }",
    w=normal(1, 32, 4),
    r=normal(1, 32, 8),
)


@pytest.fixture(scope="module")
def model():
    return lstmc.compile(LSTM)


@pytest.fixture(params=["loop", "threads", "stacks"])
def route(request, model, monkeypatch):
    monkeypatch.setattr(model._executable, "threads", 2)
    monkeypatch.setattr(mapping, "QUICK_SECONDS", np.inf if request.param == "loop" else 1e-12)
    monkeypatch.setattr(mapping, "STACKING_SECONDS", 1e-12 if request.param == "stacks" else np.inf)
    monkeypatch.setattr(mapping, "SHARED_SECONDS", 1e-12)
    monkeypatch.setattr(mapping, "WINDOW_CALLS", 40)
    monkeypatch.setattr(mapping, "_timed", lambda function, argument: 1)
    return request.param


def feeds(count):
    rng = np.random.default_rng(0)
    return [{"x": rng.normal(size=(n % 5 if n % 7 else n, 1, 4)).astype("f")} for n in range(count)]


def assert_as_run(model, results, given):
    for found, feed in zip(results, given, strict=True):
        expected = model.run(feed)
        assert list(found) == list(expected)
        for name, array in expected.items():
            assert type(found[name]) is np.ndarray
            np.testing.assert_array_equal(found[name], array, strict=True)


def test_each_route_gives_the_bits_of_run_in_order(model, route, monkeypatch):
    stacks, original = [], mapping._run_stacked

    def recorded(*arguments):
        stacks.append(outputs := original(*arguments))
        return outputs

    monkeypatch.setattr(mapping, "_run_stacked", recorded)
    given = [*feeds(100), {"x": [[[1, 2, 3, 4]]]}, *[{"x": np.ones((2, 1, 4))}] * 5]
    assert_as_run(model, model.map(given), given)
    assert (sum(map(bool, stacks)) > 2) == (route == "stacks")
    assert model.map([]) == []


def test_a_generator_may_reuse_its_array(model, route):
    def reusing():
        feed = {"x": np.empty((3, 1, 4), "f")}
        for n in range(60):
            feed["x"][...] = n / 60
            yield feed

    assert_as_run(model, model.map(reusing()), reusing())


def test_the_first_bad_feed_is_named_and_little_more_is_read(model, route):
    good, numbers = feeds(2)[1], itertools.count()
    with pytest.raises(lstmc.Error, match=r"^feed 50: input 'x' has shape \[3\]"):
        model.map(good if n < 50 else {"x": normal(3)} for n in numbers)
    assert next(numbers) <= 50 + mapping.WINDOW_CALLS
    with pytest.raises(lstmc.Error, match="use `run`"):
        model.map(good)


def test_a_window_of_large_feeds_is_short(monkeypatch):
    monkeypatch.setattr(mapping, "WINDOW_BYTES", 100)
    assert len(list(mapping._copies(itertools.repeat({"x": normal(10)})))) == 3


@pytest.mark.parametrize("text", ["y = NonZero(x)", "y = Reshape(x, s)"])
def test_a_model_that_cannot_be_stacked_is_called_for_each_feed(text, route):
    model = lstmc.compile(model_of(f"(float[N] x, int64[2] s) => (y) {{ {text} }}"), backend="interpreter")
    given = [{"x": np.arange(4, dtype="f") * (n % 3), "s": np.array([n % 2 + 1, -1])} for n in range(12)]
    assert_as_run(model, model.map(given), given)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(model, monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(mapping, "QUIET_SECONDS", -1)
    monkeypatch.setenv("TERM", "xterm")
    model.map(feeds(9))
    assert "9/9" in screen.getvalue() if is_terminal else not screen.getvalue()
