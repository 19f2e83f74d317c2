"""Streams that lstmc derives from whole-sequence models, against PyTorch on the whole sequence."""

import ctypes
import functools
import itertools
import pickle

import numpy as np
import onnx
import pytest

import lstmc
from lstmc import TensorType, ops
from tests.cases import Case

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")  # the exporter's

X = np.random.default_rng(0).standard_normal((2, 24, 8)).astype("float32")


class Network(nn.Module):
    """Over [batch, time, 8]. `c` and `t` change to and from the layout of convolutions."""

    def __init__(self, text):
        super().__init__()
        self.text = text
        self.lstm, self.gru = nn.LSTM(8, 8, 2, batch_first=True), nn.GRU(8, 8, batch_first=True)
        self.both = nn.GRU(8, 4, batch_first=True, bidirectional=True)
        self.conv, self.dilated = nn.Conv1d(8, 8, 3), nn.Conv1d(8, 8, 3, dilation=4, groups=8)
        self.down, self.up = nn.Conv1d(8, 8, 4, stride=2), nn.ConvTranspose1d(8, 8, 4, stride=2)
        self.image, self.dense, self.norm = nn.Conv2d(1, 2, (2, 3), padding=(0, 1)), nn.Linear(8, 8), nn.LayerNorm(8)
        self.across, self.start = nn.GRU(1, 3, batch_first=True, bidirectional=True), nn.Parameter(torch.randn(1, 1, 8))

    def forward(self, x):
        def past(layer, steps, x, **options):
            return layer(F.pad(x.transpose(1, 2), (steps, 0), **options)).transpose(1, 2)

        return eval(self.text, {"torch": torch, "F": F, "n": self, "past": past, "x": x})


@functools.cache
def exported(text):
    from tests.frontend.onnx.networks import torchscript_export

    torch.manual_seed(0)
    network = Network(text).eval()
    return torchscript_export(network), network


def in_blocks(stream, x, sizes, name="x"):
    ends = list(itertools.accumulate(sizes))
    assert ends[-1] == x.shape[1]
    return [stream.run({name: block}) for block in np.split(x, ends[:-1], 1)]


def joined(calls, axis=1):
    return np.concatenate([next(iter(call.values())) for call in calls], axis)


CAUSAL = [
    "n.norm(n.dense(x)).softmax(-1)",
    "n.dense(n.lstm(x)[0])",
    "n.gru(x, n.start.expand(1, x.shape[0], 8).contiguous())[0]",
    "n.gru(past(n.conv, 2, x).relu())[0] + x",
    "past(n.dilated, 8, past(n.conv, 2, x).tanh()) * x",
    "past(n.conv, 2, x, value=0.5)",
    "past(n.conv, 2, x, mode='replicate')",
    "F.conv1d(x.transpose(1, 2), n.conv.weight, n.conv.bias, padding=2)[..., :-2].transpose(1, 2)",
    "past(lambda x: F.max_pool1d(x, 3, 1), 2, x, value=-9.0) + past(lambda x: F.avg_pool1d(x, 4, 1), 3, x)",
    "x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]",
    "x - F.pad(x, (0, 0, 1, 0))[:, :-1]",
    "n.image(F.pad(x[:, None], (0, 0, 1, 0))).permute(0, 2, 1, 3).flatten(2)",
    "n.gru(n.across(x.reshape(-1, 8, 1))[0].sum(-1).reshape(x.shape))[0]",
]


@pytest.mark.parametrize("text", CAUSAL)
def test_blocks_of_any_length_join_to_give_the_whole(text):
    proto, network = exported(text)
    expected = network(torch.tensor(X)).detach().numpy()
    backends = ["interpreter", "llvm"] if CAUSAL.index(text) % 3 == 0 else ["interpreter"]
    for stream in (lstmc.compile(proto, backend=backend).stream(along="time") for backend in backends):
        for sizes in ([0, 1, 0, 1, 5, 2, 14, 1, 0], [24], [1] * 24):
            stream.reset()
            np.testing.assert_allclose(joined(in_blocks(stream, X, sizes)), expected, atol=2e-5)


STRIDED = "n.up(n.gru(past(n.down, 2, x))[0].transpose(1, 2))[..., :-2].transpose(1, 2)"


def test_a_strided_model_takes_blocks_of_any_length(backend):
    proto, network = exported(STRIDED)
    stream = lstmc.compile(proto, backend=backend).stream(along="time")
    calls = in_blocks(stream, X, [0, 2, 5, 0, 1, 16])
    assert [joined([call]).shape[1] for call in calls] == [0, 2, 4, 0, 2, 16]
    found = joined(calls)
    np.testing.assert_allclose(found, network(torch.tensor(X)).detach(), atol=2e-5)


@pytest.mark.parametrize("last", [lambda y: ops.pad(ops.cumsum(y[:, 3:], 1), ((0, 0), (3, 0), (0, 0))), ops.argsort])
def test_a_strided_convolution_then_a_late_start_or_a_ranking(last):
    def network(x):
        past = ops.pad(x.transpose(0, 2, 1), ((0, 0), (0, 0), (2, 0)))
        return last(ops.conv1d(past, X[0].reshape(8, 8, 3), stride=2).transpose(0, 2, 1))

    stream = lstmc.compile(lstmc.trace(network, TensorType((2, "T", 8))), backend="interpreter").stream(along="T")
    np.testing.assert_allclose(joined(in_blocks(stream, X, [0, 2, 2, 4, 16])), network(X), atol=2e-5)


def test_a_ranking_of_the_steps_is_refused():
    module = lstmc.trace(ops.argsort, TensorType((2, "T")))
    with pytest.raises(lstmc.Error, match="looks ahead"):
        lstmc.compile(module, backend="interpreter").stream(along="T")


@pytest.mark.parametrize(
    "text",
    [
        "F.conv1d(x.transpose(1, 2), n.conv.weight, padding=1).transpose(1, 2) + x",
        "n.gru(n.conv(x.transpose(1, 2)).transpose(1, 2))[0]",
        "n.up(n.down(F.pad(x.transpose(1, 2), (2, 3), mode='reflect'))).transpose(1, 2)",
        "F.unfold(x[:, None], (3, 8), padding=(1, 0)).transpose(1, 2)",
        "x.topk(3).values",
    ],
)
def test_a_bounded_look_ahead_joins_after_a_flush(text):
    proto, network = exported(text)
    stream = lstmc.compile(proto, backend="interpreter").stream(along="time")
    found = joined([*in_blocks(stream, X, [0, 1, 0, 1, 5, 2, 14, 1, 0]), stream.flush()])
    np.testing.assert_allclose(found, network(torch.tensor(X)).detach(), atol=2e-5)


def test_an_output_without_time_is_that_of_the_sequence_so_far():
    proto, network = exported("n.dense(n.lstm(x)[0][:, -1])")
    calls = in_blocks(lstmc.compile(proto).stream(along="time"), X, [5, 0, 19])
    for call, end in zip(calls, (5, 5, 24), strict=True):
        np.testing.assert_allclose(*call.values(), network(torch.tensor(X[:, :end])).detach(), atol=2e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n.both(x)[0]", "both/GRU.* looks ahead"),
        ("x.softmax(1)", "Softmax.* looks ahead"),
        ("x - x.mean(1, keepdim=True)", "ReduceMean.* looks ahead"),
        ("x.flip(1)", "Slice.* looks ahead"),
        ("x @ x.transpose(1, 2) @ x", "MatMul.* looks ahead"),
        ("x * n.gru(x)[1][0, :, None]", "looks ahead"),
        ("x / x.shape[1]", "looks ahead"),
    ],
)
def test_what_looks_ahead_is_refused_by_name(text, message):
    with pytest.raises(lstmc.Error, match=message):
        lstmc.compile(exported(text)[0], backend="interpreter").stream(along="time")


def test_a_wrong_axis_is_refused():
    model = lstmc.compile(exported(CAUSAL[0])[0], backend="interpreter")
    for options, message in [
        ({"along": "tiem"}, "mean 'time'"),
        ({"along": 1}, "name of a size"),
        ({}, "carry"),
    ]:
        with pytest.raises(lstmc.Error, match=message):
            model.stream(**options)


def test_along_with_carry_on_a_pretrained_model():
    case = Case("models/silero_sequence")
    model, inputs = lstmc.compile(case.model, **case.options), case.arrays("inputs")
    (along, _), carry = model.inputs["input"].shape, {"h": "hn", "c": "cn"}
    stream = model.stream(along=str(along), carry=carry, initial={name: inputs[name] for name in carry})
    calls = [stream.run({"input": block}) for block in np.split(inputs["input"], [0, 1, 1, 7])]
    assert list(stream.state) == ["h", "c"]
    case.assert_matches({next(iter(calls[0])): joined(calls, 0)} | {carry[name]: x for name, x in stream.state.items()})


def test_copies_run_many_and_pools():
    proto, network = exported(CAUSAL[3])
    model, expected = lstmc.compile(proto), network(torch.tensor(X)).detach().numpy()
    stream = model.stream(along="time")
    stream.run({"x": X[:, :12]})
    (found,) = pickle.loads(pickle.dumps(stream)).run_many({"x": np.stack(np.split(X[:, 12:], 3, 1))}).values()
    np.testing.assert_allclose(np.concatenate(found, 1), expected[:, 12:], atol=2e-5)

    pool = model.pool(2, along="time")
    pool.run({"x": X[None, :, :7]}, [1])
    (found,) = pool.run({"x": np.stack([X[:, :5], X[:, 7:12]])}).values()
    np.testing.assert_allclose(found, [expected[:, :5], expected[:, 7:12]], atol=2e-5)


def test_in_c_the_state_starts_as_zeros(tmp_path):
    def smooth(x):
        return ops.scan(lambda h, row: (h := 0.5 * h + row, h), ops.ones((), "float32"), x + ops.pad(x, (1, 0))[:-1])[1]

    export = lstmc.compile(lstmc.trace(smooth, TensorType(("T",)))).export(tmp_path / "smooth.so", along="T")
    assert "in_stream_history0 and out_stream_history0_next" in export.header.read_text()
    library, x, y = ctypes.CDLL(str(export.path)), X[0, :, 0].copy(), np.zeros(24, "float32")
    states, workspace = np.zeros((3, 1), "int64"), np.empty(library.smooth_workspace_size(ctypes.c_int64(24)), "uint8")
    for start, end in itertools.pairwise([0, 0, 1, 9, 24]):
        arrays = x[start:], *states, y[start:], *states, workspace
        assert library.smooth_run(ctypes.c_int64(end - start), *(ctypes.c_void_p(a.ctypes.data) for a in arrays)) == 0
    np.testing.assert_allclose(y, smooth(x), atol=1e-6)


def test_the_command_line(tmp_path, monkeypatch):
    from lstmc.cli import main

    monkeypatch.chdir(tmp_path)
    proto, network = exported(CAUSAL[3])
    onnx.save(proto, "model.onnx")
    np.save("blocks.npy", np.stack(np.split(X, 6, 1)))
    np.save("whole.npy", X)
    assert main(["run", "model.onnx", "--stream", "time", "-i", "blocks.npy", "-o", "y.npy"]) == 0
    np.testing.assert_allclose(np.concatenate(np.load("y.npy"), 1), network(torch.tensor(X)).detach(), atol=2e-5)
    assert main(["run", "model.onnx", "--stream", "time", "-i", "whole.npy", "-o", "y.npy"]) == 0
    np.testing.assert_allclose(np.load("y.npy"), network(torch.tensor(X)).detach(), atol=2e-5)
    assert main(["compile", "model.onnx", "--stream", "time", "--shape", "x=1,4,8", "--pool", "-o", "net.o"]) == 0
    assert "#define net_IN_x_DIM2 4" in (tmp_path / "net.h").read_text()
    assert main(["run", "model.onnx", "--stream", "T"]) == 2


@pytest.mark.parametrize("batch", [2, "B"])
def test_seeded_dropout_drops_the_same_elements_in_blocks(batch):
    layer, x = lstmc.nn.GRU(4, 8, 2, dropout=0.5), np.random.default_rng(0).random((9, 2, 4), "float32")
    params = layer.init(0)
    module = lstmc.trace(lambda x: layer(params, x, training=True, seed=3)[0], TensorType(("T", batch, 4)))
    stream = lstmc.compile(module, backend="interpreter").stream(along="T")
    parts = [stream.run({"x": block})["output"] for block in np.split(x, [2, 2, 5])]
    np.testing.assert_allclose(np.concatenate(parts), module(x), atol=1e-6)


def test_a_draw_in_which_time_is_not_the_first_axis_is_refused_with_the_remedy():
    module = lstmc.trace(lambda x: x * ops.random.uniform(ops.random.key(1), x.shape), TensorType((2, "T")))
    with pytest.raises(lstmc.Error, match="draw with time as the first axis"):
        lstmc.compile(module, backend="interpreter").stream(along="T")
