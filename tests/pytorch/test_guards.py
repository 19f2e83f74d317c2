"""A compiled module follows each change to what its `forward` reads."""

import functools
import math
import os
import sqlite3
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import lstmc

torch = pytest.importorskip("torch")
Around = pytest.importorskip("tests.pytorch.around").Around
nn = torch.nn
RECORDING = pytest.importorskip("lstmc.torch.origins").RECORDING

GAIN, STEPS = 1.0, 0


class Table(dict):
    pass


class Config:
    def __init__(self):
        self.gain, self.tensor, self.calls = 1.0, torch.ones(()), 0

    @property
    def doubled(self):
        return 2 * self.gain


def reader():
    class Reader(nn.Module):
        scale = 1.0

        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Tanh(), nn.Softsign())
            self.head, self.flags, self.table, self.configs = self.layers[0], set(), Table(k=1.0), [{"a": Config()}]
            self.array, self.act = np.ones(50_000, "float32"), functools.partial(torch.add, other=1.0)

        def helper(self, x):
            return x * GAIN * float(os.environ.get("READER_GAIN", 1))

        def forward(self, x):
            config = self.configs[0]["a"]
            x = self.act(self.helper(self.head(self.layers(x)))) * config.tensor * torch.from_numpy(self.array)[777]
            return x * self.scale * self.table["k"] * config.doubled + len(self.flags)

    return Reader()


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:Reader has been compiled")
def test_each_change_is_followed(monkeypatch, request):
    module, x = reader(), torch.tensor(0.5)
    config, everywhere = module.configs[0]["a"], nn.modules.module.register_module_forward_hook
    changes = {
        "rewired": lambda: setattr(module, "head", module.layers[1]),
        "repeated": lambda: module.layers.append(module.layers[0]),
        "set": lambda: module.flags.add("on"),
        "dict subclass": lambda: module.table.update(k=2.0),
        "property": lambda: setattr(config, "gain", 2.0),
        "tensor in an object": lambda: config.tensor.add_(1),
        "one element of a large array": lambda: module.array.put(777, 2),
        "partial": lambda: module.act.keywords.update(other=2.0),
        "class attribute": lambda: setattr(type(module), "scale", 2.0),
        "global": lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
        "environment": lambda: monkeypatch.setenv("READER_GAIN", "2"),
        "method": lambda: setattr(type(module), "helper", lambda self, x: -x),
        "PyTorch's function": lambda: monkeypatch.setattr(nn.functional, "softsign", torch.sin),
        "global hook": lambda: request.addfinalizer(everywhere(lambda layer, inputs, y: 1.5 * y).remove),
    }
    fast = lstmc.torch.compile(module, x)
    for name, change in changes.items():
        before = fast(x)
        change()
        assert before != fast(x).item() == pytest.approx(module(x).item(), rel=1e-5), name


def test_the_order_of_a_dict_matters():
    fast = lstmc.torch.compile(Around(lambda self, x: torch.sub(*x.values())), ({"a": (a := torch.ones(())), "b": a},))
    assert [fast({"a": a, "b": 3 * a}), fast({"b": 3 * a, "a": a})] == [-2, 2]


def test_a_change_with_no_bearing_needs_no_new_trace(traces):
    config, log = Config(), []

    def forward(self, x):
        config.calls += 1
        log.append("ran")
        return 2 * x if config.gain < 5 else -x

    fast = lstmc.torch.compile(module := Around(forward, unread=Config()), x := torch.ones(()))
    fast(x)
    module.unread.gain, runs = 2.0, len(log)
    assert (fast(x), len(log)) == (2, runs)
    config.gain = 2.0
    assert (fast(x), len(traces)) == (2, 1)
    config.gain = 5.0
    assert (fast(x), len(traces)) == (-1, 2)


def test_recording_that_a_flag_turns_on_is_refused():
    config, seen = Config(), []

    def forward(self, x):
        if config.gain > 1:
            seen.append(x + 1)
        return -x

    fast = lstmc.torch.compile(Around(forward), x := torch.ones(()))
    fast(x)
    config.gain = 2.0
    with pytest.raises(lstmc.Error, match="keeps a tensor"):
        fast(x)


def counting_in_an_object(self, x):
    self.config.calls += 1
    return x if self.config.calls < 100 else -x


def counting_in_a_global(self, x):
    global STEPS
    STEPS += 1
    return x if STEPS < 100 else -x


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (counting_in_an_object, "reads and changes 'calls'"),
        (counting_in_a_global, "reads and changes 'STEPS'"),
        (lambda self, x: x if next(self.more.steps) < 100 else -x, "reads and changes 'steps'"),
        (lambda self, x: x if self.more.generator.random() < 0.999 else -x, "draws from a generator"),
    ],
)
def test_a_state_that_compiled_calls_would_not_advance_is_refused(forward, words):
    more = types.SimpleNamespace(steps=iter(range(1000)), generator=np.random.default_rng(0))
    with pytest.raises(lstmc.Error, match=words):
        lstmc.torch.compile(Around(forward, config=Config(), more=more), torch.ones(()))


def test_a_state_in_a_dict_of_the_module_is_its_own():
    def forward(self, x):
        self.memories["v"] = self.memories["v"] / 2 + x
        return self.memories["v"] + 1

    fast = lstmc.torch.compile(Around(forward, memories={"v": 0.0}), x := torch.ones(()))
    assert [fast(x) for _ in range(3)] == [2, 2.5, 2.75]


def test_a_tensor_of_the_module_that_the_code_also_finds_elsewhere_is_followed():
    gain = torch.ones(())
    fast = lstmc.torch.compile(Around(lambda self, x: x * gain, gain=gain), x := torch.ones(()))
    assert [fast(x), gain.add_(1) and fast(x)] == [1, 2]


def test_the_gradient_of_a_result_that_feeds_another_is_refused():
    x = torch.randn(3, requires_grad=True)
    fast = lstmc.torch.compile(Around(lambda self, x: (h := x.sin(), y := h.exp(), y.cos())), x)
    for ask in (
        lambda h, y: torch.autograd.grad((h * y).sum(), h),
        lambda h, y: torch.autograd.grad((h * y).sum(), [x, h]),
        lambda h, y: (h * y).sum().backward(inputs=[h]),
    ):
        with pytest.raises(lstmc.Error, match="would be incomplete"):
            ask(*fast(x)[:2])
    h, y, z = fast(x)
    torch.testing.assert_close(torch.autograd.grad((h * h).sum(), h)[0], 2 * h)
    torch.testing.assert_close(torch.autograd.grad((h * z).sum(), z)[0], h)
    (h + y + z).sum().backward()


def test_a_file_that_another_module_read_causes_no_more_checks(tmp_path):
    (path := tmp_path / "gain").write_text("2")
    reader = lstmc.torch.compile(Around(lambda self, x: x * float(path.read_text())), x := torch.ones(()))
    other = lstmc.torch.compile(Around(lambda self, x: x + 1), x)
    assert [reader(x), other(x)] == [2, 2]
    path.write_text("30")
    other(x)
    assert not RECORDING.changed_files()
    assert reader(x) == 30


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:Around has been compiled")
def test_a_patch_of_a_library_is_followed_and_so_is_its_end():
    module = Around(lambda self, x: self.layers(x).exp() * math.pi + getattr(nn.functional, self.name)(x))
    module.layers, module.name = nn.Sequential(nn.ReLU(), nn.LayerNorm(2)), "softsign"
    fast = lstmc.torch.compile(module, x := torch.tensor([-1.0, 2.0]))
    patches = {
        "math.pi": 3,
        "torch.relu": torch.cos,
        "torch.Tensor.exp": torch.Tensor.sin,
        "torch.nn.functional.softsign": torch.sin,
        "torch.nn.functional.layer_norm": lambda x, *rest: x,
        "torch.nn.ReLU.forward": lambda self, x: -x,
    }
    for target, replacement in patches.items():
        torch.testing.assert_close(before := fast(x), module(x))
        with mock.patch(target, replacement):
            torch.testing.assert_close(fast(x), module(x))
            assert not torch.allclose(before, module(x)), target


def test_what_a_worker_reads_for_forward_is_followed(tmp_path):
    (path := tmp_path / "gain").write_text("2")
    with ThreadPoolExecutor() as pool:
        module = Around(lambda self, x: x * pool.submit(lambda: float(path.read_text())).result())
        fast = lstmc.torch.compile(module, x := torch.ones(()))
        assert [fast(x), fast(x)] == [2, 2]
        path.write_text("30")
        assert fast(x) == 30


def test_a_database_that_forward_asks_is_followed():
    (database := sqlite3.connect(":memory:")).execute("create table t as select 2 as k")
    module = Around(lambda self, x: x * database.execute("select k from t").fetchone()[0])
    fast = lstmc.torch.compile(module, x := torch.ones(()))
    assert [fast(x), fast(x)] == [2, 2]
    database.execute("update t set k = 3")
    assert fast(x) == 3


def test_autograd_that_forward_turns_on_is_refused_or_left_to_pytorch():
    module = Around(torch.enable_grad()(lambda self, x: self.linear(x)), linear=nn.Linear(2, 2))
    fast = lstmc.torch.compile(module, x := torch.ones(2))
    with torch.no_grad():
        with pytest.raises(lstmc.Error, match="turns autograd on"):
            fast(x)
        lstmc.torch.accelerate(module)
        assert all(module(x).requires_grad for _ in range(5))


def test_the_sign_of_a_zero_argument_is_followed():
    fast = lstmc.torch.compile(Around(lambda self, x, k: x / (x * k)), (x := torch.ones(()), 0.0))
    assert [fast(x, 0.0), fast(x, -0.0)] == [np.inf, -np.inf]


def test_a_number_that_changes_while_native_code_runs_keeps_its_new_value(monkeypatch):
    from lstmc.torch.execution import CompiledTrace

    module = Around(lambda self, x: x * self.gain, gain=1.0)
    fast = lstmc.torch.compile(module, x := torch.ones(()))
    for module.gain in (2.0, 3.0, 4.0, 5.0):
        fast(x)
    outputs = CompiledTrace.outputs
    monkeypatch.setattr(CompiledTrace, "outputs", lambda *a, **k: setattr(module, "gain", 9.0) or outputs(*a, **k))
    assert [fast(x), module.gain] == [5, 9]
