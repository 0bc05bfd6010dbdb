"""What a model's name points at: a transformers model, a LoRA adapter on another, or a run's checkpoint."""

import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import huggingface_hub

from plumbing.console import UserError, say
from plumbing.storage import checkpoints, records

WEIGHTS = ("*.safetensors", "*model*.bin", "*.distcp")
PROMPTING = "how it was prompted"  # In a run's settings, this holds JSON: see `notes`.
NOTES = "plain_rlhf.json"  # The same, in an export.
_COMMIT = "commit of "  # In a run's settings, this comes before each hub model's name.
_CONFIG_FILES = ("config.json", "adapter_config.json")  # Every model on the hub has one of these.
_pinned: dict[str, str] = {}  # the commits of the stored run that this one goes on from, by model name


class Pretrained(Protocol):
    """This is a transformers class, such as `AutoConfig`."""

    def from_pretrained(self, name: str, /, **options: Any) -> Any: ...


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint holds only what was trained. The rest comes from the model that its run started from."""

    path: Path
    settings: dict[str, Any]  # of its run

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
            return f"{repository(name)}@{stored_commit}"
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


def checkpoint(name: str | Path) -> Checkpoint | None:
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


def repository(name: str) -> str:
    """Return the name without the @REVISION that a hub name may have."""
    if Path(name).exists():
        return name
    return name.partition("@")[0]


def _wanted_revision(name: str) -> str | None:
    return _pinned.get(name) or name.partition("@")[2] or None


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


def _local_folder(name: str) -> Path | None:
    """Return the folder that all of a model's files are read from, or None if they come through the hub."""
    if Path(name).exists():
        return Path(name)
    return _snapshot_if_unreachable(repository(name), _wanted_revision(name))


def location(name: str) -> str:
    """Return what `from_pretrained` must be given for this model, beside its `commit`."""
    if Path(name).exists():
        return name
    return str(_local_folder(name) or repository(name))


@functools.cache
def _on_the_hub(repository: str, revision: str | None, filename: str) -> Path | None:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))
    except Exception:  # There is no such file, or no such model, which loading it will report.
        return None


def commit(name: str) -> str | None:
    """Return a hub model's commit, or None for a folder. It is looked up once, so all files are from one commit."""
    if Path(name).exists():
        return None
    # The cache has a model's files in snapshots/COMMIT/.
    if snapshot := _local_folder(name):
        return snapshot.name
    for filename in _CONFIG_FILES:
        if path := _on_the_hub(repository(name), _wanted_revision(name), filename):
            return path.parent.name
    return _wanted_revision(name)


def commits(names: Sequence[str]) -> dict[str, str]:
    """Return the settings that record the commit of each hub model, among these models and their bases."""
    settings = {}
    bases = []
    for name in names:
        if own_commit := commit(name):
            settings[_COMMIT + name] = own_commit
        if base := adapter_base(name):
            bases.append(base)
    if bases:
        settings |= commits(bases)
    return settings


def pin(settings: Mapping[str, Any]) -> None:
    """From here on, make hub names mean the commits that they meant to this stored run."""
    _pinned.clear()
    for setting, value in settings.items():
        if setting.startswith(_COMMIT):
            _pinned[setting.removeprefix(_COMMIT)] = value


def load(kind: Pretrained, name: str, **options: Any) -> Any:
    """Call `kind.from_pretrained`, at the name's commit."""
    return kind.from_pretrained(location(name), revision=commit(name) or "main", **options)


def file(name: str, filename: str) -> Path | None:
    """Return one file of a model that is in a folder or on the hub, or None if it has no such file."""
    folder = _local_folder(name)
    if folder is None:
        return _on_the_hub(repository(name), commit(name), filename)
    path = folder / filename
    return path if path.is_file() else None


@functools.cache
def _download_adapter(name: str, revision: str | None) -> Path:
    folder = huggingface_hub.snapshot_download(
        repository(name),
        revision=revision,
        allow_patterns=["adapter_*", "*.json", "*.jinja", "*.txt", "*.model"],
        ignore_patterns=["*/*"],
    )
    return Path(folder)


def adapter_folder(name: str) -> Path | None:
    """Return the folder of an adapter, which may be on the hub. Return None if `name` is no adapter."""
    if file(name, "adapter_config.json") is None:
        return None
    if Path(name).exists():
        return Path(name)
    if file(name, "config.json"):  # The repository has the merged model too.
        return None
    return _local_folder(name) or _download_adapter(name, commit(name))


def notes(name: str) -> dict[str, Any]:
    """Return what we keep with a model: the prompt_format and template_kwargs of its training, and any `base`."""
    if stored := checkpoint(name):
        return json.loads(stored.settings.get(PROMPTING, "{}"))
    if path := file(name, NOTES):
        return json.loads(path.read_text())
    return {}


def adapter_base(name: str) -> str | None:
    """If `name` is an adapter, return the model that it goes on."""
    folder = adapter_folder(name)
    if folder is None:
        return None
    config = json.loads((folder / "adapter_config.json").read_text())
    base, revision = notes(name).get("base") or (config["base_model_name_or_path"], config.get("revision"))
    if base.startswith(("./", "~/")):
        run = folder.resolve().parent
        return _locate(os.path.expanduser(base), run, records.read_settings(run) or {})
    if revision and not Path(base).exists():
        return f"{base}@{revision}"
    return base


def as_a_base(name: str, out: Path) -> tuple[str, str | None]:
    """Return the name and the commit by which an adapter in the run `out` refers to this model.

    The name never spells out the home folder, since an adapter may be published.
    """
    if not Path(name).exists():
        return repository(name), commit(name)
    abbreviations = {Path.home().resolve(): "~"}
    if not out.is_absolute() and ".." not in out.parts:  # Only then can `_locate` find the working folder again.
        abbreviations[Path.cwd()] = "."
    path = Path(name).resolve()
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


def base_of(name: str) -> str | None:
    """Return the model that an adapter or a checkpoint changes, or None for a model that is whole."""
    if stored := checkpoint(name):
        return stored.start
    return adapter_base(name)


def chain(name: str) -> list[str]:
    """Return the whole model beneath this one, and then each adapter or checkpoint that lies over it."""
    if base := base_of(name):
        return [*chain(base), name]
    return [name]


def root_of(name: str) -> str:
    return chain(name)[0]


def tokenizer_source(name: str) -> str:
    """Return the nearest model in the chain that has a tokenizer of its own."""
    base = base_of(name)
    folder = str(adapter_folder(name) or name)
    if base and not Path(folder, "tokenizer_config.json").is_file():
        return tokenizer_source(base)
    return folder
