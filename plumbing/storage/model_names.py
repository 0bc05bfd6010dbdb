"""What a model's name points at: a transformers model, a LoRA adapter on another, or a run's checkpoint.

`resolve` turns a name into a `ModelSource`, and all other code takes that.
"""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import huggingface_hub

from plumbing.console import UserError, say
from plumbing.storage import checkpoints, records

WEIGHTS = ("*.safetensors", "*model*.bin", "*.distcp")
PROMPTING = "how it was prompted"  # In a run's settings, this holds JSON: see `ModelSource.notes`.
NOTES = "plain_rlhf.json"  # The same, in an export.
_COMMIT = "commit of "  # In a run's settings, this comes before each hub model's name.
_CONFIG_FILES = ("config.json", "adapter_config.json")  # Every model on the hub has one of these.

Commits = Mapping[str, str]  # the hub commit that each model's name meant to a stored run


class Pretrained(Protocol):
    """This is a transformers class, such as `AutoConfig`."""

    def from_pretrained(self, name: str, /, **options: Any) -> Any: ...


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint holds only what was trained. The rest comes from the model that its run started from."""

    path: Path
    settings: dict[str, Any] = field(hash=False)  # of its run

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
        """This is the run's --chat-template, as a name that works from here."""
        if not self.settings.get("chat_template"):
            return None
        return self._locate(self.settings["chat_template"])

    @property
    def start(self) -> str:
        """This is the run's --model, as a name that works from here."""
        return self._locate(self.settings["model"])

    def _locate(self, name: str) -> str:
        if stored_commit := self.settings.get(_COMMIT + name):
            repository = name.partition("@")[0]
            return f"{repository}@{stored_commit}"
        return _locate(name, self.run, self.settings)

    def score_mean(self) -> float:
        """Return a reward model's mean score. It is measured only at the export, so earlier steps use the log."""
        lines = {line["step"]: line for line in records.logged(self.run / "metrics.jsonl")}
        exported = self.run / "model" / "config.json"
        if exported.exists() and self.step == max(lines, default=None):
            return json.loads(exported.read_text())["score_mean"]
        line = lines.get(self.step, {})
        for prefix, pairs in (("eval/", "the held-out pairs"), ("", "that step's batch")):
            chosen = line.get(f"{prefix}chosen_score")
            rejected = line.get(f"{prefix}rejected_score")
            if chosen is not None and rejected is not None:
                say(f"the mean score of {self.path} is taken from {pairs}")
                return (chosen + rejected) / 2
        raise UserError(f"{self.run / 'metrics.jsonl'} has no scores at step {self.step} to centre by: restore it")


def _locate(name: str, run: Path, settings: Mapping[str, Any]) -> str:
    """Find a path that a run stored. It is relative to the folder where the run was started, as its --out was."""
    out = Path(settings.get("out", "")).parts
    if not out or run.parts[-len(out) :] != out:
        return name
    started_in = Path(*run.parts[: -len(out)])
    path = started_in / name
    return str(path) if path.exists() else name


def checkpoint_at(name: str | Path) -> Checkpoint | None:
    """Return None if the name is not meant as a checkpoint. Refuse one that is meant so, but cannot serve."""
    path = Path(name).resolve()
    if (path / "config.json").is_file():
        return None
    has_usual_name = path.parent.name == "checkpoints" and re.fullmatch(r"step-\d+", path.name)
    if not has_usual_name and not (path / ".metadata").is_file():
        return None
    if not path.is_dir():
        kept = ", ".join(other.name for other in checkpoints.saved(path.parent)) or "none"
        raise UserError(f"there is no checkpoint {name}; {Path(name).parent} has {kept}")
    settings = records.read_settings(path.parent.parent)
    if not has_usual_name or settings is None:
        raise UserError(f"{name} needs its run's args.json: keep a checkpoint as RUN/checkpoints/step-N")
    return Checkpoint(path, settings)


def _cached_config(repository: str, revision: str | None) -> Path | None:
    """Return a hub model's config file, if the cache has it."""
    for filename in _CONFIG_FILES:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision, local_files_only=True))
        except (OSError, ValueError):  # It is not cached, or the name is no hub name.
            continue
    return None


@functools.cache
def _snapshot_if_unreachable(repository: str, revision: str | None) -> Path | None:
    """Return a model's folder in the cache if the hub does not answer for it, as on a node with no internet.

    The hub is asked once. Left to themselves, the libraries would retry for minutes over each optional file.
    """
    config = _cached_config(repository, revision)
    if config is None or huggingface_hub.is_offline_mode():
        return None
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, config.name, revision=revision))
    except Exception:  # The hub's client, and the HTTP library beneath it, raise many kinds.
        say(f"the hub does not answer for {repository}, so it is read from the cache alone")
        return config.parent
    return None


@functools.cache
def _on_the_hub(repository: str, revision: str | None, filename: str) -> Path | None:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))
    except Exception:  # There is no such file, or no such model, which loading it will report.
        return None


@functools.cache
def _download_adapter(repository: str, revision: str | None) -> Path:
    folder = huggingface_hub.snapshot_download(
        repository,
        revision=revision,
        allow_patterns=["adapter_*", "*.json", "*.jinja", "*.txt", "*.model"],
        ignore_patterns=["*/*"],
    )
    return Path(folder)


@dataclass(frozen=True)
class ModelSource:
    """This says where a model's files are, and which model it lies over if it is an adapter or a checkpoint."""

    name: str  # as the user wrote it
    repository: str | None  # its name on the hub, or None for a local model
    commit: str | None  # All of a hub model's files come from this one commit.
    folder: Path | None  # All its files are read from here. None means that they come through the hub.

    base: "ModelSource | None" = None  # An adapter or a checkpoint changes this model.
    adapter: Path | None = None  # An adapter's files are in this folder.
    checkpoint: Checkpoint | None = None
    chat_template: "ModelSource | None" = None  # A checkpoint's run had this file or model as its --chat-template.

    @property
    def location(self) -> str:
        """This is what `from_pretrained` must be given, beside the commit."""
        if self.repository is None:
            return self.name
        return str(self.folder or self.repository)

    def load(self, kind: Pretrained, **options: object) -> Any:
        """Call `kind.from_pretrained` on this model's own files."""
        return kind.from_pretrained(self.location, revision=self.commit or "main", **options)

    def file(self, filename: str) -> Path | None:
        """Return one of the model's own files, or None if it has no such file."""
        if self.folder is None:
            return _on_the_hub(self.repository, self.commit, filename)
        path = self.folder / filename
        return path if path.is_file() else None

    def notes(self) -> dict[str, Any]:
        """Return what we keep with a model: the prompt_format and template_kwargs of its training, and any `base`."""
        if self.checkpoint:
            return json.loads(self.checkpoint.settings.get(PROMPTING, "{}"))
        if path := self.file(NOTES):
            return json.loads(path.read_text())
        return {}

    @property
    def root(self) -> "ModelSource":
        """This is the whole model beneath all adapters and checkpoints."""
        return self.base.root if self.base else self

    @property
    def overlays(self) -> list["ModelSource"]:
        """These are the adapters and checkpoints that lie over the root, in the order in which they are merged."""
        return [*self.base.overlays, self] if self.base else []

    @property
    def tokenizer_source(self) -> "ModelSource":
        """This is the nearest model, from this one down to the root, that has a tokenizer of its own."""
        if self.base is None:
            return self
        if self.adapter and (self.adapter / "tokenizer_config.json").is_file():
            return in_folder(self.adapter)
        return self.base.tokenizer_source


def in_folder(folder: str | Path) -> ModelSource:
    """Return the source of a local folder's own files, whatever they hold."""
    return ModelSource(str(folder), repository=None, commit=None, folder=Path(folder))


def _on_hub(name: str, pinned: Commits) -> ModelSource:
    """Return the source of a hub repository's own files. The cache keeps those in snapshots/COMMIT/."""
    repository, _, named_revision = name.partition("@")
    revision = pinned.get(name) or named_revision or None
    if snapshot := _snapshot_if_unreachable(repository, revision):
        return ModelSource(name, repository, commit=snapshot.name, folder=snapshot)
    for filename in _CONFIG_FILES:
        if config := _on_the_hub(repository, revision, filename):
            return ModelSource(name, repository, commit=config.parent.name, folder=None)
    return ModelSource(name, repository, commit=revision, folder=None)


def _adapter_folder(source: ModelSource) -> Path | None:
    """Return the folder of an adapter, which is downloaded if need be. Return None if the model is no adapter."""
    if source.file("adapter_config.json") is None:
        return None
    if source.repository and source.file("config.json"):  # The repository has the merged model too.
        return None
    return source.folder or _download_adapter(source.repository, source.commit)


def _name_of_base(source: ModelSource, adapter: Path) -> str:
    """Return the name of the model that an adapter goes on."""
    config = json.loads((adapter / "adapter_config.json").read_text())
    base, revision = source.notes().get("base") or (config["base_model_name_or_path"], config.get("revision"))
    if base.startswith(("./", "~/")):
        run = adapter.resolve().parent
        return _locate(os.path.expanduser(base), run, records.read_settings(run) or {})
    if revision and not Path(base).exists():
        return f"{base}@{revision}"
    return base


def resolve(name: str, pinned: Commits | None = None) -> ModelSource:
    """Find out what a name points at, down to the whole model. A hub name in `pinned` means that commit."""
    pinned = pinned or {}
    if checkpoint := checkpoint_at(name):
        base = resolve(checkpoint.start, pinned)
        template = resolve(checkpoint.chat_template, pinned) if checkpoint.chat_template else None
        return dataclasses.replace(in_folder(name), base=base, checkpoint=checkpoint, chat_template=template)
    source = in_folder(name) if Path(name).exists() else _on_hub(name, pinned)
    if adapter := _adapter_folder(source):
        base = resolve(_name_of_base(source, adapter), pinned)
        return dataclasses.replace(source, base=base, adapter=adapter)
    return source


def commit_settings(sources: Iterable[ModelSource]) -> dict[str, str]:
    """Return the settings that record the commit of each hub model, among these models and their adapters' bases."""
    settings = {}
    for source in sources:
        if source.commit:
            settings[_COMMIT + source.name] = source.commit
        if source.adapter and source.base:
            settings |= commit_settings([source.base])
    return settings


def commits_in(settings: Mapping[str, Any]) -> Commits:
    """Return the commits that a stored run's settings record."""
    return {name.removeprefix(_COMMIT): commit for name, commit in settings.items() if name.startswith(_COMMIT)}


def as_a_base(source: ModelSource, out: Path) -> tuple[str, str | None]:
    """Return the name and the commit by which an adapter in the run `out` refers to this model.

    The name never spells out the home folder, since an adapter may be published.
    """
    if source.repository:
        return source.repository, source.commit
    abbreviations = {Path.home().resolve(): "~"}
    if not out.is_absolute() and ".." not in out.parts:  # Only then can `_locate` find the working folder again.
        abbreviations[Path.cwd()] = "."
    path = Path(source.name).resolve()
    for folder in path.parents:
        if folder in abbreviations:
            return f"{abbreviations[folder]}/{path.relative_to(folder)}", None
    return str(path), None


def split_label(spec: str) -> tuple[str, str]:
    """Split MODEL:LABEL or FILE:FUNCTION. The second part is empty if there is none."""
    if ":" not in spec or Path(spec).exists():
        return spec, ""
    name, _, label = spec.rpartition(":")
    return name, label
