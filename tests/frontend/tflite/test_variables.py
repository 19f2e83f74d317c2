"""Variables, in each of the ways that a model is called and kept."""

import pickle

import numpy as np
import pytest

import lstmc
from tests.frontend.tflite import models
from tests.frontend.tflite.files import Graph

FEED = {"adds": np.array(True), "x": np.float32([10, 20])}
TOTALS = [[11, 22], [21, 42], [31, 62]]


@pytest.fixture
def path(tmp_path):
    return models.conditional(first=(1, 2)).save(tmp_path)


def totals(caller, count=3, feed=FEED):
    return [caller.run(feed)["y"].tolist() for _ in range(count)]


def test_a_call_starts_afresh_and_a_stream_goes_on_also_from_the_disk_cache(path, tmp_path, monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", str(tmp_path / "cache"))
    for _ in range(2):
        model = lstmc.compile(path)
        assert totals(model) == TOTALS[:1] * 3
        stream = model.stream()
        assert totals(stream) == TOTALS
    stream.reset()
    assert totals(stream, 1) + totals(pickle.loads(pickle.dumps(stream)), 2) == TOTALS


def test_options_and_pickles_keep_the_variables(path):
    module = pickle.loads(pickle.dumps(lstmc.load(path, constants={"adds": True})))
    model = lstmc.compile(module, passes="fold", backend="interpreter")
    assert totals(model.stream(), feed={"x": FEED["x"]}) == TOTALS
    assert model.stream().run_many({"x": np.stack([FEED["x"]] * 3)})["y"].tolist() == TOTALS


def test_passes_keep_the_variables_and_a_file_does_not_drop_them(path, tmp_path):
    module = lstmc.passes.run(lstmc.load(path), "inline,simplify,fold")
    assert totals(lstmc.compile(module, backend="interpreter").stream()) == TOTALS
    for saved in (tmp_path / "a.lir", tmp_path / "a.onnx"):
        with pytest.raises(lstmc.Error, match="has variables"):
            module.save(saved)
        module.stateful.module.save(saved)
        assert totals(lstmc.compile(saved, backend="interpreter").stream(carry=module.stateful.carry)) == TOTALS


def test_each_row_of_a_pool_has_its_own_variables(path):
    pool = lstmc.compile(path, backend="interpreter").pool(2)
    pool.run({name: x[None] for name, x in FEED.items()}, [1])
    assert pool.run({name: np.stack([x, x]) for name, x in FEED.items()})["y"].tolist() == TOTALS[:2]


def test_variables_are_carried_beside_other_state(path):
    stream = lstmc.compile(path, backend="interpreter").stream(carry={"x": "y"})
    stream.run_many({"adds": np.ones(3, bool)})
    assert stream.state["x"].tolist() == [4, 8]


def test_exported_code_keeps_them_unless_told_not_to(path, tmp_path):
    model = lstmc.compile(path, backend="interpreter")
    model.export(tmp_path / "fresh.so", stateful=False)
    model.export(tmp_path / "kept.so")
    assert totals(lstmc.load_library(tmp_path / "fresh.so")) == TOTALS[:1] * 3
    assert totals(lstmc.load_library(tmp_path / "kept.so").stream()) == TOTALS


def test_a_model_with_no_variables_cannot_be_stateful(tmp_path):
    g = Graph()
    model = lstmc.compile(g.returning(g.op("NEG", [g.input((2,))])).save(tmp_path), backend="interpreter")
    with pytest.raises(lstmc.Error, match="this model has none"):
        model.export(tmp_path / "a.o", stateful=True)


def test_the_optimised_module_keeps_the_variables(path):
    model = lstmc.compile(lstmc.compile(path, backend="interpreter").optimized, backend="interpreter")
    assert (totals(model), totals(model.stream())) == (TOTALS[:1] * 3, TOTALS)
