"""Horizontal fusion of float matmuls (merge-matmuls)."""

import numpy as np
from passes.support import N, create_float_constant, create_input, create_weights, verify_optimization

from graphkiln.ir import Elementwise, MatMul, constant
from graphkiln.ops.activations import Silu
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.linear import matmul


def test_matmuls_with_shared_input_fuse_into_one():
    x = create_input(N, 4)
    query, key, value = (matmul(x, create_weights(4, width)) for width in (6, 2, 3))
    optimized = verify_optimization(query + create_weights(6), key, create_weights(3) + value)
    assert optimized.op_kinds == ["mat_mul", "add", "reindex", "reindex", "reindex"]


def test_gated_matmul_pair_is_not_fused():
    x = create_input(N, 4)
    gate, up = (matmul(x, create_weights(4, 6, seed=seed)) for seed in range(2))
    assert verify_optimization(Silu()(gate) * up).rewrite_counts["merge-matmuls"] == 0


def test_matmuls_with_run_time_or_quantized_weights_are_not_fused():
    x, quantized = create_input(N, 4), cast(constant(np.ones((4, 6), "int8")), "float32") * 0.1
    assert (
        verify_optimization(*(matmul(x, w) for w in (create_weights(4, 6), create_input(4, 6), quantized))).op_counts[
            "mat_mul"
        ]
        == 3
    )


def test_equal_one_element_weights_are_concatenated():
    x = create_input(N, 1)
    outputs = [matmul(x, create_float_constant([[2]])) + create_float_constant([bias]) for bias in (1, 3)]
    optimized = verify_optimization(*outputs, disable=["merge-duplicates"])
    assert optimized.get_only_node("mat_mul").inputs[1].shape == (1, 2)


def test_fused_nodes_keep_origins_of_all_members():
    x = create_input(N, 4)
    outputs = []
    for name, width in (("query", 6), ("key", 2)):
        product = MatMul()(x, create_weights(4, width), origins=(name,))
        outputs.append(Elementwise("add")(product, create_weights(width), origins=(f"{name}_bias",)))
    optimized = verify_optimization(*outputs)
    assert optimized.get_only_node("mat_mul").origins == ("query", "key")
    assert {"query_bias", "key_bias"} <= set(optimized.get_only_node("add").origins)
