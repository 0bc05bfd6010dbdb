"""Running a reward model on episodes."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import common
from fastpath.bin_packing import padded_groups
from fastpath.paths import WithPaths
from fastpath.positions import max_positions, steady_positions
from fastpath.trunk import hidden_states
from plumbing import launch
from plumbing.chat import messages
from plumbing.chat.encoding import TooLong
from plumbing.console import warn
from plumbing.data.columns import template_options
from plumbing.rewards.functions import Answer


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


def longest_text(lm: Any, tokenizer: Any) -> int:
    limit = min(tokenizer.model_max_length, steady_positions(lm.config) or max_positions(lm.config) or 2**20)
    if hasattr(getattr(lm.base_model, "embeddings", None), "padding_idx"):
        return min(limit, lm.config.max_position_embeddings - 2)  # RoBERTa's positions start at 2
    return limit


def scores(
    model: Any, limit: int, read: Callable[..., Any], answers: Mapping[int, Answer], title: str
) -> dict[int, float]:
    """By episode, on every rank. `read` gives a list of ids for reward.py's models, and padded inputs for others.

    An episode that the model cannot read whole has no score.
    """
    rows, unread = {}, Counter[str]()
    for number, answer in answers.items():
        prompt, options = answer.record["prompt"], template_options(answer.record)
        try:
            rows[number] = read(prompt, messages.renderable(answer.as_given), options, limit)
        except messages.Unusable as reason:
            unread[f"{reason}" + "; lower --max-new-tokens" * isinstance(reason, TooLong)] += 1
    for cause, count in unread.items():
        warn(f"{title} cannot read {count} episodes with their prompts: {cause}")
    numbers, inputs = list(rows), list(rows.values())
    own = (_score_packed if isinstance(inputs[0], list) else _score_padded)(model, inputs) if rows else {}
    return {numbers[place]: score for part in launch.gather(own) for place, score in part.items()}


def _score_packed(model: Any, rows: list[list[int]]) -> dict[int, float]:
    examples = [common.Example(np.array(ids[:1]), (np.array(ids[1:]),)) for ids in rows]
    numbers: list[int] = []
    scores = []
    for batch in common.micro_batches([model], examples):
        numbers += batch.share
        scores.append(model(batch))
    return dict(zip(numbers, torch.cat(scores).tolist()))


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
