"""What a model's name points at: a transformers model, a LoRA adapter on another, or a run's checkpoint."""

import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub

from plumbing.console import UserError, say
from plumbing.storage import checkpoints, records

WEIGHTS = ("*.safetensors", "*model*.bin", "*.distcp")
PROMPTING = "how it was prompted"  # in a run's settings, as JSON: see `notes`
NOTES = "plain_rlhf.json"  # in an export
_COMMIT = "commit of "  # in a run's settings, before each hub model's name
_pinned: dict[str, str] = {}  # those of the stored run that this one goes on from


@dataclass(frozen=True)
class Checkpoint:
    """It holds only what was trained. The rest comes from the model that its run started from."""

    path: Path
    settings: dict[str, Any]  # its run's

    @property
    def run(self) -> Path:
        return self.path.parent.parent

    @property
    def step(self) -> int:
        return checkpoints.step_of(self.path)

    @property
    def is_reward(self) -> bool:
        return any(key.startswith("weights/reward.") for key in checkpoints.shapes(self.path))

    @property
    def chat_template(self) -> str | None:
        return self.settings.get("chat_template") and self._locate(self.settings["chat_template"])

    @property
    def start(self) -> str:
        return self._locate(self.settings["model"])

    def _locate(self, name: str) -> str:
        if sha := self.settings.get(_COMMIT + name):
            return f"{repository(name)}@{sha}"
        return _locate(name, self.run, self.settings)

    def score_mean(self) -> float:
        """reward.py measures a model's mean score only when it exports. Before that, the log has an estimate."""
        lines = {row["step"]: row for row in records.logged(self.run / "metrics.jsonl")}
        exported = self.run / "model" / "config.json"
        if exported.exists() and self.step == max(lines, default=None):
            return json.loads(exported.read_text())["score_mean"]
        for prefix, pairs in (("eval/", "the held-out pairs"), ("", "that step's batch")):
            sides = [lines.get(self.step, {}).get(f"{prefix}{side}_score") for side in ("chosen", "rejected")]
            if sides[0] is not None and sides[1] is not None:
                say(f"the mean score of {self.path} is taken from {pairs}")
                return (sides[0] + sides[1]) / 2
        raise UserError(f"{self.run / 'metrics.jsonl'} has no scores at step {self.step} to centre by: restore it")


def _locate(name: str, run: Path, settings: Mapping[str, Any]) -> str:
    """A path that a run stored is relative to where the run was started, as its --out was."""
    out = Path(settings.get("out", "")).parts
    if out and run.parts[-len(out) :] == out and (path := Path(*run.parts[: -len(out)], name)).exists():
        return str(path)
    return name


def checkpoint(name: str | Path) -> Checkpoint | None:
    """None if the name is not meant as a checkpoint, and an error if it is but cannot serve."""
    path = Path(name).resolve()
    is_named_so = path.parent.name == "checkpoints" and re.fullmatch(r"step-\d+", path.name)
    if not (is_named_so or (path / ".metadata").is_file()) or (path / "config.json").is_file():
        return None
    if not path.is_dir():
        kept = ", ".join(each.name for each in checkpoints.saved(path.parent)) or "none"
        raise UserError(f"there is no checkpoint {name}; {Path(name).parent} has {kept}")
    settings = records.read_settings(path.parent.parent)
    if not is_named_so or settings is None:
        raise UserError(f"{name} needs its run's args.json: keep a checkpoint as RUN/checkpoints/step-N")
    return Checkpoint(path, settings)


@functools.cache
def _on_the_hub(repository: str, revision: str | None, filename: str) -> Path | None:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))
    except Exception:  # there is no such file, or no such model, which loading it will report
        return None


def repository(name: str) -> str:
    """Without the @REVISION that a hub name may have."""
    return name if Path(name).exists() else name.partition("@")[0]


def commit(name: str) -> str | None:
    """Of a hub model. It is looked up once, so a run reads all its files from one commit. None for a folder."""
    if Path(name).exists():
        return None
    asked = _pinned.get(name) or name.partition("@")[2] or None
    found = (_on_the_hub(repository(name), asked, each) for each in ("config.json", "adapter_config.json"))
    return next((path.parent.name for path in found if path), asked)  # the cache has snapshots/COMMIT/FILE


def commits(names: Sequence[str]) -> dict[str, str]:
    """For a run's settings: of each hub model among these and their bases."""
    found = {_COMMIT + name: sha for name in names if (sha := commit(name))}
    return found | (commits(bases) if (bases := list(filter(None, map(adapter_base, names)))) else {})


def pin(settings: Mapping[str, Any]) -> None:
    """From here on, hub names mean what they did to this stored run."""
    _pinned.clear()
    _pinned.update({name.removeprefix(_COMMIT): sha for name, sha in settings.items() if name.startswith(_COMMIT)})


def load(kind: Any, name: str, **options: Any) -> Any:
    """`kind.from_pretrained`, at the name's commit."""
    return kind.from_pretrained(repository(name), revision=commit(name) or "main", **options)


def file(name: str, filename: str) -> Path | None:
    """Of a model in a folder or on the hub."""
    if Path(name).exists():
        return Path(name, filename) if Path(name, filename).is_file() else None
    return _on_the_hub(repository(name), commit(name), filename)


@functools.cache
def _fetched(name: str, revision: str | None) -> Path:
    files = {"allow_patterns": ["adapter_*", "*.json", "*.jinja", "*.txt", "*.model"], "ignore_patterns": ["*/*"]}
    return Path(huggingface_hub.snapshot_download(repository(name), revision=revision, **files))  # type: ignore


def adapter_folder(name: str) -> Path | None:
    """None unless `name` is an adapter, in a folder or on the hub."""
    if file(name, "adapter_config.json") is None:
        return None
    if Path(name).exists():
        return Path(name)
    return None if file(name, "config.json") else _fetched(name, commit(name))


def notes(name: str) -> dict[str, Any]:
    """What we keep with a model: the prompt_format and template_kwargs that it was trained with, and a `base`."""
    if found := checkpoint(name):
        return json.loads(found.settings.get(PROMPTING, "{}"))
    path = file(name, NOTES)
    return json.loads(path.read_text()) if path else {}


def adapter_base(name: str) -> str | None:
    """If `name` is an adapter, the model that it goes on."""
    if (folder := adapter_folder(name)) is None:
        return None
    config = json.loads((folder / "adapter_config.json").read_text())
    base, revision = notes(name).get("base") or (config["base_model_name_or_path"], config.get("revision"))
    if base.startswith(("./", "~/")):
        run = folder.resolve().parent
        return _locate(os.path.expanduser(base), run, records.read_settings(run) or {})
    return f"{base}@{revision}" if revision and not Path(base).exists() else base


def as_a_base(name: str, out: Path) -> tuple[str, str | None]:
    """For an adapter in the run `out`: the model's name, with no home folder spelt out in it, and its commit."""
    if not Path(name).exists():
        return repository(name), commit(name)
    path, starts = Path(name).resolve(), {Path.home().resolve(): "~"}
    starts |= {Path.cwd(): "."} if not out.is_absolute() and ".." not in out.parts else {}  # see `_locate`
    nearest = next((folder for folder in path.parents if folder in starts), None)
    return f"{starts[nearest]}/{path.relative_to(nearest)}" if nearest else str(path), None


def split_label(spec: str) -> tuple[str, str]:
    """A model and its label, or a file and its function."""
    name, _, label = spec.rpartition(":") if ":" in spec and not Path(spec).exists() else (spec, "", "")
    return name, label


def base_of(name: str) -> str | None:
    """The model that an adapter or a checkpoint changes. None for a model that is whole."""
    found = checkpoint(name)
    return found.start if found else adapter_base(name)


def chain(name: str) -> list[str]:
    """The whole model beneath this one, and then each adapter or checkpoint that lies over it."""
    return [*chain(base), name] if (base := base_of(name)) else [name]


def root_of(name: str) -> str:
    return chain(name)[0]


def tokenizer_source(name: str) -> str:
    base, folder = base_of(name), str(adapter_folder(name) or name)
    return tokenizer_source(base) if base and not Path(folder, "tokenizer_config.json").is_file() else folder
