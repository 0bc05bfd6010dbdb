"""A training run from start to end. A script makes a `Run`, and gives it the `State` that a checkpoint keeps."""

from plumbing.runs.metrics import Metrics, phase, weighted_means
from plumbing.runs.run import Run, RunArgs
from plumbing.storage.state import State
