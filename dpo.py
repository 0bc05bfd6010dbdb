"""Direct preference optimisation (Rafailov et al. 2023, arXiv 2305.18290), and three relatives.

    reward(answer) = beta * (log pi(answer | prompt) - log pi_ref(answer | prompt))
    loss = - mean over the global batch's pairs of log sigmoid(reward(chosen) - reward(rejected))

The reference is the starting model. It is scored once, before training, so only one model is ever in memory.

    python dpo.py --model runs/sft/model --data pairs.jsonl --out runs/dpo
    torchrun --nproc-per-node 8 dpo.py --model runs/sft/model --data pairs.jsonl --out runs/dpo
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
from tqdm import tqdm

import common
from plumbing import data, export, launch, models, runs
from plumbing.console import UserError
from plumbing.data.order import Order, in_turn
from plumbing.models import headroom, memory
from plumbing.models.memory import MemoryArgs
from plumbing.storage.settings import Settings
from plumbing.storage.state import State

_METRICS = ("loss", "accuracy", "chosen_reward", "rejected_reward", "chosen_logprob", "rejected_logprob")
_EVAL_METRICS = (*_METRICS, "longer_accuracy")


@dataclass(frozen=True)
class Args:
    weights: models.ModelArgs
    inputs: data.DataArgs
    run: runs.RunArgs
    memory: MemoryArgs
    loss: Literal["sigmoid", "ipo", "hinge", "simpo"] = "sigmoid"
    """sigmoid is DPO. ipo and simpo divide each answer's log-prob by its length. simpo has no reference."""
    beta: float = 0.1
    """The strength of the KL constraint (tau in IPO). SimPO's paper uses 2 to 10."""
    label_smoothing: float = 0.0
    """The chance that a pair's label is flipped, below 0.5: conservative DPO. For sigmoid and simpo."""
    simpo_gamma: float = 0.5
    """SimPO's target margin between the two rewards."""
    nll_coef: float = 0.0
    """Add this times the chosen answer's mean negative log-prob per token."""
    batch_size: int = 32
    """Pairs per optimizer step, over all ranks."""
    lr: float = launch.AUTO
    """AdamW's peak learning rate. auto is 1e-6, or ten times that with --lora-rank."""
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
            above_zero="beta batch_size max_grad_norm epochs max_length",
            at_least_zero="simpo_gamma nll_coef lr weight_decay max_steps seed",
            zero_to_one="warmup_ratio",
        )
        if not 0 <= self.label_smoothing < 0.5 or (self.label_smoothing and self.loss in ("ipo", "hinge")):
            raise UserError("--label-smoothing must be at least 0 and below 0.5, and needs --loss sigmoid or simpo")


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


def pair_metrics(args: Args, policy: common.Policy, batch: common.Batch, reference: Tensor) -> Tensor:
    """Each of _METRICS, summed over a micro-batch. `reference` is [pairs of the global batch, 2]."""
    token_logprobs, _ = policy(batch)  # [2 * pairs, length]: chosen, rejected, chosen, ...
    logprobs, lengths = token_logprobs.sum(1).view(-1, 2), batch.mask.sum(1).view(-1, 2)
    pairs = batch.sequences[::2] // 2  # pair n of the global batch is its sequences 2n and 2n + 1
    losses, rewards = preference_loss(args, logprobs, reference[pairs], lengths)
    chosen_rewards, rejected_rewards = rewards.unbind(1)
    chosen_logprobs, rejected_logprobs = logprobs.unbind(1)
    correct = (chosen_rewards > rejected_rewards).float()  # a tie is wrong
    return torch.stack([losses, correct, chosen_rewards, rejected_rewards, chosen_logprobs, rejected_logprobs]).sum(1)


@torch.no_grad()
@headroom.retried
def score_reference(
    args: Args, policy: common.Policy, pairs: data.Dataset, batches: Sequence[np.ndarray], device: torch.device
) -> Tensor:
    """The untrained policy's log-probs, [pairs, 2], for the rows in `batches`."""
    reference = torch.zeros(len(pairs), 2, device=device)
    if args.loss == "simpo":
        return reference
    for rows in tqdm(batches, "reference", leave=False, disable=dist.get_rank() != 0):
        examples = [pairs[row] for row in rows]
        logprobs = torch.zeros(2 * len(rows), device=device)
        shares = common.micro_batches(examples, args.memory.micro_batch_tokens, policy.packed, device)
        for batch in headroom.gathered_once(shares, policy):
            token_logprobs, _ = policy(batch)
            logprobs[batch.sequences] = token_logprobs.sum(1)
        reference[common.to_device(rows, device)] = logprobs.view(-1, 2)
    dist.all_reduce(reference)  # each pair was filled in by one rank
    return reference


@headroom.retried
def train_step(
    args: Args,
    policy: common.Policy,
    optimizer: torch.optim.Optimizer,
    examples: Sequence[common.Example],
    reference: Tensor,
    device: torch.device,
) -> runs.Metrics:
    """One update on a global batch. Every rank is given all of it, and computes its share."""
    totals = torch.zeros(len(_METRICS), device=device)
    batches = common.micro_batches(examples, args.memory.micro_batch_tokens, policy.packed, device)
    for batch in headroom.gathered_once(batches, policy):
        with runs.phase("forward"):
            shares = pair_metrics(args, policy, batch, reference) / len(examples)
            loss = shares[_METRICS.index("loss")]
        with runs.phase("backward"):
            (loss * dist.get_world_size()).backward()  # FSDP averages over the ranks, and we want their sum
        totals += shares.detach()
    dist.all_reduce(totals)
    metrics = dict(zip(_METRICS, totals))
    with runs.phase("optimizer"):
        grad_norm = memory.whole(torch.nn.utils.clip_grad_norm_(policy.parameters(), args.max_grad_norm, foreach=True))
        memory.skip_unless_finite(optimizer, grad_norm, metrics["loss"])
        optimizer.step()
        optimizer.zero_grad()
    tokens = sum(example.num_tokens for example in examples)
    return {**metrics, "grad_norm": grad_norm, "tokens": tokens}


@torch.no_grad()
@headroom.retried
def evaluate(
    args: Args, policy: common.Policy, held_out: data.Dataset, reference: Tensor, device: torch.device
) -> runs.Metrics:
    parts = []
    for file, rows in held_out.batches(args.batch_size):
        totals = torch.zeros(len(_METRICS), device=device)
        examples = [held_out[row] for row in rows]
        batches = common.micro_batches(examples, args.memory.micro_batch_tokens, policy.packed, device)
        for batch in headroom.gathered_once(batches, policy):
            totals += pair_metrics(args, policy, batch, reference[common.to_device(rows, device)])
        dist.all_reduce(totals)
        means = [*(totals / len(rows)), data.longer_wins(held_out, rows)]
        metrics = {f"eval/{name}": mean for name, mean in zip(_EVAL_METRICS, means)}
        parts.append((runs.also_under(file, metrics), len(rows)))
    return runs.weighted_means(parts)


def main(args: Args) -> None:
    device = launch.start(args.seed)
    args = launch.fill(args, lr=1e-5 if args.weights.lora_rank else 1e-6)
    settings = Settings.of(args)
    runs.check(args.run, "dpo", settings)  # mistakes show before the data is tokenised
    runs.refuse_if_set(settings, "simpo_gamma", args.loss != "simpo", "without --loss simpo")
    tokenizer = models.load_tokenizer(args.weights, args.inputs.chat_template)
    models.check(args.weights)
    max_length = models.fit_length(args.weights, args.max_length)
    train, held_out = data.load_pairs(args.inputs, tokenizer, max_length, args.seed, shared=True)
    order = Order(len(train), args.batch_size, args.seed)
    steps = args.epochs * order.steps_per_epoch if args.max_steps is None else args.max_steps
    settings |= runs.identity("dpo", train, held_out, [args.weights.model])

    with runs.Run(args.run, settings, steps, device, _EVAL_METRICS if len(held_out) else ()) as run:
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

        reference = torch.zeros(len(train), 2, device=device)
        eval_reference = torch.zeros(len(held_out), 2, device=device)
        if run.is_new:  # the policy is still the reference. A run that resumes finds these in its checkpoint.
            reference = score_reference(args, policy, train, run.batches_ahead(order), device)
            eval_reference = score_reference(args, policy, held_out, in_turn(len(held_out), args.batch_size), device)
        references = {"reference": reference, "eval_reference": eval_reference}

        if run.resume(State({"policy": policy}, optimizer, constants=references)) == 0:
            run.log(evaluate(args, policy, held_out, eval_reference, device))
            run.end_step(0)
        for step in run.steps():
            lr = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            rows = order.rows(step)
            examples = [train[row] for row in rows]
            batch_reference = reference[common.to_device(rows, device)]
            run.log(train_step(args, policy, optimizer, examples, batch_reference, device) | {"lr": lr})
            if run.evaluation_due(step):
                run.log(evaluate(args, policy, held_out, eval_reference, device))
            run.end_step(step)
        export.save(policy, args.weights, tokenizer, args.run.out)


def cli() -> None:
    with launch.clean_exit():
        main(launch.parse(Args, description=__doc__))


if __name__ == "__main__":
    cli()
