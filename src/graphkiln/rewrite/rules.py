"""Rewrite rules: a pattern, and a function that builds the replacement of each match."""

import sys
from collections.abc import Callable
from typing import TypeAlias

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Value
from graphkiln.rewrite.context import Context
from graphkiln.rewrite.patterns import CapturePattern, OpPattern, Pattern

RuleFunction: TypeAlias = Callable[..., Value | None]


def _is_leaf_pattern(pattern: Pattern) -> bool:
    """Return whether `pattern` matches every node whose kind is in its `root_kinds`."""
    is_any_value = isinstance(pattern, CapturePattern) and not pattern.inner
    return is_any_value or (isinstance(pattern, OpPattern) and not pattern.operands)


class Rule:
    """A named pattern with its rule function. The parameter names of the function select the captures."""

    def __init__(self, name: str, pattern: Pattern, function: RuleFunction) -> None:
        self.name, self.pattern, self.function = name, pattern, function
        self.root_kinds = pattern.root_kinds
        code = function.__code__
        self._parameters = code.co_varnames[: code.co_argcount - len(function.__defaults__ or ())]
        if unbound := set(self._parameters) - pattern.capture_names - {"root", "context"}:
            raise GraphkilnError(f"parameter {min(unbound)!r} of rule {name!r} is not captured by its pattern")
        self._takes_root_only = self._parameters in (("root",), ("root", "context")) and _is_leaf_pattern(pattern)

    def __getstate__(self) -> object:
        """Return the state to pickle. Pickle finds a function by name, which the decorator has bound to this rule."""
        if getattr(sys.modules.get(self.function.__module__), self.function.__qualname__, None) is self:
            self.function.__qualname__ += ".function"
        return vars(self)

    def __call__(self, root: Value, context: Context) -> Value | None:
        """Return the replacement for the first accepted match at `root` in `context`, or None.

        The kind of `root` must be in `root_kinds`.
        """
        if self._takes_root_only:  # the most frequently called rules, for which binding would dominate the cost
            result = self.function(root, context) if len(self._parameters) == 2 else self.function(root)
            return None if result is root else result
        for bindings in self.pattern.match_value(root, {}, context):
            arguments = {"root": root, "context": context, **bindings}
            result = self.function(*[arguments[name] for name in self._parameters])
            if result is not None and result is not root:
                return result
        return None


def rule(pattern: Pattern, name: str | None = None) -> Callable[[RuleFunction], Rule]:
    """Return a decorator that turns a function into the rule `name` for `pattern`.

    The function returns the replacement, or None to reject the match. Its parameters are capture names, `root` for
    the matched node, and `context`. `name` defaults to the function's name with hyphens for underscores.
    """
    return lambda function: Rule(name or function.__name__.replace("_", "-"), pattern, function)
