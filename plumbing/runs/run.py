"""A training run from start to end: where it starts, metrics, progress, and when to save or stop."""

import contextlib
import copy
import dataclasses
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from traceback import clear_frames
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

import common
from plumbing import data, disk, flags, launch, trackers
from plumbing.console import UserError, say
from plumbing.data.order import Order
from plumbing.flags import MayChange, NonNegative, PerRank, Place, Positive
from plumbing.launch import signals, user_code
from plumbing.models import headroom, memory
from plumbing.runs import identity, keep_best, provenance, start_from
from plumbing.runs.metrics import Metrics, phase, weighted_means
from plumbing.storage import checkpoints, model_names, out_folder, records
from plumbing.storage.model_names import PROMPTING
from plumbing.storage.settings import Settings

_STARTED_FROM = "started from"  # in args.json: the checkpoint that --start-from led to
_MAY_CHANGE = (_STARTED_FROM, model_names.TEMPLATE_HASH, PROMPTING)  # of the settings that are no flags
_ON_THE_BAR = ("loss", "accuracy", "score", "kl", "length", "eos_rate")


@dataclass(frozen=True)
class RunArgs:
    """Saving and logging. All but --start-from may change when a run resumes."""

    out: PerRank[Path] = Path("runs/default")
    """The run's folder. The same command again resumes from it."""
    save_every: MayChange[NonNegative[int]] = 100
    """Steps between checkpoints. The last step, SIGTERM and Ctrl-C also save one. 0 saves only those."""
    keep_checkpoints: MayChange[Positive[int]] = 2
    """How many of the newest checkpoints stay."""
    eval_every: MayChange[NonNegative[int]] = 100
    """Steps between evaluations. One also runs before the first step and after the last. 0 runs only those."""
    track: PerRank[tuple[Literal["wandb", "mlflow"], ...]] = ()
    """Also log to these trackers."""
    profile: PerRank[bool] = False
    """Write profile.json, a trace of the second to fourth steps for ui.perfetto.dev."""
    keep_best: MayChange[str | None] = None
    """Also keep the checkpoint with the best value of this eval/ metric, as OUT/best. Add :min or :max to say which."""
    start_from: Place[Path | None] = None
    """A run or its checkpoint. Go on from its weights, optimizer and step in a new --out, with the same --model."""
    save_minutes: MayChange[NonNegative[float]] = 30
    """Also save when this long has passed with no checkpoint. Such a one lasts until the next. 0 turns it off."""
    export_dtype: MayChange[Literal["fp32", "bf16"]] = "fp32"
    """Of the weights in OUT/model. bf16 is half the size, and rounds away part of a small update."""


def _stored_settings(args: RunArgs) -> dict[str, Any]:
    """Of the run that this one starts from, or resumes."""
    if args.start_from is None or not identity.is_new(args.out):
        return records.read_settings(args.out) or {}
    found = model_names.checkpoint(args.start_from)
    return found.settings if found else records.read_settings(args.start_from) or {}


def _check_start(args: RunArgs, settings: Settings) -> None:
    if args.start_from is not None:
        start_from.check(args.start_from, args.out, settings)
    elif (start := model_names.checkpoint(str(settings.get("model")))) and not (start.run / "model").exists():
        raise UserError(
            f"a run needs its --model to the end, and {start.run} has not finished, so it may yet remove that "
            f"checkpoint. Start from a copy: python -m plumbing.export {settings['model']} --out FOLDER"
        )


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if value.requires_grad else value.clone()  # only an optimizer's step changes a weight
    return copy.deepcopy(value)


def _is_broken(line: Mapping[str, Any]) -> bool:
    return None in (line.get("loss", 0), line.get("grad_norm", 0))


def _peak_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


class Run(contextlib.ExitStack):
    """A script's first call. It joins the ranks, and refuses a folder that was used with other flags.

    Call every method on every rank. Only rank 0 writes, checkpoints apart.
    """

    def __init__(self, script: str, args: Any) -> None:
        """`args` are the script's flags, with a `run` and a `seed`."""
        super().__init__()
        self.device = launch.start(args.seed)
        self._script, self._flags = script, args
        self._args: RunArgs = args.run
        self.out, self._writes = self._args.out, dist.get_rank() == 0
        self._best = None if self._args.keep_best is None else keep_best.Best(self._args.keep_best, self.out)
        self._source: model_names.Checkpoint | None = None
        self._state: checkpoints.State
        self._profiler: torch.profiler.profile | None = None
        self._logged: list[Metrics] = []  # in this step, and still on the device
        self._evaluated: list[tuple[Metrics, Any]] = []  # likewise, each with its weight
        self._line: dict[str, float] = {}  # this step's, on the host
        self._samples: list[dict[str, Any]] = []
        self._file = ""  # the name of the held-out source that is being evaluated
        self._is_in_step = self._owes_evaluation = self._is_overdue = False
        self._signal = self._agreed_signal = 0
        self._saved_at = self._started = time.monotonic()
        self._before_step: tuple[int, dict[str, Any]] = (0, {})  # `updates`, and the state's `extra`

        self.step, self._first_step = 0, 1
        self.updates = 0  # optimizer steps that this process has begun
        self.is_new = True  # it has no checkpoint of its own, so the models stay as loaded until `resume`
        self.steps_before = 0  # those that a new run takes over from --start-from
        self.changed: Collection[str] = ()  # the settings in which it differs from that run
        model_names.pin(launch.on_rank_zero(_stored_settings, self._args))
        if not self._unsettled():  # or else `Sampler` calls it, once it has settled --max-new-tokens
            self.check()

    def _unsettled(self) -> list[str]:
        return [flag.name for flag in flags.declared(type(self._flags)) if flag.value(self._flags) is flags.AUTO]

    def check(self) -> None:
        """As soon as every flag has its value: refuse what the flags alone show to be wrong. Nothing is written."""
        self._settings = Settings.of(self._flags) | {"script": self._script}
        identity.refuse_unless_ranks_agree(self._settings)
        if is_new := launch.on_rank_zero(identity.is_new, self.out):  # one that has begun with an idle flag goes on
            flags.refuse_idle(self._flags)
        if self._settings.get("dry_run"):
            return
        launch.on_rank_zero(trackers.check, self._args.track)
        out_folder.check(self.out, self._settings, _MAY_CHANGE, identity.advice(self.out))
        if is_new:
            launch.on_rank_zero(_check_start, self._args, self._settings)

    def open(self, steps: int, train: data.Dataset, held_out: data.Dataset, **other_data: data.Dataset) -> "Run":
        """For `with`, which holds the folder. A run resumes only with the same data and starting models."""
        self.last_step, self._held_out = steps, held_out
        for name in self._unsettled():
            raise UserError(f"this script leaves {flags.dashed(name)} at auto: give it a value with `flags.default`")
        self._settings = Settings.of(self._flags) | {"script": self._script}
        self._settings |= identity.of_files(self._settings, train, held_out)
        self._settings |= {f"{name} data": each.fingerprint[:12] for name, each in other_data.items()}
        if self._best and not len(held_out):
            raise UserError(self._best.refusal([]))
        return self

    def __enter__(self) -> "Run":
        out = self._args.out
        identity.refuse_unless_ranks_agree(self._settings)
        with contextlib.ExitStack() as held:
            self.is_new, self._source, added = launch.on_rank_zero(self._find_start)
            self._settings |= added
            if out_folder.hold(out, self._settings, _MAY_CHANGE, "model", held, identity.advice(out)):
                say(f"this run has already finished: its model is {out / 'model'}. {identity.how_to_go_on(out)}")
                raise SystemExit(0)
            if not all(launch.gather((out / "args.json").exists())):
                raise UserError(f"not every machine sees {out}: --out must be on a shared file system")
            if self._source:
                changes = self._settings.changes_from(self._source.settings, {*_MAY_CHANGE, "start_from"})
                self.steps_before, self.changed = self._source.step, changes.keys()
                say(f"starting from {self._source.path}" + "".join(f"; {change}" for change in changes.values()))
            with launch.together():
                self._trackers = trackers.Trackers(self._args.track if self._writes else (), out, self._settings)
            self.push(lambda error, *_: self._trackers.close(finished=error is None))
            self.enter_context(held.pop_all())
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        try:
            is_out_of_memory = isinstance(error, torch.OutOfMemoryError) and dist.get_world_size() == 1
            if is_out_of_memory:
                clear_frames(traceback)
                headroom.recover(list(memory.placed))
            if (is_out_of_memory or isinstance(error, user_code.Failure)) and (step := self._save_what_is_done()):
                what = f"Step {step} is saved" + ", without its evaluation" * (step == self.step)
                if is_out_of_memory:
                    raise UserError(f"{launch.OUT_OF_MEMORY} {what}.")
                raise user_code.Failure(f"{error}. {what}: the same command resumes from it.")
        finally:
            super().__exit__(kind, error, traceback)

    def _save_what_is_done(self) -> int:
        """The step, once its evaluation has begun. Before any update, the step before. In between, nothing."""
        step, (updates, extra) = self.step if self._line else self.step - 1, self._before_step
        if step < 1 or self.step < self._first_step or not (self._line or updates == self.updates):
            return 0
        if self._line:
            self._write_line(step)
        else:
            self._state = dataclasses.replace(self._state, extra=extra)
        if not launch.on_rank_zero((self._args.out / "checkpoints" / f"step-{step}").exists):
            self._save(step, is_best=False)
        return step

    def _find_start(self) -> tuple[bool, model_names.Checkpoint | None, dict[str, Any]]:
        """Whether the run is new, the checkpoint that --start-from leads to if so, and more settings to store."""
        out, is_new, source = self._args.out, identity.is_new(self._args.out), None
        template = self._settings.get("chat_template")
        added = {model_names.TEMPLATE_HASH: model_names.file_hash(template)}
        added |= model_names.commits([template] if template else [])
        if is_new and self._args.start_from is not None:
            source = start_from.find(self._args.start_from, out, self._settings, self.last_step)
            added[_STARTED_FROM] = str(source.path)
        elif not is_new and (earlier := (records.read_settings(out) or {}).get(_STARTED_FROM)):
            added[_STARTED_FROM] = earlier
        return is_new, source, added

    def batches_ahead(self, order: Order) -> list[np.ndarray]:
        """Global batches that between them hold each row that a new run will train on, once."""
        if self.last_step > order.steps_per_epoch:  # a second epoch meets every row
            return [order.rows(step) for step in range(1, order.steps_per_epoch + 1)]
        return [order.rows(step) for step in range(self.steps_before + 1, self.last_step + 1)]

    def resume(self, state: checkpoints.State, carried: Collection[str] | None = None) -> None:
        """Load the newest checkpoint into `state`, which later ones are saved from.

        From --start-from's checkpoint it takes the weights, the optimizers' state, and `carried` of `state.extra`.
        """
        out = self.out
        checkpoints.check(state)
        if self._source is None:
            done = checkpoints.load(out / "checkpoints", state)
            if done:
                say(f"resuming after step {done}")
        elif carried is None and state.extra:
            raise UserError(f"--start-from needs this script to tell `run.resume` which of {[*state.extra]} carry over")
        else:
            checkpoints.restore(self._source.path, state, carried or ())
            done = self._source.step
        self._best, self._was_broken = launch.on_rank_zero(self._rewind_logs, done)
        files = provenance.files_of(sys.modules[type(self._flags).__module__])
        launch.on_rank_zero(provenance.record, out, files, self._settings, 0 if self.is_new else done)
        self._follow(state)
        last = launch.on_rank_zero(lambda: records.logged(out / "metrics.jsonl")[-1:])
        lacks_evaluation = last and len(self._held_out) and not any(name.startswith("eval/") for name in last[0])
        self._owes_evaluation = bool(done and lacks_evaluation and self._is_due(done, self._args.eval_every))
        self._first_step = done + 1
        self._begin_step(done)
        self._is_in_step = done == 0 or self._owes_evaluation

    def _rewind_logs(self, done: int) -> tuple[keep_best.Best | None, bool]:
        """Cut them back to the checkpoint. Returns the best so far, and whether the last step was not finite."""
        out = self._args.out
        for path in (out / "metrics.jsonl", out / "samples.jsonl"):
            if path.exists():
                disk.replace(path, disk.as_lines(records.logged(path, -1 if self.is_new else done)))
        for path in out.glob("rollouts/step-*.jsonl"):
            if self.is_new or checkpoints.step_of(path.with_suffix("")) > done:
                path.unlink()
        lines = records.logged(out / "metrics.jsonl")
        if self._best:
            self._best.recall(lines)
            if self._source:
                for line in records.logged(self._source.run / "metrics.jsonl", done)[-1:]:
                    self._best.offer(0, line)  # the value to beat
            self._best.mark()
        return self._best, any(map(_is_broken, lines[-1:]))

    def _follow(self, state: checkpoints.State) -> None:
        """Checkpoints are saved from it, and `updates` counts its optimizers' steps."""
        self._state = state
        for optimizer in state.optimizers:
            optimizer.register_step_pre_hook(lambda *_: setattr(self, "updates", self.updates + 1))

    def _begin_step(self, step: int) -> None:
        self.step, self._is_in_step, self._started = step, True, time.perf_counter()
        # The same on every rank and after a resume. The 1 keeps this stream apart from `Order`'s.
        self.rng = np.random.default_rng([self._flags.seed, step, 1])
        self._before_step = self.updates, {name: _copy(x) for name, x in self._state.extra.items()}

    def steps(self) -> Iterator[int]:
        """The steps still to do, with a progress bar. From here on, SIGTERM and Ctrl-C wait for a step's end.

        Between two steps it writes the metrics, saves if that is due, and stops if it must.
        """
        self.end_step()
        with contextlib.ExitStack() as stack:
            self.callback(stack.close)
            stack.enter_context(signals.caught(self._on_signal))
            bar = tqdm(total=self.last_step, initial=self._first_step - 1, unit="step", disable=not self._writes)
            self._bar = stack.enter_context(bar)
            for step in range(self._first_step, self.last_step + 1):
                if self._args.profile and self._writes and step == min(self._first_step + 1, self.last_step):
                    self._profiler = torch.profiler.profile()
                    self._profiler.start()
                self._begin_step(step)
                with torch.profiler.record_function(f"step {step}"):
                    yield step
                    self.end_step()
                bar.update()
                if self._profiler and step in (self._first_step + 3, self.last_step):
                    self._profiler.stop()
                    self._profiler.export_chrome_trace(str(self._args.out / "profile.json"))
                    self._profiler = None
        if self._best:
            self._best.report()

    def _on_signal(self, number: int, _: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
        if number == signal.SIGTERM:
            user_code.note_sigterm()
        if self._writes:
            with contextlib.suppress(OSError):  # Ctrl-C may have ended what reads our output
                os.write(2, b"\nsaving after this step; Ctrl-C twice leaves at once\n")

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.last_step or (every > 0 and step % every == 0)

    @property
    def evaluation_due(self) -> bool:
        """Ask after `resume` too, for step 0, or for a step that was saved when its evaluation failed."""
        return self._is_in_step and (self.step == 0 or self._is_due(self.step, self._args.eval_every))

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add to this step's line. Tensors must be the same on every rank. A name that comes again is averaged."""
        self._logged.append({name: x.detach().clone() if isinstance(x, Tensor) else x for name, x in metrics.items()})

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Log the block's seconds as time/NAME. It waits for the device."""
        with phase(name, seconds := Metrics()):
            yield
        self.log(seconds)

    def held_out_batches(self, size: int) -> Iterator[np.ndarray]:
        """The held-out rows, for `log_evaluation`. Each batch is from one file."""
        self._fetch()  # the step's own work is over
        for file, rows in self._held_out.batches(size):
            self._file = file
            yield rows
        self._file = ""

    def log_evaluation(self, metrics: Mapping[str, Any], weight: Any = 1) -> None:
        """Each becomes eval/NAME, as a weighted mean over the batches. With several files, also eval/FILE/NAME."""
        prefixes = ["eval/", *[f"eval/{self._file}/"] * bool(self._file)]
        self._evaluated.append(({prefix + name: x for prefix in prefixes for name, x in metrics.items()}, weight))

    def _fetch(self) -> None:
        """Bring what is logged to the host, in one transfer."""
        if not (self._logged or self._evaluated):
            return
        metrics = weighted_means([(each, 1) for each in self._logged]) | weighted_means(self._evaluated)
        is_training = self._logged and "time/step" not in self._line and self.step >= self._first_step
        self._logged, self._evaluated = [], []
        # Riding along: the highest peak of any rank, whether any was told to stop, and the time since a save.
        own = (_peak_gib(self.device), self._signal, (time.monotonic() - self._saved_at) / 60)
        status = common.to_device(np.array(own, np.float32), self.device)
        dist.all_reduce(status, dist.ReduceOp.MAX)
        tensors = {name: value for name, value in metrics.items() if isinstance(value, Tensor)}
        scalars = [value.detach().to(self.device, torch.float32) for value in tensors.values()]
        peak, stop, minutes, *values = torch.stack([*status, *scalars]).tolist()
        self._agreed_signal, self._is_overdue = int(stop), 0 < self._args.save_minutes <= minutes
        self._line |= {name: 0.0 if name in tensors else float(value) for name, value in metrics.items()}
        self._line |= dict(zip(tensors, values)) | {"peak_memory_gib": peak}
        if is_training:
            self._line["time/step"] = seconds = time.perf_counter() - self._started
            self._line |= {"tokens_per_second": self._line["tokens"] / seconds} if "tokens" in self._line else {}

    def log_samples(self, lines: Sequence[dict[str, Any]], **columns: Tensor) -> None:
        """Add to samples.jsonl. Each of `columns` has a number for each line."""
        numbers = {name: values.tolist() for name, values in columns.items()}
        self._samples += [
            {"step": self.step} | line | {n: x[i] for n, x in numbers.items()} for i, line in enumerate(lines)
        ]

    def _append(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        if self._writes:
            disk.append(self._args.out / name, rows)

    def _save(self, step: int, is_best: bool, interim: bool = False) -> None:
        out, keep = self._args.out, self._args.keep_checkpoints
        checkpoints.save(out / "checkpoints", step, self._state, keep, keep_best.kept(out), interim)
        self._saved_at = time.monotonic()

        def mark_best() -> None:
            if self._best and is_best:  # rank 0 decides, since a fork's metric may differ from rank to rank
                self._best.mark()
                checkpoints.prune(out / "checkpoints", keep, keep_best.kept(out))

        launch.on_rank_zero(mark_best)

    def _write_line(self, step: int) -> dict[str, float | None]:
        line, self._line = {name: x if math.isfinite(x) else None for name, x in self._line.items()}, {}
        if self._owes_evaluation:  # the step has its line already
            path = self.out / "metrics.jsonl"
            *earlier, last = launch.on_rank_zero(records.logged, path)
            launch.on_rank_zero(disk.replace, path, disk.as_lines([*earlier, last | line]))
        else:
            self._append("metrics.jsonl", [{"step": step} | line])
        self._trackers.log(step, line)
        return line

    def end_step(self) -> None:
        """Write the step's line, save if that is due, and leave if a signal came or the step was not finite."""
        if not self._is_in_step:
            return
        self._logged += [] if self._line else [{}]  # even a step that logs nothing must hear of a signal
        self._fetch()
        step, self._is_in_step = self.step, False
        evaluated = [name for name in self._line if name.startswith("eval/")]
        refusal = self._best and (evaluated or step == 0) and self._best.refusal(evaluated)
        if refusal and step == 0:
            raise UserError(refusal)
        if self._samples:
            self._append("samples.jsonl", self._samples)
            self._trackers.log_samples(step, self._samples)
        line, self._samples = self._write_line(step), []
        if self._owes_evaluation:
            say(f"step {step} was saved without its evaluation, which is now done")
            self._owes_evaluation = False
            self._best, self._was_broken = launch.on_rank_zero(self._rewind_logs, step)
            return
        is_best = self._best is not None and self._best.offer(step, line)
        if shown := [f"{name} {x:.4g}" for name, x in line.items() if name.startswith("eval/") and x is not None]:
            say(f"step {step}: {', '.join(shown)}")
        if step == 0:
            return
        self._bar.set_postfix({name: line[name] for name in _ON_THE_BAR if name in line}, refresh=False)
        broken, was_broken, self._was_broken = _is_broken(line), self._was_broken, False
        if broken and (was_broken or (step == self.last_step and line.get("eval/loss", line.get("loss", 0)) is None)):
            when = "for the second step running" if was_broken else "and no step follows"
            raise UserError(
                f"step {step}: the loss or gradient is not finite, {when}"
                ", so the run has diverged. Start again with a lower --lr, or --start-from an earlier checkpoint."
            )
        if broken or refusal or is_best or self._agreed_signal or self._is_due(step, self._args.save_every):
            self._save(step, is_best)
        elif self._is_overdue:
            self._save(step, is_best, interim=True)
        if broken:
            raise UserError(
                f"step {step}: the loss or gradient is not finite. That update was skipped and the run is saved: "
                "run the same command again to go on past it, or start again with a lower --lr."
            )
        if refusal:
            raise UserError(f"{refusal}. Step {step} is saved, and the run resumes with the flag corrected.")
        if self._agreed_signal:
            say(f"saved step {step} and stopped: run the same command again to resume")
            raise SystemExit(128 + self._agreed_signal)
