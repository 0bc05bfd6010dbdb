"""How a tokenizer and its chat template write things, found by trying them; and text that must stay text."""

import contextlib
import copy
import functools
import itertools
import json
import os
import re
from array import array
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import jinja2.meta
from transformers.utils.chat_template_utils import _compile_jinja_template

from plumbing.chat.messages import REASONING, Chat, Unusable, new_turn, with_results_paired
from plumbing.console import UserError

# Marks that pass through a template like any text, and that no model sees.
MARK = "Qx7mark7xQ"  # stands in for a text, to see where the template puts it
SEAM = "Qx7seam7xQ"  # no token crosses it. Within a control token's spelling, it makes that plain text.
GAP = "Qx7gap7xQ"  # a seam on either side of a tool's text within an answer

TAG = r"<[|｜][^\s<>]+>|<[^\s<>]+[|｜]>|<\w+_of_\w+>|</?s>"  # what a control token looks like
QUESTION, _ANSWER = new_turn("user", "Hi"), new_turn("assistant", MARK)
_SCHEMA: dict[str, Any] = {
    "name": "Qx7tool",
    "description": "Looks",
    "parameters": {"type": "object", "properties": {}},
}
_TOOLS = [{"type": "function", "function": _SCHEMA}]
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "Qx7tool", "arguments": {"text": MARK}}}
_CALLING, _THINKING = _ANSWER | {"content": "", "tool_calls": [_CALL]}, dict.fromkeys(REASONING, SEAM)
_RESULT = {"role": "tool", "content": "Done", "name": "Qx7tool", "tool_call_id": _CALL["id"]}


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    """In transformers' sandbox. Today's date would change the tokens between a run and its resumption."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return _compile_jinja_template(re.sub(call, lambda match: repr(datetime(2024, 7, 26).strftime(match[2])), template))


def _with_arguments_spelt(turn: dict[str, Any]) -> dict[str, Any]:
    """Some templates take a call's arguments only as JSON text."""
    calls = [copy.deepcopy(call) for call in turn.get("tool_calls", ())]
    for function in (call["function"] for call in calls if isinstance(call["function"]["arguments"], dict)):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return turn | {"tool_calls": calls} if calls else turn


def apply(tokenizer: Any, chat: Chat, options: dict[str, Any], opens: bool = False) -> str:
    """What `apply_chat_template` gives, without the three copies of the chat that take most of its time.

    `options` are the tools and the template's arguments. With `opens`, the generation prompt follows.
    """
    try:
        given = {"tools": None, "documents": None} | tokenizer.special_tokens_map | options
        template = _compiled(tokenizer.get_chat_template(tools=given["tools"]))
        return template.render(given, messages=chat, add_generation_prompt=opens)
    except Exception as error:  # a template is a program, and can raise anything
        if isinstance(error, TypeError) and (spelt := list(map(_with_arguments_spelt, chat))) != chat:
            return apply(tokenizer, spelt, options, opens)
        raise Unusable(f"the chat template refuses it ({' '.join(str(error).split())[:120]})") from None


def _try(tokenizer: Any, *chat: dict[str, Any], opens: bool = False, **options: Any) -> str:
    with contextlib.suppress(Unusable):
        return apply(tokenizer, list(chat), options, opens)
    return ""


def plain_sample(tokenizer: Any) -> str:
    try:
        sample = apply(tokenizer, [QUESTION, _ANSWER], {})
    except Unusable as error:
        raise UserError(f"on a plain question and answer, {error}; give another with --chat-template") from None
    if MARK not in sample:
        raise UserError("the chat template does not write the assistant's text; give another with --chat-template")
    return sample


def every_sample(tokenizer: Any) -> str:
    """All that the template writes: with a system prompt, tools, calls and reasoning, and thinking on and off."""
    chats: list[Chat] = [[], [_ANSWER], [_ANSWER | _THINKING], [_CALLING | _THINKING], [_CALLING], [_CALLING, _RESULT]]
    chats = [[QUESTION, *chat] for chat in chats] + [[new_turn("system", "Hi"), QUESTION]]
    settings: list[dict[str, Any]] = [{"enable_thinking": False}, {"enable_thinking": True, "tools": _TOOLS}]
    return " ".join(_try(tokenizer, *x, opens=x[-1]["role"] != "assistant", **how) for x in chats for how in settings)


def added_bos(tokenizer: Any) -> list[int]:
    return [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] else []


def holds(text: str, part: str) -> bool:
    """Is `part` there, as it is or as a template might trim, quote or escape it?"""
    if part.strip() in text:
        return True
    spellings = (part, json.dumps(part), json.dumps(part, ensure_ascii=False), repr(part))
    bare, *others = (re.sub(r"[\s\"'\\]", "", each) for each in (text, *spellings))
    return any(other in bare for other in others)


def _any_of(words: Iterable[str]) -> str:
    """A pattern in the form of a tree, since a tokenizer may have thousands."""
    if "" in (words := sorted(words)):
        return ""
    branches = itertools.groupby(words, lambda word: word[0])
    return f"(?:{'|'.join(re.escape(first) + _any_of(word[1:] for word in rest) for first, rest in branches)})"


def _starts_of(tokens: Iterable[str]) -> re.Pattern:
    tokens = [token for token in (*tokens, SEAM) if len(token.strip()) > 1]
    firsts = re.escape("".join({token[0] for token in tokens}))  # which the search skips ahead to
    return re.compile(f"[{firsts}](?<=(?={_any_of(tokens)}).)", re.DOTALL)


def _seam(match: re.Match) -> str:
    return match[0] + SEAM


class Text:
    """Between text and ids, such that only a template can write the control tokens around a turn."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.bos, self._anchor = tokenizer, added_bos(tokenizer), tokenizer.eos_token or ""

    @functools.cached_property
    def control(self) -> list[str]:
        """Special tokens, and added ones that the template writes or that look like tags, as DeepSeek's roles do."""
        written, added = every_sample(self.tokenizer), self.tokenizer.added_tokens_decoder.values()
        return [x.content for x in added if x.special or x.content in written or re.fullmatch(TAG, x.content)]

    @functools.cached_property
    def _patterns(self) -> tuple[re.Pattern, re.Pattern]:
        """For anyone's text, and for the assistant's, which may hold the marks of reasoning and of calls."""
        attempt = functools.partial(_try, self.tokenizer)
        before, _, result = attempt(QUESTION, _CALLING, _RESULT).rpartition(MARK)
        call = attempt(QUESTION, _CALLING).rpartition(MARK)[2]
        around = attempt(QUESTION, _ANSWER, QUESTION) + attempt(new_turn("system", "Hi"), QUESTION)
        around += result[len(os.path.commonprefix([call, result])) :]
        ends = {*self.tokenizer.special_tokens_map.values(), *getattr(self, "stops", ())}
        frame = [token for token in self.control if (token in around or token in ends) and "think>" not in token]
        return _starts_of(self.control), _starts_of(frame)

    def quoted(self, value: Any) -> Any:
        """With a seam in each control token that its texts spell. A template is given nothing but JSON's types."""
        if isinstance(value, dict):
            return {self.quoted(name): self.quoted(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.quoted(each) for each in value]
        return value if value is None or type(value) in (bool, int, float) else self._patterns[0].sub(_seam, str(value))

    def quoted_answer(self, text: str) -> str:
        return GAP.join(
            [self._patterns[1 - place % 2].sub(_seam, piece) for place, piece in enumerate(text.split(GAP))]
        )

    def quoted_chat(self, chat: Chat) -> Chat:
        """Every chat goes through this, once, on its way to the template."""
        quoted = []
        for turn in with_results_paired(chat):
            quote = self.quoted_answer if turn["role"] == "assistant" else self.quoted
            if len(turn) > 2:
                turn = self.quoted({name: x for name, x in turn.items() if name != "content"}) | {
                    "content": turn["content"]
                }
                reasoning = "\n\n".join(dict.fromkeys(turn[name] for name in REASONING if turn.get(name)))
                turn |= dict.fromkeys(REASONING if reasoning else (), reasoning)  # each template reads one of these
            quoted.append(
                turn | {"content": quote(turn["content"])} if self._patterns[0].search(turn["content"]) else turn
            )
        return quoted

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def ids(self, text: str, after_token: bool = False) -> list[int]:
        """Some tokenizers put a space before a text's start, so all but the start is read after a token."""
        first, *others = (SEAM * after_token + text).replace(GAP, SEAM).split(SEAM)
        ids = self._ids(first) if first else []
        for piece in others:
            ids += self._ids(self._anchor + piece)[bool(self._anchor) :]
        return ids


class Style(Text):
    """A template that can teach and be sampled from."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        ending, vocabulary = plain_sample(tokenizer).rpartition(MARK)[2], tokenizer.get_added_vocab()
        added = [token for token in vocabulary if token.strip() and token in ending]
        thought = _try(tokenizer, QUESTION, _ANSWER | _THINKING).partition(SEAM)[2].rpartition(MARK)[0]
        added = [token for token in added if token not in thought] or added  # what ends the reasoning ends no turn
        self.terminator: str = min(added, key=lambda x: (ending.index(x), -len(x)), default=tokenizer.eos_token)
        self.trailer = ending.partition(self.terminator)[2] if added else ending  # written after the last turn
        # Some templates end a turn of tool calls with a token of its own: one that closes the turn, and not each call.
        calls = _try(tokenizer, QUESTION, _CALLING | {"tool_calls": [_CALL, _CALL]}).partition(MARK)[2].rstrip()
        closers = [x for x in vocabulary if self.terminator not in calls and calls.endswith(x) and calls.count(x) == 1]
        own = [token for token, number in vocabulary.items() if number in getattr(tokenizer, "checkpoint_stops", ())]
        self.stops = tuple(dict.fromkeys([self.terminator, tokenizer.eos_token, *closers, *sorted(own)]))
        self.stop_ids: list[int] = tokenizer.convert_tokens_to_ids(list(self.stops))
        self._eats_spaces = tokenizer.added_tokens_decoder[self.stop_ids[0]].lstrip
        self._remembered = functools.lru_cache(1024)(lambda text: array("i", self.encode(text).ids))
        self.has_reasoning = SEAM in "".join(
            _try(tokenizer, QUESTION, x | _THINKING, enable_thinking=True) for x in (_ANSWER, _CALLING)
        )
        self._has_system = "Be brief" in _try(tokenizer, new_turn("system", "Be brief"), QUESTION, _ANSWER)
        self._has_tools = _SCHEMA["name"] in _try(tokenizer, QUESTION, opens=True, tools=_TOOLS)

    def encode(self, text: str, offsets: bool = False) -> Any:
        """Straight from the backend: transformers' own call takes longer than a short text's tokens do."""
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise Unusable("it holds half of a Unicode surrogate pair")
        backend = self.tokenizer.backend_tokenizer
        backend.encode_special_tokens = False
        return (backend.encode_batch if offsets else backend.encode_batch_fast)([text], add_special_tokens=False)[0]

    def _ids(self, text: str) -> list[int]:
        """No token crosses a terminator, so what the turns of a chat or the rows of a file repeat is tokenised once."""
        first, *others = [text] if self._eats_spaces else text.split(self.terminator)
        ids = list(self._remembered(first))
        for stretch in others:
            ids += self._remembered(self.terminator + stretch)
        return ids

    @functools.cached_property
    def arguments(self) -> set[str]:
        """The names that the template reads and is not given by transformers, but for its own variables."""
        source = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", self.tokenizer.get_chat_template())
        names = jinja2.meta.find_undeclared_variables(
            jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        )
        own = set(re.findall(r"set\s+(\w+)", source)) - set(
            re.findall(r"(\w+)(?: is \w* ?defined|\s*\|\s*default)", source)
        )
        return names - own - {"messages", "tools", "add_generation_prompt", *self.tokenizer.special_tokens_map}

    def render(self, chat: Chat, options: dict[str, Any], opens: bool = False) -> str:
        """Where a template has no place for them, tools join the system prompt, and that joins the first question."""
        if options.get("tools") and not self._has_tools:
            system, rest = ([chat[0]["content"]], chat[1:]) if chat[0]["role"] == "system" else ([], chat)
            tools = f"Tools: {json.dumps(options['tools'], ensure_ascii=False, default=str)}"
            chat = [new_turn("system", "\n\n".join([*system, tools])), *rest]
        if not self._has_system and len(chat) > 1 and chat[0]["role"] == "system":
            chat = [chat[1] | {"content": f"{chat[0]['content']}\n\n{chat[1]['content']}"}, *chat[2:]]
        text = apply(self.tokenizer, chat, options, opens)
        return text if opens else text.removesuffix(self.trailer)

    def prompt(self, chat: Chat, options: dict[str, Any]) -> str:
        """What a model is asked, in training and in sampling: up to a new turn, or to the end of one that is begun."""
        if not chat[-1].get("prefix"):
            return self.render(chat, options, opens=True)
        begun = chat[-1]["content"]
        text, found, _ = self.render([*chat[:-1], chat[-1] | {"content": begun + MARK}], options).partition(MARK)
        if "<think>" in begun and ("</think>" not in begun or "<think>" not in text):  # no template writes it open
            return re.sub(r"<think>\s*\Z", "", self.render(chat[:-1], options, opens=True)) + begun
        if not found:
            raise Unusable("the chat template leaves out the begun answer; give another with --chat-template")
        return text

    def between_turns(self, messages: Chat, options: dict[str, Any], after_calls: bool = False) -> str:
        """What the template writes after an assistant's text: its ending, `messages`, and the next turn's opening."""
        reason = Unusable(
            f"the chat template leaves out the text of a {messages[0]['role']} message; try the role user"
        )
        calling = [
            _calls_for(messages),
            _calls_for(messages[:1]),
        ]  # some write a result only after a call, or allow one
        for turn in [*calling, _ANSWER] if after_calls else [_ANSWER, *calling]:
            try:
                text = apply(self.tokenizer, [QUESTION, turn, *messages], options, True).partition(MARK)[2]
                if turn is not _ANSWER:  # it starts with the rest of the call
                    rest = apply(self.tokenizer, [QUESTION, turn], options).partition(MARK)[2]
                    end = len(os.path.commonprefix([rest, text]))
                    text = text[min([end, *(text.index(stop) for stop in self.stops if stop in text)]) :]
            except Unusable as refusal:
                reason = refusal
                continue
            if all(holds(text, message["content"]) for message in messages):
                return text
        raise reason


def _calls_for(results: Chat) -> dict[str, Any]:
    """A stand-in for the turn that called these tools, since some templates take a result's name from its call."""
    calls: list[dict[str, Any]] = []
    for result in [each for each in results if each["role"] == "tool"] or [{}]:
        function = {"name": result.get("name", "tool"), "arguments": {"text": ""}}
        calls.append(_CALL | {"id": result.get("tool_call_id", _CALL["id"]), "function": function})
    calls[-1]["function"]["arguments"]["text"] = MARK
    return _CALLING | {"tool_calls": calls}


def stop_ids(tokenizer: Any) -> list[int]:
    """The token that ends an assistant turn, then EOS if that is another, and any other that ends a turn."""
    return Style(tokenizer).stop_ids


def control_ids(tokenizer: Any) -> list[int]:
    """Of the added tokens that the template writes."""
    written = every_sample(tokenizer)
    used = {number for token, number in tokenizer.get_added_vocab().items() if token.strip() and token in written}
    return sorted(used | {stop_ids(tokenizer)[0]})
