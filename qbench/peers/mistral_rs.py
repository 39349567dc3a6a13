"""A GGUF model in mistral.rs, whose Python package takes only text, and one request at a time.

So it gets a tokenizer in which each of the file's tokens is a word, and a chat template that adds nothing.
"""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from qbench._families.tokens.special import PREFIX
from qbench.gguf import open_gguf
from qbench.peers.engine import Engine
from qbench.peers.interface import Unavailable

_SEPARATOR = "\U0010fffd"  # for private use, and so in no token


class MistralRs(Engine):
    def __init__(self, path: Path, threads: int) -> None:
        os.environ.update(RAYON_NUM_THREADS=str(threads), CANDLE_NUM_THREADS=str(threads))
        os.environ.update(MISTRALRS_NO_MMAP="1", HF_HUB_OFFLINE="1")  # a mapped file gets no huge pages
        import mistralrs
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        with open_gguf(path) as file:
            self._api, self._words = mistralrs, list(file.metadata.get(f"{PREFIX}tokens", ()))
        if not self._words:
            raise Unavailable("needs a file with a vocabulary")
        vocabulary = {word: number for number, word in enumerate(self._words)}
        tokenizer = Tokenizer(models.WordLevel(vocabulary, self._words[0]))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(_SEPARATOR, "removed")
        tokenizer.decoder = decoders.ByteLevel()  # it insists on one
        with tempfile.TemporaryDirectory(prefix="qbench-") as folder:
            tokenizer.save(words := str(Path(folder, "tokenizer.json")))
            (template := Path(folder, "chat.jinja")).write_text("{{ messages[0].content }}")
            Path(folder, "model.gguf").symlink_to(path)  # or it would read a config.json beside the file
            model = mistralrs.Which.GGUF(folder, "model.gguf", tokenizer_json=words)
            self._runner = mistralrs.Runner(
                model, prefix_cache_n=0, token_source="none", jinja_explicit=str(template)
            )

    def fill(self, context: np.ndarray, room: int) -> None:
        if context.shape != (1, 0):
            raise Unavailable("qbench drives it only at depth 0 and batch 1")

    def rewind(self) -> None:
        """Each request starts afresh."""

    def run(self, ids: np.ndarray, steps: int) -> None:
        self._request(ids, max_tokens=steps, top_k=1)

    def outputs(self, ids: np.ndarray, length: int) -> np.ndarray:
        answer = self._request(
            ids, max_tokens=1, temperature=1.0, logprobs=True, top_logprobs=len(self._words)
        )
        logits = np.full((1, len(self._words)), np.nan, np.float32)
        for each in answer.logprobs.content[0].top_logprobs:
            logits[0, each.token] = each.logprob
        return logits

    def _request(self, ids: np.ndarray, **options: Any) -> Any:
        messages = [
            {"role": "user", "content": _SEPARATOR.join(self._words[each] for each in ids[0].tolist())}
        ]
        request = self._api.ChatCompletionRequest(messages, "default", ignore_eos=True, **options)
        response = self._runner.send_chat_completion_request(request)
        counts = response.usage.prompt_tokens, response.usage.completion_tokens
        if counts != (ids.shape[1], options["max_tokens"]):
            raise Unavailable("it read {} tokens and wrote {}, unlike the test".format(*counts))
        return response.choices[0]
