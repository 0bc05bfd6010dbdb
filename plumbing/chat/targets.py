"""The text that a turn is taught as: what follows its prompt, through its stop token, with nothing lost."""

import contextlib
import re
from typing import Any

from plumbing.chat.messages import REASONING, Chat, Unusable, leaves, new_turn
from plumbing.chat.templates import MARK, QUESTION, Style, holds

_THINK, _THOUGHT = ("<think>\n", "\n</think>\n\n"), ("<|channel>thought\n", "\n<channel|>")  # around reasoning
_OPEN, _CLOSE = r"<think>|<\|channel>thought", r"</think>|<channel\|>"
_PROMPTS_BLOCK = re.compile(rf"(?:(?:{_OPEN})\s*|(?P<closed>(?:(?:{_OPEN})\s*)?(?:{_CLOSE})\s*))\Z")
_NO_MARK = rf"(?:[^<]++|(?!{_OPEN}|{_CLOSE})<)*+"
_TURNS_BLOCK = re.compile(rf"\s*+(?:{_OPEN})?(?P<thought>{_NO_MARK})(?P<close>{_CLOSE})(?P<rest>.*)", re.DOTALL)


def lost(what: str) -> Unusable:
    return Unusable(f"the chat template leaves out {what}; give another with --chat-template")


def _reasoning_and_text(turn: dict[str, Any]) -> tuple[str, str]:
    inline = None if turn.get("reasoning") else _TURNS_BLOCK.match(turn["content"])
    return (
        (inline["thought"].strip(), inline["rest"].lstrip()) if inline else (turn.get("reasoning", ""), turn["content"])
    )


def _written(style: Style, history: Chat, turn: dict[str, Any], options: dict[str, Any], prompt: str) -> str:
    """The turn as the template writes a chat's last, which is its fullest. The prompt stands, whatever it adds."""
    reasoning, text = _reasoning_and_text(turn)
    block = _PROMPTS_BLOCK.search(prompt, len(prompt) - 64)  # a prompt may open the reasoning, and may close it
    added, is_open = block[0] if block else "", block and not block["closed"]
    if reasoning and block and not is_open:
        raise Unusable("it has reasoning, and the prompt turns that off; try --template-kwargs enable_thinking=true")
    if style.has_reasoning if reasoning else block:
        turn = turn | dict.fromkeys(REASONING if reasoning else (), reasoning) | {"content": text}
    elif is_open:
        turn = turn | {"content": turn["content"].lstrip().removeprefix(added.strip())}

    header, whole = prompt.removesuffix(added), style.render([*history, turn], options)
    if not whole.startswith(prompt):  # so see how the template writes this turn after a lone question
        header = _PROMPTS_BLOCK.sub("", style.prompt([QUESTION], options))
        if not (whole := style.render([QUESTION, turn], options)).startswith(header):
            raise lost("its own generation prompt before an answer")
    own = whole[len(header) :]
    found = _TURNS_BLOCK.match(own)
    is_complete = (found and holds(found["thought"], reasoning)) if is_open else holds(own, reasoning)
    if is_complete and (own.startswith(added) or not found):
        return own.removeprefix(added)
    if is_complete and found:  # the turn's block is spelt otherwise than the prompt's
        return found["thought"].lstrip() + found["close"] + found["rest"] if is_open else found["rest"]

    # The template does not write this reasoning, or does not close what its prompt opens.
    source = str(style.tokenizer.chat_template)
    if not block and style.has_reasoning and not re.search(_CLOSE, source):
        raise lost("reasoning")  # it has other marks for that
    opening, closing = _THOUGHT if "<channel|>" in source else _THINK
    rest = found["rest"] if found else own if text.startswith(added.strip()) else own.removeprefix(added.strip())
    return opening * (not block) + reasoning + closing + rest.lstrip("\n")


def _through_its_stop(style: Style, text: str, options: dict[str, Any], next_role: str) -> str:
    if ends := [text.index(stop) + len(stop) for stop in style.stops if stop in text]:
        return text[: min(ends)]
    with contextlib.suppress(Unusable):  # in some templates, the next speaker's tag is what stops a turn
        following = style.between_turns([new_turn(next_role, "Hi")], options) if next_role else ""
        if tag := re.match(rf"\s*(?:{'|'.join(map(re.escape, style.stops))})", following):
            return text + tag[0]
    return text + style.terminator


def target(style: Style, chat: Chat, index: int, options: dict[str, Any], prompt: str) -> str:
    """Of the assistant's turn `index`, which `prompt` asks for."""
    history, turn = chat[:index], chat[index]
    if begun := turn.get("begun"):  # the prompt ends with that part of it
        rest = turn["content"].removeprefix(begun["content"])
        marked, turn = turn | {"content": begun["content"] + MARK + rest}, turn | {"content": rest}
        text = _written(style, history, marked, options, style.prompt(history, options)).partition(MARK)[2]
    else:
        text = _written(style, history, turn, options, prompt)
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    text = _through_its_stop(
        style, text, options, chat[index + 1]["role"] if chat[index + 1 :] else "tool" * bool(calls)
    )

    names = [call["name"] for call in calls]
    # Only texts are looked for, since templates spell other values in many ways.
    arguments = [x for path, leaf in leaves([call["arguments"] for call in calls]) for x in (path[-1], leaf)]
    if any(text.count(x) < names.count(x) for x in names) or not all(
        holds(text, x) for x in arguments if type(x) is str
    ):
        raise lost("tool calls")
    for what, part in zip(("reasoning", "an assistant's text"), _reasoning_and_text(turn)):
        if not holds(text, part):
            raise lost(what)
    return text
