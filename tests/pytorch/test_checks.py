"""A trace is used only where PyTorch runs the same operators, and gives the gradients that PyTorch does."""

import logging
import math
import threading
from math import log2

import numpy as np
import pytest

import lstmc

torch = pytest.importorskip("torch")
Around = pytest.importorskip("tests.pytorch.around").Around
nn = torch.nn

STEPS = 29


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def looping(step):
    def forward(self, x, keep):
        h = torch.zeros_like(x[0])
        for t in range(len(x)):
            h = (step(t, h, keep) + x[t]).tanh()
        return h

    return Around(forward)


@pytest.mark.parametrize(
    "step",
    [
        lambda t, h, keep: h * keep[t] if t % 20 == 19 else h,
        lambda t, h, keep: h * keep[min(t, 15)],
        lambda t, h, keep: h * keep[-15:].mean(),
    ],
    ids=["operator", "index", "shape"],
)
def test_a_mask_of_ones_hides_no_wrong_guess(step):
    module, x, keep = looping(step), torch.randn(21), torch.ones(21)
    fast = lstmc.torch.compile(module, (x, keep))
    fast(x, keep)
    torch.testing.assert_close(fast(x, keep := torch.rand(21)), module(x, keep))


@pytest.mark.parametrize(
    "effect", [lambda h: h.register_hook(torch.neg), lambda h: setattr(h, "data", -h.data), lambda h: h.retain_grad()]
)
def test_an_effect_on_a_tensor_at_a_late_step_is_not_lost(effect):
    module = looping(lambda t, h, keep: (t == 25 and effect(h), h)[1])
    fast = lstmc.torch.compile(module, (torch.randn(20, requires_grad=True), torch.ones(())))
    with pytest.raises(lstmc.Error, match="cannot trace"):
        fast(torch.randn(STEPS, requires_grad=True), torch.ones(()))


def test_a_progress_bar_fixes_no_length():
    tqdm = pytest.importorskip("tqdm").tqdm
    traced = lstmc.torch.trace(Around(lambda self, x: sum(x[t].exp() for t in tqdm(range(len(x))))), torch.ones(20))
    np.testing.assert_allclose(lstmc.compile(traced).run({"input0": np.zeros(50, "float32")})["output"], 50)


def test_rounding_fails_no_right_guess(traces):
    def chaotic(self, x):
        h = x[0]
        for row in x:
            h = torch.sin(9 * h + row)
        return h

    fast = lstmc.torch.compile(Around(chaotic), torch.randn(20, 8))
    assert fast(torch.randn(60, 8)).shape == (8,)
    assert [shape[0] for shape in traces] == [11, 12]


def with_own_seed(self, x):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return x + torch.randn(())


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda self, x: x if type(x) is torch.Tensor else x * x, "other operators"),
        (with_own_seed, "seeds or restores"),
        (lambda self, x: torch.default_generator.manual_seed(0) and x + torch.randn(()), "the same at every"),
    ],
)
def test_a_course_that_only_the_trace_takes_is_refused(forward, words):
    x = torch.ones(())
    with pytest.raises(lstmc.Error, match=words):
        lstmc.torch.compile(Around(forward), x)(x)
    with pytest.raises(lstmc.Error, match=words):
        lstmc.torch.trace(Around(forward), x)


@pytest.mark.parametrize("entry", ["compile", "trace"])
def test_traces_and_checks_neither_use_nor_rewind_the_generator_of_other_threads(entry):
    drawn = []

    class Interrupted(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.tanh:
                worker = threading.Thread(target=lambda: drawn.append(torch.rand(())))
                worker.start()
                worker.join()
            return func(*args, **(kwargs or {}))

    module, x = Around(lambda self, x: torch.tanh(nn.functional.dropout(x) + torch.rand_like(x))), torch.ones(3)
    with Interrupted():
        getattr(lstmc.torch, entry)(module, x)
    drawn.append(torch.rand(()))
    torch.manual_seed(0)
    assert len(drawn) > 2
    assert drawn == [torch.rand(()) for _ in drawn]
    assert torch.random.default_generator is torch.default_generator


def test_a_trace_loses_no_log_record_of_another_thread(caplog):
    runs = []

    def forward(self, x):
        (other := threading.Thread(target=logging.getLogger("service").warning, args=["a request"])).start()
        runs.append(other.join())
        return -x

    lstmc.torch.compile(Around(forward), torch.ones(()))
    assert caplog.messages.count("a request") == len(runs)


def test_forward_may_log_a_tensor(monkeypatch, capsys):
    log = logging.getLogger("model")
    monkeypatch.setattr(log, "propagate", False)  # pytest's handlers would keep the tensors
    monkeypatch.setattr(log, "handlers", [logging.StreamHandler()])

    def forward(self, x):
        log.warning("%.1f %d", x.mean(), (x < 0).sum())
        return -x

    x = torch.ones(3)
    assert torch.equal(lstmc.torch.compile(Around(forward), x)(x), -x)
    assert set(capsys.readouterr().err.splitlines()) == {"1.0 0"}


def test_a_trace_takes_the_course_that_is_not_for_compilers():
    def forward(self, x):
        return x if torch.compiler.is_compiling() else -x

    assert lstmc.torch.compile(Around(forward), x := torch.ones(()))(x) == -1


@torch.no_grad()
def test_the_encoder_s_nested_path_is_refused_even_with_no_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 2, batch_first=True), 1).eval()
    mask = torch.zeros(1, 2, dtype=torch.bool)
    module = Around(lambda self: self.encoder(self.x, src_key_padding_mask=self.mask), encoder=encoder, mask=mask)
    module.x = torch.randn(1, 2, 4)
    with pytest.raises(lstmc.Error, match="enable_nested_tensor=False"):
        lstmc.torch.compile(module.eval(), ())()


def test_an_exact_trace_with_a_wrong_translation_is_refused(monkeypatch):
    from lstmc.torch import translation

    constant = translation.constant
    monkeypatch.setattr(translation, "constant", lambda b, tensor: constant(b, 1.01 * tensor))
    gain, x = torch.ones(2), torch.ones(())
    with pytest.raises(lstmc.Error, match="more than rounding"):
        lstmc.torch.compile(Around(lambda self, x: x * gain), x)(x)


@pytest.mark.parametrize(
    ("step", "max_length", "allowed", "refused", "words"),
    [
        (lambda t, h, keep: 0 * h if t % 80 == 79 else h, None, 79, 80, "another course"),
        (lambda t, h, keep: h, 70, 70, 71, "max_length"),
        (lambda t, h, keep: h + 1 if len(keep) < 4 else h, 40, 4, 3, "another course"),
        (lambda t, h, keep: h * keep[t] if t else h, 40, 1, 41, "max_length"),
    ],
    ids=["periodic", "unchecked", "short", "first step"],
)
def test_a_trace_takes_only_the_lengths_that_it_checked(step, max_length, allowed, refused, words):
    module = looping(step)
    traced = lstmc.torch.trace(module, (torch.randn(20), torch.ones(20)), max_length=max_length)
    model = lstmc.compile(traced, backend="interpreter")

    def run(x):
        return model.run({"input0": x.numpy(), "input1": x.numpy()})["output"]

    np.testing.assert_allclose(run(x := torch.randn(allowed)), module(x, x), atol=1e-5)
    with pytest.raises(lstmc.Error, match=words):
        run(torch.randn(refused))


def test_a_trace_is_limited_by_a_size_that_the_module_singles_out():
    traced = lstmc.torch.trace(Around(lambda self, x: -x if x.shape[0] == 300 else x + 1), torch.ones(5))
    assert [constraint.right for constraint in traced.constraints] == [299]


@pytest.mark.parametrize(
    ("is_special", "longest"),
    [
        (lambda x, steps, t: x.size(0) > 40 and x.shape[0] ** 2 % 97 == 25, 91),
        (lambda x, steps, t: len(steps) * 3 == 183, 60),
        (lambda x, steps, t: len(x) in {77, 90}, 76),
        (lambda x, steps, t: t == 54, 54),
        (lambda x, steps, t: t == 2 * STEPS, 58),
        (lambda x, steps, t, period=30: len(x) > 40 and len(x) % period == 0, 59),
        (lambda x, steps, t: len(x) > 40 and log2(len(x)) % 1 == 0, 63),
    ],
    ids=["computed", "counted", "looked up", "last step", "computed last step", "near constant", "through C"],
)
def test_a_trace_stops_before_a_length_that_the_code_singles_out(is_special, longest):
    def forward(self, x):
        steps = [x[0]]
        for t in range(1, len(x)):
            steps.append(steps[-1] * x[t])
        return -steps[-1] if is_special(x, steps, t) else steps[-1]

    traced = lstmc.torch.trace(Around(forward), torch.ones(20), max_length=100)
    assert max(constraint.right for constraint in traced.constraints) == longest


@pytest.mark.parametrize(
    "is_special",
    [
        lambda n: math.ceil(n / STEPS / 2) * STEPS * 2 == n,
        lambda n: int(n / STEPS / 2) * STEPS * 2 == n,
        lambda n: np.mod(n, 2 * STEPS) == 0,
        lambda n: not divmod(n, 2 * STEPS)[1],
        lambda n: int(n) == 2 * STEPS,
        lambda n: str(n) == "58",
        lambda n: str(n).endswith("58"),
        lambda n: f"{n:03}" in ("058",),
    ],
)
def test_a_length_that_goes_through_c_code_stays_fixed(is_special):
    def forward(self, x):
        return sum(x) * (2 if is_special(len(x)) else 3)

    assert lstmc.torch.trace(Around(forward), torch.ones(9)).inputs["input0"].shape == (9,)


def test_a_plain_conversion_or_another_number_in_c_code_leaves_a_length_free():
    def forward(self, x):
        length, width = int(x.shape[0]), x.shape[1]
        print(f"{len(x)} steps")
        return sum(x[t] / math.sqrt(width) for t in range(length)) / float(length)

    traced = lstmc.torch.trace(Around(forward), torch.ones(9, 32))
    assert traced.inputs["input0"].shape[0] == lstmc.TensorType(("T",)).shape[0]


def test_a_trace_keeps_an_assertion_and_refuses_a_branch():
    def checked(self, x):
        assert x.min() > 0
        return -x

    model = lstmc.compile(lstmc.torch.trace(Around(checked), torch.ones(())), backend="interpreter")
    assert model.run({"input0": np.float32(2)})["output"] == -2
    with pytest.raises(lstmc.Error, match=r"test_checks.py:\d+: a value that Python read"):
        model.run({"input0": np.float32(-2)})
    with pytest.raises(lstmc.Error, match="depends on the values"):
        lstmc.torch.trace(Around(lambda self, x: x if x > 0 else -x), torch.ones(()))


@torch.no_grad()
def test_a_counter_that_only_late_steps_consult_is_followed():
    def forward(self, x):
        h, self.calls = x[0], self.calls + 1
        for t in range(len(x)):
            h = h - x[t] if t > 20 and self.calls > 5 else h + x[t]
        return h

    fast, twin = lstmc.torch.compile(Around(forward, calls=2), x := torch.ones(23)), Around(forward, calls=2)
    assert [fast(x) for _ in range(4)] == [twin(x) for _ in range(4)] == [24, 24, 24, 20]


def test_a_negative_seed_draws_too():
    traced = lstmc.torch.trace(Around(lambda self: torch.rand_like(self.x), x=torch.ones(8)), ())
    assert len(set(lstmc.compile(traced, backend="interpreter").run({"seed": np.int64(-5)})["output"])) == 8


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_output_that_the_loss_leaves_out_sends_no_gradient(create_graph):
    def heads(self, x):
        return (self.unused * x - x).sqrt(), self.used * x + self.rounded.round()

    weights = {name: nn.Parameter(torch.ones(())) for name in ("unused", "used", "rounded")}
    module, x = Around(heads, **weights), torch.tensor(2.0, requires_grad=True)
    found, expected = (
        torch.autograd.grad(model(x)[1], [x, *weights.values()], allow_unused=True, create_graph=create_graph)
        for model in (lstmc.torch.compile(module, x), module)
    )
    assert found == expected == (1, None, 2, 0)


def test_a_hook_on_a_result_that_feeds_another_is_refused():
    def features_and_head(self, x):
        return (features := x.tanh()), 2 * features

    fast = lstmc.torch.compile(Around(features_and_head), x := torch.ones((), requires_grad=True))
    features, head = fast(x)
    head.register_hook(torch.neg)
    head.backward(retain_graph=True)
    features.register_hook(lambda gradient: None)
    del features
    with pytest.raises(lstmc.Error, match="hook"):
        head.backward()


def test_a_trace_frees_only_one_of_two_sizes_that_the_code_compares():
    module = Around(lambda self, x: -x if x.shape[0] == x.shape[1] + 30 else x)
    assert len(lstmc.torch.trace(module, torch.ones(5, 3)).symbols) == 1
