"""An engine of every family: its answers are transformers', and its bits depend on the text alone."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from embedder_models import KINDS
from family_models import DECODERS, IDS, MODELS, random_model, save_checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import rewritten

import qbench
from qbench import _families
from qbench._decoding.drafts import Drafter
from qbench._decoding.runner import Feed
from qbench._decoding.scheduler import Scheduler
from qbench._graph import program
from qbench.nn import load_gguf
from qbench_kernels.codegen import threads

FURTHER = {"qwen2": {}, "qwen3": {"head_dim": 32}, "mistral": {"sliding_window": 70}}
FURTHER["ministral"] = {
    "sliding_window": 70,
    "head_dim": 16,
    "layer_types": ["full_attention", "sliding_attention"],
}
TEXTS = np.random.default_rng(0).integers(256, size=(3, 560)).tolist()  # past a segment of attention
# The first answer runs from before Phi-3's original context ends to after it.
PROMPTS, OPTIONS = (
    [IDS[0, :12].tolist(), IDS[0].tolist()],
    {"max_tokens": 8, "ignore_eos": True, "logprobs": True},
)
COUNTS = st.sampled_from([1, 2, 7, 16, 70, 150])


def test_every_family_is_here():
    tested = {MODELS[name][0] for name in MODELS} | FURTHER.keys()
    tested |= {model_type for model_type, *_ in KINDS.values()}  # in test_embedders.py
    assert tested == {each.model_type for each in _families.known()}


@pytest.mark.parametrize("name", [*DECODERS, *FURTHER])
def test_a_family(family, convert, tmp_path, monkeypatch, steps, name):
    if name in FURTHER:
        path = convert(save_checkpoint(random_model(name, **FURTHER[name]), tmp_path), "--format=q8_0")
    else:
        path = family(name, "q8_0")[1]
    monkeypatch.setattr(program, "_PARALLEL_WORK", 0)
    assert_answers_match_transformers(path)
    assert_answers_repeat(engine := qbench.Engine(path, draft=None))
    assert_drafts_and_waiting_change_nothing(engine, steps)
    runner = engine._runner
    runner.graph = dataclasses.replace(runner.graph, context=len(TEXTS[0]))

    def feed(context, number, count, kept):
        ids = TEXTS[number][context.length :][:count]
        return Feed(context, ids, min(kept, len(ids)), furthest=len(TEXTS[0]) - 1)

    wanted = [runner.run([feed(runner.cache.empty, n, 560, 560)])[1] for n in range(len(TEXTS))]
    steps = st.tuples(
        st.dictionaries(st.integers(0, 2), st.tuples(COUNTS, st.sampled_from([0, 1, 150])), min_size=1),
        st.sampled_from([1, 2, 3]),
    )

    @settings(max_examples=6)
    @given(st.lists(steps, min_size=3, max_size=7), st.sampled_from([0, 60, 511]))
    def check(steps, head_start):
        contexts = [runner.cache.empty] * len(TEXTS)
        for parts, count in [*[({0: (head_start, 0)}, 2)] * bool(head_start), *steps]:
            monkeypatch.setattr(threads, "_count", count)
            feeds = {n: feed(contexts[n], n, *part) for n, part in parts.items() if contexts[n].length < 560}
            new, logits = runner.run(list(feeds.values()))
            rows = iter(logits)
            for (n, each), contexts[n] in zip(feeds.items(), new, strict=True):
                own = wanted[n][: contexts[n].length][contexts[n].length - each.kept :]
                assert b"".join(itertools.islice(rows, each.kept)) == own.tobytes()

    check()


def assert_answers_match_transformers(path):
    plain = load_gguf(path, precision="float", fuse=False)
    for prompt, answer in zip(
        PROMPTS, qbench.Engine(path, precision="float").generate(PROMPTS, **OPTIONS), strict=True
    ):
        logits = plain(torch.tensor([prompt + answer.tokens[:-1]])).logits.detach()[0, -3:]
        assert logits.argmax(-1).tolist() == answer.tokens[-3:]
        np.testing.assert_allclose(answer.logprobs[-3:], logits.log_softmax(-1).amax(-1), atol=1e-4)


def assert_answers_repeat(engine):
    """Alone, and from a prompt that is not read again."""
    for prompt, answer in zip(PROMPTS, engine.generate(PROMPTS, **OPTIONS), strict=True):
        assert engine.generate([prompt], **OPTIONS) == [
            dataclasses.replace(answer, cached_tokens=len(prompt) - 1)
        ]


def assert_drafts_and_waiting_change_nothing(engine, steps):
    """The model drafts for itself, and the sampler makes some of the looked-up guesses wrong."""
    prompts, runner = [*PROMPTS, [7, 8, 9] * 4], engine._runner
    options = OPTIONS | {"max_tokens": 16, "temperature": 0.3, "seed": 1}

    def answers(small, is_drafted, pages=1000):
        engine._scheduler = Scheduler(runner, Drafter(runner, small, is_timed=False) if is_drafted else None)
        budget = engine._scheduler.batch.budget
        budget.limit = lambda: pages * budget.nbytes_for(1)
        steps.clear()
        return [dataclasses.replace(each, cached_tokens=0) for each in engine.generate(prompts, **options)]

    wanted = answers(None, False)
    assert answers(None, True) == wanted == answers(runner, True)
    assert answers(runner, True, pages=0) == wanted and max(map(len, steps)) == 1


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_conversation_goes_on_although_its_template_rewrites_past_answers(family, name, tmp_path):
    """As Qwen's drops the start of a thought."""
    turns = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template = {"tokenizer.chat_template": turns + "<s>assistant: (thinking)"}
    engine = qbench.Engine(rewritten(family(name, "q8_0")[1], tmp_path / "m.gguf", template))
    chat = [{"role": "user", "content": "x" * 80}]
    engine.generate([chat], max_tokens=70, ignore_eos=True)
    chat += [{"role": "assistant", "content": "y"}, {"role": "user", "content": "z"}]
    assert engine.generate([chat], max_tokens=1)[0].cached_tokens >= 88
