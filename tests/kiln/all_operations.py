"""The graph of the sample .kiln files. Run as a script with a path, it writes that file and the expected outputs."""

import sys
from pathlib import Path

import numpy as np

from graphkiln.ir import (
    Bitcast,
    Conv,
    Gather,
    Graph,
    Input,
    Iota,
    MatMul,
    RunCount,
    Scan,
    Scatter,
    Sort,
    Symbol,
    constant,
    dims,
    interpret_graph,
)
from graphkiln.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT32
from graphkiln.ops import quantized_linear, views
from graphkiln.ops.activations import RELU6, Clamp, Gelu, HardSwish, Silu
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.attention import Attention
from graphkiln.ops.control import extract_dim, trace_if, trace_loop
from graphkiln.ops.normalization import GroupNorm, LayerNorm, RmsNorm, Softmax
from graphkiln.ops.quantization import Dequantize, Granularity, Quantize
from graphkiln.ops.reductions import reduce
from graphkiln.ops.rotary import Rotary
from graphkiln.ops.scale import scale
from graphkiln.serialization.writer import write_model


def create_feed():
    return {"x": np.sin(np.arange(20, dtype=np.float32)).reshape(5, 4).round(2), "count": np.array(3)}


def build_graph():
    n = Symbol("n")
    x, count = Input("x", FLOAT32, (n, 4))(), Input("count", np.dtype(np.int64), ())()
    table = np.arange(-8, 8, dtype=np.float32).reshape(4, 4) / 8
    square, quantized_table, step_size = constant(table), constant(table * 8, INT8), constant(0.125, FLOAT32)
    row, indices, zero = constant(table[1]), constant([2, -1]), constant(1, INT8)
    quantized = Quantize(INT8)(x, step_size, zero)
    convolution = Conv((2,), (1,), (1,), (n % 2,))
    signal, window = views.unsqueeze(views.transpose(x, [1, 0]), [0]), views.reshape(square, (2, 4, 2))

    def append_rows(guards, iteration, state):
        return True, [views.concat([state[0], x], 0)], [iteration * 2]

    final_state, scan_output = trace_loop(count, True, [x], append_rows)
    outputs = {
        "sizes": constant([n * n + 1, dims.minimum(n, 3), dims.maximum(n, 7), dims.broadcast(n, n // 2 + 3)]),
        "iota": Iota(extract_dim(count, "length", 0, 9))() + RunCount()(),
        "bits": Bitcast(INT32)(x),
        "moved": views.pad(views.slice_axis(x, 0, None, None, -2), [1], [2], 9),
        "indexed": Scatter(1, "add")(x, Gather(1)(x, indices), indices),
        "ordered": Sort(2, True)(Scan("add", 0)(x)),
        "product": MatMul()(
            MatMul()(x, constant(table.T)), cast(constant(table, BFLOAT16), FLOAT32), origins=("a node's name",)
        ),
        "convolved": convolution(signal, window) + quantized_linear.HalfProduct(convolution)(signal, window),
        "activated": HardSwish()(Silu()(Gelu(True)(Clamp(-np.inf, 0.5)(x)))),
        "scaled": scale(x, row, constant(table[2] / 3), 1, RELU6),
        "grouped": GroupNorm(1, 1e-3)(views.unsqueeze(x, [0])),
        "normalized": Softmax(1)(RmsNorm((1,), 1e-3)(LayerNorm((0, 1), 1e-5)(x))),
        "attended": Attention(0.5, True)(Rotary(True)(x, row, -row), x, x),
        "dequantized": Dequantize(FLOAT32, Granularity(1, 2))(quantized_table, constant(table[:, 2:]))
        + reduce(x, "max", [0]),
        "bytes": cast(constant(table * 100, INT8), FLOAT32) * reduce(x, "min", [0]),
        "integers": quantized_linear.IntegerProduct(MatMul())(quantized, quantized_table, zero, zero),
        "narrow": quantized_linear.WeightOnlyProduct(4, 4)(x, quantized_table, constant(table[3:])),
        "branch": trace_if(count > 2, lambda guards: [views.tile(x, [2, 1])], lambda guards: [-x])[0],
        "grown": final_state,
        "collected": scan_output,
    }
    return Graph([x, count], outputs.values(), output_names=outputs)


if __name__ == "__main__":
    model, path = build_graph(), Path(sys.argv[1])
    write_model(model, path)
    arrays = interpret_graph(model, list(create_feed().values()))
    np.savez(path.with_suffix(".out.npz"), **dict(zip(model.output_names, arrays, strict=True)))
