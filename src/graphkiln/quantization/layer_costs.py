"""The estimated cycles of a layer in each number format.

The estimates are for a fixed reference CPU instead of the host, so a model always quantizes the same way.
"""

import math
from collections.abc import Mapping, Sequence

from graphkiln.ir import Conv, Dim, Symbol, dims
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.quantization.layers import Layer
from graphkiln.target import cost_model
from graphkiln.target.microkernel_selection import MicrokernelSet
from graphkiln.target.number_formats import EXACT_UINT8, FP32, SCALED_INT16
from graphkiln.target.registry import get_named_target

_REFERENCE_TRIPLE, _REFERENCE_CPU = "x86_64-unknown-linux-gnu", "cascadelake"
_NUMBER_FORMATS = {"fp32": FP32, "half": SCALED_INT16, "static": EXACT_UINT8, "dynamic": EXACT_UINT8}
#: The speedup of Winograd convolution by operand size in bytes, and the factor by which its weights grow.
_WINOGRAD_SPEEDUP, _WINOGRAD_WEIGHT_GROWTH = {4: 2.2, 2: 1.6}, 16 / 9
#: The cycles to quantize activations: per vector, per row, and for launching the kernels that compute dynamic scales.
_QUANTIZE_CYCLES = {"static": (1, 0, 0), "dynamic": (10, 30, 1000)}


class LayerCostModel:
    """The cost model for `layers` at `symbol_values`, the values that one sample gives the dynamic dimensions."""

    def __init__(self, layers: Sequence[Layer], symbol_values: Mapping[Symbol, int]) -> None:
        target = get_named_target(_REFERENCE_TRIPLE, _REFERENCE_CPU)
        self._symbol_values, self._microkernels, self._lanes = symbol_values, MicrokernelSet(target), target.lanes
        # The weights of a small model stay in the cache between runs, and are read at the cache's bandwidth.
        is_cached = sum(x.raw_weights.nbytes for x in layers if not x.is_attention) <= target.l2_cache_bytes
        self._traffic_factor = cost_model.MEMORY_BYTES_PER_CYCLE / cost_model.CACHE_BYTES_PER_CYCLE if is_cached else 1

    def _evaluate_dim(self, dim: Dim) -> int:
        return max(get_size_hint(dims.substitute(dim, self._symbol_values)), 1)

    def estimate_cycles(self, layer: Layer, arithmetic: str = "fp32", weight_bytes: float | None = None) -> float:
        """Return the estimated cycles of `layer` in `arithmetic`, with `weight_bytes` per stored weight.

        `arithmetic` is "fp32", "half", or for int8 "static" or "dynamic". `weight_bytes` defaults to the size of an
        operand.
        """
        node, op, number_format = layer.node, layer.node.op, _NUMBER_FORMATS[arithmetic]
        operand_bytes, fmas_per_cycle = 4 // number_format.k_packing, cost_model.VECTOR_ISSUE_WIDTH * self._lanes
        if layer.is_embedding:
            return self._evaluate_dim(node.size) * (weight_bytes or operand_bytes) / cost_model.MEMORY_BYTES_PER_CYCLE
        if layer.is_attention:
            fma_count = self._evaluate_dim((node.inputs[0].size + node.size) * node.inputs[1].shape[-2])
            return fma_count / number_format.k_packing / fmas_per_cycle
        (x, axis), groups = layer.activation, op.groups if isinstance(op, Conv) else 1
        n, k, output_count = int(node.shape[axis]) // groups, layer.reduction_size, self._evaluate_dim(node.size)
        if groups > 1 and layer.raw_weights.shape[1] == 1:  # a depthwise convolution has one product per lane
            compute = output_count * k / fmas_per_cycle
        else:
            microkernel = self._microkernels.select_microkernel(number_format, n)
            compute = output_count / n * cost_model.estimate_gemm_row_cycles(microkernel, k, n)
        streamed_bytes = layer.raw_weights.size * (weight_bytes or operand_bytes) * self._traffic_factor
        cycles = cost_model.add_streaming_cycles(compute, streamed_bytes)
        if isinstance(op, Conv) and operand_bytes > 1 and self._is_winograd_eligible(op, layer):
            compute /= _WINOGRAD_SPEEDUP[operand_bytes]
            cycles = min(cycles, cost_model.add_streaming_cycles(compute, streamed_bytes * _WINOGRAD_WEIGHT_GROWTH))
        per_vector, per_row, per_launch = _QUANTIZE_CYCLES.get(arithmetic, (0, 0, 0))
        cycles_per_input = per_vector / self._lanes + per_row / int(x.shape[axis])
        return cycles + per_launch + self._evaluate_dim(x.size) * cycles_per_input

    def _is_winograd_eligible(self, conv: Conv, layer: Layer) -> bool:
        filters, channels, *window = layer.raw_weights.shape
        is_dense = conv.groups == 1 and set(conv.strides) == {1}
        return is_dense and math.prod(window) > 2 and min(filters, channels) >= self._lanes
