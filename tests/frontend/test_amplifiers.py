"""Neural Amp Modeler, RTNeural and GuitarML files, written here from PyTorch's layers as their trainers write them."""

import json

import numpy as np
import pytest

import lstmc
from lstmc.cli import main
from tests.compiler.export.toolchain import HOST
from tests.frontend.mutation import EFFORT, loads, mutated_bytes, mutated_json

torch = pytest.importorskip("torch")

X = torch.randn(1, 24, 2, generator=torch.Generator().manual_seed(0))


def nam(outputs=1):
    rnn, head, state = torch.nn.LSTM(2, 3, 2, batch_first=True), torch.nn.Linear(3, outputs), torch.randn(2, 2, 1, 3)
    parts = []
    for depth, (from_x, from_h, *biases) in enumerate(rnn.all_weights):
        parts += [torch.cat([from_x, from_h], 1), sum(biases), *state[:, depth]]
    weights = torch.cat([part.flatten() for part in (*parts, head.weight, head.bias)]).tolist()
    config = {"input_size": 2, "hidden_size": 3, "num_layers": 2}
    content = {"version": "0.5.4", "architecture": "LSTM", "config": config, "weights": weights, "sample_rate": 48000}
    return content, head(rnn(X, tuple(state))[0])


def guitar_ml(kind="LSTM", skip=1):
    parts = torch.nn.ModuleDict(
        {"rec": getattr(torch.nn, kind)(2, 3, 2, batch_first=True), "lin": torch.nn.Linear(3, 1)}
    )
    config = {"model": "SimpleRNN", "input_size": 2, "skip": skip, "output_size": 1, "unit_type": kind}
    config |= {"num_layers": 2, "hidden_size": 3, "bias_fl": True}
    content = {"model_data": config, "state_dict": {key: x.tolist() for key, x in parts.state_dict().items()}}
    return content, parts.lin(parts.rec(X)[0]) + skip * X[..., :1]


def rtneural():
    conv, gru, head = torch.nn.Conv1d(2, 4, 3, dilation=2, groups=2), torch.nn.GRU(4, 3), torch.nn.Linear(3, 1)
    slopes, (scale, shift, mean, variance), x = (
        torch.rand(1, 4),
        torch.rand(4, 4),
        X * torch.tensor([10 ** (6 / 20), 1]),
    )
    y = torch.prelu(conv(torch.nn.functional.pad(x.mT, (4, 0))).tanh(), slopes[0])
    y = torch.nn.functional.batch_norm(y, mean, variance, scale, shift, eps=0.01)
    y = (head(gru(y[0].T)[0]).sigmoid() + x[..., :1]) * 10 ** (-3 / 20)
    from_x, from_h, *biases = (w[[3, 4, 5, 0, 1, 2, 6, 7, 8]] for w in gru.all_weights[0])

    def layer(kind, units, *weights, **more):
        return {"type": kind, "shape": [None, None, units], "weights": [w.tolist() for w in weights], **more}

    layers = [
        {"type": "unknown", "activation": "", "shape": [[None, None, 2]], "weights": []},  # Keras's input layer
        layer("conv1d", 4, conv.weight.permute(2, 1, 0), conv.bias, kernel_size=[3], dilation=[2], groups=2),
        layer("activation", 4, activation="tanh"),
        layer("prelu", 4, slopes),
        layer("batchnorm", 4, scale, shift, mean, variance, epsilon=0.01),
        layer("gru", 3, from_x.T, from_h.T, torch.stack(biases), activation="tanh"),
        layer("dense", 1, head.weight.T, head.bias, activation="sigmoid"),
    ]
    notes = {"author": "A. Player", "esr": 0.01, "input_batch": [0.5], "output_batch": [0.25]}
    return {"in_shape": [None, None, 2], "in_skip": 1, "in_gain": 6, "out_gain": -3, "layers": layers, **notes}, y


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def written(folder, content):
    (folder / "model.json").write_text(json.dumps(content))
    return folder / "model.json"


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected.detach(), rtol=1e-4, atol=1e-5)


PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

int main(void) {
    static int64_t states[2][16][32];
    float x[8 * 2], y[8];
    void *workspace = malloc(model_workspace_size(8));
    for (int old = 0; fread(x, sizeof x, 1, stdin); old = !old) {
        if (model_run(8, x, OLD, y, NEW, workspace) != model_OK) return 1;
        fwrite(y, sizeof y, 1, stdout);
    }
    free(workspace);
    return 0;
}
"""


@pytest.mark.parametrize("make", [nam, guitar_ml, rtneural])
def test_whole_and_streamed_and_in_c(make, tmp_path):
    content, expected = make()
    model = lstmc.compile(written(tmp_path, content))
    assert_close(model.run({"x": X.numpy()})["y"], expected)
    stream = model.stream(along="T")
    assert_close(np.concatenate([stream.run({"x": x})["y"] for x in np.split(X.numpy(), [0, 1, 9], 1)], 1), expected)
    model.export(tmp_path / "model.o", along="T")
    old, new = (", ".join(f"(void *)states[{side}][{i}]" for i in range(len(stream.state))) for side in ("old", "!old"))
    output = HOST.run_c(tmp_path, PROGRAM.replace("OLD", old).replace("NEW", new), "model.o", stdin=X.numpy().tobytes())
    assert_close(np.frombuffer(output, "float32").reshape(1, -1, 1), expected)


@pytest.mark.parametrize("kind", ["GRU", "RNN"])
def test_the_other_cells_of_guitar_ml_through_the_command_line(kind, tmp_path):
    content, expected = guitar_ml(kind, skip=0)
    np.save(tmp_path / "x.npy", X)
    assert main(["dump", str(written(tmp_path, content)), "-o", str(tmp_path / "m.onnx")]) == 0
    for source in ("model.json", "m.onnx"):
        assert main(["run", str(tmp_path / source), "-i", str(tmp_path / "x.npy"), "-o", str(tmp_path / "y.npy")]) == 0
        assert_close(np.load(tmp_path / "y.npy"), expected)


def test_a_nam_file_of_several_channels(tmp_path):
    content, expected = nam(outputs=3)
    content |= {"version": "0.7.0", "config": content["config"] | {"in_channels": 2, "out_channels": 3}}
    assert_close(lstmc.compile(written(tmp_path, content), backend="interpreter").run({"x": X.numpy()})["y"], expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(encoding, tmp_path):
    content, _ = nam()
    (tmp_path / "AMP.NAM").write_text(json.dumps(content, indent=1), encoding, newline="\r\n")
    assert lstmc.load(tmp_path / "AMP.NAM") == lstmc.load(written(tmp_path, content))


@pytest.mark.parametrize(
    ("make", "change", "words"),
    [
        (nam, lambda c: c.update(architecture="WaveNet"), "'WaveNet' is not supported"),
        (nam, lambda c: c["weights"].pop(), r"has shape \[171\], but must be \[172\]"),
        (nam, lambda c: c["weights"].append(float("nan")), "finite numbers"),
        (nam, lambda c: c["config"].update(num_layers=10**9), "limit"),
        (nam, lambda c: c["config"].update(dropout=0.5), "dropout=0.5"),
        (nam, lambda c: c.pop("architecture"), "not a Neural Amp Modeler"),
        (guitar_ml, lambda c: c["model_data"].update(num_layers=1), "rec.weight_ih_l1"),
        (rtneural, lambda c: c["layers"][5].update(activation="relu"), "layer 5: activation='relu'"),
        (rtneural, lambda c: c["layers"][1].update(type="conv2d"), "layer 1: type='conv2d'"),
        (rtneural, lambda c: c["layers"][1].update(type="unknown"), "layer 1: type='unknown'"),
    ],
)
def test_refusals(make, change, words, tmp_path):
    change(content := make()[0])
    with pytest.raises(lstmc.Error, match=words):
        lstmc.load(written(tmp_path, content))


@pytest.mark.parametrize(
    ("text", "words"),
    [("[" * 10**5, "not JSON"), ("[" * 200 + "]" * 200, "deeper"), ('{"a":1,"a":2}', "twice")],
    ids=len,
)
def test_bad_json(text, words, tmp_path):
    (tmp_path / "m.nam").write_text(text)
    with pytest.raises(lstmc.Error, match=words):
        lstmc.load(tmp_path / "m.nam")


@pytest.mark.parametrize("make", [nam, guitar_ml, rtneural])
def test_mutations_give_a_result_or_an_error(make, tmp_path):
    content, outcomes = make()[0], set()
    for seed in range(60 * EFFORT):
        outcomes.add(loads(path := written(tmp_path, mutated_json(content, seed))))
        path.write_bytes(mutated_bytes(json.dumps(content).encode(), seed))
        outcomes.add(loads(path))
    assert outcomes == {False, True}
