"""Plain 128-bit vectors, which LLVM lowers to whatever the CPU has."""

from qbench_kernels.codegen.isa.base import Isa

ISA = Isa("portable", rank=0, lanes=4, registers=16)
