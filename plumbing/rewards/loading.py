"""From the values of --reward to rewards: reward.py's models, any sequence classifier, and Python functions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from transformers import PretrainedConfig

import common
from plumbing import models
from plumbing.chat import tokenizers
from plumbing.console import UserError, warn
from plumbing.launch import user_code
from plumbing.models import quantize
from plumbing.rewards import reading, shared_base
from plumbing.rewards.classifiers import Classifier, longest_text
from plumbing.rewards.reading import Input
from plumbing.rewards.reward import Reward
from plumbing.storage import model_names


def _find_label(config: PretrainedConfig, name: str, label: str) -> int | None:
    """Return the index of a label that is given by its name or its number. A model of one output needs none."""
    if config.num_labels == 1 and not label:
        return None
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    lower_case_names = [known.lower() for known in names]
    numbers = [str(index) for index in range(len(names))]
    for choices in (lower_case_names, numbers):
        if label.lower() in choices:
            return choices.index(label.lower())
    raise UserError(f"say which label of {name} is the reward, as --reward {name}:LABEL. It has: {', '.join(names)}")


def has_model(specs: Sequence[str]) -> bool:
    """Is any of these rewards a model, and not a function?"""
    return not all(user_code.is_code(model_names.split_label(spec)[0]) for spec in specs)


def code_version(rewards: Sequence[Reward]) -> str:
    """Return a hash of the reward functions' files and the modules beside them, as they were when imported."""
    return " ".join(user_code.version(reward.name) for reward in rewards if reward.function)


def _name_all(specs: Sequence[str], weights: Sequence[float], inputs: Sequence[Input]) -> list[Reward]:
    """Return a `Reward` for each value of --reward. Functions are imported, and no model is loaded yet."""
    for flag, values in (("--reward-weights", weights), ("--reward-inputs", inputs)):
        if len(values) not in (0, len(specs)):
            raise UserError(f"{flag} needs one value for each of the {len(specs)} rewards, and has {len(values)}")
    named = []
    for index, spec in enumerate(specs):
        weight = weights[index] if weights else 1.0
        name, label = model_names.split_label(spec)
        if not user_code.is_code(name):
            named.append(Reward(spec, weight, source=name, input=inputs[index] if inputs else "auto"))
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
    """Refuse what can be refused with no weights in memory, and return the rewards for `with_model` to load.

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
    is_adapter = model_names.base_of(reward.source) is not None
    is_stock = bool(config.architectures) and not hasattr(config, "auto_map")
    models.check_files(reward.source)
    if not models.is_classifier(reward.source, trust_remote_code) and (is_stock or is_adapter):
        raise UserError(f"--reward {reward.source} has no trained score head: run reward.py")
    if not is_adapter:
        _find_label(config, *model_names.split_label(reward.name))


def require(
    specs: Sequence[str],
    weights: Sequence[float],
    inputs: Sequence[Input],
    trust_remote_code: bool,
    dry_run: bool = False,
    optional: bool = False,
) -> None:
    """Do as `check` does, and also refuse a run with no reward, unless one is `optional`."""
    named = check(specs, weights, inputs, trust_remote_code, dry_run)
    if not (named or dry_run or optional):
        raise UserError("--reward needs a model, or file.py:function")


def _adapter_mean(name: str) -> float | None:
    """Return the mean score that reward.py stored with an adapter, or None if `name` is no such adapter."""
    folder = model_names.adapter_folder(name)
    if folder is None or not (folder / "score_mean.json").is_file():
        return None
    return float((folder / "score_mean.json").read_text())


def with_model(reward: Reward, dtype: torch.dtype, trust_remote_code: bool, bits: str | None = None) -> Reward:
    """A function stays as it is. A model is loaded on the host. `bits` is --quantize's."""
    if reward.function is not None:
        return reward
    name, label = model_names.split_label(reward.name)
    lm, missing = models.load_pretrained(name, True, dtype, trust_remote_code, for_device=True)
    if missing:
        raise UserError(f"--reward {name} has no trained {min(missing)}, so it would score at random: run reward.py")
    quantize.mark(lm, bits, name)
    mean = _adapter_mean(name)
    if mean is None:
        mean = getattr(lm.config, "score_mean", None)
    tokenizer = models.stored_tokenizer(name, trust_remote_code)
    if tokenizer.is_fast and (fault := tokenizers.round_trip_fault(tokenizer, name)):
        warn(fault)  # A reward model decodes nothing, so its scores may yet be right.
    model = Classifier(lm, _find_label(lm.config, name, label), reads_last_token=mean is not None)
    if mean is not None:
        model.unchecked["trunk"] = longest_text(lm, tokenizer), name
    adds_eos = mean is None and reward.input == "auto" and reading.was_trained_with_eos(name)
    if reward.input == "joined-eos" and tokenizer.eos_token is None:
        raise UserError(f"--reward-inputs joined-eos: {name} has no EOS token; use joined")
    return replace(reward, model=model, tokenizer=tokenizer, mean=mean, adds_eos=adds_eos)


def load_beside(
    base: common.Policy | None,
    args: models.ModelArgs,
    specs: Sequence[str],
    weights: Sequence[float],
    inputs: Sequence[Input],
) -> Iterator[Reward]:
    """Load the rewards one at a time, on the host. An adapter from reward.py shares the weights of `base` if it can."""
    for reward in _name_all(specs, weights, inputs):
        shared = _on_shared_base(reward, base, args) if base else None
        yield shared or with_model(reward, args.dtype, args.trust_remote_code, args.quantize)


def _on_shared_base(reward: Reward, base: common.Policy, args: models.ModelArgs) -> Reward | None:
    is_model_without_label = reward.name == reward.source
    mean = _adapter_mean(reward.source) if is_model_without_label else None
    if mean is None:
        return None
    tokenizer = models.stored_tokenizer(reward.source, args.trust_remote_code)
    adapter = shared_base.load_if_shared(reward.source, tokenizer, base, args)
    if adapter is None:
        return None
    return replace(reward, adapter=adapter, tokenizer=tokenizer, mean=mean)
