"""Row layouts: whatever its columns, a row comes down to a prompt and up to two answers. See `LAYOUTS`."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from plumbing.chat import messages
from plumbing.chat.encoding import Content
from plumbing.chat.messages import Chat, as_text, is_blank, new_turn, objects, text_or_chat
from plumbing.console import UserError

Row = dict[str, Any]
_MAX_REPLIES = 64  # to one message of a tree, since pairs grow with the square
_ASIDES = ("input", "context", "question")  # they follow an instruction, in this order
_TREES = "Open-Assistant trees"


def number(value: Any, field: str) -> float:
    with contextlib.suppress(ValueError):
        number = float(re.sub(r",(?=\d\d?$)", ".", str(value)))  # 0,5 has a decimal comma; 1,250 could be either
        if abs(number) < 1e30:
            return number
    raise UserError(f"field {field!r} is not a finite number such as 0.5: {str(value)[:40]}")


def _transcript(text: str | Chat) -> str | Chat:
    """Human/Assistant text as messages; anything else as it is. A speaker named twice running is a quotation."""
    if not isinstance(text, str) or not re.match(r"\s*Human:", text) or "\n\nAssistant:" not in text:
        return text
    first, *pieces = re.split(r"\n\n(?=Human:|Assistant:)", text.lstrip())
    turns = [first]
    for piece in pieces:
        if piece.startswith(("Human:", "Assistant:")[len(turns) % 2]):
            turns.append(piece)
        else:
            turns[-1] += "\n\n" + piece
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": turn.partition(":")[2].removeprefix(" ")} for role, turn in zip(roles, turns)]


def join(prompt: str | Chat, answers: list[str | Chat]) -> Content:
    """A conversation from a prompt and answers in any mix of text, single turns and whole chats."""
    opening = [new_turn("user", prompt)] if isinstance(prompt, str) else prompt
    question, chats = next((turn for turn in opening if turn["role"] == "user"), None), []
    for answer in answers:
        turns = [new_turn("assistant", answer)] if isinstance(answer, str) else answer
        whole = turns and turns[0]["role"] != "assistant" and (isinstance(prompt, str) or question in turns)
        system = [turn for turn in opening[:1] if turn["role"] == "system" and turns and turns[0]["role"] != "system"]
        chats.append(system + turns if whole else opening + turns)
    if not chats:
        return Content(opening)
    shared = 0
    while shared < min(map(len, chats)) - 1 and all(chat[shared] == chats[0][shared] for chat in chats):
        shared += 1
    return Content(chats[0][:shared], tuple(chat[shared:] for chat in chats))


def _prompted(row: Row, prompt_field: str, *answer_fields: str) -> Content:
    prompt = text_or_chat(row.get(prompt_field), prompt_field, takes_one=True)
    answers = [text_or_chat(row.get(field), field, isinstance(prompt, list)) for field in answer_fields]
    if len(answers) == 2:
        answers = [_transcript(answer) for answer in answers]
    if all(isinstance(part, str) for part in (prompt, *answers)) and "system" not in row and history(row) is None:
        return Content(prompt, tuple(answers))
    last = prompt[-1] if prompt and isinstance(prompt, list) else {}
    is_whole = any(isinstance(answer, list) and answer and answer[0]["role"] != "assistant" for answer in answers)
    if last.get("role") == "assistant" and "tool_calls" not in last and not is_whole:
        prompt = [*prompt[:-1], last | {"prefix": True}]  # type: ignore[list-item]  # Mistral's mark for a begun turn
    return join(prompt, answers)


def _asked(row: Row, question_field: str, *answer_fields: str) -> Content:
    parts = [as_text(row.get(question_field), question_field)]
    parts += [
        as_text(row[field], field) for field in _ASIDES if field != question_field and not is_blank(row.get(field))
    ]
    question = "\n\n".join(part for part in dict.fromkeys(parts) if part.strip())
    return join(question, [text_or_chat(row.get(field), field) for field in answer_fields])


def _conversation(row: Row, field: str, *answer_fields: str) -> Content:
    chat = messages.chat(row.get(field), field)
    if not answer_fields and chat and chat[-1]["role"] == "assistant" and not chat[-1].get("prefix"):
        return Content(chat[:-1], (chat[-1:],))
    answers = [text_or_chat(row.get(field), field, takes_one=True) for field in answer_fields]
    if not answers and chat and chat[-1]["role"] == "user":  # its answer may be in a column
        answers = [
            row[name] for name in ("completion", "response", "output", "answer") if isinstance(row.get(name), str)
        ][:1]
    elif chat and any(chat[-1:] == ([new_turn("assistant", x)] if isinstance(x, str) else x) for x in answers):
        chat = chat[:-1]  # it already ends in one of the two
    return join(chat, answers)


def _with_rejected(row: Row, field: str, rejected: str) -> Content:
    chosen = _conversation(row, field)
    return join(chosen.prompt, [*chosen.answers, text_or_chat(row.get(rejected), rejected, takes_one=True)])


def history(row: Row) -> Chat | None:
    """Earlier turns, as messages or as pairs of a question and its answer. None if the column holds neither."""
    items = messages.parsed(row.get("history"))
    if not isinstance(items, list):
        return None
    if all(map(messages.is_message, items)):
        return messages.chat(items, "history")
    if not all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
        return None
    return [new_turn(role, as_text(x, "history")) for item in items for role, x in zip(("user", "assistant"), item)]


def _unprompted(row: Row, *fields: str) -> Content:
    sides = [_transcript(text_or_chat(row.get(field), field)) for field in fields]
    texts = [side for side in sides if isinstance(side, str)]
    if len(texts) < len(sides):
        return join([], sides)
    # The prompt is the words in common, short of either text's end, so that each answer has some text.
    shared = os.path.commonprefix([text[:-1] for text in texts])
    end = max(shared.rfind(" "), shared.rfind("\n"), 0) or len(shared)
    return Content(shared[:end], tuple(text[end:] for text in texts), is_whole=True)


def tools(row: Row) -> list[dict] | None:
    """Each as {"type": "function", "function": SCHEMA}, which is the one form that every template reads."""

    def wrapped(tool: dict) -> dict:
        if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
            return tool
        schema = {"parameters" if key == "input_schema" else key: x for key, x in tool.items() if key != "type"}
        return {"type": "function", "function": schema}

    listed = [list(map(wrapped, objects(row.get(field) or [], field))) for field in ("tools", "functions")]
    return listed[0] + [tool for tool in listed[1] if tool not in listed[0]] or None


def _openai_pair(row: Row, field: str, *answer_fields: str) -> Content:
    request = (objects(row.get(field), field) or [{}])[0]
    content = _conversation(row | {"input.messages": request.get("messages")}, "input.messages", *answer_fields)
    return replace(content, tools=tools(request))


def _webgpt(row: Row, *fields: str) -> Content:
    question = row.get("question")
    question = as_text(question.get("full_text") if isinstance(question, dict) else question, "question.full_text")
    lead = number(row.get("score_0"), "score_0") - number(row.get("score_1"), "score_1")
    order = ("answer_0", "answer_1") if lead > 0 else ("answer_1", "answer_0")
    return join(question, [as_text(row.get(field), field) for field in order] if lead else [])


def _tree(node: dict, earlier: Chat, pairs: bool) -> list[Content]:
    """Every two ranked replies to one prompt, or else the one path that takes the best reply at each fork."""
    if node.get("deleted"):
        return []
    chat = earlier + messages.chat({"role": node.get("role"), "content": node.get("text")}, "prompt.replies")
    replies = [reply for reply in objects(node.get("replies") or [], "prompt.replies") if not reply.get("deleted")]
    if len(replies) > _MAX_REPLIES:
        raise UserError(f"field 'prompt.replies' has more than the limit of {_MAX_REPLIES} replies to one message")
    ranked = [reply for reply in replies if reply.get("rank") is not None]
    ranked.sort(key=lambda reply: number(reply["rank"], "prompt.replies.rank"))
    if not pairs:
        # Follow-up questions have no rank: take one that was answered.
        onward = ranked or [reply for reply in replies if reply.get("replies") or chat[-1]["role"] == "user"]
        return _tree(onward[0], chat, pairs) if onward else [_conversation({"chat": chat}, "chat")]
    contents = [
        join(chat, [as_text(reply.get("text"), "prompt.replies.text") for reply in (better, worse)])
        for better, worse in itertools.combinations(ranked, 2)
        if chat[-1]["role"] == "user" and better["rank"] != worse["rank"]
    ]
    return contents + [content for reply in replies for content in _tree(reply, chat, pairs)]


def _trees(pairs: bool, row: Row, *fields: str) -> list[Content]:
    roots = objects(row.get("prompt"), "prompt") if fields == ("prompt.replies",) else [row]
    return [content for root in roots for content in _tree(root, [], pairs)]


def _loose_messages(row: Row, *fields: str) -> Content:
    raise UserError("these are single Open-Assistant messages, not conversations; use the data set's trees file")


# Name; the uses it serves, by the number of answers they take; columns, with | between alternatives; reader.
# The first that fits wins. A reader gets the row, then the names of the columns that matched.
LAYOUTS: list[tuple[str, set[int], str, Callable[..., Content | list[Content]]]] = [
    (_TREES, {2}, "prompt.replies|replies", functools.partial(_trees, True)),
    (_TREES, {0, 1}, "prompt.replies|replies", functools.partial(_trees, False)),
    ("Open-Assistant messages", {0, 1, 2}, "parent_id role text", _loose_messages),
    ("WebGPT comparisons", {0, 1, 2}, "question answer_0 answer_1 score_0 score_1", _webgpt),
    ("OpenAI preferences", {0, 1, 2}, "input preferred_output non_preferred_output", _openai_pair),
    ("pykoi ranking", {0, 1, 2}, "question up_ranking_answer low_ranking_answer", _asked),
    ("prompt and pair", {0, 1, 2}, "prompt chosen rejected", _prompted),
    ("conversation and pair", {0, 1, 2}, "messages|conversations|conversation chosen rejected", _conversation),
    ("conversation and rejected", {2}, "messages|conversations rejected_response|rejected_messages", _with_rejected),
    ("question and pair", {0, 1, 2}, "instruction|question|input chosen rejected", _asked),
    ("whole pair", {0, 1, 2}, "chosen rejected", _unprompted),
    ("prompt and completion", {1}, "prompt completion", _prompted),
    ("conversation", {0, 1}, "messages|conversations|conversation", _conversation),
    ("prompt", {0}, "prompt", _prompted),
    ("question and answer", {1}, "instruction|question|input output|response|answer|completion", _asked),
    ("question", {0}, "instruction|question|input", _asked),
    ("text", {1}, "text", lambda row, field: Content("", (as_text(row.get(field), field),), is_whole=True)),
    ("text", {0}, "text", lambda row, field: Content(as_text(row.get(field), field))),
]
