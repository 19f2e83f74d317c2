"""Modules with complex tensors. `.ci/operators` tries each operator."""

import pytest

torch = pytest.importorskip("torch")

import lstmc.torch  # noqa: E402
from tests.pytorch.agreement import Applied, assert_agrees, built  # noqa: E402


def test_a_complex_mask_between_stft_and_istft():
    assert_agrees(*built("complex_mask"))


def test_an_operator_with_no_complex_rule_is_refused():
    with pytest.raises(lstmc.Error, match=r"test_complex.py:\d+: .*acos.* not supported on complex tensors"):
        lstmc.torch.compile(Applied(lambda x: (1j * x).acos().real), torch.randn(3))
