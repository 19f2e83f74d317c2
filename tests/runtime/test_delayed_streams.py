"""Streams that wait for input: their pieces and their flush must join to the result for the whole sequence."""

import copy
import pickle

import numpy as np
import pytest

import lstmc
from lstmc import TensorType, ops
from tests.cases import Case, case_names
from tests.runtime.random_streams import random_stream

RANDOM = np.random.default_rng(0)
KERNEL = RANDOM.standard_normal((2, 2, 5)).astype("float32")
X = RANDOM.standard_normal((1, 2, 40)).astype("float32")


def pieces(stream, name, x, axis, cuts):
    return [*(stream.run({name: block}) for block in np.split(x, cuts, axis)), stream.flush()]


def joined(calls, axis, name="output"):
    return np.concatenate([call[name] for call in calls], axis)


def random_cuts(length, seed=0):
    """They give blocks of any length, of which some are empty."""
    cuts = np.random.default_rng(seed).integers(0, length + 1, 6)
    return sorted([*cuts, cuts[0]])


def compiled(function, *shapes, backend="interpreter"):
    return lstmc.compile(lstmc.trace(function, *map(TensorType, shapes)), backend=backend)


def time_axis(tensor):
    return next(axis for axis, size in enumerate(tensor.shape) if "T" in str(size))


@pytest.mark.parametrize("name", case_names("delayed"))
def test_the_cases(name):
    case = Case(name)
    model, ((fed, x),) = lstmc.compile(case.model, backend="interpreter"), case.arrays("inputs").items()
    axis = time_axis(model.inputs[fed])
    calls = pieces(model.stream(along="T"), fed, x, axis, random_cuts(x.shape[axis]))
    case.assert_matches({name: joined(calls, time_axis(y), name) for name, y in model.outputs.items()})


@pytest.mark.parametrize("seed", range(40))
def test_random_delays_strides_and_joins(seed):
    module = random_stream(seed)
    whole = lstmc.compile(module, backend="interpreter")
    stream = (lstmc.compile(module) if seed == 13 else whole).stream(along="T")
    for length in (1, 2, 5, 31):
        x = np.random.default_rng(length).standard_normal((2, length, 3)).astype("float32")
        if not all(fact.holds({"T": length}) for fact in module.constraints):
            continue
        calls = pieces(stream, "x", x, 1, random_cuts(length, seed))
        for name, expected in whole.run({"x": x}).items():
            found = joined(calls, 1, name) if name.startswith("y") else calls[-1][name]
            np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


def centred(x):
    return ops.conv1d(x, KERNEL, padding=2)


def unpadded(x):
    return ops.conv1d(x, KERNEL)


def mirrored(x):
    return ops.fft.stft(x, 5, 1)[:, :, 1, :, 0]


def spectral(x):
    window = np.hanning(17)[:-1].astype("float32")
    return ops.fft.istft(ops.tanh(ops.fft.stft(x, 16, 4, window=window)), 16, 4, window=window, length=x.shape[-1])


@pytest.mark.parametrize(
    ("function", "delay"),
    [(ops.tanh, 0), (centred, 2), (unpadded, 4), (mirrored, 2), (lambda x: x + centred(centred(x)), 4), (spectral, 16)],
)
def test_the_delay_is_the_longest_wait(function, delay):
    stream = compiled(function, (1, 2, "T")).stream(along="T")
    calls = pieces(stream, "x", X, 2, range(1, 40))
    given = np.cumsum([call["output"].shape[2] for call in calls[:-1]])
    assert stream.delay == delay == max(np.arange(1, 41) - given)
    np.testing.assert_allclose(joined(calls, 2), function(X), rtol=1e-5, atol=1e-4)


def test_a_sequence_that_the_model_refuses_gives_nothing_or_is_refused():
    stream = compiled(unpadded, (1, 2, "T")).stream(along="T")
    assert joined(pieces(stream, "x", X[..., :3], 2, [1]), 2).shape == stream.flush()["output"].shape == (1, 2, 0)
    stream = compiled(mirrored, (1, 2, "T")).stream(along="T")
    first = stream.run({"x": X[..., :2]})
    with pytest.raises(lstmc.Error, match="needs T >= 3"):
        stream.flush()
    np.testing.assert_allclose(joined([first, *pieces(stream, "x", X[..., 2:], 2, [])], 2), mirrored(X), atol=1e-5)


@pytest.mark.parametrize("kept", [slice(3, None), slice(-3)])
def test_a_sequence_shorter_than_a_cut_keeps_all_its_padding(kept):
    def shifted(x):
        return ops.cumsum(ops.pad(x[kept], ((3, 0),)) + 1, 0)

    stream = compiled(shifted, ("T",)).stream(along="T")
    for x in (X[0, 0, :length] for length in range(1, 6)):
        np.testing.assert_allclose(joined(pieces(stream, "x", x, 0, [1]), 0), shifted(x), atol=1e-5, strict=True)
    assert stream.delay == 0


def test_padding_at_the_start_that_depends_on_the_length_needs_whole_strides():
    def halved(x):
        return ops.conv1d(ops.pad(x, ((0, 0), (0, 0), (3 + x.shape[2] % 2, 0))), KERNEL, stride=2)

    stream = compiled(halved, (1, 2, "T")).stream(along="T")
    np.testing.assert_allclose(joined(pieces(stream, "x", X, 2, [3, 8]), 2), halved(X), atol=1e-5)
    with pytest.raises(lstmc.Error, match="cannot end here"):
        pieces(stream, "x", X[..., :7], 2, [])


@pytest.mark.parametrize("shape", [("T", 2, 40), (3, "T", 40), ("B", "T", "N")])
@pytest.mark.parametrize("function", [lambda x: ops.top_k(x, 2)[0], lambda x: ops.sort(x[1:, 1:], 2)])
def test_picks_within_a_step(function, shape):
    x, axis = RANDOM.standard_normal((3, 2, 40)).astype("float32"), shape.index("T")
    calls = pieces(compiled(function, shape).stream(along="T"), "x", x, axis, [0, 1])
    np.testing.assert_array_equal(joined(calls, axis), function(x))


def test_picks_of_other_steps_are_refused():
    with pytest.raises(lstmc.Error, match="computed indices"):
        compiled(lambda x: ops.take_along_axis(x, ops.argsort(x, 1) * 0, 0), ("T", 4)).stream(along="T")


def test_a_check_ignores_the_steps_that_do_not_exist():
    def looked_up(x):
        return ops.asarray(KERNEL[0, 0])[(x[::2] - 10).astype("int64")]

    stream, x = compiled(looked_up, ("T",)).stream(along="T"), np.arange(10, 15, dtype="float32")
    np.testing.assert_array_equal(joined(pieces(stream, "x", x, 0, [1, 1, 4]), 0), looked_up(x))
    with pytest.raises(lstmc.Error, match="index"):
        stream.run({"x": x * 9})


def scaled(x, gain):
    return spectral(x) * gain


def test_copies_and_run_many_keep_what_flush_needs():
    stream, gain = compiled(scaled, ("B", 2, "T"), ()).stream(along="T"), np.float32(3)
    first = stream.run_many({"x": np.stack(np.split(X, 4, 2)), "gain": np.full(4, gain)})["output"]
    assert [part.shape[2] for part in first] == [0, 4, 12, 8]
    for each in (copy.copy(stream), pickle.loads(pickle.dumps(stream)), stream):
        np.testing.assert_allclose(np.concatenate([*first, each.flush()["output"]], 2), scaled(X, gain), atol=1e-5)
    with pytest.raises(lstmc.Error, match="'gain'"):
        stream.flush()


def test_the_rows_of_a_pool_wait_and_end_apart(backend):
    pool = compiled(spectral, ("B", 2, "T"), backend=backend).pool(3, along="T")
    (head,) = pool.run({"x": X[None, ..., :23]}, [2])["output"]
    rest, other = pool.run({"x": np.stack([X[..., 23:], -X[..., :17]])}, [2, 0])["output"]
    (tail,) = pool.flush([2])["output"]
    np.testing.assert_allclose(np.concatenate([head, rest, tail], 2), spectral(X), atol=1e-5)
    other_tail, nothing, nothing_more = pool.flush()["output"]
    np.testing.assert_allclose(np.concatenate([other, other_tail], 2), spectral(-X[..., :17]), atol=1e-5)
    assert pool.delay == 16
    assert nothing.size == nothing_more.size == 0


def test_a_loaded_library(tmp_path):
    path = compiled(spectral, (1, 2, "T")).export(tmp_path / "libspectral.so", along="T").path
    stream = lstmc.load_library(path).stream()
    np.testing.assert_allclose(joined(pieces(stream, "x", X, 2, random_cuts(40)), 2), spectral(X), atol=1e-5)
    assert stream.delay == 16


def test_a_copy_of_a_pool_flushes_at_the_batch_that_no_state_shows():
    pool = compiled(ops.tanh, ("T", "B")).pool(1, along="T")
    pool.run({"x": np.ones((1, 4, 3), "float32")})
    assert pickle.loads(pickle.dumps(pool)).flush()["output"].shape == pool.flush()["output"].shape == (1, 0, 3)
