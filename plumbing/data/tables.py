"""Reads CSV and TSV: it finds the header and the separator, and keeps every cell as text."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from plumbing.data.rows import MAX_ROW_LENGTH, TOO_LARGE, FormatError, IsKnownColumn, PlacedRows


class Header(NamedTuple):
    lines_above: int
    separator: str


def _split_widest(line: str, extension: str) -> tuple[str, list[str]]:
    """Return the separator that cuts this line into the most cells, and those of the cells that are not blank."""
    separators = ",\t;|" if extension == ".csv" else "\t,;|"  # the first wins a tie
    cells = {separator: next(csv.reader([line.rstrip("\r\n")], delimiter=separator)) for separator in separators}
    separator = max(cells, key=lambda candidate: len(cells[candidate]))
    if line.startswith("sep="):  # Excel's note of the separator
        return separator, []
    return separator, [cell for cell in cells[separator] if cell.strip()]


def _is_only_a_title(widths_above: list[int], width: int, known_names: int) -> bool:
    """Return whether the lines above a header could be its title: they are narrower than it, or are set apart."""
    widest = max(widths_above, default=0)
    if widest < (width if known_names >= 2 else min(width, 2)):
        return True
    is_set_apart = widths_above[-1] == 0
    return is_set_apart and sum(width > 0 for width in widths_above) < 3


def _is_header_of_a_text_file(line: str, number: int, separator: str, names: list[str]) -> bool:
    """Return whether a line cannot be prose, which would have a space after each comma."""
    if number == 0 and line.strip().lower() == "prompt":
        return True
    are_bare = separator == "\t" or all(re.fullmatch(r"\w[\w ]*", name) for name in names)
    return are_bare and len(names) > 1


def find_header(head: list[str], extension: str, is_known: IsKnownColumn) -> Header | None:
    """Find the first line that names a column that we read, with only a title above it. None means not a table."""
    csv.field_size_limit(MAX_ROW_LENGTH)
    is_named_a_table = extension in (".csv", ".tsv")
    first_filled_line = None
    widths: list[int] = []
    for number, line in enumerate(head):
        separator, names = _split_widest(line, extension)
        known_names = sum(map(is_known, names))
        may_be_header = is_named_a_table or _is_header_of_a_text_file(line, number, separator, names)
        if known_names and may_be_header and _is_only_a_title(widths, len(names), known_names):
            return Header(number, separator)
        if names and first_filled_line is None:
            first_filled_line = Header(number, separator)
        widths.append(len(names))
        if line.count('"') % 2:  # the lines that follow are inside a cell
            break
    starts_with_tabs = bool(head) and all("\t" in line.strip() for line in head[:2])
    if is_named_a_table or starts_with_tabs:
        return first_filled_line or Header(0, ",")
    return None


class _RowLines:
    """Feeds lines to the CSV reader, and keeps those of the current row, to place and to bound that row."""

    def __init__(self, lines: Iterator[str], first_number: int, has_crlf: bool) -> None:
        self._lines = lines
        self._has_crlf = has_crlf
        self._number = first_number  # of the current row's first line
        self._length = 0
        self.current: list[str] = []

    @property
    def where(self) -> str:
        return f"line {self._number}"

    def start_next_row(self) -> None:
        self._number += len(self.current)
        self._length = 0
        self.current = []

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.current.append(line)
            self._length += len(line)
            if self._length > MAX_ROW_LENGTH:
                raise FormatError(f"{TOO_LARGE}, or close its quote", self.where)
            yield line.replace("\r\n", "\n") if self._has_crlf else line


def _look_like_rows(lines: list[str], width: int) -> bool:
    """Return whether these lines, which were read as one row, each have the tabs of a whole row."""
    return len(lines) > 1 and width > 1 and all(line.count("\t") + 1 == width for line in lines)


def _column_names(header_cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in header_cells]
    for name in names:
        if name and names.count(name) > 1:
            raise FormatError(f"the header has {name!r} twice; rename one", where)
    return names


def read(lines: Iterator[str], header: Header) -> PlacedRows:
    """Yield each row of a table. Blank rows, and repeats of the header, are passed over."""
    separator = header.separator
    lines = itertools.islice(lines, header.lines_above, None)
    header_line = next(lines, "")
    row_lines = _RowLines(itertools.chain([header_line], lines), header.lines_above + 1, header_line.endswith("\r\n"))
    # A space after the separator is text, unless the header is typed that way too.
    is_spaced = separator in header_line and header_line.count(separator) == header_line.count(separator + " ")
    # Files with tabs are often written with no quoting at all, so a quote that is text can swallow lines.
    may_lack_quoting = separator == "\t" and '"' not in header_line
    header_cells: list[str] = []
    try:
        for cells in csv.reader(row_lines, delimiter=separator, skipinitialspace=is_spaced, strict=True):
            where = row_lines.where
            width = len(header_cells)
            if not header_cells:
                header_cells = cells
                names = _column_names(cells, where)
            elif any(cell.strip() for cell in cells[width:]):
                raise FormatError(f"{len(cells)} cells under {width} names; quote text with {separator!r}", where)
            elif may_lack_quoting and '"' not in "".join(cells) and _look_like_rows(row_lines.current, width):
                joined = f"a quote here joins {len(row_lines.current)} lines"
                raise FormatError(f"{joined} that each look like a row; save it as JSONL", where)
            elif cells != header_cells and any(cell.strip() for cell in cells):
                yield where, {name: cell for name, cell in itertools.zip_longest(names, cells) if name}
            row_lines.start_next_row()
    except csv.Error as error:
        fix = "quote the cell and double the quotes inside"
        raise FormatError(f"broken quoting ({error}); {fix}", row_lines.where) from None
