"""Runs the chosen rows, and writes results.json, results.md, speedup.svg and speedup.png."""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import shlex
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks import report, suite
from benchmarks.contenders import PEERS
from benchmarks.race import Measurement, Settings
from benchmarks.report import Record
from benchmarks.suite import Group, Row
from lstmc.errors import suggestion
from lstmc.workbench.bench import roofline

_WORKING_SETS = {"16 KB": 16 << 10, "256 KB": 256 << 10, "4 MB": 4 << 20, "128 MB": 128 << 20}


@click.command(help=__doc__)
@click.option("--only", metavar="GROUP[:ROW],...", help="Run these rows only, as in layers:forecast,models.")
@click.option("--peers", default=",".join(PEERS), show_default=True, help="The peers to run, or 'none'.")
@click.option("--quick", is_flag=True, help="Take fewer rounds, and draw no chart.")
@click.option("--seconds", type=float, help="Time spent on one row's rounds.  [default: 2, or 0.3 with --quick]")
@click.option("--list", "list_only", is_flag=True, help="Name the rows and stop.")
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), default="build/benchmarks")
def main(only: str | None, peers: str, quick: bool, seconds: float | None, list_only: bool, output: Path) -> None:
    groups = suite.groups()
    chosen = _chosen_rows(groups, only)
    if list_only:
        click.echo("\n".join(f"{name}:{row.name}" for name, rows in chosen.items() for row in rows))
        return
    settings = Settings(seconds if seconds is not None else 0.3 if quick else 2.0, _chosen_peers(peers))
    results = {
        "command": shlex.join(["benchmarks/run", *sys.argv[1:]]),
        "machine": _machine(),
        "versions": _versions(settings.peers),
        "groups": {},
    }
    for name, rows in chosen.items():
        group, records = groups[name], []
        for row in rows:
            records.append(_record(group, row, settings))
            click.echo(report.progress_line(name, records[-1]))
        results["groups"][name] = vars(group) | {"rows": records}
        if mean := report.geometric_mean(results["groups"][name]):
            results["groups"][name]["geometric_mean"] = mean
            click.echo(f"{'geometric mean':26}{mean:7.2f}  target {group.mean_target:g}")
    output.mkdir(parents=True, exist_ok=True)
    (output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (output / "results.md").write_text(report.markdown(results), encoding="utf-8")
    charts = [output / "speedup.svg", output / "speedup.png"]
    if quick or not report.draw_chart(results, charts):
        for stale in charts:
            stale.unlink(missing_ok=True)
    click.echo(f"Results are in {output}")
    # A missed target is a finding. A wrong result or a crash is a failure.
    sys.exit(any(row["failed"] for group in results["groups"].values() for row in group["rows"]))


def _record(group: Group, row: Row, settings: Settings) -> Record:
    try:
        found, failed = row.measure(settings), False
    except Exception as error:
        traceback.print_exc(limit=-4)
        found, failed = Measurement(None, notes=[f"{type(error).__name__}: {error}"]), True
    met = None
    if found.figure is not None:
        met = found.figure >= row.target if group.higher_is_better else found.figure <= row.target
    return {
        "name": row.name,
        "about": row.about,
        "figure": found.figure,
        "target": row.target,
        "met": met,
        "failed": failed,
        "seconds": found.seconds,
        "errors": found.errors,
        "share_of_limit": found.limit and found.limit / found.seconds["lstmc"],
        "notes": found.notes,
    }


def _chosen_rows(groups: dict[str, Group], only: str | None) -> dict[str, list[Row]]:
    names = {f"{name}:{row.name}": name for name, group in groups.items() for row in group.rows}
    wanted = [part.strip().replace(" ", "-") for part in only.split(",")] if only else list(groups)
    for part in wanted:
        if part not in groups and part not in names:
            raise click.UsageError(f"there is no row {part!r}{suggestion(part, [*groups, *names])}; see --list")
    chosen = {
        name: [row for row in group.rows if name in wanted or f"{name}:{row.name}" in wanted]
        for name, group in groups.items()
    }
    return {name: rows for name, rows in chosen.items() if rows}


def _chosen_peers(text: str) -> list[str]:
    peers = [] if text == "none" else text.split(",")
    for peer in peers:
        if peer not in PEERS:
            raise click.UsageError(f"there is no peer {peer!r}; choose from {', '.join(PEERS)}")
    return peers


def _versions(peers: Sequence[str]) -> dict[str, str]:
    try:
        packages = {name: importlib.metadata.version(name) for name in ("lstmc", "llvmlite", "numpy", *peers)}
    except importlib.metadata.PackageNotFoundError as error:
        raise click.UsageError(f"{error.name} is not installed; benchmarks/run installs it") from None
    return {"Python": platform.python_version()} | packages


def _machine() -> Record:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return {
        "cpu": f"{name} ({roofline.cpu_name()})",
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "fma_peak": roofline.fma_peak(),
        "read_bandwidth": {label: roofline.read_bandwidth(size) for label, size in _WORKING_SETS.items()},
    }


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
