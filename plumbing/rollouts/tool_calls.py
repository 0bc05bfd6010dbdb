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

from transformers import PreTrainedTokenizerFast

from plumbing.chat import templates
from plumbing.chat.messages import Unusable
from plumbing.console import UserError, warn_once

_PREFIX = 64  # tokens before a turn: enough for all that a chat template opens it with
MAX_DEPTH = 100  # levels of JSON. Templates, copies and pickles all recurse, and Python's stack must hold them.


def is_too_deep(value: object) -> bool:
    """Are the value's lists and objects nested more than `MAX_DEPTH` levels deep?"""
    level = [value]
    for _ in range(MAX_DEPTH):
        in_objects = [inner for each in level if isinstance(each, dict) for inner in each.values()]
        in_lists = [inner for each in level if isinstance(each, list) for inner in each]
        level = in_objects + in_lists
    return bool(level)


def _format(call: dict[str, Any], function: str | dict[str, str], **other_fields: dict[str, Any]) -> dict[str, Any]:
    """Build a response template. `call` says how a tool call is marked, and `function` how its parts are read.

    The opening mark alone opens a call, so that a broken call is not taken for an answer.
    """
    fields = {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {}} | other_fields
    fields = {name: field | {"repeats": True, "join": "\n"} for name, field in fields.items()}
    calls = {"content": "json", "repeats": True, "transform": {"type": "function", "function": function}} | call
    before_reasoning = r"\A.*?(?=(?:<think>|<\|channel>thought)?\s*\Z)"  # all else in the prompt is passed over
    return {"start_anchor_pattern": before_reasoning, "fields": fields | {"tool_calls": calls}}


def _tags(opening: str, argument: str) -> dict[str, Any]:
    """Describe a tool call whose arguments are in XML tags, by the patterns of its opening and of one argument."""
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
    """This reads a sampled turn's tokens as a message, with its reasoning and its tool calls set apart."""

    name: str
    tokenizer: PreTrainedTokenizerFast
    template: dict[str, Any]

    @functools.cached_property
    def _reader(self) -> PreTrainedTokenizerFast:
        """Return a copy of the tokenizer that lists only the added tokens which the templates mention.

        transformers goes through all added tokens at each parse, which is slow when there are many.
        """
        tokenizer = self.tokenizer
        marks = f"{tokenizer.chat_template} {json.dumps(self.template, ensure_ascii=False)}".replace("\\", "")
        mentioned = {i: token for i, token in tokenizer.added_tokens_decoder.items() if token.content in marks}
        reader = copy.copy(tokenizer)
        reader.__class__ = type("Reader", (type(tokenizer),), {"added_tokens_decoder": mentioned})
        return reader

    def _parse(
        self, before: list[int], ids: list[int], calls: dict[str, Any] | None, schemas: Sequence[dict] | None = ()
    ) -> dict[str, Any]:
        """Parse a turn with `calls` as the template's "tool_calls" field. With None, tool calls are not looked for."""
        if not ids:
            return {}
        fields = self.template["fields"] | {"tool_calls": calls}
        fields = {name: field for name, field in fields.items() if field is not None}
        return self._reader.parse_response(ids, self.template | {"fields": fields}, prefix=before, tools=schemas)

    def _require_whole(self, before: list[int], ids: list[int], field: dict[str, Any]) -> None:
        """Raise ValueError if a call in XML tags lacks a tag. transformers would silently drop what it cannot read."""
        marks = {name: value for name, value in field.items() if name.startswith(("open", "close"))}
        as_raw_text = marks | {"repeats": True, "transform": {"body": "{content}"}}
        calls = self._parse(before, ids, as_raw_text).get("tool_calls", [])
        argument = re.compile(field["content_args"]["tag_pattern"], re.DOTALL)
        closing_marks = self.tokenizer.decode(ids).count(str(field.get("close", "")))
        if closing_marks < len(calls):
            raise ValueError(f"it lacks {field['close']}")
        for call in calls:
            arguments = [match[0] for match in argument.finditer(call["body"])]
            unclosed = "".join(text for text in arguments if argument.search(text, 1))  # each runs on into the next
            outside_arguments = argument.sub("", call["body"])
            stray = re.sub(r"</\w+>\s*\Z", "", outside_arguments).strip()  # the function's closing tag may remain
            if unclosed or stray:
                raise ValueError(f"a tag is missing in {unclosed or stray!r}")

    def __call__(self, before: Sequence[int], ids: Sequence[int], schemas: Sequence[dict] | None) -> dict[str, Any]:
        """Return the message that a turn's `ids` spell, without their stop id. A malformed call raises ValueError.

        `before` are the tokens before the turn. If `schemas` is None, only reasoning is set apart: calls stay text.
        """
        size = len(self.tokenizer)  # a padded head has ids that the tokenizer lacks
        before = [int(token) for token in before[-_PREFIX:] if token < size]
        ids = [int(token) for token in ids if token < size]
        field = None if schemas is None else self.template["fields"].get("tool_calls")
        try:
            message = self._parse(before, ids, field, schemas)
            if field and field.get("content") == "xml-inline":
                self._require_whole(before, ids, field)
            for call in message.get("tool_calls") or ():
                name = call["function"]["name"]
                arguments = call["function"].setdefault("arguments", {})
                if not (name and isinstance(name, str) and isinstance(arguments, dict)):
                    raise ValueError("a call needs a name, and an object of arguments")
            if is_too_deep(message):
                raise ValueError(f"its arguments are nested more than {MAX_DEPTH} levels deep")
            json.dumps(message, allow_nan=False, ensure_ascii=False).encode()  # it will be stored, and rendered
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(str(error.__cause__ or error)[:200]) from None
        message = {name: value.strip() if isinstance(value, str) else value for name, value in message.items()}
        return {"role": "assistant", "content": ""} | {name: value for name, value in message.items() if value}


def _reads_back(parser: Parser, chat_format: templates.ChatFormat) -> bool:
    """Does the parser find a tool call as the chat template writes it?"""
    question = {"role": "user", "content": "Hi"}
    options = {"tools": [{"type": "function", "function": _TRIAL_SCHEMA}]}
    turn = {"role": "assistant", "content": "", "tool_calls": [{"id": "a" * 9, "type": "function", "function": _TRIAL}]}
    with contextlib.suppress(ValueError, Unusable):
        texts = [chat_format.render([question], options, True), chat_format.render([question, turn], options)]
        prompt, whole = chat_format.tokenizer(texts, add_special_tokens=False)["input_ids"]
        start = len(os.path.commonprefix([prompt, whole]))
        stop_ids = chat_format.stop_ids
        turn_ids = [token for token in whole[start:] if token not in stop_ids]
        message = parser(whole[:start], turn_ids, options["tools"])
        return [call["function"] for call in message.get("tool_calls", ())] == [_TRIAL]
    return False


def find_parser(chat_format: templates.ChatFormat, file: str | None = None) -> Parser:
    """Return the parser for --response-template's file, or else the first that can read the chat template's calls.

    The tokenizer's own response template is tried before ours.
    """
    tokenizer = chat_format.tokenizer
    if file is not None:
        try:
            parser = Parser(file, tokenizer, json.loads(Path(file).read_bytes()))
            tokenizer.get_response_parser(parser.template, prefix="")
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"--response-template {file}: give a JSON file in transformers' form ({error})") from None
        if not _reads_back(parser, chat_format):
            warn_once(f"--response-template {file} does not read back a call as the chat template writes it")
        return parser
    candidates = _FORMATS
    if own_template := getattr(tokenizer, "response_template", None):
        candidates = {"the tokenizer's response template": own_template} | _FORMATS
    for name, template in candidates.items():
        parser = Parser(name, tokenizer, template)
        if _reads_back(parser, chat_format):
            return parser
    raise UserError(
        "the chat template writes no tool calls, or none in a form that is known here: borrow another template "
        "with --chat-template, or describe the form with --response-template FILE.json"
    )
