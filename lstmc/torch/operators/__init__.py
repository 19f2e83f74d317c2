"""PyTorch's operators in terms of ours. PyTorch expands most of those that have no rule into those that do."""

from lstmc.torch.operators import arithmetic, layers, movement, random
from lstmc.torch.operators.table import rule_for

__all__ = ["arithmetic", "layers", "movement", "random", "rule_for"]
