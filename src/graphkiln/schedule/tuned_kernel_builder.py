"""Construction of the tuned kernels' descriptions, each with the rest of its fusion group as an epilogue."""

import math
from collections.abc import Sequence

from graphkiln.ir import Dim, DType, Value, dims
from graphkiln.ir.dtypes import FLOAT32, INT64
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import Expr, Load, LoopVar, MemRef, Store, build_apply, build_literal, get_loop_var
from graphkiln.loop_ir.indexing import MultiIndex, broadcast_index, build_bounds_predicate, ravel_index, unravel_index
from graphkiln.loop_ir.loop_nest import RowNest
from graphkiln.loop_ir.transforms import build_row_nest
from graphkiln.lowering.lowered_ops import ConvAnchor, Depthwise, FusedAttention, PackedConv, PackedMatMul, WinogradConv
from graphkiln.lowering.winograd import count_tile_elements
from graphkiln.ops.attention import MASKING_BIAS_THRESHOLD, Attention
from graphkiln.schedule import tuned_kernels
from graphkiln.schedule.fusion import get_score_index
from graphkiln.schedule.inliner import Inliner
from graphkiln.schedule.kernels import Kernel
from graphkiln.schedule.tuned_kernels import AttentionKernel, DepthwiseKernel, GemmKernel, ScaleOperands, WinogradKernel
from graphkiln.target.target import Target

_MAX_DEPTHWISE_PANEL_CHANNELS = 96


def build_tuned_kernel(inliner: Inliner, target: Target) -> Kernel:
    """Return the kernel description for `target` of the anchor in the fusion group of `inliner`."""
    builder = _TunedKernelBuilder(inliner)
    match op := builder.node.op:
        case PackedMatMul():
            return builder.build_matmul(op)
        case PackedConv():
            return builder.build_conv(op)
        case WinogradConv():
            return builder.build_winograd(op)
        case Depthwise():
            return builder.build_depthwise(op, target.lanes)
    assert isinstance(op, FusedAttention)
    return builder.build_attention(op)


def _flatten_loops(loops: Sequence[LoopVar]) -> Dim:
    return ravel_index(loops, [loop.extent for loop in loops])


def _load_accumulator(rows: Sequence[LoopVar], row_stride: Dim, column: LoopVar, dtype: DType = FLOAT32) -> Expr:
    return Load(MemRef(expr.ACCUMULATORS, _flatten_loops(rows) * row_stride + column, dtype))


def _build_address(ref: MemRef) -> Expr:
    return build_apply(
        "add", expr.BufferAddress(INT64, ref.buffer), expr.IndexValue(INT64, ref.address * ref.dtype.itemsize)
    )


def _build_indirection(rows: Sequence[LoopVar], tap: LoopVar, address: Expr) -> RowNest:
    entry = MemRef(expr.INDIRECTION_BUFFER, _flatten_loops(rows) * tap.extent + tap, INT64)
    return build_row_nest(rows, tap, [Store(entry, address)])


def _index_window(op: ConvAnchor, x: Value, pixel: Sequence[Dim], tap: MultiIndex) -> tuple[MultiIndex, expr.Predicate]:
    """Return the pixel of `x` that `op` reads at `tap` for the output `pixel`, and its in-bounds predicate."""
    conv, index = op.conv, []
    predicate: list[Dim] = []
    for axis, (position, offset) in enumerate(zip(pixel, tap, strict=True)):
        index.append(position * conv.strides[axis] + offset * conv.dilations[axis] - conv.before[axis])
        if (conv.before[axis], conv.after[axis]) != (0, 0):
            predicate += build_bounds_predicate(index[-1], x.shape[2 + axis])
    return tuple(index), tuple(predicate)


def _build_image_predicate(pixel: Sequence[Dim], image: Value) -> expr.Predicate:
    return tuple(x for i, size in zip(pixel, image.shape[2:], strict=True) for x in build_bounds_predicate(i, size))


def _build_score(op: Attention, product: Expr, bias: Expr | None = None, mask: Expr | None = None) -> Expr:
    """Return the attention score for the query-key dot `product`, with the scale and cap of `op`, `bias` and `mask`."""
    factors = (product, build_literal(op.scale, FLOAT32))
    if op.softcap is not None:
        factors = (build_apply("tanh", build_apply("mul", *factors)), build_literal(op.softcap, FLOAT32))
    if mask is not None and mask.dtype == FLOAT32:
        factors, mask = (build_apply("mul", *factors), mask), None
    score = build_apply("mul", *factors) if bias is None else build_apply("fma", *factors, bias)
    if bias is not None:
        is_masked = build_apply("less_equal", bias, build_literal(MASKING_BIAS_THRESHOLD, FLOAT32))
        score = build_apply("where", is_masked, bias, score)
        score = score if mask is None else build_apply("where", mask, score, bias)
    return score if op.min_score is None else build_apply("max", score, build_literal(op.min_score, FLOAT32))


class _TunedKernelBuilder:
    """The kernel builder for the anchor `node` of the group of `inliner`; `index` has a loop for each result axis."""

    def __init__(self, inliner: Inliner) -> None:
        assert inliner.group.anchor
        self.inliner, self.node = inliner, inliner.group.anchor
        self.index = expr.get_loop_vars("a", self.node.shape)

    def _build_stores(self, element: Expr, replacements: dict[int, Dim]) -> list[Store]:
        """Return the group's stores for the anchor's `element`, with `replacements` for some axes of `index`."""
        values = {loop: i for axis, i in replacements.items() if isinstance(loop := self.index[axis], dims.Symbol)}
        self.inliner.anchor_element, root_index = element, self.inliner.group.root_index_at_anchor
        return self.inliner.build_stores(tuple(dims.substitute(i, values) for i in root_index))

    def _get_base_ref(self, x: Value, *index: Dim) -> MemRef:
        """Return the first element of `x` whose leading indices are `index`."""
        return self.inliner.get_memref(x, (*index, *[0] * (x.rank - len(index))))

    def _get_batch_element(self, x: Value, batch: MultiIndex, *inner: Dim) -> MemRef:
        """Return the element `inner` of the matrix of `x` at the broadcast index `batch`."""
        return self.inliner.get_memref(x, (*broadcast_index(batch, x.shape[: -len(inner)]), *inner))

    def _get_scale_operands(self, operands: Sequence[Value], batch: MultiIndex) -> ScaleOperands | None:
        if not operands:
            return None
        headers, input_factors, min_fraction, reference = operands
        return ScaleOperands(
            self._get_batch_element(headers, batch, 0, 0, 0),
            self._get_batch_element(input_factors, batch, 0),
            self._get_base_ref(min_fraction),
            self._get_batch_element(reference, batch, 0, 0, 0),
        )

    def _split_batch_loops(self, *operands: MemRef) -> tuple[tuple[LoopVar, ...], list[LoopVar]]:
        """Return the leading loops along which the B `operands` vary, and the remaining loops, which form M."""
        varying, loops = (
            dims.collect_symbols(*(ref.address for ref in operands)),
            expr.filter_loop_vars(self.index[:-1]),
        )
        return tuple(loop for loop in loops if loop in varying), [loop for loop in loops if loop not in varying]

    def build_matmul(self, op: PackedMatMul) -> GemmKernel:
        (a, panels, *others), batch_index = self.node.inputs, self.index[:-2]
        weights = self._get_batch_element(panels, batch_index, 0, 0, 0)
        batch, rows = self._split_batch_loops(weights)
        tap, column = get_loop_var("tap", op.group_count), get_loop_var("column", self.node.shape[-1])
        tap_size = a.shape[-1] // op.group_count
        address = _build_address(self._get_batch_element(a, batch_index, self.index[-2], tap * tap_size))
        indirection = _build_indirection(rows, tap, address)
        stores = self._build_stores(_load_accumulator(rows, op.microkernel.nr, column, op.result.dtype), {-1: column})
        epilogue, scales = build_row_nest(rows, column, stores), self._get_scale_operands(others, batch_index)
        stride = tuned_kernels.InputStride(a.shape[-1] * a.dtype.itemsize)
        return GemmKernel(
            op.microkernel, indirection, weights, op.weight_format, scales, epilogue, op.kind, batch, tap_size, stride
        )

    def build_conv(self, op: PackedConv) -> GemmKernel:
        (x, padding, panels, *others), (sample, _, *pixel) = self.node.inputs, self.index
        conv, window, strides = op.conv, op.window, self.inliner.storage.layouts.compute_view_strides(x)
        (group,) = expr.get_loop_vars("group", [conv.groups])
        tap_size = channels = padding.shape[0]
        if strides[-1] == channels and conv.dilations[-1] == 1 and set(conv.before + conv.after) == {0}:
            tap_size, window = channels * window[-1], (*window[:-1], 1)  # a row of the window is contiguous
        tap = get_loop_var("tap", dims.product(window))
        input_pixel, predicate = _index_window(op, x, pixel, unravel_index(tap, window))
        address = _build_address(self._get_base_ref(x, sample, group * channels, *input_pixel))
        if predicate:
            address = expr.build_select(predicate, address, _build_address(self._get_base_ref(padding)))
        rows, weights = expr.filter_loop_vars([sample, *pixel]), self._get_base_ref(panels, group)
        column = get_loop_var("column", self.node.shape[1] // conv.groups)
        element = _load_accumulator(rows, op.microkernel.nr, column, op.result.dtype)
        epilogue = build_row_nest(rows, column, self._build_stores(element, {1: group * column.extent + column}))
        indirection, scales = _build_indirection(rows, tap, address), self._get_scale_operands(others, (group,))
        *_, line_bytes, pixel_bytes = (0 if stride is None else stride * x.dtype.itemsize for stride in strides)
        line_count = min(conv.strides[-2], int(window[-2])) if len(window) > 1 else 1
        stride = tuned_kernels.InputStride(pixel_bytes * conv.strides[-1], line_count, line_bytes * (line_count > 1))
        batch = expr.filter_loop_vars([group])
        return GemmKernel(
            op.microkernel, indirection, weights, op.weight_format, scales, epilogue, op.kind, batch, tap_size, stride
        )

    def build_winograd(self, op: WinogradConv) -> WinogradKernel:
        (x, padding, panels, *others), sample, fallback = self.node.inputs, self.index[0], None
        if op.guard:
            *others, parameters, direct = others
            fallback = tuned_kernels.DirectFallback(op.guard, *map(self._get_base_ref, (padding, parameters, direct)))
        tap = get_loop_var("tap", count_tile_elements(op.transforms))
        column = get_loop_var("column", self.node.shape[1])
        input_offsets = unravel_index(tap, [axis.tile_size for axis in op.transforms])
        output_offsets = expr.get_loop_vars("pixel", [axis.output_count for axis in op.transforms])
        row_index, input_pixel, output_pixel = [sample], [], []
        for axis, (transform, dilation) in enumerate(zip(op.transforms, op.conv.dilations, strict=True)):
            # A dilated convolution consists of `dilation` interleaved plain ones.
            tile_span = transform.output_count * dilation
            tile, phase = expr.get_loop_vars(
                f"tile{axis}", [dims.ceildiv(self.node.shape[2 + axis], tile_span), dilation]
            )
            row_index += [tile, phase]
            input_pixel.append(tile * tile_span + phase + input_offsets[axis] * dilation - op.conv.before[axis])
            output_pixel.append(tile * tile_span + phase + output_offsets[axis] * dilation)
        addresses = map(_build_address, (self._get_base_ref(x, sample, 0, *input_pixel), self._get_base_ref(padding)))
        address = expr.build_select(_build_image_predicate(input_pixel, x), *addresses)
        rows, pixels = expr.filter_loop_vars(row_index), expr.filter_loop_vars(output_offsets)
        element = _load_accumulator(pixels, op.microkernel.nr, column, op.result.dtype)
        stores = self._build_stores(element, dict(enumerate([column, *output_pixel], 1)))
        return WinogradKernel(
            microkernel=op.microkernel,
            indirection=_build_indirection(rows, tap, address),
            weights=self._get_base_ref(panels),
            weight_format=op.weight_format,
            scales=ScaleOperands(*map(self._get_base_ref, others)) if others else None,
            epilogue=RowNest(rows, column, tuple(stores)),
            transforms=op.transforms,
            channels=int(padding.shape[0]),
            input_dtype=x.dtype,
            pixels=pixels,
            predicate=_build_image_predicate(output_pixel, self.node),
            fallback=fallback,
        )

    def build_depthwise(self, op: Depthwise, lanes: int) -> DepthwiseKernel:
        (x, padding, panels), (sample, _, *line, pixel) = self.node.inputs, self.index
        conv, rows, tap = op.conv, expr.filter_loop_vars([pixel]), get_loop_var("tap", dims.product(op.window[:-1]))
        input_line, predicate = _index_window(op, x, line, unravel_index(tap, op.window[:-1]))
        column, vector_count = get_loop_var("column", self.node.shape[1]), int(panels.shape[1])
        panel_width = -(-vector_count // -(-vector_count * lanes // _MAX_DEPTHWISE_PANEL_CHANNELS)) * lanes
        pixel_stride = self.inliner.storage.layouts.compute_view_strides(x)[-1]
        assert pixel_stride is not None
        return DepthwiseKernel(
            lines=expr.filter_loop_vars([sample, *line]),
            tap=tap,
            line_start=self._get_base_ref(x, sample, 0, *input_line),
            predicate=predicate,
            pixel_stride=pixel_stride,
            input_width=x.shape[-1],
            window=int(op.window[-1]),
            stride=conv.strides[-1],
            dilation=conv.dilations[-1],
            pad_before=conv.before[-1],
            weights=self._get_base_ref(panels),
            padding=self._get_base_ref(padding),
            epilogue=build_row_nest(
                rows, column, self._build_stores(_load_accumulator(rows, panel_width, column), {1: column})
            ),
            panel_width=panel_width,
            group_size=int(self.node.shape[1]) // conv.groups if op.is_grouped else 1,
        )

    def build_attention(self, op: FusedAttention) -> AttentionKernel:
        (query, key_tensor, value_tensor, *bias_tensors), attention = self.node.inputs, op.attention
        key, batch_index = get_loop_var("key0", key_tensor.shape[-2]), self.index[:-2]
        keys, values = (self._get_batch_element(x, batch_index, key, 0) for x in (key_tensor, value_tensor))
        batch, rows = self._split_batch_loops(keys, values)
        tap, query_row = get_loop_var("tap", 1), self._get_batch_element(query, batch_index, self.index[-2], 0)
        indirection = _build_indirection(rows, tap, _build_address(query_row))
        offset = _flatten_loops(rows) * tuned_kernels.compute_score_stride(key.extent, op.score_microkernel) + key
        score_ref, score_index = MemRef(expr.ACCUMULATORS, offset, FLOAT32), get_score_index(self.node)
        biases = [self.inliner.build_element(x, broadcast_index(score_index, x.shape)) for x in bias_tensors]
        scores = build_row_nest(rows, key, [Store(score_ref, _build_score(attention, Load(score_ref), *biases))])
        has_float_mask = any(mask.dtype == FLOAT32 for mask in biases[1:])
        can_mask_keys = biases and attention.min_score is None and not has_float_mask
        column = get_loop_var("column", self.node.shape[-1])
        row_scale = Load(MemRef(expr.ROW_SCALES, _flatten_loops(rows), FLOAT32))
        element = build_apply("mul", _load_accumulator(rows, op.value_microkernel.nr, column), row_scale)
        return AttentionKernel(
            batch=batch,
            indirection=indirection,
            head_size=query.shape[-1],
            key=key,
            keys=keys,
            values=values,
            score_microkernel=op.score_microkernel,
            value_microkernel=op.value_microkernel,
            scores=scores,
            epilogue=build_row_nest(rows, column, self._build_stores(element, {-1: column})),
            biases=build_row_nest(rows, key, [Store(score_ref, biases[0])]) if can_mask_keys else None,
            zero_nan_rows=attention.zero_nan_rows,
            zero_masked_rows=attention.zero_masked_rows,
            is_strict=op.is_strict,
            max_score_gain=math.inf if has_float_mask else abs(attention.scale * (attention.softcap or 1)),
        )
