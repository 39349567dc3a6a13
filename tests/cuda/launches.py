"""Prints, as JSON, what reaches a launcher. Triton is real down to there, and tensors are on the CPU."""

import json
import sys
from types import SimpleNamespace

import assembly
import torch
import triton

import qbench
from qbench._backends.cuda import CudaStorage, trust
from qbench_kernels.cuda.configs import Gpu


class RecordingGpu(assembly.AbsentGpu):
    def __init__(self):
        super().__init__(90)
        self.utils, self.binaries, self.launches = self, [], []

    def get_device_properties(self, device):
        return {"max_shared_mem": assembly.SHARED_BYTES}

    def load_binary(self, name, *_):
        self.binaries.append(name)
        return name, f"{name} {len(self.binaries)}", 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(*arguments):
            # The grid, the stream and the function; and after Triton's own four, the kernel's arguments.
            self.launches.append([described(each) for each in (*arguments[:5], *arguments[9:])])

        return launch


def described(value):
    return f"{value.numel()} {value.dtype}" if isinstance(value, torch.Tensor) else str(value)


def main():
    triton.runtime.driver.set_active(gpu := RecordingGpu())
    trust.verdicts = SimpleNamespace(is_trusted=lambda *_: True)
    searches, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *arguments, **options: (searches.append(1), run(*arguments, **options))[1]
    on_cpu = qbench.QTensor.from_bytes(bytes(256 * 64 * 18), "q4_0", (256, 2048))
    storage = CudaStorage.build(on_cpu._storage, torch.device("cpu"), Gpu("small", 90, 4))
    w = qbench.QTensor._wrap(storage, on_cpu.shape)

    def call(x):
        gpu.launches.clear()
        searches.clear()
        qbench.qmatmul(x, w)
        return {"launches": gpu.launches[:], "searches": len(searches)}

    halves = {tokens: torch.zeros(tokens, 2048, dtype=torch.float16) for tokens in (33, 64, 65, 129, 256)}
    found = {
        "float16": [[call(x), call(x.clone())] for x in halves.values()],
        "float32": [[call(torch.zeros(tokens, 2048)) for _ in range(2)] for tokens in (1, 2, 16)],
        "binaries": gpu.binaries[:],
        "misaligned": call(torch.zeros(2049)[1:]),
    }
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
