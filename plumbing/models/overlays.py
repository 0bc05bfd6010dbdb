"""What lies over a whole model: a LoRA adapter, or a run's checkpoint. Each is merged into the weights on the host."""

import json
import re
from pathlib import Path
from typing import Any

from plumbing.chat import templates
from plumbing.console import UserError
from plumbing.models import adapters, quantize, token_rows
from plumbing.storage import checkpoints, model_names


def fit_embeddings(lm: Any, size: int) -> None:
    """Give tokens that a chat template added the mean embedding, the same on every rank and in every run."""
    known = len(lm.get_input_embeddings().weight)
    if size > known:
        lm.resize_token_embeddings(size, mean_resizing=False)
        for layer in filter(None, (lm.get_input_embeddings(), lm.get_output_embeddings())):
            layer.weight.data[known:] = layer.weight.data[:known].mean(0)


def _saved(folder: Path) -> dict[str, Any]:
    """On the host: left to itself, peft would use the first GPU on every rank."""
    return adapters.import_peft().load_peft_weights(str(folder), device="cpu")


def labels(name: str) -> int | None:
    """The outputs of an overlay's own score head, if it has one."""
    if found := model_names.checkpoint(name):
        return 1 if found.is_reward else None
    head = _saved(Path(str(model_names.adapter_folder(name)))).get("base_model.model.score.weight")
    return None if head is None else len(head)


def _adapter(lm: Any, folder: Path) -> Any:
    peft, name, saved = adapters.import_peft(), str(folder), _saved(folder)
    settings = json.loads((folder / "adapter_config.json").read_text())
    adapters.refuse_unless_mergeable(settings, name)
    quantize.round_weights(lm, quantize.kind_of(folder))
    if adapters.merge_renamed(lm, folder, saved):
        return lm
    adapter = peft.PeftConfig.from_pretrained(name)
    adapter.task_type = adapter.task_type if "base_model.model.score.weight" in saved else None
    wrapped = peft.PeftModel.from_pretrained(lm, name, config=adapter, torch_device="cpu")
    is_simple = adapters.is_plain(settings) and all(re.search(r"\.\d+\..*lora_|score\.weight", key) for key in saved)
    return adapters.merged(wrapped) if is_simple else adapters.merged_and_checked(wrapped, name)


def _checkpoint(lm: Any, found: model_names.Checkpoint, tokenizer: Any) -> Any:
    """What its run would have exported at that step."""
    is_classifier, rank = hasattr(lm, "score"), found.settings["lora_rank"]
    if found.is_reward and not is_classifier:
        raise UserError(f"{found.path} is a reward model's checkpoint, which cannot write text: give a causal LM")
    quantize.round_weights(lm, found.settings.get("quantize"))
    wrapped = rank and adapters.import_peft().get_peft_model(
        lm, adapters.config(lm, rank, found.settings["lora_alpha"], found.settings.get("lora_experts", False))
    )
    if any(key.endswith(token_rows.NAME) for key in checkpoints.shapes(found.path)):
        token_rows.add(lm, templates.control_ids(tokenizer))
    only = f"{lm.base_model_prefix}." if is_classifier and not found.is_reward else ""  # a policy's trunk alone
    checkpoints.read_weights(found.path, "reward" if found.is_reward else "policy", lm, only)
    token_rows.merge(lm)
    if found.is_reward:
        lm.config.score_mean = found.score_mean()
    elif not is_classifier:
        lm.generation_config.eos_token_id = stop_ids(lm, tokenizer)
    return adapters.merged(wrapped) if wrapped else lm


def apply(lm: Any, name: str, tokenizer: Any) -> Any:
    fit_embeddings(lm, len(tokenizer))
    found = model_names.checkpoint(name)
    return _checkpoint(lm, found, tokenizer) if found else _adapter(lm, Path(str(model_names.adapter_folder(name))))


def as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def stop_ids(lm: Any, tokenizer: Any) -> list[int]:
    """The template's terminator, EOS, and whatever else the checkpoint stops on."""
    return list(dict.fromkeys(templates.stop_ids(tokenizer) + as_list(lm.generation_config.eos_token_id)))
