"""Sample with our own cache. A step reads nothing on the host and keeps its addresses, so a graph can replay it."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastpath import dealing
from fastpath.cache import Cache
from fastpath.head import Head, compiled
from fastpath.paths import Paths
from fastpath.transfer import indices_to_device, to_device

_BLOCK = 128
_FEW_ROWS = 64
_NEVER = -1e30  # a logit whose probability is 0, and whose product with that is still 0


def draw(logits: Tensor, uniforms: Tensor) -> Tensor:
    """A token a row by inverse CDF, its log-prob, and the entropy that it was drawn from: [3, rows] in fp32.

    It finds a block of tokens, then one in that block. So no running sum is as long as the vocabulary, and
    compiled, nothing of that length is written.
    """
    rows, vocabulary = logits.shape
    shifted = (logits - logits.amax(1, keepdim=True)).clamp_(min=_NEVER)
    if vocabulary % _BLOCK:
        shifted = F.pad(shifted, (0, -vocabulary % _BLOCK), value=_NEVER)
    shifted = shifted.view(rows, -1, _BLOCK)
    weights = shifted.exp()
    cdf = weights.sum(2).cumsum(1)  # [rows, blocks], not normalised
    total = cdf[:, -1:]
    block, rest = _search(cdf, uniforms[:, None] * total)
    inside = shifted.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0]  # [rows, block]
    offset, _ = _search(inside.exp().cumsum(1), rest)
    tokens = (block * _BLOCK + offset).clamp(max=vocabulary - 1)
    logprobs = inside.gather(1, offset) - total.log()
    entropy = total.log() - weights.mul_(shifted).sum(2).sum(1, keepdim=True) / total
    return torch.stack([tokens.float(), logprobs, entropy])[:, :, 0]  # fp32 holds any token id exactly


def _search(cdf: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The first place where `cdf` passes `target`, and what is left of the target there. Both are [rows, 1]."""
    target = target.minimum(cdf[:, -1:] * (1 - 2**-23))  # rounding must not carry it past the last possible token
    place = (cdf <= target).sum(1, keepdim=True).clamp(max=cdf.shape[1] - 1)
    return place, (target - F.pad(cdf, (1, 0)).gather(1, place)).clamp(min=0)


def most_likely(logits: Tensor, uniforms: Tensor) -> Tensor:
    """As `draw`, but greedy: the first of the likeliest tokens."""
    logprobs, tokens = logits.log_softmax(1), logits.argmax(1)
    return torch.stack([tokens.float(), logprobs.amax(1), torch.special.entr(logprobs.exp()).sum(1)])


def _draw_from(head: Head, hidden: Tensor, uniforms: Tensor, greedy: bool) -> Tensor:
    return (most_likely if greedy else draw)(head.logits(hidden), uniforms)


@dataclass(frozen=True)
class _Rows:
    """Those that are still in the batch. Each field is [rows], and changes in place."""

    numbers: Tensor  # among the prompts
    limits: Tensor
    positions: Tensor  # of the token that was drawn last
    tokens: Tensor
    running: Tensor

    def take(self, index: Tensor) -> "_Rows":
        return _Rows(*(field[index] for field in vars(self).values()))


class CpuProducts(TorchFunctionMode):
    """On a CPU the default linear layer is slow for a decode step's few rows. These ways measured faster on AMD's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ours = func is F.linear and args[0].dtype == torch.float32 and args[0].numel()
        return (_cpu_linear if is_ours else func)(*args, **kwargs or {})


def _cpu_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return F.linear(inputs.to_mkldnn(), weight, bias).to_dense()
    rows, parts = inputs.reshape(-1, inputs.shape[-1]), math.gcd(len(weight), torch.get_num_threads())
    if parts == 1 or len(rows) > _FEW_ROWS:
        return F.linear(inputs, weight, bias)
    shares = torch.bmm(rows.expand(parts, -1, -1), weight.unflatten(0, (parts, -1)).mT)  # a share for each core
    outputs = shares.transpose(0, 1).reshape(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs + bias


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def steps_between_checks(device: torch.device) -> int:
    """Looking for finished rows is a host read, which empties a GPU's queue."""
    return 1 if device.type == "cpu" else 8


def sample(
    lm: Any,
    paths: Paths,
    prompts: Sequence[np.ndarray],
    limits: np.ndarray,
    uniforms: Tensor,
    temperature: float,
    stops: Tensor,
    prefill_tokens: int,
    compile: bool,
    has_ended: Callable[[np.ndarray, np.ndarray], bool] | None = None,
) -> Tensor:
    """Tokens, log-probs and entropies, [3, *uniforms.shape]. A row ends at a stop id, or after its limit of tokens.

    It also ends soon after `has_ended`, given its prompt and its tokens so far, is true.
    """
    device, lengths = uniforms.device, np.array([len(prompt) for prompt in prompts])
    head, draw_from = Head.of(lm, temperature or 1.0), compiled(_draw_from) if compile else _draw_from
    cache = Cache(lengths + limits, paths.sampler == "ragged", device)
    outputs = uniforms.new_zeros(3, *uniforms.shape)
    column = torch.zeros(1, dtype=torch.long, device=device)
    fields = dict(numbers=np.arange(len(prompts)), limits=limits, positions=lengths, tokens=np.zeros_like(lengths))
    rows = _Rows(**indices_to_device(fields, device), running=torch.ones(len(prompts), dtype=torch.bool, device=device))

    def choose(rows: _Rows, hidden: Tensor) -> None:
        drawn = draw_from(head, hidden, uniforms[rows.numbers, column], temperature == 0)
        outputs[:, rows.numbers, column] = drawn
        column.add_(1)
        rows.tokens.copy_(drawn[0])
        rows.running.logical_and_((rows.tokens[:, None] != stops).all(1) & (column < rows.limits))

    def step(rows: _Rows, longest: int) -> None:
        hidden = cache.step(lm, rows.tokens, rows.positions, rows.running, longest)
        rows.positions.add_(rows.running)  # a finished row stays within its room
        choose(rows, hidden)

    choose(rows, _prefill(lm, cache, prompts, prefill_tokens, head.weight))
    graph, recorded = None, None
    for count in range(1, int(limits.max())):
        if count % steps_between_checks(device) == 0:
            if has_ended:
                so_far = outputs[0, :, :count].int().cpu().numpy()  # a host read, as is the next
                going = [not has_ended(prompts[row], so_far[row]) for row in rows.numbers.tolist()]
                rows.running.logical_and_(to_device(np.array(going), device))
            running = np.flatnonzero(rows.running.tolist())  # a host read
            if not len(running):
                break
            # Finished rows leave at once. With graphs they wait until they are half, since each size is recorded anew.
            if len(running) <= (len(lengths) // 2 if paths.graph else len(lengths) - 1):
                kept = cache.keep(running)
                rows, lengths = rows.take(to_device(kept, device)), lengths[kept]
        if not paths.graph:
            step(rows, int(lengths.max()) + count)
        elif graph is not None and recorded is rows:
            graph.replay()
        else:
            longest = int(lengths.max() + limits.max())  # a graph freezes it
            graph, recorded = _run_and_record(functools.partial(step, rows, longest), graph), rows
    return outputs


def _prefill(lm: Any, cache: Cache, prompts: Sequence[np.ndarray], max_tokens: int, head_weight: Tensor) -> Tensor:
    """Packed as in training, and a repeated prompt is computed once. Returns each row's last hidden state."""
    repeats: dict[bytes, list[int]] = {}
    for row, prompt in enumerate(prompts):
        repeats.setdefault(prompt.astype(np.int64).tobytes(), []).append(row)
    members = list(repeats.values())
    hidden = head_weight.new_empty(len(prompts), head_weight.shape[1])
    for group in dealing.even_groups([len(prompts[same[0]]) for same in members], max_tokens, 1):
        rows, states = cache.prefill(lm, [prompts[members[i][0]] for i in group], [members[i] for i in group])
        hidden[rows] = states.to(hidden.dtype)
    return hidden


def cache_width(lm: Any, device: torch.device) -> int:
    """The numbers that a token leaves in the cache. A config does not say, for latent or repeated attention."""
    cache = Cache(np.array([1]), False, device)
    cache.prefill(lm, [np.array([0])], [[0]])
    return sum(keys.numel() + values.numel() for keys, values in cache.buffers)


@functools.cache
def _side_stream() -> Any:
    return torch.cuda.Stream()  # just one, since cuBLAS keeps a workspace for each


def _run_and_record(step: Callable[[], None], earlier: Any) -> Any:
    """Take the step, which compiles and allocates what a recording may not. Then record it, which runs nothing."""
    graph, stream, mode = torch.cuda.CUDAGraph(), _side_stream(), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
        step()
        # A host read, as in some mixtures of experts, then raises before it can leave CUDA in a broken capture.
        torch.cuda.set_sync_debug_mode("error")
        try:
            # torch.cuda.graph() would also empty the allocator's cache. NCCL's threads may go on polling.
            graph.capture_begin(pool=earlier and earlier.pool(), capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    torch.cuda.current_stream().wait_stream(stream)
    return graph
