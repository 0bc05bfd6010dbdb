"""What goes wrong in the user's code stays there: it is shown, it leaks nothing, and it ends with the run."""

import asyncio
import json
import os
import re
import resource
import socket
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import metrics, read_rows, run, write_rows
from own_code import write

from plumbing.console import UserError
from plumbing.launch import calling, user_code
from plumbing.rollouts import processes
from plumbing.rollouts.request_queue import RequestQueue
from plumbing.sampling import SampledTurn

START = """
import http.client, json, subprocess, urllib.error, urllib.request

def body(**more):
    return json.dumps({"messages": [{"role": "user", "content": "Q"}], "max_tokens": 3} | more).encode()

def ask(base_url, api_key, headers={}, opener=None, **more):
    headers = headers | {"Authorization": f"Bearer {api_key}"}
    request = urllib.request.Request(f"{base_url}/chat/completions", body(**more), headers)
    return json.load((opener or urllib.request.build_opener()).open(request))["choices"][0]["message"]["content"]

def log(text):
    with open(Path(__file__).with_name("log"), "a") as file:
        file.write(f"{text}\\n")
"""
TRAINING = dict(batch_size=2, group_size=2, max_steps=1, eval_fraction=0)


@pytest.fixture
def given(llama, tmp_path):
    def of(code, flag="agent", rows=1, **changes):
        data = write_rows(tmp_path / "d.jsonl", [{"prompt": f"Q{n}", "number": n} for n in range(rows)])
        flags = dict(model=llama, data=data, out=tmp_path / "out", max_new_tokens=12, max_length=100)
        return flags | {flag: f"{write(tmp_path, START + code)}:play"} | changes

    return of


def logged(folder):
    return (folder / "log").read_text().split()


HUNG = """
class play:
    def reset(self):
        log("hung")
        time.sleep(999)

    def get_reward(self):
        return 0
"""


def test_a_hung_environment_stops_the_run_as_soon_as_the_share_is_passed(given, tmp_path):
    flags = given(HUNG, "environment", call_timeout=0.05, **TRAINING | dict(batch_size=16))
    with pytest.raises(UserError, match="5 of 16 episodes failed.*no answer within.*over --max-failed 0.25"):
        run("grpo", **flags)
    assert len(logged(tmp_path)) == 5


def test_ranks_count_their_failures_together(given, two_ranks, tmp_path):
    """Each rank has 8 episodes, so neither could pass the limit alone."""
    flags = given(HUNG, "environment", call_timeout=0.05, max_failed=0.5, **TRAINING | dict(batch_size=16))
    errors = two_ranks.call(run, "grpo", **flags)
    assert all(re.search("(9|10) of 16 episodes failed", str(error)) for error in errors)
    assert len(logged(tmp_path)) <= 10


def test_an_error_in_the_agents_handler_for_running_out_is_shown(given, capsys):
    code = """
def play(base_url, api_key):
    try:
        while True:
            ask(base_url, api_key)
    except urllib.error.HTTPError:
        return misspelt
"""
    run("sample", **given(code))
    assert re.search(r"ran out of tokens.*NameError.*misspelt.*my.py:\d+", capsys.readouterr().out)


def test_an_agent_that_hangs_after_running_out_has_failed(given):
    code = """
async def play(base_url, api_key):
    try:
        while True:
            await asyncio.to_thread(ask, base_url, api_key)
    except urllib.error.HTTPError:
        await asyncio.sleep(999)
"""
    with pytest.raises(UserError, match="no answer within --call-timeout"):
        run("sample", **given(code, call_timeout=1))


def test_a_request_that_the_client_says_is_a_repeat_is_sampled_once(given):
    code = """
def play(base_url, api_key):
    first = ask(base_url, api_key, {"x-stainless-retry-count": "0"})
    assert ask(base_url, api_key, {"x-stainless-retry-count": "1"}) == first
    ask(base_url, api_key, {"x-stainless-retry-count": "0"})  # the same question again, on purpose
    return 1
"""
    (line,) = read_rows(run("sample", **given(code)) / "samples.jsonl")
    assert (line["turns"], line["sequences"], line["score"]) == (2, 2, 1)


def test_a_request_whose_client_hung_up_while_we_sampled_is_trained_once(given, monkeypatch):
    code = """
import builtins

def play(base_url, api_key):
    connection = http.client.HTTPConnection(base_url.split("/")[2])
    connection.request("POST", "/v1/chat/completions", body(), {"Authorization": f"Bearer {api_key}"})
    builtins.sampling.wait(60)
    connection.close()
    builtins.hung_up.set()
    builtins.answered.wait(60)
    return len(ask(base_url, api_key))
"""
    events = {name: threading.Event() for name in ("sampling", "hung_up", "answered")}
    for name, event in events.items():
        monkeypatch.setattr(f"builtins.{name}", event, raising=False)
    step = RequestQueue._step

    def slow_step(queue):
        turns = step(queue)
        if turns:
            events["sampling"].set()
            events["hung_up"].wait(60)
            user_code.event_loop(os.getpid()).call_later(0.05, events["answered"].set)
        return turns

    monkeypatch.setattr(RequestQueue, "_step", slow_step)
    (line,) = read_rows(run("sample", **given(code)) / "samples.jsonl")
    assert line["turns"] == 1 and line["score"] == len(line["completion"])


@pytest.mark.parametrize(("script", "ending"), [("sample", "return 1"), ("grpo", "raise KeyError")])
def test_an_agents_child_processes_end_with_the_run(script, ending, given, monkeypatch, tmp_path):
    code = f"""
def play(base_url, api_key):
    log(subprocess.Popen(["/bin/sleep", "60"], env={{}}).pid)
    orphan = "trap '' TERM; sleep 60 > /dev/null & echo $!"
    log(int(subprocess.run(orphan, shell=True, stdout=subprocess.PIPE).stdout))
    ask(base_url, api_key)
    {ending}
"""
    monkeypatch.setattr(processes, "_GRACE", 0.1)
    if script == "sample":
        run(script, **given(code))
    else:
        with pytest.raises(UserError, match="KeyError"):
            run(script, **given(code, **TRAINING))
    files = [Path(f"/proc/{pid}/cmdline") for pid in logged(tmp_path)]
    for _ in range(500):  # SIGKILL takes a moment
        alive = [file for file in files if file.exists() and file.read_bytes()]
        threading.Event().wait(0.01 if alive else 0)
    assert len(files) >= 2 and not alive


MANY = """
import threading
everyone, kept = threading.Barrier(AT_ONCE), []

def play(base_url, api_key):
    kept.append(connection := http.client.HTTPConnection(base_url.split("/")[2]))
    connection.connect()
    everyone.wait(60)
    connection.request("POST", "/v1/chat/completions", body(max_tokens=1), {"Authorization": f"Bearer {api_key}"})
    return len(json.load(connection.getresponse())["choices"])
"""


def test_many_open_episodes_raise_the_limit_on_open_files(given):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 60, limits[1]))
    try:
        out = run("sample", **given(MANY.replace("AT_ONCE", "64"), samples=64))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [line["score"] for line in read_rows(out / "samples.jsonl")] == [1] * 64


def test_under_a_low_hard_limit_fewer_are_open_and_none_leaves_its_connection(given, monkeypatch, capsys):
    code = MANY.replace("AT_ONCE", "1").replace("    everyone.wait(60)", '    log(len(os.listdir("/dev/fd")))')
    limit = len(os.listdir("/dev/fd")) + 200
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    flags = given(code, samples=128, batch_size=128)
    assert {line["score"] for line in read_rows(run("sample", **flags) / "samples.jsonl")} == {1}
    assert max(map(int, logged(flags["out"].parent))) < limit - 100 and "`ulimit -Hn`" in capsys.readouterr().out


def test_what_is_nested_too_deeply_gets_a_400(given):
    code = """
def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)

def status(*address, **more):
    try:
        ask(*address, **more)
    except urllib.error.HTTPError as error:
        return error.code, "levels deep" in json.load(error)["error"]["message"]

def play(base_url, api_key):
    for depth in (150, 600):
        tool = {"type": "function", "function": {"name": "f", "parameters": nested(depth)}}
        assert status(base_url, api_key, tools=[tool]) == (400, True)
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": json.dumps(nested(depth))}}
        chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        assert status(base_url, api_key, messages=[*chat, {"role": "tool", "content": "R"}]) == (400, True)
    ask(base_url, api_key)
    return 1
"""
    assert read_rows(run("sample", **given(code)) / "samples.jsonl")[0]["score"] == 1


SECRET = "s3cr3t"
LEAKS = [
    f"404 for url: https://example.org/v1?q=1&api_key={SECRET}",
    f"Max retries exceeded with url: /data?appid={SECRET} (Caused by a timeout)",
    f"{{'Authorization': 'Bearer {SECRET}'}}",
    "x" * 270 + f" https://ann:{SECRET}{'y' * 40}@example.org",  # The message is cut within the password.
]


@pytest.mark.parametrize("kind", [OSError, UserError])
@pytest.mark.parametrize("text", LEAKS, ids=range(len(LEAKS)))
def test_no_text_of_a_fault_has_a_secret(kind, text):
    with pytest.raises(user_code.Fault) as caught, user_code.blamed("the tool", "here"):
        raise kind(text)
    assert text[:10] in caught.value.reason
    assert SECRET not in str(caught.value) + caught.value.reason + caught.value.kind


def test_a_tools_secret_reaches_neither_the_model_nor_any_file(given, usual_model, capsys, monkeypatch, tmp_path):
    code = f'''
def play() -> str:
    "Looks."
    raise OSError("{LEAKS[0][:-3]}" + "{LEAKS[0][-3:]}")

def one(completions):
    return [1] * len(completions)
'''
    call = ' Call: {"name": "play", "arguments": {}}<eos>'

    async def draw(self, request):
        ids = request.codec._tokenizer.encode(call)
        return SampledTurn(np.array(ids), np.zeros(len(ids)), np.zeros(len(ids)))

    monkeypatch.setattr(RequestQueue, "draw", draw)
    monkeypatch.setattr("plumbing.rollouts.Sampler.check_gap", lambda *_: None)
    flags = given(code, "tools", max_turns=2, max_new_tokens=300, max_length=900, save_rollouts=1, **TRAINING)
    flags["model"] = usual_model("ends-at-eos", generation={"eos_token_id": 256}, num_hidden_layers=1)
    flags["data"] = write_rows(tmp_path / "d.jsonl", [{"question": "Q"}])
    flags["eval_data"] = write_rows(tmp_path / "e.jsonl", [{"question": "H"}])
    out = run("grpo", **flags, reward=flags["tools"].replace(":play", ":one"))
    assert metrics(out)[1]["tools/errors"] == 2
    for name in ("samples.jsonl", "tokens.html", "rollouts/step-1.jsonl"):
        assert "example.org/v1" in (out / name).read_text() and SECRET not in (out / name).read_text()
    assert SECRET not in "".join(capsys.readouterr())


@pytest.mark.parametrize(("script", "no_proxy"), [("grpo", ""), ("sample", "example.org, 127.0.0.10")])
def test_a_client_that_is_made_at_import_goes_past_the_proxy(script, no_proxy, given, monkeypatch):
    """Its file is also that of the reward and of --map, either of which could have imported it first."""
    code = """
import openai
transport = openai.DefaultHttpxClient(verify=False)

def play(base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=transport, timeout=20, max_retries=0)
    client.chat.completions.create(model="", messages=[{"role": "user", "content": "Q"}], max_tokens=2)

def one(completions):
    return [1] * len(completions)

def same(row):
    return row
"""
    flags = given(code, **TRAINING if script == "grpo" else {})
    flags |= {"reward": flags["agent"].replace(":play", ":one"), "map": flags["agent"].replace(":play", ":same")}
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", no_proxy)
        monkeypatch.setenv("NO_PROXY", "")
        out = run(script, **flags)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):  # nobody has connected
            proxy.accept()
    if script == "sample":
        assert json.loads((out / "summary.json").read_text())[flags["model"]]["failed"] == 0
    else:
        assert metrics(out)[1]["failed"] == 0


def test_the_users_threads_have_the_ranks_gpu(monkeypatch):
    """As in CUDA, each thread has its own current device, which starts as 0."""
    current = threading.local()
    current.index = 3
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(current, "index", index))

    async def through_to_thread():
        return await asyncio.to_thread(torch.cuda.current_device)

    functions = [calling.in_a_thread(torch.cuda.current_device), through_to_thread]
    assert calling.run([calling.Call("f", "", each, {}, int, ("", None)) for each in functions]) == [3, 3]
