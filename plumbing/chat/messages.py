"""A field's value as text or as messages, in the one form that chat templates take."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from plumbing.console import UserError

Chat = list[dict[str, Any]]


class Unusable(Exception):
    """A well-formed row that cannot be taught. It is dropped, and counted under this reason."""


class LeftOut(Unusable):
    """By the user's own labels, so that any number of them may be."""


_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "human": "user", "prompter": "user"}
_ROLES |= dict.fromkeys(("observation", "function", "tool_response", "ipython"), "tool")
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant")
_EXCHANGES = (("input", "output"), ("human", "assistant"), ("query", "response"))  # two messages in one object
REASONING = ("reasoning_content", "reasoning", "thinking")
UNREADABLE_CALL = "malformed_call"  # the name on the error that answers one
_PASSED_ON = ("name", "tool_call_id", *REASONING, "weight", "prefix")
_TRAIN_MARKS, _SKIP_MARKS = ("weight", "loss", "train", "training", "trainable", "loss_mask"), ("mask", "masked")
_TEXTS, _CALLS = ("content", "value", "text"), ("tool_calls", "function_call")
_PARTS = ("text", "input_text", "output_text")
_READ = {"role", "from", "type", *_TEXTS, *_CALLS, *_PASSED_ON, *_TRAIN_MARKS, *_SKIP_MARKS}
_SPEAKER = re.compile(r"""\[\s*\{.*["'](role|from)["']:\s*["'](user|assistant|human|gpt)["']""", re.DOTALL)


def is_blank(value: Any) -> bool:
    """0 and false are content."""
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def is_no(value: Any) -> bool:
    return str(value).strip().lower() in ("false", "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable")


def leaves(value: Any, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """All that is nested in a value and has no parts, each after the keys and indices that lead to it."""
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(part, (*path, key))
    else:
        yield path, value


def as_text(value: Any, field: str) -> str:
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    if not isinstance(value, str):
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


def as_answer(prompt: str | Chat, answer: str | Chat) -> Any:
    """Text after raw text, and messages after a chat."""
    return [new_turn("assistant", answer)] if isinstance(answer, str) and not isinstance(prompt, str) else answer


def renderable(answer: str | Chat) -> str | Chat:
    """Some templates refuse a result with no call before it. So the error about a malformed call is the user's."""
    if isinstance(answer, str):
        return answer
    return [new_turn("user", turn["content"]) if turn.get("name") == UNREADABLE_CALL else turn for turn in answer]


def is_message(value: Any) -> bool:
    speaks = isinstance(value, dict) and str(value.get("role", value.get("from"))).strip().lower() in _ROLES
    return speaks and not value.keys().isdisjoint(("content", "value", *_CALLS))


def unread(value: Any) -> Iterator[str]:
    """The fields of these messages that `chat` passes over."""
    for item in filter(is_message, value if isinstance(value, list) else [value]):
        yield from (str(name) for name in item.keys() - _READ if not is_blank(item[name]))


def _first(item: dict, names: tuple[str, ...], default: Any = None) -> Any:
    return next((item[name] for name in names if item.get(name) is not None), default)


def _tool_call(call: dict, field: str) -> dict[str, Any]:
    """OpenAI writes arguments as a JSON string. Templates expect an object, and would quote a string twice."""
    function = call["function"] if isinstance(call.get("function"), dict) else call
    given = _first(function, ("arguments", "parameters", "input"))
    arguments, *more = [{}] if is_blank(given) else objects(given, f"{field}.arguments") or [{}]
    if more:
        raise UserError(f"field '{field}.arguments' holds several objects; write a call for each")
    function = {"name": as_text(function.get("name"), f"{field}.name"), "arguments": arguments}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})


def _are_parts(result: list | dict) -> bool:
    """And not a tool's own records."""
    kinds = [part.get("type") or [*part] if isinstance(part, dict) else None for part in result]
    return bool(kinds) and all(kind in (*_PARTS, "image", "image_url", ["text"]) for kind in kinds)


def _message(raw: dict, field: str) -> Chat:
    """One message, after any tool results that were among its parts."""
    raw = {key: value for key, value in raw.items() if value is not None}
    for names in (names for names in _EXCHANGES if "role" not in raw and raw.keys() >= set(names)):
        return [new_turn(role, as_text(raw[x], f"{field}.{x}")) for role, x in zip(("user", "assistant"), names)]
    speaker, content = str(raw.get("role", raw.get("from"))).strip().lower(), _first(raw, _TEXTS)
    if not raw.keys() & {"role", "from"} or (content is None and not raw.keys() & {*_CALLS, *REASONING}):
        raise UserError(f"field {field!r} has {', '.join(map(str, raw))[:80]}, and needs a role and content; see --map")
    if speaker not in _ROLES:
        raise UserError(f"field {field!r} has the role {speaker[:40]!r}; use system, user, assistant or tool")
    extras, results = {key: raw[key] for key in _PASSED_ON if key in raw}, []
    extras |= {key: as_text(raw[key], f"{field}.{key}") for key in REASONING if key in raw}
    is_masked = any(str(raw[key]).lower() in ("1", "true") for key in _SKIP_MARKS if key in raw)
    if is_masked or any(is_no(raw[key]) for key in _TRAIN_MARKS if key in raw):
        extras["weight"] = 0
    if speaker in ("function_call", "tool_call"):  # its text is the call, after any reasoning
        is_after = isinstance(content, str) and parsed(content) is content
        *thought, call = content.partition("</think>") if is_after and "</think>" in content else [content]
        calls, content = objects(call, f"{field}.{next((x for x in _TEXTS if x in raw), 'content')}"), "".join(thought)
    else:
        calls = raw.get("tool_calls") or raw.get("function_call") or []
        calls = objects([] if calls == "null" else calls, f"{field}.tool_calls")
    if _ROLES[speaker] == "tool" and isinstance(content, list | dict) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        parts, content = objects(content, f"{field}.content"), ""
        for part in parts:
            kind, words = part.get("type") or "text", _first(part, (*_TEXTS, "thinking"))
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
    content = as_text("" if content is None else content, f"{field}.content")
    return results if results and not content else [*results, new_turn(_ROLES[speaker], content) | extras]


def _one_turn(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    if (first.get("weight") == 0) != (second.get("weight") == 0):
        raise Unusable("only part of a turn is marked as not for training")
    texts = {name: (first.get(name), second.get(name)) for name in ("content", *REASONING) if name in first | second}
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    turn = first | second | {name: "\n\n".join(filter(None, both)) for name, both in texts.items()}
    return turn | ({"tool_calls": calls} if calls else {})


def chat(value: Any, field: str) -> Chat:
    """Messages of the assistant that follow one another are one turn, as a model would write them."""
    turns: Chat = []
    for index, raw in enumerate(objects(value, field)):
        for turn in _message(raw, f"{field}[{index}]"):
            goes_on = turns and turns[-1]["role"] == turn["role"] == "assistant"
            turns.append(_one_turn(turns.pop(), turn) if goes_on else turn)
    return turns


def text_or_chat(value: Any, field: str, takes_one: bool = False) -> str | Chat:
    """Text that spells a list of messages, as a table's cell does, is those. With `takes_one`, so is one message."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*)?\{\s*["']""", value):
        inside = parsed(value)
        is_broken = inside is value and _SPEAKER.match(value)
        if is_broken or any(map(is_message, inside if isinstance(inside, list) else [inside] * takes_one)):
            return chat(inside, field)
    return chat(value, field) if isinstance(value, list | dict) else as_text(value, field)


def with_results_paired(turns: Chat) -> Chat:
    """Templates find a result's call by its id, its name or its place. So each gets all three."""
    turns = list(turns)
    for index in (index for index, turn in enumerate(turns) if turn.get("tool_calls")):
        calls = [{"id": f"call{index:03}{n:02}"} | call for n, call in enumerate(turns[index]["tool_calls"])]
        turns[index], end = turns[index] | {"tool_calls": calls}, index + 1
        waiting, paired = list(range(len(calls))), {}
        while waiting and end < len(turns) and (result := turns[end])["role"] == "tool":
            by_id = [n for n in waiting if calls[n]["id"] == result.get("tool_call_id")]
            by_name = [n for n in waiting if calls[n]["function"]["name"] == result.get("name")]
            waiting.remove(n := (by_id or by_name or waiting)[0])
            paired[n], end = {"name": calls[n]["function"]["name"]} | result | {"tool_call_id": calls[n]["id"]}, end + 1
        turns[index + 1 : end] = [paired[n] for n in sorted(paired)]
    return turns
