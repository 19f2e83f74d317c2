"""A module as a Graphviz picture: loops and fused groups are clusters, and colour shows the element type."""

from __future__ import annotations

import html
import itertools
import shutil
import subprocess
from collections.abc import Sequence

from lstmc.errors import Error
from lstmc.ir import ops
from lstmc.ir.graph import Function, Graph, Node, Value, carry_through
from lstmc.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType, shape_text

# Graphviz's layout takes minutes beyond this, and nobody could read the result.
MOST_RENDERED_NODES = 3000

_COLOURS = {FLOAT32: "#bfdbfe", FLOAT16: "#fed7aa", BFLOAT16: "#fbcfe8", FLOAT64: "#ddd6fe", BOOL: "#e5e7eb"}
_INTEGER_COLOUR = "#bbf7d0"
_FONT = 'fontname="Helvetica,Arial,sans-serif", fontsize=11'
_CLUSTER_STYLES = {
    "scan": 'style="rounded,filled", fillcolor="#fefce8", color="#ca8a04", penwidth=1.5, labelloc=t',
    "fused": 'style="rounded,filled,dashed", fillcolor="#f8fafc", color="#64748b", penwidth=1, labelloc=b',
    "call": 'style="rounded", color="#64748b"',
}
_LONGEST_LABEL = 40


def to_dot(module: Graph) -> str:
    return "\n".join(_Drawing(module).lines) + "\n"


def render(module: Graph, image_format: str) -> bytes:
    """The picture as "svg" or "png"."""
    program = shutil.which("dot")
    if program is None:
        raise Error(f"{image_format} pictures need Graphviz's `dot` program; install Graphviz, or use the dot format")
    drawing = _Drawing(module)
    if drawing.boxes > MOST_RENDERED_NODES:
        raise Error(
            f"the picture would have {drawing.boxes:,} nodes, and the limit is {MOST_RENDERED_NODES:,}; "
            "draw the optimized stage, in which repeated steps are one loop, or use the dot format"
        )
    source = "\n".join(drawing.lines).encode(errors="replace")
    done = subprocess.run([program, f"-T{image_format}"], input=source, capture_output=True, check=False)
    if done.returncode:
        raise Error(f"Graphviz could not draw the picture: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


class _Drawing:
    """Each value is known by its source: the box that makes it, or None for a number written in place."""

    def __init__(self, module: Graph) -> None:
        self.boxes = 0
        self.lines = [
            "digraph module {",
            f"graph [{_FONT}, nodesep=0.18, ranksep=0.28, labeljust=l, newrank=true, bgcolor=white];",
            f'node [{_FONT}, shape=box, style="rounded,filled", color="#475569", margin="0.09,0.04", height=0.3];',
            f'edge [{_FONT}, color="#475569", arrowsize=0.6];',
        ]
        # An edge that is written inside a cluster would pull both of its ends in.
        self._edges: list[str] = []
        self._clusters = itertools.count()
        self._dtypes: dict[DType, None] = {}
        for function in module.functions[:-1]:
            self._open("call", f"@{function.name}")
            self._whole(function, ["return"] * len(function.results))
            self.lines.append("}")
        self._whole(module.main, module.output_names)
        keys = "".join(f'<td bgcolor="{_colour(dtype)}"> {dtype} </td>' for dtype in self._dtypes)
        legend = [f'label=<<table border="0" cellspacing="4"><tr>{keys}</tr></table>>;'] if keys else []
        self.lines += [*self._edges, *legend, "}"]

    def _whole(self, function: Function, result_names: Sequence[str]) -> None:
        params: list[str | None] = [self._terminal(param.name or "parameter", param) for param in function.params]
        sources = carry_through(function, params, self._node)
        for name, value, source in zip(result_names, function.results, sources, strict=True):
            self._edge(source, self._terminal(name, value))

    def _node(self, node: Node, operands: Sequence[str | None]) -> Sequence[str | None]:
        if node.op in ops.LOOPS:
            return self._scan(node, operands)
        if node.op is ops.FUSED:
            self._open("fused", "fused")
            results = carry_through(node.attrs["body"], operands, self._node)
            self.lines.append("}")
            return results
        if node.op is ops.CONSTANT:
            if _number(node.result):
                return [None]
            return [self._box(node.result.name or "constant", node.results, "shape=note, style=filled")]
        title = f"call @{node.body.name}" if node.body else node.op.name
        title = " ".join([title, *filter(None, map(_number, node.operands))])
        box = self._box(title, node.results, bold=node.op.kind is ops.Kind.CONTRACTION)
        for source in dict.fromkeys(operands):
            self._edge(source, box)
        return [box] * len(node.results)

    def _scan(self, node: Node, operands: Sequence[str | None]) -> Sequence[str | None]:
        body = node.attrs["body"]
        consts, initial, xs = ops.split_scan_inputs(node, operands)
        _, carry_params, x_params = ops.split_scan_inputs(node, body.params)
        self._open("scan", f"{node.op}, {node.attrs['length']} steps{' in reverse' * node.attrs['reverse']}")
        carries = [self._terminal(f"carry {param.name}".strip(), param) for param in carry_params]
        rows = [self._terminal(f"{param.name or 'x'}[t]", param) for param in x_params]
        results = carry_through(body, [*consts, *carries, *rows], self._node)
        self.lines.append("}")
        for source, box in zip([*initial, *xs], [*carries, *rows], strict=True):
            self._edge(source, box)
        for source, box in zip(results, carries, strict=False):
            self._edge(source, box, 'style=dashed, color="#ca8a04", constraint=false')
        return results

    def _open(self, kind: str, title: str) -> None:
        self.lines.append(f"subgraph cluster_{next(self._clusters)} {{")
        self.lines.append(f"graph [label=<<b>{_escaped(title)}</b>>, {_CLUSTER_STYLES[kind]}];")

    def _terminal(self, name: str, value: Value) -> str:
        return self._box(name, [value], "style=filled, penwidth=2", bold=True)

    def _box(self, title: str, values: Sequence[Value], style: str = "", *, bold: bool = False) -> str:
        self.boxes += 1
        self._dtypes.update(dict.fromkeys(value.dtype for value in values))
        heading = f"<b>{_escaped(title)}</b>" if bold else _escaped(title)
        shapes = _escaped(" ".join(shape_text(value.shape) for value in values))
        label = f'label=<{heading}<br/><font point-size="9">{shapes}</font>>'
        colour = f'fillcolor="{_colour(values[0].dtype) if values else "white"}"'
        self.lines.append(f"n{self.boxes} [{', '.join(filter(None, [label, colour, style]))}];")
        return f"n{self.boxes}"

    def _edge(self, source: str | None, target: str, style: str = "") -> None:
        if source:
            self._edges.append(f"{source} -> {target}{style and f' [{style}]'};")


def _number(value: Value) -> str:
    """The text of a constant that has one element."""
    array = value.constant
    return "" if array is None or array.size != 1 else f"({float(array.reshape(())):.4g})"


def _colour(dtype: DType) -> str:
    return _COLOURS.get(dtype, _INTEGER_COLOUR)


def _escaped(text: str) -> str:
    """Names come from the model, and Graphviz reads both markup and backslashes in a label."""
    shown = text if len(text) <= _LONGEST_LABEL else f"...{text[3 - _LONGEST_LABEL :]}"
    return html.escape("".join(c if c.isprintable() else "?" for c in shown)).replace("\\", "\\\\") or " "
