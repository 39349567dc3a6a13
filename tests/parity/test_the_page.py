"""docs/kernels.md, run as it is written."""

import re
import subprocess
import sys
from functools import partial

import manual

blocks = partial(manual.blocks, "kernels.md")


def python(*arguments, folder=None):
    return subprocess.run([sys.executable, "-B", *arguments], cwd=folder, capture_output=True, text=True)


def test_the_kernel_goes_from_wrong_to_right_to_timed(tmp_path):
    kernel, check, fix, own_test = blocks("python")
    (tmp_path / "mine.py").write_text(kernel)
    wrong = python("-c", check, folder=tmp_path)
    assert wrong.returncode == 1
    for text in (wrong.stderr, blocks("text")[0]):  # another Hypothesis may shrink to other values
        assert re.search(r"(?s)q8_0 weights of shape \(1, 32\).*y\[0, 0\].*(scales of zero|subnormal)", text)

    (tmp_path / "mine.py").write_text(re.sub(r"size = .*\n", fix, kernel))
    right = python("-c", f"{check}\n{own_test}\ntest_my_kernel()", folder=tmp_path)
    assert right.returncode == 0, right.stderr

    command = manual.example("kernels.md", "--kernel", "sh").replace("4096x4096", "64x256 --iters 2")
    timed = python("-m", *command.split(), folder=tmp_path)
    assert timed.returncode == 0, timed.stderr
    assert re.search(r"^mine:kernel +\d", timed.stdout, re.MULTILINE)


def test_the_listing_names_the_kernel_that_the_page_shows():
    listing = python("-m", *manual.example("kernels.md", "asm", "sh").split()).stdout
    name, tile, *_ = blocks("text")[1].splitlines()
    assert f"{name}\n{tile}\n" in listing
