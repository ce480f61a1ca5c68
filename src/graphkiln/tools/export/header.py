"""The generator of model.h, which declares the functions that `native_runtime.c_api` defines."""

import string
from collections.abc import Sequence

from graphkiln.native_runtime.c_api import CLibrary
from graphkiln.native_runtime.c_api.interface import Status
from graphkiln.native_runtime.libc import encode_string
from graphkiln.program import IoBinding, Program

_UNESCAPED_BYTES = frozenset((string.ascii_letters + string.digits + " _-+.,:;'()[]{}<>=!#%&|").encode())

_HEADER = string.Template("""\
/* Written by `graphkiln export` for $triple, cpu $cpu. Link with model.o, -lm and -pthread. */
#ifndef GRAPHKILN_MODEL_${name}_H
#define GRAPHKILN_MODEL_${name}_H

#include <stddef.h>
#include <stdint.h>

#ifndef GRAPHKILN_TYPES
#define GRAPHKILN_TYPES

typedef enum { $statuses } graphkiln_status;

/* A contiguous, row-major tensor. `bytes` is the size of the memory at `data`. */
typedef struct {
    void *data;
    size_t bytes;
    int64_t rank;
    const int64_t *shape;
} graphkiln_tensor;

/* An input or output, as the model declares it. */
typedef struct {
    const char *name;
    const char *type; /* "float32", "int64", ... */
    int64_t rank;         /* -1 for an output whose rank varies between runs */
    const int64_t *shape; /* -1 for a dynamic dimension */
    int late;             /* nonzero for an output with a data-dependent shape */
} graphkiln_port;

#endif

enum { ${name}_input_count = $input_count, ${name}_output_count = $output_count };

$inputs
$outputs
/* The weights and the execution context of a model. One thread at a time may use a state. */
typedef struct ${name}_state ${name}_state;

#ifdef __cplusplus
extern "C" {
#endif

/* Creates a state from the file `weights`. If `threads` is 0, it uses all cores that are available to the process.
   If ${name}_error returns a message after this call, the state cannot run, but must still be destroyed. */
${name}_state *${name}_create(const char *weights, int threads);

/* Validates the shapes of `inputs`, and sets the rank, shape and bytes of `outputs`.
   A `late` output gets a NULL shape and 0 bytes. */
graphkiln_status ${name}_plan(${name}_state *state, const graphkiln_tensor *inputs, graphkiln_tensor *outputs);

/* Runs the model on `inputs`, writes into the caller's buffers in `outputs`, and sets their ranks and shapes.
   The data of a `late` output, and all output shapes, belong to the state and are valid until the next plan or run.
   No output may overlap an input. The state remains usable after a failure. */
graphkiln_status ${name}_run(${name}_state *state, const graphkiln_tensor *inputs, graphkiln_tensor *outputs);

/* Returns the error message of the last call, or NULL if it succeeded. */
const char *${name}_error(const ${name}_state *state);

/* Creates another state on the same weights, for another thread. The weights are freed with their last state. */
${name}_state *${name}_share(const ${name}_state *state);

void ${name}_destroy(${name}_state *state);

#ifdef __cplusplus
}
#endif
#endif
""")


def format_c_string(text: str) -> str:
    """Return `text` as a C string literal, with octal escapes for quotes, trigraphs and comment delimiters."""
    characters = (chr(byte) if byte in _UNESCAPED_BYTES else f"\\{byte:03o}" for byte in encode_string(text))
    return f'"{"".join(characters)}"'


def _generate_io_table(name: str, bindings: Sequence[IoBinding]) -> str:
    """Return the C arrays for `bindings`, named after `name`. Each ends in zeros, as C has no empty arrays."""
    sizes: list[int] = []
    rows = []
    for binding in bindings:
        info = binding.info
        rank = -1 if binding.rank_index else len(info.shape)
        fields = format_c_string(info.name), format_c_string(info.dtype.name), rank, f"{name}_sizes + {len(sizes)}"
        rows.append(f"    {{{', '.join(map(str, fields))}, {binding.is_data_dependent:d}}},\n")
        sizes += (size if isinstance(size, int) else -1 for size in info.shape)
    return (
        f"static const int64_t {name}_sizes[] = {{{', '.join(map(str, [*sizes, 0]))}}};\n"
        f"static const graphkiln_port {name}s[] = {{\n{''.join(rows)}    {{NULL, NULL, 0, NULL, 0}},\n}};\n"
    )


def generate_header(program: Program, library: CLibrary) -> str:
    """Return the text of model.h for `program`, with the name and target of `library`."""
    return _HEADER.substitute(
        name=library.name,
        triple=library.target.triple,
        cpu=library.target.cpu,
        statuses=", ".join(f"GRAPHKILN_{status.name}" for status in Status),
        input_count=len(program.inputs),
        output_count=len(program.outputs),
        inputs=_generate_io_table(f"{library.name}_input", program.inputs),
        outputs=_generate_io_table(f"{library.name}_output", program.outputs),
    )
