"""The selection of the layers to quantize, from their sensitivity and the cycles that quantizing them saves."""

import bisect
import math
from collections.abc import Mapping

from graphkiln.quantization.evaluation import Evaluator, SensitivityAnalysis, estimate_error_bound
from graphkiln.quantization.layers import Layer
from graphkiln.quantization.schemes import Plan

#: A sensitive layer's fraction of the remaining squared error exceeds this, and this multiple of its savings fraction.
_MIN_ERROR_FRACTION, _MIN_ERROR_TO_SAVINGS_RATIO = 0.03, 4
#: The fraction of the saved cycles that may be spent on keeping sensitive layers in higher precision.
_MAX_SENSITIVE_SAVINGS_FRACTION = 0.1
_ERROR_BUDGET_COUNT = 64


def find_sensitive_layers(losses: Mapping[Layer, float], savings: Mapping[Layer, float]) -> set[Layer]:
    """Return the layers whose share of the squared `losses` far exceeds their share of the cycle `savings`.

    The errors of different layers add in quadrature.
    """
    sensitive = {layer for layer, loss in losses.items() if not math.isfinite(loss)}
    squares = {x: loss * loss for x, loss in losses.items() if x.is_gemm and x not in sensitive and savings[x] > 0}
    squared_error, total_savings = sum(squares.values()), sum(savings[layer] for layer in squares)
    cycle_budget = _MAX_SENSITIVE_SAVINGS_FRACTION * total_savings
    for layer in sorted(squares, key=lambda layer: -squares[layer] / savings[layer]):
        threshold = max(_MIN_ERROR_FRACTION, _MIN_ERROR_TO_SAVINGS_RATIO * savings[layer] / total_savings)
        if squared_error > 0 and squares[layer] / squared_error > threshold and savings[layer] <= cycle_budget:
            sensitive.add(layer)
            squared_error, cycle_budget = squared_error - squares[layer], cycle_budget - savings[layer]
    return sensitive


def extend_plan(
    evaluator: Evaluator, max_error: float, base: Plan, candidates: Plan, savings: Mapping[Layer, float]
) -> tuple[Plan, dict[Layer, float]]:
    """Extend `base` by the `candidates`, ranked by loss per `savings`, that `evaluator` finds within `max_error`.

    Return the plan, with as many candidates as possible, and each candidate's loss.

    `base` must satisfy `max_error`. Layers are added in ascending order of squared loss per cycle of `savings`, if they
    fit in an error budget. Sensitivity analysis finds the largest feasible budget, and `evaluator` then confirms it on
    the optimized graph.
    """
    if evaluator.estimate_plan_error(base | candidates) <= max_error:
        return base | candidates, {}
    analysis = SensitivityAnalysis(evaluator, candidates)
    losses = analysis.measure_losses()
    order = sorted(losses, key=lambda layer: losses[layer] ** 2 / savings[layer])
    base_error = evaluator.estimate_plan_error(base) if base else 0

    def select_layers(budget: float) -> frozenset[Layer]:
        selected, error = [], 0.0
        for layer in order:
            if (total := math.hypot(error, losses[layer])) <= budget:
                selected.append(layer)
                error = total
        return frozenset(selected)

    def is_above_max_error(layers: frozenset[Layer]) -> bool:
        return math.hypot(base_error, estimate_error_bound(analysis.measure_errors(layers))) > max_error

    budgets = (max_error * step / _ERROR_BUDGET_COUNT for step in range(1, _ERROR_BUDGET_COUNT + 1))
    selections = list(dict.fromkeys(map(select_layers, budgets)))
    count, backoff = bisect.bisect_left(selections, True, key=is_above_max_error), 1
    while count > 0:
        plan = base | {layer: scheme for layer, scheme in candidates.items() if layer in selections[count - 1]}
        if evaluator.estimate_plan_error(plan) <= max_error:
            return plan, losses
        count, backoff = count - backoff, 2 * backoff
    return base, losses
