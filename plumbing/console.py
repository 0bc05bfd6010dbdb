"""What the user reads: messages from rank 0, and errors that are the user's to fix."""

import os
import re
import sys

from tqdm import tqdm

# Control characters other than tab and newline, bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_said: set[str] = set()


class UserError(Exception):
    """The user made a mistake in flags, files or models. The message is one line that names the cause and the fix."""


def printable(text: str) -> str:
    """Escape whatever could drive a terminal."""
    return _UNSAFE.sub(lambda match: ascii(match.group())[1:-1], text)


def say(text: str) -> None:
    """Print once, however many ranks run, without breaking the progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(printable(text))
        sys.stdout.flush()


def warn(text: str) -> None:
    say(f"warning: {text}")


def warn_from_any_rank(text: str, kind: str = "") -> None:
    """Warn of something that only this rank knows. Of the warnings of one `kind`, only the first is shown."""
    if kind in _said:
        return
    if kind:
        _said.add(kind)
    tqdm.write(printable(f"warning: rank {os.environ.get('RANK', 0)}: {text}"))
    sys.stdout.flush()


def say_once(text: str, kind: str = "") -> None:
    """Say what every step, or every reading of a file, would repeat. Texts of one `kind` count as the same."""
    key = kind or text
    if key not in _said:
        _said.add(key)
        say(text)


def warn_once(text: str) -> None:
    say_once(f"warning: {text}")


def forget() -> None:
    """Forget what has been said once, so that a new run in this process says it again."""
    _said.clear()
