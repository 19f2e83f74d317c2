import numpy as np
import pytest
import soundfile

import lstmc
from lstmc import ops
from lstmc.ir.types import FLOAT16, FLOAT32, INT8
from lstmc.workbench.compress import formats as compress_formats
from lstmc.workbench.compress.compress import compression
from lstmc.workbench.compress.formats import Matrix
from lstmc.workbench.compress.search import Search
from tests.cases import Case
from tests.layers import random_floats

A, B, C = (random_floats(64, 64, seed=seed) / 8 for seed in range(3))
X = random_floats(4, 64, seed=9)
DENSE = lstmc.trace(lambda x: x @ A, lstmc.TensorType(("M", 64)))


def types_of(found):
    return [choice.dtype for choice in found.choices]


def frames_of(path):
    samples, _ = soundfile.read(path, dtype="float32")
    return np.lib.stride_tricks.sliding_window_view(samples, 576)[::512, None]


def error_of(module, original, inputs):
    found, expected = (lstmc.compile(each).run(inputs) for each in (module, original))
    return max(np.abs(found[name] - expected[name]).max() for name in expected)


@pytest.mark.parametrize(("name", "shapes", "atol"), [("silero", {"input": (1, 576)}, 0.1), ("dtln_1", None, 0.1)])
def test_a_pretrained_stream_stays_within_its_budget_in_under_half_its_size(name, shapes, atol, tmp_path, capsys):
    case = Case(f"models/{name}")
    module, carry = lstmc.load(case.model, **case.options, shapes=shapes), case.settings["carry"]
    module.save(tmp_path / "large.lir")
    lstmc.compress(module, case.arrays("stream_inputs"), atol=atol, carry=carry).save(tmp_path / "small.lir")
    small, large = (sum(path.stat().st_size for path in tmp_path.glob(f"{stem}.*")) for stem in ("small", "large"))
    assert small < 0.45 * large
    printed = capsys.readouterr().out
    assert " int8 " in printed
    assert " int16 " in printed

    model = lstmc.compile(tmp_path / "small.lir")
    assert (model.inputs, model.outputs) == (module.inputs, module.outputs)
    outputs = model.stream(carry=carry).run_many(case.arrays("stream_inputs"))
    for output, expected in case.arrays("stream_expected").items():
        np.testing.assert_allclose(outputs[output], expected, rtol=0, atol=atol)
    if name == "silero":  # whose case holds a minute of speech that the samples do not
        other = {"input": frames_of(case.folder / "speech.wav")}
        found, exact = (x.stream(carry=carry).run_many(other)["output"] for x in (model, lstmc.compile(module)))
        np.testing.assert_allclose(found, exact, rtol=0, atol=atol)
    # No kernel widens the weights ahead of their product.
    types = {str(node.operands[1].dtype) for node in model.optimized.walk() if node.op == "matmul"}
    assert types - {"float16"} == {"int8", "int16"}


def test_each_product_gets_the_quickest_type_that_its_error_allows():
    module = lstmc.trace(lambda x: (x @ A, 30 * (x @ B), 1000 * (x @ C)), X)
    found = compression(module, {"x": X}, atol=0.1, carry=None)
    assert types_of(found) == ["int8", "int16", "float32"]
    assert [choice.bytes for choice in found.choices] == [64 * 64 + 4 * 64, 2 * 64 * 64 + 4 * 64, 4 * 64 * 64]
    assert (found.bytes_before, found.bytes) == (3 * A.nbytes, sum(choice.bytes for choice in found.choices))
    assert found.error == pytest.approx(error_of(found.module, module, {"x": X}))
    assert found.error == pytest.approx(max(choice.error for choice in found.choices), rel=0.01)


def test_a_matrix_too_small_for_integers_gets_float16():
    assert types_of(compression(lstmc.trace(lambda x: x @ A[:, :8], X), {"x": X}, atol=0.1, carry=None)) == ["float16"]


def test_half_of_the_budget_is_kept_for_other_data():
    error = compression(DENSE, {"x": X}, atol=1, carry=None).error
    chosen = [types_of(compression(DENSE, {"x": X}, atol=factor * error, carry=None)) for factor in (2.1, 1.9)]
    assert chosen == [["int8"], ["int16"]]


def test_the_worst_of_several_samples_decides():
    assert types_of(compression(DENSE, [{"x": X}], atol=0.1, carry=None)) == ["int8"]
    assert types_of(compression(DENSE, [{"x": X}, {"x": 30 * X[:1]}], atol=0.1, carry=None)) == ["int16"]


def test_errors_build_up_over_a_stream_and_carried_outputs_do_not_count():
    def step(x, total):
        return {"y": total / 1e3 + x @ A, "next": total + 1e3 * (x @ A)}

    module, frames = lstmc.trace(step, X, X), np.tile(X, (30, 1, 1))
    for count, dtype in ((1, "int8"), (30, "int16")):
        found = compression(module, {"x": frames[:count], "total": X}, atol=0.1, carry={"total": "next"})
        assert types_of(found) == [dtype]


def test_a_budget_that_nothing_meets_gives_the_module_back_and_says_so(capsys):
    assert lstmc.compress(DENSE, {"x": X}, atol=1e-7) is DENSE
    assert "unchanged: no quicker one stays within half of atol 1e-07" in capsys.readouterr().out


def test_the_finished_model_is_measured_too(monkeypatch):
    build = compress_formats.Formats.module
    monkeypatch.setattr(compress_formats.Formats, "module", lambda self, types: build(self, [INT8]))
    assert compression(DENSE, {"x": X}, atol=0.005, carry=None).module is DENSE


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x @ x.T, "no product has constant weights"),
        (lambda x: x[:, :8] @ (A[:8] * 1e6), "no product has constant weights that a quicker type suits"),
        (lambda x: x @ A + ops.take(A, (x[:, 0] > 0).astype("int32"), 0), "also used outside products"),
    ],
    ids=["no weights", "beyond float16", "tied to a table"],
)
def test_a_model_that_cannot_shrink_is_unchanged(function, reason):
    found = compression(module := lstmc.trace(function, X), {"x": X}, atol=1e9, carry=None)
    assert found.module is module
    assert reason in str(found)


def test_weights_that_products_share_are_stored_once_and_those_of_a_loop_count():
    def network(x):
        return ops.scan(lambda h, row: (ops.tanh(h @ B + row), None), ops.tanh(x[0] @ A) @ A, x)[0]

    found = compression(module := lstmc.trace(network, X), {"x": X}, atol=0.2, carry=None)
    assert (types_of(found), found.bytes) == (["int8", "int8"], 2 * (64 * 64 + 4 * 64))
    assert error_of(found.module, module, {"x": X}) <= 0.2


@pytest.mark.parametrize(("dtype", "atol", "chosen"), [("float64", 1e-5, "float32"), ("float16", 0.1, "int8")])
def test_a_model_of_another_type(dtype, atol, chosen):
    x = X.astype(dtype)
    found = compression(module := lstmc.trace(lambda x: A.astype(dtype) @ x.T, x), {"x": x}, atol=atol, carry=None)
    assert (types_of(found), found.module.outputs) == ([chosen], module.outputs)


def test_the_search_takes_a_few_trials_for_each_of_many_products():
    count, asked = 200, set()
    sizes = np.random.default_rng(0).integers(100, 10_000, count)
    matrices = [Matrix("", (), {FLOAT32: 4 * size, FLOAT16: 2 * size, INT8: size}) for size in sizes]

    def error(types):
        asked.add(types)
        return float(np.linalg.norm([{4: 0, 2: 0.01, 1: 1}[dtype.itemsize] for dtype in types]))

    types = Search(matrices, error).quickest(5.05)
    assert [dtype == INT8 for dtype in types] == list(sizes >= np.sort(sizes)[-25])
    assert FLOAT32 not in types
    assert len(asked) < 5 * 2 * count  # five for each smaller type


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"atol": atol}, "atol must be a finite number") for atol in (-1, np.nan, np.inf, "0.1", None, True)),
        ({"samples": []}, "samples is empty"),
        ({"samples": X}, "a sample is a dict"),
        ({"samples": [{"x": X}, {"y": X}]}, "cannot run on sample 1: .*'y'"),
        ({"samples": {"x": X[:0]}}, "outputs on these samples are empty"),
        ({"samples": {"x": X * np.nan}}, "output 'output' holds NaN"),
        ({"carry": {"h": "output"}}, "carry names the input 'h'"),
        ({"carry": {"x": "output"}}, "every output is carried"),
        ({"module": print}, "a model must be a Module"),
    ],
)
def test_what_is_refused(arguments, message):
    with pytest.raises(lstmc.Error, match=message):
        lstmc.compress(**{"module": DENSE, "samples": {"x": X}, "atol": 0.1} | arguments)
