"""`accelerate` keeps a model as it is, and runs natively the largest parts that can be compiled and gain by it."""

import copy
import inspect
import itertools
import math
import os
import pickle
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import lstmc
from tests.cases import ABSENT, CASES

torch = pytest.importorskip("torch")
Around = pytest.importorskip("tests.pytorch.around").Around
assert_same = pytest.importorskip("tests.pytorch.whole_models").assert_same_outputs_and_gradients
nn = torch.nn


@pytest.fixture(autouse=True)
def native_calls(monkeypatch):
    """No clock decides anything here: native code always wins. Gives the class of the module in each native call."""
    from lstmc.torch import budget, execution, parts

    seen, run = [], execution.Checked.__call__

    def counted(self, call):
        result = run(self, call)
        seen.append(type(call.module).__name__)
        return result

    torch.manual_seed(0)
    monkeypatch.setattr(execution.Checked, "__call__", counted)
    monkeypatch.setattr(parts, "race", lambda *args: budget.Race(2e-9, 1e-9))
    for name in ("_LEAST_SECONDS", "_SHORT_SECONDS", "_SURE_SECONDS"):
        monkeypatch.setattr(budget, name, 0)
    monkeypatch.setattr(budget, "perf_counter", lambda: 0)
    monkeypatch.setattr(parts, "perf_counter", lambda: 0)
    return seen


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.randn(3)), 1.0

    def forward(self, x):
        return x * self.weight + self.shift

    def loss(self, x):
        return super().__call__(x).sum() + self.forward(x).sum()


def test_a_model_keeps_its_class_its_state_and_its_methods(native_calls):
    model, x = Scale(), torch.randn(3)
    twin = copy.deepcopy(model)
    assert lstmc.torch.accelerate(model, methods=["loss"]) is model
    for _ in range(4):
        assert_same(model, twin, x)
        torch.testing.assert_close(model.loss(x), twin.loss(x))
    assert (type(model), list(model.state_dict())) == (Scale, ["weight"])
    assert inspect.signature(model.forward) == inspect.signature(twin.forward)
    assert "Scale.loss: native in 2 of 4 calls" in lstmc.torch.explain(model)
    assert vars(lstmc.torch.restore(model)).keys() == vars(twin).keys()


@torch.no_grad()
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_accelerated_and_independent(clone, native_calls):
    model, x = lstmc.torch.accelerate(Scale()), torch.randn(())
    other = clone(model)
    other.shift = 3.0
    for _ in range(3):
        torch.testing.assert_close(other(x), x * model.weight + 3)
    assert native_calls == ["Scale"]


def test_the_parts_within_a_refused_module_are_compiled(native_calls):
    model, x = Around(lambda self, x: (y := self.inner(x))[y > 0], inner=Scale()), torch.randn(3)
    twin = copy.deepcopy(model)
    lstmc.torch.accelerate(model)
    for _ in range(4):
        assert_same(model, twin, x)
    assert native_calls == ["Scale"] * 2
    assert "in PyTorch: test_accelerate.py:" in lstmc.torch.explain(model)


def test_a_side_effect_happens_once_for_each_call():
    log = []
    model = lstmc.torch.accelerate(Around(lambda self, x: log.extend(["ran"]) or -x))
    assert [model(torch.ones(())) for _ in range(6)] == [-1] * len(log)


@torch.no_grad()
def test_an_error_is_pytorch_s_own(native_calls):
    model = lstmc.torch.accelerate(nn.Embedding(3, 2))
    for _ in range(3):
        model(torch.tensor(1))
    with pytest.raises(IndexError):
        model(torch.tensor(3))
    model(torch.tensor(2))
    assert len(native_calls) == 2


@torch.no_grad()
def test_a_part_that_does_not_gain_goes_back_to_pytorch(native_calls, monkeypatch):
    from lstmc.torch import budget, parts

    monkeypatch.setattr(parts, "race", lambda *args: budget.Race(1e-3, 2e-3))
    model = lstmc.torch.accelerate(nn.Tanh())
    for _ in range(5):
        model(torch.ones(()))
    assert not native_calls
    assert "native code took 2 ms, and PyTorch 1 ms" in lstmc.torch.explain(model)


@torch.no_grad()
def test_compiling_stops_when_the_budget_is_spent(traces, monkeypatch):
    from lstmc.torch import budget

    monkeypatch.setattr(budget, "perf_counter", iter(range(0, 10**6, 100)).__next__)
    model = lstmc.torch.accelerate(Around(lambda self, x, word: x * len(word)))
    for count in sorted([*range(12)] * 4):
        assert model(torch.ones(()), "a" * count) == count
    assert len(traces) == 2


@pytest.fixture
def work(monkeypatch):
    """A clock that counts work at fixed prices. A call takes 10 ms in PyTorch, and 1 ms natively."""
    from lstmc.torch import budget, dispatch, execution, parts

    spent = Counter()

    def charge(owner, name, seconds):
        def charged(*args, **kwargs):
            spent[name] += seconds
            return function(*args, **kwargs)

        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, charged)

    charge(parts.Part, "_in_pytorch", 0.01)
    charge(execution.Checked, "__call__", 0.001)
    charge(dispatch.Kind, "run", 0.0005)
    charge(execution.CompiledTrace, "check_course", 0.2)
    charge(execution.CompiledTrace, "__init__", 2)
    monkeypatch.setattr(parts, "race", lambda *args: budget.Race(0.01, 0.001))
    for module in (budget, parts):
        monkeypatch.setattr(module, "perf_counter", spent.total)
    return spent


def summed(self, xs):
    total = 0
    for x in xs:
        total = total + x
    return total


@torch.no_grad()
def test_a_part_that_keeps_meeting_new_shapes_loses_little(work):
    model = lstmc.torch.accelerate(Around(summed))
    shapes = [(30, 2)] * 3 + [(30 + i // 20, 2 + i % 20) for i in range(600)]
    for shape in shapes:
        assert model(torch.ones(shape))[0] == shape[0]
    assert work["__init__"] == 2  # the first trace, which is free
    assert work.total() - 2.2 <= 1.03 * 0.01 * len(shapes) + 1.2  # the credit, and the check that overdraws it


@torch.no_grad()
def test_shapes_with_code_are_found_among_many_without(work, native_calls):
    model = lstmc.torch.accelerate(Around(summed))
    for shape in [(30, 2), (31, 2), (30, 2), *((40 + i, 2) for i in range(10))]:
        model(torch.ones(shape))
    native_calls.clear()
    for index in range(150):
        model(torch.ones((100 + index, 2) if index % 15 else (30, 2)))
    assert len(native_calls) >= 10


@torch.no_grad()
def test_a_shape_that_keeps_coming_earns_its_trace(work, native_calls):
    model = lstmc.torch.accelerate(nn.Tanh())
    for size in [5] * 3 + [6] * 200:
        model(torch.ones(size))
    assert len(native_calls) == 1
    for _ in range(300):
        model(torch.ones(6))
    assert len(native_calls) > 100


@torch.no_grad()
def test_the_inner_parts_of_one_that_mostly_misses_run_natively(work, native_calls):
    model = lstmc.torch.accelerate(Around(lambda self, x, word: self.inner(x) * len(word), inner=Scale()))
    for count in [0] * 4 + sorted([*range(1, 20)] * 4):
        model(torch.ones(3), "a" * count)
    assert native_calls.count("Around") == 4
    assert native_calls.count("Scale") > 60


@torch.no_grad()
def test_threads_and_a_fork_see_no_stand_ins(native_calls):
    model, xs = lstmc.torch.accelerate(Scale()), [torch.randn(size % 5 + 1, 3) for size in range(60)]
    expected = [x * model.weight + 1 for x in xs]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(torch.no_grad()(model), xs)), expected)
    assert native_calls
    if hasattr(os, "fork"):
        if not (child := os.fork()):
            os._exit(not torch.allclose(model(xs[0]), expected[0]))
        assert os.waitpid(child, 0)[1] == 0


@torch.no_grad()
def test_sizes_are_fixed_until_they_change(traces, native_calls):
    model = lstmc.torch.accelerate(nn.Tanh())
    for size in (5, 5, 5, 5, 6, 7, 8):
        torch.testing.assert_close(model(x := torch.randn(size)), x.tanh())
    assert (traces, len(native_calls)) == ([(5,), (11,)], 5)


@torch.no_grad()
def test_a_size_that_python_reads_is_fixed_while_it_follows_a_steady_axis(traces, native_calls):
    model = lstmc.torch.accelerate(Around(lambda self, x, lengths: x[: lengths.max().item()].sum()))
    for longest in (40, 40, 40, 40, 5, 27, 3, 40):
        assert model(torch.ones(40), torch.tensor([longest, 2])) == longest
    assert (traces[0], len(traces), len(native_calls)) == ((40,), 2, 6)


@torch.no_grad()
def test_a_method_of_a_compiled_module_makes_native_calls(native_calls):
    module, x = Scale(), torch.randn(())
    torch.testing.assert_close(lstmc.torch.compile(module, x).loss(x), module.loss(x))
    assert native_calls == ["Scale"] * 2


@pytest.mark.parametrize(
    ("options", "words"), [({"methods": ["fit"]}, "no method 'fit'"), ({"precision": "int8"}, "trace")]
)
def test_misuse_is_refused(options, words):
    with pytest.raises(lstmc.Error, match=words):
        lstmc.torch.accelerate(Scale(), **options)


@pytest.mark.skipif(not CASES.is_dir(), reason=ABSENT)
@pytest.mark.parametrize(
    "name", ["constant_tolist", "counter_attribute", "lengths_max_item", "negative_slice", "value_assert"]
)
def test_one_trace_serves_a_module_that_reads_values_or_counts(name, traces, native_calls):
    from tests.pytorch.module_cases import check

    assert check(name, "compile") == 0
    assert (len(traces), len(native_calls)) == (1, 4)


@torch.no_grad()
def test_each_side_of_a_branch_gets_a_trace_and_a_failed_guard_leaves_no_mark(traces):
    module = Around(lambda self, x: self.total.add_(x if x > 0 else -10 * x) + 0, total=torch.zeros(()))
    fast = lstmc.torch.compile(module, torch.ones(()))
    assert [fast(torch.tensor(x)) for x in (1.0, -1.0, 2.0, -2.0)] == [1, 11, 13, 33]
    assert len(traces) == 2


def test_a_state_that_gives_only_its_shape_may_have_been_through_backward():
    def forward(self, x):
        self.h = (torch.zeros_like(self.h) + x).exp()
        return self.h + 1

    fast = lstmc.torch.compile(Around(forward, h=torch.zeros(())), x := torch.zeros((), requires_grad=True))
    for _ in range(3):
        fast(x).backward()
    assert x.grad == 3


def annealed(self, x, ratio):
    self.temperature *= 0.9
    for row in x.unbind() if ratio > 0.2 else ():
        x = x + torch.where(row < ratio, row / self.temperature, math.exp(-self.temperature))
    return x.clamp(max=9 * ratio)


def test_changing_floats_are_run_time_values(traces):
    module, x = Around(annealed, temperature=1.0), torch.rand(3, 2, requires_grad=True)
    twin, fast = copy.deepcopy(module), lstmc.torch.compile(module, (x, 0.9))
    for ratio in (0.9, 0.8, 0.7, 0.5, 0.3, 0.1, 0.0, 0.6):
        ours, theirs = fast(x, ratio), twin(x, ratio)
        torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in (ours, theirs)])
        assert module.temperature == twin.temperature
    assert len(traces) == 5  # two lengths of the loop for the first ratio and for any, and one with no loop


@pytest.mark.parametrize("entry", ["accelerate", "compile", "trace"])
def test_another_thread_may_use_the_layers_during_a_trace(entry, monkeypatch):
    model, x, uses = Around(lambda self, x: self.inner(x), inner=nn.Linear(2, 1)), torch.ones(2), []
    layer, state = model.inner, lstmc.torch.calls.Call._state

    def use():
        layer(x).backward()
        layer.is_used = True

    def interrupted(call):  # each run of the module ends with this, while its stand-ins are in place
        if call.module is model and layer.weight is not weight:
            uses.append(pool.submit(use).result())
        return state(call)

    weight = layer.weight
    monkeypatch.setattr(lstmc.torch.calls.Call, "_state", interrupted)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        if entry == "accelerate":
            lstmc.torch.accelerate(model)
            for _ in range(3):
                torch.testing.assert_close(model(x), layer(x))
        else:
            getattr(lstmc.torch, entry)(model, x)
    assert layer.bias.grad == len(uses) > 0
    assert layer.is_used


def test_forward_may_wait_for_a_part_in_another_thread(monkeypatch):
    monkeypatch.setattr(lstmc.torch.exclusion, "_PATIENCE_SECONDS", 0.01)
    with ThreadPoolExecutor(1) as pool:
        model, x = Around(lambda self, x: pool.submit(self.inner, x).result(10), inner=Scale()), torch.randn(3)
        twin = copy.deepcopy(model)
        lstmc.torch.accelerate(model)
        for _ in range(4):
            assert_same(model, twin, x)
    assert "TimeoutError" not in (text := lstmc.torch.explain(model))
    assert "fails in PyTorch" not in text


class Noisy(Scale):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, self.training) * self.weight


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_checkpoint_runs_a_call_in_the_same_way_twice(is_reentrant, is_training, native_calls):
    from torch.utils.checkpoint import checkpoint

    model = lstmc.torch.accelerate(Noisy().train(is_training))
    for _ in range(4):
        x = torch.ones(20, 3, requires_grad=True)
        (y := checkpoint(model, x, use_reentrant=is_reentrant)).sum().backward()
        torch.testing.assert_close(x.grad, y)
    assert bool(native_calls) == (is_reentrant and not is_training)


@torch.no_grad()
def test_a_seeded_run_repeats_whatever_the_clock_says(monkeypatch, native_calls):
    from lstmc.torch import budget

    def run(tick):
        monkeypatch.setattr(budget, "perf_counter", itertools.count(step=tick).__next__)
        torch.manual_seed(0)
        model = lstmc.torch.accelerate(Noisy())
        return torch.cat([model(torch.ones(size, 3)) for size in [4] * 3 + [5] * 150])

    assert torch.equal(run(0), run(1000))
    assert len(native_calls) > 2


def test_no_check_moves_a_generator_that_keeps_a_model_in_pytorch():
    ours, theirs = random.Random(0), random.Random(0)
    model = lstmc.torch.accelerate(Around(lambda self, x: x * ours.random()))
    assert [float(model(torch.ones((), dtype=float))) for _ in range(5)] == [theirs.random() for _ in range(5)]
