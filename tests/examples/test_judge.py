"""The example judge, against a server on loopback."""

import asyncio
import http.server
import json
import threading

import anyio
import openai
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
            asked = (self.path, request["model"], self.headers["Authorization"])
            is_right = asked == ("/v1/chat/completions", "m", "Bearer k") and "temperature" not in request
            status, message = statuses.pop(0) if statuses else 200 if is_right else 400, request["messages"][-1]
            choice = {"message": message, "finish_reason": "length" if "CUT" in message["content"] else "stop"}
            body = {"choices": [choice] * ("EMPTY" not in message["content"])}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0.0125")
            self.end_headers()
            self.wfile.write(json.dumps(body if status == 200 else {"error": {"message": "no temperature"}}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{listening.server_port}/v1"
        for name, value in dict(JUDGE_URL=url, JUDGE_MODEL="m", JUDGE_KEY="k", no_proxy="127.0.0.1").items():
            monkeypatch.setenv(name, value)
        yield statuses
        listening.shutdown()


def test_the_example_judge_takes_only_a_whole_verdicts_last_mark(server, flags, tmp_path):
    replies = ["Mark: 2, no, **Mark:** 7.5", [{"role": "assistant", "content": "Mark - 10"}], "Mark: 11", "?"]
    replies += ["Mark: -2", "Mark: 3, but CUT", "Mark: 3 EMPTY"]
    assert asyncio.run(judge.mark(["Q"] * 7, replies)) == [0.75, 1, *[None] * 5]
    data = write_rows(tmp_path / "d.jsonl", [{"prompt": "Mark: 3 "}])
    out = run("ppo", **flags("ppo", tmp_path / "out", data=data, eval_data=None, reward=f"{judge.__file__}:mark"))
    assert metrics(out)[-1]["score"] == pytest.approx(0.3)


def test_it_waits_as_the_server_asks_and_shows_why_it_was_refused(server, monkeypatch):
    waits, sleep = [], anyio.sleep
    monkeypatch.setattr(anyio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    server += [429, 503, 500]
    assert asyncio.run(judge.mark(["Q"], ["Mark: 5"])) == [0.5] and waits == [0.0125] * 3
    for statuses in ([401, 200], [503] * 5 + [200]):
        server[:] = statuses
        with pytest.raises(openai.APIStatusError):
            asyncio.run(judge.mark(["Q"], ["A"]))
        assert server == [200]
    server.clear()
    monkeypatch.setenv("JUDGE_TEMPERATURE", "0")
    with pytest.raises(openai.BadRequestError, match="no temperature"):
        asyncio.run(judge.mark(["Q"], ["A"]))
