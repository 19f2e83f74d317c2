"""Modules with complex tensors. `.ci/operators` tries each operator."""

import pytest

torch = pytest.importorskip("torch")

import lstmc.torch  # noqa: E402
from lstmc.torch.sizes import Trace  # noqa: E402
from tests.pytorch.agreement import Applied, assert_agrees, built  # noqa: E402


def test_a_complex_mask_between_stft_and_istft(monkeypatch):
    monkeypatch.setattr(Trace, "exact", None)  # one trace must serve both sizes
    assert_agrees(*built("complex_mask"))


def test_an_operator_with_no_complex_rule_is_refused():
    with pytest.raises(lstmc.Error, match=r"test_complex.py:\d+: .*acos.* not supported on complex tensors"):
        lstmc.torch.compile(Applied(lambda x: (1j * x).acos().real), torch.randn(3))


class Rotating(torch.nn.Module):
    """A linear recurrent unit, with a complex parameter, argument and results."""

    def __init__(self):
        super().__init__()
        self.rates = torch.nn.Parameter(torch.rand(2, 4))
        self.inp = torch.nn.Linear(4, 4, dtype=torch.complex64)

    def forward(self, xs, h):
        decay, hs = torch.exp(1j * self.rates[1] - self.rates[0]), torch.zeros(xs.shape, dtype=torch.complex64)
        for t, x in enumerate(self.inp(xs.to(h.dtype))):
            hs[t] = h = decay * h + x
        return hs, hs.imag, h.conj()


def test_complex_arguments_and_results_of_a_loop(monkeypatch):
    monkeypatch.setattr(Trace, "exact", None)  # one loop must serve both lengths
    calls = [(torch.randn(t, b, 4), torch.randn(b, 4, dtype=torch.complex64).conj()) for t, b in ((9, 3), (20, 2))]
    assert_agrees(Rotating(), *[(xs, h.requires_grad_()) for xs, h in calls])


def test_views_of_a_complex_argument_keep_their_meaning():
    z = torch.randn(3, dtype=torch.complex64, requires_grad=True)
    assert_agrees(Applied(lambda z: (z, z.conj(), z.real, z.conj().imag)), (z,), (z.detach().conj().requires_grad_(),))


def test_a_hook_between_complex_results_is_refused():
    x = torch.randn(3, requires_grad=True)
    first, second = lstmc.torch.compile(Applied(lambda x: (z := x * 1j, z.exp())), x)(x)
    first.retain_grad()
    with pytest.raises(lstmc.Error, match="would be incomplete"):
        second.abs().sum().backward()
