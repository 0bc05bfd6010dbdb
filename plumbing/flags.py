"""Flags. Each is one field of a dataclass, whose type says its range and whether it may change when a run resumes:

    clip: Positive[float] = 0.2  # This comment is its help.
    log_kl: MayChange[bool] = False  # So is this.

A nested dataclass is a group of flags, and adds no prefix to them.
"""

import dataclasses
import functools
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

import tyro

from plumbing.console import UserError

_T = TypeVar("_T")
_LARGEST = 1_000_000
_FIRST_RUN = (
    "model teacher data reward out dry_run batch_size group_size max_steps lr kl_coef max_new_tokens lora_rank samples"
)


@dataclasses.dataclass(frozen=True)
class _Range:
    words: str
    holds: Callable[[float], bool]


@dataclasses.dataclass(frozen=True)
class Needs:
    """`Annotated[int, Needs("kl_target")]`: a new run refuses this flag unless that one is set, or has this value."""

    flag: str
    value: Any = None


Positive = Annotated[_T, _Range("above 0", lambda x: 0 < x < math.inf)]
NonNegative = Annotated[_T, _Range("0 or more", lambda x: 0 <= x < math.inf)]
Fraction = Annotated[float, _Range("between 0 and 1", lambda x: 0 <= x <= 1)]
Size = Annotated[int, _Range(f"from 1 to {_LARGEST:,}", lambda x: 1 <= x <= _LARGEST)]  # of what takes memory
Count = Annotated[int, _Range(f"from 0 to {_LARGEST:,}", lambda x: 0 <= x <= _LARGEST)]

# A run resumes only if its other flags are as they were. A branch may change them.
MayChange = Annotated[_T, "may change"]  # when the run resumes
PerRank = Annotated[_T, "may change", "per rank"]  # and may also differ from rank to rank
Fixed = Annotated[_T, "fixed"]  # even in a branch, since it decides what a checkpoint's tensors mean
Place = Annotated[_T, "place"]  # names models or files, which are compared by what they hold


class _Auto(int):
    def __repr__(self) -> str:
        return "auto"

    def __reduce__(self) -> str:  # a copy is still the one object
        return "AUTO"


AUTO = _Auto(-1)  # the default of a number that depends on other flags


def default(args: Any, **values: Any) -> None:
    """For `__post_init__`: give these values to the flags that the user left at `AUTO`."""
    for name, value in values.items():
        if getattr(args, name) is AUTO:
            object.__setattr__(args, name, value)


def require(holds: Any, message: str) -> None:
    if not holds:
        raise UserError(message)


def _marks(kind: Any) -> list[Any]:
    own = getattr(kind, "__metadata__", ())
    return [*own, *(mark for part in get_args(kind) if part not in own for mark in _marks(part))]


@dataclasses.dataclass(frozen=True)
class Flag:
    name: str
    kind: Any
    default: Any  # dataclasses.MISSING if it has none
    group: str  # the field that holds its dataclass, or "" for a script's own
    owner: type

    @property
    def marks(self) -> list[Any]:
        return _marks(self.kind)

    def value(self, args: Any) -> Any:
        return getattr(getattr(args, self.group) if self.group else args, self.name)

    @property
    def help(self) -> str:
        source = "".join(map(_source, self.owner.__mro__[:-1]))
        found = re.search(rf'^    {self.name}: .*?(?:  # (.*)|\n    """(.*)""")$', source, re.MULTILINE)
        ceilings = [" At most a million." for mark in self.marks if mark in (*_marks(Size), *_marks(Count))]
        return "".join([found[1] or found[2] if found else "", *ceilings])


_source = functools.cache(inspect.getsource)


def declared(args_class: Any, group: str = "") -> Iterator[Flag]:
    kinds = get_type_hints(args_class, include_extras=True)
    for field in dataclasses.fields(args_class):
        if dataclasses.is_dataclass(kinds[field.name]):
            yield from declared(kinds[field.name], field.name)
        else:
            made = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            yield Flag(field.name, kinds[field.name], made, group, args_class)


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelt(name: str, value: Any) -> list[str]:
    """The words that give a flag this value."""
    if isinstance(value, bool):
        return [dashed(name if value else f"no_{name}")]
    return [dashed(name), *map(str, value if isinstance(value, list) else [value])]


def refuse_idle(args: Any) -> None:
    """Flags that ask for something which this run would not do."""
    every = {flag.name: flag for flag in declared(type(args))}
    for flag in (flag for flag in every.values() if flag.value(args) != flag.default):
        for needs in (mark for mark in flag.marks if isinstance(mark, Needs)):
            other, value = every[needs.flag].value(args), "" if needs.value is None else f" {needs.value}"
            is_met = other == needs.value if value else other
            require(is_met, f"{dashed(flag.name)} does nothing without {dashed(needs.flag)}{value}: change either flag")


def _for_help(args_class: Any) -> type:
    """The same flags, with those of a first run in a group that comes first. tyro draws a box for each dataclass."""
    boxes: dict[str, list[Any]] = {"first run": [], "algorithm": []}
    for flag in declared(args_class):
        kind = Annotated[flag.kind, tyro.conf.arg(help=flag.help)]  # type: ignore[name-defined]
        title = "first run" if flag.name in _FIRST_RUN.split() else flag.group or "algorithm"
        boxes.setdefault(title, []).append((flag.name, kind, dataclasses.field(default=flag.default)))
    boxes["first run"].sort(key=lambda field: _FIRST_RUN.split().index(field[0]))
    groups = []
    for number, (title, fields) in enumerate(boxes.items()):
        box = dataclasses.make_dataclass("Group", fields, namespace={"__doc__": " "}, kw_only=True)
        groups.append((f"group{number}", Annotated[box, tyro.conf.arg(name=title)]))
    return dataclasses.make_dataclass("Args", groups)


def parse(args_class: type[_T], argv: Sequence[str] | None = None, description: str | None = None) -> _T:
    """Read the command line, and refuse a number that is out of its range."""
    wants_help = {"-h", "--help"}.intersection(sys.argv[1:] if argv is None else argv)
    shown = _for_help(args_class) if wants_help else args_class
    args: Any = tyro.cli(shown, args=argv, description=description, config=(tyro.conf.OmitArgPrefixes,))
    for flag in declared(args_class):
        for limits in (mark for mark in flag.marks if isinstance(mark, _Range)):
            if (value := flag.value(args)) is not None and value is not AUTO:
                require(limits.holds(value), f"{dashed(flag.name)} must be {limits.words}, not {value}")
    return args
