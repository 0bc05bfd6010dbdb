"""What the algorithms share: packing, log-probs, value heads and KL.

Every algorithm scores continuations of a prompt. `micro_batches` lays each prompt out once with its
continuations after it, all the examples in one row. A continuation attends only to its prompt and to itself:

    tokens     How are you | fine . | bad . ‖ Hi | hello .
    positions  0   1   2   | 3    4 | 3   4 ‖ 0  | 1     2

`Policy` and `Scorer` take such a batch and return one row of numbers per continuation.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fastpath import attention, dealing, masked, positions
from fastpath.dealing import padded_groups
from fastpath.head import Distribution, Head
from fastpath.paths import WithPaths
from fastpath.segments import Segments
from fastpath.transfer import indices_to_device
from fastpath.transfer import to_device as to_device

_PER_TOKEN = ("input_ids", "position_ids", "prompt_starts", "part_starts")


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
    packed: bool  # into one row. If not, each row is a sequence padded on the right, which suits any causal model.
    input_ids: Tensor  # [rows, width]
    position_ids: Tensor  # [rows, width]
    prompt_starts: Tensor  # [rows, width] where a token's prompt starts, which tells examples apart
    part_starts: Tensor  # [rows, width] where its own prompt or continuation starts
    labels: Tensor  # [targets] the scored tokens
    sources: Tensor  # [targets] the position that predicts each, in the flattened rows
    slots: Tensor  # [2, targets] each one's row and column in the mask
    ends: Tensor  # [sequences] each one's last position, in the flattened rows
    lengths: Sequence[Sequence[int]] = ()  # on the host: of each example's prompt, then of its continuations

    @functools.cached_property
    def segments(self) -> Segments:
        """Which keys each token of a packed row attends to."""
        return Segments(self.lengths, self.input_ids.device)

    def unpack(self, per_target: Tensor) -> Tensor:
        """[targets] to [sequences, length], 0 at unscored tokens."""
        return per_target.new_zeros(self.mask.shape).index_put(tuple(self.slots), per_target)


class _WithItsHead:
    """A causal LM that poses as its own trunk, so that `hidden_states` gives its logits."""

    def __init__(self, lm: Any) -> None:
        self._lm = lm

    def base_model(self, **inputs: Any) -> tuple[Tensor]:
        return (self._lm(**inputs).logits,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lm, name)


class Policy(WithPaths):
    """A causal LM that returns log-probs, and values if it has a value head. This is the FSDP root."""

    def __init__(self, lm: Any, value_head: bool = False) -> None:
        super().__init__(lm)
        self.compile_head = False
        self.value_head = None
        if value_head:
            self.value_head = nn.Linear(lm.get_output_embeddings().weight.shape[1], 1, bias=False)
            nn.init.zeros_(self.value_head.weight)

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """[positions, vocabulary] in fp32. Under FSDP the head is whole only inside `forward` and the sampler."""
        return Head.of(self.lm, temperature).logits(hidden)

    def forward(self, batch: Batch, temperature: float = 1.0, whole: bool = False) -> tuple[Any, ...]:
        """Log-probs of the scored tokens and values of the states before them: [sequences, length], 0 elsewhere.

        With `whole`, a third result is the `Distribution` over the vocabulary there, for `entropy` and `kl_full`.
        """
        if self.direct_head or self.value_head is not None:
            hidden = hidden_states(self.lm, batch).index_select(0, batch.sources)  # [targets, hidden]
        if self.direct_head:
            head = Head.of(self.lm, temperature)
            logprobs = head.logprobs(hidden, batch.labels, self.compile_head)
            head = head.copy() if whole and isinstance(self, FSDPModule) else head
            distribution = Distribution(hidden, head, batch.unpack)
        else:
            logits = hidden_states(_WithItsHead(self.lm), batch)[batch.sources]
            distribution = Distribution(logits.float() / temperature, None, batch.unpack)
            logprobs = -F.cross_entropy(distribution.hidden, batch.labels, reduction="none")
        values = None if self.value_head is None else batch.unpack(_apply_value_head(self.value_head, hidden))
        results = (batch.unpack(logprobs), values)
        return (*results, distribution) if whole else results


class Scorer(WithPaths):
    """A causal trunk under a scalar head: a reward model, or PPO's separate critic. This is the FSDP root."""

    def __init__(self, lm: Any, offset: float = 0.0) -> None:
        super().__init__(lm)  # a transformers sequence classifier
        self.offset = offset

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Scores at each last token, [sequences], and values before each scored token, [sequences, length]."""
        outputs = _apply_value_head(self.lm.score, hidden_states(self.lm, batch)) + self.offset
        return outputs[batch.ends], batch.unpack(outputs[batch.sources])


def _apply_value_head(head: Any, hidden: Tensor) -> Tensor:
    return F.linear(hidden.float(), head.weight.float())[:, 0]


def hidden_states(lm: Any, batch: Batch, **kwargs: Any) -> Tensor:
    """Run a transformers model's trunk. Returns [rows * width, hidden]."""
    if not batch.packed:
        with positions.each_row_alone(lm, [sum(lengths) for lengths in batch.lengths]):
            trunk = getattr(lm, "model", lm) if lm.base_model is lm else lm.base_model  # Llama 4 misnames its own
            return trunk(input_ids=batch.input_ids, **{"use_cache": False} | kwargs)[0].flatten(0, 1)
    if batch.lengths and attention.takes_layouts(lm):
        return attention.trunk(lm, batch.input_ids, batch.position_ids, batch.segments, **kwargs)
    tokens = (batch.input_ids, batch.position_ids, batch.prompt_starts, batch.part_starts)
    return masked.trunk(lm, tokens, [sum(lengths) for lengths in batch.lengths], **kwargs)


def kl_k1(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Per-token estimate of KL(p || other) from tokens that p sampled: the log-ratio. It can be negative."""
    return logprobs - other_logprobs


def kl_k3(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """The same expectation as `kl_k1`, never negative, and with less variance while the two are close.

    It grows exponentially, so as in verl it is capped at 10 nats. A token past the cap gives no gradient.
    """
    log_ratio = (other_logprobs - logprobs).clamp(-20, 20)
    return (log_ratio.expm1() - log_ratio).clamp(max=10)


def kl_full(p: Distribution, other: Distribution) -> Tensor:
    """KL(p || other) at each scored token, summed over the vocabulary, with gradients: [sequences, length]."""
    return p.measure(lambda log_p, log_q: (log_p.exp() * (log_p - log_q)).sum(1), other)


def entropy(p: Distribution) -> Tensor:
    return p.measure(lambda log_p: -(log_p.exp() * log_p).sum(1))


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def masked_variance(values: Tensor, mask: Tensor) -> Tensor:
    return masked_mean((values - masked_mean(values, mask)).square(), mask)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    values = values - values.take(mask.argmax())  # so that equal values give exactly 0, and not magnified rounding
    return (values - masked_mean(values, mask)) * torch.rsqrt(masked_variance(values, mask) + 1e-8) * mask


def micro_batches(
    examples: Sequence[Example],
    max_tokens: int,
    packed: bool,
    device: torch.device,
    length: int | None = None,
    split: bool = True,
    cut_groups: bool = False,
) -> Iterator[Batch]:
    """This rank's share of a global batch, which every rank passes whole; with `split=False`, all of it.

    Every rank gets the same number of batches, the last perhaps empty, so all make the same collective calls.
    An example's continuations stay together, as a loss on pairs needs. With `cut_groups`, those that do not fit in
    `max_tokens` go to several batches, each with the prompt.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if split else (0, 1)
    if length is None:
        length = max((len(c) for e in examples for c in e.continuations), default=0)
    if cut_groups:
        examples = [piece for example in examples for piece in _cut(example, max_tokens, packed)]
    if packed:
        groups = dealing.even_groups([e.num_tokens for e in examples], max_tokens, ranks)
    else:
        areas = [len(e.continuations) * (len(e.prompt) + max(map(len, e.continuations))) for e in examples]
        groups = padded_groups(areas, min(max_tokens, math.ceil(len(areas) / ranks) * max(areas, default=0)))
        groups += [[]] * (-len(groups) % ranks)
    firsts = np.cumsum([0] + [len(e.continuations) for e in examples]).tolist()
    for group in groups[rank::ranks]:
        sequences = [s for i in group for s in range(firsts[i], firsts[i + 1])]
        yield pack([examples[i] for i in group], sequences, length, packed, device)


def _cut(example: Example, max_tokens: int, packed: bool) -> list[Example]:
    """The same continuations in the same order, as examples that each fit `max_tokens` or hold only one."""
    prompt, sizes = len(example.prompt), [len(c) for c in example.continuations]
    if packed:
        pieces = dealing.in_order(sizes, max_tokens - prompt)
    else:
        pieces = dealing.in_order([prompt + max(sizes) for _ in sizes], max_tokens)
    return [Example(example.prompt, example.continuations[p], example.targets and example.targets[p]) for p in pieces]


def pack(
    examples: Sequence[Example], sequences: Sequence[int], length: int, packed: bool, device: torch.device
) -> Batch:
    """Lay examples out for one forward pass. `sequences` numbers their continuations; `length` is the mask's."""
    if not packed:
        examples = [alone for example in examples for alone in _cut(example, 0, packed)]
    lengths = [[len(e.prompt), *map(len, e.continuations)] for e in examples] or [[1]]  # no examples: one pad token
    sizes = [sum(each) for each in lengths]
    rows, width = (1, sum(sizes)) if packed else (len(sizes), max(sizes))

    input_ids, position_ids, prompt_starts, part_starts = grid = np.zeros((4, rows * width), np.int64)
    grid[2:] = -1  # padding is an example of its own
    mask = np.zeros((len(sequences), length), np.float32)
    labels, sources = np.zeros((2, len(sequences), length), np.int64)
    ends: list[int] = []
    at = 0  # in the flattened rows
    for i, example in enumerate(examples):
        at = at if packed else i * width
        prompt_end = at + len(example.prompt) - 1
        prompt_starts[at : at + sizes[i]] = at
        for p, part in enumerate((example.prompt, *example.continuations)):
            n, first_position = len(part), len(example.prompt) if p else 0
            input_ids[at : at + n] = part
            position_ids[at : at + n] = np.arange(first_position, first_position + n)
            part_starts[at : at + n] = at
            if p:
                path = np.arange(at - 1, at + n)  # the prompt's last token, then the continuation's
                path[0] = prompt_end
                mask[len(ends), :n] = 1 if example.targets is None else example.targets[p - 1]
                labels[len(ends), :n] = part
                sources[len(ends), :n] = path[:-1]
                ends.append(path[-1])
            at += n

    scored = mask > 0
    indices: dict[str, Any] = dict(zip(_PER_TOKEN, grid.reshape(4, rows, width)))
    indices |= dict(sequences=sequences, labels=labels[scored], sources=sources[scored], slots=scored.nonzero())
    tensors = indices_to_device(indices | {"ends": ends}, device)
    return Batch(mask=to_device(mask, device), packed=packed, lengths=lengths, **tensors)
