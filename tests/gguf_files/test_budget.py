import itertools

import numpy as np
import pytest

from qbench._quantizer import budget


@pytest.mark.parametrize(
    ("text", "size"),
    [("4GB", 4 * 10**9), (" 3.5 GiB", 7 << 29), ("8.2mb", 8_200_000), ("2k", 2000), ("77", 77), ("5B", 5)],
)
def test_sizes(text, size):
    assert budget.parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "4 gigs", "1e9", "nan", "4,5GB", "4iB"])
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match="such as 4GB"):
        budget.parse_size(text)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("largest", [50, 10**10])
def test_the_knapsack_against_trying_everything(seed, largest):
    random = np.random.default_rng(seed)
    sizes = [[0, *sorted(random.integers(0, largest, count).tolist())] for count in (3, 0, 2, 3, 1, 3)]
    costs = [random.lognormal(0, 1, len(own)) / 4.0 ** np.arange(len(own)) for own in sizes]
    room = sum(map(max, sizes)) * seed // 11

    def total(table, chosen):
        return sum(own[index] for own, index in zip(table, chosen, strict=True))

    everything = itertools.product(*map(range, map(len, sizes)))
    best = min(total(costs, each) for each in everything if total(sizes, each) <= room)
    chosen = budget.cheapest(sizes, costs, room)
    assert total(sizes, chosen) <= room
    assert total(costs, chosen) == pytest.approx(best)
