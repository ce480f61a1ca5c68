"""A mutation fuzzer: loading and running a corrupt model must give a result or a GraphkilnError. From `tests`:

    python -m runtime.fuzzer FORMAT [--count 5000] [--first 0] [--save DIRECTORY] [FILE...]

A case number always gives the same mutation. FILEs are added to the seed corpus.
"""

import argparse
import collections
import faulthandler
import math
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from random import Random

import numpy as np
from runtime import mutators, process_statistics, seed_corpus

import graphkiln
import graphkiln.compiler
from graphkiln import frontends
from graphkiln.frontends.common.nodes import InternalImporterError
from graphkiln.ir import Loop

_MEMORY_LIMIT_MB, _CPU_TIMEOUT_SECONDS, _MAX_INPUT_ELEMENTS = 2048, 10, 1 << 20
_SMALL_SEED_BYTES = 2000
PASSING_OUTCOMES = ("ran", "rejected", "run rejected", "input too large", "long loop")


class CpuTimeoutError(BaseException):
    pass


def _generate_input(random, generator, info, dim_values):
    shape = [
        n if isinstance(n, int) else dim_values.setdefault(n, random.choice((0, 1, 2, 3, 5, 8))) for n in info.shape
    ]
    if math.prod(max(size, 1) for size in shape) > _MAX_INPUT_ELEMENTS:
        return None
    if "int" in info.dtype.name:
        return generator.integers(*random.choice(((0, 2), (1, 4), (-3, 9))), shape).astype(info.dtype)
    return np.asarray(generator.standard_normal(shape)).astype(info.dtype)


def _has_loop(graph):
    return any(isinstance(x.op, Loop) or any(map(_has_loop, x.op.get_subgraphs())) for x in graph.nodes)


def _load_and_run_model(content, random):
    try:
        model = graphkiln.load(content, threads=2, precision=random.choice(("fp32", "fp32", "fp32", "half")))
    except InternalImporterError as error:
        raise error.__cause__ from None
    except graphkiln.GraphkilnError:
        return "rejected"
    dim_values, generator = {}, np.random.default_rng(0)
    with np.errstate(all="ignore"):
        feed = {info.name: _generate_input(random, generator, info, dim_values) for info in model.inputs}
    if any(array is None for array in feed.values()):
        return "input too large"
    try:
        model.run(feed)
    except graphkiln.GraphkilnError:
        return "run rejected"
    except CpuTimeoutError:
        if _has_loop(frontends.import_model(content).graph):
            return "long loop"
        raise
    return "ran"


def _raise_timeout(*_):
    raise CpuTimeoutError


def _run_cases(create_mutant, numbers, report):
    """Write to `report` the outcome of the `create_mutant` case for each of `numbers`.

    This runs in a child process, which may crash.
    """
    faulthandler.enable()
    process_statistics.limit_memory(_MEMORY_LIMIT_MB)
    signal.signal(signal.SIGPROF, _raise_timeout)
    for number in numbers:
        # The first timer interrupts code that handles signals; the second kills the process.
        signal.setitimer(signal.ITIMER_PROF, _CPU_TIMEOUT_SECONDS)
        signal.setitimer(signal.ITIMER_VIRTUAL, 2 * _CPU_TIMEOUT_SECONDS)
        try:
            outcome = _load_and_run_model(create_mutant(number), Random(number))
        except (Exception, CpuTimeoutError) as error:
            locations = (f"{Path(x.filename).name}:{x.lineno}" for x in traceback.extract_tb(error.__traceback__)[-4:])
            outcome = f"{error!r:.150} at {' '.join(locations)}"
        print(outcome.replace("\n", " "), file=report, flush=True)
        if "CpuTimeoutError" in outcome:
            break  # LLVM may still be running


def run_isolated_cases(create_mutant, numbers):
    """Yield each of `numbers` with the outcome of its `create_mutant` case, forking a new child after each crash."""
    finished_count = 0
    while finished_count < len(numbers):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.close(reader)
            try:
                with open(writer, "w") as report:
                    _run_cases(create_mutant, numbers[finished_count:], report)
            finally:
                os._exit(sys.exc_info()[0] is not None)
        os.close(writer)
        with open(reader) as lines:
            for line in lines:
                yield numbers[finished_count], line.strip()
                finished_count += 1
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            yield numbers[finished_count], f"the process exited with status {status}"
            finished_count += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("format", choices=seed_corpus.FORMATS)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--save", type=Path, help="write the failing files into this directory")
    arguments = parser.parse_intermixed_args()
    create_seeds, mutate_field = seed_corpus.FORMATS[arguments.format]
    seeds = [*create_seeds(), *(path.read_bytes() for path in arguments.files)]
    weights = [max(len(content), _SMALL_SEED_BYTES) ** -2 for content in seeds]  # a larger model takes longer

    def create_mutant(number):
        random = Random(f"{arguments.format} {number}")
        (content,) = random.choices(seeds, weights)
        mutate = mutators.mutate_bytes if random.random() < 0.25 else mutate_field
        for _ in range(random.choice((1, 1, 1, 2, 3))):
            content = content and mutate(random, content)
        return content

    outcome_counts = collections.Counter()
    with tempfile.NamedTemporaryFile() as regular_file:
        os.environ["GRAPHKILN_CACHE"] = regular_file.name
        numbers = range(arguments.first, arguments.first + arguments.count)
        for number, outcome in run_isolated_cases(create_mutant, numbers):
            outcome_counts[outcome if outcome in PASSING_OUTCOMES else "FAILED"] += 1
            if outcome_counts.total() % 500 == 0:
                print(f"after {outcome_counts.total()}: {outcome_counts['FAILED']} failed", flush=True)
            if outcome not in PASSING_OUTCOMES:
                print(number, outcome, flush=True)
                if arguments.save:
                    (arguments.save / f"{number}.{arguments.format}").write_bytes(create_mutant(number))
    print(f"{len(seeds)} seeds:", ", ".join(f"{count} {outcome}" for outcome, count in outcome_counts.most_common()))
    sys.exit("FAILED" in outcome_counts)


if __name__ == "__main__":
    main()
