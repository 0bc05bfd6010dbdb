"""A row's columns to its content: finding the layout, the columns that go with any layout, and what is not read."""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from plumbing.chat import messages
from plumbing.chat.encoding import Content
from plumbing.chat.messages import Chat, LeftOut, Unusable, as_text, is_blank, new_turn, parsed
from plumbing.chat.templates import GAP
from plumbing.console import UserError
from plumbing.data import layouts
from plumbing.data.formats import plain_name
from plumbing.data.layouts import Row

TEMPLATE_KWARGS = "chat_template_kwargs"
# These are for the model to read. If a layout has no place for one, it must repeat what the layout did read.
ASKED = {"prompt", "instruction", "question", "input", "context", "system", "history"}
ASKED |= {"messages", "conversations", "conversation"}
_ALWAYS_READ = {"tools", "functions", TEMPLATE_KWARGS, "chosen_gaps", "rejected_gaps"}
_COLUMNS = {name for _, _, columns, _ in layouts.LAYOUTS for name in re.split("[ |.]", columns)}
_COLUMNS |= {*ASKED, *_ALWAYS_READ, "margin", "label", "kto_tag"}
_USUAL = ("prompt, or messages", "prompt + completion, question + answer, or messages", "prompt + chosen + rejected")
KINDS = ("prompts", "demonstrations", "pairs")  # by their number of answers


class Columns:
    """Our names for a source's columns, given `--columns OURS=THEIRS ...`."""

    def __init__(self, mapping: tuple[str, ...] = ()) -> None:
        self._ours = ours = {plain_name(name): name for name in _COLUMNS}
        self.mapped, self.dotted, ignored = dict[str, str](), list[str](), set()
        for item in mapping:
            name, equals, theirs = item.partition("=")
            if (name := ours.get(plain_name(name), "")) in ASKED and equals and not theirs:
                ignored.add(name)
            elif name and plain_name(theirs):
                self.mapped[plain_name(theirs)] = name
                self.dotted += [theirs] * ("." in theirs)
            else:
                raise UserError(
                    f"--columns {item}: write NAME=YOUR_COLUMN, with NAME one of {', '.join(sorted(_COLUMNS))}"
                )
        self.names = {plain: name for plain, name in ours.items() if name not in ignored} | self.mapped
        self.opened = {plain_name(path.partition(".")[0]) for path in self.dotted}
        self.known = {*self.names, *self.opened}
        self.sources = functools.lru_cache(256)(self._sources)

    def _sources(self, columns: tuple[str, ...]) -> dict[str, str]:
        """The column that each of our names is read from: a mapped one first, and our spelling before another."""
        found = [(self.names[plain], plain, x) for x in columns if (plain := plain_name(x)) in self.names]
        found.sort(key=lambda match: (plain_name(match[0]) != match[1], match[0] == match[2]))
        return {name: column for name, _, column in found}

    def ours(self, row: Row) -> Row:
        return {name: row[column] for name, column in self.sources(tuple(row)).items()}

    def with_paths(self, row: Row) -> Row:
        found = {path: _follow(row, path) for path in self.dotted if path not in row}
        return row | {path: value for path, value in found.items() if value is not None}


def _follow(row: Row, path: str) -> Any:
    """A dotted path, through objects, lists and cells of JSON. None where it leads nowhere."""
    value: Any = row
    for step in path.split("."):
        if isinstance(value, str) and re.match(r"""\[('[^']*'|"[^"]*")\s+['"]""", value):
            raise UserError(f"--columns {path} meets Python's printout of an array; save the data as JSONL or Parquet")
        value, is_index = parsed(value), re.fullmatch(r"-?\d+", step)
        if isinstance(value, list) and value and not is_index:
            if len(value) > 1:
                raise UserError(f"--columns {path} meets a list of {len(value)}; number one, from 0, or use --map")
            value = value[0]
        if isinstance(value, list) and is_index:
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        else:
            inside = value.items() if isinstance(value, dict) else ()
            value = next((part for name, part in inside if plain_name(str(name)) == plain_name(step)), None)
    return value


class Layout:
    """That of a source's first row. `arguments` are the names that the chat template reads."""

    def __init__(
        self, first: Row, columns: Columns, answers: int, arguments: Collection[str] = (), may_be_empty: bool = False
    ) -> None:
        self._columns, self._answers, self._arguments, row = columns, answers, arguments, columns.ours(first)
        self.unread: dict[str, None] = {}  # the columns and fields of all rows so far
        present = set(row) | {f"{name}.{key}" for name in row if isinstance(row[name], dict) for key in row[name]}
        present -= set() if {"role", "text"} <= present else {"replies"}
        empty = [("no prompt", {0}, "", lambda row: Content(""))] * may_be_empty
        for name, uses, wanted, self._reader in [*layouts.LAYOUTS, *empty]:
            self._fields = [next((x for x in column.split("|") if x in present), "") for column in wanted.split()]
            if answers in uses and all(self._fields):
                self.title = f"{name} ({', '.join(self._fields)})"
                return
        firsts = (path[:3] for path, _ in messages.leaves(first) if not any(type(key) is int and key for key in path))
        found = ", ".join(dict.fromkeys(".".join(map(str, path)) for path in firsts))
        raise UserError(
            f"found the columns {found[:300]}, but {KINDS[answers]} need others, such as {_USUAL[answers]}. "
            "Name yours with --columns NAME=YOUR.COLUMN, or reshape each row with --map FILE.py:FUNCTION"
        )

    def contents(self, given: Row) -> list[Content]:
        """One, but for a tree."""
        sources, row = self._columns.sources(tuple(given)), self._columns.ours(given)
        for side in ("chosen", "rejected") if self._answers else ():
            row |= {} if is_blank(row.get(f"{side}_gaps")) else {side: _with_gaps(row, side)}
        found, row = self._reader(row, *self._fields), {name: x for name, x in row.items() if not is_blank(x)}
        others = {name: x for name, x in given.items() if name not in sources.values() and not is_blank(x)}
        switches = {name: _switch(x) for name, x in others.items() if name in self._arguments}
        # A column of reasoning is not the switch that some templates call `thinking`.
        switches = {name: x for name, x in switches.items() if not (name in messages.REASONING and isinstance(x, str))}
        read = {*(field.partition(".")[0] for field in self._fields), *_ALWAYS_READ}
        read -= {"prompt"} if isinstance(row.get("prompt"), str) else set()  # beside whole chats, it only repeats them
        contents = [self._completed(x, row, switches, read) for x in (found if isinstance(found, list) else [found])]

        unread = [name for name in others if name not in switches and plain_name(name) not in self._columns.opened]
        for name in (name for name in row if name not in read and not _repeats(row[name], contents)):
            if name in ASKED:
                raise UserError(
                    f"the column {sources[name]!r} would not reach the model, since the layout is {self.title}. "
                    f"Put its text in the prompt with --map, or leave it out with --columns {name}="
                )
            unread.append(sources[name])
        unread += [f"{sources[name]}.{x}" for name in row if name in read for x in messages.unread(parsed(row[name]))]
        self.unread |= dict.fromkeys(unread)
        return contents

    def _completed(self, content: Content, row: Row, switches: Row, read: set[str]) -> Content:
        """With the columns that go with any layout. Those that it reads are added to `read`."""
        if len(row) == len(row.keys() & self._fields) and not switches:
            return content
        for name in sorted(row.keys() & {"label", "kto_tag"}) if self._answers == 1 and not content.is_whole else ():
            label = str(row[name]).strip().lower()
            if name == "label" and label not in ("true", "false") and read & {"instruction", "question", "input"}:
                continue  # beside a question, a number or a word is more often a class
            if messages.is_no(label):
                raise LeftOut(f"its {name} says that the answer is bad; if it means something else, remove it by --map")
            read |= {name} if label in ("true", "1", "1.0", "yes", "good", "desirable") else set()
        prompt = content.prompt
        if isinstance(prompt, list) and (history := layouts.history(row)):
            start = len(list(itertools.takewhile(lambda turn: turn["role"] == "system", prompt)))
            prompt = prompt if prompt[start:][: len(history)] == history else prompt[:start] + history + prompt[start:]
        prompt = with_system(prompt, as_text(row["system"], "system")) if "system" in row else prompt
        margin = layouts.number(row.get("margin", 0), "margin") if self._answers == 2 else 0.0
        read |= {"margin"} if self._answers == 2 else set()
        tools, kwargs = content.tools or layouts.tools(row), switches | _template_kwargs(row)
        return replace(content, prompt=prompt, tools=tools, margin=margin, template_kwargs=kwargs)


def _switch(value: Any) -> Any:
    """A table's cell spells true and false as text, and "false" would be true to a template."""
    return {"true": True, "false": False}.get(str(value).strip().lower(), parsed(value))


def with_system(prompt: str | Chat, system: str) -> str | Chat:
    has_place = isinstance(prompt, list) and all(turn["role"] != "system" for turn in prompt)
    return [new_turn("system", system), *prompt] if has_place else prompt  # type: ignore[list-item]


def _texts(value: Any) -> Iterator[str]:
    for path, part in messages.leaves(value):
        if part is not None and path[-1:] not in [("role",), ("from",), ("type",)]:
            yield "".join(str(part).split()).lower()


def _repeats(value: Any, contents: list[Content]) -> bool:
    text = "".join(_texts([[content.prompt, *content.answers] for content in contents]))
    return not contents or any(all(part in text for part in _texts(each)) for each in (value, parsed(value)))


def _template_kwargs(row: Row) -> dict[str, Any]:
    found = messages.objects(row.get(TEMPLATE_KWARGS) or {}, TEMPLATE_KWARGS)
    return {name: value for kwargs in found for name, value in kwargs.items() if value is not None}


def template_options(record: Row) -> dict[str, Any]:
    """What the template was given with a prompt, from the prompt's record: its arguments, and `tools` if it has any."""
    row = {name: value for name, value in _STOCK.ours(record).items() if not is_blank(value)}
    request = parsed(row.get("input")) if "preferred_output" in row else None
    tools = (layouts.tools(request) if isinstance(request, dict) else None) or layouts.tools(row)
    return _template_kwargs(row) | ({"tools": tools} if tools else {})


def _with_gaps(row: Row, side: str) -> Any:
    """As sample.py writes them: [the message's number in that column, start, end] for each text of a tool's."""
    field, answer = f"{side}_gaps", messages.text_or_chat(row.get(side), side, takes_one=True)
    turns = [new_turn("assistant", answer)] if isinstance(answer, str) else answer
    with contextlib.suppress(TypeError, ValueError, IndexError):
        ends = [len(turn["content"]) for turn in turns]
        for number, start, end in sorted(parsed(row[field]), reverse=True):
            if not 0 <= start <= end <= ends[number]:
                raise ValueError
            text, ends[number] = turns[number]["content"], start
            turns[number]["content"] = GAP.join([text[:start], text[start:end], text[end:]])
        return turns[0]["content"] if isinstance(answer, str) else turns
    raise UserError(f"field {field!r} is not a list of [message, start, end] within {side!r}")


def narrow(content: Content, answers: int) -> Content:
    """What a script takes from the content: the prompt alone (0), the best answer too (1), or a pair (2)."""
    prompt, sides = content.prompt, content.answers[:answers]
    if answers == 2 and len(sides) < 2:
        raise LeftOut("neither answer is preferred")
    if isinstance(prompt, list):
        if answers == 1 and not (sides and prompt and prompt[-1].get("prefix")):
            *prompt, last = _answered(prompt + (sides[0] if sides else []))
            sides = ([last],)
        sides = tuple(map(_answered, sides))
        if any(side[0]["role"] != "assistant" for side in sides):
            raise Unusable("the two sides have different prompts")
    asked = [turn["content"] for turn in prompt if turn["role"] == "user"] if isinstance(prompt, list) else [prompt]
    if all(map(is_blank, asked)) and (isinstance(prompt, list) or not answers):
        raise Unusable("the prompt is empty")
    if answers == 1:
        turn = messages.as_answer([], sides[0])[-1]
        if is_blank(turn["content"]) and "tool_calls" not in turn:
            raise Unusable("the answer is empty")
    return replace(content, prompt=prompt, answers=sides)


def _answered(chat: Chat) -> Chat:
    """The chat up to its last assistant turn."""
    if not (ends := [index + 1 for index, turn in enumerate(chat) if turn["role"] == "assistant"]):
        raise Unusable("there is no answer to learn from")
    return chat[: ends[-1]]


_STOCK = Columns()
