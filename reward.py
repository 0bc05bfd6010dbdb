"""A reward model from preference pairs: Bradley-Terry, as in Stiennon et al. 2020 (arXiv 2009.01325).

    loss = - mean over the global batch's pairs of log sigmoid(r(prompt, chosen) - r(prompt, rejected) - margin)

The score r is a linear head on the answer's last token. The margin is an optional column, as in Llama 2.
The loss leaves the level of r free, so its mean is saved with the model, and ppo.py subtracts it.

    python reward.py --model runs/sft/model --data pairs.jsonl --out runs/reward
    torchrun --nproc-per-node 8 reward.py --model runs/sft/model --data pairs.jsonl --out runs/reward
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import fully_shard

import common
from plumbing import data, export, launch, models, runs
from plumbing.data.order import Order, in_turn
from plumbing.models import headroom, memory
from plumbing.models.memory import MemoryArgs
from plumbing.storage.settings import Settings
from plumbing.storage.state import State

_METRICS = ("loss", "accuracy", "chosen_score", "rejected_score")
_EVAL_METRICS = (*_METRICS, "longer_accuracy")
_CENTRING_PAIRS = 256


@dataclass(frozen=True)
class Args:
    weights: models.ModelArgs
    inputs: data.DataArgs
    run: runs.RunArgs
    memory: MemoryArgs
    batch_size: int = 32
    """Pairs per optimizer step, over all ranks."""
    lr: float = launch.AUTO
    """AdamW's peak learning rate. auto is 1e-5, or ten times that with --lora-rank."""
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
    """Decides the held-out share, the order of the rows, and the initial weights of the head and of LoRA."""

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


def bradley_terry_loss(chosen_scores: Tensor, rejected_scores: Tensor, margins: Tensor) -> Tensor:
    return -F.logsigmoid(chosen_scores - rejected_scores - margins)


def pair_metrics(model: common.Scorer, batch: common.Batch, margins: Tensor) -> Tensor:
    """Each of _METRICS, summed over a micro-batch. `margins` has one number for each pair of the global batch."""
    scores, _ = model(batch)  # [2 * pairs]: chosen, rejected, chosen, ...
    chosen, rejected = scores.view(-1, 2).unbind(1)
    pairs = batch.sequences[::2] // 2  # pair n of the global batch is its sequences 2n and 2n + 1
    losses = bradley_terry_loss(chosen, rejected, margins[pairs])
    correct = (chosen > rejected).float()  # a tie is wrong
    return torch.stack([losses, correct, chosen, rejected]).sum(1)


@headroom.retried
def train_step(
    args: Args,
    model: common.Scorer,
    optimizer: torch.optim.Optimizer,
    examples: Sequence[common.Example],
    margins: Tensor,
    device: torch.device,
) -> runs.Metrics:
    """One update on a global batch. Every rank is given all of it, and computes its share."""
    totals = torch.zeros(len(_METRICS), device=device)
    batches = common.micro_batches(examples, args.memory.micro_batch_tokens, model.packed, device)
    for batch in headroom.gathered_once(batches, model):
        with runs.phase("forward"):
            shares = pair_metrics(model, batch, margins) / len(examples)
            loss = shares[_METRICS.index("loss")]
        with runs.phase("backward"):
            (loss * dist.get_world_size()).backward()  # FSDP averages over the ranks, and we want their sum
        totals += shares.detach()
    dist.all_reduce(totals)
    metrics = dict(zip(_METRICS, totals))
    with runs.phase("optimizer"):
        grad_norm = memory.whole(torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm, foreach=True))
        memory.skip_unless_finite(optimizer, grad_norm, metrics["loss"])
        optimizer.step()
        optimizer.zero_grad()
    tokens = sum(example.num_tokens for example in examples)
    return {**metrics, "grad_norm": grad_norm, "tokens": tokens}


@torch.no_grad()
@headroom.retried
def mean_metrics(
    args: Args, model: common.Scorer, pairs: data.Dataset, rows: np.ndarray, device: torch.device
) -> Tensor:
    totals = torch.zeros(len(_METRICS), device=device)
    for part in in_turn(len(rows), args.batch_size):
        examples = [pairs[row] for row in rows[part]]
        margins = common.to_device(pairs.margins[rows[part]], device)
        batches = common.micro_batches(examples, args.memory.micro_batch_tokens, model.packed, device)
        for batch in headroom.gathered_once(batches, model):
            totals += pair_metrics(model, batch, margins)
    dist.all_reduce(totals)
    return totals / len(rows)


def evaluate(args: Args, model: common.Scorer, held_out: data.Dataset, device: torch.device) -> runs.Metrics:
    parts = []
    for file, rows in held_out.batches(args.batch_size):
        means = [*mean_metrics(args, model, held_out, rows, device), data.longer_wins(held_out, rows)]
        metrics = {f"eval/{name}": mean for name, mean in zip(_EVAL_METRICS, means)}
        parts.append((runs.also_under(file, metrics), len(rows)))
    return runs.weighted_means(parts)


def main(args: Args) -> None:
    device = launch.start(args.seed)
    args = launch.fill(args, lr=1e-4 if args.weights.lora_rank else 1e-5)
    settings = Settings.of(args)
    runs.check(args.run, "reward", settings)  # mistakes show before the data is tokenised
    tokenizer = models.load_tokenizer(args.weights, args.inputs.chat_template)
    models.check(args.weights)
    max_length = models.fit_length(args.weights, args.max_length)
    train, held_out = data.load_pairs(args.inputs, tokenizer, max_length, args.seed, shared=True)
    order = Order(len(train), args.batch_size, args.seed)
    steps = args.epochs * order.steps_per_epoch if args.max_steps is None else args.max_steps
    settings |= runs.identity("reward", train, held_out, [args.weights.model])

    with runs.Run(args.run, settings, steps, device, _EVAL_METRICS if len(held_out) else ()) as run:
        # A new head is N(0, 1 / (hidden + 1)). From zeros, scores would stay near 0 for hundreds of steps.
        model = models.load_scorer(args.weights, tokenizer, max(train.longest, held_out.longest), head_gain=1.0)
        memory.apply_compile(model, args.memory)
        memory.apply_checkpointing(model, args.memory)
        options = memory.fsdp_options(args.memory, args.weights.dtype, device)
        # Each block, then the root, as it reaches the device. On one rank there may be nothing for FSDP to do.
        for module in memory.to_shard(model, args.memory, args.weights.dtype, device):
            fully_shard(module, **options)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=args.weight_decay, fused=True)
        if steps:
            headroom.rehearse([model], train.largest(), args.batch_size, args.weights.dtype)

        if run.resume(State({"reward": model}, optimizer)) == 0:
            run.log(evaluate(args, model, held_out, device))
            run.end_step(0)
        for step in run.steps():
            lr = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            rows = order.rows(step)
            examples = [train[row] for row in rows]
            margins = common.to_device(train.margins[rows], device)
            run.log(train_step(args, model, optimizer, examples, margins, device) | {"lr": lr})
            if run.evaluation_due(step):
                run.log(evaluate(args, model, held_out, device))
            run.end_step(step)

        # The mean score, which ppo.py subtracts, on the first pairs that training saw.
        count = min(_CENTRING_PAIRS, max(steps, 1) * args.batch_size)
        first_rows = Order(len(train), count, args.seed).rows(1)
        means = dict(zip(_METRICS, mean_metrics(args, model, train, first_rows, device)))
        score_mean = (means["chosen_score"] + means["rejected_score"]).item() / 2
        export.save(model, args.weights, tokenizer, args.run.out, score_mean=score_mean)


def cli() -> None:
    with launch.clean_exit():
        main(launch.parse(Args, description=__doc__))


if __name__ == "__main__":
    cli()
