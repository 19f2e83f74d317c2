"""The public names of `lstmc.ir`, which it loads on first use."""

from lstmc.ir.building.builder import Builder
from lstmc.ir.building.rewriting import rewrite
from lstmc.ir.graph import Function, Node, Value
from lstmc.ir.module import Module
from lstmc.ir.ops import Kind, Op
from lstmc.ir.types import TensorType

__all__ = ["Builder", "Function", "Kind", "Module", "Node", "Op", "TensorType", "Value", "rewrite"]
