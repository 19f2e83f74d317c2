"""Modules that use torch.autograd.Function."""

import sys

import pytest

torch = pytest.importorskip("torch")

import lstmc.torch  # noqa: E402
from lstmc.torch.sizes import Trace  # noqa: E402
from tests.pytorch.agreement import Applied, assert_agrees, built  # noqa: E402
from tests.pytorch.around import Around  # noqa: E402


class Several(torch.autograd.Function):
    @staticmethod
    def forward(x, scale, bias, label="unused"):
        return (x * scale + bias).round(), x.sign(), label, x.argmax(-1), x.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[4], None)

    @staticmethod
    def backward(ctx, first, sign, label, index, last):
        masked = last.clone()
        masked[ctx.saved_tensors[0] > 2] = 0
        return first * ctx.scale + masked + sign, None, 3 * first if ctx.needs_input_grad[2] else None, None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        return -g


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return g * Reversed.apply(ctx.saved_tensors[0]) ** 2


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_a_surrogate_gradient_in_a_loop_becomes_a_scan(monkeypatch):
    module, *calls = built("autograd_function")
    monkeypatch.setattr(Trace, "exact", None)  # one loop must serve both lengths
    assert_agrees(module, *calls)


def test_styles_arguments_and_outputs():
    reverse = Reversed.apply

    def function(x, bias):
        first, sign, _, index, last = Several.apply(reverse(x), 2.5, bias)
        return first, sign, index, last * x

    assert_agrees(Applied(function), (leaf(3, 4), leaf(4)), (leaf(5, 4), leaf(4)))
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


def second_derivative(function, x):
    (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x)


@pytest.mark.parametrize("function", [Cube.apply, Exponential.apply], ids=["saved input", "saved output"])
def test_second_derivatives(function):
    fast = assert_agrees(Applied(function), (x := leaf(4),))
    torch.testing.assert_close(second_derivative(fast, x), second_derivative(function, x))


def test_a_backward_that_writes_to_a_buffer_is_refused():
    class Counted(Reversed):
        @staticmethod
        def backward(ctx, g):
            module.count += 1
            return g

    module = Applied(Counted.apply)
    module.register_buffer("count", torch.zeros(()))
    with pytest.raises(lstmc.Error, match=r"Counted\.backward writes"):
        lstmc.torch.compile(module, leaf(3))


@torch.library.custom_op("lstmc_tests::spike", mutates_args=())
def spike(x: torch.Tensor) -> torch.Tensor:
    return (x > 0).to(x.dtype)


spike.register_autograd(
    lambda ctx, g: g * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_an_operator_from_torch_library_keeps_its_backward():
    assert_agrees(Applied(lambda x: spike(x) * x), (leaf(3),), (leaf(5),))


def test_older_ways_to_make_a_tensor():
    def function(x):
        return torch.autograd.Variable(x.sin()) * x + torch.FloatTensor(3).fill_(2) * torch.Tensor(
            torch.full((3,), x[0].detach())
        )

    assert_agrees(Applied(function), (leaf(3),), (leaf(3),))


class Sloped(torch.autograd.Function):
    slope = 1.0

    @staticmethod
    def forward(ctx, x, width):
        ctx.width = width
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        return g * Sloped.slope * (ctx.width if ctx.width > 0 else 3), None


def test_a_backward_follows_what_it_alone_reads_and_tests(monkeypatch):
    x = leaf(3)
    fast = lstmc.torch.compile(Applied(lambda x, width: Sloped.apply(x, width)), (x, 0.9))
    for slope, width in [(1.0, 0.9), (1.0, 0.6), (1.0, 0.3), (1.0, -0.3), (2.0, -0.3)]:
        monkeypatch.setattr(Sloped, "slope", slope)
        gradients = [torch.autograd.grad(f(x, width).sum(), x) for f in (fast, Sloped.apply)]
        torch.testing.assert_close(*gradients)


STRENGTH = 1.0


class Reversal(torch.autograd.Function):
    scale = 1.0

    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return -STRENGTH * Reversal.scale * ctx.owner.rate * g, None


@pytest.mark.parametrize("changed", ["STRENGTH", "scale", "rate"])
def test_a_change_between_forward_and_backward_is_an_error_only_if_backward_reads_it(changed, monkeypatch):
    module = Around(lambda self, x: Reversal.apply(x, self), rate=1.0, unread=0)
    fast = lstmc.torch.compile(module, x := torch.ones(2, requires_grad=True))
    holder = {"STRENGTH": sys.modules[__name__], "scale": Reversal, "rate": module}[changed]
    for value in (2.0, 3.0, 4.0):
        monkeypatch.setattr(holder, changed, value)
        y = fast(x).sum()
        module.unread += 1
        assert torch.autograd.grad(y, x)[0].tolist() == [-value, -value]
    y = fast(x).sum()
    monkeypatch.setattr(holder, changed, 5.0)
    with pytest.raises(lstmc.Error, match="changed since forward"):
        y.backward()
