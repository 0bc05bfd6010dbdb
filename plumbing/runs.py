"""A run's folder and its record: who may write there, metrics, progress, and when to save or stop."""

import contextlib
import dataclasses
import fcntl
import json
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from plumbing import checkpoints, data, launch, models
from plumbing.console import UserError, say, warn
from plumbing.memory import MemoryArgs
from plumbing.trackers import Trackers

FORMAT = 1  # of args.json, metrics.jsonl and samples.jsonl
Metrics = dict[str, Tensor | float]


@dataclass(frozen=True)
class RunArgs:
    """Saving and logging. These may change when a run resumes."""

    out: Path = Path("runs/default")
    """The run's folder. The same command again resumes from it."""
    save_every: int = 100
    """Steps between checkpoints. The last step, SIGTERM and Ctrl-C also save one. 0 saves only those."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints stay."""
    eval_every: int = 100
    """Steps between evaluations. One also runs before the first step and after the last. 0 runs only those."""
    track: tuple[Literal["wandb", "mlflow"], ...] = ()
    """Also log to these trackers."""
    profile: bool = False
    """Write profile.json, a trace of the second to fourth steps for ui.perfetto.dev."""

    def __post_init__(self) -> None:
        launch.check_flags(self, above_zero="keep_checkpoints", at_least_zero="save_every eval_every")


_MAY_CHANGE = {field.name for group in (RunArgs, MemoryArgs) for field in dataclasses.fields(group)}
_MAY_CHANGE |= {"cache_gib", "trust_remote_code", "data", "eval_data"}  # the rows are compared, not their paths


@contextlib.contextmanager
def phase(name: str, metrics: Metrics | None = None) -> Iterator[None]:
    """Name a stretch of work in the profile. With `metrics`, wait for the device and record `time/NAME` in seconds."""
    started = time.perf_counter()
    with torch.profiler.record_function(name):
        yield
        if metrics is not None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            metrics[f"time/{name}"] = time.perf_counter() - started


def identity(script: str, train: data.Dataset, held_out: data.Dataset, model_names: Sequence[str]) -> dict[str, Any]:
    """What flags do not pin down: the script, and what is in the files that they name."""
    return {
        "script": script,
        "training data": f"{len(train)} rows with hash {train.fingerprint[:12]}",
        "held-out data": f"{len(held_out)} rows with hash {held_out.fingerprint[:12]}",
        "hash of the starting models": " ".join(map(models.fingerprint, model_names)),
    }


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text)
    checkpoints.sync(partial)
    partial.rename(path)


def _lines_up_to(path: Path, step: float) -> list[str]:
    """A log's lines as far as a step, without one that a kill tore."""
    kept = []
    for line in path.read_text(errors="replace").split("\n") if path.exists() else []:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if json.loads(line)["step"] <= step:
                kept.append(line + "\n")
    return kept


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= _flat(value) if isinstance(value, dict) else {name: json.loads(json.dumps(value, default=str))}
    return flat


def _stored_settings(out: Path) -> dict[str, Any] | None:
    """Those of the run in a folder, or None if the folder is free."""
    try:
        stored = json.loads((out / "args.json").read_text())
        version, settings = int(stored["plain_rlhf_format"]), dict(stored["settings"])
    except (OSError, ValueError, KeyError, TypeError):
        if {path.name for path in out.iterdir()} <= {".lock", "args.json.partial"}:
            return None
        raise UserError(f"{out} holds files that are not a run of ours: choose another --out") from None
    if version > FORMAT:
        raise UserError(f"{out} has format {version}, and this version reads up to {FORMAT}: upgrade plain-rlhf")
    trained = len(_lines_up_to(out / "metrics.jsonl", math.inf)) > 1 or any(out.glob("checkpoints/*step-*"))
    return settings if trained or (out / "model").exists() else None


def _peak_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


class Run(contextlib.ExitStack):
    """Holds a run's folder for the length of a `with` block. Only rank 0 writes to it, checkpoints apart.

    `settings` are the flags, and fingerprints of what they name. A folder that was used with others is refused.
    """

    def __init__(self, args: RunArgs, settings: Mapping[str, Any], steps: int, device: torch.device) -> None:
        super().__init__()
        self._args, self._settings, self._steps, self._device = args, _flat(settings), steps, device
        self._writes = dist.get_rank() == 0
        self._line: dict[str, float] = {}
        self._signal = self._agreed_signal = 0
        self._profiler: torch.profiler.profile | None = None

    def __enter__(self) -> "Run":
        out = self._args.out
        with contextlib.ExitStack() as held:
            with launch.together():
                if self._writes:
                    self._claim(held)
            if len(set(launch.gather((out / "args.json").exists()))) > 1:
                raise UserError(f"not every machine sees {out}: --out must be on a shared file system")
            if (out / "model").exists():
                say(f"this run has already finished: its model is {out / 'model'}")
                raise SystemExit(0)
            with launch.together():
                self._trackers = Trackers(self._args.track if self._writes else (), out, self._settings)
            self.push(lambda error, *_: self._trackers.close(finished=error is None))
            self.enter_context(held.pop_all())
        return self

    def _claim(self, held: contextlib.ExitStack) -> None:
        out = self._args.out
        out.mkdir(parents=True, exist_ok=True)
        _stored_settings(out)  # leave no lock file in a stranger's folder
        try:
            fcntl.flock(held.enter_context((out / ".lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another live run is using {out}: stop it, or choose another --out") from None
        except OSError as error:
            warn(f"cannot lock {out} ({error.strerror}): see that no other run uses it")
        stored = _stored_settings(out) or {}
        compared = [name for name in stored if name in self._settings and name not in _MAY_CHANGE]
        changes = [f"{n} was {stored[n]}, now {self._settings[n]}" for n in compared if stored[n] != self._settings[n]]
        if changes:
            raise UserError(f"{out} holds another run ({'; '.join(changes)}): restore that, or choose another --out")
        if not (out / "model").exists():
            _replace(out / "args.json", json.dumps({"plain_rlhf_format": FORMAT, "settings": self._settings}, indent=1))

    def resume(self, state: checkpoints.State) -> int:
        """Load the newest checkpoint into `state`, which later ones are saved from. Returns the steps already done."""
        self._state = state
        done = checkpoints.load(self._args.out / "checkpoints", state)
        if done:
            say(f"resuming after step {done}")
        with launch.together():
            for path in (self._args.out / "metrics.jsonl", self._args.out / "samples.jsonl"):
                if self._writes and path.exists():
                    _replace(path, "".join(_lines_up_to(path, done or -1)))
        self._first_step = done + 1
        return done

    def steps(self) -> Iterator[int]:
        """The steps still to do, with a progress bar. From here on, SIGTERM and Ctrl-C wait for `end_step`."""
        with contextlib.ExitStack() as stack:
            self.callback(stack.close)
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            bar = tqdm(total=self._steps, initial=self._first_step - 1, unit="step", disable=not self._writes)
            self._bar = stack.enter_context(bar)
            for step in range(self._first_step, self._steps + 1):
                if self._args.profile and self._writes and step == min(self._first_step + 1, self._steps):
                    self._profiler = torch.profiler.profile()
                    self._profiler.start()
                self._started = time.perf_counter()
                with torch.profiler.record_function(f"step {step}"):
                    yield step
                bar.update()
                if self._profiler and step in (self._first_step + 3, self._steps):
                    self._profiler.stop()
                    self._profiler.export_chrome_trace(str(self._args.out / "profile.json"))
                    self._profiler = None

    def _on_signal(self, number: int, _: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
        if self._writes:
            os.write(2, b"\nsaving after this step; Ctrl-C twice leaves at once\n")

    def _is_due(self, step: int, every: int) -> bool:
        return step == self._steps or (every > 0 and step % every == 0)

    def evaluation_due(self, step: int) -> bool:
        return self._is_due(step, self._args.eval_every)

    def log(self, metrics: Metrics) -> None:
        """Add to this step's line, with one transfer from the device. Tensors must be the same on every rank."""
        # Riding along: the highest peak of any rank, and whether any was told to stop.
        status = torch.stack([torch.full((), x, device=self._device) for x in (_peak_gib(self._device), self._signal)])
        dist.all_reduce(status, dist.ReduceOp.MAX)
        tensors = {name: value for name, value in metrics.items() if isinstance(value, Tensor)}
        scalars = [value.detach().to(self._device, torch.float32) for value in tensors.values()]
        peak, stop, *values = torch.stack([*status, *scalars]).tolist()
        self._agreed_signal = int(stop)
        self._line |= {name: 0.0 if name in tensors else float(value) for name, value in metrics.items()}
        self._line |= dict(zip(tensors, values)) | {"peak_memory_gib": peak}
        if "tokens" in metrics:
            seconds = time.perf_counter() - self._started
            self._line |= {"time/step": seconds, "tokens_per_second": self._line["tokens"] / seconds}

    def log_samples(self, step: int, rows: Sequence[dict[str, Any]]) -> None:
        stamped = [{"step": step} | row for row in rows]
        self._append("samples.jsonl", stamped)
        self._trackers.log_samples(step, stamped)

    def _append(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        if self._writes:
            with (self._args.out / name).open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
                file.flush()
                os.fsync(file.fileno())  # a checkpoint must never be ahead of the logs

    def end_step(self, step: int) -> None:
        """Write the step's line, save if that is due, and leave if a signal came or the step was not finite."""
        line, self._line = {name: x if math.isfinite(x) else None for name, x in self._line.items()}, {}
        self._append("metrics.jsonl", [{"step": step} | line])
        self._trackers.log(step, line)
        if shown := [f"{name} {x:.4g}" for name, x in line.items() if name.startswith("eval/") and x is not None]:
            say(f"step {step}: {', '.join(shown)}")
        if step == 0:
            return
        self._bar.set_postfix({k: line[k] for k in ("loss", "accuracy", "score", "kl") if k in line}, refresh=False)
        broken = None in (line.get("loss", 0), line.get("grad_norm", 0))
        if broken or self._agreed_signal or self._is_due(step, self._args.save_every):
            checkpoints.save(self._args.out / "checkpoints", step, self._state, self._args.keep_checkpoints)
        if broken:
            raise UserError(
                f"step {step}: the loss or gradient is not finite. That update was skipped and the run is saved: "
                "run the same command again to go on past it, or start again with a lower --lr."
            )
        if self._agreed_signal:
            say(f"saved step {step} and stopped: run the same command again to resume")
            raise SystemExit(128 + self._agreed_signal)
