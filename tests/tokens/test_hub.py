"""Hub names, through huggingface_hub itself, against a Hub of our own on this machine."""

import hashlib
import http.server
import json
import pickle
import re
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import numpy as np
import pytest
import tiny_models
from gguf_samples import run, write_with_gguf_package

import qbench
from qbench._hub import download, fetch_if_gguf, gguf_path
from qbench.bench import roofline
from qbench.nn import load_gguf, load_tokenizer

MANY = [
    *(f"m-{tag}.gguf" for tag in ("Q2_K", "Q2_K_L", "UD-Q4_K_XL", "BF16", "Q8_0", "small-Q8_0")),
    *("m.f16.gguf", "m-IQ4_XS-imatrix.gguf", "m[1]-Q5_0.gguf", "mmproj-F16.gguf", "config.json"),
]


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.asked.append(path)
        if self.server.stalls_at and self.server.stalls_at in path:
            self.server.released.wait(60)
        owner, name, *rest = f"{path}/".removeprefix("/api/models")[1:].split("/", 4)
        files, status, headers = self.server.repositories.get(f"{owner}/{name}"), 200, {}
        if self.server.fails_at and self.server.fails_at in path:
            body, status = b"", self.server.failure
        elif files is None:
            body, status, headers = b"", 404, {"X-Error-Code": "RepoNotFound"}
        elif rest[0] == "resolve":
            body = files[rest[2][:-1]]
            headers = {"X-Repo-Commit": self.server.commit, "ETag": hashlib.sha1(body).hexdigest()}
        elif rest[0] == "tree":
            body = json.dumps(
                [
                    {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for file, data in files.items()
                ]
            ).encode()
        else:
            siblings = [{"rfilename": file} for file in files]
            body = json.dumps(
                {"id": f"{owner}/{name}", "sha": self.server.commit, "siblings": siblings}
            ).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.repositories = [], {"org/many": {name: name.encode() for name in MANY}}
        server.commit, server.stalls_at, server.fails_at, server.released = (
            "1" * 40,
            "",
            "",
            threading.Event(),
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.chdir(tmp_path)
        yield server
        server.released.set()
        for thread in threading.enumerate():  # abandoned requests must end while the Hub is ours
            if thread.name == "qbench-hub":
                thread.join()
        server.shutdown()


@pytest.mark.parametrize(
    ("suffix", "file"),
    [
        (":Q2_K", "m-Q2_K.gguf"),
        (":q2_k_l", "m-Q2_K_L.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (":F16", "m.f16.gguf"),
        (":IQ4_XS", "m-IQ4_XS-imatrix.gguf"),
        (":Q5_0", "m[1]-Q5_0.gguf"),
        ("/m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("/mmproj-F16.gguf", "mmproj-F16.gguf"),
    ],
)
def test_a_name_downloads_its_file_and_no_other(hub, suffix, file):
    path = gguf_path(f"org/many{suffix}")
    assert path.read_text() == file and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "listed"),
    [("org/many", 9), ("org/many:Q8_0", 2), ("org/many:Q4_K", 9), ("org/many/absent.gguf", 9)],
)
def test_an_ambiguous_or_absent_name_lists_the_choices(hub, name, listed):
    with pytest.raises(ValueError, match="Choose one of") as refusal:
        gguf_path(name)
    choices = str(refusal.value).split("\n  ")[1:]
    assert len(choices) == listed and "org/many/m-Q8_0.gguf" in choices


def test_a_missing_repository_and_one_without_a_model_are_named(hub):
    hub.repositories["org/floats"] = {"model.safetensors": b"0", "imatrix.gguf": b"1"}
    for name, cause in (("org/absent:Q8_0", "Repository Not Found"), ("org/floats", "no GGUF model")):
        with pytest.raises(ValueError, match=f"{name} is no file.*{cause}"):
            gguf_path(name)


def test_paths_never_reach_the_hub(hub):
    (path := Path("org/many/m-Q8_0.gguf")).parent.mkdir(parents=True)
    path.write_text("mine")
    assert gguf_path("org/many/m-Q8_0.gguf") == path
    for name in (
        "org/many/m-Q2_K.gguf",
        "absent.gguf",
        "org/absent.gguf",
        "./a/b/c.gguf",
        Path("a/b/c.gguf"),
    ):
        with pytest.raises(FileNotFoundError, match="there is no file"):
            load_gguf(name)
    assert not hub.asked


def test_splits_come_together_and_stay_for_offline_use(hub, tmp_path, monkeypatch):
    tensors = {name: np.full(4, at, np.float32) for at, name in enumerate("abc")}
    write_with_gguf_package(tmp_path / "m-F32.gguf", tensors, split_max_tensors=1)
    files = {f"F32/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.repositories["org/split"] = files | {"mmproj-F32.gguf": b"0", "m.imatrix.gguf": b"1"}
    for is_offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
        hub.asked.clear()
        for name in ("org/split/F32/m-F32-00002-of-00003.gguf", "org/split", "org/split:f32"):
            assert list(qbench.open_gguf(gguf_path(name)).tensors) == list("abc")
    with pytest.raises(ValueError, match="offline"):
        gguf_path("org/many:Q2_K")
    assert not hub.asked


@pytest.mark.parametrize(("stalls_at", "failure"), [("/", None), ("/tree/", None), ("", 501), ("", 401)])
def test_downloads_open_when_the_hub_stalls_or_fails(hub, monkeypatch, stalls_at, failure):
    path, folder = gguf_path("org/many:BF16"), download("org/many", ["*.json"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    hub.stalls_at, hub.fails_at, hub.failure = stalls_at, failure and "/", failure
    assert gguf_path("org/many:BF16") == path == Path(fetch_if_gguf("org/many/m-BF16.gguf"))
    assert download("org/many", ["*.json"]) == folder == download("org/many", ["*.json"], folder.name)
    for absent in (lambda: gguf_path("org/many:Q2_K"), lambda: download("org/many", ["*.json", "*Q8_0*"])):
        with pytest.raises(ValueError, match="the Hub did not give it"):
            absent()


def test_what_transformers_downloaded_opens_offline_without_the_model_card(hub, monkeypatch):
    hub.repositories["org/m"] = {"config.json": b"{}", "README.md": b"# M", "modules.json": b"[]"}
    folder = Path(huggingface_hub.snapshot_download("org/m", allow_patterns=["config.json"]))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert download("org/m", ["config.json", "README.md"]) == folder
    with pytest.raises(ValueError, match="offline"):  # without its steps it would be another model
        download("org/m", ["*.json"])


def test_downloads_open_after_the_repository_has_changed(hub, monkeypatch):
    hub.repositories["org/m"] = {
        "a-Q4_0.gguf": b"4",
        "a-Q5_0.gguf": b"5",
        "a-Q6_K.gguf": b"6",
        "a-F16.gguf": b"16",
    }
    assert [gguf_path(f"org/m:{tag}").read_text() for tag in ("Q4_0", "Q5_0", "Q6_K", "F16")]
    hub.commit = "2" * 40
    hub.repositories["org/m"] = {
        "a-Q4_0.gguf": b"new",
        "a-Q6_K.gguf": b"6",
        "b-Q6_K.gguf": b"b",
        "a-F16.gguf": b"x",
    }
    assert gguf_path("org/m:Q4_0").read_text() == "new"
    hub.fails_at, hub.failure = "F16", 403
    for tag, text, cause in (
        ("Q5_0", "5", "no such file"),
        ("Q6_K", "6", "2 files"),
        ("F16", "16", "not give"),
    ):
        with pytest.warns(UserWarning, match=f"downloaded before.*{cause}"):
            assert gguf_path(f"org/m:{tag}").read_text() == text
    with pytest.raises(ValueError, match="could mean 4 files"):
        gguf_path("org/m")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert [gguf_path(f"org/m:{tag}").read_text() for tag in ("Q4_0", "Q5_0")] == ["new", "5"]


def test_neither_half_a_download_nor_another_branch_stands_in(hub, monkeypatch):
    hub.repositories["org/m"] = {f"m-0000{n}-of-00002.gguf": bytes(n) for n in (1, 2)}
    (first := gguf_path("org/m")).with_name("m-00002-of-00002.gguf").unlink()
    hub.commit, hub.repositories["org/m"] = "3" * 40, {"m.gguf": b"an experiment"}
    assert Path(huggingface_hub.snapshot_download("org/m", revision="trial")) != first.parent
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="offline"):
        gguf_path("org/m")


def test_a_repository_with_float_weights_stays_a_checkpoint(hub):
    hub.repositories["org/both"] = {"model.safetensors": b"0", "m-Q8_0.gguf": b"1"}
    assert fetch_if_gguf("org/both") == "org/both"
    assert Path(fetch_if_gguf("org/both:Q8_0")).read_text() == "1"
    hub.fails_at, hub.failure = "/", 501
    assert fetch_if_gguf("org/both") == "org/both"


def test_qmatmul_times_a_checkpoints_shapes_and_downloads_only_its_config(hub, monkeypatch):
    monkeypatch.setattr(roofline.PeakMeter, "take", lambda *_: roofline.Roofline(1e15, 1e15, 1e15))
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "vocab_size": 160}
    config = {"model_type": "mixtral", "num_attention_heads": 4, "num_key_value_heads": 2, **sizes}
    config |= {"num_local_experts": 8, "num_experts_per_tok": 2}
    files = {"config.json": json.dumps(config).encode("utf-8-sig"), "model.safetensors": b"weights"}
    hub.repositories |= {"org/model": files | {"tokenizer.json": b"{}"}, "org/packed": {"m-Q4_0.gguf": b""}}
    status, out, _ = run(
        "qmatmul", "--model=org/model", "--batch=1", "--iters=1", "--only=qbench", "--no-save"
    )
    assert not status and f"all {3 * (4 + 2 * 3) + 1} projections" in out
    assert re.findall(r"q4_0 (\d+x\d+)", out) == ["64x64", "32x64", "96x64", "64x96", "160x64"]
    for name, cause in (("org/packed", "--gguf"), ("org/packed:Q4_0", "--gguf"), ("org/absent", "the Hub")):
        status, _, error = run("qmatmul", "--model", name)
        assert status == 2 and cause in error
    assert {path.rpartition("/")[2] for path in hub.asked if "/resolve/" in path} == {"config.json"}


def test_the_loaders_and_the_commands_take_names(hub, tmp_path):
    path = tiny_models.write(tmp_path / "tiny.gguf", tiny_models.float_model("llama"), "F16")
    hub.repositories["org/tiny"] = {"tiny-F16.gguf": path.read_bytes(), "config.json": b"{}"}
    assert load_gguf("org/tiny:F16").config.vocab_size == len(load_tokenizer("org/tiny")) == 262
    assert "token_embd.weight" in run("inspect", "org/tiny")[1]
    assert "Wrote" in run("quantize", "org/tiny", "out.gguf", "--format=q8_0")[1]
    assert "generated: 1" in run("generate", "org/tiny", "--prompt=a", "--max-tokens=1")[2]
    assert "no quantized matrix" in run("qmatmul", "--gguf", "org/tiny:F16")[2]
    status, _, error = run("generate", "org/many", "--prompt=a")
    assert status == 2 and "\n  org/many/m-Q2_K.gguf" in error


def test_a_pickled_engine_keeps_its_names_on_the_hub(hub, tmp_path, monkeypatch):
    hub.repositories["org/one"] = {
        "m-Q4_0.gguf": tiny_models.write(tmp_path / "m.gguf", tiny_models.float_model("llama")).read_bytes()
    }
    data = pickle.dumps(engine := qbench.Engine("org/one:Q4_0", draft="org/one"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "another machine"))
    answers = [each.generate([[5, 6]], max_tokens=4)[0].tokens for each in (engine, pickle.loads(data))]
    assert answers[0] == answers[1] and list((tmp_path / "another machine").rglob("m-Q4_0.gguf"))
    assert str(tmp_path).encode() not in data
