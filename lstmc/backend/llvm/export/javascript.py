"""The ES module and the TypeScript types that go with a .wasm file. A model's names appear in them only as JSON."""

from __future__ import annotations

import json
import urllib.parse
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from lstmc.backend.llvm.export.interface import MEANINGS, STATUSES, Interface
from lstmc.ir.calling.outline import dim_to_json
from lstmc.ir.calling.pacing import Pacing
from lstmc.ir.shapes import dims
from lstmc.ir.types import BOOL, FLOAT32, FLOAT64, DType, TensorType

_NOTICE = "// Written by lstmc. Arrays are row-major. float16 and bfloat16 are bit patterns, and bool is 0 or 1.\n"


def is_generated_script(path: Path) -> bool:
    """Whether the file is an ES module or its types, from any release."""
    return path.read_bytes().startswith(_NOTICE.rstrip().encode())


def module_text(interface: Interface, file_name: str, stamp: str) -> str:
    """`stamp` names a section that only the right .wasm file has."""
    module, carry = interface.plan.module, interface.carry
    slots = {name: slot for slot, name in enumerate(module.outputs)}
    shapes = interface.bounded.shapes if interface.bounded else {}
    errors = {number: " ".join([MEANINGS[code], *interface.causes(code)]) for code, number in STATUSES.items()}
    model = {
        "file": f"./{urllib.parse.quote(file_name, errors='surrogateescape')}",
        "stamp": stamp,
        "run": f"{interface.prefix}_run",
        "workspaceSize": f"{interface.prefix}_workspace_size",
        "symbols": module.symbols,
        "conditions": "".join(f"; it needs {condition}" for condition in interface.conditions),
        "inputs": [
            _tensor(name, x) | {"source": slots[carry[name]] if name in carry else None}
            for name, x in interface.inputs.items()
        ],
        "outputs": [
            _tensor(name, x) | {"shapeIn": slots[shapes[name]] if name in shapes else None}
            for name, x in module.outputs.items()
        ],
        "streams": interface.streams,
        "updated": [slot for slot, name in enumerate(interface.inputs) if name in interface.updated],
        "pacing": interface.pacing and vars(interface.pacing) | _as_pairs(interface.pacing),
        "errors": errors,
    }
    fields = "".join(f"  {name}: {json.dumps(value)},\n" for name, value in model.items())
    body = (resources.files(__package__) / "module.mjs").read_text(encoding="utf-8")
    return f"{_NOTICE}const MODEL = {{\n{fields}}};\n{body}"


def types_text(interface: Interface) -> str:
    module = interface.plan.module
    sizes = "".join(f"  {json.dumps(name)}?: number;\n" for name in module.symbols)
    sections = [
        _NOTICE + _record("Inputs", interface.inputs),
        _record("Outputs", module.outputs),
        f"/** A size may be left out where an input's length gives it. */\nexport interface Sizes {{\n{sizes}}}",
    ]
    if interface.streams:
        (_, fed, given), counts = interface.step_parameters, interface.pacing.counts if interface.pacing else {}
        sections += [
            _record("StreamInputs", {name: interface.inputs[name] for name in fed}),
            _record("StreamOutputs", {name: module.outputs[name] for name in given if name not in counts.values()}),
            "/** Its state starts as zeros. A call that throws leaves the state as it was. */\n"
            "export interface Stream {\n"
            "  readonly delay: number;\n"
            "  run(inputs: StreamInputs, sizes?: Sizes): StreamOutputs;\n"
            f"  flush(): {'StreamOutputs' if interface.pacing else 'Partial<StreamOutputs>'};\n"
            "  reset(): void;\n}",
        ]
    stream = "  stream(): Stream;\n" * interface.streams
    sections += [
        f"export interface Model {{\n  run(inputs: Inputs, sizes?: Sizes): Outputs;\n{stream}}}",
        "/** Without an argument, it finds the .wasm file beside the module. */\n"
        "export function load(source?: string | URL | ArrayBuffer | ArrayBufferView | WebAssembly.Module)"
        ": Promise<Model>;",
    ]
    return "\n\n".join(sections) + "\n"


def _as_pairs(pacing: Pacing) -> dict[str, Any]:
    """Its mappings as lists, since a name such as `__proto__` is no ordinary key in JavaScript."""
    return {field: list(x.items()) for field, x in vars(pacing).items() if isinstance(x, Mapping)}


def _tensor(name: str, tensor: TensorType) -> dict[str, Any]:
    """`factors` are the symbols to which the number of elements is proportional."""
    uses = [symbol for size in tensor.shape for symbol in dims.symbols(size)]
    return {
        "name": name,
        "type": str(tensor),
        "array": _array_class(tensor.dtype),
        "isBool": tensor.dtype == BOOL,
        "shape": list(map(dim_to_json, tensor.shape)),
        "symbols": list(dict.fromkeys(uses)),
        "factors": [symbol for symbol in map(dims.symbol_name, tensor.shape) if symbol and uses.count(symbol) == 1],
    }


def _record(title: str, tensors: Mapping[str, TensorType]) -> str:
    fields = (f"  /** {x} */\n  {json.dumps(name)}: {_array_class(x.dtype)};\n" for name, x in tensors.items())
    return f"export interface {title} {{\n{''.join(fields)}}}"


def _array_class(dtype: DType) -> str:
    kind = "Float" if dtype in (FLOAT32, FLOAT64) else "Int" if dtype.kind == "i" else "Uint"
    return f"{'Big' * (dtype.itemsize == 8 and kind != 'Float')}{kind}{8 * dtype.itemsize}Array"
