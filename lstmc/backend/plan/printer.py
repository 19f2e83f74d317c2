"""A plan as text, for people. A view prints as `buffer+offset[size:stride, ...]`, in elements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from lstmc.backend.plan.formula import Formula
from lstmc.backend.plan.kernels import Bind, Check, Indexed, Kernel, LoopStep, Map, Product, Reduce, Step
from lstmc.backend.plan.planner import Plan, with_long_sizes
from lstmc.backend.plan.views import Buffer, Space, View
from lstmc.ir.types import is_float, shape_text


def print_plan(plan: Plan) -> str:
    return "".join(f"{line}\n" for line, _ in plan_lines(plan))


@with_long_sizes
def plan_lines(plan: Plan) -> list[tuple[str, Kernel | None]]:
    """Each line of the text, with the kernel that it describes."""
    printer = _Printer(plan)
    return [*((line, None) for line in printer.header()), *printer.steps(plan.steps, "")]


@with_long_sizes
def describe(kernel: Kernel) -> str:
    """What a kernel does, in one line."""
    if isinstance(kernel, Product):
        words = ["product" if is_float(kernel.reads[1].dtype) else f"{kernel.reads[1].dtype} product"]
        words.append(f"{kernel.rows} x {kernel.depth} x {kernel.shape[-1]}")
        if blocks := kernel.blocks:
            words.append(f"pruned to {blocks.kept:.0%} in {blocks.width}x{blocks.depth} blocks")
        return " ".join([*words, _operations(kernel.epilogue)]).rstrip()
    title = f"{kernel.op if isinstance(kernel, Reduce) else kernel.kind} {shape_text(kernel.shape)}"
    return f"{title} {_operations(kernel.formula)}".rstrip() if isinstance(kernel, Map) else title


def _operations(formula: Formula) -> str:
    counts = Counter(formula.operations)
    listed = ", ".join(f"{count} {op}" if count > 1 else str(op) for op, count in counts.items())
    return f"({listed})" if listed else ""


def _details(kernel: Kernel) -> Iterator[str]:
    if isinstance(kernel, Product):
        tiles = (f"{'|'.join(map(str, tiling.heights))}x{tiling.vectors}" for tiling in kernel.tilings)
        yield f"tiles {' '.join(tiles)}"
        if kernel.dot.depth > 1 or not is_float(kernel.reads[1].dtype):
            yield f"by {kernel.dot.name}"
        if kernel.interleaved:
            yield "interleaved"
        if kernel.sweep != 0:
            yield "alternating sweep"
    if isinstance(kernel, Map | Product | Indexed):
        yield f"{kernel.lanes} lanes"
    if isinstance(kernel, Bind):
        yield f"gives {kernel.size}"
    if isinstance(kernel, Check) and kernel.failure:
        yield f"failure {kernel.failure}"
    if isinstance(kernel, Map | Product) and kernel.row_mask is not None:
        yield "skips masked rows"
    if kernel.flushes:
        yield "flushes denormals"
    if kernel.shared:
        yield "threads share rows" if isinstance(kernel, Product) and kernel.share_rows else "threads share"


class _Printer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.external = [*plan.module.inputs, *plan.module.output_names]
        self.names = {buffer: f"w{number}" for number, buffer in enumerate(plan.weights.offsets)}
        for number, slot in enumerate(plan.slots):
            self.names.update(dict.fromkeys(slot.buffers, f"tmp{number}"))
            self.names.update({buffer: f"tmp{number}.{part}" for buffer, part in slot.parts.items()})

    def header(self) -> Iterator[str]:
        plan, target = self.plan, self.plan.target
        yield f"plan for {target.cpu}: {target.vector_registers} vector registers of {target.vector_bytes} bytes"
        yield f"weights: {plan.weights.size} bytes"
        yield "workspace, in bytes:"
        for number, slot in enumerate(plan.slots):
            place = f" at {slot.offset}" if isinstance(slot.sizes[0], int) else ""
            yield f"  tmp{number}: {' or '.join(map(str, slot.sizes))}{place}"
        for number, failure in enumerate(plan.failures, 1):
            yield f"failure {number}: {failure.message}"
        yield ""

    def steps(self, steps: Sequence[Step], indent: str) -> Iterator[tuple[str, Kernel | None]]:
        for step in steps:
            if isinstance(step, LoopStep):
                threads = f", on {step.threads} threads" if step.threads != 1 else ""
                order = " reversed" if step.reverse else ""
                yield f"{indent}for {step.index} in {step.start} .. {step.start + step.count}{order}{threads}:", None
                yield from ((f"{indent}  {name} = {value}", None) for name, value in step.lets)
                yield from self.steps(step.body, indent + "  ")
                continue
            origin = f"  # {step.origin}" if step.origin else ""
            yield f"{indent}{self.plan.name_of(step)}: {', '.join([describe(step), *_details(step)])}{origin}", step
            for verb, views in (("reads ", step.reads), ("writes", step.writes)):
                if views:
                    yield f"{indent}    {verb} {'  '.join(map(self._view, views))}", step

    def _view(self, view: View) -> str:
        offset = f"+{view.offset}".replace("+-", "-") if view.offset != 0 else ""
        axes = shape_text(f"{size}:{stride}" for size, stride in zip(view.shape, view.strides, strict=True))
        return f"{self._buffer(view.buffer)}{offset}{axes}"

    def _buffer(self, buffer: Buffer) -> str:
        if buffer.space is Space.CHOICE:
            return f"({self._buffer(buffer.choices[0])} .. {self._buffer(buffer.choices[-1])})"
        return f"%{self.external[buffer.slot]}" if buffer.slot >= 0 else self.names.get(buffer, buffer.space.value)
