"""ONNX models that are compiled for the calls that they get."""

import pickle

import numpy as np
import onnx
import pytest

import lstmc
import lstmc.onnxruntime
from lstmc.compiler import compilation, onnx_source, specializing
from tests.frontend.onnx.support import model_of, normal, runtime_outputs

RESHAPE = model_of("(float[N] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }")
SQUEEZE = model_of("(float[B, T] x) => (y) { y = Squeeze(x) }")
ENDLESS = model_of(
    """(int64 n) => (y) <bool yes = {1}> { y = Loop("", yes) <body = step (int64 i, bool go) => (bool on, int64 out) {
    out = Mul(i, i)  on = Less(out, n) }> }"""
)


@pytest.fixture
def compiled(monkeypatch):
    """Lists the source and the settings of each program that is made."""
    made, original = [], compilation._compiled

    def counted(options, source, settings, only_called):
        program = original(options, source, settings, only_called)
        made.append((source, settings))
        return program

    monkeypatch.setattr(compilation, "_compiled", counted)
    return made


def assert_follows_runtime(proto, model, *feeds):
    for feed in feeds:
        (expected,) = runtime_outputs(proto, {name: np.asarray(x) for name, x in feed.items()})
        np.testing.assert_allclose(model.run(feed)["y"], expected, rtol=1e-5, atol=1e-6, strict=True)


def test_each_value_of_a_setting_is_compiled_once(backend, compiled):
    model, shape = lstmc.compile(RESHAPE, backend=backend), np.array([2, -1])
    assert_follows_runtime(RESHAPE, model, {"x": normal(6), "s": shape}, {"x": normal(8), "s": [2, -1]})
    shape[0] = 3
    assert_follows_runtime(RESHAPE, model, {"x": normal(6), "s": shape}, {"x": normal(4), "s": np.array([2, -1])})
    assert len(compiled) == 2


def test_only_a_few_are_kept(compiled, monkeypatch):
    monkeypatch.setattr(specializing, "KEPT", 2)
    model = lstmc.compile(RESHAPE, backend="interpreter")
    assert_follows_runtime(RESHAPE, model, *({"x": normal(6), "s": [n, -1]} for n in (1, 2, 3, 2, 1)))
    assert [settings.constants["s"][0] for _, settings in compiled] == [1, 2, 3, 1]


def test_a_size_of_one_is_fixed_and_the_others_stay_free(backend, compiled):
    model = lstmc.compile(SQUEEZE, backend=backend)
    assert_follows_runtime(SQUEEZE, model, *({"x": normal(*s)} for s in [(2, 3), (1, 3), (1, 9), (4, 2), (1, 1)]))
    assert [source.shapes for source, _ in compiled] == [{}, {"x": (1, "T")}, {"x": (1, 1)}]


def test_only_the_sizes_that_must_be_known_are_fixed(compiled):
    proto = model_of('(float[B, 1, T] x) => (y) <float[3] by = {1, 1, 1.3}> { y = Resize(x, "", by) }')
    model = lstmc.compile(proto, backend="interpreter")
    assert_follows_runtime(proto, model, *({"x": normal(*s)} for s in [(2, 1, 7), (3, 1, 7), (2, 1, 9)]))
    assert [source.shapes["x"] for source, _ in compiled] == [("B", 1, 7), ("B", 1, 9)]


def test_a_size_of_one_broadcasts_unless_the_file_names_both_alike():
    feed, text = {"a": normal(1, 2), "b": normal(3, 2)}, "(float[A, 2] a, float[B, 2] b) => (y) { y = Add(a, b) }"
    model = lstmc.compile(model_of(text), backend="interpreter")
    assert_follows_runtime(model_of(text), model, feed)
    with pytest.raises(lstmc.Error, match=r"input 'b' has shape \[3, 2\]"):
        model.run(feed | {"a": normal(2, 2)})
    with pytest.raises(lstmc.Error, match=r"input 'b' has shape \[3, 2\]"):
        lstmc.compile(model_of(text.replace("[B", "[A")), backend="interpreter").run(feed)


def test_a_call_that_the_file_rules_out_compiles_nothing(compiled):
    model = lstmc.compile(RESHAPE)
    for feed, cause in ({"x": normal(6)}, "missing input 's'"), ({"x": normal(2, 3), "s": [3, 2]}, "has shape"):
        with pytest.raises(lstmc.Error, match=cause):
            model.run(feed)
    assert not compiled


def test_a_loop_with_no_bound_gets_more_room_up_to_a_limit(compiled, monkeypatch):
    monkeypatch.setattr(specializing, "MOST_STEPS", 2**14)
    model = lstmc.compile(ENDLESS)
    assert_follows_runtime(ENDLESS, model, *({"n": np.array(n**2)} for n in (3, 255, 256, 3, 2000)))
    with pytest.raises(lstmc.Error, match=r"not stopped after max_steps=16384.*pass a larger max_steps"):
        model.run({"n": 2**40})
    assert len(compiled) == 1
    assert [kept.steps for kept in model._executable._kept] == [2048]


def test_what_needs_one_program_names_the_option(tmp_path):
    model = lstmc.compile(RESHAPE)
    assert (str(model.inputs["s"]), str(model.outputs["y"])) == ("int64[2]", "float32[A, B]")
    for use in model.dump, lambda: model.export(tmp_path / "m.o"), lambda: model.stream(along="N"):
        with pytest.raises(lstmc.Error, match="--constant s=VALUE"):
            use()
    with pytest.raises(lstmc.Error, match="max_steps=N"):
        lstmc.compile(ENDLESS).module  # noqa: B018
    assert "wait for a call" in repr(lstmc.compile(model_of("(float[] x) => (y) { y = Abs(x) }")))


def test_later_changes_to_the_file_and_the_constants_do_not_reach_it(tmp_path):
    proto, w = model_of("(float[B, 2] x, float[2] w) => (y) { z = Mul(x, w)  y = Squeeze(z) }"), np.ones(2, "f")
    onnx.save(proto, tmp_path / "m.onnx")
    model = lstmc.compile(tmp_path / "m.onnx", constants={"w": w}, backend="interpreter")
    (tmp_path / "m.onnx").unlink()
    w[:] = 0
    assert model.run({"x": [[1, 2]]})["y"].tolist() == [1, 2]


def test_a_pickled_copy_specialises_too():
    copy = pickle.dumps(lstmc.compile(SQUEEZE, backend="interpreter"))
    compilation._by_identity.clear()
    assert_follows_runtime(SQUEEZE, pickle.loads(copy), {"x": normal(1, 3)})


@pytest.mark.parametrize("load", [lstmc.compile, lstmc.onnxruntime.InferenceSession])
def test_external_data_that_has_changed_is_refused_until_it_is_back(load, tmp_path):
    proto = model_of("(float[B, 2] x) => (y) { z = Mul(x, w)  y = Squeeze(z) }", w=np.array([3, 4], "f"))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    model, data = load(tmp_path / "m.onnx"), (tmp_path / "w").read_bytes()

    def run(rows):
        feed = {"x": np.ones((rows, 2), "f")}
        return (model.run(feed)["y"] if load is lstmc.compile else model.run(None, feed)[0]).tolist()

    for change in lambda path: path.write_bytes(bytes(8)), lambda path: path.unlink():
        change(tmp_path / "w")
        assert run(2) == [[3, 4], [3, 4]]
        with pytest.raises(lstmc.Error, match="has changed or gone since it was loaded"):
            run(1)
    (tmp_path / "w").write_bytes(data)
    assert run(1) == [3, 4]


def test_a_large_file_is_kept_open_and_not_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_source, "MOST_HELD_BYTES", 0)
    onnx.save(RESHAPE, path := tmp_path / "model.onnx")
    model = lstmc.compile(path)
    assert not isinstance(model._executable.source.content, bytes)
    path.rename(moved := tmp_path / "moved.onnx")
    for twin in model, compilation.unpickle(b"another process", model.__reduce__()[1][2]):
        assert_follows_runtime(RESHAPE, twin, {"x": normal(6), "s": [2, 3]})
    for content in SQUEEZE.SerializeToString(), b"":
        moved.write_bytes(content)
        with pytest.raises(lstmc.Error, match=r"its file .*model\.onnx' has changed"):
            model.run({"x": normal(6), "s": [3, 2]})


def test_the_disk_cache_holds_the_weights_once(tmp_path, monkeypatch):
    monkeypatch.setenv("LSTMC_CACHE", str(tmp_path))
    proto = model_of("(float[1, 256] x) => (y) { y = MatMul(x, w) }", w=(w := normal(256, 256)))
    first, second = lstmc.compile(proto), lstmc.compile(proto)
    assert w.nbytes < max(path.stat().st_size for path in tmp_path.iterdir()) < 1.2 * w.nbytes
    assert second.module == first.module


@pytest.mark.parametrize("use", ["y = Squeeze(n)", "s = Squeeze(n)  y = Shape(s)", "s = Squeeze(n)  y = Gather(x, s)"])
def test_a_squeeze_follows_a_size_from_data(use, backend, compiled):
    proto = model_of(f"(float[N] x) => (y) {{ n = NonZero(x)  {use} }}")
    hits = [1, 0, 2], [0, 0, 3], [0, 0, 0], [4], [], [1, 1, 1], [0, 5]
    assert_follows_runtime(proto, lstmc.compile(proto, backend=backend), *({"x": np.float32(x)} for x in hits))
    assert len(compiled) == 2


def test_a_squeeze_is_read_with_the_only_rank_that_fits():
    proto = model_of(
        """(float[N] x) => (y) <int64[1] first = {0}> {
        n = NonZero(x)  s = Squeeze(n)  u = Unsqueeze(s, first)  y = Concat<axis=0>(u, first) }"""
    )
    model = lstmc.compile(proto, backend="interpreter")
    assert_follows_runtime(proto, model, {"x": np.float32([0, 0, 3])})
    with pytest.raises(lstmc.Error, match="whether axis 1 has one element"):
        model.run({"x": np.float32([1, 0, 3])})


def test_a_squeeze_whose_rank_changes_from_step_to_step_is_refused():
    proto = model_of(
        """(float[T, 2] x) => (y) { y = Scan<num_scan_inputs=1, body = step (row) => (out) {
        n = NonZero(row)  s = Squeeze(n)  out = ReduceSum<keepdims=0>(s) }>(x) }"""
    )
    with pytest.raises(lstmc.Error, match="whether axis 1 has one element; give it axes"):
        lstmc.compile(proto, backend="interpreter").run({"x": np.float32([[1, 1], [0, 1]])})


UNTIL = """(int64 n, int64 given) => (y) <bool yes = {1}, int64 vast = {1000000000}> {
    y = Loop(%s, yes) <body = step (int64 i, bool go) => (bool on, int64 out) { out = Mul(i, i)  on = Less(out, n) }>
}"""


@pytest.mark.parametrize("trips", ["given", "vast"])
def test_a_vast_trip_count_is_no_bound(trips, backend, compiled):
    proto = model_of(UNTIL % trips)
    model, calls = lstmc.compile(proto, backend=backend), [(50, 5), (50, 2**63 - 1), (10**5, 2**31 - 1), (10**5, 300)]
    assert_follows_runtime(proto, model, *({"n": np.array(n), "given": np.array(given)} for n, given in calls))
    assert len(compiled) == (2 if trips == "given" else 1)
