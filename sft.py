"""Supervised fine-tuning: the first stage of InstructGPT (Ouyang et al. 2022, arXiv 2203.02155).

    loss = - mean over the global batch's target tokens of log pi(token | the tokens before it)

Targets are the completion, every assistant turn of a chat, or all of a `text` row, with the token that ends each.

    python sft.py --model distilbert/distilgpt2 --data chats.jsonl --out runs/sft
    torchrun --nproc-per-node 8 sft.py --model Qwen/Qwen3-1.7B-Base --data chats.jsonl --out runs/sft
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import common
from plumbing import data, export, launch, models, runs
from plumbing.data.order import Order
from plumbing.models import headroom, memory
from plumbing.models.memory import MemoryArgs
from plumbing.storage.settings import Settings
from plumbing.storage.state import State


@dataclass(frozen=True)
class Args:
    weights: models.ModelArgs
    inputs: data.DataArgs
    run: runs.RunArgs
    memory: MemoryArgs
    last_turn_only: bool = False
    """Train on a chat's last assistant turn, not on all of them."""
    batch_size: int = 32
    """Examples per optimizer step, over all ranks."""
    lr: float = launch.AUTO
    """AdamW's peak learning rate. auto is 2e-5, or ten times that with --lora-rank."""
    schedule: Literal["linear", "cosine", "constant"] = "cosine"
    """How the rate goes after warm-up: down towards 0, or level."""
    warmup_ratio: float = 0.05
    """The share of the steps over which the rate rises to its peak."""
    weight_decay: float = 0.0
    """AdamW's weight decay."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this norm."""
    epochs: int = 1
    """Passes over the data."""
    max_steps: int | None = None
    """Overrides --epochs, repeating the data as needed. 0 only evaluates."""
    max_length: int | None = None
    """Tokens in a prompt plus one answer. Longer rows are cut. None is the positions that the model has."""
    seed: int = 0
    """Decides the held-out share, the order of the rows and LoRA's initial weights."""

    def __post_init__(self) -> None:
        launch.check_flags(
            self,
            above_zero="batch_size max_grad_norm epochs max_length",
            at_least_zero="lr weight_decay max_steps seed",
            zero_to_one="warmup_ratio",
        )


def learning_rate(args: Args, step: int, steps: int) -> float:
    """Steps count from 1, and none has a rate of 0."""
    warmup = int(args.warmup_ratio * steps)
    if step <= warmup:
        return args.lr * step / warmup
    progress = (step - warmup - 1) / (steps - warmup)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}
    return args.lr * factors[args.schedule]


@headroom.retried
def train_step(
    args: Args,
    policy: common.Policy,
    optimizer: torch.optim.Optimizer,
    examples: Sequence[common.Example],
    device: torch.device,
) -> runs.Metrics:
    """One update on a global batch. Every rank is given all of it, and computes its share."""
    targets = sum(example.num_targets for example in examples)
    mean_loss = torch.zeros((), device=device)
    batches = common.micro_batches(examples, args.memory.micro_batch_tokens, policy.packed, device)
    for batch in headroom.gathered_once(batches, policy):
        with runs.phase("forward"):
            logprobs, _ = policy(batch)  # [sequences, length], 0 where not a target
            loss = -logprobs.sum() / targets
        with runs.phase("backward"):
            (loss * dist.get_world_size()).backward()  # FSDP averages over the ranks, and we want their sum
        mean_loss += loss.detach()
    dist.all_reduce(mean_loss)
    with runs.phase("optimizer"):
        grad_norm = memory.whole(torch.nn.utils.clip_grad_norm_(policy.parameters(), args.max_grad_norm, foreach=True))
        memory.skip_unless_finite(optimizer, grad_norm, mean_loss)
        optimizer.step()
        optimizer.zero_grad()
    return {"loss": mean_loss, "grad_norm": grad_norm, "tokens": sum(example.num_tokens for example in examples)}


@torch.no_grad()
@headroom.retried
def evaluate(args: Args, policy: common.Policy, held_out: data.Dataset, device: torch.device) -> runs.Metrics:
    parts = []
    for file, rows in held_out.batches(args.batch_size):
        total, examples = torch.zeros((), device=device), [held_out[row] for row in rows]
        targets = sum(example.num_targets for example in examples)
        batches = common.micro_batches(examples, args.memory.micro_batch_tokens, policy.packed, device)
        for batch in headroom.gathered_once(batches, policy):
            logprobs, _ = policy(batch)
            total -= logprobs.sum()
        dist.all_reduce(total)
        parts.append((runs.also_under(file, {"eval/loss": total / targets}), targets))
    return runs.weighted_means(parts)


def main(args: Args) -> None:
    device = launch.start(args.seed)
    args = launch.fill(args, lr=2e-4 if args.weights.lora_rank else 2e-5)
    settings = Settings.of(args)
    runs.check(args.run, "sft", settings)  # mistakes show before the data is tokenised
    tokenizer = models.load_tokenizer(args.weights, args.inputs.chat_template)
    models.check(args.weights)
    max_length = models.fit_length(args.weights, args.max_length)
    train, held_out = data.load_demonstrations(
        args.inputs, tokenizer, max_length, args.seed, last_turn_only=args.last_turn_only, shared=True
    )
    order = Order(len(train), args.batch_size, args.seed)
    steps = args.epochs * order.steps_per_epoch if args.max_steps is None else args.max_steps
    settings |= runs.identity("sft", train, held_out, [args.weights.model])

    with runs.Run(args.run, settings, steps, device, ["loss"] if len(held_out) else ()) as run:
        policy = models.load_policy(args.weights, tokenizer, max(train.longest, held_out.longest))
        memory.apply_compile(policy, args.memory)
        memory.apply_checkpointing(policy, args.memory)
        options = memory.fsdp_options(args.memory, args.weights.dtype, device)
        # Each block, then the root, as it reaches the device. On one rank there may be nothing for FSDP to do.
        for module in memory.to_shard(policy, args.memory, args.weights.dtype, device):
            fully_shard(module, **options)
        trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=args.weight_decay, fused=True)
        if steps:
            headroom.rehearse([policy], train.largest(), args.batch_size, args.weights.dtype)

        if run.resume(State({"policy": policy}, optimizer)) == 0:
            run.log(evaluate(args, policy, held_out, device))
            run.end_step(0)
        for step in run.steps():
            lr = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            examples = [train[row] for row in order.rows(step)]
            run.log(train_step(args, policy, optimizer, examples, device) | {"lr": lr})
            if run.evaluation_due(step):
                run.log(evaluate(args, policy, held_out, device))
            run.end_step(step)
        export.save(policy, args.weights, tokenizer, args.run.out)


def cli() -> None:
    with launch.clean_exit():
        main(launch.parse(Args, description=__doc__))


if __name__ == "__main__":
    cli()
