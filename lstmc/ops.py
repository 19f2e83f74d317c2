"""Array operations with NumPy's names and meanings. They run eagerly on arrays, and are traced under `jit`."""

# ruff: noqa: F403, F405, I001
from lstmc.frontend.tracing import fft as fft, random as random
from lstmc.frontend.tracing.control import scan as scan
from lstmc.frontend.tracing.branching import cond as cond, while_loop as while_loop
from lstmc.frontend.tracing.creation import *
from lstmc.frontend.tracing.elementwise import *
from lstmc.frontend.tracing.indexing import *
from lstmc.frontend.tracing.layers import *
from lstmc.frontend.tracing.products import *
from lstmc.frontend.tracing.reductions import *
from lstmc.frontend.tracing.shapes import *
from lstmc.frontend.tracing.sorting import *

# NumPy's other names for the same operations.
abs, mod, pow, true_divide = absolute, remainder, power, divide
acos, asin, atan, atan2, acosh, asinh, atanh = arccos, arcsin, arctan, arctan2, arccosh, arcsinh, arctanh
array, concat = asarray, concatenate
lgamma = gammaln  # as in C and PyTorch

__all__ = sorted(name for name in globals() if name[0].isalpha())  # pytest adds names such as "@py_builtins"
