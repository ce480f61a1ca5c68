"""The pattern rewriter and the pass manager. The rules are in `graphkiln.passes`, or come from the user."""

from graphkiln.rewrite.context import Context
from graphkiln.rewrite.engine import apply_rules
from graphkiln.rewrite.pass_manager import Observer, Pass, RewriteListener, run_passes
from graphkiln.rewrite.patterns import Pattern, capture, match, single_use
from graphkiln.rewrite.rules import Rule, rule

__all__ = [
    "Context", "Observer", "Pass", "Pattern", "RewriteListener", "Rule", "apply_rules", "capture", "match", "rule",
    "run_passes", "single_use",
]  # fmt: skip
