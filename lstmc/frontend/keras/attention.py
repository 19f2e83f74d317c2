"""Attention: by dot products, additive, and with several heads."""

from __future__ import annotations

from functools import reduce

from lstmc.errors import Error
from lstmc.frontend.keras.calls import LayerCall, Tensor, builds, tensors_in
from lstmc.frontend.keras.description import PROJECTION
from lstmc.frontend.keras.merging import drops_masks
from lstmc.frontend.keras.noise import dropped, rate_of
from lstmc.frontend.library import indexing, normalization, products, reductions
from lstmc.ir import Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Shape
from lstmc.ir.types import BOOL

# From this version, a query with no valid key attends to nothing. Before, it attends to all keys nearly alike.
_NO_KEY_GIVES_ZERO = (3, 16)
# MultiHeadAttention does so from this version, but only if it has dropout or returns its scores.
_NO_KEY_GIVES_ZERO_IN_HEADS = (3, 10)
# Without either, it attends to all keys exactly alike from this version, however large their scores are.
_HEADS_REPLACE_SCORES = (3, 7)
_HEADS_READ_MASKS = (2, 10)
# From this version, MultiHeadAttention removes the masks from the very tensors that it is given. It also takes the
# query's own mask, whatever `query_mask` the call names.
_HEADS_REMOVE_MASKS = (3, 8)
_MASKED_SCORE = -1e9
_ROLES = ("query", "value", "key")


def _weights(c: LayerCall, scores: Value, masks: list[Value], *, zeroes: bool, replaces: bool = False) -> Value:
    """Take a softmax over the keys that all `masks` allow. With `zeroes`, a query that has none gives zero.

    A masked score is lowered, which keeps a trace of a large one, unless the layer `replaces` it.
    """
    b = c.b
    if not masks:
        return reductions.softmax(b, scores)
    valid = reduce(b.and_, masks)
    masked = _MASKED_SCORE if zeroes or replaces else b.add(scores, _MASKED_SCORE)
    weights = reductions.softmax(b, b.select(valid, scores, masked))
    return b.select(valid, weights, 0) if zeroes else weights


def _causal_mask(c: LayerCall, scores: Value) -> Value:
    return c.b.le(indexing.positions(c.b, scores, -1), indexing.positions(c.b, scores, -2))


@builds("Attention", "AdditiveAttention", settings="use_scale", weights="scale")
def _attention(c: LayerCall) -> list[Tensor]:
    b, inputs = c.b, c.tensors(2, 3)
    query, value, key = (c.floats(c.of_rank(x, 3)) for x in (inputs[0], inputs[1], inputs[-1]))
    query_mask, value_mask = c.masks_read(inputs[:2])
    c.config.only(score_mode="dot")
    if c.layer.kind == "Attention":
        scores, scale = products.matmul(b, query, b.swap_axes(key, 1, 2)), c.optional_weight("scale", "use_scale")
        scores = b.mul(scores, scale) if scale else scores
    else:
        terms = b.tanh(b.add(b.expand_dims(query, 2), b.expand_dims(key, 1)))
        scale = c.optional_weight("scale", "use_scale", query.shape[2])
        scores = b.reduce_sum(b.mul(terms, scale) if scale else terms, -1)
    masks = [b.expand_dims(value_mask, 1)] if value_mask else []
    if c.config.get("causal", bool, False) | c.keywords.get("use_causal_mask", bool, False):
        if (3, 0) <= c.version < (3, 0, 5):
            raise Error("Keras 3.0.0 to 3.0.4 do not apply the causal mask reliably; save it with a later version")
        masks.append(_causal_mask(c, scores))
    weights = dropped(c, _weights(c, scores, masks, zeroes=c.version >= _NO_KEY_GIVES_ZERO), rate_of(c, "dropout"))
    y = products.matmul(b, weights, value)
    y = b.select(b.expand_dims(query_mask, 2), y, 0) if query_mask else y
    result = Tensor(y, None if drops_masks(c) else c.masks_passed(inputs)[0])
    return [result, Tensor(weights)] if c.keywords.get("return_attention_scores", bool, False) else [result]


@builds(PROJECTION, weights="kernel bias")
def _projection(c: LayerCall) -> Value:
    raise Error("it is a part of MultiHeadAttention, and cannot be called by itself")


def _projected(c: LayerCall, index: int, x: Value, axes: int, shape: Shape) -> Value:
    """Map the last `axes` axes of `x` to `shape`, with the weights of one of the layer's projections."""
    b, part = c.b, LayerCall(c.context, c.layer.inner[index], [], {})
    kept, summed = x.shape[:-axes], x.shape[-axes:]
    kernel = b.reshape(part.weight("kernel", *summed, *shape), (dims.product(summed), dims.product(shape)))
    y = b.reshape(b.matmul(b.reshape(x, (*kept, dims.product(summed))), kernel), (*kept, *shape))
    return normalization.rescaled(b, y, None, part.optional_weight("bias", "use_bias", *shape))


def _named_mask(c: LayerCall, key: str) -> Value | None:
    return c.b.cast(tensors_in([c.keywords.any(key)])[0].value, BOOL) if key in c.keywords else None


def _head_masks(c: LayerCall, inputs: dict[str, Tensor]) -> list[Value]:
    """Give the masks of the inputs and the call's `attention_mask`, as [batch, 1, queries, keys]."""
    b, masks = c.b, []
    for role, x in inputs.items():
        named = _named_mask(c, f"{role}_mask")
        named = None if role == "query" and c.version >= _HEADS_REMOVE_MASKS else named
        if mask := named or (x.mask if c.version >= _HEADS_READ_MASKS else None):
            masks.append(b.expand_dims(c.fitting(mask, x.value.shape[:2]), 1, 3 if role == "query" else 2))
    c.keywords.skip("key_mask")
    if given := _named_mask(c, "attention_mask"):
        if given.rank not in (2, 3) and (masks or given.rank != 4):
            raise Error(f"its attention_mask is {given.type}, but must be [batch, queries, keys]")
        masks.append(b.expand_dims(given, 1) if given.rank == 3 else given)
    return masks


@builds("MultiHeadAttention", settings="num_heads key_dim value_dim use_bias attention_axes")
def _multi_head_attention(c: LayerCall) -> list[Tensor]:
    b, heads, width = c.b, c.config.count("num_heads"), c.config.count("key_dim")
    given = dict(zip(_ROLES, c.tensors(1, 3) if c.arguments else [], strict=False))
    given |= {role: c.converted(tensors_in([c.keywords.any(role)])[0]) for role in _ROLES if role in c.keywords}
    if not {"query", "value"} <= set(given):
        raise Error("it takes a query and a value")
    query, value, key = (c.floats(c.of_rank(given.get(role, given["value"]), 3)) for role in _ROLES)
    c.config.skip("use_bias", "query_shape", "key_shape", "value_shape")
    c.config.only(use_gate=False)
    c.config.choice("attention_axes", ([1], [-2]), [1])
    shape = tuple(c.config.integers("output_shape")) if "output_shape" in c.config else query.shape[2:]

    query = b.mul(_projected(c, 0, query, 1, (heads, width)), width**-0.5)
    key = _projected(c, 1, key, 1, (heads, width))
    value = _projected(c, 2, value, 1, (heads, c.config.count("value_dim")))
    scores = products.matmul(b, b.swap_axes(query, 1, 2), b.move_axis(key, 1, 3))
    masks = _head_masks(c, given)
    masks += [_causal_mask(c, scores)] if c.keywords.get("use_causal_mask", bool, False) else []
    returns_scores = c.keywords.get("return_attention_scores", bool, False)
    is_plain = not (returns_scores or c.config.number("dropout", 0) > 0)
    zeroes = not is_plain and c.version >= _NO_KEY_GIVES_ZERO_IN_HEADS
    weights = _weights(c, scores, masks, zeroes=zeroes, replaces=is_plain and c.version >= _HEADS_REPLACE_SCORES)
    y = products.matmul(b, dropped(c, weights, rate_of(c, "dropout")), b.swap_axes(value, 1, 2))
    y = _projected(c, 3, b.swap_axes(y, 1, 2), 2, shape)

    if c.version >= _HEADS_REMOVE_MASKS:
        c.context.unmasked.update({x.value: (c.layer, y) for x in given.values() if x.mask})
    result = Tensor(y, given["query"].mask if c.version >= _HEADS_READ_MASKS else None)
    return [result, Tensor(weights)] if returns_scores else [result]
