"""Ops that change only how a function is differentiated."""

from __future__ import annotations

from collections.abc import Sequence

from lstmc.errors import Error
from lstmc.ir.graph import Function, Value
from lstmc.ir.op import Kind
from lstmc.ir.ops.attributes import primitive
from lstmc.ir.ops.control import CALL
from lstmc.ir.ops.rules import Backward, Batch, expect
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import TensorType

# A call whose backward pass keeps only the operands, and computes the rest again.
CHECKPOINT = primitive("checkpoint", Kind.STRUCTURE, CALL.infer, batch=CALL.batch)


def _custom_type(
    sizes: Sizes, *operands: TensorType, outputs: int, inputs: int, closed: int, body: Function
) -> Sequence[TensorType]:
    counts = outputs, inputs, closed
    expect(min(counts) >= 0 and sum(counts) <= len(operands), "outputs, inputs and closed exceed the operands")
    found, passed = CALL.infer(sizes, *operands, body=body), operands[: outputs + inputs]
    assert not isinstance(found, TensorType)
    is_alike = len(found) == len(passed) and all(map(sizes.match_types, found, passed))
    expect(is_alike, "the body must return one value like each of the outputs and inputs")
    return passed


def _custom_derivative(back: Backward, index: int) -> Value | None:
    outputs, passed = back.attrs["outputs"], len(back.results)
    if passed <= index < passed + back.attrs["closed"]:
        if passed == outputs:
            raise Error(
                f"{back.b.origin}: a custom_vjp function has no rule for this derivative, as it was traced for fewer "
                "or closes over a value that is being differentiated; take all derivatives of the Python function, as "
                "in grad(grad(f)), and pass such a value as an argument"
            )
        raise Error(
            f"{back.b.origin}: a custom_vjp function closes over a value that is being differentiated, or takes it in "
            "nondiff_argnums, and its rule gives no gradient for that; pass the value as an ordinary argument, or "
            "apply stop_gradient to it"
        )
    if not outputs <= index < passed:
        return None
    if not back.memo:
        back.memo["terms"] = back.b.inline(back.attrs["body"], [*back.cotangents[:outputs], *back.operands[outputs:]])
    term: Value = back.memo["terms"][index]
    return term


def _batch_custom(batch: Batch) -> Sequence[Value]:
    """Each row has its own cotangents. The broadcast of an input that the rows share then sums its gradients."""
    node, passed = batch.node, len(batch.node.results)
    operands = [*map(batch.spread, batch.operands[:passed], node.operands), *batch.operands[passed:]]
    stacked = [True] * passed + [*batch.stacked[passed:]]
    return batch.b.copy(node, operands, body=batch.body(node.attrs["body"], stacked, stacked[:passed]))


# (outputs, inputs, closed, residuals) -> (outputs, inputs), unchanged. Only a backward pass runs the body, with the
# outputs' cotangents in their place, and takes the inputs' cotangents from theirs. `closed` are the other values that
# the outputs were made from, for which a gradient is refused.
CUSTOM_VJP = primitive("custom_vjp", Kind.STRUCTURE, _custom_type, derivative=_custom_derivative, batch=_batch_custom)
