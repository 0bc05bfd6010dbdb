"""Sample from softmax(logits / temperature) and nothing else: a checkpoint's generation settings are ignored.

Each token is the inverse CDF of a uniform number that the caller draws, so an episode does not depend on which
others are sampled beside it, or on which rank.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

import common
from plumbing.console import UserError, say


class _Cache(transformers.Cache):
    """Keys and values in buffers made once. All prompts end at `prompt_width`, so a step writes one column."""

    def __init__(self, rows: int, prompt_width: int, new_tokens: int) -> None:
        super().__init__(layers=[])
        self.rows, self.prompt_width, self.capacity = rows, prompt_width, prompt_width + new_tokens
        self.buffers: dict[int, list[Tensor]] = {}  # per layer, keys and values: [rows, heads, capacity, head_size]
        self.prefill: common.Batch | None = None
        self.column = torch.empty(0)  # where this step writes
        self.visible = self.capacity  # how many columns attention reads

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if self.prefill is None:
            pairs = zip(self.buffers[layer_idx], (keys, values))
            return tuple(buffer.index_copy_(2, self.column, new)[:, :, : self.visible] for buffer, new in pairs)
        if layer_idx not in self.buffers:
            shapes = [(self.rows, new.shape[1], self.capacity, new.shape[3]) for new in (keys, values)]
            self.buffers[layer_idx] = [keys.new_zeros(shape) for shape in shapes]
        # Copy the columns before each prompt's end. Those from before its start are masked later.
        sources = (self.prefill.ends[:, None] + torch.arange(1 - self.prompt_width, 1, device=keys.device)).clamp(min=0)
        for buffer, new in zip(self.buffers[layer_idx], (keys, values)):
            by_position = new.transpose(1, 2).flatten(0, 1)
            buffer[self.prefill.sequences, :, : self.prompt_width] = by_position[sources].transpose(1, 2)
        return keys, values

    def keep(self, rows: Tensor) -> None:
        for layer, buffers in self.buffers.items():
            self.buffers[layer] = [buffer[rows] for buffer in buffers]


def _draw(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One token a row, its log-prob, and the entropy that it was drawn from."""
    logprobs = logits.log_softmax(1)  # [rows, vocabulary]
    probs = logprobs.exp()
    cdf = probs.cumsum(1)
    tokens = torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:], right=True).clamp(max=logits.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0], -(probs * logprobs.clamp(min=-1e4)).sum(1)


def _decode_step(trunk: Any, tokens: Tensor, starts: Tensor, cache: _Cache, cache_argument: str) -> Tensor:
    """Feed one token a row. `starts` is the column at which each row's prompt begins."""
    columns = torch.arange(cache.visible, device=tokens.device)
    allowed = (columns >= starts[:, None]) & (columns <= cache.column)
    mask = common.additive_mask(allowed[:, None], trunk.get_input_embeddings().weight.dtype)
    inputs = {"input_ids": tokens[:, None], "position_ids": (cache.column - starts)[:, None], cache_argument: cache}
    return trunk(**inputs, attention_mask=mask, use_cache=True)[0][:, 0]


@functools.cache
def _compiled_step() -> Any:
    # Not mode="reduce-overhead": each group's cache is at a new address, and would record CUDA graphs of its own.
    return torch.compile(_decode_step, fullgraph=True)


def _with_own_cache(
    policy: common.Policy,
    prompts: Sequence[np.ndarray],
    uniforms: Tensor,
    temperature: float,
    stops: Tensor,
    prefill_tokens: int,
    compile: bool,
) -> list[Tensor]:
    (count, new_tokens), device, trunk = uniforms.shape, uniforms.device, policy.lm.base_model
    cache_argument = "cache" if "cache" in inspect.signature(trunk.forward).parameters else "past_key_values"
    lengths = np.array([len(prompt) for prompt in prompts])
    width = int(lengths.max()) + (-int(lengths.max()) % 32 if compile else 0)  # fewer shapes to compile
    cache = _Cache(count, width, new_tokens)

    # Prefill packed, as in training: no padding, and repeats of a prompt are computed once.
    repeats = [list(same) for _, same in itertools.groupby(prompts, key=lambda prompt: prompt.tobytes())]
    examples = [common.Example(same[0], (same[0][:0],) * len(same)) for same in repeats]
    head = policy.lm.get_output_embeddings().weight
    hidden = head.new_empty(count, head.shape[1])
    for batch in common.micro_batches(examples, prefill_tokens, True, device, split=False):
        cache.prefill = batch
        states = common.hidden_states(policy.lm, batch, use_cache=True, **{cache_argument: cache})
        hidden[batch.sequences] = states[batch.ends]
    cache.prefill = None

    step = _compiled_step() if compile else _decode_step
    outputs = [uniforms.new_zeros(count, new_tokens, dtype=dtype) for dtype in (torch.long, torch.float, torch.float)]
    rows, starts = torch.arange(count, device=device), common.to_device(width - lengths, device)
    done = torch.zeros(count, dtype=torch.bool, device=device)
    check_every = 1 if device.type == "cpu" else 8  # on a GPU, each check empties the queue of launches
    for t in range(new_tokens):
        drawn = _draw(policy.logits(hidden, temperature), uniforms[rows, t])
        for output, column in zip(outputs, drawn):
            output[rows, t] = column
        tokens = drawn[0]
        done |= torch.isin(tokens, stops)
        finished = int(done.sum()) if (t + 1) % check_every == 0 else 0  # the stop check: a host read
        if finished == len(rows) or t == new_tokens - 1:
            break
        if 4 * finished >= len(rows) and not compile:  # dropping rows copies the cache, so wait for a quarter
            live = done.argsort(stable=True)[: len(rows) - finished]
            rows, starts, tokens, done = rows[live], starts[live], tokens[live], done[live]
            cache.keep(live)
        cache.column = torch.full((1,), width + t, device=device)
        cache.visible = cache.capacity if compile else width + t + 1
        hidden = step(trunk, tokens, starts, cache, cache_argument)
    return outputs


def _with_generate(
    lm: Any, prompts: Sequence[np.ndarray], uniforms: Tensor, temperature: float, stop_ids: Sequence[int]
) -> list[Tensor]:
    """For other kinds of cache: `generate` runs the model, and is handed our token as the only choice."""
    drawn: list[tuple[Tensor, ...]] = []

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        drawn.append(_draw(logits.float() / temperature, uniforms[:, len(drawn)]))
        return torch.full_like(logits, -torch.inf).scatter_(1, drawn[-1][0][:, None], 0)

    width, new_tokens = max(map(len, prompts)), uniforms.shape[1]
    padded = np.stack([np.pad(p.astype(np.int64), (width - len(p), 0), constant_values=-1) for p in prompts])
    ids = common.to_device(padded, uniforms.device)
    own_settings = lm.generation_config
    lm.generation_config = transformers.GenerationConfig(
        max_new_tokens=new_tokens, eos_token_id=list(stop_ids) or None, pad_token_id=0, do_sample=False, use_cache=True
    )
    try:
        processors = transformers.LogitsProcessorList([choose])
        lm.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), logits_processor=processors, synced_gpus=False)
    finally:
        lm.generation_config = own_settings
    return [nn.functional.pad(torch.stack(columns, 1), (0, new_tokens - len(drawn))) for columns in zip(*drawn)]


@contextlib.contextmanager
def _whole(model: nn.Module) -> Iterator[None]:
    """Gather the weights once and set FSDP's hooks aside, so that each rank can stop when its own rows are done."""
    sharded: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    hooks = [(module._forward_pre_hooks, module._forward_hooks) for module in sharded]
    # Blocks that were compiled or checkpointed for training run as their class wrote them.
    forwards = {module: vars(module).pop("forward") for module in model.modules() if "forward" in vars(module)}
    try:
        for module in sharded:
            module.unshard()
            module._forward_pre_hooks, module._forward_hooks = {}, {}
        yield
    finally:
        for module, own_hooks in zip(sharded, hooks):
            module._forward_pre_hooks, module._forward_hooks = own_hooks
            module.reshard()
        for module, forward in forwards.items():
            vars(module)["forward"] = forward


def _bytes_per_token(lm: Any) -> int:
    config = lm.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    numbers = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * head_size
    return numbers * lm.get_input_embeddings().weight.element_size()


@torch.no_grad()
def sample(
    policy: common.Policy,
    prompts: Sequence[np.ndarray],
    uniforms: Tensor,
    temperature: float,
    stop_ids: Sequence[int],
    cache_gib: float,
    prefill_tokens: int,
    compile: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, their log-probs and the entropy at each, all shaped as `uniforms`: [prompts, new_tokens].

    What follows a row's first stop id is arbitrary. Every rank must call this, if only with no prompts.
    Prompts go in groups whose cache fits in `cache_gib`.
    """
    device = uniforms.device
    stops = common.to_device(np.array(stop_ids, np.int64), device)
    tokens, logprobs, entropy = (torch.zeros_like(uniforms, dtype=d) for d in (torch.long, torch.float, torch.float))
    with _whole(policy):
        per_token = _bytes_per_token(policy.lm)
        for_logits = 20 * len(policy.lm.get_input_embeddings().weight)  # `_draw` holds five fp32 rows
        sizes = [(len(prompt) + uniforms.shape[1]) * per_token + for_logits for prompt in prompts]
        budget = int(cache_gib * 2**30) if policy.own_cache or policy.left_padding else 0
        for group in common.padded_groups(sizes, budget):
            rows, these = common.to_device(np.array(group), device), [prompts[i] for i in group]
            if policy.own_cache:
                outputs = _with_own_cache(policy, these, uniforms[rows], temperature, stops, prefill_tokens, compile)
            else:
                outputs = _with_generate(policy.lm, these, uniforms[rows], temperature, stop_ids)
            tokens[rows], logprobs[rows], entropy[rows] = outputs
    return tokens, logprobs, entropy


def until_stop(tokens: np.ndarray, stop_ids: Sequence[int]) -> np.ndarray:
    """A sampled row as far as its first stop id, which it keeps."""
    stops = np.flatnonzero(np.isin(tokens, stop_ids))
    return tokens[: stops[0] + 1] if len(stops) else tokens


def decode(tokenizer: Any, example: common.Example, stop_ids: Sequence[int], continuation: int = 0) -> str:
    """A response's text, without special tokens, or ids that a padded head has and the tokenizer lacks."""
    size, options = len(tokenizer), {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    ids = [token for token in example.continuations[continuation].tolist() if token < size and token not in stop_ids]
    # Some tokenizers drop a text's first space, so decode it after the prompt's end.
    context = example.prompt[-4:].tolist()
    before, whole = tokenizer.decode(context, **options), tokenizer.decode(context + ids, **options)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(ids, **options)


def prompt_room(max_length: int, max_new_tokens: int) -> int:
    """How long a prompt may be."""
    if max_new_tokens >= max_length:
        raise UserError(f"--max-new-tokens {max_new_tokens} leaves no room for a prompt in {max_length} tokens")
    say(f"prompts may have {max_length - max_new_tokens} tokens: {max_length} in all, less {max_new_tokens} new ones")
    return max_length - max_new_tokens
