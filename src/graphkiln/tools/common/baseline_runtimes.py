"""Other inference runtimes behind one interface, with telemetry disabled, as baselines for speed and accuracy.

This module imports nothing from graphkiln, so that a process can measure the footprint of a baseline alone.
"""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

Feed = Mapping[str, NDArray[Any]]
#: A loaded model, as a function from inputs to outputs by name.
Runner = Callable[[Feed], Feed]


def load_onnxruntime(path: Path, threads: int, precision: str = "fp32", optimize: bool = True) -> Runner:
    """Load `path` in ONNX Runtime with `threads` and `precision`, with graph optimizations if `optimize` is set."""
    _require_fp32("onnxruntime", precision)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def load_openvino(path: Path, threads: int, precision: str = "fp32") -> Runner:
    """Load `path` in OpenVINO on `threads` threads, with `precision` "fp32" or "bf16"."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # blocks the import of its telemetry
    import openvino as ov

    hint = {"fp32": "f32", "bf16": "bf16"}[precision]
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": hint, "PERFORMANCE_HINT": "LATENCY"}
    request = ov.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)


def load_litert(path: Path, threads: int, precision: str = "fp32", signature: str | None = None) -> Runner:
    """Load `signature` of the model at `path` in LiteRT on `threads` threads. `precision` must be "fp32"."""
    _require_fp32("litert", precision)
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    if keys := list(interpreter.get_signature_list()):  # graphkiln also uses a signature's tensor names
        default = "serving_default" if "serving_default" in keys else keys[0]
        runner = interpreter.get_signature_runner(signature or default)
        return lambda feed: runner(**feed)
    interpreter.allocate_tensors()
    inputs = {tensor["name"]: tensor["index"] for tensor in interpreter.get_input_details()}
    outputs = {tensor["name"]: tensor["index"] for tensor in interpreter.get_output_details()}
    allocated_shapes = [tuple(tensor["shape"].tolist()) for tensor in interpreter.get_input_details()]

    def run_interpreter(feed: Feed) -> Feed:
        if (shapes := [feed[name].shape for name in inputs]) != allocated_shapes:
            for index, shape in zip(inputs.values(), shapes, strict=True):
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
            allocated_shapes[:] = shapes
        for name, index in inputs.items():
            interpreter.set_tensor(index, feed[name])
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

    return run_interpreter


def _require_fp32(runtime: str, precision: str) -> None:
    if precision != "fp32":
        raise ValueError(f"runtime {runtime!r} requires precision='fp32', got precision={precision!r}")


LOADERS: dict[str, Callable[..., Runner]] = {
    "onnxruntime": load_onnxruntime, "openvino": load_openvino, "litert": load_litert
}  # fmt: skip
SUPPORTED_SUFFIXES = {"onnxruntime": {".onnx"}, "openvino": {".onnx", ".tflite"}, "litert": {".tflite"}}
_PACKAGE_BY_MODULE = {"onnxruntime": "onnxruntime", "openvino": "openvino", "ai_edge_litert": "ai-edge-litert"}


def load_baseline(name: str, path: Path, threads: int, signature: str | None) -> Runner:
    """Load `signature` of the model at `path` in the runtime `name`, on `threads` threads."""
    return LOADERS[name](path, threads) if signature is None else LOADERS[name](path, threads, signature=signature)


def describe_failure(error: Exception) -> str:
    """Return a one-line description of `error`, truncated because native runtimes raise very long messages."""
    if isinstance(error, ModuleNotFoundError) and error.name in _PACKAGE_BY_MODULE:
        return f"it is not installed (pip install {_PACKAGE_BY_MODULE[error.name]})"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
