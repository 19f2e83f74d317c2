"""A call as a graph of PyTorch's operators, with no mutation and with whole recurrent layers, by `torch.export`."""

from __future__ import annotations

import contextlib
import io
import logging
import pickle
import random
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.export import Dim, ExportedProgram

from lstmc.errors import Error
from lstmc.torch.calls import GLOBAL_HOOKS, Call, Layout
from lstmc.torch.courses import Axis as Axis
from lstmc.torch.functions import tracing_functions
from lstmc.torch.operators import rule_for
from lstmc.torch.operators.table import is_complex
from lstmc.torch.origins import source_line, user_line
from lstmc.torch.substitutions import Substitutions

BY_VALUES = "Python code or a size depends on the values in a tensor; use torch.where or a mask, or compile a submodule"
_GRAD_MODE_PASS = "torch._export.passes.replace_set_grad_with_hop_pass.replace_set_grad_with_hop_pass"
_FROZEN_DRAWS = (
    "it draws from Python's or NumPy's random numbers, which would be the same at every call; "
    "draw with PyTorch, as in torch.where(torch.rand(()) < ratio, target, guess)"
)


def export(call: Call, tensors: Sequence[Tensor], dynamic: Mapping[Axis, str]) -> tuple[ExportedProgram, Layout]:
    """The `dynamic` axes stay symbolic unless the module's code needs their values, as a Python loop does."""
    layouts: list[Layout] = []
    hooks = [dict(table) for table in GLOBAL_HOOKS]

    class Flat(torch.nn.Module):
        def forward(self, given: list[Tensor]) -> list[Tensor]:
            before, sizes = _generators(), dict[str, Any]()
            for (place, axis), name in dynamic.items():  # with one symbol for each name, more quotients simplify
                size = given[place].shape[axis]
                torch._check(sizes.setdefault(name, size) == size)  # type: ignore[no-untyped-call]
            with _global_hooks(hooks), tracing_functions(given), Substitutions() as substitutions:
                outputs, layout = call.run(given, is_recorded=True)
            if _generators() != before:
                raise NotImplementedError(_FROZEN_DRAWS)
            substitutions.confirm(outputs)
            layouts.append(layout)
            return outputs

    shapes = [{axis: Dim.AUTO for place, axis in dynamic if place == index} for index in range(len(tensors))]
    try:
        with _quiet(), _unvalidated(), _global_hooks([{}] * len(hooks)), torch.fx.traceback.preserve_node_meta():
            with mock.patch(_GRAD_MODE_PASS, _without_grad_modes):
                program = torch.export.export(Flat(), (list(tensors),), dynamic_shapes=(shapes,), strict=False)
            return _simplified(program), layouts[-1]
    except Error:
        raise
    except Exception as error:
        frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        cause = str(error).strip().partition("\n")[0]
        if "DataDependent" in type(error).__name__:
            cause = BY_VALUES
        raise Error(f"{user_line(frames)}: torch.export cannot trace {type(call.module).__name__}: {cause}") from error


def _without_grad_modes(module: torch.fx.GraphModule, signature: Any) -> Any:
    """`Substitutions` has put their effect into operators. The exporter's own pass for them takes quadratic time."""
    for node in module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        module.graph.erase_node(node)
    module.recompile()
    return module, signature


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def _global_hooks(hooks: Sequence[dict[int, Any]]) -> Iterator[None]:
    """Hooks for all modules must see the user's, and not those that the exporter wraps around them."""

    def install(tables: Sequence[dict[int, Any]]) -> None:
        for table, entries in zip(GLOBAL_HOOKS, tables, strict=True):
            table.clear()
            table.update(entries)

    before = [dict(table) for table in GLOBAL_HOOKS]
    install(hooks)
    try:
        yield
    finally:
        install(before)


@contextlib.contextmanager
def _unvalidated() -> Iterator[None]:
    """By default `torch.distributions` checks its arguments with an `if` on their values."""
    base = torch.distributions.Distribution
    validates = base._validate_args
    base.set_default_validate_args(False)
    try:
        yield
    finally:
        base.set_default_validate_args(validates)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs, warns and prints partial graphs, also about guesses that the user never hears of."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _simplified(program: ExportedProgram) -> ExportedProgram:
    """With PyTorch's own expansion of each operator that has no rule here. That takes a second trace."""
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    unknown = [node for node in nodes if not rule_for(node.target, is_complex=is_complex(node))]
    if all(pure := list(map(_without_write, unknown))):
        for node, target in zip(unknown, pure, strict=True):
            node.target = target
        return program
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.upsample_bilinear2d.vec):
        if not node.meta["val"].is_floating_point():
            raise Error(f"{source_line(node)}: PyTorch interpolates integers in fixed point; convert them to floats")
    # A dropout that drops nothing gives its own operand, where its expansion would give a copy for writes to reach.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.dropout.default):
        if not all(node.args[1:]):
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
    program.graph_module.recompile()
    table: Any = torch.export.default_decompositions()
    has_complex = any(map(is_complex, nodes))
    for target in set(table.keys()) - {node.target for node in unknown}:
        if rule_for(target) or (has_complex and rule_for(target, is_complex=True)):
            table.pop(target)
    with (
        _kept_whole(torch.ops.aten.multi_margin_loss.default),
        _kept_whole(torch.ops.aten.multilabel_margin_loss_forward.default),
    ):
        expanded: ExportedProgram = program.run_decompositions(table)
    return expanded


def _without_write(node: torch.fx.Node) -> Any:
    """The pure operator for one that works in place, if it has a rule and nothing else can see the write."""
    name, _, overload = getattr(node.target, "_name", "").removeprefix("aten::").partition(".")
    source: Any = node.args[0] if name.endswith("_") and node.args and not is_complex(node) else None
    if not isinstance(source, torch.fx.Node) or len(source.users) > 1 or not isinstance(source.target, OpOverload):
        return None
    if name == "detach_":  # as in every `torch.tensor(...)`
        return torch.ops.aten.alias.default if source.target is torch.ops.aten.lift_fresh_copy.default else None
    pure = getattr(getattr(torch.ops.aten, name[:-1], None), overload or "default", None)
    is_fresh = torch.Tag.pointwise in source.target.tags and not source.target._schema.returns[0].alias_info
    has_same_type = all(x.meta["val"].dtype == node.meta["val"].dtype for x in node.all_input_nodes if _is_tensor(x))
    return pure if is_fresh and has_same_type and pure and torch.Tag.pointwise in pure.tags and rule_for(pure) else None


def _is_tensor(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


@contextlib.contextmanager
def _kept_whole(operator: Any) -> Iterator[None]:
    """For an operator that PyTorch expands whatever the table says, by a Python kernel in the place of autograd's."""
    kernel = operator.py_kernels.pop(key := torch._C.DispatchKey.Autograd)
    operator._dispatch_cache.clear()
    try:
        yield
    finally:
        operator.py_impl(key)(kernel)
