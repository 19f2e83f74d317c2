import copy
import pickle

import numpy as np
import pytest

import lstmc

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(fast, module, *args):
    from tests.pytorch.whole_models import assert_same_outputs_and_gradients

    assert_same_outputs_and_gradients(fast, module, *args)


class Loop(nn.Module):
    """`step(self, t, x, h)` over the second axis."""

    def __init__(self, step):
        super().__init__()
        self.step, self.linear = step, nn.Linear(3, 3)

    def forward(self, x, lengths=None):
        h, ys = x.new_zeros(x.shape[0] if lengths is None else len(lengths), 3), []
        for t in range(x.shape[1]):
            new = self.step(self, t, x[:, t], h)
            ys.append(h := new if lengths is None else torch.where((t < lengths)[:, None], new, h))
        ys = torch.stack(ys, 1)
        return {"ys": ys, "mean": ys.sum(1) / x.shape[1], "best": h.argmax(1)}


class InPlace(nn.LSTMCell):
    def forward(self, x):
        ys, state = x.new_zeros(len(x), 2), None
        for t in reversed(range(len(x))):
            state = super().forward(x[t : t + 1], state)
            ys[t : t + 1] = state[0]
        return ys


def plain(self, t, x, h):
    return (x + self.linear(h)).tanh()


def test_one_trace_of_a_python_loop_serves_every_length_and_batch(traces):
    from benchmarks.torch_cells import LayerNormLSTM

    def inputs(steps, batch):
        return torch.randn(steps, batch, 3), (torch.randn(1, batch, 8), torch.randn(1, batch, 8))

    module = LayerNormLSTM(3, 8)
    fast = lstmc.torch.compile(module, inputs(500, 2))
    for sizes in ((30, 2), (1, 1), (7, 5)):
        assert_same(fast, module, *inputs(*sizes))
    assert [shape[0] for shape in traces] == [11, 12]


def test_a_loop_may_use_its_counter_and_its_length_and_differ_at_first(traces):
    module = Loop(lambda self, t, x, h: plain(self, t, x, h) if t else x)
    fast = lstmc.torch.compile(module, (torch.randn(2, 20, 3), torch.tensor([20, 9])))
    assert_same(fast, module, torch.randn(3, 6, 3), torch.tensor([2, 6, 5]))
    assert len(traces) == 2


def test_a_loop_may_run_backwards_and_write_its_outputs_into_place(traces):
    module = InPlace(3, 2)
    assert_same(lstmc.torch.compile(module, torch.randn(4, 3)), module, torch.randn(20, 3))
    assert len(traces) == 2


@pytest.mark.parametrize(
    "step",
    [
        lambda self, t, x, h: plain(self, t, x if t < 14 else -x, h),
        lambda self, t, x, h: plain(self, t, x, h.detach() if t == 14 else h),
    ],
    ids=["values", "gradients"],
)
def test_a_length_at_which_the_guess_is_wrong_gets_its_own_trace(step, traces):
    module = Loop(step)
    fast = lstmc.torch.compile(module, torch.randn(2, 5, 3))
    for steps in (5, 16, 16):
        assert_same(fast, module, torch.randn(2, steps, 3))
    assert traces[2:] == [(2, 16, 3)]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_stay_whole_and_an_optimiser_trains_the_original(traces):
    module = nn.LSTM(3, 4, 2, bias=False, batch_first=True, bidirectional=True, proj_size=2)
    nn.utils.parametrizations.weight_norm(module, "weight_hh_l0")
    with torch.no_grad():
        module._init_flat_weights()  # or the copy would meet a tensor with a history
    twin, x = copy.deepcopy(module), torch.randn(2, 9, 3)
    fast = lstmc.torch.compile(module, x)
    for model in (fast, twin):
        optimiser = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(2):
            optimiser.zero_grad()
            model(x)[0].square().sum().backward()
            optimiser.step()
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
    torch.testing.assert_close(fast.state_dict(), twin.state_dict())
    assert len(traces) == 1


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.cell, self.h, self.gain = nn.BatchNorm1d(3), nn.GRUCell(3, 2), None, 1.0

    def forward(self, x):
        h = self.cell(self.norm(x), self.h)
        self.h = h.detach()
        return h * self.gain


def test_buffers_attributes_and_modes_behave_as_in_the_original():
    module, x = Stateful(), torch.randn(5, 3)
    twin, fast = copy.deepcopy(module), lstmc.torch.compile(module, x)
    assert module.h is None
    for _ in range(3):
        assert_same(fast, twin, x)
    for model in (fast, twin):
        model.eval().gain = 2.0
    with torch.inference_mode():
        torch.testing.assert_close(fast(x), twin(x))
    torch.testing.assert_close((module.h, module.state_dict()), (twin.h, twin.state_dict()))
    assert not fast.training


def test_a_trace_carries_the_state_that_the_module_keeps():
    module, xs = Stateful().eval(), torch.randn(3, 5, 3)
    model = lstmc.compile(lstmc.torch.trace(module, xs[0]), backend="interpreter")
    assert module.h is None
    stream = model.stream(carry={"h": "next_h"})
    for x in xs:
        np.testing.assert_allclose(stream.run({"x": x.numpy()})["output"], module(x).detach(), atol=1e-6)


def noisy(self, t, x, h):
    return nn.functional.dropout(x, 0.25) + 0 * self.linear(h)


def test_dropout_in_a_loop_follows_the_seed_and_differs_from_step_to_step(traces):
    x = torch.ones(50, 40, 3, requires_grad=True)
    fast, draws = lstmc.torch.compile(Loop(noisy), x), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(fast(x)["ys"])
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])
    assert not torch.equal(draws[0][:, 3], draws[0][:, 4])
    assert (draws[0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(torch.autograd.grad(draws[0].sum(), x)[0], draws[0])
    assert len(traces) == 2


def test_a_copy_has_parameters_of_its_own_and_a_precision_only_rounds():
    module, x = nn.Linear(3, 2), torch.randn(4, 3)
    fast = lstmc.torch.compile(module, {"input": x}, precision="bfloat16")
    for clone in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        clone.bias.data += 1
        with torch.no_grad():
            assert 1e-5 < (clone(x) - module(x) - 1).abs().max() < 0.05


def test_int16_trains():
    module, x = nn.LSTM(32, 32), torch.randn(6, 8, 32)
    fast = lstmc.torch.compile(module, x, precision="int16")
    found, expected = ((y := m(x)[0], *torch.autograd.grad(y.sum(), module.all_weights[0][:2])) for m in (fast, module))
    for ours, theirs in zip(found, expected, strict=True):
        assert 2e-6 < (ours - theirs).abs().max() / theirs.abs().max() < 3e-3


def test_a_trace_has_named_inputs_and_symbolic_sizes():
    module = Loop(plain)
    traced = lstmc.torch.trace(module, torch.randn(2, 5, 3))
    assert {name: str(tensor) for name, tensor in traced.inputs.items()} == {"x": "float32[B, T, 3]"}
    x = torch.randn(4, 33, 3)
    found = lstmc.compile(traced).run({"x": x.numpy()})
    for name, expected in module(x).items():
        np.testing.assert_allclose(found[name], expected.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: lstmc.torch.compile(torch.tanh, x), "torch.nn.Module"),
        (lambda x: lstmc.torch.compile(nn.Tanh(), x.numpy()), "example_inputs"),
        (lambda x: lstmc.torch.compile(nn.Tanh(), x.to("meta")), "CPU"),
        (lambda x: lstmc.torch.compile(nn.Tanh(), x, precision="int8"), "trace"),
        (lambda x: lstmc.torch.compile(nn.Tanh(), x, threads=0), "threads"),
        (lambda x: lstmc.torch.trace(nn.LazyLinear(2), x), "call the module once"),
        (lambda x: lstmc.torch.trace(nn.Tanh(), (x, x)), "positional"),
    ],
)
def test_misuse_is_refused(call, words):
    with pytest.raises(lstmc.Error, match=words):
        call(torch.randn(2, 3))


@pytest.mark.parametrize("name", ["conv-lstm", "tagger"])
def test_a_whole_model(name):
    from tests.pytorch.whole_models import check

    check(name)


def test_the_first_call_may_be_checkpointed():
    from torch.utils.checkpoint import checkpoint

    module, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(4, 3)
    fast = lstmc.torch.compile(module, x)
    losses = checkpoint(fast, x, use_reentrant=False).sum(), module(x).sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, module[0].weight) for loss in losses))
