"""Reading the tool calls in a sampled turn, with transformers' `parse_response` and a response template."""

import contextlib
import copy
import functools
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plumbing.chat import templates
from plumbing.chat.messages import Unusable
from plumbing.console import UserError, warn_once

_PREFIX = 64  # tokens before a turn: enough for all that a chat template opens it with
MAX_DEPTH = 100  # levels of JSON. Templates, copies and pickles all recurse, and Python's stack must hold them.


def is_too_deep(value: Any) -> bool:
    """Are its lists and objects nested more than `MAX_DEPTH` levels deep?"""
    level = [value]
    for _ in range(MAX_DEPTH):
        in_objects = [inner for each in level if isinstance(each, dict) for inner in each.values()]
        in_lists = [inner for each in level if isinstance(each, list) for inner in each]
        level = in_objects + in_lists
    return bool(level)


def _format(call: dict[str, Any], function: Any, **other_fields: dict[str, Any]) -> dict[str, Any]:
    """A response template. A call's opening mark alone opens it, so that a broken call is not taken for an answer."""
    fields = {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {}} | other_fields
    fields = {name: field | {"repeats": True, "join": "\n"} for name, field in fields.items()}
    calls = {"content": "json", "repeats": True, "transform": {"type": "function", "function": function}} | call
    before_reasoning = r"\A.*?(?=(?:<think>|<\|channel>thought)?\s*\Z)"  # all else in the prompt is passed over
    return {"start_anchor_pattern": before_reasoning, "fields": fields | {"tool_calls": calls}}


def _tags(opening: str, argument: str) -> dict[str, Any]:
    call = {"open_pattern": opening, "close": "</tool_call>"}
    return call | {"content": "xml-inline", "content_args": {"tag_pattern": argument}}


_NAMED = {"name": "{name}", "arguments": "{content}"}
_FORMATS = {
    "Qwen 2.5 and 3": _format({"open": "<tool_call>", "close": "</tool_call>"}, "{content}"),
    "Qwen 3.5": _format(
        _tags(
            r"<tool_call>(?:\s*<function=(?P<name>[^>]+)>)?",
            r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        _NAMED,
    ),
    "GLM": _format(
        _tags(
            r"<tool_call>\s*(?P<name>[^\s<]*)",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        _NAMED,
    ),
    "Llama 3.1": _format(
        {"open_pattern": r'<\|python_tag\|>|\A\s*(?=\{\s*"(?:name"|type":\s*"function"))'},
        {"name": "{content.name}", "arguments": "{content.parameters}"},
    ),
    "gpt-oss": _format(
        {"open_pattern": r" to=(?:functions\.)?(?P<name>[^\s<]+).*?<\|message\|>", "close": "<|call|>"},
        _NAMED,
        reasoning_content={"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        content={"open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>", "close": "<|end|>"},
    ),
    "Gemma 4": _format(
        {"open_pattern": r"<\|tool_call>(?:call:(?P<name>[^\s{]+))?", "close": "<tool_call|>"}
        | {"content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}},
        _NAMED,
        reasoning_content={"open": "<|channel>thought", "close": "<channel|>"},
    ),
    "Human/Assistant": _format({"open": " Call: ", "close_pattern": "(?= Call: )"}, "{content}"),
}
_TRIAL = {"name": "look_up", "arguments": {"count": 12, "word": "34"}}
_TYPES = {"count": {"type": "integer", "description": "A number"}, "word": {"type": "string", "description": "A word"}}
_TRIAL_SCHEMA = {"name": "look_up", "description": "Looks", "parameters": {"type": "object", "properties": _TYPES}}


@dataclass(frozen=True)
class Parser:
    name: str
    tokenizer: Any
    template: dict[str, Any]

    @functools.cached_property
    def _reader(self) -> Any:
        """transformers goes through all added tokens at each parse. This one shows only those that could be marks."""
        whole, reader = self.tokenizer, copy.copy(self.tokenizer)
        marks = f"{whole.chat_template} {json.dumps(self.template, ensure_ascii=False)}".replace("\\", "")
        few = {number: token for number, token in whole.added_tokens_decoder.items() if token.content in marks}
        reader.__class__ = type("Reader", (type(whole),), {"added_tokens_decoder": few})
        return reader

    def _parse(self, before: list[int], ids: list[int], calls: dict[str, Any] | None, schemas: Any = ()) -> Any:
        """With `calls` as that field of the template."""
        fields = {name: x for name, x in (self.template["fields"] | {"tool_calls": calls}).items() if x is not None}
        template = self.template | {"fields": fields}
        return self._reader.parse_response(ids, template, prefix=before, tools=schemas) if ids else {}

    def _require_whole(self, before: list[int], ids: list[int], field: dict[str, Any]) -> None:
        """transformers takes the arguments in tags that it finds, and passes over the rest of a call."""
        marks = {name: value for name, value in field.items() if name.startswith(("open", "close"))}
        bodies = self._parse(before, ids, marks | {"repeats": True, "transform": {"body": "{content}"}}).get(
            "tool_calls", []
        )
        argument = re.compile(field["content_args"]["tag_pattern"], re.DOTALL)
        if self.tokenizer.decode(ids).count(str(field.get("close", ""))) < len(bodies):
            raise ValueError(f"it lacks {field['close']}")
        for body in (each["body"] for each in bodies):
            found = [match[0] for match in argument.finditer(body)]
            runs_on = [each for each in found if argument.search(each, 1)]  # into the next argument
            if rest := "".join(runs_on) or re.sub(r"</\w+>\s*\Z", "", argument.sub("", body)).strip():
                raise ValueError(f"a tag is missing in {rest!r}")

    def __call__(self, before: Sequence[int], ids: Sequence[int], schemas: Sequence[dict] | None) -> dict[str, Any]:
        """The message that `ids` spell, which have no stop id. A malformed call is a ValueError.

        If `schemas` is None, only reasoning is set apart, and any call stays text.
        """
        size = len(self.tokenizer)  # a padded head has ids that the tokenizer lacks
        before, ids = ([int(token) for token in part if token < size] for part in (before[-_PREFIX:], ids))
        field = None if schemas is None else self.template["fields"].get("tool_calls")
        try:
            message = self._parse(before, ids, field, schemas)
            if field and field.get("content") == "xml-inline":
                self._require_whole(before, ids, field)
            for call in message.get("tool_calls") or ():
                name, arguments = call["function"]["name"], call["function"].setdefault("arguments", {})
                if not (name and isinstance(name, str) and isinstance(arguments, dict)):
                    raise ValueError("a call needs a name, and an object of arguments")
            if is_too_deep(message):
                raise ValueError(f"its arguments are nested more than {MAX_DEPTH} levels deep")
            json.dumps(message, allow_nan=False, ensure_ascii=False).encode()  # it will be stored, and rendered
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(str(error.__cause__ or error)[:200]) from None
        message = {name: value.strip() if isinstance(value, str) else value for name, value in message.items()}
        return {"role": "assistant", "content": ""} | {name: value for name, value in message.items() if value}


def _reads_back(parser: Parser, style: templates.Style) -> bool:
    """Does it find the call that the chat template writes?"""
    question, options = {"role": "user", "content": "Hi"}, {"tools": [{"type": "function", "function": _TRIAL_SCHEMA}]}
    turn = {"role": "assistant", "content": "", "tool_calls": [{"id": "a" * 9, "type": "function", "function": _TRIAL}]}
    with contextlib.suppress(ValueError, Unusable):
        texts = [style.render([question], options, True), style.render([question, turn], options)]
        prompt, whole = style.tokenizer(texts, add_special_tokens=False)["input_ids"]
        start, stops = len(os.path.commonprefix([prompt, whole])), style.stop_ids
        message = parser(whole[:start], [token for token in whole[start:] if token not in stops], options["tools"])
        return [call["function"] for call in message.get("tool_calls", ())] == [_TRIAL]
    return False


def find_parser(style: templates.Style, file: str | None = None) -> Parser:
    """From --response-template's file, or else the first that reads a call back: the tokenizer's own, then ours."""
    tokenizer = style.tokenizer
    if file is not None:
        try:
            parser = Parser(file, tokenizer, json.loads(Path(file).read_bytes()))
            tokenizer.get_response_parser(parser.template, prefix="")
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"--response-template {file}: give a JSON file in transformers' form ({error})") from None
        if not _reads_back(parser, style):
            warn_once(f"--response-template {file} does not read back a call as the chat template writes it")
        return parser
    own = getattr(tokenizer, "response_template", None)
    for name, template in (({"the tokenizer's response template": own} if own else {}) | _FORMATS).items():
        if _reads_back(parser := Parser(name, tokenizer, template), style):
            return parser
    raise UserError(
        "the chat template writes no tool calls, or none in a form that is known here: borrow another template "
        "with --chat-template, or describe the form with --response-template FILE.json"
    )
