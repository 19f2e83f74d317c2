"""LSTM, GRU and RNN."""

from __future__ import annotations

import functools
from typing import Any

from lstmc.frontend.onnx.builder import OnnxBuilder
from lstmc.frontend.onnx.registry import operator
from lstmc.frontend.onnx_recurrent import ATTRIBUTES, recurrent_operator
from lstmc.ir import Value


def _recurrent(kind: str, b: OnnxBuilder, *inputs: Value | None, **attributes: Any) -> list[Value]:
    # The outputs that each state reaches are not known until the whole graph is built. Those in a loop reach none.
    placeholder = ["?"] if b is b.root else []
    return recurrent_operator(b, kind, inputs, attributes, state_outputs=(placeholder, placeholder))


for _kind in ATTRIBUTES:
    operator(_kind)(functools.partial(_recurrent, _kind))
