"""The scale operation, and the passes that fold arithmetic into scales and weights."""

import numpy as np
import pytest
from passes.support import N, build_graph, create_float_constant, create_input, create_weights, verify_optimization

from graphkiln import GraphkilnError
from graphkiln.ir import interpret_graph
from graphkiln.ops.activations import RELU, RELU6, Clamp
from graphkiln.ops.arithmetic import cast, minimum
from graphkiln.ops.linear import conv, matmul
from graphkiln.ops.scale import Scale, scale
from graphkiln.ops.views import pad


def apply_batch_norm(x):
    mean, factor, offset = (create_weights(x.shape[1], 1, 1, seed=seed) for seed in range(3))
    return (x - mean) * factor + offset


class TestScale:
    @pytest.mark.parametrize(
        ("axis", "parameter_shape"), [(0, (2,)), (1, (3, 4)), (-2, (3,)), (-1, (4,)), (0, (2, 3, 4))]
    )
    def test_scale_broadcasts_parameters_from_axis(self, axis, parameter_shape):
        graph = build_graph(
            scale(create_input(2, 3, 4), create_input(*parameter_shape), create_input(*parameter_shape), axis, RELU6)
        )
        x, factor, offset = (create_weights(*x.shape, seed=n).op.array * 3 for n, x in enumerate(graph.inputs))
        shape = (*parameter_shape, *[1] * (3 - axis % 3 - len(parameter_shape)))
        expected = np.clip(x * factor.reshape(shape) + offset.reshape(shape), 0, 6)
        np.testing.assert_array_equal(interpret_graph(graph, [x, factor, offset])[0], expected)

    @pytest.mark.parametrize(("axis", "parameter_shape"), [(1, (4,)), (2, (4, 1)), (3, (4,))])
    def test_scale_rejects_incompatible_factor_shape(self, axis, parameter_shape):
        with pytest.raises(GraphkilnError):
            scale(create_input(2, 3, 4), create_input(*parameter_shape), axis=axis)


class TestFormScale:
    @pytest.mark.parametrize("parameter", [create_weights, create_input])
    def test_scale_is_formed_from_constant_and_run_time_parameters(self, parameter):
        optimized = verify_optimization(parameter(3, 4, 1) + parameter(3, 4, 1) * create_input(N, 3, 4, 5))
        assert (optimized.output.op, [x.shape for x in optimized.output.inputs[1:]]) == (Scale(1), [(3, 4), (3, 4)])

    def test_scale_is_formed_from_batch_norm(self):
        assert verify_optimization(apply_batch_norm(create_input(N, 3, 4, 4))).op_kinds == ["scale"]

    def test_consecutive_scales_merge(self):
        assert verify_optimization(
            (create_input(N, 3) * create_weights(3) + 1) * create_weights(3, seed=1) - create_weights(3)
        ).op_kinds == ["scale"]

    def test_residual_is_not_fused_as_offset(self):
        assert verify_optimization(create_input(N, 3) * create_weights(3) + create_input(N, 3)).op_kinds == [
            "scale",
            "add",
        ]

    def test_factor_that_broadcasts_operand_forms_no_scale(self):
        assert verify_optimization(create_input(N, 1) * create_weights(3)).op_kinds == ["mul"]

    @pytest.mark.parametrize("second", [[1, np.inf], [0, 1], [1e38, 1e38]])
    def test_scales_with_zero_or_extreme_factor_do_not_merge(self, second):
        assert (
            verify_optimization(
                (create_input(N, 2) * create_float_constant([8, 9]) + 1) * create_float_constant(second)
            ).op_counts["scale"]
            == 2
        )

    def test_scales_do_not_merge_across_activation_or_output(self):
        first = create_input(N, 3) * create_weights(3) + 1
        assert verify_optimization(RELU(first) * create_weights(3)).op_counts["scale"] == 2
        assert verify_optimization(first * create_weights(3), first).op_counts["scale"] == 2

    def test_large_mean_is_subtracted_before_scaling(self):
        graph = verify_optimization((create_input(1) - 1e8) * 3).graph
        assert interpret_graph(graph, [np.float32([1e8 + 8])])[0] == 24

    def test_zero_point_is_subtracted_before_scaling(self):
        assert verify_optimization((cast(create_input(N, dtype="uint8"), "float32") - 7) * 0.1).op_kinds == [
            "cast",
            "sub",
            "scale",
        ]


class TestScaleActivation:
    @pytest.mark.parametrize(
        ("first", "second", "expected"),
        [
            (None, RELU, RELU),
            (None, Clamp(-1, 2), Clamp(-1, 2)),
            (RELU, RELU6, RELU6),
            (RELU6, RELU, RELU6),
            (RELU, Clamp(-1, 1), Clamp(0, 1)),
            (RELU, Clamp(None, -1), Clamp(-1, -1)),
        ],
    )
    def test_activation_composes_with_existing_scale_activation(self, first, second, expected):
        optimized = verify_optimization(
            second(scale(create_input(N, 3), create_weights(3), create_weights(3, seed=1), activation=first))
        )
        assert (optimized.op_kinds, optimized.output.op.activation, optimized.rewrite_counts["scale-activation"]) == (
            ["scale"],
            expected,
            1,
        )

    def test_activation_fusion_skips_scale_with_other_use(self):
        scaled = create_input(N, 3) * create_weights(3) + 1
        assert verify_optimization(RELU(scaled), scaled).rewrite_counts["scale-activation"] == 0
        assert verify_optimization(RELU(scaled) + scaled).rewrite_counts["scale-activation"] == 0

    def test_activation_fusion_skips_run_time_bound(self):
        assert (
            verify_optimization(minimum(create_input(N, 3) * create_weights(3), create_input())).rewrite_counts[
                "scale-activation"
            ]
            == 0
        )


class TestFoldIntoWeights:
    def test_padding_bias_and_batch_norm_fold_into_conv_and_one_add(self):
        padded = pad(create_input(N, 4, 5, 5), [1, 0], [2, 1])
        optimized = verify_optimization(
            apply_batch_norm(conv(padded, create_weights(6, 2, 3, 3), create_weights(6), before=[0, 1], groups=2))
        )
        assert (optimized.op_kinds, optimized.get_only_node("conv").op.before) == (["conv", "add"], (1, 1))

    @pytest.mark.parametrize(("amount", "fill"), [(1, 1.0), (-1, 0.0)])
    def test_nonzero_or_negative_padding_is_not_folded(self, amount, fill):
        padded = pad(create_input(N, 2, 5), [amount], [0], fill)
        assert verify_optimization(conv(padded, create_weights(2, 2, 3), before=[1])).op_kinds == ["pad", "conv"]

    @pytest.mark.parametrize("factor", [create_weights(3), create_float_constant([[1], [np.inf], [2]])])
    def test_spatial_or_infinite_factor_is_not_folded(self, factor):
        assert verify_optimization(conv(create_input(N, 2, 3), create_weights(3, 2, 1)) * factor).op_kinds == [
            "conv",
            "scale",
        ]

    def test_conv_with_other_user_is_not_duplicated(self):
        unscaled = conv(create_input(N, 2, 3, 3), create_weights(3, 2, 1, 1))
        assert verify_optimization(apply_batch_norm(unscaled), unscaled).op_counts["conv"] == 1

    def test_only_small_matrix_is_rescaled(self):
        assert verify_optimization(matmul(create_input(N, 4), create_weights(4, 5)) * create_weights(5)).op_kinds == [
            "mat_mul"
        ]
        large = create_weights(200, 200)
        assert (
            verify_optimization(matmul(create_input(N, 200), large) * create_weights(200))
            .get_only_node("mat_mul")
            .inputs[1]
            is large
        )

    def test_factor_before_floor_is_not_folded(self):
        sums = matmul(create_input(N, 4), create_float_constant(np.ones((4, 2))))
        assert verify_optimization((sums * 0.1).apply("floor")).rewrite_counts["fold-into-weights"] == 0

    def test_zero_bias_is_removed(self):
        assert verify_optimization(
            matmul(create_input(N, 4), create_weights(4, 5)) + create_float_constant(np.zeros(5))
        ).op_kinds == ["mat_mul"]
