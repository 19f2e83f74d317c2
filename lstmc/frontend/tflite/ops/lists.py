"""TensorFlow's tensor lists, which the converter leaves as Flex operators in a loop over a batch of any size.

A list is a tensor with a row for each item. An `item_shape` only repeats what the items show.
"""

from __future__ import annotations

from lstmc.frontend.tflite.builder import Item, TfliteBuilder, UnwrittenList
from lstmc.frontend.tflite.table import operator
from lstmc.ir import Value
from lstmc.ir.building.builder import normal_axis


@operator("'FlexTensorListReserve' (Flex)")
def reserve(b: TfliteBuilder, item_shape: Value, length: Value) -> UnwrittenList:
    return UnwrittenList(*b.dims(length, "the length of a list", 1))


@operator("'FlexTensorListFromTensor' (Flex)", "'FlexTensorListStack' (Flex)")
def convert(b: TfliteBuilder, items: Value, item_shape: Value) -> Value:
    return items


@operator("'FlexTensorListGetItem' (Flex)")
def get_item(b: TfliteBuilder, items: Value, index: Value, item_shape: Value) -> Value:
    return b.gather(items, _position(b, items, index))


@operator("'FlexTensorListSetItem' (Flex)", takes="items")
def set_item(b: TfliteBuilder, items: Item, index: Item, item: Item) -> Value:
    row = b.tensor_of(item)
    rows = b.full((items.length, *row.shape), 0, row.dtype) if isinstance(items, UnwrittenList) else b.tensor_of(items)
    return b.scatter(rows, _position(b, rows, b.tensor_of(index)), row)


def _position(b: TfliteBuilder, items: Value, index: Value) -> Value:
    return b.positions(b.reshape(index, ()), items.shape[normal_axis(0, items.rank)])
