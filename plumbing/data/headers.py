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
    """A header names a column that we read, has only a title above it, and is as wide as the rows below."""
    cells, *below = _rows(head[header.line :], header.separator) or [[]]
    known, width = sum(map(is_known, cells)), _filled(cells)
    above = _rows([line for line in head[: header.line] if not line.startswith("sep=")], header.separator)
    is_set_apart = len(above) <= 2 and not _rows(head[header.line - 1 : header.line], header.separator)
    widest_title = width - 1 if known > 1 else min(1, width - 1)
    if not (is_set_apart or known == width > 1 or all(_filled(row) <= widest_title for row in above)):
        return False
    has_tabs = header.separator == "\t" and len(cells) > 1  # prose has none
    if is_named_a_table or (has_tabs and known):
        return known > 0 and (not below or _filled(below[0]) <= len(cells) or header.line == 0 < known - 1)
    # The file may be prose, which has long phrases, a space after each comma, and lines of every width.
    name = r"\S.{0,40}(?<![.!])|" if known > 1 else r"[^\W\d]\w*( \w+){0,2}|" if known or has_tabs else r"[a-z_]\w*"
    are_names = all(re.fullmatch(name, cell) for cell in cells)
    is_even = 2 * sum(len(row) == len(cells) for row in below) > len(below)
    is_first_of_several = header.line == 0 and (len(cells) > 1 or cells[0].lower() == "prompt")
    return are_names and is_even and (known > 1 or is_first_of_several)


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
