"""`Model`, the public handle of a loaded program, and its pickle format."""

import contextlib
import dataclasses
import pickle
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NoReturn, Self

from graphkiln.abi import ContextField
from graphkiln.errors import GraphkilnError
from graphkiln.memory import copy_constants
from graphkiln.program import Program
from graphkiln.runtime import profiler
from graphkiln.runtime.cache import digests
from graphkiln.runtime.context import Array, ExecutionContext
from graphkiln.runtime.input_conversion import convert_feed
from graphkiln.runtime.linker import LinkedProgram
from graphkiln.target.features import detect_host_features
from graphkiln.threads import ensure_large_stack

#: A larger value is a mistake on any machine. A smaller one is clamped to `abi.MAX_THREADS`.
_MAX_REQUESTED_THREADS = 8192
Recompiler = Callable[[], Program]


def validate_thread_count(threads: int | None) -> int | None:
    """Return `threads` as a Python integer, or None for the default. Raise an error if it is out of range."""
    if threads is not None and not (isinstance(threads, Integral) and 1 <= int(threads) <= _MAX_REQUESTED_THREADS):
        raise GraphkilnError(f"threads must be an integer from 1 to {_MAX_REQUESTED_THREADS}, not {threads!r}")
    return threads and int(threads)


class Model:
    """A compiled model that is loaded in this process. Any number of threads may call `run` concurrently."""

    def __init__(self, program: Program, threads: int | None = None, recompile: Recompiler | None = None) -> None:
        """Load `program` to run on `threads` threads. Unpickling calls `recompile` where the code cannot run."""
        self.inputs = tuple(binding.info for binding in program.inputs)
        self.outputs = tuple(binding.info for binding in program.outputs)
        self.metadata, self.external_files = program.metadata, program.external_files
        self.cpu, self.passes, self.kernels = program.cpu, program.passes, program.kernels
        self._requested_threads, self._recompile = validate_thread_count(threads), recompile
        self._linked: LinkedProgram | None = LinkedProgram(program, self._requested_threads)
        self.threads = self._linked.thread_count
        self._idle_contexts: list[ExecutionContext] = []

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Run the model on `feed`, which maps the name of each input to an array, and return the outputs by name."""
        idle_contexts = self._idle_contexts
        try:
            context = idle_contexts.pop()
        except IndexError:
            context = ExecutionContext(self._get_linked_program())
        outputs: dict[str, Array] | None = context.call_model(feed)
        if outputs is not None:
            idle_contexts.append(context)
            return outputs
        context.raise_pending_error()
        try:  # the binding accepts only a dict of contiguous arrays
            return context.run_model(convert_feed(self.inputs, feed))
        finally:
            if not context.words[ContextField.ERROR]:  # dropping the context of a failed run frees its memory
                idle_contexts.append(context)

    def profile(self, feed: Mapping[str, Any], runs: int = 10) -> list[profiler.KernelProfile]:
        """Return the median time and work of each kernel launch over `runs` runs on `feed`."""
        return profiler.profile_kernels(*self._prepare_profiling(feed), runs)

    def trace(self, feed: Mapping[str, Any]) -> profiler.Trace:
        """Return the start and duration of each kernel call in one run on `feed`."""
        return profiler.trace_run(*self._prepare_profiling(feed))

    def close(self) -> None:
        """Release the weights, the code and the working memory, as soon as all runs in progress have finished."""
        # In this order, a run that sees the new list also sees that the model is closed.
        self._linked = None
        self._idle_contexts, self._recompile = [], None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model as a dict of built-in types and one array, which every version of graphkiln can read."""
        program = self._get_linked_program().program
        state = {
            "package_digest": digests.compute_package_digest(),
            "toolchain_digest": digests.compute_toolchain_digest(),
            "features": program.features,
            "program": pickle.dumps(dataclasses.replace(program, constants=program.constants[:0])),
            "constants": program.constants,
            "threads": self._requested_threads,
        }
        # A user's rule may be unpicklable, which prevents only recompilation.
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            state["recompile"] = pickle.dumps(self._recompile)
        return _unpickle_model, (state,)

    def _get_linked_program(self) -> LinkedProgram:
        if (linked := self._linked) is None:
            raise GraphkilnError("the model is closed") from None
        return linked

    def _prepare_profiling(self, feed: Mapping[str, Any]) -> tuple[ExecutionContext, dict[str, Array]]:
        """Return a private context and the converted `feed`, after a warm-up run that faults in its memory."""
        context, arrays = ExecutionContext(self._get_linked_program()), convert_feed(self.inputs, feed)
        context.run_model(arrays)
        return context, arrays


def _find_incompatibility(package_digest: str, toolchain_digest: str, features: tuple[str, ...]) -> str | None:
    """Return why a program with `package_digest`, `toolchain_digest` and CPU `features` cannot run here, or None."""
    if toolchain_digest == digests.compute_toolchain_digest():  # the same CPU: no need to load LLVM for its features
        return None
    if package_digest != digests.compute_package_digest():
        return "was compiled by another version of graphkiln or for another architecture"
    if missing := set(features) - detect_host_features():
        return f"needs {', '.join(sorted(missing))}, which this CPU lacks"
    return None


@ensure_large_stack
def _unpickle_model(state: dict[str, Any]) -> Model:
    """Restore a model from the `state` of `Model.__reduce__`, recompiling it if its code cannot run here.

    Pickles refer to this function, so its name and the keys of `state` must not change.
    """
    recompile: Recompiler | None = None
    # The nested pickle may refer to functions and classes that this version or this process lacks.
    with contextlib.suppress(Exception):
        recompile = pickle.loads(state["recompile"])
    reason = _find_incompatibility(state["package_digest"], state["toolchain_digest"], state["features"])
    if reason is None:
        program = dataclasses.replace(pickle.loads(state["program"]), constants=copy_constants(state["constants"]))
    elif recompile is None:
        raise GraphkilnError(f"the pickled model {reason}, and cannot be recompiled: call graphkiln.load instead")
    else:
        try:
            program = recompile()
        except (GraphkilnError, TypeError, AttributeError) as error:  # the latter two from another version's arguments
            raise GraphkilnError(f"the pickled model {reason}, and cannot be recompiled: {error}") from error
    return Model(program, state["threads"], recompile)


def __getattr__(name: str) -> NoReturn:
    """Reject a pickle of version 0.1.0 when it looks up `name`, the first global that it refers to."""
    if name == "_unpickled":
        raise GraphkilnError("the model was pickled by graphkiln 0.1.0: call graphkiln.load and pickle it again")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
