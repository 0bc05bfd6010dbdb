"""Which line of a text file is a table's header, if any is."""

import contextlib
import csv
import re
from collections.abc import Callable
from dataclasses import dataclass

_TITLE_LINES = 8


@dataclass(frozen=True)
class Header:
    line: int  # from 0
    separator: str


def _rows(lines: list[str], separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with contextlib.suppress(csv.Error):
        rows.extend(row for row in csv.reader(lines, delimiter=separator) if any(cell.strip() for cell in row))
    return rows


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _fits(head: list[str], header: Header, is_named_a_table: bool, is_known: Callable[[str], bool]) -> bool:
    """A header names a column that we read, is wider than the title just above it, and as wide as the rows below."""
    cells, *below = _rows(head[header.line :], header.separator) or [[]]
    known = sum(map(is_known, cells))
    for line in reversed(head[: header.line]):
        above = _rows([line], header.separator)
        if not above:
            break
        if _filled(above[0]) >= _filled(cells) and not line.startswith("sep="):
            return False
    if is_named_a_table:
        return known > 0 and (not below or _filled(below[0]) <= len(cells) or header.line == 0 < known - 1)
    # The file may be prose, which has long phrases, a space after each comma, and lines of every width.
    are_names = all(re.fullmatch(r"[\w .\-/()#:]{0,40}(?<!\.)", cell) for cell in cells)
    are_tight = len(cells) > 1 and all(re.fullmatch(r"([^\W\d]\S*( \S+){0,2})?", cell) for cell in cells)
    is_even = 2 * sum(len(row) == len(cells) for row in below) > len(below)
    is_one_column = header.separator == "\t" and [cell.strip().lower() for cell in cells] == ["prompt"]
    return are_names and is_even and (known > 1 or (header.line == 0 and (are_tight or is_one_column)))


def find(head: list[str], extension: str, is_known: Callable[[str], bool]) -> Header | None:
    """The first line that fits. A .csv or .tsv file in which none does starts with its header."""
    is_table, separators = extension in (".csv", ".tsv"), "\t,;|" if extension == ".tsv" else ",\t;|"
    choices = []
    for number in [number for number, line in enumerate(head) if line.strip(" \r\n" + separators)][: _TITLE_LINES + 1]:
        widths = {each: len((_rows(head[number : number + 1], each) or [[]])[0]) for each in separators}
        splitting = sorted((each for each in separators if widths[each] > 1), key=lambda each: -widths[each])
        choices += [Header(number, each) for each in splitting or (separators[0] if is_table else "\t")]
        if head[number].count('"') % 2:  # the lines that follow are inside a cell
            break
    fitting = (header for header in choices if _fits(head, header, is_table, is_known))
    return next(fitting, (choices[0] if choices else Header(0, ",")) if is_table else None)
