"""The graph optimizer: target-independent rewrite passes, and the pipeline that orders them."""

from graphkiln.passes.pipeline import PASSES, optimize

__all__ = ["PASSES", "optimize"]
