"""The pattern rewriter and the pass manager."""

import gc
import logging

import numpy as np
import pytest
from passes.support import build_graph, create_input, create_weights, verify_optimization

from graphkiln import GraphkilnError
from graphkiln.ir import MatMul, interpret_graph
from graphkiln.ir.value import assign_origins
from graphkiln.ops.activations import RELU
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.control import trace_if
from graphkiln.ops.views import transpose
from graphkiln.passes import PASSES, optimize
from graphkiln.rewrite import Pass, apply_rules, capture, match, rule, run_passes, single_use

x, y = capture("x"), capture("y")


@rule(x + -y, "subtract")
def convert_add_to_sub(x, y):
    return x - y


@rule(match("abs", single_use(-x)))
def remove_negation(x):
    return x.apply("abs")


def list_op_kinds(graph):
    return [node.op.kind for node in graph.nodes[len(graph.inputs) :]]


@pytest.mark.parametrize("build_sum", [lambda a, b: a + -b, lambda a, b: -b + a])
def test_commutative_operands_match_in_both_orders(build_sum):
    graph, counts = apply_rules(build_graph(build_sum(create_input(2), create_input(2))), [convert_add_to_sub])
    assert (list_op_kinds(graph), counts[convert_add_to_sub]) == (["sub"], 1)
    assert interpret_graph(graph, [np.float32([5, 1]), np.float32([2, 2])])[0].tolist() == [3, -1]


def test_repeated_capture_name_matches_one_value():
    doubling_rule = rule(x + x)(lambda x: x * 2)
    a, b = create_input(2), create_input(2)
    assert list_op_kinds(apply_rules(build_graph(a + a, a + b), [doubling_rule])[0]) == ["constant", "mul", "add"]


def test_scalar_pattern_matches_only_equal_constant():
    doubling_rule = rule(x * 2)(lambda x: x + x)
    a = create_input(2)
    assert apply_rules(build_graph(2 * a, a * 3), [doubling_rule])[1][doubling_rule] == 1


def test_rejected_match_is_retried_with_swapped_operands():
    division_rule = rule(x * y)(lambda x, y: None if y.op.kind != "exp" else x / y.inputs[0].apply("neg").apply("exp"))
    assert "div" in list_op_kinds(
        apply_rules(build_graph(create_input(2).apply("exp") * create_input(2)), [division_rule])[0]
    )


def test_graph_output_counts_as_use():
    negated = -create_input(2)
    assert apply_rules(build_graph(negated.apply("abs")), [remove_negation])[1][remove_negation] == 1
    assert not apply_rules(build_graph(negated.apply("abs"), negated), [remove_negation])[1]


def test_use_counts_reflect_earlier_rewrites_in_traversal():
    negated = -create_input(2)
    graph, _ = apply_rules(
        build_graph(create_input(2) + negated, negated.apply("abs")), [convert_add_to_sub, remove_negation]
    )
    assert list_op_kinds(graph) == ["sub", "abs"]


def test_new_nodes_are_rewritten_recursively():
    assert list_op_kinds(
        apply_rules(build_graph((-create_input(2)).apply("neg").apply("abs")), [remove_negation])[0]
    ) == ["abs"]


def test_rules_apply_inside_subgraphs():
    a, b = create_input(2), create_input(2)
    (result,) = trace_if(create_input(dtype="bool"), lambda guards: [a + -b], lambda guards: [b + -a])
    assert verify_optimization(result, rules=[convert_add_to_sub]).rewrite_counts["subtract"] == 2


def test_replacement_inherits_origins():
    result = create_input(2) + -create_input(2)
    assign_origins([result], ("difference",), -1)
    assert apply_rules(build_graph(result), [convert_add_to_sub])[0].outputs[0].origins == ("difference",)


def test_long_chain_does_not_overflow_stack():
    value = create_input(2, 2)
    for _ in range(3000):
        value = transpose(value, [1, 0]) * 1
    assert not list_op_kinds(optimize(build_graph(value))[0])


@pytest.mark.parametrize(
    ("invalid_rule", "message"),
    [
        (rule(-x, "endless")(lambda x: -(x * 3)), "'endless' does not terminate"),
        (rule(-x, "retyping")(lambda x: cast(x, "int8")), "'retyping' must keep the dtype"),
        (rule(-x, "form-scale")(lambda x: None), "built-in"),
        (print, "rules must contain functions decorated"),
    ],
)
def test_invalid_rule_raises_error(invalid_rule, message):
    with pytest.raises(GraphkilnError, match=message):
        optimize(build_graph(-create_input(2)), rules=[invalid_rule])


def test_invalid_pattern_raises_error():
    with pytest.raises(GraphkilnError, match="parameter 'y'"):
        rule(-x)(lambda y: y)
    with pytest.raises(GraphkilnError, match="unknown scalar operation kind='Add'"):
        match("Add")


def test_optimize_counts_and_observes_passes_in_order():
    observed_names = []
    _, counts = optimize(
        build_graph(MatMul()(create_input(2, 3), create_weights(3, 2))),
        observe=lambda name, graph: observed_names.append(name),
    )
    assert observed_names == list(counts) == [x.name for x in PASSES]
    assert not any(counts.values())


def test_disable_skips_builtin_passes_and_user_rules():
    result = RELU((create_input(2, 3) + -create_input(2, 3)) * create_weights(3))
    optimized = verify_optimization(result, rules=[convert_add_to_sub], disable=["subtract", "scale-activation"])
    assert optimized.op_kinds == ["neg", "add", "scale", "clamp"]
    with pytest.raises(GraphkilnError, match="no pass 'scale-activations'"):
        optimize(build_graph(result), disable=["scale-activations"])


def test_rule_name_defaults_to_function_name():
    assert (remove_negation.name, convert_add_to_sub.name) == ("remove-negation", "subtract")


def test_run_passes_applies_canonicalization_after_later_pass():
    passes = [
        Pass("first", "", [remove_negation], is_canonicalization=True),
        Pass("second", "", [rule(x * -1)(lambda x: -x)]),
    ]
    graph, counts = run_passes(build_graph((create_input(2) * -1).apply("abs")), passes)
    assert (list_op_kinds(graph), counts) == (["abs"], {"first": 1, "second": 1})


def test_optimize_logs_rewrite_counts(caplog):
    with caplog.at_level(logging.DEBUG, "graphkiln"):
        optimize(build_graph(create_input(2) * 1 * 1))
    assert "pass simplify-arithmetic: 2 rewrites, 1 nodes remain" in caplog.messages
    assert "pass simplify-arithmetic: rule simplify-arithmetic/drop-trivial-operand fired 2 times" in caplog.messages


def test_optimize_leaves_garbage_collector_enabled():
    states = set()
    optimize(build_graph(-create_input(2)), observe=lambda name, graph: states.add(gc.isenabled()))
    assert states == {True}
