"""Rewards for sampled text: reward.py's models, any sequence classifier, and Python functions."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import common
from fastpath.dealing import padded_groups
from fastpath.paths import Paths, WithPaths
from fastpath.positions import max_positions, steady_positions
from fastpath.trunk import hidden_states
from plumbing import launch, models
from plumbing.chat import messages, templates, tokenizers
from plumbing.chat.encoding import TooLong
from plumbing.console import UserError, say, say_once, warn
from plumbing.data.columns import template_options
from plumbing.launch import user_code
from plumbing.models import probe, quantize
from plumbing.rewards import functions, reading, shared_base
from plumbing.rewards.logs import Logs, merged
from plumbing.rewards.reading import Input
from plumbing.storage import model_names


class Classifier(WithPaths):
    """A frozen sequence classifier that gives its one output, or the probability of a label. This is the FSDP root."""

    def __init__(self, lm: Any, label: int | None, reads_last_token: bool) -> None:
        super().__init__(lm.requires_grad_(False))
        self._label, self._reads_last_token = label, reads_last_token
        lm.config.get_text_config().use_cache = False

    def forward(self, inputs: dict[str, Tensor] | common.Batch) -> Tensor:
        """Padded inputs as transformers takes them or, for reward.py's models, a batch as in their training."""
        if isinstance(inputs, common.Batch):
            logits = hidden_states(self.lm, inputs)[inputs.ends].float() @ self.lm.score.weight.float().T
        elif self._reads_last_token:  # as reward.py does: by length, not by the pad id, and with the head in fp32
            hidden = self.lm.base_model(**inputs)[0]
            last = hidden[torch.arange(len(hidden), device=hidden.device), inputs["attention_mask"].sum(1) - 1]
            logits = last.float() @ self.lm.score.weight.float().T
        else:
            logits = self.lm(**inputs).logits.float()
        if self._label is None:
            return logits[:, 0]
        independent = self.lm.config.problem_type == "multi_label_classification" or logits.shape[1] == 1
        return (logits.sigmoid() if independent else logits.softmax(1))[:, self._label]


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float = 1.0
    function: Callable[..., Any] | None = None
    model: Classifier | None = None
    tokenizer: Any = None
    input: Input = "auto"
    mean: float | None = None  # of the scores of a model that reward.py trained; None for all others
    source: str = ""  # a model's name or folder
    guest: shared_base.Guest | None = None  # in place of `model`, for an adapter on the policy's base
    adds_eos: bool = False  # to raw text, for a classifier that was trained so elsewhere

    @property
    def paths(self) -> Paths | None:
        """What the start-up check chose, if it ran: it does for reward.py's models."""
        model = self.guest or self.model
        return None if model is None or self.mean is None else model.paths


@dataclass(frozen=True)
class Verdict:
    """On the host, and the same on every rank."""

    by_reward: np.ndarray  # [rewards, episodes], unweighted
    scores: np.ndarray  # [episodes] their weighted sum
    scored: np.ndarray  # [episodes] false where every reward gave None, or a model could not read the answer
    lines: list[dict[str, Any]]  # for each episode: score, score/1, score/2, ..., and what `log_extra` gave
    logged: dict[str, float]  # reward/NAME for each name that `log_metric` gave


@dataclass(frozen=True)
class Share:
    """What the functions gave for one rank's episodes."""

    scores: list[list[float | None]]  # [rewards, episodes]. A model's row is empty.
    logs: Logs


def _find_label(config: Any, name: str, label: str) -> int | None:
    if config.num_labels == 1 and not label:
        return None
    names = [str(config.id2label[i]) for i in range(config.num_labels)]
    for choices in ([each.lower() for each in names], [str(i) for i in range(len(names))]):
        if label.lower() in choices:
            return choices.index(label.lower())
    raise UserError(f"say which label of {name} is the reward, as --reward {name}:LABEL. It has: {', '.join(names)}")


def _longest_text(lm: Any, tokenizer: Any) -> int:
    limit = min(tokenizer.model_max_length, steady_positions(lm.config) or max_positions(lm.config) or 2**20)
    if hasattr(getattr(lm.base_model, "embeddings", None), "padding_idx"):
        return min(limit, lm.config.max_position_embeddings - 2)  # RoBERTa's positions start at 2
    return limit


def has_model(specs: Sequence[str]) -> bool:
    """Is any of these rewards a model, and not a function?"""
    return not all(user_code.is_code(model_names.split_label(spec)[0]) for spec in specs)


def code_version(rewards: Sequence[Reward]) -> str:
    """Changes with a reward function's file, or a module beside it, as they were when imported."""
    return " ".join(user_code.version(reward.name) for reward in rewards if reward.function)


def _name_all(specs: Sequence[str], weights: Sequence[float], inputs: Sequence[Input]) -> list[Reward]:
    """With functions imported, and no model loaded yet."""
    for flag, values in (("--reward-weights", weights), ("--reward-inputs", inputs)):
        if len(values) not in (0, len(specs)):
            raise UserError(f"{flag} needs one value for each of the {len(specs)} rewards, and has {len(values)}")
    default: Input = "auto"
    named = []
    for spec, weight, input in zip(specs, weights or [1.0] * len(specs), inputs or [default] * len(specs)):
        name, label = model_names.split_label(spec)
        if not user_code.is_code(name):
            named.append(Reward(spec, weight, input=input, source=name))
        elif label:
            named.append(Reward(spec, weight, function=user_code.load("--reward", spec)))
        else:
            raise UserError(f"--reward {spec}: name the function, as {name}:FUNCTION")
    return named


def check(
    specs: Sequence[str],
    weights: Sequence[float],
    inputs: Sequence[Input],
    trust_remote_code: bool,
    dry_run: bool = False,
) -> list[Reward]:
    """For scoring later: refuse what can be refused with no weights in memory. `with_model` then loads each.

    A dry run scores nothing, and may come before its reward is trained or written. So it is only warned.
    """
    try:
        named = _name_all(specs, weights, inputs)
        for reward in named:
            if reward.source:
                _check_model(reward, trust_remote_code)
    except UserError as error:
        if not dry_run:
            raise
        warn(f"a real run would stop here: {error}")
        return []
    return named


def _check_model(reward: Reward, trust_remote_code: bool) -> None:
    config = models.load_config(reward.source, trust_remote_code)
    is_whole = model_names.base_of(reward.source) is None
    is_stock = bool(config.architectures) and not hasattr(config, "auto_map")
    models.check_files(reward.source)
    if not models.is_classifier(reward.source, trust_remote_code) and (is_stock or not is_whole):
        raise UserError(f"--reward {reward.source} has no trained score head: run reward.py")
    if is_whole:
        _find_label(config, *model_names.split_label(reward.name))


def require(
    specs: Sequence[str],
    weights: Sequence[float],
    inputs: Sequence[Input],
    trust_remote_code: bool,
    dry_run: bool = False,
    optional: bool = False,
) -> None:
    """As `check`, for a script that trains on them. It needs at least one, unless the environment gives its own."""
    if not (check(specs, weights, inputs, trust_remote_code, dry_run) or dry_run or optional):
        raise UserError("--reward needs a model, or file.py:function")


def _adapter_mean(name: str) -> float | None:
    folder = model_names.adapter_folder(name)
    path = folder and folder / "score_mean.json"
    return float(path.read_text()) if path and path.is_file() else None


def with_model(reward: Reward, dtype: torch.dtype, trust_remote_code: bool, bits: str | None = None) -> Reward:
    """A function stays as it is. A model is loaded on the host. `bits` is --quantize's."""
    if reward.function is not None:
        return reward
    name, label = model_names.split_label(reward.name)
    lm, missing = models.load_pretrained(name, True, dtype, trust_remote_code, for_device=True)
    if missing:
        raise UserError(f"--reward {name} has no trained {min(missing)}, so it would score at random: run reward.py")
    quantize.mark(lm, bits, name)
    if (mean := _adapter_mean(name)) is None:
        mean = getattr(lm.config, "score_mean", None)
    tokenizer = models.stored_tokenizer(name, trust_remote_code)
    if tokenizer.is_fast and (fault := tokenizers.round_trip_fault(tokenizer, name)):
        warn(fault)  # a reward decodes nothing, so it may yet be right
    model = Classifier(lm, _find_label(lm.config, name, label), reads_last_token=mean is not None)
    if mean is not None:
        say(probe.choose_paths(model, _longest_text(lm, tokenizer), name, dtype))
    adds_eos = mean is None and reward.input == "auto" and reading.was_trained_with_eos(name)
    if reward.input == "joined-eos" and tokenizer.eos_token is None:
        raise UserError(f"--reward-inputs joined-eos: {name} has no EOS token; use joined")
    return replace(reward, model=model, tokenizer=tokenizer, mean=mean, adds_eos=adds_eos)


def load_beside(
    host: common.Policy | None,
    args: models.ModelArgs,
    specs: Sequence[str],
    weights: Sequence[float],
    inputs: Sequence[Input],
) -> Iterator[Reward]:
    """One at a time, on the host. An adapter from reward.py on the base of `host`, the starting model, shares it."""
    for reward in _name_all(specs, weights, inputs):
        if host and reward.name == reward.source and (mean := _adapter_mean(reward.source)) is not None:
            tokenizer = models.stored_tokenizer(reward.source, args.trust_remote_code)
            if guest := shared_base.guest(reward.source, tokenizer, host, args):
                yield replace(reward, guest=guest, tokenizer=tokenizer, mean=mean)
                continue
        yield with_model(reward, args.dtype, args.trust_remote_code, args.quantize)


def can_be_critic(reward: Reward, policy: common.Policy, tokenizer: Any, max_length: int) -> bool:
    """Is it a causal scalar model that can read whatever the policy writes?"""
    if reward.guest:
        return tokenizer.get_vocab().items() <= reward.tokenizer.get_vocab().items()
    if reward.model is None or not hasattr(reward.model.lm, "score") or reward.model.lm.config.num_labels != 1:
        return False
    lm = reward.model.lm
    return (
        tokenizer.get_vocab().items() <= reward.tokenizer.get_vocab().items()
        and len(lm.get_input_embeddings().weight) >= len(policy.lm.get_input_embeddings().weight)
        and (max_positions(lm.config) or max_length) >= max_length
    )


def _score_with_model(
    reward: Reward, model: Any, records: Sequence[dict[str, Any]], answers: list[Any], step: int | None
) -> dict[int, float]:
    """This rank's scores, by episode. An episode that the model cannot read whole has none on any rank."""
    if reward.mean is None:
        read: Any = functools.partial(reading.foreign, templates.Text(reward.tokenizer), reward.input, reward.adds_eos)
    else:
        read = functools.partial(reading.ours, templates.Style(reward.tokenizer), reward.input)
    limit, rows, unread = _longest_text(model.lm, reward.tokenizer), {}, Counter[str]()
    for number, (record, answer) in enumerate(zip(records, answers)):
        try:
            rows[number] = read(record["prompt"], answer, template_options(record), limit)
        except messages.Unusable as reason:
            unread[f"{reason}" + "; lower --max-new-tokens" * isinstance(reason, TooLong)] += 1
    for cause, count in unread.items():
        warn(f"{_title(reward, step)} cannot read {count} episodes with their prompts: {cause}")
    if reward.mean is None or not rows:
        scored = _score_padded(model, list(rows.values())) if rows else {}
    else:
        examples = [common.Example(np.array(ids[:1]), (np.array(ids[1:]),)) for ids in rows.values()]
        found = [(batch.examples, model(batch)) for batch in common.micro_batches([model], examples)]
        places, scores = map(torch.cat, zip(*found))
        scored = dict(zip(places.tolist(), scores.tolist()))
    numbers = list(rows)
    return {numbers[place]: score for place, score in scored.items()}


def _score_padded(model: Classifier, rows: list[dict[str, list[int]]]) -> dict[int, float]:
    max_tokens, device = model.micro_batch_tokens, model.device
    pad_id = getattr(model.lm.config.get_text_config(), "pad_token_id", None)
    rows = [row if row["input_ids"] else {key: [pad_id or 0] for key in row} for row in rows]  # an empty text
    widths, ranks = [len(row["input_ids"]) for row in rows], dist.get_world_size()
    budget = 0 if pad_id is None else min(max_tokens, math.ceil(len(rows) / ranks) * max(widths))
    groups = padded_groups(widths, budget)
    groups += [groups[-1]] * (-len(groups) % ranks)  # a sharded model needs the same number of passes on every rank
    mine, scores = groups[dist.get_rank() :: ranks], []
    for group in mine:
        mask = np.arange(widths[group[0]]) < np.array([[widths[i]] for i in group])
        inputs = {"attention_mask": mask.astype(np.int64)}
        for key in rows[0]:
            inputs[key] = np.full(mask.shape, (pad_id or 0) if key == "input_ids" else 0, np.int64)
            inputs[key][mask] = np.concatenate([rows[i][key] for i in group])
        scores.append(model({key: common.to_device(array, device) for key, array in inputs.items()}))
    return dict(zip((i for group in mine for i in group), torch.cat(scores).tolist()))


def own_episodes(count: int) -> list[int]:
    """Those that this rank samples, plays and scores. They are neighbours, so most groups stay whole."""
    return np.array_split(np.arange(count), dist.get_world_size())[dist.get_rank()].tolist()


def call_functions(
    rewards: Sequence[Reward],
    records: Sequence[dict[str, Any]],
    own_completions: Sequence[Any],
    own_ids: Sequence[np.ndarray],
    step: int | None,
    timeout: float | None,
    own_early: Sequence[functions.Early] = (),
) -> Share:
    """On this rank's episodes. `records` are those of all. A function that has an early score is not called again."""
    mine, logs, calls, results = own_episodes(len(records)), Logs(), {}, {}
    inputs = functions.Inputs([records[i] for i in mine], own_completions, own_ids)
    for number, reward in enumerate(rewards):
        if own_early and str(number) in own_early[0]:
            results[number] = [early[str(number)]["score"] for early in own_early]
            for episode, early in zip(mine, own_early):
                logs.add_early(episode, early[str(number)])
        elif reward.function is not None and mine:
            calls[number] = functions.call(reward.name, reward.function, inputs, step, logs, mine)
    results |= dict(zip(calls, user_code.run(list(calls.values()), timeout)))
    return Share([results.get(number, []) for number in range(len(rewards))], logs)


def _title(reward: Reward, step: int | None) -> str:
    return functions.title(step, f"the reward {reward.name}")


def nothing_scored(step: int, prompt: Any) -> user_code.Failure:
    return user_code.Failure(
        f"step {step}: no episode has a score, the first for the prompt {functions.tail(prompt)}; "
        "a reward must give a finite number, not None, and answers must fit any reward model"
    )


@torch.no_grad()
def judge(
    rewards: Sequence[Reward],
    records: Sequence[dict[str, Any]],
    completions: Sequence[Any],
    completion_ids: Sequence[np.ndarray],
    step: int | None,
    timeout: float | None = None,
    early: Sequence[functions.Early] = (),
) -> Verdict:
    """Every rank passes all episodes and gets all scores. A completion is text, or for a chat it may be messages.

    As in TRL, a function may return None for an episode that it does not apply to, which counts as 0. An episode
    that every reward passes over has no score. `step` is None outside training.
    """
    mine = own_episodes(len(records))
    share = slice(mine[0], mine[-1] + 1) if mine else slice(0)
    own_completions, own_ids = completions[share], completion_ids[share]
    call = functools.partial(call_functions, rewards, records, own_completions, own_ids, step, timeout, early[share])
    return conclude(rewards, launch.on_every_rank(call, user_code.Failure), records, completions, step)


@torch.no_grad()
def conclude(
    rewards: Sequence[Reward],
    shares: Sequence[Share],
    records: Sequence[dict[str, Any]],
    completions: Sequence[Any],
    step: int | None,
) -> Verdict:
    """Add the models' scores to those of every rank's functions. A model may be sharded, so all run it together."""
    prompts = [record["prompt"] for record in records]
    answers = [messages.renderable(answer) for answer in map(messages.as_answer, prompts, completions)]
    table: list[list[float | None]] = []
    is_read = np.ones(len(prompts), bool)  # by every model. A sum that lacked one's score could be the highest.
    for number, reward in enumerate(rewards):
        if model := reward.guest or reward.model:
            mine = _score_with_model(reward, model, records, answers, step)
            scores = {i: value for part in launch.gather(mine) for i, value in part.items()}
            table.append([scores.get(i) for i in range(len(prompts))])
            is_read &= [i in scores for i in range(len(prompts))]
        else:
            table.append([value for share in shares for value in share.scores[number]])
        for prompt, value in zip(prompts, table[-1]):
            if not abs(value or 0) < np.finfo(np.float32).max:
                message = f"gave {value} for the prompt {functions.tail(prompt)}; it must give a finite number"
                raise user_code.Failure(f"{_title(reward, step)} {message}")
    scored = is_read & np.array([not rewards or any(row[i] is not None for row in table) for i in range(len(prompts))])
    if not scored.all():
        first = functions.tail(prompts[scored.argmin()])
        effect = "are left out of the means" + " and teach nothing" * (step is not None)
        warn(f"{(~scored).sum()} of {len(scored)} episodes have no score, so they {effect} (first for {first})")
    by_reward = np.array([[value or 0 for value in row] for row in table], np.float32).reshape(-1, len(prompts))
    by_reward *= scored
    weights = np.array([reward.weight for reward in rewards], np.float32)
    totals = (weights[:, None] * by_reward).sum(0)
    logged, extras = merged([share.logs for share in shares], len(prompts))
    if step is not None and any(extras):
        say_once("log_extra's columns go with each evaluation's samples; other rollouts are not written down")
    fields = {"score": [x if has else None for x, has in zip(totals.tolist(), scored)]} if rewards else {}
    fields |= {f"score/{number}": row for number, row in enumerate(table, 1)}
    lines = [{name: values[i] for name, values in fields.items()} | extra for i, extra in enumerate(extras)]
    return Verdict(by_reward, totals, scored, lines, logged)
