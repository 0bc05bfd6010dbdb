"""Sample from softmax(logits / temperature) and nothing else: a checkpoint's generation settings are ignored.

Each token is the inverse CDF of a uniform number that the caller draws, so an episode does not depend on which
others are sampled beside it, or on which rank. A temperature of 0 is greedy, and reports log-probs at 1.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

import common
from fastpath import decoding
from fastpath.head import compiled
from fastpath.paths import blocks
from fastpath.schedule import Capacity
from plumbing.console import UserError, say, say_once, warn_from_any_rank
from plumbing.models import adapters
from plumbing.models.generating import Generator

_SHARE_OF_FREE = 0.8  # the rest is for prefill's activations and the recorded step
_SHARE_FOR_MERGING = 0.3  # of the free memory. The cache needs the rest more.
# A prompt's last tag, if it opens reasoning: <think>, [THINK], <|START_THINKING|>, <|channel>thought
_OPEN_REASONING = re.compile(r"[<\[](?![^\s<\[]*(?:/|end|no))[^\s<\[]*(?:think|thought)[^\s<\[]*\s*\Z", re.IGNORECASE)
Sampler = decoding.Engine | Generator


class _Direct(nn.Module):
    """Stands in for a block. It runs the forward that the block's class wrote: no FSDP hook, and no recomputation."""

    def __init__(self, block: nn.Module, compile: bool) -> None:
        super().__init__()
        self.block = block
        self.function = compiled(type(block).forward) if compile else type(block).forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.block, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        block = super().__getattr__("block")
        return block if name == "block" else getattr(block, name)


def _swap(undo: contextlib.ExitStack, model: nn.Module, stand_ins: Mapping[nn.Module, nn.Module]) -> None:
    for parent, name, child in [(each, *named) for each in model.modules() for named in each.named_children()]:
        if child in stand_ins:
            setattr(parent, name, stand_ins[child])
            undo.callback(setattr, parent, name, child)


@contextlib.contextmanager
def gathered(policy: common.Policy) -> Iterator[None]:
    """Gather the weights once. No collective follows, so each rank can stop when its own rows are done."""
    is_gathered = any(isinstance(block, _Direct) for block in blocks(policy))
    sharded = [module for module in policy.modules() if isinstance(module, FSDPModule) and not is_gathered]
    with contextlib.ExitStack() as undo:
        for module in sharded:
            module.unshard()
            undo.callback(module.reshard)
        _swap(undo, policy, {module: _Direct(module, False) for module in sharded})
        yield


def _free(device: torch.device) -> int:
    """What training has freed counts, as do the last rollout's graphs. A recording cannot reclaim either."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _merged_adapters(policy: common.Policy, device: torch.device) -> dict[nn.Module, nn.Module]:
    """On a GPU an adapter triples a layer's launches, which are what a decode step's time goes on."""
    layers = adapters.layers_with(policy) if device.type == "cuda" else []
    size = sum(layer.in_features * layer.out_features * getattr(layer, "num_experts", 1) for layer in layers)
    if layers and size * policy.lm.get_input_embeddings().weight.itemsize > _SHARE_FOR_MERGING * _free(device):
        say_once("there is no room for a merged copy of the policy, so the sampler runs its adapters, which is slower")
        return {}
    inner = {layer.base_layer for layer in layers}
    return {layer: adapters.merged_copy(layer) for layer in layers if layer not in inner}


@contextlib.contextmanager
def _for_decoding(policy: common.Policy, compile: bool, device: torch.device) -> Iterator[None]:
    lm = policy.lm
    with gathered(policy), contextlib.ExitStack() as undo:
        if policy.own_cache:
            _swap(undo, policy, _merged_adapters(policy, device))
        if policy.own_cache and compile:
            own = {each: each.block if isinstance(each, _Direct) else each for each in blocks(policy)}
            _swap(undo, policy, {each: _Direct(block, True) for each, block in own.items()})
        # Under a recording, "auto" copies an expert for each token unless the GPU has a grouped kernel.
        if policy.paths.graph and getattr(lm.config.get_text_config(), "_experts_implementation", None) == "auto":
            lm.set_experts_implementation("grouped_mm")
            undo.callback(lm.set_experts_implementation, "auto")
        yield


def budget(cache_gib: float | None, device: torch.device, reserved: int = 0) -> int:
    """Bytes for the cache. `reserved` bytes are free now, and will not be."""
    default = _SHARE_OF_FREE * max(_free(device) - reserved, 0) if device.type == "cuda" else 2**30
    return int(default if cache_gib is None else cache_gib * 2**30)


def _bytes(policy: common.Policy) -> tuple[int, int]:
    """For a token in the cache, and for a row in a decode step, where drawing holds up to five fp32 rows of logits."""
    config, embeddings = policy.lm.config.get_text_config(), policy.lm.get_input_embeddings().weight
    width = policy.paths.cache_width
    if width is None:
        heads = getattr(config, "num_attention_heads", None) or 1
        head_size = vars(config).get("head_dim") or config.hidden_size // heads
        width = 2 * config.num_hidden_layers * (vars(config).get("num_key_value_heads") or heads) * head_size
    pools = 3 if policy.paths.graph else 1  # the allocator has one for each of two streams, and one for the graphs
    state = policy.paths.state_bytes * 3 // 2  # with the copies that one layer makes of its part
    return max(1, width * embeddings.element_size()), pools * 20 * len(embeddings) + state


def _capacity(policy: common.Policy, lengths: np.ndarray, limits: np.ndarray, budget: int) -> Capacity:
    """What `budget` bytes hold of prompts of these lengths: at least any one episode, and no more than all of them."""
    per_token, per_row = _bytes(policy)
    most = decoding.capacity_for_all(lengths + limits, policy.paths.sampler == "ragged")
    # A row's fixed bytes are spent even while it waits for slots, and a recurrent state is worth thousands of tokens.
    # So each row brings as many bytes of slots to grow into, up to half its limit.
    growth = np.maximum(np.minimum(per_row // per_token, limits // 2), np.minimum(limits, most.spare))
    first_rooms = np.sort(lengths + growth)
    places = max(1, int(((first_rooms * per_token + per_row).cumsum() <= budget).sum()))
    slots = min((budget - places * per_row) // per_token, most.slots)
    return replace(most, slots=max(slots, most.longest), places=places)


class _Engine(decoding.Engine):
    def step(self) -> dict[int, np.ndarray]:
        """If memory runs out, try again with half of everything. No other rank needs to know."""
        while True:
            capacity = self.capacity
            try:
                return super().step()
            except torch.OutOfMemoryError:
                if capacity.slots == capacity.longest and capacity.places == 1:
                    raise
            slots, places = max(capacity.slots // 2, capacity.longest), max(capacity.places // 2, 1)
            self.start_afresh(
                replace(capacity, slots=slots, places=places, states=capacity.states and places),
                max(self.prefill_tokens // 2, 1),
            )
            torch.cuda.empty_cache()  # a recording cannot reclaim the old cache's memory by itself
            warn_from_any_rank(
                f"out of memory: trying again with a cache of {slots} tokens, which gives the same result. "
                "Lower --cache-gib to save the time."
            )


@contextlib.contextmanager
def sampler(
    policy: common.Policy,
    draws: decoding.Draws,
    lengths: np.ndarray,
    limits: np.ndarray,
    cache_gib: float | None,
    prefill_tokens: int,
    compile: bool,
    capacity: Capacity | None = None,
    is_trial: bool = False,
) -> Iterator[Sampler]:
    """For prompts of these `lengths`, each with a limit of new tokens. Every rank must call this, if only with none.

    Its cache fits in `cache_gib`, where None is what a GPU has free, unless it is given a `capacity`.
    """
    lm, device = policy.lm, policy.lm.get_input_embeddings().weight.device
    with torch.no_grad(), _for_decoding(policy, compile, device):
        size = budget(cache_gib, device)
        if policy.own_cache:
            capacity = capacity or _capacity(policy, lengths, limits, size)
            capacity = replace(capacity, states=capacity.places * bool(policy.paths.state_bytes))
            engine = _Engine(lm, policy.paths, draws, capacity, prefill_tokens, compile)
            engine.is_trial = is_trial
            with contextlib.closing(engine):
                yield engine
        else:
            per_token, per_row = _bytes(policy)
            yield Generator(policy, draws, size, lambda tokens: tokens * per_token + per_row)


def until_stop(tokens: np.ndarray, stop_ids: Sequence[int]) -> np.ndarray:
    """A sampled row as far as its first stop id, which it keeps."""
    stops = np.flatnonzero(np.isin(tokens, stop_ids))
    return tokens[: stops[0] + 1] if len(stops) else tokens


def as_written(tokenizer: Any, prompt: np.ndarray, ids: list[int], keeps_special: bool = False) -> str:
    """For rewards and people. Under a template with reasoning, the marks around that stay, or are put back."""
    size, reasons = len(tokenizer), bool(re.search("think|reasoning", str(tokenizer.chat_template)))
    known = [token for token in ids if token < size]  # a padded head has ids that the tokenizer lacks
    text = text_after(tokenizer, prompt[-4:].tolist(), known, skip_special_tokens=not (keeps_special or reasons))
    opened = reasons and _OPEN_REASONING.search(tokenizer.decode([x for x in prompt[-12:].tolist() if x < size]))
    return opened[0] + text if opened else text


def text_after(tokenizer: Any, context: list[int], ids: list[int], skip_special_tokens: bool) -> str:
    """Some tokenizers drop a text's first space, so decode it after the tokens that came before."""
    options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
    before, whole = tokenizer.decode(context, **options), tokenizer.decode(context + ids, **options)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(ids, **options)


def prompt_room(max_length: int, max_new_tokens: int) -> int:
    """How long a prompt may be."""
    if max_new_tokens >= max_length:
        raise UserError(f"--max-new-tokens {max_new_tokens} leaves no room for a prompt in {max_length} tokens")
    say(f"prompts may have {max_length - max_new_tokens} tokens: {max_length} in all, less {max_new_tokens} new ones")
    return max_length - max_new_tokens


def default_new_tokens(max_length: int) -> int:
    return min(1024, max_length // 2)
