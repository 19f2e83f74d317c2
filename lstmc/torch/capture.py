"""A call as a graph of PyTorch's operators, each of which has a rule here and none of which writes in place.

The module runs once, on tensors that have shapes but no data. Its operators are seen before autograd sees them, so a
layer such as `linear` is still whole. A write to a view becomes a new value of its base (`views.py`), and any other
operator that has no rule is expanded (`expansions.py`).
"""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import pickle
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.utils._python_dispatch import TorchDispatchMode

from lstmc.errors import Error
from lstmc.torch.backward_reads import BackwardReads
from lstmc.torch.calls import Call, Layout
from lstmc.torch.courses import UNINITIALISED, Axis
from lstmc.torch.expansions import expansion, without_write
from lstmc.torch.functions import tracing_functions
from lstmc.torch.operators import rule_for
from lstmc.torch.operators.movement import with_gradient_to
from lstmc.torch.origins import calling_module, current_line, line_of
from lstmc.torch.substitutions import Substitutions, symbolic_math
from lstmc.torch.trees import mapped, tensors_in
from lstmc.torch.views import SCATTERS, View

BY_VALUES = "Python code or a size depends on the values in a tensor; use torch.where or a mask, or compile a submodule"
_FROZEN_DRAWS = (
    "it draws from Python's or NumPy's random numbers, which would be the same at every call; "
    "draw with PyTorch, as in torch.where(torch.rand(()) < ratio, target, guess)"
)
_NOT_HELD = (
    "a tensor that needs a gradient is neither an argument nor held by the module; "
    "keep layers in torch.nn.ModuleList, and parameters in attributes"
)
_HIDDEN_WRITE = (
    "a tensor that needs a gradient is written to through detach, .data or no_grad; "
    "compute a new tensor, or make this update outside forward"
)

# What PyTorch does to an operator before it shows it to a mode.
_EARLY_KEYS = (
    DispatchKey.AutogradFunctionality,
    DispatchKey.AutogradOther,
    DispatchKey.ADInplaceOrView,
    DispatchKey.Conjugate,
    DispatchKey.Negative,
)

aten = torch.ops.aten
_share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


class Captured(NamedTuple):
    """Each node has its result in `meta["val"]`, as a tensor with no data, and its source line in `meta["line"]`."""

    inputs: Sequence[Node]
    nodes: Sequence[Node]  # the others, in order. A constant has its contents in `meta["data"]`.
    outputs: Sequence[Node]
    written: Mapping[int, Node]  # the new contents of inputs, by their places
    layout: Layout
    backward_reads: BackwardReads | None = None


def capture(call: Call, tensors: Sequence[Tensor], dynamic: Mapping[Axis, str]) -> Captured:
    """The `dynamic` axes stay symbolic unless the module's code needs their values, as a Python loop does."""
    generators = _generators()
    # A trace's tensors may have methods of their own for these, which would hide the reads from an `Assumer`.
    plain_reads = mock.patch.multiple(FakeTensor, tolist=Tensor.tolist, numpy=Tensor.numpy)
    try:
        with (
            _quiet(),
            mock.patch.object(torch.distributions.Distribution, "_validate_args", False),  # its checks read values
            plain_reads if call.answers else contextlib.nullcontext(),
            symbolic_math(),
            enable_python_dispatcher(),
            _stand_ins(call, tensors, dynamic) as given,
        ):
            recorder = _GraphRecorder(given)
            with recorder.recording(), tracing_functions(given) as roots, Substitutions() as substitutions:
                outputs, layout = call.run(given, is_recorded=True)
            substitutions.confirm(outputs)
            if _generators() != generators:
                raise NotImplementedError(_FROZEN_DRAWS)
            graph = recorder.captured(outputs, layout)
        return graph._replace(backward_reads=BackwardReads(list(roots))) if roots else graph
    except Error:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if any(word in type(error).__name__ for word in ("DataDependent", "DynamicOutputShape")):
            cause = BY_VALUES
        raise Error(f"{line_of(error)}: cannot trace {type(call.module).__name__}: {cause}") from error


@contextlib.contextmanager
def _stand_ins(call: Call, tensors: Sequence[Tensor], dynamic: Mapping[Axis, str]) -> Iterator[list[Tensor]]:
    """Tensors like these with no data. All that is made within this block has none either."""
    # These load SymPy, which is slow, and which the drop-in layers do without.
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    environment = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    shapes, sizes = call.shapes_of(tensors), dict[str | None, Any]()
    for name, size in {name: shapes[place][axis] for (place, axis), name in dynamic.items()}.items():
        if isinstance(size, int):
            symbol = environment.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC)
            sizes[name] = environment.create_symintnode(symbol, hint=size)
        else:
            symbol = environment.create_unspecified_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC)
            sizes[name] = environment.create_symfloatnode(symbol, hint=size)

    def stand_in(place: int, x: Tensor) -> Tensor:
        shape = [sizes.get(dynamic.get((place, axis)), size) for axis, size in enumerate(x.shape)]
        empty = torch.empty(shape, dtype=x.dtype) if x.is_contiguous() else x.new_empty_strided(x.shape, x.stride())
        if place in call.variable_places and not shape:
            empty.data_in_trace = sizes.get(dynamic.get((place, 0)), shapes[place][0])  # type: ignore[attr-defined]
        return empty.copy_(empty.detach().requires_grad_()) if x.requires_grad else empty  # a leaf takes no writes

    with FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True):
        with torch.enable_grad():
            given = [stand_in(place, x) for place, x in enumerate(tensors)]
        yield given


@dataclass(eq=False)
class _Contents:
    """What a tensor holds now. A view's `node` is stale once its base has been written to."""

    tensor: Tensor
    node: Node
    view: View | None = None
    parent: _Contents | None = None
    version: int = 0  # of the base, when the node was made

    @property
    def base(self) -> _Contents:
        base = self
        while base.parent:
            base = base.parent
        return base


class _GraphRecorder(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._graph = Graph()
        self._contents = {x: _Contents(x, self._source("placeholder", x)) for x in inputs}
        self._inputs = {own: own.node for own in self._contents.values()}
        self._foreign: dict[Tensor, Tensor] = {}  # stand-ins for the tensors that the call does not hold
        self._keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        self._early_keys = functools.reduce(torch.DispatchKeySet.add, _EARLY_KEYS, self._keys[1])
        self._callers: list[Any] = []  # the operators that are being expanded

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch.compile is never at work here, and hiding from it would slow each operator."""
        return False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with torch._C._ForceDispatchKeyGuard(self._keys[0], self._early_keys), self:
            yield

    def captured(self, outputs: Sequence[Tensor], layout: Layout) -> Captured:
        if any(own.tensor.requires_grad and own.tensor.is_leaf for own in self._inputs):
            raise NotImplementedError("it turns on requires_grad for an argument or a parameter; do so between calls")
        results = [self._read(self._contents[self._known(y)]) for y in outputs]
        written = {place: own.node for place, own in enumerate(self._inputs) if own.version}
        nodes = [node for node in self._graph.nodes if node.op != "placeholder"]
        return Captured(list(self._inputs.values()), nodes, results, written, layout)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        with torch._C._ForceDispatchKeyGuard(*self._keys), torch._C.DisableTorchFunction():
            if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
                return self._constant(args[0], func)
            args, kwargs = mapped(self._known, args), mapped(self._known, kwargs or {})
            if func is aten.detach.default and self._is_new(own := self._contents[args[0]]):
                own.tensor = func(*args)  # PyTorch's constructors end so, and nothing else holds their result
                self._contents[own.tensor] = own
                return own.tensor
            if rule_for(func) or rule_for(func, is_complex=True):
                result = func(*args, **kwargs)
                if rule_for(func, is_complex=any(x.is_complex() for x in tensors_in([args, kwargs, result]))):
                    return self._recorded(func, args, kwargs, result)
            self._callers.append(func)
            try:
                return self._rewritten(func, args, kwargs)
            finally:
                self._callers.pop()

    def _is_new(self, own: _Contents) -> bool:
        return own.node.op == "call_function" and not own.node.all_input_nodes and own.tensor is own.node.meta["val"]

    def _rewritten(self, func: Any, args: Any, kwargs: Any) -> Any:
        """In terms of other operators. One that has no expansion either is refused when it is translated."""
        if pure := without_write(func):
            return self._in_place(func, pure, args, kwargs)
        if (expand := expansion(func)) and self._callers.count(func) < 3:
            with self.recording():
                if (result := expand(*args, **kwargs)) is not NotImplemented:
                    return result
        return self._recorded(func, args, kwargs, func(*args, **kwargs))

    def _in_place(self, func: Any, pure: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.detach_.default and args[0].requires_grad and self._has_views(self._contents[args[0]]):
            raise NotImplementedError("a view of this tensor would keep its gradient; use detach in place of detach_")
        outs = [x.name for x in func._schema.arguments if x.is_out]
        targets = [self._contents[x] for x in [kwargs[name] for name in outs] or args[:1]]
        if changes_view := torch.Tag.inplace_view in func.tags and func is not aten.detach_.default:
            if targets[0] in self._inputs:
                raise NotImplementedError("the shape of an argument or of the module's tensor is changed in place")
            targets[0].tensor = former = aten.alias(args[0])
            self._contents[former] = targets[0]
            for node in [node for node in self._graph.nodes if node.meta["val"] is args[0]]:
                node.meta["val"] = former
        with self.recording():
            operands = (former, *args[1:]) if changes_view else args
            results = tensors_in(pure(*operands, **{name: x for name, x in kwargs.items() if name not in outs}))
            if outs and any(own.tensor.shape != y.shape for own, y in zip(targets, results, strict=True)):
                raise NotImplementedError("the tensor that is given as out= has another shape than the result")
        if changes_view:
            self._contents[args[0]] = self._contents[results[0]]
        else:
            for own, y in zip(targets, results, strict=True):
                self._write(own, y)
        return func(*args, **kwargs)  # for autograd's flags, and for PyTorch's own refusals

    def _has_views(self, own: _Contents) -> bool:
        return any(other.parent is own for other in self._contents.values())

    def _write(self, own: _Contents, value: Tensor) -> None:
        if own.base.tensor in self._foreign.values():
            raise NotImplementedError("it writes to a tensor that the module does not hold; make it a buffer")
        is_hidden = own.base.tensor.requires_grad and not (torch.is_grad_enabled() and own.tensor.requires_grad)
        # PyTorch's own functions hide a write only from a tensor whose old values no backward pass reads.
        if is_hidden and len(self._callers) == 1 and not calling_module().startswith("torch.distributions"):
            raise NotImplementedError(_HIDDEN_WRITE)
        with self.recording():
            values = {own: value.to(own.tensor.dtype)}
        while own.view and own.parent:
            values[own.parent], own = self._in_parent(own.view, own.parent, values[own]), own.parent
        nodes = {x: self._read(self._contents[y]) for x, y in values.items()}
        if is_hidden:
            nodes = {own: self._node(with_gradient_to, (nodes[own], own.node), {}, values[own])}
        version = own.version + 1
        for x, node in nodes.items():
            x.node, x.version = node, version

    def _in_parent(self, view: View, parent: _Contents, value: Tensor) -> Tensor:
        if not (scatter := SCATTERS.get(view.func)):
            with self.recording():
                return view.written(parent.tensor, value)  # type: ignore[no-any-return]
        result = parent.tensor.detach()  # the operator itself would refuse complex tensors under autograd
        operands = self._read(parent), self._read(self._contents[value]), *view.args[1:]
        self._contents[result] = _Contents(result, self._node(scatter, operands, view.kwargs, result))
        return result

    def _read(self, own: _Contents) -> Node:
        if own.view and own.parent and own.version != own.base.version:
            if own.view.func is aten.detach.default and own.tensor.requires_grad:
                raise NotImplementedError("the source of a detached view that has a gradient is written to; clone it")
            with self.recording(), torch.set_grad_enabled(own.view.has_autograd):
                again = own.view.of(own.parent.tensor)
            own.node, own.version = self._contents[again].node, own.base.version
        return own.node

    def _recorded(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        operands, results = tensors_in([args, kwargs]), tensors_in(result)
        if not func._schema.is_mutable and (result in self._contents if isinstance(result, Tensor) else not results):
            return result  # an operand that needed no conversion, or an answer about shapes
        if func is aten.empty.memory_format:
            result.data_in_trace = UNINITIALISED
        node = self._node(func, mapped(self._operand, args), mapped(self._operand, kwargs), result)
        for index, y in enumerate(result) if isinstance(result, list | tuple) else [(None, result)]:
            if isinstance(y, Tensor) and y not in self._contents:
                part = node if index is None else self._node(operator.getitem, (node, index), {}, y)
                own = self._contents[y] = _Contents(y, part)
                if (source := next((x for x in operands if _share_memory(x, y)), None)) is not None:
                    own.view = View(func, args, kwargs, source, index, torch.is_grad_enabled())
                    own.parent = self._contents[source]
                    own.version = own.base.version
        return result

    def _operand(self, x: Tensor) -> Node:
        node = self._read(self._contents[x])
        is_stopped = x.requires_grad and not torch.is_grad_enabled()
        return self._node(aten.detach.default, (node,), {}, node.meta["val"]) if is_stopped else node

    def _known(self, x: Tensor) -> Tensor:
        """A tensor from outside the call, such as a global, becomes a constant."""
        if x in self._contents:
            return x
        if isinstance(x, FakeTensor):
            raise NotImplementedError(
                "a tensor is made from another without an operator, or is kept from an earlier call"
            )
        if x.requires_grad:
            raise NotImplementedError(_NOT_HELD)
        if x not in self._foreign:
            self._foreign[x] = self._constant(x, aten.clone)
        return self._foreign[x]

    def _constant(self, data: Tensor, make: Any) -> Tensor:
        with torch.utils._python_dispatch._disable_current_modes():
            copy = data.clone()
        node = self._source("get_attr", x := make(data))
        node.meta["data"] = x.data_in_trace = copy
        self._contents[x] = _Contents(x, node)
        return x  # type: ignore[no-any-return]

    def _source(self, kind: str, x: Tensor) -> Node:
        node = self._graph.create_node(kind, "x")
        node.meta["val"] = x
        return node

    def _node(self, func: Any, args: Any, kwargs: Any, result: Any) -> Node:
        node = self._graph.create_node("call_function", func, args, kwargs, "x")
        node.meta.update(val=result, line=current_line(), caller=self._callers[0] if self._callers else func)
        return node


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drops this thread's log records. Tensors that have no data cannot be formatted, and PyTorch logs their errors."""
    named = [x for x in list(logging.root.manager.loggerDict.values()) if isinstance(x, logging.Logger)]
    thread, loggers = threading.get_ident(), [logging.root, *named]

    def is_foreign(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    with contextlib.ExitStack() as stack:
        for logger in loggers:
            logger.addFilter(is_foreign)
            stack.callback(logger.removeFilter, is_foreign)
        yield
