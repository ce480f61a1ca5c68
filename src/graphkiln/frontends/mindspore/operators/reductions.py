"""Reduction, scan and sorting operators."""

from collections.abc import Callable, Sequence

from graphkiln.frontends.common.operands import convert_to_dim
from graphkiln.frontends.mindspore.conversions import Item, parse_enum_attribute
from graphkiln.frontends.mindspore.registry import Ints, Node, both, lite, mindir
from graphkiln.ir import Value, constant, dims, dtypes
from graphkiln.ops.arithmetic import cast, maximum, power, upcast
from graphkiln.ops.reductions import arg_reduce, mean, reduce, scan
from graphkiln.ops.sorting import select_top_k
from graphkiln.ops.views import normalize_axis, reshape

#: In the order of Lite's `ReduceMode`, followed by MindIR's "Any".
_REDUCTIONS: dict[str, Callable[[Value, Sequence[int] | None, bool], Value]] = {
    "Mean": mean,
    "Max": lambda x, axes, keepdims: reduce(x, "max", axes, keepdims),
    "Min": lambda x, axes, keepdims: reduce(x, "min", axes, keepdims),
    "Prod": lambda x, axes, keepdims: reduce(x, "mul", axes, keepdims),
    "Sum": lambda x, axes, keepdims: reduce(x, "add", axes, keepdims),
    "SumSquare": lambda x, axes, keepdims: reduce(x * x, "add", axes, keepdims),
    "ASum": lambda x, axes, keepdims: reduce(x.apply("abs"), "add", axes, keepdims),
    "All": lambda x, axes, keepdims: reduce(cast(x, dtypes.BOOL), "min", axes, keepdims),
    "L2": lambda x, axes, keepdims: reduce(x * x, "add", axes, keepdims).apply("sqrt"),
    "Any": lambda x, axes, keepdims: reduce(cast(x, dtypes.BOOL), "max", axes, keepdims),
}


@lite("ReduceFusion")
def reduce_fusion(
    x: Value, axes: Ints | None = None, *, keep_dims: bool, mode: int, reduce_to_end: bool, coeff: float
) -> Value:
    """Reduce `x` over `axes` with `mode` and `keep_dims`, scaling by a nonzero `coeff` if `reduce_to_end` is set."""
    if axes and reduce_to_end:
        axes = list(range(normalize_axis(axes[0], x.rank), x.rank))
    result = _REDUCTIONS[parse_enum_attribute("mode", mode, list(_REDUCTIONS))](x, axes or None, keep_dims)
    return result * coeff if reduce_to_end and coeff not in (0, 1) else result


@mindir("ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceAll", "ReduceAny")
def import_reduction(x: Value, axis: Ints | None, keep_dims: bool, skip_mode: bool = False, *, node: Node) -> Value:
    return x if skip_mode and not axis else _REDUCTIONS[node.op_type.removeprefix("Reduce")](x, axis or None, keep_dims)


@mindir("SumExt", "MeanExt", "ProdExt", "Max", "Min")
def import_typed_reduction(
    x: Value, dim: Ints | None = None, keepdim: bool = False, dtype: Item = None, *, node: Node
) -> Value:
    """Reduce `x` over `dim` with `keepdim`, in the declared output dtype of `node` instead of `dtype`.

    The declared dtype is wider than that of `x` for sums of bools and small integers.
    """
    (output_dtype,) = node.output_dtypes or [None]
    x = x if output_dtype is None else cast(x, output_dtype)
    return _REDUCTIONS[node.op_type.removesuffix("Ext")](x, dim or None, keepdim)


@mindir("ReduceStd")
def reduce_std(x: Value, axis: Ints, unbiased: bool, keep_dims: bool) -> tuple[Value, Value]:
    axes = axis or range(x.rank)
    centered = upcast(x) - mean(upcast(x), axes)
    count = dims.product(x.shape[index] for index in axes) - unbiased
    return (_REDUCTIONS["SumSquare"](centered, axes, keep_dims) / count).apply("sqrt"), mean(x, axes, keep_dims)


@mindir("LpNorm")
def lp_norm(x: Value, *, axis: Ints, p: int, keep_dims: bool, epsilon: float) -> Value:
    x = upcast(x)
    power_sum = reduce(power(x.apply("abs"), constant(p, x.dtype)), "add", axis or None, keep_dims)
    return maximum(power(power_sum, constant(1 / p, x.dtype)), epsilon)


def _find_extremum(x: Value, axis: int, keepdims: bool, node: Node) -> tuple[Value, Value]:
    """Return the index and value of the extremum of `x` along `axis` that `node` selects, with `keepdims`.

    The op type of `node` selects the maximum or the minimum.
    """
    combine, dim = "max" if "max" in node.op_type.lower() else "min", x.shape[normalize_axis(axis, x.rank)]
    node.guards.require_at_least(dim, 1, "argmax and argmin require a non-empty axis, got dimension {}", dim)
    return arg_reduce(x, combine, axis, keepdims), reduce(x, combine, [axis], keepdims)


@mindir("Argmax", "Argmin")
def import_arg_reduction(x: Value, axis: int, output_type: Item, *, node: Node) -> Value:
    return _find_extremum(x, axis, False, node)[0]


@mindir("ArgMaxExt", "ArgMinExt")
def import_arg_reduction_ext(x: Value, dim: int | None, keepdim: bool, *, node: Node) -> Value:
    if dim is not None:
        return _find_extremum(x, dim, keepdim, node)[0]
    return reshape(_find_extremum(reshape(x, (-1,)), 0, False, node)[0], (1,) * x.rank * keepdim)


@mindir("ArgMaxWithValue", "ArgMinWithValue", "MaxDim", "MinDim")
def import_arg_reduction_with_value(x: Value, axis: int, keep_dims: bool, *, node: Node) -> tuple[Value, ...]:
    results = _find_extremum(x, axis, keep_dims, node)
    return results[::-1] if node.op_type.endswith("Dim") else results


@lite("ArgMaxFusion", "ArgMinFusion")
def import_lite_arg_reduction(
    x: Value, *, axis: int, top_k: int, keep_dims: bool, out_max_value: bool, node: Node
) -> tuple[Value, ...]:
    if top_k > 1:
        values, indices = select_top_k(x, top_k, axis, node.op_type == "ArgMaxFusion")
    else:
        indices, values = _find_extremum(x, axis, keep_dims, node)
    return (values,) if out_max_value and len(node.output_dtypes) == 1 else (cast(indices, dtypes.INT32), values)


@mindir("TopK", "TopkExt")
def topk(x: Value, k: Value, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    values, indices = select_top_k(x, convert_to_dim(k, "k"), dim, largest)
    return values, cast(indices, dtypes.INT32)


@lite("TopKFusion")
def topk_fusion(x: Value, k: Value, *, axis: int) -> tuple[Value, Value]:
    """Return the `k` largest elements of `x` along `axis`. Lite ignores the node's `largest` attribute."""
    return topk(x, k, axis)


@mindir("Sort", "SortExt")
def sort(x: Value, axis: int, descending: bool, stable: bool = True) -> tuple[Value, Value]:
    return select_top_k(x, x.shape[axis], axis, descending)


@both("CumSum")
@mindir("CumProd")
def import_scan(x: Value, axis: int, exclusive: bool, reverse: bool, *, node: Node) -> Value:
    return scan(x, "add" if node.op_type == "CumSum" else "mul", axis, exclusive, reverse)
