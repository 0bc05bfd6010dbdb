"""Sample from softmax(logits / temperature) and nothing else: a checkpoint's generation settings are ignored.

Each token is the inverse CDF of a uniform number that the caller draws, so an episode does not depend on which
others are sampled beside it, or on which rank. A temperature of 0 is greedy, and reports log-probs at 1.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

import common
from fastpath import attention, dealing, decoding
from fastpath.head import compiled
from fastpath.paths import blocks
from fastpath.positions import max_positions
from plumbing.console import UserError, say, say_once, warn_once
from plumbing.models import adapters

_SHARE_OF_FREE = 0.8  # the rest is for prefill's activations and the recorded step
_SHARE_FOR_MERGING = 0.3  # of the free memory. The cache needs the rest more.
# A prompt's last tag, if it opens reasoning: <think>, [THINK], <|START_THINKING|>, <|channel>thought
_OPEN_REASONING = re.compile(r"[<\[](?![^\s<\[]*(?:/|end|no))[^\s<\[]*(?:think|thought)[^\s<\[]*\s*\Z", re.IGNORECASE)
_HasEnded = Callable[[np.ndarray, np.ndarray], bool]


def _with_generate(
    lm: Any,
    prompts: Sequence[np.ndarray],
    uniforms: Tensor,
    temperature: float,
    stop_ids: Sequence[int],
    has_ended: _HasEnded | None,
) -> Tensor:
    """For other kinds of cache: `generate` runs the model, and is handed our token as the only choice."""
    width, new_tokens = max(map(len, prompts)), uniforms.shape[1]
    outputs = uniforms.new_zeros(3, *uniforms.shape)

    def choose(so_far: Tensor, logits: Tensor) -> Tensor:
        column = so_far.shape[1] - width
        if column >= new_tokens:  # on a GPU `generate` learns a step late that it is done, and drops that step
            return logits
        pick = decoding.draw if temperature else decoding.most_likely
        outputs[:, :, column] = pick(logits.float() / (temperature or 1.0), uniforms[:, column])
        return torch.full_like(logits, -torch.inf).scatter_(1, outputs[0, :, column, None].long(), 0)

    def is_done(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
        ended = [bool(has_ended and has_ended(*row)) for row in zip(prompts, so_far[:, width:].cpu().numpy())]
        return common.to_device(np.array(ended), so_far.device)

    padded = np.stack([np.pad(p.astype(np.int64), (width - len(p), 0), constant_values=-1) for p in prompts])
    ids = common.to_device(padded, uniforms.device)
    own_settings = lm.generation_config
    lm.generation_config = transformers.GenerationConfig(
        max_new_tokens=new_tokens, eos_token_id=list(stop_ids) or None, pad_token_id=0, do_sample=False, use_cache=True
    )
    try:
        lm.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            logits_processor=transformers.LogitsProcessorList([choose]),
            stopping_criteria=transformers.StoppingCriteriaList([is_done] if has_ended else []),
            synced_gpus=False,
        )
    finally:
        lm.generation_config = own_settings
    return outputs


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
    size = sum(layer.in_features * layer.out_features for layer in layers)
    if layers and size * policy.lm.get_input_embeddings().weight.itemsize > _SHARE_FOR_MERGING * _free(device):
        say_once("there is no room for a merged copy of the policy, so the sampler runs its adapters, which is slower")
        return {}
    return {layer: adapters.merged_copy(layer) for layer in layers}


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
        if device.type == "cpu" and policy.own_cache and not compile:
            undo.enter_context(decoding.CpuProducts())
        yield


def _budget(cache_gib: float | None, device: torch.device) -> int:
    """Bytes for one group's cache."""
    default = _SHARE_OF_FREE * _free(device) if device.type == "cuda" else 2**30
    return int(default if cache_gib is None else cache_gib * 2**30)


def _groups(policy: common.Policy, rooms: np.ndarray, limits: np.ndarray, budget: int) -> list[list[int]]:
    """Which prompts are sampled together. `rooms` are the tokens that each can reach, `limits` the new ones."""
    config, embeddings = policy.lm.config.get_text_config(), policy.lm.get_input_embeddings().weight
    width = policy.paths.cache_width
    if width is None:
        heads = getattr(config, "num_attention_heads", None) or 1
        head_size = vars(config).get("head_dim") or config.hidden_size // heads
        width = 2 * config.num_hidden_layers * (vars(config).get("num_key_value_heads") or heads) * head_size
    for_logits = 20 * len(embeddings)  # drawing holds up to five fp32 rows
    sizes = (rooms * width * embeddings.element_size() + for_logits).tolist()
    if policy.paths.sampler == "ragged":
        return [list(range(part.start, part.stop)) for part in dealing.in_order(sizes, budget)]
    # `generate` takes every row as far as the longest limit, which must not carry one past the model's last position.
    furthest = (rooms - limits).max(initial=0) + limits.max(initial=0)
    overruns = not policy.own_cache and furthest > (max_positions(config) or furthest)
    if overruns:
        warn_once("near the model's last position the plain path samples one episode at a time, which is slow")
    return dealing.padded_groups(sizes, 0 if policy.paths.sampler == "single" or overruns else budget)


@torch.no_grad()
def sample(
    policy: common.Policy,
    prompts: Sequence[np.ndarray],
    uniforms: Tensor,
    temperature: float,
    stop_ids: Sequence[int],
    cache_gib: float | None,
    prefill_tokens: int,
    compile: bool = False,
    limits: Sequence[int] | None = None,
    has_ended: _HasEnded | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, their log-probs and the entropy at each, all shaped as `uniforms`: [prompts, new_tokens].

    What follows a row's first stop id, its own number of tokens in `limits`, or the point where `has_ended(prompt,
    tokens)` turns true, is arbitrary. Every rank must call this, if only with no prompts. Prompts go in groups whose
    cache fits in `cache_gib`; None is what a GPU has free.
    """
    lm, paths, device = policy.lm, policy.paths, uniforms.device
    stops = common.to_device(np.array(stop_ids, np.int64), device)
    most = np.full(len(prompts), uniforms.shape[1]) if limits is None else np.array(limits, np.int64)
    rooms = most + [len(prompt) for prompt in prompts]
    outputs = torch.zeros(3, *uniforms.shape, device=device)
    if policy.own_cache and not attention.takes_layouts(lm):  # a fork has set the switch itself
        attention.use_kernel(lm, attention.own_kernel(lm))
    with _for_decoding(policy, compile, device):
        for group in _groups(policy, rooms, most, _budget(cache_gib, device)):
            rows, these = common.to_device(np.array(group), device), [prompts[i] for i in group]
            draws = uniforms[rows].float()
            if policy.own_cache:
                outputs[:, rows] = decoding.sample(
                    lm, paths, these, most[group], draws, temperature, stops, prefill_tokens, compile, has_ended
                )
            else:
                width = most[group].max()
                drawn = _with_generate(lm, these, draws[:, :width], temperature, stop_ids, has_ended)
                outputs[:, rows, :width] = drawn
    tokens, logprobs, entropy = outputs
    return tokens.long(), logprobs, entropy


def until_stop(tokens: np.ndarray, stop_ids: Sequence[int]) -> np.ndarray:
    """A sampled row as far as its first stop id, which it keeps."""
    stops = np.flatnonzero(np.isin(tokens, stop_ids))
    return tokens[: stops[0] + 1] if len(stops) else tokens


def decode(tokenizer: Any, example: common.Example, stop_ids: Sequence[int], continuation: int = 0) -> str:
    """A response's text, without its stop id."""
    ids = [token for token in example.continuations[continuation].tolist() if token not in stop_ids]
    return as_written(tokenizer, example.prompt, ids)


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
