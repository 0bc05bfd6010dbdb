"""What the algorithms share: packing, log-probs, value heads and KL.

Every algorithm scores continuations of a prompt. `micro_batches` lays each prompt out once with its
continuations after it, all the examples in one row. A continuation attends only to its prompt and to itself:

    tokens     How are you | fine . | bad . ‖ Hi | hello .
    positions  0   1   2   | 3    4 | 3   4 ‖ 0  | 1     2

`Policy` and `Scorer` take such a batch, and return a number for each of its targets: the tokens that are scored.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fastpath import bin_packing
from fastpath.gathering import gathered_once
from fastpath.head import Distribution, Head
from fastpath.paths import WithPaths
from fastpath.segments import Segments
from fastpath.transfer import indices_to_device
from fastpath.transfer import to_device as to_device
from fastpath.trunk import all_logits, hidden_states


@dataclass(frozen=True)
class Example:
    """A prompt and its continuations, as token ids: one in SFT and PPO, two in a pair, a group in GRPO."""

    prompt: np.ndarray  # at least one token
    continuations: tuple[np.ndarray, ...] = ()
    targets: tuple[np.ndarray, ...] | None = None  # per continuation, which tokens are scored; None is all
    follows: tuple[bool, ...] = ()  # per continuation, whether it counts as more of the sequence before it

    @property
    def num_tokens(self) -> int:
        return len(self.prompt) + sum(map(len, self.continuations))

    @property
    def num_targets(self) -> int:
        return sum(map(len, self.continuations)) if self.targets is None else sum(int(t.sum()) for t in self.targets)

    def cut(self, max_tokens: int, packed: bool = True) -> list["Example"]:
        """The same continuations in the same order, as examples that each fit `max_tokens` or hold only one."""
        prompt, sizes = len(self.prompt), [len(c) for c in self.continuations]
        sizes, room = (sizes, max_tokens - prompt) if packed else ([prompt + max(sizes)] * len(sizes), max_tokens)
        return [
            Example(self.prompt, self.continuations[piece], self.targets and self.targets[piece], self.follows[piece])
            for piece in bin_packing.in_order(sizes, room)
        ]


@dataclass(frozen=True)
class Batch:
    """One forward pass. A sequence is one continuation with its prompt. No index comes from a token's id."""

    examples: Tensor  # [examples] which of the global batch's these are
    tokens: Tensor  # [targets] which of the global batch's targets these are, counting through its examples
    temperature: float  # of every log-prob
    packed: bool  # into one row. If not, each row is a sequence padded on the right, which suits any causal model.
    input_ids: Tensor  # [rows, width]
    position_ids: Tensor  # [rows, width]
    labels: Tensor  # [targets] their ids
    sources: Tensor  # [targets] the position that predicts each, in the flattened rows
    sequences: Tensor  # [targets] which of this batch's sequences each is in
    ends: Tensor  # [sequences] each one's last position, in the flattened rows
    share: Sequence[int]  # `examples`, on the host
    lengths: Sequence[Sequence[int]]  # on the host: of each example's prompt, then of its continuations

    @functools.cached_property
    def segments(self) -> Segments:
        """Which keys each token of a packed row attends to."""
        return Segments(self.lengths, self.input_ids.device)

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """[targets] to [sequences]."""
        return sum_by(self.sequences, values, len(self.ends))


class Output(NamedTuple):
    logprobs: Tensor  # [targets]
    values: Tensor | None = None  # [targets] of the state before each, if there is a value head
    distribution: Distribution | None = None  # over the vocabulary at each, for `entropy` and `kl_full`


class Policy(WithPaths):
    """A causal LM that returns log-probs, and values if it has a value head. This is the FSDP root."""

    def __init__(self, lm: Any, value_head: bool = False) -> None:
        super().__init__(lm)
        self.compile_head = False
        self.value_head = None
        if value_head:
            self.value_head = nn.Linear(lm.get_output_embeddings().weight.shape[1], 1, bias=False)
            nn.init.zeros_(self.value_head.weight)

    def forward(self, batch: Batch, whole: bool = False) -> Output:
        """With `whole`, the output has a `distribution`."""
        self.require_layout(batch.packed)
        if self.direct_head or self.value_head is not None:
            hidden = hidden_states(self.lm, batch).index_select(0, batch.sources)  # [targets, hidden]
        if self.direct_head:
            head = Head.of(self.lm, batch.temperature)
            logprobs = head.logprobs(hidden, batch.labels, self.compile_head)
            distribution = Distribution(hidden, head.copy() if whole and isinstance(self, FSDPModule) else head)
        else:
            distribution = Distribution(all_logits(self.lm, batch)[batch.sources].float() / batch.temperature, None)
            logprobs = -F.cross_entropy(distribution.hidden, batch.labels, reduction="none")
        values = None if self.value_head is None else _apply_value_head(self.value_head, hidden)
        return Output(logprobs, values, distribution if whole else None)


class Scores(NamedTuple):
    scores: Tensor  # [sequences] at each one's last token
    values: Tensor  # [targets] of the state before each


class Scorer(WithPaths):
    """A causal trunk under a scalar head: a reward model, or PPO's separate critic. This is the FSDP root."""

    def __init__(self, lm: Any, offset: float = 0.0) -> None:
        super().__init__(lm)  # a transformers sequence classifier
        self.offset = offset

    def forward(self, batch: Batch) -> Scores:
        self.require_layout(batch.packed)
        outputs = _apply_value_head(self.lm.score, hidden_states(self.lm, batch)) + self.offset
        return Scores(outputs[batch.ends], outputs[batch.sources])


def _apply_value_head(head: Any, hidden: Tensor) -> Tensor:
    return F.linear(hidden.float(), head.weight.float())[:, 0]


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
    """KL(p || other) at each scored token, summed over the vocabulary, with gradients: [targets]."""
    return p.measure(lambda log_p, log_q: (log_p.exp() * (log_p - log_q)).sum(1), other)


def entropy(p: Distribution) -> Tensor:
    return p.measure(lambda log_p: -(log_p.exp() * log_p).sum(1))


def sum_by(index: Tensor, values: Tensor, count: int) -> Tensor:
    """[count] sums. A GPU adds in any order, which in fp64 does not show."""
    return values.new_zeros(count, dtype=torch.float64).index_add(0, index, values.double()).float()


def exact_ties(scores: Tensor) -> Tensor:
    """Each row less its first number, with exactly 0 for those that differ from that only by rounding."""
    first = scores.gather(1, scores.isnan().int().argmin(1, keepdim=True))
    return (scores - first) * ~scores.isclose(first, rtol=3e-7, atol=0)


def whiten(values: Tensor) -> Tensor:
    values = values - values[:1]  # so that equal values give exactly 0, and not magnified rounding
    return (values - values.mean()) * torch.rsqrt(values.var(correction=0) + 1e-8)


def micro_batches(
    models: Sequence[Any], examples: Sequence[Example | Sequence[Example]], temperature: float = 1.0
) -> Iterator[Batch]:
    """This rank's share of a global batch, which every rank passes whole, laid out to suit all of `models`.

    Every rank gets the same number of batches, some perhaps empty, so all make the same collective calls.
    An example's continuations stay together, as a loss on pairs needs. Examples in a list count as one.
    """
    models, ranks = [model for model in models if model is not None], dist.get_world_size()
    max_tokens, packed = models[0].micro_batch_tokens, all(model.packed for model in models)
    bundles = [[each] if isinstance(each, Example) else each for each in examples]
    if packed:
        shares = bin_packing.even_groups([sum(e.num_tokens for e in each) for each in bundles], max_tokens, ranks)
    else:
        widths = [[len(e.prompt) + len(c) for e in each for c in e.continuations] for each in bundles]
        areas = [len(each) * max(each) for each in widths]
        shares = bin_packing.padded_groups(
            areas, min(max_tokens, math.ceil(len(areas) / ranks) * max(areas, default=0))
        )
    shares += [[]] * (-len(shares) % ranks if shares else ranks)
    firsts = np.cumsum([0] + [sum(e.num_targets for e in each) for each in bundles])

    def batch_of(share: list[int]) -> Batch:
        tokens = np.concatenate([np.arange(0), *(np.arange(firsts[i], firsts[i + 1]) for i in share)])
        return pack([e for i in share for e in bundles[i]], packed, models[0].device, temperature, (share, tokens))

    return gathered_once(map(batch_of, shares[dist.get_rank() :: ranks]), models)


def pack(
    examples: Sequence[Example], packed: bool, device: torch.device, temperature: float = 1.0, numbers: Any = ((), ())
) -> Batch:
    """Lay examples out for one forward pass. `numbers` are the batch's `examples` and `tokens`."""
    if not packed:
        examples = [alone for example in examples for alone in example.cut(0, packed)]
    lengths = [[len(e.prompt), *map(len, e.continuations)] for e in examples] or [[1]]  # no examples: one pad token
    sizes = [sum(each) for each in lengths]
    rows, width = (1, sum(sizes)) if packed else (len(sizes), max(sizes))

    input_ids, position_ids = grid = np.zeros((2, rows * width), np.int64)
    is_target, sources, sequences = np.zeros(rows * width, bool), np.arange(rows * width) - 1, grid[0].copy()
    ends: list[int] = []
    at = 0  # in the flattened rows
    for i, example in enumerate(examples):
        at = at if packed else i * width
        prompt_end = at + len(example.prompt) - 1
        for p, part in enumerate((example.prompt, *example.continuations)):
            here, first_position = slice(at, at + len(part)), len(example.prompt) if p else 0
            input_ids[here], position_ids[here] = part, first_position + np.arange(len(part))
            if p:
                is_target[here] = True if example.targets is None else example.targets[p - 1]
                if example.follows and example.follows[p - 1]:  # a later turn, which a template asks for afresh
                    ends.pop()
                sources[here][:1], sequences[here] = prompt_end, len(ends)
                ends.append(here.stop - 1 if len(part) else prompt_end)
            at = here.stop

    indices = dict(zip(("input_ids", "position_ids"), grid.reshape(2, rows, width)))
    indices |= dict(labels=input_ids[is_target], sources=sources[is_target], sequences=sequences[is_target])
    tensors = indices_to_device(indices | dict(ends=ends, examples=numbers[0], tokens=numbers[1]), device)
    return Batch(temperature=temperature, packed=packed, share=numbers[0], lengths=lengths, **tensors)
