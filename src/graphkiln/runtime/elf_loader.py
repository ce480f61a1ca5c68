"""A loader for relocatable 64-bit ELF object files.

LLVM's own linker would cost every process that only runs models 45 MB and 30 ms.
"""

import ctypes
import mmap
import os
import struct
from typing import NamedTuple

from graphkiln.errors import GraphkilnError
from graphkiln.target import elf

# The names are those of the System V gABI.
SHT_SYMTAB, SHT_RELA, SHT_NOBITS = 2, 4, 8
SHF_WRITE, SHF_ALLOC, STB_GLOBAL = 1, 2, 1
_STUB_BYTES, _GOT_ENTRY_OFFSET = 16, 8

#: The global symbols of this process: the C library and the interpreter.
process = ctypes.CDLL(None, use_errno=True)


class _SectionHeader(NamedTuple):
    """The fields of an ``Elf64_Shdr`` that the loader reads."""

    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int

    def read_data(self, content: bytes) -> bytes:
        return content[self.offset : self.offset + self.size]


def _assign_offsets(sections: list[_SectionHeader], start: int, is_writable: bool) -> tuple[dict[int, int], int]:
    """Lay out the allocated `sections` that match `is_writable`, from offset `start`.

    Return their offsets by section index, and the page boundary after the last.
    """
    offsets, end = {}, start
    for index, section in enumerate(sections):
        if section.flags & (SHF_ALLOC | SHF_WRITE) == SHF_ALLOC | SHF_WRITE * is_writable:
            offsets[index] = end + -end % max(section.alignment, 1)
            end = offsets[index] + section.size
    return offsets, end + -end % mmap.PAGESIZE


class LoadedObject:
    """An object file that is mapped and relocated in this process, until this instance is garbage collected."""

    def __init__(self, content: bytes, imports: dict[str, int]) -> None:
        """Load `content`. Undefined symbols are resolved first in `imports`, and then in the process."""
        machine, table_offset, section_count = struct.unpack_from("<18xH20xQ12xH", content)
        section_table = content[table_offset : table_offset + 64 * section_count]
        sections = list(map(_SectionHeader._make, struct.iter_unpack("<4xIQ8xQQIIQ8x", section_table)))
        symbol_table = next(section for section in sections if section.type == SHT_SYMTAB)
        symbols = list(struct.iter_unpack("<IBxHQ8x", symbol_table.read_data(content)))
        # The image starts with a stub for each symbol, through which code reaches addresses beyond a 32-bit offset.
        code_offsets, code_bytes = _assign_offsets(sections, _STUB_BYTES * len(symbols), is_writable=False)
        data_offsets, total_bytes = _assign_offsets(sections, code_bytes, is_writable=True)
        self._image = image = mmap.mmap(-1, total_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._base, offsets = ctypes.addressof(ctypes.c_char.from_buffer(image)), code_offsets | data_offsets
        for index, offset in offsets.items():
            if sections[index].type != SHT_NOBITS:
                image[offset : offset + sections[index].size] = sections[index].read_data(content)

        #: The address of each exported symbol.
        self.exports: dict[str, int] = {}
        names, targets = sections[symbol_table.link].read_data(content), []
        for index, (name_offset, info, section_index, value) in enumerate(symbols):
            stub_offset, address = index * _STUB_BYTES, self._base + offsets.get(section_index, 0) + value
            targets.append(address if section_index else self._base + stub_offset)
            if info >> 4 == STB_GLOBAL:
                name = names[name_offset : names.index(0, name_offset)].decode()
                if section_index:
                    self.exports[name] = address
                else:
                    address = imports.get(name) or ctypes.addressof(ctypes.c_char.in_dll(process, name))
            image[stub_offset : stub_offset + _STUB_BYTES] = elf.JUMP_STUBS[machine] + address.to_bytes(8, "little")
        for section in sections:
            if section.type == SHT_RELA and section.info in offsets:
                self._apply_relocations(section.read_data(content), offsets[section.info], targets)
        if process.mprotect(ctypes.c_void_p(self._base), ctypes.c_size_t(code_bytes), mmap.PROT_READ | mmap.PROT_EXEC):
            raise GraphkilnError(f"cannot make generated code executable: mprotect: {os.strerror(ctypes.get_errno())}")

    def _apply_relocations(self, relocations: bytes, section_offset: int, targets: list[int]) -> None:
        """Apply the ``Elf64_Rela`` `relocations` to the section at `section_offset`, resolving symbols with `targets`.

        `targets` holds the address of each symbol, or of its stub if it is undefined.
        """
        for relative_offset, kind, symbol, addend in struct.iter_unpack("<QIIq", relocations):
            offset, got_entry = section_offset + relative_offset, self._base + symbol * _STUB_BYTES + _GOT_ENTRY_OFFSET
            target = addend + (got_entry if kind in elf.GOT_RELOCATIONS else targets[symbol])
            if kind in elf.ABSOLUTE_RELOCATIONS:
                struct.pack_into("<Q", self._image, offset, target)
            else:
                (word,) = struct.unpack_from("<I", self._image, offset)
                word = elf.RELOCATION_ENCODERS[kind](word, target, self._base + offset)
                struct.pack_into("<I", self._image, offset, word)
