"""The operator registry, which maps the operator names of a model format to importer functions.

An operator is one function that builds its results from `graphkiln.ops`. It receives the node's inputs by position and
its attributes by keyword, so renaming a parameter changes which attribute it receives. A parameter named ``node``
receives the `NodeContext`. Each frontend has one `OperatorRegistry`, and subclasses `NodeContext` and `Operator`.
"""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from graphkiln.frontends.common.arguments import call_operator
from graphkiln.ir import Dim, ShapeGuards


@dataclass(frozen=True)
class NodeContext:
    """The information about a node, other than inputs and attributes, that an operator function can request."""

    op_type: str
    #: Collects the shape guards that must hold whenever the node runs.
    guards: ShapeGuards
    #: Simplifies a dimension under the guards of the preceding nodes.
    simplify: Callable[[Dim], Dim]


@dataclass(frozen=True)
class Operator:
    """An importer function, and the first version of its domain that it implements."""

    function: Callable[..., Any]
    since: int

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def has_parameter(self, name: str) -> bool:
        return name in self.signature.parameters

    def select_keywords(self, node: Any, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments after `inputs`: those of `attributes` and `node` that the function accepts.

        An attribute is dropped if `inputs` fill its parameter, or if there is neither such a parameter nor ``**``.
        """
        keywords = {"node": node} if self.has_parameter("node") else {}
        parameters = list(self.signature.parameters.values())
        filled = {x.name for x in parameters[: len(inputs)] if x.kind is x.POSITIONAL_OR_KEYWORD}
        if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
            accepted = attributes.keys() - filled
        else:
            accepted = {x.name for x in parameters if x.kind is not x.VAR_POSITIONAL} - filled
        return {name: value for name, value in attributes.items() if name in accepted} | keywords

    def __call__(self, node: Any, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        """Call the function with `inputs` by position, and with those of `attributes` and `node` that it accepts."""
        return call_operator(self.function, *inputs, **self.select_keywords(node, inputs, attributes))


OperatorT = TypeVar("OperatorT", bound=Operator)
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class OperatorRegistry(Generic[OperatorT]):
    """The operators of one frontend. A domain is a namespace of operator names."""

    def __init__(self, operator_class: type[OperatorT]) -> None:
        self._operator_class = operator_class
        #: The implementations of each (domain, name), newest first.
        self.versions: dict[tuple[str, str], list[OperatorT]] = {}

    def register_operator(
        self, *names: str, domain: str | Sequence[str] = "", since: int = 1, **fields: Any
    ) -> Callable[[FunctionT], FunctionT]:
        """Return a decorator that registers a function with `fields` under `names` in `domain` from version `since` on.

        `domain` may list several domains. `fields` initialize the additional fields of the operator class.
        """
        keys = [(each, name) for each in ([domain] if isinstance(domain, str) else domain) for name in names]

        def register_function(function: FunctionT) -> FunctionT:
            for key in keys:
                versions = self.versions.setdefault(key, [])
                assert all(x.since != since for x in versions), f"operator {key} is registered twice with {since=}"
                versions.append(self._operator_class(function, since, **fields))
                versions.sort(key=lambda operator: -operator.since)
            return function

        return register_function

    def find_operator(self, name: str, domain: str = "", version: int = sys.maxsize) -> OperatorT | None:
        """Return the implementation of operator `name` for `version` of `domain`, or None if there is none."""
        return next((x for x in self.versions.get((domain, name), ()) if x.since <= version), None)

    def get_operator(self, name: str, domain: str = "") -> OperatorT:
        """Return the newest implementation of operator `name`, which must be registered in `domain`."""
        return self.versions[domain, name][0]

    def list_names(self, domain: str = "") -> list[str]:
        """Return the sorted names of the operators in `domain`."""
        return sorted(name for operator_domain, name in self.versions if operator_domain == domain)


def import_submodules(package_name: str) -> None:
    """Import every module of the package `package_name`, which registers the operators that they define."""
    for module in pkgutil.iter_modules(sys.modules[package_name].__path__):
        importlib.import_module(f"{package_name}.{module.name}")
