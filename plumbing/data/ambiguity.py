"""Finds rows that can be read in two ways. A source is refused if most of its rows can, until a flag settles it.

A few such rows are taken at their word, since a user may well quote a transcript, and an answer may echo its question.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from plumbing.chat.encoding import Content
from plumbing.chat.messages import Chat, Json, as_chat, is_blank, parsed
from plumbing.chat.templates import TAG
from plumbing.data.columns import PROMPT_COLUMNS, Columns
from plumbing.data.formats import plain_name
from plumbing.data.row_reader import is_repeated_in
from plumbing.data.rows import DataRow

RENDERED_PROMPTS = (
    "have a prompt that a chat template has already rendered, and it would get the template again. Add "
    "--prompt-format raw to send each as it is, or --prompt-format chat to send it as a user's message all the same"
)
RENDERED_WITHIN_A_CHAT = (
    "have a message that a chat template has already rendered, beside other messages. Make each prompt one text "
    "with --map, or add --prompt-format chat to send it as a user's message all the same"
)
REPEATED_PROMPTS = (
    "have an answer that begins with its own prompt, so the model would learn to repeat that. Add "
    "--repeated-prompt remove to train on the rest of each answer, or --repeated-prompt keep if the repeat is meant"
)

_TEMPLATE_TAG = re.compile(rf"{TAG}|\[/?INST\]|\[gMASK\]")
# How a generation prompt ends: with a tag and perhaps the role, with a plain speaker, or with open reasoning.
_GENERATION_PROMPT = re.compile(rf"(?:(?:{TAG})\s*(?:assistant|model)|\[/INST\]|\nAssistant:|ASSISTANT:|<think>)\Z")


def _is_rendered(text: str) -> bool:
    """Return whether a text is a whole chat as some template writes it, be that this model's template or another."""
    text = text.strip()
    if _GENERATION_PROMPT.search(text[-80:]):
        return True
    return _TEMPLATE_TAG.match(text) is not None and len(_TEMPLATE_TAG.findall(text)) > 1


def rendered_prompt(content: Content) -> str | None:
    """Return the ambiguity if a chat that has no answers yet holds a rendered prompt as a user's message."""
    prompt = content.prompt
    if isinstance(prompt, str) or any(turn["role"] == "assistant" for turn in prompt):
        return None
    if not any(_is_rendered(turn["content"]) for turn in prompt if turn["role"] == "user"):
        return None
    has_plain_answers = all(_plain_text(answer) is not None for answer in content.answers)
    return RENDERED_PROMPTS if len(prompt) == 1 and has_plain_answers else RENDERED_WITHIN_A_CHAT


def _plain_text(answer: str | Chat) -> str | None:
    """Return an answer's text, or None if it has more than that: several messages, calls or reasoning."""
    first, *others = as_chat(answer, "assistant") or [{}]
    return first["content"] if not others and first.keys() == {"role", "content"} else None


def with_rendered_prompt_as_raw(content: Content) -> Content:
    """Return a rendered prompt and its answers as raw text. Any other content is unchanged."""
    if rendered_prompt(content) != RENDERED_PROMPTS:
        return content
    (message,) = as_chat(content.prompt, "user")
    answers = tuple(as_chat(answer, "assistant")[0]["content"] for answer in content.answers)
    return replace(content, prompt=message["content"], answers=answers)


def _after_the_prompt(prompt: str, answer: str) -> str | None:
    """Return the rest of an answer that begins with this prompt. None means that it does not, or has no more."""
    words = prompt.strip()
    answer = answer.lstrip()
    if not words or not answer.startswith(words):
        return None
    rest = answer.removeprefix(words)
    if is_blank(rest):
        return None
    return rest.lstrip() if prompt[-1].isspace() else rest


def without_repeated_prompt(content: Content) -> Content | None:
    """Return the content with the prompt cut from the start of each answer, or None unless they all begin with it.

    In a chat, the prompt's last message is what an answer may repeat.
    """
    if content.is_whole or not content.answers:
        return None
    last_message = as_chat(content.prompt, "user")[-1]
    answers: list[str | Chat] = []
    for answer in content.answers:
        first, *others = as_chat(answer, "assistant")
        rest = _after_the_prompt(last_message["content"], first["content"])
        if rest is None:
            return None
        if isinstance(answer, str):
            answers.append(rest)
        elif last_message.get("prefix"):  # the answer continues that message, so its first space matters
            answers.append([first | {"content": rest}, *others])
        else:
            answers.append([first | {"content": rest.lstrip()}, *others])
    return replace(content, answers=tuple(answers))


def _fields_one_level_down(column: str, cell: Json) -> Iterator[tuple[str, str, Json]]:
    """Yield the dotted path, the name and the value of each field in an object, or in the first of a list of them."""
    inside = parsed(cell)
    path = column
    if isinstance(inside, list) and inside:
        inside = inside[0]
        path = f"{column}.0"
    if isinstance(inside, dict):
        for name, value in inside.items():
            yield f"{path}.{name}", str(name), value


def nested_input(row: DataRow, columns: Columns, content: Content) -> str | None:
    """Look for part of a prompt, such as `meta.input`, in a column that is not read.

    If there is one, return the complaint, which completes the sentence "Most rows ...".
    """
    sources = columns.sources(row)
    for column, cell in row.items():
        if column in sources.values():
            continue
        for path, field, value in _fields_one_level_down(column, cell):
            name = plain_name(field)
            is_settled = name in sources or name in columns.ignored or name in columns.mapped.values()
            if (
                name in PROMPT_COLUMNS
                and not is_settled
                and not is_blank(value)
                and not is_repeated_in([content], value)
            ):
                return (
                    f"have {path!r}, which would not reach the model. "
                    f"Read it with --columns {name}={path}, or leave it out with --columns {name}="
                )
    return None
