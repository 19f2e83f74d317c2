"""PyTorch's operators in terms of ours. PyTorch expands most of those that have no rule into those that do."""

from lstmc.torch.operators import activations, arithmetic, complex_numbers, layers, movement, random, reductions
from lstmc.torch.operators.table import rule_for

__all__ = ["activations", "arithmetic", "complex_numbers", "layers", "movement", "random", "reductions", "rule_for"]
