"""One source to a store of tokens: --map, a fraction of its rows, what the flags add, and what became of each row."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch.distributed as dist
from tqdm import tqdm

from plumbing import launch
from plumbing.chat.encoding import Content, TooLong, encode
from plumbing.chat.messages import LeftOut, Unusable, is_blank, new_turn
from plumbing.chat.templates import Style
from plumbing.console import UserError, say, warn
from plumbing.data import formats, layouts, store
from plumbing.data.columns import KINDS, TEMPLATE_KWARGS, Columns, Layout, narrow, with_system
from plumbing.data.formats import Rows, plain_name
from plumbing.data.store import Store
from plumbing.launch import user_code

PLAIN_PROMPTS = "a plain prompt"  # in a store's `seen`, if a row needed a --prompt-format
_SHARE = 256  # rows that one rank takes at a time
_UNUSABLE, _LEFT_OUT = "dropped: ", "left out: "


@dataclass(frozen=True)
class Recipe:
    """With the tokenizer and a source's rows, all that decides its tokens."""

    answers: int
    every_turn: bool
    max_length: int
    chose_length: bool  # the user gave --max-length
    columns: tuple[str, ...]
    system_prompt: str | None
    template_kwargs: dict[str, Any]
    prompt_format: str | None  # None if nothing says
    observes: bool  # an environment adds to each prompt, which may then be empty, or the same in every row


def _mapped(path: str, rows: Rows, spec: str) -> tuple[Callable[[], Rows], str]:
    """The function runs once on each row, in order. Its results wait in a temporary file, and are what is hashed."""
    function, spool, digest = user_code.load("--map", spec), tempfile.TemporaryFile(), hashlib.sha256()  # noqa: SIM115
    sizes = []
    for where, row in rows:
        with user_code.blamed(f"--map {spec}", f"on {path}, {where}"):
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


class Source:
    """Making one reads as far as the first row, which decides the layout."""

    def __init__(self, name: str, split: str, map_spec: str | None, recipe: Recipe, style: Style, seed: int) -> None:
        match = None if os.path.exists(name) else re.fullmatch(r"(.+)@(-?\d*\.?\d+)", name)
        path, fraction = (match[1], float(match[2])) if match else (name, 1.0)
        if not 0 < fraction <= 1:
            raise UserError(f"{name}: the fraction after @ must be above 0 and at most 1")
        self._path, self._recipe, self._style = os.path.expanduser(path), recipe, style
        self._part = (fraction, abs(seed)) if fraction < 1 else None
        self.columns = columns = Columns(recipe.columns)
        self._rows, files = formats.open_rows(self._path, columns.known, split)
        self._hash = lambda: store.hash_files(files)
        if map_spec:
            self._rows, digest = _mapped(self._path, self._rows(), map_spec)
            self._hash = lambda: digest
        self.version, (where, first) = self._hash(), next(self._rows())  # a data set in memory has no version
        self.rows_taken = self.version, fraction
        self._key = self.version, "" if os.path.isfile(self._path) else name.partition(":")[2] or split, self._part
        with self._blamed(where):
            self._layout = Layout(columns.with_paths(first), columns, recipe.answers, style.arguments, recipe.observes)
        self._title = f"{name}: {self._layout.title}"

    @contextlib.contextmanager
    def _blamed(self, where: str) -> Iterator[None]:
        try:
            yield
        except (UserError, RecursionError) as error:  # a cell's text may spell a value of any depth
            raise UserError(f"{self._path}, {where}: {error}") from None

    def _as_flags_say(self, content: Content, seen: dict[str, None]) -> Content:
        recipe, prompt, answers = self._recipe, content.prompt, content.answers
        is_plain = isinstance(prompt, str) and not is_blank(prompt) and not content.is_whole
        if is_plain:
            seen[PLAIN_PROMPTS] = None
            if recipe.prompt_format is None:
                raise UserError(
                    "this prompt is plain text, and the model has a chat template. Add --prompt-format chat to send "
                    "it as a user's message, or --prompt-format raw to send it as it is"
                )
            if recipe.prompt_format == "chat":
                joined = layouts.join(prompt, list(answers))
                prompt, answers = joined.prompt, joined.answers
        if recipe.observes:  # there must be a text or a user's message to add the observation to
            prompt, answers = [] if is_blank(prompt) else prompt, ()
            if isinstance(prompt, list) and all(turn["role"] != "user" for turn in prompt):
                prompt = [*prompt, new_turn("user", "")]
        kwargs = recipe.template_kwargs | content.template_kwargs
        if isinstance(prompt, str) and (content.tools or kwargs.get("tools")):
            raise UserError("tools need a chat, and this is raw text: add --prompt-format chat")
        if isinstance(prompt, str) and is_plain and recipe.system_prompt:
            raise UserError("raw text has no place for --system-prompt: leave that out, or add --prompt-format chat")
        prompt = with_system(prompt, recipe.system_prompt) if recipe.system_prompt else prompt
        content = replace(content, prompt=prompt, answers=answers, template_kwargs=kwargs)
        return content if recipe.observes else narrow(content, recipe.answers)

    @contextlib.contextmanager
    def _counted(self, made: Store, where: str) -> Iterator[None]:
        try:
            yield
        except Unusable as reason:
            is_chosen = self._recipe.chose_length if isinstance(reason, TooLong) else isinstance(reason, LeftOut)
            fix = "; set --max-length to train on the rest" * (isinstance(reason, TooLong) and not is_chosen)
            made.count(f"{_LEFT_OUT if is_chosen else _UNUSABLE}{reason}{fix}", where)

    def _add(self, made: Store, where: str, row: dict[str, Any]) -> None:
        recipe, row, contents = self._recipe, self.columns.with_paths(row), []
        made.counts["read"] += 1
        made.seen |= dict.fromkeys(name for name in map(plain_name, row) if name in self.columns.mapped)
        with self._counted(made, where):
            if not (contents := self._layout.contents(row)):
                raise LeftOut("the tree has no ranked replies")
        for content in contents:
            with self._counted(made, where):
                content, notes = self._as_flags_say(content, made.seen), Counter[str]()
                examples = encode(self._style, content, recipe.max_length, recipe.every_turn, notes)
                arguments = self._style.arguments if isinstance(content.prompt, list) else set()
                unused = [name for name in content.template_kwargs if name not in arguments and name != "tools"]
                made.unread |= dict.fromkeys(f"{TEMPLATE_KWARGS}.{name}" for name in unused)
                task = json.dumps(row, default=str) if recipe.observes else ""  # which an environment may go by
                texts = [text + task for text in _openings(content)]
                for example in examples:
                    made.add(example, content.margin, texts, None if recipe.answers else self._record(row, content))
                made.counts["kept"] += 1
                for note, times in (+notes).items():
                    made.count(note, where, times)

    def _record(self, row: dict[str, Any], content: Content) -> dict[str, Any]:
        """What rewards and environments are given: the row, the names that --columns gives, and the prompt."""
        names, mapped = self.columns.names, {x for plain, x in self.columns.mapped.items() if plain != plain_name(x)}
        ours = {name: value for column, value in row.items() if (name := names.get(plain_name(column))) in mapped}
        kwargs = {TEMPLATE_KWARGS: content.template_kwargs} if content.template_kwargs else {}
        return row | ours | {"prompt": content.prompt} | kwargs

    def _tokenise(self, shared: bool) -> Store:
        """If `shared`, the ranks take rows in turn, and each ends with all."""
        wanted: Any = itertools.repeat(True)
        if self._part:
            (fraction, seed), total = self._part, sum(1 for _ in self._rows())
            wanted = np.random.default_rng(seed).permutation(total) < max(1, round(fraction * total))
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if shared else (0, 1)
        bar = functools.partial(tqdm, unit=" rows", delay=5, leave=False, disable=rank > 0 or None)
        whole, rows, count = Store(), iter(bar(itertools.compress(self._rows(), wanted))), _SHARE * ranks
        while count == _SHARE * ranks:
            mine, count = Store(), 0
            with launch.together() if shared else contextlib.nullcontext():
                for count, (where, row) in enumerate(itertools.islice(rows, _SHARE * ranks), 1):
                    if (count - 1) // _SHARE == rank:
                        with self._blamed(where):
                            self._add(mine, where, row)
            mine.unread |= self._layout.unread
            for part in launch.gather(mine) if shared else [mine]:
                whole.extend(part)
        return whole

    def load(self, shared: bool) -> Store:
        """From the cache, or else made and put there. It says what became of the rows."""
        if shared and len(set(launch.gather((self.version, self._part, repr(self._recipe))))) > 1:
            raise UserError(f"{self._title}: the ranks have different data, or read it differently: give all the same")
        settings = self._style.stops, self._recipe, self._layout.title, self._key
        path = store.cache_path(self._style.tokenizer, *settings) if self.version else None
        cached = store.load(path) if path else None
        is_cached = all(launch.gather(cached is not None)) if shared else cached is not None
        made = cached if cached is not None and is_cached else self._tokenise(shared)
        # One process on each machine writes, unless the rows changed as they were read.
        if path and cached is None and os.environ.get("LOCAL_RANK", "0") == "0" and self._hash() == self.version:
            store.save(path, made)

        read, kept = made.counts.pop("read"), made.counts.pop("kept", 0)
        events = {
            event: f"{count:,} {event} (first at {made.places[event]})" for event, count in made.counts.most_common()
        }
        unusable = sum(count for event, count in made.counts.items() if event.startswith(_UNUSABLE))
        left_out = sum(count for event, count in made.counts.items() if event.startswith(_LEFT_OUT))
        if not kept or 10 * unusable > kept + unusable + left_out:
            what = "over a tenth of it is unusable" if kept else f"no rows are left of {read:,}"
            causes = [line for event, line in events.items() if event.startswith((_UNUSABLE, _LEFT_OUT))]
            raise UserError(f"{self._title}: {what}: {'; '.join(causes[:3])}. Mend those rows, or skip them by --map")
        unread = f"; not read: {', '.join(made.unread)[:400]}" * bool(made.unread and not self._recipe.observes)
        cache = ", from the cache" * is_cached
        say(f"{self._title}: {read:,} rows read, {kept:,} {KINDS[self._recipe.answers]} kept{cache}{unread}")
        for event, line in events.items():
            (warn if "dropped" in event else say)(line)
        return made


def _openings(content: Content) -> tuple[str, str]:
    """Two things that rows can share: the opening question, and the whole prompt."""
    if isinstance(content.prompt, str):
        return (content.prompt.strip() or content.answers[0],) * 2
    opening = next(turn["content"].strip() for turn in content.prompt if turn["role"] == "user")
    return opening, "\n".join(turn["content"].strip() for turn in content.prompt)
