"""The one private module that pickles name, so that all others are free to move.

A pickle finds a class or a function by its module and its name. `_STORED` says where each is defined now, and
which module earlier releases wrote for it. Users' files hold these names, so none may ever leave the table.
"""

from __future__ import annotations

import functools
import gc
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Named = TypeVar("_Named", bound=Callable[..., Any])

# The module in `qbench.nn` that old pickles name, the one that has the definitions now, and their names.
_STORED = (
    ("_collectives", "_sharding.collectives", "ColumnShard EmbeddingShard RowShard Split"),
    ("_file_tokenizer", "_gguf.file_tokenizer", "TokenizersBackend"),
    ("_forward", "_native.forward", "NativeForward"),
    ("_fused", "_pickles", "new_layer"),
    ("_generate", "_native.generate", "NativeGenerate new_model"),
    ("_hf_quantizer", "_transformers.quantizer", "QbenchConfig QbenchQuantizer"),
    ("_model_layers", "_modules.model_layers", "HalfEmbedding HalfLinear ScaledEmbedding"),
    ("_model_layers", "_modules.model_layers", "RegroupedQLinear ScaledQLinear"),
    ("_model_layers", "_modules.model_layers", "FloatExperts QExperts"),
    ("_model_layers", "_modules.model_layers", "ClampedExperts GatedExperts OwnGateExperts"),
    ("_model_methods", "_transformers.model_methods", "Anchor get_memory_footprint num_parameters"),
    ("_model_methods", "_transformers.model_methods", "load_adapter refuse_to_save resize_token_embeddings"),
    ("_peft", "_peft", "count_parameters merge unmerge"),
    ("_peft_loading", "_peft_loading", "check_all_applied drop_copies inject_adapter"),
    ("_peft_loading", "_peft_loading", "add_prompt_adapter load_into_text_model"),
    ("_pooling", "_transformers.pooling", "pool save_with_pooling"),
)
_HOMES = {name: f"qbench.nn.{home}" for _, home, names in _STORED for name in names.split()}

# Python imports `qbench.nn`, and with it this file, before it looks for one of the old modules.
sys.modules.update({f"qbench.nn.{old}": sys.modules[__name__] for old, home, _ in _STORED if old != home})


def __getattr__(name: str) -> Any:
    """Imports on demand, since some definitions need transformers, which is optional."""
    if name not in _HOMES:
        raise AttributeError(f"qbench stores nothing by the name {name!r}; a newer release may have saved it")
    return getattr(importlib.import_module(_HOMES[name]), name)


def stored(definition: _Named) -> _Named:
    """Decorates a class or a function of the table, so that pickles look for it here."""
    assert _HOMES.get(definition.__name__) == definition.__module__, "the table lacks it"
    definition.__module__ = __name__
    return definition


def call(name: str, *args: Any) -> Any:
    """For a `__reduce__`, which can name its constructor as a string."""
    return __getattr__(name)(*args)


def new_layer(kind: Any) -> Any:
    """The first release's decoder layers were subclasses, which it saved as transformers' own class."""
    return object.__new__(kind)


def complete_model_being_loaded() -> None:
    """Give a model of the first release, which is being unpickled, what `load_gguf` gives one now.

    Its pickle calls qbench only for its layers, and a layer does not know its model. But pickle makes an
    object before its contents, so the model exists already, with no attributes, and asks itself for
    `__setstate__` once its layers are there. The garbage collector can list the instances of a class.
    """
    generation = sys.modules.get("transformers.generation.utils")
    kinds = generation.GenerationMixin.__subclasses__() if generation else []
    for each in gc.get_referrers(*kinds) if kinds else ():
        if type(each) in kinds and not vars(each):
            vars(each)["__setstate__"] = functools.partial(_complete, each)


def _complete(model: Any, state: dict[str, Any]) -> None:
    del vars(model)["__setstate__"]
    model.__setstate__(state)
    # By name, as in the table: that module is above this one.
    importlib.import_module("qbench.nn._transformers.pretrained").adopt(model)
