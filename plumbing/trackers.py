"""Copies of a run's flags, metrics and samples for wandb and MLflow. Each has a thread, so no step waits for one."""

import contextlib
import importlib.util
import json
import os
import queue
import re
import threading
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plumbing import disk, redaction
from plumbing.console import UserError, printable, say, warn

_CLOSE_SECONDS, _QUIET_SECONDS = 600, 10  # for what is still to be sent at the end; before a line says so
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
        self._out, self._lock, self._ids = out.resolve(), threading.Lock(), {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._ids = dict(json.loads((out / "trackers.json").read_text()))
        os.environ |= (_DEFAULTS | dict(os.environ)) if names else {}
        self._queues = {name: queue.SimpleQueue[tuple]() for name in names}
        shown = redaction.of_settings(settings)
        self._threads = {x: threading.Thread(target=self._serve, args=(x, shown), daemon=True) for x in self._queues}
        for thread in self._threads.values():
            thread.start()

    def _serve(self, name: str, settings: dict[str, Any]) -> None:
        try:
            tracker: Any = {"wandb": _Wandb, "mlflow": _Mlflow}[name](self._out, settings, self._ids.get(name))
            with self._lock:
                self._ids[name] = tracker.id
                disk.replace(self._out / "trackers.json", [json.dumps(self._ids)])
            method = None
            while method != "close":
                method, *arguments = self._queues[name].get()
                getattr(tracker, method)(*arguments)
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {redaction.redacted(str(error))}".split())[:300]
            warn(f"{name} tracking stopped ({reason}); metrics.jsonl still gets every step")

    def _send(self, *call: Any) -> None:
        for name in (name for name, thread in self._threads.items() if thread.is_alive()):
            self._queues[name].put(call)

    def log(self, step: int, metrics: dict[str, float | None]) -> None:
        self._send("log", step, {_safe_name(name): float("nan") if x is None else x for name, x in metrics.items()})

    def log_samples(self, step: int, rows: list[dict]) -> None:
        if rows and self._threads:
            columns = list({column: None for row in rows for column in row})
            cells = [[_cell(row.get(column)) for column in columns] for row in rows]
            self._send("log_samples", step, {"columns": columns, "data": cells})

    def close(self, finished: bool) -> None:
        self._send("close", finished)
        threads, self._threads = self._threads, {}
        for name, thread in threads.items():
            thread.join(min(_QUIET_SECONDS, _CLOSE_SECONDS))
            if thread.is_alive():
                say(f"waiting up to {_CLOSE_SECONDS} s for {name} to send the rest; Ctrl-C leaves")
                thread.join(_CLOSE_SECONDS)
            if thread.is_alive():
                warn(f"{name} tracking stopped (it does not answer); metrics.jsonl has every step")


def _cell(value: Any) -> Any:
    """A message list becomes JSON text, since a table's column holds one type."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
    return printable(text) if isinstance(text, str) else text


def _safe_name(name: str) -> str:
    """MLflow refuses most punctuation and over 250 characters; wandb cannot sort by names with punctuation."""
    safe = "/".join(re.sub(r"\W", "_", part) or "_" for part in name.split("/"))[:240].rstrip("/")
    return name if safe == name else f"{safe}_{zlib.crc32(ascii(name).encode()):08x}"  # distinct names stay distinct


class _Wandb:
    def __init__(self, out: Path, settings: dict[str, Any], run_id: str | None) -> None:
        for name in ("DATA", "CACHE"):
            os.environ.setdefault(f"WANDB_{name}_DIR", str(out / "wandb" / name.lower()))
        import wandb

        own: dict[str, Any] = {"dir": out, "project": "plain-rlhf", "name": out.name}
        own = {name: os.environ.get(f"WANDB_{name.upper()}", value) for name, value in own.items()}
        if os.environ.get("WANDB_MODE", "online") == "online" and not wandb.login(prompt=False):
            raise UserError("run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline")
        # Its metadata would hold the command line, with any secret in that.
        options = wandb.Settings(console="off", x_disable_meta=True, finish_timeout=_CLOSE_SECONDS)
        self._wandb = wandb
        self._run = wandb.init(id=run_id, resume="allow" if run_id else None, settings=options, **own)
        self._run.config.update({name: printable(x) if isinstance(x, str) else x for name, x in settings.items()}, True)
        # wandb drops rows whose own step goes back, as ours does on resume, so ours is a column and the x axis.
        self._run.define_metric("*", step_metric="step")
        self.id = self._run.id

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics | {"step": step})

    def log_samples(self, step: int, table: dict[str, Any]) -> None:
        self._run.log({"step": step, "samples": self._wandb.Table(**table, allow_mixed_types=True)})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=int(not finished))
        self._wandb.teardown()


class _Mlflow:
    def __init__(self, out: Path, settings: dict[str, Any], run_id: str | None) -> None:
        import mlflow

        server, name = os.environ.get("MLFLOW_TRACKING_URI"), os.environ.get("MLFLOW_EXPERIMENT_NAME") or "plain-rlhf"
        self._metric, self._client = mlflow.entities.Metric, mlflow.MlflowClient(server or f"sqlite:///{out}/mlflow.db")
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            found, place = self._client.get_experiment_by_name(name), None if server else (out / "mlruns").as_uri()
            experiment = found.experiment_id if found else self._client.create_experiment(name, place)
        # A run that is deleted, or that another server had, is not found.
        wanted = f"attributes.run_id = '{run_id or os.environ.get('MLFLOW_RUN_ID')}'"
        runs = self._client.search_runs([experiment], wanted)
        run = runs[0] if runs else self._client.create_run(experiment, run_name=out.name)
        self.id, self._tables = run.info.run_id, json.loads(run.data.tags.get("mlflow.loggedArtifacts", "[]"))
        self._client.update_run(self.id, "RUNNING")
        params, stored = {_safe_name(name): str(_cell(x))[:6000] for name, x in settings.items()}, run.data.params
        # A stored param cannot be changed, so a flag that differs on resume becomes a tag.
        tags = [mlflow.entities.RunTag(f"resumed.{name}", x) for name, x in params.items() if stored.get(name, x) != x]
        new = [mlflow.entities.Param(name, x) for name, x in params.items() if name not in stored]
        self._client.log_batch(self.id, params=new, tags=tags)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        self._client.log_batch(self.id, [self._metric(name, value, now, step) for name, value in metrics.items()])

    def log_samples(self, step: int, table: dict[str, Any]) -> None:
        # The file and tag that log_table writes. That call appends, so a repeated step would hold its rows twice.
        entry = {"path": f"samples/step-{step:06d}.json", "type": "table"}
        self._client.log_dict(self.id, table, entry["path"])
        self._tables = [*(other for other in self._tables if other != entry), entry][-100:]  # a tag's size limit
        self._client.set_tag(self.id, "mlflow.loggedArtifacts", json.dumps(self._tables))

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self.id, "FINISHED" if finished else "KILLED")
