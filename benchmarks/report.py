"""The results as Markdown tables and as a chart. Both are made from the JSON record alone."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lstmc.workbench.bench.timing import duration_text

Record = dict[str, Any]

_LABELS = {
    "onnxruntime": "ONNX Runtime",
    "onnxruntime, int8": "ONNX Runtime, int8",
    "openvino": "OpenVINO",
    "torch": "PyTorch",
}
_CHARTED = {"layers": "#2563eb", "models": "#0d9488", "training": "#9333ea"}


def geometric_mean(group: Record) -> float | None:
    figures = [row["figure"] for row in group["rows"]]
    return statistics.geometric_mean(figures) if group["mean_target"] and len(figures) > 1 and all(figures) else None


def progress_line(group_name: str, row: Record) -> str:
    times = ", ".join(f"{name} {_time(row, name)}" for name in row["seconds"])
    share = f"; {row['share_of_limit']:.0%} of the limit" if row["share_of_limit"] else ""
    head = f"{group_name + ':' + row['name']:26}{_figure(row):>7}  target {row['target']:<5g}{_verdict(row):7}"
    return "\n    ".join([f"{head}{times}{share}", *row["notes"]])


def markdown(results: Record) -> str:
    machine = results["machine"]
    bandwidths = ", ".join(f"{rate / 1e9:.0f} GB/s at {size}" for size, rate in machine["read_bandwidth"].items())
    versions = ", ".join(f"{_LABELS.get(name, name)} {version}" for name, version in results["versions"].items())
    lines = [
        f"- Command: `{results['command']}`",
        f"- Machine: {machine['cpu']}, {machine['cores']} usable cores, {machine['system']}",
        f"- Limits of one core: {machine['fma_peak'] / 1e9:.0f} GFLOP/s in float32; reads of {bandwidths}",
        f"- Versions: {versions}",
    ]
    for group in results["groups"].values():
        lines += ["", f"### {group['title']}", "", *_table(group)]
        if mean := geometric_mean(group):
            lines += ["", f"Geometric mean: **{mean:.2f}** (target {group['mean_target']:g})."]
        if notes := [f"- {row['name']}: {note}" for row in group["rows"] for note in row["notes"]]:
            lines += ["", *notes]
    return "\n".join(lines) + "\n"


def _table(group: Record) -> list[str]:
    rows = group["rows"]
    columns = {"Name": [row["name"] for row in rows], "Size": [row["about"] for row in rows]}
    for name in dict.fromkeys(name for row in rows for name in row["seconds"]):
        columns[_LABELS.get(name, name)] = [_time(row, name) if name in row["seconds"] else "" for row in rows]
    columns[group["figure"]] = [f"**{_figure(row)}**" for row in rows]
    relation = "≥" if group["higher_is_better"] else "≤"
    columns["Target"] = [f"{relation} {row['target']:g}, {_verdict(row)}" for row in rows]
    if any(row["share_of_limit"] for row in rows):
        columns["Share of limit"] = [f"{row['share_of_limit']:.0%}" if row["share_of_limit"] else "" for row in rows]
    rule = ["---", "---", *["---:"] * (len(columns) - 2)]
    return [f"| {' | '.join(cells)} |" for cells in (columns, rule, *zip(*columns.values(), strict=True))]


def _time(row: Record, name: str) -> str:
    error = f" (error {row['errors'][name]:.1e})" if name in row["errors"] else ""
    return duration_text(row["seconds"][name]) + error


def _figure(row: Record) -> str:
    return "-" if row["figure"] is None else f"{row['figure']:.2f}"


def _verdict(row: Record) -> str:
    if row["failed"]:
        return "FAILED"
    return {True: "met", False: "missed", None: "n/a"}[row["met"]]


def draw_chart(results: Record, paths: Sequence[Path]) -> bool:
    """Whether there was anything to draw."""
    import matplotlib
    from matplotlib.figure import Figure

    panels = {
        name: rows
        for name in _CHARTED
        if (rows := [row for row in results["groups"].get(name, {"rows": []})["rows"] if row["figure"]])
    }
    if not panels:
        return False
    heights = [len(rows) for rows in panels.values()]
    figure = Figure(figsize=(8, 0.9 + 0.27 * sum(heights) + 0.4 * len(panels)), layout="constrained")
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, rows) in zip(all_axes, panels.items(), strict=True):
        labels = [f"{row['name']}  ({row['about']})" for row in rows]
        bars = axes.barh(labels, [row["figure"] - 1 for row in rows], 0.7, left=1, color=_CHARTED[name])
        axes.bar_label(bars, [f"{row['figure']:.2f}×" for row in rows], padding=4, fontsize=9)  # noqa: RUF001
        axes.axvline(1, color="#111827", linewidth=1, linestyle="--")
        axes.set_title(results["groups"][name]["title"], loc="left", fontsize=10, fontweight="bold")
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.tick_params(labelsize=9, left=False)
        axes.spines[["top", "right"]].set_visible(False)
    # On a log scale, with bars that start from 1, a loss points left and a large win hides no small one.
    figures = [row["figure"] for rows in panels.values() for row in rows]
    ticks = [0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 20, 50]
    all_axes[-1].set_xscale("log")
    all_axes[-1].set_xticks(ticks, map(str, ticks))
    all_axes[-1].set_xticks([], minor=True)
    all_axes[-1].set_xlim(0.75 * min(*figures, 1.2), 1.45 * max(*figures, 1))
    cpu = results["machine"]["cpu"]
    all_axes[-1].set_xlabel(f"Times as fast as the fastest peer (dashed: equal)\n{cpu}", fontsize=9)
    with matplotlib.rc_context({"svg.hashsalt": "lstmc"}):
        for path in paths:
            figure.savefig(path, dpi=130, facecolor="white")
    return True
