"""The commonly used subset of ONNX Runtime's Python API, so that switching runtimes takes one import."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

from graphkiln.errors import GraphkilnError
from graphkiln.loader import load
from graphkiln.program import DYNAMIC_RANK_SHAPE
from graphkiln.runtime import TensorInfo
from graphkiln.runtime.context import Array
from graphkiln.runtime.input_conversion import validate_names

_PROVIDER = "CPUExecutionProvider"
#: The ONNX names of the element types whose NumPy names differ by more than underscores.
_ONNX_TYPE_NAMES = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
}


class GraphOptimizationLevel(IntEnum):
    """ONNX Runtime's optimization levels, which graphkiln accepts and ignores."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """ONNX Runtime's execution modes, which graphkiln accepts and ignores."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class RunOptions:
    """ONNX Runtime's per-run logging options, which graphkiln accepts and ignores."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Ignore the configuration entry `key` and its `value`."""


@dataclass(slots=True)
class SessionOptions:
    """ONNX Runtime's session options, of which only `intra_op_num_threads` applies to a compiled model."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    #: These two request a file that would never be written, so `InferenceSession` rejects them.
    enable_profiling: bool = False
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Store `value` under `key` for `get_session_config_entry`. It has no other effect."""
        self._entries[key] = value

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Ignore the override of the dimension `name` with `size`. The option `shapes` specializes dimensions."""

    def get_session_config_entry(self, key: str) -> str:
        """Return the value stored under `key`."""
        if key not in self._entries:
            raise GraphkilnError(f"unknown session config entry {key!r}")
        return self._entries[key]


@dataclass
class NodeArg:
    """The name, ONNX type string and shape of a model input or output."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    """The metadata of an ONNX model, with ONNX Runtime's field names and defaults."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 2**63 - 1
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def get_available_providers() -> list[str]:
    """Return the names of the execution providers: only the CPU provider."""
    return [_PROVIDER]


def get_device() -> str:
    """Return the device that models run on."""
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Ignore `severity`. The standard `logging` module configures graphkiln's log."""


def disable_telemetry_events() -> None:
    """Do nothing, because graphkiln sends no telemetry."""


class InferenceSession:
    """A compiled model behind ONNX Runtime's session API, which runs on the CPU regardless of `providers`.

    `options` are those of `graphkiln.load`, and the attribute `model` is its result.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise GraphkilnError(f"sess_options must be a graphkiln.SessionOptions, got {sess_options!r}")
        options.pop("disabled_optimizers", None)  # these name optimizers of ONNX Runtime
        if unknown := options.keys() - inspect.signature(load).parameters.keys():
            raise GraphkilnError(f"unsupported keyword argument {min(unknown)!r}")
        self._options = sess_options or SessionOptions()
        if self._options.enable_profiling:
            raise GraphkilnError("enable_profiling=True is not supported: use `graphkiln bench --trace FILE`")
        if path := self._options.optimized_model_filepath:
            raise GraphkilnError(f"optimized_model_filepath={path!r} is not supported: use `graphkiln convert`")
        self.model = load(path_or_bytes, **{"threads": self._options.intra_op_num_threads or None, **options})

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        """Run the model on `input_feed`, ignoring `run_options`, and return the outputs in `output_names`.

        If `output_names` is None or empty, return all outputs.
        """
        outputs = self.model.run(input_feed)
        if not output_names:
            return [outputs[output.name] for output in self.model.outputs]
        validate_names("output", output_names, list(outputs))
        return [outputs[name] for name in output_names]

    def get_inputs(self) -> list[NodeArg]:
        """Return the name, type and shape of each input."""
        return list(map(self._create_node_arg, self.model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        """Return the name, type and shape of each output."""
        return list(map(self._create_node_arg, self.model.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return an empty list, because initializers are compiled into the program."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        """Return the model's metadata, with defaults for the fields that the file omits."""
        metadata = self.model.metadata
        return ModelMetadata(**{x.name: metadata[x.name] for x in fields(ModelMetadata) if x.name in metadata})

    def get_session_options(self) -> SessionOptions:
        """Return the options that the session was created with."""
        return self._options

    def get_providers(self) -> list[str]:
        """Return the session's execution providers: only the CPU provider."""
        return get_available_providers()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return the options of each execution provider, which are empty."""
        return {_PROVIDER: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        """Ignore `providers` and `provider_options`, because the CPU is the only execution provider."""

    def disable_fallback(self) -> None:
        """Do nothing, because there is no other execution provider to fall back to."""

    def _create_node_arg(self, tensor: TensorInfo) -> NodeArg:
        """Return the `NodeArg` of `tensor`. A dimension that is unnamed in the file is None, not a generated name."""
        generated = {f"{x.name}_{axis}" for x in self.model.inputs for axis in range(len(x.shape))}
        element = _ONNX_TYPE_NAMES.get(tensor.dtype.name, tensor.dtype.name.replace("_", ""))
        shape = () if tensor.shape == DYNAMIC_RANK_SHAPE else tensor.shape
        return NodeArg(tensor.name, f"tensor({element})", [None if size in generated else size for size in shape])
