"""Our side of speed.py and gpu.py: the scripts' own flags, loaders and `train_step`, on a job's rows."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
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
from benchmarks.speed_plain import REPLY, Job, Result, Row, adamw, now, serve, time_steps, warm_up
from fastpath import products
from plumbing import launch, models, rollouts
from plumbing.models import memory
from plumbing.rollouts import vllm_sampler
from plumbing.rollouts.turns import Writer


class Rows:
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
        products.linear(left, right) if products.takes_onednn(right) else torch.mm(left, right, out=out)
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


@contextlib.contextmanager
def scripted(turn_lengths: Callable[[int], Sequence[int]], turns: int) -> Iterator[None]:
    """Give every turn of an episode its length, and every reply of a tool the ids `REPLY`.

    Token 0 is the one stop id, and by inverse CDF a uniform of 0 draws it. `turn_lengths` gets the episodes' count.
    """
    generate, begin, step = rollouts.generate, vllm_sampler.Sampler._begin, vllm_sampler.Sampler.step
    wanted: list[int] = []

    # vLLM draws its own random numbers. So its turns are cut at their lengths, and given the stop id afterwards.
    def begin_with_length(self: Any, rank: int, number: int, context: list[int], limit: int, seed: int) -> None:
        begin(self, rank, number, context, wanted[number] if self._draws.stop_ids else limit, seed)

    def step_to_a_stop(self: Any) -> dict[int, np.ndarray]:
        ended = step(self)
        for turn in ended.values() if self._draws.stop_ids else ():
            turn[0, -1] = 0
        return ended

    def with_lengths(*args: Any, **options: Any) -> rollouts.Episodes:
        *others, uniforms = args
        wanted[:] = turn_lengths(len(uniforms))
        lengths = np.array(wanted)[:, None]
        ends = (lengths + len(REPLY)) * np.arange(turns) + lengths - 1
        uniforms = (0.3 + 0.7 * uniforms).scatter(1, common.to_device(ends, uniforms.device), 0)
        return generate(*others, uniforms, **options)  # type: ignore[call-arg]

    with (
        mock.patch.object(rollouts, "generate", with_lengths),
        mock.patch.multiple(vllm_sampler.Sampler, _begin=begin_with_length, step=step_to_a_stop),
        mock.patch.object(models, "stop_ids", return_value=[0]),
        mock.patch.object(Writer, "encode", lambda *_: (REPLY, [{"role": "user", "content": ""}])),
    ):
        yield


def episode_flags(turn_length: int, turns: int, tool: str = f"{speed_plain.__file__}:echo") -> list[str]:
    flags = ["--max-new-tokens", str(turns * (turn_length + len(REPLY)) - len(REPLY)), "--max-length", "16384"]
    return flags + ["--environment", tool, "--max-turns", str(turns)] * (turns > 1)


def _grpo(job: Job, args: Any, tokenizer: Any, rows: Any, batches: list[np.ndarray], device: torch.device) -> Result:
    nets = grpo.load_models(args, tokenizer, models.fit_length(args.weights, args.max_length), device)
    optimizer = adamw(job, [nets.policy])
    warm_up(job, [net.lm for net in (nets.policy, nets.reference) if net], optimizer)

    def step(index: int) -> Result:
        metrics = grpo.train_step(args, nets, optimizer, rows, batches[index], index + 1, device)
        times = {name: float(value) for name, value in metrics.items() if name.startswith("time/")}
        return times | {"sampled": round(float(metrics["length"]) * len(batches[index]) * args.group_size)}

    with scripted(lambda count: [job.new_tokens] * count, job.turns):
        return time_steps(job, step)


def _sample(job: Job, args: Any, tokenizer: Any, rows: Any, batches: list[np.ndarray], device: torch.device) -> Result:
    """Each turn is as long as its row's answer."""
    policy = models.load_policy(args.weights, tokenizer, models.fit_length(args.weights, 2**20), frozen=True)
    list(memory.units(policy, args.memory, args.weights.dtype, device))  # moves it to the device
    options = dict(temperature=1.0, step=None, memory=args.memory, cache_gib=args.cache_gib, episode=args.episode)

    def step(index: int) -> Result:
        uniforms = torch.rand(len(batches[index]), args.max_new_tokens, device=device)
        with scripted(lambda _: [rows[row].num_targets for row in batches[index]], job.turns):
            episodes = rollouts.generate(policy, tokenizer, [], rows, batches[index], uniforms, **options)
        return {"sampled": sum(line["length"] for line in episodes.lines)}

    return time_steps(job, step)


def fixed_flags(stage: str) -> list[str]:
    """The settings that every trainer in a comparison has, whatever a script would choose."""
    rates = {"sft": 2e-5, "reward": 1e-5, "dpo": 1e-6}
    rollouts = "--temperature 0.7 --kl-coef 0.05 --missing-eos-penalty 1 --importance-cap None" * (stage not in rates)
    return f"--max-length 1024 --lr {rates.get(stage, 3e-6)} {rollouts}".split()


def measure(job: Job) -> Result:
    device = launch.start(0)
    flags = ["--model", job.classifier if job.stage == "reward" else job.model, "--data", "unread", "--out", "unused"]
    if job.stage == "ppo":
        flags += ["--reward", job.classifier, "--max-new-tokens", str(job.new_tokens)]
        flags += ["--ppo-epochs", str(job.ppo_epochs)]
    if job.stage == "grpo":
        flags += ["--reward", f"{speed_plain.__file__}:even_share", "--group-size", str(job.group_size)]
        flags += episode_flags(job.new_tokens, job.turns)
    if job.stage == "sample":
        flags += episode_flags(max(len(row["answers"][0]) for batch in job.batches for row in batch), job.turns)
    script: Any = {"sft": sft, "reward": reward, "dpo": dpo, "ppo": ppo, "grpo": grpo, "sample": ppo}[job.stage]
    args = launch.parse(script.Args, [*flags, *fixed_flags(job.stage), *job.options])
    rows = Rows([row for batch in job.batches for row in batch])
    batches = np.split(np.arange(len(rows)), len(job.batches))
    run = {"ppo": _ppo, "grpo": _grpo, "sample": _sample}.get(job.stage, _offline)
    return run(job, args, models.load_tokenizer(args.weights), rows, batches, device)


if __name__ == "__main__":
    serve(lambda job: measure(job) | {"matmul_rate": _matmul_rate(), "bandwidth": _bandwidth()})
