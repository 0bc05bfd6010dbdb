"""sample.py's models: what is checked before any of them is loaded, and the samples that each has so far."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerFast

from plumbing import data, models
from plumbing.console import UserError
from plumbing.rollouts.episode import Line

Tokenizers = Mapping[models.ModelArgs, PreTrainedTokenizerFast]  # by their model


@dataclass(frozen=True)
class Contestant:
    """This is one of the models that --model names."""

    number: int
    weights: models.ModelArgs
    tokenizer: PreTrainedTokenizerFast
    prompts: data.Dataset
    # For each prompt, its episodes as they are stored. Each stage adds fields. Those that start with _ are not output.
    samples: list[list[Line]]


def load_tokenizer(weights: models.ModelArgs, chat_template: str | None) -> PreTrainedTokenizerFast:
    """Refuse a model that cannot be sampled from, and return the tokenizer of any other."""
    if models.is_classifier(weights.model, weights.trust_remote_code):
        raise UserError(f"{weights.model} scores text and cannot write it: give it as --reward")
    tokenizer = models.load_tokenizer(weights, chat_template)
    models.check(weights, trains=False)
    return tokenizer


def _head_size(weights: models.ModelArgs, tokenizer: PreTrainedTokenizerFast) -> int:
    config = models.load_config(weights.model, weights.trust_remote_code)
    return max(len(tokenizer), config.get_text_config().vocab_size)


def check_reference(reference: models.ModelArgs, tokenizers: Tokenizers) -> None:
    """Refuse a reference that lacks any token that a model can sample, since a KL compares their chances of each."""
    vocabulary = tokenizers[reference].get_vocab()
    head_size = _head_size(reference, tokenizers[reference])
    for weights, tokenizer in tokenizers.items():
        if tokenizer.get_vocab() != vocabulary or _head_size(weights, tokenizer) > head_size:
            raise UserError(
                f"{weights.model} and --reference {reference.model} have different tokenizers or vocabularies, "
                "so there is no KL between them: name another reference, or none"
            )


def _encoding_key(tokenizer: PreTrainedTokenizerFast) -> str:
    """Two tokenizers with the same key turn the same rows into the same prompts."""
    tokens = (tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map)
    chat_format = (tokenizer.chat_template, tokenizer.prompting, tokenizer.is_for_chats)
    return repr((tokens, chat_format))


def prepare(
    tokenizers: Tokenizers, load_prompts: Callable[[PreTrainedTokenizerFast], data.Dataset], samples_per_prompt: int
) -> list[Contestant]:
    """Give each model the prompts in its own tokens, and samples that are still empty. No weights are read."""
    contestants: list[Contestant] = []
    prompts_by_key: dict[str, data.Dataset] = {}
    for number, (weights, tokenizer) in enumerate(tokenizers.items()):
        key = _encoding_key(tokenizer)
        if key not in prompts_by_key:
            prompts_by_key[key] = load_prompts(tokenizer)
        prompts = prompts_by_key[key]
        if contestants and not np.array_equal(prompts.prompt_hashes, contestants[0].prompts.prompt_hashes):
            raise UserError(
                f"{weights.model} can take {len(prompts):,} of the prompts and {contestants[0].weights.model} "
                f"{len(contestants[0].prompts):,}, not all the same, so they cannot be compared: "
                "fix the rows that were dropped above"
            )
        samples: list[list[Line]] = [[{} for _ in range(samples_per_prompt)] for _ in range(len(prompts))]
        contestants.append(Contestant(number, weights, tokenizer, prompts, samples))
    return contestants
