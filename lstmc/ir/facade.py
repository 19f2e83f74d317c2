"""The public names of `lstmc.ir`, which it loads on first use."""

from lstmc.ir.building.builder import Builder
from lstmc.ir.building.rewriting import rewrite
from lstmc.ir.graph import Function, Node, Value
from lstmc.ir.module import Module
from lstmc.ir.ops import Kind, Op
from lstmc.ir.types import TensorType
from lstmc.support.arguments import explained_methods

__all__ = ["Builder", "Function", "Kind", "Module", "Node", "Op", "TensorType", "Value", "rewrite"]

explained_methods()(Module)
# Every node goes through the methods that are left out, so they explain their own failures and need no wrapper.
explained_methods(but=("emit", "apply", "copy", "at"))(Builder)
explained_methods(but=("__init__", "with_shape", "with_dtype"))(TensorType)
