"""The weights file of an exported model: an 8-byte digest that identifies it, followed by the constants."""

from typing import BinaryIO

import numpy as np
import xxhash

from graphkiln.ir.dtypes import INT64
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.memory import HUGE_PAGE_BYTES, MIN_HUGE_ALLOCATION_BYTES, ByteArray
from graphkiln.native_runtime.libc import advise_huge_pages, append_message, call_posix, get_string

_CHECKSUM_CHUNK_WORDS = 1 << 20


def write_weights(file: BinaryIO, constants: ByteArray) -> None:
    """Write the weights file for `constants` to `file`."""
    file.writelines([xxhash.xxh3_64_intdigest(constants.data).to_bytes(8, "little"), constants.data])


def _compute_checksum(constants: ByteArray) -> int:
    """Return the sum of the words of `constants`, each multiplied by a distinct odd number.

    It detects any single corrupt word, and takes less time to verify than the file takes to read.
    """
    total, words = 0, constants.view(np.uint64)
    for start in range(0, len(words), _CHECKSUM_CHUNK_WORDS):
        chunk = words[start : start + _CHECKSUM_CHUNK_WORDS]
        total += int((chunk * (2 * np.arange(start, start + len(chunk), dtype=np.uint64) + 1)).sum())
    return total % 2**64


def get_reference_count(weights: Val, constants: ByteArray) -> Pointer:
    """Return a pointer to the number of states that share `weights`, which is stored after the `constants`."""
    return (weights + len(constants)).cast_to_pointer(INT64)


def read_weights(code: Function, path: Pointer, constants: ByteArray, message: Pointer, failure_result: Val) -> Val:
    """Emit into `code` a read of `constants` from `path` that fills `message` and returns `failure_result` on error.

    Return huge-page-aligned memory that is verified to hold `constants`, with a reference count of 1.
    """
    file, nbytes, digest = code.call("fopen", [path, get_string(code, "rbe")]), len(constants), code.alloca(INT64)
    with code.if_then(file.equals(0)):
        append_message(message, "cannot read weights file '%s': %m", path)
        code.ret(failure_result)
    length = code.constant((nbytes + 8 + HUGE_PAGE_BYTES) & -HUGE_PAGE_BYTES)
    weights = code.call("aligned_alloc", [HUGE_PAGE_BYTES, length])

    def emit_error_if(condition: Val, template: str) -> None:
        with code.if_then(condition):
            append_message(message, template, path)
            call_posix(code, "fclose", file)
            code.call_void("free", [weights])
            code.ret(failure_result)

    emit_error_if(weights.equals(0), f"out of memory: cannot allocate {nbytes} bytes for the weights file '%s'")
    if nbytes >= MIN_HUGE_ALLOCATION_BYTES:
        advise_huge_pages(weights, length)
    lacks_digest = code.call("fread", [digest.cast_to_address(), 1, 8, file]).not_equals(8)
    is_foreign = lacks_digest | digest.load().not_equals(xxhash.xxh3_64_intdigest(constants.data))
    emit_error_if(is_foreign, "'%s' is not this model's weights file: digest mismatch")
    emit_error_if(code.call("fread", [weights, 1, nbytes, file]).not_equals(nbytes), "weights file '%s' is truncated")
    checksum = code.add_variable(0)
    with code.for_range(0, nbytes // 8) as index:
        checksum.value += weights.cast_to_pointer(INT64)[index] * (index * 2 + 1)
    is_corrupt = (call_posix(code, "fgetc", file) >= 0) | checksum.value.not_equals(_compute_checksum(constants))
    emit_error_if(is_corrupt, "weights file '%s' is corrupt: length or checksum mismatch")
    call_posix(code, "fclose", file)
    get_reference_count(weights, constants).store(1)
    return weights
