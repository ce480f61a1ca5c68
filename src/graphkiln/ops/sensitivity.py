"""Static analysis of the values whose exact zeros, signs and integers decide a result.

``sqrt(1 - x / 255)`` is NaN at 255 if the quotient is off by one ulp, and ``floor(x / 7)`` is not
``floor(x * (1 / 7))``. The operand of such a function is *rounding-sensitive*, and so is every value that reaches it
through operations that preserve exact results. Rewrites and algorithms must evaluate those in strict floating point.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from graphkiln.ir import Array, Cast, Conv, Graph, MatMul, Reduce, Reshape, dtypes, scalars
from graphkiln.ir.control import ControlFlow, Loop, Result
from graphkiln.ir.value import Constant, Elementwise, Reindex, Value
from graphkiln.ops.activations import Clamp
from graphkiln.ops.attention import Attention
from graphkiln.ops.normalization import GroupNorm, LayerNorm, RmsNorm, Softmax
from graphkiln.ops.quantized_linear import HalfProduct, IntegerProduct, WeightOnlyProduct
from graphkiln.ops.scale import Scale

_DISCONTINUOUS_FUNCTIONS = {"floor", "ceil", "round", "rem"}
_DOMAIN_LIMITED_FUNCTIONS = {"asin", "acos", "acosh", "atanh"}
#: The operand at which each function is singular.
_SINGULARITIES = {"sqrt": 0, "log": 0, "log1p": -1, "div": 0, "pow": 0}
#: An operand that provably stays this far above the singularity is well conditioned, as in ``x / (1 + abs(x))``.
_MIN_SINGULARITY_DISTANCE = 0.5
#: No implementation guarantees exact results of these, so their operands do not inherit sensitivity.
_INEXACT_COMPOSITES = (Softmax, LayerNorm, RmsNorm, GroupNorm, Attention, WeightOnlyProduct)
#: The depth limit of each local pattern, which keeps the analysis linear in the node count.
_MAX_PATTERN_DEPTH = 6
_MAX_NORM_LENGTH = 16
#: Trained weights are recognized by this many elements, without a pass over all of them.
_WEIGHT_SAMPLE_SIZE = 256
#: Fixed filters, such as a normalized Sobel kernel or a Hadamard matrix, have at most this many magnitudes.
_MAX_FIXED_FILTER_MAGNITUDES = 4


def find_sensitive_values(graph: Graph, sensitive_outputs: Iterable[Value] = ()) -> set[Value]:
    """Return the rounding-sensitive float values of `graph` and its nested subgraphs, given `sensitive_outputs`.

    `sensitive_outputs` are outputs of `graph` that are sensitive because of what reads them outside it.
    """
    sensitive = set(_filter_floats(sensitive_outputs))
    _mark_graph(graph, sensitive)
    return sensitive


def _filter_floats(values: Iterable[Value]) -> list[Value]:
    return [x for x in values if dtypes.is_float(x.dtype)]


def _mark_graph(graph: Graph, sensitive: set[Value]) -> None:
    """Add the sensitive values of `graph` to `sensitive`, visiting each user before its operands."""
    users: dict[Value, list[Value]] = defaultdict(list, {x: [x] for x in graph.outputs})  # an output uses itself
    exempt_nodes = _find_requantizations(graph)
    for node in reversed(graph.nodes):
        if isinstance(node.op, ControlFlow):
            _mark_control_flow(node, users[node], sensitive)
        elif operands := _filter_floats(node.inputs):
            if node in sensitive and _is_exactness_preserving(node):
                sensitive.update(operands)
            elif norm := _match_regularized_norm(node):
                exempt_nodes.update(norm)
            elif node not in exempt_nodes:
                sensitive.update(_find_ill_conditioned_operands(node, users))
        for operand in node.inputs:
            users[operand].append(node)


def _find_requantizations(graph: Graph) -> set[Value]:
    """Return the roundings that follow an integer GEMM in `graph`. Runtimes already disagree at their ties."""
    descendants: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.op, IntegerProduct) or not descendants.isdisjoint(node.inputs):
            descendants.add(node)
    roundings = {node for node in descendants if node.op.kind == "round"}
    return roundings | {node for node in descendants if isinstance(node.op, Cast) and node.inputs[0] in roundings}


def _mark_control_flow(node: Value, results: Sequence[Value], sensitive: set[Value]) -> None:
    """Propagate `sensitive` from the `results` of `node`, an `If` or a `Loop`, through subgraphs to its operands."""
    state_count = node.op.state_count if isinstance(node.op, Loop) else 0
    # A loop's body has a leading condition among its outputs, and a leading iteration number among its inputs.
    first = int(isinstance(node.op, Loop))
    indices = [x.op.position for x in results if isinstance(x.op, Result) and x in sensitive]
    for body in node.op.get_subgraphs():
        inputs, outputs = body.inputs[first:], body.outputs[first:]
        operands = node.inputs[first + 1 :]
        # A loop without iterations returns its initial state.
        sensitive.update(operands[index] for index in indices if index < state_count)
        pending = {outputs[index] for index in indices}
        while True:
            sensitive.update(pending)
            _mark_graph(body, sensitive)
            pending = {outputs[index] for index in range(state_count) if inputs[index] in sensitive} - sensitive
            if not pending:
                break
        sensitive.update(operand for operand, x in zip(operands, inputs, strict=True) if x in sensitive)


def _is_exactness_preserving(node: Value) -> bool:
    """Return whether exact zeros, signs or integers of the operands can make the result of `node` exact."""
    if isinstance(node.op, (Conv, MatMul, HalfProduct)):
        return not any(x.is_constant_foldable and _is_trained_weight(x) for x in node.inputs)
    if node.op.kind == "exp":
        return not _is_shifted_by_maximum(node.inputs[0])
    return node.op.kind != "sigmoid" and not isinstance(node.op, _INEXACT_COMPOSITES)


def _is_trained_weight(weight: Value) -> bool:
    """Return whether `weight` has both signs and many non-integers, unlike a box filter or a Sobel kernel."""
    if (array := _find_constant(weight)) is None:
        return True

    def has_diverse_values(elements: Array) -> bool:
        is_fractional = np.any(elements < 0) and np.any(elements > 0) and np.any(elements != np.rint(elements))
        return bool(is_fractional) and len(np.unique(np.abs(elements))) > _MAX_FIXED_FILTER_MAGNITUDES

    return has_diverse_values(array.flat[:_WEIGHT_SAMPLE_SIZE]) or has_diverse_values(array)


def _find_ill_conditioned_operands(node: Value, users: Mapping[Value, Sequence[Value]]) -> Sequence[Value]:
    """Return the float operands of `node` whose one-ulp error it can greatly amplify, given the graph's `users`."""
    name = node.op.name if isinstance(node.op, Elementwise) else None
    if name and scalars.TABLE[name].is_comparison:
        return () if _is_benign_comparison(node, users) else node.inputs
    if name in _DISCONTINUOUS_FUNCTIONS or name in _DOMAIN_LIMITED_FUNCTIONS or not dtypes.is_float(node.dtype):
        return _filter_floats(node.inputs)  # the last case is a cast to an integer, a sort or a quantization
    if isinstance(node.op, (LayerNorm, RmsNorm, GroupNorm)) and node.op.epsilon <= 0:
        return node.inputs
    if name not in _SINGULARITIES:
        return ()
    operand = node.inputs[name == "div"]
    if _compute_lower_bound(operand) >= _SINGULARITIES[name] + _MIN_SINGULARITY_DISTANCE:
        return ()
    if name != "pow":
        return (operand,)
    exponent = _find_scalar(node.inputs[1])
    return () if exponent is not None and exponent >= 0 and exponent.is_integer() else node.inputs


def _find_constant(value: Value) -> Array | None:
    """Return the array of the constant that `value` is a view or a float conversion of."""
    while isinstance(value.op, (Reshape, Reindex, Cast)) and dtypes.is_float(value.dtype):
        value = value.inputs[0]
    return value.op.array if isinstance(value.op, Constant) and dtypes.get_kind(value.dtype) != "x" else None


def _find_scalar(value: Value) -> float | None:
    array = _find_constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def _compute_lower_bound(value: Value, depth: int = _MAX_PATTERN_DEPTH) -> float:
    """Return a lower bound of `value` under any rounding of its operands, with recursion bounded by `depth`."""
    if (array := _find_constant(value)) is not None:
        return float(array.min()) if array.size else math.inf
    kind = value.op.kind
    if kind in ("abs", "exp", "sigmoid") or _is_square(value):
        return 0
    if not depth or kind not in ("add", "mul", "max", "clamp", "scale", "reshape", "reindex", "cast"):
        return -math.inf
    bounds = [_compute_lower_bound(x, depth - 1) for x in value.inputs]
    if kind in ("mul", "scale"):
        bounds = [bounds[0] * bounds[1] if min(bounds[:2]) >= 0 else -math.inf, *bounds[2:]]
    bound = max(bounds) if kind == "max" else sum(bounds)
    if clamp := _get_clamp(value):
        return clamp.clamp_scalar(bound)
    return bound


def _get_clamp(value: Value) -> Clamp | None:
    op = value.op.activation if isinstance(value.op, Scale) else value.op
    return op if isinstance(op, Clamp) else None


def _is_square(value: Value) -> bool:
    if value.op.kind == "pow":
        return _find_scalar(value.inputs[1]) == 2
    return value.op.kind == "mul" and value.inputs[0] is value.inputs[1]


def _is_shifted_by_maximum(value: Value) -> bool:
    """Return whether `value` is ``x - max(x)``, the first step of a softmax or a log-softmax."""
    while isinstance(value.op, Cast):
        value = value.inputs[0]
    if value.op.kind != "sub":
        return False
    x, maximum = value.inputs
    while isinstance(maximum.op, (Reshape, Reindex)):
        maximum = maximum.inputs[0]
    return isinstance(maximum.op, Reduce) and maximum.op.combine == "max" and maximum.inputs[0] is x


def _match_regularized_norm(node: Value) -> list[Value]:
    """Return the nodes from a sum of squares to `node`, if `node` is a root of it or divides by it with an epsilon."""
    if node.op.kind not in ("sqrt", "div", "pow"):
        return []
    value = node.inputs[node.op.kind == "div"]
    path: list[Value] = []
    has_epsilon = has_sum = False
    while len(path) < _MAX_NORM_LENGTH and value.inputs:
        if _is_square(value):
            return path if has_epsilon and has_sum else []
        path.append(value)
        op, (operand, *others) = value.op, value.inputs
        if op.kind in ("add", "mul", "max") and operand.is_constant_foldable:
            operand, others = others[0], [operand]
        if isinstance(op, Reduce) and op.combine in ("add", "mean"):
            has_sum = True
        elif op.kind in ("add", "max", "scale"):
            if not all(_compute_lower_bound(x) >= 0 for x in others):
                return []
            offsets = others[op.kind == "scale" :]
            has_epsilon |= not has_sum and any(_compute_lower_bound(x) > 0 for x in offsets)
        elif op.kind == "sub":  # a variance as the mean of the squares minus the square of the mean
            if not _is_square(others[0]):
                return []
        elif op.kind in ("mul", "div", "pow"):
            if not others[0].is_constant_foldable:
                return []
        elif op.kind not in ("sqrt", "cast", "reshape", "reindex", "pad", "clamp"):
            return []
        if clamp := _get_clamp(value):
            has_epsilon |= not has_sum and (clamp.low or 0) > 0
        value = operand
    return []


def _is_benign_comparison(comparison: Value, users: Mapping[Value, Sequence[Value]]) -> bool:
    """Return whether `comparison` only detects non-finite values, or its `users` are continuous at its threshold."""
    left, right = comparison.inputs
    threshold = next((number for x in (right, left) if (number := _find_scalar(x)) is not None), None)
    if left is right or (threshold is not None and math.isinf(threshold)):
        return True
    if threshold == 0 and comparison.op.kind == "equal" and _is_shifted_by_maximum(left):
        return True
    consumers = list(users[comparison])
    for _ in range(_MAX_PATTERN_DEPTH):
        consumers = [y for x in consumers for y in ((x.op.kind in ("not", "cast") and users[x]) or [x])]
    # Between two tensors any common value is a threshold; this one is not a fixed point of the usual functions.
    operands = dict.fromkeys(comparison.inputs, math.pi if threshold is None else threshold)
    for consumer in consumers:
        if_true, if_false = (_evaluate_scalar(consumer, operands | {comparison: flag}) for flag in (True, False))
        if not math.isclose(if_true, if_false, rel_tol=1e-7):
            return False
    return bool(consumers)


def _evaluate_scalar(value: Value, bindings: Mapping[Value, float], depth: int = _MAX_PATTERN_DEPTH) -> float:
    """Return an element of `value` given those in `bindings`, with recursion bounded by `depth`.

    Return NaN if other data determines it.
    """
    if value in bindings:
        return bindings[value]
    if (number := _find_scalar(value)) is not None:
        return number
    if not depth or not isinstance(value.op, (Elementwise, Cast, Scale)) or dtypes.is_integer(value.dtype):
        return math.nan
    kind, operands = value.op.kind, [_evaluate_scalar(x, bindings, depth - 1) for x in value.inputs]
    if _get_clamp(value):
        return math.nan
    if kind in ("mul", "scale"):
        return (0 if 0 in operands[:2] else operands[0] * operands[1]) + sum(operands[2:])
    if math.isnan(operands[0]) or kind == "cast":
        return operands[0]
    if value.dtype == dtypes.BOOL:
        return float(not operands[0]) if kind == "not" else math.nan
    with np.errstate(all="ignore"):
        return float(scalars.TABLE[kind].evaluate(*map(np.asarray, operands)))
