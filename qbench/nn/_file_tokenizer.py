"""The class of a GGUF file's tokenizer. Pickles name it, so it stays importable from here."""

from __future__ import annotations

from qbench._errors import import_for_models
from qbench.nn import _chat

_Backend = import_for_models("transformers").PreTrainedTokenizerFast


# `save_pretrained` writes the class's name, and by this one `AutoTokenizer` finds the base class.
class TokenizersBackend(_Backend):  # type: ignore[misc, valid-type]
    apply_chat_template = _chat.bounded(_Backend.apply_chat_template)
