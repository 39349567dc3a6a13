"""The paged cache under forks, trims and interrupts, against plain lists of ids."""

import functools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from interrupts import interrupt_after
from step_models import VOCABULARY, packed_model

from qbench._decoding.prefixes import Prefixes
from qbench._decoding.runner import Feed
from qbench.nn._native.step import Step

PLACES = st.integers(0, 3)
# Few different ids, so that texts often start alike.
TOKENS = st.builds(
    lambda first, count: [(first + n) % VOCABULARY for n in range(count)],
    st.integers(0, 2),
    st.sampled_from([1, 2, 16, 70]),
)
MOST = 500


@pytest.mark.parametrize("name", ["granite", "gemma3_text", "qwen3_5_text"])
def test_sequences_are_their_lists_of_ids(name):
    step = Step(packed_model(name, "int8"), "int8")
    cache, can_always_trim = step.cache, name == "granite"

    @functools.cache
    def logits_after(ids):
        return step.run([Feed(cache.empty, ids)])[1].tobytes()

    class Sequences(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.contexts, self.lists = [cache.empty] * 4, [()] * 4
            self.prefixes, self.stored = Prefixes(cache), []

        def feeds(self, parts):
            return {
                n: Feed(self.contexts[n], ids) for n, ids in parts.items() if len(self.lists[n]) < MOST - 70
            }

        @rule(parts=st.dictionaries(PLACES, TOKENS, min_size=1))
        def extend(self, parts):
            contexts, logits = step.run(list((feeds := self.feeds(parts)).values()))
            for n, self.contexts[n], row in zip(feeds, contexts, logits, strict=True):
                self.lists[n] += tuple(parts[n])
                assert row.tobytes() == logits_after(self.lists[n])

        @rule(parts=st.dictionaries(PLACES, TOKENS, min_size=1), lines=st.integers(0, 250))
        def interrupt(self, parts, lines):
            interrupt_after(lambda: step.run(list(self.feeds(parts).values())), lines)

        @rule(source=PLACES, copy=PLACES)
        def fork(self, source, copy):
            self.contexts[copy], self.lists[copy] = self.contexts[source], self.lists[source]

        @rule(n=PLACES, count=st.sampled_from([1, 3, 20, 100]))
        def trim(self, n, count):
            if trimmed := cache.trimmed(self.contexts[n], length := max(0, len(self.lists[n]) - count)):
                self.contexts[n], self.lists[n] = trimmed, self.lists[n][:length]
            assert trimmed or not can_always_trim

        @rule(n=PLACES)
        def store(self, n):
            self.prefixes.store(self.contexts[n])
            self.stored.append(self.lists[n])

        @rule(source=PLACES, copy=PLACES, more=TOKENS)
        def resume(self, source, copy, more):
            text = self.lists[source] + tuple(more)
            found = self.contexts[copy] = self.prefixes.longest(text, False)
            self.lists[copy] = text[: found.length]
            assert all(found.length >= len(each) for each in self.stored if text[: len(each)] == each)

        @invariant()
        def each_context_has_its_ids(self):
            assert [tuple(context.ids) for context in self.contexts] == self.lists

        def teardown(self):
            self.extend({n: [5] for n in range(4)})
            self.contexts = self.prefixes = None
            assert not any(pool.in_use for pool in (*cache.pools, cache.states))

    run_state_machine_as_test(Sequences, settings=settings(max_examples=12, stateful_step_count=30))


def test_decoding_copies_no_page_and_a_fork_copies_one():
    step = Step(packed_model("granite"), "float")
    (start,), _ = step.run([Feed(step.cache.empty, [1] * 70)])
    (first, second), _ = step.run([Feed(start, [2]), Feed(start, [3])])
    pages = [context.tables[0].pages for context in (start, first, second)]
    assert pages[0] == pages[1] and pages[2][0] is pages[0][0] and step.cache.pools[0].in_use == 3
