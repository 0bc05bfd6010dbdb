"""A training run from start to end: where it starts, metrics, progress, and when to save or stop."""

import contextlib
import copy
import dataclasses
import json
import math
import resource
import sys
import time
import zlib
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
from plumbing.flags import MayChange, NonNegative, PerRank, Positive, Rule
from plumbing.launch import ending, user_code
from plumbing.models import headroom
from plumbing.runs import keep_best, provenance, start_from
from plumbing.runs.metrics import Metrics, phase, weighted_means
from plumbing.storage import checkpoints, model_names, out_folder, records
from plumbing.storage.model_names import PROMPTING
from plumbing.storage.settings import Settings
from plumbing.storage.state import local

_STARTED_FROM = "started from"  # in args.json: the checkpoint that --start-from led to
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
    start_from: Path | None = None
    """A run or its checkpoint. Go on from its weights, optimizer and step in a new --out, with the same --model."""
    save_minutes: MayChange[NonNegative[float]] = 30
    """Also save when this long has passed with no checkpoint. 0 turns it off."""
    export_dtype: MayChange[Literal["fp32", "bf16"]] = "fp32"
    """Of the weights in OUT/model. bf16 is half the size, and rounds away part of a small update."""


def _is_new(out: Path) -> bool:
    return not checkpoints.saved(out / "checkpoints") and not (out / "model").exists()


def _stored_settings(out: Path, source: Path | None) -> dict[str, Any]:
    """Of the run that this one starts from, or else resumes."""
    found = model_names.checkpoint(source) if source else None
    return found.settings if found else records.read_settings(source or out) or {}


def _refuse_fleeting_models(settings: Settings) -> None:
    for spec in (x for flag in settings.flags_with(Rule.PLACE) for x in records.listed(settings[flag])):
        if (found := model_names.checkpoint(model_names.split_label(spec)[0])) and not (found.run / "model").exists():
            raise UserError(
                f"a run needs its models to the end, and {found.run} has not finished, so it may yet remove {spec}. "
                f"Use a copy: python -m plumbing.export {found.path} --out FOLDER"
            )


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if value.requires_grad else value.clone()  # only an optimizer's step changes a weight
    return copy.deepcopy(value)


def _is_broken(line: Mapping[str, Any]) -> bool:
    return None in (line.get("loss", 0), line.get("grad_norm", 0))


def _has_evaluation(line: Mapping[str, Any]) -> bool:
    return any(name.startswith("eval/") for name in line)


def _peak_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


class Run(contextlib.ExitStack):
    """A script's first call. It joins the ranks, and refuses a folder that was used with other flags.

    Call every method on every rank. Only rank 0 writes, checkpoints apart.
    """

    def __init__(self, script: str, args: Any) -> None:
        """`args` are the script's flags, with a `run`, `inputs` and a `seed`."""
        super().__init__()
        self.device = launch.start(args.seed)
        self._script, self._flags = script, args
        self._args: RunArgs = args.run
        self.out, self._writes = self._args.out, dist.get_rank() == 0
        self._state: Any = None  # the script's, from `resume` on
        self._logged: list[Metrics] = []  # in this step, and still on the device
        self._evaluated: list[tuple[Metrics, Any]] = []  # likewise, each with its weight
        self._line: dict[str, float] = {}  # this step's, on the host
        self._samples: list[dict[str, Any]] = []
        self._file = ""  # the name of the held-out source that is being evaluated
        self._is_in_step = self._is_overdue = False
        self._agreed_signal = 0
        self._saved_at = self._started = time.monotonic()
        self._before_step: tuple[int, dict[str, Any]] = (0, {})  # `updates`, and the state's `extra`

        self.step, self._first_step = 0, 1
        self.updates = 0  # optimizer steps that this process has begun
        self.is_new = launch.on_rank_zero(_is_new, self.out)  # with no checkpoint of its own, its models stay as loaded
        self._source: model_names.Checkpoint | None = None
        self.steps_before = 0  # those that a new run takes over from --start-from
        self.changed: Collection[str] = ()  # the settings in which it differs from that run
        self._stored = launch.on_rank_zero(_stored_settings, self.out, self._args.start_from if self.is_new else None)
        model_names.pin(self._stored)
        if not self._unsettled():  # or else `Sampler` calls it, once it has settled --max-new-tokens
            self.check()

    def _unsettled(self) -> list[str]:
        return [flag.name for flag in flags.declared(type(self._flags)) if flag.value(self._flags) is flags.AUTO]

    def check(self) -> None:
        """As soon as every flag has its value: refuse what the flags alone show to be wrong. Nothing is written."""
        is_dry = self._flags.inputs.dry_run
        self._settings = Settings(self._script, self._flags, reads=not is_dry)
        flags.refuse_idle(self._flags)
        if not is_dry:
            launch.on_rank_zero(trackers.check, self._args.track)
            out_folder.check(self.out, self._settings)
            launch.on_rank_zero(self._find_source)

    def _find_source(self) -> model_names.Checkpoint | None:
        if not self.is_new:
            return None
        _refuse_fleeting_models(self._settings)
        return start_from.find(self._args.start_from, self.out, self._settings) if self._args.start_from else None

    def open(self, steps: int, train: data.Dataset, held_out: data.Dataset, **other_data: data.Dataset) -> "Run":
        """For `with`, which holds the folder. A run resumes only with the same data and starting models."""
        self.last_step, self._held_out = steps, held_out
        for name in self._unsettled():
            raise UserError(f"this script leaves {flags.dashed(name)} at auto: give it a value with `flags.default`")
        if not hasattr(self, "_settings"):
            self.check()
        if self._args.keep_best and not len(held_out):
            raise UserError("--keep-best needs held-out rows: give --eval-data, or --eval-fraction above 0")
        for name, each in {"training data": train, "held-out data": held_out}.items():
            self._settings[name] = f"{len(each)} rows with hash {each.fingerprint[:12]}"
        self._settings |= {f"{name} data": each.fingerprint[:12] for name, each in other_data.items()}
        code = zlib.crc32(b"".join(source for group in user_code.sources() for source in group.values()))
        self._settings.note(
            {PROMPTING: json.dumps(train.prompting), records.ROWS: train.sources, "the user's code": code}
        )
        self._source = launch.on_rank_zero(self._find_source)  # anew, since a live run may have removed the first
        if self._source:
            self.steps_before = self._source.step
            self.changed = launch.on_rank_zero(start_from.announce, self._source, self._settings, steps)
            self._settings.note({_STARTED_FROM: str(self._source.path)})
        elif _STARTED_FROM in self._stored and not self.is_new:
            self._settings.note({_STARTED_FROM: self._stored[_STARTED_FROM]})
        return self

    def __enter__(self) -> "Run":
        out = self.out
        with contextlib.ExitStack() as held:
            if out_folder.hold(out, self._settings, "model", held):
                say(f"this run has already finished: its model is {out / 'model'}. {out_folder.how_to_go_on(out)}")
                raise SystemExit(0)
            if not all(launch.gather((out / "args.json").exists())):
                raise UserError(f"not every machine sees {out}: --out must be on a shared file system")
            self.enter_context(held.pop_all())
        self._trackers = trackers.Trackers(self._args.track if self._writes else (), out, self._settings)
        self.push(lambda error, *_: self._trackers.close(finished=error is None))
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        try:
            is_out_of_memory = isinstance(error, torch.OutOfMemoryError) and dist.get_world_size() == 1
            if is_out_of_memory:
                clear_frames(traceback)
                headroom.recover(self._state.models.values() if self._state else ())
            if (is_out_of_memory or isinstance(error, user_code.Failure)) and (step := self._save_what_is_done()):
                what = f"Step {step} is saved" + ", without its evaluation" * (step == self.step)
                if is_out_of_memory:
                    raise UserError(f"{ending.out_of_memory(error)} {what}.")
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
            self._save(step)
        return step

    def batches_ahead(self, order: Order) -> list[np.ndarray]:
        """Global batches that between them hold each row that a new run will train on, once."""
        if self.last_step > order.steps_per_epoch:  # a second epoch meets every row
            return [order.rows(step) for step in range(1, order.steps_per_epoch + 1)]
        return [order.rows(step) for step in range(self.steps_before + 1, self.last_step + 1)]

    def resume(self, state: checkpoints.State, carried: Collection[str] | None = None) -> None:
        """Load the newest checkpoint into `state`, which later ones are saved from.

        From --start-from's checkpoint it takes the weights, the optimizers' state, and `carried` of `state.extra`.
        """
        checkpoints.check(state)
        if self._source is None:
            done = checkpoints.load(self.out / "checkpoints", state)
        elif carried is None and state.extra:
            raise UserError(f"--start-from needs this script to tell `run.resume` which of {[*state.extra]} carry over")
        else:
            done = checkpoints.restore(self._source.path, state, carried or ())
        last = launch.on_rank_zero(self._rewind_logs, done)
        script = sys.modules[type(self._flags).__module__]
        launch.on_rank_zero(provenance.record, self.out, script, self._settings, 0 if self.is_new else done)
        self._follow(state)
        self._was_broken, self._first_step = _is_broken(last), done + 1
        self._begin_step(done)
        lacks_evaluation = last and len(self._held_out) and not _has_evaluation(last)
        self._is_in_step = done == 0 or bool(lacks_evaluation and self.evaluation_due)

    def _rewind_logs(self, done: int) -> dict[str, Any]:
        """Cut them back to the checkpoint. Returns the last line, if there is one."""
        out, kept = self.out, -1 if self.is_new else done
        for path in (out / "metrics.jsonl", out / "samples.jsonl"):
            if path.exists():
                disk.replace(path, disk.as_lines(records.logged(path, kept)))
        for path in out.glob("rollouts/step-*.jsonl"):
            if checkpoints.step_of(path.with_suffix("")) > kept:
                path.unlink()
        keep_best.mark(self._args.keep_best, out)
        lines = records.logged(out / "metrics.jsonl")
        return lines[-1] if lines else {}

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
        steps = range(self._first_step, self.last_step + 1)
        traced = (steps[1:4] or steps) if self._args.profile and self._writes else ()
        with contextlib.ExitStack() as stack:
            self.callback(stack.close)
            stack.enter_context(ending.signals_deferred(saves=True))
            bar = tqdm(total=self.last_step, initial=self._first_step - 1, unit="step", disable=not self._writes)
            self._bar = stack.enter_context(bar)
            for step in steps:
                if step in traced[:1]:
                    (profiler := torch.profiler.profile()).start()
                self._begin_step(step)
                with torch.profiler.record_function(f"step {step}"):
                    yield step
                    self.end_step()
                bar.update()
                if step in traced[-1:]:
                    profiler.stop()
                    profiler.export_chrome_trace(str(self.out / "profile.json"))
        if self._args.keep_best and self._writes:
            keep_best.report(self._args.keep_best, self.out, self._source)

    @property
    def bytes_to_come(self) -> int:
        """On this rank's device: Adam's two moments, for the weights that have none yet."""
        waiting = [x for _, owner, x in self._state.optimised() if x not in owner.state] if self._state else []
        return 2 * sum(local(weight).nbytes for weight in waiting if weight.device == self.device)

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
        own = (_peak_gib(self.device), ending.stop.number, (time.monotonic() - self._saved_at) / 60)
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

    def _save(self, step: int) -> None:
        checkpoints.save(self.out / "checkpoints", step, self._state)
        launch.on_rank_zero(keep_best.mark, self._args.keep_best, self.out)
        launch.on_rank_zero(checkpoints.prune, self.out / "checkpoints", self._args.keep_checkpoints, self.out / "best")
        self._saved_at = time.monotonic()

    def _write_line(self, step: int) -> dict[str, float | None]:
        line, self._line = {name: x if math.isfinite(x) else None for name, x in self._line.items()}, {}
        path = self.out / "metrics.jsonl"
        if self._writes and 0 < step < self._first_step:  # it has its line already
            *earlier, last = records.logged(path)
            disk.replace(path, disk.as_lines([*earlier, last | line]))
        elif self._writes:
            disk.append(path, [{"step": step} | line])
        self._trackers.log(step, line)
        return line

    def end_step(self) -> None:
        """Write the step's line, save if that is due, and leave if a signal came or the step was not finite."""
        if not self._is_in_step:
            return
        self._logged += [] if self._line else [{}]  # even a step that logs nothing must hear of a signal
        self._fetch()
        step, self._is_in_step = self.step, False
        if self._samples and self._writes:
            disk.append(self.out / "samples.jsonl", self._samples)
            self._trackers.log_samples(step, self._samples)
        line, self._samples = self._write_line(step), []
        if shown := [f"{name} {x:.4g}" for name, x in line.items() if name.startswith("eval/") and x is not None]:
            say(f"step {step}: {', '.join(shown)}")
        follows = self._args.keep_best if _has_evaluation(line) else None
        refusal, is_best = launch.on_rank_zero(keep_best.judge, follows, self.out, step) if follows else (None, False)
        if step >= self._first_step:
            self._bar.set_postfix({name: line[name] for name in _ON_THE_BAR if name in line}, refresh=False)
            self._save_or_stop(line, refusal, is_best)
        elif refusal:  # before this process's first step, there is only an evaluation
            raise UserError(refusal)
        elif follows:
            launch.on_rank_zero(keep_best.mark, follows, self.out)

    def _save_or_stop(self, line: Mapping[str, Any], refusal: str | None, is_best: bool) -> None:
        step, broken, was_broken, self._was_broken = self.step, _is_broken(line), self._was_broken, False
        if broken and (was_broken or (step == self.last_step and line.get("eval/loss", line.get("loss", 0)) is None)):
            when = "for the second step running" if was_broken else "and no step follows"
            raise UserError(
                f"step {step}: the loss or gradient is not finite, {when}"
                ", so the run has diverged. Start again with a lower --lr, or --start-from an earlier checkpoint."
            )
        is_due = self._is_overdue or self._is_due(step, self._args.save_every)
        if broken or refusal or is_best or is_due or self._agreed_signal:
            self._save(step)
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
