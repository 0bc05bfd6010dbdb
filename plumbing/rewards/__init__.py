"""Text to scores: reward models, classifiers and functions."""

from plumbing.rewards.classifiers import Classifier
from plumbing.rewards.functions import Answer
from plumbing.rewards.loading import (
    Reward,
    can_be_critic,
    check,
    code_version,
    has_model,
    load_beside,
    require,
    with_model,
)
from plumbing.rewards.reading import Input
from plumbing.rewards.scoring import Verdict, call_functions, conclude, judge, own_episodes, warn_of_unscored
