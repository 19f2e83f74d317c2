import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import lstmc

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

SMALL = {"input_size": 3, "hidden_size": 4}


def twins(kind="LSTM", **options):
    """Our module and PyTorch's. The same seed gives them the same parameters."""
    modules = []
    for home in (lstmc.torch, torch.nn):
        torch.manual_seed(0)
        modules.append(getattr(home, kind)(**SMALL, **options))
    return modules


def flat(result):
    y, state = result
    return [y if torch.is_tensor(y) else y.data, *(state if isinstance(state, tuple) else [state])]


def assert_same_results_and_gradients(ours, theirs, call, inputs):
    found = []
    for module in (ours, theirs):
        results = flat(call(module))
        loss = sum((part * torch.linspace(-1, 2, part.numel()).view_as(part)).sum() for part in results)
        found.append([*results, *torch.autograd.grad(loss, [*inputs, *module.parameters()])])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"bidirectional": True, "batch_first": True, "proj_size": 2}),
        ("GRU", {"bias": False, "batch_first": True}),
    ],
)
def test_batched_unbatched_and_packed_input(kind, options):
    ours, theirs = twins(kind, **options)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert repr(ours) == repr(theirs) and isinstance(ours, type(theirs))

    def check(x, prepare=lambda x: x):
        state = [torch.randn_like(part, requires_grad=True) for part in flat(theirs(prepare(x)))[1:]]
        hx = tuple(state) if kind == "LSTM" else state[0]
        assert_same_results_and_gradients(ours, theirs, lambda module: module(prepare(x), hx), [x, *state])

    for shape in [(5, 2, 3), (1, 1, 3), (4, 3)]:
        check(torch.randn(shape, requires_grad=True))
    pack = torch.nn.utils.rnn.pack_padded_sequence
    for lengths, ordered in [([4, 4, 2, 1], True), ([2, 4, 1, 3], False)]:
        check(torch.randn(4, 4, 3, requires_grad=True), lambda x, a=lengths, b=ordered: pack(x, a, enforce_sorted=b))
    packed = torch.nn.utils.rnn.pack_sequence([torch.randn(n, 3) for n in (1, 3, 2)], enforce_sorted=False)
    with torch.no_grad():
        torch.testing.assert_close(*(torch.nn.utils.rnn.pad_packed_sequence(m(packed)[0]) for m in (ours, theirs)))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_gradcheck_to_the_second_order(kind):
    module, _ = twins(kind, dtype=torch.float64)
    names = [name for name, _ in module.named_parameters()]

    def f(x, h, *weights):
        state = (h, 2 * h) if kind == "LSTM" else h
        return tuple(flat(torch.func.functional_call(module, dict(zip(names, weights, strict=True)), (x, state))))

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 2, 3), (1, 2, 4)]]
    assert torch.autograd.gradcheck(f, [*inputs, *module.parameters()])
    assert torch.autograd.gradgradcheck(f, [*inputs, *module.parameters()], fast_mode=True)


def test_training_follows_the_same_loss_curve():
    def train(kind):
        torch.manual_seed(0)
        rnn, head = kind(1, 16, num_layers=2, batch_first=True), torch.nn.Linear(16, 1)
        optimizer = torch.optim.Adam([*rnn.parameters(), *head.parameters()], lr=0.01)
        losses = []
        for step in range(60):
            series = torch.sin(6 * torch.rand(8 + step % 3, 1, 1) + 0.4 * torch.arange(15 + step % 4)[:, None])
            loss = torch.nn.functional.mse_loss(head(rnn(series[:, :-1])[0]), series[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    ours = train(lstmc.torch.LSTM)
    torch.testing.assert_close(ours, train(torch.nn.LSTM), rtol=1e-3, atol=1e-6)
    assert ours[-1] < ours[0] / 5


def test_new_sizes_and_copies_do_not_compile_again(monkeypatch):
    ours, theirs = twins()
    assert_same_results_and_gradients(ours, theirs, lambda module: module(torch.ones(2, 2, 3)), [])
    monkeypatch.setattr("lstmc.torch.autograd.compile", None)
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        x = torch.randn(3, 5, 7).permute(2, 1, 0)
        assert_same_results_and_gradients(module, theirs, lambda module, x=x: module(x), [])


def test_only_what_requires_a_gradient_gets_one():
    ours, theirs = twins()
    x = torch.randn(4, 2, 3)
    for module in (ours, theirs):
        module.weight_ih_l0.requires_grad_(False)
        module(x)[1][1].sum().backward()
    assert ours.weight_ih_l0.grad is None
    torch.testing.assert_close(ours.weight_hh_l0.grad, theirs.weight_hh_l0.grad)
    with torch.inference_mode():
        assert not ours(x)[0].requires_grad
        torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_projection_that_the_loss_does_not_reach_gets_no_gradient():
    for module in twins(proj_size=1):
        module(torch.ones(1, 2, 3))[1][1].sum().backward()
        assert [name for name, weight in module.named_parameters() if weight.grad is None] == ["weight_hr_l0"]


def test_each_call_keeps_its_own_residuals_even_across_threads():
    ours, theirs = twins()
    xs = torch.randn(8, 4, 2, 3)
    losses = [sum(ours(x)[0].sum() for x in xs), sum(theirs(x)[0].sum() for x in xs)]
    for _ in range(2):
        gradients = [
            torch.autograd.grad(*pair, retain_graph=True)
            for pair in zip(losses, (ours.weight_hh_l0, theirs.weight_hh_l0), strict=True)
        ]
        torch.testing.assert_close(*gradients)
    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(ours, xs)), list(map(theirs, xs)))


def test_a_weight_changed_before_the_backward_pass_is_noticed():
    ours, _ = twins()
    y, _ = ours(torch.randn(4, 2, 3))
    with torch.no_grad():
        ours.weight_hh_l0.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_what_the_backward_pass_reads_is_freed_after_it():
    y, _ = twins()[0](torch.randn(4, 2, 3))
    residual = weakref.ref(y.grad_fn.saved_tensors[0].arrays[-1])
    y.sum().backward(retain_graph=True)
    assert residual() is not None
    y.sum().backward()
    assert residual() is None


def test_checkpointing_and_a_lazily_negated_input():
    x = torch.randn(4, 2, 3, requires_grad=True)

    def call(module):
        return torch.utils.checkpoint.checkpoint(module, torch._neg_view(x), use_reentrant=False)

    assert_same_results_and_gradients(*twins(), call, [x])


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_transformations_get_its_own_operators():
    x, forward_ad = torch.randn(4, 2, 3), torch.autograd.forward_ad

    def results(module):
        with forward_ad.dual_level(), torch.no_grad():
            tangent = forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))[0]).tangent
        return tangent, torch.func.grad(lambda x: module(x)[0].sum())(x), torch.jit.trace(module, x[:1])(x)

    torch.testing.assert_close(*map(results, twins("GRU")))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_scripting_is_refused_with_a_remedy(kind):
    ours, _ = twins(kind)
    for module in (ours, model := torch.nn.Sequential(ours)):
        with pytest.raises(lstmc.Error, match=rf"torch.jit.trace, or .* torch.nn.{kind}"):
            torch.jit.script(module)
    assert model[0] is ours


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("used", range(3))
def test_an_unused_output_has_a_zero_cotangent(used, create_graph):
    x = torch.randn(4, 2, 3, dtype=torch.float64, requires_grad=True)
    losses = [flat(module(x))[used].sum() for module in twins(dtype=torch.float64)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, x, create_graph=create_graph) for loss in losses))


def test_torch_compile_leaves_the_module_alone():
    x = torch.randn(4, 2, 3)
    ours, theirs = twins("GRU", bias=False)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(lambda x: ours(x), backend="eager")(x), theirs(x))


def test_the_output_may_be_changed_in_place():
    x = torch.randn(4, 2, 3)
    assert_same_results_and_gradients(*twins("GRU"), lambda module: (module(x)[0].relu_(), ()), [])


def test_dropout_follows_the_mode_and_pytorchs_seed():
    ours, theirs = twins("GRU", num_layers=2, dropout=0.5, dtype=torch.float64)
    x = torch.randn(3, 2, 3, dtype=torch.float64, requires_grad=True)

    def seeded(x, seed=0):
        torch.manual_seed(seed)
        return ours(x)[0]

    assert torch.equal(seeded(x), seeded(x)) and not torch.equal(seeded(x), seeded(x, 1))
    assert torch.autograd.gradcheck(seeded, x)
    torch.testing.assert_close(ours.eval()(x), theirs.eval()(x))


def test_narrow_floats_are_computed_in_float32():
    ours, theirs = twins()
    x = torch.randn(4, 2, 3).bfloat16()
    with torch.autocast("cpu"):
        y = ours(x)[0]
    torch.testing.assert_close(y, theirs(x.float())[0])
    y = ours.bfloat16()(x)[0]
    torch.testing.assert_close(y, theirs.bfloat16().float()(x.float())[0].bfloat16())
    y.sum().backward()
    assert ours.weight_hh_l0.grad.dtype == torch.bfloat16


def test_a_reparametrized_weight_is_used():
    modules = [torch.nn.utils.parametrizations.weight_norm(module, "weight_hh_l0") for module in twins()]
    x = torch.randn(4, 2, 3)
    assert_same_results_and_gradients(*modules, lambda module: module(x), [])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m, x: m(x[..., :2]), r"\[T, B, 3\]"),
        (lambda m, x: m(x[None]), r"\[T, B, 3\]"),
        (lambda m, x: m(x.double()), "float64"),
        (lambda m, x: m(x.numpy()), "tensors"),
        (lambda m, x: m(x.to("meta")), "CPU"),
        (lambda m, x: m(x.to_sparse()), "dense"),
        (lambda m, x: m(x, torch.zeros(2, 2, 4)), "pair"),
        (lambda m, x: m(x, (torch.zeros(1, 5, 4),) * 2), "B = 2"),
        (lambda m, x: m(x[:, 0], (torch.zeros(1, 1, 4),) * 2), "shape"),
        (lambda m, x: lstmc.torch.LSTM(3, 0), "hidden_size"),
        (lambda m, x: lstmc.torch.GRU(3, 4, proj_size=2), "proj_size"),
    ],
)
def test_misuse_is_refused(call, words):
    with pytest.raises(lstmc.Error, match=words):
        call(twins()[0], torch.randn(4, 2, 3))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_batch_first_outputs_have_pytorchs_strides(kind):
    x = torch.randn(2, 5, 3)
    ours, theirs = (module(x)[0] for module in twins(kind, batch_first=True))
    assert ours.stride() == theirs.stride()
    torch.testing.assert_close(ours.transpose(0, 1).view(10, 4), theirs.transpose(0, 1).view(10, 4))


def test_vectorised_jacobians():
    x = torch.randn(3, 2, 3)
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(*(jacobian(lambda x, m=m: m(x)[0], x, vectorize=True) for m in twins("GRU")))


def test_the_meta_device_gives_shapes():
    y, (h, _) = twins()[0].to("meta")(torch.empty(5, 2, 3, device="meta"))
    assert (y.shape, h.shape, y.is_meta) == ((5, 2, 4), (1, 2, 4), True)


def test_fx_records_one_call_and_quantisation_says_that_it_skips_the_layer():
    model, x = torch.nn.Sequential(twins()[0]), torch.randn(5, 2, 3)
    traced = torch.fx.symbolic_trace(model)
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "output"]
    torch.testing.assert_close(traced(x), model(x))
    with pytest.warns(UserWarning, match="leaves lstmc.torch.LSTM in floats"):
        torch.ao.quantization.quantize_dynamic(model)


def test_weight_dropout_may_write_to_the_list_that_pytorch_runs_on():
    def dropped(module):
        module._flat_weights[1] = module.weight_hh_l0 * (torch.arange(4) % 2)
        return module(x)

    x = torch.randn(5, 2, 3, requires_grad=True)
    assert_same_results_and_gradients(*twins(), dropped, [x])
