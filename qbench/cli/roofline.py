"""`qbench roofline`."""

from __future__ import annotations

from typing import Annotated

import typer

from qbench.cli import options, output


def roofline(
    threads: Annotated[
        list[str] | None, typer.Option(metavar="N", help="A list of thread counts. Default: all cores.")
    ] = None,
) -> None:
    """Measure the read bandwidth, and the int8 and float32 peaks."""
    import qbench
    from qbench._measure import machine
    from qbench.bench.roofline import measure

    counts = options.parse_counts(threads, "--threads") if threads else [qbench.get_num_threads()]
    if machine.cold_bytes() > machine.available_memory():
        raise ValueError(f"the bandwidth probe needs {machine.cold_bytes() / 1e9:.1f} GB of free memory")
    heading, rows = output.machine_line(counts), []
    with output.progress() as show:
        for count in counts:
            qbench.set_num_threads(count)
            show(f"measuring with --threads {count}")
            limits = measure(seconds=0.5)
            rows.append(
                (str(count), *(output.figure(n / 1e9) for n in (limits.memory, limits.int8, limits.float32)))
            )
    print(heading, output.table(("threads", "read GB/s", "int8 GOPS", "float32 GFLOPS"), rows), sep="\n\n")


COMMANDS = (roofline,)
