"""Plans for this machine, as the JIT makes them."""

from lstmc.compiler.options import Options
from lstmc.compiler.pipeline import Lowered, plan_for


def host_plan(module, threads):
    return plan_for(Lowered(module), Options(threads=threads))
