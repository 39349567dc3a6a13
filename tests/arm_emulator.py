"""Runs the generated AArch64 code under unicorn, on one thread, in this process's own memory."""

import contextlib
import ctypes
import io
from unittest import mock

import numpy as np
import unicorn
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_RELOC_TYPE_AARCH64 as RELOCATIONS
from unicorn import arm64_const as arm

from qbench_kernels.codegen import isa, native, parallel

NEON = isa.known()["neon"]
_BYTES, _STACK_BYTES, _PAGE, _REGION = 64 << 20, 1 << 20, 1 << 12, 1 << 28
# The low 12 bits of an address, in units of what the instruction loads.
_LDST128_ABS_LO12_NC = 299
_LOW_BITS_SHIFT = {RELOCATIONS["R_AARCH64_ADD_ABS_LO12_NC"]: 0, _LDST128_ABS_LO12_NC: 4} | {
    RELOCATIONS[f"R_AARCH64_LDST{8 << shift}_ABS_LO12_NC"]: shift for shift in range(4)
}


class ArmMachine:
    def __init__(self):
        self._cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        self._cpu.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX)  # the default model lacks the dot product
        self._cpu.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)  # for addresses as wide as the host's
        self._cpu.reg_write(arm.UC_ARM64_REG_CPACR_EL1, 3 << 20)  # turns the vector unit on
        self._cpu.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, self._map)
        self._memory, self._functions = np.zeros(_BYTES, np.uint8), {}
        self._end = self._memory.ctypes.data + -self._memory.ctypes.data % _PAGE
        self._free = self._end + _STACK_BYTES

    @contextlib.contextmanager
    def running(self):
        """Within this, kernels are compiled for the emulator, and tables run there."""
        on_host = native.address

        def address(emit, target, *parameters):  # the portable kernels pack and decode the weights
            return (self._address if target.architecture else on_host)(emit, target, *parameters)

        with (
            mock.patch.object(native, "address", address),
            mock.patch.object(parallel, "driver", lambda _: self._run),
        ):
            yield

    def _map(self, cpu, access, address, *_):
        start = address - address % _REGION
        cpu.mem_map_ptr(start, _REGION, unicorn.UC_PROT_ALL, start)
        return True

    def _run(self, slots):
        slots = ctypes.create_string_buffer(slots)
        self._cpu.reg_write(arm.UC_ARM64_REG_X0, ctypes.addressof(slots))
        self._cpu.reg_write(arm.UC_ARM64_REG_SP, self._end + _STACK_BYTES)
        self._cpu.reg_write(arm.UC_ARM64_REG_LR, self._end)
        self._cpu.emu_start(self._address(parallel.run_table, NEON), self._end)

    def _place(self, data):
        address, self._free = self._free, self._free + len(data) + -len(data) % _PAGE
        assert self._free < self._end + _BYTES - _PAGE
        ctypes.memmove(address, data, len(data))
        return address

    def _address(self, *key):
        if key not in self._functions:
            self._functions[key] = self._link(ELFFile(io.BytesIO(native.object_file("kernel", *key))))
        return self._functions[key]

    def _link(self, elf):
        places = {
            index: self._place(section.data())
            for index, section in enumerate(elf.iter_sections())
            if section["sh_flags"] & SH_FLAGS.SHF_ALLOC
        }
        symbols, text = elf.get_section_by_name(".symtab"), places[elf.get_section_index(".text")]
        relocations = elf.get_section_by_name(".rela.text")
        for entry in relocations.iter_relocations() if relocations else ():
            symbol, at = symbols.get_symbol(entry["r_info_sym"]), text + entry["r_offset"]
            assert symbol["st_shndx"] in places, f"the kernel needs {symbol.name}, which nothing links"
            target = places[symbol["st_shndx"]] + symbol["st_value"] + entry["r_addend"]
            word = ctypes.c_uint32.from_address(at)
            if entry["r_info_type"] == RELOCATIONS["R_AARCH64_ADR_PREL_PG_HI21"]:
                pages = (target >> 12) - (at >> 12)
                word.value |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
            else:
                word.value |= (target & 0xFFF) >> _LOW_BITS_SHIFT[entry["r_info_type"]] << 10
        return text + symbols.get_symbol_by_name("kernel")[0]["st_value"]
