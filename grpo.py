"""GRPO (Shao et al. 2024, arXiv 2402.03300). Its flags also give Dr. GRPO, RLOO and DAPO: see docs/grpo.md.

    advantage = (score - the mean of its group's) / their deviation
    loss = mean over the global batch's tokens of  PPO's clipped loss + kl_coef * KL(pi || pi_ref)

A group is several responses to one prompt. The prompt is computed once for all of them, and there is no critic.

    python grpo.py --model runs/sft/model --reward my.py:check --data prompts.jsonl --out runs/grpo
    torchrun --nproc-per-node 8 grpo.py --model runs/sft/model --reward my.py:check --data prompts.jsonl --out runs/grpo
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard

import common
from plumbing import data, export, launch, models, rewards, rollouts, runs
from plumbing.console import UserError, warn
from plumbing.data.order import Order
from plumbing.models import headroom, memory, sampling
from plumbing.models.memory import MemoryArgs
from plumbing.rollouts import environments, token_page
from plumbing.rollouts.environments import EpisodeArgs
from plumbing.storage.settings import Settings
from plumbing.storage.state import State

_UPDATE_METRICS = ("loss", "policy_loss", "kl_loss", "approx_kl", "clip_fraction")
_EVAL_METRICS = ("loss", "score", "kl", "entropy", "length", "eos_rate", "reward", "turns", "tools")  # score/1 too
_EQUAL_WITHIN = 1e-5  # a group's scores count as equal if they differ by no more than this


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
    temperature: float = 1.0
    """Of sampling, and of every log-prob that is compared with a sampled one."""
    kl_coef: float = launch.AUTO
    """The weight of the KL from the starting model. auto is 0.05 if a reward is a model, and else 0: no reference."""
    missing_eos_penalty: float = launch.AUTO
    """Subtracted from the score of a response that did not end. auto is 1 if a reward is a model, and else 0."""
    group_size: int = 8
    """Responses to each prompt. It must divide --batch-size."""
    leave_one_out: bool = False
    """As in RLOO: the baseline is the mean of the group's other scores."""
    ppo_epochs: int = 1
    """Passes over each rollout."""
    minibatches: int = 1
    """Optimizer steps per pass."""
    clip: float = 0.2
    """The policy gains nothing from moving a token's probability ratio further than this from 1."""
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
    group_deviation: Literal["auto", "on", "off"] = "auto"
    """Divide advantages by the deviation of the group's scores. auto is on, unless --leave-one-out."""
    loss_average: Literal["token", "response", "constant"] = "token"
    """Over all tokens; within each response and then over them; or over responses times --max-new-tokens."""
    clip_high: float | None = None
    """--clip for ratios above 1. By default they have the same."""
    kl_estimator: Literal["k1", "k3", "full"] = "k3"
    """k1, the log-ratio, is subtracted from the score. k3 and full, a sum over the vocabulary, join the loss."""
    log_kl: bool = False
    """At --kl-coef 0, load the reference all the same, to report `kl`."""
    resample: int = 0
    """Dynamic sampling: up to this many more rounds, on other prompts, to replace groups of equal scores."""
    mask_overlong: bool = False
    """A response that did not end gives no loss. Its score still counts in its group."""
    overlong_buffer: int = 0
    """A soft penalty, which grows from 0 to 1 over the last this many of --max-new-tokens."""
    importance_cap: float | None = 2.0
    """Weigh each token by the trainer's probability over the sampler's, up to this. None turns it off."""
    episode: EpisodeArgs = EpisodeArgs()
    kl_bias_correction: bool = False
    """Weigh k3 by the probability ratio, as TRL does by default. Its gradient is then that of KL(pi || pi_ref)."""
    save_rollouts: int = 0
    """Keep every Nth step's training episodes, with their rewards and advantages, in OUT/rollouts. 0 keeps none."""

    def __post_init__(self) -> None:
        launch.check_flags(
            self,
            above_zero="max_new_tokens temperature ppo_epochs minibatches clip clip_high importance_cap "
            "stop_kl batch_size max_grad_norm epochs max_length cache_gib",
            at_least_zero="kl_coef missing_eos_penalty lr weight_decay max_steps seed resample overlong_buffer "
            "save_rollouts",
            zero_to_one="warmup_ratio",
        )
        if self.group_size < 2 or self.batch_size % self.group_size:
            raise UserError(f"--group-size must be at least 2 and divide --batch-size {self.batch_size}")
        if self.max_new_tokens is not launch.AUTO and self.overlong_buffer > self.max_new_tokens:
            raise UserError(f"--overlong-buffer must be at most --max-new-tokens {self.max_new_tokens}")
        if self.kl_bias_correction and not (self.kl_coef and self.kl_estimator == "k3"):
            raise UserError("--kl-bias-correction needs --kl-estimator k3, and --kl-coef above 0")


_HELP_GROUPS = {
    "first run": "model data reward out dry_run batch_size group_size max_steps lr max_new_tokens lora_rank "
    "micro_batch_tokens",
    "sampling": "temperature max_length resample seed cache_gib save_rollouts",
    "score": "reward_weights reward_inputs missing_eos_penalty overlong_buffer",
    "KL": "kl_coef kl_estimator kl_bias_correction log_kl",
    "advantage": "leave_one_out group_deviation importance_cap",
    "update": "loss_average mask_overlong ppo_epochs minibatches clip clip_high stop_kl",
    "optimizer": "epochs schedule warmup_ratio weight_decay max_grad_norm",
}


@dataclass(frozen=True)
class Models:
    tokenizer: Any
    policy: common.Policy
    reference: common.Policy | None  # with LoRA, the policy itself, run without its adapters
    rewards: Sequence[rewards.Reward]


@dataclass(frozen=True)
class Rollout:
    """A global batch of episodes, the same on every rank."""

    examples: list[common.Example]  # each a prompt and its group of responses
    completions: list[str]
    mask: Tensor  # [episodes, max_new_tokens], as are the next two: 1 at sampled tokens, the stop id included
    logprobs: Tensor
    reference_logprobs: Tensor  # with no reference, the policy's own
    scores: Tensor  # [episodes]
    finished: Tensor  # [episodes] 1 if it ended by itself
    lines: Sequence[dict[str, Any]] = ()  # each episode on the host, as samples.jsonl has it
    importance: Tensor | float = 1.0  # each token's weight, for the gap between the sampler and the trainer
    one_pass: bool = False  # `logprobs` are the sampler's for now, and the one update will put its own in their place
    step: int = 0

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


def shape_scores(args: Args, rollout: Rollout) -> Tensor:
    """Less the penalties for not ending, for length (DAPO's equation 13), and with k1 for KL (as in RLOO)."""
    scores = rollout.scores - args.missing_eos_penalty * (1 - rollout.finished)
    if args.overlong_buffer:
        lengths = np.array([len(response) for example in rollout.examples for response in example.continuations])
        excess = common.to_device(lengths, scores.device) - (args.max_new_tokens - args.overlong_buffer)
        scores = scores - excess.clamp(min=0) / args.overlong_buffer
    if args.kl_estimator == "k1":  # in the loss, its gradient would be 0 on average
        scores = scores - args.kl_coef * common.kl_k1(rollout.logprobs, rollout.reference_logprobs).sum(1)
    return scores


def group_advantages(
    scores: Tensor, leave_one_out: bool, deviation: str = "auto", has_score: Tensor | None = None
) -> Tensor:
    """All are [prompts, group_size]. Where `has_score` is 0, an episode is no part of its group."""
    has_score = torch.ones_like(scores) if has_score is None else has_score
    # Scores that differ only by rounding must give exactly 0: the division below, and Adam, would magnify it.
    first = scores.gather(1, has_score.argmax(1, keepdim=True))
    scores = (scores - first) * ~scores.isclose(first, rtol=3e-7, atol=0)
    count = has_score.sum(1, keepdim=True).clamp(min=1)
    others = (count - 1).clamp(min=1)
    mean = (scores * has_score).sum(1, keepdim=True) / count
    centred = (scores - mean) * has_score
    std = (centred.square().sum(1, keepdim=True) / others).sqrt()
    # A score less the mean of the n - 1 others is n / (n - 1) times that score less the mean of all n.
    advantages = centred * count / others if leave_one_out else centred
    divides = deviation == "on" or (deviation == "auto" and not leave_one_out)
    return advantages / (std + 1e-4) if divides else advantages


def clipped_policy_loss(ratios: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None) -> Tensor:
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + (clip_high or clip)) * advantages)


def importance_weights(args: Args, gap: Tensor) -> Tensor | float:
    """`gap` is the trainer's log-probs less the sampler's. A positive weight on an advantage is one on its loss."""
    return 1.0 if args.importance_cap is None else gap.exp().clamp(max=args.importance_cap)


def loss_weights(args: Args, mask: Tensor) -> Tensor:
    """Each token's share of a minibatch's loss. Both are [episodes, max_new_tokens]."""
    tokens = mask.sum(1, keepdim=True)
    if args.loss_average == "token":  # DAPO: all tokens weigh the same
        return mask / tokens.sum().clamp(min=1)
    if args.loss_average == "response":  # GRPO: all responses that have a token to train on weigh the same
        return mask / ((tokens > 0).sum() * tokens).clamp(min=1)
    episodes, max_new_tokens = mask.shape  # Dr. GRPO: the divisor does not depend on what was sampled
    return mask / (episodes * max_new_tokens)


def micro_batches(
    args: Args, nets: Models, examples: Sequence[common.Example], device: torch.device
) -> Iterator[common.Batch]:
    """The loss is a sum over responses, so a group that does not fit in one micro-batch may be cut."""
    max_tokens, packed = args.memory.micro_batch_tokens, nets.policy.packed
    batches = common.micro_batches(examples, max_tokens, packed, device, args.max_new_tokens, cut_groups=True)
    # The same batches. Where memory allows, FSDP gathers the weights once for all of them.
    return headroom.gathered_once(batches, nets.policy, nets.reference)


def equal_groups(episodes: rollouts.Episodes) -> np.ndarray:
    """DAPO's rule, [prompts]: true where the reward, before any penalty, cannot tell a group's responses apart."""
    spreads = [max(scores) - min(scores) if scores else 0 for scores in episodes.scores_by_group]
    return np.array(spreads) <= _EQUAL_WITHIN


def dynamic_sampling(
    args: Args, episodes: rollouts.Episodes, generate: Callable[..., rollouts.Episodes], size: int, step: int
) -> rollouts.Episodes:
    """DAPO's: replace each group of equal scores by one from another batch, drawn from the `size` training prompts."""
    rng = np.random.default_rng([args.seed, step, 2])  # the 2 keeps this stream apart from `train_step`'s
    prompts_per_batch = len(episodes.examples)
    for _ in range(args.resample):
        if (is_equal := equal_groups(episodes)).any():
            uniforms = common.to_device(rng.random(episodes.mask.shape, np.float32), episodes.mask.device)
            rows = rng.choice(size, prompts_per_batch, replace=prompts_per_batch > size)
            others = generate(rows, uniforms)
            episodes = rollouts.replace_groups(episodes, unwanted=is_equal, others=others, wanted=~equal_groups(others))
    return episodes


@headroom.retried  # if memory runs out, it is called again with smaller micro-batches
def score_tokens(args: Args, nets: Models, episodes: rollouts.Episodes, one_pass: bool) -> tuple[Tensor, Tensor]:
    """The policy's log-probs, or with `one_pass` the sampler's, and the reference's: [episodes, max_new_tokens]."""
    if one_pass and not nets.reference:
        return episodes.logprobs, episodes.logprobs
    per_token = episodes.mask.new_zeros(2, *episodes.mask.shape)  # one tensor, for one all-reduce
    logprobs, reference_logprobs = per_token
    for batch in micro_batches(args, nets, episodes.examples, per_token.device):
        if not one_pass:
            logprobs[batch.sequences], _ = nets.policy(batch, args.temperature)
        if nets.reference:
            with models.without_adapters(nets.reference):
                reference_logprobs[batch.sequences], _ = nets.reference(batch, args.temperature)
    dist.all_reduce(per_token)  # each episode was filled in by one rank
    return episodes.logprobs if one_pass else logprobs, reference_logprobs if nets.reference else logprobs


@torch.no_grad()
def collect(
    args: Args,
    nets: Models,
    prompts: data.Dataset,
    rows: np.ndarray,
    uniforms: Tensor,
    step: int,
    trains: bool = False,
    one_pass: bool = False,
) -> tuple[Rollout, runs.Metrics]:
    """Sample and score responses to each row. `uniforms`, [episodes, max_new_tokens], is all the randomness."""

    def generate(rows: np.ndarray, uniforms: Tensor) -> rollouts.Episodes:  # each rank takes a share; all get the whole
        return rollouts.generate(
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

    first = generate(rows, uniforms)
    episodes = dynamic_sampling(args, first, generate, len(prompts), step) if trains else first
    metrics: runs.Metrics = episodes.metrics | {
        "score": first.mean(first.scores),  # of the first draw, which no filter has biased
        "entropy": common.masked_mean(first.entropy, first.mask),
        "length": first.mean(first.mask.sum(1)),
        "eos_rate": first.mean(first.finished),
        "equal_groups": float(equal_groups(first).mean()),
        "equal_groups_left": float(equal_groups(episodes).mean()),
    }
    with runs.phase("logprobs", metrics):
        logprobs, reference_logprobs = score_tokens(args, nets, episodes, one_pass)

    gap = logprobs - episodes.logprobs  # the trainer's, less the sampler's
    if not one_pass:
        metrics["sampler_gap"] = common.masked_mean(gap.abs(), episodes.mask)
    if nets.reference:
        metrics["kl"] = episodes.mean(common.kl_k1(logprobs, reference_logprobs).sum(1))
    rollout = Rollout(
        examples=episodes.examples,
        completions=episodes.completions,
        mask=episodes.mask,
        logprobs=logprobs,
        reference_logprobs=reference_logprobs,
        scores=episodes.scores,
        finished=episodes.finished,
        lines=episodes.lines,
        importance=1.0 if one_pass else importance_weights(args, gap),
        one_pass=one_pass,
        step=step,
    )
    return rollout, metrics


def logprobs_and_kl(args: Args, nets: Models, batch: common.Batch, reference_logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """The second is the loss's KL term. Both are [sequences, max_new_tokens]."""
    if nets.reference and args.kl_coef and args.kl_estimator == "full":
        with torch.no_grad(), models.without_adapters(nets.reference):
            _, _, reference = nets.reference(batch, args.temperature, whole=True)
        logprobs, _, distribution = nets.policy(batch, args.temperature, whole=True)
        return logprobs, common.kl_full(distribution, reference)
    logprobs, _ = nets.policy(batch, args.temperature)
    has_term = nets.reference and args.kl_estimator == "k3"
    return logprobs, common.kl_k3(logprobs, reference_logprobs) if has_term else torch.zeros_like(logprobs)


def groups_with_a_gradient(args: Args, rollout: Rollout, advantages: Tensor) -> np.ndarray:
    """[prompts] The clipped loss has none where all advantages are 0. Any other term in the loss has one everywhere."""
    if args.kl_coef and args.kl_estimator != "k1":
        return np.ones(len(rollout.examples), bool)
    return (advantages * rollout.mask).view(len(rollout.examples), -1).any(1).cpu().numpy()  # a host read


@headroom.retried
def accumulate_gradients(
    args: Args, nets: Models, rollout: Rollout, advantages: Tensor, minibatch: np.ndarray, picked: np.ndarray
) -> dict[str, Tensor]:
    """The `picked` groups' part of a minibatch's loss, and their part of each metric.

    Unless it is under `no_grad`, it makes the backward pass. With one pass, it corrects `rollout.logprobs` in place.
    """
    device, examples = advantages.device, [rollout.examples[i] for i in minibatch[picked]]
    members = common.to_device((minibatch[:, None] * args.group_size + np.arange(args.group_size)).ravel(), device)
    places = common.to_device(np.flatnonzero(picked.repeat(args.group_size)), device)  # among the members
    picked_episodes, picked_weights = members[places], loss_weights(args, rollout.mask[members])[places]
    targets = rollout.mask[members].sum().clamp(min=1)
    totals, gaps = torch.zeros(len(_UPDATE_METRICS), device=device), torch.zeros_like(rollout.logprobs)
    for batch in micro_batches(args, nets, examples, device):
        episodes, weights = picked_episodes[batch.sequences], picked_weights[batch.sequences]
        logprobs, kl_loss = logprobs_and_kl(args, nets, batch, rollout.reference_logprobs[episodes])
        old_logprobs, batch_advantages = rollout.logprobs[episodes], advantages[episodes]
        if rollout.one_pass:  # these are the weights that sampled, so every ratio is 1
            gaps[episodes] = gap = logprobs.detach() - old_logprobs
            old_logprobs, batch_advantages = logprobs.detach(), batch_advantages * importance_weights(args, gap)
        ratios = (logprobs - old_logprobs).exp()
        policy_loss = clipped_policy_loss(ratios, batch_advantages, args.clip, args.clip_high)
        kl_loss = kl_loss * ratios if args.kl_bias_correction else kl_loss
        loss = policy_loss + args.kl_coef * kl_loss  # `groups_with_a_gradient` must know of any other term
        if torch.is_grad_enabled():
            ((loss * weights).sum() * dist.get_world_size()).backward()  # FSDP averages; we want the sum
        with torch.no_grad():
            mask = rollout.mask[episodes]
            clipped = (ratios < 1 - args.clip) | (ratios > 1 + (args.clip_high or args.clip))
            per_token = {
                "loss": loss * weights,
                "policy_loss": policy_loss * weights,
                "kl_loss": kl_loss * weights,
                "approx_kl": common.kl_k3(old_logprobs, logprobs) * mask / targets,
                "clip_fraction": clipped * mask / targets,
            }
            totals += torch.stack([per_token[name] for name in _UPDATE_METRICS]).sum((1, 2))
    dist.all_reduce(totals)
    metrics = dict(zip(_UPDATE_METRICS, totals))
    if rollout.one_pass:
        dist.all_reduce(gaps)
        rollout.logprobs.add_(gaps)
        metrics["sampler_gap"] = gaps.abs().sum() / max(1, sum(example.num_targets for example in examples))
    return metrics


def update(
    args: Args,
    nets: Models,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    advantages: Tensor,
    rng: np.random.Generator,
) -> runs.Metrics:
    """Epochs of clipped updates on one rollout, split by whole groups. Metrics are means over the minibatches."""
    count = len(rollout.examples)
    passes = [np.array_split(rng.permutation(count), min(args.minibatches, count)) for _ in range(args.ppo_epochs)]
    has_gradient, history, updates = groups_with_a_gradient(args, rollout, advantages), [], 0
    for minibatch in itertools.chain(*passes):
        picked = has_gradient[minibatch]
        picked[0] |= not picked.any()  # Adam takes its step on a gradient of 0, but not on none
        metrics = accumulate_gradients(args, nets, rollout, advantages, minibatch, picked)
        # The other groups still count in the metrics, unless there is no KL and every ratio is 1.
        if not picked.all() and (nets.reference or not rollout.one_pass):
            with torch.no_grad():
                rest = accumulate_gradients(args, nets, rollout, advantages, minibatch, ~picked)
            metrics |= {name: metrics[name] + rest[name] for name in _UPDATE_METRICS}
        if rollout.one_pass:
            rollouts.check_sampler_gap(metrics["sampler_gap"], args.weights.dtype, args.temperature, rollout.step)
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
    device: torch.device,
    show: bool = False,
    checks_room: bool = False,
) -> runs.Metrics:
    """One rollout and its updates. `show` writes tokens.html."""
    # The step is all the random state that a checkpoint needs. The 1 keeps this stream apart from `Order`'s.
    rng = np.random.default_rng([args.seed, step, 1])
    uniforms = common.to_device(rng.random((len(rows) * args.group_size, args.max_new_tokens), np.float32), device)
    # The old log-probs need a pass of their own only for a second update, or for a KL penalty in the scores.
    one_pass = args.ppo_epochs == args.minibatches == 1 and not (args.kl_coef and args.kl_estimator == "k1")
    rollout, metrics = collect(args, nets, prompts, rows, uniforms, step, trains=True, one_pass=one_pass)
    if checks_room:
        rollouts.require_room(rollout.lines, args.max_new_tokens, args.episode)
    rollouts.require_scores(rollout.lines, step)
    if not rollout.one_pass:
        rollouts.check_sampler_gap(metrics["sampler_gap"], args.weights.dtype, args.temperature, step)

    scores = shape_scores(args, rollout).view(-1, args.group_size)  # [prompts, group_size]
    scored = rollout.scored.view(-1, args.group_size)
    advantages = group_advantages(scores, args.leave_one_out, args.group_deviation, scored).view(-1, 1)
    if args.save_rollouts and step % args.save_rollouts == 0:
        rollouts.save(
            args.run.out, step, rollout.lines, rollout.mask, reward=scores.ravel(), advantage=advantages[:, 0]
        )
    advantages = advantages * rollout.importance
    if args.mask_overlong:
        rollout = replace(rollout, mask=rollout.mask * rollout.finished[:, None])
    with runs.phase("update", metrics):
        metrics |= update(args, nets, optimizer, rollout, advantages, rng)

    kl = common.kl_k1(rollout.logprobs, rollout.reference_logprobs)  # by now on the trainer's log-probs
    if nets.reference:
        metrics["kl"] = common.masked_mean(kl.sum(1), scored.flatten())
    if show:
        per_token = ({"KL": kl} if nets.reference else {}) | {"advantage": advantages * rollout.mask}
        token_page.write(args.run.out, step, nets.tokenizer, rollout.examples, rollout.lines, per_token)
    return metrics | {"tokens": sum(example.num_tokens for example in rollout.examples)}


def evaluate(args: Args, nets: Models, held_out: data.Dataset, run: runs.Run, step: int, device: torch.device) -> None:
    """The uniforms are the same every time, so a change in the samples is a change in the policy."""
    uniforms = np.random.default_rng([args.seed, 0, 1]).random((len(held_out), args.max_new_tokens), np.float32)
    parts, samples = [], []
    for file, rows in held_out.batches(args.batch_size):
        these = common.to_device(uniforms[rows], device)
        rollout, metrics = collect(args, nets, held_out, rows, these, step, one_pass=not nets.reference)
        metrics["loss"] = args.kl_coef * metrics.get("kl", 0) - metrics["score"]  # PPO's objective, negated
        reported = {f"eval/{name}": x for name, x in metrics.items() if name.split("/")[0] in _EVAL_METRICS}
        parts.append((runs.also_under(file, reported), rollouts.count_scored(rollout.lines)))
        kl = common.kl_k1(rollout.logprobs, rollout.reference_logprobs).sum(1)
        samples += [line | {"kl": x} if nets.reference else line for line, x in zip(rollout.lines, kl.tolist())]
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

    policy = shard(models.load_policy(weights, tokenizer, max_length))
    reference = policy if args.kl_coef or args.log_kl else None
    if reference and not weights.lora_rank:
        reference = shard(models.load_policy(weights, tokenizer, max_length, frozen=True, paths=policy.paths))
    start = policy if weights.lora_rank else reference  # a reward that is an adapter on it can share its weights
    loaded = rewards.load_beside(start, weights, args.reward, args.reward_weights, args.reward_inputs)
    judges = [replace(judge, model=shard(judge.model)) if judge.model else judge for judge in loaded]
    return Models(tokenizer, policy, reference, judges)


def with_defaults(args: Args, max_length: int) -> Args:
    """The values of the flags that were left at auto."""
    has_model = rewards.has_model(args.reward)
    return launch.fill(
        args,
        lr=3e-5 if args.weights.lora_rank else 3e-6,
        max_new_tokens=min(1024, max_length // 2),
        missing_eos_penalty=1.0 if has_model else 0.0,  # a model's score means nothing on unfinished text
        kl_coef=0.05 if has_model else 0.0,  # a model can be fooled far from its data, where a checker cannot
    )


def main(args: Args) -> None:
    device = launch.start(args.seed)
    max_length, is_auto_length = models.fit_length(args.weights, args.max_length), args.max_new_tokens is launch.AUTO
    args = with_defaults(args, max_length)
    settings = Settings.of(args, may_change="log_kl save_rollouts", per_rank="cache_gib", paths="reward")
    runs.check(args.run, "grpo", settings)  # mistakes show before the data is tokenised
    runs.refuse_if_set(settings, "kl_estimator", not args.kl_coef, "at --kl-coef 0")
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
    order = Order(len(train), args.batch_size // args.group_size, args.seed, fill=args.max_steps is not None)
    steps = args.epochs * order.steps_per_epoch if args.max_steps is None else args.max_steps
    settings |= runs.identity("grpo", train, held_out, [args.weights.model, *args.reward])

    with runs.Run(args.run, settings, steps, device, _EVAL_METRICS if len(held_out) else ()) as run:
        nets = load_models(args, tokenizer, max(train.longest, held_out.longest) + args.max_new_tokens, device)
        trained = [parameter for parameter in nets.policy.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=args.weight_decay, fused=True)
        if steps:
            headroom.rehearse([nets.policy], train.largest(args.max_new_tokens), args.batch_size, args.weights.dtype)

        run.resume(State({"policy": nets.policy}, optimizer))
        for step in run.evaluation_owed():  # step 0, or a step whose evaluation failed
            evaluate(args, nets, held_out, run, step, device)
        idle_steps = 0
        for step in run.steps():
            lr = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            rows, evaluates = order.rows(step), run.evaluation_due(step)
            checks_room = is_auto_length and step == run.steps_before + 1
            metrics = train_step(args, nets, optimizer, train, rows, step, device, evaluates, checks_room)
            run.log(metrics | {"lr": lr})
            idle_steps = idle_steps + 1 if metrics["equal_groups_left"] >= 0.9 else 0
            if idle_steps == min(5, steps):
                warn("nearly every group has equal scores, and teaches nothing: see Troubleshooting in docs/grpo.md")
            if evaluates:
                evaluate(args, nets, held_out, run, step, device)
            run.end_step(step)
        export.save(nets.policy, args.weights, tokenizer, args.run.out)


def cli() -> None:
    with launch.clean_exit():
        main(launch.parse(Args, description=__doc__, groups=_HELP_GROUPS))


if __name__ == "__main__":
    cli()
