"""`lstmc run`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lstmc.cli import options, output
from lstmc.errors import Error
from lstmc.support.files import refuse_files_read
from lstmc.workbench.bench.timing import duration_text

if TYPE_CHECKING:
    from lstmc.workbench.source import Source

_SOUND_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3", ".aiff")


@click.command()
@options.inputs
@options.destination("FILE.npz", "Write the outputs here.")
@click.option("--backend", type=click.Choice(["llvm", "interpreter"]), default="llvm", show_default=True)
@click.option("--no-compare", is_flag=True, help="Do not run the interpreter as well, which is slow on long inputs.")
@options.source
def run(
    source: Source, input_files: Sequence[str], destination: Path | None, backend: str, no_compare: bool
) -> output.Results:
    """Compile a model and run it.

    With --carry, the inputs are a recording for a stream: their leading axis counts calls.
    With --stream, they may be that or one block, or a sound file: -i IN.wav -o OUT.wav.
    """
    if any(Path(file).suffix.lower() in _SOUND_SUFFIXES for file in (*input_files, destination or "")):
        return _run_on_sound(source, input_files, destination, backend)

    import numpy as np

    from lstmc.cli.input_files import read_inputs
    from lstmc.frontend.weights.array_files import storable, write_arrays
    from lstmc.ir import TensorType
    from lstmc.workbench.verify.trial import converts_nothing, run_trial

    with output.progress("Compiling and running"):
        inputs = read_inputs(source, input_files)
        refuse_files_read(destination)
        trial = run_trial(source, inputs, backend, compare_with_interpreter=not no_compare)
    if converts_nothing(source.module, source.options):
        output.warn(f"--precision {source.options.precision} converted nothing; `lstmc dump --remarks` may say why")
    if destination:
        write_arrays(destination, trial.outputs)
    for name, difference in trial.differences.items():
        if difference.problem:
            output.warn(f"compared with the interpreter, output {name!r} {difference.problem}; try `lstmc verify`")

    if not input_files:
        output.say(output.random_inputs_note(source.seed, inputs))
    for name, array in trial.outputs.items():
        output.say(f"{name}: {TensorType.of(array)}", "cyan")
        output.say(np.array2string(storable(array), max_line_width=110, precision=6, threshold=60))
    output.say(f"\nCompiled {source.title} in {duration_text(trial.compile_seconds)}")
    output.say(f"{'Native code' if backend == 'llvm' else 'Interpreter'}: {duration_text(trial.seconds)}")
    if trial.interpreter_seconds is not None:
        largest = max((difference.max for difference in trial.differences.values()), default=0)
        unconverted = " (it ran the unconverted model)" * bool(source.options.precision)
        if backend == "llvm":
            output.say(f"Interpreter: {duration_text(trial.interpreter_seconds)}")
        output.say(f"Largest difference from the interpreter: {largest:.3g}{unconverted}")
    if destination:
        output.say(f"Wrote {destination}")
    outputs = {
        name: {"dtype": x.dtype, "shape": x.shape} | ({} if destination else {"values": storable(x)})
        for name, x in trial.outputs.items()
    }
    settings = {"backend": backend, "random_inputs": not input_files, "file": destination}
    return settings | vars(trial) | {"outputs": outputs}


def _run_on_sound(source: Source, files: Sequence[str], destination: Path | None, backend: str) -> output.Results:
    from lstmc.workbench.sound import Player, trained_rate

    paths = [*(Path(file).expanduser() for file in files), destination or Path()]
    if not (
        source.along and destination and len(files) == 1 and all(x.suffix.lower() in _SOUND_SUFFIXES for x in paths)
    ):
        raise Error("sound goes from one file to another, through a stream; write --stream T -i IN.wav -o OUT.wav")
    with output.progress("Compiling"):
        model = source.whole.compile(backend)
    bar = partial(click.progressbar, file=sys.stderr, hidden=not output.is_terminal(sys.stderr))
    player = Player(model, source.along, source.given_carry, trained_rate(Path(source.title)), bar)
    played = player.play(paths[0], destination)
    if played.is_truncated:
        output.warn(
            f"'{paths[0]}' is truncated, so the output has only its first {played.samples / played.rate:.1f} s; "
            "copy or record it again"
        )
    output.say(f"Wrote {destination}, from {played.samples / played.rate:.1f} s of sound")
    output.say(f"Live, the delay would be {played.delay} samples, or {1000 * played.delay / played.rate:.1f} ms")
    return vars(played) | {"file": destination}
