"""Reads JSON in a stream, whether its objects stand one to a line, are pretty-printed, or are in an array."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from plumbing.chat.messages import Json, is_message
from plumbing.data.rows import MAX_ROW_LENGTH, TOO_DEEP, TOO_LARGE, FormatError, IsKnownColumn, PlacedRows

_BETWEEN_VALUES = re.compile(r"[\s,]+")
_SMALLEST_READ = 1 << 16  # characters


class _Value(NamedTuple):
    where: str
    value: Json
    position: int | None  # in its array, or None if it stands alone


class _Scanner:
    """Holds the part of the text that is being parsed, and knows the number of the line that it has reached."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._position = 0
        self.line = 1

    def _read_more(self) -> bool:
        """Drop what is parsed and read on. Return False at the end of the file."""
        pieces = [self._buffer[self._position :]]
        wanted = max(len(pieces[0]), _SMALLEST_READ)  # doubling keeps the retries on one long value linear
        for line in self._lines:
            pieces.append(line)
            wanted -= len(line)
            if wanted <= 0:
                break
        self._buffer = "".join(pieces)
        self._position = 0
        return len(pieces) > 1

    def _advance_to(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._position, end)
        self._position = end

    def peek(self) -> str:
        """Skip white space and commas. Return the next character, or an empty text at the end of the file."""
        while self._position < len(self._buffer) or self._read_more():
            gap = _BETWEEN_VALUES.match(self._buffer, self._position)
            if gap is None:
                return self._buffer[self._position]
            self._advance_to(gap.end())
        return ""

    def skip_character(self) -> None:
        self._position += 1

    def value(self, where: str) -> Json:
        """Parse the next value, reading on for as long as it seems to be cut off."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
                break
            except RecursionError:
                raise FormatError(TOO_DEEP, where) from None
            except json.JSONDecodeError as error:
                reason = error.msg
                is_cut_off = reason.startswith("Unterminated") or error.pos > len(self._buffer) - 10
            except ValueError:
                reason = "a number is too long"
                is_cut_off = False
            if is_cut_off and len(self._buffer) - self._position > MAX_ROW_LENGTH:
                raise FormatError(TOO_LARGE, where)
            if not (is_cut_off and self._read_more()):
                raise FormatError(f"the row is not valid JSON ({reason}); fix or remove it", where)
        if end - self._position > MAX_ROW_LENGTH:
            raise FormatError(TOO_LARGE, where)
        self._advance_to(end)
        return value


def _values(lines: Iterator[str]) -> Iterator[_Value]:
    """Yield each value that stands alone or is an item of an outermost array, except nulls and empty objects."""
    scanner = _Scanner(lines)
    index = None  # of the next item, while an array is open
    while character := scanner.peek():
        if index is None and character == "[":
            scanner.skip_character()
            index = 0
        elif index is not None and character == "]":
            scanner.skip_character()
            index = None
        else:
            where = f"line {scanner.line}" if index is None else f"line {scanner.line} (item {index + 1})"
            value = scanner.value(where)
            if value not in (None, {}):
                yield _Value(where, value, index)
                if index is not None:
                    index += 1
    if index is not None:
        raise FormatError("the array never closes, so the file may be cut off; fetch it again", f"line {scanner.line}")


def _wrapped_rows(outer: Json, is_known: IsKnownColumn) -> list | None:
    """Return the rows in an object such as {"data": [...]}, or None if the object is a row itself."""
    if not isinstance(outer, dict):
        return None
    lists = [value for value in outer.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) != 1:
        return None
    first_row = lists[0][0]
    holds_rows = any(map(is_known, first_row)) and not any(name.lower() == "role" for name in first_row)
    is_a_row = any(is_known(name) for name in outer if name.lower() not in ("label", "history"))
    return lists[0] if holds_rows and not is_a_row else None


def _starts_a_chat(item: _Value, is_known: IsKnownColumn) -> bool:
    """Return whether an item of an array is a message and nothing more, so that the array is one conversation."""
    if item.position is None or not is_message(item.value):
        return False
    return not any(is_known(name) for name in item.value if name not in ("role", "text"))


def read(lines: Iterator[str], is_known: IsKnownColumn, may_wrap: bool) -> PlacedRows:
    """Yield each row. An array of messages is one row. With `may_wrap`, a file's only object may hold its rows."""
    values = _values(lines)
    first_two = list(itertools.islice(values, 2))
    is_one_object = len(first_two) == 1 and first_two[0].position is None
    if may_wrap and is_one_object and (rows := _wrapped_rows(first_two[0].value, is_known)):
        for number, row in enumerate(rows, 1):
            yield f"item {number}", row
        return

    chat: list[_Value] = []
    for item in itertools.chain(first_two, values):
        if chat and item.position:  # it is a later item of the same array
            chat.append(item)
            continue
        if chat:
            yield chat[0].where, [message.value for message in chat]
            chat = []
        if _starts_a_chat(item, is_known):
            chat = [item]
        else:
            yield item.where, item.value
    if chat:
        yield chat[0].where, [message.value for message in chat]
