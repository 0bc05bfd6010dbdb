"""tokens.html: a few episodes token by token, coloured by what training saw. It has no script, and loads nothing."""

import html
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerFast

from common import Example
from plumbing import disk
from plumbing.chat.messages import Chat, Json
from plumbing.console import printable
from plumbing.rollouts import texts
from plumbing.rollouts.episode import Episode

_EPISODES = 8
_SHOWN_BELOW = ("prompt", "observation", "completion", "messages")
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.6 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; color: #111; }
h2 { font-size: 1rem; margin: 1.5rem 0 0; padding-top: 1rem; border-top: 1px solid #ccc; }
p { margin: 0.3rem 0; color: #444; overflow-wrap: anywhere; }
th { text-align: right; vertical-align: top; padding-right: 0.8rem; font-weight: normal; color: #444; }
td { font-family: ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; unicode-bidi: isolate; }
span { border-right: 1px solid white; }
span:empty { padding: 0 2px; }
span:hover { outline: 1px solid black; }
</style>
"""


@dataclass(frozen=True)
class _ShownEpisode:
    episode: Episode
    pieces: list[str]  # the text of each token after a prompt
    numbers: dict[str, list[float]]  # by their name, one for each of those tokens. An environment's tokens have 0.


def _escaped(value: Json) -> str:
    return html.escape(printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))


def _pieces(tokenizer: PreTrainedTokenizerFast, sequence: Example) -> Iterator[str]:
    """Yield the text of each token after the prompt. A character that takes several tokens shows in the last."""
    context = sequence.prompt[-4:].tolist()
    ids = sequence.continuations[0].tolist()
    waiting: list[int] = []
    for count, token in enumerate(ids, 1):
        if token < len(tokenizer):  # A padded head has ids that the tokenizer lacks.
            waiting.append(token)
        text = texts.text_after(tokenizer, context, waiting, skip_special_tokens=False)
        if text.endswith("\ufffd") and len(waiting) < 4 and count < len(ids):
            yield ""
        else:
            context = (context + waiting)[-4:]
            waiting = []
            yield text.replace("\n", "↵\n")


def _span(text: str, value: float, extreme: float) -> str:
    colour = "230 120 20" if value > 0 else "40 120 220"
    strength = 0.75 * abs(value) / extreme if extreme and math.isfinite(value) else 0
    return f'<span style="background: rgb({colour} / {strength:.2f})" title="{value:.4g}">{_escaped(text)}</span>'


def _calls_and_results(messages: Chat) -> Iterator[tuple[str, str]]:
    """Yield a heading and a text for each call, each result, and each reply of an environment."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            yield "call", f"{function['name']} {json.dumps(function['arguments'], ensure_ascii=False)}"
        if message["role"] != "assistant" and message["content"]:
            heading = "result" if message["role"] == "tool" else "reply"
            yield heading, message["content"]


def _facts(episode: Episode) -> str:
    facts = []
    for name, value in episode.as_line().items():
        if name not in _SHOWN_BELOW:
            facts.append(f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}")
    return ", ".join(facts)


def _table(shown: _ShownEpisode, extremes: Mapping[str, float]) -> Iterator[str]:
    prompt = shown.episode.prompt
    if not isinstance(prompt, str):
        prompt = "\n".join(f"{message['role']}: {message['content']}" for message in prompt)
    yield f"<table><tr><th>prompt</th><td>{_escaped(prompt)}</td></tr>\n"
    for name, values in shown.numbers.items():
        spans = "".join(_span(piece, value, extremes[name]) for piece, value in zip(shown.pieces, values))
        yield f"<tr><th>{_escaped(name)}</th><td>{spans}</td></tr>\n"
    for heading, text in _calls_and_results(shown.episode.messages or []):
        yield f"<tr><th>{heading}</th><td>{_escaped(text)}</td></tr>\n"
    yield "</table>\n"


def _page(step: int, all_shown: Sequence[_ShownEpisode]) -> Iterator[str]:
    extremes = {}
    for name in all_shown[0].numbers:
        sizes = [abs(value) for shown in all_shown for value in shown.numbers[name] if math.isfinite(value)]
        extremes[name] = max(sizes, default=0)
    scales = ", ".join(f"{_escaped(name)} ±{extreme:.3g}" for name, extreme in extremes.items())
    yield f"{_HEAD}<title>Step {step}, token by token</title><h1>Step {step}, token by token</h1>\n"
    yield f"<p>Orange is above 0 and blue below. Full colour is {scales}. Point at a token for its number.</p>\n"
    for number, shown in enumerate(all_shown, 1):
        yield f"<h2>Episode {number}</h2><p>{_escaped(_facts(shown.episode))}</p>\n"
        yield from _table(shown, extremes)


def write(
    out: Path,
    step: int,
    tokenizer: PreTrainedTokenizerFast,
    episodes: Sequence[Episode],
    numbers: Mapping[str, Sequence[np.ndarray]],
) -> None:
    """Write the page, on rank 0. Under each name, `numbers` has an array for each episode, over its sampled tokens."""
    all_shown = []
    for index, episode in enumerate(episodes[:_EPISODES]):
        pieces = [piece for sequence in episode.sequences for piece in _pieces(tokenizer, sequence)]
        at_every_token = {}
        for name, by_episode in numbers.items():
            values = np.zeros(len(pieces))
            values[episode.is_target] = by_episode[index]
            at_every_token[name] = values.tolist()
        all_shown.append(_ShownEpisode(episode, pieces, at_every_token))
    disk.replace(out / "tokens.html", _page(step, all_shown))
