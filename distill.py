"""On-policy distillation (Agarwal et al. 2024, arXiv 2306.13649): the student samples, and a teacher marks each token.

    loss = mean over the global batch's sampled tokens of  KL(student || teacher), given the tokens before

The KL is the reverse one, so the student is not made to cover all that the teacher might say. With --hint-column the
teacher knows more than the student, and may then be the student's own start. Every rank holds the whole rollout.
[tokens] has a number for each sampled token, and a model gives [targets]: those at the places `batch.tokens`.

    python distill.py --model runs/sft/model --teacher runs/grpo/model --data prompts.jsonl --out runs/distill
    torchrun --nproc-per-node 8 distill.py --model runs/sft/model --hint-column solution --data prompts.jsonl
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard

import common
from plumbing import data, flags, launch, models, runs
from plumbing.flags import AUTO, Fraction, Needs, NonNegative, Place, Positive, Size
from plumbing.loader import Loader
from plumbing.rollouts import Rollout, RolloutArgs, Sampler, end_tokens


@dataclass(frozen=True)
class Args:
    weights: models.ModelArgs
    inputs: data.DataArgs
    rollout: RolloutArgs  # tools, the environment, and rewards, which are only measured
    run: runs.RunArgs
    memory: models.MemoryArgs

    teacher: Place[tuple[str, ...]] = ()  # Models with the student's tokenizer. By default, the student's start.
    teacher_column: Annotated[str | None, Needs("teacher")] = None  # It has each row's teacher: its name, or 0, 1, ...
    hint_column: str | None = None  # Its text follows the question in the teacher's prompt, and not in the student's.
    kl_estimator: Literal["k1", "full"] = "full"  # From the sampled token, or summed over the vocabulary.

    batch_size: Size = 512  # Episodes per rollout, over all ranks.
    max_new_tokens: Size = AUTO  # For a response, with all its turns. auto is 1024, or half of --max-length if less.
    temperature: Positive[float] = 1.0  # Of sampling, and so of every log-prob, the teacher's too.
    seed: NonNegative[int] = 0  # Decides the held-out share, the order, the samples and LoRA's initial weights.

    lr: NonNegative[float] = AUTO  # AdamW's peak learning rate. auto is 1e-5, or ten times that with --lora-rank.
    schedule: Literal["linear", "cosine", "constant"] = "linear"  # After warm-up: down towards 0, or level.
    warmup_ratio: Fraction = 0.0  # The share of the steps over which the rate rises to its peak.
    weight_decay: NonNegative[float] = 0.0  # AdamW's weight decay.
    max_grad_norm: Positive[float] = 1.0  # Clip the gradient to this norm.
    epochs: Positive[int] = 1  # Passes over the data.
    max_steps: NonNegative[int] | None = None  # Rollouts. Overrides --epochs. 0 only evaluates.

    def __post_init__(self) -> None:
        flags.default(self, lr=1e-4 if self.weights.lora_rank else 1e-5)
        flags.require(self.teacher or self.hint_column, "there is nothing to learn: give --teacher or --hint-column")
        flags.require(len(self.teacher) < 2 or self.teacher_column, "several teachers need a --teacher-column")


def learning_rate(args: Args, step: int, steps: int) -> float:
    """Steps count from 1, and none has a rate of 0."""
    warmup = int(args.warmup_ratio * steps)
    if step <= warmup:
        return args.lr * step / warmup
    progress = (step - warmup - 1) / (steps - warmup)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}
    return args.lr * factors[args.schedule]


def teachers_of(args: Args, prompts: data.Dataset, rows: np.ndarray) -> np.ndarray:
    """[rows] The number of each one's teacher."""
    if not args.teacher_column:
        return np.zeros(len(rows), int)
    numbers = {key: number for number, name in enumerate(args.teacher) for key in (name, str(number))}
    named = prompts.texts("--teacher-column", args.teacher_column, rows)
    for other in sorted(set(named) - numbers.keys()):
        flags.require(False, f"--teacher-column has {other[:80]!r}, and must have one of {', '.join(numbers)}")
    return np.array([numbers[name] for name in named], int)


def score_failures(args: Args, rollout: Rollout) -> Rollout:
    """In the metric `score`, an episode with no score counts as it does in grpo.py."""
    failure_score = args.rollout.failure_score
    if failure_score is None:
        failure_score = min([0.0, *rollout.given_scores])
    return rollout.with_failure_score(failure_score)


def event_logprobs(output: common.Output, labels: Tensor, end_ids: Tensor) -> Tensor:
    """[targets] Each sampled token's log-prob. For a token that ends the answer, it is that of ending by any token."""
    assert output.distribution
    ends = torch.isin(labels, end_ids).nonzero()[:, 0]
    ending = output.distribution.at(ends).measure(lambda log_p: log_p[:, end_ids].logsumexp(1))
    return output.logprobs.index_put((ends,), ending)


def token_kl(args: Args, student: common.Output, teacher: common.Output, labels: Tensor, end_ids: Tensor) -> Tensor:
    """[targets] Both estimators have the same mean, and so do their gradients.

    To end is one event, whichever of `end_ids` says so. Otherwise a student would learn that its own end token is
    wrong long before it learnt its teacher's, and would stop ending its answers.
    """

    def full_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        going_on = (log_p.exp() * (log_p - log_q)).index_fill(1, end_ids, 0).sum(1)
        log_p_end = log_p[:, end_ids].logsumexp(1)
        log_q_end = log_q[:, end_ids].logsumexp(1)
        return going_on + log_p_end.exp() * (log_p_end - log_q_end)

    assert student.distribution and teacher.distribution
    if args.kl_estimator == "full":
        return student.distribution.measure(full_kl, teacher.distribution)
    logprobs = event_logprobs(student, labels, end_ids)
    ratios = (logprobs - logprobs.detach()).exp()  # 1, with the log-prob's gradient
    return ratios * common.kl_k1(logprobs, event_logprobs(teacher, labels, end_ids)).detach()


def measure(
    args: Args, policy: common.Policy, teachers: list[Any], rollout: Rollout, hinted: Rollout, whose: np.ndarray
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, whose gradient is accumulated if autograd is on; [tokens] the KL; and the mean gap from the sampler.

    `hinted` is the rollout as the teachers read it. `whose`, [episodes], has each one's teacher, or -1 for none.
    """
    count = (rollout.num_tokens * common.to_device(whose >= 0, rollout.device)).sum().clamp(min=1)
    per_token = rollout.sampler_logprobs.new_zeros(2, len(rollout.episode))
    end_ids = common.to_device(np.array(policy.lm.generation_config.eos_token_id), rollout.device)
    for number in np.unique(whose[whose >= 0]).tolist():
        teacher = teachers[number]
        for batch in hinted.micro_batches([policy, teacher], whose == number):  # this rank's share
            output = policy(batch if hinted is rollout else rollout.batch_like(batch), whole=True)
            with torch.no_grad():
                marks = teacher(within_vocabulary(batch, teacher), whole=True)
            kl = token_kl(args, output, marks, batch.labels, end_ids)
            if torch.is_grad_enabled():
                (kl.sum() / count).backward()
            gap = (output.logprobs - rollout.sampler_logprobs[batch.tokens]).abs()
            per_token[:, batch.tokens] = torch.stack([kl, gap]).detach()
    dist.all_reduce(per_token)  # each token was filled in by one rank
    return per_token[0].sum() / count, per_token[0], per_token[1].sum() / count


def within_vocabulary(batch: common.Batch, teacher: Any) -> common.Batch:
    """A student whose head has more padding can sample an id that the teacher lacks."""
    last = teacher.root.lm.get_input_embeddings().weight.shape[0] - 1  # under LoRA, a view's root is the policy
    return replace(batch, input_ids=batch.input_ids.clamp(max=last), labels=batch.labels.clamp(max=last))


def assess(
    args: Args, sampler: Sampler, policy: Any, teachers: list[Any], rollout: Rollout, prompts: data.Dataset, rows: Any
) -> tuple[Tensor, list[tuple[dict[str, Tensor], int]]]:
    """As `measure`, with its backward pass. Returns [tokens] the KL, and metrics with their episode counts."""
    hinted, is_read = sampler.with_hints(rollout, prompts, rows)
    whose = np.where(is_read, teachers_of(args, prompts, rows), -1)
    loss, kl, gap = measure(args, policy, teachers, rollout, hinted, whose)
    sampler.check_gap(rollout, gap)
    by_episode, parts = rollout.sum_by_episode(kl), [({"loss": loss, "sampler_gap": gap}, int(is_read.sum()))]
    for number, count in zip(*np.unique(whose[is_read], return_counts=True)):
        mean = by_episode @ common.to_device(whose == number, rollout.device).float() / count
        parts.append(({"kl": mean} | ({f"kl/{number}": mean} if len(teachers) > 1 else {}), int(count)))
    return kl, parts


@torch.no_grad()
def evaluate(args: Args, run: runs.Run, sampler: Sampler, policy: Any, teachers: Any, held_out: data.Dataset) -> None:
    for rows in run.held_out_batches(args.batch_size):
        rollout = score_failures(args, sampler.sample_held_out(policy, held_out, rows))
        kl, parts = assess(args, sampler, policy, teachers, rollout, held_out, rows)
        for metrics, episodes in [(rollout.metrics, rollout.num_episodes), *parts]:
            run.log_evaluation(metrics, weight=episodes)
        run.log_samples(rollout.lines, kl=rollout.sum_by_episode(kl))


def shard(loader: Loader, model: Any) -> Any:
    for module in loader.to_shard(model):  # each block, then the root; none, if FSDP has nothing to do
        fully_shard(module, **loader.fsdp_options)
        if dist.get_world_size() > 1:  # the loss has a global denominator, so ranks' gradients add up
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
    return model


def main(args: Args) -> None:
    run, loader = runs.Run("distill", args), Loader(args)
    sampler = Sampler(args, loader, run, needs_reward=False)
    train, held_out = sampler.load_prompts(args.hint_column)
    for prompts in (train, held_out):  # a mistake in any row shows now
        teachers_of(args, prompts, np.arange(len(prompts)))
    loader.require_alike(args.teacher)
    order = data.Order(len(train), args.batch_size, args.seed, fill=args.max_steps is not None)
    steps = args.epochs * order.steps_per_epoch if args.max_steps is None else args.max_steps

    with run.open(steps, train, held_out):
        policy = shard(loader, loader.policy())
        teachers = [shard(loader, loader.frozen(name)) for name in args.teacher]
        teachers = teachers or [loader.without_adapters() or shard(loader, loader.frozen())]  # with LoRA, a view
        end_tokens.share(loader, policy, args.teacher)
        for model in sampler.load_rewards():
            shard(loader, model)
        trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=args.weight_decay, fused=True)
        loader.rehearse()  # on a GPU, see now that the largest micro-batch fits

        run.resume(runs.State({"policy": policy}, optimizer))
        if run.evaluation_due:
            evaluate(args, run, sampler, policy, teachers, held_out)
        for step in run.steps():  # between steps it writes the metrics, saves, and obeys signals
            lr = optimizer.param_groups[0]["lr"] = learning_rate(args, step, steps)
            rollout = score_failures(args, sampler.sample(policy, train, order.rows(step)))
            with run.timed("update"):
                kl, parts = assess(args, sampler, policy, teachers, rollout, train, order.rows(step))  # backward
                metrics = runs.weighted_means(parts)
                grad_norm = models.full_tensor(torch.nn.utils.clip_grad_norm_(trained, args.max_grad_norm))
                models.skip_unless_finite(optimizer, grad_norm, kl.sum())  # after a NaN, the step does nothing
                optimizer.step()
                optimizer.zero_grad()
            sampler.show(rollout, kl=kl)
            run.log(rollout.metrics | metrics | {"grad_norm": grad_norm, "lr": lr})
            if run.evaluation_due:
                evaluate(args, run, sampler, policy, teachers, held_out)
        loader.export(policy, run)


def cli() -> None:
    launch.script(main, Args)


if __name__ == "__main__":
    cli()
