"""Direct preference optimisation (Rafailov et al. 2023, arXiv 2305.18290), and three relatives.

    reward(answer) = beta * (log pi(answer | prompt) - log pi_ref(answer | prompt))
    loss = - mean over the global batch's pairs of log sigmoid(reward(chosen) - reward(rejected))

The reference is the starting model. It is scored once, before training, so only one model is ever in memory.

    python dpo.py --model runs/sft/model --data pairs.jsonl --out runs/dpo
    torchrun --nproc-per-node 8 dpo.py --model runs/sft/model --data pairs.jsonl --out runs/dpo
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from tqdm import tqdm

import common
from plumbing import data, flags, launch, models, runs
from plumbing.flags import AUTO, Fraction, Needs, NonNegative, Positive, Size
from plumbing.loader import Loader


@dataclass(frozen=True)
class Args:
    weights: models.ModelArgs
    inputs: data.DataArgs
    run: runs.RunArgs
    memory: models.MemoryArgs

    loss: Literal["sigmoid", "ipo", "hinge", "simpo"] = "sigmoid"
    """sigmoid is DPO. ipo and simpo divide each answer's log-prob by its length. simpo has no reference."""
    beta: Positive[float] = 0.1  # The strength of the KL constraint (tau in IPO). SimPO's paper uses 2 to 10.
    label_smoothing: NonNegative[float] = 0.0  # The chance that a label is flipped, below 0.5: conservative DPO.
    simpo_gamma: Annotated[NonNegative[float], Needs("loss", "simpo")] = 0.5  # SimPO's target margin.
    nll_coef: NonNegative[float] = 0.0  # Add this times the chosen answer's mean negative log-prob per token.
    batch_size: Size = 32  # Pairs per optimizer step, over all ranks.
    seed: NonNegative[int] = 0  # Decides the held-out share, the order of the rows and LoRA's initial weights.

    lr: NonNegative[float] = AUTO  # AdamW's peak learning rate. auto is 1e-6, or ten times that with --lora-rank.
    schedule: Literal["linear", "cosine", "constant"] = "cosine"  # After warm-up: down towards 0, or level.
    warmup_ratio: Fraction = 0.05  # The share of the steps over which the rate rises to its peak.
    weight_decay: NonNegative[float] = 0.0  # AdamW's weight decay.
    max_grad_norm: Positive[float] = 1.0  # Clip the gradient to this norm.
    epochs: Positive[int] = 1  # Passes over the data.
    max_steps: NonNegative[int] | None = None  # Overrides --epochs, repeating the data as needed. 0 only evaluates.

    def __post_init__(self) -> None:
        flags.default(self, lr=1e-5 if self.weights.lora_rank else 1e-6)
        can_smooth = self.label_smoothing < 0.5 and self.loss in ("sigmoid", "simpo")
        flags.require(can_smooth or not self.label_smoothing, "--label-smoothing is below 0.5, for sigmoid or simpo")


def learning_rate(args: Args, step: int, steps: int) -> float:
    """Steps count from 1, and none has a rate of 0."""
    warmup = int(args.warmup_ratio * steps)
    if step <= warmup:
        return args.lr * step / warmup
    progress = (step - warmup - 1) / (steps - warmup)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}
    return args.lr * factors[args.schedule]


def preference_loss(args: Args, logprobs: Tensor, reference_logprobs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Losses, [pairs], and implicit rewards, [pairs, 2]. Inputs are [pairs, 2]: chosen, then rejected."""
    log_ratios = logprobs if args.loss == "simpo" else logprobs - reference_logprobs
    if args.loss in ("ipo", "simpo"):
        log_ratios = log_ratios / lengths
    chosen_log_ratios, rejected_log_ratios = log_ratios.unbind(1)
    h = chosen_log_ratios - rejected_log_ratios
    if args.loss == "ipo":
        losses = (h - 1 / (2 * args.beta)) ** 2
    elif args.loss == "hinge":
        losses = F.relu(1 - args.beta * h)
    else:
        logits = args.beta * h - (args.simpo_gamma if args.loss == "simpo" else 0)
        losses = -(1 - args.label_smoothing) * F.logsigmoid(logits) - args.label_smoothing * F.logsigmoid(-logits)
    chosen_nll = -logprobs[:, 0] / lengths[:, 0]
    return losses + args.nll_coef * chosen_nll, args.beta * log_ratios


@torch.no_grad()
def score_reference(args: Args, policy: common.Policy, pairs: data.Dataset, batches: list[np.ndarray]) -> Tensor:
    """The untrained policy's log-probs, [pairs, 2], for the rows in `batches`."""
    reference = torch.zeros(len(pairs), 2, device=policy.device)
    for rows in tqdm([] if args.loss == "simpo" else batches, "reference", leave=False, disable=dist.get_rank() > 0):
        for batch in common.micro_batches([policy], [pairs[row] for row in rows]):
            own_rows = common.to_device(rows, policy.device)[batch.examples]
            reference[own_rows] = batch.sum_by_sequence(policy(batch).logprobs).view(-1, 2)
    dist.all_reduce(reference)  # each pair was filled in by one rank
    return reference


def mean_metrics(
    args: Args, policy: common.Policy, pairs: data.Dataset, rows: np.ndarray, reference: Tensor
) -> dict[str, Tensor]:
    """Of a global batch, and outside `no_grad` its gradient. Every rank is given all of it, and computes its share."""
    reference_logprobs, parts = reference[common.to_device(rows, policy.device)], []
    for batch in common.micro_batches([policy], [pairs[row] for row in rows]):
        token_logprobs = policy(batch).logprobs  # [targets]
        logprobs = batch.sum_by_sequence(token_logprobs).view(-1, 2)  # [pairs, 2]: chosen, then rejected
        lengths = batch.sum_by_sequence(torch.ones_like(token_logprobs)).view(-1, 2)
        losses, rewards = preference_loss(args, logprobs, reference_logprobs[batch.examples], lengths)
        per_pair = {
            "loss": losses,
            "accuracy": (rewards[:, 0] > rewards[:, 1]).float(),  # a tie is wrong
            "chosen_reward": rewards[:, 0],
            "rejected_reward": rewards[:, 1],
            "chosen_logprob": logprobs[:, 0],
            "rejected_logprob": logprobs[:, 1],
        }
        sums = {name: values.sum() / len(rows) for name, values in per_pair.items()}
        if torch.is_grad_enabled():
            sums["loss"].backward()
        parts.append(torch.stack(list(sums.values())).detach())
    totals = torch.stack(parts).sum(0)
    dist.all_reduce(totals)
    return dict(zip(sums, totals))


@torch.no_grad()
def evaluate(args: Args, run: runs.Run, policy: common.Policy, held_out: data.Dataset, reference: Tensor) -> None:
    for rows in run.held_out_batches(args.batch_size):
        by_length = {"longer_accuracy": data.longer_wins(held_out, rows)}
        run.log_evaluation(mean_metrics(args, policy, held_out, rows, reference) | by_length, weight=len(rows))


def main(args: Args) -> None:
    run, loader = runs.Run("dpo", args), Loader(args)
    train, held_out = loader.pairs()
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

        # In a new run the policy is still the reference. One that resumes finds these in its checkpoint.
        reference = score_reference(args, policy, train, run.batches_ahead(order) if run.is_new else [])
        eval_batches = data.in_turn(len(held_out), args.batch_size) if run.is_new else []
        eval_reference = score_reference(args, policy, held_out, eval_batches)
        references = {"reference": reference, "eval_reference": eval_reference}

        run.resume(runs.State({"policy": policy}, optimizer, constants=references))
        if run.evaluation_due:
            evaluate(args, run, policy, held_out, eval_reference)
        for step in run.steps():  # between steps it writes the metrics, saves, and obeys signals
            lr = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            rows = order.rows(step)
            metrics = mean_metrics(args, policy, train, rows, reference)
            grad_norm = models.full_tensor(torch.nn.utils.clip_grad_norm_(trained, args.max_grad_norm, foreach=True))
            models.skip_unless_finite(optimizer, grad_norm, metrics["loss"])
            optimizer.step()
            optimizer.zero_grad()
            run.log(metrics | {"grad_norm": grad_norm, "lr": lr, "tokens": sum(train[row].num_tokens for row in rows)})
            if run.evaluation_due:
                evaluate(args, run, policy, held_out, eval_reference)
        loader.export(policy, run)


def cli() -> None:
    launch.script(main, Args)


if __name__ == "__main__":
    cli()
