"""Each rule against PyTorch, through the interpreter."""

import pytest

import lstmc
from lstmc.backend.interpreter import interpret
from lstmc.passes.autodiff.gradient import gradient

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn

UNARY = (
    "abs acos asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log10 log1p log2 reciprocal relu round rsqrt "
    "sigmoid sign sin sinh sqrt square tan tanh trunc neg isnan isinf isfinite sum mean prod max min argmax var std"
)
ACTIVATIONS = "logsigmoid silu mish gelu elu leaky_relu softplus hardtanh"


def rows(x):
    out = torch.zeros(2, 4, 4)
    out[:, 1] = x[:, 0]
    out[:, -1] = out[:, 1] * 2
    out[0] = out[1] + 1
    out[:, :, 1:3] += x[:, :1, :2]
    out[:, ::2] = x[:, :2]
    out[:, :, 0].mul_(3)
    return out


def masked(x):
    y = x.clone()
    y[x > 0.5] = 0
    y[:, torch.tensor([2, 0])] = x[:, :2] * 2
    return y


def stopped(x):
    with torch.no_grad():
        k = x * 2
    q = x * 3
    q.detach_()
    return k * x, x.detach() * x, x.data * x, q * x


def positions(x):
    return x.argsort(-1)[..., :2]


# Each takes x of shape [2, 3, 4], within (0.1, 0.9).
GROUPS = {
    "unary": lambda x: [getattr(torch, name)(x) for name in UNARY.split()],
    "activations": lambda x: [
        *(getattr(F, name)(8 * x - 4) for name in ACTIVATIONS.split()),
        *(F.gelu(x, approximate="tanh"), F.softplus(x, 3, 2), F.elu(x - 0.5, 2), F.glu(x), F.leaky_relu(-x, 0.3)),
        *(x.softmax(1), x.log_softmax(0), x.softmax(1, torch.float64)),
    ],
    "expanded": lambda x: [
        *(f(8 * x - 4) for f in (F.selu, F.celu, F.softsign, F.hardsigmoid, F.hardswish, F.relu6, F.tanhshrink)),
        *(F.prelu(-x, x[0, :, 0]), F.normalize(x), F.rms_norm(x, [4]), F.cosine_similarity(x, x.flip(0))),
        *(F.scaled_dot_product_attention(x, x, x, is_causal=True), F.interpolate(x, scale_factor=2)),
        *(
            F.adaptive_avg_pool1d(x, 1),
            F.adaptive_max_pool1d(x, 3),
            F.adaptive_max_pool2d(x, (2, 1)),
            x.logcumsumexp(1),
            F.adaptive_avg_pool2d(x, (3, 2)),
            F.mse_loss(x, x * x),
            x.repeat_interleave(2, 1),
        ),
        *(F.cross_entropy(x[0], torch.tensor([0, 3, 1])), F.instance_norm(x), x.norm(dim=1), x.nan_to_num()),
    ],
    "binary": lambda x: [
        *(
            f(x, x[0, 0])
            for f in (torch.atan2, torch.pow, torch.logaddexp, torch.maximum, torch.min, torch.lt, torch.ne)
        ),
        *(
            torch.add(x, x, alpha=2),
            torch.sub(x, 1, alpha=3),
            1 - x,
            2**x,
            x**2,
            3 / x,
            (x - 1) % 0.3,
            x.detach() // 0.3,
        ),
        *(torch.div(x - 0.5, 0.17, rounding_mode="trunc"), x.lerp(x * x, 0.3), x.addcmul(x, x, value=2)),
        *(x.clamp(0.3, 0.6), x.clamp(max=x[0] + 0.1), x.clamp_min(0.5), x.masked_fill(x > 0.5, -torch.inf).exp()),
        *(torch.where((x > 0.3) & ~(x > 0.6) | (x < 0.2), x, 0), torch.where(x > 0.5, 1.0, 0.0)),
    ],
    "types": lambda x: [
        *(
            x * torch.arange(4),
            torch.arange(4) / 3,
            torch.arange(4) * 0.5,
            x.double() + x,
            (x * 9).long(),
            x + (x > 0.5),
        ),
        *(
            (x > 0.5).sum(1),
            (x > 0.5).any(1),
            (x > 0.5).cumsum(1),
            x.type_as(x.double()),
            x.to(torch.float64, copy=True),
        ),
        *(x * torch.tensor(2.0, dtype=torch.float64), (x > 0.5) * 2.5, (x > 0.5) * (x < 0.7), 1 - (x > 0.5).float()),
    ],
    "reductions": lambda x: [
        *(x.sum((0, 2), True), x.mean(-1), x.amax((0, 1)), x.amin(1), x.logsumexp(1), x.argmin(1, True), x.prod(1)),
        *(*x.max(1), *x.min(2, True), x.var(1, False), x.std(1, correction=0, keepdim=True), x.cumsum(1), x.cumprod(2)),
        *(*x.topk(2, 1, False), *x.sort(1, True), *(torch.linalg.vector_norm(x, p, 1) for p in (1, 2, 3, torch.inf))),
    ],
    "products": lambda x: [
        *(x @ x.mT, x[0].mm(x[1].T), x[0].mv(x[0, 0]), x[0, 0].dot(x[1, 1]), torch.outer(x[0, 0], x[1, :, 0])),
        *(torch.addmm(x[0, :, 0], x[0], x[1].t(), beta=2, alpha=3), torch.baddbmm(x[..., :3], x, x.mT)),
        *(torch.einsum("bij,bkj->ik", x, x), F.linear(x, x[0], x[1, :, 0])),
        F.bilinear(x[..., :3], x, x, x[:, 0, 0]),
    ],
    "views": lambda x: [
        *(
            x[:, -1],
            x[:, 1:, ::2],
            x[..., -3:-1],
            x[None, :, None].squeeze(),
            x.squeeze(1),
            x.flatten(1),
            x.view(-1, 6),
        ),
        *(x.unflatten(-1, (2, -1)), x.permute(2, 0, 1), x.movedim(0, 2), x.narrow(2, -3, 2), x[:1].expand(2, 5, -1, 4)),
        *(*x.chunk(2, 1), *x.split(3, 2), *x.split([1, 2], 1), *x.unbind(1), x.unfold(2, 2, 1), x.unfold(1, 2, 1)),
        *(x.roll((1, -1), (1, 2)), x.roll(5), x.repeat(2, 1, 2, 1), x.tril(1), x.triu(-1), x[:1].expand_as(x)),
        *(torch.cat([torch.empty(0), x, x], 1), torch.stack([x, x], -1), F.pad(x, (1, -1, 2, 0), value=3)),
        *(F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")),
    ],
    "sources": lambda x: [
        *(x.new_ones(2), x.new_full((2,), 3), torch.zeros_like(x), torch.full_like(x, 2), torch.full((2,), True)),
        *(torch.eye(2, 3), torch.linspace(0, 1, 5), torch.arange(1, 2, 0.25), torch.tensor([1.5, 2]) * x[0, 0, 0]),
    ],
    "indices": lambda x: [
        *(x.gather(2, positions(x)), x.scatter(2, positions(x), 7.0), x.scatter_add(2, positions(x), x[..., 2:])),
        *(
            x[torch.arange(2), torch.tensor([-1, 0])],
            x.index_select(1, torch.tensor([2, 2])),
            F.one_hot(positions(x), 4),
        ),
        F.embedding(positions(x), x[0].T, padding_idx=1),
    ],
    "layers": lambda x: [
        *(
            F.conv1d(x, x, x[:, 0, 0], 2, 2),
            F.conv1d(x, x[..., :3], padding="same"),
            F.conv_transpose1d(x, x.transpose(0, 1)),
        ),
        *(F.conv2d(x, x[:, None, :2, :2], groups=2), F.max_pool1d(x, 2), F.avg_pool2d(x, 2, ceil_mode=True)),
        *(F.layer_norm(x, [3, 4], x[0], x[1]), F.group_norm(x.mT, 2, x[0, 0], x[0, 1]), F.dropout(x, 0.5, False)),
        torch.rnn_relu_cell(x[0], x[1, :, :3], x[0], x[1, :, :3]),
    ],
    "writes": lambda x: [rows(x), masked(x), F.batch_norm(x, None, None, x[0, :, 0], None, True)],
    "stopped": stopped,
}


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return list(self.function(x))


@pytest.mark.parametrize("group", GROUPS)
def test_values_types_and_gradients_are_pytorchs(group):
    from lstmc.torch.calls import Call
    from lstmc.torch.sizes import Trace

    torch.manual_seed(0)
    x, module = (torch.rand(2, 3, 4) * 0.8 + 0.1).requires_grad_(), Wrapped(GROUPS[group])
    expected = dict(enumerate(module(x)))
    seeds = {i: torch.randn_like(y) for i, y in expected.items() if y.is_floating_point()}
    ours = gradient(Trace.exact(Call(module, [x], {})).translation.module)
    found = interpret(ours, {"input0": x.detach().numpy()} | {f"seed_output{i}": s.numpy() for i, s in seeds.items()})
    torch.testing.assert_close({i: torch.tensor(found[f"output{i}"]) for i in expected}, expected, rtol=1e-5, atol=1e-5)
    sum((expected[i] * seed).sum() for i, seed in seeds.items()).backward()
    torch.testing.assert_close(torch.tensor(found["grad_input0"]), x.grad, rtol=1e-4, atol=1e-4)


OUTSIDE = nn.Linear(4, 4)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: [torch.special.bessel_j0(x)], "bessel_j0.default is not supported"),
        (lambda x: [torch.linalg.inv(x[..., :3])], "not supported"),
        (lambda x: [x.sum().gather(0, torch.tensor(0))], "not supported"),
        (lambda x: [F.interpolate(x[None].byte(), (5, 5), mode="bilinear")], "convert them to floats"),
        (lambda x: [x[x > 0]], "torch.where"),
        (lambda x: [x if float(x.sum()) > 0 else -x], "depends on the values"),
        (lambda x: torch.autograd.grad(x.sin().sum(), x), "outside forward"),
        (lambda x: [x.sin().retain_grad()], "outside forward"),
        (lambda x: [OUTSIDE(x)], "ModuleList"),
        (lambda x: [(x * 2).data.mul_(2)], "through detach"),
        (lambda x: [(y := x * 2)[0] * y.detach_()], "detach in place of detach_"),
        (lambda x: [(z := x.detach() * 2).detach().add_(x) * z.add_(1)], "clone it"),
        (lambda x: nn.utils.rnn.pack_padded_sequence(x, [2, 1, 1]), "packed"),
    ],
)
def test_a_refusal_names_the_line(function, words):
    with pytest.raises(lstmc.Error, match=rf"^test_operators.py:{function.__code__.co_firstlineno}: .*{words}"):
        lstmc.torch.compile(Wrapped(function), torch.randn(2, 3, 4, requires_grad=True))


def test_a_bfloat16_result_is_refused():
    scale = torch.ones(3, dtype=torch.bfloat16)
    with pytest.raises(lstmc.Error, match="precision='bfloat16'"):
        lstmc.torch.compile(Wrapped(lambda x: [x.bfloat16() * scale]), torch.randn(3))
