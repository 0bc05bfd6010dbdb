"""A reward model from preference pairs: Bradley-Terry, as in Stiennon et al. 2020 (arXiv 2009.01325).

    loss = - mean over the global batch's pairs of log sigmoid(r(prompt, chosen) - r(prompt, rejected) - margin)

The score r is a linear head on the answer's last token. The margin is an optional column, as in Llama 2.
The loss leaves the level of r free, so its mean is saved with the model, and ppo.py subtracts it.

    python reward.py --model runs/sft/model --data pairs.jsonl --out runs/reward
    torchrun --nproc-per-node 8 reward.py --model runs/sft/model --data pairs.jsonl --out runs/reward
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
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

    batch_size: Size = 32  # Pairs per optimizer step, over all ranks.
    seed: NonNegative[int] = 0  # Decides the held-out share, the rows' order, and the head's and LoRA's first weights.

    lr: NonNegative[float] = AUTO  # AdamW's peak learning rate. auto is 1e-5, or ten times that with --lora-rank.
    schedule: Literal["linear", "cosine", "constant"] = "cosine"  # After warm-up: down towards 0, or level.
    warmup_ratio: Fraction = 0.05  # The share of the steps over which the rate rises to its peak.
    weight_decay: NonNegative[float] = 0.0  # AdamW's weight decay.
    max_grad_norm: Positive[float] = 1.0  # Clip the gradient to this norm.
    epochs: Positive[int] = 1  # Passes over the data.
    max_steps: NonNegative[int] | None = None  # Overrides --epochs, repeating the data as needed. 0 only evaluates.

    def __post_init__(self) -> None:
        flags.default(self, lr=1e-4 if self.weights.lora_rank else 1e-5)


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


def mean_metrics(model: common.Scorer, pairs: data.Dataset, rows: np.ndarray) -> dict[str, Tensor]:
    """Of a global batch, and outside `no_grad` its gradient. Every rank is given all of it, and computes its share."""
    margins, parts = common.to_device(pairs.margins[rows], model.device), []
    for batch in common.micro_batches([model], [pairs[row] for row in rows]):
        chosen, rejected = model(batch).scores.view(-1, 2).unbind(1)  # [pairs]
        per_pair = {
            "loss": bradley_terry_loss(chosen, rejected, margins[batch.examples]),
            "accuracy": (chosen > rejected).float(),  # a tie is wrong
            "chosen_score": chosen,
            "rejected_score": rejected,
        }
        sums = {name: values.sum() / len(rows) for name, values in per_pair.items()}
        if torch.is_grad_enabled():
            sums["loss"].backward()
        parts.append(torch.stack(list(sums.values())).detach())
    totals = torch.stack(parts).sum(0)
    dist.all_reduce(totals)
    return dict(zip(sums, totals))


@torch.no_grad()
def evaluate(args: Args, run: runs.Run, model: common.Scorer, held_out: data.Dataset) -> None:
    for rows in run.held_out_batches(args.batch_size):
        by_length = {"longer_accuracy": data.longer_wins(held_out, rows)}
        run.log_evaluation(mean_metrics(model, held_out, rows) | by_length, weight=len(rows))


def main(args: Args) -> None:
    run, loader = runs.Run("reward", args), Loader(args)
    train, held_out = loader.pairs()
    order = data.Order(len(train), args.batch_size, args.seed)
    steps = args.epochs * order.steps_per_epoch if args.max_steps is None else args.max_steps

    with run.open(steps, train, held_out):
        # A new head is N(0, 1 / (hidden + 1)). From zeros, scores would stay near 0 for hundreds of steps.
        model = loader.scorer(head_gain=1.0)
        for module in loader.to_shard(model):  # each block, then the root; none, if FSDP has nothing to do
            fully_shard(module, **loader.fsdp_options)
            if dist.get_world_size() > 1:  # the loss has a global denominator, so ranks' gradients add up
                module.set_gradient_divide_factor(1.0)
                module.set_force_sum_reduction_for_comms(True)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=args.weight_decay, fused=True)
        loader.rehearse()  # on a GPU, see now that the largest micro-batch fits

        run.resume(runs.State({"reward": model}, optimizer))
        if run.evaluation_due:
            evaluate(args, run, model, held_out)
        for step in run.steps():  # between steps it writes the metrics, saves, and obeys signals
            lr = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            rows = order.rows(step)
            metrics = mean_metrics(model, train, rows)
            grad_norm = models.full_tensor(torch.nn.utils.clip_grad_norm_(trained, args.max_grad_norm, foreach=True))
            models.skip_unless_finite(optimizer, grad_norm, metrics["loss"])
            optimizer.step()
            optimizer.zero_grad()
            run.log(metrics | {"grad_norm": grad_norm, "lr": lr, "tokens": sum(train[row].num_tokens for row in rows)})
            if run.evaluation_due:
                evaluate(args, run, model, held_out)

        # The mean score, which ppo.py subtracts, on the first pairs that training saw.
        first_rows = data.Order(len(train), min(256, max(steps, 1) * args.batch_size), args.seed).rows(1)
        with torch.no_grad():
            means = mean_metrics(model, train, first_rows)
        loader.export(model, run, score_mean=(means["chosen_score"] + means["rejected_score"]).item() / 2)


def cli() -> None:
    launch.script(main, Args)


if __name__ == "__main__":
    cli()
