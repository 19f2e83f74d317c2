"""Modules that use torch.distributions."""

import pytest

torch = pytest.importorskip("torch")

import lstmc.torch  # noqa: E402
from tests.pytorch.agreement import Applied, assert_agrees, built  # noqa: E402

D = torch.distributions


def test_a_likelihood_of_counts():
    assert_agrees(*built("count_likelihood"))


def test_draws_have_their_moments_and_gradients():
    def draws(a):
        return (
            D.Gamma(a, 2.0).rsample(),
            D.Beta(a, 2.0).rsample(),
            D.Poisson(4 * a).sample(),
            D.StudentT(a + 8).rsample(),
        )

    values = torch.tensor([0.1, 1, 3, 40])
    a = values.repeat(20_000, 1).requires_grad_()
    torch.manual_seed(0)
    gamma, beta, poisson, student = lstmc.torch.compile(Applied(draws), a)(a)
    laws = D.Gamma(values, 2.0), D.Beta(values, 2.0), D.Poisson(4 * values), D.StudentT(values + 8)
    pairs = [(x, law.mean) for x, law in zip((gamma, beta, poisson, student), laws, strict=True)]
    pairs += [((x - mean) ** 2, law.variance) for (x, mean), law in zip(pairs, laws, strict=True)]
    pairs += [(torch.autograd.grad(gamma.sum(), a, retain_graph=True)[0], 0.5)]
    pairs += [(torch.autograd.grad(beta.sum(), a)[0], 2 / (values + 2) ** 2)]
    for x, mean in pairs:
        assert ((x.mean(0) - mean).abs() < 4 * x.std(0) / len(x) ** 0.5).all()
