"""A training run from start to end. A script makes a `Run`, and gives it the `State` that a checkpoint keeps.

`run` has the steps and their states. It leaves the rest to `origin`, which decides where the run starts, to `log`,
which writes the metrics and samples, and to `checkpointer`, which saves and loads.
"""

from plumbing.runs.args import RunArgs, ScriptArgs, settle_max_new_tokens
from plumbing.runs.metrics import Metrics, phase, weighted_means
from plumbing.runs.origin import pinned_commits
from plumbing.runs.run import Run
from plumbing.storage.state import State
