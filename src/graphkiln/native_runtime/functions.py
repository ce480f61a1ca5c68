"""Functions and globals of the native runtime, declared by annotated Python functions and by `Struct` classes."""

import functools
import inspect
from collections.abc import Callable
from typing import TypeVar

from graphkiln.abi import Struct
from graphkiln.ir.dtypes import INT64
from graphkiln.llvm_ir.builder import Function, Module, Pointer, Val

StructType = TypeVar("StructType", bound=Struct)
BodyEmitter = Callable[..., Val | int | None]


class NativeFunction:
    """A generated function, whose signature is that of the Python function that emits its body.

    The emitter's first parameter is the `Function`. Each other one is annotated as `Val` (an int64), `Pointer` or a
    `Struct` class (a pointer to one). Unless it returns None, the generated function returns its result as an int64.

    An internal function is added to a module by its first use there. One that exports a `symbol` is added only by
    `add_to_module`, so that other modules can link to it.
    """

    def __init__(self, emit_body: BodyEmitter, symbol: str | None = None, is_optimized: bool = True) -> None:
        self._emit_body, self._is_exported, self._is_optimized = emit_body, symbol is not None, is_optimized
        self._name, signature = symbol or emit_body.__name__.lstrip("_"), inspect.signature(emit_body)
        self._types = {name: parameter.annotation for name, parameter in list(signature.parameters.items())[1:]}
        self._has_result = signature.return_annotation is not None

    def add_to_module(self, module: Module) -> None:
        code = module.add_function(self._name, returns=self._has_result, exported=self._is_exported)
        code.is_optimized = self._is_optimized
        parameters = []
        for name, kind in self._types.items():
            parameter = code.add_integer_parameter(name) if kind is Val else code.add_pointer_parameter(name)
            parameters.append(kind(parameter) if issubclass(kind, Struct) else parameter)
        if (result := self._emit_body(code, *parameters)) is not None:
            code.ret(result)

    def get_pointer(self, code: Function) -> Pointer:
        """Return the address of this function for use in `code`."""
        if not self._is_exported and self._name not in code.module.functions:
            self.add_to_module(code.module)
        return code.get_symbol(self._name)

    def __call__(self, code: Function, *arguments: Val | Pointer | Struct | int) -> Val:
        """Emit a call with `arguments` into `code`, and return its result, or 0 if it has none."""
        self.get_pointer(code)
        for argument, kind in zip(arguments, self._types.values(), strict=True):
            assert isinstance(argument, Val | int if kind is Val else kind), self._name
        values = [x.words if isinstance(x, Struct) else x for x in arguments]
        if self._has_result:
            return code.call(self._name, values)
        code.call_void(self._name, values)
        return code.constant(0)


def create_cold_function(emit_body: BodyEmitter) -> NativeFunction:
    """Return an internal, unoptimized function for `emit_body`.

    It is for code that runs too rarely to justify the optimization time.
    """
    return NativeFunction(emit_body, is_optimized=False)


def export_function(symbol: str, is_optimized: bool = True) -> Callable[[BodyEmitter], NativeFunction]:
    """Return a decorator that creates a `NativeFunction`, exported as `symbol` and optimized if `is_optimized`."""
    return functools.partial(NativeFunction, symbol=symbol, is_optimized=is_optimized)


def add_functions(module: Module, *functions: NativeFunction) -> None:
    for function in functions:
        function.add_to_module(module)


def get_global(code: Function, struct_type: type[StructType]) -> StructType:
    """Return the one global `struct_type` of the module of `code`, which is initially zero."""
    name = code.module.get_zeroed_global(struct_type.__name__, 8 * struct_type.WORD_COUNT, writable=True)
    return struct_type(code.get_symbol(name, INT64))


def emit_ret_if(condition: Val, result: Val | int = 0) -> None:
    """Emit an early return of `result` for the case that `condition` holds."""
    with condition.code.if_then(condition):
        condition.code.ret(result)
