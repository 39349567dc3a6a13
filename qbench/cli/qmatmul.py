"""`qbench qmatmul`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from qbench.cli import options, output, recording
from qbench.suites import models


def _list_option(flag: str, metavar: str, text: str, default: str | bool = False) -> typer.models.OptionInfo:
    return typer.Option(flag, metavar=metavar, help=f"{text} Default: {default}." if default else text)


@options.with_groups
def qmatmul(
    *,
    shape: Annotated[
        list[str] | None, _list_option("--shape", "ROWSxCOLS", "Outputs by inputs.", "4096x11008")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"Time a layer's projections: {', '.join(models.MODELS)}."),
    ] = None,
    gguf: Annotated[
        str | None, typer.Option(metavar="FILE", help="Time this file's own tensors, one of each kind.")
    ] = None,
    formats: Annotated[
        list[str] | None, _list_option("--format", "NAME", "GGML formats, or all that we encode.", "q4_0")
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
    device: Annotated[str, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "cpu",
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
    no_save: recording.NoSave = False,
    outputs: recording.Outputs,
) -> None:
    """Time quantized matmul against dense matmul and its peers.

    --shape, --format, --batch, --threads and --precision take lists, as in --format q4_0,q4_k.
    """
    import qbench
    from qbench._backends import checked_device
    from qbench._hub import gguf_path
    from qbench.cli import qmatmul_table
    from qbench.suites import gguf_matrices
    from qbench.suites import qmatmul as suite
    from qbench.suites.qmatmul_plan import CONTRACT, DENSE, PEERS, Plan, Result

    checked_device(device := device.lower())
    on_cpu = device == "cpu"
    if not on_cpu and (threads or precision or ik_lib):
        raise ValueError("--threads, --precision and --ik-lib are for --device cpu")
    if gguf and model:
        raise ValueError("give either --gguf or --model, not both")
    projections = {} if model is None else models.projections(model)
    shapes = options.parse_shapes(shape or ([] if projections or gguf else "4096x11008"))
    chosen = options.parse_formats(formats or ([] if gguf else "q4_0"))
    if gguf:
        tensors, names = gguf_matrices.read(gguf_path(gguf), shapes, chosen)
        layers = {"mixed": names}
    else:
        tensors = {}
        layers = {
            name: {(s, name): each for s, each in projections.items()} for name in chosen if projections
        }
    plan = Plan(
        shapes=list(dict.fromkeys([*projections, *shapes])),
        formats=chosen,
        batches=options.parse_counts(batch or "1,8,128", "--batch"),
        threads=options.parse_counts(threads, "--threads") if threads else [qbench.get_num_threads()],
        precisions=options.parse_choices(precision or "int8", "--precision", CONTRACT),
        peers=PEERS if on_cpu and (peers or ik_lib) else (),
        dense=DENSE if on_cpu else (),
        ik_library=ik_lib,
        iterations=iters,
        tune=tune,
        roofline=on_cpu,
        device=device,
        tensors=tensors,
    )
    print(output.machine_line(plan.threads, device), end="\n\n", flush=True)

    cases: list[list[Result]] = []
    title = " ".join(filter(None, ["qmatmul", model, Path(gguf).name if gguf else None]))
    with recording.recorded(title, outputs, save=not no_save) as saved:
        try:
            with output.progress() as show:
                for results in suite.run(
                    plan, lambda step: show(f"[{len(cases) + 1}/{plan.case_count}] {step}")
                ):
                    cases.append(results)
                    saved.add(result.to_entry() for result in results)
        finally:
            if cases:
                print(qmatmul_table.render(cases, layers, "tensors" if gguf else "projections"), flush=True)
    broken = [result for results in cases for result in results if result.failed and result.kind == "ours"]
    for result in broken:
        print(f"Error: {result.kernel} breaks the numerical contract on {result.case}", file=sys.stderr)
    if broken:
        raise typer.Exit(1)


COMMANDS = (qmatmul,)
