"""A run's settings, which are its flags and hashes of what they name, and how they differ from a stored run's."""

import dataclasses
import json
import shlex
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass
from typing import Any

from plumbing import flags
from plumbing.storage import model_names, records


@dataclass(frozen=True)
class _Rules:
    """What a script says of its own flags. See plumbing/flags.py."""

    defaults: Mapping[str, Any]
    may_change: Collection[str]
    per_rank: Collection[str]
    fixed: Collection[str]
    paths: Collection[str]
    models: Collection[str]


def flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Groups of flags as one dictionary, in the types that JSON gives back."""
    result: dict[str, Any] = {}
    for name, value in settings.items():
        result |= flat(value) if isinstance(value, dict) else {name: json.loads(json.dumps(value, default=str))}
    return result


def differences(stored: Mapping[str, Any], settings: Mapping[str, Any], ignored: Collection[str]) -> dict[str, str]:
    """Each setting that changed, with words for it. One that either side lacks is no change."""
    compared = [name for name in stored if name in settings and name not in ignored]
    return {n: f"{n} was {stored[n]}, now {settings[n]}" for n in compared if stored[n] != settings[n]}


class Settings(dict[str, Any]):
    """As args.json holds them. Add to them with `|`."""

    def __init__(self, values: Mapping[str, Any], rules: _Rules) -> None:
        super().__init__(flat(values))
        self.rules = rules

    @classmethod
    def of(cls, args: Any) -> "Settings":
        """From a script's flags."""
        defaults = {flag.name: flag.default for flag in flags.declared(type(args)) if flag.default is not MISSING}
        marked = (flags.marked(args, mark) for mark in ("may change", "per rank", "fixed", "place", "model"))
        return cls(dataclasses.asdict(args), _Rules(flat(defaults), *marked))

    def __or__(self, more: Mapping[str, Any]) -> "Settings":  # type: ignore[override]
        return Settings({**self, **more}, self.rules)

    def _completed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """A flag that is newer than the stored run counts as what that run did: its default, or else as listed."""
        return {**self.rules.defaults, **records.before_the_flags(stored), **stored}

    def changes_from(self, stored: Mapping[str, Any], may_change: Collection[str] = ()) -> dict[str, str]:
        if not stored:
            return {}
        rules, stored = self.rules, self._completed(stored)
        ignored = {*may_change, *rules.may_change, *model_names.respelt(stored, self, rules.paths)}
        return differences(stored, self, ignored)

    def flags_of(self, stored: Mapping[str, Any], names: Collection[str]) -> str:
        """For a command line: these flags as the stored run had them."""
        return shlex.join(word for name in names for word in flags.spelt(name, self._completed(stored)[name]))
