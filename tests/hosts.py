"""The other machines that this one can stand in for.

Options make the JIT take it for one of them, to show which tests depend on where they run:

    bin/test --host-cpu avx2 --host-caches 32 512 --host-cores 16

They reach the test processes, and not the programs that those start.
"""

import pytest
from llvmlite import binding

import lstmc
from lstmc.backend.llvm import targets
from lstmc.runtime import native


def add_options(parser):
    group = parser.getgroup("lstmc", "the machine that the JIT sees")
    group.addoption("--host-cpu", metavar="NAME", help="a CPU whose code this machine can run, such as avx2")
    group.addoption("--host-caches", nargs=2, type=int, metavar=("L1", "L2"), help="data caches of a core, in KiB")
    group.addoption("--host-cores", type=int, metavar="COUNT", help="the number of usable cores")


def pretend(options, patch):
    """It changes what `host_target` asks, and not the function, which many modules import by name."""
    if options.host_cpu:
        target = _runnable_target(options.host_cpu)
        patch.setattr(binding, "get_host_cpu_name", lambda: target.cpu)
        patch.setattr(binding, "get_host_cpu_features", lambda: dict.fromkeys(target.features, True))
    if options.host_caches:
        patch.setattr(targets, "cache_bytes", lambda level: 1024 * options.host_caches[level - 1])
    if options.host_cores:
        patch.setattr(native, "usable_cores", lambda: options.host_cores)
    targets.host_target.cache_clear()


def description():
    host = targets.host_target()
    caches = f"{host.l1_bytes // 1024} and {host.l2_bytes // 1024} KiB of cache"
    return f"lstmc: {host.cpu}, {host.vector_bytes}-byte vectors, {caches}, {native.usable_cores()} cores"


def runnable_targets():
    """The usual CPUs of this architecture whose code this machine can run, by name, from the oldest."""
    host = targets.host_target()
    names = ["baseline", "avx2", "avx512"] if host.is_x86 else ["baseline"]
    known = {name: targets.resolve_target(None, name) for name in names}
    return {name: target for name, target in known.items() if target.features <= host.features}


def _runnable_target(cpu):
    try:
        target = targets.resolve_target(None, cpu)
    except lstmc.Error as error:
        raise pytest.UsageError(f"--host-cpu: {error}") from None
    if not target.features <= targets.host_target().features:
        raise pytest.UsageError(f"--host-cpu {cpu} needs {targets.required_cpu(target)}, which this machine is not")
    return target
