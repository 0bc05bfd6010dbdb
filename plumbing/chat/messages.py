"""A field's value as text or as messages, in the one form that chat templates take."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from plumbing.console import UserError

Chat = list[dict[str, Any]]


class Unusable(Exception):
    """A well-formed row with nothing to learn from. It is dropped, and counted under this reason."""


_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "human": "user", "prompter": "user"}
_ROLES |= dict.fromkeys(("observation", "function", "tool_response", "ipython"), "tool")
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant")
_EXCHANGES = (("input", "output"), ("human", "assistant"), ("query", "response"))  # two messages in one object
REASONING = ("reasoning_content", "reasoning", "thinking")
UNREADABLE_CALL = "malformed_call"  # the name on the error that answers one
_PASSED_ON = ("name", "tool_call_id", *REASONING, "weight", "prefix")
_TRAIN_MARKS, _SKIP_MARKS = (
    ("weight", "loss", "train", "training", "trainable", "loss_mask", "label"),
    ("mask", "masked"),
)
_TEXTS = ("content", "value", "text")  # the first that is there is read
_OTHER_CONTENT = {"tool_calls", "function_call"}
_SPEAKER = re.compile(r"""\[\s*\{.*["'](role|from)["']:\s*["'](user|assistant|human|gpt)["']""", re.DOTALL)
_PARTS = ("text", "input_text", "output_text")


def fields_read(item: dict) -> set[str]:
    """Of a message, or of an object within one."""
    text = {name for name in _TEXTS if item.get(name) is not None}
    text = {min(text, key=_TEXTS.index)} if text else text
    if "role" in item or "from" in item:
        return {"role", "from", "tool_calls", "function_call", *text, *_PASSED_ON, *_TRAIN_MARKS, *_SKIP_MARKS}
    exchange = next((names for names in _EXCHANGES if item.keys() >= set(names)), ())
    call = {"function", "name", "arguments", "parameters", "input"}
    return {"type", "thinking", "messages", "tools", "full_text", *text, *call, *exchange}


def walk(value: Any, skip: Callable[[Any, Any], bool] | None = None) -> Iterator[tuple[tuple, Any]]:
    """The value and all that is nested in it, in order, each after the keys and indices that lead to it.

    Where `skip(key, part)` is true, that part is left out with all that it holds.
    """
    waiting: list[tuple[tuple, Any]] = [((), value)]
    while waiting:
        path, value = waiting.pop()
        yield path, value
        if isinstance(value, dict | list):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += reversed([((*path, key), part) for key, part in parts if not (skip and skip(key, part))])


def is_blank(value: Any) -> bool:
    """0 and false are content."""
    return (
        value is None
        or (isinstance(value, list | dict) and not value)
        or (isinstance(value, str) and not value.strip())
    )


def is_no(value: Any) -> bool:
    return str(value).strip().lower() in ("false", "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable")


def as_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return json.dumps(value)
        raise UserError(f"field {field!r} " + ("is missing" if value is None else f"is not text: {str(value)[:40]}"))
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise UserError(f"field {field!r} holds half of a Unicode surrogate pair; fix or remove it")
    return value


def parsed(value: Any) -> Any:
    """A list or an object, which a table's cell holds as JSON or in Python's spelling. Anything else as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") and value.rstrip()[-1] in "]}":
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(result := parse(value.strip()), list | dict):
                    return result
    return value


def objects(value: Any, field: str) -> list[dict]:
    value = parsed(value)
    items = [value] if isinstance(value, dict) else list(map(parsed, value)) if isinstance(value, list) else value
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return items
    if isinstance(value, str) and re.match(r"\s*\[\s*\{'", value) and re.search(r"\}\s+\{|array\(", value):
        raise UserError(f"field {field!r} is Python's printout of an array; save the data as JSONL or Parquet")
    raise UserError(f"field {field!r} " + ("is missing" if value is None else "is not a list of objects; see --map"))


def new_turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def renderable(answer: str | Chat) -> str | Chat:
    """Some templates refuse a result with no call before it. So the error about a malformed call is the user's."""
    if isinstance(answer, str):
        return answer
    return [new_turn("user", turn["content"]) if turn.get("name") == UNREADABLE_CALL else turn for turn in answer]


def is_message(value: Any) -> bool:
    speaks = isinstance(value, dict) and str(value.get("role", value.get("from"))).strip().lower() in _ROLES
    return speaks and not value.keys().isdisjoint(("content", "value", "tool_calls", "function_call"))


def _tool_call(call: dict, field: str) -> dict[str, Any]:
    """OpenAI writes arguments as a JSON string. Templates expect an object, and would quote a string twice."""
    function = call["function"] if isinstance(call.get("function"), dict) else call
    given: Any = next(
        (function[key] for key in ("arguments", "parameters", "input") if not is_blank(function.get(key))), {}
    )
    arguments, *more = objects(given, f"{field}.arguments") or [{}]
    if more:
        raise UserError(f"field '{field}.arguments' holds several objects; write a call for each")
    function = {"name": as_text(function.get("name"), f"{field}.name"), "arguments": arguments}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})


def _text_of(item: dict, default: Any = None) -> Any:
    return next((item[name] for name in _TEXTS if item.get(name) is not None), default)


def _are_parts(result: list | dict) -> bool:
    """And not a tool's own records."""
    kinds = [part.get("type") or [*part] if isinstance(part, dict) else None for part in result]
    return bool(kinds) and all(kind in (*_PARTS, "image", "image_url", ["text"]) for kind in kinds)


def _message(raw: dict, field: str) -> Chat:
    """One message, after any tool results that were among its parts."""
    raw = {key: value for key, value in raw.items() if value is not None}  # Parquet fills absent keys with null
    for names in (names for names in _EXCHANGES if raw.keys() >= set(names) and "role" not in raw):
        return [
            new_turn(role, as_text(raw[name], f"{field}.{name}")) for role, name in zip(("user", "assistant"), names)
        ]
    speaker, content = str(raw.get("role", raw.get("from"))).strip().lower(), _text_of(raw)
    if not raw.keys() & {"role", "from"} or (content is None and len(raw) > 1 and not raw.keys() & _OTHER_CONTENT):
        raise UserError(f"field {field!r} has {', '.join(raw)[:80]}, and needs a role and content; see --map")
    if speaker not in _ROLES:
        raise UserError(f"field {field!r} has the role {speaker[:40]!r}; use system, user, assistant or tool")
    extras, results = {key: raw[key] for key in _PASSED_ON if key in raw}, []
    extras |= {key: as_text(raw[key], f"{field}.{key}") for key in REASONING if key in raw}
    is_skipped = any(is_no(raw.get(key)) for key in _TRAIN_MARKS) or any(
        raw.get(key) in (1, "true") for key in _SKIP_MARKS
    )
    if is_skipped and extras.get("weight") != 0:
        extras["weight"] = 0
    if speaker in ("function_call", "tool_call"):
        raw["tool_calls"], content = content, ""
    calls = raw.get("tool_calls") or raw.get("function_call") or []
    calls = objects([] if calls == "null" else calls, f"{field}.tool_calls")
    if _ROLES[speaker] == "tool" and isinstance(content, list | dict) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        parts, content = objects(content, f"{field}.content"), ""
        for part in parts:
            kind, words = part.get("type") or "text", _text_of(part, part.get("thinking"))
            if kind in _PARTS:
                content += as_text(words, f"{field}.content.text")
            elif kind in ("thinking", "reasoning"):
                extras["reasoning_content"] = extras.get("reasoning_content", "") + as_text(words, f"{field}.content")
            elif kind == "tool_use":
                calls = [*calls, part]
            elif kind == "tool_result":
                result = {"role": "tool", "content": "" if words is None else words}
                results += _message(result | {"tool_call_id": part.get("tool_use_id")}, f"{field}.content")
            else:
                raise UserError(f"field '{field}.content' has a part of type {str(kind)[:40]!r}, which is not read")
    if calls:
        extras["tool_calls"] = [_tool_call(call, f"{field}.tool_calls") for call in calls]
    content = as_text("" if content is None and calls else content, f"{field}.content")
    return results if results and not content else [*results, new_turn(_ROLES[speaker], content) | extras]


def chat(value: Any, field: str) -> Chat:
    return [each for index, raw in enumerate(objects(value, field)) for each in _message(raw, f"{field}[{index}]")]


def text_or_chat(value: Any, field: str, takes_one: bool = False) -> str | Chat:
    """Text that spells a list of messages, as a table's cell does, is those. With `takes_one`, so is one message."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*)?\{\s*["']""", value):
        inside = parsed(value)
        is_broken = inside is value and _SPEAKER.match(value)
        if is_broken or any(map(is_message, inside if isinstance(inside, list) else [inside] * takes_one)):
            return chat(inside, field)
    return chat(value, field) if isinstance(value, list | dict) else as_text(value, field)
