import re

import numpy as np
import pytest

import lstmc
from lstmc.ir.calling.signature import Signature, as_array

CLEAN = np.arange(6, dtype="float32").reshape(2, 3)
SIGNATURE = Signature.of(
    lstmc.parse("require T >= 2\nfunc @main(%signal: float32[T, B], %state: float32[B, 2*B]) { return }")
)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "given",
    [
        np.asfortranarray(CLEAN),
        CLEAN[::-1].copy()[::-1],
        CLEAN.repeat(2, axis=1)[:, ::2],
        CLEAN.astype(">f4"),
        CLEAN.astype("float64"),
        CLEAN.astype("float16"),
        unaligned(CLEAN),
        np.ma.array(CLEAN),
        [[0, 1, 2], [3, 4, 5]],
    ],
)
def test_any_layout_gives_the_clean_array(given):
    array = as_array(given, CLEAN.dtype, "x")
    np.testing.assert_array_equal(array, CLEAN, strict=True)
    assert type(array) is np.ndarray and array.flags.c_contiguous and array.flags.aligned


def test_a_clean_array_is_not_copied():
    assert as_array(CLEAN, CLEAN.dtype, "x") is CLEAN


def test_integers_are_narrowed_where_they_fit():
    np.testing.assert_array_equal(as_array(np.int64([-5, 7]), np.dtype("int32"), "x"), np.int32([-5, 7]), strict=True)


@pytest.mark.parametrize(
    ("given", "dtype", "mention"),
    [
        (CLEAN, "int32", "astype"),
        (np.int64([2**31]), "int32", "2147483648"),
        ([-1], "uint8", "does not fit"),
        (np.float64([1e300]), "float32", "too large"),
        (CLEAN * 1j, "float32", "real numbers"),
        (CLEAN.astype(object), "float32", "real numbers"),
        ("1.5", "float32", "real numbers"),
        (None, "float32", "real numbers"),
        ([[1], [2, 3]], "float32", "not an array"),
        ([2], "bool", "bool"),
        (np.ma.masked_equal(CLEAN, 1), "float32", "masked"),
    ],
)
def test_a_conversion_that_would_lose_something_is_refused(given, dtype, mention):
    with pytest.raises(lstmc.Error, match=mention):
        as_array(given, np.dtype(dtype), "x")


def test_binding_orders_the_inputs_and_finds_the_sizes():
    arrays, sizes = SIGNATURE.bind({"state": np.zeros((3, 6)), "signal": CLEAN})
    assert (list(arrays), sizes) == (["signal", "state"], {"T": 2, "B": 3})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"signal": (2, 3)}, "missing input 'state'"),
        ({"signal": (2, 3), "stat": (3, 6)}, "did you mean 'state'"),
        ({"signal": (2,), "state": (3, 6)}, "input 'signal' has shape [2], but the model takes [T, B]"),
        ({"signal": (2, 3), "state": (4, 8)}, "B = 3 from input 'signal'"),
        ({"signal": (2, 3), "state": (3, 5)}, "takes [B, 2*B]"),
        ({"signal": (1, 3), "state": (3, 6)}, "needs T >= 2"),
    ],
)
def test_inputs_that_do_not_fit_are_explained(shapes, message):
    with pytest.raises(lstmc.Error, match=re.escape(message)):
        SIGNATURE.bind({name: np.zeros(shape) for name, shape in shapes.items()})


def test_a_vast_broadcast_array_is_refused_before_it_is_copied():
    with pytest.raises(lstmc.Error, match="over the limit of 16 GiB"):
        Signature({"x": lstmc.TensorType(("T", 10))}).bind({"x": np.broadcast_to(np.float32(1), (2**31 - 1, 10))})
