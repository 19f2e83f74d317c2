"""Limits far above real use, so that a damaged or hostile model is refused before it exhausts memory."""

import os
from numbers import Integral

from lstmc.errors import Error

MAX_TENSOR_BYTES = 2**34
MAX_SIZE = 2**31 - 1  # of one symbol, so that every size fits an int32, as exporters assume
MAX_NODES = 2_000_000
MAX_NESTING = 32
MAX_UNROLL = 100_000
MAX_RANK = 16
MOST_THREADS = 64 if os.name == "posix" else 1
MAX_SIZE_TEXT = 2_000  # characters in one symbolic size, which repeated products would grow without bound
MAX_EXPORTED_WEIGHT_BYTES = 2**31 - 2**28  # code reaches its constants by signed 32-bit offsets
MAX_COMPARED_BYTES = 2**30  # of a closed-over array that must be copied, and compared before each call
MAX_JSON_BYTES = 2**27
MAX_LAYER_CALLS = 20_000  # a few nested models, each called many times, would make millions
MAX_TFLITE_OPERATORS = 200_000  # that are emitted; a few subgraphs, each run many times, would make billions
MAX_TFLITE_EXPANSION = 16  # of the data that tensors share, once it is past FREE_EXPANSION_BYTES
MAX_HDF5_ENTRIES = 100_000
MAX_EXPANSION = 200  # of a compressed file, once it is past FREE_EXPANSION_BYTES
FREE_EXPANSION_BYTES = 2**26
HDF5_SECONDS = 30  # and one more for each HDF5_BYTES_A_SECOND
HDF5_BYTES_A_SECOND = 2**23


def checked_steps(max_steps: object) -> int | None:
    if max_steps is None:
        return None
    if isinstance(max_steps, bool) or not isinstance(max_steps, Integral) or not 0 <= int(max_steps) < MAX_SIZE:
        raise Error(f"max_steps must be an integer from 0 to {MAX_SIZE - 1}, not {max_steps!r}")
    return int(max_steps)
