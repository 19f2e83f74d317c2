"""The functions of an ONNX backend, so that ONNX's test suite and other tools can run lstmc.

Keyword arguments go to `lstmc.compile`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.backend.base import BackendRep, namedtupledict

from lstmc.compiler.compilation import compile
from lstmc.errors import Error
from lstmc.frontend.onnx import unsupported
from lstmc.ir.calling.signature import name_list, to_numpy
from lstmc.ir.onnx.writer import type_proto
from lstmc.ir.types import TensorType
from lstmc.support.arguments import explained

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model = compile(model, **options)
        bound = {tensor.name for tensor in model.graph.initializer}.union(options.get("constants") or ())
        self._names = [value.name for value in model.graph.input if value.name not in bound]
        self._output_names = [value.name for value in model.graph.output]
        self._outputs = namedtupledict("Outputs", self._output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a dict by name, or one array. Outputs index by name too."""
        if kwargs:
            raise Error(f"run takes no options, but is given {name_list(list(kwargs))}; pass them to prepare")
        outputs = self._model.run(_by_name(self._names, inputs))
        return self._outputs(*(outputs[name] for name in self._output_names))


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if not isinstance(inputs, Mapping):
        listed = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(listed) != len(names):
            raise Error(f"{len(listed)} inputs are given, but the model takes {len(names)}: {name_list(names)}")
        return dict(zip(names, listed, strict=True))
    if missing := [name for name in names if name not in inputs]:
        raise Error(f"missing input {name_list(missing)}; the model takes {name_list(names)}")
    return inputs


@explained
def supports_device(device: str) -> bool:
    """Whether `device` names the CPU, the only device that lstmc runs on."""
    return device in ("CPU", "CPU:0")


@explained
def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether lstmc knows every operator and attribute in the model."""
    return supports_device(device) and not unsupported(model)


@explained
def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
    """Return an object whose `run` evaluates the model. The options are those of `lstmc.compile`."""
    if not supports_device(device):
        raise Error(f"lstmc runs on the device 'CPU', not on {device!r}")
    if not isinstance(model, onnx.ModelProto):
        raise Error(f"the model must be an onnx.ModelProto, not {type(model).__name__}; read it with onnx.load")
    # ONNX's test runner passes its own tolerances along with the backend's options.
    return _Prepared(model, {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")})


@explained
def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Prepare the model, and run it once on `inputs`."""
    return prepare(model, device, **kwargs).run(inputs)


@explained
def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run one node, in the opset `opset_version` or else the newest. The outputs' types are inferred."""
    given = _by_name([name for name in node.input if name], inputs)
    arrays = {name: to_numpy(x, f"input {name!r}") for name, x in given.items()}
    declared = [onnx.helper.make_value_info(name, type_proto(TensorType.of(x))) for name, x in arrays.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    version = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
    if type(version) is not int or not 0 < version < 2**31:
        raise Error(f"opset_version must be a positive integer, not {version!r}")
    opset = onnx.helper.make_opsetid("", version)
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
    return run_model(model, arrays, device, **kwargs)
