"""Sources to training and held-out examples: the flags, mixing, the split and the summary."""

import contextlib
import itertools
import json
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from common import Example
from plumbing import launch
from plumbing.chat import messages
from plumbing.chat.templates import Style
from plumbing.console import UserError, say, warn
from plumbing.data.dataset import Dataset, Examples
from plumbing.data.formats import OWN_TASKS
from plumbing.data.sources import PLAIN_PROMPTS, Recipe, Source
from plumbing.flags import PerRank, Place, Positive

_MAX_HELD_OUT = 500  # rows: enough to follow a run, and quick to evaluate


@dataclass(frozen=True)
class DataArgs:
    """The data, and how it becomes tokens."""

    data: PerRank[tuple[str, ...]] = ()
    """Files, folders saved by `datasets`, or hub data sets as NAME[:CONFIG[:SPLIT]]. SOURCE@0.25 takes a quarter."""
    eval_data: PerRank[tuple[str, ...]] = ()
    """Held-out sources, written like --data, and never trained on. A data set's default split is `test` here."""
    eval_fraction: float = 0.05
    """Without --eval-data, the share of --data to hold out, by prompt, up to 500 rows. 0 holds out none."""
    columns: tuple[str, ...] = ()
    """Other column names, as NAME=YOUR_COLUMN: for example question=query answer=replies.0.text."""
    chat_template: Place[str | None] = None
    """A jinja file, or a model whose template to borrow. By default the model's own, or else Human/Assistant."""
    dry_run: bool = False
    """Print the first rows as the model will see them, and train nothing."""
    split_seed: int | None = None
    """Decides the held-out share, and the rows of SOURCE@0.25, so that --seed can vary alone. None is --seed."""
    system_prompt: str | None = None
    """For chats that have none."""
    template_kwargs: tuple[str, ...] = ()
    """Arguments for the chat template, such as enable_thinking=false, over those that the model was trained with."""
    map: PerRank[str | None] = None
    """FILE.py:FUNCTION, which turns each row into a row, a list of rows, or None."""
    prompt_format: Literal["chat", "raw"] | None = None
    """Is a prompt that is plain text sent as a user's message, or as it is? None is as the model was trained."""
    max_length: Positive[int] | None = None
    """Tokens in a prompt plus one answer. What does not fit is left out. None is the model's positions."""


@dataclass(frozen=True)
class Additions:
    """What an environment adds to each prompt."""

    tools: Sequence[dict[str, Any]] = ()  # for a row that lists none of its own
    show_start: Callable[[Dataset], None] | None = None  # for a dry run, if the user's code begins each episode
    tasks: int = 0  # empty rows in place of --data, if that code can make its own tasks
    is_agent: bool = False  # which gets each prompt as it is, and asks what it will


def _names_of(sources: Sequence[str]) -> list[str]:
    """For their metrics: each one's stem, and its place among them if another has that too. One alone has no name."""
    files = [Path(re.sub(r"@[\d.]+$", "", source)).name for source in sources]
    stems = [re.sub(r"[^\w.-]+", "_", re.sub(r"(\.[A-Za-z]\w*)+$", "", file)) or "data" for file in files]
    names = [f"{stem}-{place}" if stems.count(stem) > 1 else stem for place, stem in enumerate(stems, 1)]
    return names if len(names) > 1 else [""]


def _template_kwargs(items: tuple[str, ...]) -> dict[str, Any]:
    """Each is NAME=VALUE, with a value in JSON or plain text, or a whole JSON object."""
    kwargs: dict[str, Any] = {}
    for item in items:
        name, equals, value = item.partition("=")
        if isinstance(whole := messages.parsed(item), dict):
            kwargs |= whole
        elif equals and name.isidentifier():
            try:
                kwargs[name] = json.loads(value.lower() if value in ("True", "False") else value)
            except ValueError:
                kwargs[name] = value
        else:
            raise UserError(f"--template-kwargs {item}: write NAME=VALUE, such as enable_thinking=false")
    return kwargs


def load(
    args: DataArgs,
    tokenizer: Any,
    max_length: int,
    seed: int,
    answers: int,
    last_turn_only: bool = False,
    shared: bool = False,
    additions: Additions | None = None,
) -> tuple[Dataset, Dataset]:
    """To train on, and held out: prompts (0 `answers`), demonstrations (1), or pairs of chosen and rejected (2).

    With `shared`, every rank must make the call, and they divide the work.
    """
    seed, additions = seed if args.split_seed is None else args.split_seed, additions or Additions()
    if not (sources_named := args.data or [f"{OWN_TASKS}{additions.tasks}"] * bool(additions.tasks)):
        raise UserError("--data needs at least one file or data set")
    if not 0 <= args.eval_fraction < 1:
        raise UserError(f"--eval-fraction is {args.eval_fraction}; it must be at least 0 and below 1")
    trained_with = getattr(tokenizer, "prompting", {})
    own_kwargs = trained_with.get("template_kwargs", {}) | _template_kwargs(args.template_kwargs)
    unless_said = trained_with.get("prompt_format", None if getattr(tokenizer, "is_for_chats", False) else "raw")
    recipe = Recipe(
        answers=answers,
        every_turn=answers == 1 and not last_turn_only,
        max_length=max_length,
        chose_length=args.max_length is not None,
        columns=args.columns,
        system_prompt=args.system_prompt,
        template_kwargs=own_kwargs | ({"tools": additions.tools} if additions.tools else {}),
        prompt_format=args.prompt_format or ("raw" if additions.is_agent else unless_said),
        observes=additions.show_start is not None,
    )
    named, style = (
        [(name, "train") for name in sources_named] + [(name, "test") for name in args.eval_data],
        Style(tokenizer),
    )
    if shared and len(set(counts := launch.gather(len(named)))) > 1:
        raise UserError(f"the ranks were given {counts} sources of data: give them all the same command and files")
    # Opening every source first reports a mistake in the last one before the first is tokenised.
    with launch.together() if shared else contextlib.nullcontext():
        sources = [Source(name, split, args.map, recipe, style, seed) for name, split in named]
    store = sources[0].load(shared)
    ends = [len(store)]
    for source in sources[1:]:
        store.extend(source.load(shared))
        ends.append(len(store))
    if absent := sorted(sources[0].columns.mapped.keys() - store.seen.keys()):
        raise UserError(f"--columns names {absent[0]!r}, and no row has such a column: correct it")

    examples, starts = Examples(store, seed), ends[len(sources_named) - 1 :]
    held = np.arange(len(store)) >= starts[0]
    if not args.eval_data and args.eval_fraction > 0 and not (held := _hold_out(examples, args.eval_fraction)).any():
        warn("nothing is held out, since the rows have too few different prompts; give --eval-data to evaluate")
    trained = _not_in_eval_data(examples, held, recipe.observes) if args.eval_data else ~held
    is_decided = PLAIN_PROMPTS in store.seen and not additions.is_agent
    prompt_format = recipe.prompt_format if is_decided else trained_with.get("prompt_format")
    prompting = {"prompt_format": prompt_format, "template_kwargs": own_kwargs}
    taken = f"{zlib.crc32(repr([source.rows_taken for source in sources]).encode()):08x}"
    train = examples.subset(trained, sources=taken, prompting={name: x for name, x in prompting.items() if x})
    held_out = examples.subset(held, starts=tuple(zip(_names_of(args.eval_data), np.subtract(starts, starts[0]))))

    median, most, longest = np.percentile(examples.lengths, [50, 95, 100]).astype(int)
    if args.eval_data or args.eval_fraction:
        say(f"{len(train):,} to train on and {len(held_out):,} held out, {len(store['ids']):,} tokens in all")
    say(f"Tokens a row: median {median}, 95% within {most}, longest {longest}, limit {max_length}")
    if args.dry_run:
        for index in range(0 if additions.is_agent else min(3, len(train))):
            _show(tokenizer, index + 1, train[index])
        if additions.show_start:
            launch.on_rank_zero(additions.show_start, train)
        raise SystemExit(0)
    return train, held_out


def _not_in_eval_data(examples: Examples, held: np.ndarray, observes: bool) -> np.ndarray:
    """Which rows to train on. They are compared by prompt, unless most share theirs: then with their answers."""
    seen = ~held & np.isin(examples.prompts, examples.prompts[held])
    if seen.sum() > (~held).sum() / 2:
        spans = itertools.pairwise(examples.bounds[examples.firsts])
        whole = np.array([zlib.crc32(examples.store["ids"][start:end].data) for start, end in spans])
        seen &= np.isin(whole, whole[held])
    if (seen | held).all():
        if observes:  # the rows say nothing, and the environment draws each task
            return ~held
        raise UserError("every row of --data is also in --eval-data, which is never trained on: give other rows")
    if seen.any():
        warn(f"{seen.sum():,} rows of --data are not trained on, since --eval-data has them too")
    return ~held & ~seen


def _hold_out(examples: Examples, fraction: float) -> np.ndarray:
    """Which rows to hold out. Chats that open alike stay together, unless most do, as after a few-shot preamble."""
    count = len(examples.prompts)
    wanted = max(1, min(round(fraction * count), _MAX_HELD_OUT, count - 1))
    by_opening, by_prompt = _whole_groups(examples.openings, wanted), _whole_groups(examples.prompts, wanted)
    too_many = by_opening.sum() > max(wanted, count // 4) and by_prompt.any()
    return by_opening if by_opening.any() and not too_many else by_prompt


def _whole_groups(groups: np.ndarray, wanted: int) -> np.ndarray:
    # Hash order is a seeded shuffle that ignores row order, so each script holds out much the same prompts.
    values, counts = np.unique(groups, return_counts=True)
    chosen, room = [], max(wanted, min(counts.min(), _MAX_HELD_OUT))
    for value, count in zip(values, counts):
        if count <= room and count < len(groups):
            chosen.append(value)
            room -= count
        if not room:
            break
    return np.isin(groups, chosen)


def _show(tokenizer: Any, number: int, example: Example) -> None:
    def text(ids: np.ndarray) -> str:
        return tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)

    say(f"\n--- row {number}, prompt: {len(example.prompt)} tokens\n{text(example.prompt)}")
    sides = np.cumsum(np.logical_not(example.follows))
    labels = [("chosen", "rejected")[side - 1] if sides[-1] == 2 else "continuation" for side in sides]
    for label, ids, mask in zip(labels, example.continuations, example.targets or ()):
        runs = np.split(ids, np.flatnonzero(np.diff(mask)) + 1)  # targets and the rest take turns
        marked = "".join(text(run) if index % 2 == mask[0] else f"⟦{text(run)}⟧" for index, run in enumerate(runs))
        say(f"--- {label}: {len(ids)} tokens, {mask.sum()} of them ⟦targets⟧\n{marked}")
