"""Finds out how a tokenizer and its chat template write things, by trying them, and keeps users' text as text."""

import copy
import functools
import itertools
import json
import os
import re
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import jinja2.meta
from tokenizers import Encoding
from transformers import PreTrainedTokenizerFast

from plumbing.chat.compiling import compiled
from plumbing.chat.messages import (
    REASONING,
    Chat,
    Json,
    Message,
    Unusable,
    has_surrogate,
    new_turn,
    with_results_paired,
)
from plumbing.chat.word_cache import WordCache
from plumbing.console import UserError

TemplateOptions = dict[str, Json]  # a chat template's keyword arguments, with the `tools` among them

# Marks that pass through a template like any text, and that no model sees.
MARK = "Qx7mark7xQ"  # stands in for a text, to see where the template puts it
TOKEN_BREAK = "Qx7cleft7xQ"  # no token crosses it, so within a control token's spelling it makes that plain text
GAP = "Qx7gap7xQ"  # a token break on either side of a tool's text within an answer

TAG = r"<[|｜][^\s<>]+>|<[^\s<>]+[|｜]>|<\w+_of_\w+>|</?s>"  # what a control token looks like

# The messages with which a template is tried.
QUESTION = new_turn("user", "Hi")
_SYSTEM = new_turn("system", "Hi")
_ANSWER = new_turn("assistant", MARK)
_TOOL_NAME = "Qx7tool"
_SCHEMA = {"name": _TOOL_NAME, "description": "Looks", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _SCHEMA}]
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": _TOOL_NAME, "arguments": {"text": MARK}}}
_CALLING = _ANSWER | {"content": "", "tool_calls": [_CALL]}
_THINKING = dict.fromkeys(REASONING, TOKEN_BREAK)
_RESULT = {"role": "tool", "content": "Done", "name": _TOOL_NAME, "tool_call_id": _CALL["id"]}


def _with_arguments_as_text(turn: Message) -> Message:
    """Return the turn with its calls' arguments as JSON text, which is the only form that some templates take."""
    if not turn.get("tool_calls"):
        return turn
    calls = [copy.deepcopy(call) for call in turn["tool_calls"]]
    for call in calls:
        function = call["function"]
        if isinstance(function["arguments"], dict):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return turn | {"tool_calls": calls}


def apply(tokenizer: PreTrainedTokenizerFast, chat: Chat, options: TemplateOptions, opens: bool = False) -> str:
    """Return what `apply_chat_template` does, without the three copies of the chat that take most of its time.

    With `opens`, the generation prompt follows the chat.
    """
    try:
        variables = {"tools": None, "documents": None} | tokenizer.special_tokens_map | options
        template = compiled(tokenizer.get_chat_template(tools=variables["tools"]))
        return template.render(variables, messages=chat, add_generation_prompt=opens)
    except Exception as error:  # a template is a program, and can raise anything
        if isinstance(error, TypeError):
            with_text_arguments = [_with_arguments_as_text(turn) for turn in chat]
            if with_text_arguments != chat:
                return apply(tokenizer, with_text_arguments, options, opens)
        reason = " ".join(str(error).split())
        raise Unusable(f"the chat template refuses it ({reason[:120]})") from None


def _try(tokenizer: PreTrainedTokenizerFast, *chat: Message, opens: bool = False, **options: Json) -> str:
    """Return the rendered chat, or an empty text if the template refuses it."""
    try:
        return apply(tokenizer, list(chat), options, opens)
    except Unusable:
        return ""


def plain_sample(tokenizer: PreTrainedTokenizerFast) -> str:
    """Render one question, with `MARK` as its answer. A template that cannot do even this is refused."""
    try:
        sample = apply(tokenizer, [QUESTION, _ANSWER], {})
    except Unusable as error:
        raise UserError(f"on a plain question and answer, {error}; give another with --chat-template") from None
    if MARK not in sample:
        raise UserError("the chat template does not write the assistant's text; give another with --chat-template")
    return sample


def every_sample(tokenizer: PreTrainedTokenizerFast) -> str:
    """Return all that the template writes for a system prompt, tools, calls and reasoning, with thinking on and off."""
    chats: list[Chat] = [
        [QUESTION],
        [QUESTION, _ANSWER],
        [QUESTION, _ANSWER | _THINKING],
        [QUESTION, _CALLING | _THINKING],
        [QUESTION, _CALLING],
        [QUESTION, _CALLING, _RESULT],
        [_SYSTEM, QUESTION],
    ]
    samples = []
    for chat in chats:
        opens = chat[-1]["role"] != "assistant"
        samples.append(_try(tokenizer, *chat, opens=opens, enable_thinking=False))
        samples.append(_try(tokenizer, *chat, opens=opens, enable_thinking=True, tools=_TOOLS))
    return " ".join(samples)


def added_bos(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """Return a list of the BOS id if the tokenizer puts one before a text, and otherwise an empty list."""
    bos = [tokenizer.bos_token_id]
    return bos if tokenizer("a")["input_ids"][:1] == bos else []


def holds(text: str, part: str) -> bool:
    """Return whether `part` is in `text`, as it is or as a template might trim, quote or escape it."""

    def bare(spelling: str) -> str:
        return re.sub(r"[\s\"'\\]", "", spelling)

    if part.strip() in text:
        return True
    bare_text = bare(text)
    spellings = (part, json.dumps(part), json.dumps(part, ensure_ascii=False), repr(part))
    return any(bare(spelling) in bare_text for spelling in spellings)


def _any_of(words: Iterable[str]) -> str:
    """Return a pattern that matches any of the words. It is a prefix tree, since a tokenizer may have thousands."""
    words = sorted(words)
    if "" in words:
        return ""
    branches = []
    for first, group in itertools.groupby(words, lambda word: word[0]):
        branches.append(re.escape(first) + _any_of(word[1:] for word in group))
    return f"(?:{'|'.join(branches)})"


def _first_characters_of(tokens: Iterable[str]) -> re.Pattern:
    """Return a pattern that matches the first character wherever one of these tokens, or a token break, is spelt."""
    tokens = [token for token in (*tokens, TOKEN_BREAK) if len(token.strip()) > 1]
    first_characters = re.escape("".join({token[0] for token in tokens}))  # the search skips ahead to these
    return re.compile(f"[{first_characters}](?<=(?={_any_of(tokens)}).)", re.DOTALL)


def _add_break(match: re.Match) -> str:
    return match[0] + TOKEN_BREAK


@dataclass(frozen=True, eq=False)
class TextEncoder:
    """Turns text into ids in such a way that only a template can write the control tokens around a turn."""

    tokenizer: PreTrainedTokenizerFast

    @functools.cached_property
    def stops(self) -> tuple[str, ...]:
        """These are the tokens that end a turn, which only a `ChatFormat` knows."""
        return ()

    @functools.cached_property
    def bos(self) -> list[int]:
        return added_bos(self.tokenizer)

    @functools.cached_property
    def _anchor(self) -> str:
        """A text that follows this token is read as the middle of a sequence."""
        return self.tokenizer.eos_token or ""

    @functools.cached_property
    def control(self) -> list[str]:
        """These are the special tokens, and any added token that the template writes or that looks like a tag."""
        written = every_sample(self.tokenizer)
        return [
            token.content
            for token in self.tokenizer.added_tokens_decoder.values()
            if token.special or token.content in written or re.fullmatch(TAG, token.content)
        ]

    @functools.cached_property
    def _any_control_token(self) -> re.Pattern:
        return _first_characters_of(self.control)

    @functools.cached_property
    def _turn_delimiter(self) -> re.Pattern:
        """This finds the control tokens that open or end a message, and not those that mark reasoning or a call."""
        tokenizer = self.tokenizer
        after_call = _try(tokenizer, QUESTION, _CALLING).rpartition(MARK)[2]
        after_call_with_result = _try(tokenizer, QUESTION, _CALLING, _RESULT).rpartition(MARK)[2]
        result = after_call_with_result.removeprefix(os.path.commonprefix([after_call, after_call_with_result]))
        around_turns = _try(tokenizer, QUESTION, _ANSWER, QUESTION) + _try(tokenizer, _SYSTEM, QUESTION) + result
        endings = {*tokenizer.special_tokens_map.values(), *self.stops}
        delimiters = [token for token in self.control if token in around_turns or token in endings]
        return _first_characters_of(token for token in delimiters if "think>" not in token)

    def quoted(self, value: Json) -> Json:
        """Put a token break in each control token that the value's texts spell. The result has only JSON's types."""
        if isinstance(value, dict):
            return {self.quoted(name): self.quoted(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.quoted(item) for item in value]
        if value is None or type(value) in (bool, int, float):
            return value
        return self._any_control_token.sub(_add_break, str(value))

    def quoted_answer(self, text: str) -> str:
        """Quote an assistant's text, which keeps the marks of reasoning and of calls. A tool's text in it does not."""
        pieces = text.split(GAP)
        pieces[0::2] = [self._turn_delimiter.sub(_add_break, own) for own in pieces[0::2]]
        pieces[1::2] = [self.quoted(from_a_tool) for from_a_tool in pieces[1::2]]
        return GAP.join(pieces)

    def quoted_chat(self, chat: Chat) -> Chat:
        """Prepare a chat for the template. Every chat must go through this exactly once."""
        return [self._quoted_turn(turn) for turn in with_results_paired(chat)]

    def _quoted_turn(self, turn: Message) -> Message:
        content = turn["content"]
        if len(turn) > 2:  # it has more than a role and a content
            turn = self.quoted({name: value for name, value in turn.items() if name != "content"})
            turn["content"] = content
            reasoning = "\n\n".join(dict.fromkeys(turn[name] for name in REASONING if turn.get(name)))
            if reasoning:
                turn |= dict.fromkeys(REASONING, reasoning)  # each template reads one of these
        if not self._any_control_token.search(content):
            return turn
        if turn["role"] == "assistant":
            return turn | {"content": self.quoted_answer(content)}
        return turn | {"content": self.quoted(content)}

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def ids(self, text: str, after_token: bool = False) -> list[int]:
        """Tokenise a text, with no token across a token break. With `after_token`, the text continues a sequence.

        Some tokenizers put a space before a text's start. So each later piece is read after a token, which is removed.
        """
        if after_token:
            text = TOKEN_BREAK + text
        first, *later_pieces = text.replace(GAP, TOKEN_BREAK).split(TOKEN_BREAK)
        ids = self._ids(first) if first else []
        anchor_length = 1 if self._anchor else 0
        for piece in later_pieces:
            ids += self._ids(self._anchor + piece)[anchor_length:]
        return ids


def _terminator_and_trailer(tokenizer: PreTrainedTokenizerFast) -> tuple[str, str]:
    """Return the token that ends an assistant's turn, and the text that the template writes after the last one."""
    ending = plain_sample(tokenizer).rpartition(MARK)[2]
    candidates = [token for token in tokenizer.get_added_vocab() if token.strip() and token in ending]
    if not candidates:
        return tokenizer.eos_token, ending
    # A token that ends the reasoning ends no turn.
    after_reasoning = _try(tokenizer, QUESTION, _ANSWER | _THINKING).partition(TOKEN_BREAK)[2].rpartition(MARK)[0]
    candidates = [token for token in candidates if token not in after_reasoning] or candidates
    terminator = min(candidates, key=lambda token: (ending.index(token), -len(token)))
    return terminator, ending.partition(terminator)[2]


def _terminators_of_calls(tokenizer: PreTrainedTokenizerFast, terminator: str) -> list[str]:
    """Return the token with which some templates end a turn of tool calls. It closes the turn, and not each call."""
    two_calls = _CALLING | {"tool_calls": [_CALL, _CALL]}
    text = _try(tokenizer, QUESTION, two_calls).partition(MARK)[2].rstrip()
    if terminator in text:
        return []
    return [token for token in tokenizer.get_added_vocab() if text.endswith(token) and text.count(token) == 1]


@dataclass(frozen=True, eq=False)
class ChatFormat(TextEncoder):
    """Says how one model's chats become tokens, both to train on and to sample from.

    `models.load_chat_format` makes it, once the tokenizer has its final template and tokens. The fields are what the
    model's files and the flags say. The properties are found by trying the template, once each.
    """

    model_stop_ids: tuple[int, ...] = ()  # The model's generation config stops on these.
    prompting: Mapping[str, Json] = field(default_factory=dict)  # the prompt_format and template_kwargs of its training
    is_for_chats: bool = False  # The template is the model's or the user's, and not our Human/Assistant one.
    has_new_tokens: bool = False  # --chat-template added control tokens, which the model has never seen.
    caches_words: bool = False  # Each distinct word is tokenised only once, which pays on a large file.

    def check(self) -> None:
        """Refuse a template that cannot write a plain question and answer."""
        plain_sample(self.tokenizer)

    @functools.cached_property
    def terminator(self) -> str:
        """This token ends an assistant's turn."""
        return _terminator_and_trailer(self.tokenizer)[0]

    @functools.cached_property
    def trailer(self) -> str:
        """The template writes this text after the last turn's terminator."""
        return _terminator_and_trailer(self.tokenizer)[1]

    @functools.cached_property
    def stops(self) -> tuple[str, ...]:
        """These are the terminator, then EOS if that is another token, and then any other token that ends a turn."""
        tokenizer = self.tokenizer
        after_calls = _terminators_of_calls(tokenizer, self.terminator)
        of_model = [token for token, id_ in tokenizer.get_added_vocab().items() if id_ in self.model_stop_ids]
        return tuple(dict.fromkeys([self.terminator, tokenizer.eos_token, *after_calls, *sorted(of_model)]))

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(list(self.stops))

    @functools.cached_property
    def control_ids(self) -> list[int]:
        """These are the ids of the added tokens that the template writes, and of the terminator."""
        written = every_sample(self.tokenizer)
        ids = {id_ for token, id_ in self.tokenizer.get_added_vocab().items() if token.strip() and token in written}
        return sorted(ids | {self.stop_ids[0]})

    @functools.cached_property
    def has_reasoning(self) -> bool:
        """The template writes a turn's reasoning, if that is given in a field of its own."""
        turns = (_ANSWER | _THINKING, _CALLING | _THINKING)
        return any(TOKEN_BREAK in _try(self.tokenizer, QUESTION, turn, enable_thinking=True) for turn in turns)

    @functools.cached_property
    def _has_system(self) -> bool:
        return "Be brief" in _try(self.tokenizer, new_turn("system", "Be brief"), QUESTION, _ANSWER)

    @functools.cached_property
    def _has_tools(self) -> bool:
        return _TOOL_NAME in _try(self.tokenizer, QUESTION, opens=True, tools=_TOOLS)

    @functools.cached_property
    def _terminator_strips_spaces(self) -> bool:
        return self.tokenizer.added_tokens_decoder[self.stop_ids[0]].lstrip

    def encode(self, text: str, offsets: bool = False) -> Encoding:
        """Tokenise with the backend directly, since transformers' own call takes longer than a short text does."""
        if has_surrogate(text):
            raise Unusable("it holds half of a Unicode surrogate pair")
        backend = self.tokenizer.backend_tokenizer
        backend.encode_special_tokens = False
        encode_batch = backend.encode_batch if offsets else backend.encode_batch_fast
        return encode_batch([text], add_special_tokens=False)[0]

    def _encode_to_array(self, text: str) -> array:
        return array("i", self.encode(text).ids)

    @functools.cached_property
    def _ids_of_stretch(self) -> Callable[[str], array]:
        """This function tokenises a text, and remembers the latest ones."""
        if self.caches_words:
            words = WordCache(functools.lru_cache(1024)(lambda text: self.encode(text).ids))
            if words.is_exact_for(self.tokenizer):
                return functools.lru_cache(1024)(words.ids)
        return functools.lru_cache(1024)(self._encode_to_array)

    def _ids(self, text: str) -> list[int]:
        """No token crosses a terminator, so what the turns of a chat or the rows of a file repeat is tokenised once."""
        if self._terminator_strips_spaces:
            return self._ids_of_stretch(text).tolist()
        first, *later_stretches = text.split(self.terminator)
        ids = self._ids_of_stretch(first).tolist()
        for stretch in later_stretches:
            ids += self._ids_of_stretch(self.terminator + stretch)
        return ids

    @functools.cached_property
    def arguments(self) -> set[str]:
        """These are the names that a user can pass to the template, such as `enable_thinking`."""
        source = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", self.tokenizer.get_chat_template())
        syntax_tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        undeclared = jinja2.meta.find_undeclared_variables(syntax_tree)
        assigned = set(re.findall(r"set\s+(\w+)", source))
        with_a_default = set(re.findall(r"(\w+)(?: is \w* ?defined|\s*\|\s*default)", source))
        given_by_transformers = {"messages", "tools", "add_generation_prompt", *self.tokenizer.special_tokens_map}
        return undeclared - (assigned - with_a_default) - given_by_transformers

    def render(self, chat: Chat, options: TemplateOptions, opens: bool = False) -> str:
        """Return the chat as text. With `opens`, the generation prompt follows.

        Where a template has no place for them, tools join the system prompt, and that joins the first question.
        """
        if options.get("tools") and not self._has_tools:
            tools = f"Tools: {json.dumps(options['tools'], ensure_ascii=False, default=str)}"
            if chat[0]["role"] == "system":
                chat = [new_turn("system", f"{chat[0]['content']}\n\n{tools}"), *chat[1:]]
            else:
                chat = [new_turn("system", tools), *chat]
        if not self._has_system and len(chat) > 1 and chat[0]["role"] == "system":
            system, question, *rest = chat
            chat = [question | {"content": f"{system['content']}\n\n{question['content']}"}, *rest]
        text = apply(self.tokenizer, chat, options, opens)
        return text if opens else text.removesuffix(self.trailer)

    def prompt(self, chat: Chat, options: TemplateOptions) -> str:
        """Return the text that a model continues, in training and in sampling.

        It ends with the generation prompt, or with the text of the last message if that is marked as a `prefix`.
        """
        if not chat[-1].get("prefix"):
            return self.render(chat, options, opens=True)
        prefill = chat[-1]["content"]
        marked = [*chat[:-1], chat[-1] | {"content": prefill + MARK}]
        text, mark, _ = self.render(marked, options).partition(MARK)
        # No template writes reasoning that is still open, and some leave out even the closed kind.
        if "<think>" in prefill and ("</think>" not in prefill or "<think>" not in text):
            before = self.render(chat[:-1], options, opens=True)
            return re.sub(r"<think>\s*\Z", "", before) + prefill
        if not mark:
            raise Unusable("the chat template leaves out the begun answer; give another with --chat-template")
        return text

    def between_turns(self, messages: Chat, options: TemplateOptions, after_calls: bool = False) -> str:
        """Return what follows an assistant's text: the end of its turn, `messages`, and the next generation prompt."""
        # Some templates write a result only after a call, and some allow only one call in a turn.
        calling_turns = [_turn_that_called(messages), _turn_that_called(messages[:1])]
        stand_ins = [*calling_turns, _ANSWER] if after_calls else [_ANSWER, *calling_turns]
        role = messages[0]["role"]
        reason = Unusable(f"the chat template leaves out the text of a {role} message; try the role user")
        for turn in stand_ins:
            try:
                text = self._text_after(turn, messages, options)
            except Unusable as refusal:
                reason = refusal
                continue
            if all(holds(text, message["content"]) for message in messages):
                return text
        raise reason

    def _text_after(self, turn: Message, messages: Chat, options: TemplateOptions) -> str:
        """Render `messages` after a stand-in turn, and return what follows that turn's own text or calls."""
        text = apply(self.tokenizer, [QUESTION, turn, *messages], options, opens=True).partition(MARK)[2]
        if turn is _ANSWER:
            return text
        # The mark is an argument of the last call, so the text still starts with the rest of that call.
        rest_of_call = apply(self.tokenizer, [QUESTION, turn], options).partition(MARK)[2]
        ends = [text.index(stop) for stop in self.stops if stop in text]
        ends.append(len(os.path.commonprefix([rest_of_call, text])))
        return text[min(ends) :]


def _turn_that_called(messages: Chat) -> Message:
    """Return a stand-in for the turn that called these tools, since some templates name a result after its call."""
    results = [message for message in messages if message["role"] == "tool"]
    calls: list[dict[str, Json]] = []
    for result in results or [{}]:
        function = {"name": result.get("name", "tool"), "arguments": {"text": ""}}
        calls.append(_CALL | {"id": result.get("tool_call_id", _CALL["id"]), "function": function})
    calls[-1]["function"]["arguments"]["text"] = MARK
    return _CALLING | {"tool_calls": calls}
