"""Supervised fine-tuning: the first stage of InstructGPT (Ouyang et al. 2022, arXiv 2203.02155).

    loss = - mean over the global batch's target tokens of log pi(token | the tokens before it)

Targets are the completion, every assistant turn of a chat, or all of a `text` row, with the token that ends each.

    python sft.py --model distilbert/distilgpt2 --data chats.jsonl --out runs/sft
    torchrun --nproc-per-node 8 sft.py --model Qwen/Qwen3-1.7B-Base --data chats.jsonl --out runs/sft
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import common
from plumbing import data, flags, launch, models, runs
from plumbing.flags import AUTO, Fraction, NonNegative, Positive, Size
from plumbing.loader import Loader


@dataclass(frozen=True)
class Args:
    weights: models.ModelArgs
    inputs: data.DataArgs
    run: runs.RunArgs
    memory: models.MemoryArgs

    batch_size: Size = 32  # Examples per optimizer step, over all ranks.
    last_turn_only: bool = False  # Train on a chat's last assistant turn, not on all of them.
    balance_experts: bool = True  # Without LoRA, add the routers' balancing loss, at the weight in the model's config.
    seed: NonNegative[int] = 0  # Decides the held-out share, the order of the rows and LoRA's initial weights.

    lr: NonNegative[float] = AUTO  # AdamW's peak learning rate. auto is 2e-5, or ten times that with --lora-rank.
    schedule: Literal["linear", "cosine", "constant"] = "cosine"  # After warm-up: down towards 0, or level.
    warmup_ratio: Fraction = 0.05  # The share of the steps over which the rate rises to its peak.
    weight_decay: NonNegative[float] = 0.0  # AdamW's weight decay.
    max_grad_norm: Positive[float] = 1.0  # Clip the gradient to this norm.
    epochs: Positive[int] = 1  # Passes over the data.
    max_steps: NonNegative[int] | None = None  # Overrides --epochs, repeating the data as needed. 0 only evaluates.

    def __post_init__(self) -> None:
        flags.default(self, lr=2e-4 if self.weights.lora_rank else 2e-5)


def learning_rate(args: Args, step: int, steps: int) -> float:
    """Steps count from 1, and none has a rate of 0."""
    warmup = int(args.warmup_ratio * steps)
    if step <= warmup:
        return args.lr * step / warmup
    progress = (step - warmup - 1) / (steps - warmup)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}
    return args.lr * factors[args.schedule]


def mean_loss(policy: common.Policy, examples: list[common.Example], balances: bool = False) -> torch.Tensor:
    """Of a global batch, and outside `no_grad` its gradient. Every rank is given all of it, and computes its share."""
    targets = sum(example.num_targets for example in examples)
    total = torch.zeros((), device=policy.device)
    with models.balancing(policy, examples, balances) as balancing_loss:  # 0, unless it is a mixture of experts
        for batch in common.micro_batches([policy], examples):
            loss = -policy(batch).logprobs.sum() / targets
            if torch.is_grad_enabled():
                (loss + balancing_loss(batch)).backward()
            total += loss.detach()
    dist.all_reduce(total)
    return total


@torch.no_grad()
def evaluate(args: Args, run: runs.Run, policy: common.Policy, held_out: data.Dataset) -> None:
    for rows in run.held_out_batches(args.batch_size):
        examples = [held_out[row] for row in rows]
        run.log_evaluation({"loss": mean_loss(policy, examples)}, weight=sum(each.num_targets for each in examples))


def main(args: Args) -> None:
    run, loader = runs.Run("sft", args), Loader(args)
    train, held_out = loader.demonstrations(args.last_turn_only)
    order = data.Order(len(train), args.batch_size, args.seed)
    steps = args.epochs * order.steps_per_epoch if args.max_steps is None else args.max_steps

    with run.open(steps, train, held_out):
        policy = loader.policy()
        for module in loader.to_shard(policy):  # each block, then the root; none, if FSDP has nothing to do
            fully_shard(module, **loader.fsdp_options)
            if dist.get_world_size() > 1:  # the loss has a global denominator, so ranks' gradients add up
                module.set_gradient_divide_factor(1.0)
                module.set_force_sum_reduction_for_comms(True)
        trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=args.weight_decay, fused=True)
        loader.rehearse()  # on a GPU, see now that the largest micro-batch fits

        run.resume(runs.State({"policy": policy}, optimizer))
        if run.evaluation_due:
            evaluate(args, run, policy, held_out)
        for step in run.steps():  # between steps it writes the metrics, saves, and obeys signals
            lr = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            examples = [train[row] for row in order.rows(step)]
            loss = mean_loss(policy, examples, args.balance_experts and not args.weights.lora_rank)
            grad_norm = models.full_tensor(torch.nn.utils.clip_grad_norm_(trained, args.max_grad_norm, foreach=True))
            models.skip_unless_finite(optimizer, grad_norm, loss)
            optimizer.step()
            optimizer.zero_grad()
            tokens = sum(example.num_tokens for example in examples)
            run.log({"loss": loss, "grad_norm": grad_norm, "lr": lr, "tokens": tokens})
            if run.evaluation_due:
                evaluate(args, run, policy, held_out)
        loader.export(policy, run)


def cli() -> None:
    launch.script(main, Args)


if __name__ == "__main__":
    cli()
