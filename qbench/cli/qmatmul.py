"""`qbench qmatmul`."""

from __future__ import annotations

import itertools
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from qbench._terminal import printable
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
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Time a model's shapes: {models.HELP}."),
    ] = None,
    gguf: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Time this file's own tensors, one of each kind.")
    ] = None,
    kernel: Annotated[
        list[str] | None, typer.Option(metavar="FILE:NAME", help="Check your own kernel, and time it too.")
    ] = None,
    formats: Annotated[
        list[str] | None, _list_option("--format", "NAME", "GGML formats, or common, or all.", "q4_0")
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
        typer.Option("--peers", help="Also time ggml, ik_llama.cpp, ONNX Runtime, torch's int4 and oneDNN."),
    ] = False,
    ik_lib: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="ik_llama.cpp's libggml.so; implies --peers. Default: $IK_GGML_LIB."
        ),
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Tune our kernels for these cases first.")] = False,
    conditions: recording.Conditions,
    no_save: recording.NoSave = False,
    outputs: recording.Outputs,
) -> None:
    """Time quantized matmul against dense matmul and its peers.

    --shape, --format, --batch, --threads and --precision take lists, as in --format q4_0,q4_k.
    --model, --gguf and --kernel can be repeated.
    """
    import qbench
    from qbench._backends import checked_device
    from qbench._hub import gguf_path
    from qbench.bench.record import Entry
    from qbench.bench.settings import Settings
    from qbench.cli import qmatmul_table
    from qbench.suites import gguf_matrices, user_kernels
    from qbench.suites import qmatmul as suite
    from qbench.suites.qmatmul_spec import CONTRACT, DENSE, PEERS, MatmulSpec, Matrix

    checked_device(device := device.lower())
    on_cpu = device == "cpu"
    if not on_cpu and (threads or precision or ik_lib):
        raise ValueError("--threads, --precision and --ik-lib are for --device cpu")
    if gguf and model:
        raise ValueError("give either --gguf or --model, not both")
    listed = ([each] if os.path.exists(each) else options.parse_list(each) for each in model or ())  # noqa: PTH110
    projections = {name: models.projections(name) for name in itertools.chain(*listed)}
    shapes = options.parse_shapes(shape or ([] if projections or gguf else "4096x11008"))
    chosen = options.parse_formats(formats or ([] if gguf else "q4_0"))
    sources: dict[str, qmatmul_table.Layers] = {
        source: {name: {(s, name): each for s, each in found.items()} for name in chosen}
        for source, found in projections.items()
    }
    tensors: dict[Matrix, qbench.QTensor] = {}
    for file in dict.fromkeys(gguf or ()):
        firsts, names = gguf_matrices.read(gguf_path(file), shapes, chosen)
        tensors |= {matrix: each for matrix, each in firsts.items() if matrix not in tensors}
        sources[file] = {"mixed": names}
    settings = Settings(iters, suite.SECONDS, warmup=0, roofline=True, **conditions.settings())
    spec = MatmulSpec(
        shapes=list(dict.fromkeys([*itertools.chain(*projections.values()), *shapes])),
        formats=chosen,
        batches=options.parse_counts(batch or "1,8,128", "--batch"),
        threads=options.parse_counts(threads, "--threads") if threads else [qbench.get_num_threads()],
        precisions=options.parse_choices(precision or "int8", "--precision", CONTRACT),
        peers=PEERS if on_cpu and (peers or ik_lib) else (),
        dense=DENSE if on_cpu else (),
        ik_library=ik_lib,
        kernels=user_kernels.find(kernel or ()),
        tune=tune,
        callers=settings.callers,
        device=device,
        tensors=tensors,
    )
    print(output.machine_line(spec.threads, device), end="\n\n", flush=True)

    cases: list[list[Entry]] = []
    title = " ".join(["qmatmul", *(Path(source).name for source in sources)])
    with recording.recorded(title, outputs, save=not no_save) as saved:
        try:
            with output.progress() as show:
                for entries in suite.run(spec, settings, show):
                    if "kernel" not in entries[0].parameters and not entries[0].failed:
                        raise ValueError(f"--only left nothing to time: {entries[0].message}")
                    cases.append(entries)
                    saved.add(entries)
        finally:
            if cases:
                print(qmatmul_table.render(cases, sources, "tensors" if gguf else "projections"), flush=True)
    for entry in (broken := suite.broken([entry for entries in cases for entry in entries])):
        name, is_ours = entry.parameters.get("kernel", "qmatmul"), entry.parameters.get("kind") == "ours"
        fault = "breaks the numerical contract" if is_ours and "wrong output" in entry.message else "failed"
        print(f"Error: {printable(name)} {fault} on {qmatmul_table.title(entry)}", file=sys.stderr)
    if broken:
        raise typer.Exit(1)


COMMANDS = (qmatmul,)
GROUP = "Kernels"
