"""Tools and several turns: the flags, and asking the user's function what follows each sampled turn."""

import copy
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from plumbing import launch
from plumbing.chat import messages
from plumbing.chat.messages import Chat
from plumbing.console import UserError, say_once, warn_once
from plumbing.launch import user_code
from plumbing.rollouts.turns import Transcript, Writer


@dataclass(frozen=True)
class EpisodeArgs:
    """Tools, several turns, and how long the user's functions may take."""

    environment: str | None = None
    """FILE.py:FUNCTION, called after each sampled turn. It returns text or messages to append, or None to end."""
    max_turns: int | None = None
    """The most sampled turns in an episode. --max-new-tokens bounds all of them, and the environment's text."""
    stop: tuple[str, ...] = ()
    """Strings that also end a turn. The string stays in the text."""
    reward_timeout: float | None = None
    """Save and stop if a batch of calls to reward functions, or to the environment, takes more seconds than this."""

    def __post_init__(self) -> None:
        launch.check_flags(self, above_zero="max_turns reward_timeout")
        if (self.max_turns or 1) > 1 and not self.environment:
            raise UserError("--max-turns needs --environment FILE.py:FUNCTION, to say what follows a turn")
        if "" in self.stop:
            raise UserError("--stop has an empty string, which would end every turn at once")

    def function(self) -> Callable[..., Any] | None:
        return user_code.load("--environment", self.environment) if self.environment else None


def check(args: EpisodeArgs) -> None:
    """Import the environment's file now, so that a mistake in it shows before any work is done."""
    args.function()


def _read(writer: Writer, transcript: Transcript, reply: Any) -> tuple[list[int], Chat] | None:
    if reply is None:
        return None
    if not reply and not isinstance(reply, str):
        raise UserError(f"returned {reply!r}; return text, messages, or None to end the episode")
    try:
        reply = (
            messages.as_text(reply, "reply")
            if isinstance(reply, str)
            else messages.chat(json.loads(json.dumps(reply)), "reply")
        )
    except (UserError, TypeError) as error:
        raise UserError(f"returned {str(reply)[:80]!r} ({error}); return text, messages, or None to end") from None
    return writer.encode(transcript, reply)


def _call(function: Callable[..., Any], title: str, writer: Writer, transcript: Transcript) -> user_code.Call:
    prompt = transcript.record["prompt"]
    opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    ours = {"completion": transcript.messages[-1]["content"], "messages": opening + transcript.messages}
    subject = f"after turn {transcript.turns} for the prompt {str(prompt)[-200:]!r}"
    read = functools.partial(_read, writer, transcript)
    return user_code.Call(title, subject, function, copy.deepcopy(transcript.record | ours), read)


def reply(
    args: EpisodeArgs,
    writer: Writer,
    transcripts: Sequence[Transcript],
    waiting: Sequence[int],
    max_tokens: int,
    step: int | None,
) -> list[int]:
    """Append the environment's reply to each `waiting` transcript. Returns those that go on. Every rank passes all."""
    function = args.function()
    if function is None:
        return []
    title = ("" if step is None else f"step {step}: ") + f"the environment {args.environment}"
    mine = [i for i in waiting if i % dist.get_world_size() == dist.get_rank()]  # an episode keeps to one process
    with launch.together(user_code.Failure):
        replies = user_code.run([_call(function, title, writer, transcripts[i]) for i in mine], args.reward_timeout)
    gathered = {i: each for part in launch.gather(list(zip(mine, replies))) for i, each in part if each is not None}
    going_on = []
    for i, (ids, said) in sorted(gathered.items()):
        transcript = transcripts[i]
        if transcript.turns == args.max_turns:  # a turn that closed itself is an end; one that awaits a result is not
            transcript.finished = transcript.ids[-1] in writer.stop_ids
            say_once("some episodes end at --max-turns, without the environment's last reply")
        elif len(transcript.ids) + len(ids) >= max_tokens:
            transcript.finished = False
            warn_once("some episodes end unfinished, since the environment's reply does not fit in --max-new-tokens")
        else:
            transcript.add(ids, said, sampled=False)
            going_on.append(i)
    return going_on
