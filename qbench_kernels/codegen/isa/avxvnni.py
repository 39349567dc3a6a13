"""AVX-VNNI: the 32-bit byte dot product at 256 bits, as in Intel's client cores since Alder Lake."""

from qbench_kernels.codegen.isa import avx2
from qbench_kernels.codegen.isa.x86 import Vnni

ISA = Vnni(
    "avxvnni",
    rank=2,
    lanes=8,
    registers=16,
    unsigned_weights=True,
    architecture="x86_64",
    features=(*avx2.FEATURES, "avxvnni"),
)
