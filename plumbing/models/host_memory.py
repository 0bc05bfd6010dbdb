"""Find out at start-up whether the host has room for a whole model in fp32, which merging and exporting need."""

import os
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from plumbing.console import UserError, warn

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def ranks_here() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _cgroup_limits() -> Iterator[int]:
    """Yield the limits that a container or a Slurm job puts on this process's group, and on each group above it."""
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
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
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_cgroup_limits()])


def _shortage(lm: nn.Module, copies: int) -> str | None:
    """Return the end of a sentence if this many fp32 copies of the model do not fit, and otherwise None."""
    num_weights = sum(weight.numel() for weight in lm.parameters() if not weight.is_meta)
    needed_gib = copies * 4 * num_weights / 2**30
    available_gib = _available_bytes() / 2**30
    if needed_gib <= available_gib:
        return None
    return f"takes {needed_gib:.3g} GiB of the host's memory, and it has {available_gib:.3g}"


def check_copies(base: nn.Module, name: str) -> None:
    """Refuse an adapter or a checkpoint unless each rank here has room to merge it into its own copy of the base."""
    if shortage := _shortage(base, ranks_here()):
        raise UserError(
            f"merging {name} on each of {ranks_here()} ranks {shortage}: give a whole model, such as its run's model/, "
            "or what `python -m plumbing.export` makes of a checkpoint"
        )


def check_export(lm: nn.Module, name: str) -> None:
    """Warn if the export will not fit. That is no error, since the run can train, and its checkpoints lose nothing."""
    if shortage := _shortage(lm, 1):
        warn(
            f"exporting {name} {shortage}. "
            "The last checkpoint can be exported on a larger machine, by `python -m plumbing.export`"
        )
