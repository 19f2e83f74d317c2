"""What the system tells of this machine's CPU. Asking LLVM would load it, which a cached model does without."""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
import os
import sys
from pathlib import Path

# The lines of /proc/cpuinfo that stay the same from one boot to the next, on x86-64 and on Arm.
_LASTING = ("vendor_id", "cpu family", "model", "stepping", "flags", "Features", "CPU implementer", "CPU part")


@functools.cache
def cpu_identity() -> str:
    """A text that differs between two machines, if the code that is made for them may."""
    # An emulator may show the real CPU to those who ask the system, but NumPy asks the CPU itself.
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return repr((sys.platform, sys.version, _description(), features, cache_bytes(1), cache_bytes(2)))


def _description() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string").decode()
    if sys.platform == "win32":
        return os.environ.get("PROCESSOR_IDENTIFIER", "")
    try:
        with open("/proc/cpuinfo") as lines:
            return "".join(line for line in itertools.takewhile(str.strip, lines) if line.startswith(_LASTING))
    except OSError:
        return os.uname().nodename


def cache_bytes(level: int) -> int:
    """The size of the first core's data cache at a level, or zero where the system does not tell."""
    if sys.platform == "darwin":
        return int.from_bytes(_sysctl("hw.l1dcachesize" if level == 1 else "hw.l2cachesize"), "little")
    try:
        for cache in (Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}") for index in itertools.count()):
            if int((cache / "level").read_text()) == level and "Instruction" not in (cache / "type").read_text():
                return 1024 * int((cache / "size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):  # which also ends the list
        pass
    return 0


def _sysctl(name: str) -> bytes:
    value = ctypes.create_string_buffer(256)
    length = ctypes.c_size_t(len(value))
    ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(length), None, ctypes.c_size_t(0))
    return value.raw[: length.value]
