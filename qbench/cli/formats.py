"""`qbench formats`."""

from __future__ import annotations

from qbench.cli import output

_SHAPE = (256, 1024)


def formats() -> None:
    """List the formats, with their size and their measured error."""
    import numpy as np

    import qbench
    from qbench.suites.workload import nmse
    from qbench_kernels.cpu.panels import layout_for
    from qbench_kernels.cpu.trust import trusted_isa
    from qbench_kernels.formats import BY_NAME

    weights = np.random.default_rng(0).standard_normal(_SHAPE, np.float32)
    rows = []
    with output.progress() as show:
        for index, (name, info) in enumerate(qbench.FORMATS.items(), 1):
            show(f"[{index}/{len(qbench.FORMATS)}] encoding {name}")
            error = f"{nmse(qbench.quantize(weights, name).dequantize(), weights):.2e}"
            layout = layout_for(BY_NAME[name].scheme, trusted_isa().lanes)
            in_memory = 8 * layout.record_bytes / layout.lanes / layout.scheme.block_size
            sizes = (info.bits_per_weight, in_memory, info.block_size, info.block_bytes)
            rows.append((name, *(f"{size:.4g}" for size in sizes), error))
    print(output.table(("format", "bits/weight", "in memory", "block size", "block bytes", "NMSE"), rows))
    print("\nin memory: bits for each weight once the first matmul has repacked them for the CPU.")
    print(f"NMSE: squared error over squared weights, measured now on {weights.size:,} Gaussian weights.")


COMMANDS = (formats,)
GROUP = "Kernels"
