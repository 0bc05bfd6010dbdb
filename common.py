from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Example:
    """A prompt and its continuations, as token ids: one in SFT and PPO, two in a pair, a group in GRPO."""

    prompt: np.ndarray  # at least one token
    continuations: tuple[np.ndarray, ...] = ()
    targets: tuple[np.ndarray, ...] | None = None  # per continuation, which tokens are scored; None is all
