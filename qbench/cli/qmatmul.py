"""`qbench qmatmul`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from qbench.cli import options, output
from qbench.suites import models


def _list_option(flag: str, metavar: str, text: str, default: str | bool = False) -> typer.models.OptionInfo:
    return typer.Option(flag, metavar=metavar, help=f"{text} Default: {default}." if default else text)


def qmatmul(
    shape: Annotated[
        list[str] | None, _list_option("--shape", "ROWSxCOLS", "Outputs by inputs.", "4096x11008")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"Time a layer's projections: {', '.join(models.MODELS)}."),
    ] = None,
    formats: Annotated[
        list[str] | None, _list_option("--format", "NAME", "GGML formats, or all.", "q4_0")
    ] = None,
    batch: Annotated[list[str] | None, _list_option("--batch", "N", "Tokens in a call.", "1,8,128")] = None,
    threads: Annotated[
        list[str] | None, _list_option("--threads", "N", "For every kernel.", "all cores")
    ] = None,
    precision: Annotated[
        list[str] | None, _list_option("--precision", "NAME", "int8 or float.", "int8")
    ] = None,
    iters: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Timed calls of each kernel. Default: calibrated.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where to run.")] = "cpu",
    peers: Annotated[
        bool,
        typer.Option("--peers", help="Also time ggml, ik_llama.cpp, ONNX Runtime and torch's int4 kernel."),
    ] = False,
    ik_lib: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="ik_llama.cpp's libggml.so; implies --peers. Default: $IK_GGML_LIB."
        ),
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Tune our kernels for these cases first.")] = False,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the raw samples, in Google Benchmark's format.")
    ] = None,
) -> None:
    """Time quantized matmul against dense matmul and its peers.

    --shape, --format, --batch, --threads and --precision take lists, as in --format q4_0,q4_k.
    """
    import qbench
    from qbench.bench import record
    from qbench.cli import qmatmul_table
    from qbench.suites import qmatmul as suite
    from qbench.suites.qmatmul_plan import CONTRACT, PEERS, Plan, Result

    _check_device(device)
    projections = {} if model is None else models.projections(model)
    shapes = options.parse_shapes(shape or ([] if projections else "4096x11008"))
    plan = Plan(
        shapes=list(dict.fromkeys([*projections, *shapes])),
        formats=options.parse_formats(formats or "q4_0"),
        batches=options.parse_counts(batch or "1,8,128", "--batch"),
        threads=options.parse_counts(threads, "--threads") if threads else [qbench.get_num_threads()],
        precisions=options.parse_choices(precision or "int8", "--precision", CONTRACT),
        peers=PEERS if peers or ik_lib else (),
        ik_library=ik_lib,
        iterations=iters,
        tune=tune,
    )
    if json:
        record.check_writable(json)
    print(output.machine_line(plan.threads), end="\n\n", flush=True)

    cases: list[list[Result]] = []
    try:
        with output.progress() as show:
            for results in suite.run(plan, lambda step: show(f"[{len(cases) + 1}/{plan.case_count}] {step}")):
                cases.append(results)
    finally:  # an interrupted run keeps its finished cases
        if cases:
            try:
                if json:
                    record.write(json, [result.to_entry() for results in cases for result in results])
            finally:
                print(qmatmul_table.render(cases, projections), flush=True)
    broken = [result for results in cases for result in results if result.failed and result.kind == "ours"]
    for result in broken:
        print(f"Error: {result.kernel} breaks the numerical contract on {result.case}", file=sys.stderr)
    if broken:
        raise typer.Exit(1)


def _check_device(device: str) -> None:
    from qbench.bench import machine

    kind, colon, index = device.lower().partition(":")
    if kind == "cpu" and not colon:
        return
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise ValueError(f"unknown --device {device!r}; choose from cpu, cuda")
    if gpus := machine.gpus():
        raise ValueError(
            f"this machine has a GPU ({gpus[0]}), but this version of qbench has no CUDA kernels"
        )
    raise ValueError("--device cuda needs an NVIDIA GPU, and this machine has none; use --device cpu")


COMMANDS = (qmatmul,)
