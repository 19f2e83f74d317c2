"""The header, in C99 that is also C++. A model's names may hold anything, so none is written as it came."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from lstmc.backend.llvm.export.cpu_features import can_ask
from lstmc.backend.llvm.export.functions import fixed_state_size, fixed_workspace_size
from lstmc.backend.llvm.export.interface import CPU_STATUS, MEANINGS, STATUSES, Interface, Parameters
from lstmc.backend.llvm.targets import required_cpu
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Atom, Dim
from lstmc.ir.types import BOOL, FLOAT32, FLOAT64, NARROW_FLOATS, DType, TensorType
from lstmc.support.limits import MAX_SIZE

_WIDTH = 100
_SIZE_FUNCTIONS = {
    "min": ("MIN", "((a) < (b) ? (a) : (b))"),
    "max": ("MAX", "((a) > (b) ? (a) : (b))"),
    "//": ("FLOOR_DIVIDE", "((b) == 0 ? 0 : (a) / (b) - ((a) % (b) * (b) < 0))"),
}


def is_generated_header(path: Path) -> bool:
    """Whether the file opens with the comment that every release has written, however its lines are wrapped."""
    return bool(re.match(rb"/\*Themodel\w+,compiledbylstmcfor", re.sub(rb"\n \*|\s", b"", path.read_bytes())))


def header_text(interface: Interface) -> str:
    return _Header(interface).text()


def c_prefix(name: str) -> str:
    """The name itself if it is a C identifier, and otherwise the nearest that is."""
    if name.isascii() and name.isidentifier():
        return name
    word = _word(name)
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")


@dataclass(frozen=True)
class _Array:
    role: str  # "in" or "out". As a prefix, it keeps the model's names clear of keywords and macros.
    name: str
    word: str
    parameter: str
    type: TensorType
    is_written: bool

    @property
    def declaration(self) -> str:
        return f"{'const ' * (not self.is_written)}{_c_type(self.type.dtype)} *{self.parameter}"


class _Header:
    def __init__(self, stream: Interface) -> None:
        self._stream, interface = stream, stream.for_run
        self._interface, self._prefix, self._module = interface, interface.prefix, interface.plan.module
        self._dimensions = {
            symbol: self._parameter("dim", word) for symbol, word in _words(self._module.symbols).items()
        }
        self._inputs = self._arrays("in", interface.inputs, interface.updated)
        # The room that a step needs is what `run` gives wherever that takes the block.
        room = {name: stream.plan.module.outputs[name] for name in (stream.pacing.counts if stream.pacing else ())}
        self._outputs = self._arrays("out", self._module.outputs | room, self._module.outputs)
        self._functions_used: set[str] = set()

    def text(self) -> str:
        target, guard = self._interface.plan.target, f"LSTMC_{self._prefix}_H"
        shapes = [self._shape_macros(array) for array in (*self._inputs.values(), *self._outputs.values())]
        sections = [
            _comment(
                f"The model {self._prefix}, compiled by lstmc for {target.triple}. It needs {required_cpu(target)}.",
                "",
                "The weights are in the code, which allocates nothing, starts no threads and keeps no state. Any "
                "number of threads may call it at once, each with its own workspace.",
            ),
            f"#ifndef {guard}\n#define {guard}",
            "#include <stddef.h>\n#include <stdint.h>",
            "\n".join(self._statuses()),
            "\n".join(self._size_functions()),
            _comment(
                "Arrays are dense and row-major. COUNT is the number of elements. A macro takes the dimensions "
                f"that it depends on, in the order in which {self._prefix}_run takes them."
            ),
            *shapes,
            self._fixed_size("workspace", fixed_workspace_size(self._interface)),
            self._fixed_size("state", fixed_state_size(self._stream)),
            *self._pacing_macros(),
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            self._check_cpu(),
            self._workspace_size(),
            self._run(),
            *self._stream_functions(),
            "#ifdef __cplusplus\n}\n#endif",
            "#endif",
        ]
        return "\n\n".join(filter(None, sections)) + "\n"

    def _arrays(self, role: str, tensors: Mapping[str, TensorType], written: Container[str]) -> dict[str, _Array]:
        return {
            name: _Array(role, name, word, self._parameter(role, word), tensors[name], name in written)
            for name, word in _words(tensors).items()
        }

    def _parameter(self, role: str, word: str) -> str:
        """In a model named `out`, an output named `OK` would be the macro `out_OK`. No macro ends in an underscore."""
        name = f"{role}_{word}"
        return f"{name}_" if re.match(f"{self._prefix}_[A-Z][A-Z]", name) else name

    def _statuses(self) -> Iterator[str]:
        yield f"#define {self._prefix}_OK 0"
        for code, number in STATUSES.items():
            yield _comment(MEANINGS[code], *(f"  {cause}" for cause in self._interface.causes(code)))
            yield f"#define {self._prefix}_ERROR_{code.upper()} {number}"
        if can_ask(self._interface.plan.target):
            yield _comment("This CPU lacks instructions that the code uses.")
            yield f"#define {self._prefix}_ERROR_CPU {CPU_STATUS}"

    def _check_cpu(self) -> str:
        if not can_ask(self._interface.plan.target):
            return ""
        about = (
            f"{self._prefix}_OK if this CPU can run the other functions, and otherwise {self._prefix}_ERROR_CPU. "
            "It may take many microseconds, so call it once."
        )
        return f"{_comment(about)}\nint {self._prefix}_check_cpu(void);"

    def _size_functions(self) -> Iterator[str]:
        for function in sorted(self._functions_used):
            name, body = _SIZE_FUNCTIONS[function]
            yield f"#define {self._prefix}_{name}(a, b) {body}"

    def _shape_macros(self, array: _Array) -> str:
        tensor = array.type
        sizes: dict[str, Dim] = {"RANK": tensor.rank}
        sizes |= {f"DIM{axis}": size for axis, size in enumerate(tensor.shape)} | {"COUNT": tensor.size}
        note = ", as bit patterns" if tensor.dtype in NARROW_FLOATS else ", as 0 or 1" * (tensor.dtype == BOOL)
        lines = [_comment(f"The {array.role}put {array.name!r}: {tensor}{note}")]
        for suffix, size in sizes.items():
            used = ", ".join(name for symbol, name in self._dimensions.items() if symbol in dims.symbols(size))
            macro = f"{self._prefix}_{array.role.upper()}_{array.word}_{suffix}"
            lines.append(f"#define {macro}{f'({used})' if used else ''} {self._expression(size)}")
        return "\n".join(lines)

    def _expression(self, size: Dim) -> str:
        if isinstance(size, int):
            return str(size)
        terms = (
            " * ".join([str(factor)] * (factor != 1 or not monomial) + [self._atom(atom) for atom in monomial])
            for monomial, factor in size.terms
        )
        return f"({' + '.join(terms).replace('+ -', '- ')})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, str):
            return f"(int64_t)({self._dimensions[atom]})"
        self._functions_used.add(atom.function)
        name, _ = _SIZE_FUNCTIONS[atom.function]
        return f"{self._prefix}_{name}({self._expression(atom.left)}, {self._expression(atom.right)})"

    def _fixed_size(self, what: str, size: int | None) -> str:
        if size is None:
            return ""
        about = _comment(f"What {self._prefix}_{what}_size returns, for a static buffer.")
        return f"{about}\n#define {self._prefix}_{what.upper()}_SIZE {size}"

    def _pacing_macros(self) -> Iterator[str]:
        if pacing := self._stream.pacing:
            about = "The most steps of input that must follow a step of output before it is given."
            yield f"{_comment(about)}\n#define {self._prefix}_DELAY {pacing.delay}"
        if pacing and pacing.end:
            about = "The shortest block that has room for all the results that are left when a sequence ends."
            yield f"{_comment(about)}\n#define {self._prefix}_FLUSH_STEPS {pacing.flush_steps}"

    def _stream_functions(self) -> Iterator[str]:
        stream, name = self._stream, self._prefix
        if not stream.streams:
            return
        about = (
            "The bytes of a stream's state, which holds its workspace too. Where a dimension may change from step to "
            "step, give its largest value. The result is SIZE_MAX if the model does not take the dimensions."
        )
        yield f"{_comment(about)}\n{self._declaration('size_t', 'state_size', self._sizes())}"
        about = (
            f"Starts a sequence, with the dimensions that {name}_state_size was given. The state must be aligned to 8 "
            "bytes, and is fastest aligned to 64. A copy of it goes on from the same point. None of these functions "
            "allocates, locks or waits, so an audio thread may call them."
        )
        yield f"{_comment(about)}\n{self._declaration('int', 'reset', ['void *state', *self._sizes()])}"
        step = "Runs the model on the next block. A call that fails changes no state. No two buffers may overlap."
        flush = "Ends the sequence, and starts another. No results are ever held back."
        if stream.waits:
            step += (
                " An output with a time axis needs the room that its macros give, and has that shape. Its count tells "
                "how many entries along that axis, from the first, are ready. The others mean nothing."
            )
            flush = (
                "Ends the sequence, gives the rest of the results as a step does, and starts another. The outputs "
                f"have the shapes for a block of the given length: {name}_FLUSH_STEPS, or more up to the largest block."
            )
        yield f"{_comment(step)}\n{self._stream_call('step', stream.step_parameters)}"
        yield f"{_comment(flush)}\n{self._stream_call('flush', stream.flush_parameters)}"

    def _stream_call(self, function: str, taken: Parameters) -> str:
        outputs = {name: array.declaration for name, array in self._outputs.items()}
        for name, count in self._stream.pacing.counts.items() if self._stream.pacing else ():
            outputs[count] = f"int64_t *{self._parameter('count', self._outputs[name].word)}"
        arrays = [
            *(self._inputs[name].declaration for name in taken.inputs),
            *(outputs[name] for name in taken.outputs),
        ]
        return self._declaration("int", function, ["void *state", *self._sizes(taken.dimensions), *arrays])

    def _workspace_size(self) -> str:
        about = [f"The bytes of workspace that {self._prefix}_run needs."]
        if self._dimensions:
            about[0] += (
                " A workspace for the largest dimensions serves all smaller ones. The result is SIZE_MAX if the model "
                f"does not take the dimensions. Each must be from 0 to {MAX_SIZE}."
            )
            if conditions := [f"  {condition}" for condition in self._interface.conditions]:
                about += ["", "The model also needs:", *conditions]
        return f"{_comment(*about)}\n{self._declaration('size_t', 'workspace_size', self._sizes())}"

    def _run(self) -> str:
        about = [
            f"Runs the model once. Returns {self._prefix}_OK, or one of the errors, after which the outputs are "
            "unspecified. The workspace needs no particular alignment or contents.",
            "",
        ]
        about += self._sizes_from_data()
        if updated := self._interface.updated:
            rows = next(iter(self._inputs))
            count, size = (self._dimensions[str(self._module.inputs[name].shape[0])] for name in (rows, updated[0]))
            about += [
                f"It steps {count} of a pool's {size} streams. {self._inputs[rows].parameter} lists them, "
                "each once, and the other arrays have an entry for each in that order, except these, which hold the "
                "state of every stream. A call updates the listed rows in place, or none if it fails.",
                *(f"  {self._inputs[name].parameter}" for name in updated),
                "",
            ]
        if (pacing := self._interface.pacing) and pacing.end:
            end, outputs = self._inputs[pacing.end].parameter, self._outputs
            about += [
                f"To end a sequence, set {end} for a block of {self._prefix}_FLUSH_STEPS or more, and then zero the "
                "state. Only a counted number of entries along time are ready.",
                *(f"  {outputs[n].parameter} counts {outputs[y].parameter}" for y, n in pacing.counts.items()),
                "",
            ]
        if carry := self._interface.carry:
            about.append("These may be the same buffer, which a failed call leaves untouched. No others may overlap.")
            about += [
                f"  {self._inputs[old].parameter} and {self._outputs[new].parameter}" for old, new in carry.items()
            ]
        else:
            about.append("No two buffers may overlap.")
        arrays = [array.declaration for array in (*self._inputs.values(), *self._outputs.values())]
        return f"{_comment(*about)}\n{self._declaration('int', 'run', [*self._sizes(), *arrays, 'void *workspace'])}"

    def _sizes_from_data(self) -> Iterator[str]:
        if not (bounded := self._interface.bounded):
            return
        for entry in bounded.entry_sizes:
            read = [param.name for param in entry.finder.main.params if entry.finder.main.users[param]]
            sources = " and ".join(self._inputs[name].parameter for name in read) or "constants"
            yield f"{self._dimensions[entry.name]} must be the size that the model works out from {sources}."
            yield from (f"Otherwise the result is {self._prefix}_ERROR_LENGTH ({entry.message}).", "")
        for name, shape in bounded.shapes.items():
            flat, sizes = self._outputs[name].parameter, self._outputs[shape].parameter
            yield from (f"The data decides the shape of {flat}, which goes to {sizes}. Its elements come first.", "")

    def _sizes(self, symbols: Iterable[str] | None = None) -> list[str]:
        return [f"int64_t {self._dimensions[symbol]}" for symbol in (self._dimensions if symbols is None else symbols)]

    def _declaration(self, result: str, name: str, params: list[str]) -> str:
        start, params = f"{result} {self._prefix}_{name}(", params or ["void"]
        line = f"{start}{', '.join(params)});"
        return line if len(line) <= _WIDTH else start + ",".join(f"\n    {param}" for param in params) + ");"


def _c_type(dtype: DType) -> str:
    if dtype in (FLOAT32, FLOAT64):
        return "float" if dtype == FLOAT32 else "double"
    return f"{'int' if dtype.kind == 'i' else 'uint'}{8 * dtype.itemsize}_t"


def _word(name: str) -> str:
    return "_".join(re.findall("[A-Za-z0-9]+", name))


def _words(names: Iterable[str]) -> dict[str, str]:
    """A distinct piece of an identifier for each name. A name that is one already keeps it."""
    stems = {name: _word(name) or "unnamed" for name in names}
    taken, repeats, words = {name for name, stem in stems.items() if name == stem}, Counter[str](), {}
    for name, stem in stems.items():
        word = stem
        while name != stem and word in taken:
            repeats[stem] += 1
            word = f"{stem}_{repeats[stem] + 1}"
        taken.add(word)
        words[name] = word
    return words


def _comment(*paragraphs: str) -> str:
    """Printable ASCII, with a space put into whatever would end the comment, start another or be a trigraph."""
    lines: list[str] = []
    for paragraph in paragraphs:
        text = re.sub("[^ -~]", lambda match: ascii(match[0])[1:-1], paragraph)
        text = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text)
        lines += textwrap.wrap(text, _WIDTH - 6, subsequent_indent="    " * text.startswith(" ")) or [""]
    if len(lines) == 1:
        return f"/* {lines[0]} */"
    return "\n".join([f"/* {lines[0]}", *(f" * {line}".rstrip() for line in lines[1:]), " */"])
