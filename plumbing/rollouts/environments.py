"""Tools and several turns: the flags, and asking the user's function what follows each sampled turn."""

import copy
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from plumbing import launch, rewards
from plumbing.chat import messages
from plumbing.chat.messages import Chat
from plumbing.console import UserError, say_once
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
    """Save and stop if reward functions, or the environment, keep a rank waiting for more seconds than this."""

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


Reply = tuple[Sequence[int], Chat] | None  # the ids and the messages to append


def _read(writer: Writer, transcript: Transcript, limit: int, reply: Any) -> Reply:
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
    if writer.is_far_longer(reply, limit):
        return range(limit), []  # too many to fit
    return writer.encode(transcript, reply)


def call(
    args: EpisodeArgs,
    function: Callable[..., Any],
    writer: Writer,
    transcript: Transcript,
    limit: int,
    step: int | None,
) -> user_code.Call:
    """To ask what follows the transcript's last turn. Its result is a `Reply`."""
    prompt = transcript.record["prompt"]
    opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    ours = {"completion": transcript.messages[-1]["content"], "messages": opening + transcript.messages}
    title = ("" if step is None else f"step {step}: ") + f"the environment {args.environment}"
    subject = f"after turn {transcript.turns} for the prompt {str(prompt)[-200:]!r}"
    read = functools.partial(_read, writer, transcript, limit)
    return user_code.Call(title, subject, function, copy.deepcopy(transcript.record | ours), read)


def goes_on(
    args: EpisodeArgs, writer: Writer, transcript: Transcript, reply: Reply, limit: int, notes: set[str]
) -> bool:
    """Append the reply, if there is one and the episode has room for it and for another turn."""
    if reply is None:
        return False
    if transcript.turns == args.max_turns:  # a turn that closed itself is an end; one that awaits a result is not
        transcript.finished = transcript.ids[-1] in writer.stop_ids
        notes.add("some episodes end at --max-turns, without the environment's last reply")
        return False
    if len(transcript.ids) + len(reply[0]) >= limit:
        transcript.finished = False
        notes.add(
            "warning: some episodes end unfinished, since the environment's reply does not fit in --max-new-tokens"
        )
        return False
    transcript.add(*reply, sampled=False)
    return True


def reply(
    args: EpisodeArgs,
    writer: Writer,
    transcripts: Sequence[Transcript],
    waiting: Sequence[int],
    max_tokens: int,
    step: int | None,
) -> list[int]:
    """For a fork that samples in rounds: append a reply to each `waiting` transcript. Returns those that go on.

    Every rank passes all.
    """
    if (function := args.function()) is None:
        return []
    mine, notes = sorted(set(waiting).intersection(rewards.own_episodes(len(transcripts)))), set[str]()
    calls = [call(args, function, writer, transcripts[i], max_tokens, step) for i in mine]
    parts = launch.on_every_rank(lambda: user_code.run(calls, args.reward_timeout), user_code.Failure)
    replies = zip(sorted(waiting), sum(parts, []))
    going_on = [i for i, each in replies if goes_on(args, writer, transcripts[i], each, max_tokens, notes)]
    for note in sorted(notes):
        say_once(note)
    return going_on
