import pytest

from qbench.bench.roofline import Roofline

LIMITS = Roofline(memory=10, int8=1000, float32=100)


def test_the_limit_that_takes_longest_binds():
    assert LIMITS.share(4, 20, 500, "int8") == ("memory", 0.5)
    assert LIMITS.share(10, 20, 500, "float32") == ("float32", 0.5)


def test_cached_weights_are_not_held_to_the_memory_limit():
    assert LIMITS.share(1, 0, 500, "int8") == ("int8", 0.5)
    assert LIMITS.share(1, 0, 500, None) is None


@pytest.mark.parametrize(("seconds", "is_fault"), [(1.9, True), (2.1, False)])
def test_beating_the_limit_is_a_fault(seconds, is_fault):
    assert LIMITS.share(seconds, 20, 1, "int8").is_fault == is_fault
