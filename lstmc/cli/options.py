"""The options that commands share."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import click
from click.core import ParameterSource

from lstmc.cli import output

if TYPE_CHECKING:
    from lstmc.workbench.source import Source
    from lstmc.workbench.verify.verification import Checker

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path, readable=False)  # the readers explain a bad path better than click does
COMPILER_OPTIONS = ("precision", "accumulate", "threads", "keep_denormals", "skip", "pipeline")
_FLOATS = click.Choice(["float16", "bfloat16", "float32", "float64"], case_sensitive=False)
_PRECISIONS = click.Choice(["int8", "int16", *_FLOATS.choices], case_sensitive=False)


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def _pairs(flag: str, name: str, metavar: str, help_text: str) -> Decorator:
    def split(_context: click.Context, _option: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
        pairs: dict[str, str] = {}
        for text in texts:
            key, _, value = (part.strip() for part in text.partition("="))
            if not key or not value:
                raise click.BadParameter(f"write it as {metavar}, not {text!r}")
            if key in pairs:
                raise click.BadParameter(f"{key!r} is given twice")
            pairs[key] = value
        return pairs

    return click.option(flag, name, metavar=metavar, multiple=True, callback=split, help=help_text)


seed = click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="Seed for random inputs and weights."
)
input_option = functools.partial(
    click.option, "-i", "--input", "input_files", metavar="FILE.npz|NAME=FILE.npy", multiple=True
)
inputs = input_option(help="Inputs; repeat as needed. Without any, seeded random ones are used.")
tolerances = _together(
    click.option("--rtol", type=float, metavar="R", help="Relative tolerance; the default suits the float type."),
    click.option("--atol", type=float, metavar="A", help="Absolute tolerance; the default suits the float type."),
)


def destination(metavar: str, help_text: str, **settings: Any) -> Decorator:
    return click.option("-o", "--output", "destination", type=PATH, metavar=metavar, help=help_text, **settings)


def checking(default_timeout: str) -> Decorator:
    """Adds the tolerances and --timeout. The command receives them in its `checker`."""
    text = f"Report a pass, or native code, that takes longer as hanging.  [default: {default_timeout}]"
    return _together(tolerances, click.option("--timeout", type=float, metavar="S", help=text))


_compiling_options = _together(
    click.option("--precision", type=_PRECISIONS, help="Compute products in this type."),
    click.option("--accumulate", type=_FLOATS, metavar="TYPE", help="The precision again, to keep results narrow too."),
    click.option("--threads", type=click.IntRange(1), metavar="N", help="Use at most this many threads."),
    click.option("--keep-denormals", is_flag=True, help="Do not flush denormal numbers to zero."),
    seed,
    click.option("--passes", metavar="A,B", help="Run these passes first, or from a place such as before=fuse."),
    click.option("--skip", metavar="A,B", help="Leave these passes out of the pipeline."),
    click.option("--pipeline", metavar="A,B", help="Run only these passes, and those that native code needs."),
    click.option("--plugin", type=PATH, metavar="FILE.py", multiple=True, help="Run a file of passes or layers."),
)
_source_options = _together(
    _pairs("--constant", "constants", "NAME=VALUE", "Bind an input to a number, a list, None or a .npy file."),
    _pairs("--shape", "shapes", "NAME=B,576", "Narrow an input's shape, with numbers and names."),
    _pairs("--carry", "carry", "IN=OUT", "Feed an output back to an input, as a stream's state."),
    click.option("--stream", "along", metavar="T", help="Take blocks of this named size, and derive the state."),
    click.option(
        "--stateful/--stateless", default=None, help="TFLite files: carry the variables, or start each call afresh."
    ),
    click.option("--signature", metavar="NAME", help="TFLite files: the signature to read."),
    click.option("--max-steps", type=int, metavar="N", help="The bound for loops that show none."),
    click.option("--trainable", metavar="NAME", multiple=True, help="Turn an ONNX initializer into an input."),
    click.option("--grad", is_flag=True, help="Add the gradients for all float inputs."),
    click.option("--prefix", help="Weights files: the start of the layer's keys."),
    click.option("--batch-first", is_flag=True, help="Weights files: sequences are [B, T, input]."),
    click.option("--nonlinearity", type=click.Choice(["tanh", "relu"]), help="Weights files: that of a plain RNN."),
    click.option("--iterations", type=int, metavar="N", help="Without SOURCE: the steps.  [default: 5]"),
    click.option("--hidden", type=int, metavar="N", help="Without SOURCE: the hidden size.  [default: 3]"),
    click.option("--batch", type=int, metavar="N", help="Without SOURCE: the batch size.  [default: 1]"),
    click.option(
        "--weights",
        type=click.Choice(["constants", "inputs"]),
        help="Without SOURCE: what the weights are.  [default: constants]",
    ),
    click.option("--shared-weights", is_flag=True, help="Without SOURCE: use one set of weights for all steps."),
)


def reporting(command: Callable[..., output.Results]) -> Callable[..., int]:
    """Adds --json, which prints what the command returns in place of what it says, and gives the exit status."""

    @click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
    @functools.wraps(command)
    def reported(as_json: bool, **options: Any) -> int:
        with output.diverted() if as_json else contextlib.nullcontext():
            results = command(**options)
        if as_json:
            output.print_json(results)
        return int(not results.get("ok", True))

    return reported


def compiling(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options that say how to compile. The command receives them as a `Source`, that of the workload."""
    return _compiling_options(reporting(_with_source(command)))


def source(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds those, with SOURCE and the options that describe it. The command receives them as one `Source`."""
    path = click.argument("path", metavar="[SOURCE]", type=PATH, required=False)
    return _together(path, _compiling_options, _source_options)(reporting(_with_source(command)))


def given() -> dict[str, Any]:
    """The options of the running command that it has no parameter for, without those that the user left out."""
    return dict(click.get_current_context().meta[__name__])


def checker(source: Source, default_timeout: float | None = None) -> Checker:
    """What verifies the source's passes, with the options of `checking`."""
    from lstmc.workbench.verify.verification import Checker

    rtol, atol, timeout = given().get("rtol"), given().get("atol"), given().get("timeout", default_timeout)
    return Checker(source.passes or "", source.options, rtol, atol, seed=source.seed, timeout=timeout)


def chooses_passes() -> bool:
    return not given().keys().isdisjoint(["skip", "pipeline"])


def _with_source(command: Callable[..., Any]) -> Callable[..., Any]:
    own = inspect.signature(command).parameters

    @functools.wraps(command)
    def gathered(**options: Any) -> Any:
        from lstmc.cli.plugins import run_plugin
        from lstmc.cli.source import source_from

        layers = {name: layer for plugin in options["plugin"] for name, layer in run_plugin(plugin).items()}
        if options["plugin"] and not (layers or options["passes"] or options["pipeline"]):
            output.warn("a plugin's passes run only if --passes names them")
        context = click.get_current_context()
        named = [name for name in options if context.get_parameter_source(name) is ParameterSource.COMMANDLINE]
        context.meta[__name__] = {x: options[x] for x in ("seed", *named) if x not in own} | {"layers": layers}
        return command(source_from(given()), **{name: x for name, x in options.items() if name in own})

    return gathered
