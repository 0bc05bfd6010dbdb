"""Declares the data flags, and turns the sources that they name into training and held-out examples."""

import contextlib
import json
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerFast

from plumbing import launch
from plumbing.chat import messages
from plumbing.chat.messages import Json
from plumbing.chat.templates import ChatFormat, TemplateOptions
from plumbing.console import UserError, say
from plumbing.data import dry_run, holdout
from plumbing.data.columns import Columns
from plumbing.data.dataset import Dataset, ExampleIndex, SourceStart
from plumbing.data.formats import OWN_TASKS
from plumbing.data.sources import PromptFormat, Recipe, RepeatedPrompt, Source
from plumbing.data.store import Store
from plumbing.flags import MayChange, PerRank, Place, Positive

_ROWS_IN_A_DRY_RUN = 3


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
    """The system prompt for each chat that has none."""
    template_kwargs: tuple[str, ...] = ()
    """Arguments for the chat template, such as enable_thinking=false, over those that the model was trained with."""
    map: PerRank[str | None] = None
    """FILE.py:FUNCTION, which turns each row into a row, a list of rows, or None."""
    prompt_format: PromptFormat | None = None
    """Send a plain or already rendered prompt as a user's message, or as it is. None is as the model was trained."""
    max_length: Positive[int] | None = None
    """Tokens in a prompt plus one answer. What does not fit is left out. None is the model's positions."""
    repeated_prompt: MayChange[RepeatedPrompt | None] = None
    """Remove or keep the prompt where an answer begins with it. None refuses a source in which most answers do."""


@dataclass(frozen=True)
class Additions:
    """This is what the user's environment or agent adds to the prompts."""

    tools: Sequence[dict[str, Json]] = ()  # for a row that lists none of its own
    show_start: Callable[[Dataset], None] | None = None  # for a dry run, if the user's code begins each episode
    tasks: int = 0  # empty rows in place of --data, if that code can make its own tasks
    is_agent: bool = False  # an agent gets each prompt as it is, and writes its own requests


def _names_of(sources: Sequence[str]) -> list[str]:
    """Name sources for their metrics by their stems, numbered where two share one. A lone source has no name."""
    if len(sources) <= 1:
        return [""]
    stems = []
    for source in sources:
        file = Path(re.sub(r"@[\d.]+$", "", source)).name
        stem = re.sub(r"(\.[A-Za-z]\w*)+$", "", file)
        stems.append(re.sub(r"[^\w.-]+", "_", stem) or "data")
    return [f"{stem}-{number}" if stems.count(stem) > 1 else stem for number, stem in enumerate(stems, 1)]


def _parse_template_kwargs(items: tuple[str, ...]) -> TemplateOptions:
    """Read --template-kwargs. Each item is a JSON object, or NAME=VALUE with a value in JSON or in plain text."""
    kwargs: TemplateOptions = {}
    for item in items:
        as_object = messages.parsed(item)
        name, equals, value = item.partition("=")
        if isinstance(as_object, dict):
            kwargs |= as_object
        elif equals and name.isidentifier():
            try:
                kwargs[name] = json.loads(value.lower() if value in ("True", "False") else value)
            except ValueError:
                kwargs[name] = value
        else:
            raise UserError(f"--template-kwargs {item}: write NAME=VALUE, such as enable_thinking=false")
    return kwargs


def _template_kwargs(args: DataArgs, chat_format: ChatFormat) -> TemplateOptions:
    return chat_format.prompting.get("template_kwargs", {}) | _parse_template_kwargs(args.template_kwargs)


def _prompt_format(args: DataArgs, chat_format: ChatFormat, additions: Additions) -> PromptFormat | None:
    """Return how a plain prompt is sent, or None if the user must say."""
    if args.prompt_format:
        return args.prompt_format
    if additions.is_agent:
        return "raw"
    if "prompt_format" in chat_format.prompting:
        return chat_format.prompting["prompt_format"]
    return None if chat_format.is_for_chats else "raw"


def _training_sources(args: DataArgs, additions: Additions) -> tuple[str, ...]:
    if args.data:
        return args.data
    if additions.tasks:
        return (f"{OWN_TASKS}{additions.tasks}",)
    raise UserError("--data needs at least one file or data set")


def _load_all(sources: list[Source], args: DataArgs, shared: bool) -> tuple[Store, list[int]]:
    """Return one store of all the sources, and the number of examples in it after each source."""
    store = sources[0].load(shared)
    ends = [len(store)]
    for source in sources[1:]:
        store.extend(source.load(shared))
        ends.append(len(store))
    absent = sorted(Columns(args.columns).mapped.keys() - store.summary.mapped_columns.keys())
    if absent:
        raise UserError(f"--columns names {absent[0]!r}, and no row has such a column: correct it")
    return store, ends


def _prompting_to_export(
    args: DataArgs, chat_format: ChatFormat, additions: Additions, store: Store
) -> dict[str, Json]:
    """Return what the trained model will remember. Only a run that sent plain prompts decides their format."""
    if store.summary.has_plain_prompts and not additions.is_agent:
        prompt_format = _prompt_format(args, chat_format, additions)
    else:
        prompt_format = chat_format.prompting.get("prompt_format")
    prompting = {"prompt_format": prompt_format, "template_kwargs": _template_kwargs(args, chat_format)}
    return {name: value for name, value in prompting.items() if value}


def _hash_of_sources(sources: list[Source]) -> str:
    taken = [(source.version, source.fraction) for source in sources]
    return f"{zlib.crc32(repr(taken).encode()):08x}"


def _show_and_exit(tokenizer: PreTrainedTokenizerFast, train: Dataset, additions: Additions) -> None:
    if not additions.is_agent:
        for row in range(min(_ROWS_IN_A_DRY_RUN, len(train))):
            dry_run.show(tokenizer, row + 1, train[row])
    if additions.show_start:
        launch.on_rank_zero(additions.show_start, train)
    raise SystemExit(0)


def load(
    args: DataArgs,
    chat_format: ChatFormat,
    max_length: int,
    seed: int,
    answers: int,
    last_turn_only: bool = False,
    shared: bool = False,
    additions: Additions | None = None,
) -> tuple[Dataset, Dataset]:
    """Return the data to train on and the held-out data: prompts (0 `answers`), demonstrations (1) or pairs (2).

    With `shared`, every rank must make the call, and they divide the work.
    """
    additions = additions or Additions()
    if args.split_seed is not None:
        seed = args.split_seed
    training_names = _training_sources(args, additions)
    if not 0 <= args.eval_fraction < 1:
        raise UserError(f"--eval-fraction is {args.eval_fraction}; it must be at least 0 and below 1")
    template_kwargs = _template_kwargs(args, chat_format)
    if additions.tools:
        template_kwargs["tools"] = additions.tools
    recipe = Recipe(
        answers=answers,
        every_turn=answers == 1 and not last_turn_only,
        max_length=max_length,
        chose_length=args.max_length is not None,
        columns=args.columns,
        system_prompt=args.system_prompt,
        template_kwargs=template_kwargs,
        prompt_format=_prompt_format(args, chat_format, additions),
        rendered_format="chat" if additions.is_agent else args.prompt_format,
        repeated_prompt=args.repeated_prompt,
        observes=additions.show_start is not None,
    )
    chat_format.check()
    if shared:
        counts = launch.gather(len(training_names) + len(args.eval_data))
        if len(set(counts)) > 1:
            raise UserError(f"the ranks were given {counts} sources of data: give them all the same command and files")

    # Opening every source first reports a mistake in the last one before the first is tokenised.
    with launch.together() if shared else contextlib.nullcontext():
        sources = [Source(name, "train", args.map, recipe, chat_format, seed) for name in training_names]
        sources += [Source(name, "test", args.map, recipe, chat_format, seed) for name in args.eval_data]
    store, ends = _load_all(sources, args, shared)

    eval_starts = np.array(ends[len(training_names) - 1 :])
    if args.eval_data or args.eval_fraction == 0:
        is_held_out = np.arange(len(store)) >= eval_starts[0]
    else:
        is_held_out = holdout.draw(store, args.eval_fraction, seed)
    del store.arrays["texts"][:]  # only that draw reads them, and they take more memory than the tokens
    index = ExampleIndex(store, [*training_names, *args.eval_data], ends)
    is_trained = holdout.trainable(index, is_held_out, recipe.observes)
    prompting = _prompting_to_export(args, chat_format, additions, store)
    train = Dataset(index, np.flatnonzero(is_trained), sources=_hash_of_sources(sources), prompting=prompting)
    starts = tuple(map(SourceStart, _names_of(args.eval_data), eval_starts - eval_starts[0]))
    held_out = Dataset(index, np.flatnonzero(is_held_out), starts=starts)

    if args.eval_data or args.eval_fraction:
        say(f"{len(train):,} to train on and {len(held_out):,} held out, {len(store['ids']):,} tokens in all")
    median, most, longest = np.percentile(index.lengths, [50, 95, 100]).astype(int)
    say(f"Tokens a row: median {median}, 95% within {most}, longest {longest}, limit {max_length}")
    if args.dry_run:
        _show_and_exit(chat_format.tokenizer, train, additions)
    return train, held_out
