"""`trace` makes a module of a Python function, and `jit` compiles one for each kind of call that it gets."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Protocol, cast

import numpy as np
from cachetools import FIFOCache

from lstmc.compiler.compilation import compile_cached
from lstmc.compiler.inspection import Inspection
from lstmc.compiler.options import Options
from lstmc.compiler.selection import with_passes
from lstmc.errors import Error
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.closures import guarded
from lstmc.frontend.tracing.frames import active
from lstmc.frontend.tracing.modules import Input, Traced, trace_leaves
from lstmc.frontend.tracing.parameters import DynamicAxes, Parameters, Static
from lstmc.frontend.tracing.staging import is_number, is_static, numeric_array
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.frontend.tracing.trees import Structure
from lstmc.ir import Module, TensorType
from lstmc.passes.pipeline import INT8_PRECISION
from lstmc.passes.registry import PassList
from lstmc.runtime.model import Model
from lstmc.support.arguments import check_call, explained, function_name, signature_of
from lstmc.support.concurrency import COMPILER_LOCK
from lstmc.support.guards import Guards

# The caches are bounded, so that a function called with ever new shapes does not hold ever more memory.
_MAX_COMPILED = 512
_MAX_CALL_KEYS = 8192


class Jitted(Protocol):
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def inspect(self, *args: Any, **kwargs: Any) -> Inspection: ...


@explained
def trace(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Module:
    """The module that computes `f`. A leaf of the arguments is an example array, or a `TensorType`.

    Inputs take the names of the parameters, with nested paths joined by dots. Outputs take their dict keys, or
    else `output`, `output.0` and so on.
    """
    leaves, structure = trees.flatten((args, kwargs))
    names = Parameters(f).leaf_names(structure)
    abstract = [
        Input(name, leaf) if isinstance(leaf, TensorType) else _abstract(name, leaf)
        for name, leaf in zip(names, leaves, strict=True)
    ]
    return _trace(f, structure, abstract).module


@explained
def jit(
    f: Callable[..., Any] | EllipsisType = ...,
    *,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    static_argnames: str | Iterable[str] = (),
    precision: str | None = None,
    threads: int | None = None,
    keep_denormals: bool = False,
    passes: PassList | None = None,
    skip: PassList | None = None,
    pipeline: PassList | None = None,
) -> Jitted:
    """`f` as native code, compiled once for each structure, dtype and shape of its arguments.

    `dynamic`, such as `{"x": {0: "T", 1: "B"}}`, names axes whose sizes may change without a new compilation.
    Python numbers are run-time scalars. Bools, strings, None and the arguments in `static_argnames` stay in
    Python, and each new value compiles again. Arrays that `f` closes over are copied in as constants.
    A change to anything that it closes over, or to a file that it read, compiles again.
    `passes`, `skip` and `pipeline` are as for `lstmc.compile`. Passes must keep the inputs and outputs.

    Called within another traced function, it becomes part of that one, and takes its options.
    Without `f`, it gives a decorator that has these options. The result has a method `inspect(*args)`.
    """
    options = Options.checked(
        precision=precision, threads=threads, keep_denormals=keep_denormals, skip=skip, pipeline=pipeline
    )
    decorate = functools.partial(_jitted, with_passes(options, passes), dynamic, static_argnames)
    return cast(Jitted, decorate) if f is ... else decorate(f)


def _jitted(options: Options, dynamic: Any, static_argnames: Any, f: Callable[..., Any]) -> Jitted:
    parameters = Parameters(f, static_argnames)
    cache = _Cache(f, parameters, DynamicAxes(dynamic, parameters), options)

    @functools.wraps(f, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if active.frame is not None:
            if options.precision == INT8_PRECISION and active.derivatives and _tracers((args, kwargs)):
                raise _no_gradient(f)  # it would be the float function's, which is not the one that was asked for
            if options.precision == "float64" != active.precision:
                raise Error(
                    f"{function_name(f)} has precision='float64', which it would lose within another traced function; "
                    "give that precision to the outermost jit, as in jit(grad(f), precision='float64')"
                )
            return _by_value(f, *trees.map_leaves(lambda x: x.copy() if isinstance(x, Tracer) else x, (args, kwargs)))
        return cache.call(*parameters.marked(args, kwargs)) if parameters.static else cache.call(args, kwargs)

    def inspect(*args: Any, **kwargs: Any) -> Inspection:
        """Compile for these arguments without running, and show the result."""
        if active.frame is not None:
            raise Error("inspect needs arrays; call it outside any traced function")
        _check_instance_is_given(f, args, kwargs)
        entry, leaves = cache.find(*parameters.marked(args, kwargs))
        return Inspection(entry.model, entry.inputs(leaves))

    vars(compiled)["inspect"] = inspect
    return cast(Jitted, compiled)


def _check_instance_is_given(f: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Python binds a method, but not its attributes."""
    try:
        check_call(f, args, kwargs)
    except Error as error:
        if "self" not in signature_of(f).parameters:
            raise
        raise Error(f"{error}; a method's inspect takes the instance first, as in cell.step.inspect(cell, x)") from None


def _by_value(f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `f`, and refuse it if it updates an argument in place for its caller, who would never see that."""
    leaves = (*args, *kwargs.values())
    given, held = ([x.place.memory for x in _tracers(tree)] for tree in (leaves, _mutable_parts(leaves)))
    result = f(*args, **kwargs)
    if updated := [memory for memory in given if memory.updates]:
        returned = {x.place for x in _tracers(result)}
        if any(x.updates[-1] not in returned and (x in held or not x.updates[-1].is_read) for x in updated):
            raise Error(
                f"{function_name(f)} updates an argument in place, as `w -= x` does, but a compiled function never "
                "changes its arguments; write `w = w - x`, and return what the caller needs"
            )
    return result


def _tracers(tree: Any) -> list[Tracer]:
    return [leaf for leaf in trees.flatten(tree)[0] if isinstance(leaf, Tracer)]


def _mutable_parts(items: tuple[Any, ...]) -> list[Any]:
    """An array that is passed bare, or in a tuple, is often updated only for the sake of its new value."""
    return [_mutable_parts(x) if isinstance(x, tuple) else x for x in items if not isinstance(x, Tracer)]


def _no_gradient(f: Callable[..., Any]) -> Error:
    return Error(
        f"{function_name(f)} has precision='int8', and a quantised product has no gradient; differentiate the "
        "float function, as in jit(grad(f)), and use int8 for inference"
    )


@dataclass(frozen=True)
class _Entry:
    traced: Traced
    guards: Guards
    model: Model
    places: list[tuple[str, int]]  # each input's name, and its place among the leaves
    scalars: list[str]  # the inputs that are Python numbers; `Model.run` is quicker with arrays

    def inputs(self, leaves: Sequence[Any]) -> dict[str, Any]:
        inputs = {name: leaves[place] for name, place in self.places}
        for name in self.scalars:
            inputs[name] = np.asarray(inputs[name])
        return inputs


class _Cache:
    """No lock is held while the user's function runs, so threads that race may each trace it. One compiles."""

    def __init__(
        self, function: Callable[..., Any], parameters: Parameters, dynamic: DynamicAxes, options: Options
    ) -> None:
        self._function, self._parameters, self._dynamic, self._options = function, parameters, dynamic, options
        self._packed = functools.partial(parameters.mapped, dynamic.packed)
        # A slot for each call's exact shapes, which are quick to read. `lru_cache` needs no lock of ours.
        self._slot = functools.lru_cache(_MAX_CALL_KEYS)(lambda key: list[_Entry]())
        # With symbols for the dynamic axes. It is used only under the compiler's lock.
        self._by_type: FIFOCache[Hashable, _Entry] = FIFOCache(_MAX_COMPILED)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A call with only arrays, by position, has no structure to find, hash and compare.
        leaves: Sequence[Any] = args
        parts: list[Any] = [(x.shape, x.dtype) for x in args if type(x) is np.ndarray]
        if kwargs or len(parts) < len(args):
            leaves, structure = trees.flatten((args, kwargs))
            parts = [structure, *[(x.shape, x.dtype) if type(x) is np.ndarray else _call_key(x) for x in leaves]]
        entry = slot[0] if (slot := self._slot(key := tuple(parts))) else None
        if entry is None or not entry.guards.hold():
            packed = self._packed(args, kwargs)
            if trees.flatten(packed)[1] != trees.flatten((args, kwargs))[1]:
                return self.call(*packed)
            entry = self.find(args, kwargs)[0]
            self._slot(key)[:] = [entry]
        return entry.traced.result(entry.model.run(entry.inputs(leaves)).values())

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Entry, list[Any]]:
        leaves, structure = trees.flatten(self._packed(args, kwargs))
        return self._find(leaves, structure), leaves

    def _find(self, leaves: Sequence[Any], structure: Structure) -> _Entry:
        names = self._parameters.leaf_names(structure)
        self._dynamic.check_used(names)
        abstract = [
            Input(x.name, self._dynamic.applied(x.name, x.type), x.weak) if isinstance(x, Input) else x
            for x in map(_abstract, names, leaves)
        ]
        key = (structure, *[x.key if isinstance(x, Static) else x for x in abstract])
        with COMPILER_LOCK:
            if (earlier := self._by_type.get(key)) and earlier.guards.hold():
                return earlier
            if earlier:
                self._forget_stale()
        roots = [self._function, *_kept_in_python(structure), *(x.value for x in abstract if isinstance(x, Static))]
        outer, active.precision = active.precision, self._options.precision
        try:
            traced, guards = guarded(lambda: _trace(self._function, structure, abstract), roots)
        finally:
            active.precision = outer
        if traced.has_gradient and self._options.precision == INT8_PRECISION:
            raise _no_gradient(self._function)
        places = [(x.name, place) for place, x in enumerate(abstract) if isinstance(x, Input)]
        scalars = [x.name for x in abstract if isinstance(x, Input) and x.weak]
        with COMPILER_LOCK:
            if (entry := self._by_type.get(key)) and entry.guards.hold():
                return entry
            # What changed may have no effect on the graph.
            if earlier and earlier.traced.module == traced.module:
                model = earlier.model
            else:
                model = compile_cached(traced.module, self._options)
            entry = self._by_type[key] = _Entry(traced, guards, model, places, scalars)
            return entry

    def _forget_stale(self) -> None:
        self._slot.cache_clear()
        for key in [key for key, entry in self._by_type.items() if not entry.guards.hold()]:
            del self._by_type[key]


def _kept_in_python(structure: Structure) -> list[Any]:
    """The arguments' dataclasses and named tuples without their leaves, for their methods and static fields."""
    top = structure.one_level()
    own = [top.unflatten([None] * top.num_leaves)] if top and top.type not in (tuple, list, dict) else []
    return own + [kept for child in structure.children() for kept in _kept_in_python(child)]


def _call_key(leaf: Any) -> Any:
    if type(leaf) is float or (type(leaf) is int and abs(leaf) < 2**63):
        return type(leaf)
    if is_static(leaf):
        return leaf
    if isinstance(leaf, Static):
        return (Static, leaf.key)
    try:
        return _abstract("", leaf)
    except Error:
        # No entry has this key, and the search for one reports the fault with the leaf's name.
        return Error


def _abstract(name: str, leaf: Any) -> Any:
    """The `Input` that a leaf becomes, or the leaf itself if it stays in Python."""
    if is_static(leaf) or isinstance(leaf, Static):
        return leaf
    if isinstance(leaf, Tracer):
        return Input(name, leaf.value.type, leaf.weak)
    try:
        return Input(name, TensorType.of(numeric_array(leaf, f"the argument {name!r}")), is_number(leaf))
    except Error as error:
        if isinstance(leaf, int) or hasattr(leaf, "shape"):
            raise
        if isinstance(leaf, np.random.Generator | np.random.RandomState | random.Random):
            raise Error(
                f"{error}, and closing over it would draw once and repeat those numbers in every call; pass an "
                "integer seed, and draw with ops.random from ops.random.key(seed)"
            ) from None
        raise Error(
            f"{error}; close over it, name it in jit's static_argnames, or in a dataclass make it a "
            "field(metadata={'static': True})"
        ) from None


def _trace(f: Callable[..., Any], structure: Structure, abstract: Sequence[Any]) -> Traced:
    def call(leaves: list[Any]) -> Any:
        args, kwargs = structure.unflatten(x.value if isinstance(x, Static) else x for x in leaves)
        return _by_value(f, args, kwargs)

    return trace_leaves(call, abstract)
