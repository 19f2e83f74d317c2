"""A layer's parameters under the names that cells, weight dropout, weight norm and pruning give them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

import numpy as np

from lstmc.errors import Error
from lstmc.ir.types import FLOAT64, Array, shape_text

_STEM = r"(?:weight|bias)_(?:ih|hh|hr)(?:_l\d+(?:_reverse)?)?"
_KEY = re.compile(
    rf"(?P<home>(?:.*\.)??)(?:parametrizations\.(?P<wrapped>{_STEM})\.original\d?|(?P<stem>{_STEM})(?:_[gv])?(?:_raw|_orig)?)"
)


def parameters_in(keys: Collection[str]) -> dict[str, dict[str, str]]:
    """For each layer's path, the names of its parameters, each with the name that it is stored under."""
    layers: dict[str, dict[str, str]] = {}
    for found in filter(None, map(_KEY.fullmatch, keys)):
        stem = found["stem"] or found["wrapped"]
        # fastai keeps a raw matrix in the wrapper, beside the layer that it wraps.
        is_beside = found[0].endswith("_raw") and f"{found['home']}module.weight_ih_l0" in keys
        layer, name = layers.setdefault(found["home"] + "module." * is_beside, {}), stem + "_l0" * ("_l" not in stem)
        if layer.setdefault(name, stem) != stem:
            raise Error(f"{found[0]!r} and {found['home'] + layer[name]!r} are the same parameter; keep one")
    return layers


def folded(home: str, stem: str, keys: Collection[str], take: Callable[[str], Array]) -> Array:
    """The parameter as the layer uses it. `take` reads a tensor, and notes that it has been used."""
    key, wrapped = home + stem, f"{home}parametrizations.{stem}.original"

    def is_stored(key: str) -> bool:
        return key in keys or (f"{key}_orig" in keys and f"{key}_mask" in keys)

    def pruned(key: str) -> Array:
        if key in keys:
            return take(key)
        full, mask = take(f"{key}_orig"), take(f"{key}_mask")
        if full.shape != mask.shape:
            raise Error(f"'{key}_mask' has shape {shape_text(mask.shape)}, but must be {shape_text(full.shape)}")
        return np.asarray(full * mask.astype(full.dtype))

    for raw in (f"{key}_raw", f"{home.removesuffix('module.')}{stem}_raw"):
        if raw in keys:
            if key in keys:
                take(key)  # the last training step's copy, with some weights dropped
            return take(raw)
    if is_stored(key):
        return pruned(key)
    for length, direction in ((f"{key}_g", f"{key}_v"), (f"{wrapped}0", f"{wrapped}1")):
        if is_stored(length) and is_stored(direction):
            return _weight_norm(pruned(length), pruned(direction), length)
    found = ", ".join(repr(other) for other in keys if other.startswith((f"{key}_", wrapped)))
    raise Error(
        f"{key!r} is stored as {found}, which is neither weight norm, weight dropout nor pruning; "
        "remove that parametrization before saving, as torch.nn.utils.parametrize.remove_parametrizations does"
    )


def _weight_norm(length: Array, direction: Array, key: str) -> Array:
    """The shape of the lengths shows which axis each is kept along."""
    shape = length.shape or (1,) * direction.ndim
    if len(shape) != direction.ndim or any(n not in (1, full) for n, full in zip(shape, direction.shape, strict=True)):
        raise Error(f"{key!r} has shape {shape_text(shape)}, which does not fit {shape_text(direction.shape)}")
    wide, axes = direction.astype(FLOAT64), tuple(axis for axis, size in enumerate(shape) if size == 1)
    with np.errstate(all="ignore"):
        scale = length.astype(FLOAT64) / np.sqrt(np.sum(wide * wide, axes, keepdims=True))
        return np.asarray(wide * scale).astype(direction.dtype)
