"""`--plugin`."""

import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from lstmc.errors import Error
from lstmc.support.files import note_reading, read_bytes


def run_plugin(path: Path) -> dict[str, Any]:
    """Run a plugin, and give its `LAYERS`. A command runs no other file as code."""
    read_bytes(path, "a Python plugin")
    if path.suffix.lower() != ".py":
        raise Error(f"a plugin is a Python file whose name ends in .py, but this is '{path}'")
    sys.path.append(str(path.resolve().parent))  # like a script, it may import the files beside it
    imported = set(sys.modules)
    try:
        layers = dict(runpy.run_path(str(path), run_name="lstmc_plugin").get("LAYERS", {}))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise Error(f"the plugin '{path}' failed{where}: {type(error).__name__}: {error}") from None
    for name in sys.modules.keys() - imported:
        if file := getattr(sys.modules[name], "__file__", None):
            note_reading(Path(file))
    return layers
