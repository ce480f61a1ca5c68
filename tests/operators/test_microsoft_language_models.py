"""The com.microsoft operators of mixture-of-experts, hybrid and multimodal decoders, compared with ONNX Runtime."""

import functools

import numpy as np
import pytest
from operators import single_node
from operators.single_node import DynamicInput, Initializer, generate_floats, generate_integers
from operators.test_complexity import measure_node

check_microsoft_node = functools.partial(single_node.check_node, domain="com.microsoft")
TOKENS = DynamicInput(generate_floats(2, 3, 32), "ns")
LOGITS = DynamicInput(generate_floats(6, 8).round(), "t")
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 0.7, "activation_alpha": 1.702}


@pytest.mark.parametrize(
    "options",
    [{"activation_type": "gelu"}, {"activation_type": "relu", "normalize_routing_weights": 1}, SWIGLU],
    ids=["gelu", "relu", "swiglu"],
)
def test_moe_matches_onnxruntime(options):
    fc1_size = 96 if options is SWIGLU else 48
    shapes = (8, fc1_size, 32), (8, fc1_size), (8, 32, 48), (8, 32)
    check_microsoft_node(
        "MoE", [TOKENS, LOGITS, *(Initializer(generate_floats(*shape) / 4) for shape in shapes)], k=2, **options
    )


@pytest.mark.parametrize(
    ("bits", "block_size", "has_zero_points", "has_router_weights"),
    [(4, 0, False, False), (4, 16, True, False), (8, 0, True, True), (4, 32, False, True)],
)
def test_quantized_moe_matches_onnxruntime(bits, block_size, has_zero_points, has_router_weights):
    operands, zero_points = [TOKENS, LOGITS], []
    for output_count, input_count in ((128, 32), (32, 64)):
        shape = (8, output_count, input_count // block_size) if block_size else (8, output_count)
        weights = generate_integers(np.uint8, 8, output_count, input_count * bits // 8)
        operands += [
            Initializer(weights),
            Initializer(np.abs(generate_floats(*shape)) / 2**bits),
            Initializer(generate_floats(8, output_count)),
        ]
        zero_points.append(
            Initializer(generate_integers(np.uint8, *shape[:-1], shape[-1] * bits // 8)) if has_zero_points else None
        )
    operands += [None, None, None, *zero_points, None, np.abs(generate_floats(6, 8)) if has_router_weights else None]
    options = {"expert_weight_bits": bits, "block_size": block_size, "activation_beta": 1.0, **SWIGLU}
    check_microsoft_node("QMoE", operands, k=3, **options)


@pytest.mark.parametrize("length", [1, 5])
def test_causal_conv_with_state_matches_onnxruntime(length):
    weight, bias = Initializer(generate_floats(6, 1, 3)), Initializer(generate_floats(6))
    operands = [
        DynamicInput(generate_floats(2, 6, length), "n.s"),
        weight,
        bias,
        DynamicInput(generate_floats(2, 6, 2), "n"),
    ]
    check_microsoft_node("CausalConvWithState", operands, outputs=2, activation="silu")
    check_microsoft_node(
        "CausalConvWithState", [generate_floats(2, length, 2, 3), weight], outputs=2, channels_last=1, dilation=2
    )


@pytest.mark.parametrize(
    ("update_rule", "head_counts", "decay_size", "beta_size"),
    [
        ("gated_delta", (2, 2, 4), 4, 4),
        ("gated", (4, 2, 2), 16, 0),
        ("delta", (2, 1, 2), 0, 1),
        ("linear", (2, 2, 2), 0, 0),
    ],
)
def test_linear_attention_supports_each_update_rule(update_rule, head_counts, decay_size, beta_size):
    sizes = np.multiply(head_counts, (8, 8, 4)).tolist()
    operands = [DynamicInput(generate_floats(2, 5, size, seed=seed) / 3, "ns") for seed, size in enumerate(sizes)]
    operands.append(DynamicInput(generate_floats(2, head_counts[2], 8, 4), "n") if decay_size else None)
    operands.append(DynamicInput(-np.abs(generate_floats(2, 5, decay_size)), "ns") if decay_size else None)
    operands.append(DynamicInput(np.abs(generate_floats(2, 5, beta_size)), "ns") if beta_size else None)
    heads = {"q_num_heads": head_counts[0], "kv_num_heads": head_counts[2]}
    check_microsoft_node("LinearAttention", operands, outputs=2, update_rule=update_rule, **heads)


def test_gate_operators_match_onnxruntime():
    gate = DynamicInput(generate_floats(2, 3, 32, seed=1), "ns")
    check_microsoft_node(
        "LinearAttentionGate",
        [TOKENS, Initializer(generate_floats(32)), Initializer(generate_floats(32, seed=1)), gate],
        outputs=2,
    )
    check_microsoft_node("GatedRMSNorm", [TOKENS, Initializer(generate_floats(8)), gate], epsilon=0.1)
    check_microsoft_node("GatedRMSNorm", [TOKENS, Initializer(generate_floats(32)), gate], activation="sigmoid")
    check_microsoft_node("GatedAdd", [TOKENS, gate, generate_floats(2, 3, 1)])
    check_microsoft_node("ScaledSiLU", [TOKENS], alpha=0.3)
    check_microsoft_node("ScaledSiLU", [TOKENS, np.array(2, np.float32)])


@pytest.mark.parametrize("mrope_layout", [0, 1])
def test_multimodal_rotary_embedding_supports_each_layout(mrope_layout):
    operands = [
        generate_integers(np.int64, 3, 2, 3) % 12,
        *(Initializer(generate_floats(12, 8, seed=seed)) for seed in range(2)),
    ]
    options = {"mrope_section": [5, 2, 1], "mrope_layout": mrope_layout}
    check_microsoft_node("MRotaryEmbedding", [TOKENS, *operands], num_heads=2, scale=0.5, **options)
    check_microsoft_node(
        "MRotaryEmbedding", [generate_floats(2, 2, 3, 24), *operands], num_heads=2, rotary_embedding_dim=16, **options
    )


def test_quantized_embedding_unpacks_only_selected_rows():
    def measure_lookup(row_count):
        table, zero_points = (Initializer(generate_integers(np.uint8, row_count, byte_count)) for byte_count in (32, 2))
        operands = [
            table,
            DynamicInput(np.int64([[3, -1]]), "ns"),
            Initializer(generate_floats(row_count, 4)),
            zero_points,
        ]
        return measure_node("GatherBlockQuantized", operands, domain="com.microsoft", block_size=16)

    assert measure_lookup(20000) < 2 * measure_lookup(20)
