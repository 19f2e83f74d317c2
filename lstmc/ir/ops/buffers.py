"""Finds the tensors that a loop's step reads and updates only by index.

A step that fills such a buffer must cost no more than the part that it touches, so no transformation may put an
elementwise op on the whole of it.
"""

from __future__ import annotations

from collections.abc import Collection

from lstmc.ir.graph import Function, Value
from lstmc.ir.ops.control import split_scan_inputs
from lstmc.ir.ops.indexing import GATHER, SCATTER
from lstmc.ir.ops.views import RESHAPE, SLICE, TRANSPOSE


def versions(value: Value) -> list[Value]:
    """`value`, then each tensor that scatters and reshapes made it from, within loops too."""
    found = [value]
    while node := value.producer:
        if node.op in (SCATTER, RESHAPE):
            value = node.operands[0]
        elif (index := node.results.index(value)) < node.attrs.get("carries", 0):
            body = node.attrs["body"]
            within = versions(body.results[index])
            if within[-1] is not split_scan_inputs(node, body.params)[1][index]:
                break
            found += within
            value = split_scan_inputs(node, node.operands)[1][index]
        else:
            break
        found.append(value)
    return found


def indexed_reads(function: Function, buffer: Value, results: Collection[Value] = ()) -> set[Value] | None:
    """The gathers and slices that read `buffer` and its later versions.

    It gives None if anything else reads those, or if one of them is among `results`.
    """
    reads: set[Value] = set()
    pending, seen = [buffer], {buffer}
    while pending:
        value, later = pending.pop(), []
        if value in results:
            return None
        for node in function.users[value]:
            places = [place for place, operand in enumerate(node.operands) if operand is value]
            if node.op is GATHER:
                reads.add(node.result)
            elif node.op is SLICE:
                within = indexed_reads(function, node.result, function.results)
                reads |= {node.result} if within is None else within
            elif node.op in (SCATTER, RESHAPE, TRANSPOSE) and places == [0]:
                later.append(node.result)
            elif "carries" in node.attrs:
                body, first = node.attrs["body"], node.attrs["consts"]
                for place in places:
                    is_carry = 0 <= place - first < node.attrs["carries"]
                    others = [x for index, x in enumerate(body.results) if not (is_carry and index == place - first)]
                    if (within := indexed_reads(body, body.params[place], others)) is None:
                        return None
                    reads |= within
                    later += [node.results[place - first]] if is_carry else []
            else:
                return None
        pending += set(later) - seen
        seen.update(later)
    return reads
