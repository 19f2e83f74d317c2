"""Ready-made modules, for trying the compiler and its passes."""

from lstmc.frontend.workload import unrolled_lstm
from lstmc.support.arguments import publish

__all__ = ["unrolled_lstm"]

publish(globals())
