"""Small arrays as text, exact to the bit."""

from __future__ import annotations

import json
import math
import re

import numpy as np

from lstmc.errors import IRError
from lstmc.ir.ops.elementwise import convert
from lstmc.ir.types import BOOL, Array, DType, computation_dtype, is_float

FLAGS = {"true": True, "false": False}
INTEGER = re.compile(r"[+-]?[0-9]{1,30}")

_BITS = re.compile(r"0x[0-9a-fA-F]{1,16}")


def array_text(array: Array) -> str:
    if array.size == 0:
        return "[]"
    if array.ndim:
        return f"[{', '.join(array_text(array[index, ...]) for index in range(len(array)))}]"
    if not is_float(array.dtype):
        return json.dumps(array.item())
    with np.errstate(all="ignore"):
        number = array.astype(computation_dtype(array.dtype))[()]
        text = "-nan" if np.isnan(number) and np.signbit(number) else str(number)
    # A decimal cannot show a NaN's payload, and a few float32 values change on their way back through float64.
    if element(text, array.dtype).tobytes() == array.tobytes():
        return text
    return hex(array.view(f"u{array.itemsize}").item())


def element(text: str, dtype: DType) -> Array:
    """One element, as an array without axes. A hexadecimal number gives the bits."""
    if dtype == BOOL:
        if text not in FLAGS:
            raise IRError(f"expected true or false, but found {text}")
        return np.array(FLAGS[text])
    try:
        if _BITS.fullmatch(text):
            return np.array(int(text, 16), f"u{dtype.itemsize}").view(dtype)
        if not is_float(dtype):
            return np.array(int(text), dtype)
        with np.errstate(all="ignore"):
            rounded = convert(np.array(float(text)), dtype)
        if math.isinf(float(rounded)) and "inf" not in text.lower():
            raise OverflowError
    except OverflowError:
        raise IRError(f"{text} is out of range for {dtype}") from None
    except ValueError:
        raise IRError(f"expected {'a number' if is_float(dtype) else 'an integer'}, but found {text}") from None
    return rounded
