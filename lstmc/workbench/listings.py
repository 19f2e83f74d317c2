"""A module on its way through the compiler, for showing to a reader."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from lstmc.compiler.options import Options
from lstmc.compiler.selection import selected_steps, with_passes
from lstmc.ir import Module
from lstmc.ir.text.differences import differences, renamed_like
from lstmc.passes.pipeline import conversion
from lstmc.passes.placement import split
from lstmc.passes.remarks import Remark
from lstmc.passes.runner import Stage, stages
from lstmc.workbench.bench.timing import duration_text


def history(module: Module, passes: str | None, options: Options, *, optimize: bool) -> list[Stage]:
    """The source, then the module after each of `passes`, then after the compiler's own or the precision alone."""
    leading, placed = split(passes)
    if optimize:
        steps = [*leading, *selected_steps(with_passes(options, placed))]
    else:
        steps = [*leading, *placed, *conversion(options.precision, options.accumulate)]  # in which a place is refused
    return [Stage("source", module, 0.0), *stages(module, steps, verify=bool(passes))]


def node_count(module: Module) -> int:
    return sum(1 for _ in module.walk())


def listings_after_each(steps: Sequence[Stage], diff: bool) -> Iterator[str]:
    text = str(steps[0].module)
    yield f"# source: {node_count(steps[0].module):,} nodes\n{text}"
    lines = text.splitlines()
    for step in steps[1:]:
        text = str(step.module)
        if diff:
            earlier, lines = lines, renamed_like(lines, text.splitlines())
            text = "".join(f"{line}\n" for line in differences(earlier, lines) or ["# no change"])
        yield f"# after {step.name}: {node_count(step.module):,} nodes, {duration_text(step.seconds)}\n{text}"


def remark_records(remarks: Sequence[Remark]) -> list[dict[str, Any]]:
    return [
        {"pass": x.author, "origin": x.origin, "subject": x.subject, "text": x.text, "count": count}
        for x, count in Counter(remarks).items()
    ]


def remarks_text(remarks: Sequence[Remark]) -> str:
    """Groups the remarks by origin, so that those on one layer stand together."""
    lines: dict[str, list[str]] = {}
    for x in remark_records(remarks):
        times = f" ({x['count']} times)" * (x["count"] > 1)
        lines.setdefault(x["origin"] or "no origin", []).append(f"  {x['pass']}: {x['subject']}: {x['text']}{times}\n")
    return "".join(f"# {origin}\n{''.join(own)}" for origin, own in lines.items()) or "# no remarks\n"
