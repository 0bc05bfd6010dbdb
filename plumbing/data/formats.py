"""A source's rows, as they are: from JSON, a table, lines of text, Parquet or a data set."""

import contextlib
import csv
import functools
import gzip
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import chardet

from plumbing.chat.messages import is_message
from plumbing.console import UserError, say

Rows = Iterator[tuple[str, Any]]  # each row after its place in the source, such as "line 3"

OWN_TASKS, TASK = "--tasks ", "task_number"  # a source of rows that have only this column, and its name
_MAX_ROW = 4_000_000  # characters: about a million tokens
_MAX_DEPTH = 100  # an Open-Assistant tree takes two levels a turn
_MAX_EXPANSION = 250  # real data expands 3 to 20 times
_ALWAYS_EXPANDS_TO = 16_000_000  # bytes: a small file may be as repetitive as it likes
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS = [*_UNICODE, "cp1252", "cp1251", "gb18030"]
_TOO_LARGE = f"the row is longer than the limit of {_MAX_ROW:,} characters; split or remove it"
_TOO_DEEP = f"the row nests deeper than the limit of {_MAX_DEPTH} levels; flatten or remove it"


class _Fault(Exception):
    """Its arguments are a place in the source, or "" for all of it, and what is wrong there."""


@functools.lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """`Up Ranking Answer`, `upRankingAnswer` and `up_ranking_answer` are one column."""
    return re.sub(r"[\W_]", "", column.lower())


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except _Fault as fault:
        raise UserError(f"{', '.join(filter(None, [source, fault.args[0]]))}: {fault.args[1]}") from None
    except (OSError, EOFError, UnicodeError, json.JSONDecodeError, zlib.error) as error:
        raise UserError(f"{source}: cannot be read ({error}); check the file, or save it again") from None
    except ImportError as error:
        raise UserError(f"{source}: reading it needs {error.name}; run `pip install datasets pyarrow`") from None


def open_rows(source: str, known: Collection[str], split: str) -> tuple[Callable[[], Rows], list[str]]:
    """A function that gives the rows, as often as it is called, and the files that hold them.

    `known` are the plain names of the columns that we read, by which a header is found.
    """
    if source.startswith(OWN_TASKS):
        return lambda: ((f"task {n}", {TASK: n}) for n in range(int(source.removeprefix(OWN_TASKS)))), []
    if re.search(r"\.(jsonl?|ndjson|csv|tsv|txt|gz|parquet)$", source, re.IGNORECASE) and not os.path.exists(source):
        raise UserError(f"{source}: no such file; check the path")
    with _reading(source):
        rows, files = (_open_file(source, known), [source]) if os.path.isfile(source) else _open_dataset(source, split)

    def checked() -> Rows:
        where = None
        with _reading(source):
            for where, row in rows():
                row = {"messages": row} if isinstance(row, list) and any(map(is_message, row)) else row
                if not isinstance(row, dict):
                    raise _Fault(where, f"a row must be an object with named fields, not {str(row)[:40]!r}")
                if _size(row, where) > _MAX_ROW:
                    raise _Fault(where, _TOO_LARGE)
                yield where, row
            if where is None:
                raise _Fault("", "is empty; it needs at least one row")

    return checked, files


def _size(value: Any, where: str, depth: int = 0) -> int:
    if not isinstance(value, dict | list):
        return len(value) if isinstance(value, str) else 1
    if depth > _MAX_DEPTH:
        raise _Fault(where, _TOO_DEEP)
    return sum([_size(part, where, depth + 1) for part in (value.values() if isinstance(value, dict) else value)])


def _check_expansion(expanded: int, stored: int) -> None:
    if expanded > max(_ALWAYS_EXPANDS_TO, _MAX_EXPANSION * stored):
        raise _Fault("", f"expands past the limit of {_MAX_EXPANSION} times its size; store it uncompressed")


def _open_file(path: str, known: Collection[str]) -> Callable[[], Rows]:
    with open(path, "rb") as raw:
        opener: Any = gzip.open if raw.peek().startswith(b"\x1f\x8b") else open
        # A pass that only decompresses takes a moment, and finds bombs and cut-off downloads before any work.
        with gzip.GzipFile(fileobj=raw) as stream:
            while opener is gzip.open and stream.read(1 << 20):
                _check_expansion(stream.tell(), raw.tell())
    with opener(path, "rb") as file:
        if file.peek(4).startswith(b"PAR1"):
            return lambda: _parquet_rows(path, opener)
        data = file.read()
    how: dict[str, Any] = {"include_encodings": _ENCODINGS, "no_match_encoding": None, "compat_names": False}
    if not (encoding := chardet.detect(data, max_bytes=len(data) + 1, **how)["encoding"]):
        raise _Fault("", "is not text; unpack an archive, and save a spreadsheet as CSV or JSONL in UTF-8")

    def lines() -> Iterator[str]:
        """With their endings. One past the row limit comes in pieces."""
        with opener(path, "rt", encoding=encoding, newline="") as text:
            for line in iter(lambda: text.readline(_MAX_ROW + 1), ""):
                yield line.removeprefix("\ufeff")  # on any line, since files get concatenated

    head = [line[:20_000] for line in itertools.islice(lines(), 200)]
    start, extension = "".join(head), os.path.splitext(path.lower().removesuffix(".gz"))[1]
    if start.startswith("version https://git-lfs"):
        raise _Fault("", "is a Git LFS pointer, not the data; run `git lfs pull`")
    is_json = re.match(r'\s*(\[\s*){0,2}\{\s*"', start)
    header = None if is_json else _header(head[:10], extension, known)
    if is_json or (not header and extension in (".json", ".jsonl", ".ndjson")):
        if encoding not in _UNICODE:
            raise _Fault("", f"is JSON, which must be Unicode, and looks like {encoding}; save it as UTF-8")
        return lambda: _json_rows(lines(), known, may_wrap=extension not in (".jsonl", ".ndjson"))
    if encoding not in _UNICODE:
        say(f"{path}: is read as {encoding}")
    if header:
        return lambda: _table_rows(itertools.islice(lines(), header[0], None), *header)
    return lambda: ((f"line {n}", {"prompt": x.rstrip("\r\n")}) for n, x in enumerate(lines(), 1) if x.strip())


def _header(head: list[str], extension: str, known: Collection[str]) -> tuple[int, str] | None:
    """Its line and separator. It is the first to name a column that we read, with only a title above it."""
    csv.field_size_limit(_MAX_ROW)
    is_table, first, widths = extension in (".csv", ".tsv"), None, [0]
    for number, line in enumerate(head):
        splits = {
            x: next(csv.reader([line.rstrip("\r\n")], delimiter=x)) for x in (",\t;|", "\t,;|")[extension != ".csv"]
        }
        separator = max(splits, key=lambda each: len(splits[each]))
        names = [] if line.startswith("sep=") else [cell for cell in splits[separator] if cell.strip()]
        ours = [name for name in map(plain_name, names) if name in known]
        # A title is narrower than its table, or set apart. Any other file may be prose, with a space after each comma.
        has_title = max(widths) < min(len(names), 2 if len(ours) < 2 else len(names)) or (
            not widths[-1] and sum(map(bool, widths)) < 3
        )
        is_bare = separator == "\t" or all(re.fullmatch(r"\w[\w ]*", name) for name in names)
        if (
            ours
            and has_title
            and (is_table or (is_bare and len(names) > 1) or (line.strip().lower(), number) == ("prompt", 0))
        ):
            return number, separator
        first, widths = first or (names and (number, separator)), [*widths, len(names)]
        if line.count('"') % 2:  # the lines that follow are inside a cell
            break
    return (first or (0, ",")) if is_table or (head and all("\t" in line.strip() for line in head[:2])) else None


def _look_like_rows(lines: list[str], width: int) -> bool:
    """Files with tabs are often written with no quoting at all, so a quote that is text can swallow lines."""
    return len(lines) > 1 < width and all(line.count("\t") + 1 == width for line in lines)


def _table_rows(lines: Iterator[str], skipped: int, separator: str) -> Rows:
    first = next(lines, "")
    where, held, size = f"line {skipped + 1}", list[str](), 0

    def bounded_lines() -> Iterator[str]:
        nonlocal size
        for line in itertools.chain([first], lines):
            held.append(line)
            if (size := size + len(line)) > _MAX_ROW:
                raise _Fault(where, f"{_TOO_LARGE}, or close its quote")
            yield line.replace("\r\n", "\n") if first.endswith("\r\n") else line

    # A space after the separator is text, unless the header is typed that way too.
    spaced = separator in first and first.count(separator) == first.count(separator + " ")
    reader = csv.reader(bounded_lines(), delimiter=separator, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            if not header:
                header, names = cells, [name.strip() for name in cells]
                if repeated := [name for name in names if name and names.count(name) > 1]:
                    raise _Fault(where, f"the header has {repeated[0]!r} twice; rename one")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise _Fault(where, f"{len(cells)} cells under {len(header)} names; quote text with {separator!r}")
            elif separator == "\t" and '"' not in first + "".join(cells) and _look_like_rows(held, len(header)):
                raise _Fault(where, f"a quote here joins {len(held)} lines that each look like a row; save it as JSONL")
            elif cells != header and any(cell.strip() for cell in cells):
                yield where, {name: cell for name, cell in itertools.zip_longest(names, cells) if name}
            where, held, size = f"line {skipped + reader.line_num + 1}", [], 0
    except csv.Error as error:
        raise _Fault(where, f"broken quoting ({error}); quote the cell and double the quotes inside") from None


def _json_values(lines: Iterator[str]) -> Iterator[tuple[str, Any, bool]]:
    """Each value that stands alone or in an outermost array, and whether in one. A few are in memory at a time."""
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
        where = f"line {line}" + f" (item {count + 1})" * in_array
        if buffer[position] == "[]"[in_array]:
            in_array, count, end = not in_array, 0, position + 1
        elif (end := gap.match(buffer, position).end()) == position:  # type: ignore[union-attr]
            try:
                value, end = decoder.raw_decode(buffer, position)
            except RecursionError:
                raise _Fault(where, _TOO_DEEP) from None
            except ValueError as error:
                reason = getattr(error, "msg", "a number is too long")
                cut_off = reason.startswith("Unterminated") or getattr(error, "pos", 0) > len(buffer) - 10
                if cut_off and len(buffer) - position > _MAX_ROW:
                    raise _Fault(where, _TOO_LARGE) from None
                if cut_off and read_more():
                    continue
                raise _Fault(where, f"the row is not valid JSON ({reason}); fix or remove it") from None
            if end - position > _MAX_ROW:
                raise _Fault(where, _TOO_LARGE)
            if value not in (None, {}):
                yield where, value, in_array and count > 0
                count += 1
        line, position = line + buffer.count("\n", position, end), end
    if in_array:
        raise _Fault(f"line {line}", "the array never closes, so the file may be cut off; fetch it again")


def _json_rows(lines: Iterator[str], known: Collection[str], may_wrap: bool) -> Rows:
    """An array of messages is one row. A file that is one object, as {"data": [...]}, may wrap its rows."""
    values = _json_values(lines)
    opening = list(itertools.islice(values, 2))
    if may_wrap and len(opening) == 1 and isinstance(outer := opening[0][1], dict) and "item" not in opening[0][0]:
        lists = [value for value in outer.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        inner, own = (set(map(plain_name, each)) for each in (lists[0][0] if len(lists) == 1 else (), outer))
        if "role" not in inner and not inner.isdisjoint(known) and (own - {"label", "history"}).isdisjoint(known):
            yield from ((f"item {number}", row) for number, row in enumerate(lists[0], 1))
            return
    chat: list[Any] = []
    for where, value, follows in itertools.chain(opening, values, [("", None, False)]):
        if chat and follows:
            chat[1].append(value)
            continue
        yield from [(chat[0], chat[1])] if chat else []
        names = value.keys() - {"role", "text"} if isinstance(value, dict) else ()
        is_turn = is_message(value) and not any(plain_name(name) in known for name in names)
        chat = [where, [value]] if is_turn and "item" in where else []
        yield from [(where, value)] if where and not chat else []


def _as_json_has_it(value: Any, kind: Any) -> Any:
    """Arrow gives each object the fields of all the others in its column, as nulls; or it holds the object as text."""
    if isinstance(value, dict) and hasattr(kind, "names"):
        return {x.name: _as_json_has_it(value[x.name], x.type) for x in kind if value[x.name] is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_json_has_it(part, kind.value_type) for part in value]
    return json.loads(value) if value and getattr(kind, "extension_name", "") == "arrow.json" else value


def _arrow_rows(batches: Iterator[Any]) -> Rows:
    rows = ((row, batch.schema) for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
    for number, (row, schema) in enumerate(rows, 1):
        yield f"row {number}", {column.name: _as_json_has_it(row[column.name], column.type) for column in schema}


def _parquet_rows(path: str, opener: Any) -> Rows:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(opener(path, "rb"))
        expanded = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        _check_expansion(expanded, os.path.getsize(path))
        yield from _arrow_rows(file.iter_batches(batch_size=16))
    except pyarrow.ArrowException as error:
        raise _Fault("", f"is not readable Parquet ({error}); fetch it again") from None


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
        raise _Fault("", f"not a file, nor a data set that loads as NAME:CONFIG:SPLIT ({reason})") from None
    if isinstance(data, dict):
        if split not in data:
            raise _Fault("", f"has no split {split!r}; write {name}::SPLIT with one of {', '.join(data)}")
        data = data[split]
    files = [each["filename"] for each in data.cache_files]
    return lambda: _arrow_rows(data.with_format("arrow").iter(16)), files
