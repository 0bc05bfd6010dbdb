"""Defines what the readers of all file formats share: a row with its place, the limits on a row, and their error."""

from collections.abc import Callable, Iterator

from plumbing.chat.messages import Json

DataRow = dict[str, Json]  # from a column's name to its value
PlacedRows = Iterator[tuple[str, Json]]  # each row after its place in the source, such as "line 3"
IsKnownColumn = Callable[[str], bool]  # whether a name is that of a column that we read

MAX_ROW_LENGTH = 4_000_000  # characters, which is about a million tokens
MAX_DEPTH = 100  # an Open-Assistant tree takes two levels a turn
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_LENGTH:,} characters; split or remove it"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_DEPTH} levels; flatten or remove it"


class FormatError(Exception):
    """A source cannot be read at this place, or at all if `where` is empty. The caller adds the source's name."""

    def __init__(self, problem: str, where: str = "") -> None:
        super().__init__(problem)
        self.where = where
