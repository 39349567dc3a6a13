"""`qbench.Engine` against the float model in transformers."""

import dataclasses
import itertools
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import torch
from tiny_models import IDS, float_model, rewritten, write

import qbench
from qbench._graph import program
from qbench.nn import load_tokenizer

PROMPT, CHAT = IDS[0].tolist(), [{"role": "user", "content": "hi"}]
SAMPLED = {"temperature": 1.5, "max_tokens": 20, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    exact = float_model("llama")
    return write(tmp_path_factory.mktemp("engine") / "m.gguf", exact), exact


@pytest.fixture
def engine(file):
    return qbench.Engine(file[0], draft=None)


def uncached(completions):
    return [dataclasses.replace(each, cached_tokens=0) for each in completions]


def forcing(engine, monkeypatch, tokens):
    """The engine answers with these tokens."""
    remaining = iter(tokens)
    monkeypatch.setattr("qbench._decoding.sampling.Sampler.choose", lambda *_: next(remaining))
    return engine


def test_texts_ids_and_chats_get_the_float_models_answers(file):
    (path, exact), tokenizer = file, load_tokenizer(file[0])
    found = qbench.Engine(str(path), precision="float").generate(
        ["the 12", PROMPT, CHAT], max_tokens=[3, 9, 5], logprobs=True
    )
    prompts = [tokenizer.encode("the 12"), PROMPT, [259, 104, 105, 261, 259]]
    for answer, ids, count in zip(found, prompts, (3, 9, 5), strict=True):
        wanted = exact.generate(
            torch.tensor([ids]), max_new_tokens=count, return_dict_in_generate=True, output_logits=True
        )
        assert answer.tokens == wanted.sequences[0, len(ids) :].tolist() and answer.finish_reason == "length"
        assert answer.text == tokenizer.decode(answer.tokens, skip_special_tokens=True)
        logprobs = torch.cat(wanted.logits).log_softmax(-1)[range(count), answer.tokens]
        np.testing.assert_allclose(answer.logprobs, logprobs, atol=1e-4)


def test_an_answer_is_the_same_alone_in_a_batch_and_streamed(file, engine, steps, monkeypatch):
    monkeypatch.setattr("qbench._decoding.batch.MOST_RUNNING", 3)
    prompts, limits = [PROMPT[: n + 1] for n in range(5)], [2, 20, 0, 7, 11]
    together = engine.generate(iter(prompts), **SAMPLED | {"max_tokens": limits, "seed": range(5)})
    assert max(map(len, steps)) == 3 and len(steps) <= 22
    for seed, (prompt, limit, answer) in enumerate(zip(prompts, limits, together, strict=True)):
        options = SAMPLED | {"max_tokens": limit, "seed": seed}
        assert uncached(qbench.Engine(file[0]).generate([np.array(prompt)], **options)) == uncached([answer])
        assert "".join(engine.stream(torch.tensor(prompt), **options)) == answer.text


def test_a_seed_decides_the_samples_and_each_filter_narrows_them(engine):
    a, b, c, d, e = (
        each.tokens for each in engine.generate([PROMPT] * 5, seed=[1, 1, 2, None, None], **SAMPLED)
    )
    assert a == b != c and d != e
    (greedy,) = engine.generate([PROMPT], **SAMPLED | {"temperature": 0})
    for narrow in ({"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-60}):
        assert uncached(engine.generate([PROMPT], **SAMPLED | narrow)) == uncached([greedy])


@pytest.mark.parametrize(
    ("stop", "pieces", "count", "reason"),
    [
        ("b€t", ["a"], 6, "stop"),
        (["e!", "b€x"], ["a", "b€th"], 7, "stop"),
        (["h", "€the"], ["a", "b"], 6, "stop"),
        (["!?"], ["a", "b", "€", "the", "!"], 7, "length"),
    ],
)
def test_stop_strings_also_across_tokens(engine, monkeypatch, stop, pieces, count, reason):
    forcing(
        engine,
        monkeypatch,
        [*"ab€".encode(), 257, ord("!")] * 2 if count == 7 else [*"ab€".encode(), 257] * 2,
    )
    assert list(engine.stream("x", stop=stop, max_tokens=7)) == pieces
    (answer,) = engine.generate(["x"], stop=stop, max_tokens=7)
    assert (answer.text, len(answer.tokens), answer.finish_reason) == ("".join(pieces), count, reason)


def test_an_end_token_ends_an_answer_unless_it_is_ignored(engine, monkeypatch):
    forcing(engine, monkeypatch, [97, 261, 97, 261, 98])
    assert engine.generate(["x"]) == [qbench.Completion("a", [97, 261], None, "stop", 0)]
    assert engine.generate(["x"], ignore_eos=True, max_tokens=3)[0].text == "ab"


def test_a_run_of_special_tokens_is_not_decoded_again_for_each(engine, monkeypatch):
    lengths, decode = [], engine._codec.decode
    monkeypatch.setattr(engine._codec, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    forcing(engine, monkeypatch, [0xC3, *[261] * 40, 0x9F])
    assert engine.generate(["x"], ignore_eos=True, max_tokens=42)[0].text == "ß"
    assert max(lengths) < 8


def test_a_conversation_reads_only_its_new_turn(engine, monkeypatch, steps):
    (first,) = forcing(engine, monkeypatch, [*b"yes", 261, 261]).generate([CHAT])
    turns = [*CHAT, {"role": "assistant", "content": first.text}, {"role": "user", "content": "so"}]
    assert engine.generate([turns])[0].cached_tokens == 8 and steps[-1] == (6,)


def test_a_special_token_can_be_a_stop_string(engine, monkeypatch):
    (answer,) = forcing(engine, monkeypatch, [97, 259]).generate(["x"], stop="<|im_start|>", ignore_eos=True)
    assert (answer.text, answer.tokens, answer.finish_reason) == ("a", [97, 259], "stop")


def test_short_texts_do_not_push_a_long_one_out_and_their_memory_goes_back(file, monkeypatch):
    monkeypatch.setattr("qbench._decoding.pool._MOST_IN_SLAB", 1)
    (engine := qbench.Engine(file[0])).generate([[7] * 60], max_tokens=1)
    engine.generate([[n] for n in range(100, 164)], max_tokens=1)
    assert engine.generate([[7] * 60], max_tokens=1)[0].cached_tokens == 59
    assert len(engine._runner.cache.pools[0]._stock().slabs) <= 34


def test_the_context_ends_an_answer_and_refuses_a_longer_prompt(file):
    engine = qbench.Engine(file[0], context=10)
    found = engine.generate([PROMPT, [1] * 10], ignore_eos=True)
    assert [(len(each.tokens), each.finish_reason) for each in found] == [(2, "length"), (0, "length")]
    with pytest.raises(ValueError, match=r"prompts\[1\]: the prompt's 11 tokens are past the context of 10"):
        engine.generate([PROMPT, [1] * 11])
    with pytest.raises(ValueError, match="a context of 65 is past the model's own, 64"):
        qbench.Engine(file[0], context=65)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        *[(bare, {}, TypeError, r"generate\(\[prompt\]\)") for bare in ("hi", PROMPT, CHAT, CHAT[0], None)],
        ([[1.5]], {}, TypeError, "a prompt is a text"),
        *[([odd], {}, TypeError, "a prompt is a text") for odd in (b"hi", bytearray(2), {1}, IDS)],
        (["a"], {"logprobs": 5}, TypeError, "logprobs"),
        ([""], {}, ValueError, "empty"),
        ([[]], {}, ValueError, "empty"),
        (["\ud800"], {}, ValueError, "UTF-8"),
        ([[262]], {}, ValueError, "index 262 is out of range"),
        (["a"], {"max_tokens": [1, 2]}, ValueError, "one for each of the 1 prompts"),
        (["a"], {"max_tokens": -1}, ValueError, "max_tokens"),
        (["a", "b"], {"max_tokens": [1, -1]}, ValueError, r"max_tokens\[1\] must be at least 0"),
        (["a"], {"seed": 0.5}, TypeError, "seed"),
        (["a"], {"temperature": float("nan")}, ValueError, "temperature"),
        (["a"], {"top_p": 0}, ValueError, "top_p"),
        (["a"], {"stop": [""]}, ValueError, "stop string"),
        (["a"], {"schema": {"type": "thing"}}, ValueError, "schema"),
        (["a"], {"schema": {}, "ignore_eos": True}, ValueError, "ignore_eos"),
        (["a"], {"tools": [{}]}, ValueError, "chat messages"),
        (["a"], {"stop": [3]}, TypeError, "stop"),
    ],
)
def test_mistakes_are_named_before_any_work(engine, steps, prompts, options, error, message):
    with pytest.raises(error, match=message):
        engine.generate(prompts, **options)
    assert not steps and engine.generate([]) == []


def test_a_file_without_a_vocabulary_takes_ids(file, engine, tmp_path):
    keys = [key for key in qbench.open_gguf(file[0]).metadata if key.startswith("tokenizer.")]
    bare = qbench.Engine(rewritten(file[0], tmp_path / "m.gguf", dict.fromkeys(keys)))
    found, wanted = (each.generate([PROMPT], seed=0, **SAMPLED)[0] for each in (bare, engine))
    assert found == dataclasses.replace(wanted, text="")
    for call in (
        lambda: bare.generate(["a"]),
        lambda: bare.stream(PROMPT),
        lambda: bare.generate([PROMPT], stop="a"),
    ):
        with pytest.raises(ValueError, match="no vocabulary"):
            call()


def test_so_does_one_whose_tokenizer_is_unknown(file, tmp_path):
    engine = qbench.Engine(rewritten(file[0], tmp_path / "m.gguf", {"tokenizer.ggml.model": "rwkv"}))
    assert len(engine.generate([PROMPT], **SAMPLED)[0].tokens) == 20
    with pytest.raises(ValueError, match="rwkv"):
        engine.generate(["a"])


def test_tokens_that_the_file_bans_are_never_chosen(file, tmp_path):
    banned = {"tokenizer.ggml.suppress_tokens": np.arange(3, 262, dtype=np.int32)}
    engine = qbench.Engine(rewritten(file[0], tmp_path / "m.gguf", banned))
    assert max(engine.generate([PROMPT], **SAMPLED)[0].tokens) < 3


def test_an_overflow_of_the_cache_is_an_error(tmp_path):
    exact = float_model("qwen2")
    exact.model.layers[1].self_attn.k_proj.bias[0] = 1e5
    with pytest.raises(ValueError, match='precision="float"'):
        qbench.Engine(path := write(tmp_path / "m.gguf", exact)).generate([PROMPT])
    assert qbench.Engine(path, precision="float").generate([PROMPT], max_tokens=1)[0].tokens


def test_threads_share_an_engine(engine):
    def answer(seed):
        return engine.generate([PROMPT[: 4 + seed % 4]], seed=seed, **SAMPLED)[0]

    with ThreadPoolExecutor(4) as pool:
        assert uncached(pool.map(answer, range(16))) == uncached(map(answer, range(16)))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_a_thread_generates_goes_on(engine, monkeypatch):
    monkeypatch.setattr(program, "_PARALLEL_WORK", 0)
    wanted = uncached(engine.generate([CHAT], seed=0, **SAMPLED))
    with ThreadPoolExecutor(1) as pool:
        pool.map(lambda _: engine.generate([PROMPT], **SAMPLED), range(30))
        if not (child := os.fork()):
            signal.alarm(60)
            try:
                os._exit(uncached(engine.generate([CHAT], seed=0, **SAMPLED)) != wanted)
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_new_length_fills_in_the_table_of_another(engine, monkeypatch):
    engine.generate([[1] * 40], max_tokens=1)
    monkeypatch.setattr(program, "Template", None)
    assert len(engine.generate([[2] * 47], max_tokens=1)[0].tokens) == 1


def test_closing_a_stream_frees_its_sequence(engine, steps):
    next(stream := engine.stream(PROMPT, seed=0, **SAMPLED))
    stream.close()
    steps.clear()
    engine.generate([[9]], max_tokens=3)
    assert steps == [(1,)] * 3
    engine._scheduler.batch.sharing.prefixes.stored.clear()
    assert not engine._runner.cache.nbytes


def test_streams_may_take_turns_in_one_thread(engine):
    wanted = [each.text for each in engine.generate([PROMPT] * 2, seed=[0, 1], **SAMPLED)]
    pieces = itertools.zip_longest(*(engine.stream(PROMPT, seed=n, **SAMPLED) for n in (0, 1)), fillvalue="")
    assert list(map("".join, zip(*pieces, strict=True))) == wanted


def test_answers_follow_a_schema_and_its_forced_tokens_are_drafts(file, engine, steps):
    schema = {
        "type": "object",
        "properties": {"a long name": {"enum": ["left", "right"]}, "n": {"type": "integer", "maximum": 9}},
        "required": ["a long name", "n"],
        "additionalProperties": False,
    }
    options = {"schema": schema, "temperature": 1.0, "logprobs": True}
    found = engine.generate(["x"] * 20, seed=range(20), max_tokens=[*[60] * 19, 5], **options)
    assert found[-1].finish_reason == "length"
    for answer in (whole := [each for each in found if each.finish_reason == "stop"]):
        jsonschema.validate(json.loads(answer.text), schema)
    assert len({each.text for each in whole}) > 5
    steps.clear()
    drafted = qbench.Engine(file[0]).generate(["x"], seed=found.index(whole[0]), **options)
    assert uncached(drafted) == uncached(whole[:1]) and max(steps) > (3,)


def test_tools_go_to_the_chat_template(file, tmp_path, steps):
    template = {"tokenizer.chat_template": "{{ tools[0].function.name }}{{ messages[0].content }}"}
    engine = qbench.Engine(rewritten(file[0], tmp_path / "m.gguf", template))
    engine.generate([CHAT], tools=[{"type": "function", "function": {"name": "add"}}], max_tokens=1)
    assert engine.generate(["addhi"], max_tokens=1)[0].cached_tokens == 4


def test_a_draft_model_must_have_the_vocabulary(file, tmp_path, engine):
    wanted = engine.generate([PROMPT], seed=0, **SAMPLED)
    assert qbench.Engine(file[0], draft=file[0]).generate([PROMPT], seed=0, **SAMPLED) == wanted
    tokens = {"tokenizer.ggml.tokens": qbench.open_gguf(file[0]).metadata["tokenizer.ggml.tokens"][::-1]}
    with pytest.raises(ValueError, match=r"cannot draft with .*: its vocabulary is not the model's"):
        qbench.Engine(file[0], draft=rewritten(file[0], tmp_path / "m.gguf", tokens))
    with pytest.raises(TypeError, match="draft must be"):
        qbench.Engine(file[0], draft=True)
