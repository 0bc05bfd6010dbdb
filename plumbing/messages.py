"""A field's value as text or as messages, in the one form that chat templates take."""

import ast
import contextlib
import json
import math
import re
from typing import Any

from plumbing.console import UserError

Chat = list[dict[str, Any]]


class Unusable(Exception):
    """A well-formed row with nothing to learn from. It is dropped, and counted under this reason."""


_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "human": "user", "prompter": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "bot", "model", "function_call"), "assistant")
REASONING = ("reasoning_content", "reasoning", "thinking")
_PASSED_ON = ("name", "tool_call_id", *REASONING, "weight", "prefix")
_TRAIN_MARKS = ("weight", "loss", "train", "training", "trainable", "loss_mask")
OPAQUE = {"arguments", "parameters", "input", "tools"}  # what is under these is passed on whole
FIELDS = {*_PASSED_ON, *_TRAIN_MARKS, *OPAQUE, "role", "from", "content", "value", "text", "type", "full_text"}
FIELDS |= {"tool_calls", "function_call", "function", "messages"}


def is_blank(value: Any) -> bool:
    """0 and false are content."""
    return (
        value is None
        or (isinstance(value, list | dict) and not value)
        or (isinstance(value, str) and not value.strip())
    )


def is_no(value: Any) -> bool:
    return str(value).strip().lower() in ("false", "0", "0.0", "-1", "no", "bad")


def as_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return json.dumps(value)
        raise UserError(f"field {field!r} " + ("is missing" if value is None else f"is not text: {str(value)[:40]}"))
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise UserError(f"field {field!r} holds half of a Unicode surrogate pair; mend or remove it")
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
    items = [value] if isinstance(value, dict) else value
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return items
    if isinstance(value, str) and re.match(r"\s*\[\s*\{'", value) and re.search(r"\}\s+\{|array\(", value):
        raise UserError(f"field {field!r} is Python's printout of an array; save the data as JSONL or Parquet")
    raise UserError(f"field {field!r} " + ("is missing" if value is None else "is not a list of objects; see --map"))


def new_turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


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


def _message(raw: dict, field: str) -> Chat:
    """One message, after any tool results that were among its parts."""
    raw = {key: value for key, value in raw.items() if value is not None}  # Parquet fills absent keys with null
    speaker, content = str(raw.get("role", raw.get("from"))).strip().lower(), raw.get("content", raw.get("value"))
    if speaker not in _ROLES:
        raise UserError(f"field {field!r} has the role {speaker[:40]!r}; use system, user, assistant or tool")
    extras, results = {key: raw[key] for key in _PASSED_ON if key in raw}, []
    extras |= {key: as_text(raw[key], f"{field}.{key}") for key in REASONING if key in raw}
    if any(is_no(raw[key]) for key in _TRAIN_MARKS if key in raw) and extras.get("weight") != 0:
        extras["weight"] = 0
    if speaker == "function_call":
        raw["tool_calls"], content = content, ""
    calls = objects(raw.get("tool_calls") or raw.get("function_call") or [], f"{field}.tool_calls")
    is_parts = isinstance(content, list) and all(isinstance(p, dict) and p.keys() & {"type", "text"} for p in content)
    if _ROLES[speaker] == "tool" and isinstance(content, list | dict) and not is_parts:
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        parts, content = objects(content, f"{field}.content"), ""
        for part in parts:
            kind, said = part.get("type") or "text", (part.get(key) for key in ("text", "value", "content", "thinking"))
            words = next((each for each in said if each is not None), None)
            if kind in ("text", "input_text", "output_text"):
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


def text_or_chat(value: Any, field: str) -> str | Chat:
    """Text that spells messages, as a table's cell does, is those messages."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*)?\{\s*["']""", value):
        inside = parsed(value)
        is_broken = inside is value and re.match(r"""\[\s*\{.*["']role["']:\s*["'](user|assistant)""", value, re.DOTALL)
        if is_broken or any(map(is_message, inside if isinstance(inside, list) else [inside])):
            return chat(inside, field)
    return chat(value, field) if isinstance(value, list | dict) else as_text(value, field)
