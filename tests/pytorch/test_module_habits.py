"""What ordinary modules do around their arithmetic: records, packed sequences, hooks and branches on sizes."""

import dataclasses
import random
import types

import numpy as np
import pytest

import lstmc

torch = pytest.importorskip("torch")
Around = pytest.importorskip("tests.pytorch.around").Around
nn, rnn = torch.nn, torch.nn.utils.rnn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(fast, module, *args):
    from tests.pytorch.whole_models import assert_same_outputs_and_gradients

    assert_same_outputs_and_gradients(fast, module, *args)


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: torch.Tensor


def test_records_are_taken_apart_and_not_frozen():
    config = types.SimpleNamespace(gain=2.0)
    module = Around(lambda self, batch: Batch(batch.x * self.config.gain), config=config)
    fast = lstmc.torch.compile(module, (Batch(torch.zeros(())),))
    assert fast(Batch(torch.tensor(1.0))).x == 2
    config.gain = 3.0
    assert fast(Batch(torch.tensor(5.0))).x == 15


def test_an_argument_whose_entries_are_replaced():
    def step(self, x, state):
        state["h"] = state["h"] + x
        return 2 * x

    state, x = {"h": torch.tensor(1.0)}, torch.tensor(2.0)
    fast = lstmc.torch.compile(Around(step), (x, state))
    assert [fast(x, state), fast(x, state), state["h"]] == [4, 4, 5]


def test_an_object_that_cannot_be_taken_apart_is_refused_as_an_argument():
    class Holder:
        def __init__(self):
            self.x = torch.ones(2)

    with pytest.raises(lstmc.Error, match="given a Holder"):
        lstmc.torch.compile(Around(lambda self, holder: holder.x * 2), (Holder(),))


@pytest.mark.parametrize("draw", [random.random, np.random.rand], ids=["python", "numpy"])
def test_teacher_forcing_by_another_generator_is_refused(draw):
    with pytest.raises(lstmc.Error, match="draw with PyTorch"):
        lstmc.torch.compile(Around(lambda self, x: x if draw() < 0.5 else -x), torch.ones(()))


def test_a_branch_on_a_size_limits_the_trace():
    traced = lstmc.torch.trace(Around(lambda self, x: x * 2 if x.shape[0] < 100 else -x), torch.ones(5))
    with pytest.raises(lstmc.Error, match="99"):
        lstmc.compile(traced, backend="interpreter").run({"input0": np.ones(100, "float32")})


def test_a_warm_up_on_zeros_confirms_no_wrong_guess():
    def total(self, x):
        h = x[0]
        for t in range(1, len(x)):
            h = (h + x[t] if t < 14 else h - x[t]).tanh()
        return h

    fast, x = lstmc.torch.compile(module := Around(total), torch.zeros(5)), torch.randn(16)
    fast(torch.zeros(16))
    torch.testing.assert_close(fast(x), module(x))


def test_a_stored_result_of_another_size_needs_no_new_trace():
    def remembering(self, x):
        self.last = x.tanh()
        return self.last

    fast = lstmc.torch.compile(Around(remembering), torch.ones(3))
    for size in range(2, 14):  # the eighth trace would warn
        torch.testing.assert_close(fast(x := torch.randn(size)), x.tanh())
    assert fast.last.shape == (13,)


def test_sizes_that_must_divide_stay_symbolic():
    def widened(x, factor):
        return nn.functional.conv_transpose1d(x, torch.ones(1, 1, factor), stride=factor)

    def down_and_up(self, x):
        skip = nn.functional.avg_pool1d(x, 4)
        return widened(widened(nn.functional.avg_pool1d(skip, 16).tanh(), 16) + skip, 4)

    traced, x = lstmc.torch.trace(module := Around(down_and_up), torch.randn(1, 1, 128)), torch.randn(1, 1, 320)
    model = lstmc.compile(traced, backend="interpreter")
    np.testing.assert_allclose(model.run({"input0": x.numpy()})["output"], module(x), atol=1e-5)
    with pytest.raises(lstmc.Error, match="//64"):
        model.run({"input0": x.numpy()[..., :100]})


def test_a_compiled_module_within_another():
    inner, x = nn.Linear(2, 2), torch.randn(3, 2)
    inner.register_state_dict_post_hook(lambda module, state, prefix, _: state.update({f"{prefix}mark": x}))
    outer, seen = nn.Sequential(lstmc.torch.compile(inner, x), nn.Tanh()), []
    outer.apply(seen.append)
    assert seen[0] is inner
    assert list(outer.state_dict()) == ["0.weight", "0.bias", "0.mark"]
    assert_same(lstmc.torch.compile(outer, x), nn.Sequential(inner, nn.Tanh()), x)


def test_a_backward_hook_added_later_is_refused_and_not_dropped():
    module, x = nn.Sequential(nn.Linear(2, 2)), torch.randn(3, 2, requires_grad=True)
    fast = lstmc.torch.compile(module, x)
    module[0].register_full_backward_hook(lambda module, inputs, outputs: (2 * inputs[0],))
    with pytest.raises(lstmc.Error, match="backward"):
        fast(x)


def test_a_hook_that_records_is_refused_until_it_is_removed():
    module, x, seen = nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.tensor(0.5), {}
    fast = lstmc.torch.compile(module, x)
    with module[0].register_forward_hook(lambda layer, inputs, y: seen.update(y=y.detach())):
        for _ in range(2):
            with pytest.raises(lstmc.Error, match=r"test_module_habits.py:\d+: a hook or other code keeps a tensor"):
                fast(x)
    module[0].register_forward_hook(lambda layer, inputs, y: setattr(layer, "y", y))
    torch.testing.assert_close((fast(-x), module[0].y), ((-x).tanh().sigmoid(), (-x).tanh()))


def test_a_course_that_depends_on_autograd():
    fast = lstmc.torch.compile(Around(lambda self, x: 2 * x if torch.is_grad_enabled() else 3 * x), x := torch.ones(2))
    assert [fast(x)[0], torch.no_grad()(fast)(x)[0], torch.inference_mode()(fast)(x)[0]] == [2, 3, 3]


def test_a_write_to_a_tensor_of_two_names_is_refused():
    count = torch.zeros(())
    fast = lstmc.torch.compile(Around(lambda self: self.a.add_(1) + self.b, a=count, b=count), ())
    with pytest.raises(lstmc.Error, match="known as a and b"):
        fast()


def test_samples_follow_their_distributions():
    def samples(self, weights):
        normal = torch.distributions.Normal(weights[:, 0], 2 * weights[:, 1])
        drawn = torch.distributions.Categorical(weights).sample()
        hard = nn.functional.gumbel_softmax(weights.log(), hard=True)
        return normal.sample(), nn.functional.one_hot(drawn, 3).float(), hard

    weights = torch.tensor([0.25, 0.75, 0]).repeat(4000, 1)
    # The number of rows is symbolic only if the gradients agree too, which need the `detach` in `gumbel_softmax`.
    traced = lstmc.compile(lstmc.torch.trace(Around(samples), torch.rand(4, 3)), backend="interpreter")
    normal, *choices = traced.run({"input0": weights.numpy(), "seed": np.int64(1)}).values()
    np.testing.assert_allclose([normal.mean(), normal.std()], [0.25, 1.5], atol=0.08)
    np.testing.assert_allclose(np.mean(choices, 1), weights[:2], rtol=0.1)
    with pytest.raises(lstmc.Error, match="weights of multinomial"):
        traced.run({"input0": np.float32([[1, 2, -1]]), "seed": np.int64(1)})


def tagger(self, x, lengths):
    y, (h, _) = self.rnn(rnn.pack_padded_sequence(x, lengths.tolist(), batch_first=True, enforce_sorted=False))
    return *rnn.pad_packed_sequence(y, True, -1.0, x.shape[1] if self.pads else None), h


def test_packed_sequences_within_forward():
    module, x = Around(tagger, rnn=nn.LSTM(2, 3, bidirectional=True), pads=True), torch.randn(4, 6, 2)
    fast = lstmc.torch.compile(module, (torch.randn(3, 5, 2), torch.tensor([5, 2, 3])))
    for lengths in ([1, 6, 3, 3], [2, 1, 4, 3]):
        assert_same(fast, module, x, torch.tensor(lengths))


def test_packed_sequences_as_arguments_and_results():
    def packed(lengths, **options):
        return rnn.pack_padded_sequence(torch.randn(7, len(lengths), 2), lengths, **options)

    module = nn.GRU(2, 3)
    fast = lstmc.torch.compile(module, packed([5, 2]))
    for x in (packed([5, 3, 3]), packed([2, 7, 2, 4], enforce_sorted=False)):
        assert_same(fast, module, x)


def test_padding_is_cut_off_where_pytorch_cuts_it():
    module = Around(tagger, rnn=nn.LSTM(2, 3), pads=False)
    fast = lstmc.torch.compile(module, inputs := (torch.randn(2, 4, 2), torch.tensor([2, 4])))
    for lengths in ([2, 4], [2, 3], [1, 1]):
        assert_same(fast, module, inputs[0], torch.tensor(lengths))
    model = lstmc.compile(lstmc.torch.trace(module, inputs), backend="interpreter")
    with pytest.raises(lstmc.Error, match="total_length"):
        model.run({"input0": inputs[0].numpy(), "input1": np.array([2, 3])})


def written_in_the_middle(x):
    y = x.clone()
    y[..., None, x.shape[0] // 5] = 0
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x.shape[0] // 2],
        lambda x: x.T[None, :, -(x.shape[0] % 3)],
        written_in_the_middle,
        lambda x: nn.functional.layer_norm(x, (4,), eps=1 / x.shape[0]),
        lambda x: x.cumsum(x.shape[0] % 2),
    ],
)
def test_a_formula_of_a_size_is_not_frozen_by_the_operator_that_takes_it(function):
    module = Around(lambda self, x: function(x))
    fast = lstmc.torch.compile(module, torch.randn(12, 4))
    for length in (12, 11, 13, 14, 16):
        torch.testing.assert_close(fast(x := torch.randn(length, 4)), function(x))


def test_a_computed_index_stays_symbolic():
    traced = lstmc.torch.trace(Around(lambda self, x: x[x.shape[0] // 2]), torch.randn(12, 4))
    model = lstmc.compile(traced)
    for x in (torch.randn(5, 4), torch.randn(40, 4)):
        np.testing.assert_array_equal(model.run({"input0": x.numpy()})["output"], x[len(x) // 2])


def test_a_formula_of_an_annealed_number_is_not_frozen():
    module = Around(lambda self, x, t: nn.functional.layer_norm(x, (4,), eps=t * t))
    fast = lstmc.torch.compile(module, (x := torch.randn(3, 4), 1.0))
    for t in (1.0, 0.9, 0.8, 0.7):
        torch.testing.assert_close(fast(x, t), module(x, t))


def test_reading_a_gradient_is_refused():
    module = Around(lambda self, x: x if self.w.grad is None else x + self.w.grad, w=nn.Parameter(torch.ones(3)))
    with pytest.raises(lstmc.Error, match=r"\.grad"):
        lstmc.torch.compile(module, torch.randn(3))


def test_a_test_for_self_attention_is_followed():
    module = Around(lambda self, query, key: 2 * query if query is key else query - key)
    x, y = torch.randn(2, 3)
    fast = lstmc.torch.compile(module, (x, x))
    for pair in [(x, x), (x, y), (y, y)]:
        torch.testing.assert_close(fast(*pair), module(*pair))


def test_an_argument_is_detached_in_place():
    fast = lstmc.torch.compile(Around(lambda self, h: h.detach_() + 1), torch.ones(3, requires_grad=True) * 2)
    assert not fast(h := torch.ones(3, requires_grad=True) * 2).requires_grad
    assert not h.requires_grad


def test_turning_on_requires_grad_is_refused():
    module = Around(lambda self, x: x * self.w.requires_grad_(), w=nn.Parameter(torch.ones(3), requires_grad=False))
    with pytest.raises(lstmc.Error, match="turns on requires_grad"):
        lstmc.torch.compile(module, torch.randn(3))


def test_an_attribute_of_a_tensor_is_refused_where_the_code_names_it():
    fast = lstmc.torch.compile(Around(lambda self, x: x * getattr(x, "gain", 1.0)), x := torch.ones(3))
    x.note = "unread"
    assert fast(x).equal(x)
    x.gain = 2.0
    with pytest.raises(lstmc.Error, match="'gain'"):
        fast(x)


def test_a_counter_is_hashed_without_overflow():
    module = Around(lambda self, x, step: x * (step * 2**61 % 1000))
    fast = lstmc.torch.compile(module, (x := torch.ones(3), 2))
    for step in (2, 3, 8, 9, 10):
        assert fast(x, step).equal(module(x, step))


def test_a_dict_that_the_caller_holds_is_changed_in_place_and_an_attribute_is_deleted():
    def step(self, x):
        self.log["last"] = x + self.pending
        del self.pending
        return x

    module = Around(step, log=(log := {}), pending=torch.ones(3))
    lstmc.torch.compile(module, x := torch.randn(3))(x)
    assert module.log is log
    assert log["last"].equal(x + 1)
    assert not hasattr(module, "pending")


def test_a_dict_that_two_modules_share_and_change_is_refused():
    shared = {}
    writer = Around(lambda self, x: self.shared.update(y=x.sin()), shared=shared)
    module = Around(lambda self, x: self.writer(x) or x + sum(self.shared.values()), shared=shared, writer=writer)
    with pytest.raises(lstmc.Error, match="two names"):
        lstmc.torch.compile(module, x := torch.randn(3))(x)


def test_a_subclass_of_tensor_does_not_get_the_code_of_a_plain_one():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return 2 * result if func is torch.sin else result

    fast = lstmc.torch.compile(Around(lambda self, x: torch.sin(x)), x := torch.randn(3))
    fast(x)
    with pytest.raises(lstmc.Error, match="differ"):
        fast(x.as_subclass(Doubling))


def test_an_attribute_on_a_result_is_refused():
    def tag(self, x):
        (y := x + 1).tag = "made"
        return y

    with pytest.raises(lstmc.Error, match="'tag'"):
        lstmc.torch.compile(Around(tag), x := torch.randn(3))(x)


def test_nested_lists_are_changed_or_replaced_as_in_pytorch():
    def step(self, x):
        self.state["changed"][0] = x + 1
        self.state["replaced"] = [x + 2]
        return x

    changed, replaced = [torch.zeros(3)], [torch.zeros(3)]
    module = Around(step, state={"replaced": replaced, "none": None, "changed": changed})
    lstmc.torch.compile(module, x := torch.randn(3))(x)
    assert module.state["changed"] is changed
    torch.testing.assert_close([changed, replaced, module.state["replaced"]], [[x + 1], [torch.zeros(3)], [x + 2]])


FACTOR = {"late": None}


def late_scaling(y):
    return y if FACTOR["late"] is None else y * FACTOR["late"]


@pytest.mark.parametrize(
    "late",
    [lambda y: -y if y.sum() > 0 else y, lambda y: -y if y.sum().item() > 0 else y, late_scaling],
    ids=["a branch", "a float", "a global"],
)
def test_what_a_known_loop_reads_at_one_new_length_only_is_seen(late, monkeypatch):
    def forward(self, xs):
        total = 0
        for x in xs:
            total = total + x
        return late(total) if len(xs) == 40 else total

    module = Around(forward)
    fast = lstmc.torch.compile(module, torch.ones(20, 2))
    for sign, length in ((1, 20), (1, 21), (1, 22), (-1, 40), (1, 40)):
        try:
            found = fast(xs := sign * torch.ones(length, 2))
        except lstmc.Error as error:
            assert length == 40 and "torch.where" in str(error)
        else:
            torch.testing.assert_close(found, module(xs))
        monkeypatch.setitem(FACTOR, "late", 2.0 if length == 40 else None)
