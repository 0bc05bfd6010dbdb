"""From prompts to scored episodes. A script calls a `Sampler`, which gives it a `Rollout`."""

from plumbing.rollouts.rollout import Rollout, RolloutBatch
from plumbing.rollouts.sampler import RolloutArgs, Sampler
