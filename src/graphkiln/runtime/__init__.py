"""The Python runtime, which loads, caches and runs compiled programs. It imports no part of the compiler."""

from graphkiln.program import KernelInfo, TensorInfo
from graphkiln.runtime.model import Model
from graphkiln.runtime.profiler import KernelProfile, Trace

__all__ = ["KernelInfo", "KernelProfile", "Model", "TensorInfo", "Trace"]
