"""The generators of main.c and its Makefile: an example program that runs the model on .npy files."""

import string
from collections.abc import Sequence

from graphkiln.program import IoBinding, Program
from graphkiln.target.target import Target
from graphkiln.tools.export.header import format_c_string

WEIGHTS_FILE_NAME = "model.weights"

_MAIN = string.Template(r"""/* Runs the model on one .npy file for each input, in the model's order. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "model.h"

enum { INPUTS = ${name}_input_count, OUTPUTS = ${name}_output_count, MAX_RANK = 64, MAX_HEADER_BYTES = 2048 };

/* The element types as .npy type descriptors. */
static const char *const input_types[] = {$input_types}, *const output_types[] = {$output_types};

static void die(const char *subject, const char *problem) {
    fprintf(stderr, "error: %s%s\n", subject, problem);
    exit(1);
}

static void *allocate_buffer(size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, 64, bytes ? bytes : 1)) die("", "out of memory");
    return memory;
}

static graphkiln_tensor read_npy(const char *path, const char *type, int64_t *shape) {
    unsigned char start[10];
    char header[MAX_HEADER_BYTES] = "", *next;
    FILE *file = fopen(path, "rb");
    if (!file) die(path, " cannot be read");
    size_t length = fread(start, 1, 10, file) == 10 && !memcmp(start, "\223NUMPY\1", 7) ? start[8] + 256 * start[9] : 0;
    if (length >= MAX_HEADER_BYTES || fread(header, 1, length, file) != length || !(next = strchr(header, '(')))
        die(path, " is not a version 1 .npy file");
    /* NumPy puts a byte order character before a raw type such as V2. */
    char stored_type[16] = "";
    const char *descr = strstr(header, "'descr': '");
    if (descr) sscanf(descr, "'descr': '%15[^']", stored_type);
    if (strcmp(stored_type + (type[0] == 'V'), type)) die(path, " does not have the input's element type");
    if (strstr(header, "True")) die(path, " is in Fortran order");
    graphkiln_tensor tensor = {NULL, 0, 0, shape};
    for (char *end; tensor.rank < MAX_RANK && *next; next = end, tensor.rank++) {
        shape[tensor.rank] = strtoll(next + 1, &end, 10);
        if (end == next + 1) break;
    }
    if (fseek(file, 0, SEEK_END)) die(path, " is not a regular file");
    tensor.bytes = (size_t)ftell(file) - 10 - length;
    tensor.data = allocate_buffer(tensor.bytes);
    fseek(file, (long)(10 + length), SEEK_SET);
    if (fread(tensor.data, 1, tensor.bytes, file) != tensor.bytes) die(path, " cannot be read");
    fclose(file);
    return tensor;
}

static void write_npy(const char *path, const char *type, graphkiln_tensor tensor) {
    char header[MAX_HEADER_BYTES];
    int length = sprintf(header, "{'descr': '%s', 'fortran_order': False, 'shape': (", type);
    for (int axis = 0; axis < tensor.rank; axis++)
        length += sprintf(header + length, "%lld,", (long long)tensor.shape[axis]);
    length += sprintf(header + length, ")}%*s\n", 63 - (length + 12) % 64, "");
    FILE *file = fopen(path, "wb");
    if (!file) die(path, " cannot be written");
    fprintf(file, "\223NUMPY\1%c%c%c%s", 0, length % 256, length / 256, header);
    if (fwrite(tensor.data, 1, tensor.bytes, file) != tensor.bytes || fclose(file)) die(path, " cannot be written");
}

static void print_port(const graphkiln_port *port, int64_t rank, const int64_t *shape) {
    for (const char *c = port->name; *c; c++) putchar(*c >= ' ' && *c <= '~' ? *c : '?');
    printf(": %s (", port->type);
    for (int axis = 0; axis < rank; axis++) printf("%s%lld", axis ? ", " : "", (long long)shape[axis]);
    puts(")");
}

static double read_clock_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void time_runs(${name}_state *state, const graphkiln_tensor *inputs, graphkiln_tensor *outputs, int runs) {
    double *times = (double *)allocate_buffer(sizeof(double) * (size_t)runs);
    for (int run = 0; run < runs; run++) {
        double start = read_clock_ms();
        if (${name}_run(state, inputs, outputs)) die("", ${name}_error(state));
        times[run] = read_clock_ms() - start;
    }
    qsort(times, (size_t)runs, sizeof(double), compare_times);
    printf("%d runs: median %.4f ms, min %.4f ms\n", runs, times[runs / 2], times[0]);
    free(times);
}

int main(int argc, char **argv) {
    const char *weights = "$weights", *prefix = NULL;
    int threads = 0, runs = 0, is_invalid = 0;
    for (int option; (option = getopt(argc, argv, "w:t:n:o:")) != -1;) {
        if (option == 'w') weights = optarg;
        else if (option == 't') threads = atoi(optarg);
        else if (option == 'n') runs = atoi(optarg);
        else if (option == 'o') prefix = optarg;
        else is_invalid = 1;
    }

    ${name}_state *state = ${name}_create(weights, threads);
    if (${name}_error(state)) die("", ${name}_error(state));
    if (is_invalid || argc - optind != INPUTS) {
        printf("usage: %s [-w WEIGHTS] [-t THREADS] [-n TIMED_RUNS] [-o OUTPUT_PREFIX] INPUT.npy ...\n", argv[0]);
        for (int n = 0; n < INPUTS; n++)
            print_port(${name}_inputs + n, ${name}_inputs[n].rank, ${name}_inputs[n].shape);
        ${name}_destroy(state);
        return 2;
    }

    static int64_t shapes[INPUTS + 1][MAX_RANK];
    static graphkiln_tensor inputs[INPUTS + 1], outputs[OUTPUTS];
    for (int n = 0; n < INPUTS; n++) inputs[n] = read_npy(argv[optind + n], input_types[n], shapes[n]);
    if (${name}_plan(state, inputs, outputs)) die("", ${name}_error(state));
    for (int n = 0; n < OUTPUTS; n++)
        if (!${name}_outputs[n].late) outputs[n].data = allocate_buffer(outputs[n].bytes);
    if (${name}_run(state, inputs, outputs)) die("", ${name}_error(state));

    for (int n = 0; n < OUTPUTS; n++) {
        char path[4096];
        print_port(${name}_outputs + n, outputs[n].rank, outputs[n].shape);
        if (!prefix) continue;
        snprintf(path, sizeof path, "%s%d.npy", prefix, n);
        write_npy(path, output_types[n], outputs[n]);
    }
    if (runs > 0) time_runs(state, inputs, outputs, runs);

    for (int n = 0; n < INPUTS; n++) free(inputs[n].data);
    for (int n = 0; n < OUTPUTS; n++)
        if (!${name}_outputs[n].late) free(outputs[n].data);
    ${name}_destroy(state);
    return 0;
}
""")

_MAKEFILE = string.Template("""\
ifeq ($$(origin CC),default)
ifneq ($$(shell uname -m),$architecture)
CC = $compiler
endif
endif
CFLAGS ?= -O2 -Wall -Wextra

main: main.c model.h model.o
\t$$(CC) $$(CFLAGS) $$(LDFLAGS) -o $$@ main.c model.o -lm -pthread

clean:
\trm -f main

.PHONY: clean
""")


def _format_npy_types(bindings: Sequence[IoBinding]) -> str:
    """Return the .npy type descriptors of `bindings`.

    NumPy saves an unsupported dtype, such as bfloat16, as void.
    """
    dtypes = (binding.info.dtype for binding in bindings)
    descriptors = (dtype.str if dtype.type.__module__ == "numpy" else f"V{dtype.itemsize}" for dtype in dtypes)
    return ", ".join([*map(format_c_string, descriptors), "NULL"])


def generate_main(program: Program, name: str) -> str:
    """Return the text of main.c for `program`, whose C symbols start with `name`."""
    input_types, output_types = _format_npy_types(program.inputs), _format_npy_types(program.outputs)
    return _MAIN.substitute(name=name, weights=WEIGHTS_FILE_NAME, input_types=input_types, output_types=output_types)


def generate_makefile(target: Target) -> str:
    """Return the text of a Makefile that uses a cross compiler on any architecture other than that of `target`."""
    compiler = target.triple.replace("-unknown", "") + "-gcc"
    return _MAKEFILE.substitute(architecture=target.triple.partition("-")[0], compiler=compiler)
