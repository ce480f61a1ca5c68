"""The quantization settings, and the planner that assigns a scheme to each layer."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import NamedTuple

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Conv, Symbol
from graphkiln.quantization import fitting
from graphkiln.quantization.calibration.observer import ActivationStats, observe_activations
from graphkiln.quantization.calibration.ranges import METHODS
from graphkiln.quantization.evaluation import Evaluator, SensitivityAnalysis
from graphkiln.quantization.execution import Sample
from graphkiln.quantization.layer_costs import LayerCostModel
from graphkiln.quantization.layers import Activation, Layer
from graphkiln.quantization.mixed_precision import extend_plan, find_sensitive_layers
from graphkiln.quantization.schemes import DynamicInt8, Half, Plan, Scheme, StaticInt8, WeightOnly

_MODES = ("weight", "dynamic", "static")
_DEFAULT_GROUP_SIZE_BY_BITS = {8: 64, 4: 32}
#: With `max_error`, the fraction of all cycles that a layer must save to justify the clipping risk of static scales.
_MIN_STATIC_SAVINGS_FRACTION = 0.003
#: The fraction that all int8 layers must save together. A smaller gain is within the error of the cost model.
_MIN_INT8_SAVINGS_FRACTION = 0.03


class Settings(NamedTuple):
    """The arguments of `graphkiln.tools.quantize.quantize` that control calibration and planning."""

    mode: str
    bits: int
    group: int | None
    samples: int
    method: str
    max_error: float | None


def validate_settings(settings: Settings, has_calibration: bool) -> None:
    """Raise if a field of `settings` is invalid, conflicts with the mode, or requires `has_calibration`."""
    mode, bits, group, samples, method, max_error = settings
    if mode not in _MODES:
        raise GraphkilnError(f"unknown mode {mode!r}: expected one of {', '.join(_MODES)}")
    if method not in list(METHODS):
        raise GraphkilnError(f"unknown method {method!r}: expected one of {', '.join(METHODS)}")
    if not isinstance(bits, Integral) or bits not in _DEFAULT_GROUP_SIZE_BY_BITS:
        raise GraphkilnError(f"bits must be 8 or 4, got {bits!r}")
    if group is not None and (not isinstance(group, Integral) or group < 0 or group % 16):
        raise GraphkilnError(f"group must be a multiple of 16, or 0 for per-channel scales, got {group!r}")
    if mode != "weight" and (bits, group) != (8, None):
        raise GraphkilnError(f"{f'bits={bits}' if bits != 8 else f'group={group}'} requires mode='weight', got {mode=}")
    if mode != "static" and method != "minmax":
        raise GraphkilnError(f"{method=} requires mode='static', got {mode=}")
    if not isinstance(samples, Integral) or samples < 1:
        raise GraphkilnError(f"samples must be a positive integer, got {samples!r}")
    if max_error is not None and not (isinstance(max_error, Real) and 0 < max_error < math.inf):
        raise GraphkilnError(f"max_error must be a positive finite number, got {max_error!r}")
    if not has_calibration and (mode == "static" or max_error is not None):
        argument = f"{mode=}" if mode == "static" else f"{max_error=}"
        raise GraphkilnError(f"{argument} requires calibration data: pass calibration (--calibration)")


class Planner:
    """The assignment of schemes to `layers` according to `settings`, with statistics from the `calibration` set."""

    def __init__(
        self, evaluator: Evaluator, layers: Sequence[Layer], calibration: Sequence[Sample], settings: Settings
    ) -> None:
        self._evaluator, self._layers, self._settings = evaluator, layers, settings
        graph, threads, progress = evaluator.graph, evaluator.float_model.threads, evaluator.progress
        inputs = zip(graph.inputs, evaluator.samples[0].feed.values(), strict=True)
        bindings = (pair for x, array in inputs for pair in zip(x.shape, array.shape, strict=True))
        self._costs = LayerCostModel(layers, {dim: value for dim, value in bindings if isinstance(dim, Symbol)})
        needs_stats = calibration and (settings.mode != "weight" or settings.bits < 8)
        self._stats = observe_activations(graph, layers, calibration, threads, progress) if needs_stats else {}

    def create_plan(self) -> tuple[Plan, Mapping[Layer, float]]:
        """Return the plan, and each layer's loss: the model's error when only that layer has the mode's scheme."""
        mode, bits, max_error = self._settings.mode, self._settings.bits, self._settings.max_error
        plan = self._plan_weight_only(self._layers, bits) if mode == "weight" else self._plan_int8()
        if max_error is not None:
            return self._plan_mixed_precision(max_error, plan)
        if not plan:
            raise GraphkilnError(f"no layer supports {mode=}: every reduction would overflow an int32 accumulator")
        losses = SensitivityAnalysis(self._evaluator, plan).measure_losses()
        if mode != "weight":
            plan |= {layer: Half() for layer in self._layers if layer.is_attention}
        if mode == "static":
            half_plan = self._plan_half()
            sensitive = find_sensitive_layers(losses, self._estimate_savings(half_plan, plan))
            plan |= {layer: scheme for layer, scheme in half_plan.items() if layer in sensitive}
        return plan, losses

    def _plan_mixed_precision(self, max_error: float, final_plan: Plan) -> tuple[Plan, Mapping[Layer, float]]:
        """Lower the precision in steps from float32 to `final_plan`, as far as `max_error` allows.

        A layer takes a step only if that makes it faster. Return the plan and the losses.
        """
        steps = [self._plan_half(), final_plan]
        if self._settings.bits < 8:
            steps.insert(1, self._plan_weight_only(self._layers, 8))
        plan: Plan = {}
        losses: Mapping[Layer, float] = {}
        for step in steps:
            savings = self._estimate_savings(plan, step)
            cycles = sum(self._estimate_cycles(layer, plan.get(layer)) for layer in self._layers)
            min_savings = {x: _MIN_STATIC_SAVINGS_FRACTION * cycles * isinstance(step[x], StaticInt8) for x in step}
            if candidates := {layer: scheme for layer, scheme in step.items() if savings[layer] > min_savings[layer]}:
                extended, losses = extend_plan(self._evaluator, max_error, plan, candidates, savings)
                int8_savings = [savings[x] for x in extended if isinstance(extended[x], StaticInt8 | DynamicInt8)]
                if not int8_savings or sum(int8_savings) > _MIN_INT8_SAVINGS_FRACTION * cycles:
                    plan = extended
        if not plan:
            raise GraphkilnError(f"cannot satisfy max_error={max_error:g}: every layer would remain in float32")
        return plan, losses or SensitivityAnalysis(self._evaluator, plan).measure_losses()

    def _estimate_cycles(self, layer: Layer, scheme: Scheme | None) -> float:
        """Return the cycles of `layer` with `scheme`, minus a fraction that breaks ties in favor of fewer bits."""
        if isinstance(scheme, WeightOnly):  # a convolution's weights are dequantized at compile time
            weight_bytes = 4 if isinstance(layer.node.op, Conv) else scheme.bits / 8
            return self._costs.estimate_cycles(layer, weight_bytes=weight_bytes) - 1 / scheme.bits
        if isinstance(scheme, Half):  # lowering keeps float32 where that is faster
            return min(self._costs.estimate_cycles(layer, "half"), self._costs.estimate_cycles(layer)) - 1 / 16
        if scheme is None:
            return self._costs.estimate_cycles(layer)
        return self._costs.estimate_cycles(layer, "static" if isinstance(scheme, StaticInt8) else "dynamic")

    def _estimate_savings(self, before: Plan, after: Plan) -> dict[Layer, float]:
        """Return the cycles that each layer of the plan `after` saves relative to the plan `before`."""
        return {x: self._estimate_cycles(x, before.get(x)) - self._estimate_cycles(x, after[x]) for x in after}

    def _get_stats(self, layer: Layer) -> ActivationStats | None:
        return self._stats.get(layer.activation) if layer.is_gemm else None

    def _plan_half(self) -> Plan:
        return {layer: Half() for layer in self._layers if not layer.is_embedding}

    def _plan_weight_only(self, layers: Sequence[Layer], bits: int) -> Plan:
        """Quantize the weights of `layers` to `bits`. A tied embedding shares the output projection's weights."""
        group_size = _DEFAULT_GROUP_SIZE_BY_BITS[bits] if self._settings.group is None else self._settings.group
        tied = {table: x for table in layers if table.is_embedding for x in layers if x.is_tied_to(table)}
        plan: Plan = {
            layer: fitting.fit_weight_only(layer, bits, group_size, self._get_stats(layer))
            for layer in self._evaluator.progress(layers, "quantizing weights")
            if not layer.is_attention and layer not in tied
        }
        return plan | {table: plan[projection] for table, projection in tied.items()}

    def _plan_int8(self) -> Plan:
        """Return int8 schemes for the GEMMs, and 8-bit weights for the embedding tables.

        An activation gets dynamic scales in static mode too if it was all zero or had an outlier sample.
        """
        consumers: dict[Activation, list[Layer]] = defaultdict(list)
        for layer in self._select_int8_layers():
            consumers[layer.activation].append(layer)
        plan = self._plan_weight_only([layer for layer in self._layers if layer.is_embedding], 8)
        for layers in self._evaluator.progress(list(consumers.values()), "quantizing weights"):
            stats = self._get_stats(layers[0])
            if stats and stats.peaks.any() and not stats.has_outliers and self._settings.mode == "static":
                plan |= fitting.fit_static(layers, stats, self._settings.method)
            else:
                plan |= fitting.fit_dynamic(layers, stats)
        return plan

    def _select_int8_layers(self) -> list[Layer]:
        """Return the GEMMs that are faster in int8, or all GEMMs if none is, which still reduces the model size."""
        gemms = [layer for layer in self._layers if layer.is_gemm and layer.reduction_size * 255 * 127 < 2**31]
        estimate_cycles = self._costs.estimate_cycles
        return [x for x in gemms if estimate_cycles(x, self._settings.mode) < estimate_cycles(x)] or gemms
