"""The generated listings, the code examples and the documented names in docs/passes.md."""

import importlib
import re

from passes.examples import PAGE_PATH, update_page
from passes.support import N, create_input, verify_optimization

from graphkiln.passes import PASSES


def run_example(keyword):
    """Execute the Python block of the page that contains `keyword`, and return its global variables."""
    (source,) = [block for block in re.findall(r"```python\n(.*?)```", PAGE_PATH.read_text(), re.S) if keyword in block]
    namespace = {}
    exec(source, namespace)
    return namespace


def test_generated_listings_are_up_to_date():
    page = PAGE_PATH.read_text()
    assert page == update_page(page), "docs/passes.md is stale; run: PYTHONPATH=tests python -m passes.examples"


def test_rule_example_rewrites_log():
    rules = [run_example("@rule")["use_log1p"]]
    optimized = verify_optimization((1 + create_input(N).apply("exp")).apply("log"), rules=rules)
    assert (optimized.op_kinds, optimized.rewrite_counts["use-log1p"]) == (["exp", "log1p"], 1)


def test_optimize_example_observes_every_pass(monkeypatch):
    monkeypatch.chdir(PAGE_PATH.parents[1])
    assert list(run_example("import_model")["graphs"]) == [x.name for x in PASSES]


def test_documented_node_builders_exist():
    rows = re.findall(r"^\| `(graphkiln\.[\w.]+)` \| (.*) \|$", PAGE_PATH.read_text(), re.M)
    names = [(module, name) for module, cell in rows for name in re.findall(r"`(\w+)`", cell)]
    assert ("graphkiln.ops.views", "reshape") in names
    assert [(module, name) for module, name in names if not hasattr(importlib.import_module(module), name)] == []
