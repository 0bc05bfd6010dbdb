"""What the user's tools, environment or agent add to the prompts as those are read."""

import functools

from transformers import PreTrainedTokenizerFast

from plumbing import data
from plumbing.chat.templates import ChatFormat
from plumbing.console import say
from plumbing.launch import calling
from plumbing.rollouts.environments import EpisodeArgs
from plumbing.rollouts.episode import Episode
from plumbing.rollouts.player import PlayContext, Player
from plumbing.sampling import Uniforms


def additions(args: EpisodeArgs, chat_format: ChatFormat, max_new_tokens: int) -> data.Additions:
    """Return the additions for `data.load`. If there are tools and the model's calls could not be read, refuse."""
    code = args.code
    codec = args.codec(chat_format)
    if code.schemas:
        say(f"tools: {', '.join(code.tool_names)}. Calls are read as: {codec.parser.name}")
    if code.agent:
        return data.Additions(code.schemas, _show_first_row, args.tasks, True)
    if code.factory:
        context = PlayContext(args, codec, max_new_tokens, calling.Calls())
        show_start = functools.partial(_show_first_reset, context, chat_format.tokenizer)
        return data.Additions(code.schemas, show_start, args.tasks, False)
    return data.Additions(code.schemas)


def _show_first_row(prompts: data.Dataset) -> None:
    say(f"\n--- row 1, of which the agent gets what it names\n{prompts.record(0)}")


def _show_first_reset(context: PlayContext, tokenizer: PreTrainedTokenizerFast, prompts: data.Dataset) -> None:
    """For --dry-run, show the first prompt with the observation that an environment adds to it."""
    player = Player(context, Episode(columns=prompts.record(0)), prompts[0].prompt, Uniforms([], 0))
    try:
        context.calls.run(player.open_environment())
    finally:
        context.args.code.close_all(in_threads=False)
    counted = f"{len(player.transcript.ids)} of its tokens count towards --max-new-tokens"
    say(f"\n--- row 1 after `reset`: {counted}\n{tokenizer.decode(player.transcript.context.tolist())}")
