"""A reward model that is an adapter on the policy's base, scored on the weights that the run already holds."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import common
from fastpath.paths import plain_path
from plumbing import launch, models
from plumbing.console import say
from plumbing.models import adapters, quantize
from plumbing.storage import identity, model_names


class Guest:
    """It has its own factors and score head. The rest is the host's: the reference, or a policy with adapters."""

    def __init__(self, host: common.Policy, changes: list[adapters.Factors], head: Tensor, dtype: torch.dtype) -> None:
        self.root = host
        self._overlay = adapters.Overlay(host.lm, changes, dtype, launch.device())
        self._head = head.to(launch.device(), dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.root, name)

    def __call__(self, batch: common.Batch) -> Tensor:
        """Each sequence's score. The host gives hidden states at its targets, so each last token is made one."""
        at_the_ends = replace(batch, sources=batch.ends, labels=torch.zeros_like(batch.ends))
        with models.without_adapters(self.root), self._overlay():
            whole = self.root(at_the_ends, whole=True).distribution
        return whole.hidden.float() @ self._head.float()[0]


def _same(one: str | None, other: str | None) -> bool:
    return bool(one and other and len({each.partition("+")[0] for each in identity.of_all([one, other])}) == 1)


def guest(name: str, tokenizer: Any, host: common.Policy, weights: models.ModelArgs) -> Guest | None:
    """None unless `name` is such an adapter. `weights` are the host's."""
    base, own = model_names.adapter_base(name), model_names.adapter_folder(weights.model)
    is_beside = not _same(base, weights.model) and _same(base, model_names.adapter_base(weights.model))
    folder = model_names.adapter_folder(name)
    if folder is None or not (is_beside or _same(base, weights.model)):
        return None
    # Where the policy started from an adapter of its own on that base, that one is taken off again.
    folders = [folder, own] if is_beside and own else [folder]
    found, layers = [adapters.read(each) for each in folders], adapters.layers(host.lm)
    parts = [part for part in found if part and set(map(plain_path, part[0])) <= layers.keys()]
    can_share = (
        len(parts) == len(found)
        and [set(others) for _, others in parts] == [{"score.weight"}, set()][: len(parts)]
        and all(quantize.kind_of(each) in (None, weights.quantize) for each in folders)
        and host.direct_head
        and len(tokenizer) <= len(host.lm.get_input_embeddings().weight)
    )
    if not can_share:
        say(f"{name} is loaded apart from the policy's base: it changes more than plain LoRA does, or rounds otherwise")
        return None
    changes = [parts[0][0], *({n: (down, -up) for n, (down, up) in factors.items()} for factors, _ in parts[1:])]
    say(f"{name} shares the policy's base")
    return Guest(host, changes, parts[0][1]["score.weight"], weights.dtype)
