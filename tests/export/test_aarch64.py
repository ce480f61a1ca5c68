"""Exported AArch64 code, run under qemu and compared with the interpreter."""

import re

import numpy as np
import pytest
from export.programs import (
    AARCH64_TRIPLE,
    ExampleProgram,
    check_output,
    export_graph,
    get_arm_emulator,
    require_programs,
    requires_aarch64_toolchain,
    trace_graph,
)
from machine_code.native import sample_normal

from graphkiln.ir import Conv, MatMul, Symbol, constant, interpret_graph
from graphkiln.ops import views
from graphkiln.ops.activations import RELU, RELU6, Gelu, HardSwish
from graphkiln.ops.attention import Attention
from graphkiln.ops.linear import conv, matmul
from graphkiln.ops.normalization import LayerNorm, Softmax
from graphkiln.ops.pooling import Window, pool
from graphkiln.ops.quantized_linear import IntegerProduct, WeightOnlyProduct
from graphkiln.ops.reductions import mean
from graphkiln.ops.scale import scale
from graphkiln.tools.common.measurement import compute_relative_error

pytestmark = requires_aarch64_toolchain

#: For each LLVM CPU name, a qemu CPU with the same features.
QEMU_CPUS = {"generic": "cortex-a53", "cortex-a76": "cortex-a76", "neoverse-v1": "max"}
SETTINGS = [("generic", "fp32", 1e-5), ("neoverse-v1", "fp32", 1e-5), ("neoverse-v1", "half", 2e-3)]


def create_weights(*shape):
    return constant(sample_normal(0, *shape) / np.float32(np.prod(shape[1:]) ** 0.5))


def apply_cnn(image):
    padding = {"before": [1, 1], "after": [1, 1]}
    x = RELU(conv(image, create_weights(64, 3, 3, 3), create_weights(64), **padding))
    x = RELU(x + conv(x, create_weights(64, 64, 3, 3), create_weights(64), **padding))
    x = HardSwish()(conv(x, create_weights(136, 64, 1, 1), create_weights(136)))
    x = RELU6(conv(x, create_weights(136, 1, 3, 3), create_weights(136), groups=136, strides=[2, 2], **padding))
    x = pool(
        conv(x, create_weights(70, 136, 3, 3), strides=[1, 2], **padding),
        "max",
        Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0)),
    )
    logits = matmul(views.reshape(mean(x, [2, 3]), (x.shape[0], 70)), create_weights(70, 10))
    return [x, Softmax(1)(logits)]


def apply_transformer_block(x, mask):
    batch, length, width = x.shape
    projected = matmul(LayerNorm((2,), 1e-5)(x), create_weights(width, 3 * width)) + create_weights(3 * width)
    heads = views.transpose(views.reshape(projected, (batch, length, 12, width // 4)), (0, 2, 1, 3))
    attended = Attention(0.2)(*(views.narrow(heads, 1, start, 4) for start in (0, 4, 8)), views.unsqueeze(mask, [1, 2]))
    x += matmul(views.reshape(views.transpose(attended, (0, 2, 1, 3)), x.shape), create_weights(width, width))
    return x + matmul(Gelu()(matmul(LayerNorm((2,), 1e-5)(x), create_weights(width, 200))), create_weights(200, width))


def create_cnn_case():
    graph = trace_graph(apply_cnn, ("f4", (Symbol("batch"), 3, Symbol("height"), Symbol("width"))))
    return graph, [[sample_normal(1, 1, 3, 19, 22)], [sample_normal(2, 2, 3, 9, 7)]]


def create_transformer_case():
    rows = Symbol("batch"), Symbol("length")
    input_sets = [
        [sample_normal(1, *shape, 128), np.where(sample_normal(2, *shape) > 1, np.float32(-3.4e38), 0)]
        for shape in ((2, 37), (1, 1))
    ]
    return trace_graph(apply_transformer_block, ("f4", (*rows, 128)), ("f4", rows)), input_sets


def build_example(graph, directory, cpu, precision="fp32"):
    export_graph(graph, directory, target=AARCH64_TRIPLE, cpu=cpu, precision=precision)
    return ExampleProgram(directory, get_arm_emulator(QEMU_CPUS[cpu]))


@pytest.mark.parametrize(("cpu", "precision", "tolerance"), SETTINGS)
@pytest.mark.parametrize("create_case", [create_cnn_case, create_transformer_case])
def test_models_match_interpreter(tmp_path, create_case, cpu, precision, tolerance):
    graph, input_sets = create_case()
    example = build_example(graph, tmp_path / "model", cpu, precision)
    for arrays in input_sets:
        for actual, expected in zip(example.run_model(*arrays), interpret_graph(graph, arrays), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            assert compute_relative_error(actual, expected) <= tolerance


@pytest.mark.parametrize(("cpu", "precision"), [setting[:2] for setting in SETTINGS] + [("cortex-a76", "half")])
def test_fp16_scale_matches_interpreter(tmp_path, cpu, precision):
    x = (4 * sample_normal(0, 5, 19, 43)).astype(np.float16)
    x[0, 0, :3] = np.nan, np.inf, 65504

    def apply_scales(x):
        factors = [constant(sample_normal(axis, size), np.float16) for axis, size in enumerate(x.shape)]
        return [
            scale(x, factor, -factor if axis else None, axis, activation)
            for axis, (factor, activation) in enumerate(zip(factors, (None, RELU, RELU6), strict=True))
        ]

    graph = trace_graph(apply_scales, (x.dtype, x.shape))
    for actual, expected in zip(
        build_example(graph, tmp_path / "model", cpu, precision).run_model(x), interpret_graph(graph, [x]), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=4e-3, strict=True)


@pytest.mark.parametrize("cpu", ["generic", "cortex-a76"])
def test_quantized_gemms_match_interpreter(tmp_path, cpu):
    random = np.random.default_rng(0)

    def create_quantized_weights(*shape, bits=8):
        return constant(random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape), np.int8)

    def apply_quantized_gemms(image, rows):
        zeros = constant(3, np.uint8), constant(0, np.int8)
        return [
            IntegerProduct(Conv((1, 1), (1, 1), (1, 1), (1, 1)))(image, create_quantized_weights(21, 18, 3, 3), *zeros),
            IntegerProduct(MatMul())(image, create_quantized_weights(7, 33), *zeros),
            *(
                WeightOnlyProduct(bits, 32)(rows, create_quantized_weights(128, 70, bits=bits), create_weights(4, 70))
                for bits in (4, 8)
            ),
        ]

    graph = trace_graph(apply_quantized_gemms, ("u1", (1, 18, 9, 7)), ("f4", (Symbol("rows"), 128)))
    example = build_example(graph, tmp_path / "model", cpu)
    for rows in (1, 13):
        arrays = [random.integers(256, size=(1, 18, 9, 7), dtype=np.uint8), sample_normal(0, rows, 128)]
        for actual, expected in zip(example.run_model(*arrays), interpret_graph(graph, arrays), strict=True):
            assert compute_relative_error(actual, expected) <= (2e-3 if actual.dtype.kind == "f" else 0)


@require_programs(f"{AARCH64_TRIPLE}-objdump")
@pytest.mark.parametrize("create_case", [create_cnn_case, create_transformer_case])
def test_half_precision_uses_fmlal(tmp_path, create_case):
    for precision in ("fp32", "half"):
        export_graph(
            create_case()[0], tmp_path / precision, target=AARCH64_TRIPLE, cpu="neoverse-v1", precision=precision
        )
        listing = check_output(f"{AARCH64_TRIPLE}-objdump", "-d", "model.o", directory=tmp_path / precision)
        assert re.search(r"\bfmla\s+v\d+\.4s", listing)
        assert bool(re.search(r"\bfmlal2?\s+v\d+\.4s, v\d+\.4h", listing)) == (precision == "half")


def test_cpu_without_required_features_reports_error(tmp_path):
    export_graph(trace_graph(lambda x: -x, ("f4", (3,))), tmp_path / "model", target=AARCH64_TRIPLE, cpu="neoverse-v1")
    message = ExampleProgram(tmp_path / "model", get_arm_emulator("cortex-a53")).capture_error(sample_normal(0, 3))
    assert "this CPU lacks lse, fullfp16, dotprod, fp16fml, i8mm" in message
