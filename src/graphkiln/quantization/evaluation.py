"""The measurement of a quantized graph's error on the validation set, and per-layer sensitivity analysis."""

import math
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphkiln.ir import Graph
from graphkiln.passes import optimize
from graphkiln.quantization.execution import Arrays, ProgressTracker, Sample, compile_to_model
from graphkiln.quantization.layers import Layer
from graphkiln.quantization.rewriter import ENABLE_FLAGS_INPUT, apply_plan, build_switchable_graph
from graphkiln.quantization.schemes import Plan
from graphkiln.runtime import Model

#: The limits of sensitivity analysis: the samples for one layer, and the runs for all layers together.
_MAX_SAMPLES_PER_LAYER, _MAX_RUN_COUNT = 8, 512


def estimate_error_bound(errors: Sequence[float]) -> float:
    """Estimate an upper bound for the error of new inputs from the sample `errors`. Fewer samples widen the margin."""
    if not all(map(math.isfinite, errors)):
        return math.inf
    three_sigma_bound = statistics.fmean(errors) + 3 * statistics.pstdev(errors)
    return max(max(errors), three_sigma_bound) * (1 + 3 / math.sqrt(len(errors)))


@dataclass
class Evaluator:
    """The comparison of quantized models with `float_model`, the compiled `graph`, on the validation `samples`.

    `metric` takes the actual and the expected outputs of a sample, and returns the error.
    """

    graph: Graph
    float_model: Model
    samples: Sequence[Sample]
    metric: Callable[[Arrays, Arrays], float]
    progress: ProgressTracker

    @cached_property
    def cases(self) -> list[tuple[Sample, Arrays]]:
        """Each sample with its expected outputs."""
        return [(sample, sample.run_model(self.float_model)) for sample in self.samples]

    def measure_errors(self, model: Model) -> list[float]:
        """Return the error of `model` on each sample."""
        return [self.metric(x.run_model(model), expected) for x, expected in self.progress(self.cases, "evaluating")]

    def estimate_plan_error(self, plan: Plan) -> float:
        """Apply `plan`, optimize and compile the graph, and return its estimated error bound."""
        model = compile_to_model(optimize(apply_plan(self.graph, plan))[0], self.float_model.threads)
        return estimate_error_bound(self.measure_errors(model))


class SensitivityAnalysis:
    """One compiled model in which the schemes of any subset of `plan`'s top-level layers can be enabled."""

    def __init__(self, evaluator: Evaluator, plan: Plan) -> None:
        self._evaluator, self._plan = evaluator, {x: scheme for x, scheme in plan.items() if not x.is_nested}
        graph = build_switchable_graph(evaluator.graph, self._plan)
        self._model = compile_to_model(graph, evaluator.float_model.threads)

    def measure_errors(self, enabled_layers: Collection[Layer], stride: int = 1) -> list[float]:
        """Return the error on every `stride`-th sample when only `enabled_layers` are quantized."""
        flags = {ENABLE_FLAGS_INPUT: np.array([layer in enabled_layers for layer in self._plan], bool)}
        cases = self._evaluator.cases[::stride]
        return [self._evaluator.metric(sample.run_model(self._model, flags), expected) for sample, expected in cases]

    def measure_losses(self) -> dict[Layer, float]:
        """Return each layer's loss: the RMS over samples of the model's error when only that layer is quantized."""
        sample_count = min(_MAX_SAMPLES_PER_LAYER, max(_MAX_RUN_COUNT // max(len(self._plan), 1), 1))
        stride = math.ceil(len(self._evaluator.samples) / sample_count)
        layers = self._evaluator.progress(list(self._plan), "analyzing sensitivity")
        return {x: math.sqrt(statistics.fmean(e * e for e in self.measure_errors({x}, stride))) for x in layers}
