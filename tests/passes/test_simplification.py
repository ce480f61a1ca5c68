"""Matching and non-matching graphs for the canonicalization passes, the concatenation passes and dead-code."""

import numpy as np
import pytest
from passes.support import M, N, build_graph, create_float_constant, create_input, create_weights, verify_optimization

from graphkiln import GraphkilnError
from graphkiln.ir import Iota, Sizes, constant, interpret_graph
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.activations import RELU, Clamp
from graphkiln.ops.arithmetic import cast, maximum, minimum, where
from graphkiln.ops.control import trace_if, trace_loop
from graphkiln.ops.indexing import gather
from graphkiln.ops.views import concat, narrow, reshape, slice_axis, transpose, unsqueeze
from graphkiln.passes import optimize


class TestFoldConstants:
    def test_constant_folding_evaluates_constant_expression(self):
        assert verify_optimization(create_input(3) + (create_weights(3) * 2).apply("exp")).op_kinds == ["add"]

    def test_constant_folding_turns_shape_arithmetic_into_sizes(self):
        x = create_input(N, 3)
        assert verify_optimization(constant(x.shape) * 2 + 1, x).output.op == Sizes((2 * N + 1, 7), (2,))

    def test_constant_folding_does_not_copy_weight_view(self):
        matrix = create_weights(300, 400)
        folded = verify_optimization(transpose(reshape(matrix, (400, 300)), [1, 0])).output
        assert np.shares_memory(folded.op.array, matrix.op.array)

    def test_constant_folding_keeps_dequantization(self):
        assert verify_optimization((cast(constant(np.ones((4, 4), "int8")), "float32") - 3) * 0.1).op_kinds == [
            "cast",
            "sub",
            "mul",
        ]

    def test_constant_folding_keeps_upcast_of_large_weight(self):
        assert verify_optimization(cast(create_weights(300, 400, dtype="float16"), "float32")).op_kinds == ["cast"]

    def test_constant_folding_keeps_large_broadcast(self):
        assert verify_optimization(broadcast_to(create_weights(400), (300, 400))).op_kinds == ["reindex"]
        assert verify_optimization(create_weights(300, 1) + create_weights(400)).op_kinds == ["add"]

    def test_constant_folding_defers_index_error_to_run_time(self):
        graph, _ = optimize(build_graph(gather(create_weights(3), [constant([5])])))
        with pytest.raises(GraphkilnError, match="index 5 is out of range"):
            interpret_graph(graph, [])


class TestMergeDuplicates:
    def test_cse_merges_expressions_with_commuted_operands(self):
        a, b = create_input(3), create_input(3)
        assert verify_optimization((a + b).apply("exp") / (b + a).apply("exp")).op_kinds == ["add", "exp", "div"]

    def test_cse_distinguishes_operand_order_and_signed_zeros(self):
        a, b = create_input(3), create_input(3)
        assert (
            verify_optimization(a - b, b - a, create_float_constant(0.0), create_float_constant(-0.0)).rewrite_counts[
                "merge-duplicates"
            ]
            == 0
        )


class TestSimplifyViews:
    def test_inverse_transposes_and_reshapes_cancel(self):
        permuted = transpose(reshape(create_input(N, 12), (N, 3, 4)), [2, 0, 1])
        assert verify_optimization(reshape(transpose(permuted, [1, 2, 0]), (N, 12))).op_kinds == []

    def test_transposes_across_merged_axes_compose_into_one_view(self):
        heads = transpose(reshape(create_input(N, M, 8), (N, M, 2, 4)), [0, 2, 1, 3])
        assert verify_optimization(
            reshape(transpose(reshape(heads, (2 * N, M, 4)), [0, 2, 1]), (N, 2, 4, M))
        ).op_kinds == ["reindex"]

    def test_non_strided_reshape_is_kept(self):
        assert verify_optimization(reshape(transpose(create_input(2, 3), [1, 0]), (2, 3))).op_kinds == [
            "reindex",
            "reshape",
        ]

    def test_slice_across_row_boundary_is_kept(self):
        assert verify_optimization(narrow(reshape(create_input(2, 3), (6,)), 0, 2, 2)).op_kinds == [
            "reshape",
            "reindex",
        ]

    def test_removed_view_keeps_shape_guard(self):
        graph, _ = optimize(build_graph(reshape(reshape(create_input(N), (2, 3)), (N,))))
        with pytest.raises(GraphkilnError, match="cannot reshape 5 elements"):
            interpret_graph(graph, [np.zeros(5, "float32")])

    @pytest.mark.parametrize(("indices", "kind"), [([4, 2, 0], "reindex"), (-1, "reindex"), ([0, 1, 3], "gather")])
    def test_evenly_spaced_gather_becomes_slice(self, indices, kind):
        assert verify_optimization(gather(create_input(5, 2), [constant(indices)])).op_kinds == [kind]

    def test_iota_gather_becomes_view_only_if_in_bounds(self):
        x = create_input(N, M)
        assert verify_optimization(gather(x, [unsqueeze(Iota(N)(), [1]), Iota(M)()])).op_kinds == []
        assert optimize(build_graph(gather(x, [Iota(M)()])))[0].outputs[0].op.kind == "gather"

    @pytest.mark.parametrize(("start", "op_kinds"), [(3, ["reindex"]), (2, ["concat", "reindex"])])
    def test_slice_of_one_operand_bypasses_concat(self, start, op_kinds):
        assert (
            verify_optimization(narrow(concat([create_input(3), create_input(4)], 0), 0, start, 2)).op_kinds == op_kinds
        )


class TestSimplifyArithmetic:
    @pytest.mark.parametrize(
        "build_expression",
        [
            lambda x: 1 * x / 1 - 0,
            lambda x: x + -0.0,
            lambda x: (-x).apply("neg"),
            lambda x: x * 4 * 0.25,
            lambda x: where(x < 0, x, x),
            lambda x: where(Iota(3)() >= 0, x, 0),
            lambda x: cast(cast(x, "float64"), "float32"),
        ],
    )
    def test_simplification_removes_identity_operations(self, build_expression):
        assert verify_optimization(build_expression(create_input(N, 3))).op_kinds == []

    @pytest.mark.parametrize(
        "build_expression",
        [
            lambda x: x * 0,
            lambda x: x - x,
            lambda x: x / x,
            lambda x: 1 / (x + 0.0),
            lambda x: x.apply("pow", 0.5),
            lambda x: x * 1e30 * 1e30,
            lambda x: x / 1e-42,
            lambda x: maximum(x, np.nan),
            lambda x: cast(cast(x, "float16"), "float32"),
            lambda x: cast(cast(x, "int32"), "float32"),
        ],
    )
    def test_simplification_preserves_special_value_semantics(self, build_expression):
        assert verify_optimization(build_expression(create_input(N, 3))).rewrite_counts["simplify-arithmetic"] == 0

    def test_cast_through_float_keeps_saturation(self):
        assert verify_optimization(cast(cast(create_input(N, dtype="int32"), "float64"), "int8")).op_kinds == [
            "cast",
            "cast",
        ]

    def test_division_becomes_multiplication_unless_rounding_sensitive(self):
        x = create_input(N)
        assert "div" not in verify_optimization((x / 41).apply("exp")).op_kinds
        integers = np.arange(100, dtype="float32")
        assert np.any(np.floor(integers * 41 * np.float32(1 / 41)) != integers)
        floored = verify_optimization((x / 41).apply("floor")).graph
        assert interpret_graph(floored, [integers * 41])[0].tolist() == integers.tolist()

    def test_min_and_max_merge_into_one_clamp(self):
        assert verify_optimization(minimum(maximum(RELU(create_input(N)), -1), 1)).output.op == Clamp(0, 1)


class TestSinkViews:
    def test_mask_is_computed_before_broadcast(self):
        mask = broadcast_to(create_input(N, 1, 1, M, dtype="int64"), (N, 12, M, M))
        optimized = verify_optimization(where(cast(mask, "bool"), create_float_constant(0), -np.inf))
        assert optimized.get_only_node("where").shape == (N, 1, 1, M)

    def test_transposes_cancel_across_arithmetic(self):
        a, b = (transpose(create_input(N, 3, 4), [0, 2, 1]) for _ in range(2))
        assert verify_optimization(transpose(RELU(a + b) - create_weights(3), [0, 2, 1])).op_kinds == [
            "add",
            "clamp",
            "sub",
        ]

    def test_reshapes_cancel_across_arithmetic(self):
        rows = reshape(create_input(N, M, 4), (N * M, 4))
        assert verify_optimization(reshape(RELU(rows + create_weights(4)), (N, M, 4))).op_kinds == ["add", "clamp"]

    def test_view_sinking_skips_non_cancelling_and_shared_expressions(self):
        transposed = transpose(create_input(3, 3), [1, 0])
        assert verify_optimization(transpose(transposed + create_input(3, 3), [1, 0])).rewrite_counts["sink-views"] == 0
        shared = RELU(transposed)
        assert verify_optimization(transpose(shared, [1, 0]), shared).rewrite_counts["sink-views"] == 0


class TestFlattenConcats:
    def test_nested_concats_on_one_axis_are_flattened(self):
        optimized = verify_optimization(
            concat([create_input(2, N), concat([create_input(2, 1), create_input(2, M)], -1)], 1)
        )
        assert (optimized.op_kinds, len(optimized.output.inputs)) == (["concat"], 3)

    def test_concat_flattening_skips_other_axis_and_shared_operand(self):
        inner = concat([create_input(2, 2), create_input(2, 2)], 0)
        assert verify_optimization(concat([inner, create_input(4, 1)], 1)).op_counts["concat"] == 2
        assert verify_optimization(concat([inner, create_input(1, 2)], 0), inner).rewrite_counts["flatten-concats"] == 0


def concat_slices(x, *slices, axis=-1):
    return concat([slice_axis(x, axis, s.start, s.stop, s.step or 1) for s in slices], axis)


class TestSliceConcat:
    @pytest.mark.parametrize(
        ("size", "slices", "op_kinds"),
        [
            (6, np.s_[0:2, 2:4, 4:], []),
            (6, np.s_[0:-2, 4:6], []),
            (6, np.s_[1:3, -3:5], ["reindex"]),
            (6, np.s_[0:4, 4:2], ["reindex"]),
            (6, np.s_[-2:0, 0:3], ["reindex"]),
            (9, np.s_[0:3:2, 4::2], ["reindex"]),
            (6, np.s_[:2:-1, 2::-1], ["reindex"]),
            (6, np.s_[1:2, 4:5], ["reindex"]),
            (6, (np.s_[:],), []),
            (N, np.s_[:4, 4:], []),
            (N, np.s_[:-2, -2:], ["reindex"]),
        ],
    )
    def test_slice_concat_merges_adjacent_slices(self, size, slices, op_kinds):
        optimized = verify_optimization(concat_slices(create_input(2, size), *slices))
        assert optimized.op_kinds == op_kinds
        assert optimized.rewrite_counts["slice-concat"] == 1

    @pytest.mark.parametrize(
        ("size", "slices"),
        [(6, np.s_[0:2, 3:5]), (6, np.s_[0:3, 2:5]), (6, np.s_[3:, :3]), (9, np.s_[0:3:2, 3::2]), (N, np.s_[:-2, 4:])],
    )
    def test_slice_concat_skips_gaps_overlaps_and_unprovable_adjacency(self, size, slices):
        assert verify_optimization(concat_slices(create_input(2, size), *slices)).rewrite_counts["slice-concat"] == 0

    def test_slice_concat_merges_each_adjacent_sequence(self):
        x, y = create_input(8), create_input(8)
        operands = [narrow(source, 0, start, 2) for source, start in ((x, 0), (x, 2), (y, 4), (x, 4), (x, 6))]
        assert [operand.shape for operand in verify_optimization(concat(operands, 0)).output.inputs] == [
            (4,),
            (2,),
            (4,),
        ]

    def test_slice_concat_skips_slices_that_differ_on_other_axis(self):
        x = create_input(4, 4)
        diagonal_blocks = [narrow(narrow(x, 0, start, 2), 1, start, 2) for start in (0, 2)]
        assert verify_optimization(concat(diagonal_blocks, 1)).rewrite_counts["slice-concat"] == 0
        assert (
            verify_optimization(concat([narrow(x, 0, 0, 2), narrow(x, 0, 2, 2)], 1)).rewrite_counts["slice-concat"] == 0
        )


class TestDeadCode:
    def test_dead_code_removes_unused_branch_result_and_its_operands(self):
        x = create_input(N)
        exponential = x.apply("exp")
        _, used_result = trace_if(
            create_input(dtype="bool"), lambda guards: [exponential, -x], lambda guards: [-exponential, x]
        )
        assert verify_optimization(used_result).op_kinds == ["if", "result"]

    def test_dead_code_keeps_loop_state(self):
        x = create_input(N)
        first, _ = trace_loop(3, True, [x, x], lambda guards, step, state: (True, [state[1], state[0] + x], []))
        assert verify_optimization(first).rewrite_counts["dead-code"] == 0


def test_growing_concat_reuses_previous_concat():
    operands = [create_input(N, width) for width in (1, 2, 3, 4)]
    optimized = verify_optimization(
        *(concat(operands[:count], 1) for count in (2, 3, 4)), concat([*operands[:2]] * 2, 1)
    )
    assert [len(node.inputs) for node in optimized.graph.outputs] == [2, 2, 2, 4]
