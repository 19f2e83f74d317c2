"""`lstmc cache`."""

from __future__ import annotations

import click

from lstmc.cli import options, output


@click.command(short_help="Show or empty the cache of compiled models.")
@click.option("--clear", is_flag=True, help="Remove every entry.")
@options.reporting
def cache(clear: bool) -> output.Results:
    """Show the cache of compiled models. LSTMC_CACHE names its folder, or is `off`."""
    from lstmc.support import disk_cache

    folder = disk_cache.folder()
    if folder and clear:
        disk_cache.clear(folder)
    sizes = [status.st_size for _, status in disk_cache.entries(folder)] if folder else []
    if folder:
        count = "1 entry" if len(sizes) == 1 else f"{len(sizes)} entries"
        output.say(f"{folder} holds {count}, in {sum(sizes) / 2**20:.1f} of at most {disk_cache.MOST_BYTES >> 20} MiB.")
    else:
        output.say("The cache is off: LSTMC_CACHE says so, or there is no home folder. Set LSTMC_CACHE to a folder.")
    return {"folder": folder, "entries": len(sizes), "bytes": sum(sizes), "limit": disk_cache.MOST_BYTES}
