"""Sources to training and held-out examples: the flags, mixing, compact storage, the split and the summary.

Every rank runs this by itself and gets the same result.
"""

import hashlib
import itertools
import json
import os
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tqdm import tqdm

from common import Example
from plumbing.chat import Encoded, Style, encode, find_style
from plumbing.console import UserError, say, warn
from plumbing.files import Rows, plain_name, read_rows
from plumbing.layouts import Content, Unusable, column_names, find_layout, narrow, with_system

_MAX_HELD_OUT = 500  # rows: enough to follow a run, and quick to evaluate
_BATCH_ROWS, _BATCH_CHARACTERS = 256, 1_000_000  # the tokenizer needs hundreds of bytes a character as it works


@dataclass(frozen=True)
class DataArgs:
    """The data, and how it becomes tokens."""

    data: tuple[str, ...]
    """Files, folders saved by `datasets`, or hub data sets as NAME[:CONFIG[:SPLIT]]. SOURCE@0.25 takes a quarter."""
    eval_data: tuple[str, ...] = ()
    """Held-out sources, written like --data. A data set's default split is `test` here and `train` there."""
    eval_fraction: float = 0.05
    """Without --eval-data, the share of --data to hold out, by prompt, up to 500 rows. 0 holds out none."""
    columns: tuple[str, ...] = ()
    """Other column names, as NAME=YOUR_COLUMN: for example question=query answer=reply."""
    chat_template: str | None = None
    """A jinja file, or a model whose template to borrow. By default the model's own, or else Human/Assistant."""
    dry_run: bool = False
    """Print the first rows as the model will see them, and train nothing."""
    split_seed: int | None = None
    """Decides the held-out share, and the rows of SOURCE@0.25, so that --seed can vary alone. None is --seed."""
    system_prompt: str | None = None
    """For chats that have none."""


@dataclass(frozen=True)
class _Store:
    """All rows end to end in growing buffers: five bytes a token, and no Python object for each row."""

    answers: int  # continuations in each row
    ids: array = field(default_factory=lambda: array("i"))
    targets: bytearray = field(default_factory=bytearray)
    bounds: array = field(default_factory=lambda: array("q", [0]))  # of each prompt and continuation in `ids`
    margins: array = field(default_factory=lambda: array("f"))
    keys: array = field(default_factory=lambda: array("q"))  # three a row, see `_keys`
    records: bytearray = field(default_factory=bytearray)  # JSON
    record_bounds: array = field(default_factory=lambda: array("q", [0]))
    columns: dict[str, None] = field(default_factory=dict)  # of all records


@dataclass(frozen=True, eq=False)
class Dataset:
    _store: _Store = field(repr=False)
    _rows: np.ndarray
    margins: np.ndarray  # float32 [rows]
    fingerprint: str  # changes with anything that training reads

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

    def record(self, index: int | np.integer) -> dict[str, Any]:
        """A prompt's text or messages, with the rest of its source row. A column that the row lacks is None."""
        start, end = self._store.record_bounds[self._rows[index] : self._rows[index] + 2]
        return self._store.columns | json.loads(self._store.records[start:end])


def load_demonstrations(
    args: DataArgs, tokenizer: Any, max_length: int, seed: int, last_turn_only: bool = False
) -> tuple[Dataset, Dataset]:
    """Training and held-out examples with one continuation, whose targets are the assistant's turns."""
    return _load(args, tokenizer, max_length, seed, answers=1, every_turn=not last_turn_only)


def load_pairs(args: DataArgs, tokenizer: Any, max_length: int, seed: int) -> tuple[Dataset, Dataset]:
    """Training and held-out examples whose continuations are (chosen, rejected)."""
    return _load(args, tokenizer, max_length, seed, answers=2, every_turn=False)


def load_prompts(args: DataArgs, tokenizer: Any, max_length: int, seed: int) -> tuple[Dataset, Dataset]:
    """Training and held-out prompts, ready to sample from."""
    return _load(args, tokenizer, max_length, seed, answers=0, every_turn=False)


def load_all_prompts(args: DataArgs, tokenizer: Any, max_length: int, seed: int) -> Dataset:
    """Every prompt of --data, in its order."""
    whole = replace(args, eval_data=(), eval_fraction=0)
    return _load(whole, tokenizer, max_length, seed, answers=0, every_turn=False, trains=False)[0]


def longer_wins(pairs: Dataset) -> float:
    """The accuracy of picking the answer with more tokens, after cutting. A tie counts as half."""
    lengths = np.array([[len(answer) for answer in pairs[row].continuations] for row in range(len(pairs))])
    return float(np.mean(np.sign(lengths[:, 0] - lengths[:, 1]) + 1) / 2)


def _load(
    args: DataArgs, tokenizer: Any, max_length: int, seed: int, answers: int, every_turn: bool, trains: bool = True
) -> tuple[Dataset, Dataset]:
    seed = seed if args.split_seed is None else args.split_seed
    if not args.data:
        raise UserError("--data needs at least one file or data set")
    if not 0 <= args.eval_fraction < 1:
        raise UserError(f"--eval-fraction is {args.eval_fraction}; it must be at least 0 and below 1")
    style, store, names = find_style(tokenizer), _Store(answers), column_names(args.columns)
    # Opening every source first reports a mistake in the last one before the first is tokenised.
    sources = [(source, "train") for source in args.data] + [(source, "test") for source in args.eval_data]
    opened = [_open(source, split, names, answers, seed) for source, split in sources]
    if args.system_prompt:
        opened = [(title, rows, _with_system(read, args.system_prompt)) for title, rows, read in opened]
    counts = [_add_source(store, style, *source, names, max_length, every_turn, seed) for source in opened]

    keys = np.frombuffer(store.keys, np.int64).reshape(-1, 3)
    held = np.arange(len(keys)) >= sum(counts[: len(args.data)])
    if args.eval_data:
        if shared := np.isin(keys[held, 1], keys[~held, 1]).sum():
            warn(f"{shared:,} rows of --eval-data have a prompt that is also in --data")
    elif args.eval_fraction > 0:
        held = _hold_out(keys, args.eval_fraction)
        if not held.any():
            warn("nothing is held out, since the rows share one prompt; give --eval-data to evaluate")
    train, held_out = _subset(store, ~held), _subset(store, held)

    sizes = np.diff(store.bounds).reshape(-1, answers + 1)
    lengths = sizes[:, 0] + sizes[:, 1:].max(axis=1, initial=0)
    median, most, longest = np.percentile(lengths, [50, 95, 100]).astype(int)
    if trains:
        say(f"{len(train):,} to train on and {len(held_out):,} held out, {len(store.ids):,} tokens in all")
    say(f"Tokens a row: median {median}, 95% within {most}, longest {longest}, limit {max_length}")
    if args.dry_run:
        for index in range(min(3, len(train))):
            _show(tokenizer, index + 1, train[index])
        raise SystemExit(0)
    return train, held_out


def _open(source: str, split: str, names: dict[str, str], answers: int, seed: int) -> tuple[str, Rows, Any]:
    """A source's title, its rows or the wanted fraction of them, and the reader for its layout."""
    match = None if os.path.exists(source) else re.fullmatch(r"(.+)@(-?\d*\.?\d+)", source)
    path, fraction = (match[1], float(match[2])) if match else (source, 1.0)
    if not 0 < fraction <= 1:
        raise UserError(f"{source}: the fraction after @ must be above 0 and at most 1")
    path = os.path.expanduser(path)
    rows = read_rows(path, names, split)
    where, first = next(rows)
    layout, read = find_layout(where, first, names, answers)
    rows = itertools.chain([(where, first)], rows)
    if fraction < 1:
        total = sum(1 for _ in rows)
        wanted = np.random.default_rng(abs(seed)).permutation(total) < max(1, round(fraction * total))
        rows = itertools.compress(read_rows(path, names, split), wanted)
    return f"{source}: {layout}", rows, read


def _with_system(read: Any, system: str) -> Any:
    return lambda row: [with_system(content, system) for content in read(row)]


@dataclass(frozen=True)
class _Tally:
    """How often each thing happened to a source's rows, and where first."""

    counts: Counter[str] = field(default_factory=Counter)
    places: dict[str, str] = field(default_factory=dict)

    def add(self, event: str, where: str) -> None:
        self.counts[event] += 1
        self.places.setdefault(event, where)


def _batches(rows: Rows, read: Any, answers: int, tally: _Tally) -> Iterator[list[tuple[str, dict, Content]]]:
    batch, size = [], 0
    for where, row in tqdm(
        rows, unit=" rows", delay=5, leave=False, disable=os.environ.get("RANK", "0") != "0" or None
    ):
        tally.add("read", where)
        try:
            contents = read(row)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if not contents:
            tally.add("dropped: the tree has no usable replies", where)
        for content in contents:
            try:
                batch.append((where, row, narrow(content, answers)))
            except Unusable as reason:
                tally.add(f"dropped: {reason}", where)
            size += len(str(row if answers == 0 else content))
            if batch and (len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS):
                yield batch
                batch, size = [], 0
    yield batch


def _add_source(
    store: _Store,
    style: Style,
    title: str,
    rows: Rows,
    read: Any,
    names: dict[str, str],
    max_length: int,
    every_turn: bool,
    seed: int,
) -> int:
    """Tokenise a source into the store, say what became of its rows, and return how many examples it gave."""
    tally, before = _Tally(), len(store.margins)
    for batch in _batches(rows, read, store.answers, tally):
        results = encode(style, [content for _, _, content in batch], max_length, every_turn)
        for (where, row, content), encoded in zip(batch, results):
            if isinstance(encoded, Unusable):
                tally.add(f"dropped: {encoded}", where)
                continue
            for note in (*content.notes, *encoded.notes):
                tally.add(note, where)
            _append(store, content, encoded, seed)
            if store.answers == 0:
                _append_record(store, row, names, encoded.prompt)
    kept, read_count = len(store.margins) - before, tally.counts.pop("read")
    events = [f"{count:,} {event} (first at {tally.places[event]})" for event, count in tally.counts.most_common()]
    if not kept:
        raise UserError(f"{title}: no rows are left of {read_count:,}: {'; '.join(events)}")
    say(f"{title}: {read_count:,} rows read, {kept:,} {('prompts', 'demonstrations', 'pairs')[store.answers]} kept")
    for event in events:
        warn(event)
    return kept


def _append(store: _Store, content: Content, encoded: Encoded, seed: int) -> None:
    example = encoded.example
    for ids in (example.prompt, *example.continuations):
        store.ids.frombytes(ids.tobytes())
        store.bounds.append(len(store.ids))
    store.targets.extend(bytes(len(example.prompt)) + b"".join(mask.tobytes() for mask in example.targets or ()))
    store.margins.append(content.margin)
    store.keys.extend(_keys(content, example, seed))


def _append_record(store: _Store, row: dict, names: dict[str, str], prompt: Any) -> None:
    ours = {names[plain]: value for column, value in row.items() if (plain := plain_name(column)) in names}
    mapped = {name for plain, name in names.items() if plain != plain_name(name)}
    record = row | {name: value for name, value in ours.items() if name in mapped} | {"prompt": prompt}
    store.columns.update(dict.fromkeys(record))
    store.records.extend(json.dumps(record, default=str).encode())
    store.record_bounds.append(len(store.records))


def _keys(content: Content, example: Example, seed: int) -> list[int]:
    """Seeded hashes of three things that rows can share: the opening question, the whole prompt, and its tokens."""
    if isinstance(content.prompt, str):
        opening = whole = content.prompt.strip() or content.answers[0]
    else:
        opening = next(turn["content"].strip() for turn in content.prompt if turn["role"] == "user")
        whole = "\n".join(turn["content"].strip() for turn in content.prompt)
    tokens = example.prompt.tobytes().hex() if content.prompt else whole
    digests = (hashlib.blake2b(f"{seed} {text}".encode(), digest_size=8).digest() for text in (opening, whole, tokens))
    return [int.from_bytes(digest, signed=True) for digest in digests]


def _hold_out(keys: np.ndarray, fraction: float) -> np.ndarray:
    """Which rows to hold out. Chats that open alike stay together, unless most do, as after a few-shot preamble."""
    wanted = max(1, min(round(fraction * len(keys)), _MAX_HELD_OUT, len(keys) - 1))
    by_opening, by_prompt = (_whole_groups(keys[:, column], keys[:, 2], wanted) for column in (0, 1))
    too_many = by_opening.sum() > max(wanted, len(keys) // 4) and by_prompt.any()
    return by_opening if by_opening.any() and not too_many else by_prompt


def _whole_groups(groups: np.ndarray, prompts: np.ndarray, wanted: int) -> np.ndarray:
    # Hash order is a seeded shuffle that ignores row order, so each script holds out much the same prompts.
    values, counts = np.unique(groups, return_counts=True)
    chosen, room = [], max(wanted, counts.min())
    for value, count in zip(values, counts):
        if count <= room and count < len(groups):
            chosen.append(value)
            room -= count
    held = np.isin(groups, chosen)
    # Cutting can make two prompts the same. Such a row goes back to training, and its group follows.
    while (leaked := held & (np.isin(prompts, prompts[~held]) | np.isin(groups, groups[~held]))).any():
        held &= ~leaked
    return held


def _subset(store: _Store, selected: np.ndarray) -> Dataset:
    rows, digest = np.flatnonzero(selected), hashlib.sha256()
    for buffer in (store.ids, store.targets, store.bounds, store.margins, store.records, rows.data):
        digest.update(buffer)
    return Dataset(store, rows, np.array(store.margins, np.float32)[rows], digest.hexdigest())


def _show(tokenizer: Any, number: int, example: Example) -> None:
    def text(ids: np.ndarray) -> str:
        return tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)

    say(f"\n--- row {number}, prompt: {len(example.prompt)} tokens\n{text(example.prompt)}")
    labels = ("chosen", "rejected") if len(example.continuations) == 2 else ("continuation",)
    for label, ids, mask in zip(labels, example.continuations, example.targets or ()):
        runs = np.split(ids, np.flatnonzero(np.diff(mask)) + 1)  # targets and the rest take turns, targets first
        marked = "".join(text(run) if index % 2 else f"⟦{text(run)}⟧" for index, run in enumerate(runs))
        say(f"--- {label}: {len(ids)} tokens, {mask.sum()} of them ⟦targets⟧\n{marked}")
