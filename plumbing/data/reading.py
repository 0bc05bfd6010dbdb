"""One source to a store of tokens: --map and dotted columns, a fraction of the rows, sharing the work, the cache."""

import contextlib
import functools
import hashlib
import itertools
import json
import operator
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch.distributed as dist
from tqdm import tqdm

from plumbing import chat, launch
from plumbing.chat import messages, templates
from plumbing.chat.content import Content
from plumbing.chat.messages import Unusable
from plumbing.chat.tokenising import Cutter
from plumbing.console import UserError, say, warn
from plumbing.data import formats, layouts, token_cache, unused_fields
from plumbing.data.formats import Rows, plain_name
from plumbing.data.store import PLAIN_PROMPTS, TEMPLATE_KWARGS, Store
from plumbing.launch import user_code

_LARGE_FILE = 2**24  # bytes
_BATCH_ROWS, _BATCH_CHARACTERS = 256, 1_000_000  # the tokenizer needs hundreds of bytes a character as it works


@dataclass(frozen=True)
class Recipe:
    """With the tokenizer and a source's rows, all that decides its tokens."""

    answers: int
    every_turn: bool
    max_length: int
    seed: int
    columns: tuple[str, ...]
    system_prompt: str | None
    template_kwargs: dict[str, Any]
    calls_tools: bool = False
    observes: bool = False  # an environment adds to each prompt, which may then be empty, or the same in every row
    prompt_format: str | None = "raw"  # None if nothing says

    @functools.cached_property
    def names(self) -> dict[str, str]:
        return layouts.column_names(self.columns)

    @functools.cached_property
    def mapped(self) -> set[str]:
        """The columns that --columns names."""
        return {theirs for theirs, name in self.names.items() if theirs != plain_name(name)}


@dataclass(frozen=True)
class Source:
    title: str
    rows: Callable[[], Rows] = field(repr=False)  # each call starts again
    version: str  # a hash of the rows' content; empty where there is none to be had
    is_unchanged: Callable[[], bool]
    fraction: float
    read: Callable[[dict], list[Content]]


def _follow(row: dict, path: str) -> Any:
    """A dotted path, through objects, lists and cells of JSON. None where it leads nowhere."""
    value: Any = row
    for step in path.split("."):
        if isinstance(value, str) and re.match(r"""\[('[^']*'|"[^"]*")\s+['"]""", value):
            raise UserError(f"--columns {path} meets Python's printout of an array; save the data as JSONL or Parquet")
        value = messages.parsed(value)
        if isinstance(value, list) and len(value) == 1 and not re.fullmatch(r"-?\d+", step):
            value = value[0]
        if isinstance(value, list) and value:
            if not re.fullmatch(r"-?\d+", step):
                raise UserError(f"--columns {path} meets a list of {len(value)}; number one, from 0, or use --map")
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        else:
            inside = value.items() if isinstance(value, dict) else ()
            value = next((part for name, part in inside if plain_name(str(name)) == plain_name(step)), None)
    return value


def _with_paths(rows: Rows, paths: list[str]) -> Rows:
    for where, row in rows:
        try:
            found = {path: _follow(row, path) for path in paths if path not in row}
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        yield where, row | {path: value for path, value in found.items() if value is not None}


def _mapped(path: str, rows: Rows, spec: str) -> tuple[Callable[[], Rows], str]:
    """The function runs once on each row, in order. Its results wait in a temporary file, and are what is hashed."""
    function, spool, digest = user_code.load("--map", spec), tempfile.TemporaryFile(), hashlib.sha256()  # noqa: SIM115
    sizes = []
    for where, row in rows:
        with user_code.in_the_users_folder(), user_code.blamed(f"--map {spec}", f"on {where}"):
            result = function(row)
            results = [] if result is None else [result] if isinstance(result, Mapping) else result
            results = list(results) if isinstance(results, list | tuple | Iterator) else [results]
            if not all(isinstance(each, Mapping) and all(isinstance(key, str) for key in each) for each in results):
                raise UserError(f"returned {str(result)[:60]!r}; it must return a row, a list of rows, or None")
            blob = pickle.dumps([(where, dict(each)) for each in results])
        spool.write(blob)
        digest.update(blob)
        sizes.append(len(results))
    say(f"{path}: --map made {sum(sizes):,} rows of {len(sizes):,}, and nothing of {sizes.count(0):,}")
    if not any(sizes):
        raise UserError(f"{path}: --map {spec} left no rows; see that it returns them")

    def again() -> Rows:
        spool.seek(0)
        return (row for _ in sizes for row in pickle.load(spool))

    return again, digest.hexdigest()


def open_source(source: str, split: str, recipe: Recipe, map_spec: str | None) -> Source:
    """Reads as far as the first row, which decides the layout."""
    match = None if os.path.exists(source) else re.fullmatch(r"(.+)@(-?\d*\.?\d+)", source)
    path, fraction = (match[1], float(match[2])) if match else (source, 1.0)
    if not 0 < fraction <= 1:
        raise UserError(f"{source}: the fraction after @ must be above 0 and at most 1")
    path = os.path.expanduser(path)
    dotted = [item.partition("=")[2] for item in recipe.columns if "." in item.partition("=")[2]]
    known = {*recipe.names, *(plain_name(each.partition(".")[0]) for each in dotted)}
    own = token_cache.hash_files([path]) if os.path.isfile(path) else None
    is_large = own and os.path.getsize(path) > _LARGE_FILE
    encoding_of = functools.partial(token_cache.remembered, f"encoding {own}") if is_large else operator.call
    rows, stored_in = formats.open_rows(path, known, split, encoding_of)
    version = own or token_cache.hash_files(stored_in)

    def is_unchanged() -> bool:
        return bool(map_spec) or token_cache.hash_files(stored_in) == version

    plain, hashed = _mapped(path, rows(), map_spec) if map_spec else (rows, version and f"{split} {version}")
    again = (lambda: _with_paths(plain(), dotted)) if dotted else plain
    layout, read = layouts.find_layout(*next(again()), recipe.names, recipe.answers, recipe.observes)
    return Source(f"{source}: {layout}", again, hashed, is_unchanged, fraction, read)


def _batches(source: Source, seed: int) -> Iterator[list[tuple[str, dict]]]:
    rows, batch, size = source.rows, [], 0
    wanted: Any = itertools.repeat(True)
    if source.fraction < 1:
        total = sum(1 for _ in rows())
        wanted = np.random.default_rng(abs(seed)).permutation(total) < max(1, round(source.fraction * total))
    quiet = os.environ.get("RANK", "0") != "0" or None
    for where, row in tqdm(itertools.compress(rows(), wanted), unit=" rows", delay=5, leave=False, disable=quiet):
        batch.append((where, row))
        size += formats.size(row, where)
        if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _record(row: dict, names: dict[str, str], content: Content, prompt: Any) -> dict[str, Any]:
    ours = {names[plain]: value for column, value in row.items() if (plain := plain_name(column)) in names}
    mapped = {name for plain, name in names.items() if plain != plain_name(name)}
    record = row | {name: value for name, value in ours.items() if name in mapped} | {"prompt": prompt}
    return record | ({TEMPLATE_KWARGS: content.template_kwargs} if content.template_kwargs else {})


def _as_flags_say(content: Content, recipe: Recipe, store: Store) -> Content:
    if layouts.has_plain_prompt(content):
        store.seen[PLAIN_PROMPTS] = None
        content = layouts.in_format(content, recipe.prompt_format)
    content = layouts.ready_to_observe(content) if recipe.observes else content
    if recipe.calls_tools and isinstance(content.prompt, str):
        raise UserError("tools need a chat, and this is raw text: add --prompt-format chat")
    if recipe.system_prompt or recipe.template_kwargs:
        return layouts.with_defaults(content, recipe.system_prompt, recipe.template_kwargs)
    return content


def _encode(
    batch: list[tuple[str, dict]], source: Source, recipe: Recipe, style: templates.Style, cutter: Cutter
) -> Store:
    store, usable = Store(recipe.answers), []
    for where, row in batch:
        store.count("read", where)
        store.seen.update(dict.fromkeys(recipe.mapped.intersection(map(plain_name, row)) if recipe.mapped else ()))
        try:
            contents = [_as_flags_say(content, recipe, store) for content in source.read(row)]
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        except Unusable as reason:
            store.count(f"dropped: {reason}", where)
            continue
        if not contents:
            store.count("dropped: the tree has no usable replies", where)
        for content in contents:
            for note in content.notes:
                store.count(note, where)
            try:
                usable.append((where, row, content if recipe.observes else layouts.narrow(content, recipe.answers)))
            except Unusable as reason:
                store.count(f"dropped: {reason}", where)
    for start in range(0, len(usable), _BATCH_ROWS):  # a tree is many contents
        part = usable[start : start + _BATCH_ROWS]
        results = chat.encode(style, [content for _, _, content in part], recipe.max_length, recipe.every_turn, cutter)
        for (where, row, content), encoded in zip(part, results):
            if isinstance(encoded, Unusable):
                store.count(f"dropped: {encoded}", where)
                continue
            for note in encoded.notes:
                store.count(note, where)
            for example in (*encoded.earlier, encoded.example):
                store.add(content, example, recipe.seed, json.dumps(row, default=str) if recipe.observes else "")
            if recipe.answers == 0:
                store.add_record(_record(row, recipe.names, content, encoded.prompt))
    return store


def _tokenise(source: Source, recipe: Recipe, style: templates.Style, shared: bool) -> Store:
    """If `shared`, the ranks take batches in turn, and each ends with all."""
    store, cutter, batches = Store(recipe.answers), Cutter(style, by_words=True), _batches(source, recipe.seed)
    style = templates.for_many(style)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if shared else (0, 1)
    while True:
        with launch.together() if shared else contextlib.nullcontext():
            turn = list(itertools.islice(batches, ranks))
            mine = [_encode(batch, source, recipe, style, cutter) for batch in turn[rank : rank + 1]]
        for part in itertools.chain(*launch.gather(mine)) if shared else mine:
            store.extend(part)
        if len(turn) < ranks:
            return store


def load(source: Source, recipe: Recipe, style: templates.Style, shared: bool) -> Store:
    """From the cache, or else made and put there. It says what became of the rows."""
    version = source.version
    key = token_cache.key(style.tokenizer, style.stops, recipe, source.title, version)
    if shared and len(set(launch.gather((version, repr(recipe), source.fraction)))) > 1:
        raise UserError(
            f"{source.title}: the ranks have different data, or read it differently: give them all the same"
        )
    store = token_cache.load(key, recipe.answers) if version else None
    is_cached = all(launch.gather(store is not None)) if shared else store is not None
    if store is None or not is_cached:
        had, store = store is not None, _tokenise(source, recipe, style, shared)
        # One process on each machine writes, unless the rows changed as they were read.
        if version and not had and os.environ.get("LOCAL_RANK", "0") == "0" and source.is_unchanged():
            token_cache.save(key, store)

    read_count = store.counts.pop("read")
    found = [each for each in store.counts.most_common() if unused_fields.is_worth_saying(*each, read_count)]
    events = [f"{count:,} {event} (first at {store.places[event]})" for event, count in found]
    if not len(store):
        raise UserError(f"{source.title}: no rows are left of {read_count:,}: {'; '.join(events)}")
    kind = ("prompts", "demonstrations", "pairs")[recipe.answers]
    say(f"{source.title}: {read_count:,} rows read, {len(store):,} {kind} kept" + ", from the cache" * is_cached)
    for event in events:
        warn(event)
    return store
