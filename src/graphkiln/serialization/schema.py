"""The names in .kiln files. Every later release must read them, so they can be added to but never changed.

Attributes are stored under the wire names of an operation's dataclass fields, so a new field needs a default.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from graphkiln import ir
from graphkiln.errors import GraphkilnError
from graphkiln.ir import control, dedicated
from graphkiln.ops import activations, attention, normalization, quantization, quantized_linear, rotary, scale

FORMAT_VERSION = 2
#: The keys of the fields of a `ShapeGuard`, in the order of those fields.
GUARD_KEYS = ("subject", "exact", "message", "shown", "node")

#: A JSON object.
Record: TypeAlias = dict[str, Any]


class OpSchema(NamedTuple):
    """The class of an operation, and the valid range of its operand count."""

    op_class: type[ir.Op]
    min_operands: int = 1
    max_operands: float = 1


#: The reader and the writer handle inputs, `BindSymbol`, `If` and `Loop` separately, because those define symbols.
OP_SCHEMAS = {
    "constant": OpSchema(ir.Constant, 0, 0),
    "sizes": OpSchema(ir.Sizes, 0, 0),
    "iota": OpSchema(ir.Iota, 0, 0),
    "run_count": OpSchema(ir.RunCount, 0, 0),
    "elementwise": OpSchema(ir.Elementwise, 1, 3),
    "cast": OpSchema(ir.Cast),
    "bitcast": OpSchema(ir.Bitcast),
    "reshape": OpSchema(ir.Reshape),
    "dynamic_rank": OpSchema(control.DynamicRank),
    "reindex": OpSchema(ir.Reindex),
    "pad": OpSchema(ir.Pad, 2, 2),
    "concat": OpSchema(ir.Concat, 1, math.inf),
    "gather": OpSchema(ir.Gather, 2, math.inf),
    "scatter": OpSchema(ir.Scatter, 3, math.inf),
    "reduce": OpSchema(ir.Reduce),
    "scan": OpSchema(ir.Scan),
    "sort": OpSchema(ir.Sort),
    "matmul": OpSchema(ir.MatMul, 2, 2),
    "conv": OpSchema(ir.Conv, 2, 2),
    "clamp": OpSchema(activations.Clamp),
    "gelu": OpSchema(activations.Gelu),
    "silu": OpSchema(activations.Silu),
    "hard_swish": OpSchema(activations.HardSwish),
    "scale": OpSchema(scale.Scale, 2, 3),
    "softmax": OpSchema(normalization.Softmax),
    "rms_norm": OpSchema(normalization.RmsNorm),
    "layer_norm": OpSchema(normalization.LayerNorm),
    "group_norm": OpSchema(normalization.GroupNorm),
    "rotary": OpSchema(rotary.Rotary, 3, 3),
    "attention": OpSchema(attention.Attention, 3, 5),
    "quantize": OpSchema(quantization.Quantize, 2, 3),
    "dequantize": OpSchema(quantization.Dequantize, 2, 3),
    "integer_product": OpSchema(quantized_linear.IntegerProduct, 4, 4),
    "weight_only_product": OpSchema(quantized_linear.WeightOnlyProduct, 3, 4),
    "half_product": OpSchema(quantized_linear.HalfProduct, 2, 2),
    "dft": OpSchema(dedicated.Dft),
    "non_max_suppression": OpSchema(dedicated.NonMaxSuppression, 3, 4),
}
OP_NAMES = {entry.op_class: name for name, entry in OP_SCHEMAS.items()}

#: The types that the container stores natively. It stores the others as unsigned integers of the same width.
NATIVE_DTYPE_NAMES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64",
)  # fmt: skip
_ML_DTYPE_NAMES = (
    "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
    "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "int4", "uint4", "int2", "uint2",
)  # fmt: skip
DTYPES: dict[str, ir.DType] = {name: np.dtype(name) for name in NATIVE_DTYPE_NAMES}
DTYPES |= {name: np.dtype(getattr(ml_dtypes, name)) for name in _ML_DTYPE_NAMES}


def reject_unknown_keys(record: Record, *keys: str) -> None:
    """Raise `GraphkilnError` if `record` has a key other than `keys`.

    A later release's key may change what the others mean.
    """
    if unknown := record.keys() - set(keys):
        raise GraphkilnError(f"the file uses the attribute {min(unknown)!r}, which this release does not support")
