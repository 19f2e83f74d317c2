"""The settings of libraries that bear on values. They lie where no search can find them, most of them in C."""

from __future__ import annotations

import contextlib
import copy
import operator
import sys
from collections.abc import Container, Iterator
from functools import partial

from lstmc.support.guards.checks import Guard, equal_to_now

_ARITHMETIC = operator.attrgetter("prec", "rounding", "Emin", "Emax", "clamp")

# By the name of a module or a function that the code uses: where the setting is kept, and how it is read from there.
_SETTINGS = {
    "decimal": ("decimal", lambda decimal: _ARITHMETIC(decimal.getcontext())),
    "locale": ("locale", lambda locale: locale.setlocale(locale.LC_ALL)),
    "getcwd": ("os", lambda os: os.getcwd()),
    "geterr": ("numpy", lambda numpy: numpy.geterr()),
    "FloatingPointError": ("numpy", lambda numpy: numpy.geterr()),
    "numpy._core.arrayprint": ("numpy", lambda numpy: numpy.get_printoptions()),
    "scipy.fft": ("scipy._lib.uarray", lambda uarray: uarray.get_state()._pickle()),  # its backends
    "torch": ("torch", lambda torch: (torch.get_default_dtype(), torch.is_autocast_enabled("cpu"))),
    "is_grad_enabled": ("torch", lambda torch: torch.is_grad_enabled()),
    "get_num_threads": ("torch", lambda torch: torch.get_num_threads()),
    "are_deterministic_algorithms_enabled": ("torch", lambda torch: torch.are_deterministic_algorithms_enabled()),
    "torch.distributed.distributed_c10d": ("torch.distributed", lambda distributed: distributed.group.WORLD),
}


def setting_guards(used: Container[str]) -> Iterator[tuple[str, Guard]]:
    """Guards on the settings that code which uses these names may depend on."""
    for name, (home, read) in _SETTINGS.items():
        if name in used and home in sys.modules:
            with contextlib.suppress(AttributeError):  # this release keeps it elsewhere
                yield name, equal_to_now(read, sys.modules[home])
    if "pandas" in used and (options := getattr(sys.modules.get("pandas._config.config"), "_global_config", None)):
        yield "pandas", Guard(partial(operator.eq, options, copy.deepcopy(options)), True)
