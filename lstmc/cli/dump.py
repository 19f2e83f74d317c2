"""`lstmc dump`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lstmc.cli import options, output
from lstmc.support.files import KERAS_SUFFIXES, TFLITE_SUFFIXES, WEIGHTS_SUFFIXES, write_atomically
from lstmc.workbench.bench.timing import duration_text

if TYPE_CHECKING:
    from lstmc.passes.remarks import Remark
    from lstmc.workbench.source import Source

_GRAPH_STAGES = ("graph", "optimized")
_MODULE_SUFFIXES = (".lir", ".onnx")
_FORMATS = {".dot": "dot", ".gv": "dot", ".svg": "svg", ".png": "png", ".html": "html", ".htm": "html"}


@click.command()
@click.option(
    "--stage",
    type=click.Choice([*_GRAPH_STAGES, "costs", "plan", "llvm", "asm"]),
    help="[default: graph; optimized with --skip or --pipeline; asm with --target or --cpu]",
)
@click.option("--target", metavar="TRIPLE", help="Show the code for another machine, as in aarch64-linux-gnu.")
@click.option("--cpu", metavar="CPU", help="Show the code for another CPU, as in avx512 or cortex-a72.")
@click.option("--after-each", is_flag=True, help="Show the IR, its node count and the time after each pass.")
@click.option("--diff", is_flag=True, help="As --after-each, but show only what each pass changed.")
@click.option("--remarks", is_flag=True, help="Say what the passes did with each loop and product, and why.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "lir", "dot", "svg", "png", "html"], case_sensitive=False),
    help="By default text, or what the name given to -o implies. lir is text that holds its weights, for a pipe.",
)
@options.destination("FILE", "A .lir file gets its weights too; an .html file is a page that shows every stage.")
@options.inputs
@options.source
def dump(
    source: Source,
    stage: str | None,
    target: str | None,
    cpu: str | None,
    after_each: bool,
    diff: bool,
    remarks: bool,
    form: str | None,
    destination: Path | None,
    input_files: Sequence[str],
) -> output.Results:
    """Show the program at any stage, as text or as a picture, or all stages on one page.

    --after-each follows the passes that lead to the stage; where there are none, the compiler's own.
    -o page.html links the passes, the graph, the plan and the code, and times each kernel on the inputs.
    """
    from lstmc.cli.input_files import read_inputs
    from lstmc.compiler.driver import Compiler
    from lstmc.ir.module import require_one_form
    from lstmc.ir.text import picture
    from lstmc.ir.text.printer import print_with_weights
    from lstmc.passes.placement import split
    from lstmc.passes.remarks import listening
    from lstmc.workbench.listings import history, listings_after_each, node_count, remark_records, remarks_text

    suffix = destination.suffix.lower() if destination else ""
    holds_weights = form == "lir" or (not destination and not output.wants_json() and output.goes_to(".lir"))
    form = form or _FORMATS.get(suffix, "text")
    is_page, saves = form == "html", suffix in _MODULE_SUFFIXES
    if input_files and not is_page:
        raise click.UsageError("only a page runs the model; add -o page.html, or leave out --input")
    stage = _checked_stage(stage, form, after_each or diff or remarks, is_cross=target is not None or cpu is not None)
    _check_destination(destination, stage, form, is_prose=diff or remarks)
    form, after_each = "text" if form == "lir" else form, after_each or diff

    with output.progress("Compiling"):
        loaded = source.loaded
        if saves:
            require_one_form(loaded, "add --stateful or --stateless")
        follows_pipeline = not source.passes or bool(split(source.passes)[1]) or options.chooses_passes()
        optimize = stage != "graph" or ((after_each or remarks) and follows_pipeline)
        with listening() if remarks or is_page else contextlib.nullcontext(list["Remark"]()) as heard:
            steps = history(loaded, source.passes, source.options, optimize=optimize)
        module = steps[-1].module
        if destination and saves:
            module.save(destination)
            content = None
        elif is_page:
            from lstmc.workbench.page import to_html
            from lstmc.workbench.page.content import gather

            inputs = read_inputs(source, input_files, recording=False)
            title = Path(source.title).name + ("" if input_files else ", on random inputs")
            content = to_html(gather(title, steps, source.options, inputs, source.carry, target, cpu)).encode()
        elif form in ("svg", "png"):
            content = picture.render(module, form)
        elif form == "dot":
            content = picture.to_dot(module).encode()
        else:
            parts = list(listings_after_each(steps, diff)) if after_each else []
            if remarks:
                parts.append(remarks_text(heard))
            if stage not in _GRAPH_STAGES:
                parts.append(Compiler(module, replace(source.options, optimizes=False)).dump(stage, target, cpu))
            if not parts and (holds_weights or destination or output.is_redirected()):
                parts = [print_with_weights(module, short=not holds_weights)]
            content = "\n".join(parts or [str(module)]).encode()
    if destination and content is not None:
        write_atomically({destination: content})

    text = None if destination or content is None else content.decode()
    if text is not None and form == "text":
        output.print_program(text, "graph" if after_each else stage)
    elif text is not None:
        output.say(text, newline=False)
    counts = [(x.name, node_count(x.module), x.seconds) for x in steps]
    if after_each and (destination or form == "text"):
        output.say()
        rows = [(name, f"{nodes:,}", duration_text(seconds) if seconds else "") for name, nodes, seconds in counts]
        output.print_table(["Pass", "Nodes", "Time"], rows)
    passes = [{"name": name, "nodes": nodes, "seconds": seconds} for name, nodes, seconds in counts]
    results = {"stage": stage, "format": form, "file": destination, "passes": passes, "text": text}
    return results | ({"remarks": remark_records(heard)} if remarks else {})


def _checked_stage(stage: str | None, form: str, follows_passes: bool, *, is_cross: bool) -> str:
    """The stage to show, unless the options contradict each other."""
    if form == "html":
        if stage or follows_passes:
            raise click.UsageError("a page shows every stage, diff and remark; leave out the options that choose one")
        return "optimized"
    stage = stage or ("asm" if is_cross else "optimized" if options.chooses_passes() else "graph")
    if is_cross and stage in _GRAPH_STAGES:
        raise click.UsageError(f"the {stage} stage is the same for every target; use --stage costs, plan, llvm or asm")
    if options.chooses_passes() and stage == "graph" and not follows_passes:
        raise click.UsageError("the graph stage comes before --skip and --pipeline; use --stage optimized")
    if form == "lir" and (follows_passes or stage not in _GRAPH_STAGES):
        raise click.UsageError("--format lir gives one module, of the stage graph or optimized")
    return stage


def _check_destination(destination: Path | None, stage: str, form: str, *, is_prose: bool) -> None:
    suffix = destination.suffix.lower() if destination else ""
    is_picture, saves = form not in ("text", "lir"), suffix in _MODULE_SUFFIXES
    if stage not in _GRAPH_STAGES and (is_picture or saves):
        raise click.UsageError(f"the {stage} stage is plain text; pictures and .lir files show graph or optimized")
    if is_prose and (is_picture or saves):
        raise click.UsageError("--diff and --remarks give plain text, and go with no picture and no saved module")
    if form == "png" and not destination:
        raise click.UsageError("a PNG picture needs a file; add -o FILE.png")
    if suffix in (*KERAS_SUFFIXES, *TFLITE_SUFFIXES, ".nam", *WEIGHTS_SUFFIXES):
        raise click.UsageError(f"dump writes no {suffix} files; for one that lstmc can load, end the name with .lir")
    if saves and is_picture:
        raise click.UsageError(f"a {suffix} file holds a module; for a picture, end the name with .{form}")
