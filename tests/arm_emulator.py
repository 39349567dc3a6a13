"""Runs the generated AArch64 code under unicorn: the whole loop nest, on one thread."""

import ctypes
import io
import itertools
import struct
from unittest import mock

import numpy as np
import unicorn
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_RELOC_TYPE_AARCH64 as RELOCATIONS
from unicorn import arm64_const as arm

from qbench_kernels.codegen import native, threads
from qbench_kernels.cpu import loops, plan

_START, _BYTES, _STACK_BYTES = 1 << 20, 64 << 20, 1 << 20
# The low 12 bits of an address, in units of what the instruction loads.
_LDST128_ABS_LO12_NC = 299
_LOW_BITS_SHIFT = {RELOCATIONS["R_AARCH64_ADD_ABS_LO12_NC"]: 0, _LDST128_ABS_LO12_NC: 4} | {
    RELOCATIONS[f"R_AARCH64_LDST{8 << shift}_ABS_LO12_NC"]: shift for shift in range(4)
}


class ArmMachine:
    def __init__(self):
        self._cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        self._cpu.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX)  # the default model lacks the dot product
        self._cpu.mem_map(_START, _BYTES)
        self._cpu.reg_write(arm.UC_ARM64_REG_CPACR_EL1, 3 << 20)  # turns the vector unit on
        self._free, self._functions = _START + _STACK_BYTES, {}

    def multiply(self, problem, config, panels, x):
        with mock.patch.object(native, "address", self._address), mock.patch.object(native, "function"):
            made = plan.Plan(problem, config)
        nest = loops.Nest.from_address(made.address)
        nest.team = self._place(bytes(ctypes.sizeof(threads.Team)))
        y = self._place(bytes(size := 4 * problem.tokens * problem.rows))
        inputs = map(self._place, (bytes(nest), panels.data.tobytes(), x.tobytes()))
        scratch = self._place(bytes(made.scratch_bytes))
        self._call(self._address(loops.multiply, problem.isa), *inputs, 4 * problem.cols, y, 0, scratch)
        return np.frombuffer(self._cpu.mem_read(y, size), np.float32).reshape(problem.tokens, problem.rows)

    def _call(self, function, *arguments):
        for register, value in zip(itertools.count(arm.UC_ARM64_REG_X0), arguments):
            self._cpu.reg_write(register, value)
        self._cpu.reg_write(arm.UC_ARM64_REG_SP, _START + _STACK_BYTES)
        self._cpu.reg_write(arm.UC_ARM64_REG_LR, _START)
        self._cpu.emu_start(function, _START)

    def _place(self, data):
        address, self._free = self._free, self._free + len(data) + -len(data) % 4096
        self._cpu.mem_write(address, data)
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
            (word,) = struct.unpack("<I", self._cpu.mem_read(at, 4))
            if entry["r_info_type"] == RELOCATIONS["R_AARCH64_ADR_PREL_PG_HI21"]:
                pages = (target >> 12) - (at >> 12)
                word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
            else:
                word |= (target & 0xFFF) >> _LOW_BITS_SHIFT[entry["r_info_type"]] << 10
            self._cpu.mem_write(at, struct.pack("<I", word))
        return text
