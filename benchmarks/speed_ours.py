"""Our side of speed.py and gpu.py: the scripts' own flags, loaders and `train_step`, on a job's rows."""

import math
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.distributed.fsdp import fully_shard

import common
import dpo
import grpo
import ppo
import reward
import sft
from benchmarks import speed_plain
from benchmarks.speed_plain import Job, Result, Row, adamw, now, serve, time_steps, warm_up
from plumbing import launch, models
from plumbing.models import memory, sampling


class _Rows:
    """Stands in for `data.Dataset`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> common.Example:
        row = self._rows[index]
        answers = tuple(np.array(answer, np.int32) for answer in row["answers"])
        targets = tuple(np.array(mask, bool) for mask in row["targets"])
        return common.Example(np.array(row["prompt"], np.int32), answers, targets or None)

    def record(self, index: int) -> dict[str, Any]:
        return self._rows[index]["record"]


def _matmul_rate() -> float:
    """FLOPs a second in the best of several large products."""
    size, device, dtype = (8192, "cuda", torch.bfloat16) if torch.cuda.is_available() else (1536, "cpu", torch.float32)
    left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
    best = math.inf
    for _ in range(8):
        started = now()
        torch.mm(left, right, out=out)
        best = min(best, now() - started)
    return 2 * size**3 / best


def _bandwidth() -> float:
    """Bytes read and written a second in the best of several large copies."""
    size, device = (2**30, "cuda") if torch.cuda.is_available() else (2**26, "cpu")
    source, target = torch.zeros(2, size, device=device, dtype=torch.uint8)
    best = math.inf
    for _ in range(8):
        started = now()
        target.copy_(source)
        best = min(best, now() - started)
    return 2 * size / best


def _offline(job: Job, args: Any, tokenizer: Any, rows: Any, batches: list[np.ndarray], device: torch.device) -> Result:
    loader = models.load_scorer if job.stage == "reward" else models.load_policy
    model: Any = loader(args.weights, tokenizer, models.fit_length(args.weights, args.max_length))
    options = memory.fsdp_options(args.memory, args.weights.dtype, device)
    for module in memory.units(model, args.memory, args.weights.dtype, device):
        fully_shard(module, **options)
    optimizer = adamw(job, [model])
    warm_up(job, [model.lm], optimizer)
    reference_seconds = 0.0
    if job.stage == "dpo":
        reference = dpo.score_reference(args, model, rows, batches[: job.untimed], device)
        started = now()
        reference += dpo.score_reference(args, model, rows, batches[job.untimed :], device)
        reference_seconds = now() - started

    def step(index: int) -> Result:
        examples = [rows[row] for row in batches[index]]
        if job.stage == "sft":
            metrics = sft.train_step(args, model, optimizer, examples, device)
        elif job.stage == "reward":
            margins = torch.zeros(len(examples), device=device)
            metrics = reward.train_step(args, model, optimizer, examples, margins, device)
        else:
            these = reference[common.to_device(batches[index], device)]
            metrics = dpo.train_step(args, model, optimizer, examples, these, device)
        return {name: float(value) for name, value in metrics.items()}

    result = time_steps(job, step)
    return result | {"seconds": result["seconds"] + reference_seconds}


def _ppo(job: Job, args: Any, tokenizer: Any, rows: Any, batches: list[np.ndarray], device: torch.device) -> Result:
    nets = ppo.load_models(args, tokenizer, models.fit_length(args.weights, args.max_length), device)
    lms = [net.lm for net in (nets.policy, nets.reference, nets.critic, nets.rewards[0].model) if net]
    optimizer = adamw(job, [net for net in (nets.policy, nets.critic) if net])
    warm_up(job, lms, optimizer)
    kl_coef, moments = torch.tensor(args.kl_coef, device=device), torch.zeros(3, dtype=torch.float64, device=device)

    def step(index: int) -> Result:
        metrics = ppo.train_step(args, nets, optimizer, rows, batches[index], index + 1, kl_coef, moments)
        result = {name: float(value) for name, value in metrics.items()}
        return result | {"sampled": round(result["length"] * len(batches[index]))}

    with mock.patch.object(models, "stop_ids", return_value=[]):  # full-length replies, as the peers sample
        return time_steps(job, step)


def _grpo(job: Job, args: Any, tokenizer: Any, rows: Any, batches: list[np.ndarray], device: torch.device) -> Result:
    nets = grpo.load_models(args, tokenizer, models.fit_length(args.weights, args.max_length), device)
    optimizer = adamw(job, [nets.policy])

    def step(index: int) -> Result:
        metrics = grpo.train_step(args, nets, optimizer, rows, batches[index], index + 1, device)
        return {"sampled": round(float(metrics["length"]) * len(batches[index]) * args.group_size)}

    with mock.patch.object(models, "stop_ids", return_value=[]):
        return time_steps(job, step)


def _sample(job: Job, args: Any, tokenizer: Any, rows: Any, batches: list[np.ndarray], device: torch.device) -> Result:
    """A reply is as long as its row's answer."""
    policy = models.load_policy(args.weights, tokenizer, models.fit_length(args.weights, 2**20), frozen=True)
    list(memory.units(policy, args.memory, args.weights.dtype, device))  # moves it to the device

    def step(index: int) -> Result:
        prompts, limits = zip(*((rows[row].prompt, rows[row].num_targets) for row in batches[index]))
        uniforms = torch.rand(len(prompts), max(limits), device=device)
        options = (args.cache_gib, args.memory.micro_batch_tokens, args.memory.compile)
        sampling.sample(policy, prompts, uniforms, 1.0, [], *options, limits=limits)
        return {"sampled": sum(limits)}

    return time_steps(job, step)


def measure(job: Job) -> Result:
    device = launch.start(0)
    flags = ["--model", job.classifier if job.stage == "reward" else job.model, "--data", "unread", "--out", "unused"]
    if job.stage == "ppo":
        flags += ["--reward", job.classifier, "--max-new-tokens", str(job.new_tokens)]
        flags += ["--ppo-epochs", str(job.ppo_epochs)]
    if job.stage == "grpo":
        flags += ["--reward", f"{speed_plain.__file__}:even_share", "--max-new-tokens", str(job.new_tokens)]
        flags += ["--group-size", str(job.group_size)]
    script: Any = {"sft": sft, "reward": reward, "dpo": dpo, "ppo": ppo, "grpo": grpo, "sample": ppo}[job.stage]
    args = launch.parse(script.Args, flags + job.options)
    rows = _Rows([row for batch in job.batches for row in batch])
    batches = np.split(np.arange(len(rows)), len(job.batches))
    run = {"ppo": _ppo, "grpo": _grpo, "sample": _sample}.get(job.stage, _offline)
    return run(job, args, models.load_tokenizer(args.weights), rows, batches, device)


if __name__ == "__main__":
    serve(lambda job: measure(job) | {"matmul_rate": _matmul_rate(), "bandwidth": _bandwidth()})
