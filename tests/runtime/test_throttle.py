"""The throttle, on made-up times."""

import itertools

import pytest

from qbench._graph.throttle import Throttle


def counts(throttle, seconds, cores, steps=2000):
    """The threads of each step, given a step's time by threads, and the cores that are to be had."""
    found = []
    for _ in range(steps):
        found.append(threads := throttle.threads)
        throttle.record("step", seconds[threads], seconds[threads] * min(threads, cores))
    return found


def test_an_idle_machine_keeps_every_thread():
    assert set(counts(Throttle(64), {64: 0.004}, 63.9)) == {64}


@pytest.mark.parametrize(("threads", "cores", "fewer"), [(2, 1.3, 1), (16, 15.5, 15), (16, 8.2, 8)])
def test_a_busy_machine_gets_fewer_threads_until_it_is_idle_again(threads, cores, fewer):
    throttle = Throttle(threads)
    assert counts(throttle, {threads: 0.008, fewer: 0.004}, cores).count(fewer) > 1900
    assert set(counts(throttle, {threads: 0.003, fewer: 0.004}, threads)[-1000:]) == {threads}


@pytest.mark.parametrize("seconds", [0.004, 0.2])
def test_one_stall_costs_little_however_long_the_steps_are(seconds):
    throttle = Throttle(2)
    for _ in range(3):
        throttle.record("step", 10 * seconds, 2 * seconds)
    assert 0 < counts(throttle, {2: seconds, 1: 2 * seconds}, 2).count(1) * 2 * seconds < 1.3


def test_fewer_threads_that_are_slower_are_only_tried():
    assert 0 < counts(Throttle(2), {2: 0.004, 1: 0.006}, 1.5).count(1) < 130


def test_steps_of_many_kinds_are_each_held_against_their_own_time():
    throttle, found = Throttle(8), []
    for step in range(3000):
        found.append(threads := throttle.threads)
        seconds = (size := 1 + step % 7) * (0.002 if threads == 8 else 0.0015)
        throttle.record(size, seconds, 5 * seconds)
    assert found.count(5) > 2800
    assert sum(a != b for a, b in itertools.pairwise(found)) < 30


def test_fewer_threads_are_given_up_if_no_step_can_be_compared():
    throttle, found = Throttle(4), []
    for step in range(2000):
        found.append(throttle.threads)
        throttle.record(step, 0.01, 0.02)
    assert found.count(4) > 1800
