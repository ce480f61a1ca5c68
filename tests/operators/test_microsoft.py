"""The com.microsoft operators, compared with ONNX Runtime, whose implementation is their only specification."""

import functools

import numpy as np
import pytest
from onnx_frontend.text_models import run_onnxruntime
from operators import single_node
from operators.single_node import DynamicInput, Initializer, generate_floats, generate_integers

from graphkiln import GraphkilnError

check_microsoft_node = functools.partial(single_node.check_node, domain="com.microsoft")
X, Y, Z = (DynamicInput(generate_floats(2, 5, 32, seed=seed), "ns") for seed in range(3))
SCALE, SHIFT, BIAS = (Initializer(generate_floats(32, seed=seed)) for seed in range(3))
ROTARY_TABLES = [Initializer(generate_floats(12, 8, seed=seed)) for seed in range(2)]
PADDING_MASK = np.int32([[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]])


def test_skip_and_simplified_norms_match_onnxruntime():
    check_microsoft_node("SkipLayerNormalization", [X, Y, SCALE, SHIFT, BIAS], outputs=[1, 0, 0, 1])
    check_microsoft_node("SkipLayerNormalization", [X, generate_floats(5, 32), SCALE], epsilon=0.1)
    check_microsoft_node("SkipSimplifiedLayerNormalization", [X, Y, SCALE, BIAS], outputs=[1, 0, 0, 1])
    check_microsoft_node("SimplifiedLayerNormalization", [X, SCALE], domain="", epsilon=0.1, axis=-1)


@pytest.mark.parametrize("positions", [None, np.int32([[4, 3, 2, 1, 0]])])
def test_embed_layer_normalization_matches_onnxruntime(positions):
    tables = [Initializer(generate_floats(rows, 32)) for rows in (9, 7, 2)]
    mask = np.int32([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    operands = [
        DynamicInput(PADDING_MASK.cumsum(1, np.int32), "ns"),
        PADDING_MASK,
        *tables,
        SCALE,
        SHIFT,
        mask,
        positions,
    ]
    check_microsoft_node("EmbedLayerNormalization", operands, outputs=3)


@pytest.mark.parametrize(
    ("name", "extra_operands"), [("Gelu", []), ("BiasGelu", [BIAS]), ("FastGelu", [BIAS]), ("QuickGelu", [])]
)
def test_gelu_variant_matches_onnxruntime(name, extra_operands):
    check_microsoft_node(name, [X, *extra_operands])


def test_fused_matmul_transposes_matrix_before_vector():
    """Check that FusedMatMul applies `transA` to a matrix that multiplies a vector.

    Compare with NumPy, because ONNX Runtime 1.32 ignores `transA` in this case.
    """
    a, b = generate_floats(2, 4, 3), generate_floats(4)
    check_microsoft_node("FusedMatMul", [a, b], lambda *_: [a.mT @ b], transA=1)


def test_matmul_bnb4_supports_untransposed_weights():
    """Check that MatMulBnb4 supports untransposed weights.

    Use ONNX Runtime only to dequantize the weights, because its CPU kernel always transposes them.
    """
    weights = [Initializer(generate_integers(np.uint8, 10 * 12)), Initializer(np.abs(generate_floats(15)))]
    attributes = {"K": 24, "N": 10, "block_size": 16, "quant_type": 1, "domain": "com.microsoft"}
    identity_matmul = single_node.build_node_model("MatMulBnb4", [np.eye(24, dtype=np.float32), *weights], **attributes)
    (transposed,), x = run_onnxruntime(*identity_matmul), generate_floats(3, 10)
    check_microsoft_node("MatMulBnb4", [x, *weights], lambda *_: [x @ transposed.T], transB=0, **attributes)


def test_fused_matmul_and_gemm_match_onnxruntime():
    check_microsoft_node("FusedMatMul", [X, Y], alpha=0.5, transB=1)
    check_microsoft_node(
        "FusedMatMul",
        [generate_floats(4, 2, 3, 5), generate_floats(4, 2, 3, 6)],
        transA=1,
        transBatchA=1,
        transBatchB=1,
    )
    check_microsoft_node(
        "FusedGemm",
        [generate_floats(3, 4), generate_floats(32, 4), BIAS],
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.3,
    )


@pytest.mark.parametrize(("name", "values"), [("Relu", None), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])])
def test_fused_conv_applies_activation(name, values):
    operands = [
        generate_floats(1, 3, 5, 5),
        Initializer(generate_floats(32, 3, 3, 3)),
        BIAS,
        generate_floats(1, 32, 3, 3),
    ]
    check_microsoft_node("FusedConv", operands, activation=name, activation_params=values)


@pytest.mark.parametrize(
    ("bits", "zero_points"), [(4, None), (4, generate_integers(np.uint8, 10)), (4, generate_floats(15)), (8, None)]
)
def test_matmul_n_bits_matches_onnxruntime(bits, zero_points):
    weight = [
        Initializer(generate_integers(np.uint8, 5, 3, 2 * bits)),
        Initializer(generate_floats(15) / 9),
        None if zero_points is None else Initializer(zero_points),
    ]
    operands = [DynamicInput(generate_floats(2, 3, 40), "ns"), *weight, None, Initializer(generate_floats(5))]
    check_microsoft_node("MatMulNBits", operands, K=40, N=5, bits=bits, block_size=16)


@pytest.mark.parametrize(
    "mask",
    [None, PADDING_MASK, np.int32([5, 2]), np.int32([5, 4, 0, 2]), np.int32(generate_floats(2, 5, 5) > -1)],
    ids=["none", "flags", "ends", "ends and starts", "square"],
)
def test_attention_supports_each_mask_format(mask):
    mask = None if mask is None else DynamicInput(mask, "m")
    check_microsoft_node(
        "Attention",
        [X, Initializer(generate_floats(32, 80) / 4), Initializer(generate_floats(80)), mask],
        num_heads=4,
        qkv_hidden_sizes=[32, 32, 16],
    )


def test_causal_attention_supports_kv_cache():
    past = DynamicInput(generate_floats(2, 2, 4, 3, 8), ".n.p")
    check_microsoft_node(
        "Attention",
        [X, Initializer(generate_floats(32, 96) / 4), Initializer(generate_floats(96)), None, past],
        outputs=2,
        num_heads=4,
        unidirectional=1,
    )


def test_mha_matches_onnxruntime():
    past = [DynamicInput(generate_floats(2, 4, 3, 8, seed=seed), "n.p") for seed in range(2)]
    check_microsoft_node(
        "MultiHeadAttention",
        [X, Y, Z, Initializer(generate_floats(96)), PADDING_MASK, generate_floats(1, 4, 5, 5)],
        num_heads=4,
        scale=0.2,
    )
    check_microsoft_node(
        "MultiHeadAttention", [X, Y, Z, None, None, None, *past], outputs=3, num_heads=4, unidirectional=1
    )
    check_microsoft_node("MultiHeadAttention", [X, *past, Initializer(generate_floats(96))], num_heads=4)


def test_mha_packed_operands_match_separate_operands():
    options = {"domain": "com.microsoft", "num_heads": 4}
    (expected,) = single_node.run_node("MultiHeadAttention", [X, Y, Z], **options)
    packed = np.stack([x.array.reshape(2, 5, 4, 8) for x in (X, Y, Z)], 3)
    for operands in ([packed], [X, packed[:, :, :, 1:].copy()]):
        np.testing.assert_allclose(
            single_node.run_node("MultiHeadAttention", operands, **options)[0], expected, atol=1e-5
        )


def build_gqa_operands(query_count, past, lengths, packed=False):
    batch = len(lengths)
    qkv = [generate_floats(batch, query_count, width, seed=seed) for seed, width in enumerate((64, 32, 32))]
    qkv = [DynamicInput(np.concatenate(qkv, 2), "ns"), None, None] if packed else [DynamicInput(x, "ns") for x in qkv]
    is_used = (np.arange(past) < np.array(lengths)[:, None] - query_count)[:, None, :, None]
    caches = [DynamicInput(generate_floats(batch, 2, past, 16, seed=seed) * is_used, "n.p") for seed in range(2)]
    return [*qkv, *caches, DynamicInput(np.int32(lengths) - 1, "n"), np.array(max(lengths), np.int32)]


@pytest.mark.parametrize(
    ("operands", "options"),
    [
        (build_gqa_operands(5, 0, [5, 5]), {}),
        (build_gqa_operands(3, 4, [7], packed=True), {"local_window_size": 3, "softcap": 2.0}),
        ([*build_gqa_operands(1, 6, [7, 4]), *ROTARY_TABLES], {"do_rotary": 1}),
        ([*build_gqa_operands(1, 10, [7, 4]), *ROTARY_TABLES], {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.1}),
        ([*build_gqa_operands(2, 3, [5]), None, None, None, generate_floats(1, 1, 2, 5), generate_floats(4)], {}),
        (build_gqa_operands(2, 3, [5]), {"smooth_softmax": 1}),
    ],
    ids=["prompt", "window", "growing cache", "preallocated cache", "sinks", "smooth"],
)
def test_gqa_matches_onnxruntime(operands, options):
    check_microsoft_node("GroupQueryAttention", operands, outputs=3, num_heads=4, kv_num_heads=2, **options)


def test_gqa_rejects_length_beyond_cache_capacity():
    *operands, _ = build_gqa_operands(1, 3, [9])
    with pytest.raises(GraphkilnError, match="out of range"):
        check_microsoft_node("GroupQueryAttention", [*operands, np.array(4, np.int32)], num_heads=4, kv_num_heads=2)


def test_rotary_embedding_matches_onnxruntime():
    check_microsoft_node("RotaryEmbedding", [X, np.int64([3]), *ROTARY_TABLES], interleaved=1)
    check_microsoft_node(
        "RotaryEmbedding",
        [generate_floats(2, 3, 5, 24), np.int64(PADDING_MASK.cumsum(1)), *ROTARY_TABLES],
        rotary_embedding_dim=16,
        num_heads=3,
    )


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_skip_norm_returns_statistics(op_type):
    check_microsoft_node(op_type, [X, Y, SCALE, BIAS], outputs=4, epsilon=0.1)


def test_simplified_norm_returns_statistics():
    check_microsoft_node(
        "SimplifiedLayerNormalization", [X, Initializer(generate_floats(5, 32))], outputs=2, domain="", axis=1
    )


@pytest.mark.parametrize("count_include_pad", [0, 1])
@pytest.mark.parametrize("channels_last", [0, 1])
def test_qlinear_average_pool_supports_ceil_mode(count_include_pad, channels_last):
    """Check QLinearAveragePool in ceil mode with `count_include_pad` and `channels_last`.

    Use an irrational output scale, so that no result is a rounding tie.
    """
    scales = [Initializer(x) for x in (np.float32(0.5), np.uint8(7), np.float32(np.pi / 6), np.uint8(3))]
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1}
    operands = [generate_integers(np.uint8, 1, 4, 6, 5), *scales]
    check_microsoft_node(
        "QLinearAveragePool", operands, count_include_pad=count_include_pad, channels_last=channels_last, **window
    )


@pytest.mark.parametrize("activation", ["Celu", "ParametricSoftplus", "ScaledTanh"])
def test_fused_gemm_applies_activation(activation):
    check_microsoft_node(
        "FusedGemm",
        [generate_floats(3, 4), generate_floats(4, 5)],
        activation=activation,
        activation_alpha=0.3,
        activation_beta=0.7,
    )


def test_mha_accepts_mask_with_offsets():
    check_microsoft_node("MultiHeadAttention", [X, Y, Z, None, np.int32([5, 2, 0, 5, 10, 0, 5, 10])], num_heads=4)
