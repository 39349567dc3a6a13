import contextlib
import csv
import importlib.util
import os
import platform
import re
import signal
from pathlib import Path

import embedder_models
import numpy as np
import pytest

import qbench
from qbench.bench import export, plot_data, store
from qbench.peers import embedders, llama_engines, torch_engines, worker
from qbench.peers.engine import Failure
from qbench.peers.interface import Unavailable
from qbench.suites import throughput
from qbench.suites.throughput_case import Setting

TINY = "--prompt 8 --generate 3 --iters 2"


@pytest.fixture(autouse=True)
def folder(models, tmp_path, monkeypatch, limits):
    monkeypatch.chdir(models)
    monkeypatch.setenv("QBENCH_RESULTS_DIR", str(tmp_path / "results"))
    monkeypatch.delenv(llama_engines.IK_VARIABLE, raising=False)
    return tmp_path


@pytest.fixture
def here(monkeypatch):
    """Engines in this process, which has torch already, and none of the optional peers."""

    class Here(worker.Session):
        def call(self, method, *arguments, **options):
            return getattr(self, method)(*arguments, **options)

        def close(self):
            pass

    find_spec = importlib.util.find_spec
    monkeypatch.setattr(worker, "Worker", lambda **_: Here())
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *a: name not in ("llama_cpp", "openvino_genai", "mistralrs") and find_spec(name, *a),
    )


def entries():
    return {entry.name.removeprefix("throughput/"): entry for entry in store.load("latest").entries}


def test_a_run_goes_through_show_compare_and_report(run, folder):
    status, out, _ = run(
        f"throughput mixtral.gguf {TINY} --depth 0,20 --batch 2 --threads 1 --csv", folder / "a.csv"
    )
    found = entries()
    assert (status, list(found)) == (
        0,
        [
            f"mixtral.gguf/{test}/depth:{d}/batch:2/threads:1/qbench"
            for d in (0, 20)
            for test in ("prompt:8", "generate:3")
        ],
    )
    rates = [tokens / entry.timing.median for tokens, entry in zip([16, 6] * 2, found.values(), strict=True)]
    # torch alone would take more.
    assert all(len(e.timing.samples) == 2 and 1e6 < e.counters["peak_bytes"] < 2e8 for e in found.values())
    printed = [float(rate) for rate in re.findall(r"^qbench +([0-9.]+) .* i8", out, re.MULTILINE)]
    shown = [float(rate) for rate in re.findall(r"qbench.* 2 +([0-9.]+) ", run("show")[1])]
    exported = [
        float(row["tokens_per_second"]) for row in csv.DictReader((folder / "a.csv").read_text().splitlines())
    ]
    assert [printed, shown, exported] == [pytest.approx(rates, rel=0.01)] * 3
    assert run("compare latest latest")[1].count(" 1.000 ") == 4

    panels = plot_data.token_rates(list(found.values()))
    assert panels["mixtral.gguf: generating 3"]["depth 20"]["qbench"].median == pytest.approx(rates[3])
    pytest.importorskip("matplotlib")
    assert run("report -o", folder / "a.html", "--plots", folder / "plots")[0] == 0
    assert {path.stem for path in (folder / "plots").iterdir()} == {"throughput", "roofline"}


def test_requests_are_stored_exported_compared_and_plotted(run, here, folder):
    status, out, _ = run(
        "throughput mixtral.gguf --requests 10 --iters 1 --threads 1 --csv", folder / "a.csv"
    )
    found = entries()
    together, alone = (
        found[f"mixtral.gguf/requests:10/threads:1/{name}"] for name in ("qbench", "qbench one at a time")
    )
    assert status == 0
    assert [each.work["tokens"] for each in (together, alone)] == pytest.approx([10 * 92, 8 * 92])
    rates = [each.work["tokens"] / each.timing.median for each in (together, alone)]
    waits = [together.counters[f"first_token_{name}"] for name in ("median", "p99")]
    assert 0 < waits[0] <= waits[1] < together.timing.median
    assert f"qbench runs at {rates[0] / rates[1]:.2f}x the speed of qbench one at a time" in out
    assert re.search("llama.cpp +not installed", out)
    for table in (out, run("show")[1]):
        assert re.search(" +".join(map(export.duration, waits)), table)
    row = next(csv.DictReader((folder / "a.csv").read_text().splitlines()))
    assert float(row["first_token_p99"]) == waits[1]
    assert run("compare latest latest")[1].count(" 1.000 ") == 2

    panels = plot_data.token_rates(list(found.values()))
    assert [each.median for each in panels["mixtral.gguf: 10 requests"][""].values()] == pytest.approx(rates)
    pytest.importorskip("matplotlib")
    assert run("report -o", folder / "a.html", "--plots", folder / "plots")[0] == 0
    assert {path.stem for path in (folder / "plots").iterdir()} == {"throughput"}


@pytest.mark.parametrize("model", ["bert", "bert.gguf"])
def test_texts_are_embedded_beside_the_float_model(run, here, folder, monkeypatch, model):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    (text := folder / "a.txt").write_text("One text.\n\nOne more,\non two lines.\n\n" + "x" * 300)
    status, out, err = run(f"throughput {model} --iters 1 --threads 1 --text", text)
    timed = {entry.parameters["implementation"]: entry for entry in entries().values() if entry.timing}
    assert (status, "had to be cut" in err) == (0, False)
    assert not any(entry.failed for entry in entries().values())
    assert re.fullmatch(rf"throughput/{model}/embed:3/crc:\w+/threads:1/qbench", timed["qbench"].name)
    assert timed["torch"].counters["cosine"] == pytest.approx(1, abs=1e-3)  # it may be in bfloat16
    assert 0.999 < timed["qbench"].counters["cosine"] < 1 - 1e-7
    for entry in timed.values():
        assert entry.work == pytest.approx({"texts": 3, "tokens": 9 + 23 + 256})
        figures = export.duration(entry.counters["query_seconds"]), f"{entry.counters['cosine']:.5f}"
        assert re.search(" +".join(figures), out)
        assert re.search(" +".join(figures), run("show")[1])
    assert list(plot_data.token_rates(list(timed.values()))[f"{model}: embedding 3 texts"][""]) == list(timed)


@pytest.mark.parametrize("kind", ["bert-reranker", "qwen3-embedding", "gemma"])
@pytest.mark.thorough
def test_the_float_model_has_the_pairs_prompts_and_dense_steps(run, here, folder, monkeypatch, kind):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    model, text = embedder_models.save(kind, folder), folder / "a.txt"
    text.write_text("\n".join(embedder_models.TEXTS), "utf-8")
    if kind == "qwen3-embedding":
        settings = '{"prompts": {"a": "Look for the river: "}, "default_prompt_name": "a"}'
        (model / "config_sentence_transformers.json").write_text(settings)
    status, out, _ = run("throughput --iters 1 --only qbench --text", text, model)
    (entry,) = entries().values()
    assert (status, "scoring 5 texts" in out) == (0, kind == "bert-reranker")
    assert 0 < entry.counters["nmse"] < 0.01
    if kind == "bert-reranker":
        assert re.search(f"max diff.* {entry.counters['score_difference']:.3f} ", out, re.DOTALL)


def test_an_embedder_with_other_vectors_is_not_timed(run, here, folder, monkeypatch):
    rows = embedders.Qbench.rows
    monkeypatch.setattr(embedders.Qbench, "rows", lambda *given: -rows(*given))
    (text := folder / "a.txt").write_text("One text.")
    status, _, err = run("throughput bert.gguf --only qbench --text", text)
    assert (status, "disagrees with the float model" in err) == (1, True)


def test_each_peer_gets_a_row_and_so_does_what_cannot_run(run, here):
    status, out, _ = run(f"throughput mixtral.gguf bert.gguf {TINY} --depth 0,250 --peers")
    timed = [re.sub("/batch.*/", " ", name) for name, entry in entries().items() if entry.timing]
    cases = ["prompt:8/depth:0", "generate:3/depth:0", "generate:3/depth:250"]
    cases = [*(f"mixtral.gguf/{each}" for each in cases), "bert.gguf/prompt:8/depth:0"]
    assert (status, timed) == (0, [f"{case} {name}" for case in cases for name in ("qbench", "transformers")])
    for row in (
        "llama.cpp +not installed",
        "ik_llama.cpp +no library named",
        "mistral.rs +not installed",
        r"openvino +not installed \(pip install openvino-genai\)",
        "qbench +258 tokens are past the model's context length of 256",
        "qbench +an embedder has no cache",
        "the speed of the best peer, transformers",
    ):
        assert re.search(row, out)


def test_a_peer_with_other_logits_is_not_timed(run, here, monkeypatch):
    def wrong(self, ids, steps, run=torch_engines.Transformers.run):
        return run(self, (ids + 1) % 256, steps)

    monkeypatch.setattr(torch_engines.Transformers, "run", wrong)
    status, out, _ = run(f"throughput mixtral.gguf {TINY} --peers --only transformers")
    assert (status, out.count("other logits than qbench")) == (2, 2)
    assert not any(entry.timing for entry in entries().values())


def test_a_setting_that_fails_is_named_beside_the_one_that_is_timed(run, here, monkeypatch):
    settings = [
        Setting("torch_engines:Transformers", "plain"),
        Setting("serving:Qbench", "odd", {"x": 1}),
    ]
    monkeypatch.setattr(throughput, "llama_cpp", lambda model: settings)
    load = worker.Session.load

    def refusing(self, *arguments, **options):
        if options:
            raise Failure("its process ended")
        return load(self, *arguments)

    monkeypatch.setattr(worker.Session, "load", refusing)
    status, out, _ = run("throughput mixtral.gguf --prompt 8 --generate 0 --iters 1 --peers --only llama.cpp")
    assert status == 0
    assert re.search(r"llama.cpp plain +[0-9].*\nllama.cpp odd is left out: .*its process ended", out)


def test_our_own_failure_fails_the_run(run, here, folder):
    with qbench.open_gguf("mixtral.gguf") as file:
        tensors = dict(file.tensors) | {"output_norm.weight": np.full(64, np.nan, np.float32)}
        qbench.save_gguf(folder / "nan.gguf", tensors, file.metadata)
    status, _, err = run(f"throughput {TINY}", folder / "nan.gguf")
    assert (status, "NaN" in err) == (1, True)


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="Windows has no SIGKILL")
def test_a_worker_reports_a_refusal_an_error_and_a_crash(models):
    process, path = worker.Worker(), models / "mixtral.gguf"
    with pytest.raises(Unavailable, match=r"needs its libllama\.so"):
        process.call("load", "qbench.peers.llama_engines:IkLlama", path, 1, library=path, repack=False)
    with pytest.raises(Failure, match="ValueError: math domain"):
        process.call("load", "math:sqrt", -1)
    with pytest.raises(Failure, match=r"error loading model: no room$"):
        process.call(
            "load", "builtins:exec", "print('loading\\nerror loading model: no room', flush=True); 1 / 0"
        )
    for _ in range(2):
        with pytest.raises(Failure, match=r"its process ended \(Killed"):
            process.call("load", "signal:raise_signal", signal.SIGKILL)
    process.close()


THP = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@pytest.mark.skipif(
    not (THP.exists() and "[madvise]" in THP.read_text()), reason="there is nothing to ask for"
)
@pytest.mark.skipif(platform.libc_ver() < ("glibc", "2.35"), reason="its malloc cannot ask")
def test_a_peers_malloc_asks_for_huge_pages():
    with contextlib.closing(worker.Worker(huge_pages=True)) as process:
        process.call("load", "builtins:bytearray", 40 << 20)
        maps = Path(f"/proc/{process._process.pid}/smaps").read_text()
    regions = re.findall(r"^Size: +(\d+) kB.*?^VmFlags:([^\n]*)", maps, re.MULTILINE | re.DOTALL)
    assert any(int(size) >= 40 << 10 and "hg" in flags.split() for size, flags in regions)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs a POSIX shell")
def test_iks_library_is_found_from_its_program(folder, monkeypatch):
    (ldd := folder / "ldd").write_text("#!/bin/sh\necho '\tlibllama.so => /my build/libllama.so (0x7f00)'")
    ldd.chmod(0o755)
    (program := folder / "llama-bench").touch()
    with pytest.raises(Unavailable, match="libllama"):
        llama_engines.ik_library(program)
    monkeypatch.setenv("PATH", str(folder))
    assert str(llama_engines.ik_library(program)) == "/my build/libllama.so"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("absent.gguf", "there is no file absent.gguf"),
        ("mixtral/config.json", "config.json"),
        ("mixtral.gguf --depth -1", "--depth takes 0 or positive integers"),
        ("mixtral.gguf --batch 0", "--batch takes positive integers"),
        ("mixtral.gguf --prompt 0 --generate 0", "nothing to time"),
        ("mixtral.gguf --threads 100000", "--threads must be at most"),
        ("mixtral.gguf --requests 0", "--requests takes positive integers"),
        ("mixtral.gguf --requests 1000000000", "--requests must be at most"),
        ("mixtral.gguf --requests 4 --depth 8", "takes no --depth"),
        ("bert.gguf --requests 4", "an embedder generates nothing"),
        ("bert.gguf --text absent.txt", "cannot read absent.txt"),
        (f"bert.gguf --text {os.devnull}", "has no text"),
        ("bert.gguf --text bert.gguf", "is not UTF-8 text"),
        ("bert.gguf --text bert/config.json --requests 4", "takes no --requests"),
        ("mixtral.gguf --text bert/config.json", "needs an embedder or a reranker"),
        ("mixtral.gguf --only qbnch", "did you mean qbench"),
        ("mixtral.gguf --prompt 8 --batch 1000000000000", "the cache takes"),
        ("mixtral.gguf --depth 1000000000000", "past the model's context length"),
    ],
)
def test_a_mistake_is_named_before_any_model_is_loaded(run, monkeypatch, options, cause):
    monkeypatch.delattr(worker, "Worker")
    status, out, err = run(f"throughput {options}")
    assert (status, cause in out + err) == (2, True)
