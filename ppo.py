"""PPO on a reward, after "The N+ Implementation Details of RLHF with PPO" (Huang et al. 2024, arXiv 2403.17031).

    maximise  E[ score(prompt, response) - kl_coef * log(pi(response | prompt) / pi_ref(response | prompt)) ]

A step samples a rollout, turns scores and KL into advantages, and makes clipped updates on minibatches of it.
Every rank holds the whole rollout, so whitening and averaging are over the global batch. [tokens] has a number for
each sampled token, with no padding or mask, and `rollout.episode` says whose each is. A model is run on a micro-batch
of them, and gives [targets]: those at the places `batch.tokens`. Other departures from the paper: the score goes on
the last sampled token, and by default the critic is a head on the policy's trunk.

    python ppo.py --model runs/sft/model --reward runs/reward/model --data prompts.jsonl --out runs/ppo
    torchrun --nproc-per-node 8 ppo.py --model runs/sft/model --reward my.py:check --data prompts.jsonl --out runs/ppo
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import fully_shard

import common
from plumbing import data, flags, launch, models, runs
from plumbing.console import warn
from plumbing.flags import AUTO, Fixed, Fraction, Needs, NonNegative, Positive, Size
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
    max_new_tokens: Size = AUTO  # For a response, with all its turns. auto is 1024, or half of --max-length if less.
    temperature: Positive[float] = 0.7  # Of sampling, and so of every log-prob.
    seed: NonNegative[int] = 0  # Decides the held-out share, the order, the samples and LoRA's initial weights.

    missing_eos_penalty: NonNegative[float] = AUTO  # For not ending. auto is 1 if a reward is a model, and else 0.
    scale_scores: bool = False  # Standardise scores by the mean and deviation of all so far.
    score_clip: Positive[float] | None = None  # Clip centred, and perhaps scaled, scores to plus or minus this.

    kl_coef: NonNegative[float] = 0.05  # The penalty per nat of KL from the starting model.
    kl_estimator: Literal["k1", "k3", "full"] = "k1"  # k1 is subtracted from the reward. The others join the loss.
    kl_target: Annotated[Positive[float] | None, Needs("kl_coef")] = None  # Adapt --kl-coef to these nats an episode.
    kl_horizon: Annotated[Positive[int], Needs("kl_target")] = 10000  # It changes by a fifth in this many episodes.

    critic: Fixed[Literal["shared", "separate"]] = "shared"  # A head on the policy, or a copy of the first reward.
    critic_warmup: NonNegative[int] = 0  # For this many steps only the critic learns: if it is shared, only its head.
    gamma: Fraction = 1.0  # The discount per token.
    gae_lambda: Fraction = 0.95  # GAE's trade between the critic's bias (0) and the returns' variance (1).
    value_clip: Positive[float] = 0.2  # Nothing is gained by moving a value further than this from the rollout's.
    value_coef: NonNegative[float] = 0.1  # The value loss's weight.

    clip: Positive[float] = 0.2  # Nothing is gained by moving a token's probability ratio further than this from 1.
    clip_high: Positive[float] | None = None  # --clip for ratios above 1, if that should differ.
    importance_cap: Positive[float] | None = 2.0  # Weigh tokens by pi_trainer / pi_sampler, up to this. None is off.
    ppo_epochs: Size = 4  # Passes over each rollout.
    minibatches: Size = 1  # Optimizer steps per pass.
    stop_kl: Positive[float] | None = None  # Leave a rollout at the first minibatch whose approx_kl is above this.

    lr: NonNegative[float] = AUTO  # AdamW's peak learning rate. auto is 3e-6, or ten times that with --lora-rank.
    schedule: Literal["linear", "cosine", "constant"] = "linear"  # After warm-up: down towards 0, or level.
    warmup_ratio: Fraction = 0.0  # The share of the steps over which the rate rises to its peak.
    weight_decay: NonNegative[float] = 0.0  # AdamW's weight decay.
    max_grad_norm: Positive[float] = 1.0  # Clip the gradient to this norm.
    epochs: Positive[int] = 1  # Passes over the data.
    max_steps: NonNegative[int] | None = None  # Rollouts. Overrides --epochs. 0 only evaluates.

    def __post_init__(self) -> None:
        flags.default(self, lr=3e-5 if self.weights.lora_rank else 3e-6)
        flags.default(self, missing_eos_penalty=1.0 if self.rollout.has_reward_model else 0.0)


@dataclass(frozen=True)
class Models:
    policy: common.Policy
    reference: Any  # under LoRA, a view of the policy
    critic: common.Scorer | None  # None if the policy has the value head


@dataclass(frozen=True)
class Experience:
    """What an update learns from. The tensors are [tokens]."""

    rollout: Rollout
    old_logprobs: Tensor
    reference_logprobs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor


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


def abstention_penalties(rollout: Rollout) -> Tensor:
    """[episodes] Where one of several rewards gave None, its term is the lower of 0 and its lowest in the rollout.

    With no group to compare, nothing shows whether the prompt or the answer made it abstain. The answer must not gain.
    """
    terms = rollout.reward_terms  # [episodes, rewards]
    lowest = terms.nan_to_num().amin(0).clamp(max=0)
    return (terms.isnan() * -lowest).sum(1)


def standardise(scores: Tensor, moments: Tensor) -> Tensor:
    """By the mean and deviation of all scores so far. `moments`, their count, sum and sum of squares, is updated."""
    moments += torch.stack([~scores.isnan(), scores.double(), scores.double().square()]).nansum(1)
    count, total, squares = moments
    mean = total / count
    deviation = (squares / count - mean**2).clamp(min=0).sqrt()
    return ((scores - mean) / (deviation + 1e-6)).float()


def shape_scores(args: Args, scores: Tensor, finished: Tensor, moments: Tensor) -> Tensor:
    """[episodes] Scale, clip and penalise. An episode that failed before it sampled has NaN, and no tokens."""
    if args.scale_scores:
        scores = standardise(scores, moments)
    if args.score_clip is not None:
        scores = scores.clamp(-args.score_clip, args.score_clip)
    return scores - args.missing_eos_penalty * ~finished


def token_rewards(rollout: Rollout, scores: Tensor, kl_penalties: Tensor) -> Tensor:
    """[tokens] Each pays for its KL. An episode's last gets the score, less what was paid turn by turn."""
    is_last = rollout.episode != F.pad(rollout.episode[1:], (0, 1), value=-1)
    rest = scores - rollout.sum_by_episode(rollout.turn_rewards)
    return rollout.turn_rewards + is_last * rest[rollout.episode] - kl_penalties


def gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Schulman et al. 2017, equations 11 and 12. All are [episodes, longest], with 0 past an episode's end."""
    next_values = F.pad(values[:, 1:], (0, 1))
    deltas = rewards + gamma * next_values - values
    advantages = deltas.clone()
    for t in reversed(range(deltas.shape[1] - 1)):
        advantages[:, t] += gamma * gae_lambda * advantages[:, t + 1]
    return advantages


def clipped_policy_loss(ratios: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None) -> Tensor:
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + (clip_high or clip)) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def adapted_kl_coef(kl_coef: Tensor, kl: Tensor, target: float, episodes: int, horizon: int) -> Tensor:
    """The proportional controller of Ziegler et al. 2019 (arXiv 1909.08593), section 2.2, with their code's gain."""
    error = (kl / target - 1).clamp(-0.2, 0.2).nan_to_num()
    return kl_coef * (1 + error * min(episodes / horizon, 1))


@torch.no_grad()
def score_tokens(nets: Models, rollout: Rollout) -> Tensor:
    """[3, tokens] The policy's log-probs, the reference's, and the values of the states before them."""
    per_token = rollout.sampler_logprobs.new_zeros(3, len(rollout.episode))
    for batch in rollout.micro_batches([nets.policy, nets.reference, nets.critic]):
        output = nets.policy(batch)
        values = nets.critic(batch).values if nets.critic else output.values
        per_token[:, batch.tokens] = torch.stack([output.logprobs, nets.reference(batch).logprobs, values])
    dist.all_reduce(per_token)  # each token was filled in by one rank
    return per_token


def token_losses(args: Args, nets: Models, seen: Experience, kl_coef: Tensor, batch: RolloutBatch) -> dict[str, Tensor]:
    """[targets] The loss, its parts, and diagnostics."""
    output, own = nets.policy(batch, whole=args.kl_estimator == "full"), batch.tokens
    values = nets.critic(batch).values if nets.critic else output.values
    ratios = (output.logprobs - seen.old_logprobs[own]).exp()
    policy_loss = clipped_policy_loss(ratios, seen.advantages[own], args.clip, args.clip_high)
    value_loss = clipped_value_loss(values, seen.old_values[own], seen.returns[own], args.value_clip)
    kl_loss = torch.zeros_like(policy_loss)
    if args.kl_estimator == "k3":
        kl_loss = common.kl_k3(output.logprobs, seen.reference_logprobs[own])
    if args.kl_estimator == "full":
        kl_loss = common.kl_full(output.distribution, nets.reference(batch, whole=True).distribution)
    return {
        "loss": policy_loss + kl_coef * kl_loss + args.value_coef * value_loss,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "kl_loss": kl_loss,
        "approx_kl": common.kl_k3(seen.old_logprobs[own], output.logprobs),
        "clip_fraction": (ratios < 1 - args.clip) | (ratios > 1 + (args.clip_high or args.clip)),
    }


def accumulate_gradients(
    args: Args, nets: Models, seen: Experience, kl_coef: Tensor, minibatch: np.ndarray
) -> dict[str, Tensor]:
    """The gradient of one minibatch's loss, and its metrics. `minibatch`, [episodes], is true at its own."""
    rollout, parts = seen.rollout, []
    tokens = (rollout.num_tokens * common.to_device(minibatch, rollout.device)).sum().clamp(min=1)
    for batch in rollout.micro_batches([nets.policy, nets.reference, nets.critic], minibatch):
        sums = {name: x.sum() / tokens for name, x in token_losses(args, nets, seen, kl_coef, batch).items()}
        sums["loss"].backward()
        parts.append(torch.stack(list(sums.values())).detach())
    totals = torch.stack(parts).sum(0)
    dist.all_reduce(totals)
    return dict(zip(sums, totals))


def update(args: Args, run: runs.Run, nets: Models, optimizer: Any, seen: Experience, kl_coef: Tensor) -> None:
    """Epochs of clipped updates on one rollout."""
    count, trained, before = seen.rollout.num_episodes, optimizer.param_groups[0]["params"], run.updates
    passes = [np.array_split(run.rng.permutation(count), min(args.minibatches, count)) for _ in range(args.ppo_epochs)]
    for minibatch in (np.isin(np.arange(count), episodes) for each in passes for episodes in each):
        metrics = accumulate_gradients(args, nets, seen, kl_coef, minibatch)
        if run.step <= args.critic_warmup:
            nets.policy.lm.zero_grad()  # AdamW passes over a weight with no gradient, and does not decay it
        grad_norm = models.full_tensor(torch.nn.utils.clip_grad_norm_(trained, args.max_grad_norm, foreach=True))
        run.log(metrics | {"grad_norm": grad_norm})  # a name that comes again in a step is averaged
        if args.stop_kl and metrics["approx_kl"] > args.stop_kl:  # it is all-reduced, so all ranks stop together
            optimizer.zero_grad()
            break
        models.skip_unless_finite(optimizer, grad_norm, metrics["loss"])
        optimizer.step()
        optimizer.zero_grad()
    run.log({"updates": run.updates - before})


def experience(
    args: Args, run: runs.Run, sampler: Sampler, nets: Models, rollout: Rollout, kl_coef: Tensor, moments: Tensor
) -> Experience:
    """From scores to advantages and returns."""
    with run.timed("logprobs"):
        logprobs, reference_logprobs, values = score_tokens(nets, rollout)
    old_logprobs = logprobs if rollout.is_fresh else rollout.sampler_logprobs  # those of the weights that sampled
    gap, kl = old_logprobs - rollout.sampler_logprobs, common.kl_k1(old_logprobs, reference_logprobs)
    sampler_gap = gap.abs().mean()
    sampler.check_gap(rollout, sampler_gap)

    scores = rollout.scores - sampler.score_mean - abstention_penalties(rollout)
    scores = shape_scores(args, scores, rollout.finished, moments)
    rewards = token_rewards(rollout, scores, kl_coef * kl * (args.kl_estimator == "k1"))
    advantages = rollout.unpad(gae(rollout.pad(rewards), rollout.pad(values), args.gamma, args.gae_lambda))
    returns, advantages = advantages + values, common.whiten(advantages)
    if args.importance_cap:
        advantages = advantages * gap.exp().clamp(max=args.importance_cap)
    seen = Experience(rollout, old_logprobs, reference_logprobs, values, advantages, returns)

    sampler.show(rollout, reward=rewards, advantage=seen.advantages, kl=kl, value=values)
    unexplained = ((returns - values).var(correction=0) + 1e-8) / (returns.var(correction=0) + 1e-8)
    run.log({"sampler_gap": sampler_gap, "explained_variance": 1 - unexplained})
    return seen


def evaluate(args: Args, run: runs.Run, sampler: Sampler, nets: Models, held_out: data.Dataset) -> None:
    for rows in run.held_out_batches(args.batch_size):
        rollout = score_failures(args, sampler.sample_held_out(nets.policy, held_out, rows))
        logprobs, reference_logprobs, _ = score_tokens(nets, rollout)
        kl = rollout.sum_by_episode(common.kl_k1(logprobs, reference_logprobs))
        loss = args.kl_coef * rollout.mean(kl) - rollout.metrics["score"]  # the objective, negated
        run.log_evaluation(rollout.metrics | {"kl": rollout.mean(kl), "loss": loss}, weight=rollout.num_episodes)
        run.log_samples(rollout.lines, kl=kl)


def shard(loader: Loader, model: Any) -> Any:
    for module in loader.to_shard(model):  # each block, then the root; none, if FSDP has nothing to do
        fully_shard(module, **loader.fsdp_options)
        if dist.get_world_size() > 1:  # the loss has a global denominator, so ranks' gradients add up
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
    return model


def main(args: Args) -> None:
    run, loader = runs.Run("ppo", args), Loader(args)
    sampler = Sampler(args, loader, run)
    train, held_out = sampler.load_prompts()
    order = data.Order(len(train), args.batch_size, args.seed, fill=args.max_steps is not None)
    steps = args.epochs * order.steps_per_epoch if args.max_steps is None else args.max_steps
    if args.critic_warmup >= steps > 0:
        warn(f"--critic-warmup {args.critic_warmup} takes all {steps} steps, so the policy will not change")

    with run.open(steps, train, held_out):
        is_past = "critic_warmup" in run.changed and 0 < args.critic_warmup <= run.steps_before
        flags.require(
            not is_past, f"--critic-warmup counts from the first run's start: add its {run.steps_before} steps"
        )
        policy = shard(loader, loader.policy(value_head=args.critic == "shared"))
        reference = loader.without_adapters() or shard(loader, loader.frozen())
        for model in sampler.load_rewards(beside=reference):
            shard(loader, model)
        critic = shard(loader, sampler.load_critic(policy)) if args.critic == "separate" else None
        nets, learners = Models(policy, reference, critic), {"policy": policy} | ({"critic": critic} if critic else {})
        trained = [weight for model in learners.values() for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=args.weight_decay, fused=True)
        loader.rehearse()  # on a GPU, see now that the largest micro-batch fits

        kl_coef = torch.tensor(args.kl_coef, device=run.device)
        moments = torch.zeros(3, dtype=torch.float64, device=run.device)
        # What a branch takes over from the run that it starts from
        carried = ["kl_coef"] if args.kl_target and "kl_coef" not in run.changed else []
        carried += [] if sampler.rewards_have_changed else ["score_moments"]
        run.resume(runs.State(learners, optimizer, {"kl_coef": kl_coef, "score_moments": moments}), carried)
        if run.evaluation_due:
            evaluate(args, run, sampler, nets, held_out)
        for step in run.steps():  # between steps it writes the metrics, saves, and obeys signals
            lr = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            rollout = score_failures(args, sampler.sample(policy, train, order.rows(step)))
            seen = experience(args, run, sampler, nets, rollout, kl_coef, moments)
            with run.timed("update"):
                update(args, run, nets, optimizer, seen, kl_coef)
            kl = rollout.mean(rollout.sum_by_episode(common.kl_k1(seen.old_logprobs, seen.reference_logprobs)))
            run.log(rollout.metrics | {"kl": kl, "kl_coef": kl_coef, "lr": lr})
            if args.kl_target and step > args.critic_warmup:
                kl_coef.copy_(adapted_kl_coef(kl_coef, kl, args.kl_target, rollout.num_episodes, args.kl_horizon))
            if run.evaluation_due:
                evaluate(args, run, sampler, nets, held_out)
        loader.export(policy, run)


def cli() -> None:
    launch.script(main, Args)


if __name__ == "__main__":
    cli()
