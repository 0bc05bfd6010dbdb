"""Finds the text that an assistant's turn is trained as: all that follows its prompt, through its stop token."""

import contextlib
import re

from plumbing.chat.messages import REASONING, Chat, Message, Unusable, leaves, new_turn
from plumbing.chat.templates import MARK, QUESTION, ChatFormat, TemplateOptions, holds

# Templates put reasoning in a block between one of these two pairs of marks.
_THINK_MARKS = ("<think>\n", "\n</think>\n\n")
_CHANNEL_MARKS = ("<|channel>thought\n", "\n<channel|>")
_OPEN = r"<think>|<\|channel>thought"
_CLOSE = r"</think>|<channel\|>"
_NO_MARK = rf"(?:[^<]++|(?!{_OPEN}|{_CLOSE})<)*+"
# A prompt may end by opening that block, or by opening and closing it, which turns reasoning off.
_BLOCK_IN_PROMPT = re.compile(rf"(?:(?:{_OPEN})\s*|(?P<closed>(?:(?:{_OPEN})\s*)?(?:{_CLOSE})\s*))\Z")
_BLOCK_IN_TURN = re.compile(rf"\s*+(?:{_OPEN})?(?P<thought>{_NO_MARK})(?P<close>{_CLOSE})(?P<rest>.*)", re.DOTALL)
_LONGEST_BLOCK_IN_PROMPT = 64  # characters


def lost(what: str) -> Unusable:
    """Return the reason to drop a row of which the template would leave something out."""
    return Unusable(f"the chat template leaves out {what}; give another with --chat-template")


def _reasoning_and_text(turn: Message) -> tuple[str, str]:
    """Return a turn's reasoning, from its own field or from a block in the content, and the rest of its content."""
    if turn.get("reasoning"):
        return turn["reasoning"], turn["content"]
    if block := _BLOCK_IN_TURN.match(turn["content"]):
        return block["thought"].strip(), block["rest"].lstrip()
    return "", turn["content"]


def _rendered_last(
    chat_format: ChatFormat, history: Chat, turn: Message, options: TemplateOptions, prompt: str, prompt_block: str
) -> str:
    """Return the turn as the template writes a chat's last one, which is its fullest form.

    The result starts where `prompt_block`, the marks of reasoning at the prompt's end, would start.
    """
    whole = chat_format.render([*history, turn], options)
    if whole.startswith(prompt):
        return whole[len(prompt) - len(prompt_block) :]
    # The template writes the history differently once it is answered, so try the turn after a lone question.
    header = _BLOCK_IN_PROMPT.sub("", chat_format.prompt([QUESTION], options))
    whole = chat_format.render([QUESTION, turn], options)
    if not whole.startswith(header):
        raise lost("its own generation prompt before an answer")
    return whole[len(header) :]


def _continuation(chat_format: ChatFormat, history: Chat, turn: Message, options: TemplateOptions, prompt: str) -> str:
    """Return the turn's text as it follows `prompt`. Between them, the two have at most one block of reasoning."""
    reasoning, text = _reasoning_and_text(turn)
    match = _BLOCK_IN_PROMPT.search(prompt, len(prompt) - _LONGEST_BLOCK_IN_PROMPT)
    prompt_block = match[0] if match else ""
    is_open = match is not None and not match["closed"]
    if reasoning and prompt_block and not is_open:
        raise Unusable("it has reasoning, and the prompt turns that off; try --template-kwargs enable_thinking=true")
    if reasoning and chat_format.has_reasoning:
        turn = turn | dict.fromkeys(REASONING, reasoning) | {"content": text}
    elif prompt_block and not reasoning:
        turn = turn | {"content": text}
    elif is_open:
        turn = turn | {"content": turn["content"].lstrip().removeprefix(prompt_block.strip())}

    rendered = _rendered_last(chat_format, history, turn, options, prompt, prompt_block)
    block = _BLOCK_IN_TURN.match(rendered)
    is_left_open = is_open and block is None
    thought = block["thought"] if is_open and block else rendered
    if not is_left_open and holds(thought, reasoning):
        if block is None or rendered.startswith(prompt_block):
            return rendered.removeprefix(prompt_block)
        # The turn spells the block differently from the prompt, whose spelling stands.
        if is_open:
            return block["thought"].lstrip() + block["close"] + block["rest"]
        return block["rest"]

    # The template does not write this reasoning, or does not close the block that its prompt opens.
    if block:
        after_reasoning = block["rest"]
    elif text.startswith(prompt_block.strip()):
        after_reasoning = rendered
    else:
        after_reasoning = rendered.removeprefix(prompt_block.strip())
    return _reasoning_block(chat_format, reasoning, is_opened=bool(prompt_block)) + after_reasoning.lstrip("\n")


def _reasoning_block(chat_format: ChatFormat, reasoning: str, is_opened: bool) -> str:
    """Return the reasoning between the template's marks, without the first mark if the prompt has written that."""
    source = str(chat_format.tokenizer.chat_template)
    if not is_opened and chat_format.has_reasoning and not re.search(_CLOSE, source):
        raise lost("reasoning")  # the template has marks for it that we do not know
    opening, closing = _CHANNEL_MARKS if "<channel|>" in source else _THINK_MARKS
    return reasoning + closing if is_opened else opening + reasoning + closing


def _next_role(chat: Chat, index: int) -> str | None:
    """Return who speaks after the turn at this index, or None if the chat ends there."""
    if index + 1 < len(chat):
        return chat[index + 1]["role"]
    return "tool" if chat[index].get("tool_calls") else None


def _through_its_stop(chat_format: ChatFormat, text: str, options: TemplateOptions, next_role: str | None) -> str:
    """Cut the text after its first stop token, or add the token that would stop it."""
    ends = [text.index(stop) + len(stop) for stop in chat_format.stops if stop in text]
    if ends:
        return text[: min(ends)]
    if next_role:  # in some templates, the next speaker's tag is what stops a turn
        with contextlib.suppress(Unusable):
            following = chat_format.between_turns([new_turn(next_role, "Hi")], options)
            any_stop = "|".join(map(re.escape, chat_format.stops))
            if tag := re.match(rf"\s*(?:{any_stop})", following):
                return text + tag[0]
    return text + chat_format.terminator


def _holds_calls(text: str, calls: list[dict]) -> bool:
    """Return whether the text has every call's name and arguments.

    Of the arguments, only names and texts are looked for, since templates spell other values in many ways.
    """
    names = [call["function"]["name"] for call in calls]
    if any(text.count(name) < names.count(name) for name in names):
        return False
    for path, value in leaves([call["function"]["arguments"] for call in calls]):
        if not all(holds(text, part) for part in (path[-1], value) if isinstance(part, str)):
            return False
    return True


def target(chat_format: ChatFormat, chat: Chat, index: int, options: TemplateOptions, prompt: str) -> str:
    """Return the text to train on for the assistant's turn `chat[index]`, whose rendered prompt is `prompt`."""
    history = chat[:index]
    turn = chat[index]
    if "begun" in turn:  # the prompt ends with the first part of this turn
        prefill = turn["begun"]["content"]
        rest = turn["content"].removeprefix(prefill)
        marked = turn | {"content": prefill + MARK + rest}
        text = _continuation(chat_format, history, marked, options, chat_format.prompt(history, options)).partition(
            MARK
        )[2]
        turn = turn | {"content": rest}
    else:
        text = _continuation(chat_format, history, turn, options, prompt)

    text = _through_its_stop(chat_format, text, options, _next_role(chat, index))

    calls = turn.get("tool_calls")
    reasoning, content = _reasoning_and_text(turn)
    if calls and not _holds_calls(text, calls):
        raise lost("tool calls")
    if not holds(text, reasoning):
        raise lost("reasoning")
    if not holds(text, content):
        raise lost("an assistant's text")
    return text
