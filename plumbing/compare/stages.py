"""sample.py's three stages: the models sample in turn, the reference reads their responses, and then the rewards do."""

import contextlib
import dataclasses
import gc
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.distributed.fsdp import fully_shard

import common
from fastpath.paths import Paths
from plumbing import data, flags, launch, models, rewards
from plumbing.compare import contestants, report
from plumbing.compare.contestants import Stage
from plumbing.console import say
from plumbing.models import memory
from plumbing.rollouts import environments, generating, lengths, processes, turns
from plumbing.rollouts.rollout import joined
from plumbing.sampling import Uniforms
from plumbing.storage import model_names, out_folder, records
from plumbing.storage.settings import Settings

_Logprobs = Callable[[common.Policy, Sequence[common.Example], float], list[float]]


def _group(kind: type, args: Any, **values: Any) -> Any:
    """sample.py has some of the flags of a training script's groups."""
    names = [field.name for field in dataclasses.fields(kind) if hasattr(args, field.name)]
    return kind(**{name: getattr(args, name) for name in names} | values)


class Comparison(contextlib.ExitStack):
    """Making one checks the flags and reads the prompts. `with` holds the folder. Every rank must call each method."""

    def __init__(self, args: Any) -> None:
        super().__init__()
        self._args, self._device, episode = args, launch.start(args.seed), args.episode
        stored = launch.on_rank_zero(records.read_settings, args.out)
        model_names.pin(stored or {})
        named = [_group(models.ModelArgs, args, model=name) for name in args.model]
        self._reference = reference = args.reference and _group(models.ModelArgs, args, model=args.reference)
        distinct = dict.fromkeys([*named, reference] if reference else named)
        max_length = min(models.fit_length(weights, args.max_length) for weights in distinct)
        self._checks_room = args.max_new_tokens is flags.AUTO
        flags.default(args, max_new_tokens=lengths.default_new_tokens(max_length))
        self._tokenizers = {weights: contestants.load_tokenizer(weights, args.chat_template) for weights in distinct}
        if reference:
            contestants.check_reference(reference, self._tokenizers)
        given = episode.reward, episode.reward_weights, episode.reward_inputs, args.trust_remote_code, args.dry_run
        environments.check(episode, named[0], bool(args.data))
        self._judges = judges = environments.with_own_reward(rewards.check(*given), episode)
        self._settings = Settings("sample", args, reads=not args.dry_run)
        if not args.dry_run:
            self._refuse_false_measures()
            out_folder.check(args.out, self._settings)

        self._room = lengths.prompt_room(max_length, args.max_new_tokens)
        self.entrants = contestants.prepare(
            {each: self._tokenizers[each] for each in named}, self._prompts, args.samples
        )
        if judges and args.solved_at is None:
            say("pass@k needs one reward of 0 or 1. For any other, say what counts as right: --solved-by, --solved-at")
        self._settings["hash of the prompts"] = " ".join(model.prompts.fingerprint[:12] for model in self.entrants)
        report.add_code_versions(self._settings, judges, episode)
        longest = max(model.prompts.longest for model in self.entrants)
        longest += episode.after_prompts(longest, args.max_new_tokens, max_length, args.max_length is not None)
        self._longest, self._limits, self._paths = longest, _group(memory.MemoryArgs, args), dict[str, Paths]()

    def _prompts(self, tokenizer: Any) -> data.Dataset:
        args, inputs = self._args, _group(data.DataArgs, self._args, eval_fraction=0)
        tools = generating.additions(args.episode, tokenizer, args.max_new_tokens)
        return data.load(inputs, tokenizer, self._room, args.seed, answers=0, shared=True, additions=tools)[0]

    def _load(self, weights: models.ModelArgs) -> common.Policy:
        """Frozen, and whole on each device unless vLLM splits it. One that is loaded again is not checked again."""
        gc.collect()  # the model before it, if its modules refer to each other
        known, how = self._paths.get(weights.model), (self._limits, weights.dtype, self._device)
        policy = models.load_policy(weights, self._tokenizers[weights], self._longest, frozen=True, paths=known)
        if self._args.episode.sampler_ranks > 1:
            for module in memory.units(policy, *how):
                fully_shard(module, **memory.fsdp_options(*how))
        else:
            memory.place_whole(policy, *how)
        self._paths[weights.model] = policy.paths
        return policy

    def _refuse_false_measures(self) -> None:
        args, count = self._args, len(self._judges)
        has_reward = (args.solved_by or int(args.solved_at is not None)) <= count
        flags.require(
            has_reward, f"--solved-by and --solved-at are about a reward: count from 1 among the {count} given"
        )
        is_kl = not (args.reference and (args.top_k or args.top_p))
        flags.require(is_kl, "samples under --top-k or --top-p do not measure a KL: leave them out, or --reference")
        differ = args.temperature or args.samples == 1
        flags.require(differ, f"--temperature 0 would give one response {args.samples} times: change either flag")

    def __enter__(self) -> "Comparison":
        self.enter_context(report.claimed(self._args.out, self._settings))
        if self._args.episode.agent:
            self.enter_context(processes.children_ended())
        self.callback(self._args.episode.code.close_all)
        return self

    def add_responses(self, logprobs: _Logprobs) -> None:
        """The next stages need `_ids` and `_logprob`, which are not output."""
        for model in self.entrants:
            if not (stage := Stage(self._args.out, "samples", model)).is_done:
                self._sample(model, stage, logprobs)

    def _sample(self, model: contestants.Contestant, stage: Stage, logprobs: _Logprobs) -> None:
        args, policy = self._args, self._load(model.weights)
        method = generating.Method(args.episode, model.weights, self._longest, args.temperature, args.compile)
        method = dataclasses.replace(method, top_k=args.top_k, top_p=args.top_p, scores_later=True)
        for rows in stage.batches(args.batch_size):
            # A response's random numbers depend on its row and its place there: not on the model, batch or rank.
            streams = [
                np.random.default_rng([args.seed, row, place, 1]) for row in rows for place in range(args.samples)
            ]
            uniforms = Uniforms([(stream, 0) for stream in streams], args.max_new_tokens)
            earlier = list(itertools.chain(*model.samples[: rows[0]]))
            failed_before = sum("failure" in sample for sample in earlier)
            so_far = len(earlier) + len(uniforms)
            method = dataclasses.replace(method, failures_among=so_far, failed_before=failed_before)
            # The rewards come later, when no policy is in memory.
            rollout = generating.generate(policy, model.tokenizer, self._judges, model.prompts, rows, uniforms, method)
            if self._checks_room and model is self.entrants[0] and rows[0] == 0:
                generating.require_room(rollout.trajectories, args.max_new_tokens)
            sequences = [each.sequences for each in rollout.trajectories]
            prompts = [model.prompts[row].prompt for row in rows.repeat(args.samples)]
            lines = [x | y for x, y in zip(rollout.lines, map(contestants.spell_ids, sequences, prompts))]
            if args.reference == model.weights.model:
                lines = [line | {"kl": 0.0} for line in lines]
            elif args.reference:
                own = self._summed(logprobs, policy, sequences)
                lines = [line | {"_logprob": logprob} for line, logprob in zip(lines, own)]
            stage.add(lines)

    def _summed(self, logprobs: _Logprobs, model: common.Policy, responses: Sequence[Sequence[common.Example]]) -> Any:
        """Over each response's sequences."""
        each = iter(logprobs(model, joined(list(itertools.chain(*responses))), self._args.temperature))
        return [sum(itertools.islice(each, len(sequences))) for sequences in responses]

    def add_kl(self, logprobs: _Logprobs) -> None:
        """Each response's log-prob under its model, less that under the reference."""
        args = self._args
        others = [model for model in self.entrants if args.reference not in (None, model.weights.model)]
        stages = [(model, Stage(args.out, "KL", model)) for model in others]
        if all(stage.is_done for _, stage in stages):
            return
        reference = self._load(self._reference)
        for model, stage in stages:
            for rows in stage.batches(args.batch_size):
                ours = [sample["_logprob"] for row in rows for sample in model.samples[row]]
                theirs = self._summed(logprobs, reference, model.sequences(rows))
                stage.add([{"kl": our - their} for our, their in zip(ours, theirs)])

    def add_scores(self) -> None:
        """`score`, each reward's own, and what the functions logged."""
        args, dtype = self._args, self.entrants[0].weights.dtype
        gc.collect()  # the last policy
        judges = [rewards.with_model(judge, dtype, args.trust_remote_code, args.quantize) for judge in self._judges]
        for judge in judges:
            if judge.model is not None:
                memory.place_whole(judge.model, self._limits, dtype, self._device)
        for model in self.entrants if judges else ():
            stage = Stage(args.out, "scores", model, rewards.code_version(judges))
            for rows in stage.batches(args.batch_size):
                samples = [(row, sample) for row in rows for sample in model.samples[row]]
                ids = [np.concatenate([x.continuations[0] for x in each]) for each in model.sequences(rows)]
                answers = [
                    turns.for_rewards(model.prompts.record(row), sample, own, dict(sample.get("_early", {})))
                    for (row, sample), own in zip(samples, ids)
                ]
                verdict = rewards.judge(judges, answers, None, args.samples, args.episode.reward_timeout)
                stage.add([line | {"_logged": verdict.logged} for line in verdict.lines])

    def pooled_samples(self) -> list[list[dict[str, Any]]]:
        """For each prompt, those of all the models."""
        return [list(itertools.chain(*groups)) for groups in zip(*(model.samples for model in self.entrants))]

    def write(self, summary: report.Summary, sizes: Sequence[int], pairs: Sequence[Any]) -> None:
        launch.on_rank_zero(report.write, self._args.out, self.entrants, summary, sizes, pairs)
