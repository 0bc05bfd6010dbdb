"""What the algorithms share: packing, log-probs, value heads and KL.

Every algorithm scores continuations of a prompt. `micro_batches` lays each prompt out once with its
continuations after it, several examples to a row, and the mask lets a continuation see only its prompt and itself:

    tokens     How are you | fine . | bad . ‖ Hi | hello .
    positions  0   1   2   | 3    4 | 3   4 ‖ 0  | 1     2

`Policy` and `Scorer` take such a batch and return one row of numbers per continuation.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

_HEAD_CHUNK = 2**26  # logits alive at once: 256 MiB, whatever the vocabulary
_ATTENTION_PARITY = 3000  # about the row width at which a small model's attention costs as much as all the rest


@dataclass(frozen=True)
class Example:
    """A prompt and its continuations, as token ids: one in SFT and PPO, two in a pair, a group in GRPO."""

    prompt: np.ndarray  # at least one token
    continuations: tuple[np.ndarray, ...] = ()
    targets: tuple[np.ndarray, ...] | None = None  # per continuation, which tokens are scored; None is all

    @property
    def num_tokens(self) -> int:
        return len(self.prompt) + sum(map(len, self.continuations))

    @property
    def num_targets(self) -> int:
        return sum(map(len, self.continuations)) if self.targets is None else sum(int(t.sum()) for t in self.targets)


@dataclass(frozen=True)
class Batch:
    """One forward pass. A sequence is one continuation with its prompt. No mask or index comes from a token's id."""

    sequences: Tensor  # [sequences] which ones these are, counting through the continuations of all the examples
    mask: Tensor  # [sequences, length] 1 at the scored tokens of each continuation, else 0
    packed: bool  # if not, each row is one sequence padded on the right, which is safe for any causal model
    input_ids: Tensor  # [rows, width]
    position_ids: Tensor  # [rows, width]
    prompt_starts: Tensor  # [rows, width] where a token's prompt starts, which tells examples apart
    part_starts: Tensor  # [rows, width] where its own prompt or continuation starts
    labels: Tensor  # [targets] the scored tokens
    sources: Tensor  # [targets] the position that predicts each, in the flattened rows
    slots: Tensor  # [2, targets] each one's row and column in the mask
    ends: Tensor  # [sequences] each one's last position, in the flattened rows

    def unpack(self, per_target: Tensor) -> Tensor:
        """[targets] to [sequences, length], 0 at unscored tokens."""
        return per_target.new_zeros(self.mask.shape).index_put(tuple(self.slots), per_target)


class Policy(nn.Module):
    """A causal LM that returns log-probs, and values if it has a value head. This is the FSDP root."""

    def __init__(self, lm: Any, value_head: bool = False) -> None:
        super().__init__()
        self.lm = lm
        self.value_head = None
        if value_head:
            self.value_head = nn.Linear(lm.get_output_embeddings().weight.shape[1], 1, bias=False)
            nn.init.zeros_(self.value_head.weight)
        config = lm.config.get_text_config()
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        # Each short cut is switched on at start-up, where it matches the model's own forward (plumbing/probe.py).
        self.packed = self.direct_head = self.own_cache = self.left_padding = False

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """[positions, vocabulary] in fp32. Under FSDP the head is whole only inside `forward` and the sampler."""
        head = self.lm.get_output_embeddings()
        return _logits(hidden.to(head.weight.dtype), head.weight, head.bias, self._scale / temperature, self._cap)

    def forward(self, batch: Batch, temperature: float = 1.0) -> tuple[Tensor, Tensor | None]:
        """Log-probs of the scored tokens and values of the states before them: [sequences, length], 0 elsewhere."""
        if self.direct_head or self.value_head is not None:
            hidden = hidden_states(self.lm, batch).index_select(0, batch.sources)  # [targets, hidden]
        if self.direct_head:
            head, scale = self.lm.get_output_embeddings(), self._scale / temperature
            hidden = hidden.to(head.weight.dtype)  # some trunks end in fp32 whatever their weights
            logprobs = _HeadLogprobs.apply(hidden, head.weight, head.bias, batch.labels, scale, self._cap)
        else:
            logits = self.lm(input_ids=batch.input_ids, use_cache=False).logits.flatten(0, 1)[batch.sources]
            logprobs = -F.cross_entropy(logits.float() / temperature, batch.labels, reduction="none")
        values = None if self.value_head is None else batch.unpack(_apply_value_head(self.value_head, hidden))
        return batch.unpack(logprobs), values


class Scorer(nn.Module):
    """A causal trunk under a scalar head: a reward model, or PPO's separate critic. This is the FSDP root."""

    def __init__(self, lm: Any, offset: float = 0.0) -> None:
        super().__init__()
        self.lm = lm  # a transformers sequence classifier
        self.offset = offset
        self.packed = False

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Scores at each last token, [sequences], and values before each scored token, [sequences, length]."""
        outputs = _apply_value_head(self.lm.score, hidden_states(self.lm, batch)) + self.offset
        return outputs[batch.ends], batch.unpack(outputs[batch.sources])


def _apply_value_head(head: Any, hidden: Tensor) -> Tensor:
    return F.linear(hidden.float(), head.weight.float())[:, 0]


def hidden_states(lm: Any, batch: Batch, **kwargs: Any) -> Tensor:
    """Run a transformers model's trunk. Returns [rows * width, hidden]."""
    if batch.packed:
        prompt, part = batch.prompt_starts, batch.part_starts
        in_my_prompt, in_my_part = prompt[:, :, None] == part[:, None, :], part[:, :, None] == part[:, None, :]
        mask = additive_mask((in_my_prompt | in_my_part).tril(), lm.get_input_embeddings().weight.dtype)
        kwargs |= {"attention_mask": mask, "position_ids": batch.position_ids}
    return lm.base_model(input_ids=batch.input_ids, **{"use_cache": False} | kwargs)[0].flatten(0, 1)


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, queries, keys] booleans as the 4D mask that transformers uses as given."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)[:, None]


def kl_k1(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Per-token estimate of KL(p || other) from tokens that p sampled: the log-ratio. It can be negative."""
    return logprobs - other_logprobs


def kl_k3(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """The same expectation as `kl_k1`, never negative, and with less variance while the two are close."""
    log_ratio = other_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def masked_variance(values: Tensor, mask: Tensor) -> Tensor:
    return masked_mean((values - masked_mean(values, mask)).square(), mask)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    return (values - masked_mean(values, mask)) * torch.rsqrt(masked_variance(values, mask) + 1e-8) * mask


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without waiting for the device's queue."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


# The rest is for speed and memory: which examples go where, and the LM head in chunks. A first reading can stop here.


def micro_batches(
    examples: Sequence[Example],
    max_tokens: int,
    packed: bool,
    device: torch.device,
    length: int | None = None,
    split: bool = True,
) -> Iterator[Batch]:
    """This rank's share of a global batch, which every rank passes whole; with `split=False`, all of it.

    Every rank gets the same number of batches, the last perhaps empty, so all make the same collective calls.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if split else (0, 1)
    if length is None:
        length = max((len(c) for e in examples for c in e.continuations), default=0)
    if packed:
        groups = _even_groups([e.num_tokens for e in examples], max_tokens, ranks)
    else:
        areas = [len(e.continuations) * (len(e.prompt) + max(map(len, e.continuations))) for e in examples]
        groups = padded_groups(areas, min(max_tokens, math.ceil(len(areas) / ranks) * max(areas, default=0)))
        groups += [[]] * (-len(groups) % ranks)
    firsts = np.cumsum([0] + [len(e.continuations) for e in examples])
    for group in groups[rank::ranks]:
        sequences = [s for i in group for s in range(firsts[i], firsts[i + 1])]
        yield pack([examples[i] for i in group], sequences, length, packed, device)


def pack(
    examples: Sequence[Example], sequences: Sequence[int], length: int, packed: bool, device: torch.device
) -> Batch:
    """Lay examples out for one forward pass. `sequences` numbers their continuations; `length` is the mask's."""
    if not packed:
        examples = [
            Example(e.prompt, (continuation,), e.targets and (e.targets[c],))
            for e in examples
            for c, continuation in enumerate(e.continuations)
        ]
    sizes = [e.num_tokens for e in examples]
    rows = _cheapest_rows(sizes) if packed and examples else [[i] for i in range(len(examples))]
    width = max((sum(sizes[i] for i in row) for row in rows), default=1)
    starts = {}  # of each example, in the flattened rows
    for number, row in enumerate(rows):
        at = number * width
        for i in row:
            starts[i] = at
            at += sizes[i]

    input_ids, position_ids, prompt_starts, part_starts = np.zeros((4, max(len(rows), 1) * width), np.int64)
    prompt_starts[:] = part_starts[:] = -1  # padding is an example of its own
    mask = np.zeros((len(sequences), length), np.float32)
    labels, sources = np.zeros((2, len(sequences), length), np.int64)
    ends: list[int] = []
    for i, example in enumerate(examples):
        at, prompt_end = starts[i], starts[i] + len(example.prompt) - 1
        prompt_starts[at : at + sizes[i]] = at
        for p, part in enumerate((example.prompt, *example.continuations)):
            n = len(part)
            input_ids[at : at + n] = part
            position_ids[at : at + n] = np.arange(n) + (len(example.prompt) if p else 0)
            part_starts[at : at + n] = at
            if p:
                path = np.concatenate([[prompt_end], np.arange(at, at + n)])
                mask[len(ends), :n] = 1 if example.targets is None else example.targets[p - 1]
                labels[len(ends), :n], sources[len(ends), :n] = part, path[:-1]
                ends.append(path[-1])
            at += n

    slots = mask.nonzero()
    indices = {
        "sequences": sequences,
        "input_ids": input_ids.reshape(-1, width),
        "position_ids": position_ids.reshape(-1, width),
        "prompt_starts": prompt_starts.reshape(-1, width),
        "part_starts": part_starts.reshape(-1, width),
        "labels": labels[slots],
        "sources": sources[slots],
        "slots": slots,
        "ends": ends,
    }
    tensors = {name: to_device(np.asarray(array, np.int64), device) for name, array in indices.items()}
    return Batch(mask=to_device(mask, device), packed=packed, **tensors)


def padded_groups(widths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Group items of like width, so that a group padded to its widest holds at most `max_tokens`, or one item."""
    groups: list[list[int]] = []
    for item in sorted(range(len(widths)), key=lambda i: -widths[i]):
        if not groups or (len(groups[-1]) + 1) * widths[groups[-1][0]] > max_tokens:
            groups.append([])
        groups[-1].append(item)
    return groups


def _even_groups(sizes: Sequence[int], max_tokens: int, ranks: int) -> list[list[int]]:
    """The fewest groups per rank that fit, all with about as many tokens, so that no rank waits for another."""
    sizes = [min(size, max_tokens) for size in sizes]  # a longer example fills a group alone
    count = ranks * math.ceil(sum(sizes) / (ranks * max_tokens))
    while True:
        groups = _balance(sizes, count)
        if all(sum(sizes[i] for i in group) <= max_tokens for group in groups):
            return groups
        count += ranks


def _cheapest_rows(sizes: Sequence[int]) -> list[list[int]]:
    """Few wide rows waste attention, which costs width squared. Many narrow ones waste padding."""

    def cost(rows: list[list[int]]) -> float:
        width = max(sum(sizes[i] for i in row) for row in rows)
        return len(rows) * width * (1 + width / _ATTENTION_PARITY)

    most = min(len(sizes), math.ceil(sum(sizes) / max(sizes)))
    return min((_balance(sizes, count) for count in range(max(1, most - 3), most + 1)), key=cost)


def _balance(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Deal items into `count` bins of nearly equal total: the largest first, each to the emptiest bin."""
    bins: list[list[int]] = [[] for _ in range(count)]
    totals = [(0, b) for b in range(count)]
    for item in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        total, b = totals[0]
        bins[b].append(item)
        heapq.heapreplace(totals, (total + sizes[item], b))
    return bins


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, cap: float | None) -> Tensor:
    logits = F.linear(hidden, weight, bias).float()
    if cap:
        logits = logits.div_(cap).tanh_() * cap
    return logits if scale == 1 else logits.mul_(scale)


class _HeadLogprobs(torch.autograd.Function):
    """log_softmax(logits)[labels], a chunk of positions at a time, with one buffer for logits and their gradient.

    The last chunk, often the only one, is kept for the backward pass. Earlier ones are computed again.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, scale: float, cap: Any) -> Tensor:
        size = max(1, _HEAD_CHUNK // len(weight))
        ctx.chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
        ctx.scale, ctx.cap, ctx.kept = scale, cap, None
        ctx.save_for_backward(hidden, weight, bias, labels)
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk in ctx.chunks:
            ctx.kept = None  # free the chunk before
            ctx.kept = _HeadLogprobs._softmax(hidden[chunk], weight, bias, labels[chunk], scale, cap)
            logprobs[chunk] = ctx.kept[0]
        return logprobs

    @staticmethod
    def _softmax(hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, scale: float, cap: Any) -> tuple[Any, ...]:
        logits = _logits(hidden, weight, bias, scale, cap)  # [chunk, vocabulary]
        slope = 1 - (logits / (cap * scale)).square_() if cap else None  # of the tanh
        picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, labels[:, None])
        total = logits.exp_().sum(1, keepdim=True)
        return (picked - total.log())[:, 0], logits, total, slope

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for chunk in reversed(ctx.chunks):
            inputs = (hidden[chunk], weight, bias, labels[chunk], ctx.scale, ctx.cap)
            _, exps, total, slope = ctx.kept or _HeadLogprobs._softmax(*inputs)
            # d logprob / d logits = one_hot(label) - softmax
            upstream = grad[chunk, None] * ctx.scale
            grad_logits = exps.mul_(-upstream / total).scatter_add_(1, labels[chunk, None], upstream)
            grad_logits = (grad_logits if slope is None else grad_logits.mul_(slope)).to(weight.dtype)
            grad_hidden[chunk] = grad_logits @ weight
            if grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, hidden[chunk])
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            ctx.kept = exps = grad_logits = slope = None
        return grad_hidden, grad_weight, grad_bias, None, None, None
