"""Array operations with NumPy's names and meanings. They run eagerly on arrays, and are traced under `jit`."""

# ruff: noqa: F403, F405, I001
from lstmc.frontend.tracing import fft as fft, random as random
from lstmc.frontend.tracing.control import scan as scan
from lstmc.frontend.tracing.branching import cond as cond, while_loop as while_loop
from lstmc.frontend.tracing.creation import (
    arange as arange,
    asarray as asarray,
    astype as astype,
    eye as eye,
    full as full,
    full_like as full_like,
    linspace as linspace,
    ones as ones,
    ones_like as ones_like,
    zeros as zeros,
    zeros_like as zeros_like,
)
from lstmc.frontend.tracing.elementwise import *
from lstmc.frontend.tracing.indexing import (
    dynamic_slice as dynamic_slice,
    take as take,
    take_along_axis as take_along_axis,
)
from lstmc.frontend.tracing.layers import (
    avg_pool1d as avg_pool1d,
    avg_pool2d as avg_pool2d,
    conv1d as conv1d,
    conv2d as conv2d,
    conv_transpose1d as conv_transpose1d,
    conv_transpose2d as conv_transpose2d,
    layer_norm as layer_norm,
    max_pool1d as max_pool1d,
    max_pool2d as max_pool2d,
    one_hot as one_hot,
)
from lstmc.frontend.tracing.products import (
    dot as dot,
    einsum as einsum,
    matmul as matmul,
    outer as outer,
    tensordot as tensordot,
)
from lstmc.frontend.tracing.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    cummax as cummax,
    cumprod as cumprod,
    cumsum as cumsum,
    log_softmax as log_softmax,
    logcumsumexp as logcumsumexp,
    logsumexp as logsumexp,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    softmax as softmax,
    std as std,
    sum as sum,
    var as var,
)
from lstmc.frontend.tracing.shapes import (
    broadcast_to as broadcast_to,
    concatenate as concatenate,
    diff as diff,
    expand_dims as expand_dims,
    flip as flip,
    hstack as hstack,
    moveaxis as moveaxis,
    pad as pad,
    ravel as ravel,
    repeat as repeat,
    reshape as reshape,
    roll as roll,
    split as split,
    squeeze as squeeze,
    stack as stack,
    swapaxes as swapaxes,
    tile as tile,
    transpose as transpose,
    tril as tril,
    triu as triu,
    unstack as unstack,
    vstack as vstack,
)
from lstmc.frontend.tracing.sorting import argsort as argsort, sort as sort, top_k as top_k

# NumPy's other names for the same operations.
abs, mod, pow, true_divide = absolute, remainder, power, divide
acos, asin, atan, atan2, acosh, asinh, atanh = arccos, arcsin, arctan, arctan2, arccosh, arcsinh, arctanh
array, concat = asarray, concatenate
lgamma = gammaln  # as in C and PyTorch

__all__ = sorted(name for name in globals() if name[0].isalpha())  # pytest adds names such as "@py_builtins"
