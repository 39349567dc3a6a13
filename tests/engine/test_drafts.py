"""Drafts are taken where they pay, and fade where they do not."""

import functools

import numpy as np
import pytest
from step_models import VOCABULARY, packed_model

from qbench._decoding.answer import Request, Rules
from qbench._decoding.call import Call
from qbench._decoding.costs import StepCosts
from qbench._decoding.drafts import Drafter
from qbench._decoding.lookup import Lookup
from qbench._decoding.pool import Pool
from qbench._decoding.sampling import Sampler
from qbench._decoding.scheduler import Scheduler
from qbench.nn._native.step import Step

TEXT = np.random.default_rng(0).permutation(VOCABULARY)[:60].tolist()


@functools.cache
def runner(name="granite", role="large"):
    return Step(packed_model(name, "int8"), "int8")


def scripted(tokens):
    remaining = iter(tokens)
    return type("Scripted", (Sampler,), {"choose": lambda *_: next(remaining)})()


def drafted(large, sampler, prompts, room, small=None, costs=None):
    drafter = Drafter(large, small, is_timed=False)
    if costs:
        drafter.costs._seconds = costs(np.arange(1.0, 513))
    return Scheduler(large, drafter).complete(
        Call([Request(ids, room, 0) for ids in prompts], Rules(sampler))
    )


def guesses(ids, prompt, most=3):
    (lookup := Lookup()).follow(ids, prompt)
    return [token for token, _ in lookup.guesses(most)]


def test_lookup_takes_the_longest_match_and_repeats_a_loop():
    assert guesses([1, 2, 3, 4, 9, 2, 7, 1, 2], 9) == [3, 4, 9]
    assert guesses([5, 1, 2, 1], 2, most=5) == [2, 1, 2, 1, 2]
    assert guesses([1, 2, 3], 3) == guesses([1], 1) == []


def test_after_an_edit_it_goes_on_where_it_was():
    source = [*range(10, 20), 5, 30, 31, 32, 5, 40, 41, 42]
    assert guesses([*source, *range(10, 20), 99, 5], len(source)) == [30, 31, 32]


@pytest.mark.parametrize("name", ["granite", "gemma3_text", "qwen3_5_text"])
def test_an_edit_takes_few_steps_and_a_wrong_guess_copies_no_page(name, steps, monkeypatch):
    taken, take, edited = [], Pool.take, [*TEXT[:30], 0, *TEXT[31:]]
    monkeypatch.setattr(Pool, "take", lambda pool: taken.append(pool) or take(pool))
    assert drafted(runner(name), scripted(edited), [TEXT], 60)[0].tokens == edited
    assert len(steps) < 25
    assert all(taken.count(pool) == 2 for pool in runner(name).cache.pools)


def test_drafts_fade_in_a_full_batch_and_where_each_token_costs_a_step(steps):
    drafted(runner(), Sampler(1.0), [[n, n] for n in range(64)], 6)
    assert steps[1:] == [(1,) * 64] * 5
    steps.clear()
    drafted(runner(), scripted(TEXT), [TEXT], 60, costs=lambda tokens: tokens)
    assert steps[1:] == [(1,)] * 59


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_model_that_agrees_saves_most_steps_also_when_sampling(temperature, monkeypatch):
    large, counted = runner(), []
    monkeypatch.setattr(large, "step", lambda *given: counted.append(1) or Step.step(large, *given))
    found = drafted(large, Sampler(temperature), [TEXT], 100, runner(role="small"))
    assert len(counted) < 30
    assert found == Scheduler(large).complete(Call([Request(TEXT, 100, 0)], Rules(Sampler(temperature))))


def test_one_that_never_agrees_is_rarely_asked(monkeypatch):
    small, counted = runner("gemma3_text", "small"), []
    monkeypatch.setattr(small, "step", lambda *given: counted.append(1) or Step.step(small, *given))
    drafted(runner(), Sampler(1.0, top_k=2), [TEXT], 400, small)
    assert 0 < len(counted) < 120


def test_costs_are_learned_through_noise_outliers_and_a_change_of_pace():
    costs, random, true = StepCosts(), np.random.default_rng(0), {1: 1.0, 4: 1.05, 8: 1.4, 9: 2.0}
    for step in range(400):
        tokens, pace = random.choice(list(true)), 0.03 * (1 + step / 200)
        costs.record(
            int(tokens), pace * true[tokens] * random.lognormal(0, 0.05) * (20 if step % 37 == 9 else 1)
        )
    assert costs(1) == pytest.approx(0.09, rel=0.15)
    assert [costs(n) / costs(1) for n in true] == pytest.approx(list(true.values()), rel=0.08)
