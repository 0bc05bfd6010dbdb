"""How a sequence's tokens are shared between its prompt and its response."""

from collections.abc import Sequence

from plumbing.console import UserError, say
from plumbing.rollouts.episode import Episode


def prompt_room(max_length: int, max_new_tokens: int) -> int:
    """Return how many tokens a prompt may have, and tell the user."""
    if max_new_tokens >= max_length:
        raise UserError(f"--max-new-tokens {max_new_tokens} leaves no room for a prompt in {max_length} tokens")
    say(f"prompts may have {max_length - max_new_tokens} tokens: {max_length} in all, less {max_new_tokens} new ones")
    return max_length - max_new_tokens


def require_room(episodes: Sequence[Episode], max_new_tokens: int) -> None:
    """Stop if the default --max-new-tokens cut most of the first episodes, since their scores would measure brevity."""
    cut = sum(episode.is_out_of_room for episode in episodes)
    if 2 * cut > len(episodes):
        raise UserError(
            f"{cut} of the first {len(episodes)} responses were cut at the default of {max_new_tokens} tokens: "
            "set --max-new-tokens, higher to let them end, or to any number if they are meant to be cut"
        )
