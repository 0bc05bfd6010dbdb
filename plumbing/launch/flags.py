"""The command line: reading a script's flags, checking their ranges, and grouping them in --help."""

import dataclasses
import math
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar, get_type_hints

import docstring_parser
import tyro

from plumbing.console import UserError

_Args = TypeVar("_Args")


class _Auto(int):
    def __repr__(self) -> str:
        return "auto"

    def __reduce__(self) -> str:  # a copy is still the one object
        return "AUTO"


AUTO = _Auto(-1)  # the default of a number that depends on other flags. `fill` gives it its value.


def fill(args: Any, **defaults: Any) -> Any:
    """The flags, with these values for those that the user left at `AUTO`."""
    return dataclasses.replace(args, **{name: x for name, x in defaults.items() if getattr(args, name) is AUTO})


def declared(args_class: Any, group: str = "other") -> Iterator[tuple[str, Any, dataclasses.Field]]:
    """Every flag's group, class and field. A nested dataclass is a group, with the name of the field that holds it."""
    kinds = get_type_hints(args_class)
    for field in dataclasses.fields(args_class):
        if dataclasses.is_dataclass(kinds[field.name]):
            yield from declared(kinds[field.name], field.name)
        else:
            yield group, args_class, field


def spelt(name: str, value: Any) -> list[str]:
    """The words that give a flag this value."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    return [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]


def require_known(names: Iterable[str], known: Collection[str], caller: str) -> None:
    """A script lists its flags by name in a few places. A misspelt one must not pass for checked."""
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"the script gives {caller} the name {unknown[0]!r}, which is not one of its flags: correct it")


def check_flags(flags: Any, above_zero: str = "", at_least_zero: str = "", zero_to_one: str = "") -> None:
    """Refuse numbers out of range. Each argument lists field names, separated by spaces. None and AUTO pass."""
    ranges = [
        (above_zero, "above 0", lambda value: 0 < value < math.inf),
        (at_least_zero, "0 or more", lambda value: 0 <= value < math.inf),
        (zero_to_one, "between 0 and 1", lambda value: 0 <= value <= 1),
    ]
    for names, wanted, is_in_range in ranges:
        require_known(names.split(), [field.name for field in dataclasses.fields(flags)], "check_flags")
        for name in names.split():
            if (value := getattr(flags, name)) is not None and value is not AUTO and not is_in_range(value):
                raise UserError(f"--{name.replace('_', '-')} must be {wanted}, not {value}")


def _regrouped(args_class: Any, groups: Mapping[str, str]) -> type:
    """The same flags as a dataclass for each group, since that is how tyro groups them. It serves --help alone."""
    members = {title: names.split() for title, names in groups.items()}
    fields, descriptions = {}, {}
    for group, owner, field in declared(args_class):
        documented = (each for base in owner.__mro__[:-1] for each in docstring_parser.parse_from_object(base).params)
        text = next((each.description for each in documented if each.arg_name == field.name), None)
        kind = Annotated[get_type_hints(owner)[field.name], tyro.conf.arg(help=text)]  # type: ignore[valid-type]
        default = dataclasses.field(default=field.default, default_factory=field.default_factory)  # type: ignore
        fields[field.name] = (field.name, kind, default)
        descriptions[group] = None if owner is args_class else owner.__doc__
        if not any(field.name in names for names in members.values()):
            members.setdefault(group, []).append(field.name)
    require_known(" ".join(groups.values()).split(), fields, "launch.parse")
    boxes = []
    for number, (title, names) in enumerate(members.items()):
        described = {"__doc__": descriptions.get(title)}
        box = dataclasses.make_dataclass("Group", [fields[name] for name in names], namespace=described, kw_only=True)
        boxes.append((f"group{number}", Annotated[box, tyro.conf.arg(name=title)]))
    return dataclasses.make_dataclass("Args", boxes)


def parse(
    args_class: type[_Args],
    argv: Sequence[str] | None = None,
    description: str | None = None,
    groups: Mapping[str, str] | None = None,
) -> _Args:
    """Read the command line. Nested dataclasses become groups in --help, and add no prefix to their flags.

    `groups` are shown before those: each has a title, and field names separated by spaces.
    """
    if groups and {"-h", "--help"}.intersection(sys.argv[1:] if argv is None else argv):
        args_class = _regrouped(args_class, groups)
    return tyro.cli(args_class, args=argv, description=description, config=(tyro.conf.OmitArgPrefixes,))
