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
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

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
        if self.targets is None:
            return sum(map(len, self.continuations))
        return sum(int(is_target.sum()) for is_target in self.targets)

    def cut(self, max_tokens: int, packed: bool = True) -> list["Example"]:
        """Split the continuations, in order, into examples that each fit `max_tokens` or hold only one."""
        lengths = [len(continuation) for continuation in self.continuations]
        if packed:  # the continuations share one copy of the prompt
            pieces = bin_packing.in_order(lengths, max_tokens - len(self.prompt))
        else:  # each has a row of its own, padded to the longest
            width = len(self.prompt) + max(lengths)
            pieces = bin_packing.in_order([width] * len(lengths), max_tokens)
        return [
            Example(self.prompt, self.continuations[piece], self.targets and self.targets[piece], self.follows[piece])
            for piece in pieces
        ]


@dataclass(frozen=True)
class Batch:
    """The inputs of one forward pass. A sequence is one continuation with its prompt.

    Every index comes from the examples' lengths and never from a token's id, so a pad token can be a target too.
    """

    examples: Tensor  # [examples] each one's index in the global batch
    tokens: Tensor  # [targets] each one's index among all the targets of the global batch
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
        """Return the layout that says which keys each token of a packed row attends to."""
        return Segments(self.lengths, self.input_ids.device)

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """Sum the targets' values within each sequence: [targets] to [sequences]."""
        return sum_by(self.sequences, values, len(self.ends))


class Output(NamedTuple):
    logprobs: Tensor  # [targets]
    values: Tensor | None = None  # [targets] of the state before each, if there is a value head
    distribution: Distribution | None = None  # over the vocabulary at each, for `entropy` and `kl_full`


class Policy(WithPaths):
    """A causal LM that returns log-probs, and values if it has a value head. This is the FSDP root."""

    def __init__(self, lm: PreTrainedModel, value_head: bool = False) -> None:
        super().__init__(lm)
        self.compile_head = False
        self.value_head = None
        if value_head:
            self.value_head = nn.Linear(lm.get_output_embeddings().weight.shape[1], 1, bias=False)
            nn.init.zeros_(self.value_head.weight)

    def forward(self, batch: Batch, whole: bool = False) -> Output:
        """Return the targets' log-probs. With `whole`, also return the distribution over the whole vocabulary."""
        self.require_layout(batch.packed)
        if self.direct_head or self.value_head is not None:
            hidden = hidden_states(self.lm, batch).index_select(0, batch.sources)  # [targets, hidden]
        if self.direct_head:
            head = Head.of(self.lm, batch.temperature)
            logprobs = head.logprobs(hidden, batch.labels, self.compile_head)
            if whole and isinstance(self, FSDPModule):  # FSDP frees the gathered weight when this call returns
                head = head.copy()
            distribution = Distribution(hidden, head)
        else:
            logits = all_logits(self.lm, batch)[batch.sources].float() / batch.temperature  # [targets, vocabulary]
            logprobs = -F.cross_entropy(logits, batch.labels, reduction="none")
            distribution = Distribution(logits, head=None)
        values = None
        if self.value_head is not None:
            values = _apply_value_head(self.value_head, hidden)
        return Output(logprobs, values, distribution if whole else None)


class Scores(NamedTuple):
    scores: Tensor  # [sequences] at each one's last token
    values: Tensor  # [targets] of the state before each


class Scorer(WithPaths):
    """A causal trunk under a scalar head: a reward model, or PPO's separate critic. This is the FSDP root."""

    def __init__(self, lm: PreTrainedModel, offset: float = 0.0) -> None:
        super().__init__(lm)  # a transformers sequence classifier
        self.offset = offset

    def forward(self, batch: Batch) -> Scores:
        self.require_layout(batch.packed)
        outputs = _apply_value_head(self.lm.score, hidden_states(self.lm, batch)) + self.offset
        return Scores(outputs[batch.ends], outputs[batch.sources])


def _apply_value_head(head: nn.Linear, hidden: Tensor) -> Tensor:
    return F.linear(hidden.float(), head.weight.float())[:, 0]


def kl_k1(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Estimate KL(p || other) at each token that p sampled, as the log-ratio. It can be negative."""
    return logprobs - other_logprobs


def kl_k3(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Estimate the same KL as `kl_k1`, but never below 0, and with less variance while the two models are close.

    It grows exponentially, so as in verl it is capped at 10 nats. A token past the cap gives no gradient.
    """
    log_ratio = (other_logprobs - logprobs).clamp(-20, 20)
    return (log_ratio.expm1() - log_ratio).clamp(max=10)


def kl_full(p: Distribution, other: Distribution) -> Tensor:
    """Return the exact KL(p || other) at each scored token, summed over the vocabulary, with gradients: [targets]."""
    return p.measure(lambda log_p, log_q: (log_p.exp() * (log_p - log_q)).sum(1), other)


def entropy(p: Distribution) -> Tensor:
    """Return the entropy in nats at each scored token: [targets]."""
    return p.measure(lambda log_p: -(log_p.exp() * log_p).sum(1))


def sum_by(index: Tensor, values: Tensor, count: int) -> Tensor:
    """Add each value to the one of `count` sums that its index names. In fp64, a GPU's random order does not show."""
    return values.new_zeros(count, dtype=torch.float64).index_add(0, index, values.double()).float()


def exact_ties(scores: Tensor) -> Tensor:
    """Subtract from each row its first score that is not NaN. A difference that is only rounding becomes 0."""
    first = scores.gather(1, scores.isnan().int().argmin(1, keepdim=True))
    return (scores - first) * ~scores.isclose(first, rtol=3e-7, atol=0)


def whiten(values: Tensor) -> Tensor:
    """Shift and scale the values to a mean of 0 and a variance of 1."""
    values = values - values[:1]  # so that equal values give exactly 0, and not magnified rounding
    return (values - values.mean()) * torch.rsqrt(values.var(correction=0) + 1e-8)


def micro_batches(
    models: Sequence[WithPaths | None], examples: Sequence[Example | Sequence[Example]], temperature: float = 1.0
) -> Iterator[Batch]:
    """Yield this rank's share of a global batch, laid out to suit all of `models`. Every rank passes the whole batch.

    Every rank gets the same number of batches, some perhaps empty, so all make the same collective calls.
    An example's continuations stay together, as a loss on pairs needs. Examples in a list count as one.
    """
    present = [model for model in models if model is not None]
    packed = all(model.packed for model in present)
    bundles = [[each] if isinstance(each, Example) else each for each in examples]
    shares = _split_into_shares(bundles, packed, present[0].micro_batch_tokens)
    target_counts = [sum(example.num_targets for example in bundle) for bundle in bundles]
    target_starts = np.cumsum([0, *target_counts])

    def batch_of(share: list[int]) -> Batch:
        target_ranges = [np.arange(target_starts[i], target_starts[i + 1]) for i in share]
        target_indices = np.concatenate([np.arange(0), *target_ranges])  # a share may be empty
        own_examples = [example for i in share for example in bundles[i]]
        return pack(own_examples, packed, present[0].device, temperature, share, target_indices)

    own_shares = shares[dist.get_rank() :: dist.get_world_size()]
    return gathered_once(map(batch_of, own_shares), present)


def _split_into_shares(bundles: Sequence[Sequence[Example]], packed: bool, max_tokens: int) -> list[list[int]]:
    """Return the indices of each micro-batch's bundles. There are as many micro-batches for each rank, at least one."""
    ranks = dist.get_world_size()
    if packed:
        sizes = [sum(example.num_tokens for example in bundle) for bundle in bundles]
        shares = bin_packing.even_groups(sizes, max_tokens, ranks)
    else:
        sizes = [_padded_size(bundle) for bundle in bundles]
        tokens_per_rank = math.ceil(len(sizes) / ranks) * max(sizes, default=0)
        shares = bin_packing.padded_groups(sizes, min(max_tokens, tokens_per_rank))
    while not shares or len(shares) % ranks:
        shares.append([])
    return shares


def _padded_size(examples: Sequence[Example]) -> int:
    """Count the tokens, padding included, when each continuation has a row of its own."""
    widths = [len(example.prompt) + len(tokens) for example in examples for tokens in example.continuations]
    return len(widths) * max(widths)


def pack(
    examples: Sequence[Example],
    packed: bool,
    device: torch.device,
    temperature: float = 1.0,
    example_indices: Sequence[int] = (),
    target_indices: Sequence[int] | np.ndarray = (),
) -> Batch:
    """Lay examples out for one forward pass. The indices say where they and their targets are in the global batch."""
    if not packed:
        examples = [alone for example in examples for alone in example.cut(0, packed)]
    lengths = [[len(example.prompt), *map(len, example.continuations)] for example in examples]
    if not examples:
        lengths = [[1]]  # one pad token, so that the model has something to run on
    sizes = [sum(each) for each in lengths]
    rows = 1 if packed else len(sizes)
    width = sum(sizes) if packed else max(sizes)

    # Each of these has an entry for every position in the flattened rows.
    input_ids = np.zeros(rows * width, np.int64)
    position_ids = np.zeros(rows * width, np.int64)
    is_target = np.zeros(rows * width, bool)
    sequences = np.zeros(rows * width, np.int64)
    sources = np.arange(rows * width) - 1

    ends: list[int] = []
    cursor = 0
    for row, example in enumerate(examples):
        if not packed:
            cursor = row * width
        prompt_length = len(example.prompt)
        here = slice(cursor, cursor + prompt_length)
        input_ids[here] = example.prompt
        position_ids[here] = np.arange(prompt_length)
        prompt_end = here.stop - 1
        cursor = here.stop
        for i, continuation in enumerate(example.continuations):
            here = slice(cursor, cursor + len(continuation))
            input_ids[here] = continuation
            position_ids[here] = prompt_length + np.arange(len(continuation))
            is_target[here] = True if example.targets is None else example.targets[i]
            sources[here][:1] = prompt_end  # the prompt's last token predicts each continuation's first
            if example.follows and example.follows[i]:  # a later turn, which extends the sequence before it
                ends.pop()
            sequences[here] = len(ends)
            ends.append(here.stop - 1 if len(continuation) else prompt_end)
            cursor = here.stop

    tensors = indices_to_device(
        {
            "input_ids": input_ids.reshape(rows, width),
            "position_ids": position_ids.reshape(rows, width),
            "labels": input_ids[is_target],
            "sources": sources[is_target],
            "sequences": sequences[is_target],
            "ends": ends,
            "examples": example_indices,
            "tokens": target_indices,
        },
        device,
    )
    return Batch(temperature=temperature, packed=packed, share=example_indices, lengths=lengths, **tensors)
