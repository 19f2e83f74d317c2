"""Gathers all that the page shows of one compilation."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from lstmc.backend.llvm import machine
from lstmc.backend.llvm.host.jit import jit_module
from lstmc.backend.plan.kernels import kernels_in
from lstmc.backend.plan.planner import Plan
from lstmc.backend.plan.printer import describe, plan_lines
from lstmc.compiler.driver import Compiler, named_target
from lstmc.compiler.options import Options
from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.text import picture
from lstmc.ir.text.differences import hunks, renamed_like
from lstmc.ir.text.printer import Printer
from lstmc.ir.types import Array, TensorType
from lstmc.passes.runner import Stage
from lstmc.workbench.bench.benchmarking import KernelSpeed
from lstmc.workbench.listings import node_count, remark_records
from lstmc.workbench.page.links import Links, Row
from lstmc.workbench.page.measurements import measure

_Listing: TypeAlias = Sequence[tuple[str, int | None]]  # each line with its link

# The line on which a function starts, in LLVM or in assembly, with its name after the module's prefix.
_FUNCTION = re.compile(r'(?:define [^@]*@"?|_?)model\.(\w+)[\w.]*"?[(:]')
_FUNCTION_END = re.compile(r"}$|\.?Lfunc_end")


def gather(
    title: str,
    stages: Sequence[Stage],
    options: Options,
    inputs: Mapping[str, Array],
    carry: Mapping[str, str],
    triple: str | None = None,
    cpu: str | None = None,
) -> dict[str, Any]:
    """`stages` lead from the source to the optimised module. Code for a `triple` or a `cpu` is not timed."""
    options = replace(options, optimizes=False)
    target = named_target(triple, cpu)
    plan = Compiler(stages[-1].module, options).plan(target)
    measured = measure([stage.module for stage in stages], None if target else options, inputs, carry)
    links = Links(list(kernels_in(plan.steps)))
    sources = [links.to_origin(x) for x in dict.fromkeys(node.origin for node in stages[0].module.walk()) if x]
    # The last row is the native code's, and its IR is what the planner was given.
    passes = list(_passes([*stages, Stage("native code", plan.module, 0.0)], links))
    return {
        **measured,
        "title": title,
        "cpu": plan.target.cpu,
        "inputs": [f"{name}: {TensorType.of(array)}" for name, array in inputs.items()],
        "passes": passes,
        "sources": sources,
        "kernels": list(_kernels(plan, measured["kernels"], links)),
        "code": _code(plan, links),
    } | links.tables()


def _passes(stages: Sequence[Stage], links: Links) -> Iterator[dict[str, Any]]:
    """A pass that leaves the text as it was has no listing and no picture, and shows those before it."""
    earlier: list[str] = []
    earlier_listing: _Listing = []
    for number, stage in enumerate(stages):
        record: dict[str, Any] = {
            "name": stage.name,
            "nodes": node_count(stage.module),
            "seconds": stage.seconds,
            "remarks": [x | {"link": links.to_origin(x["origin"])} for x in remark_records(stage.remarks)],
            "diff": [],
        }
        if not number or stage.module is not stages[number - 1].module:
            printer = Printer(stage.module, short=True)
            printed, nodes = zip(*((line, printer.node) for line in printer.lines()), strict=True)
            lines = renamed_like(earlier, printed) if earlier else list(printed)
            own = list(map(links.to_node, nodes))
            listing = list(zip(lines, own, strict=True))
            is_planned = stage.module is stages[-1].module  # only its nodes know their kernels
            if lines != earlier or is_planned:
                record["listing"] = [links.row(line, "ir", link) for line, link in zip(printed, own, strict=True)]
                record["diff"] = list(_diff(earlier_listing, listing, links)) if earlier else []
                record["graph"] = _graph(stage.module, links, is_wanted=not number or is_planned)
            earlier, earlier_listing = lines, listing
        yield record


def _diff(old: _Listing, new: _Listing, links: Links) -> Iterator[Any]:
    """Rows with their signs, and None between hunks."""
    for number, hunk in enumerate(hunks([line for line, _ in old], [line for line, _ in new])):
        yield from [None] * bool(number)
        for tag, old_start, old_stop, new_start, new_stop in hunk:
            removed, sign = ((), " ") if tag == "equal" else (old[old_start:old_stop], "+")
            yield from ((*links.row(line, "ir", link), "-") for line, link in removed)
            yield from ((*links.row(line, "ir", link), sign) for line, link in new[new_start:new_stop])


def _graph(module: Module, links: Links, *, is_wanted: bool) -> dict[str, Any]:
    """A large picture takes seconds, so it is made only if it `is_wanted`."""
    diagram = picture.overview(module)
    if len(diagram.boxes) > picture.MOST_DETAILED_NODES and not is_wanted:
        return {"problem": "A model of this size has a graph for its source and its last pass only."}
    try:
        svg = picture.to_inline_svg(diagram)
    except Error as error:
        return {"problem": f"There is no graph: {error}."}
    parts = [[links.to_node(node) for node in part.nodes] for part in diagram.parts]
    return {"svg": svg, "parts": parts, "isCompact": diagram.is_compact}


def _kernels(plan: Plan, speeds: Sequence[KernelSpeed], links: Links) -> Iterator[dict[str, Any]]:
    for number, kernel in enumerate(kernels_in(plan.steps)):
        record = {"name": plan.name_of(kernel), "description": describe(kernel), "link": links.to_kernels(number)}
        yield record | (vars(speeds[number]) if speeds else {})


def _code(plan: Plan, links: Links) -> dict[str, list[Row]]:
    numbers, by_name = dict[int, int](), defaultdict(list)
    for number, kernel in enumerate(kernels_in(plan.steps)):
        numbers[id(kernel)] = links.to_kernels(number)
        by_name[plan.name_of(kernel)].append(number)
    module = jit_module(plan)
    texts = {"llvm": machine.optimized_text(module, plan.target), "asm": machine.assembly(module, plan.target)}
    steps = [links.row(line, "plan", numbers.get(id(kernel))) for line, kernel in plan_lines(plan)]
    return {"plan": steps} | {name: list(_functions(text, name, by_name, links)) for name, text in texts.items()}


def _functions(text: str, language: str, by_name: Mapping[str, list[int]], links: Links) -> Iterator[Row]:
    """A loop whose kernels are inlined has all their names, joined by underscores."""
    link = None
    for line in text.expandtabs().splitlines():
        if start := _FUNCTION.match(line):
            steps = [number for name in start[1].split("_") for number in by_name.get(name, ())]
            link = links.to_kernels(*steps) if steps else None
        yield links.row(line, language, link)
        if _FUNCTION_END.match(line):
            link = None
