"""`qbench formats`."""

from __future__ import annotations

from qbench.cli import output

_SHAPE = (256, 1024)


def formats() -> None:
    """List the formats, with their size and their measured error."""
    import numpy as np

    import qbench
    from qbench.suites.workload import nmse
    from qbench_kernels.formats import BY_NAME

    weights = np.random.default_rng(0).standard_normal(_SHAPE, np.float32)
    rows = []
    with output.progress() as show:
        for index, (name, info) in enumerate(qbench.FORMATS.items(), 1):
            error = "no encoder"
            if BY_NAME[name].encoder:
                show(f"[{index}/{len(qbench.FORMATS)}] encoding {name}")
                error = f"{nmse(qbench.quantize(weights, name).dequantize(), weights):.2e}"
            rows.append(
                (name, f"{info.bits_per_weight:.4g}", str(info.block_size), str(info.block_bytes), error)
            )
    print(output.table(("format", "bits/weight", "block size", "block bytes", "NMSE"), rows))
    print(f"\nNMSE: squared error over squared weights, measured now on {weights.size:,} Gaussian weights.")


COMMANDS = (formats,)
