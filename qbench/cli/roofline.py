"""`qbench roofline`."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

from qbench.cli import options, output, recording

_PROBES = 50


def roofline(
    threads: Annotated[
        list[str] | None, typer.Option(metavar="N", help="A list of thread counts. Default: all cores.")
    ] = None,
) -> None:
    """Measure the read bandwidth, and the int8 and float32 peaks."""
    import qbench
    from qbench._measure import machine
    from qbench._memory import available_memory
    from qbench.bench.roofline import PeakMeter, Survey

    counts = options.parse_counts(threads, "--threads") if threads else [qbench.get_num_threads()]
    if machine.cold_bytes() > available_memory():
        raise ValueError(f"the bandwidth probe needs {machine.cold_bytes() / 1e9:.1f} GB of free memory")
    heading, rows, doubts = output.machine_line(counts), [], []
    with output.progress() as show:
        for count in counts:
            show(f"measuring with --threads {count}")
            with machine.thread_counts(count, with_torch=False):
                survey = Survey(PeakMeter())
                for _ in range(_PROBES):
                    survey.probe()
                survey.finish()
            rates = (output.figure(rate / 1e9) for rate in dataclasses.astuple(survey.limits))
            rows.append((str(count), *rates))
            if doubt := survey.doubt():
                doubts.append(f"the limits with --threads {count} are doubtful: {doubt}")
    table = output.table(("threads", "read GB/s", "int8 GOPS", "float32 GFLOPS"), rows)
    print(heading, table, sep="\n\n")
    for doubt in doubts:
        recording.warn(doubt)


COMMANDS = (roofline,)
GROUP = "Kernels"
