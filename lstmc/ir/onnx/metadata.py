"""The module's own text, kept in the metadata of the ONNX file that it is saved as.

Standard operators give a module's results, but cannot say that a state is carried, that a gather is a sliding window,
or what a gradient should be. The text can. It names the file's initializers as its weights, and it counts only while
a digest shows that no other tool has changed what the graph computes.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping

import onnx

from lstmc.errors import Error
from lstmc.ir.graph import Graph
from lstmc.ir.types import Array

_TEXT, _WEIGHTS, _DIGEST = "lstmc.module", "lstmc.weights", "lstmc.digest"


def store_module(model: onnx.ModelProto, text: str, weights: Mapping[str, str]) -> None:
    """Add a module's text to `model`. For each key of a weight in the text, `weights` names an initializer."""
    entries = {_TEXT: text, _WEIGHTS: json.dumps(weights)}
    contents = {tensor.name: tensor.raw_data for tensor in model.graph.initializer}
    onnx.helper.set_model_props(model, entries | {_DIGEST: _digest(model, entries, contents)})


def stored_module(model: onnx.ModelProto, read: Callable[[onnx.TensorProto], Array]) -> Graph | None:
    """Return the module that `model` was saved from, or None if only its graph can say what it computes."""
    entries = {entry.key: entry.value for entry in model.metadata_props}
    if not entries.keys() >= {_TEXT, _WEIGHTS, _DIGEST}:
        return None
    from lstmc.ir.text.reader import ModuleReader  # few files need the parser, which is slow to import
    from lstmc.ir.text.syntax import SourceText

    try:
        arrays = {tensor.name: read(tensor) for tensor in model.graph.initializer}
        if entries[_DIGEST] != _digest(model, entries, {name: x.tobytes() for name, x in arrays.items()}):
            return None
        source, names = SourceText(entries[_TEXT], _TEXT), json.loads(entries[_WEIGHTS])
        return ModuleReader(source, source.items(), lambda key: arrays[names[key]]).module()
    except (Error, LookupError, TypeError, ValueError):  # a later lstmc wrote the text, or the file is damaged
        return None


def _digest(model: onnx.ModelProto, entries: Mapping[str, str], contents: Mapping[str, bytes]) -> str:
    """Hash what decides the model's results, which shape inference and moving weights to external data do not."""
    graph = model.graph
    facts = [
        [entries[_TEXT], entries[_WEIGHTS]],
        [(opset.domain, opset.version) for opset in model.opset_import],
        [value.type.SerializeToString() for value in graph.input],
        [(x.name, x.data_type, list(x.dims), hashlib.sha256(contents[x.name]).digest()) for x in graph.initializer],
        list(_wiring(graph)),
    ]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _wiring(graph: onnx.GraphProto) -> Iterator[object]:
    yield [[value.name for value in values] for values in (graph.input, graph.initializer, graph.output)]
    for node in graph.node:
        attributes = [list(_wiring(x.g)) if x.HasField("g") else x.SerializeToString() for x in node.attribute]
        yield node.domain, node.op_type, list(node.input), list(node.output), attributes
