"""Has transformers load each layer of a checkpoint only when the model reaches it, and then forget it.

Its own loader still renames, joins and expands the tensors. It is just given one layer's at a time.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from qbench._errors import import_for_models
from qbench.nn import _private
from qbench.nn._gguf.proof.deferred import Deferred
from qbench.nn._gguf.proof.original import UncheckedError

_LAYER = re.compile(r"\blayers?\.(\d+)\.")
_SCALE = "_scale_inv"
_BYTES_FOR_ONE_MAP = 1 << 25

_Tensors = dict[str, torch.Tensor]


@contextlib.contextmanager
def loading_by_layer() -> Iterator[None]:
    """For the first model that this thread loads. An adapter, which comes next, is loaded whole."""
    with _private.replacing_next_load(_load):
        yield


def _load(model: Any, files: list[str], load: Callable[[Any, _Tensors], Any]) -> Any:
    stored: dict[int | None, list[tuple[_File, str]]] = defaultdict(list)
    for file in map(_File, files):
        for key in file.keys:
            stored[_layer_of(key)].append((file, key))
    spare, empty = copy.deepcopy(model), model.state_dict()  # an adapter will rename the model's own layers
    block = getattr(getattr(model.config, "quantization_config", None), "weight_block_size", None) or ()

    @functools.lru_cache(1)
    def layer(number: int | None) -> _Tensors:
        report = load(spare, tensors_of(number))
        if lost := [key for key in report.unexpected_keys if key.endswith(_SCALE)]:
            raise UncheckedError(f"transformers does not apply {min(lost)}")
        loaded = {name: each for name, each in spare.state_dict().items() if not each.is_meta}
        for name in loaded:
            _private.put(spare, name, empty[name])
        return loaded

    def tensors_of(number: int | None) -> _Tensors:
        # FP8's scales go by two names, of which transformers expands one.
        tensors = {
            re.sub(r"weight_scale$", f"weight{_SCALE}", key): file.tensor(key) for file, key in stored[number]
        }
        for key in tensors:
            if f"{key}{_SCALE}" in tensors and any(
                size > n and size % n for size, n in zip(tensors[key].shape[-2:], block, strict=False)
            ):
                raise UncheckedError(f"transformers misreads the short FP8 blocks at the ends of {key}")
        return tensors

    def loaded(name: str) -> torch.Tensor:
        if _layer_of(name) is None or (tensor := layer(_layer_of(name)).get(name)) is None:
            raise UncheckedError(f"transformers finds no weights that fit {name}")
        return tensor

    def read(name: str, rows: slice) -> torch.Tensor:
        values = tensor.read(rows) if isinstance(tensor := loaded(name), Deferred) else tensor[rows]
        if values.is_floating_point() and values.itemsize == 1:
            raise UncheckedError(f"transformers does not apply the FP8 scales of {name}")
        return values

    # What is wrong with a tensor matters only if the text model uses it.
    report = load(model, tensors_of(None))
    missing = {name for name, each in model.state_dict().items() if each.is_meta}
    ties = [set(pair) for pair in model.all_tied_weights_keys.items()]
    report.missing_keys = missing & {name for tie in ties if tie - missing for name in tie}
    # An adapter may bring a larger embedding, which the head then shares.
    report.missing_keys |= {
        head
        for head, table in model.all_tied_weights_keys.items()
        if {head, table} <= missing and _layer_of(head) is None
    }
    report.mismatched_keys, report.conversion_errors = set(), {}
    for name in missing - report.missing_keys:
        _private.put(
            model, name, Deferred(empty[name].shape, empty[name].dtype, functools.partial(read, name))
        )
    return report


def _layer_of(name: str) -> int | None:
    return int(found[1]) if (found := _LAYER.search(name)) else None


def _is_uncompressed_zip(path: str) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())


class _File:
    """It is mapped anew now and then, since a map keeps every page that has been read."""

    def __init__(self, path: str) -> None:
        self._path, self._bytes_read = path, 0
        self._is_mapped = path.endswith(".safetensors") or _is_uncompressed_zip(path)
        self._get, self.keys = self._open()

    def _open(self) -> tuple[Callable[[str], torch.Tensor], list[str]]:
        if self._path.endswith(".safetensors"):
            file = import_for_models("safetensors").safe_open(self._path, "pt")
            return file.get_tensor, file.keys()
        state = torch.load(self._path, "cpu", weights_only=True, mmap=self._is_mapped)
        return state.__getitem__, list(state)

    def tensor(self, key: str) -> torch.Tensor:
        if (mapped := self._get(key)).ndim < 2:
            return mapped.clone()
        return Deferred(mapped.shape, mapped.dtype, functools.partial(self._rows, key))

    def _rows(self, key: str, some: slice) -> torch.Tensor:
        if self._is_mapped and self._bytes_read > _BYTES_FOR_ONE_MAP:
            self._get, self._bytes_read = self._open()[0], 0
        rows = self._get(key)[some]
        self._bytes_read += rows.nbytes
        return rows
