"""What a row holds that its reading did not use, or may have misread. Each finding is counted, and said once."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

from plumbing import messages

# By its last word, a field that describes a row and is no part of it.
_QUIET = re.compile(
    r"(?:^|_)(?:u?u?ids?|guid|key|idx|index|number|no|hash|sources?|origin|dataset|split|subset|categor(?:y|ies)|"
    r"topic|domain|tags?|lang|language|licen[sc]e|url|date|time|timestamp|at|version|state|model|author|"
    r"meta|metadata|signature|unnamed_\d+|level_\d+|parallel_tool_calls|cache_control)$"
)
_IN_ANSWER = ", an answer"


@functools.lru_cache(maxsize=1024)
def _is_quiet(name: str) -> bool:
    return bool(_QUIET.search(re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()))


def _unknown_fields(value: Any, path: str) -> Iterator[str]:
    """Within messages, at any depth."""
    for item in value if isinstance(value, list) else [value]:
        for name, inner in item.items() if isinstance(item, dict) else ():
            if name not in messages.FIELDS or (name == "weight" and inner not in (0, 1, "0", "1")):
                if not messages.is_blank(inner) and not _is_quiet(str(name)):
                    yield f"{path}.{name}"
            elif isinstance(inner, list | dict) and name not in messages.OPAQUE and item.get("role") != "tool":
                yield from _unknown_fields(inner, f"{path}.{name}")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from () if name in ("role", "from", "type") or _is_quiet(str(name)) else _strings(inner)
    elif not messages.is_blank(value):
        yield str(value).strip()


def _repeats(value: Any, read: list[str]) -> bool:
    """Is all of it among the texts that were read? A short word could be inside one by chance."""
    parts = _strings(messages.parsed(value))
    return all(any(part == text or (len(part) > 20 and part in text) for text in read) for part in parts)


def unused(row: dict[str, Any], used: Collection[str], sides: list[Any]) -> Iterator[str]:
    """The columns that are not `used`, unless they only repeat one that is, or what was read into `sides`."""
    for name, value in row.items():
        if name in used or _is_quiet(name) or messages.is_blank(value):
            continue
        if not _repeats(value, list(_strings([sides, [row[each] for each in used]]))):
            yield f"have the column {name!r}, which is not used; --columns 'NAME={name}' or --map would use it"


def doubts(cells: dict[str, Any], sides: list[Any]) -> Iterator[str]:
    """About the `cells` that a layout read into `sides`: a prompt and its answers."""
    for name, value in cells.items():
        inside = messages.parsed(value)
        if not isinstance(inside, list | dict):
            continue
        holders = [] if inside is value else [any(value.strip() in x for x in _strings(side)) for side in sides]
        if any(holders):
            kind, where = "a list" if isinstance(inside, list) else "a JSON object", "" if holders[0] else _IN_ANSWER
            yield f"hold {kind} in {name!r}{where}, which is read as text; a dotted --columns or --map can open it"
        else:
            for path in dict.fromkeys(_unknown_fields(inside, name)):
                yield f"have the field {path!r}, which is not used; --map would use it"
    prompt, *answers = [side if isinstance(side, str) else side[-1]["content"] if side else "" for side in sides]
    if answers and " " in prompt.strip() and all(answer.lstrip().startswith(prompt.strip()) for answer in answers):
        yield "have answers that begin by repeating the prompt, so it comes twice; --map can take it off"


def is_worth_saying(finding: str, count: int, rows: int) -> bool:
    """Now and then an answer is a list. Where most are, the column may wrap the answers."""
    return _IN_ANSWER not in finding or 2 * count >= rows
