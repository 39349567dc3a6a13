"""quantize_model: all that `qbench quantize` does, but for its table."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from qbench._errors import MissingExtraError, import_for_models
from qbench._families.mixes import find_mix
from qbench._families.read_back import Unrounded, check_read_back
from qbench._families.tensor_types import Override
from qbench._families.tokens.differences import llama_cpp_differences
from qbench._hub import expanded, fetch_if_gguf
from qbench._quantizer import pipeline, resuming
from qbench._quantizer.budget import Budget, parse_size
from qbench._quantizer.imatrix import read_imatrix
from qbench._quantizer.pipeline import Step
from qbench._quantizer.source import Source
from qbench.gguf import open_gguf
from qbench.gguf._writer import checked_target
from qbench_kernels.codegen.threads import get_num_threads, set_num_threads

if TYPE_CHECKING:
    from qbench._quantizer.measured import Measurements

_MIX, _TOKENS = "q4_k_m", 16384
_NAMES_SHOWN = 8

PathLike = str | os.PathLike[str]


class TensorReport(NamedTuple):
    name: str
    shape: tuple[int, ...]
    source_type: str
    type: str
    wanted: str  # unlike `type` if the rows needed a fallback
    nbytes: int
    nmse: float | None  # None if nothing was rounded


@dataclass(frozen=True)
class Report:
    format: str  # the mix, or after `size` the type of most weights
    nbytes: int  # of the whole file
    tensors: list[TensorReport]
    nmse: float | None  # of all converted tensors
    notes: list[str]


def quantize_model(
    source: PathLike,
    out: PathLike,
    *,
    format: str | None = None,
    size: int | str | None = None,
    calibrate: bool = False,
    text: PathLike | None = None,
    tokens: int | None = None,
    seed: int = 0,
    tensor_type: str | Sequence[str] | Mapping[str, str] = (),
    imatrix: PathLike | None = None,
    pure: bool = False,
    allow_requantize: bool = False,
    pre_tokenizer: str | None = None,
    threads: int | None = None,
    dry_run: bool = False,
    proof: bool = True,
    progress: Callable[[str], object] = lambda line: None,
) -> Report:
    """Quantize a GGUF file or a Hugging Face checkpoint, by path or Hub name, into the GGUF file `out`.

    The options are those of `qbench quantize`, and `format` is "q4_k_m" unless there is a `size`.
    `progress` gets a line for each step. With `proof`, the file is compared with its source before it
    takes the place of `out`. After an error, `out` is as it was.
    """
    most = None if size is None else parse_size(str(size))
    if most is not None and (format is not None or pure):
        raise ValueError("--size chooses the types itself, so it takes no --format or --pure")
    if calibrate and imatrix:
        raise ValueError("--calibrate measures all that an importance matrix has, so it takes no --imatrix")
    if (text or tokens) and not calibrate and most is None:
        raise ValueError("--text and --tokens are for --calibrate and --size")
    tokens = _TOKENS if tokens is None else tokens
    _check_range("tokens", tokens, 4, 1 << 20)
    _check_range("seed", seed, 0, 2**32 - 1)
    mix, overrides = find_mix(_MIX if format is None else format), _overrides(tensor_type)
    text_path = expanded(text) if text else None
    imatrix_path = expanded(_located(imatrix)) if imatrix else None
    target = checked_target(expanded(out))
    if text_path:
        text_path.stat()  # a dry run may never read it
    importance = read_imatrix(imatrix_path) if imatrix_path else None

    with _using_threads(threads), contextlib.ExitStack() as stack:
        model = pipeline.open_source(_located(source), pre_tokenizer)
        pipeline.check_is_no_input(target, [*model.files, imatrix_path, text_path])
        steps = pipeline.choose_types(
            model,
            mix if most is None else find_mix("f32"),  # which any tensor may take, until the budget chooses
            overrides=overrides,
            imatrix=importance,
            pure=pure,
            requantize=allow_requantize,
            calibrated=calibrate,
        )
        metadata = pipeline.output_metadata(model, mix, imatrix_path)
        unchecked: list[str] = []
        notes = llama_cpp_differences(metadata)

        @functools.cache
        def measurements() -> Measurements:
            from qbench._quantizer.measured import Measurements

            stack.enter_context(_using_torch_threads(threads))
            folder = stack.enter_context(resuming.folder_beside(target, resumes=not dry_run))
            made = Measurements(model, folder, text_path, tokens, seed, progress)
            count = made.windows.numel()
            notes.append(
                f"Measured on {count:,} tokens{', as the text has no more' * (2 * count <= tokens)}."
            )
            return made

        if most is not None:
            budget = Budget(most, steps, metadata, overrides, allow_requantize)
            mix = measurements().spend(budget) if budget.has_choice else budget.spend({})
            metadata = pipeline.output_metadata(model, mix, imatrix_path)
        if calibrate and not any(step.packs for step in steps):
            notes.append("No tensor is quantized, so there is nothing to calibrate.")
        elif calibrate and not dry_run:
            shortfalls = measurements().calibrate(steps)
            notes.append("Calibration raises the weights' NMSE, to lower the error of the model's outputs.")
            notes += itertools.starmap(_shortfall_note, shortfalls.items())
        elif imatrix:
            guided = [step.importance is not None for step in steps if step.packs]
            notes.append(
                f"The importance matrix covers {sum(guided)} of the {len(guided)} quantized tensors."
            )
        elif mix.needs_importance and not calibrate and most is None:
            notes.append(f"With so few bits, {mix.name} needs --calibrate or --imatrix to be of use.")
        if not dry_run:

            def check(written: Path) -> None:
                progress("comparing the file with its source")
                note, unchecked[:] = _prove(written, model, steps, metadata, threads)
                notes.append(note)

            pipeline.write_gguf(
                target, steps, metadata, _announcer(steps, progress), check if proof else None
            )
    for sentence in unchecked:
        warnings.warn(sentence, stacklevel=2)
    name = mix.name if most is None else mix.base
    return Report(
        name, pipeline.output_size(steps, metadata), list(map(_reported, steps)), _nmse(steps), notes
    )


def _check_range(name: str, value: int, least: int, most: int) -> None:
    if value not in range(least, most + 1):
        raise ValueError(f"--{name} must be a whole number from {least} to {most}, not {value!r}")


def _overrides(given: str | Sequence[str] | Mapping[str, str]) -> list[Override]:
    if isinstance(given, Mapping):
        given = [f"{pattern}={kind}" for pattern, kind in given.items()]
    return list(map(Override.parse, [given] if isinstance(given, str) else given))


def _located(name: PathLike) -> str:
    """A text may be a name on the Hub, and a Path never is."""
    return fetch_if_gguf(name) if isinstance(name, str) else str(expanded(name).absolute())


@contextlib.contextmanager
def _using_threads(
    count: int | None, get: Callable[[], int] = get_num_threads, put: Callable[[int], None] = set_num_threads
) -> Iterator[None]:
    if count is None:
        yield
        return
    before = get()
    put(count)
    try:
        yield
    finally:
        put(before)


def _using_torch_threads(count: int | None) -> contextlib.AbstractContextManager[None]:
    import torch

    return _using_threads(count, torch.get_num_threads, torch.set_num_threads)


def _announcer(steps: list[Step], progress: Callable[[str], object]) -> Callable[[int], None]:
    done = [0, *itertools.accumulate(math.prod(step.source.shape) for step in steps)]

    def announce(index: int) -> None:
        step, share = steps[index], done[index] / done[-1]
        progress(f"[{index + 1}/{len(steps)}] {share:4.0%} {step.source.name} to {step.type.name}")

    return announce


def _prove(
    written: Path, source: Source, steps: list[Step], metadata: dict[str, Any], threads: int | None
) -> tuple[str, list[str]]:
    """Returns a note of what agrees, and warnings of what could not be compared."""
    with open_gguf(written) as file:
        check_read_back(
            file, metadata, [Unrounded(s.source, s.importance, s.fitted is not None) for s in steps]
        )
        if not source.folders:
            return "The file has its source's metadata and tensors, but for rounding. Neither was run.", []
        try:
            for package in ("torch", "transformers"):
                import_for_models(package)
        except MissingExtraError as error:
            return "The file has the tensors that were meant.", [f"not checked: all else, since {error}"]
        from qbench.nn._gguf.proof import prove
        from qbench.nn._gguf.proof.checkpoint import Checkpoint

        rounded = [step.source for step in steps if step.converts and step.type.name != "f32"]
        with _using_torch_threads(threads):
            agreed, unchecked = prove(file, rounded, Checkpoint(*source.folders))
    return (
        f"The file agrees with its source in: {', '.join(agreed) or 'nothing that could be checked'}.",
        unchecked,
    )


def _shortfall_note(shortfall: str, names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return f"{shortfall[0].upper()}{shortfall[1:]}: {', '.join(names[:_NAMES_SHOWN])}{more}."


def _nmse(steps: Sequence[Step]) -> float | None:
    total = sum(step.squared_weights for step in steps)
    return sum(step.squared_error for step in steps) / total if total else None


def _reported(step: Step) -> TensorReport:
    source, kind = step.source, step.type.name
    return TensorReport(
        source.name, source.shape, source.type.name, kind, step.wanted, step.nbytes, _nmse([step])
    )
