"""From the values of --reward to rewards: reward.py's models, any sequence classifier, and Python functions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import common
from fastpath.paths import Paths
from fastpath.positions import max_positions
from plumbing import models
from plumbing.chat import tokenizers
from plumbing.console import UserError, warn
from plumbing.launch import user_code
from plumbing.models import quantize
from plumbing.rewards import reading, shared_base
from plumbing.rewards.classifiers import Classifier, longest_text
from plumbing.rewards.reading import Input
from plumbing.storage import model_names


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
    is_early: bool = False  # it is given as each episode ends, and not for a whole batch

    @property
    def paths(self) -> Paths | None:
        """What the start-up check chose, if it ran: it does for reward.py's models."""
        model = self.guest or self.model
        return None if model is None or self.mean is None else model.paths


def _find_label(config: Any, name: str, label: str) -> int | None:
    if config.num_labels == 1 and not label:
        return None
    names = [str(config.id2label[i]) for i in range(config.num_labels)]
    for choices in ([each.lower() for each in names], [str(i) for i in range(len(names))]):
        if label.lower() in choices:
            return choices.index(label.lower())
    raise UserError(f"say which label of {name} is the reward, as --reward {name}:LABEL. It has: {', '.join(names)}")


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
        model.unchecked["trunk"] = longest_text(lm, tokenizer), name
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
