"""Compare `quantize_module(calibration=)` with ggml's encoders, which get importance from the same tokens.

python bench/calibration_module.py openai-community/gpt2 --work FOLDER [--formats q2_k,q4_k] [--embeddings]

torch scores both against the float model, with float activations, on a text of another kind. The baseline's
scores stay in the work folder. It needs llama-cpp-python.
"""

from __future__ import annotations

import argparse
import copy
import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import divergence
import numpy as np
import torch
from divergence import CALIBRATION_CONTEXT, mean_text, print_row, ratio_text
from gguf_perplexity import SKIPPED

from qbench._calibration.chunks import chunks_of
from qbench._evaluate.models import open_model, use_threads
from qbench.cli.options import parse_list
from qbench.nn import quantize_module
from qbench.nn._modules import kinds
from qbench.peers import ggml
from qbench_kernels.files import atomic_write

BATCH = 4  # windows
DOCUMENTS, DOCUMENT_TOKENS = 72, 255


def log_probabilities(model: Any, windows: np.ndarray) -> Iterator[np.ndarray]:
    for window in torch.from_numpy(windows):
        logits = model(window[None, :-1], use_cache=False, logits_to_keep=len(window) - 1 - SKIPPED).logits
        yield logits[0].log_softmax(-1).numpy()


def sampled_ids(model: Any, end: int) -> torch.Tensor:
    """Documents that the model writes at temperature 1, each after an end token."""
    torch.manual_seed(0)
    starts = torch.full((DOCUMENTS, 1), end)
    return quantize_module(copy.deepcopy(model), "q8_0").generate(
        starts,
        attention_mask=torch.ones_like(starts),
        do_sample=True,
        top_k=0,
        max_new_tokens=DOCUMENT_TOKENS,
        min_new_tokens=DOCUMENT_TOKENS,
        pad_token_id=end,
    )


def importances(model: Any, batches: list[torch.Tensor], path: Path) -> dict[str, np.ndarray]:
    """The mean square of each input of each layer that multiplies, as llama-imatrix collects it."""
    if not path.exists():
        sums: dict[str, Any] = defaultdict(float)

        def collect(name: str, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
            sums[name] += inputs[0].flatten(0, -2).square().sum(0).double().numpy()

        for name, layer in (watched := copy.deepcopy(model)).named_modules():
            if kinds.is_layer(layer) and not isinstance(layer, torch.nn.Embedding):
                layer.register_forward_pre_hook(functools.partial(collect, name))
        for batch in batches:
            watched(batch, use_cache=False)
        with atomic_write(path) as file:
            np.savez(file, **{name: each / sum(map(torch.numel, batches)) for name, each in sums.items()})
    return dict(np.load(path))


def rounded_by_ggml(model: Any, format: str, layers: list[str], importance: dict[str, np.ndarray]) -> Any:
    """A table that is tied to the output layer is rounded once, with that layer's importance."""
    model, done = copy.deepcopy(model), set()
    for name in sorted(layers, key=lambda name: name not in importance):
        if id((layer := model.get_submodule(name)).weight) not in done:
            done.add(id(layer.weight))
            (matrix,) = kinds.matrices(layer, "weight")
            raw = ggml.quantize(matrix.numpy(), format, importance.get(name))
            matrix.copy_(torch.from_numpy(ggml.dequantize(raw, format)))
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Hugging Face name or folder")
    parser.add_argument("--formats", default="q2_k,q3_k,q4_k")
    parser.add_argument("--embeddings", action="store_true", help="also the token table and the output layer")
    divergence.add_options(parser)
    arguments = parser.parse_args()
    use_threads(arguments.threads)
    model, tokenizer = open_model(arguments.model, "float", "cpu")
    home = divergence.model_folder(arguments.work, arguments.model) / "module"
    home.mkdir(exist_ok=True)

    text = arguments.text
    if arguments.sampled:
        text = divergence.sampled_text(tokenizer, home, lambda: sampled_ids(model, tokenizer.eos_token_id))
    ids = chunks_of(tokenizer, divergence.calibration_text(tokenizer, text), CALIBRATION_CONTEXT, None)
    batches, text_name = list(ids.split(BATCH)), divergence.digest(ids.numpy().tobytes())
    importance = importances(model, batches, home / f"importance-{text_name}.npz")
    windows = divergence.scored_windows(tokenizer, arguments.score_text, arguments.windows)
    judge = divergence.Judge(home, windows, lambda: log_probabilities(model, windows))

    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    is_chosen = {
        name: arguments.embeddings if layer in ends else not isinstance(layer, torch.nn.Embedding)
        for name, layer in model.named_modules()
        if kinds.is_layer(layer)
    }
    layers, skipped = ([name for name in is_chosen if is_chosen[name] == flag] for flag in (True, False))

    def theirs(format: str) -> Iterator[np.ndarray]:
        return log_probabilities(rounded_by_ggml(model, format, layers, importance), windows)

    def ours(format: str) -> Iterator[np.ndarray]:
        options = {"precision": "float", "skip": skipped, "calibration": batches}
        return log_probabilities(quantize_module(copy.deepcopy(model), format, **options), windows)

    print(f"{arguments.model}: {len(layers)} layers, calibrated on {ids.numel():,} tokens. {judge.caption}\n")
    print_row("Format", "ggml, with importance", "qbench, calibrated", "Ratio")
    print_row("---", *["--:"] * 3)
    for format in parse_list(arguments.formats):
        name = f"ggml-{format}-{text_name}{'-embeddings' * arguments.embeddings}"
        baseline, cells = judge.divergences(name, functools.partial(theirs, format)), ["", ""]
        if not arguments.baseline_only:
            found = judge.divergences(None, functools.partial(ours, format))
            cells = [mean_text(found), ratio_text(found, baseline)]
        print_row(format, mean_text(baseline), *cells)


if __name__ == "__main__":
    main()
