"""Rows to content: whatever its columns, a row comes down to a prompt and up to two answers. See `_LAYOUTS`."""

import ast
import contextlib
import functools
import itertools
import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from plumbing.console import UserError, warn
from plumbing.files import plain_name

Chat = list[dict[str, Any]]
_Row = dict[str, Any]


@dataclass(frozen=True)
class Content:
    """Raw text if the prompt and the answers are strings, a conversation if they are lists of messages."""

    prompt: Any
    answers: tuple[Any, ...] = ()  # best first
    tools: list[dict] | None = None
    margin: float = 0.0
    document: bool = False  # a plain `text` row: all answer, no prompt
    notes: tuple[str, ...] = ()  # what the summary should count about this row


class Unusable(Exception):
    """A well-formed row with nothing to learn from. It is dropped, and counted under this reason."""


_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "human": "user", "prompter": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "bot", "model", "function_call"), "assistant")
_MESSAGE_EXTRAS = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking", "weight")
_MAX_REPLIES = 64  # to one message of a tree, since pairs grow with the square


def _text(value: Any, field: str) -> str:
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    if not isinstance(value, str):
        raise UserError(f"field {field!r} " + ("is missing" if value is None else f"is not text: {str(value)[:40]}"))
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise UserError(f"field {field!r} holds half of a Unicode surrogate pair; mend or remove it")
    return value


def _number(value: Any, field: str) -> float:
    with contextlib.suppress(ValueError):
        number = float(re.sub(r",(?=\d\d?$)", ".", str(value)))  # 0,5 has a decimal comma; 1,250 could be either
        if abs(number) < 1e30:
            return number
    raise UserError(f"field {field!r} is not a finite number such as 0.5: {str(value)[:40]}")


def _objects(value: Any, field: str) -> list[dict]:
    """A list of objects, which a table holds as JSON or as Python's own spelling."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(value) if isinstance(value, str) else value
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise UserError(f"field {field!r} " + ("is missing" if value is None else "is not a list of objects"))
    return items


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _message(raw: dict, field: str) -> dict[str, Any]:
    raw = {key: value for key, value in raw.items() if value is not None}  # Parquet fills absent keys with null
    speaker, content = str(raw.get("role", raw.get("from"))).strip().lower(), raw.get("content", raw.get("value"))
    if speaker not in _ROLES:
        raise UserError(f"field {field!r} has the role {speaker[:40]!r}; use system, user, assistant or tool")
    extras = {key: raw[key] for key in _MESSAGE_EXTRAS if key in raw}
    if speaker == "function_call":
        raw["tool_calls"], content = content, ""
    if calls := _objects(raw.get("tool_calls") or [], f"{field}.tool_calls"):
        extras["tool_calls"], content = [_tool_call(call, f"{field}.tool_calls") for call in calls], content or ""
    if isinstance(content, list):
        content = "".join(_text(part.get("text"), f"{field}.content.text") for part in _objects(content, field))
    return _turn(_ROLES[speaker], _text(content, f"{field}.content")) | extras


def _tool_call(call: dict, field: str) -> dict[str, Any]:
    """OpenAI writes arguments as a JSON string. Templates expect an object, and would quote a string twice."""
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = _objects(function.get("arguments") or {}, f"{field}.arguments") or [{}]
    function = {"name": _text(function.get("name"), f"{field}.name"), "arguments": arguments[0]}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})


def _chat(value: Any, field: str) -> Chat:
    return [_message(raw, f"{field}[{index}]") for index, raw in enumerate(_objects(value, field))]


def text_or_messages(value: Any, field: str) -> str | Chat:
    return _text(value, field) if isinstance(value, str) else _chat(value, field)


def _text_or_chat(row: _Row, field: str) -> str | Chat:
    value = row.get(field)
    in_a_cell = isinstance(value, str) and re.match(r"""\[\s*\{\s*["'](role|content)["']""", value)
    if in_a_cell and re.search(r"""["']role["']:\s*["'](user|assistant)["']""", row[field]):
        return _chat(value, field)
    return _chat(value, field) if isinstance(value, list | dict) else _text(value, field)


def _transcript(text: str | Chat) -> str | Chat:
    """Human/Assistant text as messages; anything else as it is. A speaker named twice running is a quotation."""
    if not isinstance(text, str) or not re.match(r"\s*Human:", text) or "\n\nAssistant:" not in text:
        return text
    turns: list[list[str]] = [[]]
    for piece in re.split(r"(?=\n\n(?:Human|Assistant):)", text.lstrip()):
        if piece.startswith(("\n\nHuman:", "\n\nAssistant:")[len(turns) % 2]):
            turns.append([])
        turns[-1].append(piece)
    roles = itertools.cycle(["user", "assistant"])
    return [_turn(role, "".join(turn).partition(":")[2].removeprefix(" ")) for role, turn in zip(roles, turns)]


def _join(prompt: str | Chat, answers: list[str | Chat]) -> Content:
    """A conversation from a prompt and answers in any mix of text, single turns and whole chats."""
    opening = [_turn("user", prompt)] if isinstance(prompt, str) else prompt
    question, chats = next((turn for turn in opening if turn["role"] == "user"), None), []
    for answer in answers:
        turns = [_turn("assistant", answer)] if isinstance(answer, str) else answer
        whole = turns and turns[0]["role"] != "assistant" and (isinstance(prompt, str) or question in turns)
        chats.append(turns if whole else opening + turns)
    if not chats:
        return Content(opening)
    shared = 0
    while shared < min(map(len, chats)) - 1 and all(chat[shared] == chats[0][shared] for chat in chats):
        shared += 1
    return Content(chats[0][:shared], tuple(chat[shared:] for chat in chats))


def _prompted(row: _Row, prompt_field: str, *answer_fields: str) -> Content:
    prompt, answers = _text_or_chat(row, prompt_field), [_text_or_chat(row, field) for field in answer_fields]
    if len(answers) == 2:
        answers = [_transcript(answer) for answer in answers]
    if all(isinstance(part, str) for part in (prompt, *answers)) and "system" not in row:
        return Content(prompt, tuple(answers))
    return _join(prompt, answers)


def _asked(row: _Row, question_field: str, *answer_fields: str) -> Content:
    parts = [_text(row.get(question_field), question_field)]
    parts += [_text(row[field], field) for field in ("input", "context") if field != question_field and row.get(field)]
    question = "\n\n".join(part for part in parts if part.strip())
    return _join(question, [_text_or_chat(row, field) for field in answer_fields])


def _conversation(row: _Row, field: str, *answer_fields: str) -> Content:
    chat = _chat(row.get(field), field)
    if not answer_fields and chat and chat[-1]["role"] == "assistant":
        return Content(chat[:-1], (chat[-1:],))
    return _join(chat, [_text_or_chat(row, field) for field in answer_fields])


def _unprompted(row: _Row, *fields: str) -> Content:
    if stray := [name for name in ("prompt", "instruction", "question", "messages", "conversations") if row.get(name)]:
        raise UserError(f"field {stray[0]!r} is here, but is missing from the first row; give it in every row")
    sides = [_transcript(_text_or_chat(row, field)) for field in fields]
    texts = [side for side in sides if isinstance(side, str)]
    if len(texts) < len(sides):
        return _join([], sides)
    # The prompt is the words in common, short of either text's end, so that each answer has some text.
    shared = os.path.commonprefix([text[:-1] for text in texts])
    end = max(shared.rfind(" "), shared.rfind("\n"), 0) or len(shared)
    return Content(shared[:end], tuple(text[end:] for text in texts))


def _openai_pair(row: _Row, field: str, *answer_fields: str) -> Content:
    request = (_objects(row.get(field), field) or [{}])[0]
    content = _conversation(row | {"input.messages": request.get("messages")}, "input.messages", *answer_fields)
    return replace(content, tools=_objects(request.get("tools") or [], "input.tools") or None)


def _webgpt(row: _Row, *fields: str) -> Content:
    question = row.get("question")
    question = _text(question.get("full_text") if isinstance(question, dict) else question, "question.full_text")
    lead = _number(row.get("score_0"), "score_0") - _number(row.get("score_1"), "score_1")
    order = ("answer_0", "answer_1") if lead > 0 else ("answer_1", "answer_0")
    return _join(question, [_text(row.get(field), field) for field in order] if lead else [])


def _tree(node: dict, history: Chat, pairs: bool) -> list[Content]:
    """Every two ranked replies to one prompt, or else the one path that takes the best reply at each fork."""
    if node.get("deleted"):
        return []
    chat = [*history, _message({"role": node.get("role"), "content": node.get("text")}, "prompt.replies")]
    replies = [reply for reply in _objects(node.get("replies") or [], "prompt.replies") if not reply.get("deleted")]
    if len(replies) > _MAX_REPLIES:
        raise UserError(f"field 'prompt.replies' has more than the limit of {_MAX_REPLIES} replies to one message")
    ranked = [reply for reply in replies if reply.get("rank") is not None]
    ranked.sort(key=lambda reply: _number(reply["rank"], "prompt.replies.rank"))
    if not pairs:
        # Follow-up questions have no rank: take one that was answered.
        onward = ranked or [reply for reply in replies if reply.get("replies") or chat[-1]["role"] == "user"]
        return _tree(onward[0], chat, pairs) if onward else [_conversation({"chat": chat}, "chat")]
    contents = [
        _join(chat, [_text(reply.get("text"), "prompt.replies.text") for reply in (better, worse)])
        for better, worse in itertools.combinations(ranked, 2)
        if chat[-1]["role"] == "user" and better["rank"] != worse["rank"]
    ]
    return contents + [content for reply in replies for content in _tree(reply, chat, pairs)]


def _trees(row: _Row, pairs: bool) -> list[Content]:
    return [content for root in _objects(row.get("prompt"), "prompt") for content in _tree(root, [], pairs)]


def _loose_messages(row: _Row, *fields: str) -> Content:
    raise UserError("these are single Open-Assistant messages, not conversations; use the data set's trees file")


# Name; the uses it serves, by the number of answers they take; columns, with | between alternatives; reader.
# The first that fits wins. A reader gets the row, then the names of the columns that matched.
_LAYOUTS: list[tuple[str, set[int], str, Callable[..., Content | list[Content]]]] = [
    ("Open-Assistant trees", {2}, "prompt.replies", lambda row, _: _trees(row, pairs=True)),
    ("Open-Assistant trees", {0, 1}, "prompt.replies", lambda row, _: _trees(row, pairs=False)),
    ("Open-Assistant messages", {0, 1, 2}, "parent_id role text", _loose_messages),
    ("WebGPT comparisons", {0, 1, 2}, "question answer_0 answer_1 score_0 score_1", _webgpt),
    ("OpenAI preferences", {0, 1, 2}, "input preferred_output non_preferred_output", _openai_pair),
    ("pykoi ranking", {0, 1, 2}, "question up_ranking_answer low_ranking_answer", _asked),
    ("prompt and pair", {0, 1, 2}, "prompt chosen rejected", _prompted),
    ("conversation and pair", {0, 1, 2}, "messages|conversations|conversation chosen rejected", _conversation),
    ("question and pair", {0, 1, 2}, "instruction|question|input chosen rejected", _asked),
    ("whole pair", {0, 1, 2}, "chosen rejected", _unprompted),
    ("prompt and completion", {1}, "prompt completion", _prompted),
    ("conversation", {0, 1}, "messages|conversations|conversation", _conversation),
    ("prompt", {0}, "prompt", _prompted),
    ("question and answer", {1}, "instruction|question|input output|response|answer|completion", _asked),
    ("question", {0}, "instruction|question|input", _asked),
    ("text", {1}, "text", lambda row, field: Content("", (_text(row.get(field), field),), document=True)),
    ("text", {0}, "text", lambda row, field: Content(_text(row.get(field), field))),
]
_COLUMNS = {name for _, _, columns, _ in _LAYOUTS for name in re.split("[ |.]", columns)}
_COLUMNS |= {"system", "context", "tools", "margin"}


def column_names(mapping: tuple[str, ...]) -> dict[str, str]:
    """Our name for each plain column name that we read, given `--columns OURS=THEIRS ...`."""
    ours = {plain_name(name): name for name in _COLUMNS}
    mapped = {}
    for item in mapping:
        name, _, theirs = map(plain_name, item.partition("="))
        if name not in ours or not theirs:
            raise UserError(f"--columns {item}: write NAME=YOUR_COLUMN, with NAME one of {', '.join(sorted(_COLUMNS))}")
        mapped[theirs] = ours[name]
    return ours | mapped


def _rename(row: _Row, names: dict[str, str]) -> _Row:
    found = [(names[plain], plain, column) for column in row if (plain := plain_name(column)) in names]
    # The last one wins: a mapped column over one that has our name, and our spelling over another.
    found.sort(key=lambda match: (plain_name(match[0]) != match[1], match[0] == match[2]))
    return {name: row[column] for name, _, column in found}


def find_layout(where: str, first: _Row, names: dict[str, str], answers: int) -> tuple[str, Callable]:
    """The layout of a source's first row, as a name and a function from each row to its contents."""
    for theirs, name in names.items():
        if theirs != plain_name(name) and theirs not in map(plain_name, first):
            warn(f"{where}: --columns maps {theirs!r} to {name!r}, but there is no such column here")
    row = _rename(first, names)
    present = set(row) | {f"{name}.{key}" for name in row if isinstance(row[name], dict) for key in row[name]}
    usable = [layout for layout in _LAYOUTS if answers in layout[1]]
    for name, _, columns, reader in usable:
        fields = [next((one for one in column.split("|") if one in present), "") for column in columns.split()]
        if all(fields):
            unused = ", ".join(column for column in first if plain_name(column) not in names)
            title = f"{name} ({', '.join(fields)}{'; other columns: ' * bool(unused)}{unused[:200]})"
            return title, functools.partial(_read, names, reader, fields, answers)
    wanted = "; ".join(columns.replace(" ", " + ") for _, _, columns, read in usable if read is not _loose_messages)
    raise UserError(
        f"{where}: found the columns {', '.join(first)[:500]}, but {('prompts', 'demonstrations', 'pairs')[answers]} "
        f"need one of: {wanted}. Map other names with --columns NAME=YOUR_COLUMN"
    )


def _read(names: dict[str, str], reader: Callable, fields: list[str], answers: int, row: _Row) -> list[Content]:
    """Run a layout's reader, and add the optional columns that go with any layout."""
    row = _rename(row, names)
    contents = reader(row, *fields)
    system = _text(row.get("system") or "", "system")
    tools = _objects(row.get("tools") or [], "tools")
    margin = _number(row.get("margin") or 0, "margin") if answers == 2 else 0.0
    result = []
    for content in contents if isinstance(contents, list) else [contents]:
        prompt = content.prompt
        if system.strip() and isinstance(prompt, list) and all(turn["role"] != "system" for turn in prompt):
            prompt = [_turn("system", system), *prompt]
        result.append(replace(content, prompt=prompt, tools=content.tools or tools or None, margin=margin))
    return result


def with_system(content: Content, system: str) -> Content:
    if isinstance(content.prompt, str):
        note = "are raw text, which takes no --system-prompt; --columns question=prompt makes them chats"
        return replace(content, notes=(*content.notes, note))
    has_own = any(turn["role"] == "system" for turn in content.prompt)
    return content if has_own else replace(content, prompt=[_turn("system", system), *content.prompt])


def narrow(content: Content, answers: int) -> Content:
    """What a script takes from the content: the prompt alone (0), the best answer too (1), or a pair (2)."""
    prompt, sides = content.prompt, content.answers[:answers]
    if answers == 2 and len(sides) < 2:
        raise Unusable("neither answer is preferred")
    if isinstance(prompt, list):
        if answers == 1:
            chat = _answered(prompt + (sides[0] if sides else []))
            prompt, sides = chat[:-1], (chat[-1:],)
        sides = tuple(_answered(side) for side in sides)
        if any(side[0]["role"] != "assistant" for side in sides):
            raise Unusable("the two sides have different prompts")
        if not any(turn["role"] == "user" and turn["content"].strip() for turn in prompt):
            raise Unusable("the prompt is empty")
    elif answers == 0 and not prompt.strip():
        raise Unusable("the prompt is empty")
    if answers == 1 and is_empty(sides[0]):
        raise Unusable("the answer is empty")
    if answers == 2 and sides[0] == sides[1]:
        raise Unusable("the two answers are the same")
    return replace(content, prompt=prompt, answers=sides)


def is_empty(answer: str | Chat) -> bool:
    turn = _turn("assistant", answer) if isinstance(answer, str) else answer[-1]
    return not turn["content"].strip() and "tool_calls" not in turn


def _answered(chat: Chat) -> Chat:
    """The chat up to its last assistant turn."""
    ends = [index + 1 for index, turn in enumerate(chat) if turn["role"] == "assistant"]
    if not ends:
        raise Unusable("there is no answer to learn from")
    return chat[: ends[-1]]
