"""transformers' continuous batching and lm-eval, on the native step."""

import copy
import pickle
import time

import psutil
import pytest
import step_models
import tiny_models
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import ContinuousBatchingConfig, GenerationConfig

import qbench
from qbench._graph import program
from qbench.nn import lm_eval_model, load_gguf, load_tokenizer
from qbench_kernels.codegen import threads

PROMPTS = [[5, 9, 17], [40], [7, 8, 9, 7, 8, 9, 7, 8, 9, 7, 8], list(range(20, 41))]
UNENDING = {"max_new_tokens": 8, "eos_token_id": -1}


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """transformers' manager ends with one, which takes longer than these tests."""
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_models.write(tmp_path_factory.mktemp("batching") / "m.gguf", tiny_models.float_model("llama"))


@pytest.fixture(scope="module")
def model(path):
    return load_gguf(path)


def alone(model, ids, **options):
    return model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()


def batched(model, prompts, config=None, **options):
    results = model.generate_batch(prompts, GenerationConfig(**options), config)
    assert [each.error for each in results.values()] == [None] * len(results)
    return [each.generated_tokens for each in results.values()]


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2}])
def test_a_batch_is_ragged_and_gives_each_prompt_its_own_answer(model, steps, options):
    wanted = [alone(model, ids, max_new_tokens=8, **options) for ids in PROMPTS]
    assert batched(model, PROMPTS, max_new_tokens=8, **options) == wanted
    manager = model.init_continuous_batching(GenerationConfig(max_new_tokens=1))
    manager.add_requests(PROMPTS)
    steps.clear()
    manager.start()
    manager.stop()
    assert steps == [(3, 1, 11, 21)]


@pytest.mark.parametrize("name", ["lfm2", "gemma3_text", "phi3"])
def test_states_windows_and_long_rope_match_transformers(name, steps):
    native, plain = step_models.pair(name)
    prompts = PROMPTS[: 3 if name == "phi3" else 4]  # whose short context ends at 24
    assert batched(native, prompts, max_new_tokens=6) == [
        alone(plain, ids, max_new_tokens=6) for ids in prompts
    ]
    assert steps


def test_copies_and_saved_models_batch_natively(model, tmp_path, steps):
    wanted = batched(model, PROMPTS, **UNENDING)
    model.save_pretrained(tmp_path)
    for other in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
        pickle.loads(pickle.dumps(model)),
    ):
        steps.clear()
        assert batched(other, PROMPTS, **UNENDING) == wanted and steps


def test_more_requests_than_places_come_back_in_order(model):
    prompts = [[n, n + 1] for n in range(150, 0, -1)]
    found = batched(model, prompts, max_new_tokens=1)
    with torch.no_grad():
        assert found == model(torch.tensor(prompts)).logits[:, -1:].argmax(-1).tolist()


def test_answers_end_at_an_end_token_and_with_the_context(model):
    (whole,) = batched(model, [[3] * 60], eos_token_id=-1)
    assert len(whole) == 4 and batched(model, [[3] * 64]) == [[]]
    assert batched(model, [[3] * 60], eos_token_id=[999, whole[1]]) == [whole[: whole.index(whole[1]) + 1]]


def test_a_bad_request_fails_alone(model):
    results = model.generate_batch(
        [[], [1] * 65, [4, 262], [5, 6], [1.5], [2**40]], max_new_tokens=2
    ).values()
    causes = ["not 0", "not 65", "index 262", None, "a prompt is", "out of range"]
    assert all(
        cause in each.error if cause else not each.error for each, cause in zip(results, causes, strict=True)
    )


def test_seeds_repeat_samples_and_logprobs_follow_the_filters(model):
    def sampled(prompts, **config):
        torch.manual_seed(1)
        return batched(model, prompts, ContinuousBatchingConfig(**config), **settings)

    settings = {"do_sample": True, "temperature": 2.0, "top_k": 20, "num_return_sequences": 2} | UNENDING
    found = sampled(PROMPTS)
    assert len({tuple(each) for each in found}) == 8 and sampled(PROMPTS[:1]) == found[:2]
    assert sampled(PROMPTS, seed=3) == sampled(PROMPTS, seed=3) != found
    config = ContinuousBatchingConfig(return_logprobs=True)
    result = model.generate_batch(PROMPTS[:1], GenerationConfig(**settings), config)["req_0"]
    with torch.no_grad():
        logits = model(torch.tensor([PROMPTS[0] + result.generated_tokens])).logits[0, 2:-1] / 2
    logits[logits < logits.topk(20).values[:, -1:]] = -torch.inf
    assert result.logprobs == pytest.approx(
        logits.log_softmax(1)[range(8), result.generated_tokens].tolist(), abs=1e-5
    )


def test_streaming_cancelling_and_a_requests_own_settings(model):
    manager = model.init_continuous_batching(GenerationConfig(do_sample=True, **UNENDING))
    manager.add_request(PROMPTS[2], "streamed", 30, streaming=True, top_k=1)
    manager.cancel_request(manager.add_request(PROMPTS[0]))
    manager.add_request(PROMPTS[0], "unknown", typical_p=0.5)
    manager.start()
    manager.stop()
    failed, *outputs = iter(lambda: manager.get_result(timeout=0), None)
    assert "typical_p" in failed.error and [each.is_finished() for each in outputs] == [False] * 29 + [True]
    wanted = alone(model, PROMPTS[2], max_new_tokens=30, eos_token_id=None)
    assert [each.generated_tokens[-1] for each in outputs] == wanted


def test_a_change_in_a_pause_counts_and_nothing_read_before_it_is_reused(model):
    model = copy.deepcopy(model)
    with model.continuous_batching_context_manager(GenerationConfig(**UNENDING)) as manager:
        before = next(manager.request_id_iter(manager.add_request(PROMPTS[3])))
        with manager.pause(), torch.no_grad():
            model.model.layers[0].input_layernorm.weight.neg_()
        after = next(manager.request_id_iter(manager.add_request(PROMPTS[3])))
    assert before.generated_tokens != after.generated_tokens == batched(model, PROMPTS[3:], **UNENDING)[0]


def test_ctrl_c_does_not_wait_for_the_requests(model, monkeypatch):
    monkeypatch.setattr("qbench._decoding.batch.Batch.step", lambda *_: time.sleep(0.001))  # which never ends
    with pytest.raises(KeyboardInterrupt), model.continuous_batching_context_manager(timeout=30) as manager:
        manager.add_requests([[1]] * 70)
        raise KeyboardInterrupt
    assert ["stopped" in each.error for each in iter(lambda: manager.get_result(timeout=0), None)] == [
        True
    ] * 70


@pytest.mark.skipif(not psutil.LINUX, reason="other systems' OpenMP keeps its threads")
def test_torchs_other_count_starts_no_threads_between_steps(model, monkeypatch, request):
    def processor(_, scores):
        torch.ones(1 << 18).add_(1)
        seen.update(thread.id for thread in psutil.Process().threads())
        counts.append(len(seen))
        return scores

    monkeypatch.setattr(program, "_PARALLEL_WORK", 0)
    monkeypatch.setattr(threads, "_count", 3)
    monkeypatch.setattr("qbench._graph.throttle.Throttle.record", lambda *_: None)
    seen, counts, before = set(), [], torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(6)
    alone(model, [4, 5], max_new_tokens=10, min_new_tokens=10, logits_processor=[processor])
    assert counts[-1] == counts[0] and torch.get_num_threads() == 6 and qbench.get_num_threads() == 3


def asked(kind, *arguments):
    return [Instance(kind, {}, each, number) for number, each in enumerate(arguments)]


def test_lm_eval_scores_in_ragged_steps_and_reads_a_context_once(path, steps):
    tokenizer = load_tokenizer(path)
    ours = lm_eval_model(load_gguf(path, precision="float"), tokenizer)
    theirs = HFLM(load_gguf(path, precision="float", fuse=False), tokenizer=tokenizer)
    choices = asked("loglikelihood", ("abcdefg", "hi"), ("xyz", "w"), ("abcdefg", "klm"))
    ours.loglikelihood(choices)
    assert steps == [(6, 2), (2, 3, 1)]
    more = [("", "a"), ("z" * 90, "end"), *((f"{'q' * 40}{n}", " yes") for n in range(30))]
    for found, wanted in zip(
        *(lm.loglikelihood(choices + asked("", *more)) for lm in (ours, theirs)), strict=True
    ):
        assert found == (pytest.approx(wanted[0], abs=1e-4), wanted[1])
    long = asked("loglikelihood_rolling", ("abc xyz " * 90,))
    assert ours.loglikelihood_rolling(long) == pytest.approx(theirs.loglikelihood_rolling(long), rel=1e-5)


@pytest.mark.parametrize("name", ["lfm2", "gemma3_text", "phi3"])
def test_lm_eval_scores_states_windows_and_long_rope(name, path, monkeypatch):
    monkeypatch.setattr("qbench.nn._native.harness.MOST_TOKENS", 16)  # so that later starts find earlier ones
    (native, plain), tokenizer, shots = step_models.pair(name), load_tokenizer(path), list(range(3, 21))
    requests = [(None, shots + [30] * n, [50 + n] * count) for n in (0, 2, 9) for count in (1, 3, 8)]
    requests.append((None, shots, alone(plain, shots, max_new_tokens=3)))
    wanted = HFLM(plain, tokenizer=tokenizer, logits_cache=False)._loglikelihood_tokens(requests)
    found = lm_eval_model(native, tokenizer)._loglikelihood_tokens(requests)
    assert (
        found == [(pytest.approx(score, abs=1e-3), is_greedy) for score, is_greedy in wanted] and found[-1][1]
    )


def test_lm_eval_generates_in_ragged_steps(model, path, steps):
    requests = asked(
        "generate_until", *((text, {"until": ["\n\n"], "max_gen_toks": 3}) for text in ("ab", "abcde"))
    )
    found = lm_eval_model(model, load_tokenizer(path)).generate_until(requests)
    assert steps[0] == (5, 2)
    assert found == HFLM(model, tokenizer=load_tokenizer(path)).generate_until(requests)
