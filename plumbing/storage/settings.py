"""A run's settings, which are its flags and the ids of what they name."""

import json
import shlex
from collections.abc import Collection, Mapping
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from plumbing import flags, launch
from plumbing.console import UserError
from plumbing.storage import identity, model_names, older_runs
from plumbing.storage.records import ID, differences, listed


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


class Settings(dict[str, Any]):
    """As args.json holds them. Every rank must make them, since that reads what the flags name."""

    def __init__(self, script: str, args: Any, reads: bool = True) -> None:
        self._flags = list(flags.declared(type(args)))
        super().__init__({flag.name: _as_json(flag.value(args)) for flag in self._flags}, script=script)
        self.defaults = {flag.name: _as_json(flag.default) for flag in self._flags if flag.default is not MISSING}
        self.may_change = set(self.marked("may change"))
        self.update(identity.of_flags(self, self.marked("place")) if reads else {})

    def marked(self, mark: str) -> list[str]:
        return [flag.name for flag in self._flags if mark in flag.marks]

    def note(self, more: Mapping[str, Any]) -> None:
        """Settings that are stored, and may change."""
        self.update(more)
        self.may_change |= more.keys()

    def _completed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """A flag that is newer than the stored run counts as what that run did."""
        return older_runs.with_ids(self.defaults | older_runs.with_flags(stored), self)

    def changes_from(self, stored: Mapping[str, Any]) -> dict[str, str]:
        """A file of code may be edited, so it is known by its place."""
        if not stored:
            return {}
        stored = self._completed(stored)
        moved = [name for name in self.marked("place") if _code(stored.get(name)) != _code(self[name])]
        return differences(stored | {ID + name: "another" for name in moved}, self, self.may_change)

    def flags_of(self, stored: Mapping[str, Any], names: Collection[str]) -> str | None:
        """For a command line: these flags as the stored run had them. None if that would not undo the changes."""
        stored = self._completed(stored)
        if all(name.isidentifier() and stored[name] != self[name] for name in names):
            return shlex.join(word for name in names for word in flags.spelt(name, stored[name]))
        return None

    def refuse_unless_ranks_agree(self) -> None:
        first, *others = launch.gather(dict(self))
        for rank, other in enumerate(others, 1):
            if changes := differences(first, other, self.marked("per rank")):
                listing = "; ".join(changes.values())
                raise UserError(f"rank {rank} differs from rank 0 ({listing}): give all the same command and files")


def _code(value: Any) -> list[Path]:
    return [Path(name).resolve() for name, _ in map(model_names.split_label, listed(value)) if name.endswith(".py")]
