"""`generate` on the native step against transformers' own loop."""

import contextlib
import copy
import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import IDS, float_model, nmse, write

from qbench._decoding.sampling import Sampler
from qbench.nn import load_gguf, load_tokenizer
from qbench.nn._native import fingerprint
from qbench.nn._native.decoding import sampler_for

BATCH = {
    "input_ids": torch.cat([IDS, IDS.flip(1)]),
    "attention_mask": (torch.arange(8) >= torch.tensor([[3], [0]])).long(),
}
WHOLE = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    exact = float_model("llama", max_position_embeddings=512)
    return load_gguf(write(tmp_path_factory.mktemp("llama") / "m.gguf", exact), precision="float"), exact


@pytest.fixture
def loops(caplog):
    caplog.set_level(logging.DEBUG, "qbench.nn")
    return lambda: [message.split()[2] for message in caplog.messages if message.startswith("decoding")]


def stop_first_sequence(ids, scores):
    return torch.tensor([ids.shape[1] > 10, False])


OPTIONS = {
    "greedy": {},
    "long": {"max_new_tokens": 300, "eos_token_id": None},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 4},
    "ends": {"eos_token_id": list(range(0, 262, 5)), "pad_token_id": 1},
    "processor": {"logits_processor": [lambda ids, scores: scores.roll(int(ids.sum()), 1)]},
    "criterion": {"stopping_criteria": [stop_first_sequence], "pad_token_id": 1},
    "one to sample": {"do_sample": True, "top_k": 1, "temperature": 0.7, "num_return_sequences": 2},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_our_loop_gives_what_transformers_does(models, steps, loops, name):
    options = BATCH | {"max_new_tokens": 12, "eos_token_id": 261} | OPTIONS[name]
    found, wanted = (model.generate(**options, **WHOLE) for model in models)
    assert torch.equal(found.sequences, wanted.sequences)
    assert len(steps) == len(wanted.logits)
    assert nmse(torch.stack(found.logits), torch.stack(wanted.logits)) < 1e-10
    torch.testing.assert_close(found.scores, wanted.scores, rtol=1e-4, atol=1e-4)
    assert found.cache.get_seq_length() == wanted.cache.get_seq_length()
    assert torch.equal(models[0].generate(**options), wanted.sequences)
    assert loops() == ["qbench's"] * 2


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"use_cache": False}, {"assistant_model": None}],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_decode_run_on_the_native_step(models, steps, loops, options):
    if "assistant_model" in options:
        options = {
            "assistant_model": torch.compile(float_model("llama", num_hidden_layers=1), backend="eager")
        }
    found, wanted = (model.generate(IDS.repeat(1, 2), max_new_tokens=9, **options) for model in models)
    assert torch.equal(found, wanted)
    assert steps and "qbench's" not in loops()


def test_a_users_cache_serves_a_second_turn(models, steps):
    def talk(model):
        cache = transformers.DynamicCache(config=model.config)
        first = model.generate(IDS, cache=cache, max_new_tokens=3)
        return model.generate(torch.cat([first, IDS], 1), cache=cache, max_new_tokens=2, **WHOLE)

    found, wanted = map(talk, models)
    assert torch.equal(found.sequences, wanted.sequences)
    assert nmse(torch.stack(found.logits), torch.stack(wanted.logits)) < 1e-10
    assert [length for (length,) in steps] == [8, 1, 1, 9, 1]


def test_a_cache_of_another_padded_batch(models):
    model, cache = models[0], transformers.DynamicCache()
    model.generate(**BATCH, cache=cache, max_new_tokens=1)
    text = torch.cat([BATCH["input_ids"], BATCH["input_ids"]], 1)
    with pytest.raises(ValueError, match="temprature"):
        model.generate(text, cache=cache, temprature=1)
    assert cache.get_seq_length() == 8
    found, wanted = (
        m.generate(text, max_new_tokens=2, **WHOLE, **o)
        for m, o in zip(models, ({"cache": cache}, {}), strict=True)
    )
    assert nmse(torch.stack(found.logits), torch.stack(wanted.logits)) < 1e-10


@torch.no_grad()
def test_a_cache_that_was_filled_anew_from_embeddings_is_believed(models):
    def logits(model):
        (cache := model(IDS).cache).reset()
        model(inputs_embeds=model.get_input_embeddings()(IDS.flip(1)), cache=cache)
        return model.generate(torch.cat([IDS * 0, IDS], 1), cache=cache, max_new_tokens=1, **WHOLE).logits[0]

    assert nmse(*map(logits, models)) < 1e-10


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"use_cache": False}], ids=str)
def test_padding_in_transformers_loops(models, options):
    """On the right it is read as in transformers, and on the left it takes none of the context."""
    right = BATCH | {"attention_mask": BATCH["attention_mask"].flip(1)}
    left = {name: torch.nn.functional.pad(each, (504, 0)) for name, each in BATCH.items()}
    for batch in (right, left):
        found, wanted = (m.generate(**batch, max_new_tokens=3, eos_token_id=None, **options) for m in models)
        assert torch.equal(found, wanted)


def test_stop_strings_in_a_beam_search_stay_on_the_native_step(models, tmp_path, steps):
    tokenizer = load_tokenizer(write(tmp_path / "m.gguf", float_model("llama")))
    options = {"num_beams": 2, "stop_strings": ["the"], "tokenizer": tokenizer, "max_new_tokens": 3}
    assert torch.equal(*(model.generate(IDS, **options) for model in models)) and len(steps) == 3


def test_a_streamer_gets_what_transformers_would_give_it(models, loops):
    class Streamer(list):
        def put(self, ids):
            self.append(ids.tolist())

        def end(self):
            self.append("end")

    streamers = [Streamer(), Streamer()]
    for model, streamer in zip(models, streamers, strict=True):
        model.generate(IDS, max_new_tokens=4, streamer=streamer)
    assert streamers[0] == streamers[1] and len(streamers[0]) == 6
    assert loops() == ["qbench's"]


@pytest.mark.parametrize("given_in", ["the call", "its config", "the model's config"])
def test_stop_strings(models, tmp_path, loops, given_in):
    def generate(model):
        model, stops = (
            copy.copy(model),
            {"stop_strings": list("abcdefghijklmnopqrstuvwxyz"), "max_new_tokens": 30},
        )
        config = transformers.GenerationConfig(**stops)
        if given_in == "the model's config":
            model.generation_config = config
        options = {"the call": stops, "its config": {"generation_config": config}}.get(given_in, {})
        text = model.generate(IDS, tokenizer=tokenizer, **options)
        assert config.stop_strings
        return text

    tokenizer = load_tokenizer(write(tmp_path / "m.gguf", float_model("llama")))
    found, wanted = map(generate, models)
    assert torch.equal(found, wanted) and found.shape[1] < 38 and loops() == ["qbench's"]


def test_a_sequence_that_has_ended_takes_no_more_steps(models, steps):
    options = BATCH | {"max_new_tokens": 8, "eos_token_id": 261} | OPTIONS["criterion"]
    assert torch.equal(*(model.generate(**options) for model in models))
    assert steps == [(5, 8), (1, 1), (1, 1), *[(1,)] * 5]


def test_threads_that_share_a_cache_get_their_own_answers_or_an_error(models):
    def answer(text):
        with contextlib.suppress(ValueError):
            return models[0].generate(text, cache=cache, max_new_tokens=20)

    texts = [torch.cat([IDS.repeat(1, 8), IDS.flip(1).repeat(1, count)], 1) for count in (1, 9)]
    wanted = [models[0].generate(text, max_new_tokens=20) for text in texts]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(5):
            with torch.no_grad():
                cache = models[0](IDS.repeat(1, 8)).cache
            for found, own in zip(pool.map(answer, texts), wanted, strict=True):
                assert found is None or torch.equal(found, own)


def test_a_processor_sees_the_users_cache_grow(models):
    cache, lengths = transformers.DynamicCache(), []
    note = [lambda ids, scores: lengths.append(cache.get_seq_length()) or scores]
    models[0].generate(IDS, cache=cache, max_new_tokens=3, logits_processor=note)
    assert lengths == [8, 9, 10]


def test_a_patch_to_transformers_loop_takes_effect(models):
    def generate(model):
        model, prepare = copy.copy(model), model.prepare_inputs_for_generation
        model.prepare_inputs_for_generation = functools.wraps(prepare)(
            lambda ids, **rest: prepare(ids // 2, **rest)
        )
        return model.generate(IDS, max_new_tokens=4)

    found, wanted = map(generate, models)
    assert torch.equal(found, wanted) and not torch.equal(found, models[0].generate(IDS, max_new_tokens=4))


def test_a_shallow_copy_generates_by_its_own_settings(models, steps):
    other = copy.copy(models[0])
    other.generation_config = transformers.GenerationConfig(max_new_tokens=2)
    assert other.generate(IDS).shape == (1, 10) and len(steps) == 2
    assert other.generate.__self__ is other and other.forward.__name__ == "forward"


def test_a_changed_model_is_looked_for_once_in_a_call(models, monkeypatch):
    models[0].generate(IDS, max_new_tokens=1)
    checks = []
    monkeypatch.setattr(fingerprint.Fingerprint, "still_holds", lambda _: checks.append(1) or True)
    for beams in (1, 2):
        models[0].generate(IDS, max_new_tokens=5, num_beams=beams)
    assert len(checks) == 2


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"use_cache": False}, {"return_dict_in_generate": True}], ids=str
)
def test_an_answer_stops_at_the_end_of_the_context_and_a_longer_prompt_is_an_error(models, options):
    found = models[0].generate(IDS.repeat(1, 63) // 2, max_new_tokens=20, eos_token_id=None, **options)
    assert getattr(found, "sequences", found).shape == (1, 512)
    with pytest.raises(ValueError, match="520 tokens are past the model's context length of 512"):
        models[0].generate(IDS.repeat(1, 65), max_new_tokens=1, **options)


def test_a_misspelt_option_is_refused(models):
    with pytest.raises(ValueError, match="temprature"):
        models[0].generate(IDS, max_new_tokens=1, temprature=2)


def test_a_seed_decides_the_samples(models):
    def sample(seed):
        torch.manual_seed(seed)
        return models[0].generate(IDS, max_new_tokens=8, do_sample=True).tolist()

    assert sample(0) == sample(0) != sample(1)


@given(
    size=st.sampled_from([5, 128, 1000]),
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    top_k=st.sampled_from([1, 7, 200, 5000]),
    top_p=st.sampled_from([0.1, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.05]),
)
def test_sampling_follows_the_distribution_of_transformers_warpers(size, temperature, top_k, top_p, min_p):
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    logits = 3 * torch.randn(1, size, generator=torch.Generator().manual_seed(size))
    logits[0, 2] = -torch.inf
    wanted = transformers.LogitsProcessorList(warpers)(None, logits).softmax(1)[0].numpy()
    (sampler, left), draws = sampler_for(warpers), 400
    # Even draws, so that the counts have no noise.
    counts = np.bincount(
        [sampler.choose(logits[0].numpy(), (n + 0.5) / draws) for n in range(draws)], minlength=size
    )
    assert not left and not counts[wanted == 0].any()
    assert np.abs(counts - draws * wanted).max() < 1.01


@pytest.mark.parametrize("sampler", [Sampler(1.0), Sampler(1.0, top_k=3), Sampler()], ids=str)
def test_logits_that_are_not_finite_give_no_token(sampler):
    with pytest.raises(ValueError, match="NaN or infinite"):
        sampler.choose(np.float32([0, 1, np.nan, 2, 3]), 0.5)
