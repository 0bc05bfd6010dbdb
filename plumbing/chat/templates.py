"""A tokenizer with its chat template: loading them, finding by trial how they write things, and rendering a chat."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from transformers import AutoTokenizer

from plumbing.chat.frames import Frames
from plumbing.chat.messages import Chat, Unusable
from plumbing.console import UserError, say

_PLAIN_TEMPLATE = r"""
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\n\n' }}{% endif %}
{%- for message in messages %}
    {%- set content = message.content or '' %}
    {%- if not loop.first %}{{ '\n\n' }}{% endif %}
    {{- 'Human:' if message.role == 'user' else message.role | capitalize + ':' }}
    {{- ' ' + content if content[:1].strip() else content }}
    {%- for call in message.tool_calls or [] %}{{ ' Call: ' + call.function | tojson }}{% endfor %}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\n\nAssistant:' }}{% endif %}"""
_CONTROL_TOKEN = r"<[|｜][^\s<>]+>|<[^\s<>]+[|｜]>|<\w+_of_\w+>|</?s>"
_ROUND_TRIP = "one and two make 3"  # no tokenizer has a reason to change it
MARK = "Qx7mark7xQ"  # stands in for a message's text, to see where the template puts it
SEAM = "Qx7seam7xQ"  # goes inside a tag's spelling, so that it is not taken for that tag
_QUESTION, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": MARK}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "tool", "arguments": {"text": MARK}}}


@dataclass(frozen=True)
class Style:
    """How a tokenizer and its template write things, found once by trying them."""

    tokenizer: Any
    bos: list[int]  # what the tokenizer itself puts before raw text
    terminator: str  # ends an assistant turn
    trailer: str  # what the template writes after the last turn's terminator
    added_ending: str  # EOS, if the template itself ends a turn with no token
    has_system: bool
    control: re.Pattern  # matches any special token
    stops: tuple[str, ...] = ()  # the added tokens that the sampler stops on
    frames: Frames | None = None


def saved_tokenizer(name: str, trust_remote_code: bool, revision: str | None = None) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision or "main")
    except Exception as error:  # the hub and the library have many kinds, and each is the user's to fix
        reason = " ".join(str(error).split())
        raise UserError(f"{name}: no tokenizer loads from it; check the name or path ({reason})") from None


def round_trip_fault(tokenizer: Any, name: str) -> str | None:
    """Some versions of transformers give a tokenizer its class's own rules, in place of those in tokenizer.json."""
    ids = tokenizer.encode(_ROUND_TRIP, add_special_tokens=False)
    unknown = {tokenizer.unk_token, getattr(tokenizer.backend_tokenizer.model, "unk_token", None)}
    if (text := tokenizer.decode(ids).strip()) == _ROUND_TRIP or unknown & set(tokenizer.convert_ids_to_tokens(ids)):
        return None
    return (
        f"{name}: as transformers loads it, its tokenizer turns {_ROUND_TRIP!r} into {text!r}. Try a newer version, "
        'or in a copy of the model set "tokenizer_class" in tokenizer_config.json to "PreTrainedTokenizerFast"'
    )


def load_tokenizer(
    model: str, chat_template: str | None = None, trust_remote_code: bool = False, revision: str | None = None
) -> Any:
    """The model's tokenizer, always with a template. `chat_template` is a jinja file, or a model to borrow from."""
    tokenizer = saved_tokenizer(model, trust_remote_code, revision)
    tokenizer.had_template = bool(tokenizer.chat_template)
    if not tokenizer.is_fast:
        raise UserError(f"{model}: its tokenizer gives no character offsets; use a copy that has a tokenizer.json")
    if fault := round_trip_fault(tokenizer, model):
        raise UserError(fault)
    if tokenizer.eos_token is None:
        raise UserError(f"{model}: its tokenizer has no EOS token to end answers with; use a causal language model")
    if chat_template is not None:
        set_template(tokenizer, chat_template, lambda name: saved_tokenizer(name, trust_remote_code))
    elif not tokenizer.chat_template:
        tokenizer.chat_template = ("{{ bos_token }}" if _added_bos(tokenizer) else "") + _PLAIN_TEMPLATE
    return tokenizer


def set_template(tokenizer: Any, chat_template: str, load_lender: Callable[[str], Any]) -> None:
    """Give it the template in a jinja file, or another model's, and any control tokens that this needs."""
    lent = []
    if os.path.isfile(chat_template):
        with open(chat_template, encoding="utf-8-sig", errors="replace") as file:
            tokenizer.chat_template = file.read()
    elif chat_template.endswith((".jinja", ".j2")):
        raise UserError(f"--chat-template {chat_template}: no such file; check the path")
    else:
        lender = load_lender(chat_template)
        tokenizer.chat_template, lent = lender.chat_template, _special_tokens(lender)
    if not tokenizer.chat_template:
        raise UserError(f"--chat-template {chat_template}: has no template; name a jinja file or a chat model")
    sample = _sample(tokenizer)
    used = re.findall(_CONTROL_TOKEN, sample) + [token for token in lent if token in sample]
    if missing := sorted(set(used) - set(tokenizer.get_added_vocab())):
        tokenizer.add_tokens(missing, special_tokens=True)
        say(f"Added the template's control tokens to the tokenizer: {' '.join(missing)}")


def _special_tokens(tokenizer: Any) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def _added_bos(tokenizer: Any) -> list[int]:
    return [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] else []


@functools.cache
def _undated(template: str) -> str:
    """Some templates write today's date, which would change the tokens between a run and its resumption."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: repr(datetime(2024, 7, 26).strftime(match[2])), template)


def _apply(tokenizer: Any, chat: Chat, generation_prompt: bool = False, **options: Any) -> str:
    try:
        template = _undated(tokenizer.get_chat_template(tools=options.get("tools")))
        return tokenizer.apply_chat_template(
            chat, chat_template=template, add_generation_prompt=generation_prompt, tokenize=False, **options
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise Unusable(f"the chat template refuses it ({' '.join(str(error).split())[:120]})") from None


def _sample(tokenizer: Any) -> str:
    try:
        sample = _apply(tokenizer, [_QUESTION, ANSWER])
    except Unusable as error:
        raise UserError(f"on a plain question and answer, {error}; give another with --chat-template") from None
    if MARK not in sample:
        raise UserError("the chat template does not write the assistant's text; give another with --chat-template")
    return sample


def _call_ending(tokenizer: Any, terminator: str) -> list[str]:
    """Some templates end a turn of tool calls with a token of its own: one that closes the turn, and not each call."""
    with contextlib.suppress(Unusable):
        text = _apply(tokenizer, [_QUESTION, ANSWER | {"content": "", "tool_calls": [_CALL, _CALL]}])
        after = text.partition(MARK)[2].rstrip()
        if terminator not in after:
            return [token for token in tokenizer.get_added_vocab() if after.endswith(token) and after.count(token) == 1]
    return []


def find_style(tokenizer: Any) -> Style:
    ending, vocabulary = _sample(tokenizer).rpartition(MARK)[2], tokenizer.get_added_vocab()
    added = [token for token in vocabulary if token.strip() and token in ending]
    with contextlib.suppress(Unusable):  # what also ends the reasoning does not end a turn
        inside = _apply(tokenizer, [_QUESTION, ANSWER | {"reasoning_content": SEAM}]).partition(SEAM)[2]
        added = [token for token in added if token not in inside.rpartition(MARK)[0]] or added
    terminator = min(added, key=lambda token: (ending.index(token), -len(token)), default=tokenizer.eos_token)
    trailer = ending.partition(terminator)[2] if added else ending
    try:
        has_system = "Be brief" in _apply(tokenizer, [{"role": "system", "content": "Be brief"}, _QUESTION, ANSWER])
    except Unusable:
        has_system = False
    control = re.compile("|".join(map(re.escape, [terminator, *_special_tokens(tokenizer)])))
    own = [token for token, number in vocabulary.items() if number in getattr(tokenizer, "checkpoint_stops", ())]
    stops = dict.fromkeys([terminator, tokenizer.eos_token, *_call_ending(tokenizer, terminator), *sorted(own)])
    added_ending = "" if added else terminator
    return Style(tokenizer, _added_bos(tokenizer), terminator, trailer, added_ending, has_system, control, tuple(stops))


def for_many(style: Style) -> Style:
    """It renders the same, and is quicker over many chats."""
    return replace(style, frames=Frames(style.tokenizer, functools.partial(_apply, style.tokenizer, tools=None)))


def stop_ids(tokenizer: Any) -> list[int]:
    """The token that ends an assistant turn, then EOS if that is another, and any other that ends a turn."""
    return tokenizer.convert_tokens_to_ids(list(find_style(tokenizer).stops))


def control_ids(tokenizer: Any) -> list[int]:
    """Of the added tokens that the template writes around a question and its answer."""
    sample = _sample(tokenizer)
    used = {number for token, number in tokenizer.get_added_vocab().items() if token.strip() and token in sample}
    return sorted(used | {stop_ids(tokenizer)[0]})


def render(style: Style, chat: Chat, options: dict[str, Any], generation_prompt: bool = False) -> str:
    """`options` are the tools and the template's arguments. A finished chat ends where its last turn does."""
    if not style.has_system and len(chat) > 1 and chat[0]["role"] == "system":
        chat = [chat[1] | {"content": f"{chat[0]['content']}\n\n{chat[1]['content']}"}, *chat[2:]]
    quick = style.frames(chat, generation_prompt) if style.frames and options == {"tools": None} else None
    text = (quick or _apply(style.tokenizer, chat, generation_prompt, **options)).replace(SEAM, "")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise Unusable("it holds half of a Unicode surrogate pair")
    return text if generation_prompt else text.removesuffix(style.trailer)


def render_prompt(style: Style, chat: Chat, options: dict[str, Any]) -> str:
    """Up to where the model writes: a new turn, or the end of one that is begun."""
    if not chat[-1].get("prefix"):
        return render(style, chat, options, generation_prompt=True)
    begun = chat[-1]["content"]
    text, found, _ = render(style, [*chat[:-1], chat[-1] | {"content": begun + MARK}], options).partition(MARK)
    if "<think>" in begun and ("</think>" not in begun or "<think>" not in text):  # no template writes open reasoning
        return re.sub(r"<think>\s*\Z", "", render(style, chat[:-1], options, generation_prompt=True)) + begun
    if not found:
        raise Unusable("the chat template leaves out the begun answer; give another with --chat-template")
    return text


def _calls_for(results: Chat) -> dict[str, Any]:
    """A stand-in for the turn that called these tools, since some templates take a result's name from its call."""
    results = [each for each in results if each["role"] == "tool"] or [{}]
    calls: list[dict[str, Any]] = [
        _CALL | {"id": each.get("tool_call_id", _CALL["id"]), "function": {"name": each.get("name", "tool")}}
        for each in results
    ]
    for call in calls:
        call["function"]["arguments"] = {"text": MARK if call is calls[-1] else ""}
    return ANSWER | {"content": "", "tool_calls": calls}


def between_turns(style: Style, messages: Chat, options: dict[str, Any], after_calls: bool = False) -> str:
    """What the template writes after an assistant's text: its ending, `messages`, and the next turn's opening."""
    reason = Unusable(f"the chat template leaves out the text of a {messages[0]['role']} message; try the role user")
    calling = [_calls_for(messages), _calls_for(messages[:1])]  # some write a result only after a call, or allow one
    for turn in [*calling, ANSWER] if after_calls else [ANSWER, *calling]:
        try:
            text = _apply(style.tokenizer, [_QUESTION, turn, *messages], True, **options).partition(MARK)[2]
            if turn is not ANSWER:  # it starts with the rest of the call
                rest = _apply(style.tokenizer, [_QUESTION, turn], **options).partition(MARK)[2]
                end = len(os.path.commonprefix([rest, text]))
                text = text[min([end, *(text.index(stop) for stop in style.stops if stop in text)]) :]
        except Unusable as refusal:
            reason = refusal
            continue
        if all(holds(text, message["content"]) for message in messages):
            return text
    raise reason


def holds(text: str, part: str) -> bool:
    """Is `part` there, as it is or as a template might trim, quote or escape it?"""
    if part.strip() in text:
        return True
    spellings = (part, json.dumps(part), json.dumps(part, ensure_ascii=False), repr(part))
    bare, *others = (re.sub(r"[\s\"'\\]", "", each) for each in (text, *spellings))
    return any(other in bare for other in others)
