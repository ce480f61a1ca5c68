"""Calls from generated code into the C library, and C strings."""

from collections.abc import Sequence

from graphkiln.ir.dtypes import INT32, INT64, UINT8
from graphkiln.llvm_ir.builder import Function, Pointer, Val

CLOCK_REALTIME, CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE = 0, 1, 6
NANOSECONDS_PER_SECOND = 1_000_000_000
_MADV_HUGEPAGE = 14
#: At least the size of a ``pthread_mutex_t`` or ``pthread_cond_t``. All zeros is their static initializer.
PTHREAD_OBJECT_WORDS = 8
MAX_MESSAGE_BYTES = 1024


def call_posix(code: Function, name: str, *arguments: Pointer | Val | int) -> Val:
    """Emit into `code` a call with `arguments` to the function `name`, which returns a C int."""
    return code.call(name, arguments, INT32)


def call_variadic(code: Function, name: str, fixed_types: str, arguments: Sequence[Val | Pointer]) -> Val:
    """Emit into `code` a call with `arguments` to the variadic function `name`, declared with `fixed_types`.

    `fixed_types` holds the LLVM types of its named parameters.
    """
    code.module.declarations[name] = f"declare i32 @{name}({fixed_types}, ...)"
    return code.emit_value(f"call i32 ({fixed_types}, ...) @{name}({', '.join(map(str, arguments))})", INT32)


def read_clock(code: Function, clock_id: int = CLOCK_MONOTONIC) -> Val:
    """Emit into `code` a read of the clock `clock_id`, and return its time in nanoseconds."""
    timespec = code.alloca(INT64, count=2)
    call_posix(code, "clock_gettime", code.constant(clock_id, INT32), timespec)
    return timespec[0] * NANOSECONDS_PER_SECOND + timespec[1]


def advise_huge_pages(address: Val, length: Val) -> None:
    call_posix(address.code, "madvise", address, length, address.code.constant(_MADV_HUGEPAGE, INT32))


def encode_string(text: str) -> bytes:
    """Encode `text` as UTF-8, with escapes for NUL characters and lone surrogates."""
    return text.replace("\0", r"\x00").encode(errors="backslashreplace")


def get_string(code: Function, text: str | bytes) -> Pointer:
    """Return a pointer to `text` as a NUL-terminated constant of the module of `code`."""
    content = (encode_string(text) if isinstance(text, str) else text) + b"\0"

    def define_constant(name: str) -> None:
        escaped = "".join(f"\\{byte:02x}" for byte in content)
        code.module.globals.append(f'@{name} = private constant [{len(content)} x i8] c"{escaped}"')

    return code.get_symbol(code.module.intern_symbol(content, "string", define_constant))


def format_string(buffer: Pointer, size_bytes: Val | int, template: str | Pointer, *arguments: Val | Pointer) -> None:
    """Emit an ``snprintf`` call that formats `template` with `arguments` into `buffer`, of `size_bytes`."""
    code = buffer.code
    template = get_string(code, template) if isinstance(template, str) else template
    call_variadic(code, "snprintf", "ptr, i64, ptr", [buffer, code.coerce_operand(size_bytes), template, *arguments])


def append_message(message: Pointer, template: str | Pointer, *arguments: Val | Pointer) -> None:
    """Append the printf format `template` with `arguments` to `message`, truncated to `MAX_MESSAGE_BYTES`."""
    length = message.code.call("strlen", [message])
    format_string(message.to(UINT8) + length, MAX_MESSAGE_BYTES - length, template, *arguments)


def is_empty(message: Pointer) -> Val:
    """Return whether the C string `message` has length 0."""
    return message.to(UINT8).load().equals(0)
