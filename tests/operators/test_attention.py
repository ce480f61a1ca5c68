"""The standard attention and sequence operators with dynamic shapes."""

import numpy as np
import pytest
from operators.single_node import (
    DynamicInput,
    Initializer,
    build_node_model,
    check_node,
    generate_floats,
    run_node,
    run_onnx_reference,
)

from graphkiln import frontends
from graphkiln.ops.attention import Attention

QUERY = DynamicInput(generate_floats(2, 6, 3, 8), "n.q")
KEY, VALUE = (DynamicInput(generate_floats(2, 2, 5, 8, seed=seed), "m.k") for seed in (1, 2))


@pytest.mark.parametrize("shape", [(3, 5), (2, 1, 1, 5), (1, 6, 3, 4)])
def test_grouped_attention_broadcasts_dynamic_mask(shape):
    mask = DynamicInput(generate_floats(*shape) > -0.5, "abcd"[: len(shape)])
    check_node("Attention", [QUERY, KEY, VALUE, mask], run_onnx_reference, opset=24)


def test_causal_window_attention_supports_dynamic_kv_cache():
    kv_cache = [DynamicInput(generate_floats(2, 2, 4, 8, seed=seed), "n.p") for seed in (3, 4)]
    options = {"is_causal": 1, "left_window_size": 2, "outputs": 3}
    check_node("Attention", [QUERY, KEY, VALUE, None, *kv_cache], run_onnx_reference, opset=25, **options)


def test_attention_derives_scale_from_dynamic_head_size():
    check_node(
        "Attention",
        [DynamicInput(generate_floats(1, 2, 3, 5, seed=n), "...d") for n in range(3)],
        run_onnx_reference,
        opset=23,
    )


def test_attention_omits_unused_scores_output():
    graph = frontends.import_model(build_node_model("Attention", [QUERY, KEY, VALUE], opset=23, is_causal=1)[0]).graph
    assert [node.op.kind for node in graph.nodes if isinstance(node.op, Attention) or node.op.kind == "mat_mul"] == [
        "attention"
    ]


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding_rotates_part_of_head(interleaved):
    tables = [Initializer(generate_floats(9, 3, seed=seed)) for seed in (0, 1)]
    positions = DynamicInput(np.int64([[0, 1, 2], [8, 4, 4]]), "ab")
    check_node(
        "RotaryEmbedding", [QUERY, *tables, positions], opset=23, interleaved=interleaved, rotary_embedding_dim=6
    )


def test_tensor_scatter_wraps_in_circular_mode():
    operands = [KEY, DynamicInput(generate_floats(2, 2, 3, 8), "m.s"), np.int64([4, 1])]
    check_node("TensorScatter", operands, run_onnx_reference, opset=24, mode="circular")


def test_linear_attention_supports_dynamic_length():
    qkv = [DynamicInput(generate_floats(2, 5, width, seed=seed) / 2, "nt") for seed, width in enumerate((16, 8, 6))]
    decay, rate = (
        DynamicInput(np.abs(generate_floats(2, 5, 2, seed=seed)) * sign, "nt") for seed, sign in enumerate((-1, 1))
    )
    options = {"opset": 27, "outputs": 2, "q_num_heads": 4, "kv_num_heads": 2}
    check_node("LinearAttention", [*qkv, None, decay, rate], run_onnx_reference, **options)


def test_causal_conv_supports_dynamic_length():
    operands = [
        DynamicInput(generate_floats(2, 3, 2), "n.t"),
        Initializer(generate_floats(3, 1, 4)),
        None,
        DynamicInput(generate_floats(2, 3, 3), "n"),
    ]
    check_node("CausalConvWithState", operands, run_onnx_reference, opset=27, outputs=2, activation="silu")


def test_grouped_matmul_supports_dynamic_token_count():
    operands = [
        DynamicInput(generate_floats(3, 4), "m"),
        Initializer(generate_floats(5, 4, 6)),
        DynamicInput(np.int64([[0, 4], [2, 2], [1, 0]]), "m"),
    ]
    check_node("GroupedMatMul", operands, run_onnx_reference, opset=29)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_keys_past_nonpad_length_do_not_reach_output(dtype):
    query, key, value = (
        generate_floats(2, 2, length, 8, seed=seed).astype(dtype) for seed, length in enumerate((2, 6, 6))
    )
    operands = [query, key, value, None, None, None, np.int64([3, 6])]
    model, feeds = build_node_model("Attention", operands, opset=24)
    (expected,) = run_onnx_reference(model, feeds)
    key[0, :, 3:] = value[0, :, 3:] = np.nan
    np.testing.assert_allclose(run_node("Attention", operands, opset=24)[0], expected, atol=5e-3)
