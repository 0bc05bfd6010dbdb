"""Turns one source into a store of tokens. It applies the flags to each row, and reports what became of the rows."""

import contextlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch.distributed as dist
from tqdm import tqdm

from plumbing import launch
from plumbing.chat.encoding import Content, TooLong, encode
from plumbing.chat.messages import LeftOut, Unusable, is_blank, new_turn
from plumbing.chat.templates import ChatFormat, TemplateOptions
from plumbing.console import UserError, say, warn
from plumbing.data import ambiguity, formats, layouts, store
from plumbing.data.columns import TEMPLATE_KWARGS, Columns
from plumbing.data.formats import plain_name
from plumbing.data.mapping import MappedRows
from plumbing.data.row_reader import KINDS, RowReader, narrow, with_system
from plumbing.data.rows import DataRow, PlacedRows
from plumbing.data.store import PromptTexts, Store, Summary

PromptFormat = Literal["chat", "raw"]
RepeatedPrompt = Literal["remove", "keep"]

_ROWS_AT_A_TIME = 256  # on each rank
_DROPPED = "dropped: "  # before the reason why a row is unusable
_LEFT_OUT = "left out: "  # before the reason why the user's own labels or flags exclude a row


@dataclass(frozen=True)
class Recipe:
    """With the tokenizer and a source's rows, this is all that decides the source's tokens."""

    answers: int  # that the script takes from a row
    every_turn: bool  # all of a chat's assistant turns are targets, and not only the last
    max_length: int
    chose_length: bool  # the user gave --max-length
    columns: tuple[str, ...]
    system_prompt: str | None
    template_kwargs: TemplateOptions
    prompt_format: PromptFormat | None  # for a prompt that is plain text. None means that nothing says.
    rendered_format: PromptFormat | None  # likewise, for a user's message that a template has already rendered
    repeated_prompt: RepeatedPrompt | None
    observes: bool  # an environment adds to each prompt, which may then be empty, or the same in every row


class _Subsample(NamedTuple):
    fraction: float
    seed: int


def _path_and_fraction(name: str) -> tuple[str, float]:
    """Read SOURCE@0.25, unless a file has that very name."""
    match = re.fullmatch(r"(.+)@(-?\d*\.?\d+)", name)
    if match is None or os.path.exists(name):
        return name, 1.0
    fraction = float(match[2])
    if not 0 < fraction <= 1:
        raise UserError(f"{name}: the fraction after @ must be above 0 and at most 1")
    return match[1], fraction


class Source:
    """This is one item of --data or --eval-data. Making it reads as far as the first row, which decides the layout."""

    def __init__(
        self, name: str, split: str, map_spec: str | None, recipe: Recipe, chat_format: ChatFormat, seed: int
    ) -> None:
        path, self.fraction = _path_and_fraction(name)
        self._path = os.path.expanduser(path)
        self._recipe = recipe
        self._chat_format = chat_format
        self._subsample = _Subsample(self.fraction, abs(seed)) if self.fraction < 1 else None
        # The splits of one data set may share their files, so the split is part of the cache's key.
        self._split = "" if os.path.isfile(self._path) else name.partition(":")[2] or split
        self._columns = Columns(recipe.columns)

        self._rows, self._files = formats.open_rows(self._path, self._columns.known, split)
        self._mapped = MappedRows(self._path, self._rows(), map_spec) if map_spec else None
        if self._mapped:
            self._rows = self._mapped.rows
        self.version = self._hash()  # it is empty for a data set that is only in memory
        where, first_row = next(self._rows())
        with self._blamed(where):
            first_row = self._columns.with_paths(first_row)
            self._reader = RowReader(first_row, self._columns, recipe.answers, chat_format.arguments, recipe.observes)
        self._title = f"{name}: {self._reader.title}"

    def _hash(self) -> str:
        return self._mapped.hash if self._mapped else store.hash_files(self._files)

    @contextlib.contextmanager
    def _blamed(self, where: str) -> Iterator[None]:
        """Put the file and the row's place before any error."""
        try:
            yield
        except (UserError, RecursionError) as error:  # a cell's text may spell a value of any depth
            raise UserError(f"{self._path}, {where}: {error}") from None

    def load(self, shared: bool) -> Store:
        """Take the tokens from the cache, or else make them and put them there. With `shared`, all ranks take part."""
        if shared and len(set(launch.gather((self.version, self._subsample, repr(self._recipe))))) > 1:
            raise UserError(f"{self._title}: the ranks have different data, or read it differently: give all the same")
        rows_taken = (self.version, self._split, self._subsample)
        settings = (self._chat_format.stops, self._recipe, self._reader.title, *rows_taken)
        path = store.cache_path(self._chat_format.tokenizer, *settings) if self.version else None
        cached = store.load(path) if path else None
        is_cached = cached is not None
        if shared:
            is_cached = all(launch.gather(is_cached))
        tokens = cached if cached is not None and is_cached else self._tokenise(shared)
        # One process on each machine writes, unless the rows changed as they were read.
        if path and cached is None and os.environ.get("LOCAL_RANK", "0") == "0" and self._hash() == self.version:
            store.save(path, tokens)
        self._refuse_if_misread(tokens.summary)
        self._report(tokens.summary, is_cached)
        return tokens

    def _wanted_rows(self) -> PlacedRows:
        if self._subsample is None:
            return self._rows()
        total = sum(1 for _ in self._rows())
        count = max(1, round(self._subsample.fraction * total))
        is_wanted = np.random.default_rng(self._subsample.seed).permutation(total) < count
        return itertools.compress(self._rows(), is_wanted)

    def _tokenise(self, shared: bool) -> Store:
        """Read the rows in a stream. With `shared`, the ranks take them in turn, and each rank ends with them all."""
        rank = dist.get_rank() if shared else 0
        round_size = _ROWS_AT_A_TIME * (dist.get_world_size() if shared else 1)
        hide_bar = True if rank > 0 else None  # None hides it unless there is a terminal
        rows = iter(tqdm(self._wanted_rows(), unit=" rows", delay=5, leave=False, disable=hide_bar))
        whole = Store()
        for round_number in itertools.count():
            if round_number == 1:  # the source is long enough for that to pay
                self._chat_format = replace(self._chat_format, caches_words=True)
            own = Store()
            rows_in_round = 0
            with launch.together() if shared else contextlib.nullcontext():
                for where, row in itertools.islice(rows, round_size):
                    if rows_in_round // _ROWS_AT_A_TIME == rank:
                        with self._blamed(where):
                            self._add_row(own, where, row)
                    rows_in_round += 1
            own.summary.unread |= self._reader.unread
            parts = launch.gather(own) if shared else [own]
            for part in parts:
                whole.extend(part)
            if rows_in_round < round_size:
                break
        return whole

    def _add_row(self, tokens: Store, where: str, row: DataRow) -> None:
        summary = tokens.summary
        summary.rows_read += 1
        if self._columns.mapped:
            row = self._columns.with_paths(row)
            for name in map(plain_name, row):
                if name in self._columns.mapped:
                    summary.mapped_columns[name] = None
        try:
            contents = self._reader.contents(row)
            if not contents:
                raise LeftOut("the tree has no ranked replies")
        except Unusable as reason:
            summary.count(self._why_not_kept(reason), where)
            return
        for content in contents:
            try:
                self._add_content(tokens, where, row, content)
            except Unusable as reason:
                summary.count(self._why_not_kept(reason), where)

    def _why_not_kept(self, reason: Unusable) -> str:
        is_too_long = isinstance(reason, TooLong)
        if isinstance(reason, LeftOut) or (is_too_long and self._recipe.chose_length):
            return f"{_LEFT_OUT}{reason}"
        if is_too_long:
            return f"{_DROPPED}{reason}; set --max-length to train on the rest"
        return f"{_DROPPED}{reason}"

    def _add_content(self, tokens: Store, where: str, row: DataRow, content: Content) -> None:
        recipe = self._recipe
        summary = tokens.summary
        content = self._with_flags(content, summary)
        narrowed = content if recipe.observes else narrow(content, recipe.answers)
        if recipe.repeated_prompt == "remove":
            narrowed = ambiguity.without_repeated_prompt(narrowed) or narrowed
        notes = Counter[str]()
        examples = encode(self._chat_format, narrowed, recipe.max_length, recipe.every_turn, notes)

        texts = self._prompt_texts(row, narrowed)
        record = self._record(row, narrowed) if recipe.answers == 0 else None
        entries = [examples] if narrowed.is_document else [[example] for example in examples]
        for entry in entries:
            tokens.add(entry, narrowed.margin, texts, record)

        summary.kept += 1
        for note, times in notes.items():
            summary.count(note, where, times)
        for found in self._ambiguities(row, content, narrowed):
            summary.count_ambiguity(found, where)
        for name in narrowed.template_kwargs:
            is_read = isinstance(narrowed.prompt, list) and name in self._chat_format.arguments
            if not is_read and name != "tools":
                summary.unread[f"{TEMPLATE_KWARGS}.{name}"] = None

    def _with_flags(self, content: Content, summary: Summary) -> Content:
        """Apply --prompt-format, --system-prompt and --template-kwargs, and make room for an environment's text."""
        recipe = self._recipe
        if recipe.rendered_format == "raw":
            content = ambiguity.with_rendered_prompt_as_raw(content)
        prompt = content.prompt
        answers = content.answers
        is_plain = isinstance(prompt, str) and not is_blank(prompt) and not content.is_whole
        if is_plain:
            summary.has_plain_prompts = True
            if recipe.prompt_format is None:
                raise UserError(
                    "this prompt is plain text, and the model has a chat template. Add --prompt-format chat to send "
                    "it as a user's message, or --prompt-format raw to send it as it is"
                )
            if recipe.prompt_format == "chat":
                joined = layouts.join(prompt, answers)
                prompt = joined.prompt
                answers = joined.answers
        if recipe.observes:  # there must be a text or a user's message to add the observation to
            answers = ()
            if is_blank(prompt):
                prompt = []
            if isinstance(prompt, list) and all(turn["role"] != "user" for turn in prompt):
                prompt = [*prompt, new_turn("user", "")]
        kwargs = recipe.template_kwargs | content.template_kwargs
        if isinstance(prompt, str) and (content.tools or kwargs.get("tools")):
            raise UserError("tools need a chat, and this is raw text: add --prompt-format chat")
        if isinstance(prompt, str) and is_plain and recipe.system_prompt:
            raise UserError("raw text has no place for --system-prompt: leave that out, or add --prompt-format chat")
        if recipe.system_prompt:
            prompt = with_system(prompt, recipe.system_prompt)
        return replace(content, prompt=prompt, answers=answers, template_kwargs=kwargs)

    def _ambiguities(self, row: DataRow, content: Content, narrowed: Content) -> list[str]:
        """Return each way in which this row could also be read, and that no flag has settled."""
        recipe = self._recipe
        found = []
        if recipe.rendered_format != "chat":
            found.append(ambiguity.rendered_prompt(content))
        if not recipe.observes:  # an environment reads the row for itself
            found.append(ambiguity.nested_input(row, self._columns, content))
        if recipe.repeated_prompt is None and ambiguity.without_repeated_prompt(narrowed):
            found.append(ambiguity.REPEATED_PROMPTS)
        return [words for words in found if words]

    def _prompt_texts(self, row: DataRow, content: Content) -> PromptTexts:
        # An environment may choose its task by any column, so there the whole row is the prompt.
        task = json.dumps(row, default=str) if self._recipe.observes else ""
        if isinstance(content.prompt, str):
            text = content.prompt.strip() or str(content.answers[0])
            return PromptTexts(text + task, text + task)
        texts = [turn["content"].strip() for turn in content.prompt]
        first_question = [turn["role"] for turn in content.prompt].index("user")
        earlier = []
        if self._recipe.every_turn:
            for index, turn in enumerate(content.prompt):
                if index > first_question and turn["role"] == "assistant" and turn.get("weight") != 0:
                    earlier.append("\n".join(texts[:index]))
        return PromptTexts(texts[first_question] + task, "\n".join(texts) + task, earlier)

    def _record(self, row: DataRow, content: Content) -> DataRow:
        """Return what rewards and environments are given: the row, the names that --columns gives, and the prompt."""
        renamed = {name for theirs, name in self._columns.mapped.items() if theirs != plain_name(name)}
        record = dict(row)
        for column, value in row.items():
            name = self._columns.names.get(plain_name(column))
            if name in renamed:
                record[name] = value
        record["prompt"] = content.prompt
        if content.template_kwargs:
            record[TEMPLATE_KWARGS] = content.template_kwargs
        return record

    def _refuse_if_misread(self, summary: Summary) -> None:
        """Refuse a source if over a tenth of it is unusable, or if most of it can be read in two ways."""
        dropped = sum(count for event, count in summary.events.items() if event.startswith(_DROPPED))
        left_out = sum(count for event, count in summary.events.items() if event.startswith(_LEFT_OUT))
        if not summary.kept or 10 * dropped > summary.kept + dropped + left_out:
            what = "over a tenth of it is unusable" if summary.kept else f"no rows are left of {summary.rows_read:,}"
            causes = [event for event, _ in summary.events.most_common() if event.startswith((_DROPPED, _LEFT_OUT))]
            listing = "; ".join(_event_line(summary, event) for event in causes[:3])
            raise UserError(f"{self._title}: {what}: {listing}. Mend those rows, or skip them by --map")
        for words, count in summary.ambiguities.most_common(1):
            if 2 * count > summary.kept:
                share = f"{count:,} of {summary.kept:,} {KINDS[self._recipe.answers]}"
                raise UserError(f"{self._title}: {share} (first at {summary.first_places[words]}) {words}")

    def _report(self, summary: Summary, is_cached: bool) -> None:
        line = f"{self._title}: {summary.rows_read:,} rows read, {summary.kept:,} {KINDS[self._recipe.answers]} kept"
        if is_cached:
            line += ", from the cache"
        if summary.unread and not self._recipe.observes:
            line += f"; not read: {', '.join(summary.unread)[:400]}"
        say(line)
        for event, _ in summary.events.most_common():
            if "dropped" in event:
                warn(_event_line(summary, event))
            else:
                say(_event_line(summary, event))


def _event_line(summary: Summary, event: str) -> str:
    return f"{summary.events[event]:,} {event} (first at {summary.first_places[event]})"
