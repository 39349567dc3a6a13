"""The cache of winners, and the checksum that they are kept under."""

import functools
import json
import os
import subprocess
import sys
import types

import pytest

from qbench import tune
from qbench.tune import _cache
from qbench.tune._checksum import checksum


def tuner(operation="negate"):
    return tune.Tuner(operation, {"minus": lambda x: -x}, tuple, seconds=0.001)


def restart():
    _cache._saved.clear()
    _cache.forget_choices()


def edited(text, **changes):
    document = json.loads(text)
    document["winners"][0] |= changes
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: b"",
        lambda text: text[: len(text) // 2],
        lambda text: b"\xff\xfe\xfd",
        lambda text: b"[]",
        lambda text: b"[" * 100_000,
        lambda text: b'{"version": "1", "winners": []}',
        functools.partial(edited, bucket=[[1]]),
        functools.partial(edited, name=["minus"]),
        functools.partial(edited, seconds={"minus": "fast"}),
        functools.partial(edited, device=None),
    ],
)
def test_a_corrupt_cache_is_set_aside(folder, caplog, spoil):
    tuner().tune(3)
    (path,) = folder.glob("*.json")
    path.write_bytes(spoiled := spoil(path.read_bytes()))
    restart()
    assert tuner().lookup(3) is None
    assert "set aside" in caplog.text
    assert path.with_suffix(".corrupt").read_bytes() == spoiled
    winner = tuner().tune(3)
    restart()
    assert tuner().lookup(3) == winner


def test_a_newer_cache_is_left_alone(folder, caplog):
    tuner().tune(3)
    (path,) = folder.glob("*.json")
    path.write_text(newer := '{"version": 99}')
    restart()
    assert tuner().tune(4) == tuner().lookup(4)
    assert path.read_text() == newer
    assert "newer qbench" in caplog.text


def test_winners_stay_in_memory_if_the_disk_refuses(folder, caplog):
    folder.write_text("a file in the folder's place")
    assert [tuner().tune(3)] == [tuner().lookup(3)] == tune.winners()
    assert "cannot be written" in caplog.text
    assert tune.clear() == 1
    assert tuner().lookup(3) is None


SCRIPT = """
import sys
import numpy as np
from qbench import tune

def make(operation):
    candidates = {"plain": lambda x: x if x in {"a", "b", "c"} else -x, "numpy": np.negative}
    return tune.Tuner(operation, candidates, lambda shape: shape[:1], seconds=0.0001)

own, other = sys.argv[1:]
print(flush=True), input()
for size in range(24):
    make(own).tune(divmod(size, 8))
print(flush=True), input()
tune._cache._saved.clear()
print(sum(make(other).lookup(divmod(size, 8)) is not None for size in range(24)))
"""


def test_two_processes_at_once_keep_and_find_each_others_winners(tmp_path):
    def start(seed, *names):
        env = os.environ | {"QBENCH_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", SCRIPT, *names], env=env, **pipes)

    with start("1", "left", "right") as left, start("2", "right", "left") as right:
        for _ in range(2):  # both start together, and both have finished before either looks
            assert left.stdout.readline() == right.stdout.readline() == "\n"
            for process in (left, right):
                print(file=process.stdin, flush=True)
        assert left.stdout.read() == right.stdout.read() == "24\n"
    assert len(tune.winners()) == 48


def checksum_of(source, helpers="def step(x): return x"):
    module = types.ModuleType("helpers")
    exec(helpers, vars(module))
    scope = {"__name__": "user", "helpers": module, "partial": functools.partial}
    exec(source, scope)
    return checksum(scope["f"])


@pytest.mark.parametrize(
    "source",
    [
        "def f(x): return x + {}",
        "def f(x, n={}): return x + n",
        "def f(x, *, n={}): return x + n",
        "N = {}\ndef f(x): return [x + N for _ in x]",
        "def g(x): return {}\ndef f(x): return f(g(x))",
        "f = (lambda n: lambda x: x + n)({})",
        "f = partial(round, ndigits={})",
        "import numpy\nf = partial(round, numpy.int64({}))",
        "import functools\n@functools.cache\ndef f(x): return {}",
        "import numba\n@numba.njit\ndef f(x): return {}",
        "class F:\n def __call__(self): return self.n\nf = F()\nf.n = {}",
        "class F:\n def run(self): return {}\nf = F().run",
        "class F:\n def run(self): return self.n\no = F()\no.n = {}\nf = o.run",
        "class F:\n def run(self): return self.step()\n def step(self): return {}\nf = F().run",
    ],
)
def test_checksum_follows_the_code(source):
    one, two = source.format(1), source.format(2)
    assert checksum_of(one) == checksum_of(f"# moved down\n\n{one}") != checksum_of(two)


def test_checksum_follows_helper_modules_but_not_state():
    source = "def f(x): return helpers.step(x)"
    assert checksum_of(source) != checksum_of(source, "def step(x): return -x")
    source = "seen = {}\ndef f(x): seen.append(x)"
    assert checksum_of(source.format([])) == checksum_of(source.format([1]))
