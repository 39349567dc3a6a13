"""Texts and chats to a file's token ids, and ids back to text, without transformers."""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qbench._errors import import_for_models
from qbench._families.tokens import chat
from qbench._families.tokens.vocabulary import Vocabulary

_BROKEN = "\ufffd"  # what a decoder writes for bytes that are not a whole character
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def built(metadata: Mapping[str, Any]) -> tuple[Vocabulary, Any]:
    """A file's vocabulary, and its tokenizer from the `tokenizers` library."""
    import_for_models("tokenizers")
    from qbench._families.tokens.backend import build

    try:
        vocabulary = Vocabulary(metadata)
        return vocabulary, build(vocabulary)
    except (Warning, MemoryError):
        raise
    except Exception as error:  # the tokenizers library raises Exception itself
        raise ValueError(f"cannot build the tokenizer: {error}") from None


class Codec:
    """Nothing in it changes after it is built, so threads and forked children can share it."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        vocabulary, self._tokenizer = built(metadata)
        templates = vocabulary.chat_template
        self._template = templates.get("default") if isinstance(templates, dict) else templates
        self._named = {name: self._tokenizer.id_to_token(at) for name, at in vocabulary.named_roles().items()}
        self._bos = vocabulary.first if self.encode("")[:1] == [vocabulary.first] else None
        added = self._tokenizer.get_added_tokens_decoder()
        self.controls = {at: each.content for at, each in added.items() if each.special}

    def encode(self, text: str) -> list[int]:
        """With a BOS and an EOS where the file asks for them."""
        return self._ids(text, framed=True)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The conversation, and what starts the assistant's answer."""
        if not self._template:
            raise ValueError("this model has no chat template")
        if not messages:
            raise ValueError("the conversation is empty")
        if wrong := [message for message in messages if not isinstance(message, Mapping)]:
            raise TypeError(f"a message must be a dict with a role and a content, not {wrong[0]!r:.40}")
        # Templates expect a field to be absent where APIs give None.
        turns = [{key: value for key, value in each.items() if value is not None} for each in messages]
        try:
            (rendered,) = chat.render(self._template, [turns], self._named | {"add_generation_prompt": True})
        except Exception as error:  # a template is a program, which can fail in any way
            raise ValueError(f"the model's chat template failed: {error}") from None
        if not (ids := self._ids(rendered.text, framed=False)):
            raise ValueError("the model's chat template gave no text")
        # Some templates leave the BOS to the tokenizer, as llama.cpp lets them.
        return ids if self._bos is None or ids[0] == self._bos else [self._bos, *ids]

    def decode(self, ids: Sequence[int]) -> str:
        """Without the special tokens."""
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def stream(self, prompt: Sequence[int]) -> TextStream:
        return TextStream(self.decode, self._tokenizer.id_to_token, prompt)

    def _ids(self, text: str, *, framed: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the prompt is not valid UTF-8") from None
        return self._tokenizer.encode(text, add_special_tokens=framed).ids


class TextStream:
    """The text that follows a prompt, as its tokens come."""

    def __init__(
        self, decode: Callable[[list[int]], str], spell: Callable[[int], str | None], prompt: Sequence[int]
    ) -> None:
        """`spell` gives a token as its vocabulary has it."""
        self._decode, self._spell = decode, spell
        # Tokens are decoded after the last finished ones: alone, one may lose its leading space.
        self._finished = self._tail(prompt)
        self._pending: list[int] = []
        self._given = 0  # characters of the pending tokens' text
        # SentencePiece's byte tokens go past `decode`, which gives up on a whole run for one bad byte.
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        last = itertools.takewhile(bool, map(self._byte, reversed(prompt[-3:])))
        self._utf8.decode(b"".join(reversed(list(last))))

    def add(self, token: int) -> str:
        """The new text that is now certain."""
        if byte := self._byte(token):
            before = self._held_back()
            self._finished, self._pending, self._given = [token], [], 0
            return before + self._utf8.decode(byte)
        self._pending.append(token)
        text = self._pending_text()
        certain = text.rstrip(_BROKEN)  # a character's other bytes may still come
        new = certain[self._given :]
        self._given += len(new)
        if text and text == certain:
            self._finished, self._pending, self._given = self._pending, [], 0
        return self._utf8.decode(b"", final=bool(text)) + new

    def finish(self) -> str:
        """What `add` has held back."""
        return self._utf8.decode(b"", final=True) + self._held_back()

    def _byte(self, token: int) -> bytes:
        found = _BYTE_TOKEN.fullmatch(spelling := self._spell(token) or "")
        return bytes.fromhex(found[1]) if found and self._decode([token]) != spelling else b""

    def _held_back(self) -> str:
        rest = self._pending_text()[self._given :] if self._pending else ""
        self._given += len(rest)
        return rest

    def _tail(self, prompt: Sequence[int]) -> list[int]:
        """It has text, and starts with a whole character: decoders give up on all bytes of a broken run."""
        size = 4
        while size < len(prompt) and self._decode(list(prompt[-size:]))[:1] in ("", _BROKEN):
            size += max(1, size // 8)
        return list(prompt[-size:])

    def _pending_text(self) -> str:
        before, after = self._decode(self._finished), self._decode(self._finished + self._pending)
        if not after.startswith(before):  # the prompt ended in the middle of a character
            before = before.rstrip(_BROKEN)
        return after[len(before) :]
