"""A compiler and runtime that executes trained neural networks as machine code on the CPU."""

import importlib
from typing import TYPE_CHECKING

from graphkiln.errors import GraphkilnError
from graphkiln.loader import load
from graphkiln.runtime import Model

if TYPE_CHECKING:
    from graphkiln.session import (
        ExecutionMode,
        GraphOptimizationLevel,
        InferenceSession,
        ModelMetadata,
        NodeArg,
        RunOptions,
        SessionOptions,
        disable_telemetry_events,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )

__version__ = "0.1.0"
__all__ = [
    "ExecutionMode", "GraphOptimizationLevel", "GraphkilnError", "InferenceSession", "Model", "ModelMetadata",
    "NodeArg", "RunOptions", "SessionOptions", "disable_telemetry_events", "get_available_providers", "get_device",
    "load", "set_default_logger_severity",
]  # fmt: skip

if not TYPE_CHECKING:  # with `__getattr__` visible, a type checker would accept any attribute name

    def __getattr__(name: str) -> object:
        """Import the ONNX Runtime compatibility attribute `name` lazily, to keep `import graphkiln` fast."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("graphkiln.session"), name)
