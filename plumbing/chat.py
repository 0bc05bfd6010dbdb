"""Content to token ids: the tokenizer, its chat template, which tokens are targets, and cutting to length.

A text is tokenised whole, as the model meets it in use. Targets are found as spans of characters, by comparing
renderings, and never by looking for a header or a token id, which a message is free to quote.
"""

import bisect
import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from common import Example
from plumbing.console import UserError, say
from plumbing.layouts import Chat, Content, Unusable, is_empty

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
_MARK = "Qx7mark7xQ"  # stands in for a message's text, to see where the template puts it
_QUESTION, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}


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


@dataclass(frozen=True)
class Encoded:
    example: Example
    prompt: str | Chat  # after cutting
    notes: list[str]  # what the summary should count about this row


def saved_tokenizer(name: str, trust_remote_code: bool) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # the hub and the library have many kinds, and each is the user's to fix
        reason = " ".join(str(error).split())
        raise UserError(f"{name}: no tokenizer loads from it; check the name or path ({reason})") from None


def load_tokenizer(model: str, chat_template: str | None = None, trust_remote_code: bool = False) -> Any:
    """The model's tokenizer, always with a template. `chat_template` is a jinja file, or a model to borrow from."""
    tokenizer = saved_tokenizer(model, trust_remote_code)
    if not tokenizer.is_fast:
        raise UserError(f"{model}: its tokenizer gives no character offsets; use a copy that has a tokenizer.json")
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


def _apply(tokenizer: Any, chat: Chat, tools: list[dict] | None = None, generation_prompt: bool = False) -> str:
    try:
        template = _undated(tokenizer.get_chat_template(tools=tools))
        return tokenizer.apply_chat_template(
            chat, tools=tools, chat_template=template, add_generation_prompt=generation_prompt, tokenize=False
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise Unusable(f"the chat template refuses it ({' '.join(str(error).split())[:120]})") from None


def _sample(tokenizer: Any) -> str:
    try:
        sample = _apply(tokenizer, [_QUESTION, _ANSWER])
    except Unusable as error:
        raise UserError(f"on a plain question and answer, {error}; give another with --chat-template") from None
    if _MARK not in sample:
        raise UserError("the chat template does not write the assistant's text; give another with --chat-template")
    return sample


def find_style(tokenizer: Any) -> Style:
    ending = _sample(tokenizer).rpartition(_MARK)[2]
    added = [token for token in tokenizer.get_added_vocab() if token.strip() and token in ending]
    terminator = min(added, key=lambda token: (ending.index(token), -len(token)), default=tokenizer.eos_token)
    trailer = ending.partition(terminator)[2] if added else ending
    try:
        has_system = "Be brief" in _apply(tokenizer, [{"role": "system", "content": "Be brief"}, _QUESTION, _ANSWER])
    except Unusable:
        has_system = False
    control = re.compile("|".join(map(re.escape, [terminator, *_special_tokens(tokenizer)])))
    return Style(
        tokenizer, _added_bos(tokenizer), terminator, trailer, "" if added else terminator, has_system, control
    )


def stop_ids(tokenizer: Any) -> list[int]:
    """The token that ends an assistant turn, then EOS if that is another."""
    terminator = tokenizer.convert_tokens_to_ids(find_style(tokenizer).terminator)
    return list(dict.fromkeys([terminator, tokenizer.eos_token_id]))


def _render(style: Style, chat: Chat, tools: list[dict] | None, generation_prompt: bool = False) -> str:
    """The chat as text. A finished one ends on its terminator."""
    if not style.has_system and len(chat) > 1 and chat[0]["role"] == "system":
        chat = [chat[1] | {"content": f"{chat[0]['content']}\n\n{chat[1]['content']}"}, *chat[2:]]
    text = _apply(style.tokenizer, chat, tools, generation_prompt)
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise Unusable("it holds half of a Unicode surrogate pair")
    return text if generation_prompt else text.removesuffix(style.trailer) + style.added_ending


def _without_terminators(style: Style, content: Content) -> Content:
    """An answer that already ends in EOS must not get a second."""
    raw = isinstance(content.prompt, str)
    tokens = [style.tokenizer.eos_token] if raw else [style.tokenizer.eos_token, style.terminator]
    backwards = re.compile(r"\A(?:\s*(?:{}))+".format("|".join(re.escape(token[::-1]) for token in tokens)))

    def clean(part: Any) -> Any:
        if isinstance(part, str):
            return backwards.sub("", part[::-1])[::-1]  # anchored at the end, the search would be quadratic
        return [turn | {"content": clean(turn["content"])} if turn["role"] == "assistant" else turn for turn in part]

    prompt = content.prompt if raw else clean(content.prompt)
    return replace(content, prompt=prompt, answers=tuple(map(clean, content.answers)))


def _texts(style: Style, content: Content) -> list[str]:
    """The whole text of each side, or of the prompt if there are no answers."""
    prompt, tools = content.prompt, content.tools
    if isinstance(prompt, str):
        return [prompt + answer + style.tokenizer.eos_token for answer in content.answers] or [prompt]
    texts = [_render(style, prompt + answer, tools) for answer in content.answers]
    return texts or [_render(style, prompt, tools, generation_prompt=True)]


def _span(style: Style, chat: Chat, tools: list[dict] | None, index: int, text: str, before: str) -> tuple[int, int]:
    """Where in `text` the assistant's turn `index` lies, given the generation prompt that comes `before` it."""
    through = text
    if index < len(chat) - 1:
        through = _render(style, chat[: index + 1], tools).removesuffix(style.added_ending)
    if through.startswith(before) and text.startswith(through):
        return len(before), len(through)
    # The template rewrites turns as the chat grows, say to hide old reasoning. Swap this one and see what stays.
    before, found, after = _render(style, [*chat[:index], _ANSWER, *chat[index + 1 :]], tools).partition(_MARK)
    start, end = len(os.path.commonprefix([before, text])), len(text) - len(after)
    others = (turn["content"].strip() for turn in chat if turn["role"] != "assistant")
    swallows = any(other in text[start:end] and other not in before[:start] + after for other in others)
    if not found or not text[start:].endswith(after) or style.terminator in before[start:] or swallows:
        raise Unusable("the chat template rewrites it so that an assistant turn cannot be told from the rest")
    closing = re.match(rf"\s*(?:{re.escape(style.added_ending) or style.control.pattern})", after)
    return start, end + (closing.end() if closing else 0)


def _spans(style: Style, content: Content, texts: list[str], every_turn: bool) -> Iterator[tuple[int, int, int]]:
    """The side, start and end of each stretch of characters to learn."""
    prompt, tools = content.prompt, content.tools
    if isinstance(prompt, str):
        yield from ((side, len(prompt), len(text)) for side, text in enumerate(texts))
        return
    opening = _render(style, prompt, tools, generation_prompt=True)
    # A greeting that opens the chat answers nothing, so it is never a target.
    first = [turn["role"] for turn in prompt].index("user") if every_turn else len(prompt)
    for side, text in enumerate(texts):
        chat = prompt + content.answers[side]
        for index, turn in enumerate(chat[first:], first):
            if turn["role"] != "assistant" or turn.get("weight") == 0:  # OpenAI's mark for a turn not to learn
                continue
            before = opening if index == len(prompt) else _render(style, chat[:index], tools, generation_prompt=True)
            start, end = _span(style, chat, tools, index, text, before)
            if any(call["function"]["name"] not in text[start:end] for call in turn.get("tool_calls", [])):
                raise Unusable("the chat template leaves out tool calls; give one that has them with --chat-template")
            yield side, start, end


@dataclass(frozen=True)
class _Side:
    text: str
    ids: list[int]
    ends: list[int]  # where in the text each token ends


def _tokenise(style: Style, rows: list[list[str]], raw: list[bool]) -> list[list[_Side]]:
    """Every side of every row, in one call to the tokenizer."""
    # No token crosses a control token, so a pair's shared turns, up to their last one, are tokenised only once.
    tokenizer = style.tokenizer
    eats_space = tokenizer.added_tokens_decoder[tokenizer.convert_tokens_to_ids(style.terminator)].lstrip
    seams = [
        max(os.path.commonprefix(texts).rfind(style.terminator), 0) if len(texts) > 1 and not eats_space else 0
        for texts in rows
    ]
    pieces = [piece for texts, seam in zip(rows, seams) for piece in (texts[0][:seam], *(t[seam:] for t in texts))]
    encodings = iter(tokenizer(pieces, add_special_tokens=False, return_attention_mask=False, verbose=False).encodings)
    result = []
    for texts, seam, is_raw in zip(rows, seams, raw):
        shared, sides = next(encodings), []
        shared_ids, shared_ends = shared.ids, [end for _, end in shared.offsets]
        for text in texts:
            own = next(encodings)
            ids, ends = shared_ids + own.ids, shared_ends + [seam + end for _, end in own.offsets]
            bos = style.bos if is_raw and ids[:1] != style.bos else []  # in a chat, BOS is the template's business
            sides.append(_Side(text, bos + ids, [0] * len(bos) + ends))
        result.append(sides)
    return result


def _drop_old_turns(style: Style, content: Content, max_length: int) -> tuple[Content, list[_Side]]:
    """Lose as few of the oldest exchanges as will fit, keeping the system prompt and the last question."""
    starts = [index for index, turn in enumerate(content.prompt) if turn["role"] == "user"] or [0]
    system = [turn for turn in content.prompt[: starts[0]] if turn["role"] == "system"]
    tried = {}

    def fits(start: int) -> bool:
        shorter = replace(content, prompt=system + content.prompt[start:])
        tried[start] = shorter, _tokenise(style, [_texts(style, shorter)], [False])[0]
        return all(len(side.ids) <= max_length for side in tried[start][1])

    start = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
    if start not in tried:
        fits(start)
    return tried[start]


def _keep_end(style: Style, prompt: list[int], length: int) -> list[int]:
    bos = int(length > 1 and prompt[0] == style.tokenizer.bos_token_id and bool(style.bos))
    return prompt if len(prompt) <= length else prompt[:bos] + prompt[len(prompt) - length + bos :]


def _finish(style: Style, content: Content, sides: list[_Side], max_length: int, every_turn: bool) -> Encoded:
    notes, tokenizer = [], style.tokenizer
    if isinstance(content.prompt, list) and any(len(side.ids) > max_length for side in sides):
        turns = len(content.prompt)
        content, sides = _drop_old_turns(style, content, max_length)
        notes += ["cut: lost their oldest turns"] * (len(content.prompt) < turns)

    if not content.answers:
        prompt, text = _keep_end(style, sides[0].ids, max_length), content.prompt
        if not prompt:
            raise Unusable("the prompt is empty")
        if len(prompt) < len(sides[0].ids):
            if isinstance(text, list):
                raise Unusable(f"the last question alone is over the limit of {max_length} tokens")
            text = tokenizer.decode(prompt[len(style.bos) :], clean_up_tokenization_spaces=False)
            notes.append("cut: lost the start of the prompt")
        return Encoded(Example(np.array(prompt, np.int32)), text, notes)

    masks = [np.zeros(len(side.ids), bool) for side in sides]
    openings: dict[int, str] = {}
    for side, start, end in _spans(style, content, [side.text for side in sides], every_turn):
        openings.setdefault(side, sides[side].text[:start])
        # A token that straddles the start holds some of the answer, so it is a target.
        masks[side][bisect.bisect_right(sides[side].ends, start) : bisect.bisect_right(sides[side].ends, end)] = True
    if len(set(openings.values())) > 1:
        raise Unusable("the chat template writes a different prompt for each side")

    # The sides share the tokens before the first target. One that a side merged into its answer is scored on both.
    firsts = [int(mask.argmax()) for mask in masks]
    shared = len(os.path.commonprefix([side.ids[:first] for side, first in zip(sides, firsts)]))
    for mask, first in zip(masks, firsts):
        mask[shared:first] = True
    shared = max(shared, content.document)  # with no BOS, a document's first token is all the prompt it has
    prompt = sides[0].ids[:shared] or [tokenizer.convert_tokens_to_ids(tokenizer.bos_token or tokenizer.eos_token)]

    # The prompt gives way to the answer, but keeps half the room: an answer to nothing teaches nothing.
    longest = max(len(side.ids) for side in sides) - shared
    kept = _keep_end(style, prompt, max(max_length - longest, max_length // 2))
    room = max_length - len(kept)
    notes += ["cut: lost the start of the prompt"] * (len(kept) < len(prompt))
    notes += ["cut: lost the end of an answer, and its terminator"] * (longest > room)
    targets = tuple(np.trim_zeros(mask[shared : shared + room], "b") for mask in masks)
    answers = tuple(np.array(side.ids[shared : shared + len(mask)], np.int32) for side, mask in zip(sides, targets))
    if not all(map(len, answers)):
        raise Unusable("the answer is empty")
    if len(answers) == 2 and np.array_equal(*answers):
        raise Unusable("the two answers are the same" + f" within the limit of {max_length} tokens" * (longest > room))
    return Encoded(Example(np.array(kept, np.int32), answers, targets), content.prompt, notes)


def _remarks(style: Style, content: Content) -> list[str]:
    parts = [content.prompt, *content.answers]
    texts = parts if isinstance(content.prompt, str) else [turn["content"] for part in parts for turn in part]
    remarks = {
        "have an empty answer": any(map(is_empty, content.answers)),
        "have no prompt; if it is in another column, map that with --columns": not (content.prompt or content.document),
        "hold the tokenizer's control tokens, which the model reads as such": any(map(style.control.search, texts)),
        "have a system prompt, put in the first question since the template has no place for one": (
            not style.has_system and isinstance(content.prompt, list) and content.prompt[0]["role"] == "system"
        ),
        "list tools, which the chat template leaves out": (
            content.tools and "tools" not in str(style.tokenizer.chat_template)
        ),
    }
    return [remark for remark, applies in remarks.items() if applies]


def encode(style: Style, contents: list[Content], max_length: int, every_turn: bool) -> list[Encoded | Unusable]:
    """Each content as an example, or the reason there is none. `every_turn` adds the prompt's answers as targets."""
    if max_length < (2 if any(content.answers for content in contents) else 1):
        raise UserError(f"a limit of {max_length} tokens leaves no room for a row; raise --max-length")
    contents = [_without_terminators(style, content) for content in contents]
    results: dict[int, Encoded | Unusable] = {}
    texts = {}
    for index, content in enumerate(contents):
        try:
            texts[index] = _texts(style, content)
        except Unusable as reason:
            results[index] = reason
    raw = [isinstance(contents[index].prompt, str) for index in texts]
    for index, sides in zip(texts, _tokenise(style, list(texts.values()), raw) if texts else []):
        try:
            encoded = _finish(style, contents[index], sides, max_length, every_turn)
            results[index] = replace(encoded, notes=encoded.notes + _remarks(style, contents[index]))
        except Unusable as reason:
            results[index] = reason
    return [results[index] for index in range(len(contents))]


def as_answer(prompt: str | Chat, answer: str | Chat) -> Any:
    """Text after raw text, and messages after a chat."""
    is_message = isinstance(answer, str) and not isinstance(prompt, str)
    return [{"role": "assistant", "content": answer}] if is_message else answer


def between_turns(tokenizer: Any, messages: Chat) -> str:
    """What the template writes after an assistant's text: its ending, `messages`, and the next turn's opening."""
    style = find_style(tokenizer)
    call = {"id": "a" * 9, "type": "function", "function": {"name": "tool", "arguments": {"text": _MARK}}}
    reason = Unusable(f"the chat template leaves out the text of a {messages[0]['role']} message; try the role user")
    # Some templates write a tool's result only after a call.
    for turn in (_ANSWER, _ANSWER | {"content": "", "tool_calls": [call]}):
        try:
            text = _apply(tokenizer, [_QUESTION, turn, *messages], generation_prompt=True).partition(_MARK)[2]
        except Unusable as refusal:
            reason = refusal
            continue
        spellings = [(m["content"].strip(), json.dumps(m["content"], ensure_ascii=False)) for m in messages]
        if all(plain in text or quoted in text for plain, quoted in spellings):
            closing = style.control.search(text)
            return text if turn is _ANSWER or not closing else text[closing.start() :]
    raise reason


def encode_answers(tokenizer: Any, prompts: list[str | Chat], answers: list[Any], max_length: int) -> list[list[int]]:
    """The ids of prompt + answer + terminator, as one side of a pair would be tokenised and cut."""
    contents = [Content(prompt, (as_answer(prompt, answer),)) for prompt, answer in zip(prompts, answers, strict=True)]
    rows = []
    for prompt, encoded in zip(prompts, encode(find_style(tokenizer), contents, max_length, every_turn=False)):
        if isinstance(encoded, Unusable):
            raise UserError(f"cannot score an answer to {str(prompt)[:80]}: {encoded}")
        rows.append(encoded.example.prompt.tolist() + encoded.example.continuations[0].tolist())
    return rows
