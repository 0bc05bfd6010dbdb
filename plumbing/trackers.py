"""Copies of a run's flags, metrics and samples for wandb and MLflow.

Each library runs in a child process. Both can block for minutes, wandb even at exit, and only a process can be
stopped from outside. Training puts messages on a queue; a thread passes them to the child and reads its replies.
"""

import contextlib
import importlib.util
import itertools
import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from plumbing import disk, redaction
from plumbing.console import UserError, printable, warn

_START_SECONDS = 30  # from launch: the end of a very short run waits this long for a library to load
_CLOSE_SECONDS = 8  # for what is still queued
_CALL_SECONDS = 300  # long enough for the libraries' own retries to outlast a server's restart
_DEFAULTS = {  # no telemetry, no probing of the machine, no chatter
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


def check(names: Sequence[str]) -> None:
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # a folder of logs called wandb has no origin
            raise UserError(f"--track {name} needs that library: run `pip install {name}`")


class Trackers:
    """For rank 0. Only `close` waits, and a tracker's failure is one warning."""

    def __init__(self, names: Sequence[str], out: Path, settings: dict[str, Any]) -> None:
        check(names)
        self._ids_path, self._ids_lock, self._ids = out / "trackers.json", threading.Lock(), {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._ids = dict(json.loads(self._ids_path.read_text()))
        self._launched = time.monotonic()
        opening = [str(out.resolve()), redaction.of_settings(settings), redaction.of_command(sys.argv)]
        self._links = [_Link(name, [*opening, self._ids.get(name)], self._remember) for name in dict.fromkeys(names)]

    def log(self, step: int, metrics: dict[str, float | None]) -> None:
        self._send("log", [step, time.time(), dict(metrics)])

    def log_samples(self, step: int, rows: list[dict]) -> None:
        if rows and self._links:
            columns = list({column: None for row in rows for column in row})
            data = [[_cell(row.get(column)) for column in columns] for row in rows]
            self._send("log_samples", [step, {"columns": columns, "data": data}])

    def close(self, finished: bool) -> None:
        self._send("close", finished)
        links, self._links = self._links, []
        try:
            for link in links:
                link.started.wait(self._launched + _START_SECONDS - time.monotonic())
            deadline = time.monotonic() + _CLOSE_SECONDS
            for link in links:
                link.thread.join(deadline - time.monotonic())
        finally:
            for link in links:
                link.child.kill()
                link.thread.join(1)

    def _send(self, method: str, item: Any) -> None:
        for link in self._links:
            if link.thread.is_alive():
                link.messages.put((method, item))

    def _remember(self, name: str, run_id: str) -> None:
        with self._ids_lock:
            self._ids[name] = run_id
            disk.replace(self._ids_path, [json.dumps(self._ids)])


def _cell(value: Any) -> Any:
    """A message list becomes JSON text, since a table's column holds one type."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
    return printable(text) if isinstance(text, str) else text


class _Link:
    """One child, and the thread that talks to it."""

    def __init__(self, name: str, opening: list, remember: Callable[[str, str], None]) -> None:
        self.messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self.started = threading.Event()
        self.child: Any = subprocess.Popen(
            [sys.executable, "-m", "plumbing.trackers", name],
            env=_DEFAULTS | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for the trainer, which still has a step to log
        )
        self.thread = threading.Thread(target=self._feed, args=(name, opening, remember), daemon=True)
        self.thread.start()

    def _feed(self, name: str, opening: list, remember: Callable[[str, str], None]) -> None:
        try:
            with self.child:
                remember(name, self._ask("open", opening))
                self.started.set()
                method = None
                while method != "close":
                    # All that is waiting goes together, so a distant server keeps up with fast steps.
                    waiting = [self.messages.get() for _ in range(min(max(self.messages.qsize(), 1), 1000))]
                    for method, group in itertools.groupby(waiting, key=lambda message: message[0]):
                        self._ask(method, [item for _, item in group])
        except Exception as error:
            warn(f"{name} tracking stopped ({error}); metrics.jsonl still gets every step")
        finally:
            self.started.set()

    def _ask(self, method: str, items: list) -> Any:
        print(json.dumps([method, items]), file=self.child.stdin, flush=True)
        error, result = json.loads(self.child.stdout.readline() or '["it does not answer", null]')
        if error:
            raise RuntimeError(error)
        return result


def _safe_name(name: str) -> str:
    """MLflow refuses most punctuation and over 250 characters; wandb cannot sort by names with punctuation."""
    safe = "/".join(re.sub(r"\W", "_", part) or "_" for part in name.split("/"))[:240].rstrip("/")
    return name if safe == name else f"{safe}_{zlib.crc32(ascii(name).encode()):08x}"  # distinct names stay distinct


class _Wandb:
    def open(self, out: Path, settings: dict[str, Any], run_id: str | None) -> str:
        local = {"DIR": out, "DATA_DIR": out / "wandb/data", "CACHE_DIR": out / "wandb/cache"}
        for name, value in (local | {"PROJECT": "plain-rlhf", "NAME": out.name, "PROGRAM": sys.argv[0]}).items():
            os.environ.setdefault(f"WANDB_{name}", str(value))
        import wandb

        self._wandb, self._run = wandb, wandb.init(id=run_id, resume="allow" if run_id else None)
        config = {name: printable(x) if isinstance(x, str) else x for name, x in settings.items()}
        self._run.config.update(config, allow_val_change=True)
        # wandb drops rows whose own step goes back, as ours does on resume, so ours is a column and the x axis.
        self._run.define_metric("*", step_metric="step")
        return self._run.id

    def log(self, lines: list) -> None:
        for step, _, metrics in lines:
            self._run.log({_safe_name(name): _number(x) for name, x in metrics.items()} | {"step": step})

    def log_samples(self, tables: list) -> None:
        for step, table in tables:
            self._run.log({"step": step, "samples": self._wandb.Table(**table, allow_mixed_types=True)})

    def close(self, finished: list[bool]) -> None:
        self._run.finish(exit_code=0 if finished[0] else 1)
        self._wandb.teardown()


class _Mlflow:
    def open(self, out: Path, settings: dict[str, Any], run_id: str | None) -> str:
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            sys.argv[0] = os.path.abspath(sys.argv[0])
            os.chdir(out)  # where MLflow then keeps mlflow.db and mlruns/
        import mlflow

        self._mlflow, retries = mlflow, mlflow.environment_variables.MLFLOW_HTTP_REQUEST_MAX_RETRIES
        usual_retries = retries.get()
        retries.set(min(usual_retries, 2))  # a wrong address should show in seconds; the usual retries take minutes
        if run_id and not self._exists(run_id):
            run_id = None
        if not (run_id or os.environ.get("MLFLOW_RUN_ID") or os.environ.get("MLFLOW_EXPERIMENT_ID")):
            mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME") or "plain-rlhf")
        run = mlflow.start_run(run_id, run_name=None if run_id else out.name)
        self._id, self._tables = run.info.run_id, json.loads(run.data.tags.get("mlflow.loggedArtifacts", "[]"))
        params, stored = {_safe_name(name): str(_cell(x))[:6000] for name, x in settings.items()}, run.data.params
        # A stored param cannot be changed, so a flag that differs on resume becomes a tag.
        mlflow.log_params({name: x for name, x in params.items() if name not in stored})
        mlflow.set_tags({f"resumed.{name}": x for name, x in params.items() if stored.get(name, x) != x})
        retries.set(usual_retries)
        return self._id

    def _exists(self, run_id: str) -> bool:
        """False once the run is deleted, or the server is another one."""
        try:
            return self._mlflow.get_run(run_id).info.lifecycle_stage == "active"
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def log(self, lines: list) -> None:
        points = [
            self._mlflow.entities.Metric(_safe_name(name), _number(value), int(seconds * 1000), step)
            for step, seconds, metrics in lines
            for name, value in metrics.items()
        ]
        self._mlflow.MlflowClient().log_batch(self._id, points)

    def log_samples(self, tables: list) -> None:
        # The file and tag that log_table writes. That call appends, so a repeated step would hold its rows twice.
        for step, table in tables:
            entry = {"path": f"samples/step-{step:06d}.json", "type": "table"}
            self._mlflow.log_dict(table, entry["path"])
            self._tables = [*(other for other in self._tables if other != entry), entry][-100:]  # a tag's size limit
        self._mlflow.set_tag("mlflow.loggedArtifacts", json.dumps(self._tables))

    def close(self, finished: list[bool]) -> None:
        self._mlflow.end_run("FINISHED" if finished[0] else "KILLED")


def _number(value: float | None) -> float:
    return float("nan") if value is None else value


def _serve(tracker: Any) -> None:
    """The child: one reply to each line of input, until `close`, an error, or the trainer's death."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals the whole job, and one more step will come
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the libraries print is for the user
    method = None
    try:
        while method != "close":
            method, items = json.loads(sys.stdin.readline() or '["close", [false]]')
            signal.alarm(_CALL_SECONDS)  # ends this process if the call hangs
            if method == "open":
                out, settings, sys.argv, run_id = items  # both libraries record sys.argv as the command
                result = tracker.open(Path(out), settings, run_id)
            else:
                result = getattr(tracker, method)(items)
            signal.alarm(0)
            with contextlib.suppress(BrokenPipeError):  # the trainer is dead, as the next read will show
                print(json.dumps([None, result]), file=replies, flush=True)
    except Exception as error:
        print(json.dumps([" ".join(f"{type(error).__name__}: {error}".split())[:300], None]), file=replies, flush=True)
    finally:
        os._exit(0)  # the libraries' exit hooks would call a failed server again


if __name__ == "__main__":
    _serve({"wandb": _Wandb, "mlflow": _Mlflow}[sys.argv[1]]())
