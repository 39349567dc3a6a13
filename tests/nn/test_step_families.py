"""Recurrent layers, sliding windows and the other families' ways on the native step, against transformers."""

import copy
import functools
import logging
import pickle

import pytest
import torch
import transformers
from interrupts import interrupt, lines_of
from step_models import CONFIGS, SHORT_CONTEXT, VOCABULARY, WINDOW, native, packed_model, pair
from tiny_models import nmse

from qbench._decoding import runner
from qbench._graph.step import MOST_COPIED

TEXT = torch.randint(VOCABULARY, (2, 60), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(60) >= torch.tensor([[3], [0]])).long()
RECURRENT, SHARED = "qwen3_5_text", "gemma4_text, shared layers"
WHOLE = {"return_dict_in_generate": True, "output_logits": True}
every_model = pytest.mark.parametrize("name", CONFIGS)
every_cache = pytest.mark.parametrize("name", [RECURRENT, "lfm2", SHARED])


@pytest.fixture(autouse=True)
def small_chunks_and_no_grad(monkeypatch):
    monkeypatch.setattr(runner, "MOST_TOKENS", 32)
    with torch.no_grad():
        yield


def in_turns(models, lengths, cache=None):
    """The logits of the tokens that are no padding, and the cache. The models take turns."""
    positions, found, start = (MASK.cumsum(1) - 1).clamp(0), [], 0
    for turn, length in enumerate(lengths):
        new, start = slice(start, start + length), start + length
        given = {
            "attention_mask": MASK[:, :start],
            "position_ids": positions[:, new],
            "cache": cache,
        }
        output = models[turn % len(models)](TEXT[:, new], **given)
        found.append(output.logits)
        cache = output.cache
    return torch.cat(found, 1)[MASK[:, :start].bool()], cache


def generate(model, length=10, **options):
    given = {"max_new_tokens": 20, "do_sample": False, **WHOLE}
    return model.generate(TEXT[:, :length], attention_mask=MASK[:, :length], **given | options)


def assert_same_text(found, wanted):
    assert torch.equal(found.sequences, wanted.sequences)
    assert nmse(torch.stack(found.logits), torch.stack(wanted.logits)) < 1e-9


@every_model
def test_padded_batches_match_across_turns(name, steps):
    # In transformers, a recurrent layer takes a single token whatever its mask says.
    turns = [(2, 1, 1, 32, 1, 2, 16), (4, 32, 1, 2, 16)]
    found, wanted = (in_turns([model], own)[0] for model, own in zip(pair(name), turns, strict=True))
    assert nmse(found, wanted) < 1e-9
    assert steps == [(2,), (1,), (1, 1), (32,), (32,), (1, 1), (2, 2), (16, 16)]


@every_model
def test_generate_matches(name, steps, caplog):
    with caplog.at_level(logging.DEBUG, "qbench.nn"):
        assert_same_text(*(generate(model, 32) for model in pair(name)))
    assert steps == [(29, 2), (30,), *[(1, 1)] * 19]
    assert "decoding in qbench's loop" in caplog.messages


@every_cache
@pytest.mark.parametrize("kept", [0, 1, 30])
def test_only_the_last_logits_and_no_cache(name, kept, steps):
    found, wanted = (model(TEXT[:, :48], logits_to_keep=kept, use_cache=False) for model in pair(name))
    assert type(found) is type(wanted) and found.keys() == wanted.keys()
    assert nmse(found.logits, wanted.logits) < 1e-9 and len(steps) == 3


@every_cache
def test_the_two_paths_leave_the_same_cache_and_take_turns_with_it(name, steps):
    (model, plain), lengths = pair(name), (4, 1, 1, 16, 16, 2, 1, 1, 2)
    wanted, exact = in_turns([plain], lengths)
    for models in ([model], [model, plain], [plain, model]):
        found, cache = in_turns(models, lengths)
        assert nmse(found, wanted) < 1e-9
        for layer, other in zip(cache.layers, exact.layers, strict=True):
            assert vars(layer).keys() >= vars(other).keys() and type(layer) is type(other)
            for key, value in vars(other).items():
                if key in ("keys", "values") and value is not None:  # of which those of padding may differ
                    torch.testing.assert_close(
                        vars(layer)[key][:, :, -5:], value[:, :, -5:], atol=1e-3, rtol=0
                    )
                    assert vars(layer)[key].shape == value.shape
                elif key in ("conv_states", "recurrent_states") and value[0] is not None:
                    torch.testing.assert_close(vars(layer)[key][0], value[0], atol=1e-3, rtol=0)
                else:
                    assert vars(layer)[key] == value
    assert len(steps) == 2 * len(lengths)


EDITS = {
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 1])) or cache,
    "reset": lambda cache: cache.reset() or cache,
    "copy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
}


@every_cache
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_the_cache_takes_effect(name, edit, steps):
    def logits(model):
        edited = EDITS[edit](cache := model(TEXT[:, :16]).cache)
        return torch.cat([model(TEXT[:, 16:18], cache=each).logits for each in (edited, cache)])

    assert nmse(*map(logits, pair(name))) < 1e-9 and len(steps) == 3


@every_cache
def test_beam_search(name, steps, copies):
    assert_same_text(*(generate(model, 16, num_beams=2, max_new_tokens=8) for model in pair(name)))
    assert steps[-1] == (1, 1, 1, 1) and not copies


@pytest.mark.parametrize("name", [RECURRENT, SHARED])
def test_prompt_lookup_crops_the_cache(name, steps, copies):
    ids = torch.cat([TEXT[:1, :9], TEXT[:1, :7]], 1)
    found, wanted = (
        model.generate(
            ids, attention_mask=ids >= 0, max_new_tokens=30, do_sample=False, prompt_lookup_num_tokens=count
        )
        for model, count in zip(pair(name), (3, None), strict=True)
    )
    assert torch.equal(found, wanted)
    assert name == RECURRENT or ((4,) in steps and "in" not in copies)


def test_a_cache_that_records_recurrent_states_runs_in_transformers(steps):
    model, plain = pair(RECURRENT)
    cache = model(TEXT[:, :16]).cache
    cache.activate_past_recording(recurrent_states_to_keep=3)
    model(TEXT[:, 40:43], cache=cache)
    cache.crop(-3)
    assert nmse(model(TEXT[:, 16:18], cache=cache).logits, plain(TEXT[:, :18]).logits[:, 16:]) < 1e-9
    assert steps == [(16, 16)]


def test_a_sliding_layer_stays_small_unless_the_cache_keeps_everything(steps):
    model, plain = pair("gemma3_text")
    cache = generate(model, 16, max_new_tokens=200).cache
    assert [pool.in_use for pool in model.forward.captured[1].cache.pools] == [2, 8]
    assert cache.layers[0].keys.shape[2] == WINDOW - 1
    found, cache = in_turns([model], [32, 1], transformers.DynamicCache())
    assert nmse(found, in_turns([plain], [33])[0]) < 1e-9
    assert cache.layers[0].keys.shape[2] == 33 and len(steps) == 203


def test_a_cache_with_another_window_runs_in_transformers(steps):
    (model, plain), config = (
        pair("mistral"),
        transformers.MistralConfig(num_hidden_layers=2, sliding_window=3),
    )
    found, wanted = (
        in_turns([each], [16, 1], transformers.DynamicCache(config=config))[0] for each in (model, plain)
    )
    assert torch.equal(found, wanted) and not steps


@pytest.mark.parametrize("name", ["phi3", "llama, static LongRoPE"])
@pytest.mark.parametrize("cached", [0, 5])
def test_generating_past_the_short_context(name, cached, steps, caplog):
    def text(model):
        cache = {"cache": model(TEXT[1:, :cached]).cache} if cached else {}
        return model.generate(TEXT[1:, :16], max_new_tokens=20, **WHOLE, **cache)

    with caplog.at_level(logging.DEBUG, "qbench.nn"):
        assert_same_text(*map(text, pair(name)))
    loop = "transformers'" if cached and name == "phi3" else "qbench's"
    assert f"decoding in {loop} loop" in caplog.messages and len(steps) >= 20


@every_cache
def test_padding_between_tokens_runs_in_transformers(name, steps):
    mask = MASK[:, :16].index_fill(1, torch.tensor([9]), 0)
    with pytest.warns(UserWarning, match="padding between tokens"):
        found, wanted = (
            m(TEXT[:, :16], attention_mask=mask).logits for m in (native(pair(name)[1]), pair(name)[1])
        )
    assert torch.equal(found, wanted) and not steps


def test_a_convolution_with_biases(steps):
    plain = packed_model("lfm2", conv_bias=True)
    assert nmse(native(plain)(TEXT[:, :16]).logits, plain(TEXT[:, :16]).logits) < 1e-9 and steps


@pytest.mark.parametrize("name", [RECURRENT, SHARED, "gpt_oss"])
def test_a_model_in_bfloat16(name, steps):
    half = copy.deepcopy(pair(name)[1]).bfloat16()
    found, cache = in_turns([native(half)], [16, 1, 2])
    assert nmse(found, in_turns([copy.deepcopy(half).float()], [16, 1, 2])[0]) < 1e-4 and len(steps) == 3
    assert half(TEXT[:, 19:20], attention_mask=MASK[:, :20], cache=cache).logits.isfinite().all()


@pytest.mark.parametrize("length", [SHORT_CONTEXT, SHORT_CONTEXT + 1])
def test_long_rope_changes_where_it_does_in_transformers(length, steps):
    assert nmse(*(model(TEXT[:, :length]).logits for model in pair("phi3"))) < 1e-9 and len(steps) == 2


@pytest.mark.parametrize("name", [RECURRENT, SHARED])
def test_int8_is_close(name, steps):
    plain = packed_model(name, "int8")
    found, wanted = (in_turns([each], [16, 1, 2])[0] for each in (native(plain, "int8"), plain))
    assert nmse(found, wanted) < 1e-2 and len(steps) == 3


@pytest.mark.parametrize("name", [RECURRENT, "gemma3_text"])
def test_ctrl_c_at_any_line_leaves_the_cache_right(name):
    """The cache starts as transformers' own, and is looked into while it is in use."""
    model, plain = pair(name)
    text = torch.cat([plain.generate(TEXT[1:, :10], max_new_tokens=2), TEXT[1:, :1]], 1)
    wanted, start = plain(text).logits[0, -1], plain(text[:, :9]).cache

    def generate(cache):
        peek = [lambda _, scores: (cache.layers[1].keys, scores)[1]]
        model.generate(text[:, :10], cache=cache, max_new_tokens=2, logits_processor=peek)

    for line in lines_of(functools.partial(generate, copy.deepcopy(start)), "lending", "cache", "pool"):
        interrupt(functools.partial(generate, cache := copy.deepcopy(start)), line)
        found = model(text[:, int(cache.get_seq_length()) :], cache=cache).logits[0, -1]
        assert nmse(found, wanted) < 1e-9, line


@every_cache
@pytest.mark.parametrize("copied", [False, True])
def test_a_cache_of_another_text_gives_way_to_the_new_one(name, copied):
    model, edited = pair(name)[0], torch.cat([TEXT[1:, :5], TEXT[:1, 5:24]], 1)
    for text in (edited, TEXT[1:, :12], TEXT[1:, :16]):
        cache = model(TEXT[1:, :16]).cache
        found = model.generate(
            text, cache=copy.deepcopy(cache) if copied else cache, max_new_tokens=3, **WHOLE
        )
        assert_same_text(found, model.generate(text, max_new_tokens=3, **WHOLE))


def test_a_patched_delta_rule_runs_in_transformers(steps, monkeypatch):
    plain = pair(RECURRENT)[1]
    before = plain(TEXT).logits
    target = f"{type(plain).__module__}.torch_chunk_gated_delta_rule"
    monkeypatch.setattr(target, lambda q, k, v, **_: (v, torch.zeros(2, 4, 16, 8)))
    assert nmse(native(plain)(TEXT).logits, plain(TEXT).logits) == 0 < nmse(plain(TEXT).logits, before)
    assert not steps


def test_a_change_within_a_setting_takes_effect(steps):
    model = native(plain := packed_model("ministral3"))
    before = model(TEXT[:, :32]).logits
    for each in (model, plain):
        each.config.rope_parameters["llama_4_scaling_beta"] = 2.0
    assert (
        nmse(model(TEXT[:, :32]).logits, wanted := plain(TEXT[:, :32]).logits) < 1e-9 < nmse(before, wanted)
    )
    assert len(steps) == 4


def test_a_large_convolution_is_read_where_it_lies(steps):
    plain = packed_model(RECURRENT, linear_key_head_dim=1024)
    model = native(plain)
    before = model(TEXT[:, :16]).logits
    for each in (model, plain):
        assert each.model.layers[0].linear_attn.conv1d.weight.data.neg_().numel() > MOST_COPIED
    assert (
        nmse(model(TEXT[:, :16]).logits, wanted := plain(TEXT[:, :16]).logits) < 1e-9 < nmse(before, wanted)
    )
    assert len(steps) == 2


def test_mistakes_are_named():
    model = pair(RECURRENT)[0]
    cache = model(TEXT[:, :2]).cache
    cache.layers[2].recurrent_states[0] = torch.zeros(2, 4, 8, 16)
    with pytest.raises(ValueError, match=r"layer 2 needs recurrent_states of the shape \(2, 4, 16, 8\)"):
        model(TEXT[:, :2], cache=cache)
    model = native(packed_model(SHARED, vocab_size_per_layer_input=VOCABULARY - 1))
    with pytest.raises(IndexError, match="index 95 is out of range for an embedding of 95 rows"):
        model(torch.tensor([[VOCABULARY - 1]]))
    model = pair(SHARED)[0]
    cache = model(TEXT[:, :16]).cache
    cache.layers[0].keys = cache.layers[0].keys[:, :, 1:]
    with pytest.raises(ValueError, match=r"layer 0 needs keys and values of the shape \(2, 2, 6, 16\)"):
        model(TEXT[:, :2], cache=cache)
