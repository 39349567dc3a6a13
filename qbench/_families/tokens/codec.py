"""Texts and chats to a file's token ids, and ids back to text, without transformers."""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qbench._errors import import_for_models
from qbench._families.tokens import chat
from qbench._families.tokens.limits import check_limits, without_panics
from qbench._families.tokens.pre_tokenizers import SPACE
from qbench._families.tokens.special import TokenType
from qbench._families.tokens.vocabulary import Vocabulary

_BROKEN = "\ufffd"  # what a decoder writes for bytes that are not a whole character
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_MARKER = re.compile(r"<.+>|\[.+\]")  # such as <think>, which is added but not special
# Byte-level BPE writes a byte that Latin-1 can print as itself, and the others from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + at): byte for at, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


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
        self._templates = templates if isinstance(templates, dict) else {"default": templates or ""}
        self._alphabet = vocabulary.pre.alphabet if vocabulary.model == "gpt2" else vocabulary.model
        self._unused = vocabulary.of_types(TokenType.UNUSED)
        self._named = {name: self._tokenizer.id_to_token(at) for name, at in vocabulary.named_roles().items()}
        self._bos = vocabulary.first if self.encode("")[:1] == [vocabulary.first] else None
        added = self._tokenizer.get_added_tokens_decoder()
        self.controls = {at: each.content for at, each in added.items() if each.special}

    def encode(self, text: str) -> list[int]:
        """With a BOS and an EOS where the file asks for them."""
        return self._ids(text, framed=True)

    def encode_part(self, text: str) -> list[int]:
        """Without a BOS or an EOS."""
        return self._ids(text, framed=False)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] | None = None
    ) -> list[int]:
        """The conversation, and what starts the assistant's answer. `tools` are in OpenAI's form."""
        for_tools = self._templates.get("tool_use") if tools is not None else None
        if not (template := for_tools or self._templates.get("default")):
            raise ValueError("this model has no chat template")
        if not messages:
            raise ValueError("the conversation is empty")
        if wrong := [message for message in messages if not isinstance(message, Mapping)]:
            raise TypeError(f"a message must be a dict with a role and a content, not {wrong[0]!r:.40}")
        names = [] if tools is None else _names_of(tools)
        # Templates expect a field to be absent where APIs give None.
        turns = [{key: value for key, value in each.items() if value is not None} for each in messages]
        text = self._rendered(template, turns, tools)
        if names:
            # A name in the text shows that the template wrote it, unless it can have come from elsewhere.
            others = f"{template}{turns}"
            is_shown = any(name in text and name not in others for name in names)
            if not is_shown and text == self._rendered(template, turns, [] if for_tools else None):
                raise ValueError("the model's chat template ignores tools, so the model would not see them")
        if not (ids := self.encode_part(text)):
            raise ValueError("the model's chat template gave no text")
        # Some templates leave the BOS to the tokenizer, as llama.cpp lets them.
        return ids if self._bos is None or ids[0] == self._bos else [self._bos, *ids]

    def decode(self, ids: Sequence[int]) -> str:
        """Without the special tokens."""
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def stream(self, prompt: Sequence[int]) -> TextStream:
        return TextStream(self.decode, self._tokenizer.id_to_token, prompt)

    @property
    def words_start_with_a_space(self) -> bool:
        """Even a text's first, as in SentencePiece."""
        return self._alphabet not in ("bytes", "letters")

    def token_bytes(self) -> list[bytes]:
        """What each token adds to a text, and nothing for one that is special, a marker or unused."""
        if self._alphabet == "bert":
            raise ValueError("the tokens of a WordPiece vocabulary do not spell exact text")
        texts = list(map(self._tokenizer.id_to_token, range(self._tokenizer.get_vocab_size())))
        spellers: dict[str, Callable[[str], bytes]] = {"bytes": _from_letters, "letters": str.encode}
        found = list(map(spellers.get(self._alphabet, _from_piece), texts))
        for at, each in self._tokenizer.get_added_tokens_decoder().items():
            if each.special or _MARKER.fullmatch(each.content):
                found[at] = b""
            elif self._alphabet == "bytes":
                found[at] = each.content.encode()
        for at in self._unused:
            found[at] = b""
        return found

    def _rendered(self, template: str, turns: list[dict[str, Any]], tools: Any) -> str:
        variables = self._named | {"add_generation_prompt": True, "tools": tools}
        try:
            return chat.render(template, [turns], variables)[0].text
        except Exception as error:  # a template is a program, which can fail in any way
            raise ValueError(f"the model's chat template failed: {error}") from None

    def _ids(self, text: str, *, framed: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the prompt is not valid UTF-8") from None
        check_limits(self._tokenizer, text)
        with without_panics():
            return self._tokenizer.encode(text, add_special_tokens=framed).ids


def _names_of(tools: Any) -> list[str]:
    if not isinstance(tools, list | tuple):
        raise TypeError(f"tools must be a list, not {type(tools).__name__}")
    functions = [tool.get("function", tool) if isinstance(tool, Mapping) else None for tool in tools]
    for tool, function in zip(tools, functions, strict=True):
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            form = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            raise TypeError(f"a tool must be a dict such as {form}, not {tool!r:.40}")
    return [function["name"] for function in functions if function]


def _from_piece(text: str) -> bytes:
    return (
        bytes.fromhex(byte[1]) if (byte := _BYTE_TOKEN.fullmatch(text)) else text.replace(SPACE, " ").encode()
    )


def _from_letters(text: str) -> bytes:
    """A token with a character that is no byte's letter is plain text."""
    try:
        return bytes(map(_BYTE_OF_LETTER.__getitem__, text))
    except KeyError:
        return text.encode()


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
