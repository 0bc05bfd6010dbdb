"""Write a trained model as a plain transformers folder, and a LoRA adapter as a plain peft folder.

A run does this when it ends. For an earlier step:

    python -m plumbing.export runs/dpo/checkpoints/step-200 --out models/dpo-200
"""

import copy
from pathlib import Path

import torch
import torch.distributed as dist
import tyro
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast

import common
from plumbing import launch, models
from plumbing.chat.templates import ChatFormat
from plumbing.console import UserError, say
from plumbing.export import classifier, folders
from plumbing.export.folders import ExportDtype, History
from plumbing.models import memory, quantize, token_rows
from plumbing.storage import identity, model_names, records


def _refuse_changed_start(start: models.ModelSpec, out: Path) -> None:
    """The configs, and any frozen weights, come from the starting model, which may have changed as the run trained."""
    settings = records.read_settings(out) or {}
    stored_id = settings.get(records.ID + "model")
    if not stored_id:
        return
    weights_then, configs_then = stored_id.split("+")
    weights_now, configs_now = identity.of(start.source).split("+")
    has_frozen_weights = start.args.lora_rank or start.args.train_top_layers
    if configs_then != configs_now or (has_frozen_weights and weights_then != weights_now):
        raise UserError(
            f"{start.source.name} has changed since this run began: restore it, and run the same command again"
        )


def _load_start_again(model: common.Policy | common.Scorer, start: models.ModelSpec) -> PreTrainedModel:
    """Return the starting model on the host, in fp32, with the frozen weights that `model` computed with."""
    lm = models.load_start(start, isinstance(model, common.Scorer), torch.float32)
    quantize.round_weights(lm, start.args.quantize)
    if layers := token_rows.layers_with(model):
        token_rows.add(lm, layers[0].token_ids.tolist())
    return lm


def _gather_trained(sharded: nn.Module, lm: PreTrainedModel | None) -> dict[str, Tensor]:
    """Put the trained weights in `lm`, which only rank 0 has. Return them there, with any adapters, which `lm` lacks.

    They go a tensor at a time, each in place of its starting value, so that the host holds only one model.
    """
    parameters_of_lm = {} if lm is None else dict(lm.named_parameters())
    trained = {}
    for name, parameter in sharded.named_parameters():
        if not parameter.requires_grad:
            continue
        full = memory.full_tensor(parameter.detach())  # Every rank takes part in this.
        if lm is not None:
            trained[name] = full.cpu()
        if name in parameters_of_lm:
            parameters_of_lm[name].data = trained[name]
    return trained


def _end_as_in_training(lm: PreTrainedModel, chat_format: ChatFormat) -> PreTrainedTokenizerFast:
    """Make transformers' own classes score, or stop generating, at the token where training did.

    Return the tokenizer to export. It is a copy, since a chat format's own must not change.
    """
    tokenizer = copy.deepcopy(chat_format.tokenizer)
    if folders.is_classifier(lm):
        classifier.end_at_terminator(tokenizer, chat_format.stop_ids[0])
        return tokenizer
    lm.generation_config.eos_token_id = models.stop_ids(lm, chat_format)
    pad_id = lm.generation_config.pad_token_id
    if pad_id is not None and pad_id < 0:  # `generate` would look its embedding up.
        lm.generation_config.pad_token_id = None
    return tokenizer


def save(model: common.Policy | common.Scorer, start: models.ModelSpec, out: Path, score_mean: float = 0.0) -> None:
    """Write `out/model` in the run's --export-dtype, last of all, so that it marks a finished run.

    Rank 0 loads the starting model again and puts the trained tensors in, which leaves no trace of FSDP.
    `score_mean` is a reward model's.
    """
    lm = None
    with launch.together():
        if dist.get_rank() == 0:
            _refuse_changed_start(start, out)
            lm = _load_start_again(model, start)
    trained = _gather_trained(model.lm, lm)
    with launch.together():
        if lm is not None:
            token_rows.merge(lm)
            if isinstance(model, common.Scorer):
                lm.config.score_mean = score_mean
            tokenizer = _end_as_in_training(lm, start.chat_format)
            history = History(start, run=out)
            if start.args.lora_rank:
                lm = folders.write_adapter(lm, trained, tokenizer, history)
            settings = records.read_settings(out) or {}
            folders.write_model(out / "model", lm, tokenizer, history, settings.get("export_dtype", "fp32"))
    say(f"saved {out / 'model'}")


def _write_checkpoint(name: Path, out: Path, trust_remote_code: bool, dtype: ExportDtype) -> None:
    checkpoint = model_names.checkpoint_at(name)
    if checkpoint is None:
        raise UserError(f"{name} is no checkpoint: name RUN/checkpoints/step-N")
    source = models.resolve(str(name))
    assert source.base, "a checkpoint lies over the model that its run started from"
    identity.check(source)
    folder = out.resolve()
    for path in (folder, Path(f"{folder}.partial")):
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise UserError(f"{path} is already there: remove it, or choose another --out")
    if folder == checkpoint.run / "model":
        raise UserError(f"{out} would mark that run as finished: choose another --out")

    chat_format = ChatFormat(models.stored_tokenizer(source, trust_remote_code))
    lm, _ = models.load_weights(source, checkpoint.is_reward, torch.float32, trust_remote_code)
    tokenizer = _end_as_in_training(lm, chat_format)
    quantized_to = checkpoint.settings.get("quantize")
    args = models.ModelArgs(checkpoint.start, trust_remote_code=trust_remote_code, quantize=quantized_to)
    start = models.ModelSpec(source.base, args, chat_format)
    folders.write_model(folder, lm, tokenizer, History(start, checkpoint.run, checkpoint.step), dtype)


def save_checkpoint(
    checkpoint: Path, /, out: Path, trust_remote_code: bool = False, export_dtype: ExportDtype = "fp32"
) -> None:
    """Write a checkpoint as a plain transformers folder, with any LoRA adapter merged in.

    Args:
        checkpoint: RUN/checkpoints/step-N, or RUN/best.
        out: A new folder.
        trust_remote_code: Run the Python code that comes with the model.
        export_dtype: bf16 is half the size, and rounds away part of a small update.
    """
    launch.start(0)
    launch.on_rank_zero(_write_checkpoint, checkpoint, out, trust_remote_code, export_dtype)
    say(f"saved {out}")


def cli() -> None:
    with launch.clean_exit():
        tyro.cli(save_checkpoint)
