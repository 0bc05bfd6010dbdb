"""What a training script asks of sampling: its prompts, its reward models, scored rollouts, and showing them."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import common
from plumbing import data, disk, flags, launch, models, rewards, runs
from plumbing.console import UserError, say, warn
from plumbing.flags import MayChange, NonNegative
from plumbing.launch import user_code
from plumbing.loader import Loader
from plumbing.rewards import functions
from plumbing.rollouts import environments, generating, hints, lengths, processes, token_page
from plumbing.rollouts.environments import EpisodeArgs
from plumbing.rollouts.rollout import Rollout
from plumbing.sampling import Uniforms

_ROUNDING_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # nats a token, at a temperature of 1
_FAR_GAP = 0.5
_NOT_EVALUATED = ("time/", "decode_occupancy", "tokens")


@dataclass(frozen=True)
class RolloutArgs(EpisodeArgs):
    """Rewards, tools, several turns, and what samples."""

    save_rollouts: MayChange[NonNegative[int]] = 0
    """Keep every Nth step's training episodes, with their rewards and advantages, in OUT/rollouts. 0 keeps none."""


class Sampler:
    """It reads the script's `rollout`, `temperature` and `seed`, and settles a `max_new_tokens` that is auto.

    Every rank must call each method. Each rank samples and scores a share, and all get the whole.
    """

    def __init__(self, args: Any, loader: Loader, run: runs.Run, needs_reward: bool = True) -> None:
        self._args, self._own, self._loader, self._run = args, args.rollout, loader, run
        self._checks_room = args.max_new_tokens is flags.AUTO
        flags.default(args, max_new_tokens=lengths.default_new_tokens(loader.max_length))
        run.check()
        environments.check(self._own, loader.weights, bool(loader.inputs.data))
        self._named = self._own.reward, self._own.reward_weights, self._own.reward_inputs
        is_optional = self._own.code.has_reward or not needs_reward
        rewards.require(*self._named, loader.weights.trust_remote_code, loader.inputs.dry_run, is_optional)
        self.rewards: list[rewards.Reward] = []
        self._more: dict[int, np.random.Generator] = {}  # this step's stream for `sample_more`
        self._idle_steps, self._needs_reward, self._hint_column = 0, needs_reward, ""
        self._has_sampled = False

    def load_prompts(self, hint_column: str | None = None) -> tuple[data.Dataset, data.Dataset]:
        """To train on, and held out. `hint_column` is for `with_hints`."""
        loader, new_tokens = self._loader, self._args.max_new_tokens
        room = lengths.prompt_room(loader.max_length, new_tokens)
        tools = generating.additions(self._own, loader.tokenizer, new_tokens)
        train, held_out = data.load(
            loader.inputs, loader.tokenizer, room, self._args.seed, 0, shared=True, additions=tools
        )
        longest, self._hint_column = max(train.longest, held_out.longest), hint_column or ""
        after = self._own.after_prompts(longest, new_tokens, loader.max_length, loader.inputs.max_length is not None)
        if hint_column:
            hints.refuse_if_asked(train, hint_column, loader.inputs.columns)
            after += max(hints.longest(each, hint_column) for each in (train, held_out))
        loader.expect(train, held_out, min(after, loader.max_length - longest))
        return train, held_out

    def load_rewards(self, beside: Any = None) -> Iterator[rewards.Classifier]:
        """Yields each reward model for sharding. One that is an adapter on `beside`, the reference, shares it."""
        beside = self._loader.without_adapters() or beside
        for reward in rewards.load_beside(beside and beside.root, self._loader.weights, *self._named):
            self.rewards.append(reward)
            if reward.model:
                yield reward.model

    def load_critic(self, policy: common.Policy) -> common.Scorer:
        """A copy of the first reward, centred, if that can serve. Otherwise the starting model under a new head."""
        loader, first = self._loader, environments.with_own_reward(self.rewards, self._own)[0]
        if rewards.can_be_critic(first, policy, loader.tokenizer, loader.longest):
            source, offset = replace(loader.weights, model=first.source), -(first.mean or 0)
            return models.load_scorer(source, loader.tokenizer, loader.longest, offset, paths=first.paths)
        say("the first reward is no scalar model of the policy's tokens, so the critic starts as a copy of the policy")
        return models.load_scorer(loader.weights, loader.tokenizer, loader.longest, paths=policy.paths)

    @property
    def score_mean(self) -> float:
        """Only reward.py's models have one. It is measured on their training pairs."""
        return sum(reward.weight * (reward.mean or 0) for reward in self.rewards)

    @property
    def rewards_have_changed(self) -> bool:
        """In a branch, from the run that it starts from."""
        return not {"reward", "reward_weights", "reward_inputs"}.isdisjoint(self._run.changed)

    @contextlib.contextmanager
    def _in_this_step(self) -> Iterator[None]:
        if self._own.agent and not self._has_sampled:
            self._run.enter_context(processes.children_ended())
        self._has_sampled = True
        try:
            yield
        except user_code.Failure as failure:
            raise user_code.Failure(f"step {self._run.step}: {failure}") from None
        finally:
            if self._own.code.open:  # the run saves first
                self._run.callback(self._own.code.close_all)

    def _generate(
        self,
        policy: common.Policy,
        prompts: data.Dataset,
        rows: np.ndarray,
        uniforms: Uniforms,
        failures_among: int | None = None,
    ) -> Rollout:
        if len(self.rewards) < len(self._own.reward):
            raise UserError("this script must go through `sampler.load_rewards` before it samples")
        run, loader, updates = weakref.proxy(self._run), self._loader, self._run.updates  # a rollout keeps no model
        method = generating.Method(
            self._own,
            loader.weights,
            loader.longest,
            self._args.temperature,
            loader.memory.compile,
            needs_scores=self._needs_reward,
            failures_among=failures_among,
            batch_size=self._args.batch_size,
            bytes_to_come=run.bytes_to_come,
        )
        with self._in_this_step():
            rollout = generating.generate(
                policy, loader.tokenizer, self.rewards, prompts, rows, uniforms, method, run.step
            )
        rollout.are_weights_unchanged = lambda: run.updates == updates
        return rollout

    def sample(self, policy: common.Policy, prompts: data.Dataset, rows: np.ndarray, group_size: int = 1) -> Rollout:
        """A group of scored episodes for each row, from `run.rng`."""
        run, new_tokens = self._run, self._args.max_new_tokens
        rollout = self._generate(policy, prompts, rows, Uniforms.take(run.rng, len(rows) * group_size, new_tokens))
        with self._in_this_step():
            if self._checks_room and run.step == run.steps_before + 1:
                generating.require_room(rollout.trajectories, new_tokens)
            self._require_something_to_learn(rollout)
        return rollout

    def _require_something_to_learn(self, rollout: Rollout) -> None:
        first = rollout.lines[0]
        if not len(rollout.episode):
            raise user_code.Failure(f"every episode failed before it sampled, the first since {first['failure']}")
        if self._needs_reward and not rollout.num_scored and self._own.max_failed < 1:
            raise user_code.Failure(
                f"no episode has a score, the first for the prompt {functions.tail(first['prompt'])}; a reward must "
                "give a number, answers must fit any reward model, and a game must end within --max-new-tokens or at "
                "--max-turns. If the policy is to blame, --max-failed 1 trains on"
            )

    def sample_more(self, policy: common.Policy, prompts: data.Dataset, like: Rollout) -> Rollout:
        """As many groups again, for rows that are drawn at random."""
        step = self._run.step
        self._more = {step: self._more.get(step) or np.random.default_rng([self._args.seed, step, 2])}
        uniforms = Uniforms.take(self._more[step], like.num_episodes, self._args.max_new_tokens)
        rows = self._more[step].choice(len(prompts), like.num_groups, replace=like.num_groups > len(prompts))
        return self._generate(policy, prompts, rows, uniforms)

    def sample_held_out(self, policy: common.Policy, held_out: data.Dataset, rows: np.ndarray) -> Rollout:
        """An episode for each row, from the same random numbers every time. So a change is the policy's.

        It logs score/N and reward/NAME itself, since each is a mean over its own number of episodes.
        """
        every = Uniforms.take(np.random.default_rng([self._args.seed, 0, 1]), len(held_out), self._args.max_new_tokens)
        # A few held-out rows are too few to judge --max-failed by.
        rollout = self._generate(policy, held_out, rows, every.of(rows), max(len(rows), self._args.batch_size))
        for name, count in rollout.num_judged.items():
            self._run.log_evaluation({name: rollout.metrics.pop(name)}, weight=count)
        rollout.metrics = {name: x for name, x in rollout.metrics.items() if not name.startswith(_NOT_EVALUATED)}
        return rollout

    def with_hints(self, rollout: Rollout, prompts: data.Dataset, rows: np.ndarray) -> tuple[Rollout, np.ndarray]:
        """With each row's hint after its question; and [episodes], true at those that have tokens and still fit."""
        is_read = np.array([each.num_tokens > 0 for each in rollout.trajectories])
        if not self._hint_column:
            return rollout, is_read
        writer, hinted = generating.writer_for(self._loader.tokenizer, (), self._own), list(rollout.trajectories)
        for i, hint in enumerate(prompts.texts(hints.FLAG, self._hint_column, rows.repeat(rollout.group_size))):
            if is_read[i] and hint.strip():
                found = hints.added(writer, hinted[i], hint, self._loader.longest)
                hinted[i], is_read[i] = found or hinted[i], found is not None
        if unread := sum(each.num_tokens > 0 for each in rollout.trajectories) - is_read.sum():
            line = (
                f"step {self._run.step}: {unread} episodes do not fit --max-length with their hints, and are left out"
            )
            if not is_read.any() and torch.is_grad_enabled():  # an evaluation goes on
                raise user_code.Failure(line)
            warn(line)
        return replace(rollout, trajectories=hinted), is_read

    def check_gap(self, rollout: Rollout, gap: Tensor) -> None:
        """Before its first update, stop if the sampler's log-probs are further from the trainer's than rounding is."""
        if not rollout.is_fresh:
            return
        colder = max(1, 1 / rollout.temperature)  # logits are divided by the temperature, and their rounding with them
        value, explained = float(gap), colder * _ROUNDING_GAP[self._loader.weights.dtype]  # a host read
        found = f"step {self._run.step}: sampler_gap is {value:.2g} nats a token"
        found += f", where rounding explains up to {explained:.2g}, so the episodes are"
        if value > colder * _FAR_GAP:
            raise user_code.Failure(
                f"{found} not the policy's. Leave out --compile and --sampler, or try --precision fp32"
            )
        if value > explained:
            warn(f"{found} somewhat off-policy")

    def show(self, rollout: Rollout, **per_token: Tensor | None) -> None:
        """Write these [tokens] to tokens.html at a step that evaluates, and with the episodes for --save-rollouts."""
        run, every = self._run, self._own.save_rollouts
        self._warn_if_idle(rollout)
        is_saved = every and run.step % every == 0

        def write() -> None:
            given = {name: values for name, values in per_token.items() if values is not None}
            numbers = dict(zip(given, map(rollout.split, torch.stack([*given.values()]).detach().cpu().numpy())))
            if run.evaluation_due:
                token_page.write(run.out, run.step, self._loader.tokenizer, rollout.trajectories, numbers)
            if is_saved:
                (run.out / "rollouts").mkdir(exist_ok=True)
                lines = [{"step": run.step} | line for line in _with_numbers(rollout, numbers)]
                disk.replace(run.out / "rollouts" / f"step-{run.step}.jsonl", disk.as_lines(lines))

        if is_saved or run.evaluation_due:
            launch.on_rank_zero(write)

    def _warn_if_idle(self, rollout: Rollout) -> None:
        is_idle = rollout.metrics.get("equal_groups_left", 0) >= 0.9 and "score" in rollout.lines[0]
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        if self._idle_steps == min(5, self._run.last_step):
            warn("nearly every group has equal scores, and teaches nothing: see docs/grpo.md")


def _with_numbers(rollout: Rollout, numbers: dict[str, list[np.ndarray]]) -> list[dict[str, Any]]:
    """In groups, a number that is the same throughout each episode is written once."""
    lines = [dict(line) for line in rollout.lines]
    for name, rows in numbers.items():
        is_single = rollout.group_size > 1 and all((row == row[:1]).all() for row in rows)
        for line, row in zip(lines, rows):
            line[name] = next(iter(row.tolist()), None) if is_single else row.tolist()
    return lines
