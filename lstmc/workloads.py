"""Ready-made modules, for trying the compiler and its passes."""

from lstmc.frontend.workload import unrolled_lstm

__all__ = ["unrolled_lstm"]
