"""Fusion of activations, norms, softmax, rotary embedding and attention, as several exporters decompose them."""

import math

import numpy as np
import pytest
from passes.support import M, N, create_float_constant, create_input, create_weights, verify_optimization

from graphkiln.ir import Iota, interpret_graph
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.activations import RELU6, Clamp, Gelu, HardSwish, Silu
from graphkiln.ops.arithmetic import cast, is_nan, softplus, where
from graphkiln.ops.linear import matmul
from graphkiln.ops.normalization import LayerNorm, RmsNorm, Softmax
from graphkiln.ops.reductions import mean, reduce
from graphkiln.ops.rotary import Rotary
from graphkiln.ops.views import concat, move_axis, narrow, reshape, stack, transpose, unsqueeze

GELU_SLOPE = math.sqrt(2 / math.pi)
EPSILON = 2**-10


def erf(x):
    return x.apply("erf")


def sqrt(x):
    return x.apply("sqrt")


class TestActivations:
    @pytest.mark.parametrize(
        ("decompose", "activation"),
        [
            (lambda x: x * (erf(x / 1.4142135) + 1) * 0.5, Gelu()),
            (lambda x: (0.5 * x) * (1 + erf(0.70710678 * x)), Gelu()),
            (lambda x: (erf(x * 0.70710678) * 0.5 + 0.5) * x, Gelu()),
            (lambda x: 0.5 * x * (1 + (GELU_SLOPE * (x + 0.044715 * x.apply("pow", 3))).apply("tanh")), Gelu(True)),
            (lambda x: x * (1 + (x * GELU_SLOPE * (1 + 0.044715 * x * x)).apply("tanh")) / 2, Gelu(True)),
            (lambda x: 0.5 * x * (1 - erf(-x * 0.70710678)), Gelu()),
            (lambda x: x.apply("sigmoid") * x, Silu()),
            (lambda x: x / (1 + (-x).apply("exp")), Silu()),
            (lambda x: x * RELU6(x + 3) / 6, HardSwish()),
            (lambda x: Clamp(0, 1)(x * 0.1666667 + 0.5) * x, HardSwish()),
        ],
    )
    def test_activation_is_fused_from_each_decomposition(self, decompose, activation):
        x = create_input(N, 5)
        result = verify_optimization(decompose(x)).output
        assert (result.op, result.inputs) == (activation, (x,))

    def test_activation_is_fused_among_other_factors(self):
        x = create_input(N, 5)
        assert verify_optimization(x * create_input(N, 5) * x.apply("sigmoid")).op_kinds == ["silu", "mul"]

    @pytest.mark.parametrize(
        "near_miss",
        [
            lambda x: x * (erf(x / 1.41) + 1) * 0.5,
            lambda x: x * (erf(x / 1.4142135) - 1) * 0.5,
            lambda x: x * (x * 1.702).apply("sigmoid"),
            lambda x: x * create_input(N, 5).apply("sigmoid"),
            lambda x: x * Clamp(0, 1)(x * 0.2 + 0.5),
            lambda x: x * Clamp(0)(x + 3) / 6,
        ],
    )
    def test_activation_fusion_skips_near_miss(self, near_miss):
        assert verify_optimization(near_miss(create_input(N, 5))).rewrite_counts["recognize-activations"] == 0


def build_layer_norm(x, mean_axes, variance_axes):
    centered = x - mean(x, mean_axes)
    return centered / sqrt(mean(centered.apply("pow", 2), variance_axes) + EPSILON)


class TestNorms:
    @pytest.mark.parametrize("width", [6, M])
    def test_layer_norm_is_fused(self, width):
        assert verify_optimization(build_layer_norm(create_input(N, width), [-1], [1])).output.op == LayerNorm(
            (1,), EPSILON
        )

    def test_tensorflow_distributed_layer_norm_is_fused(self):
        x = create_input(N, 6)
        average = mean(x, [-1])
        factor = 1 / sqrt(mean((x - average) * (x - average), [-1]) + EPSILON) * create_weights(6)
        assert verify_optimization(x * factor + (create_weights(6, seed=1) - average * factor)).op_kinds == [
            "layer_norm",
            "scale",
        ]

    def test_group_norm_is_fused(self):
        x = create_input(N, 6, M)
        grouped = reshape(build_layer_norm(reshape(x, (N, 2, 3, M)), [2, 3], [-2, -1]), x.shape)
        assert verify_optimization(grouped * create_weights(6, 1)).op_kinds == ["group_norm", "scale"]

    @pytest.mark.parametrize(
        ("grouped", "axes", "norm"),
        [((2, -1), (2,), "group"), ((1, -1), (2,), "group"), ((4, -1), (2,), "layer"), ((2, 3, -1), (3,), "layer")],
    )
    def test_group_norm_requires_whole_channels(self, grouped, axes, norm):
        x = create_input(2, 6, 4, 6)
        normalized = LayerNorm(axes, EPSILON)(reshape(x, (2, *grouped))) + create_float_constant(
            np.zeros((grouped[0], 1))[:1]
        )
        assert f"{norm}_norm" in verify_optimization(reshape(normalized, x.shape)).op_kinds

    @pytest.mark.parametrize(
        "decompose",
        [
            lambda x, square: x * (1 / sqrt(square)) * create_weights(6),
            lambda x, square: x * create_weights(6) / sqrt(square),
            lambda x, square: create_weights(6) * square.apply("pow", -0.5) * x,
        ],
    )
    def test_rms_norm_is_fused(self, decompose):
        x = create_input(N, 6)
        optimized = verify_optimization(decompose(x, unsqueeze(mean(x * x, [1], keepdims=False), [1]) + EPSILON))
        assert (optimized.op_kinds, optimized.get_only_node("rms_norm").op) == (
            ["rms_norm", "scale"],
            RmsNorm((1,), EPSILON),
        )

    def test_layer_norm_requires_equal_mean_and_variance_axes(self):
        assert "layer_norm" not in verify_optimization(build_layer_norm(create_input(4, 4), [0], [1])).op_kinds

    @pytest.mark.parametrize(
        "near_miss",
        [
            lambda x: x / (sqrt(mean(x * x, [1])) + EPSILON),
            lambda x: x / sqrt(reduce(x * x, "add", [1]) / 3 + EPSILON),
            lambda x: (
                x / sqrt(mean(x * x, [1], keepdims=False) + EPSILON)
            ),  # the row statistics broadcast along columns
            lambda x: x * sqrt(mean(x * x, [1]) + EPSILON),
        ],
    )
    def test_norm_fusion_skips_near_miss(self, near_miss):
        assert verify_optimization(near_miss(create_input(4, 4))).rewrite_counts["recognize-norms"] == 0


class TestSoftmax:
    def test_softmax_is_fused(self):
        x = create_input(N, M)
        exponentials = (x - reduce(x, "max", [0])).apply("exp")
        assert verify_optimization(exponentials / reduce(exponentials, "add", [0])).output.op == Softmax(0)

    @pytest.mark.parametrize("shifted", [lambda x: x, lambda x: x - reduce(x, "max", [1])])
    def test_softmax_fusion_requires_maximum_on_same_axis(self, shifted):
        exponentials = shifted(create_input(4, 4)).apply("exp")
        assert (
            verify_optimization(exponentials / reduce(exponentials, "add", [0])).rewrite_counts["recognize-softmax"]
            == 0
        )


def split_heads(x, count):
    batch, rows, width = x.shape
    return transpose(reshape(x, (batch, rows, count, width // count)), [0, 2, 1, 3])


class TestRotary:
    x = split_heads(create_input(2, N, 8), 2)
    cos, sin = create_input(N, 4), create_input(N, 4)
    low, high, even, odd = narrow(x, -1, 0, 2), narrow(x, -1, 2, 2), narrow(x, -1, 0, 2, 2), narrow(x, -1, 1, 2, 2)

    def test_rotary_with_split_halves_is_fused(self):
        assert (
            verify_optimization(self.x * self.cos + concat([-self.high, self.low], -1) * self.sin).output.op == Rotary()
        )

    def test_interleaved_rotary_is_fused(self):
        rotated = reshape(stack([-self.odd, self.even], -1), self.x.shape)
        assert verify_optimization(self.sin * rotated + self.cos * self.x).output.op == Rotary(interleaved=True)

    def test_rotary_with_separately_rotated_halves_is_fused(self):
        cos, sin = create_input(N, 2), create_input(N, 2)
        halves = [cos * self.low - sin * self.high, sin * self.low + cos * self.high]
        assert verify_optimization(concat(halves, -1)).output.op == Rotary()

    def test_rotary_as_complex_multiplication_is_fused(self):
        cos, sin = create_input(N, 2), create_input(N, 2)
        parts = [cos * self.even - sin * self.odd, sin * self.even + cos * self.odd]
        assert verify_optimization(reshape(stack(parts, -1), self.x.shape)).output.op == Rotary(interleaved=True)
        assert verify_optimization(stack(parts, -2)).rewrite_counts["recognize-rotary"] == 0

    @pytest.mark.parametrize("halves", [[-low, high], [high, -low], [-odd, even]])
    def test_rotary_fusion_skips_near_miss(self, halves):
        assert (
            verify_optimization(self.x * self.cos + concat(halves, -1) * self.sin).rewrite_counts["recognize-rotary"]
            == 0
        )


def compute_scores(query, key):
    return matmul(query, move_axis(key, -1, -2))


def apply_attention(scores, value):
    return matmul(Softmax(scores.rank - 1)(scores), value)


class TestAttention:
    query, key, value = create_input(2, 4, N, 3), create_input(2, 4, M, 3), create_input(2, 4, M, 5)

    def test_attention_merges_scales_of_query_key_and_scores(self):
        optimized = verify_optimization(apply_attention(compute_scores(self.query * 0.5, self.key / 4) * 3, self.value))
        assert (optimized.op_kinds, optimized.output.op.scale) == (["attention"], 0.375)

    def test_attention_merges_biases_without_broadcasting(self):
        padding = broadcast_to(create_input(2, 1, 1, M), (2, 4, N, M))
        optimized = verify_optimization(
            apply_attention(create_input(M) + (compute_scores(self.query, self.key) + padding) / 2, self.value)
        )
        assert optimized.get_only_node("attention").inputs[3].shape == (2, 1, 1, M)

    def test_attention_fuses_nan_guard_for_fully_masked_rows(self):
        probabilities = Softmax(3)(
            compute_scores(self.query, self.key)
            + where(create_input(N, M, dtype="bool"), create_float_constant(0), -np.inf)
        )
        assert verify_optimization(
            matmul(where(is_nan(probabilities), 0, probabilities), self.value)
        ).output.op.zero_nan_rows

    @pytest.mark.parametrize("fill", [-np.inf, -1e4])
    def test_boolean_mask_excludes_nan_key(self, fill):
        query, key, value, is_masked = (
            create_input(1, 1),
            create_input(2, 1),
            create_input(2, 1),
            create_input(2, dtype="bool"),
        )
        optimized = verify_optimization(apply_attention(where(is_masked, fill, compute_scores(query, key)), value))
        arrays = [np.float32([[1]]), np.float32([[2], [np.nan]]), np.float32([[5], [7]]), np.array([False, True])]
        assert (optimized.output.op.kind, interpret_graph(optimized.graph, arrays)[0]) == ("attention", 5)

    def test_attention_is_fused_with_heads_in_batch_axis(self):
        query, key, value = (reshape(x, (8, *x.shape[2:])) for x in (self.query, self.key, self.value))
        biased = reshape(compute_scores(query, key), (2, 4, N, M)) + create_input(2, 1, N, M)
        optimized = verify_optimization(reshape(apply_attention(reshape(biased, (8, N, M)), value), (2, 4, N, 5)))
        assert optimized.op_kinds == ["attention"]

    def test_attention_is_fused_with_transposed_scores(self):
        query, key = (reshape(x, (8, *x.shape[2:])) for x in (self.query, self.key))
        scores = transpose(reshape(compute_scores(key, query) + create_input(M, 1), (2, 4, M, N)), [0, 1, 3, 2])
        assert verify_optimization(apply_attention(scores, self.value)).output.inputs[:3] == (
            self.query,
            self.key,
            self.value,
        )

    def test_attention_is_fused_with_sequence_axis_last(self):
        probabilities = Softmax(3)(compute_scores(self.query, self.key))
        optimized = verify_optimization(matmul(create_input(2, 4, 5, M), move_axis(probabilities, -1, -2)))
        assert optimized.op_kinds == ["reindex", "attention", "reindex"]

    @pytest.mark.parametrize(("axis", "is_fused"), [(3, True), (2, False)])
    def test_attention_is_fused_with_explicit_max_subtraction(self, axis, is_fused):
        scores = compute_scores(self.query, self.key)
        assert (
            verify_optimization(apply_attention(scores - reduce(scores, "max", [axis]), self.value)).op_kinds
            == ["attention"]
        ) == is_fused

    def test_attention_is_fused_with_float32_softmax(self):
        query, key, value = (create_input(N, 3, dtype="float16") for _ in range(3))
        probabilities = cast(Softmax(1)(cast(compute_scores(query, key), "float32")), "float16")
        assert verify_optimization(matmul(probabilities, value)).op_kinds == ["attention"]

    def test_grouped_queries_share_kv_cache_in_every_layer(self):
        def build_repeated_cache():
            cache = concat([create_input(2, 2, M, 3), create_input(2, 2, N, 3)], 2)
            return reshape(broadcast_to(unsqueeze(cache, [2]), (2, 2, 2, M + N, 3)), (2, 4, M + N, 3))

        causal = where(Iota(M + N)() <= unsqueeze(Iota(N)() + M, [1]), create_float_constant(0), -np.inf)
        x = self.query
        for _ in range(2):
            x = apply_attention(compute_scores(x, build_repeated_cache()) + causal, build_repeated_cache())
        layers = [node for node in verify_optimization(x).graph.nodes if node.op.kind == "attention"]
        leading = [[operand.shape[:3] for operand in layer.inputs] for layer in layers]
        assert leading == [[(2, 2, 2), (2, 2, 1), (2, 2, 1), (1, 1, 1)]] * 2

    @pytest.mark.parametrize("is_transposed", [False, True])
    def test_matmul_broadcasts_repeated_matrices_implicitly(self, is_transposed):
        repeated = reshape(broadcast_to(create_input(2, 1, 3, 3), (2, N, 3, 3)), (2 * N, 3, 3))
        optimized = verify_optimization(
            matmul(
                reshape(create_input(2, N, M, 3), (2 * N, M, 3)),
                move_axis(repeated, -1, -2) if is_transposed else repeated,
            )
        )
        assert optimized.get_only_node("mat_mul").inputs[1].shape == (2, 1, 3, 3)

    @pytest.mark.parametrize(("first", "operand_count"), [(0, 3), (1, 4)])
    def test_mask_is_removed_only_if_provably_zero(self, first, operand_count):
        mask = where(Iota(M)() >= first, create_float_constant(0), -np.inf)
        assert (
            len(
                verify_optimization(
                    apply_attention(compute_scores(self.query, self.key) + mask, self.value)
                ).output.inputs
            )
            == operand_count
        )

    def test_attention_fusion_skips_shared_weights_and_near_misses(self):
        scores = compute_scores(self.query, self.key)
        probabilities = Softmax(3)(scores)
        assert "attention" not in verify_optimization(matmul(probabilities, self.value), probabilities).op_kinds
        assert "attention" not in verify_optimization(matmul(Softmax(2)(scores), self.value)).op_kinds
        assert "attention" not in verify_optimization(apply_attention(scores.apply("erf"), self.value)).op_kinds


def test_encoder_layer_reduces_to_seven_main_operations():
    def apply_dense(x, width, seed):
        return matmul(x, create_weights(x.shape[-1], width, seed=seed)) + create_weights(width, seed=seed)

    x = create_input(N, M, 8)
    query, key, value = (split_heads(apply_dense(x, 8, seed), 2) for seed in range(3))
    mixed = apply_attention(compute_scores(query, key) / 2 + create_input(N, 1, 1, M), value)
    x = build_layer_norm(x + apply_dense(reshape(transpose(mixed, [0, 2, 1, 3]), x.shape), 8, 3), [-1], [-1])
    hidden = apply_dense(x, 16, 4)
    x = build_layer_norm(x + apply_dense(hidden * (erf(hidden / math.sqrt(2)) + 1) * 0.5, 8, 5), [-1], [-1])
    main_kinds = [kind for kind in verify_optimization(x).op_kinds if kind not in ("add", "gelu", "reindex", "reshape")]
    assert main_kinds == ["mat_mul", "attention", "mat_mul", "layer_norm", "mat_mul", "mat_mul", "layer_norm"]


def test_mish_uses_one_exponential_and_is_accurate_in_tails():
    x = create_input(N)
    optimized = verify_optimization(x * softplus(x).apply("tanh"))
    assert [kind for kind in optimized.op_kinds if kind in ("exp", "log1p", "tanh")] == ["exp"]
    points = np.float32([-80, -20, -1e-3, 0, 3, 19, 50, 1e30, np.inf, np.nan])
    with np.errstate(invalid="ignore"):
        expected = points * np.tanh(np.logaddexp(0, points.astype(float)))
    np.testing.assert_allclose(interpret_graph(optimized.graph, [points])[0], expected, 1e-6)


def test_attention_is_fused_around_flattened_softmax():
    scores = matmul(create_input(2, N, 3), create_input(2, 3, M))
    flat = Softmax(1)(reshape(scores, (2 * N, M)))
    assert "attention" in verify_optimization(matmul(reshape(flat, scores.shape), create_input(2, M, 3))).op_kinds


@pytest.mark.parametrize(
    ("transform_scores", "is_fused"),
    [
        (lambda scores, mask: Clamp(-1e4)(scores + mask), True),
        (lambda scores, mask: scores * mask - 1e4 * (1 - mask), True),
        (lambda scores, mask: (scores / 5).apply("tanh") * 5 + mask, True),
        (lambda scores, mask: Clamp(-1)(scores) + mask, False),
        (lambda scores, mask: (scores + mask).apply("tanh"), False),
        (lambda scores, mask: (scores + 1) * mask, False),
    ],
)
def test_attention_fuses_clamp_mask_and_softcap_only_in_supported_order(transform_scores, is_fused):
    scores = transform_scores(matmul(create_input(2, N, 3), create_input(2, 3, M)), create_input(N, M))
    assert ("attention" in verify_optimization(matmul(Softmax(2)(scores), create_input(2, M, 3))).op_kinds) == is_fused
