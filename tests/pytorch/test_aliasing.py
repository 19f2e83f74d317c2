"""Writes in place reach the memory that they reach in PyTorch, or are refused."""

import pytest

import lstmc

torch = pytest.importorskip("torch")
nn = torch.nn


class Holding(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.h = function, torch.zeros(2, 3)

    def forward(self, *arguments):
        return self.function(self, *arguments)


def assert_same_as_pytorch(function, scenario, example):
    expected = scenario(Holding(function))
    torch.testing.assert_close(scenario(lstmc.torch.compile(Holding(function), example)), expected)


def writes_to_a_reshaped_input(self, x):
    return x.reshape(-1).relu_()


def writes_to_a_reshaped_result(self, x):
    y = x * 2
    y.T.contiguous().relu_()
    return y


@pytest.mark.parametrize("function", [writes_to_a_reshaped_input, writes_to_a_reshaped_result])
def test_strides_decide_what_a_write_reaches(function):
    def scenario(module):
        # The first numbers are positive, so that they hide where the write goes.
        inputs = [x for sign in (1, -1) for x in (torch.full((2, 3), sign * 1.0), torch.full((3, 2), sign * 1.0).T)]
        inputs.append(-torch.ones(2, 6)[:, :3])
        return [module(x) for x in inputs], inputs

    assert_same_as_pytorch(function, scenario, torch.ones(2, 3))


def test_a_write_reaches_the_operand_of_a_dropout_that_drops_nothing():
    def function(self, x):
        nn.functional.dropout(y := x * 2, 0.5, training=False).add_(1)
        return y

    assert_same_as_pytorch(function, lambda module: module(torch.ones(2, 3)), torch.ones(2, 3))


def test_one_trace_serves_strides_that_make_no_difference(traces):
    def function(self, x):
        y = x * 2
        y += x
        return y.contiguous().reshape(-1).relu_()

    module = lstmc.torch.compile(Holding(function), torch.ones(2, 3))
    for x in (torch.randn(4, 5).T, torch.randn(6, 5)[:, :3]):
        torch.testing.assert_close(module(x), (x * 3).relu().ravel())
    assert len(traces) == 1


def test_a_write_to_overlapping_tensors_is_refused_and_to_interleaved_ones_is_not():
    module = lstmc.torch.compile(Holding(lambda self, x, y: x.add_(1) + y), (torch.ones(3), torch.ones(3)))
    memory = torch.zeros(6)
    assert module(memory[::2], memory[1::2]).tolist() == [1, 1, 1]
    for pair in ((memory[:3], memory[2:5]), (torch.from_numpy(memory.numpy()[1:4]), memory[:3])):
        with pytest.raises(lstmc.Error, match="clone it for each"):
            module(*pair)
    assert memory.tolist() == [1, 0, 1, 0, 1, 0]


def test_a_write_to_an_expanded_tensor_is_refused():
    module = lstmc.torch.compile(Holding(lambda self, x: x[0].add_(1) * 2), torch.ones(2, 3))
    with pytest.raises(lstmc.Error, match="share memory"):
        module(torch.ones(3).expand(2, 3))


def stored(view, stores=lambda h: h):
    def function(self, x):
        h = self.h + x
        self.h = stores(h)
        return view(h)

    return function


def overlapping(self, x):
    h = torch.cat([self.h, x]) + 1
    self.h = h[1:3]
    return h[:2]


@pytest.mark.parametrize(
    "function",
    [
        stored(lambda h: h),
        stored(lambda h: h[:, 1], torch.Tensor.detach),
        overlapping,
        lambda self, x: self.h.add_(x)[1],
        lambda self, x: x.T[1:],
    ],
)
def test_a_result_shares_the_memory_that_it_does_in_pytorch(function):
    def scenario(module):
        x = torch.arange(9.0).reshape(3, 3)[1:]
        module(x).mul_(5)
        return module(x), x, module.h

    assert_same_as_pytorch(function, scenario, torch.ones(2, 3))


@pytest.mark.parametrize("views", [lambda x, y: (y, y[0], y.detach()), lambda x, y: (y[:, 1:], y[:, :2], x[1])])
def test_gradients_pass_through_shared_results(views):
    def scenario(module):
        x = torch.arange(6.0).reshape(2, 3).requires_grad_()
        results = module(x)
        return results, torch.autograd.grad(sum((y * y).sum() for y in results), x)

    assert_same_as_pytorch(lambda self, x: views(x, x.sin()), scenario, torch.ones(2, 3, requires_grad=True))


def test_a_tensor_that_is_written_to_gains_a_history():
    def scenario(module):
        x, out = torch.ones(3, requires_grad=True), torch.zeros(3)
        module(x, out)
        return torch.autograd.grad((out + x).sum(), x)

    example = torch.ones(3, requires_grad=True), torch.zeros(3)
    assert_same_as_pytorch(lambda self, x, out: out.add_(x * 2).sum(), scenario, example)


def test_a_write_shows_through_detach():
    def function(self, x):
        y = x * 2
        row = y.detach()[0]
        return y.relu_() + row

    def scenario(module):
        y = module(x := torch.linspace(-1, 1, 6).reshape(2, 3).requires_grad_())
        return y, torch.autograd.grad(y.square().sum(), x)

    assert_same_as_pytorch(function, scenario, torch.ones(2, 3, requires_grad=True))
