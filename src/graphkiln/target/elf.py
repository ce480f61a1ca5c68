"""The ELF relocations of x86-64 and AArch64, by their psABI names. This module imports no part of the compiler."""

import struct
from collections.abc import Callable

EM_X86_64, EM_AARCH64 = 62, 183
# The relocation types of the two architectures do not overlap, so they share the tables below.
R_X86_64_64, R_X86_64_PC32, R_X86_64_PLT32 = 1, 2, 4
R_X86_64_GOTPCREL, R_X86_64_GOTPCRELX, R_X86_64_REX_GOTPCRELX = 9, 41, 42
R_AARCH64_ABS64, R_AARCH64_PREL32, R_AARCH64_JUMP26, R_AARCH64_CALL26 = 257, 261, 282, 283
R_AARCH64_ADR_PREL_PG_HI21, R_AARCH64_ADD_ABS_LO12_NC, R_AARCH64_LDST8_ABS_LO12_NC = 275, 277, 278
R_AARCH64_LDST16_ABS_LO12_NC, R_AARCH64_LDST32_ABS_LO12_NC, R_AARCH64_LDST64_ABS_LO12_NC = 284, 285, 286
R_AARCH64_LDST128_ABS_LO12_NC, R_AARCH64_ADR_GOT_PAGE, R_AARCH64_LD64_GOT_LO12_NC = 299, 311, 312

#: By machine, 8 bytes of code that jump to the address in the next 8, which also serve as the symbol's GOT entry.
JUMP_STUBS = {EM_X86_64: bytes.fromhex("ff2502000000cccc"), EM_AARCH64: struct.pack("<II", 0x58000050, 0xD61F0200)}
ABSOLUTE_RELOCATIONS = (R_X86_64_64, R_AARCH64_ABS64)
_X86_64_GOT_RELOCATIONS = (R_X86_64_GOTPCREL, R_X86_64_GOTPCRELX, R_X86_64_REX_GOTPCRELX)
GOT_RELOCATIONS = (*_X86_64_GOT_RELOCATIONS, R_AARCH64_ADR_GOT_PAGE, R_AARCH64_LD64_GOT_LO12_NC)


def _encode_pc_relative(_: int, target: int, address: int) -> int:
    return target - address & 0xFFFFFFFF


def _encode_branch(instruction: int, target: int, address: int) -> int:
    return instruction | target - address >> 2 & 0x3FFFFFF


def _encode_page_delta(instruction: int, target: int, address: int) -> int:
    pages = (target >> 12) - (address >> 12)
    return instruction | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _create_page_offset_encoder(shift: int) -> Callable[[int, int, int], int]:
    return lambda instruction, target, _: instruction | (target & 0xFFF) >> shift << 10


#: By relocation type, the function that computes a relocated 32-bit word from the word, the target and its address.
RELOCATION_ENCODERS = {
    **dict.fromkeys((R_X86_64_PC32, R_X86_64_PLT32, *_X86_64_GOT_RELOCATIONS, R_AARCH64_PREL32), _encode_pc_relative),
    **dict.fromkeys((R_AARCH64_JUMP26, R_AARCH64_CALL26), _encode_branch),
    **dict.fromkeys((R_AARCH64_ADR_PREL_PG_HI21, R_AARCH64_ADR_GOT_PAGE), _encode_page_delta),
    **dict.fromkeys((R_AARCH64_ADD_ABS_LO12_NC, R_AARCH64_LDST8_ABS_LO12_NC), _create_page_offset_encoder(0)),
    R_AARCH64_LDST16_ABS_LO12_NC: _create_page_offset_encoder(1),
    R_AARCH64_LDST32_ABS_LO12_NC: _create_page_offset_encoder(2),
    **dict.fromkeys((R_AARCH64_LDST64_ABS_LO12_NC, R_AARCH64_LD64_GOT_LO12_NC), _create_page_offset_encoder(3)),
    R_AARCH64_LDST128_ABS_LO12_NC: _create_page_offset_encoder(4),
}
