import email
import http.server
import io
import json
import socket
import threading
import urllib.request
import urllib.response

import pytest

from qbench import cli
from qbench.bench import store, upload

TOKEN = "s3cret-token"


@pytest.fixture
def server():
    """Answers with `script`'s statuses in turn; None hangs, and 0 quotes the request as garbage."""
    released = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            served.requests.append((self.path, self.headers["Authorization"], body))
            status = served.script.pop(0)
            if status is None:
                released.wait(100)
            elif not status:
                self.wfile.write(f"{self.headers['Authorization']}\r\n".encode())
            else:
                self.send_response(status, f"you sent {self.headers['Authorization']}")
                self.send_header("Location", "/elsewhere")
                self.end_headers()

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.url = [], f"http://127.0.0.1:{served.server_port}/runs"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        released.set()
        served.shutdown()


def test_a_passing_fault_is_retried(server):
    server.script, pauses = [503, 429, 201], []
    upload.post(upload.Target(server.url, TOKEN), "{}", sleep=pauses.append)
    assert server.requests == [("/runs", f"Bearer {TOKEN}", b"{}")] * 3
    assert pauses == [0.5, 1]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ([500] * 3, "3 times: HTTP 500"),
        ([0] * 3, "no valid HTTP answer"),
        ([401], "HTTP 401 Unauthorized"),
        *(([status], "redirect is never followed") for status in (301, 302, 303, 307, 308)),
    ],
)
def test_a_failure_is_bounded_and_never_shows_the_token(server, script, cause):
    server.script = list(script)
    with pytest.raises(upload.UploadError, match=cause) as failure:
        upload.post(upload.Target(f"{server.url}?key={TOKEN}", TOKEN), "{}", sleep=float)
    assert TOKEN not in str(failure.value)
    assert len(server.requests) == len(script)


def test_a_silent_server_times_out(server):
    server.script = [None] * 3
    with pytest.raises(upload.UploadError, match="3 times: timed out"):
        upload.post(upload.Target(server.url, timeout=0.05), "{}", sleep=float)


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("file:///tmp/run.json", ""),
        ("127.0.0.1/runs", ""),
        ("http://127.0.0.1:port/", ""),
        (f"http://me:{TOKEN}@127.0.0.1/", ""),
        ("http://127.0.0.1/", f"{TOKEN}\nX: 1"),
    ],
)
def test_a_bad_target_is_refused_without_quoting_it(url, token):
    with pytest.raises(ValueError, match="upload") as failure:
        upload.Target(url, token)
    assert TOKEN not in str(failure.value)


@pytest.fixture
def no_network(monkeypatch):
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("it went to the network"))


@pytest.mark.parametrize(
    "host",
    [
        "results.invalid",
        "localhost.invalid",
        "127.0.0.1.invalid",
        "127.0.0.999",
        "192.0.2.1:80",
        "[2001:db8::1]",
    ],
)
def test_a_token_never_leaves_this_machine_in_the_clear(host, no_network):
    with pytest.raises(ValueError, match="unencrypted") as failure:
        upload.Target(f"HTTP://{host}/runs?key={TOKEN}", TOKEN)
    assert TOKEN not in str(failure.value)
    assert not upload.Target(f"https://{host}/", TOKEN).is_local
    assert not upload.Target(f"http://{host}/").token


def test_the_refusal_comes_before_any_measuring(tmp_path, monkeypatch, capsys, no_network):
    (tmp_path / "mine.py").write_text("from qbench import bench\nbench.benchmark(name='f')(lambda: int)")
    monkeypatch.setenv("QBENCH_RESULTS_DIR", str(tmp_path / "runs"))
    monkeypatch.setenv("QBENCH_UPLOAD_TOKEN", TOKEN)
    with pytest.raises(SystemExit) as stop:
        cli.main(["run", f"{tmp_path}/mine.py", "--upload", "http://results.invalid/"])
    assert stop.value.code == 2 and "use https://" in capsys.readouterr().err
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_https_cannot_redirect_the_token_to_plain_http(status, monkeypatch, no_network):
    asked = []

    def answer(handler, kind, request, **_):
        asked.append(request.full_url)
        headers = email.message_from_string("Location: http://other.invalid/")
        response = urllib.response.addinfourl(io.BytesIO(), headers, request.full_url, status)
        response.msg = "Moved"
        return response

    monkeypatch.setattr(urllib.request.AbstractHTTPHandler, "do_open", answer)
    with pytest.raises(upload.UploadError, match="redirect is never followed"):
        upload.post(upload.Target("https://results.invalid/", TOKEN), "{}")
    assert asked == ["https://results.invalid/"]


def test_a_failed_upload_leaves_the_run_to_be_sent_again(server, tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text("from qbench import bench\nbench.benchmark(name='f')(lambda: int)")
    monkeypatch.setenv("QBENCH_RESULTS_DIR", str(tmp_path))
    monkeypatch.setenv("QBENCH_UPLOAD_TOKEN", f"{TOKEN}\n")
    server.script = [403, 200]
    for command, status in (
        (["run", f"{tmp_path}/mine.py", "--iters=2", "--no-save"], 1),
        (["show", "--token=b"], 0),
    ):
        with pytest.raises(SystemExit) as stop:
            cli.main([*command, "--upload", server.url])
        assert stop.value.code == status
    assert [request[1] for request in server.requests] == [f"Bearer {TOKEN}", "Bearer b"]
    saved = store.find("latest").read_text()
    assert json.loads(server.requests[0][2]) == json.loads(saved)
    assert TOKEN not in saved + "".join(capsys.readouterr())
