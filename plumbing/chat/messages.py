"""Reads a field's value as text or as messages, in the one form that chat templates take."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from plumbing.console import UserError

Json: TypeAlias = Any  # a value from a user's file, which is checked where it is read
Message = dict[str, Json]  # it has a `role` and a `content`, and may have `tool_calls` and reasoning
Chat = list[Message]


class Unusable(Exception):
    """A well-formed row cannot be trained on. The row is dropped, and counted under this exception's message."""


class LeftOut(Unusable):
    """A row is excluded by the user's own labels, so any number of rows may be."""


_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "tool_response", "ipython"),
}
_ROLE_OF_SPEAKER = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_EXCHANGES = (("input", "output"), ("human", "assistant"), ("query", "response"))  # two messages in one object
UNREADABLE_CALL = "malformed_call"  # the `name` of the error message that answers a call that cannot be parsed

# The fields of a message.
REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_FIELDS = ("content", "value", "text")
_CALL_FIELDS = ("tool_calls", "function_call")
_COPIED_FIELDS = ("name", "tool_call_id", *REASONING, "weight", "prefix")
_TRAIN_FIELDS = ("weight", "loss", "train", "training", "trainable", "loss_mask")
_SKIP_FIELDS = ("mask", "masked")
_READ_FIELDS = {"role", "from", "type", *_TEXT_FIELDS, *_CALL_FIELDS, *_COPIED_FIELDS, *_TRAIN_FIELDS, *_SKIP_FIELDS}

# The types of the parts in a message's content.
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")
_CALL_PARTS = ("tool_use", "tool_call", "tool_calls", "function_call", "function")
_RESULT_PARTS = ("tool_result", "tool_response", "function_call_output")

_OPENS_AN_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_NAMES_A_SPEAKER = re.compile(r"""\[\s*\{.*["'](role|from)["']:\s*["'](user|assistant|human|gpt)["']""", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_blank(value: Json) -> bool:
    """Return whether a value is missing, empty or only white space. The values 0 and false are not blank."""
    if isinstance(value, str):
        return not value.strip()
    return value in (None, [], {})


def is_no(value: Json) -> bool:
    """Return whether a label says no, in any of the ways that data sets spell it."""
    return str(value).strip().lower() in ("false", "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable")


def has_surrogate(text: str) -> bool:
    """Return whether the text holds half of a Unicode surrogate pair, which no tokenizer can read."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def leaves(value: Json, path: tuple = ()) -> Iterator[tuple[tuple, Json]]:
    """Yield every scalar that is nested in a value, after the keys and indices that lead to it."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from leaves(part, (*path, key))
    elif isinstance(value, list):
        for index, part in enumerate(value):
            yield from leaves(part, (*path, index))
    else:
        yield path, value


def as_text(value: Json, field: str) -> str:
    """Return a text or a number as text. Anything else is refused, in an error that names the field."""
    if isinstance(value, str):
        if has_surrogate(value):
            raise UserError(f"field {field!r} holds half of a Unicode surrogate pair; fix or remove it")
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    if value is None:
        raise UserError(f"field {field!r} is missing")
    raise UserError(f"field {field!r} is not text: {str(value)[:40]}")


def parsed(value: Json) -> Json:
    """Return the list or object that a table's cell spells in JSON or in Python. Any other value is unchanged."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.startswith(("[", "{")) and text.endswith(("]", "}")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                result = parse(text)
                if isinstance(result, list | dict):
                    return result
    return value


def objects(value: Json, field: str) -> list[dict]:
    """Return a field's value as a list of objects. A single object becomes a list of one."""
    value = parsed(value)
    if value is None:
        raise UserError(f"field {field!r} is missing")
    if isinstance(value, dict):
        return [value]
    if isinstance(value, list):
        items = [parsed(item) for item in value]
        if all(isinstance(item, dict) for item in items):
            return items
    if isinstance(value, str) and re.match(r"\s*\[\s*\{'", value) and re.search(r"\}\s+\{|array\(", value):
        raise UserError(f"field {field!r} is Python's printout of an array; save the data as JSONL or Parquet")
    raise UserError(f"field {field!r} is not a list of objects; see --map")


def new_turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def as_chat(value: str | Chat, role: str) -> Chat:
    """Return a text as one message of this role. A list of messages is unchanged."""
    return [new_turn(role, value)] if isinstance(value, str) else value


def as_answer(prompt: str | Chat, answer: str | Chat) -> str | Chat:
    """Return the answer in its prompt's form: text after raw text, and messages after a chat."""
    return answer if isinstance(prompt, str) else as_chat(answer, "assistant")


def renderable(answer: str | Chat) -> str | Chat:
    """Make each error about a malformed call a user's message, since some templates refuse a result with no call."""
    if isinstance(answer, str):
        return answer
    return [new_turn("user", turn["content"]) if turn.get("name") == UNREADABLE_CALL else turn for turn in answer]


def _speaker(message: dict) -> str:
    return str(message.get("role", message.get("from"))).strip().lower()


def is_message(value: Json) -> bool:
    """Return whether a value is an object with a known speaker, and with content or calls."""
    if not isinstance(value, dict) or _speaker(value) not in _ROLE_OF_SPEAKER:
        return False
    return any(name in value for name in ("content", "value", *_CALL_FIELDS))


def unread(value: Json) -> Iterator[str]:
    """Yield the name of each field in these messages that `chat` does not read."""
    items = value if isinstance(value, list) else [value]
    for message in filter(is_message, items):
        for name in message:
            if name not in _READ_FIELDS and not is_blank(message[name]):
                yield str(name)


def _first_present(item: dict, names: tuple[str, ...]) -> Json:
    """Return the value of the first of these fields that is not null, or else None."""
    return next((item[name] for name in names if item.get(name) is not None), None)


def _tool_call(call: dict, field: str) -> dict[str, Json]:
    """Return a call in OpenAI's form, but with its arguments as an object: a template would quote a string twice."""
    function = call["function"] if isinstance(call.get("function"), dict) else call
    given = _first_present(function, ("arguments", "parameters", "input", "args"))
    arguments = [] if is_blank(given) else objects(given, f"{field}.arguments")
    if len(arguments) > 1:
        raise UserError(f"field '{field}.arguments' holds several objects; write a call for each")
    name = as_text(function.get("name"), f"{field}.name")
    result = {"type": "function", "function": {"name": name, "arguments": arguments[0] if arguments else {}}}
    if call.get("id") or call.get("call_id"):
        result["id"] = call.get("id") or call["call_id"]
    return result


def _are_content_parts(result: list | dict) -> bool:
    """Return whether a tool's result is a list of content parts, and not the tool's own records."""

    def is_part(item: Json) -> bool:
        if not isinstance(item, dict):
            return False
        return item.get("type") in (*_TEXT_PARTS, "image", "image_url") or list(item) == ["text"]

    return bool(result) and all(map(is_part, result))


def _calls_in_part(part: dict, field: str) -> list[dict]:
    """Return the calls of a content part, which is a call itself, or holds calls as objects or as JSON text."""
    if part.get("name") is not None:
        return [part]
    inner = _first_present(part, (part["type"], *_TEXT_FIELDS))
    if inner is None or part["type"] == "function":
        return [part]
    return objects(inner, field)


def _read_parts(parts: list[dict], turn: Message, field: str) -> tuple[list[dict], Chat]:
    """Add the text and the reasoning of these content parts to `turn`. Return the calls and the results among them."""
    calls: list[dict] = []
    results: Chat = []
    for part in parts:
        kind = part.get("type") or "text"
        text = _first_present(part, (*_TEXT_FIELDS, *REASONING, "output"))
        if kind in _TEXT_PARTS:
            turn["content"] += as_text(text, f"{field}.text")
        elif kind in _REASONING_PARTS:
            turn["reasoning_content"] = turn.get("reasoning_content", "") + as_text(text, field)
        elif kind in _CALL_PARTS:
            calls += _calls_in_part(part, field)
        elif kind in _RESULT_PARTS:
            call_id = _first_present(part, ("tool_use_id", "tool_call_id", "call_id"))
            result = {"role": "tool", "content": "" if text is None else text, "tool_call_id": call_id}
            results += _read_message(result, field)
        else:
            raise UserError(
                f"field {field!r} has a part of type {str(kind)[:40]!r}, which is not read. "
                "Make it text, reasoning, a call or a result with --map"
            )
    return calls, results


def _optional_fields(raw: dict, field: str) -> Message:
    """Return the fields of a message beside its role, text and calls. A `weight` of 0 means that it is not trained."""
    fields = {name: raw[name] for name in _COPIED_FIELDS if name in raw}
    fields |= {name: as_text(raw[name], f"{field}.{name}") for name in REASONING if name in raw}
    is_masked = any(str(raw[name]).lower() in ("1", "true") for name in _SKIP_FIELDS if name in raw)
    if is_masked or any(is_no(raw[name]) for name in _TRAIN_FIELDS if name in raw):
        fields["weight"] = 0
    return fields


def _content_and_calls(raw: dict, field: str) -> tuple[Json, list[dict]]:
    """Return a message's content, and the calls that stand beside it or in its place."""
    content = _first_present(raw, _TEXT_FIELDS)
    if _speaker(raw) not in ("function_call", "tool_call"):
        calls = raw.get("tool_calls") or raw.get("function_call") or []
        return content, objects([] if calls == "null" else calls, f"{field}.tool_calls")
    # This speaker's text is the call itself, after any reasoning.
    reasoning = ""
    if isinstance(content, str) and parsed(content) is content and "</think>" in content:
        thought, closing, content = content.partition("</think>")
        reasoning = thought + closing
    name = next((name for name in _TEXT_FIELDS if name in raw), "content")
    return reasoning, objects(content, f"{field}.{name}")


def _read_message(raw: dict, field: str) -> Chat:
    """Return one message in our form, after any tool results that were among its content parts."""
    raw = {name: value for name, value in raw.items() if value is not None}
    for question, answer in _EXCHANGES:
        if "role" not in raw and question in raw and answer in raw:
            asked = new_turn("user", as_text(raw[question], f"{field}.{question}"))
            return [asked, new_turn("assistant", as_text(raw[answer], f"{field}.{answer}"))]
    has_speaker = "role" in raw or "from" in raw
    if not has_speaker or raw.keys().isdisjoint((*_TEXT_FIELDS, *_CALL_FIELDS, *REASONING)):
        raise UserError(f"field {field!r} has {', '.join(map(str, raw))[:80]}, and needs a role and content; see --map")
    role = _ROLE_OF_SPEAKER.get(_speaker(raw))
    if role is None:
        raise UserError(f"field {field!r} has the role {_speaker(raw)[:40]!r}; use system, user, assistant or tool")

    turn = new_turn(role, "") | _optional_fields(raw, field)
    content, calls = _content_and_calls(raw, field)
    results: Chat = []
    if role == "tool" and isinstance(content, list | dict) and not _are_content_parts(content):
        turn["content"] = as_text(json.dumps(content, ensure_ascii=False, default=str), f"{field}.content")
    elif isinstance(content, list):
        calls_in_parts, results = _read_parts(objects(content, f"{field}.content"), turn, f"{field}.content")
        calls = calls + calls_in_parts
    elif content is not None:
        turn["content"] = as_text(content, f"{field}.content")
    if calls:
        turn["tool_calls"] = [_tool_call(call, f"{field}.tool_calls") for call in calls]
    if results and not turn["content"] and not calls:
        return results
    if results and calls:
        raise UserError(f"field {field!r} has both calls and results; give each result a message of its own with --map")
    return [*results, turn]


def _merged(first: Message, second: Message) -> Message:
    """Return two consecutive messages of the assistant as one turn."""
    if (first.get("weight") == 0) != (second.get("weight") == 0):
        raise Unusable("only part of a turn is marked as not for training")
    turn = first | second
    for name in ("content", *REASONING):
        if name in turn:
            turn[name] = "\n\n".join(message[name] for message in (first, second) if message.get(name))
    if "tool_calls" in turn:
        turn["tool_calls"] = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return turn


def chat(value: Json, field: str) -> Chat:
    """Read a field as messages. Consecutive messages of the assistant become one turn, as a model would write them."""
    turns: Chat = []
    for index, raw in enumerate(objects(value, field)):
        for turn in _read_message(raw, f"{field}[{index}]"):
            if turns and turns[-1]["role"] == turn["role"] == "assistant":
                turns[-1] = _merged(turns[-1], turn)
            else:
                turns.append(turn)
    return turns


def text_or_chat(value: Json, field: str, takes_one: bool = False) -> str | Chat:
    """Read a field as text or as messages. A text that spells a list of messages, as a table's cell does, is messages.

    With `takes_one`, a text that spells a single message is read as that message.
    """
    if isinstance(value, list | dict):
        return chat(value, field)
    if isinstance(value, str) and _OPENS_AN_OBJECT.match(value):
        inside = parsed(value)
        if isinstance(inside, list):
            spells_messages = any(map(is_message, inside))
        elif isinstance(inside, dict):
            spells_messages = takes_one and is_message(inside)
        else:  # broken messages must get an error, and not be trained on as text
            spells_messages = _NAMES_A_SPEAKER.match(value) is not None
        if spells_messages:
            return chat(inside, field)
    return as_text(value, field)


def _matching_call(result: Message, calls: list[dict], unanswered: list[int]) -> int:
    """Return the index of the call that a result answers: by its id, else by its name, else the first one left."""
    by_id = [index for index in unanswered if calls[index]["id"] == result.get("tool_call_id")]
    by_name = [index for index in unanswered if calls[index]["function"]["name"] == result.get("name")]
    return (by_id or by_name or unanswered)[0]


def with_results_paired(turns: Chat) -> Chat:
    """Give each tool result its call's id, name and position, since templates find the call by any of the three."""
    turns = list(turns)
    for position, turn in enumerate(turns):
        if not turn.get("tool_calls"):
            continue
        calls = [{"id": f"call{position:03}{index:02}"} | call for index, call in enumerate(turn["tool_calls"])]
        turns[position] = turn | {"tool_calls": calls}
        unanswered = list(range(len(calls)))
        results = {}
        for result in turns[position + 1 : position + 1 + len(calls)]:
            if result["role"] != "tool":
                break
            index = _matching_call(result, calls, unanswered)
            unanswered.remove(index)
            call = calls[index]
            results[index] = {"name": call["function"]["name"]} | result | {"tool_call_id": call["id"]}
        turns[position + 1 : position + 1 + len(results)] = [results[index] for index in sorted(results)]
    return turns
