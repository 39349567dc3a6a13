import pytest

from qbench.cli import options


@pytest.mark.parametrize("text", ["4096x11008", "4096X11008", "4096×11008", "4096,11008", " 4096 x 11008 "])
def test_every_spelling_of_a_shape(text):
    assert options.parse_shapes(text) == [(4096, 11008)]


def test_lists_join_and_lose_their_duplicates():
    assert options.parse_shapes(["1x32,2x64", "3,96", "1x32"]) == [(1, 32), (2, 64), (3, 96)]
    assert options.parse_counts(["8, 1", "8"], "--batch") == [8, 1]
    assert options.parse_formats("Q4_K,q4_0,q4_k") == ["q4_k", "q4_0"]
    assert len(options.parse_formats("q4_k,Common")) == 13
    assert {"q4_0", "q8_0"} < set(options.parse_formats("all"))


@pytest.mark.parametrize(
    "text", ["", "4096", "0x32", "-1x32", "1x2x3", "1,2,3", "1x32,5", "1.5x32", "ax32", "²x32"]
)
def test_malformed_shapes(text):
    with pytest.raises(ValueError, match="--shape takes"):
        options.parse_shapes(text)


@pytest.mark.parametrize("text", ["", "0", "1,,2", "-3", "two", "9" * 5000])
def test_malformed_counts(text):
    with pytest.raises(ValueError, match="--batch takes"):
        options.parse_counts(text, "--batch")
