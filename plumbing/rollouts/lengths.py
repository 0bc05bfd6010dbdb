"""How a sequence's tokens are shared between its prompt and its response."""

from plumbing.console import UserError, say


def prompt_room(max_length: int, max_new_tokens: int) -> int:
    """How long a prompt may be."""
    if max_new_tokens >= max_length:
        raise UserError(f"--max-new-tokens {max_new_tokens} leaves no room for a prompt in {max_length} tokens")
    say(f"prompts may have {max_length - max_new_tokens} tokens: {max_length} in all, less {max_new_tokens} new ones")
    return max_length - max_new_tokens


def default_new_tokens(max_length: int) -> int:
    return min(1024, max_length // 2)
