"""The engines and the count of their work, on a tiny model of each family."""

import functools
import importlib.util
import os

import numpy as np
import pytest
import torch
from family_models import ONE_OF_EACH, VOCABULARY, family_model, save_checkpoint
from gguf_samples import run
from torch.utils.flop_counter import FlopCounterMode

import qbench
from qbench.peers import llama_engines, mistral_rs, openvino_engine, serving, torch_engines
from qbench.peers.interface import Unavailable
from qbench.suites.model_work import Model
from qbench.suites.throughput_requests import mixed_requests

IDS = np.random.default_rng(1).integers(256, size=(2, 26))
DEPTH = 20  # past every window
# One of each kind of cache and of experts.
KINDS = ["phi3_short", "qwen3_5_moe", "gemma4_moe", "gpt_oss", "lfm2", "bert"]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def made(name, format="f32", **changes):
        folder = save_checkpoint(model := family_model(name, **changes), tmp_path_factory.mktemp("family"))
        path = folder / "model.gguf"
        assert not run("quantize", folder, path, f"--format={format}")[0]
        return model, path, Model(path, qbench.open_gguf(path))

    threads = torch.get_num_threads()
    yield made
    torch.set_num_threads(threads)


def nmse(found, exact):
    return np.square(found - exact).sum() / np.square(exact).sum()


def llama_cpp(path, threads):
    is_embedder = qbench.open_gguf(path).metadata["general.architecture"] == "bert"
    return llama_engines.LlamaCpp(path, threads, flash_attention=True, is_embedder=is_embedder)


needs_llama_cpp = pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="absent")
ENGINES = [
    serving.Qbench,
    torch_engines.Transformers,
    pytest.param(llama_cpp, marks=needs_llama_cpp),
]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", KINDS)
def test_an_engine_goes_back_to_its_depth(family, name, engine):
    model, path, _ = family(name, "q8_0")
    engine, depth = engine(path, qbench.get_num_threads()), DEPTH * (name != "bert")
    output = model(torch.from_numpy(IDS))
    exact = (output.last_hidden_state if name == "bert" else output.logits)[:, -1].numpy()
    engine.fill(IDS[:, :depth], 32)
    found = []
    for length in [IDS.shape[1] - depth] * 2 + [1] * bool(depth):
        engine.rewind()
        found.append(engine.outputs(IDS[:, depth:], length).copy())
        if depth:
            engine.run(IDS[:, :1], 3)
    # Rounding alone can turn a random router to another expert.
    assert max(nmse(each, exact) for each in found) < 0.05
    assert nmse(found[1], found[0]) < 1e-9


@pytest.mark.skipif(not importlib.util.find_spec("openvino_genai"), reason="absent")
def test_openvino_goes_back_to_its_depth_and_gives_only_the_last_logits(family):
    def engine(path, threads):
        made.append(openvino_engine.OpenVino(path, threads, precision="f32"))
        return made[0]

    made = []
    test_an_engine_goes_back_to_its_depth(family, "llama", engine)
    made[0].run(IDS, 1)
    assert list(made[0]._request.get_output_tensor().shape) == [2, 1, VOCABULARY]


@pytest.mark.skipif(not importlib.util.find_spec("mistralrs"), reason="absent")
def test_mistral_rs_reads_the_very_ids(family, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    model, path, _ = family("llama", "q8_0")
    engine, exact = mistral_rs.MistralRs(path, 1), model(torch.from_numpy(IDS[:1])).logits[:, -1].numpy()
    found = engine.outputs(IDS[:1], 1)
    assert nmse(found - found.mean(), exact - exact.mean()) < 0.05
    with pytest.raises(Unavailable, match="depth 0"):
        engine.fill(IDS[:1], 8)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "phi3_short"])
def test_every_run_reads_the_tokens_that_it_is_credited_with(family, steps, name):
    engine = serving.Qbench(family(name, "q8_0")[1], qbench.get_num_threads())
    ids = (
        np.random.default_rng(2)
        .permuted(np.tile(np.arange(256), (26, 1)), axis=1)
        .T[: serving.MOST_RUNNING + 2]
    )
    engine.fill(ids[:, :DEPTH], 8)
    engine.outputs(ids[:, DEPTH:], 1)
    for length, count in ((6, 1), (1, 3), (6, 1)):
        steps.clear()
        engine.run(ids[:, DEPTH : DEPTH + length], count)
        assert sum(map(sum, steps)) == len(ids) * length * count


def test_requests_have_the_stated_lengths_and_any_pair_has_the_mix_of_all():
    requests = mixed_requests(1001, 50)
    lengths = np.array([(len(prompt), new_tokens) for prompt, new_tokens in requests])
    assert (len(requests), *lengths.min(0), *lengths.max(0)) == (1001, 4, 8, 60, 112)
    assert (lengths[:-1].reshape(-1, 2, 2).mean(1) == (32, 60)).all()
    assert requests[:7] == mixed_requests(7, 50)


def test_every_run_of_requests_reads_every_token_once(family, steps):
    path, requests = family("phi3_short", "q8_0")[1], mixed_requests(4, 256)
    together, alone = (
        kind(path, qbench.get_num_threads()) for kind in (serving.Qbench, serving.QbenchOneAtATime)
    )
    prompts, limits = zip(*requests, strict=True)
    wanted = qbench.Engine(path).generate(prompts, max_tokens=limits, ignore_eos=True)
    for engine, widest in ((together, 4), (together, 4), (alone, 1)):
        steps.clear()
        assert [each.tokens for each in engine.serve(requests)] == [each.tokens for each in wanted]
        assert (sum(map(sum, steps)), max(map(len, steps))) == (4 * 92 - 4, widest)
        assert sum(count > 1 for step in steps for count in step) == 4  # the prompts, and no draft


@needs_llama_cpp
@pytest.mark.parametrize("is_unified", [False, True])
def test_llama_cpp_fills_its_steps_and_reuses_its_slots(family, monkeypatch, is_unified):
    model, path, _ = family("mixtral")
    monkeypatch.setattr(llama_engines, "MOST_RUNNING", 3)
    monkeypatch.setattr(llama_engines, "MOST_TOKENS", 40)
    engine = llama_engines.LlamaCpp(path, 1, flash_attention=True, is_embedder=False, is_unified=is_unified)
    requests, sizes, decode = mixed_requests(6, 256), [], engine._decode
    engine._decode = lambda pieces: sizes.append([len(each.tokens) for each in pieces]) or decode(pieces)
    engine.reserve_for(requests)
    for (prompt, new_tokens), (tokens, _) in zip(requests, engine.serve(requests), strict=True):
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        assert len(tokens) == new_tokens
        assert np.mean(logits.argmax(-1).numpy() == tokens) > 0.85  # its cache is in float16
    assert (sum(map(sum, sizes)), sum(sizes[0]), max(map(len, sizes))) == (6 * 92 - 6, 40, 3)


@pytest.mark.skipif(llama_engines.IK_VARIABLE not in os.environ, reason="absent")
def test_ik_llama_cpp_stays_right_after_a_request_has_ended(family):
    model, path, _ = family("llama", "q8_0", head_dim=64)
    engine = llama_engines.IkLlama(path, 1, library=llama_engines.ik_library(None), repack=False)
    engine.reserve_for(requests := mixed_requests(20, 256))
    for (prompt, _), (tokens, _) in zip(requests, engine.serve(requests), strict=True):
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        assert (logits.amax(-1) - logits[range(len(tokens)), tokens]).max() < 0.2


def test_the_float_peer_has_no_layer_of_ours(family):
    model = torch_engines.Transformers(family("qwen3_5_moe", "q8_0")[1], qbench.get_num_threads())._model
    assert {type(module).__module__.partition(".")[0] for module in model.modules()} == {
        "torch",
        "transformers",
    }


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_work_of_a_token_is_what_torch_counts(family, name):
    model, _, found = family(name)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    ids, depth = torch.from_numpy(IDS[:1]), 0 if name == "bert" else 10
    cache = {key: value for key, value in model(ids[:, :depth]).items() if key != "logits"} if depth else {}
    with FlopCounterMode(display=False) as counter:
        model(ids[:, :1] if depth else ids, **cache)
    work = found.work(1, depth, 1 if depth else ids.shape[1], 1)
    # torch counts no step of the delta rule, and a convolution for more positions than it keeps.
    slack = 0.2 if "qwen3_5" in name else 0.02
    assert work.operations == pytest.approx(counter.get_total_flops(), rel=slack)


def test_experts_windows_and_the_last_layer_are_counted_by_hand(family):
    _, path, found = family("gpt_oss", "q8_0")
    tensors = dict(qbench.open_gguf(path).tensors)
    config = family("gpt_oss", "q8_0")[0].config
    experts = sum(t.nbytes for name, t in tensors.items() if "_exps" in name)
    others = sum(t.nbytes for name, t in tensors.items() if "_exps" not in name and "token_embd" not in name)
    assert found.work(1, 0, 1, 1).nbytes == others + experts / 2  # two of four
    assert found.work(2, 0, 1, 1).nbytes == others + experts * 3 / 4
    assert found.work(1, 0, 1, 5).operations > 5 * found.work(1, 0, 1, 1).operations
    position = 2 * 2 * config.num_key_value_heads * config.head_dim
    cached = found.work(1, 100, 1, 1).nbytes - found.work(1, 0, 1, 1).nbytes
    assert cached == position * (100 + config.sliding_window - 1)

    one, many = (found.work(1, 0, length, 1) for length in (1, 9))
    early = [
        t
        for n, t in tensors.items()
        if n.startswith(("blk.0.", "blk.1.attn_")) and isinstance(t, qbench.QTensor)
    ]
    per_token = sum(2 * np.prod(t.shape) / (len(t.shape) - 1) for t in early)
    per_token -= 2 * np.prod(tensors["blk.1.attn_output.weight"].shape)
    packed = [work.operations - work.float_operations for work in (one, many)]
    assert packed[1] - packed[0] == 8 * per_token
    assert packed[0] > per_token + 2 * VOCABULARY * config.hidden_size
