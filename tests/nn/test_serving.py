"""The serving examples in docs/integrations.md, on a tiny model and a server on the loopback address."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import tiny_models
import torch
from manual import example

from qbench.nn import load_gguf, load_tokenizer

BATCH, SAVE, SERVE, CLIENT = (
    example("integrations.md", word) for word in ("generate_batch", "do_sample", "Serve", "OpenAI")
)
# Put before the script, and so also run by the model's process.
WATCH = """
from qbench._decoding.batch import Batch
step = Batch.step
Batch.step = lambda self, calls: (open("stepped", "w").close(), step(self, calls))[1]
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_models.write(tmp_path / "model.gguf", tiny_models.float_model("llama"))


def test_generate_batch(steps):
    exec(BATCH, names := {})
    assert [each.error for each in names["results"].values()] == [None] * 2 and steps


@pytest.fixture
def port():
    exec(SAVE, {})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    Path("serve.py").write_text(WATCH + SERVE.replace("8000", port))
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    with psutil.Popen([sys.executable, "serve.py"], env=offline, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = []
            assert any("Uvicorn running" in (log.append(line) or line) for line in server.stderr), "".join(
                log
            )
            yield port
        finally:
            for process in [*server.children(recursive=True), server] if server.poll() is None else ():
                process.kill()


@pytest.mark.thorough
def test_the_server_answers_as_the_model_does(port, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(CLIENT.replace("8000", port), names := {})
    model, tokenizer = load_gguf("model.gguf"), load_tokenizer("model.gguf")

    def wanted(chat):
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        tokens = model.generate(torch.tensor([ids]), max_new_tokens=20)[0, len(ids) :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    def ask(chat, temperature=0, **options):
        create = names["client"].chat.completions.create
        return create(model="served", messages=chat, max_tokens=20, temperature=temperature, **options)

    assert names["answer"].choices[0].message.content == wanted(names["chat"]) and Path("stepped").exists()
    chats = [[{"role": "user", "content": "the " * n}] for n in range(1, 5)]
    with ThreadPoolExecutor(4) as pool:
        assert [each.choices[0].message.content for each in pool.map(ask, chats)] == list(map(wanted, chats))
    streamed = "".join(
        each.choices[0].delta.content or "" for each in ask(chats[0], stream=True) if each.choices
    )
    assert streamed.rstrip("\ufffd") == wanted(chats[0]).rstrip("\ufffd")
    first, again, other = (ask(chats[0], 1.5, seed=seed).choices[0].message.content for seed in (1, 1, 2))
    assert first == again != other
