"""A user's file of rewards and tools, and what a reward gives to texts."""

import textwrap

import torch

from plumbing import rewards
from plumbing.rollouts import Episode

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


def total_scores(loaded_rewards, rows, answers, group_size=1):
    """Each answer, which is text or messages, is scored after the prompt of its row."""
    episodes = [Episode(columns=row, prompt=row["prompt"]) for row in rows]
    for episode, answer in zip(episodes, answers, strict=True):
        if isinstance(answer, str):
            episode.completion = answer
        else:
            episode.messages = answer
    rewards.score_episodes(loaded_rewards, episodes, group_size=group_size)
    return [episode.scores.total for episode in episodes]


def load_rewards(specs, weights, inputs):
    return [rewards.with_model(reward, torch.float32, False) for reward in rewards.name_all(specs, weights, inputs)]
