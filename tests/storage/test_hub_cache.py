"""A hub model that is in the cache, with a mock of the hub on loopback."""

import http.server
import shutil
import threading

import pytest
from helpers import assert_same_run, run
from huggingface_hub import constants

from plumbing.storage import model_names

COMMIT = "c" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """It serves the server's `files`. With none, it hangs up on each request, as a dead network does."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        if self.server.files is None:
            return None
        content = self.server.files.get(self.path.rpartition("/")[2])
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", str(len(content or b"")))
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """The cache holds lab/NAME as `hf download` leaves it, with no record of the files that it lacks."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.files, server.model = [], None, f"lab/{tmp_path.name}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    cached = tmp_path / f"hub/models--lab--{tmp_path.name}"
    shutil.copytree(llama, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # its client may have the real hub's address
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def test_a_cached_model_trains_after_one_unanswered_request(hub, flags, tmp_path, capsys):
    out = run("sft", **flags("sft", tmp_path / "out", model=hub.model, max_steps=1))
    assert hub.requests == [f"/{hub.model}/resolve/main/config.json"]
    assert capsys.readouterr().out.count("read from the cache alone") == 1
    assert_same_run(out, run("sft", **flags("sft", tmp_path / "local", max_steps=1)), 0)


def test_a_hub_that_answers_gives_the_files_that_the_cache_lacks(hub, capsys):
    hub.files = {"config.json": b"{}", model_names.NOTES: b'{"prompt_format": "chat"}'}
    assert model_names.resolve(hub.model).notes() == {"prompt_format": "chat"}
    assert "cache alone" not in capsys.readouterr().out
