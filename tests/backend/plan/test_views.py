import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lstmc.backend.plan.views import Buffer, Space, merge_axes
from lstmc.ir.shapes.dims import symbol
from lstmc.ir.types import INT64

T, B = symbol("T"), symbol("B")


def whole(*shape):
    return Buffer(Space.WORKSPACE, INT64).whole(shape)


def addresses(view):
    grids = np.indices(view.shape)
    return view.offset + sum(grid * stride for grid, stride in zip(grids, view.strides, strict=True))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data())
def test_a_view_addresses_what_numpy_does(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    view, array = whole(*shape), np.arange(math.prod(shape)).reshape(shape)
    perm = data.draw(st.permutations(range(len(shape))))
    view, array = view.transpose(perm), array.transpose(perm)
    step = data.draw(st.sampled_from([1, 2, -1]))
    array = array[::step]
    view = view.slice(0, 0 if step > 0 else view.shape[0] - 1, len(array), step)
    np.testing.assert_array_equal(addresses(view), array)

    first = data.draw(st.sampled_from([n for n in range(1, array.size + 1) if array.size % n == 0]))
    new_shape = data.draw(st.permutations([first, array.size // first, 1]))
    reshaped = view.reshape(tuple(new_shape))
    assert (reshaped is not None) == np.shares_memory(array, array.reshape(new_shape))
    if reshaped:
        np.testing.assert_array_equal(addresses(reshaped), array.reshape(new_shape))


def test_symbolic_axes_split_and_merge():
    assert whole(T, B, 8).reshape((T * B, 2, 4)).strides == (8, 4, 1)
    assert whole(T, B, 8).slice(2, 4, 4).reshape((T * B, 4)).strides == (8, 1)
    assert whole(T, B, 8).transpose((1, 0, 2)).reshape((T * B, 8)) is None


def test_axes_merge_only_where_every_view_allows():
    dense, bias = whole(T, B, 8), whole(8).broadcast((T, B, 8))
    assert [view.shape for view in merge_axes([dense])] == [(8 * T * B,)]
    assert [view.strides for view in merge_axes([dense, bias])] == [(8, 1), (0, 1)]
