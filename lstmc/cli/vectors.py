"""`lstmc vectors`."""

from __future__ import annotations

from pathlib import Path

import click

from lstmc.cli import options, output


@click.command()
@click.option("--hidden", type=click.IntRange(1), metavar="H", help="The input and hidden size.")
@click.option("--random-state", is_flag=True, help="Start from a random state, which exercises every weight and gate.")
@options.seed
@options.destination("FILE", "Write a test vector here.")
@click.option("--check", type=options.PATH, metavar="FILE", help="Compare this file's output with the interpreter's.")
@options.tolerances
@options.reporting
def vectors(
    hidden: int | None,
    random_state: bool,
    seed: int,
    destination: Path | None,
    check: Path | None,
    rtol: float | None,
    atol: float | None,
) -> output.Results:
    """Write or check a binary test vector for one LSTM step."""
    from lstmc.workbench.vector_files import check_vector, read_vector, write_vector

    if destination and hidden and not check and rtol is None and atol is None:
        size = write_vector(destination, hidden, random_state=random_state, seed=seed)
        state = "a random state" if random_state else "a zero state"
        output.say(f"Wrote {destination}: hidden size {hidden}, {state}, {size:,} bytes")
        return {"file": destination, "hidden": hidden, "random_state": random_state, "bytes": size}
    if not check or destination or hidden or random_state or seed:
        raise click.UsageError("give either --hidden H [--random-state] -o FILE, or --check FILE [--rtol R] [--atol A]")

    arrays = read_vector(check)
    difference = check_vector(arrays, rtol, atol)
    sizes = {"input_size": len(arrays["input"]), "hidden": len(arrays["hidden"])}
    if difference.problem:
        output.say(f"FAILED: the output in {check} {difference.problem}", "red")
    else:
        output.say(f"OK: the output in {check} is right, to within {difference.max:.3g}", "green")
    return {"ok": not difference.problem, "file": check, **sizes, **vars(difference)}
