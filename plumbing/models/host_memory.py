"""Where a whole model is in fp32 on the host: find out at start-up whether there is room."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plumbing.console import UserError, warn

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _cgroup_limits() -> Iterator[int]:
    """Yield the limits that a container or a Slurm job puts on this process's group, and on each group above it."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if controllers == "memory":  # version 1 of cgroups
                file = _CGROUPS / "memory" / folder / "memory.limit_in_bytes"
            else:
                file = _CGROUPS / folder / "memory.max"
            if file.exists() and file.read_text().strip().isdigit():  # or else it is "max"
                yield int(file.read_text())


def _available_bytes() -> int:
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits()])


def _lack(lm: Any, copies: int) -> str | None:
    needed = copies * 4 * sum(weight.numel() for weight in lm.parameters() if not weight.is_meta) / 2**30
    there = _available_bytes() / 2**30
    return f"takes {needed:.3g} GiB of the host's memory, and it has {there:.3g}" if needed > there else None


def check_copies(base: Any, name: str) -> None:
    """Each rank merges an adapter or a checkpoint into a copy of its own."""
    if lack := _lack(base, ranks_here()):
        raise UserError(
            f"merging {name} on each of {ranks_here()} ranks {lack}: give a whole model, such as its run's model/, "
            "or what `python -m plumbing.export` makes of a checkpoint"
        )


def check_export(lm: Any, name: str) -> None:
    """The run can still train, and its checkpoints lose nothing."""
    if lack := _lack(lm, 1):
        warn(
            f"exporting {name} {lack}. "
            "The last checkpoint can be exported on a larger machine, by `python -m plumbing.export`"
        )
