"""A module as a Graphviz picture: loops and fused groups are clusters, and colour shows the element type."""

from __future__ import annotations

import html
import subprocess
import sys
from collections.abc import Iterator, Mapping

from lstmc.errors import Error
from lstmc.ir import ops
from lstmc.ir.graph import Graph
from lstmc.ir.text.diagram import Diagram, Part
from lstmc.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INTEGERS, shape_text

# Graphviz's layout takes minutes beyond this, and nobody could read the result.
MOST_RENDERED_NODES = 3000
MOST_DETAILED_NODES = 150
_LAYOUT_SECONDS = 120

# Graphviz runs in a process of its own, as it cannot be interrupted, and writes its warnings to standard error.
_LAY_OUT = """
import sys, pygraphviz
sys.stdout.buffer.write(pygraphviz.AGraph(string=sys.stdin.buffer.read().decode()).draw(format=sys.argv[1], prog="dot"))
"""

_COLOURS = {FLOAT32: "#bfdbfe", FLOAT16: "#fed7aa", BFLOAT16: "#fbcfe8", FLOAT64: "#ddd6fe", BOOL: "#e5e7eb"}
_COLOURS |= dict.fromkeys(INTEGERS, "#bbf7d0")
_FONT = 'fontname="Helvetica,Arial,sans-serif", fontsize=11'
_STYLES = {
    "loop": 'style="rounded,filled", fillcolor="#fefce8", color="#ca8a04", penwidth=1.5, labelloc=t',
    "fold": 'style="rounded,filled", fillcolor="#f0fdfa", color="#0d9488", penwidth=1.5, labelloc=t',
    "fused": 'style="rounded,filled,dashed", fillcolor="#f8fafc", color="#64748b", penwidth=1, labelloc=b',
    "function": 'style="rounded", color="#64748b"',
    "op": 'style="rounded,filled"',
    "constant": "shape=note, style=filled",
    **dict.fromkeys(("input", "output", "port"), "style=filled, penwidth=2"),
}
_CARRIED = ' [class=carried, style=dashed, color="#ca8a04", constraint=false]'
_LONGEST_LABEL = 40


def to_dot(module: Graph) -> str:
    return "".join(f"{line}\n" for line in _lines(Diagram(module)))


def render(module: Graph, image_format: str) -> bytes:
    """The picture as "svg" or "png"."""
    return _lay_out(Diagram(module), image_format)


def overview(module: Graph) -> Diagram:
    """A diagram that is compact if the module is too large to be read in full."""
    whole = Diagram(module)
    return whole if len(whole.boxes) <= MOST_DETAILED_NODES else Diagram(module, compact=True)


def to_inline_svg(diagram: Diagram) -> str:
    """An `svg` element, in which the one for `diagram.parts[n]` has the id `n{n}`."""
    document = _lay_out(diagram, "svg").decode()
    return document[document.index("<svg") :]


def _lay_out(diagram: Diagram, image_format: str) -> bytes:
    remedy = "draw the optimized stage, in which repeated steps are one loop, or use the dot format"
    if (count := len(diagram.boxes)) > MOST_RENDERED_NODES:
        raise Error(f"the picture would have {count:,} nodes, and the limit is {MOST_RENDERED_NODES:,}; {remedy}")
    command = [sys.executable, "-P", "-c", _LAY_OUT, image_format]
    source = "\n".join(_lines(diagram)).encode(errors="replace")
    try:
        done = subprocess.run(command, input=source, capture_output=True, check=False, timeout=_LAYOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise Error(f"Graphviz did not lay out the picture within {_LAYOUT_SECONDS} seconds; {remedy}") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Error(f"Graphviz could not draw the picture: {cause}")
    return done.stdout


def _lines(diagram: Diagram) -> Iterator[str]:
    names = {part: f"n{number}" for number, part in enumerate(diagram.parts)}
    yield "digraph module {"
    yield f"graph [{_FONT}, nodesep=0.18, ranksep=0.28, labeljust=l, newrank=true, bgcolor=white];"
    if len(diagram.boxes) > MOST_DETAILED_NODES:
        yield "graph [nslimit=2, mclimit=0.3];"  # fewer rounds of improvement
    yield f'node [{_FONT}, shape=box, color="#475569", margin="0.09,0.04", height=0.3];'
    yield f'edge [{_FONT}, color="#475569", arrowsize=0.6];'
    yield from _members(diagram.root, names)
    # An edge that is written inside a cluster would pull both of its ends in.
    yield from (f"{names[x.source]} -> {names[x.target]}{_CARRIED * x.is_carried};" for x in diagram.arrows)
    dtypes = dict.fromkeys(value.dtype for box in diagram.boxes for value in box.values)
    if keys := "".join(f'<td bgcolor="{_COLOURS[dtype]}"> {dtype} </td>' for dtype in dtypes):
        yield f'label=<<table border="0" cellspacing="4"><tr>{keys}</tr></table>>;'
    yield "}"


def _members(cluster: Part, names: Mapping[Part, str]) -> Iterator[str]:
    for part in cluster.members.values():
        style = f"id={names[part]}, class={part.kind}, {_STYLES[part.kind]}"
        if part.is_box:
            colour = _COLOURS[part.values[0].dtype] if part.values else "white"
            yield f'{names[part]} [label=<{_label(part)}>, fillcolor="{colour}", {style}];'
        else:
            yield f"subgraph cluster_{names[part]} {{"
            yield f"graph [label=<<b>{_escaped(part.title)}</b>>, {style}];"
            yield from _members(part, names)
            yield "}"


def _label(box: Part) -> str:
    is_product = any(node.op is ops.MATMUL for node in box.nodes)
    is_bold = is_product or box.kind not in ("op", "constant")
    heading = f"<b>{_escaped(box.title)}</b>" if is_bold else _escaped(box.title)
    shapes = f"{box.copies:,} of " * (box.copies > 1) + " ".join(shape_text(value.shape) for value in box.values)
    return f'{heading}<br/><font point-size="9">{_escaped(shapes)}</font>'


def _escaped(text: str) -> str:
    """Names come from the model, and Graphviz reads both markup and backslashes in a label."""
    half = _LONGEST_LABEL // 2
    shown = text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"
    return html.escape("".join(c if c.isprintable() else "?" for c in shown)).replace("\\", "\\\\") or " "
