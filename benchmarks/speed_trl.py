"""TRL's side of speed.py, gpu.py and learning.py. It is given our token ids, and on a CPU our matrix products."""

import functools
import inspect
import json
import os
import tempfile
from collections.abc import Callable
from typing import Any

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1", "WANDB_MODE": "disabled"}

import datasets
import torch
import transformers
import trl
from trl import DPOTrainer, RewardTrainer, SFTTrainer

from benchmarks.jobs import REPLY, Job, Result, Row, even_share, load, now, peak_gib, serve, time_steps, warm_up
from fastpath import products

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SETTINGS = {
    "output_dir": tempfile.gettempdir(),  # nothing is saved
    "use_cpu": not torch.cuda.is_available(),
    "bf16": torch.cuda.is_available(),
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "lr_scheduler_type": "constant",
    "save_strategy": "no",
    "logging_steps": 1,
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


class _Clock(transformers.TrainerCallback):
    """Notes when training begins and each step ends."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.marks.append(now())

    on_train_begin = on_step_end


class _DPOOnIds(DPOTrainer):
    """Takes rows that are already tokenised, and times the reference pass, which TRL may run before `train`."""

    reference_seconds = 0.0

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        return dataset

    def compute_ref_log_probs(self, *args: Any) -> Any:
        started = now()
        logprobs = super().compute_ref_log_probs(*args)
        self.reference_seconds += now() - started
        return logprobs


def _model(name: str, classifier: bool = False) -> Any:
    products.use_in(lm := load(name, classifier).to(_DEVICE))
    return lm


def _warm_adamw(job: Job, lms: list[Any]) -> tuple[torch.optim.Optimizer, None]:
    optimizer = torch.optim.AdamW(lms[0].parameters(), job.lr, weight_decay=0, fused=True)
    warm_up(job, lms, optimizer)
    return optimizer, None


def _in_turns(turns: int, prompts: list[list[int]], sample: Callable[[Any], Any]) -> tuple[list, list]:
    """In rounds, each on the whole context, as TRL's tool loop has it. Returns the ids, and which were sampled."""
    replies: list[list[int]] = [[] for _ in prompts]
    masks: list[list[int]] = [[] for _ in prompts]
    for turn in range(1, turns + 1):
        added = REPLY * (turn < turns)
        for reply, mask, ids in zip(replies, masks, sample([p + r for p, r in zip(prompts, replies)])):
            reply += ids + added
            mask += [1] * len(ids) + [0] * len(added)
    return replies, masks


def _generate(lm: Any, lengths: list[int], prompts: list[list[int]]) -> list[list[int]]:
    """Replies of exactly these lengths, in one batch."""
    rows = list(map(torch.tensor, prompts))
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(_DEVICE)
    ends = torch.tensor(lengths, device=_DEVICE) + ids.shape[1]
    criteria = transformers.StoppingCriteriaList([lambda so_far, *_, **__: so_far.shape[1] >= ends])
    lm.generation_config = transformers.GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)
    output = lm.generate(
        ids.clamp(min=0), attention_mask=ids >= 0, stopping_criteria=criteria, max_new_tokens=max(lengths)
    )
    return [reply[:length] for reply, length in zip(output[:, ids.shape[1] :].tolist(), lengths)]


def _sample(job: Job, lm: Any, step: int) -> Result:
    rows, sampled = job.batches[step], 0
    for part in (rows[i : i + job.micro] for i in range(0, len(rows), job.micro)):
        sample = functools.partial(_generate, lm, [len(row["answers"][0]) for row in part])
        sampled += sum(map(sum, _in_turns(job.turns, [row["prompt"] for row in part], sample)[1]))
    return {"sampled": sampled}


def _tokenizer(name: str, used: set[int]) -> Any:
    """TRL masks by the pad id, so that must be a token that no row has."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    free = max(set(range(len(tokenizer))) - used - set(tokenizer.all_special_ids))
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(free)
    return tokenizer


def _columns(stage: str, row: Row) -> dict[str, list[int]]:
    prompt, answers = row["prompt"], row["answers"]
    if stage == "sft":
        labels = [token if scored else -100 for token, scored in zip(answers[0], row["targets"][0])]
        return {"input_ids": prompt + answers[0], "labels": [-100] * len(prompt) + labels}
    if stage == "reward":
        return {"chosen_ids": prompt + answers[0], "rejected_ids": prompt + answers[1]}
    return {"prompt_ids": prompt, "chosen_ids": answers[0], "rejected_ids": answers[1]}


def _offline_trainer(job: Job) -> Any:
    rows = [row for batch in job.batches for row in batch]
    dataset = datasets.Dataset.from_list([_columns(job.stage, row) for row in rows])
    tokenizer = _tokenizer(job.model, {t for row in rows for part in (row["prompt"], *row["answers"]) for t in part})
    lms = [_model(job.classifier, True) if job.stage == "reward" else _model(job.model)]
    lms[0].config.pad_token_id = tokenizer.pad_token_id
    settings = _SETTINGS | {"max_steps": len(job.batches), "train_sampling_strategy": "sequential", "max_length": None}
    settings |= {"per_device_train_batch_size": job.micro, "gradient_accumulation_steps": job.sequences // job.micro}
    settings |= {"loss_type": "nll"} if "full-logits" in job.options else {}
    settings |= {"use_liger_kernel": True} if "liger" in job.options else {}
    extra = {}
    if "live-reference" in job.options:
        lms.append(_model(job.model).requires_grad_(False))
        extra["ref_model"] = lms[1]
    elif job.stage == "dpo":
        settings["precompute_ref_log_probs"] = True
    trainer, config = {
        "sft": (SFTTrainer, trl.SFTConfig),
        "reward": (RewardTrainer, trl.RewardConfig),
        "dpo": (_DPOOnIds, trl.DPOConfig),
    }[job.stage]
    extra |= {"train_dataset": dataset, "processing_class": tokenizer, "optimizers": _warm_adamw(job, lms)}
    return trainer(lms[0], args=config(**settings), **extra)


def _ppo_trainer(job: Job, **settings: Any) -> Any:
    """`settings` are PPOConfig's. The critic starts as the reward model."""
    from trl.experimental.ppo import PPOConfig, PPOTrainer  # 1.12 is the last version that has it

    prompts = [row["prompt"] for rows in job.batches for row in rows]
    tokenizer = _tokenizer(job.model, {token for prompt in prompts for token in prompt})
    tokenizer.padding_side, dataset = "left", datasets.Dataset.from_dict({"input_ids": prompts})
    settings |= {"per_device_train_batch_size": job.micro, "gradient_accumulation_steps": job.sequences // job.micro}
    settings |= {"total_episodes": len(prompts), "local_rollout_forward_batch_size": job.sequences}
    settings |= {"learning_rate": job.lr, "response_length": job.new_tokens, "num_ppo_epochs": job.ppo_epochs}
    return PPOTrainer(
        args=PPOConfig(**_SETTINGS | settings, num_sample_generations=0),
        processing_class=tokenizer,
        model=_model(job.model),
        ref_model=_model(job.model).requires_grad_(False),
        reward_model=_model(job.classifier, True).requires_grad_(False),
        value_model=_model(job.classifier, True),
        train_dataset=dataset,
        eval_dataset=dataset,
    )


def _grpo_trainer(job: Job, sampled: list[int]) -> Any:
    """`sampled` counts the tokens that the policy generates.

    A small model writes no tool calls. So `rollout` makes the calls of TRL's own tool loop, without its parsing.
    """
    rows = [row["prompt"] for batch in job.batches for row in batch]

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        sample, ids = trainer._generate_single_turn, [rows[int(number)] for number in prompts]
        newer = [1] * ("num_generations" in inspect.signature(sample).parameters)
        replies, masks = _in_turns(job.turns, ids, lambda contexts: sample(contexts, None, {}, *newer)[0])
        sampled.append(sum(map(sum, masks)))
        return {"prompt_ids": ids, "completion_ids": replies, "logprobs": None, "env_mask": masks}

    config = trl.GRPOConfig(
        **_SETTINGS,
        max_steps=len(job.batches),
        per_device_train_batch_size=job.micro,
        gradient_accumulation_steps=job.sequences // job.micro,
        num_generations=job.group_size,
        max_completion_length=job.new_tokens,
        generation_kwargs={"min_new_tokens": job.new_tokens},
        beta=0.05,
        learning_rate=job.lr,
        shuffle_dataset=False,
    )
    dataset = datasets.Dataset.from_dict({"prompt": [str(number) for number in range(len(rows))]})
    tokenizer = _tokenizer(job.model, {token for row in rows for token in row})
    options = {"train_dataset": dataset, "processing_class": tokenizer, "rollout_func": rollout}
    lm = _model(job.model)
    trainer = trl.GRPOTrainer(lm, even_share, config, optimizers=_warm_adamw(job, [lm]), **options)
    products.use_in(trainer.ref_model)
    return trainer


def measure(job: Job) -> dict[str, Any]:
    sampled: list[int] = []
    if job.stage == "sample":  # TRL has no sampler but transformers'
        lm = _model(job.model).to(torch.bfloat16 if torch.cuda.is_available() else torch.float32)
        return time_steps(job, functools.partial(_sample, job, lm))
    if job.stage == "learning":  # its one option has more of PPOConfig's fields
        transformers.set_seed((settings := json.loads(job.options[0]))["seed"])
        trainer = _ppo_trainer(job, **settings)
    elif job.stage == "ppo":
        trainer = _ppo_trainer(job)
        lms = [trainer.policy_model, trainer.ref_model, trainer.value_model, trainer.reward_model]
        _warm_ppo(job, lms, trainer.optimizer.optimizer, sampled)
    else:
        trainer = _grpo_trainer(job, sampled) if job.stage == "grpo" else _offline_trainer(job)
    trainer.add_callback(clock := _Clock())
    trainer.train()
    timed_share, logs = 1 - job.untimed / len(job.batches), trainer.state.log_history
    seconds = clock.marks[-1] - clock.marks[job.untimed] + timed_share * getattr(trainer, "reference_seconds", 0)
    return logs[0] | {"seconds": seconds, "sampled": timed_share * sum(sampled), "peak_gib": peak_gib(), "logs": logs}


def _warm_ppo(job: Job, lms: list[Any], optimizer: Any, sampled: list[int]) -> None:
    """Warm up, and from then on count in `sampled` the tokens that the policy generates."""
    warm_up(job, lms, optimizer)
    generate = lms[0].generate

    def counted(**kwargs: Any) -> Any:
        output = generate(**kwargs)
        sampled.append(output.sequences.numel() - kwargs["input_ids"].numel())
        return output

    lms[0].generate = counted


if __name__ == "__main__":
    serve(measure)
