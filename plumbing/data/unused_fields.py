"""What a row holds that its reading did not use, or may have misread. Each finding is counted, and said once."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

from plumbing.chat import messages
from plumbing.launch import user_code

# By its last word, a field that describes a row and is no part of it.
_QUIET = re.compile(
    r"(?:^|_)(?:u?u?ids?|guid|key|idx|index|number|no|hash|sources?|origin|dataset|split|subset|categor(?:y|ies)|"
    r"topic|domain|tags?|lang|language|licen[sc]e|url|date|time|timestamp|at|version|tree_state|turn|model|model_name|author|"
    r"meta|metadata|signature|unnamed_\d+|level_\d+|parallel_tool_calls|cache_control)$"
)
# By their last word: fields that a model reads, and fields that only a reward does.
_INPUTS = {"input", "context", "passage", "document", "choice", "option", "system", "history", "tool", "function"}
_ANSWERS = {"answer", "output", "response", "completion", "solution", "target", "label", "truth", "reference", "info"}
_ANSWERS |= {"chosen", "rejected", "model", "test", "rationale", "explanation"}
_IN_ANSWER = " (in an answer)"
_NO_READER = "which neither the model nor any function of yours reads"


@functools.lru_cache(maxsize=1024)
def _describes(name: str) -> bool:
    return bool(_QUIET.search(re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()))


def is_quiet(name: str, value: Any) -> bool:
    """Empty, or an id or the like. A `source` that holds a sentence is content."""
    is_prose = isinstance(value, str) and (value.count(" ") > 3 or value.endswith((".", "?", "。")))
    return messages.is_blank(value) or (_describes(name) and not is_prose)


def _unknown_fields(value: Any, path: str) -> Iterator[str]:
    """Within messages, at any depth."""
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict) or item.keys() == {"role", "content"} and isinstance(item["content"], str):
            continue
        read, is_result = messages.fields_read(item), item.get("role") == "tool" or item.get("type") == "tool_result"
        for name, inner in item.items():
            if name not in read or (name == "weight" and inner not in (0, 1, "0", "1")):
                yield from () if is_quiet(str(name), inner) else [f"{path}.{name}"]
            elif name not in ("arguments", "parameters", "input", "tools") and not is_result:  # passed on whole
                yield from _unknown_fields(inner, f"{path}.{name}")


def _strings(value: Any) -> Iterator[str]:
    parts = messages.walk(value, skip=lambda name, part: name in ("role", "from", "type") or is_quiet(str(name), part))
    return (str(part).strip() for _, part in parts if not (isinstance(part, list | dict) or messages.is_blank(part)))


def _repeats(value: Any, read: list[str]) -> bool:
    """Is all of it among the texts that were read? A short word could be inside one by chance."""
    parts = _strings(messages.parsed(value))
    return all(any(part == text or (len(part) > 20 and part in text) for text in read) for part in parts)


def unused(row: dict[str, Any], used: Collection[str], sides: list[Any]) -> Iterator[str]:
    """The columns that are not `used`, unless they only repeat one that is, or what was read into `sides`."""
    for name, value in row.items():
        if name in used or is_quiet(name, value):
            continue
        read = list(_strings([row[each] for each in used]))
        is_summary = isinstance(value, str) and len(read) > 1 and all(text in value for text in read)  # Alpaca's `text`
        if not is_summary and not _repeats(value, read + list(_strings(sides))):
            yield f"have the column {name!r}, which is not used; --map would use it, or --columns, as in context={name}"


def only_for_rewards(row: dict[str, Any], used: Collection[str], sides: list[Any]) -> Iterator[str]:
    """With prompts, every column goes to the rewards. These look as if the model should have read them."""
    read = None
    for name, value in row.items():
        if name in used or is_quiet(name, value):
            continue
        read = read or [*_strings([row[each] for each in used]), *_strings(sides)]
        parts = [((name, *path), part) for path, part in messages.walk(messages.parsed(value))]
        inputs = [(path, part) for path, part in parts if _last_word(path[-1]) in _INPUTS and not _repeats(part, read)]
        if inputs:
            path = ".".join(map(str, inputs[0][0]))
            yield f"have {path!r}, which the model does not see; {_how_to_show(path, inputs[0][1], sides)}"
        elif _last_word(name) not in _ANSWERS and any(" " in x for x in _strings(value)) and not _repeats(value, read):
            yield f"have the column {name!r}, {_NO_READER}; {_how_to_show(name, value, sides)}"


def _how_to_show(path: str, value: Any, sides: list[Any]) -> str:
    takes_context = isinstance(value, str) and not isinstance(sides[0], str)
    return "--map would put it in the prompt" + f", or after a question, --columns context={path}" * takes_context


def _last_word(key: Any) -> str:
    return re.split(r"[\W_]+", str(key).lower())[-1].removesuffix("s")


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
    is_telling = " " in (asked := prompt.strip()) or len(asked.encode()) > 11
    if is_telling and any(answer.find(asked, 0, len(asked) + 12) >= 0 for answer in answers):
        echo = "" if isinstance(sides[0], str) else _IN_ANSWER
        yield f"begin by repeating the prompt{echo}, so that it comes twice; --map can take it off"


def is_worth_saying(finding: str, count: int, rows: int) -> bool:
    """Now and then an answer is a list, or echoes its question. Where most do, the column is misread."""
    if column := re.match(f"have the column '(.*)', {_NO_READER}", finding):
        return not user_code.mentions(column[1])
    return _IN_ANSWER not in finding or 2 * count >= rows
