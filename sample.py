"""Sample from models and judge them: score, KL, pass@k, best-of-n and win rate. It trains nothing.

    pass@k    = 1 - C(failed, k) / C(samples, k)                (Chen et al. 2021, arXiv 2107.03374)
    best-of-n = sum over the i-th lowest sample of  C(i - 1, n - 1) / C(samples, n) * its score
                                                                (Nakano et al. 2021, arXiv 2112.09332)

The models sample in turn, from the same random numbers. Then the reference reads what they wrote, and then the rewards.

    python sample.py --model runs/sft/model --data prompts.jsonl --temperature 0 --out runs/greedy
    torchrun --nproc-per-node 8 sample.py --model runs/sft/model runs/ppo/model --reference runs/sft/model \
        --reward runs/reward/model --data prompts.jsonl --samples 8 --out runs/compare
"""

import functools
import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.distributed as dist

import common
from plumbing import launch, models, rewards, rollouts, runs
from plumbing.compare import contestants, report
from plumbing.compare.contestants import Contestant, Loader, Stage
from plumbing.console import UserError, say
from plumbing.data import DataArgs
from plumbing.models import headroom, memory, sampling
from plumbing.rollouts import environments, turns
from plumbing.rollouts.environments import EpisodeArgs
from plumbing.storage import model_names, records
from plumbing.storage.settings import Settings

_MAY_CHANGE = "out data map trust_remote_code reward_timeout batch_size micro_batch_tokens cache_gib compile "
_MAY_CHANGE += "solved_by solved_at max_environments sampler_ranks"


@dataclass(frozen=True)
class Args:
    model: tuple[str, ...]
    """Causal LMs: hub names, folders, adapters or checkpoints. Win rates are against the first."""
    data: tuple[str, ...]
    """Prompts, in any source and layout that ppo.py reads. None is held out."""
    out: Path = Path("runs/sample")
    """The folder for the results. The same command again resumes from it."""
    reference: str | None = None
    """The model that KL is measured from."""
    reward: tuple[str, ...] = ()
    """Any of: reward.py's model, any sequence classifier as MODEL or MODEL:LABEL, FILE.py:FUNCTION."""
    reward_weights: tuple[float, ...] = ()
    """One for each reward. The score is their weighted sum; by default the plain sum."""
    reward_inputs: tuple[rewards.Input, ...] = ()
    """One for each reward: does a classifier read prompt and completion joined, as a pair, or the completion alone?"""
    samples: int = 1
    """Responses to each prompt, from each model."""
    temperature: float = 0.7
    """Of sampling, and of the log-probs in the KL. 0 is greedy, with log-probs at 1."""
    max_new_tokens: int = launch.AUTO
    """The longest response, with all its turns. auto is 1024, or half of --max-length if that is less."""
    max_length: int | None = None
    """Tokens in a prompt plus its response. Longer prompts are cut. None is the positions that the model has."""
    seed: int = 0
    """Decides the samples."""
    split_seed: int | None = None
    """Decides the rows of SOURCE@0.25, so that --seed can vary alone. None is --seed."""
    columns: tuple[str, ...] = ()
    """Other column names, as NAME=YOUR_COLUMN: for example question=query."""
    chat_template: str | None = None
    """A jinja file, or a model whose template to borrow. By default each model's own, or else Human/Assistant."""
    dry_run: bool = False
    """Print the first prompts as the first model will see them, and sample nothing."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Of computation and weights; auto is bf16 on a GPU that has it, else fp32."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model."""
    batch_size: int = 512 if torch.cuda.is_available() else 64
    """Responses between saves, over all ranks: 512 on CUDA, 64 on CPU. It does not change the result."""
    micro_batch_tokens: int = memory.MemoryArgs.micro_batch_tokens
    """Tokens per forward pass on each rank: 4096 on CUDA, 512 on CPU. A longer example goes alone."""
    cache_gib: float | None = None if torch.cuda.is_available() else 1.0
    """Memory only: the size of the sampler's KV cache, on each rank. What is free on CUDA, 1 on CPU."""
    compile: bool = False
    """torch.compile the blocks, the LM head, and the sampler's decode step."""
    system_prompt: str | None = None
    """For chats that have none."""
    template_kwargs: tuple[str, ...] = ()
    """Arguments for the chat template, such as enable_thinking=false, over those that the model was trained with."""
    map: str | None = None
    """FILE.py:FUNCTION, which turns each row into a row, a list of rows, or None."""
    prompt_format: Literal["chat", "raw"] | None = None
    """Is a prompt that is plain text sent as a user's message, or as it is? None is as the model was trained."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Hold the linear layers of every model in this many bits."""
    episode: EpisodeArgs = EpisodeArgs()
    solved_by: int | None = None
    """For pass@k: the reward that says whether a sample is right, counting from 1. Needed if there are several."""
    solved_at: float | None = None
    """For pass@k: the least that counts as right, from that reward or else as the score. Needed unless it is 0 or 1."""
    top_k: int | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: float | None = None
    """Sample among the fewest likeliest tokens that hold this share of the probability, after --top-k."""

    def __post_init__(self) -> None:
        launch.check_flags(
            self,
            above_zero="samples max_new_tokens max_length batch_size micro_batch_tokens cache_gib solved_by "
            "top_k top_p",
            at_least_zero="temperature seed",
            zero_to_one="top_p",
        )
        if self.temperature == 0 and (self.top_k or self.top_p):
            raise UserError("--top-k and --top-p do nothing at --temperature 0: change either flag")
        if not self.model or len(set(self.model)) < len(self.model):
            raise UserError("--model needs at least one model, and none twice")

    @functools.cached_property
    def limits(self) -> memory.MemoryArgs:
        return memory.MemoryArgs(self.micro_batch_tokens, compile=self.compile)

    @property
    def inputs(self) -> DataArgs:
        names = "data columns dry_run split_seed system_prompt template_kwargs map prompt_format"
        return DataArgs(**{name: getattr(self, name) for name in names.split()})

    def weights(self, name: str) -> models.ModelArgs:
        names = ("precision", "trust_remote_code", "quantize")
        return models.ModelArgs(name, **{each: getattr(self, each) for each in names})


def pass_at_k(scores: np.ndarray, k: int) -> np.ndarray:
    """The chance that k of a prompt's samples hold one that scores 1 or more. [prompts, samples] to [prompts]."""
    count = scores.shape[1]
    more = np.arange(count, 0, -1)  # as the failures fall by one from here, C(failed, k) shrinks by 1 - k / failed
    all_fail = np.cumprod([1, *(1 - k / more).clip(min=0)])  # C(failed, k) / C(count, k), by the number that pass
    return 1 - all_fail[(scores >= 1).sum(1)]


def best_of_n(scores: np.ndarray, values: np.ndarray, n: int) -> np.ndarray:
    """The expected value of the best-scoring of n samples, over all ways to draw them."""
    count = scores.shape[1]
    below = np.arange(count - 1, 0, -1)
    # C(below, n - 1) / C(count, n), best first
    chances = n / count * np.cumprod([1, *(1 - (n - 1) / below).clip(min=0)])
    return np.take_along_axis(values, scores.argsort(1, kind="stable"), 1) @ chances[::-1]


def best_of_n_kl(scores: np.ndarray, kl: np.ndarray, n: int) -> np.ndarray:
    """The best of n samples' KL from the reference. `kl` is each sample's log-ratio from its model to that."""
    from_own_model = math.log(n) - (n - 1) / n  # Stiennon et al. 2020
    return from_own_model + best_of_n(scores, kl, n)


def win_rate(scores: np.ndarray, first_scores: np.ndarray) -> np.ndarray:
    """Each of a prompt's samples against each of the first model's. A tie is half, and NaN is no score."""
    return np.array([_mean(np.sign(ours[:, None] - theirs) + 1) / 2 for ours, theirs in zip(scores, first_scores)])


def _mean(values: np.ndarray) -> float:
    """Of those that are not NaN."""
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))


def pick_pair(samples: Sequence[dict]) -> tuple[dict, dict] | None:
    """A prompt's chosen and rejected sample, for pairs.jsonl: the best and the worst of all the models' samples.

    One that was cut is neither, since training would end it there.
    """
    scored = [sample for sample in samples if sample.get("score") is not None and sample["finished"]]
    if not scored:
        return None
    chosen = max(scored, key=lambda sample: sample["score"])
    rivals = [sample for sample in scored if sample.get("observation") == chosen.get("observation")]
    rejected = min(rivals, key=lambda sample: sample["score"])
    return (chosen, rejected) if chosen["score"] > rejected["score"] else None


def _sizes(samples: int) -> list[int]:
    return sorted({2**power for power in range(samples.bit_length())} | {samples})


def _by_prompt(
    samples: Sequence[Sequence[dict]], first: Sequence[Sequence[dict]], solved_by: int | None, solved_at: float | None
) -> dict[str, np.ndarray]:
    """Each measure: [prompts]. Those of scores leave out samples that have none, and are NaN if too few are left."""

    def column(name: str, groups: Sequence[Sequence[dict]] = samples) -> np.ndarray:
        return np.array([[sample.get(name, 0) for sample in group] for group in groups], float)  # None becomes NaN

    def of_scored(measure: Callable[..., np.ndarray], size: int, *columns: np.ndarray) -> np.ndarray:
        rows = [[each[[prompt]][:, kept] for each in columns] for prompt, kept in enumerate(~np.isnan(scores))]
        return np.array([measure(*row, size)[0] if row[0].size >= size else math.nan for row in rows])

    fields, scores = samples[0][0], column("score")
    names = [name for name in ("score", "kl", "length", "turns", "tools/calls", "tools/errors") if name in fields]
    names += [name for name in fields if name.startswith("score/") and "score/2" in fields]
    measures = {name: np.array(list(map(_mean, column(name)))) for name in names}
    measures["eos_rate"] = column("finished").mean(1)
    if np.isnan(scores).any():
        measures["unscored"] = np.isnan(scores).mean(1)
    if "score" in fields:
        kl, sizes = column("kl"), _sizes(len(samples[0]))
        measures["win_rate"] = win_rate(scores, column("score", first))
        marks = column(f"score/{solved_by or 1}") if solved_by or solved_at is None else scores
        is_clear = np.isin(marks[~np.isnan(marks)], (0, 1)).all() and (solved_by or "score/2" not in fields)
        if solved_at is not None or is_clear:
            solved = marks >= (1 if solved_at is None else solved_at) - 1e-6  # weights that sum to 1 may fall short
            measures |= {f"pass@{k}": of_scored(pass_at_k, k, solved) for k in sizes}
        measures |= {f"best_of_{n}_score": of_scored(best_of_n, n, scores, scores) for n in sizes}
        measures |= {f"best_of_{n}_kl": of_scored(best_of_n_kl, n, scores, kl) for n in sizes}
    return measures


def summarise(
    samples: Sequence[Sequence[dict]],
    first: Sequence[Sequence[dict]],
    solved_by: int | None = None,
    solved_at: float | None = None,
) -> dict[str, float | None]:
    """One model's means over the prompts, each with its standard error. `first` has the first model's samples."""
    measures = _by_prompt(samples, first, solved_by, solved_at)
    if samples is not first:  # a difference on each prompt, so that the prompts' own difficulty cancels
        theirs = _by_prompt(first, first, solved_by, solved_at)
        paired = [name for name in measures if name in theirs and name.startswith(("score", "pass@"))]
        measures |= {f"{name}_gain": measures[name] - theirs[name] for name in paired}
    summary: dict[str, float | None] = {}
    for name, values in measures.items():
        values = values[~np.isnan(values)]
        summary[name] = float(values.mean()) if len(values) else None
        summary[f"{name}_se"] = float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else None
    # A reward function logs a metric for a whole batch, so there is no spread over prompts to give.
    logged = [sample.get("_logged", {}) for group in samples for sample in group]
    for name, mean in runs.weighted_means([(metrics, 1) for metrics in logged]).items():  # each sample weighs the same
        summary |= {name: float(mean) if math.isfinite(mean) else None, f"{name}_se": None}
    return summary


@headroom.retried
def _logprobs(
    args: Args, policy: common.Policy, examples: Sequence[common.Example], device: torch.device
) -> list[float]:
    """Of each whole response. A model and the reference both use this pass, so that they round alike."""
    totals = torch.zeros(len(examples) * args.samples, device=device)
    for batch in common.micro_batches(examples, args.limits.micro_batch_tokens, policy.packed, device, cut_groups=True):
        logprobs, _ = policy(batch, args.temperature or 1.0)
        totals[batch.sequences] = logprobs.sum(1)
    dist.all_reduce(totals)  # each response was filled in by one rank
    return totals.tolist()


def _add_responses(
    args: Args, model: Contestant, judges: list[rewards.Reward], load: Loader, device: torch.device, checks_room: bool
) -> None:
    """Stage 1: fill `model.samples`. The next stages need `_ids` and `_logprob`, which are not output."""
    stage = Stage(args.out, "samples", model)  # it starts with what a killed attempt had done
    if stage.is_done:
        return
    policy = load(model.weights, model.tokenizer)
    for rows in stage.batches(args.batch_size):
        # A response's random numbers depend on its row and its place there: not on the model, the batch or the rank.
        streams = [np.random.default_rng([args.seed, row, place, 1]) for row in rows for place in range(args.samples)]
        uniforms = common.to_device(np.stack([rng.random(args.max_new_tokens, np.float32) for rng in streams]), device)
        episodes = rollouts.generate(
            policy,
            model.tokenizer,
            judges=[],  # they come in stage 3, when no policy is in memory
            dataset=model.prompts,
            rows=rows,
            uniforms=uniforms,
            temperature=args.temperature,
            step=None,
            memory=args.limits,
            cache_gib=args.cache_gib,
            episode=args.episode,
            judges_to_come=judges,
            top_k=args.top_k,
            top_p=args.top_p,
        )
        if checks_room and rows[0] == 0:
            rollouts.require_room(episodes.lines, args.max_new_tokens, args.episode)
        lines = [line | ids for line, ids in zip(episodes.lines, contestants.spell_ids(episodes.examples))]
        if args.reference == model.weights.model:
            lines = [line | {"kl": 0.0} for line in lines]
        elif args.reference:
            logprobs = _logprobs(args, policy, episodes.examples, device)
            lines = [line | {"_logprob": logprob} for line, logprob in zip(lines, logprobs)]
        stage.add(lines)


def _add_kl(
    args: Args, entrants: Sequence[Contestant], load: Callable[[], common.Policy], device: torch.device
) -> None:
    """Stage 2: add `kl`, with the reference that `load` gives."""
    stages = [(model, Stage(args.out, "KL", model)) for model in entrants if model.weights.model != args.reference]
    if all(stage.is_done for _, stage in stages):
        return
    reference_policy = load()
    for model, stage in stages:
        for rows in stage.batches(args.batch_size):
            ours = [sample["_logprob"] for row in rows for sample in model.samples[row]]
            theirs = _logprobs(args, reference_policy, model.examples(rows), device)
            stage.add([{"kl": our - their} for our, their in zip(ours, theirs)])


def _add_scores(args: Args, entrants: Sequence[Contestant], judges: list[rewards.Reward], device: torch.device) -> None:
    """Stage 3: add `score`, each reward's own, and what the functions logged."""
    dtype, version = entrants[0].weights.dtype, rewards.code_version(judges)
    gc.collect()  # the last policy
    judges = [rewards.with_model(judge, dtype, args.trust_remote_code, args.quantize) for judge in judges]
    for judge in judges:
        if judge.model is not None:
            memory.place_whole(judge.model, args.limits, dtype, device)
    for model in entrants:
        stage = Stage(args.out, "scores", model, version)
        for rows in stage.batches(args.batch_size):
            samples = [(row, sample) for row in rows for sample in model.samples[row]]
            verdict = rewards.judge(
                judges,
                records=[model.prompts.record(row) | {"prompt": sample["prompt"]} for row, sample in samples],
                completions=[turns.answer(sample) for _, sample in samples],
                completion_ids=[response for example in model.examples(rows) for response in example.continuations],
                step=None,
                max_tokens=args.micro_batch_tokens,
                device=device,
                timeout=args.episode.reward_timeout,
                early=[sample.get("_early", {}) for _, sample in samples],
            )
            stage.add([line | {"_logged": verdict.logged} for line in verdict.lines])


@torch.no_grad()
def main(args: Args) -> None:
    device = launch.start(args.seed)
    stored = launch.on_rank_zero(records.read_settings, args.out)
    model_names.pin(stored or {})
    named = [args.weights(name) for name in args.model]
    reference = args.weights(args.reference) if args.reference else None
    distinct = dict.fromkeys([*named, reference] if reference else named)
    max_length = min(models.fit_length(weights, args.max_length) for weights in distinct)
    is_auto_length = args.max_new_tokens is launch.AUTO
    args = launch.fill(args, max_new_tokens=min(1024, max_length // 2))
    tokenizers = {weights: contestants.load_tokenizer(weights, args.chat_template) for weights in distinct}
    if reference:
        contestants.check_reference(reference, tokenizers)
    judges = rewards.check(args.reward, args.reward_weights, args.reward_inputs, args.trust_remote_code, args.dry_run)
    environments.check(args.episode, named[0])
    judges = environments.with_own_reward(judges, args.episode)
    if (args.solved_by or args.solved_at is not None) and (args.solved_by or 1) > len(judges) and not args.dry_run:
        raise UserError(f"--solved-by and --solved-at are about a reward: count from 1 among the {len(judges)} given")
    settings = Settings.of(args, may_change=_MAY_CHANGE, paths="reference reward") | {"script": "sample"}
    if not args.dry_run:
        report.check(args.out, settings)
    if stored is None:  # a folder that has begun so goes on
        if args.reference and (args.top_k or args.top_p):
            raise UserError("samples under --top-k or --top-p do not measure a KL: leave them out, or --reference")
        if args.temperature == 0 and args.samples > 1:
            raise UserError(f"--temperature 0 would give one response {args.samples} times: raise it, or --samples 1")
    prompt_length = sampling.prompt_room(max_length, args.max_new_tokens)
    tools = functools.partial(rollouts.additions, args.episode, max_new_tokens=args.max_new_tokens)
    entrants = contestants.prepare(named, tokenizers, args.inputs, prompt_length, args.seed, args.samples, tools)
    other_models = [name for name in (args.reference, *(judge.source for judge in judges)) if name]
    if judges and args.solved_at is None:
        say("pass@k needs one reward of 0 or 1. For any other, say what counts as right: --solved-by, --solved-at")

    settings |= contestants.identity(entrants, other_models) | report.code_versions(judges, args.episode)
    with report.claimed(args.out, settings):
        longest = max(model.prompts.longest for model in entrants) + args.max_new_tokens
        load = Loader(longest, args.limits, device, sharded=args.episode.sampler_ranks > 1)
        for model in entrants:
            _add_responses(args, model, judges, load, device, checks_room=is_auto_length and model is entrants[0])
        if reference:
            _add_kl(args, entrants, functools.partial(load, reference, tokenizers[reference]), device)
        if judges:
            _add_scores(args, entrants, judges, device)
        summary = {
            model.weights.model: summarise(model.samples, entrants[0].samples, args.solved_by, args.solved_at)
            for model in entrants
        }
        pairs = [pick_pair(samples) for samples in contestants.pooled_samples(entrants)]
        report.write(args.out, entrants, summary, _sizes(args.samples), pairs)


def cli() -> None:
    with launch.clean_exit():
        main(launch.parse(Args, description=__doc__))


if __name__ == "__main__":
    cli()
