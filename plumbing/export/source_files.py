"""An export's config and tokenizer in its source's own spelling, which older versions of transformers can read.

transformers writes both in its newest form. So we have it write the source's too, and apply only the difference.
"""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedTokenizerFast

from plumbing.console import warn
from plumbing.storage.model_names import ModelSource, in_folder

_Json = dict[str, Any]
_TOKENIZER_CONFIG = "tokenizer_config.json"
_VOCABULARY_FILES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model")
_FILES_WITH_ADDED_TOKENS = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json")
_ABOUT_THIS_LOAD = ("is_local", "local_files_only")  # transformers adds these keys to a tokenizer's config.


def _read(path: Path | None) -> _Json:
    if path is None or not path.is_file():
        return {}
    return json.loads(path.read_bytes())


def _write(path: Path, content: _Json) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _with_changes(source: _Json, before: _Json, after: _Json) -> _Json:
    """Return `source` with the changes that lead from `before` to `after`."""
    removed = before.keys() - after.keys()
    result = {key: value for key, value in source.items() if key not in removed}
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        if all(isinstance(version.get(key), dict) for version in (source, before, after)):
            result[key] = _with_changes(source[key], before[key], value)
        else:
            result[key] = value
    if "torch_dtype" in source and "dtype" in after:  # Older versions of transformers know only the first name.
        result["torch_dtype"] = after["dtype"]
    return result


def _config_as_loaded(model: ModelSource, trust_remote_code: bool) -> _Json:
    config = model.load(transformers.AutoConfig, trust_remote_code=trust_remote_code)
    return json.loads(config.to_json_string())


def keep_config(folder: Path, start: ModelSource, trust_remote_code: bool) -> None:
    """Write the config that is in `folder` again, in the spelling of the model `start`, if it then loads the same."""
    root = start.root
    path = folder / "config.json"
    source = _read(root.file(path.name))
    ours = _read(path)
    if source.get("model_type") != ours.get("model_type"):  # The export is a multimodal model's text part alone.
        return
    wanted = _config_as_loaded(in_folder(folder), trust_remote_code)
    _write(path, _with_changes(source, _config_as_loaded(root, trust_remote_code), ours))
    if _config_as_loaded(in_folder(folder), trust_remote_code) != wanted:
        _write(path, ours)
        warn(f"the export's config cannot keep the keys of {root.name}, so an older transformers may misread it")


@dataclass(frozen=True)
class _LoadedTokenizer:
    """This is a tokenizer as transformers understands it, whatever the spelling of its files."""

    config: _Json
    backend: _Json  # tokenizer.json
    special_tokens: _Json
    template: object

    def has_tokens_of(self, other: "_LoadedTokenizer") -> bool:
        return self.backend == other.backend and self.special_tokens == other.special_tokens


def _tokenizer_as_loaded(model: ModelSource, trust_remote_code: bool) -> _LoadedTokenizer:
    tokenizer = model.load(transformers.AutoTokenizer, trust_remote_code=trust_remote_code)
    with tempfile.TemporaryDirectory() as saved:
        tokenizer.save_pretrained(saved)
        return _LoadedTokenizer(
            config=_read(Path(saved, _TOKENIZER_CONFIG)),
            backend=_read(Path(saved, "tokenizer.json")),
            special_tokens=tokenizer.special_tokens_map,
            template=tokenizer.chat_template,
        )


def save_tokenizer(
    tokenizer: PreTrainedTokenizerFast, folder: Path, start: ModelSource, trust_remote_code: bool
) -> None:
    """Save the tokenizer, in the files and the spelling of the model `start` if it then loads the same."""
    tokenizer.save_pretrained(folder)
    origin = start.tokenizer_source
    source_config = _read(origin.file(_TOKENIZER_CONFIG))
    if source_config.get("backend"):  # The source is in the newest form already.
        return
    our_config = _read(folder / _TOKENIZER_CONFIG)
    source = _tokenizer_as_loaded(origin, trust_remote_code)
    wanted = _tokenizer_as_loaded(in_folder(folder), trust_remote_code)

    config = _with_changes(source_config, source.config, our_config)
    if not (folder / "config.json").exists():  # In an adapter's folder, no model's type implies the class.
        config.setdefault("tokenizer_class", our_config["tokenizer_class"])
    outdated_keys = list(_ABOUT_THIS_LOAD)
    reusable_files = list(_VOCABULARY_FILES)
    if source.has_tokens_of(wanted):
        reusable_files += _FILES_WITH_ADDED_TOKENS
    else:
        outdated_keys.append("added_tokens_decoder")
    if source.template != wanted.template:
        outdated_keys.append("chat_template")
    _write(folder / _TOKENIZER_CONFIG, {key: value for key, value in config.items() if key not in outdated_keys})

    copies = []
    for filename in reusable_files:
        if path := origin.file(filename):
            copies.append(shutil.copyfile(path, folder / filename))

    result = _tokenizer_as_loaded(in_folder(folder), trust_remote_code)
    if not result.has_tokens_of(wanted) or result.template != wanted.template:
        for copy in copies:
            copy.unlink()
        tokenizer.save_pretrained(folder)
        warn(f"the export cannot keep the tokenizer files of {origin.name}, so an older transformers may not load it")
