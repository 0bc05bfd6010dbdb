"""Copies of a run's flags, metrics and samples for wandb and MLflow. Each has a thread, so no step waits for one."""

import contextlib
import importlib.util
import json
import math
import os
import queue
import re
import threading
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from plumbing import disk, redaction
from plumbing.console import UserError, printable, say, warn

_CLOSE_SECONDS = 600  # At the end, a tracker gets this long to send the rest.
_QUIET_SECONDS = 10  # After this much of that time, a line says what the run is waiting for.
_DEFAULTS = {  # These turn off telemetry, probing of the machine, and chatter.
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


@dataclass(frozen=True)
class _Table:
    columns: list[str]
    rows: list[list[object]]


class _Tracker(Protocol):
    """This is one library's client. Its methods may block, and only its own thread calls them."""

    id: str  # of the tracker's run

    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def log_samples(self, step: int, table: _Table) -> None: ...

    def close(self, finished: bool) -> None: ...


_Call = Callable[[_Tracker], None]


def check(names: Sequence[str]) -> None:
    """Refuse a tracker whose library is not installed."""
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # A folder of logs that is called wandb has no origin.
            raise UserError(f"--track {name} needs that library: run `pip install {name}`")


class Trackers:
    """Only rank 0 has one. Only `close` waits, and a tracker's failure is one warning."""

    def __init__(self, names: Sequence[str], out: Path, settings: dict[str, Any]) -> None:
        self._out = out.resolve()
        self._run_ids: dict[str, str] = {}  # by the tracker's name
        self._run_ids_lock = threading.Lock()
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._run_ids = dict(json.loads((out / "trackers.json").read_text()))
        if names:
            for variable, value in _DEFAULTS.items():
                os.environ.setdefault(variable, value)

        redacted = redaction.of_settings(settings)
        self._queues: dict[str, queue.SimpleQueue[_Call | None]] = {}  # None ends a thread.
        self._threads: dict[str, threading.Thread] = {}
        for name in dict.fromkeys(names):
            self._queues[name] = queue.SimpleQueue()
            self._threads[name] = threading.Thread(target=self._serve, args=(name, redacted), daemon=True)
            self._threads[name].start()

    def _connect(self, name: str, settings: dict[str, Any]) -> _Tracker:
        """Start the tracker's run, or go on with the one in trackers.json."""
        client = _Wandb if name == "wandb" else _Mlflow
        tracker = client(self._out, settings, self._run_ids.get(name))
        with self._run_ids_lock:
            self._run_ids[name] = tracker.id
            disk.replace(self._out / "trackers.json", [json.dumps(self._run_ids)])
        return tracker

    def _serve(self, name: str, settings: dict[str, Any]) -> None:
        try:
            tracker = self._connect(name, settings)
            while call := self._queues[name].get():
                call(tracker)
        except Exception as error:
            reason = f"{type(error).__name__}: {redaction.redacted(str(error))}"
            on_one_line = " ".join(reason.split())[:300]
            warn(f"{name} tracking stopped ({on_one_line}); metrics.jsonl still gets every step")

    def _send(self, call: _Call | None) -> None:
        for name, thread in self._threads.items():
            if thread.is_alive():
                self._queues[name].put(call)

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        numbers = {_safe_name(name): math.nan if value is None else value for name, value in metrics.items()}
        self._send(lambda tracker: tracker.log(step, numbers))

    def log_samples(self, step: int, samples: Sequence[Mapping[str, object]]) -> None:
        if not samples or not self._threads:
            return
        columns = list(dict.fromkeys(column for sample in samples for column in sample))
        rows = [[_cell(sample.get(column)) for column in columns] for sample in samples]
        self._send(lambda tracker: tracker.log_samples(step, _Table(columns, rows)))

    def close(self, finished: bool) -> None:
        self._send(lambda tracker: tracker.close(finished))
        self._send(None)
        threads = self._threads
        self._threads = {}
        for name, thread in threads.items():
            thread.join(min(_QUIET_SECONDS, _CLOSE_SECONDS))
            if thread.is_alive():
                say(f"waiting up to {_CLOSE_SECONDS} s for {name} to send the rest; Ctrl-C leaves")
                thread.join(_CLOSE_SECONDS)
            if thread.is_alive():
                warn(f"{name} tracking stopped (it does not answer); metrics.jsonl has every step")


def _printable_if_text(value: object) -> object:
    return printable(value) if isinstance(value, str) else value


def _cell(value: object) -> object:
    """Turn a list of messages into JSON text, since a table's column holds one type."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return _printable_if_text(value)


def _safe_name(name: str) -> str:
    """Clean a metric's name. MLflow refuses most punctuation and over 250 characters, and wandb cannot sort by it."""
    parts = [re.sub(r"\W", "_", part) or "_" for part in name.split("/")]
    safe = "/".join(parts)[:240].rstrip("/")
    if safe == name:
        return name
    return f"{safe}_{zlib.crc32(ascii(name).encode()):08x}"  # The checksum keeps distinct names distinct.


class _Wandb:
    def __init__(self, out: Path, settings: dict[str, Any], run_id: str | None) -> None:
        os.environ.setdefault("WANDB_DATA_DIR", str(out / "wandb" / "data"))
        os.environ.setdefault("WANDB_CACHE_DIR", str(out / "wandb" / "cache"))
        import wandb

        if os.environ.get("WANDB_MODE", "online") == "online" and not wandb.login(prompt=False):
            raise UserError("run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline")
        self._wandb = wandb
        self._run = wandb.init(
            id=run_id,
            resume="allow" if run_id else None,
            dir=os.environ.get("WANDB_DIR", out),
            project=os.environ.get("WANDB_PROJECT", "plain-rlhf"),
            name=os.environ.get("WANDB_NAME", out.name),
            # Its metadata would hold the command line, with any secret in that.
            settings=wandb.Settings(console="off", x_disable_meta=True, finish_timeout=_CLOSE_SECONDS),
        )
        config = {name: _printable_if_text(value) for name, value in settings.items()}
        self._run.config.update(config, allow_val_change=True)
        # wandb drops rows whose own step goes back, as ours does on resume, so ours is a column and the x axis.
        self._run.define_metric("*", step_metric="step")
        self.id: str = self._run.id

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics | {"step": step})

    def log_samples(self, step: int, table: _Table) -> None:
        samples = self._wandb.Table(columns=table.columns, data=table.rows, allow_mixed_types=True)
        self._run.log({"step": step, "samples": samples})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)
        self._wandb.teardown()


class _Mlflow:
    _TABLES_TAG = "mlflow.loggedArtifacts"
    _MOST_TABLES = 100  # More would not fit in that tag.
    _LONGEST_PARAM = 6000  # characters

    def __init__(self, out: Path, settings: dict[str, Any], run_id: str | None) -> None:
        import mlflow

        server = os.environ.get("MLFLOW_TRACKING_URI")
        self._entities = mlflow.entities
        self._client = mlflow.MlflowClient(server or f"sqlite:///{out}/mlflow.db")
        experiment_id = self._experiment_id(artifact_location=None if server else (out / "mlruns").as_uri())

        wanted_id = run_id or os.environ.get("MLFLOW_RUN_ID")
        matches = []
        if wanted_id:  # Unlike `get_run`, a search lets a deleted or unknown id start a new run.
            matches = self._client.search_runs([experiment_id], f"attributes.run_id = '{wanted_id}'")
        run = matches[0] if matches else self._client.create_run(experiment_id, run_name=out.name)
        self.id: str = run.info.run_id
        self._tables = json.loads(run.data.tags.get(self._TABLES_TAG, "[]"))
        self._client.update_run(self.id, "RUNNING")
        self._log_settings(settings, run.data.params)

    def _experiment_id(self, artifact_location: str | None) -> str:
        if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return experiment_id
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "plain-rlhf"
        if experiment := self._client.get_experiment_by_name(name):
            return experiment.experiment_id
        return self._client.create_experiment(name, artifact_location)

    def _log_settings(self, settings: Mapping[str, object], stored_params: Mapping[str, str]) -> None:
        """A stored param cannot be changed, so a flag that differs on resume becomes a tag."""
        params = []
        tags = []
        for setting, value in settings.items():
            name = _safe_name(setting)
            text = str(_cell(value))[: self._LONGEST_PARAM]
            if name not in stored_params:
                params.append(self._entities.Param(name, text))
            elif stored_params[name] != text:
                tags.append(self._entities.RunTag(f"resumed.{name}", text))
        self._client.log_batch(self.id, params=params, tags=tags)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        milliseconds = int(time.time() * 1000)
        batch = [self._entities.Metric(name, value, milliseconds, step) for name, value in metrics.items()]
        self._client.log_batch(self.id, batch)

    def log_samples(self, step: int, table: _Table) -> None:
        """Write the file and the tag that `log_table` would. That call appends, so it would double a repeated step."""
        entry = {"path": f"samples/step-{step:06d}.json", "type": "table"}
        self._client.log_dict(self.id, {"columns": table.columns, "data": table.rows}, entry["path"])
        others = [other for other in self._tables if other != entry]
        self._tables = [*others, entry][-self._MOST_TABLES :]
        self._client.set_tag(self.id, self._TABLES_TAG, json.dumps(self._tables))

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self.id, "FINISHED" if finished else "KILLED")
