"""An interpreter that also bounds, for each element, the difference between its result and any other valid one.

Another evaluation may fuse multiply-adds, reorder sums or use more precision. The bound is infinite where rounding
can change the result discontinuously, as in the floor of a value close to an integer.
"""

import itertools

import numpy as np

from graphkiln import ir
from graphkiln.ir import dtypes, scalars
from graphkiln.ir.interpreter import Interpreter
from graphkiln.ops.attention import MASKING_BIAS_THRESHOLD, Attention
from graphkiln.ops.quantization import Quantize

EXACT_OPS = {"max", "min", "neg", "abs", "floor", "ceil", "round"}
ABSOLUTE_ERROR_OPS = {"erf", "tanh", "sin", "cos", "log"}
ULPS_PER_OP = 4


def get_relative_error(dtype):
    """Return the relative error that one operation in `dtype` may add."""
    return ULPS_PER_OP * float(dtypes.get_float_info(dtype).eps)


def compute_magnitude(array):
    """Return the absolute values of `array`, with 0 for NaN and infinity."""
    return np.abs(np.nan_to_num(array.astype(float), nan=0, posinf=0, neginf=0))


def compute_distance(a, b):
    """Return the absolute difference of `a` and `b`: 0 for the same non-finite value, infinite for only one."""
    a, b = np.asarray(a).astype(float), np.asarray(b).astype(float)
    with np.errstate(all="ignore"):
        difference = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, difference)


def propagate_intervals(function, arrays, radii):
    """Return the largest change of `function` at the corners of the box `arrays` +- `radii`, and its central value."""
    upcast = [array.astype(float) for array in arrays]
    center = function(*upcast)
    corners = itertools.product(*((x - r, x + r) for x, r in zip(upcast, radii, strict=True)))
    return np.max([compute_distance(function(*corner), center) for corner in corners], axis=0), np.asarray(center)


def set_infinite_bound(mask, radius=0.0):
    return np.where(mask, np.inf, radius)


class ErrorBoundInterpreter(Interpreter):
    """An interpreter that tracks error bounds.

    With `ignores_masked_keys`, a NaN that comes from a masked key or value of an attention is unbounded.
    """

    def __init__(self, ignores_masked_keys=False):
        super().__init__()
        self._ignores_masked_keys = ignores_masked_keys
        self._radii = {}

    def get_error_bound(self, array):
        return self._radii[id(array)][1] if id(array) in self._radii else np.zeros(array.shape)

    def evaluate_node(self, node, operands):
        result = super().evaluate_node(node, operands)
        has_inner_nodes = isinstance(node.op, (ir.ControlFlow, ir.Result, ir.Composite)) and not isinstance(
            node.op, Quantize
        )
        if not operands or has_inner_nodes:
            return result  # their results come from inner nodes, which already have bounds
        result = result.view()
        with np.errstate(all="ignore"):
            radius = self._bound_node(node, operands, [self.get_error_bound(x) for x in operands], result)
            if self._ignores_masked_keys and dtypes.is_float(result.dtype):
                radius = set_infinite_bound(np.isnan(result) & self._find_masked_elements(node.op, operands), radius)
        self._radii[id(result)] = (
            result,
            np.broadcast_to(np.nan_to_num(radius, nan=np.inf, posinf=np.inf), result.shape),
        )
        return result

    def _find_masked_elements(self, op, operands):
        """Return where `op` multiplies a zero by a non-finite element of `operands`, or adds a mask to a score."""
        a, b = (x.astype(float) for x in (operands * 2)[:2])
        if isinstance(op, ir.MatMul):
            a_is_zero, b_is_zero = (np.abs(x) < 1e-37 for x in (a, b))
            return (a_is_zero @ ~np.isfinite(b)) | (~np.isfinite(a) @ b_is_zero)
        if op.kind in ("add", "sub"):
            return (a <= MASKING_BIAS_THRESHOLD) | ((b if op.kind == "add" else -b) <= MASKING_BIAS_THRESHOLD)
        return False

    def _bound_node(self, node, operands, radii, result):
        """Return the error bound of `result`, which `node` computed from `operands` with the error bounds `radii`."""
        op = node.op
        if isinstance(op, (ir.Gather, ir.Scatter)):
            data_count = 1 if isinstance(op, ir.Gather) else 2
            propagated = op.evaluate_arrays(self, [*radii[:data_count], *operands[data_count:]])
            return set_infinite_bound(any(r.any() for r in radii[data_count:]), propagated)
        if isinstance(op, Quantize) and operands[1].size == 1:
            return self._bound_quantization(
                operands[0].astype(float) / operands[1].item(), radii[0] / operands[1].item()
            )
        if isinstance(op, Quantize):
            return np.inf
        if op.is_data_movement:
            return op.evaluate_arrays(self, radii)
        if isinstance(op, ir.Sort):
            return set_infinite_bound(radii[0].any(-1, keepdims=True))
        if isinstance(op, (ir.MatMul, ir.Conv)):
            return self._bound_gemm(op, operands, radii, result)
        if isinstance(op, (ir.Reduce, ir.Scan)):
            return self._bound_reduction(op, operands[0], radii[0], result)
        if op.kind == "where":
            return set_infinite_bound(radii[0] > 0, np.where(operands[0], *radii[1:]))
        if isinstance(op, ir.Bitcast):
            return set_infinite_bound(
                (radii[0] > 0) | (compute_magnitude(operands[0]) == 0)
            )  # zeros and NaNs have signs
        inherited = set_infinite_bound(sum(np.isinf(r) for r in radii) > 0)
        if isinstance(op, ir.Cast):
            return inherited + self._bound_cast(op, operands[0], radii[0], result)
        if not dtypes.is_float(operands[0].dtype) or (op.kind == "equal" and node.inputs[0] is node.inputs[1]):
            return inherited
        return inherited + self._bound_elementwise(op.kind, operands, radii, result)

    def _bound_rounding(self, magnitude, dtype, can_underflow):
        """Bound the rounding error at `magnitude` in `dtype`, including a flush to zero if `can_underflow`.

        The error is unbounded near an overflow, which a rewrite may move or avoid.
        """
        info = dtypes.get_float_info(dtype)
        return set_infinite_bound(
            magnitude > float(info.max) ** 0.8, get_relative_error(dtype) * magnitude + float(info.tiny) * can_underflow
        )

    def _bound_quantization(self, scaled, radius):
        """Mark the elements of `scaled` within `radius` plus a tolerance of a tie as unbounded.

        The tolerance is necessary because fold-quantize may add large offsets.
        """
        tolerance = np.abs(radius) + get_relative_error(dtypes.FLOAT32) * (compute_magnitude(scaled) + 4096)
        return set_infinite_bound(np.isinf(radius) | (np.abs(scaled % 1 - 0.5) <= tolerance))

    def _bound_cast(self, op, x, radius, result):
        if dtypes.is_float(op.dtype):
            is_exact = compute_distance(x, result) == 0
            return radius + np.where(
                is_exact & (radius == 0), 0, self._bound_rounding(compute_magnitude(x), op.dtype, True)
            )
        if not dtypes.is_float(x.dtype):
            return 0
        propagated, _ = propagate_intervals(
            lambda upcast: op.evaluate_arrays(self, [np.asarray(upcast)]), [x], [radius]
        )
        return set_infinite_bound((propagated > 0) | ((radius > 0) & (compute_magnitude(x) <= radius)))

    def _bound_elementwise(self, name, operands, radii, result):
        scalar = scalars.TABLE[name]
        if scalar.is_comparison:
            tolerance = radii[0] + radii[1]
            return set_infinite_bound(
                (tolerance > 0) & (np.abs(operands[0].astype(float) - operands[1].astype(float)) <= tolerance)
            )
        propagated, center = propagate_intervals(scalar.evaluate, operands, radii)
        if name in EXACT_OPS:
            return propagated
        if name in ("div", "pow"):  # a pole between the corners, or a zero of unknown sign
            pole = int(name == "div")
            propagated = set_infinite_bound(np.abs(operands[pole].astype(float)) <= radii[pole], propagated)
        if name in ("sin", "cos"):
            propagated = radii[0]
        magnitude = sum(map(compute_magnitude, operands)) if name in ("add", "sub") else compute_magnitude(center)
        magnitude = magnitude + (name in ABSOLUTE_ERROR_OPS)
        return propagated + self._bound_rounding(magnitude, result.dtype, (center != 0) | (scalar.cost > 1))

    def _bound_reduction(self, op, x, radius, result):
        inherited = set_infinite_bound(
            np.asarray(type(op)("add", *self._get_axis_arguments(op)).evaluate_arrays(self, [np.isinf(radius) * 1.0]))
            > 0
        )
        if not dtypes.is_float(x.dtype):
            return inherited
        assert op.combine != "mul", "combine='mul' is not supported for floats, because it is not monotonic"
        propagated, _ = propagate_intervals(
            lambda upcast: op.evaluate_arrays(self, [np.asarray(upcast)]), [x], [radius]
        )
        if op.combine != "add":
            return inherited + propagated
        term_count = max(x.size // max(result.size, 1), x.shape[op.axis] if isinstance(op, ir.Scan) else 1)
        return (
            inherited
            + propagated
            + self._bound_summation(op.evaluate_arrays(self, [compute_magnitude(x)]), term_count, x.dtype)
        )

    @staticmethod
    def _get_axis_arguments(op):
        return (op.axes,) if isinstance(op, ir.Reduce) else (op.axis,)

    def _bound_summation(self, magnitude, term_count, dtype):
        return (
            self._bound_rounding(magnitude, dtype, magnitude > 0)
            + term_count / ULPS_PER_OP * get_relative_error(dtypes.get_compute_dtype(dtype)) * magnitude
        )

    def _bound_gemm(self, op, operands, radii, result):
        def apply_float64_op(a, b):
            return op.evaluate_arrays(self, [a.astype(float), b.astype(float)])

        (a, b), (a_radius, b_radius) = map(compute_magnitude, operands), map(compute_magnitude, radii)
        is_a_unbounded, is_b_unbounded = (np.isinf(r) for r in radii)
        unbounded_count = apply_float64_op(is_a_unbounded, np.ones(b.shape)) + apply_float64_op(
            np.ones(a.shape), is_b_unbounded
        )
        if not dtypes.is_float(result.dtype):
            return set_infinite_bound(unbounded_count > 0)
        # Infinity times a number that may be zero, or of either sign.
        unbounded_count += apply_float64_op(np.isinf(operands[0]), (b_radius > 0) & (b_radius >= b))
        unbounded_count += apply_float64_op((a_radius > 0) & (a_radius >= a), np.isinf(operands[1]))
        term_count = b.shape[-2] if isinstance(op, ir.MatMul) else int(np.prod(b.shape[1:]))
        propagated = apply_float64_op(a + a_radius, b_radius) + apply_float64_op(a_radius, b)
        return set_infinite_bound(
            unbounded_count > 0, propagated + self._bound_summation(apply_float64_op(a, b), term_count, result.dtype)
        )


def evaluate_with_bounds(graph, arrays, optimized=None):
    """Return each output of `graph` on `arrays` with its error bound. Attention in `optimized` ignores masked keys."""
    interpreter = ErrorBoundInterpreter(
        optimized is not None and any(isinstance(x.op, Attention) for x in optimized.nodes)
    )
    for value, array in zip(graph.inputs, arrays, strict=True):
        interpreter.symbol_values.update(
            (s, n) for s, n in zip(value.shape, array.shape, strict=True) if isinstance(s, ir.Symbol)
        )
    return [(output, interpreter.get_error_bound(output)) for output in interpreter.run_graph(graph, arrays)]


def assert_within_bounds(actual, expected, label=""):
    """Assert that the outputs `actual` are within the bounds of `expected`, prefixing failures with `label`.

    `expected` is a result of `evaluate_with_bounds`.
    """
    for index, (output, (reference_output, radius)) in enumerate(zip(actual, expected, strict=True)):
        name = f"{label} output {index}"
        actual_type, expected_type = ((x.dtype, x.shape) for x in (output, reference_output))
        assert actual_type == expected_type, f"{name} has type {actual_type}, expected {expected_type}"
        if dtypes.is_float(output.dtype):
            is_wrong = compute_distance(output, reference_output) > radius
        else:
            is_wrong = (output != reference_output) & (radius == 0)
        values, expected_values, bounds = (x[is_wrong][:4] for x in (output, reference_output, radius))
        assert not is_wrong.any(), f"{name} has values {values}, expected {expected_values} +- {bounds}"
