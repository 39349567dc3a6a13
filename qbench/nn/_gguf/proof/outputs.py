"""Comparing what a file and its source compute, a layer at a time.

Each of the file's layers gets the source's inputs, so errors do not add up, and the first is the one named.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from gguf import PoolingType
from torch import nn

from qbench._families.pooled import dense_shapes
from qbench._families.read_back import MismatchError
from qbench.nn import _private
from qbench.nn._gguf.proof.original import Original, UncheckedError, asking

_TOKENS = 16  # and twice as many with experts, so that more of them run
_WINDOW = 5  # a real one is compared as a number, and then replaced by one that a short text outgrows
_TOLERANCE = 2e-3  # of what a layer adds to a token
_NOISE = 1e-5  # of a token's whole length, which float32 may lose
_ROUTING_TIES = 1  # tokens in a layer for which the last digit may choose another expert
_ANGLE_NOISE = 3e-7  # for each position, since frequencies are float32
_KEPT = 1024  # values from each module, by which to name it
_POOLINGS = {
    PoolingType.NONE: "none",
    PoolingType.MEAN: "mean",
    PoolingType.CLS: "cls",
    PoolingType.LAST: "lasttoken",
    PoolingType.RANK: "rank",
}


def compare_pooling(metadata: Mapping[str, Any], original: Original) -> None:
    found = _POOLINGS.get(metadata.get(f"{metadata['general.architecture']}.pooling_type", PoolingType.NONE))
    _compare_values("the pooling", original.pooling(), found)


def compare_context(written: Any, original: Original) -> None:
    wanted = original.config().max_position_embeddings
    _compare_values("the context length", wanted, written.config.max_position_embeddings)


def _compare_values(subject: str, wanted: Any, found: Any) -> None:
    are_floats = isinstance(wanted, float) and isinstance(found, float)
    if not (math.isclose(wanted, found, rel_tol=1e-6) if are_floats else wanted == found):
        raise MismatchError(f"{subject}: the source has {wanted}, and the file {found}")


@dataclass
class _Call:
    """What one layer took and gave."""

    x: torch.Tensor
    rope: Any  # cosines and sines, or None
    window: int | None
    y: Any = None
    inner: dict[str, torch.Tensor] = field(default_factory=dict)  # in the order in which they came


class _Reached(Exception):
    """Ends a forward early."""


class _Side:
    """One of the two models, with hooks that note each layer's call."""

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config.get_text_config()
        self.stack, self.layers = _decoder(model)
        self.calls: list[_Call] = []
        window = getattr(self.config, "sliding_window", None)
        self._window = window if window and window < self.config.max_position_embeddings else None
        if self._window:
            self.config.sliding_window = _WINDOW
        self.config.pad_token_id = getattr(self.config, "pad_token_id", None) or 0  # Gemma 4 needs one
        model.config.return_dict = self.config.return_dict = True
        _private.set_eager(model.config)

    def run(
        self, ids: torch.Tensor, positions: torch.Tensor, before: Any = None, after: Any = None
    ) -> torch.Tensor:
        """`before` and `after` get each layer's number and call, and may change what it takes or gives."""

        def enter(layer: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
            mask = kwargs.get("attention_mask")
            slides = isinstance(mask, torch.Tensor) and mask.ndim == 4 and bool(mask[0, 0, -1, 0] < 0)
            call = _Call(args[0].clone(), kwargs.get("position_embeddings"), self._window if slides else None)
            self.calls.append(call)
            if before:
                before(len(self.calls) - 1, call)
            rope = {} if call.rope is None else {"position_embeddings": call.rope}
            return (call.x.clone(), *args[1:]), kwargs | rope

        def leave(layer: nn.Module, args: Any, output: Any) -> Any:
            (call := self.calls[-1]).y = _first(output).clone()
            if after:
                after(len(self.calls) - 1, call)
            return (call.y.clone(), *output[1:]) if isinstance(output, tuple) else call.y.clone()

        def note(name: str, module: nn.Module, args: Any, output: Any) -> None:
            if isinstance(values := _first(output), torch.Tensor):
                self.calls[-1].inner[name] = values.flatten()[-_KEPT:].float().clone()

        self.calls = []
        with contextlib.ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(leave))
                for name, module in list(layer.named_modules())[1:]:
                    hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
            # With a mask, a gap between positions is not taken for the start of another text.
            inputs = {"attention_mask": torch.ones_like(ids), "position_ids": positions, "use_cache": False}
            if types := getattr(self.config, "type_vocab_size", 0):
                inputs["token_type_ids"] = torch.arange(ids.shape[1])[None] % types
            return self.model(input_ids=ids, **inputs)[0]

    def first_rope(self, position: int) -> Any:
        def stop(number: int, call: _Call) -> None:
            raise _Reached

        with contextlib.suppress(_Reached):
            self.run(torch.zeros((1, 2), dtype=torch.long), torch.tensor([[1, position]]), stop)
        return self.calls[0].rope


def compare_outputs(written: Any, original: Original) -> None:
    with asking("running it in transformers"):
        source = _Side(original.model())
        if hasattr(source.model, "pooler"):  # no embedder uses it, and many checkpoints lack its weights
            source.model.pooler = None
        ids, positions = _inputs(source.model, written.config.vocab_size, original)
        ropes = {at: source.first_rope(at) for at in _switching_positions(source.config)}
        wanted = source.run(ids, positions)
    if not wanted.isfinite().all():
        raise UncheckedError("its own outputs are not finite")
    if source.model.config.model_type == "gemma3" and (cap := source.config.final_logit_softcapping):
        wanted = cap * torch.tanh(wanted / cap)  # as its text model does, and the class for images forgets
    ranks = getattr(written.config, "pooling", None) == "rank"
    has_head = ranks or source.model.get_output_embeddings() is not None
    names = {part.module: part.stem for part in written.file_parts}
    names = {module: names[name] for name, module in written.named_modules() if name in names}
    file = _Side(written if has_head else written.base_model)
    _compare_values("the number of layers", len(source.layers), len(file.layers))
    _compare_epsilons(source.stack, file.stack)
    for at, rope in ropes.items():
        _compare_ropes(0, rope, file.first_rope(at), torch.tensor([[1, at]]))

    def before(number: int, call: _Call) -> None:
        theirs = source.calls[number]
        _compare_tokens("the embeddings of a text", theirs.x, call.x, theirs.x)
        _compare_values(f"the sliding window of layer {number}", theirs.window, call.window)
        _compare_ropes(number, theirs.rope, call.rope, positions)
        call.x, call.rope = theirs.x, theirs.rope

    def after(number: int, call: _Call) -> None:
        theirs, layer = source.calls[number], file.layers[number]
        ties = _ROUTING_TIES * any("experts" in name for name in call.inner)
        place = f"the output of {_first_to_differ(theirs, call, layer, names)}layer {number}"
        _compare_tokens(place, theirs.y, call.y, theirs.y - theirs.x, ties)
        call.y = theirs.y

    found = file.run(ids, positions, before, after)
    if ranks:  # one row for the whole text
        wanted = wanted[:, -1, original.answers()] if wanted.ndim == 3 else wanted
        # A file has a zero for "no" where its source has one score.
        wanted, found = (
            nn.functional.pad(wanted, (0, (wanted.shape[1], found.shape[1]) == (1, 2)))[None],
            found[None],
        )
    _compare_each("the logits" if has_head else "the last norm's output", wanted[0].T, found[0].T, "column")
    if ranks or not (has_head and written.config.tie_word_embeddings):  # or the logits have covered them
        _compare_embeddings(source.model, written)


def compare_dense_steps(written: Any, original: Original) -> None:
    wanted = found = torch.eye(written.config.hidden_size)
    for step in original.dense_steps():
        wanted = step(wanted)
    for name in dense_shapes(vars(written.config)):
        found = getattr(written, name)(found)
    _compare_each("the Dense steps", wanted, found, "column")


def _decoder(model: Any) -> tuple[nn.Module, nn.ModuleList]:
    """The module that has both the embedding and the layers, and these. A model of images has others too."""
    table = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is table)
    while path:
        stack = model.get_submodule(path := path.rpartition(".")[0])
        for name, module in stack.named_modules():
            if name in ("layers", "encoder.layer"):
                return stack, module
    raise UncheckedError("its layers cannot be found")


def _inputs(model: Any, vocabulary: int, original: Original) -> tuple[torch.Tensor, torch.Tensor]:
    """A sentence and then any tokens. Half of the positions follow each other, and half reach to the last."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    first = 0 if (padding := getattr(table, "padding_idx", None)) is None else padding + 1  # as in RoBERTa
    context = model.config.get_text_config().max_position_embeddings - first
    has_experts = any(name.endswith("experts") for name, _ in model.named_modules())
    count, ids = min(_TOKENS * (1 + has_experts), context), []
    with contextlib.suppress(UncheckedError, StopIteration):
        if original.has_tokenizer:
            ids = next(original.tokenizers()).encode("Rivers run to the sea, but 12 don't.")
    ids = [at for at in ids if at < vocabulary][: count // 2] + torch.linspace(
        1, 0.8 * vocabulary, count
    ).tolist()
    near = count // 2
    far = torch.linspace(near, context - 1, count - near, dtype=torch.float64).long()
    return torch.tensor([ids[:count]]).long(), first + torch.cat([torch.arange(near), far])[None]


def _switching_positions(config: Any) -> list[int]:
    """LongRoPE has other frequencies up to its original context than beyond it."""
    original = (getattr(config, "rope_parameters", None) or {}).get("original_max_position_embeddings")
    return [original - 1, original] if original and original < config.max_position_embeddings else []


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def _compare_epsilons(source: nn.Module, written: nn.Module) -> None:
    """A wrong one hardly shows in the outputs of a short text."""
    modules = dict(written.named_modules())
    for name, module in source.named_modules():
        for attribute in ("eps", "variance_epsilon"):
            if hasattr(module, attribute) and hasattr(modules.get(name), attribute):
                wanted, found = (float(getattr(each, attribute)) for each in (module, modules[name]))
                _compare_values(f"the epsilon of {name}", float(f"{wanted:.6g}"), float(f"{found:.6g}"))


def _compare_ropes(layer: int, wanted: Any, found: Any, positions: torch.Tensor) -> None:
    _compare_values(f"whether layer {layer} has RoPE", wanted is not None, found is not None)
    for theirs, ours in zip(wanted or (), found or (), strict=True):
        _compare_values(f"the width of RoPE in layer {layer}", theirs.shape[-1], ours.shape[-1])
        is_off = (theirs - ours).abs().amax(-1)[0] > _NOISE + _ANGLE_NOISE * positions[0] * theirs.abs().max()
        if is_off.any():
            raise MismatchError(f"the RoPE of layer {layer}, at position {int(positions[0, is_off][0])}")


def _compare_tokens(
    place: str, wanted: torch.Tensor, found: torch.Tensor, scale: torch.Tensor, ties: int = 0
) -> None:
    _compare_values(f"the width of {place}", wanted.shape[-1], found.shape[-1])
    errors, sizes = (found - wanted).norm(dim=-1), scale.norm(dim=-1)
    is_off = ~(errors <= _TOLERANCE * sizes + _NOISE * wanted.norm(dim=-1))
    if is_off.sum() > ties:
        raise MismatchError(f"{place}, by {float((errors / sizes)[is_off].max()):.1%}")


def _compare_each(place: str, wanted: torch.Tensor, found: torch.Tensor, row: str, first: int = 0) -> None:
    """Row by row, so that one wrong token of a large vocabulary shows."""
    _compare_values(f"the shape of {place}", tuple(wanted.shape), tuple(found.shape))
    sizes = wanted.norm(dim=1)
    if (is_off := ~((found - wanted).norm(dim=1) <= _TOLERANCE * (sizes + sizes.median()))).any():
        raise MismatchError(f"{place}, first in {row} {first + int(is_off.nonzero()[0])}")


def _compare_embeddings(source: Any, written: Any) -> None:
    step = max(1, (1 << 21) // written.config.hidden_size)
    for ids in torch.arange(written.config.vocab_size).split(step):
        with asking("running it in transformers"):
            wanted = source.get_input_embeddings()(ids)
        _compare_each("the embeddings", wanted, written.get_input_embeddings()(ids), "token", int(ids[0]))


def _first_to_differ(theirs: _Call, ours: _Call, layer: nn.Module, stems: Mapping[Any, str]) -> str:
    """The start of a phrase, such as "mlp.up_proj (blk.0.ffn_up) in "."""
    for name, found in ours.inner.items():
        wanted = theirs.inner.get(name)
        if (
            wanted is not None
            and wanted.shape == found.shape
            and (found - wanted).norm() > _TOLERANCE * wanted.norm()
        ):
            stem = stems.get(layer.get_submodule(name))
            return f"{name}{f' ({stem})' if stem else ''} in "
    return ""
