"""The graph in the kernel cache: it spares torch, and holds nothing of the file that it came from."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from family_models import family_model, save_checkpoint
from gguf_samples import run
from tiny_models import IDS, float_model, rewritten, write

import qbench
from qbench._capturing import _capture_apart
from qbench._graph import stored
from qbench.nn._gguf import capture
from qbench_kernels import cache

PROMPT = IDS[0].tolist()


@pytest.fixture
def captures(monkeypatch, tmp_path):
    """The graphs that are captured, on a machine that has none stored."""
    made, original = [], capture.capture_file
    monkeypatch.setattr(stored, "_VERSION", str(tmp_path))
    monkeypatch.setattr(
        cache,
        "_path",
        lambda key, path=cache._path: tmp_path / path(key).name if str(tmp_path) in key else path(key),
    )
    monkeypatch.setattr(capture, "capture_file", lambda *given: made.append(original(*given)) or made[-1])
    return made


def answer(path, **options):
    return qbench.Engine(path, **options).generate([PROMPT], max_tokens=4, logprobs=True, ignore_eos=True)[0]


@pytest.mark.parametrize("kind", ["scaled experts", "gemma4_moe", "qwen3_5_moe", "gpt_oss"])
def test_two_files_of_one_config_get_their_own_logits_from_one_graph(captures, tmp_path, kind):
    """Every tensor differs between them: norms, biases, scales, routers, sinks and decays too."""
    for seed in (1, 2):
        exact, path = (
            float_model("mixtral") if kind == "scaled experts" else family_model(kind),
            tmp_path / f"{seed}.gguf",
        )
        for tensor in exact.state_dict().values():
            tensor += 0.05 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
        if kind == "scaled experts":
            write(path, exact, scaled=True)
            scale, head = "blk.1.attn_output.scale", exact.model.layers[1].self_attn.o_proj.weight
            rewritten(path, path, {scale: qbench.open_gguf(path).tensors[scale] * seed})
            head *= seed
        else:
            assert not run("quantize", save_checkpoint(exact, tmp_path / str(seed)), path, "--format=f32")[0]
        found = answer(path, precision="float")
        logits = exact(torch.tensor([PROMPT + found.tokens[:-1]])).logits[0, -4:]
        np.testing.assert_allclose(found.logprobs, logits.log_softmax(-1)[range(4), found.tokens], atol=2e-4)
    assert len(captures) == 1


def test_another_config_type_or_version_and_a_damaged_entry_are_captured_again(
    captures, tmp_path, monkeypatch
):
    wanted = answer(path := write(tmp_path / "m.gguf", float_model("llama")))
    (entry,) = set(tmp_path.iterdir()) - {path}
    for damage in (entry.read_bytes()[:-9], b"", entry.read_bytes().replace(b"q4_0", b"q8_0")):
        entry.write_bytes(damage)
        assert answer(path) == answer(path) == wanted
    assert len(captures) == 4
    assert answer(rewritten(path, tmp_path / "rope.gguf", {"llama.rope.freq_base": 9.0})) != wanted
    assert answer(write(tmp_path / "wide.gguf", float_model("llama"), "Q8_0")) != wanted
    monkeypatch.setattr(stored, "_version", lambda package: "99")
    assert answer(path) == wanted and len(captures) == 7


CHILD = """
import json, sys, qbench
from qbench.cli import main
(answer,) = qbench.Engine(sys.argv[1]).generate([[{"role": "user", "content": "hi"}]], max_tokens=3)
try:
    main(["generate", sys.argv[1], "--prompt=hi", "--chat", "--max-tokens=3"])
finally:
    print(json.dumps([answer.tokens, sorted({"torch", "transformers", "numba"} & sys.modules.keys())]))
"""


def test_a_model_that_this_machine_has_met_starts_without_torch(tmp_path):
    path = write(tmp_path / "m.gguf", float_model("llama"))
    (wanted,) = qbench.Engine(path).generate([[{"role": "user", "content": "hi"}]], max_tokens=3)
    done = subprocess.run([sys.executable, "-c", CHILD, path], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [wanted.tokens, []]


def test_nothing_of_the_process_that_asks_gets_into_a_graph(captures, tmp_path, monkeypatch):
    path = write(tmp_path / "m.gguf", exact := float_model("llama"))
    wanted = exact.generate(IDS, max_new_tokens=4)[0, -4:].tolist()
    monkeypatch.setattr("qbench._capturing._capture_apart", _capture_apart)
    monkeypatch.setattr(f"{type(exact).__module__}.apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    assert exact.generate(IDS, max_new_tokens=4)[0, -4:].tolist() != wanted
    with torch.device("meta"):
        assert answer(path, precision="float").tokens == wanted and not captures


def test_a_tied_head_with_a_scale_of_its_own(tmp_path):
    plain = write(tmp_path / "m.gguf", exact := float_model("llama", tie_word_embeddings=True))
    found = answer(
        rewritten(plain, tmp_path / "scaled.gguf", {"output.scale": np.float32([0.5])}), precision="float"
    )
    assert found.logprobs[0] == pytest.approx(
        float((exact(IDS).logits[0, -1] / 2).log_softmax(0).max()), abs=1e-4
    )
