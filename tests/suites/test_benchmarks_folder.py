"""The files in benchmarks/, on a tiny model. The runner checks that each case's implementations agree."""

import sys
from pathlib import Path

import pytest
from family_models import family_model, save_checkpoint
from tiny_models import float_model, write

import qbench
from qbench import bench
from qbench.bench import export, sources

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])  # loading a file adds its folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    exact = float_model("llama", max_position_embeddings=2048)
    return write(tmp_path_factory.mktemp("benchmarks") / "m.gguf", exact)


def timed(file, **changes):
    found = sources.load(str(FOLDER / file))
    entries = bench.run(
        *sources.with_parameters(found, {k: [str(v)] for k, v in changes.items()}), iterations=1
    )
    assert not [each.message for each in entries if each.failed]
    return {(each.parameters["benchmark"], each.parameters["implementation"]): each for each in entries}


def test_drafts_and_schemas_count_the_tokens_of_their_answers(model):
    found = timed("drafts.py", model=model, draft=model, tokens=2, task="chat", batch=16)
    assert [each.work["tokens"] for each in found.values()] == [3 * 2] * 3 + [16 * 2] * 2
    assert "tokens/s" in export.summary(list(found.values()))[0]


def test_loud_channels_are_timed_beside_gaussian_input():
    found = timed("loud_channels.py", shape="64x256", format="q4_0", batch=1)
    assert found["loud_channels", "loud"].counters["nmse"] > 1


def test_the_gates_cases_run():
    assert timed("gate.py", job="qmatmul", rows=16)


@pytest.mark.thorough
def test_every_prompt_is_read_with_and_without_an_adapter(model, steps):
    assert len(timed("adapters.py", model=model, test="prompt")) == 4
    assert sum(map(sum, steps)) > 4 * 3 * 500  # a checked call, one to warm up, and the timed one


@pytest.mark.thorough
def test_the_first_token_comes_with_the_peak_memory_of_its_process(model, monkeypatch):
    monkeypatch.setitem(
        sys.modules, "llama_cpp", None
    )  # it spells the stray bytes of a random model otherwise
    found = timed("first_token.py", model=model)
    with_torch, without = (found["first_token", name].counters for name in ("load_gguf", "Engine"))
    assert with_torch["peak_bytes"] > 2 * without["peak_bytes"] > 0


@pytest.mark.thorough
def test_a_conversion_is_timed_with_and_without_its_proof(tmp_path):
    found = timed("proof.py", model=save_checkpoint(family_model("llama"), tmp_path))
    assert found["convert", "proof"].counters["nmse"] == 0


@pytest.mark.thorough
def test_a_random_model_with_experts_generates(tmp_path):
    script = sources.execute(FOLDER / "random_model.py")
    sizes = script.Model(2, 256, 256, 4, 2, 300, experts=4, used=2)
    qbench.save_gguf(path := tmp_path / "m.gguf", script.tensors(sizes), script.metadata(sizes))
    assert len(qbench.Engine(path).generate(["w1"], max_tokens=3, ignore_eos=True)[0].tokens) == 3
