"""sample.py's models: what is checked before any of them is loaded, and the samples that each has so far."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from tqdm import tqdm

import common
from plumbing import data, disk, launch, models
from plumbing.console import UserError, say
from plumbing.data.order import in_turn


@dataclass(frozen=True)
class Contestant:
    number: int
    weights: models.ModelArgs
    tokenizer: Any
    prompts: data.Dataset
    samples: list[list[dict[str, Any]]]  # by prompt. Each stage adds fields. Those that start with _ are not output.

    def sequences(self, rows: np.ndarray) -> list[list[common.Example]]:
        """Those of each response."""
        return [_read_ids(sample, self.prompts[row].prompt) for row in rows for sample in self.samples[row]]


def spell_ids(sequences: Sequence[common.Example], row_prompt: np.ndarray) -> dict[str, Any]:
    """A response's ids, with an environment's as ~id. As text they take a sixth of the memory of a list.

    An agent's has other prompts than its row, so those are spelt too.
    """

    def spelt(ids: np.ndarray) -> str:
        return " ".join(map(str, ids.tolist()))

    signed = [spelt(np.where(x.targets[0], x.continuations[0], ~x.continuations[0])) for x in sequences if x.targets]
    if len(sequences) == 1 and np.array_equal(prompt := sequences[0].prompt, row_prompt[: len(prompt)]):
        return {"_ids": signed[0], "_prompt_length": len(prompt)}
    return {"_ids": "|".join(signed), "_prompts": [spelt(each.prompt) for each in sequences]}


def _read_ids(sample: dict[str, Any], row_prompt: np.ndarray) -> list[common.Example]:
    prompts = [np.array(each.split(), np.int32) for each in sample.get("_prompts", ())]
    signed = [np.array(each.split(), np.int32) for each in sample["_ids"].split("|")]
    pairs = zip(prompts or [row_prompt[: sample.get("_prompt_length")]], signed)
    return [common.Example(prompt, (np.where(ids < 0, ~ids, ids),), (ids >= 0,)) for prompt, ids in pairs]


def load_tokenizer(weights: models.ModelArgs, chat_template: str | None) -> Any:
    if models.is_classifier(weights.model, weights.trust_remote_code):
        raise UserError(f"{weights.model} scores text and cannot write it: give it as --reward")
    tokenizer = models.load_tokenizer(weights, chat_template)
    models.check(weights, trains=False)
    return tokenizer


def _rows_of_head(weights: models.ModelArgs, tokenizer: Any) -> int:
    config = models.load_config(weights.model, weights.trust_remote_code)
    return max(len(tokenizer), config.get_text_config().vocab_size)


def check_reference(reference: models.ModelArgs, tokenizers: Mapping[models.ModelArgs, Any]) -> None:
    """A KL compares two models' chances of the same tokens."""
    vocabulary, rows = tokenizers[reference].get_vocab(), _rows_of_head(reference, tokenizers[reference])
    for weights, tokenizer in tokenizers.items():
        if tokenizer.get_vocab() != vocabulary or _rows_of_head(weights, tokenizer) > rows:
            raise UserError(
                f"{weights.model} and --reference {reference.model} have different tokenizers or vocabularies, "
                "so there is no KL between them: name another reference, or none"
            )


def prepare(tokenizers: Mapping[models.ModelArgs, Any], load: Callable[[Any], Any], samples: int) -> list[Contestant]:
    """Each model gets the prompts that `load` gives for its tokenizer. No weights are read."""
    entrants: list[Contestant] = []
    read: dict[str, data.Dataset] = {}
    for number, (weights, tokenizer) in enumerate(tokenizers.items()):
        style = repr((tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map))
        style += repr((tokenizer.prompting, tokenizer.is_for_chats))
        if style not in read:
            read[style] = load(tokenizer)
        prompts = read[style]
        if entrants and not np.array_equal(prompts.prompt_hashes, entrants[0].prompts.prompt_hashes):
            raise UserError(
                f"{weights.model} can take {len(prompts):,} of the prompts and {entrants[0].weights.model} "
                f"{len(entrants[0].prompts):,}, not all the same, so they cannot be compared: "
                "fix the rows that were dropped above"
            )
        blank: list[list[dict[str, Any]]] = [[{} for _ in range(samples)] for _ in range(len(prompts))]
        entrants.append(Contestant(number, weights, tokenizer, prompts, blank))
    return entrants


class Stage:
    """One pass over a model's prompts. What it finds for a prompt is a line of a file, so a kill loses one batch.

    Making one, which every rank must do, puts what an earlier attempt found into `model.samples`, if it had the same
    version of the user's `code`.
    """

    def __init__(self, out: Path, work: str, model: Contestant, code: str = "") -> None:
        self._path, self._title = out / "progress" / f"{work}-{model.number}.jsonl", f"{work} of {model.weights.model}"
        self._samples, self._code, self._done = model.samples, code, 0
        self._merge([line["samples"] for line in launch.on_rank_zero(self._recover)])
        if self._done:
            say(f"resuming: {self._title}, with {self._done:,} of {len(self._samples):,} prompts done")

    def _recover(self) -> list[dict[str, Any]]:
        """The lines before any that a kill tore. The file is cut back to those."""
        self._path.parent.mkdir(exist_ok=True)
        if not self._path.exists():
            return []
        found = list(itertools.takewhile(bool, (line for _, line in disk.read_lines(self._path))))
        found = [line for line in found if line["version"] == self._code]
        disk.replace(self._path, disk.as_lines(found))
        return found

    @property
    def is_done(self) -> bool:
        return self._done == len(self._samples)

    def batches(self, responses: int) -> Iterator[np.ndarray]:
        """The rows that are left, about this many responses at a time, with a progress bar. Call `add` for each."""
        count, size = len(self._samples), max(1, responses // len(self._samples[0]))
        first, quiet = self._done, dist.get_rank() != 0
        with tqdm(desc=self._title, total=count, initial=first, unit="prompt", disable=quiet) as bar:
            for rows in in_turn(count - first, size):
                yield first + rows
                bar.update(len(rows))

    def add(self, fields: Sequence[dict[str, Any]]) -> None:
        """New fields for each response of the batch."""
        size = len(self._samples[0])
        groups = [fields[start : start + size] for start in range(0, len(fields), size)]
        launch.on_rank_zero(disk.append, self._path, [{"version": self._code, "samples": each} for each in groups])
        self._merge(groups)

    def _merge(self, groups: Sequence[Sequence[dict[str, Any]]]) -> None:
        for group in groups:
            for sample, fields in zip(self._samples[self._done], group, strict=True):
                sample |= fields
            self._done += 1
