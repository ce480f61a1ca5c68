"""The `quantize` command, which writes a quantized model as a .kiln file and reports its size, latency and error."""

import functools
import os
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import graphkiln
from graphkiln import hub
from graphkiln.compiler import import_source
from graphkiln.errors import GraphkilnError
from graphkiln.options import CompileOptions, Shapes
from graphkiln.passes import optimize
from graphkiln.quantization.calibration import datasets
from graphkiln.quantization.evaluation import Evaluator
from graphkiln.quantization.execution import ProgressTracker, Sample, compile_to_model, skip_progress
from graphkiln.quantization.layers import Layer, exclude_layers, find_layers
from graphkiln.quantization.planner import Planner, Settings, validate_settings
from graphkiln.quantization.rewriter import apply_plan
from graphkiln.quantization.schemes import Plan
from graphkiln.runtime import Model
from graphkiln.runtime.model import validate_thread_count
from graphkiln.serialization.writer import write_model
from graphkiln.threads import ensure_large_stack
from graphkiln.tools.common import atomic, measurement
from graphkiln.tools.common.tensor_files import read_feed
from graphkiln.tools.made_up_inputs import make_up_inputs

_TIMING_SECONDS = 0.2


@dataclass(frozen=True)
class Footprint:
    """The total size of a model's files, and its median latency on the first validation sample."""

    bytes: int
    ms: float


@dataclass(frozen=True)
class LayerReport:
    """A layer's number format, and its `loss`: the model's error when only this layer is quantized, if measured."""

    name: str
    format: str
    loss: float | None


@dataclass(frozen=True)
class Quantization:
    """The result of `quantize`."""

    before: Footprint
    after: Footprint
    #: For each validation sample: the maximum relative L2 error of any output, against the float model.
    errors: list[float]
    #: The validation set: "held-out", "calibration" if there was only one sample, or "made-up" (synthetic).
    judged_on: str
    #: The number of real samples in the calibration set.
    calibrated_on: int
    #: The number of layers in each format.
    formats: dict[str, int]
    #: The layers, by descending loss.
    layers: list[LayerReport]


@ensure_large_stack
def quantize(
    source: str | Path,
    output: str | Path,
    mode: str,
    *,
    bits: int = 8,
    group: int | None = None,
    calibration: datasets.CalibrationData | None = None,
    samples: int = 256,
    method: str = "minmax",
    max_error: float | None = None,
    exclude: Sequence[str] = (),
    progress: ProgressTracker = skip_progress,
    threads: int | None = None,
    shapes: Shapes | None = None,
    keep: Sequence[str] = (),
    disable: Sequence[str] = (),
    signature: str | None = None,
) -> Quantization:
    """Quantize the model `source` in `mode` with `calibration`, within `max_error`, to the .kiln file `output`.

    `source` is a file, and `output` is written atomically.

    Args:
        mode: "weight", "dynamic" or "static".
        bits, group: for "weight": 8 or 4, and the number of weights per scale; 0 is a whole output channel.
        calibration: a directory of .npz or .npy files, or any iterable of inputs. At most `samples` are used.
        method: the range calibration for "static": "minmax", "percentile" or "kl".
        max_error: the maximum relative L2 error of an output on the validation samples. Layers stay in 16 or 32 bits
            as far as that requires.
        exclude: names of nodes to leave unquantized, with ``*`` and ``?`` as wildcards.
        progress: takes each step's items and a description, and yields the items, like `rich.progress.track`.
        threads, shapes, keep, disable, signature: as for `graphkiln.load`.
    """
    settings = Settings(mode, bits, group, samples, method, max_error)
    validate_settings(settings, calibration is not None)
    for name, path in (("source", source), ("output", output)):
        if not isinstance(path, str | os.PathLike):
            raise GraphkilnError(f"{name} must be a path, got {type(path).__name__}")
    options = CompileOptions(shapes=shapes, keep=keep, disable=disable, signature=signature)
    threads, source, output = validate_thread_count(threads), Path(hub.resolve_source(source)), Path(output)
    with atomic.replace_kiln_file(output) as temporary_path:
        imported = import_source(source, options)
        files = [source, *(source.parent / name for name in imported.external_files)]
        atomic.check_output_path(files, output)
        graph = optimize(imported.graph, options.disable)[0]
        layers = list(find_layers(graph))
        included = exclude_layers(layers, exclude)
        if all(layer.is_attention for layer in included):
            reason = "it has no layer with float weights" if included == layers else f"{exclude=} matches every layer"
            raise GraphkilnError(f"cannot quantize '{source}': {reason}")
        float_model = compile_to_model(graph, threads)
        data = _load_datasets(calibration, float_model, layers, settings)
        evaluator = Evaluator(graph, float_model, data.validation, measurement.compute_max_relative_error, progress)
        plan, losses = Planner(evaluator, included, data.calibration, settings).create_plan()
        write_model(optimize(apply_plan(graph, plan), options.disable)[0], temporary_path, metadata=imported.metadata)
        model = graphkiln.load(temporary_path, threads=threads)
        errors = evaluator.measure_errors(model)
        if max_error is not None and max(errors) > max_error:
            raise GraphkilnError(f"cannot satisfy max_error={max_error:g}: the validation error is {max(errors):.2g}")
        models = {"before": (float_model, files), "after": (model, [temporary_path])}
        before, after = _measure_footprints(models, data.validation[0])
    reports = _create_layer_reports(layers, plan, losses)
    formats = dict(Counter(report.format for report in reports).most_common())
    sample_count = 0 if calibration is None else len(data.calibration)
    return Quantization(before, after, errors, data.validation_kind, sample_count, formats, reports)


def _load_datasets(
    data: datasets.CalibrationData | None, model: Model, layers: Sequence[Layer], settings: Settings
) -> datasets.Datasets:
    """Read and split `data` for `model` under `settings`, or create synthetic data sets for `layers` if it is None."""
    if data is None:  # a decoder is validated with a KV cache that it computed itself
        return datasets.create_synthetic_datasets(make_up_inputs(model, own_past=True), model, layers, settings.mode)
    samples = datasets.read_samples(data, settings.samples, model, read_feed)
    return datasets.split_samples(samples, settings.max_error is not None)


def _measure_footprints(models: Mapping[str, tuple[Model, Sequence[Path]]], sample: Sample) -> list[Footprint]:
    """Return the footprint of each of `models`, a model with its files, from interleaved runs on `sample`."""
    runs = {name: functools.partial(sample.run_model, model) for name, (model, _) in models.items()}
    durations = measurement.time_interleaved(runs, _TIMING_SECONDS, rounds=2, cooldown_seconds=0)
    return [
        Footprint(sum(file.stat().st_size for file in files), 1000 * statistics.median(durations[name]))
        for name, (_, files) in models.items()
    ]


def _create_layer_reports(layers: Sequence[Layer], plan: Plan, losses: Mapping[Layer, float]) -> list[LayerReport]:
    reports = (LayerReport(x.name, plan[x].format if x in plan else x.node.dtype.name, losses.get(x)) for x in layers)
    return sorted(reports, key=lambda report: -(report.loss or 0))
