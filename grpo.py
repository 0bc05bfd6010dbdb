"""GRPO (Shao et al. 2024, arXiv 2402.03300). Its flags also give Dr. GRPO, RLOO and DAPO: see docs/grpo.md.

    advantage = (score - the mean of its group's) / their deviation
    loss = mean over the global batch's tokens of  PPO's clipped loss + kl_coef * KL(pi || pi_ref)

Every rank holds the whole rollout. A group's episodes are neighbours in [episodes]. [tokens] has a number for each
sampled token, with no padding or mask, and `rollout.episode` and `rollout.turn` say whose each is. A model is run on
a micro-batch of them, with no dropout, and gives [targets]: those at the places `batch.tokens`. To sum such numbers
over each episode, with gradients, call `rollout.sum_by_episode(values, batch)`.

    python grpo.py --model runs/sft/model --reward my.py:check --data prompts.jsonl --out runs/grpo
    torchrun --nproc-per-node 8 grpo.py --model runs/sft/model --reward my.py:check --data prompts.jsonl --out runs/grpo
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard

import common
from plumbing import data, flags, launch, models, runs
from plumbing.console import warn
from plumbing.flags import AUTO, Count, Fraction, MayChange, Needs, NonNegative, Positive, Size
from plumbing.loader import Loader
from plumbing.rollouts import Rollout, RolloutArgs, RolloutBatch, Sampler


@dataclass(frozen=True)
class Args:
    weights: models.ModelArgs
    inputs: data.DataArgs
    rollout: RolloutArgs  # the rewards, tools and environment
    run: runs.RunArgs
    memory: models.MemoryArgs

    batch_size: Size = 512  # Episodes per rollout, over all ranks.
    group_size: Size = 8  # Episodes for each prompt.
    resample: Count = 0  # DAPO: up to this many more draws, to replace groups of equal scores.
    max_new_tokens: Size = AUTO  # For a response, with all its turns. auto is 1024, or half of --max-length if less.
    temperature: Positive[float] = 1.0  # Of sampling, and so of every log-prob.
    seed: NonNegative[int] = 0  # Decides the held-out share, the order, the samples and LoRA's initial weights.

    missing_eos_penalty: NonNegative[float] = AUTO  # For not ending. auto is 1 if a reward is a model, and else 0.
    overlong_buffer: Count = 0  # DAPO: a penalty that grows from 0 to 1 over the last this many of --max-new-tokens.
    skip_zero_advantage: bool = False  # Save time: groups with no advantage give no loss, and so no KL term either.
    leave_one_out: bool = False  # RLOO: the baseline is the mean of the group's other scores.
    group_deviation: Literal["auto", "on", "off"] = "auto"  # Divide by it? auto is on, unless --leave-one-out.

    kl_coef: NonNegative[float] = AUTO  # For KL from the start. auto is 0.05 if a reward is a model, and else 0.
    kl_estimator: Annotated[Literal["k1", "k3", "full"], Needs("kl_coef")] = "k3"  # k1 goes in the score, not the loss.
    kl_bias_correction: bool = False  # Weigh k3 by the ratio, which gives it the gradient of KL(pi || pi_ref).
    log_kl: MayChange[bool] = False  # At --kl-coef 0, load the reference all the same, to report `kl`.

    loss_average: Literal["token", "response", "constant"] = "token"  # As in DAPO, GRPO and Dr. GRPO.
    mask_overlong: bool = False  # A response that did not end gives no loss. Its score still counts in its group.
    clip: Positive[float] = 0.2  # Nothing is gained by moving a token's probability ratio further than this from 1.
    clip_high: Positive[float] | None = None  # --clip for ratios above 1, if that should differ.
    importance_cap: Positive[float] | None = 2.0  # Weigh tokens by pi_trainer / pi_sampler, up to this. None is off.
    ppo_epochs: Size = 1  # Passes over each rollout.
    minibatches: Size = 1  # Optimizer steps per pass.
    stop_kl: Positive[float] | None = None  # Leave a rollout at the first minibatch whose approx_kl is above this.

    lr: NonNegative[float] = AUTO  # AdamW's peak learning rate. auto is 3e-6, or ten times that with --lora-rank.
    schedule: Literal["linear", "cosine", "constant"] = "linear"  # After warm-up: down towards 0, or level.
    warmup_ratio: Fraction = 0.0  # The share of the steps over which the rate rises to its peak.
    weight_decay: NonNegative[float] = 0.0  # AdamW's weight decay.
    max_grad_norm: Positive[float] = 1.0  # Clip the gradient to this norm.
    epochs: Positive[int] = 1  # Passes over the data.
    max_steps: NonNegative[int] | None = None  # Rollouts. Overrides --epochs. 0 only evaluates.

    @property
    def kl_kind(self) -> str | None:
        return self.kl_estimator if self.kl_coef else None

    def __post_init__(self) -> None:
        has_model = self.rollout.has_reward_model  # which can be fooled, and whose score means nothing on cut text
        flags.default(self, kl_coef=0.05 if has_model else 0.0, missing_eos_penalty=1.0 if has_model else 0.0)
        flags.default(self, lr=3e-5 if self.weights.lora_rank else 3e-6)
        divides = self.group_size > 1 and self.batch_size % self.group_size == 0
        flags.require(divides, f"--group-size must be at least 2 and divide --batch-size {self.batch_size}")
        flags.require(self.kl_kind == "k3" or not self.kl_bias_correction, "--kl-bias-correction needs a k3 term")


def learning_rate(args: Args, step: int, steps: int) -> float:
    """Steps count from 1, and none has a rate of 0."""
    warmup = int(args.warmup_ratio * steps)
    if step <= warmup:
        return args.lr * step / warmup
    progress = (step - warmup - 1) / (steps - warmup)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}
    return args.lr * factors[args.schedule]


def score_failures(args: Args, rollout: Rollout) -> Rollout:
    """An episode with no score counts as the lower of 0 and the lowest score in its rollout, or as --failure-score.

    If it were left out, the policy would learn to get no score wherever it would get a bad one.
    """
    failure_score = args.rollout.failure_score
    if failure_score is None:
        failure_score = min([0.0, *rollout.given_scores])
    return rollout.with_failure_score(failure_score)


def equal_groups(rollout: Rollout) -> np.ndarray:
    """[groups] True where the reward, before any penalty, cannot tell a group's episodes apart."""
    return np.array([max(scores, default=0) - min(scores, default=0) <= 1e-5 for scores in rollout.scores_by_group])


def collect(args: Args, sampler: Sampler, policy: common.Policy, train: data.Dataset, rows: np.ndarray) -> Rollout:
    """A scored group for each row. With --resample, groups of equal scores give way to those of other prompts."""
    rollout = first = score_failures(args, sampler.sample(policy, train, rows, args.group_size))
    for _ in range(args.resample):
        if equal_groups(rollout).any():
            others = score_failures(args, sampler.sample_more(policy, train, like=first))
            rollout = rollout.replace_groups(equal_groups(rollout), others, wanted=~equal_groups(others))
    rollout.metrics |= {"equal_groups": equal_groups(first).mean(), "equal_groups_left": equal_groups(rollout).mean()}
    return rollout


def count_idle_steps(rollout: Rollout, idle_steps: int, steps: int) -> int:
    """Count the steps running in which nearly no group could teach anything, and warn when they are many."""
    if rollout.metrics["equal_groups_left"] < 0.9:
        return 0
    if idle_steps + 1 == min(5, steps):
        warn("nearly every group has equal scores, and teaches nothing: see docs/grpo.md")
    return idle_steps + 1


@torch.no_grad()
def logprobs_under(model: common.Policy, rollout: Rollout) -> Tensor:
    logprobs = torch.zeros_like(rollout.sampler_logprobs)  # [tokens]
    for batch in rollout.micro_batches([model], cut_groups=True):
        logprobs[batch.tokens] = model(batch).logprobs
    dist.all_reduce(logprobs)  # each token was filled in by one rank
    return logprobs


def shape_scores(args: Args, rollout: Rollout, kl: Tensor | None) -> Tensor:
    """[episodes] Less the penalties for not ending, for length (DAPO's equation 13), and with k1 for KL (RLOO)."""
    scores = rollout.scores - args.missing_eos_penalty * ~rollout.finished
    if args.overlong_buffer:
        excess = rollout.lengths - (args.max_new_tokens - args.overlong_buffer)
        scores = scores - excess.clamp(min=0) / args.overlong_buffer
    if kl is not None and args.kl_kind == "k1":  # in the loss, its gradient would be 0 on average
        scores = scores - args.kl_coef * rollout.sum_by_episode(kl)
    return scores


def group_advantages(args: Args, scores: Tensor) -> Tensor:
    """[groups, group_size]. An episode that failed before it sampled has a score of NaN, and is left out."""
    scored, scores = ~scores.isnan(), common.exact_ties(scores)  # or the division below would magnify rounding
    centred = (scores - scores.nanmean(1, keepdim=True)).where(scored, 0)
    count = scored.sum(1, keepdim=True)
    others = (count - 1).clamp(min=1)
    deviation = (centred.square().sum(1, keepdim=True) / others).sqrt()
    advantages = centred * count / others if args.leave_one_out else centred  # the score less the others' mean
    divides = args.group_deviation == "on" or (args.group_deviation == "auto" and not args.leave_one_out)
    return advantages / (deviation + 1e-4) if divides else advantages


def loss_weights(args: Args, rollout: Rollout, minibatch: np.ndarray) -> Tensor:
    """[tokens] What each weighs in the loss. `minibatch`, [episodes], is true at its own."""
    members = common.to_device(minibatch, rollout.device)
    tokens = rollout.num_tokens * members  # [episodes]
    if args.mask_overlong:  # A failed episode is unfinished too, but must not escape its loss.
        tokens = tokens * (rollout.finished | rollout.failed)
    counts = tokens > 0
    if args.loss_average == "token":  # DAPO: all tokens weigh the same
        return (counts / tokens.sum().clamp(min=1))[rollout.episode]
    if args.loss_average == "response":  # GRPO: all responses weigh the same
        return (counts / (counts.sum() * tokens).clamp(min=1))[rollout.episode]
    return (counts / (members.sum() * args.max_new_tokens))[rollout.episode]  # Dr. GRPO: a constant


@dataclass(frozen=True)
class Experience:
    """What an update learns from. The tensors are [tokens]."""

    rollout: Rollout
    advantages: Tensor
    old_logprobs: Tensor | None  # the trainer's, from before the first update, if they had a pass of their own
    reference_logprobs: Any  # None if there is no reference


def token_losses(
    args: Args, policy: common.Policy, reference: Any, seen: Experience, batch: RolloutBatch
) -> dict[str, Tensor]:
    """[targets] The loss, its parts, and diagnostics."""
    output, sampler_logprobs = policy(batch, whole=args.kl_kind == "full"), seen.rollout.sampler_logprobs[batch.tokens]
    if seen.old_logprobs is not None:
        old_logprobs = seen.old_logprobs[batch.tokens]
    else:  # a rollout is fresh until the optimizer's next step, and until then every ratio is 1
        old_logprobs = output.logprobs.detach() if seen.rollout.is_fresh else sampler_logprobs
    advantages, gap = seen.advantages[batch.tokens], old_logprobs - sampler_logprobs
    if args.importance_cap:
        advantages = advantages * gap.exp().clamp(max=args.importance_cap)

    ratios = (output.logprobs - old_logprobs).exp()
    clipped = ratios.clamp(1 - args.clip, 1 + (args.clip_high or args.clip))
    policy_loss, kl_loss = -torch.minimum(ratios * advantages, clipped * advantages), torch.zeros_like(ratios)
    if args.kl_kind == "full":
        kl_loss = common.kl_full(output.distribution, reference(batch, whole=True).distribution)
    elif args.kl_estimator == "k3" and reference:
        kl_loss = common.kl_k3(output.logprobs, seen.reference_logprobs[batch.tokens])
        kl_loss = kl_loss * ratios if args.kl_bias_correction else kl_loss
    # A fork adds its term here. Under --skip-zero-advantage, groups with no advantage never get this far.
    losses = {"loss": policy_loss + args.kl_coef * kl_loss, "policy_loss": policy_loss, "kl_loss": kl_loss}
    approx_kl = common.kl_k3(old_logprobs, output.logprobs)
    return losses | {"approx_kl": approx_kl, "clip_fraction": clipped != ratios, "sampler_gap": gap.abs()}


def episodes_with_a_loss(args: Args, seen: Experience) -> np.ndarray:
    """[episodes] True at those to run through the model. Any others still count in the loss's denominator."""
    rollout = seen.rollout
    if not args.skip_zero_advantage:
        return np.ones(rollout.num_episodes, bool)
    has_advantage = rollout.sum_by_episode(seen.advantages.abs()).view(rollout.num_groups, -1).any(1)  # [groups]
    return has_advantage.cpu().numpy().repeat(rollout.group_size)


def accumulate_gradients(
    args: Args, policy: common.Policy, reference: Any, seen: Experience, minibatch: np.ndarray, has_loss: np.ndarray
) -> dict[str, Tensor]:
    """The gradient of one minibatch's loss. Returns its metrics, over all ranks."""
    rollout, weights, parts = seen.rollout, loss_weights(args, seen.rollout, minibatch), []
    ran = (weights > 0) & common.to_device(has_loss, rollout.device)[rollout.episode]
    shares = ran / ran.sum().clamp(min=1)  # a diagnostic is a plain mean over the tokens that ran
    # Each rank gets its share of these episodes, in batches that may be empty. This loss is a sum over tokens, so a
    # group may be cut. One that compares a group's episodes must leave that out, and take those of `batch.groups`.
    for batch in rollout.micro_batches([policy, reference], minibatch & has_loss, cut_groups=True):
        per_token = token_losses(args, policy, reference, seen, batch)
        sums = {
            name: x.float() @ (weights if "loss" in name else shares)[batch.tokens] for name, x in per_token.items()
        }
        sums["loss"].backward()
        parts.append(torch.stack(list(sums.values())).detach())
    totals = torch.stack(parts).sum(0)
    dist.all_reduce(totals)
    return dict(zip(sums, totals))


def train_step(
    args: Args, run: runs.Run, sampler: Sampler, policy: Any, reference: Any, optimizer: Any, rollout: Rollout
) -> None:
    """From a scored rollout to new weights. Minibatches are made of whole groups."""
    count = rollout.num_groups
    passes = [np.array_split(run.rng.permutation(count), min(args.minibatches, count)) for _ in range(args.ppo_epochs)]
    minibatches = [rollout.in_groups(groups) for each in passes for groups in each]

    old_logprobs = reference_logprobs = kl = None
    with run.timed("logprobs"):
        if rollout.is_fresh and (len(minibatches) > 1 or args.kl_kind == "k1"):
            old_logprobs = logprobs_under(policy, rollout)
        if reference:
            reference_logprobs = logprobs_under(reference, rollout)
            kl = common.kl_k1(rollout.sampler_logprobs if old_logprobs is None else old_logprobs, reference_logprobs)
            run.log({"kl": rollout.mean(rollout.sum_by_episode(kl))})
    scores = shape_scores(args, rollout, kl)
    advantages = group_advantages(args, scores.view(count, -1)).flatten()[rollout.episode]  # [tokens]
    seen = Experience(rollout, advantages, old_logprobs, reference_logprobs)
    sampler.show(rollout, reward=scores[rollout.episode], advantage=seen.advantages, kl=kl)

    with run.timed("update"):
        has_loss = episodes_with_a_loss(args, seen)
        for minibatch in minibatches:
            metrics = accumulate_gradients(args, policy, reference, seen, minibatch, has_loss)
            sampler.check_gap(rollout, metrics["sampler_gap"])  # it stops the run if that is far more than rounding
            grad_norm = models.full_tensor(torch.nn.utils.clip_grad_norm_(policy.parameters(), args.max_grad_norm))
            run.log(metrics | {"grad_norm": grad_norm})  # a name that comes again in a step is averaged
            if args.stop_kl and metrics["approx_kl"] > args.stop_kl:
                optimizer.zero_grad()
                break
            models.skip_unless_finite(optimizer, grad_norm, metrics["loss"])  # after a NaN, the step does nothing
            optimizer.step()
            optimizer.zero_grad()


def evaluate(args: Args, run: runs.Run, sampler: Sampler, policy: Any, reference: Any, held_out: data.Dataset) -> None:
    for rows in run.held_out_batches(args.batch_size):
        rollout = score_failures(args, sampler.sample_held_out(policy, held_out, rows))
        columns = {}
        if reference:
            columns["kl"] = rollout.sum_by_episode(logprobs_under(policy, rollout) - logprobs_under(reference, rollout))
            rollout.metrics["kl"] = rollout.mean(columns["kl"])
        loss = args.kl_coef * rollout.metrics.get("kl", 0) - rollout.metrics["score"]  # PPO's objective, negated
        run.log_evaluation(rollout.metrics | {"loss": loss}, weight=rollout.num_episodes)
        run.log_samples(rollout.lines, **columns)


def shard(loader: Loader, model: Any) -> Any:
    for module in loader.to_shard(model):  # each block, then the root; none, if FSDP has nothing to do
        fully_shard(module, **loader.fsdp_options)
        if dist.get_world_size() > 1:  # the loss has a global denominator, so ranks' gradients add up
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
    return model


def main(args: Args) -> None:
    # These read the groups at the top of Args, and seed, batch_size, max_steps, temperature and max_new_tokens.
    run, loader = runs.Run("grpo", args), Loader(args)
    sampler = Sampler(args, loader, run)
    flags.require(args.overlong_buffer <= args.max_new_tokens, "--overlong-buffer must be at most --max-new-tokens")
    train, held_out = sampler.load_prompts()
    order = data.Order(len(train), args.batch_size // args.group_size, args.seed, fill=args.max_steps is not None)
    steps = args.epochs * order.steps_per_epoch if args.max_steps is None else args.max_steps

    with run.open(steps, train, held_out):
        policy, reference = shard(loader, loader.policy()), None
        if args.kl_coef or args.log_kl:
            reference = loader.without_adapters() or shard(loader, loader.frozen())  # with LoRA, a view of the policy
        for model in sampler.load_rewards(beside=reference):  # an adapter shares the reference's weights
            shard(loader, model)
        trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=args.weight_decay, fused=True)
        loader.rehearse()  # on a GPU, see now that the largest micro-batch fits

        run.resume(runs.State({"policy": policy}, optimizer))
        if run.evaluation_due:
            evaluate(args, run, sampler, policy, reference, held_out)
        idle_steps = 0
        for step in run.steps():  # between steps it writes the metrics, saves, and obeys signals
            lr = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            rollout, before = collect(args, sampler, policy, train, order.rows(step)), run.updates
            idle_steps = count_idle_steps(rollout, idle_steps, steps)
            train_step(args, run, sampler, policy, reference, optimizer, rollout)
            run.log(rollout.metrics | {"lr": lr, "updates": run.updates - before})
            if run.evaluation_due:
                evaluate(args, run, sampler, policy, reference, held_out)
        loader.export(policy, run)


def cli() -> None:
    launch.script(main, Args)


if __name__ == "__main__":
    cli()
