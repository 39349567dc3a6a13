"""AVX-512 VNNI: the 32-bit byte dot product at 512 bits, as in Zen 4 and in Xeons since Cascade Lake."""

from qbench_kernels.codegen.isa import avx2
from qbench_kernels.codegen.isa.x86 import Vnni

ISA = Vnni(
    "avx512vnni",
    rank=3,
    lanes=16,
    registers=32,
    unsigned_weights=True,
    architecture="x86_64",
    features=(*avx2.FEATURES, "avx512f", "avx512bw", "avx512vl", "avx512vnni"),
)
