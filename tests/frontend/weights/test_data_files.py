import io
import pickle
import struct

import numpy as np
import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.frontend.weights.array_files import read_arrays, write_arrays
from lstmc.workbench.vector_files import check_vector, read_vector, write_vector


def foreign_vector(input_size, hidden):
    """As another implementation would write it, from the documented format alone."""
    rng = np.random.default_rng(5)
    shapes = [input_size, hidden, hidden, (4 * hidden, input_size), (4 * hidden, hidden), 4 * hidden, 4 * hidden]
    x, c, h, w, r, input_bias, hidden_bias = arrays = [rng.uniform(-1, 1, shape).astype("<f4") for shape in shapes]
    i, f, g, o = np.split(w @ x + input_bias + r @ h + hidden_bias, 4)
    output = np.tanh(c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))) / (1 + np.exp(-o))
    return struct.pack("<II", input_size, hidden) + b"".join(array.tobytes() for array in [*arrays, output])


def mutations(content, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        mutated = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(rng.choice([8, 128, len(content)]))
            mutated[at : at + rng.choice([1, 1, 1, 4, 0, 9999])] = rng.bytes(rng.choice([1, 1, 1, 4, 0]))
        yield bytes(mutated)


@pytest.mark.parametrize("hidden", [1, 3, 33])
def test_a_vector_holds_one_step_of_the_workload(tmp_path, hidden):
    assert write_vector(tmp_path / "v", hidden) == (tmp_path / "v").stat().st_size == 8 + 48 * hidden + 32 * hidden**2
    arrays = read_vector(tmp_path / "v")
    assert not arrays["cell"].any() and not arrays["hidden"].any() and arrays["h2h_bias"].all()
    inputs = {name.replace("_", "_0_"): array for name, array in arrays.items() if "_" in name}
    expected = interpret(lstmc.workloads.unrolled_lstm(1, hidden)[0], inputs | {"data": arrays["input"][None]})
    np.testing.assert_allclose(arrays["output"], expected["output"][0], atol=1e-6)


def test_a_random_state_exercises_the_recurrent_weights(tmp_path):
    write_vector(tmp_path / "v", 4, random_state=True)
    arrays = read_vector(tmp_path / "v")
    assert not check_vector(arrays).problem
    assert check_vector(arrays | {"h2h_weight": -arrays["h2h_weight"]}).problem


@pytest.mark.parametrize("sizes", [(4, 4), (7, 2)])
def test_another_implementations_vector_checks(tmp_path, sizes):
    (tmp_path / "v").write_bytes(foreign_vector(*sizes))
    assert check_vector(read_vector(tmp_path / "v")).max < 1e-6


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: b"", "empty"),
        (lambda content: content[:5], "truncated"),
        (lambda content: content[:-4], "truncated"),
        (lambda content: content + b"\n", "too long"),
        (lambda content: bytes(8), "at least 1"),
        (lambda content: b"\xff" * 8 + content[8:], "another kind"),
        (lambda content: np.frombuffer(content, "<u4").byteswap().tobytes(), "big-endian"),
        (lambda content: content[:8] + np.frombuffer(content[8:], "<f4").astype("<f8").tobytes(), "float64"),
    ],
)
def test_a_bad_vector_is_explained(tmp_path, damage, words):
    (tmp_path / "v").write_bytes(damage(foreign_vector(3, 3)))
    with pytest.raises(lstmc.Error, match=words):
        read_vector(tmp_path / "v")


def test_a_vector_of_erased_memory_does_not_pass(tmp_path):
    (tmp_path / "v").write_bytes(struct.pack("<II", 2, 2) + b"\xff" * 224)
    with pytest.raises(lstmc.Error, match="only NaN"):
        check_vector(read_vector(tmp_path / "v"))


def npz(save=np.savez):
    save(content := io.BytesIO(), x=np.arange(6.0).reshape(2, 3))
    return content.getvalue()


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "read"),
    [
        (foreign_vector(2, 3), lambda path: check_vector(read_vector(path))),
        (npz(), read_arrays),
        (npz(np.savez_compressed), read_arrays),
        (npy(np.ones((2, 3))), read_arrays),
    ],
    ids=["vector", "npz", "compressed", "npy"],
)
@pytest.mark.filterwarnings("ignore")
def test_a_mutated_file_gives_a_result_or_an_error(tmp_path, content, read):
    outcomes = set()
    for mutated in mutations(content, 400):
        (tmp_path / "f").write_bytes(mutated)
        try:
            read(tmp_path / "f")
            outcomes.add("result")
        except lstmc.Error:
            outcomes.add("error")
    assert outcomes == {"result", "error"}


def test_a_data_file_never_runs_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    np.savez(tmp_path / "objects.npz", x=np.array([Marker()]))
    (tmp_path / "objects.npy").write_bytes(npy(np.array([Marker()])))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Marker()))
    for name in ("objects.npz", "objects.npy", "pickle.npy"):
        with pytest.raises(lstmc.Error, match=r"pickled|not a \.npy"):
            read_arrays(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_header_cannot_claim_more_than_the_file_holds(tmp_path):
    (tmp_path / "x.npy").write_bytes(npy(np.ones(1)).replace(b"(1,), }" + b" " * 11, b"(999999999999,), }"))
    with pytest.raises(lstmc.Error, match="truncated"):
        read_arrays(tmp_path / "x.npy")


def test_any_output_name_and_type_is_written(tmp_path):
    arrays = {"file": np.array(1), "dense/out:0": np.ones((2, 0)), "é": np.array([1.5]).astype("bfloat16")}
    write_arrays(tmp_path / "out", arrays)
    with np.load(tmp_path / "out") as written:
        assert list(written) == list(arrays)
        assert written["é"].dtype == np.float32 and written["é"] == 1.5
