"""Sources to training and held-out examples: the flags, mixing, the split and the summary."""

import contextlib
import hashlib
import itertools
import json
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from common import Example
from plumbing import launch
from plumbing.chat import messages
from plumbing.chat.templates import find_style
from plumbing.console import UserError, say, warn
from plumbing.data import reading
from plumbing.data.order import Order as Order
from plumbing.data.order import in_turn as in_turn
from plumbing.data.store import PLAIN_PROMPTS, Store
from plumbing.flags import PerRank, Place, Positive

_MAX_HELD_OUT = 500  # rows: enough to follow a run, and quick to evaluate


@dataclass(frozen=True)
class DataArgs:
    """The data, and how it becomes tokens."""

    data: PerRank[tuple[str, ...]]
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
    """Tokens in a prompt plus one answer. Longer rows are cut. None is the positions that the model has."""


@dataclass(frozen=True, eq=False)
class Dataset:
    _store: Store = field(repr=False)
    _rows: np.ndarray
    margins: np.ndarray  # float32 [rows]
    fingerprint: str  # changes with anything that training reads
    # Each --eval-data source's name and first row, if there are several
    _starts: tuple[tuple[str, int], ...] = (("", 0),)
    prompting: dict[str, Any] = field(default_factory=dict)  # the prompt_format and template_kwargs, for the export

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int | np.integer) -> Example:
        store = self._store
        first = int(self._rows[index]) * (store.answers + 1)
        prompt, *sides = itertools.starmap(slice, itertools.pairwise(store.bounds[first : first + store.answers + 2]))
        return Example(
            np.array(store.ids[prompt], np.int32),
            tuple(np.array(store.ids[side], np.int32) for side in sides),
            tuple(np.frombuffer(store.targets[side], bool) for side in sides) or None,
        )

    def batches(self, size: int) -> list[tuple[str, np.ndarray]]:
        """All rows in order. A batch is from one source, and comes after its name, or after "" if there is only one."""
        ends = [*(start for _, start in self._starts[1:]), len(self)]
        sources = zip(self._starts, ends)
        return [(name, start + rows) for (name, start), end in sources for rows in in_turn(end - start, size)]

    def largest(self, new_tokens: int = 0) -> Example:
        """The example with the most tokens. A prompt is given a response of `new_tokens`."""
        sizes = np.diff(np.frombuffer(self._store.bounds, np.int64)[:: self._store.answers + 1])
        example = self[sizes[self._rows].argmax()]
        return Example(example.prompt, (np.resize(example.prompt, new_tokens),)) if new_tokens else example

    @property
    def longest(self) -> int:
        """The most tokens in a prompt and one of its answers."""
        return int(_lengths(self._store)[self._rows].max(initial=0))

    @property
    def prompt_hashes(self) -> np.ndarray:
        """Of each row's prompt as the source has it, whatever the tokenizer."""
        return np.frombuffer(self._store.keys, np.int64)[1::3][self._rows]

    def record(self, index: int | np.integer) -> dict[str, Any]:
        """A prompt's text or messages, with the rest of its source row. A column that the row lacks is None."""
        start, end = self._store.record_bounds[self._rows[index] : self._rows[index] + 2]
        return self._store.columns | json.loads(self._store.records[start:end].tobytes())


@dataclass(frozen=True)
class Additions:
    """What an environment adds to each prompt."""

    tools: Sequence[dict[str, Any]] = ()  # for a row that lists none of its own
    show_observation: Callable[[Dataset], None] | None = None  # for a dry run, if each episode begins with one


def load_demonstrations(
    args: DataArgs, tokenizer: Any, max_length: int, seed: int, last_turn_only: bool = False, shared: bool = False
) -> tuple[Dataset, Dataset]:
    """Training and held-out examples with one continuation, whose targets are the assistant's turns.

    With `shared`, here and below, every rank must make the call, and they divide the work.
    """
    return _load(args, tokenizer, max_length, seed, shared, answers=1, every_turn=not last_turn_only)


def load_pairs(
    args: DataArgs, tokenizer: Any, max_length: int, seed: int, shared: bool = False
) -> tuple[Dataset, Dataset]:
    """Training and held-out examples whose continuations are (chosen, rejected)."""
    return _load(args, tokenizer, max_length, seed, shared, answers=2)


def load_prompts(
    args: DataArgs, tokenizer: Any, max_length: int, seed: int, shared: bool = False, additions: Additions | None = None
) -> tuple[Dataset, Dataset]:
    """Training and held-out prompts, ready to sample from."""
    return _load(args, tokenizer, max_length, seed, shared, answers=0, additions=additions)


def load_all_prompts(
    args: DataArgs, tokenizer: Any, max_length: int, seed: int, shared: bool = False, additions: Additions | None = None
) -> Dataset:
    """Every prompt of --data, in its order."""
    whole = replace(args, eval_data=(), eval_fraction=0)
    return _load(whole, tokenizer, max_length, seed, shared, answers=0, trains=False, additions=additions)[0]


def longer_wins(pairs: Dataset, rows: np.ndarray | None = None) -> float:
    """The accuracy of picking the answer with more tokens, after cutting. A tie counts as half."""
    rows = np.arange(len(pairs)) if rows is None else rows
    lengths = np.array([[len(answer) for answer in pairs[row].continuations] for row in rows])
    return float(np.mean(np.sign(lengths[:, 0] - lengths[:, 1]) + 1) / 2)


def names_of(sources: Sequence[str]) -> list[str]:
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


def _load(
    args: DataArgs,
    tokenizer: Any,
    max_length: int,
    seed: int,
    shared: bool,
    answers: int,
    every_turn: bool = False,
    trains: bool = True,
    additions: Additions | None = None,
) -> tuple[Dataset, Dataset]:
    seed = seed if args.split_seed is None else args.split_seed
    if not args.data:
        raise UserError("--data needs at least one file or data set")
    if not 0 <= args.eval_fraction < 1:
        raise UserError(f"--eval-fraction is {args.eval_fraction}; it must be at least 0 and below 1")
    style, additions = find_style(tokenizer), additions or Additions()
    trained_with = getattr(tokenizer, "prompting", {})
    own_kwargs = trained_with.get("template_kwargs", {}) | _template_kwargs(args.template_kwargs)
    kwargs = own_kwargs | ({"tools": additions.tools} if additions.tools else {})
    recipe = reading.Recipe(answers, every_turn, max_length, seed, args.columns, args.system_prompt, kwargs)
    recipe = replace(recipe, calls_tools=bool(additions.tools), observes=additions.show_observation is not None)
    unless_said = None if getattr(tokenizer, "is_for_chats", False) else "raw"
    recipe = replace(recipe, prompt_format=args.prompt_format or trained_with.get("prompt_format", unless_said))
    # Opening every source first reports a mistake in the last one before the first is tokenised.
    sources = [(source, "train") for source in args.data] + [(source, "test") for source in args.eval_data]
    if shared and len(set(counts := launch.gather(len(sources)))) > 1:
        raise UserError(f"the ranks were given {counts} sources of data: give them all the same command and files")
    with launch.together() if shared else contextlib.nullcontext():
        opened = [reading.open_source(source, split, recipe, args.map) for source, split in sources]
    store = reading.load(opened[0], recipe, style, shared)
    ends = [len(store)]
    for source in opened[1:]:
        store.extend(reading.load(source, recipe, style, shared))
        ends.append(len(store))
    if absent := sorted(recipe.mapped - store.seen.keys()):
        raise UserError(f"--columns names {absent[0]!r}, and no row has such a column: correct it")

    keys = np.frombuffer(store.keys, np.int64).reshape(-1, 3)
    held = np.arange(len(keys)) >= ends[len(args.data) - 1]
    if not args.eval_data and args.eval_fraction > 0 and not (held := _hold_out(keys, args.eval_fraction)).any():
        warn("nothing is held out, since the rows have too few different prompts; give --eval-data to evaluate")
    trained = _not_in_eval_data(store, keys, held, recipe.observes) if args.eval_data else ~held
    digest = hashlib.sha256()
    for buffer in (store.ids, store.targets, store.bounds, store.margins, store.records):
        digest.update(buffer)
    train, held_out = (_subset(store, np.flatnonzero(selected), digest.copy()) for selected in (trained, held))
    prompt_format = recipe.prompt_format if PLAIN_PROMPTS in store.seen else trained_with.get("prompt_format")
    prompting = {"prompt_format": prompt_format, "template_kwargs": own_kwargs}
    train = replace(train, prompting={name: value for name, value in prompting.items() if value})
    starts = [end - ends[len(args.data) - 1] for end in ends[len(args.data) - 1 :]]
    held_out = replace(held_out, _starts=tuple(zip(names_of(args.eval_data), starts)))

    median, most, longest = np.percentile(_lengths(store), [50, 95, 100]).astype(int)
    if trains:
        say(f"{len(train):,} to train on and {len(held_out):,} held out, {len(store.ids):,} tokens in all")
    say(f"Tokens a row: median {median}, 95% within {most}, longest {longest}, limit {max_length}")
    if args.dry_run:
        for index in range(min(3, len(train))):
            _show(tokenizer, index + 1, train[index])
        if additions.show_observation:
            launch.on_rank_zero(additions.show_observation, train)
        raise SystemExit(0)
    return train, held_out


def _lengths(store: Store) -> np.ndarray:
    sizes = np.diff(store.bounds).reshape(-1, store.answers + 1)
    return sizes[:, 0] + sizes[:, 1:].max(axis=1, initial=0)


def _not_in_eval_data(store: Store, keys: np.ndarray, held: np.ndarray, observes: bool) -> np.ndarray:
    """Which rows to train on. They are compared by prompt, unless most share theirs: then with their answers."""
    seen = ~held & np.isin(keys[:, 1], keys[held, 1])
    if seen.sum() > (~held).sum() / 2:
        spans = itertools.pairwise(store.bounds[:: store.answers + 1])
        whole = np.array([zlib.crc32(store.ids[start:end]) for start, end in spans])
        seen &= np.isin(whole, whole[held])
    if (seen | held).all():
        if observes:  # the rows say nothing, and the environment draws each task
            return ~held
        raise UserError("every row of --data is also in --eval-data, which is never trained on: give other rows")
    if seen.any():
        warn(f"{seen.sum():,} rows of --data are not trained on, since --eval-data has them too")
    return ~held & ~seen


def _hold_out(keys: np.ndarray, fraction: float) -> np.ndarray:
    """Which rows to hold out. Chats that open alike stay together, unless most do, as after a few-shot preamble."""
    wanted = max(1, min(round(fraction * len(keys)), _MAX_HELD_OUT, len(keys) - 1))
    by_opening, by_prompt = (_whole_groups(keys[:, column], keys[:, 2], wanted) for column in (0, 1))
    too_many = by_opening.sum() > max(wanted, len(keys) // 4) and by_prompt.any()
    return by_opening if by_opening.any() and not too_many else by_prompt


def _whole_groups(groups: np.ndarray, prompts: np.ndarray, wanted: int) -> np.ndarray:
    # Hash order is a seeded shuffle that ignores row order, so each script holds out much the same prompts.
    values, counts = np.unique(groups, return_counts=True)
    chosen, room = [], max(wanted, min(counts.min(), _MAX_HELD_OUT))
    for value, count in zip(values, counts):
        if count <= room and count < len(groups):
            chosen.append(value)
            room -= count
        if not room:
            break
    held = np.isin(groups, chosen)
    # Cutting can make two prompts the same. Such a row goes back to training, and its group follows.
    while (leaked := held & (np.isin(prompts, prompts[~held]) | np.isin(groups, groups[~held]))).any():
        held &= ~leaked
    return held


def _subset(store: Store, rows: np.ndarray, digest: Any) -> Dataset:
    digest.update(rows.data)
    return Dataset(store, rows, np.array(store.margins, np.float32)[rows], digest.hexdigest())


def _show(tokenizer: Any, number: int, example: Example) -> None:
    def text(ids: np.ndarray) -> str:
        return tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)

    say(f"\n--- row {number}, prompt: {len(example.prompt)} tokens\n{text(example.prompt)}")
    labels = ("chosen", "rejected") if len(example.continuations) == 2 else ("continuation",)
    for label, ids, mask in zip(labels, example.continuations, example.targets or ()):
        runs = np.split(ids, np.flatnonzero(np.diff(mask)) + 1)  # targets and the rest take turns
        marked = "".join(text(run) if index % 2 == mask[0] else f"⟦{text(run)}⟧" for index, run in enumerate(runs))
        say(f"--- {label}: {len(ids)} tokens, {mask.sum()} of them ⟦targets⟧\n{marked}")
