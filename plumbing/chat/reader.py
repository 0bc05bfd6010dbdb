"""The version of the rules by which rows become tokens. A stored run goes on with the rules that it began with.

2   A long chat loses its oldest exchanges. A tool's schema goes to the template as it is. Reward models get no
    tools or template arguments, and those from reward.py ignore --reward-inputs.
3   A long chat keeps its first exchange. A bare schema is wrapped as a function. Reward models get all three.
"""

from collections.abc import Mapping
from typing import Any

from plumbing.console import say

SETTING = "version of the data reader"
version = LATEST = 3


def follow(stored: Mapping[str, Any]) -> None:
    """`stored` are the settings of the work in --out, if there is any."""
    global version
    version = max(stored.get(SETTING, 2), 2) if stored else LATEST
    if version < LATEST:
        say("an earlier version began this run, so rows are read and scored by that one's rules: see docs/runs.md")
