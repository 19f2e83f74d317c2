"""The settings of a session and of a run. Most only tune ONNX Runtime, and are kept but have no effect."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NoReturn

from lstmc.errors import Error

# The entries that would change which model runs, each with its harmless values.
_MODEL_ENTRIES = {
    "session.load_model_format": ("", "ONNX"),
    "session.model_external_initializers_file_folder_path": ("",),
}


class GraphOptimizationLevel(enum.IntEnum):
    """How far ONNX Runtime would optimise. lstmc always optimises fully."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Whether ONNX Runtime would run nodes side by side."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """The order in which ONNX Runtime would run nodes."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class _Logged:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def _entry(self, key: str) -> str:
        """The value of an entry that was added."""
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]


@dataclass(slots=True)
class SessionOptions(_Logged):
    """The settings of a session. `intra_op_num_threads` is lstmc's `threads`, with 0 for the usable cores."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes: dict[str, int] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keeps an entry that tunes ONNX Runtime, and refuses one that would change the model."""
        if value not in _MODEL_ENTRIES.get(key, (value,)):
            raise Error(f"lstmc does not support {key}={value!r}; give the session the path of an .onnx file")
        self._entries[key] = value

    get_session_config_entry = _Logged._entry

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        """Fixes every size of that name in the model's inputs."""
        self._sizes[dim_name] = dim_value

    def has_providers(self) -> bool:
        """Whether providers were added here, which they never are."""
        return False

    def _refuse(self, *args: object) -> NoReturn:
        """Refuses a setting that would change the model."""
        raise Error(
            "lstmc takes no initializers, custom operators or sizes by denotation from SessionOptions; "
            "put them in the model's file"
        )

    add_initializer = add_external_initializers = add_external_initializers_from_files_in_memory = _refuse
    add_free_dimension_override_by_denotation = register_custom_ops_library = _refuse


@dataclass(slots=True)
class RunOptions(_Logged):
    """The settings of one run. A run that starts with `terminate` set fails."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Keeps an entry. They all only tune ONNX Runtime."""
        self._entries[key] = value

    get_run_config_entry = _Logged._entry
