"""PPO on a reward, after "The N+ Implementation Details of RLHF with PPO" (Huang et al. 2024, arXiv 2403.17031).

    maximise  E[ score(prompt, response) - kl_coef * log(pi(response | prompt) / pi_ref(response | prompt)) ]

A step samples a rollout, turns scores and KL into advantages, and makes clipped updates on minibatches of it.
Every rank holds the whole rollout, a few numbers a token, so whitening and averaging are over the global batch.
Other departures from the paper: the score goes on the last sampled token, and by default the critic is a head
on the policy's trunk.

    python ppo.py --model runs/sft/model --reward runs/reward/model --data prompts.jsonl --out runs/ppo
    torchrun --nproc-per-node 8 ppo.py --model runs/sft/model --reward my.py:check --data prompts.jsonl --out runs/ppo
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import fully_shard

import common
from plumbing import data, export, launch, models, rewards, rollouts, runs
from plumbing.console import UserError, say, warn
from plumbing.data.order import Order
from plumbing.models import headroom, memory, sampling
from plumbing.models.memory import MemoryArgs
from plumbing.rollouts import environments, token_page
from plumbing.rollouts.environments import EpisodeArgs
from plumbing.storage import model_names
from plumbing.storage.settings import Settings
from plumbing.storage.state import State

_UPDATE_METRICS = ("loss", "policy_loss", "value_loss", "kl_loss", "approx_kl", "clip_fraction")
_EVAL_METRICS = ("loss", "score", "kl", "entropy", "length", "eos_rate", "reward", "turns", "tools")  # score/1 too


@dataclass(frozen=True)
class Args:
    weights: models.ModelArgs
    inputs: data.DataArgs
    run: runs.RunArgs
    memory: MemoryArgs
    reward: tuple[str, ...] = ()
    """Any of: reward.py's model, a classifier as MODEL[:LABEL], FILE.py:FUNCTION. An environment may bring its own."""
    reward_weights: tuple[float, ...] = ()
    """One for each reward. The score is their weighted sum; by default the plain sum."""
    reward_inputs: tuple[rewards.Input, ...] = ()
    """One for each reward: does a classifier read prompt and completion joined, as a pair, or the completion alone?"""
    max_new_tokens: int = launch.AUTO
    """The longest response, with all its turns. auto is 1024, or half of --max-length if that is less."""
    temperature: float = 0.7
    """Of sampling, and of every log-prob that is compared with a sampled one."""
    kl_coef: float = 0.05
    """The penalty per nat of KL from the starting model."""
    kl_target: float | None = None
    """Adapt the coefficient, starting from --kl-coef, to reach this many nats per episode."""
    kl_horizon: int = 10000
    """About how many episodes the adaptive coefficient takes to change by a fifth."""
    missing_eos_penalty: float = launch.AUTO
    """Subtracted from the score of a response that did not end. auto is 1 if a reward is a model, and else 0."""
    scale_scores: bool = False
    """Standardise scores by the mean and deviation of all so far."""
    score_clip: float | None = None
    """Clip centred, and perhaps scaled, scores to plus or minus this."""
    critic: Literal["shared", "separate"] = "shared"
    """A value head on the policy's trunk, or a model of its own: a copy of the first reward, if that can serve."""
    gamma: float = 1.0
    """The discount per token."""
    gae_lambda: float = 0.95
    """GAE's trade between the critic's bias (0) and the returns' variance (1)."""
    ppo_epochs: int = 4
    """Passes over each rollout."""
    minibatches: int = 1
    """Optimizer steps per pass."""
    clip: float = 0.2
    """The policy gains nothing from moving a token's probability ratio further than this from 1."""
    value_clip: float = 0.2
    """The critic gains nothing from moving a value further than this from its value in the rollout."""
    value_coef: float = 0.1
    """The value loss's weight."""
    stop_kl: float | None = None
    """End a rollout's updates at the first minibatch whose approx_kl, in nats per token, is above this."""
    batch_size: int = 512
    """Episodes per rollout, over all ranks."""
    lr: float = launch.AUTO
    """AdamW's peak learning rate. auto is 3e-6, or ten times that with --lora-rank."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the rate goes after warm-up: down towards 0, or level."""
    warmup_ratio: float = 0.0
    """The share of the steps over which the rate rises to its peak."""
    weight_decay: float = 0.0
    """AdamW's weight decay."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this norm."""
    epochs: int = 1
    """Passes over the data."""
    max_steps: int | None = None
    """Rollouts. Overrides --epochs, repeating the data as needed. 0 only evaluates."""
    max_length: int | None = None
    """Tokens in a prompt plus its response. Longer prompts are cut. None is the positions that the model has."""
    seed: int = 0
    """Decides the held-out share, the order of the rows, the samples and LoRA's initial weights."""
    cache_gib: float | None = None if torch.cuda.is_available() else 1.0
    """Memory only: the size of the sampler's KV cache, on each rank. What is free on CUDA, 1 on CPU."""
    clip_high: float | None = None
    """--clip for ratios above 1. By default they have the same."""
    kl_estimator: Literal["k1", "k3", "full"] = "k1"
    """k1, the log-ratio, is subtracted from the reward. k3 and full, a sum over the vocabulary, join the loss."""
    critic_warmup: int = 0
    """For this many steps only the critic learns: with --critic shared, only its head."""
    episode: EpisodeArgs = EpisodeArgs()
    importance_cap: float | None = 2.0
    """Weigh each token by the trainer's probability over the sampler's, up to this. None turns it off."""
    save_rollouts: int = 0
    """Keep every Nth step's training episodes, with their rewards and advantages, in OUT/rollouts. 0 keeps none."""

    def __post_init__(self) -> None:
        launch.check_flags(
            self,
            above_zero="max_new_tokens temperature kl_target kl_horizon score_clip ppo_epochs minibatches clip "
            "clip_high value_clip stop_kl batch_size max_grad_norm epochs max_length cache_gib importance_cap",
            at_least_zero="kl_coef missing_eos_penalty value_coef lr weight_decay max_steps seed critic_warmup "
            "save_rollouts",
            zero_to_one="gamma gae_lambda warmup_ratio",
        )


_HELP_GROUPS = {
    "first run": "model data reward out dry_run batch_size max_steps lr kl_coef max_new_tokens lora_rank "
    "micro_batch_tokens",
    "sampling": "temperature max_length seed cache_gib save_rollouts",
    "score": "reward_weights reward_inputs missing_eos_penalty scale_scores score_clip",
    "KL": "kl_estimator kl_target kl_horizon",
    "critic": "critic critic_warmup gamma gae_lambda value_clip value_coef",
    "update": "ppo_epochs minibatches clip clip_high stop_kl importance_cap",
    "optimizer": "epochs schedule warmup_ratio weight_decay max_grad_norm",
}


@dataclass(frozen=True)
class Models:
    tokenizer: Any
    policy: common.Policy
    reference: common.Policy  # with LoRA, the policy itself, run without its adapters
    critic: common.Scorer | None  # None if the policy has the value head
    rewards: Sequence[rewards.Reward]


@dataclass(frozen=True)
class Rollout:
    """A global batch of episodes, the same on every rank."""

    examples: list[common.Example]  # each a prompt and its response
    completions: list[str]
    mask: Tensor  # [episodes, max_new_tokens], as are the next three: 1 at sampled tokens, the stop id included
    logprobs: Tensor
    reference_logprobs: Tensor
    values: Tensor  # of the state before each token
    scores: Tensor  # [episodes]
    finished: Tensor  # [episodes] 1 if it ended by itself
    lines: Sequence[dict[str, Any]] = ()  # each episode on the host, as samples.jsonl has it
    turn_rewards: Tensor | float = 0.0  # the part of `scores` that an environment gave at each turn's last token
    importance: Tensor | float = 1.0  # each token's weight, for the gap between the sampler and the trainer

    @property
    def scored(self) -> Tensor:
        """[episodes] 1 where some reward gave a score. The others have an empty mask, and teach nothing."""
        return self.mask.any(1).float()


def learning_rate(args: Args, step: int, steps: int) -> float:
    """Steps count from 1, and none has a rate of 0."""
    warmup = int(args.warmup_ratio * steps)
    if step <= warmup:
        return args.lr * step / warmup
    progress = (step - warmup - 1) / (steps - warmup)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}
    return args.lr * factors[args.schedule]


def standardise(scores: Tensor, scored: Tensor, moments: Tensor) -> Tensor:
    """By the mean and deviation of all scores so far. `moments`, their count, sum and sum of squares, is updated."""
    new_scores = scores.double() * scored
    moments += torch.stack([scored.double().sum(), new_scores.sum(), new_scores.square().sum()])
    count, total, squares = moments
    mean = total / count
    deviation = (squares / count - mean**2).clamp(min=0).sqrt()
    return ((scores - mean) / (deviation + 1e-6)).float()


def shape_scores(args: Args, scores: Tensor, finished: Tensor, moments: Tensor, scored: Tensor | int = 1) -> Tensor:
    """Scale, clip and penalise. `scored` is 1 for each episode that has a score: by default, all."""
    if args.scale_scores:
        scores = standardise(scores, torch.ones_like(scores) * scored, moments)
    if args.score_clip is not None:
        scores = scores.clamp(-args.score_clip, args.score_clip)
    return scores - args.missing_eos_penalty * (1 - finished)


def token_rewards(
    scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: Tensor, turn_rewards: Tensor | float = 0.0
) -> Tensor:
    """Every sampled token pays for its KL. The last one gets the score, less what an environment paid turn by turn."""
    is_last = mask.cumsum(1) == mask.sum(1, keepdim=True)  # true on the padding too, which the mask clears below
    rest = scores - (turn_rewards * mask).sum(1)
    return (turn_rewards + is_last * rest[:, None] - kl_coef * kl) * mask


def gae_recursion(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Schulman et al. 2017, equations 11 and 12. Rewards and values are 0 past an episode's end, as is the result."""
    next_values = F.pad(values[:, 1:], (0, 1))
    deltas = rewards + gamma * next_values - values
    advantages = deltas.clone()
    for t in reversed(range(deltas.shape[1] - 1)):
        advantages[:, t] += gamma * gae_lambda * advantages[:, t + 1]
    return advantages


def gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float, mask: Tensor | None = None) -> Tensor:
    """Generalised advantage estimation over the sampled tokens. An environment's tokens are not time steps."""
    mask = torch.ones_like(rewards) if mask is None else mask
    sampled_first = mask.argsort(dim=1, descending=True, stable=True)  # this order closes the gaps in each row
    rewards, values = (rewards * mask).gather(1, sampled_first), (values * mask).gather(1, sampled_first)
    advantages = gae_recursion(rewards, values, gamma, gae_lambda)
    return torch.zeros_like(advantages).scatter(1, sampled_first, advantages)  # each back at its own token


def clipped_policy_loss(ratios: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None) -> Tensor:
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + (clip_high or clip)) * advantages)


def importance_weights(args: Args, gap: Tensor) -> Tensor | float:
    """`gap` is the trainer's log-probs less the sampler's. A positive weight on an advantage is one on its loss."""
    return 1.0 if args.importance_cap is None else gap.exp().clamp(max=args.importance_cap)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def adapted_kl_coef(kl_coef: Tensor, kl: Tensor, target: float, episodes: int, horizon: int) -> Tensor:
    """The proportional controller of Ziegler et al. 2019 (arXiv 1909.08593), section 2.2, with their code's gain."""
    error = (kl / target - 1).clamp(-0.2, 0.2).nan_to_num()
    return kl_coef * (1 + error * min(episodes / horizon, 1))


def micro_batches(
    args: Args, nets: Models, examples: Sequence[common.Example], device: torch.device
) -> Iterator[common.Batch]:
    packed = nets.policy.packed and (nets.critic is None or nets.critic.packed)
    batches = common.micro_batches(examples, args.memory.micro_batch_tokens, packed, device, args.max_new_tokens)
    # The same batches. Where memory allows, FSDP gathers the weights once for all of them.
    return headroom.gathered_once(batches, nets.policy, nets.reference, nets.critic)


def logprobs_and_values(args: Args, nets: Models, batch: common.Batch) -> tuple[Tensor, Tensor]:
    logprobs, values = nets.policy(batch, args.temperature)
    if nets.critic is not None:
        _, values = nets.critic(batch)
    return logprobs, values


@headroom.retried  # if memory runs out, it is called again with smaller micro-batches
def score_tokens(args: Args, nets: Models, examples: Sequence[common.Example], device: torch.device) -> Tensor:
    """The policy's log-probs, the reference's, and the values: [3, episodes, max_new_tokens]."""
    per_token = torch.zeros(3, len(examples), args.max_new_tokens, device=device)  # one tensor, for one all-reduce
    logprobs, reference_logprobs, values = per_token
    for batch in micro_batches(args, nets, examples, device):
        logprobs[batch.sequences], values[batch.sequences] = logprobs_and_values(args, nets, batch)
        with models.without_adapters(nets.reference):
            reference_logprobs[batch.sequences], _ = nets.reference(batch, args.temperature)
    dist.all_reduce(per_token)  # each episode was filled in by one rank
    return per_token


@torch.no_grad()
def collect(
    args: Args, nets: Models, prompts: data.Dataset, rows: np.ndarray, uniforms: Tensor, step: int
) -> tuple[Rollout, runs.Metrics]:
    """Sample and score a response to each row. `uniforms`, [episodes, max_new_tokens], is all the randomness."""
    episodes = rollouts.generate(  # each rank samples and scores a share, and all gather the whole
        nets.policy,
        nets.tokenizer,
        nets.rewards,
        prompts,
        rows,
        uniforms,
        temperature=args.temperature,
        step=step,
        memory=args.memory,
        cache_gib=args.cache_gib,
        episode=args.episode,
    )
    device, metrics, mask = uniforms.device, episodes.metrics, episodes.mask

    with runs.phase("logprobs", metrics):
        logprobs, reference_logprobs, values = score_tokens(args, nets, episodes.examples, device)

    metrics |= {
        "score": episodes.mean(episodes.scores),
        "kl": episodes.mean(common.kl_k1(logprobs, reference_logprobs).sum(1)),
        "entropy": common.masked_mean(episodes.entropy, mask),
        "length": episodes.mean(mask.sum(1)),
        "eos_rate": episodes.mean(episodes.finished),
        "sampler_gap": common.masked_mean((episodes.logprobs - logprobs).abs(), mask),
    }
    rollout = Rollout(
        examples=episodes.examples,
        completions=episodes.completions,
        mask=mask,
        logprobs=logprobs,
        reference_logprobs=reference_logprobs,
        values=values,
        scores=episodes.scores,
        finished=episodes.finished,
        lines=episodes.lines,
        turn_rewards=episodes.turn_rewards,
        importance=importance_weights(args, logprobs - episodes.logprobs),
    )
    return rollout, metrics


def logprobs_values_and_kl(
    args: Args, nets: Models, batch: common.Batch, reference_logprobs: Tensor
) -> tuple[Tensor, ...]:
    """Log-probs, values, and the loss's KL term: each [sequences, max_new_tokens]."""
    if args.kl_estimator != "full":
        logprobs, values = logprobs_and_values(args, nets, batch)
        kl = common.kl_k3(logprobs, reference_logprobs) if args.kl_estimator == "k3" else torch.zeros_like(logprobs)
        return logprobs, values, kl
    with torch.no_grad(), models.without_adapters(nets.reference):
        _, _, reference = nets.reference(batch, args.temperature, whole=True)
    logprobs, values, distribution = nets.policy(batch, args.temperature, whole=True)
    if nets.critic is not None:
        _, values = nets.critic(batch)
    return logprobs, values, common.kl_full(distribution, reference)


@headroom.retried
def accumulate_gradients(
    args: Args,
    nets: Models,
    rollout: Rollout,
    advantages: Tensor,
    returns: Tensor,
    minibatch: np.ndarray,
    kl_coef: Tensor | float,
) -> dict[str, Tensor]:
    """The loss on one minibatch of episodes, and its backward pass. Returns `_UPDATE_METRICS`."""
    device, examples = advantages.device, [rollout.examples[i] for i in minibatch]
    targets = max(1, sum(example.num_targets for example in examples))
    totals = torch.zeros(len(_UPDATE_METRICS), device=device)
    for batch in micro_batches(args, nets, examples, device):
        episodes = common.to_device(minibatch, device)[batch.sequences]
        logprobs, values, kl_loss = logprobs_values_and_kl(args, nets, batch, rollout.reference_logprobs[episodes])
        ratios = (logprobs - rollout.logprobs[episodes]).exp()
        policy_loss = clipped_policy_loss(ratios, advantages[episodes], args.clip, args.clip_high)
        value_loss = clipped_value_loss(values, rollout.values[episodes], returns[episodes], args.value_clip)
        loss = policy_loss + kl_coef * kl_loss + args.value_coef * value_loss
        ((loss * batch.mask).sum() / targets * dist.get_world_size()).backward()  # FSDP averages; we want the sum
        with torch.no_grad():
            per_token = {
                "loss": loss,
                "policy_loss": policy_loss,
                "value_loss": value_loss,
                "kl_loss": kl_loss,
                "approx_kl": common.kl_k3(rollout.logprobs[episodes], logprobs),
                "clip_fraction": (ratios < 1 - args.clip) | (ratios > 1 + (args.clip_high or args.clip)),
            }
            stacked = torch.stack([per_token[name] for name in _UPDATE_METRICS])
            totals += (stacked * batch.mask).sum((1, 2)) / targets
    dist.all_reduce(totals)
    return dict(zip(_UPDATE_METRICS, totals))


def update(
    args: Args,
    nets: Models,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    advantages: Tensor,
    returns: Tensor,
    rng: np.random.Generator,
    kl_coef: Tensor | float = 0.0,
    critic_only: bool = False,
) -> runs.Metrics:
    """Epochs of clipped updates on one rollout. Metrics are means over the minibatches."""
    count = len(rollout.examples)
    passes = [np.array_split(rng.permutation(count), min(args.minibatches, count)) for _ in range(args.ppo_epochs)]
    history, updates = [], 0
    for minibatch in itertools.chain(*passes):
        metrics = accumulate_gradients(args, nets, rollout, advantages, returns, minibatch, kl_coef)
        if critic_only:
            nets.policy.lm.zero_grad()  # AdamW passes over a weight with no gradient, and does not decay it
        trained = optimizer.param_groups[0]["params"]
        grad_norm = memory.whole(torch.nn.utils.clip_grad_norm_(trained, args.max_grad_norm, foreach=True))
        history.append(metrics | {"grad_norm": grad_norm})
        # A host read, only with --stop-kl. The value is all-reduced, so all ranks stop together.
        if args.stop_kl is not None and metrics["approx_kl"].item() > args.stop_kl:
            optimizer.zero_grad()
            break
        memory.skip_unless_finite(optimizer, grad_norm, metrics["loss"])  # after a NaN, the step below does nothing
        optimizer.step()
        optimizer.zero_grad()
        updates += 1
    means = {name: torch.stack([each[name] for each in history]).mean() for name in history[0]}
    return {**means, "updates": updates}


def train_step(
    args: Args,
    nets: Models,
    optimizer: torch.optim.Optimizer,
    prompts: data.Dataset,
    rows: np.ndarray,
    step: int,
    kl_coef: Tensor,
    score_moments: Tensor,
    show: bool = False,
    checks_room: bool = False,
) -> runs.Metrics:
    """One rollout and its updates. `kl_coef` and `score_moments` are changed in place. `show` writes tokens.html."""
    # The step is all the random state that a checkpoint needs. The 1 keeps this stream apart from `Order`'s.
    rng = np.random.default_rng([args.seed, step, 1])
    uniforms = common.to_device(rng.random((len(rows), args.max_new_tokens), np.float32), kl_coef.device)
    rollout, metrics = collect(args, nets, prompts, rows, uniforms, step)
    if checks_room:
        rollouts.require_room(rollout.lines, args.max_new_tokens, args.episode)
    rollouts.require_scores(rollout.lines, step)
    rollouts.check_sampler_gap(metrics["sampler_gap"], args.weights.dtype, args.temperature, step)

    centre = sum(reward.weight * (reward.mean or 0) for reward in nets.rewards)  # only reward.py's models have a mean
    scores = shape_scores(args, rollout.scores - centre, rollout.finished, score_moments, rollout.scored)
    kl = common.kl_k1(rollout.logprobs, rollout.reference_logprobs)
    kl_in_reward = kl if args.kl_estimator == "k1" else torch.zeros_like(kl)  # k3 and full join the loss instead
    per_token_rewards = token_rewards(scores, kl_in_reward, rollout.mask, kl_coef, rollout.turn_rewards)
    advantages = gae(per_token_rewards, rollout.values, args.gamma, args.gae_lambda, rollout.mask)
    returns = advantages + rollout.values
    advantages = common.whiten(advantages, rollout.mask) * rollout.importance
    if show:
        per_token = {"KL": kl, "value": rollout.values, "advantage": advantages}
        token_page.write(args.run.out, step, nets.tokenizer, rollout.examples, rollout.lines, per_token)
    if args.save_rollouts and step % args.save_rollouts == 0:
        rollouts.save(args.run.out, step, rollout.lines, rollout.mask, reward=per_token_rewards, advantage=advantages)
    with runs.phase("update", metrics):
        critic_only = step <= args.critic_warmup
        metrics |= update(args, nets, optimizer, rollout, advantages, returns, rng, kl_coef, critic_only)

    variance = common.masked_variance(returns, rollout.mask)
    unexplained = common.masked_variance(returns - rollout.values, rollout.mask)
    metrics |= {"explained_variance": 1 - (unexplained + 1e-8) / (variance + 1e-8), "kl_coef": kl_coef.clone()}
    if args.kl_target is not None and step > args.critic_warmup:
        measured = common.masked_mean(kl.sum(1), rollout.scored)
        kl_coef.copy_(adapted_kl_coef(kl_coef, measured, args.kl_target, len(rows), args.kl_horizon))
    return metrics | {"tokens": sum(example.num_tokens for example in rollout.examples)}


def evaluate(args: Args, nets: Models, held_out: data.Dataset, run: runs.Run, step: int, device: torch.device) -> None:
    """The uniforms are the same every time, so a change in the samples is a change in the policy."""
    uniforms = np.random.default_rng([args.seed, 0, 1]).random((len(held_out), args.max_new_tokens), np.float32)
    parts, samples = [], []
    for file, rows in held_out.batches(args.batch_size):
        rollout, metrics = collect(args, nets, held_out, rows, common.to_device(uniforms[rows], device), step)
        metrics["loss"] = args.kl_coef * metrics["kl"] - metrics["score"]  # the objective, negated
        reported = {f"eval/{name}": x for name, x in metrics.items() if name.split("/")[0] in _EVAL_METRICS}
        parts.append((runs.also_under(file, reported), rollouts.count_scored(rollout.lines)))
        kl = common.kl_k1(rollout.logprobs, rollout.reference_logprobs).sum(1)
        samples += [line | {"kl": value} for line, value in zip(rollout.lines, kl.tolist())]
    run.log(runs.weighted_means(parts))
    run.log_samples(step, samples)


def load_models(args: Args, tokenizer: Any, max_length: int, device: torch.device) -> Models:
    weights = args.weights
    options = memory.fsdp_options(args.memory, weights.dtype, device)

    def shard(model: Any) -> Any:
        memory.apply_compile(model, args.memory)
        memory.apply_checkpointing(model, args.memory)
        # Each block, then the root, as it reaches the device. On one rank there may be nothing for FSDP to do.
        for module in memory.to_shard(model, args.memory, weights.dtype, device):
            fully_shard(module, **options)
        return model

    policy = shard(models.load_policy(weights, tokenizer, max_length, value_head=args.critic == "shared"))
    reference = policy
    if not weights.lora_rank:
        reference = shard(models.load_policy(weights, tokenizer, max_length, frozen=True, paths=policy.paths))
    loaded = rewards.load_beside(reference, weights, args.reward, args.reward_weights, args.reward_inputs)
    judges = [replace(judge, model=shard(judge.model)) if judge.model else judge for judge in loaded]
    critic, first_reward = None, environments.with_own_reward(judges, args.episode)[0]
    if args.critic == "separate" and rewards.can_be_critic(first_reward, policy, tokenizer, max_length):
        source, centre = replace(weights, model=first_reward.source), first_reward.mean or 0
        critic = shard(models.load_scorer(source, tokenizer, max_length, offset=-centre, paths=first_reward.paths))
    elif args.critic == "separate":
        say("the first reward is no scalar model of the policy's tokens, so the critic starts as a copy of the policy")
        critic = shard(models.load_scorer(weights, tokenizer, max_length, paths=policy.paths))
    return Models(tokenizer, policy, reference, critic, judges)


def _carried_over(args: Args, changed: Collection[str]) -> list[str]:
    """What --start-from keeps of the other run's state, given the flags that differ from its own."""
    of_scores = {"reward", "reward_weights", "reward_inputs", model_names.HASHES, model_names.WEIGHTS}
    keeps = {
        "kl_coef": args.kl_target is not None and "kl_coef" not in changed,
        "score_moments": not of_scores.intersection(changed),
    }
    return [name for name, kept in keeps.items() if kept]


def with_defaults(args: Args, max_length: int) -> Args:
    """The values of the flags that were left at auto."""
    has_model = rewards.has_model(args.reward)
    return launch.fill(
        args,
        lr=3e-5 if args.weights.lora_rank else 3e-6,
        max_new_tokens=min(1024, max_length // 2),
        missing_eos_penalty=1.0 if has_model else 0.0,  # a model's score means nothing on unfinished text
    )


def main(args: Args) -> None:
    device = launch.start(args.seed)
    max_length, is_auto_length = models.fit_length(args.weights, args.max_length), args.max_new_tokens is launch.AUTO
    args = with_defaults(args, max_length)
    settings = Settings.of(args, may_change="save_rollouts", per_rank="cache_gib", fixed="critic", paths="reward")
    runs.check(args.run, "ppo", settings)  # mistakes show before the data is tokenised
    runs.refuse_if_set(settings, "kl_target", not args.kl_coef, "at --kl-coef 0, since it multiplies that")
    runs.refuse_if_set(settings, "kl_horizon", args.kl_target is None, "without --kl-target")
    tokenizer = models.load_tokenizer(args.weights, args.inputs.chat_template)
    models.check(args.weights)
    environments.check(args.episode, args.weights)
    rewards.require(
        args.reward,
        args.reward_weights,
        args.reward_inputs,
        args.weights.trust_remote_code,
        args.inputs.dry_run,
        optional=environments.has_reward(args.episode),
    )
    prompt_length = sampling.prompt_room(max_length, args.max_new_tokens)
    tools = rollouts.additions(args.episode, tokenizer, args.max_new_tokens)
    train, held_out = data.load_prompts(args.inputs, tokenizer, prompt_length, args.seed, shared=True, additions=tools)
    # Under --epochs each prompt comes once a pass, so a pass's last rollout may be short.
    order = Order(len(train), args.batch_size, args.seed, fill=args.max_steps is not None)
    steps = args.epochs * order.steps_per_epoch if args.max_steps is None else args.max_steps
    if args.critic_warmup >= steps > 0:
        warn(f"--critic-warmup {args.critic_warmup} takes all {steps} steps, so the policy will not change")
    settings |= runs.identity("ppo", train, held_out, [args.weights.model, *args.reward])

    with runs.Run(args.run, settings, steps, device, _EVAL_METRICS if len(held_out) else ()) as run:
        if "critic_warmup" in run.changed and 0 < args.critic_warmup <= run.steps_before:
            raise UserError(f"--critic-warmup counts from the first run's start: add its {run.steps_before} steps")
        nets = load_models(args, tokenizer, max(train.longest, held_out.longest) + args.max_new_tokens, device)
        learners = {"policy": nets.policy} | ({"critic": nets.critic} if nets.critic else {})
        trained = [p for model in learners.values() for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=args.weight_decay, fused=True)
        if steps:
            headroom.rehearse(
                learners.values(), train.largest(args.max_new_tokens), args.batch_size, args.weights.dtype
            )
        kl_coef = torch.tensor(args.kl_coef, device=device)
        score_moments = torch.zeros(3, dtype=torch.float64, device=device)

        state = State(learners, optimizer, {"kl_coef": kl_coef, "score_moments": score_moments})
        run.resume(state, _carried_over(args, run.changed))
        for step in run.evaluation_owed():  # step 0, or a step whose evaluation failed
            evaluate(args, nets, held_out, run, step, device)
        for step in run.steps():
            lr = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            rows, evaluates = order.rows(step), run.evaluation_due(step)
            checks_room = is_auto_length and step == run.steps_before + 1
            metrics = train_step(
                args, nets, optimizer, train, rows, step, kl_coef, score_moments, evaluates, checks_room
            )
            run.log(metrics | {"lr": lr})
            if evaluates:
                evaluate(args, nets, held_out, run, step, device)
            run.end_step(step)
        export.save(nets.policy, args.weights, tokenizer, args.run.out)


def cli() -> None:
    with launch.clean_exit():
        main(launch.parse(Args, description=__doc__, groups=_HELP_GROUPS))


if __name__ == "__main__":
    cli()
