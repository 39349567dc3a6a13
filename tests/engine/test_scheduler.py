"""Whatever the scheduler does, an answer has the bits of its request alone, and no page is left behind."""

import dataclasses
import functools
import gc
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from interrupts import interrupt_after
from step_models import SHORT_CONTEXT, VOCABULARY, packed_model

from qbench._decoding.answer import Request, Rules
from qbench._decoding.call import Call
from qbench._decoding.drafts import Drafter
from qbench._decoding.runner import Runner
from qbench._decoding.sampling import Sampler
from qbench._decoding.scheduler import Scheduler
from qbench.nn._native.step import Step

KINDS = ["granite", "gemma3_text", "qwen3_5_text"]  # with full attention, windows and recurrent states
DOCUMENT = [(7 * n * n + n) % VOCABULARY for n in range(400)]


@functools.cache
def runner(name):
    return Step(packed_model(name, "int8"), "int8")


def rules(temperature=0.0):
    return Rules(Sampler(temperature), wants_logprobs=True)


def complete(scheduler, *prompts, room=3):
    return scheduler.complete(Call([Request(ids, room, 0) for ids in prompts], rules()))


def uncached(completions):
    return [dataclasses.replace(each, cached_tokens=0) for each in completions]


@pytest.mark.parametrize(
    ("name", "small"),
    [
        ("granite", "granite"),
        ("gemma3_text", None),
        ("qwen3_5_text", "qwen3_5_text"),
        ("phi3", "gemma3_text"),
    ],
)
def test_arrivals_cancellations_interrupts_and_a_small_budget(name, small, monkeypatch):
    large = runner(name)
    small = small and Step(packed_model(small, "int8"), "int8")
    monkeypatch.setattr("qbench._decoding.batch.MOST_RUNNING", 4)
    requests = st.builds(
        lambda shared, own, room, seed: Request((*DOCUMENT[:shared], *own), room, seed),
        st.sampled_from([0, 12, 70, 140]),
        st.lists(st.integers(0, 2), min_size=1, max_size=3),
        st.sampled_from([0, 1, 9, 70]),
        st.integers(0, 1),
    )

    @functools.cache
    def alone(request, temperature):
        return Scheduler(large).complete(Call([request], rules(temperature)))

    class Callers(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.scheduler, self.calls = Scheduler(large, Drafter(large, small, is_timed=False)), []
            self.set_budget(6)

        def wait(self, call, steps):
            turns = iter(range(steps + 1))
            self.scheduler._wait(call, lambda: next(turns, None) is None)

        @rule(pages=st.sampled_from([0, 6, 1000]))
        def set_budget(self, pages):
            budget = self.scheduler.batch.budget
            budget.limit = lambda: pages * budget.nbytes_for(1)

        @rule(requests=st.lists(requests, min_size=1, max_size=6), temperature=st.sampled_from([0.0, 0.5]))
        def arrive(self, requests, temperature):
            self.calls.append(call := Call(requests, rules(temperature)))
            self.wait(call, 1)

        @rule(steps=st.sampled_from([1, 5, 30]))
        def run(self, steps):
            for call in self.calls[-1:]:
                self.wait(call, steps)

        @rule(lines=st.integers(0, 3000))
        def interrupt(self, lines):
            if self.calls:
                interrupt_after(lambda: self.scheduler._step(self.calls[0]), lines)

        @rule(number=st.integers(0, 3))
        def cancel(self, number):
            if number < len(self.calls):
                self.calls.pop(number).is_closed = True

        def teardown(self):
            for call in self.calls:
                wanted = [alone(each, call.rules.sampler.temperature)[0] for each in call.requests]
                assert uncached(self.scheduler.complete(call)) == wanted
            assert not self.scheduler._sweep()
            self.scheduler.batch.budget.limit = lambda: -1
            self.scheduler.batch.budget.make_room(0)
            for cache in [each.cache for each in (large, small) if each]:
                assert not any(pool.in_use for pool in (*cache.pools, cache.states))

    run_state_machine_as_test(Callers, settings=settings(max_examples=10, stateful_step_count=14))


def test_a_finished_answer_gives_its_place_to_the_next_whose_prompt_joins_the_decoding(steps, monkeypatch):
    monkeypatch.setattr("qbench._decoding.batch.MOST_RUNNING", 2)
    monkeypatch.setattr("qbench._decoding.batch.MOST_TOKENS", 10)
    requests = [Request([1] * 3, 6, 0), Request([2] * 4, 1, 0), Request([3] * 20, 1, 0)]
    Scheduler(runner("granite")).complete(Call(requests, rules()))
    assert steps == [(3, 4), (1, 9), (1, 9), (1, 2), (1,), (1,)]


@pytest.mark.parametrize("name", KINDS)
def test_a_document_is_read_once_within_a_call_and_across_calls(name, steps, monkeypatch):
    monkeypatch.setattr("qbench._decoding.batch.MOST_RUNNING", 4)
    scheduler = Scheduler(runner(name))
    found = complete(scheduler, *([*DOCUMENT[:150], n, n] for n in range(40)))
    assert [each.cached_tokens for each in found] == [0, *[150] * 39]
    assert sum(map(sum, steps)) == 150 + 40 * 4
    assert complete(scheduler, [*DOCUMENT[:150], 77])[0].cached_tokens == 150


@pytest.mark.parametrize(("name", "second"), [*zip(KINDS, [400, 400, 346], strict=True)])
def test_a_second_question_reuses_a_document_that_was_not_known_to_be_one(name, second):
    scheduler = Scheduler(runner(name))
    found = [complete(scheduler, [*DOCUMENT, *[n] * 10], room=30)[0].cached_tokens for n in range(3)]
    assert found == [0, second, 400]


def test_so_does_a_chat_with_its_system_prompt():
    scheduler = Scheduler(runner("qwen3_5_text"), controls={95})
    found = [complete(scheduler, [95, *[4] * 30, 95, *[n] * 50, 95])[0].cached_tokens for n in range(2)]
    assert found == [0, 31]


@pytest.mark.parametrize("name", KINDS)
def test_the_questions_about_a_document_need_not_stand_together(name, monkeypatch):
    monkeypatch.setattr("qbench._decoding.batch.MOST_RUNNING", 2)
    monkeypatch.setattr("qbench._decoding.prefixes._MOST_CONTEXTS", 7)
    prompts = [[*DOCUMENT[:40], *[text] * 60, 90 + n, 0] for n in range(2) for text in range(20)]
    found = complete(Scheduler(runner(name)), *prompts, room=1)
    assert [each.cached_tokens for each in found[20:]] == [100] * 20
    assert uncached(found[::13]) == [complete(Scheduler(runner(name)), n, room=1)[0] for n in prompts[::13]]


def test_answers_that_pass_the_short_context_read_their_document_again_only_once(steps):
    scheduler, prompts = Scheduler(runner("phi3")), [[*DOCUMENT[: SHORT_CONTEXT - 2], n] for n in range(8)]
    found = complete(scheduler, *prompts, room=5)
    assert sum(map(sum, steps)) <= 2 * SHORT_CONTEXT + 8 * 7
    assert uncached(found) == [complete(Scheduler(runner("phi3")), each, room=5)[0] for each in prompts]
    assert complete(scheduler, prompts[0])[0].cached_tokens == SHORT_CONTEXT - 2


@pytest.mark.parametrize("pages", [0, 1000])
def test_a_short_call_does_not_wait_for_all_prompts_of_a_long_one(pages, monkeypatch):
    monkeypatch.setattr("qbench._decoding.batch.MOST_TOKENS", 50)
    scheduler = Scheduler(runner("granite"))
    scheduler.batch.budget.limit = lambda: pages * scheduler.batch.budget.nbytes_for(1)
    long = Call([Request([n] * 100, 2, 0) for n in range(20)], rules())
    scheduler._wait(long, lambda: bool(long.started))
    complete(scheduler, [77, 78], room=1)
    assert len(long.completions) <= 2


def test_past_the_budget_requests_wait(steps):
    scheduler, prompts = Scheduler(large := runner("granite")), [[n] * 100 for n in range(12)]
    wanted, budget, used = complete(Scheduler(large), *prompts, room=200), scheduler.batch.budget, []
    budget.limit = lambda: used.append(budget.used) or 12 * budget.nbytes_for(1)
    steps.clear()
    gc.collect()  # other tests' schedulers share this runner, and their pages would count
    assert uncached(complete(scheduler, *prompts, room=200)) == wanted
    assert 2 <= max(map(len, steps)) <= 4 and max(used) <= 12 * budget.nbytes_for(1)


def test_the_budget_is_half_of_the_free_memory(monkeypatch):
    monkeypatch.setattr("qbench._decoding.budget.available_memory", lambda: 10**6)
    budget = Scheduler(runner("granite")).batch.budget
    assert budget.limit() == (10**6 + budget.used) // 2


def test_calls_from_several_threads_share_steps(steps, monkeypatch):
    scheduler, step = Scheduler(runner("granite")), Runner.step

    def once_all_have_come(*arguments):
        while not steps and len(scheduler._calls) < 4:
            threading.Event().wait(0.001)
        return step(*arguments)

    monkeypatch.setattr(Runner, "step", once_all_have_come)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: complete(scheduler, [n], room=20 + n)[0], range(4)))
    assert steps.count((1, 1, 1, 1)) >= 19
    assert found == [complete(scheduler, [n], room=20 + n)[0] for n in range(4)]


def test_a_failure_is_only_that_of_its_own_call(monkeypatch):
    scheduler, step = Scheduler(runner("granite")), Runner.step
    wanted = complete(Scheduler(runner("granite")), [1], room=9)

    def overflowing(self, feeds, logits):
        if any(list(feed.ids) == [9, 9] for feed in feeds):
            raise ValueError("too large")
        return step(self, feeds, logits)

    monkeypatch.setattr(Runner, "step", overflowing)
    other = Call([Request([1], 9, 0)], rules())
    scheduler._wait(other, lambda: bool(other.started))
    with pytest.raises(ValueError, match=r"prompts\[1\]: too large"):
        complete(scheduler, [2], [9, 9])
    assert scheduler.complete(other) == wanted


def test_an_answer_that_fails_on_its_first_token_leaves_its_stored_prompt_sound():
    scheduler, prompt = Scheduler(runner("gemma3_text")), DOCUMENT[:20]
    refusing = type("Refusing", (Sampler,), {"choose": lambda *_: int("no token")})()
    with pytest.raises(ValueError, match="no token"):
        scheduler.complete(Call([Request(prompt, 3, 0)], Rules(refusing)))
    complete(scheduler, [*prompt[:-1], 1, 2])
    wanted = complete(Scheduler(runner("gemma3_text")), [*prompt, 3])
    assert uncached(complete(scheduler, [*prompt, 3])) == wanted


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_in_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr(
        "sys.stderr", screen := type("Screen", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    )
    monkeypatch.setattr("qbench._terminal._QUIET_SECONDS", 0)
    complete(Scheduler(runner("granite")), [1], [2], [3])
    assert ("/3" in screen.getvalue()) if is_terminal else not screen.getvalue()
