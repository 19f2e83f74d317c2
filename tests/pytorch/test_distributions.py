"""Modules that use torch.distributions."""

import pytest

torch = pytest.importorskip("torch")

from tests.pytorch.agreement import assert_agrees, built  # noqa: E402

D = torch.distributions


def test_a_likelihood_of_counts():
    assert_agrees(*built("count_likelihood"))
