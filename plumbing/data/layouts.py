"""Rows to content: whatever its columns, a row comes down to a prompt and up to two answers. See `_LAYOUTS`."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from plumbing.chat import messages
from plumbing.chat.content import Content, Gap, continued, is_empty
from plumbing.chat.messages import Chat, Unusable, as_text, is_blank, new_turn, objects
from plumbing.console import UserError
from plumbing.data import unused_fields
from plumbing.data.formats import plain_name

_Row = dict[str, Any]
_MAX_REPLIES = 64  # to one message of a tree, since pairs grow with the square
_ASIDES = ("input", "context", "question")  # they follow an instruction, in this order
_TREES = "Open-Assistant trees"


def _number(value: Any, field: str) -> float:
    with contextlib.suppress(ValueError):
        number = float(re.sub(r",(?=\d\d?$)", ".", str(value)))  # 0,5 has a decimal comma; 1,250 could be either
        if abs(number) < 1e30:
            return number
    raise UserError(f"field {field!r} is not a finite number such as 0.5: {str(value)[:40]}")


def _text_or_chat(row: _Row, field: str, takes_one: bool = False) -> str | Chat:
    return messages.text_or_chat(row.get(field), field, takes_one)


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


def _join(prompt: str | Chat, answers: list[str | Chat]) -> Content:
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


def _prompted(row: _Row, prompt_field: str, *answer_fields: str) -> Content:
    prompt = _text_or_chat(row, prompt_field, takes_one=True)
    answers = [_text_or_chat(row, field, isinstance(prompt, list)) for field in answer_fields]
    if len(answers) == 2:
        answers = [_transcript(answer) for answer in answers]
    if all(isinstance(part, str) for part in (prompt, *answers)) and "system" not in row and _history(row) is None:
        return Content(prompt, tuple(answers))
    last = prompt[-1] if prompt and isinstance(prompt, list) else {}
    is_whole = any(isinstance(answer, list) and answer and answer[0]["role"] != "assistant" for answer in answers)
    if last.get("role") == "assistant" and "tool_calls" not in last and not is_whole:
        prompt = [*prompt[:-1], last | {"prefix": True}]  # type: ignore[list-item]  # Mistral's mark for a begun turn
    return _join(prompt, answers)


def _asked(row: _Row, question_field: str, *answer_fields: str) -> Content:
    parts = [as_text(row.get(question_field), question_field)]
    parts += [
        as_text(row[field], field) for field in _ASIDES if field != question_field and not is_blank(row.get(field))
    ]
    question = "\n\n".join(part for part in dict.fromkeys(parts) if part.strip())
    return _join(question, [_text_or_chat(row, field) for field in answer_fields])


def _conversation(row: _Row, field: str, *answer_fields: str) -> Content:
    chat = messages.chat(row.get(field), field)
    if not answer_fields and chat and chat[-1]["role"] == "assistant" and not chat[-1].get("prefix"):
        return Content(chat[:-1], (chat[-1:],))
    answers = [_text_or_chat(row, field, takes_one=True) for field in answer_fields]
    if not answers and chat and chat[-1]["role"] == "user":  # its answer may be in a column
        answers = [
            row[name] for name in ("completion", "response", "output", "answer") if isinstance(row.get(name), str)
        ][:1]
    elif chat and any(chat[-1:] == ([new_turn("assistant", x)] if isinstance(x, str) else x) for x in answers):
        chat = chat[:-1]  # it already ends in one of the two
    return _join(chat, answers)


def _with_rejected(row: _Row, field: str, rejected: str) -> Content:
    chosen = _conversation(row, field)
    return _join(chosen.prompt, [*chosen.answers, _text_or_chat(row, rejected, takes_one=True)])


def _history(row: _Row) -> Chat | None:
    """Earlier turns, as messages or as pairs of a question and its answer. None if the column holds neither."""
    items = messages.parsed(row.get("history"))
    if not isinstance(items, list):
        return None
    if all(map(messages.is_message, items)):
        return messages.chat(items, "history")
    if not all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
        return None
    return [new_turn(role, as_text(x, "history")) for item in items for role, x in zip(("user", "assistant"), item)]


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
    return Content(shared[:end], tuple(text[end:] for text in texts), is_split=True)


def _openai_pair(row: _Row, field: str, *answer_fields: str) -> Content:
    request = (objects(row.get(field), field) or [{}])[0]
    content = _conversation(row | {"input.messages": request.get("messages")}, "input.messages", *answer_fields)
    return replace(content, tools=_tools(request))


def _webgpt(row: _Row, *fields: str) -> Content:
    question = row.get("question")
    question = as_text(question.get("full_text") if isinstance(question, dict) else question, "question.full_text")
    lead = _number(row.get("score_0"), "score_0") - _number(row.get("score_1"), "score_1")
    order = ("answer_0", "answer_1") if lead > 0 else ("answer_1", "answer_0")
    return _join(question, [as_text(row.get(field), field) for field in order] if lead else [])


def _tree(node: dict, history: Chat, pairs: bool) -> list[Content]:
    """Every two ranked replies to one prompt, or else the one path that takes the best reply at each fork."""
    if node.get("deleted"):
        return []
    chat = history + messages.chat({"role": node.get("role"), "content": node.get("text")}, "prompt.replies")
    replies = [reply for reply in objects(node.get("replies") or [], "prompt.replies") if not reply.get("deleted")]
    if len(replies) > _MAX_REPLIES:
        raise UserError(f"field 'prompt.replies' has more than the limit of {_MAX_REPLIES} replies to one message")
    ranked = [reply for reply in replies if reply.get("rank") is not None]
    ranked.sort(key=lambda reply: _number(reply["rank"], "prompt.replies.rank"))
    if not pairs:
        # Follow-up questions have no rank: take one that was answered.
        onward = ranked or [reply for reply in replies if reply.get("replies") or chat[-1]["role"] == "user"]
        return _tree(onward[0], chat, pairs) if onward else [_conversation({"chat": chat}, "chat")]
    contents = [
        _join(chat, [as_text(reply.get("text"), "prompt.replies.text") for reply in (better, worse)])
        for better, worse in itertools.combinations(ranked, 2)
        if chat[-1]["role"] == "user" and better["rank"] != worse["rank"]
    ]
    return contents + [content for reply in replies for content in _tree(reply, chat, pairs)]


def _trees(pairs: bool, row: _Row, *fields: str) -> list[Content]:
    roots = objects(row.get("prompt"), "prompt") if fields == ("prompt.replies",) else [row]
    return [content for root in roots for content in _tree(root, [], pairs)]


def _loose_messages(row: _Row, *fields: str) -> Content:
    raise UserError("these are single Open-Assistant messages, not conversations; use the data set's trees file")


# Name; the uses it serves, by the number of answers they take; columns, with | between alternatives; reader.
# The first that fits wins. A reader gets the row, then the names of the columns that matched.
_LAYOUTS: list[tuple[str, set[int], str, Callable[..., Content | list[Content]]]] = [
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
    ("text", {1}, "text", lambda row, field: Content("", (as_text(row.get(field), field),), document=True)),
    ("text", {0}, "text", lambda row, field: Content(as_text(row.get(field), field))),
]
_COLUMNS = {name for _, _, columns, _ in _LAYOUTS for name in re.split("[ |.]", columns)}
_COLUMNS |= {"system", "context", "tools", "margin", "functions", "history", "label", "kto_tag", "chat_template_kwargs"}
_COLUMNS |= {"chosen_gaps", "rejected_gaps"}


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


@functools.lru_cache(maxsize=256)
def _sources(columns: tuple[str, ...], names: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """The column that each of our names is read from."""
    ours = dict(names)
    found = [(ours[plain], plain, column) for column in columns if (plain := plain_name(column)) in ours]
    # The last one wins: a mapped column over one that has our name, and our spelling over another.
    found.sort(key=lambda match: (plain_name(match[0]) != match[1], match[0] == match[2]))
    return {name: column for name, _, column in found}


def _paths(row: _Row) -> list[str]:
    """A row's columns, with those inside them as --columns takes them. A list shows its first item alone."""
    paths = []
    for path, value in messages.walk(row, skip=lambda key, _: isinstance(key, int) and key > 0):
        has_parts = isinstance(value, dict | list) and value
        if len(path) == 3 or (len(path) < 3 and not has_parts):
            paths.append(".".join(map(str, path)))
    return paths


def find_layout(
    where: str, first: _Row, names: dict[str, str], answers: int, may_be_empty: bool = False
) -> tuple[str, Callable]:
    """The layout of a source's first row, as a name and a function from each row to its contents."""
    mapping = tuple((theirs, name) for theirs, name in names.items())
    row = {name: first[column] for name, column in _sources(tuple(first), mapping).items()}
    present = set(row) | {f"{name}.{key}" for name in row if isinstance(row[name], dict) for key in row[name]}
    if not {"role", "text"} <= present:
        present.discard("replies")
    for name, _, columns, reader in (layout for layout in _LAYOUTS if answers in layout[1]):
        fields = [next((one for one in column.split("|") if one in present), "") for column in columns.split()]
        if all(fields):
            unused = ", ".join(column for column in first if plain_name(column) not in names)
            title = f"{name} ({', '.join(fields)}{'; other columns: ' * bool(unused)}{unused[:200]})"
            return title, functools.partial(_read, mapping, reader, fields, answers)
    if may_be_empty:
        return f"no prompt (columns: {', '.join(first)[:200]})", lambda row: [Content("")]
    usual = ("prompt, or messages", "prompt + completion, question + answer, or messages", "prompt + chosen + rejected")
    raise UserError(
        f"{where}: found the columns {', '.join(_paths(first))[:300]}, but "
        f"{('prompts', 'demonstrations', 'pairs')[answers]} need others, such as {usual[answers]}. "
        "Name yours with --columns NAME=YOUR.COLUMN, or reshape each row with --map FILE.py:FUNCTION"
    )


def _read(mapping: tuple, reader: Callable, fields: list[str], answers: int, given: _Row) -> list[Content]:
    """Run a layout's reader, add the optional columns that go with any layout, and account for the rest."""
    sources = _sources(tuple(given), mapping)
    row = {name: given[column] for name, column in sources.items()}
    contents = reader(row, *fields)
    contents = contents if isinstance(contents, list) else [contents]
    used = {field.partition(".")[0] for field in fields}
    if reader is _asked:
        used |= set(_ASIDES)
    if len(row) > len(fields):
        contents = [_with_options(content, row, answers, used) for content in contents]
    if not contents or fields[0] == "replies":
        return contents
    sides = [contents[0].prompt, *contents[0].answers]
    if reader is _prompted and isinstance(row[fields[0]], str) and not isinstance(sides[0], str):
        used.discard(fields[0])  # beside whole chats it is not read, and should only repeat them
    cells = {sources[name]: row[name] for name in fields if name in row}
    notes = list(unused_fields.doubts(cells, sides))
    account = unused_fields.unused if answers else unused_fields.only_for_rewards
    notes += account(given, {sources[name] for name in used if name in sources}, sides)
    return [replace(contents[0], notes=tuple(notes)), *contents[1:]] if notes else contents


def _with_options(content: Content, row: _Row, answers: int, used: set[str]) -> Content:
    """Adds the columns that it reads to `used`."""
    row, prompt = {name: value for name, value in row.items() if not is_blank(value)}, content.prompt
    for name in row.keys() & {"label", "kto_tag"} if answers == 1 and not content.document else ():
        label = str(row[name]).strip().lower()
        if name == "label" and label not in ("true", "false") and used & {"instruction", "question", "input"}:
            continue  # beside a question, a number or a word is more often a class
        if messages.is_no(label):
            raise Unusable(f"its {name} says that the answer is bad; if it means something else, remove it by --map")
        used |= {name} if label in ("true", "1", "1.0", "yes", "good", "desirable") else set()
    if isinstance(prompt, list) and (history := _history(row)):
        opening = list(itertools.takewhile(lambda turn: turn["role"] == "system", prompt))
        is_there = prompt[len(opening) :][: len(history)] == history
        prompt = prompt if is_there else opening + history + prompt[len(opening) :]
        used.add("history")
    if isinstance(prompt, list) and "system" in row and all(turn["role"] != "system" for turn in prompt):
        prompt = [new_turn("system", as_text(row["system"], "system")), *prompt]
    margin = _number(row.get("margin", 0), "margin") if answers == 2 else 0.0
    used |= {
        "tools" if "tools" in row else "functions",
        "chat_template_kwargs",
        "margin",
        "chosen_gaps",
        "rejected_gaps",
    }
    gaps = (_gaps(row, "chosen"), _gaps(row, "rejected"))
    return replace(
        content,
        prompt=prompt,
        tools=content.tools or _tools(row),
        margin=margin,
        template_kwargs=_template_kwargs(row) or None,
        gaps=gaps if any(gaps) else (),
    )


def _tools(row: _Row) -> list[dict] | None:
    """Each as {"type": "function", "function": SCHEMA}, which is the one form that every template reads."""

    def wrapped(tool: dict) -> dict:
        if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
            return tool
        schema = {"parameters" if key == "input_schema" else key: x for key, x in tool.items() if key != "type"}
        return {"type": "function", "function": schema}

    functions = [{"type": "function", "function": each} for each in objects(row.get("functions") or [], "functions")]
    return list(map(wrapped, objects(row.get("tools") or [], "tools"))) or functions or None


def _template_kwargs(row: _Row) -> dict[str, Any]:
    (kwargs, *_) = objects(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    return {name: value for name, value in kwargs.items() if value is not None}


def template_options(record: _Row) -> dict[str, Any]:
    """What the template was given with a prompt, from the prompt's record: its arguments, and `tools` if it has any."""
    row = {name: record[column] for name, column in _sources(tuple(record), tuple(column_names(()).items())).items()}
    row = {name: value for name, value in row.items() if not is_blank(value)}
    request = messages.parsed(row.get("input")) if "preferred_output" in row else None
    tools = _tools(request) if isinstance(request, dict) else None
    return _template_kwargs(row) | ({"tools": tools} if (tools := tools or _tools(row)) else {})


def _gaps(row: _Row, side: str) -> list[Gap]:
    """As sample.py writes them: [the message's number in that column, start, end] for each text of a tool's."""
    if (field := f"{side}_gaps") not in row:
        return []
    answer = _text_or_chat(row, side, takes_one=True)
    texts = [answer] if isinstance(answer, str) else [turn["content"] for turn in answer]
    with contextlib.suppress(TypeError, ValueError, IndexError, OverflowError):
        gaps = [(texts[number], int(start), int(end)) for number, start, end in messages.parsed(row[field])]
        if all(0 <= start <= end <= len(text) for text, start, end in gaps):
            return gaps
    raise UserError(f"field {field!r} is not a list of [message, start, end] within {side!r}")


def has_plain_prompt(content: Content) -> bool:
    """Text that could be meant for the model as it is, or as a user's message."""
    return isinstance(content.prompt, str) and bool(content.prompt.strip()) and not content.is_split


def in_format(content: Content, prompt_format: str | None) -> Content:
    """For a plain prompt."""
    if prompt_format is None:
        raise UserError(
            "this prompt is plain text, and the model has a chat template. Add --prompt-format chat to send it as a "
            "user's message, or --prompt-format raw to send it as it is"
        )
    joined = _join(content.prompt, list(content.answers)) if prompt_format == "chat" else content
    return replace(content, prompt=joined.prompt, answers=joined.answers)


def with_defaults(content: Content, system: str | None, template_kwargs: dict[str, Any]) -> Content:
    """What the flags give to a row that does not say."""
    content = replace(content, template_kwargs=template_kwargs | (content.template_kwargs or {}))
    if system and has_plain_prompt(content):
        raise UserError("raw text has no place for --system-prompt: leave that out, or add --prompt-format chat")
    if system and isinstance(content.prompt, list) and all(turn["role"] != "system" for turn in content.prompt):
        return replace(content, prompt=[new_turn("system", system), *content.prompt])
    return content


def ready_to_observe(content: Content) -> Content:
    """The prompt alone. If it has no text or user message to add an observation to, it gains an empty message."""
    prompt = [] if is_blank(content.prompt) else content.prompt
    if isinstance(prompt, list) and all(turn["role"] != "user" for turn in prompt):
        prompt = [*prompt, new_turn("user", "")]
    return replace(content, prompt=prompt, answers=())


def narrow(content: Content, answers: int) -> Content:
    """What a script takes from the content: the prompt alone (0), the best answer too (1), or a pair (2)."""
    content = continued(content) if answers else content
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
    return (
        content
        if (prompt, sides) == (content.prompt, content.answers)
        else replace(content, prompt=prompt, answers=sides)
    )


def _answered(chat: Chat) -> Chat:
    """The chat up to its last assistant turn."""
    ends = [index + 1 for index, turn in enumerate(chat) if turn["role"] == "assistant"]
    if not ends:
        raise Unusable("there is no answer to learn from")
    return chat[: ends[-1]]
