"""The class of a GGUF file's tokenizer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from qbench._errors import import_for_models
from qbench._families.tokens import chat
from qbench._families.tokens.limits import check_limits, without_panics
from qbench._families.tokens.vocabulary import Vocabulary
from qbench.nn import _private
from qbench.nn._pickles import stored

_transformers = import_for_models("transformers")
_Backend = _transformers.PreTrainedTokenizerFast


def _limited(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        check_limits(self.backend_tokenizer, [*arguments, *options.values()])
        with without_panics():
            return method(self, *arguments, **options)

    return call


# `save_pretrained` writes the class's name, and by this one `AutoTokenizer` finds the base class.
@stored
class TokenizersBackend(_Backend):  # type: ignore[misc, valid-type]
    apply_chat_template = chat.bounded(_Backend.apply_chat_template, _transformers.utils.get_json_schema)
    __call__, encode, tokenize = map(_limited, (_Backend.__call__, _Backend.encode, _Backend.tokenize))

    @classmethod
    def around(cls, backend: Any, vocabulary: Vocabulary, *, name_or_path: str) -> TokenizersBackend:
        self = cls.__new__(cls)
        _private.set_backend(self, backend)
        _Backend.__init__(
            self,
            chat_template=vocabulary.chat_template,
            model_max_length=vocabulary.max_length(),
            clean_up_tokenization_spaces=False,
            padding_side="right" if vocabulary.is_for_encoder else "left",  # as generation needs
            model_input_names=[
                "input_ids",
                *["token_type_ids"] * vocabulary.has_token_types,
                "attention_mask",
            ],
        )
        self.name_or_path = name_or_path
        _private.set_framing(self, bos=vocabulary.first is not None, eos=vocabulary.last is not None)
        # Named only now, or transformers would match each in the text, whatever its type in the file.
        named = vocabulary.named_roles()
        self.SPECIAL_TOKENS_ATTRIBUTES = list(dict.fromkeys([*_Backend.SPECIAL_TOKENS_ATTRIBUTES, *named]))
        for role, at in named.items():
            setattr(self, role, backend.id_to_token(at))
        return self

    def add_tokens(self, new_tokens: Any, special_tokens: bool = False) -> int:
        """Each is looked for in the text as that is given, as llama.cpp will once it is exported."""
        tokens = new_tokens if isinstance(new_tokens, list | tuple) else [new_tokens]
        tokens = [
            _transformers.AddedToken(token, normalized=False) if isinstance(token, str) else token
            for token in tokens
            if token
        ]
        return super().add_tokens(tokens, special_tokens)
