"""An instruction set is checked before its first use."""

import numpy as np
import pytest
from oracle import assert_qmatmul, gaussian, random_tensor

from qbench_kernels import verdicts
from qbench_kernels.codegen import isa
from qbench_kernels.cpu import trust

BEST = isa.current()


class WrongLookup(type(BEST)):
    def lookup(self, table, indices):
        return super().lookup(table[::-1], indices)


class WrongScale(type(BEST)):
    def half_to_float(self, halves):
        return super().half_to_float(halves) * 1.001


def faulty(kind):
    return kind(**vars(BEST) | {"name": kind.__name__.lower(), "rank": 99})


@pytest.fixture
def offer(monkeypatch):
    """Starts afresh, as a new process does, on a CPU that runs these instruction sets."""

    def start(*targets):
        monkeypatch.setattr(isa, "available", lambda: targets)
        monkeypatch.setattr(verdicts, "_known", {})
        trust._best_from.cache_clear()

    yield start
    trust._best_from.cache_clear()


@pytest.mark.parametrize("kind", [WrongLookup, WrongScale])
def test_a_mismatch_gives_one_warning_and_the_next_best(offer, kind):
    offer(faulty(kind), BEST)
    with pytest.warns(RuntimeWarning, match=f"{kind.__name__.lower()} kernels gave a wrong") as caught:
        for w in (random_tensor("iq4_nl", 9, 64), random_tensor("iq4_nl", 3, 32)):
            assert_qmatmul(gaussian(1, w.shape[1]), w)
            assert w._storage.panels().isa is BEST
    assert len(caught) == 1


def test_with_no_right_kernel_there_is_no_result(offer):
    offer(faulty(WrongScale))
    with pytest.warns(RuntimeWarning), pytest.raises(ArithmeticError, match="none of"):
        assert_qmatmul(np.ones((1, 32), np.float32), random_tensor("q4_0", 1, 32))


def test_a_later_process_only_reads_the_verdict(offer, monkeypatch):
    trust.trusted_isa()
    offer(BEST)
    monkeypatch.delattr(trust, "Product")
    assert trust.trusted_isa() is BEST


@pytest.mark.parametrize("target", isa.available(), ids=lambda target: target.name)
def test_every_set_that_runs_here_passes(target):
    assert trust._multiplies_rightly(target)
