"""Each folder here holds a release's public names, files that it wrote, and the values that it computed."""

import functools
import inspect
import json
import os
import pickle
import pkgutil
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from gguf_samples import run
from torch import nn
from transformers import AutoModelForCausalLM

import qbench
from qbench import bench, cli, tune
from qbench._calibration.calibration import Calibration
from qbench._quantizer import measured
from qbench.bench import reading, sources
from qbench.nn import QLinear, load_gguf, quantize_module

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/api.json"))
IDS = torch.tensor([[5, 61, 17, 0, 99, 30]])


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def stored(*patterns):
    """For a kind of file that not every release wrote."""
    paths = [path for release in RELEASES for pattern in patterns for path in sorted(release.glob(pattern))]
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.name}")


def assert_output(model, release, name):
    wanted = torch.from_numpy(np.load(release / "expected.npz")[name])
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            found = model(IDS)
        torch.testing.assert_close(getattr(found, "logits", found), wanted, rtol=1e-4, atol=1e-4)


def test_every_name_takes_the_arguments_that_it_took(release):
    for name, old in json.loads((release / "api.json").read_text()).items():
        if " " in name:
            continue
        module = ".".join(name.split(".")[: 2 if name.count(".") > 1 and name.split(".")[1].islower() else 1])
        first, *rest = name.removeprefix(f"{module}.").split(".")
        assert first in pkgutil.resolve_name(module).__all__, name
        found = functools.reduce(getattr, rest, getattr(pkgutil.resolve_name(module), first))
        if old:
            now = inspect.signature(found).parameters.values()
            spelt = [each.name + "=" * (each.kind >= each.KEYWORD_ONLY) for each in now]
            positional = [each for each in old if not each.endswith("=")]
            assert spelt[: len(positional)] == positional and set(old) <= set(spelt), name
            added = [each for each, text in zip(now, spelt, strict=True) if text not in old]
            assert all(each.default is not each.empty for each in added), name


def test_every_command_takes_the_options_that_it_took(release):
    commands = typer.main.get_command(cli._app).commands
    for name, old in json.loads((release / "api.json").read_text()).items():
        if " " in name:
            options = {flag for parameter in commands[name.split()[1]].params for flag in parameter.opts}
            assert set(old) <= options, name


def test_a_pickled_qtensor(release):
    w = pickle.loads((release / "qtensor.pickle").read_bytes())
    assert np.array_equal(w.dequantize(), np.load(release / "expected.npz")["qtensor"])


@pytest.mark.parametrize("name", ["layers", "llama", "mixtral"])
def test_a_whole_saved_model(release, name):
    model = torch.load(release / f"{name}.pt", weights_only=False)
    assert_output(model, release, name)
    assert_output(pickle.loads(pickle.dumps(model)), release, name)
    if name != "layers":
        first = np.load(release / "expected.npz")[name][0, -1].argmax()
        assert model.generate(IDS, max_new_tokens=2)[0, IDS.shape[1]] == first


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_whole_saved_model_is_as_good_as_a_loaded_one(release, name, caplog, tmp_path):
    model = torch.load(release / f"{name}.pt", weights_only=False)
    with caplog.at_level("INFO", "qbench.nn"), torch.no_grad():
        model(IDS)
    assert caplog.messages == [f"{type(model).__name__} runs natively"]
    assert model.num_parameters() == load_gguf(release / f"{name}.gguf").num_parameters()
    model.save_pretrained(tmp_path)
    assert_output(AutoModelForCausalLM.from_pretrained(tmp_path), release, name)


def test_the_state_of_packed_layers(release):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64), nn.Linear(64, 100, bias=False))
        model[2].weight = model[0].weight
    quantize_module(model, "q8_0", precision="float").load_state_dict(torch.load(release / "layers-state.pt"))
    assert_output(model, release, "layers")
    assert model[0].weight is model[2].weight


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_gguf_file_and_the_state_of_its_model(release, name):
    model, saved = (
        load_gguf(release / f"{name}.gguf", precision="float"),
        torch.load(release / f"{name}-state.pt"),
    )
    assert_output(model, release, name)
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
    for layer in model.modules():
        if isinstance(layer, QLinear):
            layer.weight = qbench.quantize(torch.zeros(layer.weight.shape), "q8_0")
    model.load_state_dict(saved)
    assert_output(model, release, name)


@stored("pretrained*")
def test_a_pretrained_model_in_a_folder_or_whole(path, caplog):
    load = (
        AutoModelForCausalLM.from_pretrained
        if path.is_dir()
        else functools.partial(torch.load, weights_only=False)
    )
    with caplog.at_level("INFO", "qbench.nn"):
        assert_output(load(path), path.parent, "pretrained")
    assert "LlamaForCausalLM runs natively" in caplog.messages


@stored("adapted.pt")
def test_a_model_with_an_adapter(path):
    model = torch.load(path, weights_only=False)
    assert_output(model, path.parent, "adapted")
    assert_output(pickle.loads(pickle.dumps(model)), path.parent, "adapted")


@stored("embedder.pt")
def test_an_embedder(path):
    model = torch.load(path, weights_only=False)
    assert_output(lambda ids: model(ids % model.config.vocab_size).pooler_output, path.parent, "embedder")


@stored("tokenizer.pickle")
def test_a_tokenizer(path):
    tokenizer, text = pickle.loads(path.read_bytes()), "the naïve 猫\n"
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    assert pickle.loads(pickle.dumps(tokenizer)).encode(text) == tokenizer.encode(text)


@stored("perplexity.json", "throughput.json")
def test_a_stored_run_of_a_model(path, capsys):
    assert_run_opens(path, ".gguf", capsys)


def test_a_stored_run(release, capsys):
    assert_run_opens(release / "run.json", "q4_0", capsys)


def assert_run_opens(path, word, capsys):
    runs = [each for each in json.loads(path.read_text())["benchmarks"] if each["run_type"] == "iteration"]
    timed = [entry for entry in reading.read(path).entries if entry.timing]
    assert sum(len(entry.timing.samples) for entry in timed) == len(runs)
    for arguments in (["show", path], ["compare", path, path]):
        with pytest.raises(SystemExit) as ended:
            cli.main(list(map(str, arguments)))
        assert not ended.value.code and word in capsys.readouterr().out


@pytest.mark.skipif(sys.platform == "win32", reason="the folder's digests hold a POSIX path")
@stored("resume")
def test_an_interrupted_run_goes_on_without_computing_anything_again(path, tmp_path, monkeypatch):
    """The release wrote the folder for /models/model.gguf, and was stopped as it began to write its file."""
    source = shutil.copyfile(path / "model.gguf", tmp_path / "model.gguf")
    shutil.copytree(path / "out.gguf.qbench-resume", tmp_path / "out.gguf.qbench-resume")
    os.utime(source, (1_700_000_000, 1_700_000_000))
    resolve = Path.resolve
    monkeypatch.setattr(
        Path,
        "resolve",
        lambda self, **how: Path("/models/model.gguf") if self == source else resolve(self, **how),
    )
    for owner, work in (
        (measured, "calibration_windows"),
        (measured, "measure_costs"),
        (Calibration, "_fit"),
    ):
        monkeypatch.setattr(owner, work, lambda *_, work=work, **__: pytest.fail(f"{work} runs again"))

    status, _, error = run(
        "quantize", source, tmp_path / "out.gguf", "--size=12k", "--calibrate", "--tokens=64"
    )
    assert not status, error
    pieces = [dict(np.load(file)) for file in path.glob("*/*.npz")]
    fitted, written = [each["raw"] for each in pieces if "raw" in each], (tmp_path / "out.gguf").read_bytes()
    assert fitted and all(raw.tobytes() in written for raw in fitted)


def test_a_tuning_cache(release, tmp_path, monkeypatch):
    monkeypatch.setenv("QBENCH_CACHE_DIR", str(tmp_path))
    (file,) = shutil.copytree(release / "tuning", tmp_path / "tuning").iterdir()
    winners = json.loads(file.read_text())["winners"]
    assert [vars(each) | {"bucket": list(each.bucket)} for each in tune.winners()] == winners


def test_a_file_of_benchmarks(release):
    results = bench.run(*sources.load(str(release / "benchmarks.toml")), iterations=1)
    assert [bool(entry.timing) for entry in results] == [True] * 3
