"""`Reward`: one of the values of --reward, with its function or its model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastpath.paths import Paths
from plumbing.chat.templates import TextEncoder
from plumbing.rewards.classifiers import Classifier
from plumbing.rewards.reading import Input
from plumbing.rewards.shared_base import AdapterScorer
from plumbing.storage.model_names import ModelSource


@dataclass(frozen=True)
class Reward:
    name: str  # as the command line has it
    weight: float = 1.0

    # A function has these.
    function: Callable[..., Any] | None = None
    is_per_episode: bool = False  # It needs the environment or the agent, so it is called as each episode ends.

    # A model has these.
    source: ModelSource | None = None
    input: Input = "auto"
    model: Classifier | None = None
    adapter: AdapterScorer | None = None  # in place of `model`, if it is an adapter on the policy's base
    encoder: TextEncoder | None = None  # It has the model's tokenizer. For reward.py's models it is a `ChatFormat`.
    mean: float | None = None  # of its scores on its training pairs, if reward.py trained it
    adds_eos: bool = False  # to raw text, for a classifier that was trained so elsewhere

    @property
    def paths(self) -> Paths | None:
        """These are the fast paths that the start-up check chose. That check runs only for reward.py's models."""
        model = self.adapter or self.model
        if model is None or self.mean is None:
            return None
        return model.paths
