"""Write a trained model as a plain transformers folder, and a LoRA adapter as a plain peft folder.

A run does this when it ends. For an earlier step:

    python -m plumbing.export runs/dpo/checkpoints/step-200 --out models/dpo-200
"""

import contextlib
import copy
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
import transformers
import tyro
from safetensors import SafetensorError
from torch import Tensor

import common
from plumbing import disk, launch, models
from plumbing.chat import templates
from plumbing.console import UserError, say
from plumbing.export import card, source_files
from plumbing.models import adapters, families, memory, quantize, token_rows
from plumbing.storage import identity, model_names, records


def _gather_trained(trained: Any, lm: Any) -> dict[str, Tensor]:
    """Into rank 0's `lm`, a tensor at a time, so that its host holds one model. Returns them, and any adapters."""
    own, weights = dict(lm.named_parameters()) if lm else {}, {}
    for name, parameter in trained.named_parameters():
        if parameter.requires_grad:
            whole = memory.full_tensor(parameter.detach())
            if lm:
                weights[name] = whole.cpu()
            if name in own:
                own[name].data = weights[name]
    return weights


@contextlib.contextmanager
def _atomically(folder: Path) -> Iterator[Path]:
    try:
        with disk.atomically(folder) as partial:
            yield partial
            for file in filter(Path.is_file, partial.rglob("*")):  # safetensors makes its own private
                file.chmod(partial.stat().st_mode & 0o666)
            disk.remove(folder)  # left by an export that was killed before it wrote model/
    except SafetensorError as error:
        raise UserError(f"cannot write {folder}: free some space and run the same command again ({error})") from None


def _end_at_terminator(tokenizer: Any) -> None:
    """A classifier reads the last token. We train it on the terminator, so the template must add nothing after."""
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], tokenize=False
    )
    _, found, tail = text.rpartition(tokenizer.decode(templates.stop_ids(tokenizer)[:1]))
    if found and tail:
        template = tokenizer.get_chat_template().removesuffix("\n")  # jinja drops a last newline
        tokenizer.chat_template = (
            "{% set whole %}" + template + "{% endset %}"
            f"{{{{ whole if add_generation_prompt else whole.removesuffix({tail!r}) }}}}"
        )


def _give_own_pad(lm: Any, tokenizer: Any) -> None:
    """A classifier finds the last token by skipping the pad id, which must not be a terminator."""
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id in templates.stop_ids(tokenizer):
        tokenizer.add_special_tokens({"pad_token": "<|reward_pad|>"})
        if len(tokenizer) > len(lm.get_input_embeddings().weight):
            lm.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            lm.get_input_embeddings().weight.data[tokenizer.pad_token_id] = 0
    lm.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"


def _for_a_reward_adapter(tokenizer: Any, base_pad_id: int | None) -> Any:
    """An adapter cannot add an embedding. So it pads with a special token that is there, and is no terminator."""
    tokenizer, stops = copy.deepcopy(tokenizer), templates.stop_ids(tokenizer)
    special = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
    choices = (base_pad_id, tokenizer.pad_token_id, *special)
    pad_id = next((number for number in choices if number in range(len(tokenizer)) and number not in stops), None)
    tokenizer.pad_token = None if pad_id is None else tokenizer.convert_ids_to_tokens(pad_id)
    tokenizer.padding_side = "right"
    return tokenizer


def _describe(folder: Path, run: Path, start: str, step: float, **more: Any) -> None:
    """The card, and our notes of how the model was prompted."""
    card.write(folder, run, start, step)
    if notes := json.loads((records.read_settings(run) or {}).get(model_names.PROMPTING, "{}")) | more:
        (folder / model_names.NOTES).write_text(json.dumps(notes, indent=1) + "\n")


def _save_weights(folder: Path, lm: Any, others: dict[str, Tensor], dtype: str) -> None:
    exact = lm._keep_in_fp32_modules_strict or ()  # such as a router's bias, as transformers would load it
    for name, parameter in lm.named_parameters():
        if dtype == "bf16" and not any(part in name for part in exact):
            parameter.data = parameter.data.bfloat16()
    lm.save_pretrained(folder, state_dict=lm.state_dict() | others if others else None)


def _fill(folder: Path, lm: Any, tokenizer: Any, start: models.ModelArgs, dtype: str = "fp32") -> None:
    if hasattr(lm, "score"):
        _save_weights(folder, lm, {}, dtype)
    else:  # transformers loads generation settings that it will not save, such as `top_p` with no sampling
        whole, settings = families.as_its_source(lm, start.model, start.trust_remote_code), lm.generation_config
        whole.generation_config = transformers.GenerationConfig()
        _save_weights(folder, whole, families.unloaded_tensors(whole, start.model), dtype)
        settings.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
        whole.generation_config = settings
    source_files.keep_config(folder, start.model, start.trust_remote_code)
    source_files.save_tokenizer(tokenizer, folder, start.model, start.trust_remote_code)
    families.copy_processor_files(start.model, folder)
    if start.quantize:
        quantize.save_factors(lm, folder)


def _save_adapter(lm: Any, weights: dict[str, Tensor], args: models.ModelArgs, tokenizer: Any, out: Path) -> Any:
    """Returns the merged model."""
    stored = models.load_config(args.model, args.trust_remote_code).get_text_config()
    is_reward, base_pad_id, notes = "score.weight" in weights, getattr(stored, "pad_token_id", None), {}
    tokenizer = _for_a_reward_adapter(tokenizer, base_pad_id) if is_reward else tokenizer
    # The adapter may go on a model that exists nowhere else: merged with another, or with new or trained tokens.
    is_new = model_names.base_of(args.model) or len(tokenizer) > stored.vocab_size
    is_new = is_new or any(name.endswith(token_rows.NAME) for name in weights)
    base = model_names.as_a_base(args.model, out)
    if is_new or (is_reward and base_pad_id not in (None, tokenizer.pad_token_id)):  # peft takes its base's pad id
        if is_reward:
            lm.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        with _atomically(out / "base") as folder:
            _fill(folder, lm, tokenizer, args)
        notes = {} if is_new else {"base": base}  # we score by length, and can share the weights of the original
        base = model_names.as_a_base(str(out / "base"), out)
        say(f"the adapter goes on {out / 'base'}")
    config = adapters.config(lm, args.lora_rank, args.lora_alpha, args.lora_experts)
    config.task_type = "SEQ_CLS" if is_reward else "CAUSAL_LM"
    wrapped = adapters.import_peft().get_peft_model(lm, config)
    lm.load_state_dict({name: weight for name, weight in weights.items() if "lora_" in name}, strict=False)
    config.base_model_name_or_path, config.revision = base
    with _atomically(out / "adapter") as folder:
        wrapped.save_pretrained(folder, save_embedding_layers=False)
        source_files.save_tokenizer(tokenizer, folder, args.model, args.trust_remote_code)
        _describe(folder, out, args.model, math.inf, **notes)
        quantize.save_kind(args.quantize, folder)
        if hasattr(lm.config, "score_mean"):
            (folder / "score_mean.json").write_text(str(lm.config.score_mean))
    return adapters.merged(wrapped)


def _check_start(args: models.ModelArgs, out: Path) -> None:
    """The configs, and any frozen weights, come from the starting model, which may have changed as the run trained."""
    then, now = (records.read_settings(out) or {}).get(records.ID + "model"), identity.of(args.model)
    first = 0 if args.lora_rank or args.train_top_layers else 1  # an id is WEIGHTS+CONFIGS
    if then and then.split("+")[first:] != now.split("+")[first:]:
        raise UserError(f"{args.model} has changed since this run began: restore it, and run the same command again")


def _settle(lm: Any, tokenizer: Any) -> None:
    """Make transformers' own classes score and stop as training did."""
    if hasattr(lm, "score"):
        return _end_at_terminator(tokenizer)
    lm.generation_config.eos_token_id = models.stop_ids(lm, tokenizer)
    if (lm.generation_config.pad_token_id or 0) < 0:  # `generate` would look it up
        lm.generation_config.pad_token_id = None


def _write(out: Path, lm: Any, tokenizer: Any, start: models.ModelArgs, dtype: str, run: Path, step: float) -> None:
    if hasattr(lm, "score"):
        _give_own_pad(lm, tokenizer)
    with _atomically(out) as folder:
        _fill(folder, lm, tokenizer, start, dtype)
        _describe(folder, run, start.model, step)


def save(
    model: common.Policy | common.Scorer, args: models.ModelArgs, tokenizer: Any, out: Path, score_mean: float = 0.0
) -> None:
    """Write `out/model` in the run's --export-dtype, last of all, so that it marks a finished run.

    Rank 0 loads the starting model again and puts the trained tensors in, which leaves no trace of FSDP.
    `score_mean` is a reward model's.
    """
    classifier, lm, tokenizer = isinstance(model, common.Scorer), None, copy.deepcopy(tokenizer)
    with launch.together():
        if dist.get_rank() == 0:
            _check_start(args, out)
            lm = models.load_start(args, tokenizer, classifier, torch.float32)
            quantize.round_weights(lm, args.quantize)
            for layer in token_rows.layers_with(model)[:1]:
                token_rows.add(lm, layer.token_ids.tolist())
    weights = _gather_trained(model.lm, lm)
    with launch.together():
        if lm:
            token_rows.merge(lm)
            if classifier:
                lm.config.score_mean = score_mean
            _settle(lm, tokenizer)
            if args.lora_rank:
                lm = _save_adapter(lm, weights, args, tokenizer, out)
            dtype = (records.read_settings(out) or {}).get("export_dtype", "fp32")
            _write(out / "model", lm, tokenizer, args, dtype, out, math.inf)
    say(f"saved {out / 'model'}")


def _write_checkpoint(checkpoint: Path, out: Path, trust_remote_code: bool, dtype: str) -> None:
    found, folder = model_names.checkpoint(checkpoint), out.resolve()
    if found is None:
        raise UserError(f"{checkpoint} is no checkpoint: name RUN/checkpoints/step-N")
    identity.check(found)
    for path in (folder, Path(f"{folder}.partial")):
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise UserError(f"{path} is already there: remove it, or choose another --out")
    if folder == found.run / "model":
        raise UserError(f"{out} would mark that run as finished: choose another --out")
    tokenizer = models.stored_tokenizer(str(checkpoint), trust_remote_code)
    lm, _ = models.load_pretrained(str(checkpoint), found.is_reward, torch.float32, trust_remote_code)
    _settle(lm, tokenizer)
    start = models.ModelArgs(found.start, trust_remote_code=trust_remote_code, quantize=found.settings.get("quantize"))
    _write(folder, lm, tokenizer, start, dtype, found.run, found.step)


def save_checkpoint(
    checkpoint: Path, /, out: Path, trust_remote_code: bool = False, export_dtype: Literal["fp32", "bf16"] = "fp32"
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
