import os
import subprocess
import sys

import numpy as np
import pytest

import lstmc
from lstmc import nn
from lstmc.frontend.weights.checkpoints import module_from_weights
from tests.cases import Case, case_names

LAYER = nn.LSTM(3, 4, 2)
PARAMS = LAYER.init()


def options(case):
    return {"prefix": case.settings.get("prefix"), "batch_first": case.settings["batch_first"]}


def prefixed(prefix, params=PARAMS):
    return {prefix + name: array for name, array in params.items()}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", case_names("weights"))
def test_outputs_and_gradients_of_pytorch_state_dicts(name, compiled):
    case = Case(name)
    layer, params = nn.load(case.folder / "model.safetensors", **options(case))

    def loss(params, x):
        y, state = layer(params, x)
        return (y**2).sum(), {
            "y": y,
            **({"h_n": state[0], "c_n": state[1]} if isinstance(state, tuple) else {"h_n": state}),
        }

    gradient = lstmc.grad(loss, (0, 1), has_aux=True)
    (grads, dx), outputs = (lstmc.jit(gradient) if compiled else gradient)(params, case.arrays("inputs")["x"])
    prefix = f"{case.settings['prefix']}." if "prefix" in case.settings else ""
    if prefix:
        head = pytest.importorskip("safetensors.numpy").load_file(case.folder / "model.safetensors")
        outputs["logits"] = outputs["y"][:, -1] @ head["head.weight"].T + head["head.bias"]
    case.assert_matches(outputs)
    case.assert_matches({"x": dx, **prefixed(prefix, grads)}, "expected_grads")


@pytest.mark.parametrize("name", case_names("weights"))
def test_pt_files_hold_the_same_layers(torch, name):
    case = Case(name)
    layer, params = nn.load(case.folder / "model.safetensors", **options(case))
    for path in case.folder.glob("*.pt"):
        np.testing.assert_equal(nn.load(path, **options(case)), (layer, params))


def test_a_weights_file_is_a_model_of_any_length_and_batch_size(backend):
    case = Case("weights/plain")
    model = lstmc.compile(case.folder / "model.safetensors", backend=backend)
    assert model.inputs["x"].shape == ("T", "B", 6) and list(model.outputs) == ["y", "h_n", "c_n"]
    case.assert_matches(model.run(case.arrays("inputs")))
    gru = Case("weights/gru")
    module = module_from_weights(gru.folder / "model.safetensors", batch_first=True)
    assert module.inputs["x"].shape == ("B", "T", 6) and list(module.outputs) == ["y", "h_n"]
    gru.assert_matches(module(gru.arrays("inputs")))


@pytest.mark.parametrize("suffix", [".safetensors", ".NPZ", ".pt"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_round_trip_keeps_layer_and_values(tmp_path, suffix, dtype):
    if suffix == ".pt":
        pytest.importorskip("torch")
    path = tmp_path / f"modèle 1{suffix}"
    for layer in (
        nn.LSTM(3, 4, 11, bidirectional=True, proj_size=1),
        nn.GRU(1, 1, bias=False),
        nn.RNN(4, 4, nonlinearity="relu"),
    ):
        params = {name: np.asfortranarray(array) for name, array in layer.init(dtype=dtype).items()}
        nn.save(path, params)
        loaded, found = nn.load(str(path), nonlinearity=getattr(layer, "nonlinearity", None))
        assert loaded == layer and list(found) == list(params)
        for name, array in found.items():
            assert array.flags.writeable and (array == params[name]).all()
            assert array.dtype == ("float32" if (suffix, dtype) == (".NPZ", "bfloat16") else dtype)


def test_safetensors_and_npz_need_no_pytorch(tmp_path):
    script = """
import sys
sys.modules["torch"] = None
from lstmc import Error, nn
for name in ("w.safetensors", "w.npz", "w.pt"):
    try:
        nn.save(f"{sys.argv[1]}/{name}", nn.GRU(2, 3).init())
        print(nn.load(f"{sys.argv[1]}/{name}")[0].hidden_size)
    except Error as error:
        print("lstmc[torch]" in str(error))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split() == ["3", "3", "True"]


@pytest.mark.parametrize(
    ("arrays", "prefix"),
    [
        (prefixed("module."), None),
        (prefixed("encoder.rnn."), None),
        ({"lstm": PARAMS, "head": {"weight": np.ones(2)}}, "lstm"),
        ({**prefixed("module.a.lstm."), **prefixed("module.b.lstm.", LAYER.init(1))}, "a.lstm."),
        ({**prefixed("lstm."), **prefixed("old.lstm.", LAYER.init(1))}, "lstm"),
        ({**PARAMS, "head.weight": np.ones(2)}, ""),
    ],
)
def test_prefixes(tmp_path, arrays, prefix):
    nn.save(tmp_path / "w.npz", arrays)
    np.testing.assert_equal(nn.load(tmp_path / "w.npz", prefix=prefix), (LAYER, PARAMS))


def test_a_training_checkpoint_loads_with_a_word_about_the_rest(torch, tmp_path):
    model, path = torch.nn.LSTM(3, 4, 2), tmp_path / "checkpoint.pth.tar"
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, 3))[0].sum().backward()
    optimizer.step()
    torch.save({"epoch": 3, "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    with pytest.warns(UserWarning, match="optimizer.state.0"):
        assert nn.load(path)[0] == LAYER
    assert nn.load(path, prefix="")[0] == LAYER
    torch.save({"state_dict": model.state_dict(), "head": torch.ones(2)}, path)
    with pytest.raises(lstmc.Error, match="'head' would be left unused"):
        nn.load(path)
    torch.save({"state_dict": model.state_dict(), "accuracy": np.ones(2)}, path)
    with pytest.raises(lstmc.Error, match="such as numpy"):
        nn.load(path)


def test_a_module_from_weights_names_them(tmp_path):
    nn.save(tmp_path / "w.npz", PARAMS)
    assert {node.origin for node in module_from_weights(tmp_path / "w.npz").main.nodes} == {"LSTM", *PARAMS}


@pytest.mark.parametrize(
    ("arrays", "options", "words"),
    [
        ({**prefixed("rnn."), "head.weight": np.ones(2)}, {}, "'head.weight'.*prefix 'rnn'"),
        ({**prefixed("net."), "loss_head.weight": np.ones(2)}, {}, "'loss_head.weight' would be left unused"),
        (PARAMS, {"prefix": "rnn"}, "leave the prefix out"),
        ({**PARAMS, "head.weight": np.ones(2)}, {}, "'head.weight'"),
        ({**prefixed("rnn."), "rnn.gain": np.ones(2)}, {"prefix": "rnn"}, "'rnn.gain'"),
        ({**PARAMS, "weight_hr_l1": np.ones((2, 4))}, {}, "'weight_hr_l1'"),
        ({"a": PARAMS, "b": PARAMS}, {}, "several.*'a', 'b'"),
        ({"encoder": PARAMS}, {"prefix": "encodr"}, "did you mean 'encoder'"),
        ({"weight": np.ones(2)}, {}, "no recurrent layer.*'weight'"),
        ({}, {}, "no tensors"),
        ({k: v for k, v in PARAMS.items() if k != "bias_hh_l1"}, {}, "'bias_hh_l1' cannot be found"),
        ({k: v for k, v in PARAMS.items() if k != "weight_hh_l0"}, {}, "'weight_hh_l0' is missing"),
        ({**PARAMS, "weight_ih_l999999999999": np.ones(2)}, {}, "cannot be found"),
        ({**PARAMS, "weight_ih_l1": np.ones((16, 5))}, {}, r"'weight_ih_l1' has shape \[16, 5\]"),
        ({**PARAMS, "weight_hh_l0": np.ones((8, 4))}, {}, "fits no"),
        ({**PARAMS, "weight_hh_l0": np.ones((0, 0))}, {}, "hidden_size"),
        ({**PARAMS, "bias_ih_l0": np.ones(16, int)}, {}, "floats"),
        (nn.RNN(3, 4).init(), {}, "nonlinearity"),
        (PARAMS, {"nonlinearity": "relu"}, "plain RNN"),
    ],
)
def test_tensors_that_make_no_one_layer_are_refused(tmp_path, arrays, options, words):
    nn.save(tmp_path / "w.safetensors", arrays)
    with pytest.raises(lstmc.Error, match=words):
        nn.load(tmp_path / "w.safetensors", **options)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt"])
def test_bad_files_are_refused_with_the_cause(torch, tmp_path, suffix):
    path = tmp_path / f"w{suffix}"
    with pytest.raises(lstmc.Error, match="no such file"):
        nn.load(path)
    nn.save(path, PARAMS)
    whole = path.read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for content, words in [(b"", "empty"), (whole[:-99], "truncated"), (b"hello world", "not a"), (pointer, "LFS")]:
        path.write_bytes(content)
        with pytest.raises(lstmc.Error, match=words):
            nn.load(path)
    generator = np.random.default_rng(0)
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[generator.integers(900)] = generator.integers(256)
        path.write_bytes(damaged)
        try:
            assert nn.load(path)[0] == LAYER
        except lstmc.Error as error:
            assert path.name in str(error)


def test_a_weights_file_never_runs_code(torch, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight_ih_l0": Payload()}, tmp_path / "w.pt")
    np.savez(tmp_path / "w.npz", weight_ih_l0=np.array([Payload()]))
    for name in ("w.pt", "w.npz"):
        with pytest.raises(lstmc.Error, match="pickled"):
            nn.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_failed_save_leaves_no_file(tmp_path):
    for name, params in [("w.txt", PARAMS), ("w.npz", {"w": None}), ("w.npz", [1]), ("absent/w.npz", PARAMS)]:
        with pytest.raises(lstmc.Error):
            nn.save(tmp_path / name, params)
    assert not list(tmp_path.iterdir())
