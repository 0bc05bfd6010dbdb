"""What every layout comes down to: a prompt, and up to two answers."""

from dataclasses import dataclass, field, replace
from typing import Any

from plumbing.chat.messages import Chat, new_turn

Gap = tuple[str, int, int]  # a message's text, and where in it a tool's text starts and ends


@dataclass(frozen=True)
class Content:
    """Raw text if the prompt and the answers are strings, a conversation if they are lists of messages."""

    prompt: Any
    answers: tuple[Any, ...] = ()  # best first
    tools: list[dict] | None = None
    margin: float = 0.0
    document: bool = False  # a plain `text` row: all answer, no prompt
    notes: tuple[str, ...] = field(default=(), compare=False)  # what the summary should count about this row
    template_kwargs: dict[str, Any] | None = None
    gaps: tuple[list[Gap], ...] = ()  # for each answer, if any has text that is no target
    is_split: bool = field(default=False, compare=False)  # the prompt is only what two whole texts begin with

    @property
    def options(self) -> dict[str, Any]:
        """For the chat template."""
        return {"tools": None} | (self.template_kwargs or {}) | ({"tools": self.tools} if self.tools else {})


def continued(content: Content) -> Content:
    """A begun turn at the prompt's end, joined to each answer's first. `given` is the part that is no target."""
    if isinstance(content.prompt, str) or not (content.answers and content.prompt and content.prompt[-1].get("prefix")):
        return content
    *prompt, begun = content.prompt
    given = begun["content"]
    sides = [
        [side[0] | {"content": given + side[0]["content"], "given": given}, *side[1:]]
        for side in content.answers
        if side
    ]
    return replace(content, prompt=prompt, answers=tuple(sides))


def is_empty(answer: str | Chat) -> bool:
    turn = new_turn("assistant", answer) if isinstance(answer, str) else answer[-1]
    return not turn["content"].strip() and "tool_calls" not in turn
