"""The example judge, against a server on loopback."""

import asyncio
import http.server
import json
import threading
import urllib.error

import pytest
from helpers import metrics, run, write_rows

from examples import judge


@pytest.fixture
def server(monkeypatch):
    """Answers with each status in its list, and then with the reply's text as the verdict."""
    statuses = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_right = (self.path, request["model"], self.headers["Authorization"]) == (
                "/v1/chat/completions",
                "m",
                "Bearer k",
            )
            self.send_response(statuses.pop(0) if statuses else 200 if is_right else 400)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": request["messages"][-1]}]}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{listening.server_port}/v1"
        for name, value in dict(JUDGE_URL=url, JUDGE_MODEL="m", JUDGE_KEY="k", no_proxy="127.0.0.1").items():
            monkeypatch.setenv(name, value)
        yield statuses
        listening.shutdown()


def test_the_example_judge_retries_what_is_worth_retrying(server, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(judge, "_FIRST_WAIT", 0)
    server += [429, 503, 500]
    replies = ["Mark: 2, no, **Mark:** 7.5", [{"role": "assistant", "content": "Mark: 10"}], "Mark: 11", "?"]
    assert asyncio.run(judge.mark(["Q"] * 4, replies)) == [0.75, 1, None, None]
    for statuses in ([401, 200], [503] * 5 + [200]):
        server[:] = statuses
        with pytest.raises(urllib.error.HTTPError):
            asyncio.run(judge.mark(["Q"], ["A"]))
        assert server == [200]
    data = write_rows(tmp_path / "d.jsonl", [{"prompt": "Mark: 3 "}])
    out = run("ppo", **flags("ppo", tmp_path / "out", data=data, eval_data=data, reward=f"{judge.__file__}:mark"))
    assert metrics(out)[-1]["score"] == pytest.approx(0.3)
