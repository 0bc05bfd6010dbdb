"""Bytes to rows. The format is judged by the content, so a wrong extension does no harm."""

import codecs
import csv
import functools
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Collection, Iterator
from typing import Any

from plumbing.console import UserError, warn

Rows = Iterator[tuple[str, Any]]  # each row with its place, such as "train.jsonl, line 3"

_MAX_ROW = 4_000_000  # characters: about a million tokens
_MAX_DEPTH = 100  # an Open-Assistant tree takes two levels a turn
_MAX_EXPANSION = 250  # real data expands 3 to 20 times
_ALWAYS_EXPANDS_TO = 16_000_000  # bytes: a small file may be as repetitive as it likes
_TOO_LARGE = f"the row is longer than the limit of {_MAX_ROW:,} characters; split or remove it"
_TOO_DEEP = f"the row nests deeper than the limit of {_MAX_DEPTH} levels; flatten or remove it"


@functools.lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """`Up Ranking Answer`, `upRankingAnswer` and `up_ranking_answer` are one column."""
    return re.sub(r"[\W_]", "", column.lower())


def read_rows(source: str, known: Collection[str], default_split: str = "train") -> Rows:
    """The rows of a file, a saved folder or a hub data set. `known` plain names tell a header from a title."""
    looks_like_file = re.search(r"\.(jsonl?|ndjson|csv|tsv|txt|gz|parquet)$", source, re.IGNORECASE)
    if looks_like_file and not os.path.exists(source):
        raise UserError(f"{source}: no such file; check the path")
    rows = _file_rows(source, known) if os.path.isfile(source) else _dataset_rows(source, default_split)
    where = None
    try:
        for where, row in rows:
            if not isinstance(row, dict):
                raise UserError(f"{where}: a row must be an object with named fields, not {str(row)[:40]!r}")
            if _size(row, where) > _MAX_ROW:
                raise UserError(f"{where}: {_TOO_LARGE}")
            yield where, row
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"{source}: cannot be read ({error}); check the file, or save it again") from None
    except ImportError as error:
        raise UserError(f"{source}: reading it needs {error.name}; run `pip install datasets pyarrow`") from None
    if where is None:
        raise UserError(f"{source}: is empty; it needs at least one row")


def _size(value: Any, where: str, depth: int = 0) -> int:
    if depth > _MAX_DEPTH:
        raise UserError(f"{where}: {_TOO_DEEP}")
    if isinstance(value, dict | list):
        return sum(_size(item, where, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _check_expansion(path: str, expanded: int, stored: int) -> None:
    if expanded > max(_ALWAYS_EXPANDS_TO, _MAX_EXPANSION * stored):
        raise UserError(f"{path}: expands past the limit of {_MAX_EXPANSION} times its size; store it uncompressed")


def _file_rows(path: str, known: Collection[str]) -> Rows:
    with open(path, "rb") as raw:
        stream: Any = raw
        if raw.peek().startswith(b"\x1f\x8b"):
            # A pass that only decompresses takes a moment, and finds bombs and cut-off downloads before any work.
            stream = gzip.GzipFile(fileobj=raw)
            while stream.read(1 << 20):
                _check_expansion(path, stream.tell(), raw.tell())
            stream.seek(0)
        start = stream.read(64)
        stream.seek(0)
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{path}: is a Git LFS pointer, not the data; run `git lfs pull`")
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9")):
            raise UserError(f"{path}: is a spreadsheet or an archive; unpack it, or save it as CSV or JSONL")
        if start.startswith(b"PAR1"):
            yield from _parquet_rows(path, stream)
        else:
            yield from _text_rows(path, _lines(path, stream, start), known)


def _lines(path: str, stream: Any, start: bytes) -> Iterator[str]:
    """Decoded lines with their endings. One past the row limit comes in pieces, so memory stays bounded."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start.count(0) > len(start) / 4:
        encoding = "utf-16-be" if start[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8"
    # Bytes that are not UTF-8 arrive as lone surrogates, and get a second reading as Windows-1252.
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
    seen_utf8 = seen_1252 = False
    for number, line in enumerate(iter(lambda: text.readline(_MAX_ROW + 1), ""), 1):
        if "\0" in line:
            raise UserError(f"{path}, line {number}: holds binary data; give JSONL, JSON, CSV, TSV, Parquet or text")
        if not line.isascii():
            seen_utf8 = seen_utf8 or bool(re.search("[^\0-\x7f\udc80-\udcff]", line))
            if re.search("[\udc80-\udcff]", line):
                if not seen_1252 and not seen_utf8:
                    warn(f"{path}, line {number}: not UTF-8, so the file is read as Windows-1252")
                seen_1252 = True
                line = line.encode(errors="surrogateescape").decode("cp1252")
            if seen_utf8 and seen_1252:
                raise UserError(f"{path}, line {number}: the file mixes UTF-8 with another encoding; save it as UTF-8")
        yield line.removeprefix("\ufeff")  # on any line, since files get concatenated


def _text_rows(path: str, lines: Iterator[str], known: Collection[str]) -> Rows:
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if size > 20_000:
            break
    lines = itertools.chain(head, lines)
    extension = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    if re.match(r'\s*(\[\s*)?\{\s*"', "".join(head)):
        return _json_rows(path, lines, known)

    # The header is the first line with two known columns, or else with one. A cell's inner lines cannot be it.
    csv.field_size_limit(_MAX_ROW)
    candidates = [(0, -len(head), 0, ",")]
    for number, line in enumerate(head[:30]):
        for separator in ("\t,;|" if extension == ".tsv" else ",\t;|") if line.strip() else "":
            cells = next(csv.reader([line[:20_000]], delimiter=separator))
            candidates.append(
                (min(sum(plain_name(cell) in known for cell in cells), 2), -number, len(cells), separator)
            )
        if line.count('"') % 2 and max(candidates)[0]:
            break

    matches, minus_skip, _, separator = max(candidates, key=lambda candidate: candidate[:3])
    if matches == 2 or extension in (".csv", ".tsv"):
        return _table_rows(path, itertools.islice(lines, -minus_skip, None), -minus_skip, separator)
    if extension in (".json", ".jsonl", ".ndjson"):
        return _json_rows(path, lines, known)
    return _prompt_rows(path, lines)


def _prompt_rows(path: str, lines: Iterator[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"{path}, line {number}", {"prompt": line.rstrip("\r\n")}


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
                yield where, {name: cell for name, cell in itertools.zip_longest(names, cells) if name}
            where, size = f"{path}, line {skipped + reader.line_num + 1}", 0
    except csv.Error as error:
        raise UserError(f"{where}: broken quoting ({error}); quote the cell and double the quotes inside") from None


def _json_rows(path: str, lines: Iterator[str], known: Collection[str]) -> Rows:
    """Objects one after another or in an array, however they are spread over lines, a few in memory at a time."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    buffer, position, line, count, in_array = "", 0, 1, 0, False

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
                raise UserError(f"{where}: the row is not valid JSON ({reason}); mend or remove it") from None
            if end - position > _MAX_ROW:
                raise UserError(f"{where}: {_TOO_LARGE}")
        line += buffer.count("\n", position, end)
        position = end
        if not in_array and (wrapped := _unwrap(row, known)):
            yield from ((f"{where} (item {number})", item) for number, item in enumerate(wrapped, 1))
        elif row is not None and row != {}:
            count += 1
            yield where, row
    if in_array:
        raise UserError(f"{path}, line {line}: the array never closes, so the file may be cut off; fetch it again")


def _unwrap(row: Any, known: Collection[str]) -> list | None:
    """The rows inside an export such as {"version": 1, "data": [...]}."""
    if not isinstance(row, dict) or any(plain_name(name) in known for name in row):
        return None
    lists = [value for value in row.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    return lists[0] if len(lists) == 1 and any(plain_name(name) in known for name in lists[0][0]) else None


def _parquet_rows(path: str, stream: Any) -> Rows:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream)
        expanded = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        _check_expansion(path, expanded, os.path.getsize(path))
        rows = (row for batch in file.iter_batches(batch_size=16) for row in batch.to_pylist())
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: is not readable Parquet ({error}); fetch it again") from None


def _dataset_rows(source: str, default_split: str) -> Rows:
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
    yield from ((f"{source}, row {number}", row) for number, row in enumerate(data, 1))
