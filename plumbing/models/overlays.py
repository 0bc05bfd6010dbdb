"""What lies over a whole model: a LoRA adapter, or a run's checkpoint. Each is merged into the weights on the host."""

import json
import re
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from plumbing.chat.templates import ChatFormat
from plumbing.console import UserError
from plumbing.models import adapters, quantize, token_rows
from plumbing.storage import checkpoints
from plumbing.storage.model_names import Checkpoint, ModelSource

_SCORE_HEAD = "base_model.model.score.weight"  # as peft saves it


def fit_embeddings(lm: PreTrainedModel, vocabulary_size: int) -> None:
    """Give tokens that a chat template added the mean embedding, the same on every rank and in every run."""
    own_size = len(lm.get_input_embeddings().weight)
    if vocabulary_size <= own_size:
        return
    lm.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()):
        if layer is not None:
            layer.weight.data[own_size:] = layer.weight.data[:own_size].mean(0)


def _adapter_weights(folder: Path) -> dict[str, Tensor]:
    """Load them on the host. Left to itself, peft would use the first GPU on every rank."""
    return adapters.import_peft().load_peft_weights(str(folder), device="cpu")


def num_labels(source: ModelSource) -> int | None:
    """Return the number of outputs of the topmost score head that an overlay has, or None if no overlay has one."""
    for overlay in reversed(source.overlays):
        if overlay.checkpoint and overlay.checkpoint.is_reward:
            return 1
        if overlay.adapter:
            head = _adapter_weights(overlay.adapter).get(_SCORE_HEAD)
            if head is not None:
                return len(head)
    return None


def _merge_adapter(lm: PreTrainedModel, folder: Path) -> PreTrainedModel:
    peft = adapters.import_peft()
    name = str(folder)
    weights = _adapter_weights(folder)
    settings = json.loads((folder / "adapter_config.json").read_text())
    adapters.refuse_unless_mergeable(settings, name)
    quantize.round_weights(lm, quantize.kind_of(folder))
    if adapters.merge_renamed(lm, folder, weights):
        return lm

    config = peft.PeftConfig.from_pretrained(name)
    if _SCORE_HEAD not in weights:
        config.task_type = None
    peft_model = peft.PeftModel.from_pretrained(lm, name, config=config, torch_device="cpu")
    is_in_blocks_and_head = all(re.search(r"\.\d+\..*lora_|score\.weight", key) for key in weights)
    if adapters.is_plain(settings) and is_in_blocks_and_head:
        return adapters.merged(peft_model)
    return adapters.merged_and_checked(peft_model, name)


def _merge_checkpoint(lm: PreTrainedModel, checkpoint: Checkpoint, chat_format: ChatFormat) -> PreTrainedModel:
    """Return the model that the checkpoint's run would have exported at that step."""
    settings = checkpoint.settings
    is_classifier = hasattr(lm, "score")
    if checkpoint.is_reward and not is_classifier:
        raise UserError(f"{checkpoint.path} is a reward model's checkpoint, which cannot write text: give a causal LM")

    # Give the model the layers that it had in training.
    quantize.round_weights(lm, settings.get("quantize"))
    peft_model = None
    if settings["lora_rank"]:
        config = adapters.config(lm, settings["lora_rank"], settings["lora_alpha"], settings.get("lora_experts", False))
        peft_model = adapters.import_peft().get_peft_model(lm, config)
    if any(key.endswith(token_rows.NAME) for key in checkpoints.shapes(checkpoint.path)):
        token_rows.add(lm, chat_format.control_ids)

    if checkpoint.is_reward:
        checkpoints.read_weights(checkpoint.path, "reward", lm, "")
        lm.config.score_mean = checkpoint.score_mean()
    elif is_classifier:  # It takes the policy's trunk alone.
        checkpoints.read_weights(checkpoint.path, "policy", lm, f"{lm.base_model_prefix}.")
    else:
        checkpoints.read_weights(checkpoint.path, "policy", lm, "")
        lm.generation_config.eos_token_id = stop_ids(lm, chat_format)
    token_rows.merge(lm)
    return lm if peft_model is None else adapters.merged(peft_model)


def apply(lm: PreTrainedModel, overlay: ModelSource, tokenizer: PreTrainedTokenizerFast) -> PreTrainedModel:
    """Merge one adapter or checkpoint into the model beneath it. `tokenizer` is the overlay's."""
    fit_embeddings(lm, len(tokenizer))
    if overlay.checkpoint:
        return _merge_checkpoint(lm, overlay.checkpoint, ChatFormat(tokenizer))
    assert overlay.adapter, "an overlay is a checkpoint or an adapter"
    return _merge_adapter(lm, overlay.adapter)


def as_list(ids: int | list[int] | None) -> list[int]:
    """Return a config's `eos_token_id` as a list."""
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)


def stop_ids(lm: PreTrainedModel, chat_format: ChatFormat) -> list[int]:
    """Return the ids of the template's terminator, of EOS, and of whatever else the model stops on."""
    return list(dict.fromkeys(chat_format.stop_ids + as_list(lm.generation_config.eos_token_id)))
