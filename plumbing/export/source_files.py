"""An export's config and tokenizer in its source's own spelling, which older versions of transformers can read.

transformers writes both in its newest form. So we have it write the source's too, and apply only the difference.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import transformers

from plumbing.console import warn
from plumbing.storage import model_names

_SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_VOCABULARY = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model")
_ADDED = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json")  # these also list the added tokens


def _read(path: Path | None) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path and path.is_file() else {}


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _with_changes(source: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in source.items() if key in after or key not in before}
    for key, value in after.items():
        if key not in before or before[key] != value:
            are_nested = all(isinstance(each.get(key), dict) for each in (source, before, after))
            kept[key] = _with_changes(source[key], before[key], value) if are_nested else value
    return kept | ({"torch_dtype": after["dtype"]} if "torch_dtype" in source and "dtype" in after else {})


def keep_config(folder: Path, start: str, trust_remote_code: bool) -> None:
    root, path = model_names.root_of(start), folder / "config.json"
    source, ours = _read(model_names.file(root, path.name)), _read(path)

    def as_loaded(name: str | Path) -> dict[str, Any]:
        config = model_names.load(transformers.AutoConfig, str(name), trust_remote_code=trust_remote_code)
        return json.loads(config.to_json_string())

    if source.get("model_type") != ours.get("model_type"):  # a multimodal model's text part alone
        return
    wanted = as_loaded(folder)
    _write(path, _with_changes(source, as_loaded(root), ours))
    if as_loaded(folder) != wanted:
        _write(path, ours)
        warn(f"the export's config cannot keep the keys of {root}, so an older transformers may misread it")


def save_tokenizer(tokenizer: Any, folder: Path, start: str, trust_remote_code: bool) -> None:
    tokenizer.save_pretrained(folder)
    name, ours = model_names.tokenizer_source(start), _read(folder / _SETTINGS)
    source = _read(model_names.file(name, _SETTINGS))
    if source.get("backend"):  # it is in the newest form already
        return

    def as_loaded(place: str | Path) -> dict[str, Any]:
        loaded = model_names.load(transformers.AutoTokenizer, str(place), trust_remote_code=trust_remote_code)
        with tempfile.TemporaryDirectory() as saved:
            loaded.save_pretrained(saved)
            files = {file: _read(Path(saved, file)) for file in (_SETTINGS, "tokenizer.json")}
        return files | {"tokens": loaded.special_tokens_map, _TEMPLATE: loaded.chat_template}

    before, wanted = as_loaded(name), as_loaded(folder)
    same_tokens = all(before[part] == wanted[part] for part in ("tokenizer.json", "tokens"))
    outdated = ["added_tokens_decoder"] * (not same_tokens) + ["chat_template"] * (
        before[_TEMPLATE] != wanted[_TEMPLATE]
    )
    settings = _with_changes(source, before[_SETTINGS], ours)
    if not (folder / "config.json").exists():  # an adapter's folder, where no model's type implies the class
        settings.setdefault("tokenizer_class", ours["tokenizer_class"])
    settings = {key: value for key, value in settings.items() if key not in [*outdated, "is_local", "local_files_only"]}
    copied = {file: path for file in (*_VOCABULARY, *_ADDED * same_tokens) if (path := model_names.file(name, file))}
    for file, path in copied.items():
        shutil.copyfile(path, folder / file)
    _write(folder / _SETTINGS, settings)
    found = as_loaded(folder)
    if any(found[part] != wanted[part] for part in ("tokenizer.json", "tokens", _TEMPLATE)):
        for file in copied:
            (folder / file).unlink()
        tokenizer.save_pretrained(folder)
        warn(f"the export cannot keep the tokenizer files of {name}, so an older transformers may not load it")
