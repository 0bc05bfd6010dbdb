"""sample.py's models: what is checked before any of them is loaded, and the samples that each has so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from plumbing import data, models
from plumbing.chat.templates import ChatFormat
from plumbing.console import UserError
from plumbing.rollouts.episode import Line
from plumbing.storage.model_names import Commits, ModelSource


@dataclass(frozen=True)
class Contestant:
    """This is one of the models that --model names."""

    number: int
    spec: models.ModelSpec
    prompts: data.Dataset
    # For each prompt, its episodes as they are stored. Each stage adds fields. Those that start with _ are not output.
    samples: list[list[Line]]

    @property
    def weights(self) -> models.ModelArgs:
        return self.spec.args


def describe(
    source: ModelSource, args: models.ModelArgs, chat_template: str | None, pinned: Commits
) -> models.ModelSpec:
    """Refuse a model that cannot be sampled from, and describe any other."""
    if models.is_classifier(source, args.trust_remote_code):
        raise UserError(f"{source.name} scores text and cannot write it: give it as --reward")
    spec = models.ModelSpec(source, args, models.load_chat_format(source, args, chat_template, pinned))
    models.check(spec, trains=False)
    return spec


def _head_size(spec: models.ModelSpec) -> int:
    config = models.load_config(spec.source, spec.args.trust_remote_code)
    return max(len(spec.chat_format.tokenizer), config.get_text_config().vocab_size)


def check_reference(reference: models.ModelSpec, compared: Sequence[models.ModelSpec]) -> None:
    """Refuse a reference that lacks any token that a model can sample, since a KL compares their chances of each."""
    vocabulary = reference.chat_format.tokenizer.get_vocab()
    head_size = _head_size(reference)
    for spec in compared:
        if spec.chat_format.tokenizer.get_vocab() != vocabulary or _head_size(spec) > head_size:
            raise UserError(
                f"{spec.source.name} and --reference {reference.source.name} have different tokenizers or "
                "vocabularies, so there is no KL between them: name another reference, or none"
            )


def _encoding_key(chat_format: ChatFormat) -> str:
    """Two chat formats with the same key turn the same rows into the same prompts."""
    tokenizer = chat_format.tokenizer
    tokens = (tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map)
    return repr((tokens, tokenizer.chat_template, chat_format.prompting, chat_format.is_for_chats))


def prepare(
    specs: Sequence[models.ModelSpec], load_prompts: Callable[[ChatFormat], data.Dataset], samples_per_prompt: int
) -> list[Contestant]:
    """Give each model the prompts in its own tokens, and samples that are still empty. No weights are read."""
    contestants: list[Contestant] = []
    prompts_by_key: dict[str, data.Dataset] = {}
    for number, spec in enumerate(specs):
        key = _encoding_key(spec.chat_format)
        if key not in prompts_by_key:
            prompts_by_key[key] = load_prompts(spec.chat_format)
        prompts = prompts_by_key[key]
        if contestants and not np.array_equal(prompts.prompt_hashes, contestants[0].prompts.prompt_hashes):
            raise UserError(
                f"{spec.source.name} can take {len(prompts):,} of the prompts and {contestants[0].weights.model} "
                f"{len(contestants[0].prompts):,}, not all the same, so they cannot be compared: "
                "fix the rows that were dropped above"
            )
        samples: list[list[Line]] = [[{} for _ in range(samples_per_prompt)] for _ in range(len(prompts))]
        contestants.append(Contestant(number, spec, prompts, samples))
    return contestants
