"""Bytes to rows. The format is judged by the content, so a wrong extension does no harm."""

import contextlib
import csv
import functools
import gzip
import itertools
import json
import math
import operator
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import charset_normalizer

from plumbing.chat.messages import is_message, walk
from plumbing.console import UserError, say, warn, warn_once
from plumbing.data import headers, unused_fields

Rows = Iterator[tuple[str, Any]]  # each row with its place, such as "train.jsonl, line 3"

_MAX_ROW = 4_000_000  # characters: about a million tokens
_MAX_DEPTH = 100  # an Open-Assistant tree takes two levels a turn
_MAX_EXPANSION = 250  # real data expands 3 to 20 times
_ALWAYS_EXPANDS_TO = 16_000_000  # bytes: a small file may be as repetitive as it likes
# UTF-16 and UTF-32 need their byte-order mark: without it, short UTF-8 files pass for them.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
_TOO_LARGE = f"the row is longer than the limit of {_MAX_ROW:,} characters; split or remove it"
_TOO_DEEP = f"the row nests deeper than the limit of {_MAX_DEPTH} levels; flatten or remove it"


@functools.lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """`Up Ranking Answer`, `upRankingAnswer` and `up_ranking_answer` are one column."""
    return re.sub(r"[\W_]", "", column.lower())


def open_rows(
    source: str, known: Collection[str], default_split: str, encoding_of: Callable = operator.call
) -> tuple[Callable[[], Rows], list[str]]:
    """A function that gives the rows, as often as it is called, and the files that hold them.

    `encoding_of` is given the function that finds a text file's encoding, which reads all of it.
    """
    if re.search(r"\.(jsonl?|ndjson|csv|tsv|txt|gz|parquet)$", source, re.IGNORECASE) and not os.path.exists(source):
        raise UserError(f"{source}: no such file; check the path")
    with _reading(source):
        if os.path.isfile(source):
            rows, stored_in = _open_file(source, known, encoding_of), [source]
        else:
            rows, stored_in = _open_dataset(source, default_split)

    def checked() -> Rows:
        where = None
        with _reading(source):
            for where, row in rows():
                row = {"messages": row} if isinstance(row, list) and any(map(is_message, row)) else row
                if not isinstance(row, dict):
                    raise UserError(f"{where}: a row must be an object with named fields, not {str(row)[:40]!r}")
                if size(row, where) > _MAX_ROW:
                    raise UserError(f"{where}: {_TOO_LARGE}")
                yield where, row
        if where is None:
            raise UserError(f"{source}: is empty; it needs at least one row")

    return checked, stored_in


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"{source}: cannot be read ({error}); check the file, or save it again") from None
    except ImportError as error:
        raise UserError(f"{source}: reading it needs {error.name}; run `pip install datasets pyarrow`") from None


def size(value: Any, where: str, depth: int = 0) -> int:
    """In characters."""
    total = 0
    for path, part in walk(value):
        if isinstance(part, str):
            total += len(part)
        elif depth + len(path) > _MAX_DEPTH:
            raise UserError(f"{where}: {_TOO_DEEP}")
        elif not isinstance(part, dict | list):
            total += 1
    return total


def _check_expansion(path: str, expanded: int, stored: int) -> None:
    if expanded > max(_ALWAYS_EXPANDS_TO, _MAX_EXPANSION * stored):
        raise UserError(f"{path}: expands past the limit of {_MAX_EXPANSION} times its size; store it uncompressed")


def _open_file(path: str, known: Collection[str], encoding_of: Callable) -> Callable[[], Rows]:
    with open(path, "rb") as raw:
        opener: Any = gzip.open if raw.peek().startswith(b"\x1f\x8b") else open
        if opener is gzip.open:
            # A pass that only decompresses takes a moment, and finds bombs and cut-off downloads before any work.
            stream = gzip.GzipFile(fileobj=raw)
            while stream.read(1 << 20):
                _check_expansion(path, stream.tell(), raw.tell())
    with opener(path, "rb") as stream:
        start = stream.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{path}: is a Git LFS pointer, not the data; run `git lfs pull`")
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9")):
            raise UserError(f"{path}: is a spreadsheet or an archive; unpack it, or save it as CSV or JSONL")
        if start.startswith(b"PAR1"):
            return lambda: _parquet_rows(path, opener)
    encoding = encoding_of(functools.partial(_encoding, path, opener))
    if encoding == "cp1252":
        warn(f"{path}: is read as Windows-1252; if its text then looks wrong, save it as UTF-8")
    lines = functools.partial(_lines, path, opener, encoding)
    read = _choose_reader(path, lines(), known)
    return lambda: read(lines())


def _encoding(path: str, opener: Any) -> str:
    options: dict[str, Any] = {"cp_isolation": _ENCODINGS, "threshold": math.inf, "preemptive_behaviour": False}
    with opener(path, "rb") as stream:
        match = charset_normalizer.from_bytes(stream.read(), **options).best()
    if match is None:
        raise UserError(f"{path}: is not text in UTF-8, UTF-16, UTF-32 or Windows-1252; save it as UTF-8")
    return match.encoding


def _lines(path: str, opener: Any, encoding: str) -> Iterator[str]:
    """With their endings. One past the row limit comes in pieces."""
    with opener(path, "rt", encoding=encoding, newline="") as text:
        for number, line in enumerate(iter(lambda: text.readline(_MAX_ROW + 1), ""), 1):
            if "\0" in line:
                raise UserError(f"{path}, line {number}: holds binary data, or UTF-16 with no mark; save it as UTF-8")
            yield line.removeprefix("\ufeff")  # on any line, since files get concatenated


def _choose_reader(path: str, lines: Iterator[str], known: Collection[str]) -> Callable[[Iterator[str]], Rows]:
    head = [line[:20_000] for line in itertools.islice(lines, 200)]
    extension = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    is_json = re.match(r'\s*(\[\s*){0,2}\{\s*"', "".join(head))
    csv.field_size_limit(_MAX_ROW)
    if not is_json and (header := headers.find(head, extension, lambda cell: plain_name(cell) in known)):
        if any(line.strip() for line in head[: header.line]):
            say(f"{path}: the header is line {header.line + 1}, and what is above it is taken for a title")
        return lambda lines: _table_rows(
            path, itertools.islice(lines, header.line, None), header.line, header.separator
        )
    if is_json or extension in (".json", ".jsonl", ".ndjson"):
        return lambda lines: _json_rows(path, lines, known)
    if head and sum(plain_name(cell) in known for cell in head[0].split(",")) == head[0].count(",") + 1 > 1:
        warn(f"{path}: line 1 is read as a prompt; if it is a header, name the file .csv")
    return functools.partial(_prompt_rows, path)


def _prompt_rows(path: str, lines: Iterator[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"{path}, line {number}", {"prompt": line.rstrip("\r\n")}


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Would each line be a whole row, were the quotes plain text? Prose has a space after its commas, and no tabs."""
    rows = [line.split(separator) for line in separator.join(cells).split("\n")]
    plain = '[^"]*' if separator == "\t" else r'[^\s"][^"]*'
    is_plain = all(re.fullmatch(plain, cell) for row in rows for cell in row)
    return len(cells) > 1 and is_plain and all(len(row) == len(cells) for row in rows)


def _table_rows(path: str, lines: Iterator[str], skipped: int, separator: str) -> Rows:
    first = next(lines, "")
    where, size = f"{path}, line {skipped + 1}", 0

    def bounded_lines() -> Iterator[str]:
        nonlocal size
        for line in itertools.chain([first], lines):
            size += len(line)
            if size > _MAX_ROW:
                raise UserError(f"{where}: {_TOO_LARGE}, or close its quote")
            yield line.replace("\r\n", "\n") if first.endswith("\r\n") else line

    # A space after the separator is text, unless the header is typed that way too.
    spaced = separator in first and first.count(separator) == first.count(separator + " ")
    reader = csv.reader(bounded_lines(), delimiter=separator, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    last_line = 0
    try:
        for cells in reader:
            if not header:
                header = cells
                names = [name.strip() for name in header]
                if repeated := [name for name in names if name and names.count(name) > 1]:
                    raise UserError(f"{where}: the header has {repeated[0]!r} twice; rename one")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(f"{where}: {len(cells)} cells under {len(header)} names; quote text with {separator!r}")
            elif cells != header and any(cell.strip() for cell in cells):
                if reader.line_num > last_line + 1 and '"' not in first and _swallows_rows(cells, separator):
                    doubt = f"{where}: a quote here joins {reader.line_num - last_line} lines that each look like a row"
                    if separator == "\t":  # such files are often written with no quoting at all
                        raise UserError(f"{doubt}; quote that cell, doubling its quotes, or save the table as JSONL")
                    warn_once(f"{doubt}; they are read as one")
                yield where, {name: cell for name, cell in itertools.zip_longest(names, cells) if name}
            where, size, last_line = f"{path}, line {skipped + reader.line_num + 1}", 0, reader.line_num
    except csv.Error as error:
        raise UserError(f"{where}: broken quoting ({error}); quote the cell and double the quotes inside") from None


def _json_rows(path: str, lines: Iterator[str], known: Collection[str]) -> Rows:
    """Objects one after another or in an array, however they are spread over lines, a few in memory at a time."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    buffer, position, line, count, in_array = "", 0, 1, 0, False
    chat: list[dict] = []  # an array of messages is one conversation
    chat_where = ""

    def read_more() -> bool:
        nonlocal buffer, position
        pieces, wanted = [buffer[position:]], max(len(buffer) - position, 1 << 16)  # doubling keeps retries linear
        while wanted > 0 and (piece := next(lines, None)) is not None:
            pieces.append(piece)
            wanted -= len(piece)
        buffer, position = "".join(pieces), 0
        return len(pieces) > 1

    while position < len(buffer) or read_more():
        where, row = f"{path}, line {line}" + f" (item {count + 1})" * in_array, None
        if buffer[position] == "[]"[in_array]:
            in_array, end = not in_array, position + 1
        elif (space := gap.match(buffer, position)) and space.end() > position:
            end = space.end()
        else:
            try:
                row, end = decoder.raw_decode(buffer, position)
            except RecursionError:
                raise UserError(f"{where}: {_TOO_DEEP}") from None
            except ValueError as error:
                reason = getattr(error, "msg", "a number is too long")
                cut_off = reason.startswith("Unterminated") or getattr(error, "pos", 0) > len(buffer) - 10
                if cut_off and len(buffer) - position > _MAX_ROW:
                    raise UserError(f"{where}: {_TOO_LARGE}") from None
                if cut_off and read_more():
                    continue
                raise UserError(f"{where}: the row is not valid JSON ({reason}); fix or remove it") from None
            if end - position > _MAX_ROW:
                raise UserError(f"{where}: {_TOO_LARGE}")
        line += buffer.count("\n", position, end)
        position = end
        if in_array and row is not None and (chat or _is_only_a_message(row, known)):
            chat_where = chat_where if chat else f"{path}, line {line}"
            chat.append(row)
        elif chat and not in_array:
            yield chat_where, chat
            chat = []
        elif not in_array and row and (wrapped := _unwrap(row, known)):
            if beside := [name for name, x in row.items() if x is not wrapped and not unused_fields.is_quiet(name, x)]:
                warn_once(f"{path}: the rows are those inside it, and {beside} beside them are not used")
            yield from ((f"{where} (item {number})", item) for number, item in enumerate(wrapped, 1))
        elif row is not None and row != {}:
            count += 1
            yield where, row
    if in_array:
        raise UserError(f"{path}, line {line}: the array never closes, so the file may be cut off; fetch it again")


def _is_only_a_message(row: Any, known: Collection[str]) -> bool:
    return is_message(row) and not any(plain_name(name) in known for name in row.keys() - {"role", "text"})


def _unwrap(row: Any, known: Collection[str]) -> list | None:
    """The rows inside an export such as {"version": 1, "data": [...]}."""
    if not isinstance(row, dict) or any(plain_name(name) in known for name in row.keys() - {"label", "history"}):
        return None
    lists = [value for value in row.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    names = {plain_name(name) for name in lists[0][0]} if len(lists) == 1 else set()
    return lists[0] if "role" not in names and not names.isdisjoint(known) else None


def _unpadded(row: dict) -> dict:
    """Arrow gives every tool call the arguments of all the others, as nulls."""
    turns = [turn for cell in row.values() if isinstance(cell, list) for turn in cell if isinstance(turn, dict)]
    for call in (call for turn in turns if isinstance(turn.get("tool_calls"), list) for call in turn["tool_calls"]):
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), dict):
            function["arguments"] = {name: x for name, x in function["arguments"].items() if x is not None}
    return row


def _parquet_rows(path: str, opener: Any) -> Rows:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(opener(path, "rb"))
        expanded = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        _check_expansion(path, expanded, os.path.getsize(path))
        rows = (_unpadded(row) for batch in file.iter_batches(batch_size=16) for row in batch.to_pylist())
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: is not readable Parquet ({error}); fetch it again") from None


def _open_dataset(source: str, default_split: str) -> tuple[Callable[[], Rows], list[str]]:
    import datasets

    name, config, split = (source.split(":", 2) + ["", ""])[:3]
    split = split or default_split
    try:
        if any(os.path.exists(os.path.join(name, marker)) for marker in ("state.json", "dataset_dict.json")):
            data = datasets.load_from_disk(name)
        else:
            data = datasets.load_dataset(name, config or None, split=split)
    except Exception as error:  # the library and the hub have many kinds, and each is the user's to fix
        reason = " ".join(str(error).split())
        raise UserError(f"{source}: not a file, nor a data set that loads as NAME:CONFIG:SPLIT ({reason})") from None
    if isinstance(data, dict):
        if split not in data:
            raise UserError(f"{source}: has no split {split!r}; write {name}::SPLIT with one of {', '.join(data)}")
        data = data[split]
    stored_in = [each["filename"] for each in getattr(data, "cache_files", [])]
    return lambda: ((f"{source}, row {number}", _unpadded(row)) for number, row in enumerate(data, 1)), stored_in
