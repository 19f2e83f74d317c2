"""From a file to a module: the choice of a signature, the inputs and outputs, and the variables as state."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lstmc.errors import Error, suggestion, within
from lstmc.frontend.tflite import ops  # noqa: F401
from lstmc.frontend.tflite.builder import Reading, TfliteBuilder
from lstmc.frontend.tflite.file import Damaged, EntryPoint, Subgraph, Tensor, TfliteFile, decode, item
from lstmc.frontend.tflite.table import OPERATORS, checked, run
from lstmc.ir import Module, TensorType, Value
from lstmc.ir.calling.signature import name_list
from lstmc.ir.module import Stateful
from lstmc.ir.types import BOOL
from lstmc.support.files import read_bytes
from lstmc.support.names import distinct, numbered, unused

_DEFAULT_SIGNATURE = "serving_default"


def import_tflite(path: Path, signature: str | None = None, max_steps: int | None = None) -> Module:
    """Each call of the module starts from the file's initial state. Its `stateful` form takes and gives that state."""
    content = read_bytes(path, "a TFLite model")
    with within(f"'{path}'"):
        file = decode(content)
        entry = _entry_point(file, signature)
        _refuse_unknown_operators(file, entry.subgraph)
        b, outputs = _emitted(Reading(file, max_steps, lambda b, key, initial: initial), entry)
        module, written = b.module(outputs), {key: b.variables[key] for key in b.reading.assigned if key in b.variables}
        states = _StateInputs(written, [*module.inputs, *outputs])
        if written:
            b, outputs = _emitted(Reading(file, max_steps, states.start), entry)
        return replace(module, stateful=states.stateful(b, outputs)) if states.carry else module


def _entry_point(file: TfliteFile, signature: str | None) -> EntryPoint:
    known = name_list(list(file.signatures)) if file.signatures else "none"
    if signature is not None:
        if signature not in file.signatures:
            raise Error(f"it has no signature {signature!r}{suggestion(signature, file.signatures)}; it has {known}")
        return file.signatures[signature]
    if len(file.signatures) > 1 and _DEFAULT_SIGNATURE not in file.signatures:
        raise Error(f"it has the signatures {known}; choose one with signature=NAME, or --signature NAME")
    main = file.signatures[_DEFAULT_SIGNATURE].subgraph if len(file.signatures) > 1 else file.subgraphs[0]
    return EntryPoint(main, _named(main.inputs, "input"), _named(main.outputs, "output"))


def _named(tensors: Sequence[Tensor], role: str) -> list[tuple[str, Tensor]]:
    """Name each tensor. Tools that shrink a file strip the names, and one tensor may be an output twice."""
    names = distinct([tensor.name or f"{role}_{place}" for place, tensor in enumerate(tensors)])
    return list(zip(names, tensors, strict=True))


def _refuse_unknown_operators(file: TfliteFile, main: Subgraph) -> None:
    """Name all of them at once, in the subgraphs that can run."""
    reached, seen = [main], {main}
    for op in (op for subgraph in reached for op in subgraph.operators):
        for index in (index for name, index in op.options.items() if name.endswith("subgraph_index")):
            if (subgraph := item(file.subgraphs, index, "subgraph")) not in seen:
                reached.append(subgraph)
                seen.add(subgraph)
    if unknown := sorted({op.kind for subgraph in reached for op in subgraph.operators} - OPERATORS.keys()):
        remedy = (
            "a Flex operator needs TensorFlow itself, so convert the model without SELECT_TF_OPS"
            if any(kind.endswith("(Flex)") for kind in unknown)
            else "convert the part of the model that does without them"
        )
        raise Error(f"these operators are not supported: {', '.join(unknown[:20])}; {remedy}")


def _emitted(reading: Reading, entry: EntryPoint) -> tuple[TfliteBuilder, dict[str, Value]]:
    b, subgraph = TfliteBuilder(), entry.subgraph
    b.reading, batches, lengths = reading, numbered("B"), numbered("T")
    inputs = {}
    for name, tensor in entry.inputs:
        if checked(tensor).dtype is None:
            raise Error(f"the input {name!r} is a tensor list or the handle of a variable, which a caller cannot give")
        shape = [next(lengths if axis else batches) if size == -1 else size for axis, size in enumerate(tensor.shape)]
        inputs[tensor] = b.input(name, TensorType(shape, tensor.dtype))
    if inputs.keys() != set(subgraph.inputs) or not {x for _, x in entry.outputs} <= set(subgraph.outputs):
        raise Damaged("a signature does not match its subgraph")
    results = dict(zip(subgraph.outputs, run(b, subgraph, [inputs[x] for x in subgraph.inputs]), strict=True))
    return b, {name: b.tensor_of(results[tensor]) for name, tensor in entry.outputs}


class _StateInputs:
    """Gives an input and an output to each variable that a call writes. `written` has their last values in a call.

    A stream's state starts as zeros. So where a variable starts otherwise, one more state tells if a call has run.
    """

    def __init__(self, written: Mapping[Hashable, Value], taken: Sequence[str]) -> None:
        self.carry: dict[str, str] = {}
        self._written, self._taken = written, set(taken)
        self._keys: dict[str, Hashable] = {}
        self._started: Value | None = None

    def start(self, b: TfliteBuilder, key: Hashable, initial: Value) -> Value:
        if key not in self._written:
            return initial
        state = self._input(b, f"state{len(self._keys)}", self._written[key].type)
        self._keys[self.carry[state.name]] = key
        if not b.sizes.match_types(b.broadcast(initial, state.shape).type, state.type):
            raise Error(f"a variable changes from {initial.type} to {state.type}, but a state must keep its type")
        source = initial.producer.operands[0] if initial.producer and initial.producer.op == "broadcast" else initial
        if (known := b.statics.contents(source)) is not None and not known.any():
            return state
        self._started = self._started or self._input(b, "state_started", TensorType((), BOOL))
        return b.select(self._started, state, initial)

    def stateful(self, b: TfliteBuilder, outputs: Mapping[str, Value]) -> Stateful:
        states = {
            name: b.variables[self._keys[name]] if name in self._keys else b.constant(True)
            for name in self.carry.values()
        }
        return Stateful(b.module({**outputs, **states}), self.carry)

    def _input(self, b: TfliteBuilder, name: str, type: TensorType) -> Value:
        name = unused(name, self._taken)
        self.carry[name] = unused(f"{name}_next", self._taken)
        return b.input(name, type)
