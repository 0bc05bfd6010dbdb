"""Text to scores: reward models, classifiers and functions."""

from plumbing.rewards.reading import Input
from plumbing.rewards.scoring import (
    Classifier,
    Reward,
    Share,
    Verdict,
    call_functions,
    can_be_critic,
    check,
    code_version,
    conclude,
    has_model,
    judge,
    load_beside,
    nothing_scored,
    own_episodes,
    require,
    with_model,
)

__all__ = [
    "Classifier",
    "Input",
    "Reward",
    "Share",
    "Verdict",
    "call_functions",
    "can_be_critic",
    "check",
    "code_version",
    "conclude",
    "has_model",
    "judge",
    "load_beside",
    "nothing_scored",
    "own_episodes",
    "require",
    "with_model",
]
