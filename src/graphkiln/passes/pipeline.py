"""The optimization pipeline: the built-in passes in execution order."""

from collections.abc import Iterable

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Graph
from graphkiln.passes import (
    activation_fusion,
    algebraic_simplification,
    attention_fusion,
    axis_normalization,
    concat_simplification,
    constant_folding,
    conv_splitting,
    cse,
    dead_code_elimination,
    horizontal_fusion,
    integer_narrowing,
    norm_fusion,
    rotary_fusion,
    scale_fusion,
    view_simplification,
    view_sinking,
    weight_folding,
)
from graphkiln.passes.quantization import gemm_fusion, lookup_tables, qdq_propagation, quantize_folding
from graphkiln.rewrite import Observer, Pass, RewriteListener, Rule, run_passes

#: The passes that are marked True are canonicalizations.
PASSES = (
    Pass("normalize-axes", "Gives every reduction explicit, non-negative, sorted axes", axis_normalization.RULES),
    Pass("fold-constants", "Evaluates nodes that do not depend on input data", constant_folding.RULES, True),
    Pass("merge-duplicates", "Eliminates common subexpressions", cse.RULES, True),
    Pass("simplify-views", "Composes reshapes, transposes, slices and broadcasts", view_simplification.RULES, True),
    Pass("simplify-arithmetic", "Removes redundant arithmetic and casts", algebraic_simplification.RULES, True),
    Pass("sink-views", "Moves views past elementwise operations where that saves work", view_sinking.RULES, True),
    Pass("flatten-concats", "Flattens nested concatenations", concat_simplification.FLATTEN_RULES),
    Pass("slice-concat", "Merges adjacent slices in a concatenation", concat_simplification.SLICE_RULES),
    Pass("recognize-activations", "Fuses decomposed GELU, SiLU, hard-swish and Mish", activation_fusion.RULES),
    Pass("recognize-norms", "Fuses decomposed layer, group and RMS norms", norm_fusion.NORM_RULES),
    Pass("recognize-softmax", "Fuses a decomposed softmax", norm_fusion.SOFTMAX_RULES),
    Pass("recognize-rotary", "Fuses rotary position embeddings", rotary_fusion.RULES),
    Pass("recognize-attention", "Fuses scaled dot-product attention", attention_fusion.FUSION_RULES),
    Pass("simplify-attention", "Shares KV heads and removes zero biases", attention_fusion.SIMPLIFICATION_RULES),
    Pass("move-codes", "Applies views, padding, gathers and max pooling to quantized values", qdq_propagation.RULES),
    Pass("form-quantized-products", "Fuses dequantization into matmuls and convolutions", gemm_fusion.RULES),
    Pass("tabulate-codes", "Replaces expensive 8-bit functions with lookup tables", lookup_tables.RULES),
    Pass("fold-quantize", "Folds a quantization's division into the preceding arithmetic", quantize_folding.RULES),
    Pass("merge-quantized-products", "Fuses quantized matmuls that share an input", horizontal_fusion.QUANTIZED_RULES),
    Pass("fold-into-weights", "Folds padding, scales and biases into convolutions and matmuls", weight_folding.RULES),
    Pass("spread-taps", "Splits a convolution with few filters by taps or input channels", conv_splitting.RULES),
    Pass("merge-matmuls", "Fuses matmuls that share an input", horizontal_fusion.FLOAT_RULES),
    Pass("form-scale", "Fuses multiplications and additions into scale operations", scale_fusion.SCALE_RULES),
    Pass("scale-activation", "Fuses a ReLU, ReLU6 or constant clip into a scale", scale_fusion.ACTIVATION_RULES),
    Pass("narrow-int64", "Runs int64 arithmetic in int32 where every value provably fits", integer_narrowing.RULES),
    Pass("dead-code", "Removes unused operands and results of branches and loops", dead_code_elimination.RULES),
)
#: User rules run after this pass, where they see composite operations but no merged weights or scales.
_PASS_BEFORE_USER_RULES = "simplify-attention"


def _build_pipeline(user_rules: Iterable[Rule]) -> list[Pass]:
    """Return the built-in passes, with one pass inserted for each distinct name among `user_rules`."""
    builtin_names = [builtin.name for builtin in PASSES]
    rules_by_name: dict[str, list[Rule]] = {}
    for rule in user_rules:
        if not isinstance(rule, Rule):
            raise GraphkilnError(f"rules must contain functions decorated with graphkiln.rewrite.rule, got {rule!r}")
        if rule.name in builtin_names:
            raise GraphkilnError(f"rule name {rule.name!r} conflicts with a built-in pass")
        rules_by_name.setdefault(rule.name, []).append(rule)
    index = builtin_names.index(_PASS_BEFORE_USER_RULES) + 1
    return [*PASSES[:index], *(Pass(name, "", rules) for name, rules in rules_by_name.items()), *PASSES[index:]]


def optimize(
    graph: Graph,
    disable: Iterable[str] = (),
    rules: Iterable[Rule] = (),
    observe: Observer | None = None,
    on_rewrite: RewriteListener | None = None,
) -> tuple[Graph, dict[str, int]]:
    """Run the built-in passes and `rules`, except `disable`, on `graph`, calling `observe` and `on_rewrite`.

    Return the optimized graph and each pass's rewrite count. `rules` are the user's rules. `disable` names the passes
    to skip. `observe` receives the graph after each pass, disabled or not, and `on_rewrite` receives each rewrite.
    """
    return run_passes(graph, _build_pipeline(rules), disable, observe, on_rewrite)
