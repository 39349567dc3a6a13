"""`qbench imatrix`, against hooks on transformers' models, and against llama-imatrix if it is there."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from family_models import MODELS, byte_tokenizer
from gguf_samples import run
from tiny_models import rewritten

import qbench

TEXT = "Sphinx of black quartz, judge my vow; pack my box with five dozen liquor jugs. " * 2


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return path


def measured(model, text, *options):
    status, _, error = run(
        "imatrix", model, out := text.with_name("imatrix.gguf"), "--text", text, "--context=64", *options
    )
    assert not status, error
    return out


def tensors_of(path):
    return {each.name: each.data for each in gguf.GGUFReader(path).tensors}


def test_the_sums_and_counts_of_matrices_routers_and_experts(family, text):
    exact, path = family("mixtral")
    found, layer, seen = tensors_of(out := measured(path.parent, text)), exact.model.layers[1], {}
    with (
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: seen.update(attention=inputs[0])),
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: seen.update(experts=inputs[:2])),
    ):
        exact(torch.tensor(byte_tokenizer().encode(TEXT)[:128]).view(2, 64))
    x, ids = seen["experts"]
    own = [x[(ids == expert).any(1)] for expert in range(4)]
    both = [(some @ w.T).chunk(2, 1) for some, w in zip(own, layer.mlp.experts.gate_up_proj, strict=True)]
    inputs = {
        "attn_output": [seen["attention"].flatten(0, 1)],
        "ffn_gate_inp": [x],
        "ffn_up_exps": own,
        "ffn_down_exps": [torch.nn.functional.silu(gate) * up for gate, up in both],
    }
    for stem, each in inputs.items():
        sums = torch.stack([some.double().square().sum(0) for some in each]).squeeze(0)
        np.testing.assert_allclose(found[f"blk.1.{stem}.weight.in_sum2"], sums, rtol=1e-3)
        assert found[f"blk.1.{stem}.weight.counts"].ravel().tolist() == list(map(len, each))
    assert len(found) == 2 * 2 * 8
    assert qbench.open_gguf(out).metadata == {
        "general.type": "imatrix",
        "imatrix.datasets": [str(text)],
        "imatrix.chunk_count": 2,
        "imatrix.chunk_size": 64,
    }
    assert (
        "covers 14 of the 16"
        in run("quantize", path, out.with_name("q.gguf"), "--imatrix", out, "--format=q8_0")[1]
    )


def test_a_fused_tensor_counts_its_input_once(family, text, tmp_path):
    path = family("llama")[1]
    apart = tensors_of(measured(path, text, "--chunks=1"))["blk.0.attn_k.weight.in_sum2"].copy()
    tensors = qbench.open_gguf(path).tensors
    names = [f"blk.0.attn_{side}.weight" for side in "qkv"]
    changes = dict.fromkeys(names) | {
        "blk.0.attn_qkv.weight": np.concatenate([tensors[name] for name in names])
    }
    fused = tensors_of(measured(rewritten(path, tmp_path / "fused.gguf", changes), text, "--chunks=1"))
    assert fused["blk.0.attn_qkv.weight.counts"] == 64
    np.testing.assert_array_equal(fused["blk.0.attn_qkv.weight.in_sum2"], apart)


@pytest.mark.skipif(not shutil.which("llama-imatrix"), reason="needs llama.cpp's programs")
@pytest.mark.parametrize("name", MODELS)
def test_llama_imatrix_writes_the_same(family, name, text):
    path, theirs = family(name)[1], text.with_name("theirs.gguf")
    options = ["-c", "64", "-t", "1", "--no-ppl", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    subprocess.run(
        ["llama-imatrix", "-m", path, "-f", text, "-o", theirs, *options], check=True, capture_output=True
    )
    ours = measured(path, text)
    found, wanted = tensors_of(ours), tensors_of(theirs)
    assert list(found) == [key for key in wanted if key.endswith((".in_sum2", ".counts"))]
    for key, values in found.items():
        np.testing.assert_allclose(values, wanted[key], atol=2e-3 * values.max(), strict=True)
    assert qbench.open_gguf(ours).metadata.items() <= qbench.open_gguf(theirs).metadata.items()
    subprocess.run(
        ["llama-quantize", "--imatrix", ours, path, theirs, "q4_0"], check=True, capture_output=True
    )


def test_without_a_text_the_seed_decides(family, tmp_path):
    def written(seed):
        out = tmp_path / "imatrix.gguf"
        status, printed, _ = run(
            "imatrix", family("llama")[1], out, "--context=8", "--chunks=2", f"--seed={seed}"
        )
        assert status == 0 and "on 16 tokens" in printed
        return tensors_of(out)["blk.1.ffn_down.weight.in_sum2"].tobytes()

    assert written(1) == written(1) != written(2)


def test_experts_without_tokens_and_mistakes_are_named(family, text, tmp_path):
    path, out = family("mixtral")[1], tmp_path / "out.gguf"
    router = {"blk.0.ffn_gate_inp.weight": np.zeros((4, 64), np.float32)}
    assert (
        "2 of 4 experts got no token"
        in run("imatrix", rewritten(path, tmp_path / "m.gguf", router), out, "--text", text)[1]
    )
    out.unlink()
    damaged = rewritten(
        path, tmp_path / "nan.gguf", {"blk.1.attn_norm.weight": np.full(64, np.nan, np.float32)}
    )
    mistakes = {
        "not finite": (damaged, out, "--text", text),
        "one of the inputs": (path, text, "--text", text),
        "absent.txt": (path, out, "--text", tmp_path / "absent.txt"),
        "give one with --text": (family("bert")[1], out),
    }
    for message, arguments in mistakes.items():
        status, _, error = run("imatrix", *arguments)
        assert status == 2 and message in error
    assert not out.exists()
