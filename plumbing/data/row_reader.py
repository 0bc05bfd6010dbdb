"""Turns a row into content: it finds the layout, adds the columns that go with any layout, and notes what is unread."""

import contextlib
import itertools
import re
from collections.abc import Collection
from dataclasses import replace
from typing import cast

from plumbing.chat import messages
from plumbing.chat.encoding import Content
from plumbing.chat.messages import Chat, Json, LeftOut, Unusable, as_chat, as_text, is_blank, new_turn, parsed
from plumbing.chat.templates import GAP, TemplateOptions
from plumbing.console import UserError
from plumbing.data import layouts
from plumbing.data.columns import ALWAYS_READ, PROMPT_COLUMNS, Columns, template_kwargs
from plumbing.data.formats import plain_name
from plumbing.data.layouts import RowLayout
from plumbing.data.rows import DataRow

KINDS = ("prompts", "demonstrations", "pairs")  # by their number of answers
_USUAL_COLUMNS = (
    "prompt, or messages",
    "prompt + completion, question + answer, or messages",
    "prompt + chosen + rejected",
)
_GOOD_LABELS = ("true", "1", "1.0", "yes", "good", "desirable")
_SPEAKER_LABEL = re.compile(r"(?:\A\s*|\n\n)(?:Human|Assistant):")


def _matching_columns(layout: RowLayout, row: DataRow) -> list[str] | None:
    """Return the row's column for each one that the layout needs, or None if the row lacks any."""
    present = set(row)
    for name, value in row.items():
        if isinstance(value, dict):
            present |= {f"{name}.{key}" for key in value}
    if not {"role", "text"} <= present:  # then the row is no node of a tree
        present.discard("replies")
    matching = []
    for alternatives in layout.columns.split():
        found = [name for name in alternatives.split("|") if name in present]
        if not found:
            return None
        matching.append(found[0])
    return matching


def _no_layout(row: DataRow, answers: int) -> UserError:
    """Return the error for a row that fits no layout. It lists the row's columns as --columns would name them."""
    paths = []
    for path, _ in messages.leaves(row):
        is_in_a_later_item = any(type(key) is int and key > 0 for key in path)
        if not is_in_a_later_item:
            paths.append(".".join(map(str, path[:3])))
    found = ", ".join(dict.fromkeys(paths))
    return UserError(
        f"found the columns {found[:300]}, but {KINDS[answers]} need others, such as {_USUAL_COLUMNS[answers]}. "
        "Name yours with --columns NAME=YOUR.COLUMN, or reshape each row with --map FILE.py:FUNCTION"
    )


class RowReader:
    """Reads all the rows of one source in the layout of its first row.

    The script takes this many `answers` from a row. `template_arguments` are the names that the chat template reads.
    """

    def __init__(
        self,
        first_row: DataRow,
        columns: Columns,
        answers: int,
        template_arguments: Collection[str] = (),
        may_lack_prompt: bool = False,
    ) -> None:
        self._columns = columns
        self._answers = answers
        self._template_arguments = template_arguments
        self.unread: dict[str, None] = {}  # the columns and fields that no layout took, in the order first seen
        candidates = [*layouts.LAYOUTS, layouts.NO_PROMPT] if may_lack_prompt else layouts.LAYOUTS
        for layout in candidates:
            matching = _matching_columns(layout, columns.ours(first_row))
            if answers in layout.answers and matching is not None:
                self._layout = layout
                self._layout_columns = matching
                self.title = f"{layout.name} ({', '.join(matching)})"
                return
        raise _no_layout(first_row, answers)

    def contents(self, given: DataRow) -> list[Content]:
        """Return the row's content. Only a tree gives several, or none."""
        row = self._columns.ours(given)
        if self._answers:
            for side in ("chosen", "rejected"):
                if not is_blank(row.get(f"{side}_gaps")):
                    row[side] = _with_gaps(row, side)
        found = self._layout.read(row, *self._layout_columns)
        contents = found if isinstance(found, list) else [found]

        row = {name: value for name, value in row.items() if not is_blank(value)}
        sources = self._columns.sources(given)
        foreign = {name: value for name, value in given.items() if name not in sources.values() and not is_blank(value)}
        switches = self._template_switches(foreign)
        read = {column.partition(".")[0] for column in self._layout_columns} | ALWAYS_READ
        if isinstance(row.get("prompt"), str):
            read.discard("prompt")  # beside whole chats, it must only repeat them
        if switches or not row.keys() <= set(self._layout_columns):
            contents = [self._with_optional_columns(content, row, switches, read) for content in contents]

        for name in foreign:
            if name not in switches and plain_name(name) not in self._columns.opened:
                self.unread[name] = None
        self._note_unread(row, sources, read, contents)
        return contents

    def _template_switches(self, foreign: DataRow) -> TemplateOptions:
        """Return the columns that are arguments of the chat template."""
        switches = {}
        for name, cell in foreign.items():
            if name in self._template_arguments:
                value = _as_switch(cell)
                # A column of reasoning is not the switch that some templates call `thinking`.
                if not (name in messages.REASONING and isinstance(value, str)):
                    switches[name] = value
        return switches

    def _note_unread(self, row: DataRow, sources: dict[str, str], read: set[str], contents: list[Content]) -> None:
        """Note each of our columns and each field of a message that was not read. Refuse one that is for the model."""
        for name, value in row.items():
            if name in read or is_repeated_in(contents, value):
                continue
            if name in PROMPT_COLUMNS:
                raise UserError(
                    f"the column {sources[name]!r} would not reach the model, since the layout is {self.title}. "
                    f"Put its text in the prompt with --map, or leave it out with --columns {name}="
                )
            self.unread[sources[name]] = None
        for name, value in row.items():
            if name in read:
                for field in messages.unread(parsed(value)):
                    self.unread[f"{sources[name]}.{field}"] = None

    def _with_optional_columns(
        self, content: Content, row: DataRow, switches: TemplateOptions, read: set[str]
    ) -> Content:
        """Add the columns that go with any layout. Each one that this reads outright is added to `read`."""
        if self._answers == 1 and not content.is_whole:
            _check_labels(row, read)
        prompt = content.prompt
        if isinstance(prompt, list) and (history := layouts.history(row)):
            prompt = _with_history(prompt, history)
        if "system" in row:
            prompt = with_system(prompt, as_text(row["system"], "system"))
        margin = 0.0
        if self._answers == 2:
            margin = layouts.number(row.get("margin", 0), "margin")
            read.add("margin")
        tools = content.tools or layouts.tools(row)
        kwargs = switches | template_kwargs(row)
        return replace(content, prompt=prompt, tools=tools, margin=margin, template_kwargs=kwargs)


def _check_labels(row: DataRow, read: set[str]) -> None:
    """Leave out a demonstration that is labelled as bad. A label that says that it is good is added to `read`."""
    has_question = not read.isdisjoint(("instruction", "question", "input"))
    for name in ("kto_tag", "label"):
        if name not in row:
            continue
        label = str(row[name]).strip().lower()
        if name == "label" and has_question and label not in ("true", "false"):
            continue  # beside a question, a number or a word is more often a class
        if messages.is_no(label):
            raise LeftOut(f"its {name} says that the answer is bad; if it means something else, remove it by --map")
        if label in _GOOD_LABELS:
            read.add(name)


def _as_switch(cell: Json) -> Json:
    """Read true and false from a table's cell as booleans, since the text "false" would be true to a template."""
    return {"true": True, "false": False}.get(str(cell).strip().lower(), parsed(cell))


def _with_history(prompt: Chat, history: Chat) -> Chat:
    """Put the earlier turns after the system prompt, unless they are there already."""
    system = list(itertools.takewhile(lambda turn: turn["role"] == "system", prompt))
    rest = prompt[len(system) :]
    if rest[: len(history)] == history:
        return prompt
    return system + history + rest


def with_system(prompt: str | Chat, system: str) -> str | Chat:
    """Give a system prompt to a chat that has none. Raw text has no place for one, and is unchanged."""
    if isinstance(prompt, str) or any(turn["role"] == "system" for turn in prompt):
        return prompt
    return [new_turn("system", system), *prompt]


def _texts(value: Json) -> list[str]:
    """Return all the texts and numbers in a value, except the roles and types of messages."""
    labels = [("role",), ("from",), ("type",)]
    return [str(leaf) for path, leaf in messages.leaves(value) if leaf is not None and path[-1:] not in labels]


def _squeezed(text: str) -> str:
    return "".join(text.split()).lower()


def is_repeated_in(contents: list[Content], value: Json) -> bool:
    """Return whether all that a value says is in the prompts and answers, apart from case, spaces and speakers."""
    if not contents:
        return True
    read = _squeezed("".join(_texts([[content.prompt, *content.answers] for content in contents])))
    for reading in (value, parsed(value)):
        turns = [turn for text in _texts(reading) for turn in _SPEAKER_LABEL.split(text)]
        if all(_squeezed(turn) in read for turn in turns):
            return True
    return False


def _with_gaps(row: DataRow, side: str) -> str | Chat:
    """Return an answer with marks around each tool's text, which sample.py lists as [message, start, end]."""
    column = f"{side}_gaps"
    answer = messages.text_or_chat(row.get(side), side, takes_one=True)
    turns = as_chat(answer, "assistant")
    with contextlib.suppress(TypeError, ValueError, IndexError):
        # The last gap is marked first, so that the positions of the others hold.
        unmarked_lengths = [len(turn["content"]) for turn in turns]
        for index, start, end in sorted(parsed(row[column]), reverse=True):
            if not 0 <= start <= end <= unmarked_lengths[index]:
                raise ValueError
            text = turns[index]["content"]
            turns[index]["content"] = GAP.join([text[:start], text[start:end], text[end:]])
            unmarked_lengths[index] = start
        return turns[0]["content"] if isinstance(answer, str) else turns
    raise UserError(f"field {column!r} is not a list of [message, start, end] within {side!r}")


def narrow(content: Content, answers: int) -> Content:
    """Return what a script takes from the content: the prompt alone (0), its best answer too (1), or a pair (2)."""
    prompt = content.prompt
    sides = content.answers[:answers]
    if answers == 2 and len(sides) < 2:
        raise LeftOut("neither answer is preferred")
    if isinstance(prompt, list):
        prompt, sides = _narrow_chat(prompt, cast(tuple[Chat, ...], sides), answers)
    elif answers == 0 and is_blank(prompt):
        raise Unusable("the prompt is empty")
    if answers == 1:
        last_turn = as_chat(sides[0], "assistant")[-1]
        if is_blank(last_turn["content"]) and "tool_calls" not in last_turn:
            raise Unusable("the answer is empty")
    return replace(content, prompt=prompt, answers=sides)


def _narrow_chat(prompt: Chat, sides: tuple[Chat, ...], answers: int) -> tuple[Chat, tuple[Chat, ...]]:
    """End each side at its last assistant turn. A demonstration's answer is that turn alone."""
    continues_a_turn = sides and prompt and prompt[-1].get("prefix")
    if answers == 1 and not continues_a_turn:
        chat = _through_last_answer(prompt + sides[0] if sides else prompt)
        prompt = chat[:-1]
        sides = (chat[-1:],)
    sides = tuple(map(_through_last_answer, sides))
    if any(side[0]["role"] != "assistant" for side in sides):
        raise Unusable("the two sides have different prompts")
    if all(is_blank(turn["content"]) for turn in prompt if turn["role"] == "user"):
        raise Unusable("the prompt is empty")
    return prompt, sides


def _through_last_answer(chat: Chat) -> Chat:
    for index in reversed(range(len(chat))):
        if chat[index]["role"] == "assistant":
            return chat[: index + 1]
    raise Unusable("there is no answer to learn from")
