"""tokens.html: a few episodes token by token, coloured by what training saw. It has no script, and loads nothing."""

import html
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plumbing import disk
from plumbing.console import printable
from plumbing.rollouts import texts
from plumbing.rollouts.rollout import Trajectory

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


def _text(value: Any) -> str:
    return html.escape(printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))


def _pieces(tokenizer: Any, context: list[int], ids: list[int]) -> Iterator[str]:
    """Each token's text. A character that takes several tokens shows in the last of them."""
    waiting: list[int] = []
    for number, token in enumerate(ids, 1):
        waiting += [token] if token < len(tokenizer) else []  # a padded head has ids that the tokenizer lacks
        text = texts.text_after(tokenizer, context, waiting, skip_special_tokens=False)
        if text.endswith("\ufffd") and len(waiting) < 4 and number < len(ids):
            yield ""
        else:
            context, waiting = (context + waiting)[-4:], []
            yield text.replace("\n", "↵\n")


def _span(text: str, value: float, extreme: float) -> str:
    colour = "230 120 20" if value > 0 else "40 120 220"
    strength = 0.75 * abs(value) / extreme if extreme and math.isfinite(value) else 0
    return f'<span style="background: rgb({colour} / {strength:.2f})" title="{value:.4g}">{_text(text)}</span>'


def _calls_and_results(messages: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for message in messages:
        for function in (call["function"] for call in message.get("tool_calls", ())):
            yield "call", f"{function['name']} {json.dumps(function['arguments'], ensure_ascii=False)}"
        if message["role"] != "assistant" and message["content"]:
            yield "result" if message["role"] == "tool" else "reply", message["content"]


def _page(
    step: int, episodes: Sequence[tuple[dict[str, Any], list[str]]], numbers: Mapping[str, list[list[float]]]
) -> Iterator[str]:
    extremes = {
        name: max((abs(x) for row in rows for x in row if math.isfinite(x)), default=0)
        for name, rows in numbers.items()
    }
    scales = ", ".join(f"{_text(name)} ±{extreme:.3g}" for name, extreme in extremes.items())
    yield f"{_HEAD}<title>Step {step}, token by token</title><h1>Step {step}, token by token</h1>\n"
    yield f"<p>Orange is above 0 and blue below. Full colour is {scales}. Point at a token for its number.</p>\n"
    for index, (line, pieces) in enumerate(episodes):
        facts = {name: value for name, value in line.items() if name not in _SHOWN_BELOW}
        words = [
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in facts.items()
        ]
        prompt = line["prompt"]
        if not isinstance(prompt, str):
            prompt = "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)
        yield f"<h2>Episode {index + 1}</h2><p>{_text(', '.join(words))}</p>\n"
        yield f"<table><tr><th>prompt</th><td>{_text(prompt)}</td></tr>\n"
        for name, rows in numbers.items():
            spans = "".join(_span(piece, value, extremes[name]) for piece, value in zip(pieces, rows[index]))
            yield f"<tr><th>{_text(name)}</th><td>{spans}</td></tr>\n"
        for what, text in _calls_and_results(line.get("messages", ())):
            yield f"<tr><th>{what}</th><td>{_text(text)}</td></tr>\n"
        yield "</table>\n"


def write(out: Path, step: int, tokenizer: Any, shown: Sequence[Trajectory], numbers: Mapping[str, Any]) -> None:
    """For rank 0. `numbers` has, for each episode, an array with one for each sampled token."""
    episodes, rows = [], {name: list[list[float]]() for name in numbers}
    for index, each in enumerate(shown[:_EPISODES]):
        parts = [(e.prompt[-4:].tolist(), e.continuations[0].tolist()) for e in each.sequences]
        episodes.append((each.line, [piece for part in parts for piece in _pieces(tokenizer, *part)]))
        for name, values in numbers.items():
            row = np.zeros(len(each.is_target))
            row[each.is_target] = values[index]
            rows[name].append(row.tolist())
    disk.replace(out / "tokens.html", _page(step, episodes, rows))
