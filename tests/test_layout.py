"""What import-linter cannot see of the layout."""

import itertools
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from oracle import gaussian, random_tensor
from torch.fx.experimental.proxy_tensor import make_fx

import qbench

ROOT = Path(__file__).parents[1]
CONTRACTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
(LAYERS,) = (each["layers"] for each in CONTRACTS if each.get("containers") == ["qbench"])
DEPTHS = {f"qbench.{name}": depth for depth, names in enumerate(LAYERS) for name in names.split(" | ")}


def depth_of(frame):
    module = frame.f_globals.get("__name__", "")
    return len(LAYERS) if module.startswith("qbench_kernels") else DEPTHS.get(".".join(module.split(".")[:2]))


@pytest.mark.parametrize("kind", ["numpy", "torch", "gradient", "traced"])
def test_a_product_goes_down_the_layers_and_never_back_up(kind):
    w, x, stacks = random_tensor("q4_0", 8, 64), gaussian(2, 64), set()
    x = x if kind == "numpy" else torch.from_numpy(x).requires_grad_(kind == "gradient")
    qbench.qmatmul(x, w)

    def note(frame, *_):
        frames = itertools.takewhile(
            bool, itertools.accumulate(itertools.count(), lambda f, _: f.f_back, initial=frame)
        )
        stacks.add(tuple(depth for depth in map(depth_of, frames) if depth is not None))

    def call(x):
        sys.setprofile(note)
        try:
            return qbench.qmatmul(x, w)
        finally:
            sys.setprofile(None)

    make_fx(call)(x) if kind == "traced" else call(x)
    assert any(stack[:1] == (len(LAYERS),) for stack in stacks)
    assert all(list(stack) == sorted(stack, reverse=True) for stack in stacks)


def test_only_one_file_names_torchs_private_apis():
    private = re.compile(
        r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]|(?<!self)(?<!opened)\._version\b|_current_level"
    )
    found = [path for path in (ROOT / "qbench").rglob("*.py") if private.search(path.read_text())]
    assert found == [ROOT / "qbench/_torch/private.py"]
