"""What has one right answer whatever the algorithm. docs/map.md says where to go for a given change.

Each part imports only those before it:

    console    what the user reads
    disk       atomic writes and JSONL
    launch/    a process's start and end
    chat/      messages to tokens
    data/      files to examples
    storage/   checkpoints, the --out folder, and what a model's name points at
    models/    a name to a checked model on its device
    trackers   metrics to wandb and MLflow
    plot       metrics to a picture
    runs/      a training run from start to end
    rewards/   text to scores
    export/    a model to a plain folder
    rollouts/  prompts to scored episodes
    compare/   sample.py's folder
"""

import importlib
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

# Forks of a release import these as plumbing.NAME.
_MOVED = {
    "accounts": "data.unused_fields",
    "adapters": "models.adapters",
    "best": "runs.keep_best",
    "branches": "runs.start_from",
    "checkpoints": "storage.checkpoints",
    "comparisons": "compare.report",
    "contestants": "compare.contestants",
    "environments": "rollouts.environments",
    "families": "models.families",
    "files": "data.formats",
    "folders": "storage.out_folder",
    "frames": "chat.frames",
    "headers": "data.headers",
    "layouts": "data.layouts",
    "memory": "models.memory",
    "messages": "chat.messages",
    "order": "data.order",
    "pieces": "chat.tokenising",
    "probe": "models.probe",
    "quantize": "models.quantize",
    "reading": "data.reading",
    "reward_logs": "rewards.logs",
    "sampling": "models.sampling",
    "shared_base": "rewards.shared_base",
    "signals": "launch.signals",
    "sources": "storage.model_names",
    "store": "data.store",
    "targets": "chat.targets",
    "templates": "chat.templates",
    "token_cache": "data.token_cache",
    "token_page": "rollouts.token_page",
    "trials": "models.trials",
    "turns": "rollouts.turns",
    "user_code": "launch.user_code",
}


class _MovedModules:
    """An old path gives the module itself, so its classes and its state are not duplicated."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        package, _, old = name.rpartition(".")
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader) if package == __name__ and old in _MOVED else None

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = _MOVED[module.__name__.rpartition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"{__name__}.{new}")


def __getattr__(name: str) -> ModuleType:
    if name not in _MOVED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


sys.meta_path.insert(0, _MovedModules())  # first, so that a stale file from an older install is never found
