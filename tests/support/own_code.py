"""A user's file of rewards and tools."""

import textwrap

STOP = list("abcdefghijklmnopqrstuvwxyz0123456789")


def write(folder, code):
    (folder / "my.py").write_text(
        "import asyncio, os, re, signal, sys, time; from pathlib import Path\n" + textwrap.dedent(code)
    )
    return folder / "my.py"


def function(tmp_path, body, signature="completions, **kwargs", prefix=""):
    path = tmp_path / f"reward{len(list(tmp_path.glob('reward*.py')))}.py"
    path.write_text(f"import os\n{prefix}def score({signature}):\n    {body}\n")
    return f"{path}:score"
