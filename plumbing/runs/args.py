"""The flags that a `Run` reads, and the one default that depends on the model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from plumbing import data, flags, models
from plumbing.flags import MayChange, NonNegative, PerRank, Positive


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


class ScriptArgs(Protocol):
    """`Run` reads these fields of a script's `Args` dataclass. It stores and compares the others, whatever they are."""

    @property
    def run(self) -> RunArgs: ...

    @property
    def weights(self) -> models.ModelArgs: ...

    @property
    def inputs(self) -> data.DataArgs: ...

    @property
    def seed(self) -> int: ...


def settle_max_new_tokens(args: object, max_length: int) -> None:
    """Give a --max-new-tokens that is at auto its value. This comes first in a script, before anything reads the flag.

    A script's `__post_init__` settles its other defaults. It cannot settle this one, which needs the model's config.
    """
    flags.default(args, max_new_tokens=min(1024, max_length // 2))
