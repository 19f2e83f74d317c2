"""lstmc under ONNX Runtime's names. Import it in that package's place, or put it in `sys.modules["onnxruntime"]`."""

from __future__ import annotations

from lstmc import __version__ as _own_version
from lstmc.ir.calling.declaration import ModelMetadata
from lstmc.onnxruntime import capi
from lstmc.onnxruntime.session import CPU, InferenceSession, NodeArg
from lstmc.onnxruntime.settings import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from lstmc.onnxruntime.values import IOBinding, OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

__version__ = "1.32.0"  # programs compare it with ONNX Runtime's releases, so it is the one that this follows


def get_available_providers() -> list[str]:
    """The CPU's provider, which is the only one."""
    return [CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    """The device that sessions run on."""
    return "CPU"


def get_version_string() -> str:
    """The release of ONNX Runtime whose behaviour this follows."""
    return __version__


def get_build_info() -> str:
    """Says that this is lstmc, and which release."""
    return f"lstmc {_own_version}, in place of ONNX Runtime {__version__}"


def _accepted(*args: object, **kwargs: object) -> None:
    """Does nothing, since lstmc has no log, no telemetry, no GPU libraries and no random ONNX operators."""


set_default_logger_severity = set_default_logger_verbosity = set_seed = _accepted
disable_telemetry_events = enable_telemetry_events = preload_dlls = _accepted
