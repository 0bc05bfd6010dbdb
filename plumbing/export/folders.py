"""Write a model that is whole and on the host as a plain transformers folder, or its adapter as a plain peft folder."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from plumbing import disk, models
from plumbing.console import UserError, say
from plumbing.export import card, classifier, source_files
from plumbing.models import adapters, families, quantize, token_rows
from plumbing.storage import model_names, records

ExportDtype = Literal["fp32", "bf16"]


@dataclass(frozen=True)
class History:
    """This says where an exported model comes from."""

    start: models.ModelSpec  # the model that training began with, and the chat format of the training
    run: Path
    step: float = math.inf  # by default the run's last


def is_classifier(lm: PreTrainedModel) -> bool:
    return hasattr(lm, "score")


@contextlib.contextmanager
def _atomically(folder: Path) -> Iterator[Path]:
    try:
        with disk.atomically(folder) as partial:
            yield partial
            for path in partial.rglob("*"):
                if path.is_file():  # safetensors makes its files private.
                    path.chmod(partial.stat().st_mode & 0o666)
            disk.remove(folder)  # An export that was killed before it wrote model/ may have left one.
    except SafetensorError as error:
        raise UserError(f"cannot write {folder}: free some space and run the same command again ({error})") from None


def _write_card_and_notes(folder: Path, history: History, more_notes: Mapping[str, object]) -> None:
    """The notes say how the model was prompted, for the next stage of training."""
    card.write(folder, history.run, history.start.source, history.step)
    settings = records.read_settings(history.run) or {}
    notes = {**json.loads(settings.get(model_names.PROMPTING, "{}")), **more_notes}
    if notes:
        (folder / model_names.NOTES).write_text(json.dumps(notes, indent=1) + "\n")


def _save_weights(folder: Path, lm: PreTrainedModel, other_tensors: dict[str, Tensor], dtype: ExportDtype) -> None:
    if dtype == "bf16":
        kept_in_fp32 = lm._keep_in_fp32_modules_strict or ()  # such as a router's bias, as transformers would load it
        for name, parameter in lm.named_parameters():
            if not any(part in name for part in kept_in_fp32):
                parameter.data = parameter.data.bfloat16()
    state_dict = lm.state_dict() | other_tensors if other_tensors else None
    lm.save_pretrained(folder, state_dict=state_dict)


def _save_causal_lm(folder: Path, lm: PreTrainedModel, start: models.ModelSpec, dtype: ExportDtype) -> None:
    """Save it in its source's class, with any of the source's tensors that transformers does not load."""
    source_like = families.as_its_source(lm, start.source, start.args.trust_remote_code)
    # transformers loads generation settings that it refuses to save, such as `top_p` with no sampling.
    generation_config = lm.generation_config
    source_like.generation_config = transformers.GenerationConfig()
    _save_weights(folder, source_like, families.unloaded_tensors(source_like, start.source), dtype)
    generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    source_like.generation_config = generation_config


def _save_model_files(
    folder: Path, lm: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, start: models.ModelSpec, dtype: ExportDtype
) -> None:
    if is_classifier(lm):
        _save_weights(folder, lm, {}, dtype)
    else:
        _save_causal_lm(folder, lm, start, dtype)
    source_files.keep_config(folder, start.source, start.args.trust_remote_code)
    source_files.save_tokenizer(tokenizer, folder, start.source, start.args.trust_remote_code)
    families.copy_processor_files(start.source, folder)
    if start.args.quantize:
        quantize.save_factors(lm, folder)


def write_model(
    out: Path, lm: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, history: History, dtype: ExportDtype
) -> None:
    """Write the folder `out`, whole or not at all. A classifier and its tokenizer may first gain a pad token."""
    if is_classifier(lm):
        classifier.give_own_pad(lm, tokenizer, history.start.chat_format.stop_ids)
    with _atomically(out) as folder:
        _save_model_files(folder, lm, tokenizer, history.start, dtype)
        _write_card_and_notes(folder, history, more_notes={})


def write_adapter(
    lm: PreTrainedModel, trained: Mapping[str, Tensor], tokenizer: PreTrainedTokenizerFast, history: History
) -> PreTrainedModel:
    """Write RUN/adapter, and RUN/base if the adapter needs a base of its own. Return the merged model.

    `lm` is the starting model, with no adapters yet. Their weights are among `trained`.
    """
    start = history.start
    run = history.run
    start_config = models.load_config(start.source, start.args.trust_remote_code).get_text_config()
    start_pad_id = getattr(start_config, "pad_token_id", None)
    is_reward = "score.weight" in trained
    if is_reward:
        tokenizer = classifier.tokenizer_for_adapter(tokenizer, start.chat_format.stop_ids, start_pad_id)

    # The adapter may go on weights that exist nowhere else: merged with another adapter, or with new or trained tokens.
    has_new_weights = (
        start.source.base is not None
        or len(tokenizer) > start_config.vocab_size
        or any(name.endswith(token_rows.NAME) for name in trained)
    )
    has_other_pad_id = is_reward and start_pad_id not in (None, tokenizer.pad_token_id)  # peft takes its base's.
    base = model_names.as_a_base(start.source, run)
    notes = {}
    if has_new_weights or has_other_pad_id:
        if is_reward:
            lm.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        with _atomically(run / "base") as folder:
            _save_model_files(folder, lm, tokenizer, start, "fp32")
        if not has_new_weights:  # Our own code needs no pad id, so it can share the weights of the original.
            notes["base"] = base
        base = model_names.as_a_base(model_names.in_folder(run / "base"), run)
        say(f"the adapter goes on {run / 'base'}")

    config = adapters.config(lm, start.args.lora_rank, start.args.lora_alpha, start.args.lora_experts)
    config.task_type = "SEQ_CLS" if is_reward else "CAUSAL_LM"
    peft_model = adapters.import_peft().get_peft_model(lm, config)
    lm.load_state_dict({name: weight for name, weight in trained.items() if "lora_" in name}, strict=False)
    config.base_model_name_or_path, config.revision = base
    with _atomically(run / "adapter") as folder:
        peft_model.save_pretrained(folder, save_embedding_layers=False)
        source_files.save_tokenizer(tokenizer, folder, start.source, start.args.trust_remote_code)
        _write_card_and_notes(folder, history, notes)
        quantize.save_kind(start.args.quantize, folder)
        if hasattr(lm.config, "score_mean"):
            (folder / "score_mean.json").write_text(str(lm.config.score_mean))
    return adapters.merged(peft_model)
