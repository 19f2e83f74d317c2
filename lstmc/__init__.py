"""lstmc: a compiler for LSTMs and other recurrent networks."""

from lstmc.support.lazy import imported, lazy_names

# The command cannot catch Ctrl-C until this file has run, so it does without `typing`, which is slow to import.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from lstmc import ir, nn, onnx_backend, onnxruntime, ops, passes, testing, workloads
    from lstmc.compiler.compilation import compile
    from lstmc.compiler.jit import jit, trace
    from lstmc.compiler.loading import load
    from lstmc.errors import Error
    from lstmc.frontend.tracing.backward import checkpoint, custom_vjp
    from lstmc.frontend.tracing.batching import vmap
    from lstmc.frontend.tracing.differentiation import grad, value_and_grad, vjp
    from lstmc.frontend.tracing.trees import tree_map
    from lstmc.ir import Module, TensorType
    from lstmc.ir.reading import parse
    from lstmc.runtime.library import load_library
    from lstmc.runtime.model import Model
    from lstmc.runtime.pool import Pool
    from lstmc.runtime.stream import Stream
    from lstmc.workbench.compress.compress import compress
    from lstmc.workbench.verify.verification import verify

__version__ = "0.2.0"

__all__ = [
    "Error",
    "Model",
    "Module",
    "Pool",
    "Stream",
    "TensorType",
    "checkpoint",
    "compile",
    "compress",
    "custom_vjp",
    "grad",
    "ir",
    "jit",
    "load",
    "load_library",
    "nn",
    "onnx_backend",
    "onnxruntime",
    "ops",
    "parse",
    "passes",
    "testing",
    "trace",
    "tree_map",
    "value_and_grad",
    "verify",
    "vjp",
    "vmap",
    "workloads",
]

# Names load on first use, so that `import lstmc` and `lstmc --help` stay quick.
_SUBMODULES = ("errors", "ir", "nn", "onnx_backend", "onnxruntime", "ops", "passes", "testing", "torch", "workloads")
_HOMES = {
    "Error": "errors",
    "Model": "runtime.model",
    "Module": "ir",
    "Pool": "runtime.pool",
    "Stream": "runtime.stream",
    "TensorType": "ir",
    "checkpoint": "frontend.tracing.backward",
    "compile": "compiler.compilation",
    "compress": "workbench.compress.compress",
    "custom_vjp": "frontend.tracing.backward",
    "grad": "frontend.tracing.differentiation",
    "jit": "compiler.jit",
    "load": "compiler.loading",
    "load_library": "runtime.library",
    "parse": "ir.reading",
    "trace": "compiler.jit",
    "tree_map": "frontend.tracing.trees",
    "value_and_grad": "frontend.tracing.differentiation",
    "verify": "workbench.verify.verification",
    "vjp": "frontend.tracing.differentiation",
    "vmap": "frontend.tracing.batching",
}


def _find(name: str) -> "Any":
    return imported(f"lstmc.{name}") if name in _SUBMODULES else getattr(imported(f"lstmc.{_HOMES[name]}"), name)


__getattr__ = lazy_names(__name__, {*_HOMES, *_SUBMODULES}, _find)


def __dir__() -> list[str]:
    return __all__
