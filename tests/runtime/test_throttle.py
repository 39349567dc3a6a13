"""The throttle, on made-up times."""

import pytest

from qbench._graph.throttle import Throttle


def counts(throttle, seconds, cores, steps=2000):
    """The threads of each step, given a step's time by threads, and the cores that are to be had."""
    found = []
    for _ in range(steps):
        found.append(threads := throttle.threads)
        throttle.record(seconds[threads], seconds[threads] * min(threads, cores))
    return found


def test_an_idle_machine_keeps_every_thread():
    assert set(counts(Throttle(64), {64: 0.004}, 63.9)) == {64}


@pytest.mark.parametrize(("threads", "cores", "fewer"), [(2, 1.3, 1), (16, 15.5, 15), (16, 8.2, 8)])
def test_a_busy_machine_gets_fewer_threads_until_it_is_idle_again(threads, cores, fewer):
    throttle = Throttle(threads)
    assert counts(throttle, {threads: 0.008, fewer: 0.004}, cores).count(fewer) > 1900
    assert set(counts(throttle, {threads: 0.003, fewer: 0.004}, threads)[-1000:]) == {threads}


def test_fewer_threads_that_are_slower_are_only_tried():
    assert 0 < counts(Throttle(2), {2: 0.004, 1: 0.006}, 1.5).count(1) < 130
