"""TRL's side of speed.py and gpu.py. It runs where TRL is installed, and is given the token ids that we train on.

With flags it trains TRL's PPO for a learning curve instead, and writes `step`, `score` and `kl` as JSONL:

    .venv-trl-1.12/bin/python -m benchmarks.speed_trl --model runs/sft/model --reward runs/reward/model \\
        --prompts prompts.jsonl --out curve.jsonl --steps 30 --batch-size 32 --config '{"learning_rate": 5e-5}'
"""

import argparse
import inspect
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1", "WANDB_MODE": "disabled"}

import datasets
import torch
import transformers
import trl
from trl import DPOTrainer, RewardTrainer, SFTTrainer

from benchmarks.speed_plain import Job, Result, Row, adamw, even_share, in_turns, load, now, peak_gib, serve, warm_up
from fastpath import products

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


class _Watch(transformers.TrainerCallback):
    """Notes when training begins and each step ends, and hands on what TRL logs."""

    def __init__(self, on_metrics: Callable[[dict[str, float]], object]) -> None:
        self.marks: list[float] = []
        self._on_metrics = on_metrics

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.marks.append(now())

    on_train_begin = on_step_end

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        self._on_metrics(logs)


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
    lms = [load(job.classifier, True) if job.stage == "reward" else load(job.model)]
    lms[0].config.pad_token_id = tokenizer.pad_token_id
    settings = _SETTINGS | {"max_steps": len(job.batches), "train_sampling_strategy": "sequential", "max_length": None}
    forwards, extra = len(rows) / job.micro, {}
    if "packing" in job.options:
        width = max(512, *map(len, dataset["input_ids"]))
        settings |= {"packing": True, "max_length": width}
        forwards = len(trl.pack_dataset(dataset, width)) / job.micro
    if "liger" in job.options:
        settings["use_liger_kernel"] = True
    if "full-logits" in job.options:
        settings["loss_type"] = "nll"
    if "live-reference" in job.options:
        lms.append(load(job.model).requires_grad_(False))
        extra["ref_model"] = lms[1]
    elif job.stage == "dpo":
        settings["precompute_ref_log_probs"] = True
    settings["per_device_train_batch_size"] = job.micro
    settings["gradient_accumulation_steps"] = math.ceil(forwards / len(job.batches))
    lms = [lm.to("cuda" if torch.cuda.is_available() else "cpu") for lm in lms]
    optimizer = adamw(job, lms)
    warm_up(job, lms, optimizer)
    trainer, config = {
        "sft": (SFTTrainer, trl.SFTConfig),
        "reward": (RewardTrainer, trl.RewardConfig),
        "dpo": (_DPOOnIds, trl.DPOConfig),
    }[job.stage]
    extra |= {"train_dataset": dataset, "processing_class": tokenizer, "optimizers": (optimizer, None)}
    return trainer(lms[0], args=config(**settings), **extra)


def _ppo_trainer(model: str, reward: str, prompts: list[list[int]], batch: int, micro: int, **settings: Any) -> Any:
    """`settings` are PPOConfig's. The critic starts as the reward model."""
    from trl.experimental.ppo import PPOConfig, PPOTrainer  # 1.12 is the last version that has it

    tokenizer = _tokenizer(model, {token for prompt in prompts for token in prompt})
    tokenizer.padding_side = "left"
    sizes = {"per_device_train_batch_size": micro, "gradient_accumulation_steps": batch // micro}
    dataset = datasets.Dataset.from_dict({"input_ids": prompts})
    return PPOTrainer(
        args=PPOConfig(**_SETTINGS | sizes | {"num_sample_generations": 0} | settings),
        processing_class=tokenizer,
        model=load(model),
        ref_model=load(model).requires_grad_(False),
        reward_model=load(reward, True).requires_grad_(False),
        value_model=load(reward, True),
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
        replies, masks = in_turns(job.turns, ids, lambda contexts: sample(contexts, None, {}, *newer)[0])
        sampled.append(sum(map(sum, masks)))
        return {"prompt_ids": ids, "completion_ids": replies, "logprobs": None, "env_mask": masks}

    config = trl.GRPOConfig(
        **_SETTINGS,
        max_steps=len(job.batches),
        per_device_train_batch_size=job.micro,
        gradient_accumulation_steps=len(job.batches[0]) * job.group_size // job.micro,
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
    lm = load(job.model).to("cuda" if torch.cuda.is_available() else "cpu")
    warm_up(job, [lm], optimizer := adamw(job, [lm]))
    trainer = trl.GRPOTrainer(lm, even_share, config, optimizers=(optimizer, None), **options)
    for model in (lm, trainer.ref_model) if "our-products" in job.options else ():
        products.use_in(model)
    return trainer


def _measure(job: Job) -> Result:
    sampled: list[int] = []
    if job.stage == "ppo":
        prompts, batch = [row["prompt"] for rows in job.batches for row in rows], len(job.batches[0])
        settings: dict[str, Any] = {"total_episodes": len(prompts), "learning_rate": job.lr}
        settings |= {"response_length": job.new_tokens, "num_ppo_epochs": job.ppo_epochs}
        settings["local_rollout_forward_batch_size"] = job.micro if "small-rollout" in job.options else batch
        trainer = _ppo_trainer(job.model, job.classifier, prompts, batch, job.micro, **settings)
        lms = [trainer.policy_model, trainer.ref_model, trainer.value_model, trainer.reward_model]
        _warm_ppo(job, lms, trainer.optimizer.optimizer, sampled)
    else:
        trainer = _grpo_trainer(job, sampled) if job.stage == "grpo" else _offline_trainer(job)
    logs: list[dict[str, float]] = []
    watch = _Watch(logs.append)
    trainer.add_callback(watch)
    trainer.train()
    timed_share = 1 - job.untimed / len(job.batches)
    seconds = watch.marks[-1] - watch.marks[job.untimed] + timed_share * getattr(trainer, "reference_seconds", 0)
    first = {name: float(logs[0][name]) for name in ("loss", "grad_norm") if name in logs[0]}
    return first | {"seconds": seconds, "sampled": timed_share * sum(sampled), "peak_gib": peak_gib()}


def _warm_ppo(job: Job, lms: list[Any], optimizer: Any, sampled: list[int]) -> None:
    """Warm up, and from then on count in `sampled` the tokens that the policy generates."""
    warm_up(job, lms, optimizer)
    generate = lms[0].generate

    def counted(**kwargs: Any) -> Any:
        output = generate(**kwargs)
        sampled.append(output.sequences.numel() - kwargs["input_ids"].numel())
        return output

    lms[0].generate = counted


def _learning_curve() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--reward", required=True, help="a scalar classifier with the policy's tokenizer")
    parser.add_argument("--prompts", type=Path, required=True, help='JSONL whose "prompt" is ids, text or messages')
    parser.add_argument("--out", type=Path, required=True)
    for flag, default in (("--steps", 30), ("--batch-size", 16), ("--micro", 4), ("--seed", 0)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--config", type=json.loads, default={}, help="any of PPOConfig's fields, as JSON")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)

    def encode(prompt: Any) -> list[int]:
        if isinstance(prompt[0], dict):
            return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]
        return tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt

    prompts = [encode(json.loads(line)["prompt"]) for line in args.prompts.read_text().splitlines()]
    if len(prompts) < args.batch_size:
        parser.error("--prompts must hold at least one batch")
    # As ppo.py's defaults, where TRL's or the benchmark's differ.
    settings = {"stop_token": "eos", "missing_eos_penalty": 1.0, "lr_scheduler_type": "linear"} | args.config
    settings |= {"total_episodes": args.steps * args.batch_size, "seed": args.seed}
    transformers.set_seed(args.seed)
    trainer = _ppo_trainer(args.model, args.reward, prompts, args.batch_size, args.micro, **settings)
    with args.out.open("w") as file:

        def write(logs: dict[str, float]) -> None:
            # TRL's score has the missing-EOS penalty in it, and ppo.py's has not.
            line = {"step": trainer.state.global_step, "score": logs["objective/scores"], "kl": logs["objective/kl"]}
            print(json.dumps(logs | line), file=file, flush=True)

        trainer.add_callback(_Watch(write))
        trainer.train()


if __name__ == "__main__":
    if sys.argv[1:]:
        _learning_curve()
    else:
        serve(_measure)
