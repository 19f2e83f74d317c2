"""Slopes at corners, and mixed types, where a plain formula would differ from PyTorch."""

import pytest

torch = pytest.importorskip("torch")
F, tensor, inf = torch.nn.functional, torch.tensor, torch.inf


def leaf(*rows):
    return tensor(rows, dtype=torch.float32, requires_grad=True)


def left_padded_attention(x):
    allowed = torch.ones(3, 3, dtype=torch.bool).tril() & tensor([False, True, True])
    return F.scaled_dot_product_attention(x[None, None], x[None, None], x[None, None], allowed)


def saturated_cross_entropy(x):
    return F.binary_cross_entropy(x.sigmoid(), tensor([1.0, 0, 0, 1, 1]), reduction="none")


SCALAR, HALVES = tensor(0.1, dtype=torch.float64), torch.full((4,), 300.0).half()
CASES = {
    "slopes": [
        (left_padded_attention, leaf([1, 2], [0, 1], [2, -1])),
        (saturated_cross_entropy, leaf(18, -1, 30, -30, -200)),
        *((f, leaf(100, 3, 0, -3, -100)) for f in (F.celu, F.selu, F.hardswish, F.hardsigmoid, torch.sinc)),
        (torch.xlogy, leaf(0, 0, 2), leaf(0, 3, 3)),
        (F.huber_loss, leaf(inf, 1, 0.5), leaf(0, 0, 0)),
        (torch.std_mean, leaf(2, 2, 2)),
        (lambda x: torch.cdist(x, x, compute_mode="use_mm_for_euclid_dist"), leaf([0, 0], [3, 4])),
        (F.multi_margin_loss, leaf([1, 0, 0.5]), tensor([0])),
        (F.multilabel_margin_loss, leaf([1, 0, 0.5]), tensor([[0, -1, 1]])),
        (lambda x, i: F.max_unpool1d(x, i, 2, 1), leaf([5, 5]), tensor([[1, 1]])),
        (torch.clamp, leaf(0, 2, 3), leaf(1, 1, torch.nan), leaf(1, 1, 4)),
    ],
    "types": [
        (lambda x: torch.div(x, 0.1, rounding_mode="trunc"), tensor([1.0, 2])),
        (lambda x: torch.where(x > 0, 1.5, 2.5), tensor(1.0)),
        (lambda x: x * torch.where(x > 0, 1.5, 2.5).long(), tensor(1.0)),
        (lambda x: (x.norm(), F.normalize(x, dim=0), x / 1e5), HALVES),
        (lambda x: x * 1e5, tensor([0.01]).half()),
        (torch.gt, tensor([0.1]), SCALAR),
        (torch.eq, tensor([2**24 + 1]), tensor([2.0**24])),
        (lambda x: (x > 300, x == -1), tensor([100, 255]).byte()),
        (lambda x: torch.linspace(x, 0, 3, dtype=torch.int64), tensor(4.9)),
        (lambda x: torch.linspace(-2.9, 3.9, 7, dtype=torch.int64), tensor(0)),
        (lambda x: x.byte(), tensor([-1.0, 300])),
        (lambda x, mask: x.index_put((mask,), tensor([9.0]), True), torch.zeros(3), tensor([0, 0, 1]).byte()),
        (lambda x: (x.any(dim=()), x.all(dim=())), tensor([[True, False]])),
    ],
    "extremes": [
        (lambda x: F.adaptive_max_pool1d(x, 2, True), leaf([1, 2, -inf, -inf])),
        (lambda x: F.adaptive_avg_pool1d(x, 3), leaf([1, inf, 2, 3, 4])),
        *((lambda x, mode=mode: F.pad(x, (2, -4), mode), leaf([0, 1, 2, 3, 4])) for mode in ("reflect", "replicate")),
        (lambda x, y: torch.lerp(x, y, 1.0), leaf(1e8), leaf(1)),
        (torch.sign, tensor([torch.nan, -2])),
    ],
}


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize("group", CASES)
def test_corners_are_pytorchs(group):
    from tests.pytorch.operator_samples import Sample, differences

    samples = [Sample(function, (arguments, {})) for function, *arguments in CASES[group]]
    assert [(str(sample), how) for sample, how in differences(samples, {})] == []


def test_a_loss_with_its_own_derivative_runs_in_a_loop_of_any_length():
    import lstmc.torch

    class Looping(torch.nn.Module):
        def forward(self, xs):
            h = loss = torch.zeros_like(xs[0])
            for x in xs:
                h = h / 2 + x
                loss = loss + F.binary_cross_entropy(h.sigmoid(), torch.ones_like(h))
            return loss.sum()

    xs = torch.linspace(-2, 2, 18).reshape(9, 2).requires_grad_()
    traced = lstmc.torch.trace(Looping(), xs)
    assert not isinstance(traced.inputs["xs"].shape[0], int)
